//! The ARP and neighbour discovery tables.

use std::net::IpAddr;

use super::netlink::{Ask, Builder, ask_routing, family};

/// Whether this neighbour has given its link address. `None` if it has not been asked.
pub fn answers(address: IpAddr, link: u32) -> Option<bool> {
    let mut header = [0; 12];
    header[0] = family(address);
    header[4..8].copy_from_slice(&link.to_ne_bytes());
    let question = Builder::default().address(libc::NDA_DST, address);
    let states = ask_routing(
        libc::RTM_GETNEIGH,
        Ask::One,
        &header,
        question,
        |header, _| header.u16(8),
    )
    .ok()?;
    let state = states
        .first()
        .filter(|&&state| state & libc::NUD_NOARP == 0)?;
    Some(state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) == 0)
}

/// The most entries that the table, which all namespaces share, may hold: `gc_thresh3`.
pub fn limit(like: IpAddr) -> Option<u32> {
    const NDTA_THRESH3: u16 = 4;
    let limits = ask_routing(
        libc::RTM_GETNEIGHTBL,
        Ask::All,
        &[family(like), 0, 0, 0],
        Builder::default(),
        |_, attributes| attributes.native_u32(NDTA_THRESH3),
    );
    limits.ok()?.first().copied()
}
