//! A record's `vpn` field.

use std::net::IpAddr;

use super::fields::text;
use super::inspector::Inspector;
use super::{Describer, Draft};
use crate::node::links::vpn_kind;
use crate::node::wireguard::{self, peer_for};
use crate::record::{Vpn, VpnKind, VpnPeer};

impl Describer {
    /// The VPN that it came from, else the one that it was going to, else the one on which its
    /// lookup was first seen.
    pub(super) fn vpn(&self, draft: &Draft) -> Option<Vpn> {
        let event = &draft.event;
        let [here, home] = [&draft.here, &draft.home].map(|place| self.view.inspector(place));
        let leaves = event.out_interface.is_some() && event.interface == event.out_interface;
        let came = || {
            let name = event.interface.as_deref().filter(|_| !leaves)?;
            self.vpn_on(name, &draft.drivers[0], event.first_source()?.ip, &here)
        };
        let going = || {
            self.vpn_on(
                event.out_interface.as_deref()?,
                &draft.drivers[1],
                event.dst?,
                &here,
            )
        };
        let began = || {
            let (client, server) = (event.first_source()?.ip, event.first_destination()?.ip);
            let far_end = if home.has_address(client) {
                server
            } else {
                client
            };
            self.vpn_on(&text(&draft.home.name), "", far_end, &home)
        };
        came().or_else(going).or(event.vpn.clone()).or_else(began)
    }

    fn vpn_on(
        &self,
        interface: &str,
        driver: &str,
        far_end: IpAddr,
        place: &Inspector,
    ) -> Option<Vpn> {
        let link = place.links().iter().find(|link| link.name == interface);
        let named = || {
            let is_named = self
                .scope
                .vpn_interfaces
                .iter()
                .any(|name| name == interface);
            is_named.then(|| vpn_kind(driver).unwrap_or(VpnKind::Other("other".into())))
        };
        let kind = link
            .map_or_else(|| vpn_kind(driver), |link| link.vpn())
            .or_else(named)?;
        let peers = link
            .filter(|_| kind == VpnKind::Wireguard)
            .and_then(|link| place.inside(|| wireguard::peers(link.index)))
            .unwrap_or_default();
        let only = peers.first().filter(|_| peers.len() == 1);
        let peer = peer_for(&peers, far_end).or(only).map(|peer| VpnPeer {
            key: peer.key.clone(),
            endpoint: peer.endpoint,
        });
        Some(Vpn { kind, peer })
    }
}
