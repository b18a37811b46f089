//! Interfaces that cannot take a packet: they have no carrier, or it is too big for them.

use crate::diagnose::{Diagnosis, command};
use crate::journey::Journey;

const VETH: [&str; 3] = ["__dev_forward_skb2", "__dev_forward_skb", "dev_forward_skb"];

/// With no carrier, the kernel puts a queue that drops everything in place of the interface's own.
/// Such a drop has the same reason as a full queue's.
pub fn down(journey: &Journey) -> Option<Diagnosis> {
    let said = journey.reason_is(&["DEV_READY"]);
    let by_queue = journey.reason_is(&["QDISC_DROP"]);
    let may_be = journey.silently_freed_in(&["kfree_skb_list", "tun_net_xmit"])
        || journey.silently_freed_in(&VETH);
    if !(said || by_queue || may_be) {
        return None;
    }
    let link = journey.here().link_named(journey.exit_name())?;
    let is_down = journey.exit.has_carrier == Some(false);
    let own_queue_is_innocent = || {
        journey
            .exit
            .queue
            .as_ref()
            .is_some_and(|queue| queue.drops == Some(0))
    };
    if !(said || is_down || by_queue && own_queue_is_innocent()) {
        return None;
    }
    let name = &link.name;
    let (why, remedy) = match link.kind.as_str() {
        "tun" => (
            ": no program has it open",
            "start the VPN program that serves it",
        ),
        "veth" => (": its other end is down", "bring its other end up"),
        _ => ("", "check its cable, its port and the links under it"),
    };
    let state = if is_down {
        format!("has no carrier{why}")
    } else {
        "had no carrier for a moment".into()
    };
    let explanation = format!(
        "The {} to {} was routed to {name} {}, which {state}.",
        journey.thing(),
        journey.destination(),
        journey.here().at()
    );
    let list = command!("ip route show table all dev {}", name).inside(journey.here());
    Some(
        Diagnosis::judged(said || is_down, explanation)
            .lasting(format!(
                "{remedy}, or remove the routes that lead to {name} (`{list}`)."
            ))
            .evidence("carrier", if is_down { "no" } else { "back" }),
    )
}

/// Below IP, a frame that is too big is neither fragmented nor answered with an ICMP error.
pub fn too_big(journey: &Journey) -> Option<Diagnosis> {
    let (exit, size) = (journey.dropped()?.device.as_deref()?, journey.event.length?);
    let link = || journey.here().link_named(exit);
    let (end, mtu) = if journey.silently_freed_in(&VETH) {
        (format!("the other end of {exit}"), journey.exit.peer_mtu?)
    } else if journey.silently_freed_in(&["br_dev_queue_push_xmit", "br_nf_dev_queue_xmit"]) {
        (format!("the bridge port {exit}"), link()?.mtu)
    } else {
        return None;
    };
    // The length of an encapsulated packet is the inner one's.
    let wrapped = if journey.event.tunnel.is_some() {
        " before encapsulation"
    } else {
        ""
    };
    if size <= mtu && wrapped.is_empty() {
        return None;
    }
    let explanation = format!(
        "The {} to {} is {size} bytes{wrapped}, but {end} {} takes at most {mtu}, and its sender is not told.",
        journey.thing(),
        journey.destination(),
        journey.here().at()
    );
    Some(
        Diagnosis::judged(size > mtu, explanation)
            .lasting("give all interfaces on this link the same MTU (for pods, in the CNI's configuration).")
            .evidence("mtu", mtu),
    )
}
