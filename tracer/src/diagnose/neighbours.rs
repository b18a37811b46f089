//! The next hop's link address could not be had.

use super::{Case, Diagnosis, IcmpError, Known};
use crate::record::Fate;

pub const UNREACHABLE: Known = Known {
    id: "neighbour-unreachable",
    meaning: "The next hop did not answer ARP or neighbour discovery. The kernel drops what waited for it after about three seconds.",
    confirm: "ip neigh show lists it as FAILED or INCOMPLETE.",
    remedy: "Bring that host or its link back, or stop routing through it.",
    recognise: unreachable,
};

fn unreachable(case: &Case) -> Option<Diagnosis> {
    let (_, dst) = case.routed()?;
    if let Some(IcmpError::NoHost(router)) = case.signs.icmp {
        let explanation = format!(
            "The router {router}, beyond this node, reports {dst} unreachable, most likely because it is down."
        );
        return Some(
            Diagnosis::likely(explanation)
                .lasting(format!(
                    "check that {dst} is up, and that {router} can reach it."
                ))
                .evidence("icmp_from", router),
        );
    }
    let dropped = case.reason_is(&["NEIGH_FAILED", "NEIGH_QUEUEFULL", "NEIGH_DEAD"])
        || case.silently_freed_in(&[
            "arp_error_report",
            "ndisc_error_report",
            "neigh_invalidate",
            "__neigh_event_send",
        ]);
    if !dropped && case.fate() != Some(&Fate::InNode) {
        return None;
    }
    let way = case.here.way_to(dst, case.signs.mark);
    let unanswered =
        way.and_then(|(link, next)| case.here.neighbour_is_unanswered(next, link.index));
    if !dropped && !case.signs.queued && unanswered != Some(true) {
        return None;
    }
    let (link, next) = way.map_or((case.exit(), dst), |(link, next)| (&link.name, next));
    let (protocol, role) = (
        if next.is_ipv4() {
            "ARP"
        } else {
            "neighbour discovery"
        },
        if next == dst { "" } else { ", the next hop," },
    );
    let explanation = format!(
        "{next}{role} does not answer {protocol} on {link} in {}, so the {} to {dst} was never sent.",
        case.here.label(),
        case.thing()
    );
    let advice = format!(
        "bring {next} or its link back up. If it is gone for good, remove the route or endpoint that leads to it."
    );
    Some(
        Diagnosis::judged(dropped || unanswered == Some(true), explanation)
            .lasting(advice)
            .evidence("next_hop", next),
    )
}

pub const TABLE_FULL: Known = Known {
    id: "neighbour-table-full",
    meaning: "The neighbour table, which all namespaces share, has reached gc_thresh3, so no new next hop can be resolved.",
    confirm: "dmesg says \"neighbor table overflow\".",
    remedy: "Raise net.ipv4.neigh.default.gc_thresh2 and gc_thresh3, or their IPv6 twins, on the node.",
    recognise: table_full,
};

fn table_full(case: &Case) -> Option<Diagnosis> {
    let said = case.reason_is(&["NEIGH_CREATEFAIL"]);
    if !said && !case.silently_freed_in(&["ip_finish_output2"]) {
        return None;
    }
    let (_, dst) = case.routed()?;
    let limit = case.here.neighbour_limit(dst);
    let (setting, raised) = (
        format!(
            "net.ipv{}.neigh.default.gc_thresh",
            if dst.is_ipv4() { 4 } else { 6 }
        ),
        (limit.unwrap_or(0) * 4).max(8192),
    );
    let size = limit
        .map(|limit| format!(" at {limit} entries"))
        .unwrap_or_default();
    let explanation = format!(
        "The node's neighbour table is full{size}, so there was no room for the next hop to {dst} on {}.",
        case.exit()
    );
    let diagnosis = Diagnosis::judged(said, explanation).now(format!(
        "sysctl -w {setting}2={} {setting}3={raised}",
        raised / 2
    ));
    Some(
        diagnosis
            .lasting("put both settings in a file in /etc/sysctl.d.")
            .evidence_if(format!("{setting}3"), limit),
    )
}
