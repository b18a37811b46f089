//! The tunnel step.

mod ipsec;
mod wireguard;

use super::Check;
use crate::journey::Journey;
use crate::record::{Basis, Cause, Stage, Step};

pub static CHECKS: &[Check] = &[
    (Cause::IpsecPolicy, ipsec::policy),
    (Cause::WireguardAllowedIps, wireguard::allowed_ips),
    (Cause::WireguardNoHandshake, wireguard::no_handshake),
];

/// The path's step for a VPN's tunnel.
pub fn step(journey: &Journey) -> Option<Step> {
    let tunnel = journey.tunnel.as_ref()?;
    let (kind, name) = (tunnel.link.vpn()?, &tunnel.link.name);
    let way = if tunnel.inbound { "out of" } else { "into" };
    let step = Step::new(
        Stage::Tunnel,
        Basis::Observed,
        format!("{way} {name} ({kind}) {}", tunnel.site.at()),
    );
    Some(step.with("kind", Some(kind)).with("interface", Some(name)))
}
