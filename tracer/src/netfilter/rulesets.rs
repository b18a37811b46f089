//! The rulesets of the namespaces where packets died.

use anyhow::{Result, bail};

use super::{DestinationNat, NewFlow, SourceNat, Subject, Verdict};

/// A namespace's cookie, or its inode on kernels without cookies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NamespaceKey(pub u64);

/// A bounded cache of rulesets. Its methods block, and the calling thread must already be in the
/// network namespace that `key` names. It keeps no socket between calls.
#[derive(Default)]
pub struct Rulesets {}

impl Rulesets {
    /// Says what dropped a packet.
    pub fn explain(&mut self, _key: NamespaceKey, _subject: &Subject) -> Result<Verdict> {
        bail!("this build cannot read rulesets")
    }

    /// Lists the SNAT and MASQUERADE rules for the flow's address family.
    pub fn source_nat(&mut self, _key: NamespaceKey, _flow: &NewFlow) -> Result<Vec<SourceNat>> {
        bail!("this build cannot read rulesets")
    }

    /// Says where DNAT would send the flow if it began now.
    pub fn destination_nat(
        &mut self,
        _key: NamespaceKey,
        _flow: &NewFlow,
    ) -> Result<DestinationNat> {
        bail!("this build cannot read rulesets")
    }

    /// Lets go of a namespace that has ended.
    pub fn forget(&mut self, _key: NamespaceKey) {}
}
