//! Packets, and replies, for which there is no route.

use std::net::IpAddr;

use super::facts::quote;
use super::{Case, Diagnosis, IcmpError, Known};
use crate::node::routes::Route;
use crate::record::{Fate, Kind, Proto, Severity};

/// The functions that free what a route refuses.
const REFUSE: [&str; 4] = ["ip_error", "ip6_pkt_drop", "dst_discard", "dst_discard_out"];

pub const NO_ROUTE: Known = Known {
    id: "no-route",
    meaning: "There is no route to the destination, or only a blackhole, unreachable or prohibit route. The same holds for a server's route back to its client.",
    confirm: "ip route get ADDRESS, inside that namespace.",
    remedy: "Add the route, or remove the one that refuses. In a pod, the CNI plug-in sets the routes.",
    recognise: |case| {
        reported(case)
            .or_else(|| onward(case))
            .or_else(|| back(case))
    },
};

fn destination(case: &Case) -> Option<IpAddr> {
    case.routed().map(|(_, dst)| dst).or(case.event.dst)
}

fn reported(case: &Case) -> Option<Diagnosis> {
    let (dst, IcmpError::NoRoute(router)) = (destination(case)?, case.signs.icmp?) else {
        return None;
    };
    let explanation =
        format!("The router {router}, beyond this node, reports that it has no route to {dst}.");
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(format!("add a route to {dst} on {router}."))
            .evidence("icmp_from", router),
    )
}

fn onward(case: &Case) -> Option<Diagnosis> {
    let dst = destination(case)?;
    let errno = case.event.errno.as_deref();
    let refused_call =
        errno.filter(|&errno| case.event.kind == Kind::SocketError && errno != "EPERM");
    let said = case.reason_is(&["IP_INNOROUTES", "IP_OUTNOROUTES"]);
    if !(refused_call.is_some() || said || case.freed_in(&REFUSE)) {
        return None;
    }
    let route = case
        .signs
        .route_error
        .and_then(Route::from_errno)
        .or_else(|| case.here.route(dst, case.signs.mark));
    let refusal = match (route, refused_call) {
        (Some(Route::Refusing(kind)), _) => Some(kind),
        _ if said => None,
        // These two have many other sources.
        (_, Some("EINVAL" | "EACCES")) => return None,
        (Some(Route::Missing), _) | (None, Some(_)) => None,
        // An ICMP error about an earlier packet also comes back as one of these errnos.
        _ => return None,
    };
    let effect = match refused_call {
        Some(errno) => format!("{} got {errno} before any packet was sent", case.sender()),
        None => format!("the {} was discarded", case.thing()),
    };
    let diagnosis = describe(case, dst, refusal, &effect);
    Some(if refused_call.is_some() && is_address_probe(case, dst) {
        diagnosis.severity(Severity::Info)
    } else {
        diagnosis
    })
}

/// A server with no route to its client fails before its reply is a packet.
fn back(case: &Case) -> Option<Diagnosis> {
    let (client, server) = (case.event.src?, case.event.dst?);
    let reached = case.fate()? == &Fate::Delivered;
    // A socket in a VRF, or one that replies to a link-local address, has routes of its own.
    let in_doubt = case.here.links().iter().any(|link| link.kind == "vrf")
        || matches!(client, IpAddr::V6(client) if client.is_unicast_link_local());
    if !reached || in_doubt || case.signs.reply_seen {
        return None;
    }
    let refusal = match case.here.route_from(server, client)? {
        Route::Refusing(kind) => Some(kind),
        Route::Missing => None,
        Route::Via { .. } | Route::Local => return None,
    };
    let effect = format!(
        "{} cannot reply to the {} that reached it",
        case.destination(),
        case.thing()
    );
    Some(describe(case, client, refusal, &effect))
}

/// `refusal` is the type of the route to `dst`, if there is one.
fn describe(case: &Case, dst: IpAddr, refusal: Option<&str>, effect: &str) -> Diagnosis {
    let (what, fix) = match refusal {
        Some(kind) => {
            let ip = if dst.is_ipv4() { "ip" } else { "ip -6" };
            (
                format!("only a route of type {kind} to {dst}"),
                format!(
                    "remove that route (`{}` lists it, or else `{}`), or add a more specific one.",
                    case.here
                        .shell(format!("{ip} route show table all type {kind}")),
                    case.here.shell(format!("{ip} rule")),
                ),
            )
        }
        None => {
            let link = match case.here.links() {
                [loopback, only] if loopback.index == 1 => quote(&only.name),
                _ => "INTERFACE".into(),
            };
            (
                format!("no route to {dst}"),
                format!(
                    "add one, or a default route: `{}`.",
                    case.here
                        .shell(format!("ip route add {dst} via GATEWAY dev {link}"))
                ),
            )
        }
    };
    Diagnosis::confirmed(format!(
        "There is {what} in {}, so {effect}.",
        case.here.label()
    ))
    .lasting(fix)
    .evidence("route", what)
}

/// To sort the addresses in an answer, resolver libraries connect a UDP socket to each, Go's to
/// port 53, and expect some to fail.
pub(super) fn is_address_probe(case: &Case, dst: IpAddr) -> bool {
    let pid = case.event.process.as_ref().and_then(|process| process.pid);
    case.event.proto == Some(Proto::Udp)
        && case.event.syscall.as_deref() == Some("connect")
        && (case.signs.follows_answer || case.event.dport != Some(53))
        && !case.signs.known_resolver
        && !pid.is_some_and(|pid| case.here.nameservers(pid).contains(&dst))
}
