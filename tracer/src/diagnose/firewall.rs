//! Drops by a firewall rule or policy.

use super::{Case, Diagnosis, Known, traffic_control};
use crate::netfilter::Outcome;

pub const RULE: Known = Known {
    id: "firewall-rule",
    meaning: "A netfilter rule dropped or rejected the packet.",
    confirm: "Search for the rule in nft list ruleset or iptables-save, and watch its counter.",
    remedy: "Remove the rule or accept the traffic before it. If a program generates it, change that program's settings.",
    recognise: rule,
};

fn rule(case: &Case) -> Option<Diagnosis> {
    case.verdict
        .filter(|verdict| verdict.outcome != Outcome::NoRule)?;
    Some(Diagnosis::confirmed(format!(
        "A firewall rule in {} dropped the {}.",
        case.here.label(),
        case.thing()
    )))
}

pub const POLICY: Known = Known {
    id: "firewall-policy",
    meaning: "No rule accepted the packet, and its base chain's policy is to drop. Docker leaves FORWARD so.",
    confirm: "iptables -S or nft list ruleset shows the policy.",
    remedy: "Add a rule that accepts this traffic.",
    recognise: policy,
};

fn policy(case: &Case) -> Option<Diagnosis> {
    case.verdict
        .filter(|verdict| verdict.outcome == Outcome::Policy)?;
    Some(Diagnosis::confirmed(format!(
        "No rule in {} accepts the {}, and the policy is to drop.",
        case.here.label(),
        case.thing()
    )))
}

pub const NETWORK_POLICY: Known = Known {
    id: "network-policy",
    meaning: "The CNI plug-in enforced a NetworkPolicy that admits no such traffic. Policies see the port after NAT.",
    confirm: "kubectl describe networkpolicy in the pod's namespace; on Cilium, hubble observe --verdict DROPPED.",
    remedy: "Add a rule to a NetworkPolicy that selects the pod. An egress policy must allow DNS over both UDP and TCP.",
    recognise: traffic_control::network_policy,
};

/// kube-proxy's rule for a Service with no endpoints.
pub(super) fn rejected_service(case: &Case) -> Option<Diagnosis> {
    let service = case.verdict?.service.as_ref()?;
    Some(Diagnosis::confirmed(format!(
        "The Service {service} has no endpoints."
    )))
}
