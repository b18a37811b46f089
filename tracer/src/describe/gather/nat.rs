//! What NAT did to a packet, what it would do now, and what it left undone.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::describe::inspector::Inspector;
use crate::describe::{Draft, NodeView};
use crate::journey::{Journey, Nat, Silence, Unmasqueraded};
use crate::netfilter::{Interface, NewFlow, Tuple};
use crate::node::routes::{self, Query, Target};
use crate::node::{ipvs, procfs};
use crate::record::End;

pub fn gather(view: &NodeView, draft: &Draft, journey: &Journey, crossed: &[Inspector]) -> Nat {
    let (event, place) = (&draft.event, view.inspector(&draft.nat));
    let mut nat = Nat::default();
    let (Some(asked), Some(proto)) = (event.first_destination(), &event.proto) else {
        return nat;
    };
    let service = asked.port.map(|port| SocketAddr::new(asked.ip, port));
    let now = draft.flow.destination();
    if service.is_some_and(|service| service != now) && !event.is_dropped_reply() {
        (nat.site, nat.to) = (Some(place.site()), Some(now));
        let flow = event
            .first_source()
            .map(|client| new_flow(&place, draft, client, asked));
        let ask = |flow| {
            place
                .ask_rules(|rules, key| rules.destination_nat(key, &flow))?
                .ok()
        };
        nat.targets = flow.and_then(ask);
    }
    if nat.to.is_some() || journey.dropped().is_some() {
        // With no server to translate it to, IPVS drops it where it is.
        let places = || crossed.last().into_iter().chain([&place]);
        nat.ipvs_servers = service.and_then(|service| {
            places().find_map(|place| place.inside(|| ipvs::usable_servers(proto, service)))
        });
    }
    let from = match (journey.silence(), journey.dropped()) {
        (Some(Silence::UnexpectedSource(from)), _) => Some(from),
        (_, dropped) => dropped.and_then(|dropped| dropped.unexpected_source),
    };
    if let Some(from) = from {
        (nat.site, nat.asked) = (Some(place.site()), draft.asked);
        nat.bridge = place.inside(|| bridge_to(&place, from.ip()));
    }
    if journey.vanished() && event.tunnel.is_none() {
        nat.unmasqueraded = unmasqueraded(draft, journey, crossed);
    }
    nat
}

/// The same packet as the first of a new connection through a namespace.
fn new_flow(place: &Inspector, draft: &Draft, source: End, destination: End) -> NewFlow {
    NewFlow {
        protocol: draft.flow.proto,
        tuple: Tuple {
            src: source.ip,
            sport: source.port.unwrap_or(0),
            dst: destination.ip,
            dport: destination.port.unwrap_or(0),
        },
        local: place.has_address(source.ip),
        arrived_on: None,
        local_addresses: place.addresses().collect(),
    }
}

fn bridge_to(place: &Inspector, address: IpAddr) -> Option<(String, Option<i64>)> {
    let Target::Via { link, .. } = routes::route(&Query::to(address))?.target else {
        return None;
    };
    let bridge = place
        .namespace?
        .link(link)
        .filter(|link| link.kind == "bridge")?;
    let tool = if address.is_ipv4() {
        "iptables"
    } else {
        "ip6tables"
    };
    let setting = procfs::sysctl(&format!("net/bridge/bridge-nf-call-{tool}"));
    Some((bridge.name.clone(), setting))
}

fn unmasqueraded(draft: &Draft, journey: &Journey, crossed: &[Inspector]) -> Option<Unmasqueraded> {
    let (event, home) = (&draft.event, journey.home());
    let (source, destination) = (event.source()?, event.destination()?);
    if event.first_source()?.ip != source.ip {
        return None;
    }
    let (hop, place, from, to) = journey.hops().zip(crossed).find_map(|(hop, place)| {
        let from = hop.site.link_named(hop.arrived_on.as_deref()?)?;
        let (to, _) = hop.way().filter(|(to, _)| to.vpn().is_none())?;
        let is_hidden = from.vpn().is_some() || home.is_workload() && draft.is_local;
        is_hidden.then_some((hop, place, from, to))
    })?;
    let rules = |destination| {
        let flow = NewFlow {
            arrived_on: Some(Interface {
                index: from.index,
                name: from.name.clone(),
            }),
            ..new_flow(place, draft, source, destination)
        };
        place
            .ask_rules(|rules, key| rules.source_nat(key, &flow))?
            .ok()
    };
    // Documentation addresses stand for the internet, which no rule is written to spare.
    let ip = match destination.ip {
        IpAddr::V4(_) => Ipv4Addr::new(203, 0, 113, 251).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
    };
    let own = rules(destination)?;
    let outward = rules(End { ip, ..destination }).filter(|_| own.iter().all(|nat| !nat.fits));
    Some(Unmasqueraded {
        site: hop.site.clone(),
        from: from.clone(),
        to: to.clone(),
        rules: own,
        exempting: outward.into_iter().flatten().find(|nat| nat.fits),
    })
}
