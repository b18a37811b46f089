//! The route in each namespace that a packet crossed.

use std::net::IpAddr;

use tracer_common::{TCP, UDP};

use crate::describe::inspector::Inspector;
use crate::describe::{Draft, NodeView};
use crate::journey::{Hop, Journey, Routing, Silence};
use crate::node::routes::{self, MAIN_TABLE, Query, Target};
use crate::node::{neighbours, procfs};
use crate::record::Kind;

/// Fills in the hops and the last one's routing. Returns each hop's namespace.
pub fn gather<'a>(view: &'a NodeView, draft: &Draft, journey: &mut Journey) -> Vec<Inspector<'a>> {
    let (event, mut crossed) = (&draft.event, Vec::new());
    let source = event.first_source().map(|end| end.ip);
    let has_addresses = event.dst.is_some();
    let destination = has_addresses.then(|| draft.flow.dst.ip());
    if draft.home.netns != draft.last.netns && !event.is_dropped_reply() {
        let home = view.inspector(&draft.home);
        let asked = event.first_destination().map(|end| end.ip);
        let asked = if draft.nat.netns == draft.home.netns {
            destination
        } else {
            asked
        };
        let arrived_on = (!draft.is_local).then_some(draft.home.ifindex);
        let first = hop(
            &home,
            Hop {
                source,
                destination: asked,
                ..Hop::at(home.site())
            },
            arrived_on,
            draft,
        );
        let between = between(view, draft, &first);
        journey.earlier.push(first);
        crossed.push(home);
        if let Some(between) = between {
            let blank = Hop {
                source,
                destination,
                ..Hop::at(between.site())
            };
            journey.earlier.push(hop(&between, blank, None, draft));
            crossed.push(between);
        }
    }

    let last = view.inspector(&draft.last);
    let is_outer = event.kind == Kind::Drop || journey.vanished();
    let (source, destination) = match event.tunnel.as_ref().filter(|_| is_outer) {
        Some(outer) => (Some(outer.src), Some(outer.dst)),
        None => {
            // Routing comes before SNAT.
            let seen = event.src.map(|_| draft.flow.src.ip());
            (
                seen.filter(|&seen| !last.has_address(seen)).or(source),
                destination,
            )
        }
    };
    let began_here =
        !draft.is_local && draft.home.netns == draft.last.netns && event.kind != Kind::Drop;
    let arrived_on = draft
        .arrived_on
        .or(began_here.then_some(draft.home.ifindex));
    let blank = Hop {
        source,
        destination,
        mark: draft.mark,
        ..journey.last.clone()
    };
    journey.last = hop(&last, blank, arrived_on, draft);
    journey.routing = last.inside(|| routing(view, journey)).unwrap_or_default();
    crossed.push(last);
    crossed
}

/// The namespace between the first and the last: where NAT was done, else the first's gateway.
fn between<'a>(view: &'a NodeView, draft: &Draft, first: &Hop) -> Option<Inspector<'a>> {
    let is_other = |netns: u32| netns != draft.home.netns && netns != draft.last.netns;
    if is_other(draft.nat.netns) {
        return Some(view.inspector(&draft.nat));
    }
    let (_, gateway) = first.way()?;
    let mut namespaces = view.node.namespaces();
    let router =
        namespaces.find(|namespace| namespace.own_addresses().any(|own| own == gateway))?;
    is_other(router.id.inode.0).then(|| view.inspector_of(Some(router)))
}

fn hop(namespace: &Inspector, mut hop: Hop, arrived_on: Option<u32>, draft: &Draft) -> Hop {
    let Some(destination) = hop.destination else {
        return hop;
    };
    let foreign = hop.source.filter(|&source| !hop.site.has_address(source));
    let has_ports = matches!(draft.flow.proto, TCP | UDP) && destination == draft.flow.dst.ip();
    namespace.inside(|| {
        let way_back = || match routes::route(&Query::to(foreign?))?.target {
            Target::Via { link, .. } => Some(link),
            _ => None,
        };
        let link = arrived_on
            .or_else(way_back)
            .and_then(|index| hop.site.link(index));
        hop.arrived_on = link
            .map(|link| link.name.clone())
            .filter(|_| foreign.is_some());
        let arrived_on = link.map(|link| link.index).zip(hop.arrived_on.clone());
        let is_own = foreign.is_none() && draft.sender.global_pid != 0;
        hop.route = routes::route(&Query {
            source: hop
                .source
                .filter(|_| foreign.is_none() || arrived_on.is_some()),
            destination,
            mark: hop.mark,
            arrived_on,
            uid: is_own.then_some(draft.sender.uid),
            service: has_ports.then_some((draft.flow.proto, draft.flow.dport)),
        });
        Some(())
    });
    hop
}

/// Call it inside the last namespace.
fn routing(view: &NodeView, journey: &Journey) -> Option<Routing> {
    let (hop, destination) = (&journey.last, journey.last.destination?);
    let mut routing = Routing::default();
    if journey.dropped().is_some_and(|dropped| dropped.arrived) {
        let (interface, is_on) = (journey.interface(), |name: &str| {
            Some(procfs::sysctl(name)? != 0)
        });
        if destination.is_ipv4() {
            // The interface's own setting decides, and `ip_forward` sets that of all.
            routing.forwards = is_on(&format!("net/ipv4/conf/{interface}/forwarding"));
            routing.forwards_all = is_on("net/ipv4/ip_forward");
            let mode = |interface| procfs::sysctl(&format!("net/ipv4/conf/{interface}/rp_filter"));
            routing.rp_filter = mode(interface).max(mode("all"));
        } else {
            // From Linux 6.17, one interface can forward while the switch for all is off.
            let forced = is_on(&format!("net/ipv6/conf/{interface}/force_forwarding"));
            routing.forwards_all = is_on("net/ipv6/conf/all/forwarding");
            routing.forwards = routing.forwards_all.max(forced);
        }
    }
    if hop.arrived_on.is_some() || journey.silence() == Some(Silence::Delivered) {
        routing.back = hop
            .source
            .and_then(|source| route_back(hop, source, destination));
    }
    if let Some((link, next)) = hop.way() {
        routing.next_hop_answers = neighbours::answers(next, link.index);
        let own = hop.route.as_ref().and_then(|route| route.prefix);
        let is_suspect = next == destination || link.vpn().is_some();
        if is_suspect && journey.reply().is_none() {
            let mut others = routes::covering(destination).into_iter();
            routing.otherwise =
                others.find(|route| route.table == Some(MAIN_TABLE) && route.prefix != own);
        }
    }
    if journey.reason_is(&["NEIGH_CREATEFAIL"]) || journey.freed_in(&["ip_finish_output2"]) {
        routing.neighbour_limit = neighbours::limit(destination);
    }
    let mut namespaces = view.node.namespaces();
    routing.destination_is_local =
        namespaces.any(|namespace| namespace.own_addresses().any(|own| own == destination));
    Some(routing)
}

fn route_back(hop: &Hop, client: IpAddr, server: IpAddr) -> Option<routes::Route> {
    let onward = hop.way().map(|(link, _)| (link.index, link.name.clone()));
    let is_own = hop.site.has_address(server);
    routes::route(&Query {
        source: (is_own || onward.is_some()).then_some(server),
        arrived_on: onward.filter(|_| !is_own),
        ..Query::to(client)
    })
}
