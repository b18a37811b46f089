//! WireGuard's own refusals.

use std::time::Duration;

use crate::diagnose::{Diagnosis, command};
use crate::journey::Journey;
use crate::node::links::Link;
use crate::node::wireguard::{Peer, peer_for};

/// WireGuard's `REJECT_AFTER_TIME`: no key lives longer.
const KEY_LIFETIME: Duration = Duration::from_secs(180);

fn device<'a>(journey: &'a Journey, name: &str) -> Option<(&'a Link, &'a [Peer])> {
    let tunnel = journey
        .tunnel
        .as_ref()
        .filter(|tunnel| tunnel.link.name == name)?;
    Some((&tunnel.link, tunnel.peers.as_ref()?))
}

pub fn allowed_ips(journey: &Journey) -> Option<Diagnosis> {
    let inbound = journey.dropped()?.wireguard_refused;
    if !inbound && !journey.freed_in(&["wg_xmit"]) {
        return None;
    }
    let (src, dst) = journey.routed()?;
    let (link, peers) = device(
        journey,
        if inbound {
            journey.interface()
        } else {
            journey.exit_name()
        },
    )?;
    let (address, name, place) = (
        if inbound { src } else { dst },
        &link.name,
        journey.here().at(),
    );
    let explanation = match (inbound, peer_for(peers, address)) {
        (false, Some(_)) => return None,
        (false, None) => format!(
            "{dst} is routed to {name} {place}, but is in no peer's AllowedIPs, so WireGuard has nowhere to send it."
        ),
        (true, None) => format!(
            "A peer of {name} {place} sent a {} from {src}, which is in no peer's AllowedIPs, so WireGuard discarded it.",
            journey.thing()
        ),
        (true, Some(owner)) => format!(
            "A peer of {name} {place} sent a {} from {src}, but AllowedIPs gives that address to another peer, {}.",
            journey.thing(),
            owner.key
        ),
    };
    let (mut diagnosis, wanted) = (
        Diagnosis::confirmed(explanation),
        ipnet::IpNet::from(address),
    );
    let mut whose = "the right peer".to_owned();
    if let [peer] = peers {
        let list: Vec<_> = peer
            .allowed
            .iter()
            .chain([&wanted])
            .map(ToString::to_string)
            .collect();
        let set = command!(
            "wg set {} peer {} allowed-ips {}",
            name,
            peer.key,
            list.join(",")
        );
        diagnosis = diagnosis.now(set.inside(journey.here()));
        whose = format!("peer {}", peer.key);
    }
    let allowed: Vec<_> = peers
        .iter()
        .flat_map(|peer| &peer.allowed)
        .take(16)
        .map(ToString::to_string)
        .collect();
    let advice = format!(
        "add {wanted}, or its network, to the AllowedIPs of {whose} in the configuration of {name}."
    );
    Some(
        diagnosis
            .lasting(advice)
            .evidence("allowed_ips", allowed.join(", ")),
    )
}

pub fn no_handshake(journey: &Journey) -> Option<Diagnosis> {
    let purged = journey
        .event
        .location
        .as_deref()
        .is_some_and(|location| location.starts_with("wg_"));
    if !purged && !journey.vanished() {
        return None;
    }
    let (link, peers) = device(journey, journey.exit_name())?;
    let peer = peer_for(peers, journey.routed()?.1)
        .filter(|peer| peer.handshake_age.is_none_or(|age| age > KEY_LIFETIME))?;
    let age = peer
        .handshake_age
        .map_or("never".into(), |age| format!("{} s ago", age.as_secs()));
    let (state, advice) = match peer.endpoint {
        Some(endpoint) => (
            format!("at {endpoint} does not answer"),
            format!(
                "check that the peer is up, that UDP port {} is open all the way to {}, and that each side has the other's public key.",
                endpoint.port(),
                endpoint.ip()
            ),
        ),
        None => (
            "has no endpoint and has not called".into(),
            "give the peer an Endpoint, or give its side a PersistentKeepalive.".into(),
        ),
    };
    let explanation = format!(
        "The WireGuard peer {} of {} {} {state} (last handshake: {age}), so the {} could not be sent.",
        peer.key,
        link.name,
        journey.here().at(),
        journey.thing()
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence("last_handshake", age),
    )
}
