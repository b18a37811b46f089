//! A network namespace on a journey.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::node::links::{Address, Link};

#[derive(Clone, Debug, Default)]
pub struct Site {
    /// Such as `pod vpn/openvpn-0` or `this node`.
    pub label: String,
    pub kind: SiteKind,
    pub entry: Entry,
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SiteKind {
    /// The namespace that PID 1 lives in.
    Host,
    Pod,
    Container,
    #[default]
    Other,
}

/// How to run a command in it, from the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Entry {
    #[default]
    Direct,
    Process(u32),
    /// As in `ip netns`.
    Name(String),
    File(PathBuf),
    /// It has ended.
    Gone,
}

impl Entry {
    /// A file that stands for the namespace.
    pub fn namespace_file(&self) -> Option<PathBuf> {
        Some(match self {
            Self::Direct => "/proc/self/ns/net".into(),
            Self::Process(pid) => format!("/proc/{pid}/ns/net").into(),
            Self::Name(name) => PathBuf::from("/run/netns").join(name),
            Self::File(path) => path.clone(),
            Self::Gone => return None,
        })
    }
}

impl Site {
    /// `on this node`, or `in pod shop/web-0`.
    pub fn at(&self) -> String {
        let preposition = if self.kind == SiteKind::Host {
            "on"
        } else {
            "in"
        };
        format!("{preposition} {}", self.label)
    }

    /// Whether it is a pod's or a container's own.
    pub fn is_workload(&self) -> bool {
        matches!(self.kind, SiteKind::Pod | SiteKind::Container)
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.iter().any(|own| own.ip == address)
    }

    /// The interfaces whose own subnets hold an address.
    pub fn subnets_of(&self, address: IpAddr) -> impl Iterator<Item = (&Link, &Address)> {
        let holding = self
            .addresses
            .iter()
            .filter(move |own| own.network().contains(&address));
        holding.filter_map(|own| Some((self.link(own.link)?, own)))
    }
}
