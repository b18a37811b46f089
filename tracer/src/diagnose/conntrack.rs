//! Drops by connection tracking itself, which no rule shows.

use super::{Case, Diagnosis, Known};
use crate::netfilter::Subsystem;
use crate::node::conntrack::CONFIRMED;
use crate::record::Hook;

/// Whether a probe saw this part of netfilter do it. `None` without a probe.
fn observed(case: &Case, subsystem: Subsystem) -> Option<bool> {
    Some(case.verdict?.subsystem? == subsystem)
}

pub const FULL: Known = Known {
    id: "conntrack-full",
    meaning: "The connection tracking table is at its limit, so the first packet of each new connection or lookup is dropped.",
    confirm: "conntrack -C against sysctl net.netfilter.nf_conntrack_max; dmesg says \"table full\".",
    remedy: "Raise nf_conntrack_max (kube-proxy sets it from conntrack.maxPerCore), and find what opens so many connections.",
    recognise: full,
};

fn full(case: &Case) -> Option<Diagnosis> {
    let seen = observed(case, Subsystem::Conntrack);
    if !case.may_be_no_rule() || case.signs.conntrack_status.is_some() || seen == Some(false) {
        return None;
    }
    let count = case.here.sysctl("net/netfilter/nf_conntrack_count")?;
    let limit = case
        .here
        .sysctl("net/netfilter/nf_conntrack_max")
        .filter(|&limit| limit > 0)?;
    // Entries come and go between the drop and this reading.
    if count * 10 < limit * 9 {
        return None;
    }
    let explanation = format!(
        "The conntrack table of {} is full, with {count} entries against a limit of {limit}, so this new {} was dropped by no rule.",
        case.here.label(),
        case.thing()
    );
    let diagnosis = Diagnosis::confirmed(explanation).now(format!(
        "sysctl -w net.netfilter.nf_conntrack_max={}",
        (limit * 2).max(131_072)
    ));
    let advice = "raise kube-proxy's conntrack.maxPerCore, or elsewhere set it in /etc/sysctl.d; `conntrack -L` shows what fills the table.";
    Some(
        diagnosis
            .lasting(advice)
            .evidence("nf_conntrack_count", count)
            .evidence("nf_conntrack_max", limit)
            .without_rule(),
    )
}

pub const RACE: Known = Known {
    id: "conntrack-race",
    meaning: "Two new packets were given clashing conntrack entries, and the later was dropped. It is the five-second DNS lookup.",
    confirm: "conntrack -S shows insert_failed rising.",
    remedy: "Use single-request-reopen in resolv.conf or a node-local DNS cache, and --random-fully with enough ports for SNAT.",
    recognise: race,
};

fn race(case: &Case) -> Option<Diagnosis> {
    let seen = observed(case, Subsystem::ConntrackConfirm);
    let hook = case
        .event
        .netfilter
        .as_ref()
        .and_then(|netfilter| netfilter.at.hook);
    let unconfirmed = case.signs.conntrack_status? & CONFIRMED == 0;
    // Entries are confirmed last in these two hooks.
    let at_confirm = hook.is_none_or(|hook| matches!(hook, Hook::Postrouting | Hook::Input));
    if !case.may_be_no_rule()
        || seen == Some(false)
        || seen.is_none() && !(unconfirmed && at_confirm)
    {
        return None;
    }
    let clashes = case.here.conntrack_insert_failed();
    if seen.is_none() && clashes.unwrap_or(0) == 0 {
        return None;
    }
    let no_rule_could = case
        .verdict
        .is_some_and(|verdict| verdict.outcome == crate::netfilter::Outcome::NoRule);
    let explanation = format!(
        "This {}'s new conntrack entry clashed with another in {}, so it was dropped by no rule. That happens when two queries leave one socket at once, or when SNAT gives two flows one port.",
        case.thing(),
        case.here.label()
    );
    let advice = "add `options single-request-reopen` to resolv.conf (a pod's dnsConfig) or run NodeLocal DNSCache; give SNAT --random-fully and a wide port range.";
    Some(
        Diagnosis::judged(seen.is_some() || no_rule_could, explanation)
            .lasting(advice)
            .evidence_if("insert_failed", clashes)
            .without_rule(),
    )
}
