//! The VPN tunnel on a packet's way.

use crate::describe::inspector::Inspector;
use crate::journey::{Journey, Tunnel};
use crate::node::wireguard;
use crate::record::VpnKind;

/// The one that it went into, or else the one that it came out of. `crossed` has each hop's namespace.
pub fn gather(journey: &Journey, crossed: &[Inspector]) -> Option<Tunnel> {
    let hops = || journey.hops().zip(crossed);
    let out = journey.event.out_interface.as_deref();
    let went_in = hops().last().map(|(hop, place)| {
        let routed = hop.way().map(|(link, _)| link.name.as_str());
        (hop, place, out.or(routed), false)
    });
    let came_out = hops().map(|(hop, place)| (hop, place, hop.arrived_on.as_deref(), true));
    went_in
        .into_iter()
        .chain(came_out)
        .find_map(|(hop, place, name, inbound)| {
            let link = hop.site.link_named(name?)?;
            let is_wireguard = link.vpn()? == VpnKind::Wireguard;
            Some(Tunnel {
                site: hop.site.clone(),
                link: link.clone(),
                inbound,
                peers: place.inside(|| is_wireguard.then(|| wireguard::peers(link.index))?),
            })
        })
}
