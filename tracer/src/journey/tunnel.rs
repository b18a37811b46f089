//! The VPN tunnel that a packet came out of or went into.

use std::sync::Arc;

use super::Site;
use crate::node::links::Link;
use crate::node::wireguard::Peer;

#[derive(Clone, Debug)]
pub struct Tunnel {
    pub site: Arc<Site>,
    pub link: Link,
    /// The packet came out of it, rather than went in.
    pub inbound: bool,
    /// For WireGuard.
    pub peers: Option<Vec<Peer>>,
}
