//! From evidence to a cause, an explanation and a fix. Everything here is pure: facts come through
//! [`Facts`].

mod answers;
mod beyond;
mod case;
pub mod cluster;
mod conntrack;
mod delivery;
mod facts;
mod firewall;
mod forwarding;
mod ipsec;
pub mod kernel_reasons;
mod links;
pub mod manual;
mod neighbours;
mod resolvers;
mod routes;
mod services;
mod sockets;
mod source;
#[cfg(test)]
mod tests;
mod traffic_control;
mod unknown;
mod wireguard;

pub use case::{Case, Diagnosis, IcmpError, Signs};
pub use facts::{Facts, NoFacts, quote};

use crate::record::{Cause, Event, RuleEvidence};

/// One cause: what `explain` and the manual say of it, and how it is recognised.
pub struct Known {
    pub id: &'static str,
    pub meaning: &'static str,
    pub confirm: &'static str,
    pub remedy: &'static str,
    pub recognise: fn(&Case) -> Option<Diagnosis>,
}

/// The first that recognises a case has it, so a cause comes before those that are its symptoms.
pub const CAUSES: &[Known] = &[
    services::NO_ENDPOINTS,
    conntrack::FULL,
    conntrack::RACE,
    firewall::NETWORK_POLICY,
    firewall::POLICY,
    firewall::RULE,
    ipsec::POLICY,
    sockets::CGROUP_BPF,
    services::REPLY_WRONG_SOURCE,
    services::STALE_CONNTRACK,
    wireguard::ALLOWED_IPS,
    wireguard::NO_HANDSHAKE,
    forwarding::DISABLED,
    forwarding::TTL_EXPIRED,
    forwarding::MTU_EXCEEDED,
    routes::NO_ROUTE,
    source::REVERSE_PATH,
    source::MARTIAN,
    neighbours::TABLE_FULL,
    neighbours::UNREACHABLE,
    traffic_control::TC_DROP,
    links::DOWN,
    traffic_control::QUEUE_FULL,
    delivery::BAD_CHECKSUM,
    delivery::FRAGMENT_LOST,
    sockets::NO_LISTENER,
    sockets::BUFFER_FULL,
    resolvers::LOOP,
    answers::NAME_NOT_FOUND,
    answers::TRUNCATED,
    answers::ERROR,
    answers::SLOW,
    resolvers::RATE_LIMITED,
    resolvers::SILENT,
    beyond::MISSING_MASQUERADE,
    beyond::LOST,
    unknown::UNKNOWN,
];

pub fn diagnose(case: &Case) -> Option<(Cause, Diagnosis)> {
    CAUSES
        .iter()
        .find_map(|known| Some((Cause::new(known.id), (known.recognise)(case)?)))
}

impl Diagnosis {
    pub fn record(self, cause: Cause, event: &mut Event) {
        event.confidence = (cause != Cause::UNKNOWN).then_some(self.confidence);
        event.cause = Some(cause);
        event.explanation = Some(self.explanation);
        event.fix = (!self.fix.is_empty()).then(|| self.fix.join("\n"));
        event.evidence.extend(self.evidence);
        event.severity = event.severity.min(self.severity);
        if self.clears_rule
            && let Some(netfilter) = &mut event.netfilter
            && netfilter.evidence != Some(RuleEvidence::Observed)
        {
            let hook = netfilter.at.hook;
            *netfilter = Default::default();
            netfilter.at.hook = hook;
        }
    }
}
