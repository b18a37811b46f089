//! Interfaces and their addresses.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::netlink::{Ask, Attributes, Builder, Struct, ask_routing};
use crate::record::VpnKind;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver, as in `ip link add type`; empty for hardware.
    pub kind: String,
    pub mtu: u32,
    /// One of `ARPHRD_*`.
    pub hardware: u16,
}

impl Link {
    pub fn vpn(&self) -> Option<VpnKind> {
        // A tap device has the tun driver too, but mostly belongs to a virtual machine.
        vpn_kind(&self.kind).filter(|_| self.hardware != libc::ARPHRD_ETHER)
    }
}

pub fn vpn_kind(driver: &str) -> Option<VpnKind> {
    Some(match driver {
        "tun" => VpnKind::Tun,
        "ovpn" | "ovpn-dco" => VpnKind::Ovpn,
        "wireguard" => VpnKind::Wireguard,
        "xfrm" => VpnKind::Xfrm,
        "ppp" => VpnKind::Ppp,
        _ => return None,
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address {
    pub ip: IpAddr,
    pub prefix_len: u8,
    pub link: u32,
}

impl Address {
    /// The network that it is on.
    pub fn network(&self) -> IpNet {
        IpNet::new(self.ip, self.prefix_len).map_or(self.ip.into(), |net| net.trunc())
    }

    /// Whether it can tell one machine from another.
    pub fn is_distinctive(&self) -> bool {
        match self.ip {
            IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
        }
    }
}

pub fn links() -> io::Result<Vec<Link>> {
    let skip_statistics = Builder::default().bytes(
        libc::IFLA_EXT_MASK,
        &(libc::RTEXT_FILTER_SKIP_STATS as u32).to_ne_bytes(),
    );
    ask_routing(
        libc::RTM_GETLINK,
        Ask::All,
        &[0; 16],
        skip_statistics,
        |header, attributes| {
            Some(Link {
                hardware: header.u16(2)?,
                index: header.u32(4)?,
                name: attributes.string(libc::IFLA_IFNAME)?,
                kind: attributes
                    .nested(libc::IFLA_LINKINFO)
                    .string(libc::IFLA_INFO_KIND)
                    .unwrap_or_default(),
                mtu: attributes.native_u32(libc::IFLA_MTU)?,
            })
        },
    )
}

/// Whether it is up and has a carrier at this moment.
pub fn is_running(link: u32) -> Option<bool> {
    ask_one(link, Builder::default(), |header, _| {
        Some(header.u32(8)? & libc::IFF_LOWER_UP as u32 != 0)
    })
}

/// The MTU of a veth's other end, wherever that is.
pub fn peer_mtu(link: u32) -> Option<u32> {
    let (peer, namespace) = ask_one(link, Builder::default(), |_, attributes| {
        Some((
            attributes.native_u32(libc::IFLA_LINK)?,
            attributes.native_u32(libc::IFLA_LINK_NETNSID),
        ))
    })?;
    let mut question = Builder::default();
    if let Some(id) = namespace {
        question = question.bytes(libc::IFLA_TARGET_NETNSID, &id.to_ne_bytes());
    }
    ask_one(peer, question, |_, attributes| {
        attributes.native_u32(libc::IFLA_MTU)
    })
}

fn ask_one<T>(
    link: u32,
    question: Builder,
    read: impl FnMut(Struct, Attributes) -> Option<T>,
) -> Option<T> {
    let header = [0, link, 0, 0].map(u32::to_ne_bytes).concat();
    ask_routing(libc::RTM_GETLINK, Ask::One, &header, question, read)
        .ok()?
        .pop()
}

pub fn addresses() -> io::Result<Vec<Address>> {
    ask_routing(
        libc::RTM_GETADDR,
        Ask::All,
        &[0; 8],
        Builder::default(),
        |header, attributes| {
            // On a point-to-point link, IFA_ADDRESS is the peer's.
            let ip = attributes
                .address(libc::IFA_LOCAL)
                .or_else(|| attributes.address(libc::IFA_ADDRESS))?;
            Some(Address {
                ip,
                prefix_len: header.u8(1)?,
                link: header.u32(4)?,
            })
        },
    )
}
