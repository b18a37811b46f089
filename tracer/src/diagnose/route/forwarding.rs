//! Packets that a namespace could not pass on.

use std::net::IpAddr;

use crate::diagnose::fix::sysctl_name;
use crate::diagnose::{Command, Diagnosis};
use crate::journey::{IcmpError, Journey, SiteKind};

pub const FORWARD: [&str; 2] = ["ip_forward", "ip6_forward"];

pub fn disabled(journey: &Journey) -> Option<Diagnosis> {
    let (src, dst) = journey.routed()?;
    let named_by_kernel =
        journey.reason_is(&["IP_INADDRERRORS"]) && journey.freed_in(&["ip_error", "ip6_forward"]);
    if !(journey.freed_in(&["ip_error", "ip6_forward", "ip6_pkt_drop"])
        && journey.dropped()?.arrived)
        || journey.here().has_address(dst)
    {
        return None;
    }
    let routing = &journey.routing;
    let is_off = routing.forwards == Some(false);
    // It may have been turned on since, or the namespace may be gone.
    if !(is_off || named_by_kernel && dst.is_ipv4()) {
        return None;
    }
    let path = match dst {
        IpAddr::V4(_) if is_off && routing.forwards_all == Some(true) => {
            format!("net/ipv4/conf/{}/forwarding", journey.interface())
        }
        IpAddr::V4(_) => "net/ipv4/ip_forward".into(),
        IpAddr::V6(_) => "net/ipv6/conf/all/forwarding".into(),
    };
    let setting = sysctl_name(&path);
    let sender = if journey.event.vpn.is_some() {
        format!("its VPN client {src}")
    } else {
        src.to_string()
    };
    let lasting = if journey.here().kind == SiteKind::Pod {
        "set it in a privileged init container. (securityContext.sysctls works only if the kubelet has it in --allowed-unsafe-sysctls.)".into()
    } else {
        format!("put {setting}=1 in a file in /etc/sysctl.d, and remove whatever sets it to 0.")
    };
    let explanation = format!(
        "IP forwarding is off {}, so it discards what {sender} sends to {dst} through {}.",
        journey.here().at(),
        journey.interface()
    );
    Some(
        Diagnosis::judged(is_off, explanation)
            .now(Command::sysctl(&path, 1).inside(journey.here()))
            .lasting(lasting)
            .evidence_if(setting, routing.forwards.map(u8::from)),
    )
}

fn break_the_loop(dst: IpAddr) -> String {
    format!(
        "correct the route to {dst} on one of the routers that `traceroute -n {dst}` shows more than once."
    )
}

pub fn loop_reported(journey: &Journey) -> Option<Diagnosis> {
    let (dst, IcmpError::TimeExceeded(router)) = (journey.last.destination?, journey.icmp()?)
    else {
        return None;
    };
    let explanation = format!(
        "{router} reports that the {} to {dst} ran out of hops, which points to a routing loop beyond this node.",
        journey.thing()
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(break_the_loop(dst))
            .evidence("icmp_from", router),
    )
}

pub fn ttl_expired(journey: &Journey) -> Option<Diagnosis> {
    let (_, dst) = journey.routed()?;
    let ttl = journey
        .packet
        .ttl
        .filter(|&ttl| ttl <= 1 && journey.freed_in(&FORWARD))?;
    let way = journey.last.way();
    let onward = way
        .map(|(link, next)| format!(", which routes it to {next} on {}", link.name))
        .unwrap_or_default();
    let explanation = format!(
        "The {} to {dst} ran out of hops {}{onward}. Unless it is a traceroute probe, it is in a routing loop.",
        journey.thing(),
        journey.here().at()
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(break_the_loop(dst))
            .evidence("ttl", ttl)
            .evidence_if("next_hop", way.map(|(_, next)| next)),
    )
}
