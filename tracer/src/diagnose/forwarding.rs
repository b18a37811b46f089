//! Packets that a namespace could not pass on.

use std::net::IpAddr;

use super::facts::sysctl_name;
use super::{Case, Diagnosis, IcmpError, Known, links};
use crate::node::routes::Route;

const FORWARD: [&str; 2] = ["ip_forward", "ip6_forward"];

pub const DISABLED: Known = Known {
    id: "forwarding-disabled",
    meaning: "A packet for another address reached a namespace that does not forward. A VPN pod then answers pings and nothing else.",
    confirm: "sysctl net.ipv4.ip_forward net.ipv6.conf.all.forwarding, inside that namespace.",
    remedy: "Turn forwarding on there. A pod starts with its own settings, so set it in a privileged init container.",
    recognise: disabled,
};

fn disabled(case: &Case) -> Option<Diagnosis> {
    let (src, dst) = case.routed()?;
    let named_by_kernel =
        case.reason_is(&["IP_INADDRERRORS"]) && case.freed_in(&["ip_error", "ip6_forward"]);
    if !(case.freed_in(&["ip_error", "ip6_forward", "ip6_pkt_drop"]) && case.signs.arrived)
        || case.here.has_address(dst)
    {
        return None;
    }
    // In IPv4 the interface's own setting decides, and `ip_forward` sets that of all.
    let (switch, decides) = match dst {
        IpAddr::V4(_) => (
            "net/ipv4/ip_forward",
            format!("net/ipv4/conf/{}/forwarding", case.interface()),
        ),
        IpAddr::V6(_) => (
            "net/ipv6/conf/all/forwarding",
            "net/ipv6/conf/all/forwarding".into(),
        ),
    };
    let value = case.here.sysctl(&decides);
    // It may have been turned on since, or the namespace may be gone.
    if value != Some(0) && !(named_by_kernel && dst.is_ipv4()) {
        return None;
    }
    let setting = sysctl_name(if case.here.sysctl(switch) == Some(1) && value == Some(0) {
        &decides
    } else {
        switch
    });
    let sender = if case.event.vpn.is_some() {
        format!("its VPN client {src}")
    } else {
        src.to_string()
    };
    let lasting = if case.here.is_pod() {
        "set it in a privileged init container. (securityContext.sysctls works only if the kubelet has it in --allowed-unsafe-sysctls.)".into()
    } else {
        format!("put {setting}=1 in a file in /etc/sysctl.d, and remove whatever sets it to 0.")
    };
    let explanation = format!(
        "IP forwarding is off in {}, so it discards what {sender} sends to {dst} through {}.",
        case.here.label(),
        case.interface()
    );
    Some(
        Diagnosis::judged(value == Some(0), explanation)
            .now(case.here.shell(format!("sysctl -w {setting}=1")))
            .lasting(lasting)
            .evidence_if(setting, value),
    )
}

pub const TTL_EXPIRED: Known = Known {
    id: "ttl-expired",
    meaning: "The packet's hop limit ran out, nearly always in a routing loop. traceroute does it on purpose.",
    confirm: "traceroute -n to the destination shows the same hops again and again.",
    remedy: "Correct the route that sends it back the way it came.",
    recognise: ttl_expired,
};

fn ttl_expired(case: &Case) -> Option<Diagnosis> {
    let (_, dst) = case.routed()?;
    let advice = format!(
        "correct the route to {dst} on one of the routers that `traceroute -n {dst}` shows more than once."
    );
    if let Some(IcmpError::TimeExceeded(router)) = case.signs.icmp {
        let explanation = format!(
            "{router} reports that the {} to {dst} ran out of hops, which points to a routing loop beyond this node.",
            case.thing()
        );
        return Some(
            Diagnosis::confirmed(explanation)
                .lasting(advice)
                .evidence("icmp_from", router),
        );
    }
    let ttl = case
        .signs
        .packet
        .ttl
        .filter(|&ttl| ttl <= 1 && case.freed_in(&FORWARD))?;
    let way = case.here.way_to(dst, case.signs.mark);
    let onward = way
        .map(|(link, next)| format!(", which routes it to {next} on {}", link.name))
        .unwrap_or_default();
    let explanation = format!(
        "The {} to {dst} ran out of hops in {}{onward}. Unless it is a traceroute probe, it is in a routing loop.",
        case.thing(),
        case.here.label()
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence("ttl", ttl)
            .evidence_if("next_hop", way.map(|(_, next)| next)),
    )
}

pub const MTU_EXCEEDED: Known = Known {
    id: "mtu-exceeded",
    meaning: "A packet was larger than the next link, and could not be fragmented there. Small packets pass and large ones hang.",
    confirm: "ping -M do -s SIZE to the destination, with growing sizes.",
    remedy: "Give the senders an MTU that fits the tunnel, clamp TCP's MSS, and let ICMP \"too big\" messages through.",
    recognise: |case| mtu_exceeded(case).or_else(|| links::too_big(case)),
};

fn mtu_exceeded(case: &Case) -> Option<Diagnosis> {
    let (_, dst) = case.routed()?;
    let size = case.event.length?;
    if let Some(IcmpError::TooBig(router)) = case.signs.icmp {
        let explanation = format!(
            "{router} reports that the {size}-byte {} to {dst} is too big for its next link.",
            case.thing()
        );
        return Some(
            Diagnosis::confirmed(explanation)
                .lasting(format!(
                    "lower the sender's MTU to what `tracepath {dst}` finds."
                ))
                .evidence("icmp_from", router),
        );
    }
    let may_be = case.silently_freed_in(&FORWARD) && case.signs.packet.dont_fragment;
    if !may_be && !case.reason_is(&["PKT_TOO_BIG"]) {
        return None;
    }
    let of_route = match case.here.route(dst, case.signs.mark) {
        Some(Route::Via { mtu, .. }) => mtu,
        _ => None,
    };
    let mtu = of_route
        .into_iter()
        .chain(case.signs.route_mtu)
        .min()
        .filter(|&mtu| mtu < size);
    let limit = match mtu {
        Some(mtu) => format!("{} carries at most {mtu}", case.exit()),
        None if case.reason_is(&["PKT_TOO_BIG"]) => {
            format!("that is too big for the path through {}", case.exit())
        }
        None => return None,
    };
    let fit = mtu.map_or("that of the path".into(), |mtu| mtu.to_string());
    let explanation = format!(
        "The {} to {dst} is {size} bytes and may not be fragmented, but in {} {limit}.",
        case.thing(),
        case.here.label()
    );
    let advice = format!(
        "set the sender's MTU to {fit} (for pods, in the CNI's configuration), and clamp TCP with `-j TCPMSS --clamp-mss-to-pmtu` here."
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence_if("mtu", mtu),
    )
}
