//! Makes a whole record of what the capture loop found.

mod failure;
mod outcome;

use std::collections::HashSet;
use std::net::IpAddr;

use tracer_common::{Place, Sender};

use super::Surroundings;
use super::fields::set_fold;
use super::inspector::Inspector;
use super::queue::{Fold, Subject};
use crate::diagnose::{self, Case, Facts, Signs};
use crate::kernel::Names;
use crate::kernel::probes::Probes;
use crate::netfilter::Verdict;
use crate::node::links::vpn_kind;
use crate::node::wireguard::peer_for;
use crate::packet::Expect;
use crate::pods::cluster::Cluster;
use crate::record::{Asker, Event, Header, Kind, ResolverStats, Scope, Vpn, VpnKind, VpnPeer};

pub struct Describer {
    pub surroundings: Surroundings,
    names: Names,
    cluster: Cluster,
    probes: Option<Probes>,
    node_name: String,
    scope: Scope,
    /// From the latest figures.
    resolvers: Vec<IpAddr>,
    top_asker: Option<(String, u64)>,
    /// The troubles with rulesets that have had their line.
    reported: HashSet<String>,
}

/// An event with the fields that the kernel gave, and what is needed to fill in the rest.
struct Draft {
    event: Event,
    signs: Signs,
    time: u64,
    sender: Sender,
    here: Place,
    home: Place,
    resolver: Place,
    nat: Place,
    /// The client's packet began in `home`.
    is_local: bool,
    /// The drivers of `interface` and `out_interface`, as the kernel side saw them.
    drivers: [String; 2],
    verdict: Option<Verdict>,
}

impl Draft {
    fn new(event: Event, time: u64, here: Place) -> Self {
        let (signs, sender, drivers) = Default::default();
        Self {
            event,
            signs,
            time,
            sender,
            here,
            home: here,
            resolver: here,
            nat: here,
            is_local: false,
            drivers,
            verdict: None,
        }
    }
}

impl Describer {
    pub fn new(
        surroundings: Surroundings,
        names: Names,
        cluster: Cluster,
        probes: Option<Probes>,
        header: &Header,
    ) -> Self {
        let (resolvers, top_asker, reported) = Default::default();
        Self {
            surroundings,
            names,
            cluster,
            probes,
            node_name: header.node.clone(),
            scope: header.scope.clone(),
            resolvers,
            top_asker,
            reported,
        }
    }

    pub(super) fn note_figures(&mut self, resolvers: &[ResolverStats], askers: &[Asker]) {
        self.resolvers = resolvers
            .iter()
            .filter(|resolver| resolver.latency_ms.is_some())
            .map(|resolver| resolver.address.ip())
            .collect();
        let name = |asker: &Asker| {
            asker
                .pod
                .as_ref()
                .map_or_else(|| asker.address.to_string(), ToString::to_string)
        };
        self.top_asker = askers.first().map(|asker| (name(asker), asker.queries));
    }

    fn expectation(&self, ports: impl IntoIterator<Item = u16> + Clone) -> Expect {
        let among = |list: &[u16]| ports.clone().into_iter().any(|port| list.contains(&port));
        match () {
            () if among(&self.scope.dns_ports) => Expect::Dns,
            () if among(&self.scope.ports) => Expect::MaybeDns,
            () => Expect::Other,
        }
    }

    pub(super) fn describe(&mut self, subject: &Subject, fold: Fold) -> Event {
        let mut draft = match subject {
            Subject::Failed(failed) => self.draft_failure(failed),
            Subject::Outcome(outcome) => self.draft_outcome(outcome),
        };
        let (event, signs) = (&mut draft.event, &mut draft.signs);
        let [here, home, resolver, nat] = [draft.here, draft.home, draft.resolver, draft.nat]
            .map(|place| self.surroundings.inspector(&place));
        event.node = Some(self.node_name.clone());
        event.netns =
            (draft.here.netns != 0).then(|| self.surroundings.netns((&draft.here).into()));
        event.vpn = self
            .vpn(event, &draft.drivers, &here)
            .or_else(|| self.vpn_at(&draft.home, event, &home));
        self.surroundings.name(
            event,
            &draft.sender,
            draft.is_local.then_some(&draft.home),
            &here,
            draft.time,
        );
        self.cluster.annotate(event);
        set_fold(event, fold);
        if event.kind != Kind::Answer {
            signs.timeout_seconds = self.scope.dns_timeout_ms as f64 / 1000.0;
            let case = Case {
                event,
                signs,
                verdict: draft.verdict.as_ref(),
                here: &here,
                home: &home,
                resolver: &resolver,
                nat: &nat,
            };
            if let Some((cause, diagnosis)) = diagnose::diagnose(&case) {
                diagnosis.record(cause, event);
                diagnose::cluster::refine(event, &self.cluster.view());
            }
        }
        draft.event
    }

    /// The VPN that it came from, or else the one that it was going to.
    fn vpn(&self, event: &Event, drivers: &[String; 2], here: &Inspector) -> Option<Vpn> {
        let leaves = event.out_interface.is_some() && event.interface == event.out_interface;
        let came = event
            .interface
            .as_deref()
            .filter(|_| !leaves)
            .and_then(|name| self.vpn_on(name, &drivers[0], event.first_source()?.ip, here));
        came.or_else(|| {
            self.vpn_on(
                event.out_interface.as_deref()?,
                &drivers[1],
                event.dst?,
                here,
            )
        })
        .or(event.vpn.clone())
    }

    /// The VPN on which its lookup was first seen.
    fn vpn_at(&self, place: &Place, event: &Event, home: &Inspector) -> Option<Vpn> {
        let (client, server) = (event.first_source()?.ip, event.first_destination()?.ip);
        self.vpn_on(
            &super::subject::text(&place.name),
            "",
            if home.has_address(client) {
                server
            } else {
                client
            },
            home,
        )
    }

    fn vpn_on(
        &self,
        interface: &str,
        driver: &str,
        far_end: IpAddr,
        facts: &dyn Facts,
    ) -> Option<Vpn> {
        let link = facts.link_named(Some(interface));
        let named = || {
            self.scope
                .vpn_interfaces
                .iter()
                .any(|name| name == interface)
                .then(|| vpn_kind(driver).unwrap_or(VpnKind::Other("other".into())))
        };
        let kind = link
            .map_or_else(|| vpn_kind(driver), |link| link.vpn())
            .or_else(named)?;
        let peers = link
            .filter(|_| kind == VpnKind::Wireguard)
            .and_then(|link| facts.wireguard_peers(link))
            .unwrap_or_default();
        let only = peers.first().filter(|_| peers.len() == 1);
        let peer = peer_for(&peers, far_end).or(only).map(|peer| VpnPeer {
            key: peer.key.clone(),
            endpoint: peer.endpoint,
        });
        Some(Vpn { kind, peer })
    }
}
