//! The rulesets of the namespaces where packets died.

use std::time::Instant;

use anyhow::Result;

use super::answer::{Answer, describe};
use super::eval::{Freed, imagined, nat};
use super::history::History;
use super::read::{Kernel, nftables_frees_its_drops};
use super::{DestinationNat, Interface, NewFlow, Observed, SourceNat, Subject, Verdict, observed};

const MAX_RULESETS: usize = 64;
/// Not counting the largest: a node's huge ruleset and a pod's small one must not evict each other.
const MAX_BYTES: usize = 8 << 20;

/// A namespace's cookie, or its inode on kernels without cookies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NamespaceKey(pub u64);

/// A bounded cache of rulesets. Its methods block, and the calling thread must already be in the
/// network namespace that `key` names. It keeps no socket between calls.
#[derive(Default)]
pub struct Rulesets {
    /// The one used last comes last.
    cached: Vec<Cached>,
}

struct Cached {
    key: NamespaceKey,
    ipv6: bool,
    history: History,
    weight: usize,
}

impl Rulesets {
    /// Says what dropped a packet.
    pub fn explain(&mut self, key: NamespaceKey, subject: &Subject) -> Result<Verdict> {
        if let Some(Observed::Subsystem(subsystem)) = subject.observed {
            return Ok(observed::without_a_rule(subject, subsystem));
        }
        let ipv6 = subject.packet.first().is_some_and(|byte| byte >> 4 == 6);
        let freed = Freed::of(subject, nftables_frees_its_drops());
        let started = Instant::now();
        let verdict = self.with(key, ipv6, |history, kernel| {
            history.explain(kernel, ipv6, subject, freed)
        });
        log::debug!("rules searched in {} us", started.elapsed().as_micros());
        verdict
    }

    /// Lists the SNAT and MASQUERADE rules for the flow's address family.
    pub fn source_nat(&mut self, key: NamespaceKey, flow: &NewFlow) -> Result<Vec<SourceNat>> {
        let ipv6 = flow.tuple.dst.is_ipv6();
        let (rules, _) = self.with(key, ipv6, |history, kernel| {
            history.ask(kernel, ipv6, |reader| {
                let found = nat::source_rules(reader, flow)?.into_iter();
                Ok(found
                    .map(|(stop, out_interface, fits)| SourceNat {
                        rule: describe(reader, &stop),
                        out_interface,
                        fits,
                    })
                    .collect())
            })
        })?;
        Ok(rules)
    }

    /// Says where DNAT would send the flow if it began now.
    pub fn destination_nat(&mut self, key: NamespaceKey, flow: &NewFlow) -> Result<DestinationNat> {
        let ipv6 = flow.tuple.dst.is_ipv6();
        let (found, steady) = self.with(key, ipv6, |history, kernel| {
            history.ask(kernel, ipv6, |reader| {
                let (found, complete) = nat::destinations(reader, flow)?;
                Ok(DestinationNat {
                    rules: found.values().map(|stop| describe(reader, stop)).collect(),
                    targets: found.into_keys().collect(),
                    complete,
                })
            })
        })?;
        Ok(DestinationNat {
            complete: found.complete && steady,
            ..found
        })
    }

    /// The rule or policy that would surely drop the flow if it began now. The flow is as it comes,
    /// before DNAT; without `leaves_by` it is for this namespace itself.
    pub fn would_drop(
        &mut self,
        key: NamespaceKey,
        flow: &NewFlow,
        leaves_by: Option<Interface>,
    ) -> Result<Option<Verdict>> {
        let ipv6 = flow.tuple.dst.is_ipv6();
        let (answer, steady) = self.with(key, ipv6, |history, kernel| {
            history.ask(kernel, ipv6, |reader| {
                let culprits = imagined::culprits(reader, flow, leaves_by.as_ref())?;
                Ok(Answer::of_culprits(reader, &culprits))
            })
        })?;
        Ok((steady && !answer.suspects.is_empty()).then(|| answer.into_verdict(false)))
    }

    /// Lets go of a namespace that has ended.
    pub fn forget(&mut self, key: NamespaceKey) {
        self.cached.retain(|cached| cached.key != key);
    }

    fn with<T>(
        &mut self,
        key: NamespaceKey,
        ipv6: bool,
        work: impl FnOnce(&mut History, &mut Kernel) -> T,
    ) -> T {
        let index = self
            .cached
            .iter()
            .position(|cached| (cached.key, cached.ipv6) == (key, ipv6));
        let mut history = index
            .map(|index| self.cached.remove(index).history)
            .unwrap_or_default();
        let result = work(&mut history, &mut Kernel::default());

        let weight = history.weight();
        let heaviest = self
            .cached
            .iter()
            .map(|cached| cached.weight)
            .fold(weight, usize::max);
        let total =
            |cached: &[Cached]| weight + cached.iter().map(|cached| cached.weight).sum::<usize>();
        while self.cached.len() >= MAX_RULESETS || total(&self.cached) > heaviest + MAX_BYTES {
            self.cached.remove(0);
        }
        self.cached.push(Cached {
            key,
            ipv6,
            history,
            weight,
        });
        result
    }
}
