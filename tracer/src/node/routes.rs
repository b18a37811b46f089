//! What `ip route get` would say, with the prefix, the table and the `ip rule` that decided it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::netlink::{Ask, Attributes, Builder, Struct, ask_routing, family};
use super::routing_rules::{self, Action};

const RTAX_MTU: u16 = 2;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_DPORT: u16 = 29;
const RTM_F_LOOKUP_TABLE: u32 = 0x1000;
const RTM_F_FIB_MATCH: u32 = 0x2000;
pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;

/// All that routing rules select a packet by.
#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    pub mark: u32,
    /// The interface that it came in by, with its name; `None` for a packet from a local socket.
    pub arrived_on: Option<(u32, String)>,
    pub uid: Option<u32>,
    /// An `IPPROTO_*` value and the destination port.
    pub service: Option<(u8, u16)>,
}

impl Query {
    pub fn to(destination: IpAddr) -> Self {
        Self {
            source: None,
            destination,
            mark: 0,
            arrived_on: None,
            uid: None,
            service: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Via {
        link: u32,
        gateway: Option<IpAddr>,
        mtu: Option<u32>,
    },
    Local,
    /// No route at all.
    Missing,
    /// A route or rule of this type: `blackhole`, `unreachable` or `prohibit`.
    Refusing(&'static str),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub target: Target,
    pub prefix: Option<IpNet>,
    pub table: Option<u32>,
    /// As `ip rule` prints it, with its priority. `None` for the three that every namespace has.
    pub rule: Option<(u32, String)>,
    /// The address that a local socket would send from.
    pub source: Option<IpAddr>,
}

impl From<Target> for Route {
    fn from(target: Target) -> Self {
        Self {
            target,
            prefix: None,
            table: None,
            rule: None,
            source: None,
        }
    }
}

impl Target {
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

pub fn route(query: &Query) -> Option<Route> {
    let Ok(Some(mut route)) = ask(query, RTM_F_LOOKUP_TABLE) else {
        // A refusal names no table. For an arriving packet it need not be the route's either:
        // the reverse-path filter and a forwarding switch give the same errnos.
        return evaluate(query);
    };
    let matched = ask(query, RTM_F_FIB_MATCH | RTM_F_LOOKUP_TABLE)
        .ok()
        .flatten();
    route.prefix = matched.as_ref().and_then(|matched| matched.prefix);
    route.table = matched.and_then(|matched| matched.table).or(route.table);
    route.rule = routing_rules::matching(query)
        .into_iter()
        .find(|rule| route.table.map(Action::Lookup) == Some(rule.action))
        .and_then(|rule| rule.text);
    Some(route)
}

fn ask(query: &Query, flags: u32) -> io::Result<Option<Route>> {
    let (mut header, destination) = ([0; 12], query.destination);
    let bits = IpNet::from(destination).prefix_len();
    (header[0], header[1]) = (family(destination), bits);
    header[8..].copy_from_slice(&flags.to_ne_bytes());
    let mut question = Builder::default()
        .address(libc::RTA_DST, destination)
        .bytes(libc::RTA_MARK, &query.mark.to_ne_bytes());
    if let Some(source) = query.source {
        header[2] = bits;
        question = question.address(libc::RTA_SRC, source);
    }
    if let Some((link, _)) = query.arrived_on {
        question = question.bytes(libc::RTA_IIF, &link.to_ne_bytes());
    }
    if let Some(uid) = query.uid {
        question = question.bytes(RTA_UID, &uid.to_ne_bytes());
    }
    if let Some((protocol, port)) = query.service {
        question = question
            .bytes(RTA_IP_PROTO, &[protocol])
            .bytes(RTA_DPORT, &port.to_be_bytes());
    }
    Ok(ask_routing(libc::RTM_GETROUTE, Ask::One, &header, question, read)?.pop())
}

/// `None` also for a route of type `throw`.
fn read(header: Struct, attributes: Attributes) -> Option<Route> {
    let first_of_many = || Struct(attributes.bytes(libc::RTA_MULTIPATH)?).u32(4);
    let target = match header.u8(7)? {
        libc::RTN_LOCAL => Target::Local,
        libc::RTN_BLACKHOLE => Target::Refusing("blackhole"),
        libc::RTN_UNREACHABLE => Target::Refusing("unreachable"),
        libc::RTN_PROHIBIT => Target::Refusing("prohibit"),
        libc::RTN_THROW => return None,
        _ => Target::Via {
            link: attributes
                .native_u32(libc::RTA_OIF)
                .or_else(first_of_many)?,
            gateway: attributes.address(libc::RTA_GATEWAY),
            mtu: attributes.nested(libc::RTA_METRICS).native_u32(RTAX_MTU),
        },
    };
    let anywhere: IpAddr = match i32::from(header.u8(0)?) {
        libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    };
    let network = attributes.address(libc::RTA_DST).unwrap_or(anywhere);
    Some(Route {
        target,
        prefix: IpNet::new(network, header.u8(1)?).ok(),
        table: attributes.native_u32(libc::RTA_TABLE),
        rule: None,
        source: attributes.address(libc::RTA_PREFSRC),
    })
}

/// The routes of all tables that hold an address: the longest prefix first, then the lowest metric.
pub fn covering(address: IpAddr) -> Vec<Route> {
    let mut header = [0; 12];
    header[0] = family(address);
    let keep = |header: Struct, attributes: Attributes| {
        let route = read(header, attributes)?;
        let prefix = route.prefix.filter(|prefix| prefix.contains(&address))?;
        let metric = attributes.native_u32(libc::RTA_PRIORITY);
        Some(((u8::MAX - prefix.prefix_len(), metric), route))
    };
    let all = Builder::default();
    let mut found =
        ask_routing(libc::RTM_GETROUTE, Ask::All, &header, all, keep).unwrap_or_default();
    found.sort_by_key(|(rank, _)| *rank);
    found.into_iter().map(|(_, route)| route).collect()
}

/// Walks the rules and their tables as the kernel does.
fn evaluate(query: &Query) -> Option<Route> {
    let routes = covering(query.destination);
    let rules = routing_rules::matching(query);
    let decided = rules.into_iter().find_map(|rule| {
        let route = match rule.action {
            Action::Refuse(kind) => Target::Refusing(kind).into(),
            Action::Lookup(table) => routes
                .iter()
                .find(|route| route.table == Some(table))
                .filter(|route| route.prefix.map(|net| net.prefix_len()) > rule.suppress)?
                .clone(),
        };
        Some(Route {
            rule: rule.text,
            ..route
        })
    });
    Some(decided.unwrap_or(Target::Missing.into()))
}
