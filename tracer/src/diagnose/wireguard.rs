//! WireGuard's own refusals.

use std::time::Duration;

use super::facts::quote;
use super::{Case, Diagnosis, Known};
use crate::node::links::Link;
use crate::node::wireguard::{Peer, peer_for};
use crate::record::{Fate, VpnKind};

/// WireGuard's `REJECT_AFTER_TIME`: no key lives longer.
const KEY_LIFETIME: Duration = Duration::from_secs(180);

fn device<'a>(case: &'a Case, name: &str) -> Option<(&'a Link, Vec<Peer>)> {
    let link = case
        .here
        .link_named(Some(name))
        .filter(|link| link.vpn() == Some(VpnKind::Wireguard))?;
    Some((link, case.here.wireguard_peers(link)?))
}

pub const ALLOWED_IPS: Known = Known {
    id: "wireguard-allowed-ips",
    meaning: "No peer's AllowedIPs covers the destination, or the sending peer's does not cover the source.",
    confirm: "wg show NAME allowed-ips.",
    remedy: "Add the address to that peer's AllowedIPs, or masquerade the traffic behind the peer's own address.",
    recognise: allowed_ips,
};

fn allowed_ips(case: &Case) -> Option<Diagnosis> {
    let inbound = case.signs.wireguard_refused;
    if !inbound && !case.freed_in(&["wg_xmit"]) {
        return None;
    }
    let (src, dst) = case.routed()?;
    let (link, peers) = device(
        case,
        if inbound {
            case.interface()
        } else {
            case.exit()
        },
    )?;
    let (address, name, place) = (
        if inbound { src } else { dst },
        &link.name,
        case.here.label(),
    );
    let explanation = match (inbound, peer_for(&peers, address)) {
        (false, Some(_)) => return None,
        (false, None) => format!(
            "{dst} is routed to {name} in {place}, but is in no peer's AllowedIPs, so WireGuard has nowhere to send it."
        ),
        (true, None) => format!(
            "A peer of {name} in {place} sent a {} from {src}, which is in no peer's AllowedIPs, so WireGuard discarded it.",
            case.thing()
        ),
        (true, Some(owner)) => format!(
            "A peer of {name} in {place} sent a {} from {src}, but AllowedIPs gives that address to another peer, {}.",
            case.thing(),
            owner.key
        ),
    };
    let (mut diagnosis, wanted) = (
        Diagnosis::confirmed(explanation),
        ipnet::IpNet::from(address),
    );
    let mut whose = "the right peer".to_owned();
    if let [peer] = &peers[..] {
        let list: Vec<_> = peer
            .allowed
            .iter()
            .chain([&wanted])
            .map(ToString::to_string)
            .collect();
        diagnosis = diagnosis.now(case.here.shell(format!(
            "wg set {} peer {} allowed-ips {}",
            quote(name),
            peer.key,
            list.join(",")
        )));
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

pub const NO_HANDSHAKE: Known = Known {
    id: "wireguard-no-handshake",
    meaning: "WireGuard has no session with the peer, so what is sent to it waits and is then dropped.",
    confirm: "wg show NAME latest-handshakes.",
    remedy: "Check the peer's endpoint, that its UDP port is open, and that each side has the other's public key.",
    recognise: no_handshake,
};

fn no_handshake(case: &Case) -> Option<Diagnosis> {
    let purged = case
        .event
        .location
        .as_deref()
        .is_some_and(|location| location.starts_with("wg_"));
    if !purged && case.fate() != Some(&Fate::LeftNode) {
        return None;
    }
    let (link, peers) = device(case, case.exit())?;
    let peer = peer_for(&peers, case.routed()?.1)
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
        "The WireGuard peer {} of {} in {} {state} (last handshake: {age}), so the {} could not be sent.",
        peer.key,
        link.name,
        case.here.label(),
        case.thing()
    );
    Some(
        Diagnosis::confirmed(explanation)
            .lasting(advice)
            .evidence("last_handshake", age),
    )
}
