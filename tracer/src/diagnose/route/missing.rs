//! Packets, and replies, for which there is no route.

use std::net::IpAddr;

use super::chosen_by;
use crate::diagnose::{Command, Diagnosis, client, command, filter, nat};
use crate::journey::{IcmpError, Journey, Sign, Silence};
use crate::node::routes::Target;
use crate::record::{Errno, Severity};

/// The functions that free what a route refuses.
const REFUSE: [&str; 4] = ["ip_error", "ip6_pkt_drop", "dst_discard", "dst_discard_out"];

pub fn reported(journey: &Journey) -> Option<Diagnosis> {
    let (dst, IcmpError::NoRoute(router)) = (journey.last.destination?, journey.icmp()?) else {
        return None;
    };
    let explanation =
        format!("The router {router}, beyond this node, reports that it has no route to {dst}.");
    let diagnosis = Diagnosis::confirmed(explanation)
        .and(client::who_chose_the_server(journey))
        .lasting(format!("add a route to {dst} on {router}."))
        .evidence("icmp_from", router);
    Some(nat::note_former_endpoint(diagnosis, journey))
}

pub fn onward(journey: &Journey) -> Option<Diagnosis> {
    let dst = journey.last.destination?;
    let is_call = matches!(journey.sign, Sign::CallFailed { .. });
    let refused_call = journey
        .event
        .errno
        .as_ref()
        .filter(|&errno| is_call && *errno != Errno::NotPermitted);
    let said = journey.reason_is(&["IP_INNOROUTES", "IP_OUTNOROUTES"]);
    if !(refused_call.is_some() || said || journey.freed_in(&REFUSE)) {
        return None;
    }
    let given = journey
        .dropped()
        .and_then(|dropped| Target::from_errno(dropped.route_error?));
    let target = given.or(journey.last.route.as_ref().map(|route| route.target));
    let refusal = match (target, refused_call) {
        (Some(Target::Refusing(kind)), _) => Some(kind),
        _ if said => None,
        // These have many other sources.
        (_, Some(Errno::Invalid | Errno::AccessDenied | Errno::AddressNotAvailable)) => {
            return None;
        }
        (Some(Target::Missing), _) | (None, Some(_)) => None,
        // An ICMP error about an earlier packet also comes back as one of these errnos.
        _ => return None,
    };
    let effect = match refused_call {
        Some(errno) => format!(
            "{} got {errno} before any packet was sent",
            journey.sender()
        ),
        None => format!("the {} was discarded", journey.thing()),
    };
    let diagnosis = describe(journey, dst, refusal, &effect)
        .and(chosen_by(&journey.last))
        .and(client::who_chose_the_server(journey));
    Some(match journey.sign {
        Sign::CallFailed {
            is_address_probe: true,
        } => diagnosis.severity(Severity::Info),
        _ => nat::note_former_endpoint(diagnosis, journey),
    })
}

/// A packet is routed again when the output hook changes its destination or its mark, and
/// netfilter drops it if that fails.
pub fn after_netfilter(journey: &Journey) -> Option<Diagnosis> {
    if journey.dropped()?.arrived || !filter::may_be_no_rule(journey) {
        return None;
    }
    let (hop, dst) = (&journey.last, journey.last.destination?);
    let refusal = match hop.route.as_ref()?.target {
        Target::Refusing(kind) => Some(kind),
        Target::Missing => None,
        _ => return None,
    };
    let change = match journey.nat.to {
        Some(_) => format!("after DNAT from {}", journey.asked()),
        None if hop.mark != 0 => format!("with its new mark {:#x}", hop.mark),
        None => return None,
    };
    let effect = format!(
        "the {} was dropped when it was routed again {change}. No firewall rule dropped it",
        journey.thing()
    );
    Some(
        describe(journey, dst, refusal, &effect)
            .and(chosen_by(hop))
            .without_rule(),
    )
}

/// A server with no route to its client fails before its reply is a packet.
pub fn back(journey: &Journey) -> Option<Diagnosis> {
    let client = journey.event.src?;
    // A socket in a VRF, or one that replies to a link-local address, has routes of its own.
    let in_doubt = journey.here().links.iter().any(|link| link.kind == "vrf")
        || matches!(client, IpAddr::V6(client) if client.is_unicast_link_local());
    if journey.silence()? != Silence::Delivered || in_doubt {
        return None;
    }
    let refusal = match journey.routing.back.as_ref()?.target {
        Target::Refusing(kind) => Some(kind),
        Target::Missing => None,
        Target::Via { .. } | Target::Local => return None,
    };
    let effect = format!(
        "{} cannot reply to the {} that reached it",
        journey.destination(),
        journey.thing()
    );
    Some(describe(journey, client, refusal, &effect))
}

/// `refusal` is the type of the route to `dst`, if there is one.
fn describe(journey: &Journey, dst: IpAddr, refusal: Option<&str>, effect: &str) -> Diagnosis {
    let site = journey.here();
    let ip = |rest: Command| {
        if dst.is_ipv4() {
            command!("ip")
        } else {
            command!("ip -6")
        }
        .with([rest])
        .inside(site)
    };
    let route = journey
        .last
        .route
        .as_ref()
        .filter(|_| journey.last.destination == Some(dst));
    let (what, fix) = match (
        refusal,
        route.and_then(|route| route.prefix.zip(route.table)),
    ) {
        (Some(kind), Some((prefix, table))) => (
            format!("only a route of type {kind} to {dst}"),
            match prefix.prefix_len() {
                0 => format!(
                    "give table {table} a real route again; if a VPN fills it, bring that VPN up."
                ),
                _ => format!(
                    "add a more specific route, or remove that one if it is left over: `{}`.",
                    ip(command!("route del {} {} table {}", kind, prefix, table))
                ),
            },
        ),
        (Some(kind), None) => (
            format!("only a route of type {kind} to {dst}"),
            format!(
                "remove that route (`{}` lists it, or else `{}`), or add a more specific one.",
                ip(command!("route show table all type {}", kind)),
                ip(command!("rule")),
            ),
        ),
        (None, _) => {
            let link = match &site.links[..] {
                [loopback, only] if loopback.index == 1 => &only.name,
                _ => "INTERFACE",
            };
            let add = command!("ip route add {} via GATEWAY dev {}", dst, link).inside(site);
            (
                format!("no route to {dst}"),
                format!("add one, or a default route: `{add}`."),
            )
        }
    };
    Diagnosis::confirmed(format!("There is {what} {}, so {effect}.", site.at()))
        .lasting(fix)
        .evidence("route", what)
}
