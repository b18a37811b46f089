//! What `ip route get` would say.

use std::net::IpAddr;

use super::netlink::{Ask, Builder, ask_routing, family};

const RTAX_MTU: u16 = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Via {
        link: u32,
        gateway: Option<IpAddr>,
        mtu: Option<u32>,
    },
    Local,
    /// No route at all.
    Missing,
    /// A route of this type: `blackhole`, `unreachable` or `prohibit`.
    Refusing(&'static str),
}

/// For a packet that this namespace sends, with this firewall mark.
pub fn route(destination: IpAddr, mark: u32) -> Option<Route> {
    ask(None, destination, mark)
}

/// For a packet from one of this namespace's own addresses, which a routing rule may select on.
pub fn route_from(source: IpAddr, destination: IpAddr) -> Option<Route> {
    ask(Some(source), destination, 0)
}

fn ask(source: Option<IpAddr>, destination: IpAddr, mark: u32) -> Option<Route> {
    let mut header = [0; 12];
    let bits = if destination.is_ipv4() { 32 } else { 128 };
    (header[0], header[1]) = (family(destination), bits);
    let mut question = Builder::default()
        .address(libc::RTA_DST, destination)
        .bytes(libc::RTA_MARK, &mark.to_ne_bytes());
    if let Some(source) = source {
        header[2] = bits;
        question = question.address(libc::RTA_SRC, source);
    }
    let found = ask_routing(
        libc::RTM_GETROUTE,
        Ask::One,
        &header,
        question,
        |header, attributes| {
            if header.u8(7)? == libc::RTN_LOCAL {
                return Some(Route::Local);
            }
            Some(Route::Via {
                link: attributes.native_u32(libc::RTA_OIF)?,
                gateway: attributes.address(libc::RTA_GATEWAY),
                mtu: attributes.nested(libc::RTA_METRICS).native_u32(RTAX_MTU),
            })
        },
    );
    match found {
        Ok(routes) => routes.into_iter().next(),
        Err(error) => Route::from_errno(error.raw_os_error()?),
    }
}

impl Route {
    pub fn from_errno(errno: i32) -> Option<Self> {
        Some(match errno {
            libc::ENETUNREACH => Self::Missing,
            libc::EHOSTUNREACH => Self::Refusing("unreachable"),
            libc::EINVAL => Self::Refusing("blackhole"),
            libc::EACCES => Self::Refusing("prohibit"),
            _ => return None,
        })
    }
}
