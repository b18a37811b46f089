//! The links and routes that rules consult.

use std::net::IpAddr;

use crate::netfilter::eval::{Link, Routed};
use crate::node::netlink::Struct;
use crate::node::netlink::{Ask, Netlink};
use crate::node::netlink::{Attributes, Builder};

pub fn link(netlink: &mut Netlink, index: u32) -> Option<Link> {
    // `struct ifinfomsg`.
    let mut request = [0; 16];
    request[4..8].copy_from_slice(&index.to_ne_bytes());
    let mut link = None;
    let keep = |reply: &[u8]| {
        let attributes = Attributes(reply.get(16..).unwrap_or_default());
        link = Some(Link {
            name: attributes.string(libc::IFLA_IFNAME).unwrap_or_default(),
            kind: attributes
                .nested(libc::IFLA_LINKINFO)
                .string(libc::IFLA_INFO_KIND)
                .unwrap_or_default(),
            group: attributes.native_u32(libc::IFLA_GROUP).unwrap_or(0),
            master: attributes.native_u32(libc::IFLA_MASTER),
        });
    };
    netlink
        .ask(libc::RTM_GETLINK, Ask::One, &request, keep)
        .ok()?;
    link
}

/// As `ip route get` answers.
pub fn route(netlink: &mut Netlink, to: IpAddr, mark: u32) -> Option<Routed> {
    // `struct rtmsg`, which begins with the family and the destination's length in bits.
    let mut header = vec![0; 12];
    let (family, octets) = match to {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    (header[0], header[1]) = (family as u8, octets.len() as u8 * 8);
    let request = Builder(header)
        .bytes(libc::RTA_DST, &octets)
        .bytes(libc::RTA_MARK, &mark.to_ne_bytes());
    let mut routed = None;
    let keep = |reply: &[u8]| {
        let interface = Attributes(reply.get(12..).unwrap_or_default()).native_u32(libc::RTA_OIF);
        routed = interface
            .zip(Struct(reply).u8(7))
            .map(|(interface, kind)| Routed::Through { interface, kind });
    };
    match netlink
        .ask(libc::RTM_GETROUTE, Ask::One, &request.0, keep)
        .map_err(|error| error.raw_os_error())
    {
        Ok(()) => routed,
        // No route, or one of type unreachable, prohibit or blackhole.
        Err(Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL)) => {
            Some(Routed::Nowhere)
        }
        Err(_) => None,
    }
}
