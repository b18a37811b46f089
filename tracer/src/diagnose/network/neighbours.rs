//! The next hop's link address could not be had.

use crate::diagnose::{Diagnosis, client, command, nat, route};
use crate::journey::{IcmpError, Journey, Silence};

/// Whether it was dropped, or still waits, for want of its next hop's link address.
pub fn found_no_neighbour(journey: &Journey) -> bool {
    let gave_up = [
        "arp_error_report",
        "ndisc_error_report",
        "neigh_invalidate",
        "__neigh_event_send",
    ];
    match journey.silence() {
        Some(Silence::AwaitingNeighbour) => true,
        Some(Silence::InNode) => journey.routing.next_hop_answers == Some(false),
        _ => {
            journey.reason_is(&["NEIGH_FAILED", "NEIGH_QUEUEFULL", "NEIGH_DEAD"])
                || journey.silently_freed_in(&gave_up)
        }
    }
}

pub fn unreachable(journey: &Journey) -> Option<Diagnosis> {
    let (_, dst) = journey.routed()?;
    if let Some(IcmpError::NoHost(router)) = journey.icmp() {
        let explanation = format!(
            "The router {router}, beyond this node, reports {dst} unreachable, most likely because it is down."
        );
        return Some(
            Diagnosis::likely(explanation)
                .and(client::who_chose_the_server(journey))
                .lasting(format!(
                    "check that {dst} is up, and that {router} can reach it."
                ))
                .evidence("icmp_from", router),
        );
    }
    if !found_no_neighbour(journey) {
        return None;
    }
    let way = journey.last.way();
    let (link, next) = way.map_or((journey.exit_name(), dst), |(link, next)| {
        (&link.name, next)
    });
    let (protocol, role) = (
        if next.is_ipv4() {
            "ARP"
        } else {
            "neighbour discovery"
        },
        if next == dst { "" } else { ", the next hop," },
    );
    let explanation = format!(
        "{next}{role} does not answer {protocol} on {link} {}, so the {} to {dst} was never sent.",
        journey.here().at(),
        journey.thing()
    );
    let advice = format!(
        "bring {next} or its link back up. If it is gone for good, remove the route or endpoint that leads to it."
    );
    let is_sure = journey.dropped().is_some() || journey.routing.next_hop_answers == Some(false);
    let diagnosis = Diagnosis::judged(is_sure, explanation)
        .and(route::chosen_by(&journey.last))
        .and(client::who_chose_the_server(journey).filter(|_| next == dst));
    Some(nat::note_former_endpoint(
        diagnosis.lasting(advice).evidence("next_hop", next),
        journey,
    ))
}

pub fn table_full(journey: &Journey) -> Option<Diagnosis> {
    let said = journey.reason_is(&["NEIGH_CREATEFAIL"]);
    if !said && !journey.silently_freed_in(&["ip_finish_output2"]) {
        return None;
    }
    let (_, dst) = journey.routed()?;
    let limit = journey.routing.neighbour_limit;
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
        journey.exit_name()
    );
    let diagnosis = Diagnosis::judged(said, explanation).now(command!(
        "sysctl -w {}2={} {}3={}",
        setting,
        raised / 2,
        setting,
        raised
    ));
    Some(
        diagnosis
            .lasting("put both settings in a file in /etc/sysctl.d.")
            .evidence_if(format!("{setting}3"), limit),
    )
}
