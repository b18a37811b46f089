//! Which findings are only symptoms of another, on the same node or a different one.

use std::net::{IpAddr, SocketAddr};

use jiff::SignedDuration;

use super::Group;
use crate::record::Cause::{self, *};
use crate::record::{Event, Kind, Stage};

/// How long before or after its root a symptom may show, clock skew included.
const SLACK: SignedDuration = SignedDuration::from_secs(30);

/// What a client sees of a resolver that is in trouble.
const RESOLVER_SYMPTOMS: &[Cause] = &[
    ResolverSilent,
    ResolverError,
    ResolverSlow,
    NoListener,
    LostBeyondNode,
];

/// For each group, the index of the root that it is a symptom of. The groups come worst first.
pub fn roots(groups: &[&Group]) -> Vec<Option<usize>> {
    let mut parents = vec![None; groups.len()];
    let top = |parents: &[Option<usize>], at: usize| {
        std::iter::successors(Some(at), |&at| parents[at]).last()
    };
    for (at, symptom) in groups
        .iter()
        .enumerate()
        .filter(|(_, group)| may_be_symptom(group))
    {
        parents[at] = (0..groups.len()).find(|&other| {
            let root = groups[other];
            !root.is_rest
                && root.first.duration_since(symptom.last) < SLACK
                && symptom.first.duration_since(root.last) < SLACK
                && explains(&root.sample, &symptom.sample)
                && top(&parents, other) != Some(at)
        });
    }
    (0..groups.len())
        .map(|at| top(&parents, at).filter(|&root| root != at))
        .collect()
}

fn is(event: &Event, causes: &[Cause]) -> bool {
    event
        .cause
        .as_ref()
        .is_some_and(|cause| causes.contains(cause))
}

fn may_be_symptom(group: &Group) -> bool {
    let others = [
        ServiceNoEndpoints,
        NeighbourUnreachable,
        NameNotFound,
        FragmentLost,
        TunnelDown,
        TunnelMismatch,
        WireguardNoHandshake,
        MissingMasquerade,
    ];
    !group.is_rest && (is(&group.sample, RESOLVER_SYMPTOMS) || is(&group.sample, &others))
}

fn address(event: &Event, stage: Stage, field: &str) -> Option<IpAddr> {
    let text = event.step(stage)?.text(field)?;
    text.parse()
        .ok()
        .or_else(|| Some(text.parse::<SocketAddr>().ok()?.ip()))
}

/// The server that it reached or was to reach, after NAT.
fn server(event: &Event) -> Option<IpAddr> {
    let end = if event.is_dropped_reply() {
        event.src
    } else {
        event.dst
    };
    address(event, Stage::Server, "address").or(end)
}

/// The server as its client addressed it.
fn asked(event: &Event) -> Option<IpAddr> {
    let end = if event.is_dropped_reply() {
        event.source()
    } else {
        event.first_destination()
    };
    Some(end?.ip)
}

fn same<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.is_some() && one == other
}

fn explains(root: &Event, symptom: &Event) -> bool {
    let same_node = root.node == symptom.node;
    // A loopback address means another server in each namespace.
    let same_server = same(server(root), server(symptom))
        && (root.netns == symptom.netns || server(root).is_some_and(|ip| !ip.is_loopback()));
    let by_resolver = root
        .step(Stage::Client)
        .is_some_and(|client| client.fields.contains_key("is_resolver"));
    match symptom.cause.as_ref().unwrap_or(&Unknown) {
        ServiceNoEndpoints => {
            is(root, &[ResolverLoop, ResolverOverloaded])
                && root.pod.is_some()
                && symptom.ports().any(|port| port == 53)
        }
        NeighbourUnreachable => is(root, &[WrongRoute, StaleConntrack]) && same_server,
        NameNotFound => {
            is(root, &[ResolversDisagree, WrongResolver]) && same(root.qname(), symptom.qname())
        }
        FragmentLost => {
            same_node
                && root.kind == Kind::Drop
                && !is(root, &[FragmentLost])
                && same(root.src, symptom.dst)
        }
        TunnelDown | WireguardNoHandshake => {
            let peer = address(symptom, Stage::Tunnel, "peer");
            same_node
                && root.kind == Kind::Drop
                && root.cause != symptom.cause
                && (same(root.src, peer) || same(root.dst, peer))
        }
        TunnelMismatch => {
            let is_its_tunnel = same_node && root.netns == symptom.netns && root.vpn == symptom.vpn;
            is(root, &[TunnelMismatch])
                && is_its_tunnel
                && (&root.kind, &symptom.kind) == (&Kind::Drop, &Kind::Timeout)
        }
        MissingMasquerade => is(root, &[IpsecPolicyMissed]) && same_server,
        _ => {
            let at_server = [
                ResolverOverloaded,
                ResolverRateLimited,
                SocketBufferFull,
                ResolverIgnoresClient,
                ResolverLoop,
            ];
            let on_the_way = [
                WrongRoute,
                MissingMasquerade,
                ServiceNotTranslated,
                StaleConntrack,
                TunnelDown,
                TunnelMismatch,
                FragmentLost,
            ];
            let is_upstream =
                same_node && same(address(symptom, Stage::Upstream, "server"), asked(root));
            let client = if root.is_dropped_reply() {
                root.dst
            } else {
                root.first_source().map(|end| end.ip)
            };
            let is_its_resolver =
                by_resolver && same(client.filter(|ip| !ip.is_loopback()), server(symptom));
            let in_its_loop = is(root, &[ResolverLoop]) && same_node && root.netns == symptom.netns;
            is_upstream
                || is_its_resolver
                || in_its_loop
                || same_server
                    && (is(root, &at_server)
                        || is(root, &on_the_way) && is(symptom, &[LostBeyondNode]))
        }
    }
}
