//! Drops by a firewall rule or policy.

mod fixes;
mod network_policy;

use super::{Case, Diagnosis, Known, traffic_control};
use crate::netfilter::{Outcome, Owner, Verdict};
use crate::record::Rule;

pub const RULE: Known = Known {
    id: "firewall-rule",
    meaning: "A netfilter rule dropped or rejected the packet.",
    confirm: "Search for the rule in nft list ruleset or iptables-save, and watch its counter.",
    remedy: "Remove the rule or accept the traffic before it. If a program generates it, change that program's settings.",
    recognise: rule,
};

fn rule(case: &Case) -> Option<Diagnosis> {
    let unnamed = case
        .verdict
        .is_none_or(|verdict| verdict.outcome == Outcome::NoRule);
    if unnamed {
        // Only a rule or a policy frees a packet there.
        let explanation = format!(
            "An nftables rule or policy in {} dropped {}, but which one could not be found.",
            case.here.label(),
            packet(case)
        );
        let advice = format!("look for it in `{}`.", case.here.shell("nft list ruleset"));
        return case
            .freed_in(&["nft_do_chain"])
            .then(|| Diagnosis::confirmed(explanation).lasting(advice));
    }
    let verdict = case.verdict?;
    let (at, packet) = (&verdict.netfilter.at, packet(case));
    let deed = match verdict.outcome {
        Outcome::Ambiguous => return Some(one_of(case, verdict)),
        Outcome::Reject => format!("rejects {packet}"),
        Outcome::Queue => format!(
            "hands {packet} to a program's queue, where it was dropped or nothing was listening"
        ),
        _ => format!("drops {packet}"),
    };
    let whose = at
        .owner
        .as_ref()
        .map_or("A rule".into(), |owner| format!("A rule of {owner}'s"));
    let explanation = format!("{whose} in {} of {} {deed}.", chain(at), case.here.label());
    Some(fixes::add(
        with_path(Diagnosis::confirmed(explanation), verdict),
        case,
        verdict,
    ))
}

fn one_of(case: &Case, verdict: &Verdict) -> Diagnosis {
    let mut chains: Vec<_> = verdict.netfilter.candidates.iter().map(chain).collect();
    chains.dedup();
    let why = match verdict.changed {
        true => "The rules changed at about that moment",
        false => {
            "It depends on a limit, on chance or on something else that the packet does not show"
        }
    };
    let explanation = format!(
        "The firewall of {} dropped {}, by a rule or policy in {}. {why}, so which one is not certain.",
        case.here.label(),
        packet(case),
        chains.join(" or ")
    );
    let diagnosis = Diagnosis::judged(!verdict.could_pass, explanation);
    diagnosis.lasting("see which candidate's counter rises, or trace with --probes always on a kernel that has kprobes.")
}

pub const POLICY: Known = Known {
    id: "firewall-policy",
    meaning: "No rule accepted the packet, and its base chain's policy is to drop. Docker leaves FORWARD so.",
    confirm: "iptables -S or nft list ruleset shows the policy.",
    remedy: "Add a rule that accepts this traffic.",
    recognise: policy,
};

fn policy(case: &Case) -> Option<Diagnosis> {
    let verdict = case
        .verdict
        .filter(|verdict| verdict.outcome == Outcome::Policy)?;
    let at = &verdict.netfilter.at;
    let setter = at
        .owner
        .as_ref()
        .map(|owner| format!(", as {owner} sets it"))
        .unwrap_or_default();
    let explanation = format!(
        "No rule in {} of {} accepts {}, and its policy is to drop{setter}.",
        chain(at),
        case.here.label(),
        packet(case)
    );
    Some(fixes::add(Diagnosis::confirmed(explanation), case, verdict))
}

pub const NETWORK_POLICY: Known = Known {
    id: "network-policy",
    meaning: "The CNI plug-in enforced a NetworkPolicy that admits no such traffic. Policies see the port after NAT.",
    confirm: "kubectl describe networkpolicy in the pod's namespace; on Cilium, hubble observe --verdict DROPPED.",
    remedy: "Add a rule to a NetworkPolicy that selects the pod. An egress policy must allow DNS over both UDP and TCP.",
    recognise: |case| {
        network_policy::in_chains(case).or_else(|| traffic_control::network_policy(case))
    },
};

/// kube-proxy's rule for a Service with no endpoints.
pub(super) fn rejected_service(case: &Case) -> Option<Diagnosis> {
    let verdict = case.verdict?;
    let service = verdict.service.as_ref()?;
    let effect = case
        .event
        .errno
        .as_ref()
        .map(|errno| format!(", and {} got {errno}", case.sender()))
        .unwrap_or_default();
    // kube-proxy drops, rather than rejects, when the endpoints are all on other nodes.
    let (explanation, advice) = if verdict.outcome == Outcome::Drop {
        (
            format!(
                "The Service {service} has no endpoints on this node and its traffic policy is Local, so kube-proxy's rule drops {}{effect}.",
                packet(case)
            ),
            "run one of its pods on this node, or set its internalTrafficPolicy or externalTrafficPolicy to Cluster.",
        )
    } else {
        (
            format!(
                "The Service {service} has no endpoints, so kube-proxy's rule rejects {}{effect}.",
                packet(case)
            ),
            "get the pods behind it scheduled and ready; kube-proxy then removes the rule by itself.",
        )
    };
    Some(
        with_path(
            Diagnosis::judged(
                !verdict.changed || verdict.outcome != Outcome::Ambiguous,
                explanation,
            ),
            verdict,
        )
        .lasting(advice),
    )
}

fn owner(rule: &Rule) -> Option<Owner> {
    Owner::named(rule.owner.as_ref()?)
}

/// Such as `chain INPUT (iptables-nft, table filter)`.
fn chain(rule: &Rule) -> String {
    let backend = rule.backend.map_or("", |backend| backend.as_str());
    format!(
        "chain {} ({backend}, table {})",
        rule.chain.as_deref().unwrap_or("?"),
        rule.table.as_deref().unwrap_or("?")
    )
}

/// Such as `the query to 10.0.0.1:53`.
fn packet(case: &Case) -> String {
    match (&case.event.tunnel, case.event.is_dropped_reply()) {
        (Some(tunnel), _) => format!(
            "the {} packet to {} that carries the {}",
            tunnel.kind,
            tunnel.dst,
            case.thing()
        ),
        (None, true) => format!("the reply from {}", case.source()),
        (None, false) => format!("the {} to {}", case.thing(), case.destination()),
    }
}

fn with_path(diagnosis: Diagnosis, verdict: &Verdict) -> Diagnosis {
    diagnosis.evidence_if(
        "chain_path",
        (verdict.path.len() > 1).then(|| verdict.path.join(" > ")),
    )
}
