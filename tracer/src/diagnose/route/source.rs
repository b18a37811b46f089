//! Packets refused for their source address.

use std::net::IpAddr;

use crate::diagnose::fix::sysctl_name;
use crate::diagnose::{Command, Diagnosis};
use crate::journey::Journey;
use crate::node::routes::Target;

/// Where input routing frees what it refuses. The compiler may inline the first into the others.
const INPUT_ROUTING: [&str; 3] = ["ip_rcv_finish_core", "ip_rcv_finish", "ip_rcv"];

pub fn reverse_path(journey: &Journey) -> Option<Diagnosis> {
    let said = journey.reason_is(&["IP_RPFILTER"]);
    if !said && !journey.silently_freed_in(&INPUT_ROUTING) {
        return None;
    }
    let (src, interface, site) = (journey.routed()?.0, journey.interface(), journey.here());
    let mode = journey.routing.rp_filter;
    let back = match journey.routing.back.as_ref().map(|route| route.target) {
        Some(Target::Via { link, .. }) => site.link(link).map(|link| link.name.as_str()),
        _ => None,
    };
    if !said && (mode != Some(1) || back == Some(interface) || site.has_address(src)) {
        return None;
    }
    let came = format!(
        "The {} from {src} came in by {interface}, but {}",
        journey.thing(),
        site.label
    );
    let own = format!("net/ipv4/conf/{interface}/rp_filter");
    let index = site.link_named(interface).map(|link| link.index);
    let is_numbered = site
        .addresses
        .iter()
        .any(|own| Some(own.link) == index && own.ip.is_ipv4());
    let diagnosis = match back {
        // The kernel takes the higher of the two, so loose (2) on the interface beats strict (1) on `all`.
        Some(back) if is_numbered => Diagnosis::judged(said, format!("{came} would answer by {back}, and its strict reverse-path filter forbids that."))
            .now(Command::sysctl(&own, 2).inside(site))
            .lasting(format!("route {src} through {interface}, or keep {}=2 in /etc/sysctl.d.", sysctl_name(&own))),
        Some(back) => Diagnosis::judged(said, format!("{came} would answer by {back}, and its reverse-path filter forbids that. Loose mode would not help, since {interface} has no address."))
            .lasting(format!("make the sender send from {src} by the link to {back}, or route {src} through {interface}. Turning the filter off takes rp_filter=0 on both {interface} and `all`.")),
        None => Diagnosis::judged(said, format!("{came} has no route back to it, so its reverse-path filter refused it."))
            .lasting(format!("add a route to {src} through {interface}.")),
    };
    Some(
        diagnosis
            .evidence_if("rp_filter", mode)
            .evidence("route_back", back.unwrap_or("none")),
    )
}

pub fn martian(journey: &Journey) -> Option<Diagnosis> {
    let said = journey.reason_is(&["IP_LOCAL_SOURCE", "IP_INVALID_SOURCE", "IP_LOCALNET"]);
    let ipv6_input = journey.freed_in(&["ip6_rcv_core", "ipv6_rcv"]);
    if !said && !ipv6_input && !journey.silently_freed_in(&INPUT_ROUTING) {
        return None;
    }
    let ((src, dst), interface) = (journey.routed()?, journey.interface());
    let (what, allow) = match src {
        _ if src.is_loopback() => ("its source is a loopback address", Some("route_localnet")),
        _ if dst.is_loopback() => (
            "its destination is a loopback address",
            Some("route_localnet"),
        ),
        IpAddr::V4(_) if journey.here().has_address(src) => (
            "its source is one of the receiver's own addresses",
            Some("accept_local"),
        ),
        _ if said || src.is_multicast() || src.is_unspecified() => {
            ("no host can have that source address", None)
        }
        _ => return None,
    };
    let explanation = format!(
        "The {} from {src} to {dst} came into {} by {interface}, and was refused because {what}.",
        journey.thing(),
        journey.here().label
    );
    let allow = allow.filter(|_| src.is_ipv4()).map(|setting| {
        Command::sysctl(&format!("net/ipv4/conf/{interface}/{setting}"), 1).inside(journey.here())
    });
    let advice = "unless this is meant, find what gives the packet that address: a duplicate address, or a NAT rule.";
    Some(
        Diagnosis::confirmed(explanation)
            .evidence("martian", what)
            .now(allow)
            .lasting(advice),
    )
}
