//! Interfaces that cannot take a packet: they have no carrier, or it is too big for them.

use super::facts::quote;
use super::{Case, Diagnosis, Known};

const VETH: [&str; 3] = ["__dev_forward_skb2", "__dev_forward_skb", "dev_forward_skb"];

pub const DOWN: Known = Known {
    id: "link-down",
    meaning: "The packet was routed to an interface with no carrier: a tun device whose VPN program has ended, a veth whose other end is down, or an unplugged port.",
    confirm: "ip link show, inside that namespace, says NO-CARRIER, and ip route marks the route linkdown.",
    remedy: "Start the VPN program or bring the other end up, or remove the route that leads there.",
    recognise: down,
};

/// With no carrier, the kernel puts a queue that drops everything in place of the interface's own.
/// Such a drop has the same reason as a full queue's.
fn down(case: &Case) -> Option<Diagnosis> {
    let said = case.reason_is(&["DEV_READY"]);
    let by_queue = case.reason_is(&["QDISC_DROP"]);
    let may_be = case.silently_freed_in(&["kfree_skb_list", "tun_net_xmit"])
        || case.silently_freed_in(&VETH);
    if !(said || by_queue || may_be) {
        return None;
    }
    let link = case.here.link_named(Some(case.exit()))?;
    let is_down = case.here.is_running(link.index) == Some(false);
    let own_queue_is_innocent = || {
        case.here
            .queue(link.index)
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
        "The {} to {} was routed to {name} in {}, which {state}.",
        case.thing(),
        case.destination(),
        case.here.label()
    );
    let list = case
        .here
        .shell(format!("ip route show table all dev {}", quote(name)));
    Some(
        Diagnosis::judged(said || is_down, explanation)
            .lasting(format!(
                "{remedy}, or remove the routes that lead to {name} (`{list}`)."
            ))
            .evidence("carrier", if is_down { "no" } else { "back" }),
    )
}

/// Below IP, a frame that is too big is neither fragmented nor answered with an ICMP error.
pub(super) fn too_big(case: &Case) -> Option<Diagnosis> {
    let (exit, size) = (case.signs.device.as_deref()?, case.event.length?);
    let link = || case.here.link_named(Some(exit));
    let (end, mtu) = if case.silently_freed_in(&VETH) {
        let veth = link().filter(|link| link.kind == "veth")?;
        (
            format!("the other end of {exit}"),
            case.here.peer_mtu(veth.index)?,
        )
    } else if case.silently_freed_in(&["br_dev_queue_push_xmit", "br_nf_dev_queue_xmit"]) {
        (format!("the bridge port {exit}"), link()?.mtu)
    } else {
        return None;
    };
    // The length of an encapsulated packet is the inner one's.
    let wrapped = if case.event.tunnel.is_some() {
        " before encapsulation"
    } else {
        ""
    };
    if size <= mtu && wrapped.is_empty() {
        return None;
    }
    let explanation = format!(
        "The {} to {} is {size} bytes{wrapped}, but {end} in {} takes at most {mtu}, and its sender is not told.",
        case.thing(),
        case.destination(),
        case.here.label()
    );
    Some(
        Diagnosis::judged(size > mtu, explanation)
            .lasting("give all interfaces on this link the same MTU (for pods, in the CNI's configuration).")
            .evidence("mtu", mtu),
    )
}
