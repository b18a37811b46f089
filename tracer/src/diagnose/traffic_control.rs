//! Drops by an interface's tc filters or its queue.

use super::facts::quote;
use super::{Case, Diagnosis, Known};
use crate::node::tc::Side;

/// The interface, the side and the filters, for a drop by tc.
fn filtered<'a>(case: &'a Case) -> Option<(&'a str, Side, Vec<String>)> {
    let (interface, side) = if case.reason_is(&["TC_INGRESS"])
        || case.silently_freed_in(&["__netif_receive_skb_core", "sch_handle_ingress"])
    {
        (case.interface(), Side::Ingress)
    } else if case.reason_is(&["TC_EGRESS"])
        || case.silently_freed_in(&["__dev_queue_xmit", "sch_handle_egress"])
    {
        (case.exit(), Side::Egress)
    } else {
        return None;
    };
    let filters = case
        .here
        .link_named(Some(interface))
        .map(|link| case.here.tc_filters(link.index, side))
        .unwrap_or_default();
    (case.reason_is(&["TC_INGRESS", "TC_EGRESS"]) || !filters.is_empty())
        .then_some((interface, side, filters))
}

/// A CNI's own tc program on a pod's interface.
pub(super) fn network_policy(case: &Case) -> Option<Diagnosis> {
    let (interface, side, filters) = filtered(case)?;
    let runs = |prefixes: &[&str]| {
        filters
            .iter()
            .any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    };
    let cilium = runs(&["cil_", "bpf_lxc"]) || interface.starts_with("lxc");
    if !cilium && !runs(&["cali_", "calico_"]) {
        return None;
    }
    // The node's end of a pod's veth receives what the pod sends.
    let (direction, pod) = if side == Side::Ingress {
        ("egress", &case.event.src_pod)
    } else {
        ("ingress", &case.event.dst_pod)
    };
    let whose = pod.as_ref().map_or("the pod".into(), ToString::to_string);
    let port = format!("{} port {}", case.event.proto.as_ref()?, case.event.dport?);
    let (cni, other) = if cilium {
        (
            "Cilium",
            " It may also be the ingress policy of a receiver on this node.",
        )
    } else {
        ("Calico", "")
    };
    let explanation = format!(
        "{cni}'s tc program on {interface} dropped the {} to {}, most likely by a NetworkPolicy on the {direction} of {whose} ({port}, after NAT).{other}",
        case.thing(),
        case.destination()
    );
    let mut diagnosis = Diagnosis::likely(explanation);
    if cilium {
        let selector = match pod.as_ref().filter(|pod| pod.name.is_some()) {
            Some(pod) => format!("--pod {}", quote(&pod.to_string())),
            None => format!("--ip {}", case.event.src?),
        };
        diagnosis = diagnosis.now(format!("hubble observe --verdict DROPPED {selector}"));
    }
    let advice = format!("allow {direction} for {port} in a NetworkPolicy that selects {whose}.");
    Some(
        diagnosis
            .lasting(advice)
            .evidence("direction", direction)
            .evidence("tc_filters", filters.join(", ")),
    )
}

pub const TC_DROP: Known = Known {
    id: "tc-drop",
    meaning: "A traffic control filter or BPF program on the interface dropped the packet.",
    confirm: "tc -s filter show dev NAME ingress (or egress), and bpftool net show.",
    remedy: "Change or remove the filter, through the program that attached it if there is one.",
    recognise: tc_drop,
};

fn tc_drop(case: &Case) -> Option<Diagnosis> {
    let (interface, side, filters) = filtered(case)?;
    let side = if side == Side::Ingress {
        "ingress"
    } else {
        "egress"
    };
    let names = if filters.is_empty() {
        String::new()
    } else {
        format!(" ({})", filters.join(", "))
    };
    let explanation = format!(
        "A tc filter{names} on the {side} of {interface} in {} dropped the {}.",
        case.here.label(),
        case.thing()
    );
    let list = case
        .here
        .shell(format!("tc -s filter show dev {} {side}", quote(interface)));
    let advice = format!(
        "change or remove it, through the program that attached it if there is one; `{list}` shows it."
    );
    Some(
        Diagnosis::judged(case.reason_is(&["TC_INGRESS", "TC_EGRESS"]), explanation)
            .lasting(advice)
            .evidence("tc_filters", filters.join(", ")),
    )
}

pub const QUEUE_FULL: Known = Known {
    id: "queue-full",
    meaning: "A queue had no room: an interface's queueing discipline, a tun device whose program is not reading, or a CPU's backlog.",
    confirm: "tc -s qdisc show, ip -s link show and /proc/net/softnet_stat.",
    remedy: "Raise the rate or the queue's limit, or send less. For a tun device, find why its VPN program has stalled.",
    recognise: queue_full,
};

fn queue_full(case: &Case) -> Option<Diagnosis> {
    let (interface, thing, place) = (case.exit(), case.thing(), case.here.label());
    if case.reason_is(&["CPU_BACKLOG"]) || case.silently_freed_in(&["enqueue_to_backlog"]) {
        let diagnosis = Diagnosis::confirmed(format!(
            "The CPU's backlog of received packets was full, so the {thing} on {interface} was dropped."
        ));
        return Some(
            diagnosis
                .now("sysctl -w net.core.netdev_max_backlog=16384")
                .lasting("keep that in /etc/sysctl.d, and spread the load with RPS."),
        );
    }
    if case.reason_is(&["FULL_RING"]) {
        let diagnosis = Diagnosis::confirmed(format!(
            "The program behind {interface} in {place} is not reading fast enough, so its queue was full."
        ));
        return Some(diagnosis.lasting("find why that program has stalled or lacks CPU; for bursts, raise the interface's txqueuelen."));
    }
    let by_qdisc = |reason: &str| {
        ["QDISC_", "FQ_", "CAKE_", "DUALPI2_"]
            .iter()
            .any(|prefix| reason.starts_with(prefix))
    };
    case.event
        .reason
        .as_deref()
        .filter(|reason| by_qdisc(reason))?;
    let queue = case
        .here
        .link_named(Some(interface))
        .and_then(|link| case.here.queue(link.index))
        .map(|queue| queue.kind);
    let list = case
        .here
        .shell(format!("tc -s qdisc show dev {}", quote(interface)));
    let advice = format!(
        "raise its rate or limit (`{list}`; for a pod, its bandwidth annotations), or send less."
    );
    let diagnosis = match queue.as_deref() {
        Some("netem") => Diagnosis::likely(format!(
            "The netem queue of {interface} in {place} dropped the {thing}: it may be full, or set to lose packets."
        ))
        .lasting(format!("remove it if it is left over from a test; `{list}` shows it.")),
        kind => Diagnosis::judged(
            kind.is_some(),
            format!(
                "The {} queue of {interface} in {place} was over its limit, so it dropped the {thing}.",
                kind.unwrap_or("transmit")
            ),
        )
        .lasting(advice),
    };
    Some(diagnosis.evidence_if("qdisc", queue))
}
