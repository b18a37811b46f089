//! The links and routes that rules consult.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::netfilter::eval::{LOOPBACK, Link, RouteQuery, Routed};
use crate::node::netlink::{Ask, Attributes, Builder, Netlink, Struct, ask_routing, family};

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

/// The size of `struct rtmsg` and of `struct fib_rule_hdr`. Each begins with the family, and the
/// lengths in bits of the destination and the source.
const HEADER_LEN: usize = 12;

/// As `ip route get fibmatch` answers.
pub fn route(netlink: &mut Netlink, query: RouteQuery) -> Option<Routed> {
    let routed = get(netlink, query, None)?;
    match query.from {
        // IPv4 refuses to route from another machine's address, unless the packet comes in.
        Some(from @ IpAddr::V4(_)) if routed == Routed::Nowhere && !is_local(netlink, from) => {
            if selects_source(from)? {
                // That also fails if forwarding is off or the source is implausible, so a failure says nothing.
                get(netlink, query, Some(LOOPBACK)).filter(|routed| *routed != Routed::Nowhere)
            } else {
                get(
                    netlink,
                    RouteQuery {
                        from: None,
                        ..query
                    },
                    None,
                )
            }
        }
        _ => Some(routed),
    }
}

fn is_local(netlink: &mut Netlink, address: IpAddr) -> bool {
    let routed = get(netlink, RouteQuery::to(address), None);
    matches!(
        routed,
        Some(Routed::Through {
            kind: libc::RTN_LOCAL,
            ..
        })
    )
}

/// Whether some routing rule tells this IPv4 source from none.
fn selects_source(source: IpAddr) -> Option<bool> {
    const FRA_SRC: u16 = 2;
    let mut header = [0; HEADER_LEN];
    header[0] = family(source);
    let selectors = ask_routing(
        libc::RTM_GETRULE,
        Ask::All,
        &header,
        Builder::default(),
        |header, rule| IpNet::new(rule.address(FRA_SRC)?, header.u8(2)?).ok(),
    );
    let none = IpAddr::from([0; 4]);
    Some(
        selectors
            .ok()?
            .iter()
            .any(|net| net.contains(&source) != net.contains(&none)),
    )
}

fn get(netlink: &mut Netlink, query: RouteQuery, arriving_on: Option<u32>) -> Option<Routed> {
    const FLAGS_AT: usize = 8;
    const RTM_F_FIB_MATCH: u32 = 0x2000;
    const RTA_UID: u16 = 25;
    let bits = if query.to.is_ipv4() { 32 } else { 128 };
    let mut header = vec![0; HEADER_LEN];
    header[..3].copy_from_slice(&[family(query.to), bits, query.from.map_or(0, |_| bits)]);
    header[FLAGS_AT..].copy_from_slice(&RTM_F_FIB_MATCH.to_ne_bytes());
    let mut request = Builder(header).address(libc::RTA_DST, query.to);
    if let Some(from) = query.from {
        request = request.address(libc::RTA_SRC, from);
    }
    for (attribute, number) in [
        (libc::RTA_MARK, Some(query.mark)),
        (RTA_UID, query.uid),
        (libc::RTA_OIF, query.through),
        (libc::RTA_IIF, arriving_on),
    ] {
        if let Some(number) = number {
            request = request.bytes(attribute, &number.to_ne_bytes());
        }
    }
    let mut routed = None;
    let keep = |reply: &[u8]| routed = found(reply);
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

fn found(reply: &[u8]) -> Option<Routed> {
    const DESTINATION_LEN_AT: usize = 1;
    const TYPE_AT: usize = 7;
    let attributes = Attributes(reply.get(HEADER_LEN..)?);
    Some(Routed::Through {
        interfaces: Some(interfaces(attributes)).filter(|all| !all.is_empty())?,
        kind: Struct(reply).u8(TYPE_AT)?,
        table: attributes.native_u32(libc::RTA_TABLE)?,
        prefix_len: Struct(reply).u8(DESTINATION_LEN_AT)?,
    })
}

/// The interface of each of a route's next hops.
fn interfaces(route: Attributes) -> Vec<u32> {
    let mut found = Vec::from_iter(route.native_u32(libc::RTA_OIF));
    // A run of `struct rtnexthop`: a length, two bytes, and the interface.
    let mut hops = route.bytes(libc::RTA_MULTIPATH).unwrap_or_default();
    while let (Some(len @ 8..), Some(index)) = (Struct(hops).u16(0), Struct(hops).u32(4)) {
        found.push(index);
        hops = hops
            .get(usize::from(len).next_multiple_of(4)..)
            .unwrap_or_default();
    }
    found
}
