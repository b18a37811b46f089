//! Packets refused for their source address.

use std::net::IpAddr;

use super::facts::sysctl_name;
use super::{Case, Diagnosis, Known};

/// Where input routing frees what it refuses. The compiler may inline the first into the others.
const INPUT_ROUTING: [&str; 3] = ["ip_rcv_finish_core", "ip_rcv_finish", "ip_rcv"];

pub const REVERSE_PATH: Known = Known {
    id: "reverse-path-filter",
    meaning: "The packet came in by one interface, the route back to its source leaves by another, and rp_filter is strict.",
    confirm: "sysctl -a -r '\\.rp_filter' and ip route get SOURCE; nstat -az TcpExtIPReversePathFilter counts them.",
    remedy: "Make the routes symmetric, or set rp_filter to 2 (loose) on that interface.",
    recognise: reverse_path,
};

fn reverse_path(case: &Case) -> Option<Diagnosis> {
    let said = case.reason_is(&["IP_RPFILTER"]);
    if !said && !case.silently_freed_in(&INPUT_ROUTING) {
        return None;
    }
    let (src, interface) = (case.routed()?.0, case.interface());
    let own = format!("net/ipv4/conf/{interface}/rp_filter");
    // The kernel takes the higher of the two, so loose (2) on the interface beats strict (1) on `all`.
    let mode = case
        .here
        .sysctl(&own)
        .max(case.here.sysctl("net/ipv4/conf/all/rp_filter"));
    let back = case.here.way_to(src, 0).map(|(link, _)| link.name.as_str());
    if !said && (mode != Some(1) || back == Some(interface) || case.here.has_address(src)) {
        return None;
    }
    let (place, setting) = (case.here.label(), sysctl_name(&own));
    let diagnosis = match back {
        Some(back) => Diagnosis::judged(said, format!("The {} from {src} came in by {interface}, but {place} would answer by {back}, and its strict reverse-path filter forbids that.", case.thing()))
            .now(case.here.shell(format!("sysctl -w {setting}=2")))
            .lasting(format!("route {src} through {interface}, or keep {setting}=2 in /etc/sysctl.d.")),
        None => Diagnosis::judged(said, format!("The {} from {src} came in by {interface}, but {place} has no route back to it, so its reverse-path filter refused it.", case.thing()))
            .lasting(format!("add a route to {src} through {interface}.")),
    };
    Some(
        diagnosis
            .evidence_if("rp_filter", mode)
            .evidence("route_back", back.unwrap_or("none")),
    )
}

pub const MARTIAN: Known = Known {
    id: "martian-source",
    meaning: "The packet's address is impossible on that interface: the receiver's own, a loopback one, or zero.",
    confirm: "sysctl -w net.ipv4.conf.all.log_martians=1, then dmesg.",
    remedy: "Remove the duplicate address, or the NAT rule that writes it. accept_local and route_localnet allow it on purpose.",
    recognise: martian,
};

fn martian(case: &Case) -> Option<Diagnosis> {
    let said = case.reason_is(&["IP_LOCAL_SOURCE", "IP_INVALID_SOURCE", "IP_LOCALNET"]);
    let ipv6_input = case.freed_in(&["ip6_rcv_core", "ipv6_rcv"]);
    if !said && !ipv6_input && !case.silently_freed_in(&INPUT_ROUTING) {
        return None;
    }
    let ((src, dst), interface) = (case.routed()?, case.interface());
    let (what, allow) = match src {
        _ if src.is_loopback() => ("its source is a loopback address", Some("route_localnet")),
        _ if dst.is_loopback() => (
            "its destination is a loopback address",
            Some("route_localnet"),
        ),
        IpAddr::V4(_) if case.here.has_address(src) => (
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
        case.thing(),
        case.here.label()
    );
    let mut diagnosis = Diagnosis::confirmed(explanation).evidence("martian", what);
    if let Some(allow) = allow.filter(|_| src.is_ipv4()) {
        diagnosis = diagnosis.now(case.here.shell(format!(
            "sysctl -w {}=1",
            sysctl_name(&format!("net/ipv4/conf/{interface}/{allow}"))
        )));
    }
    Some(diagnosis.lasting("unless this is meant, find what gives the packet that address: a duplicate address, or a NAT rule."))
}
