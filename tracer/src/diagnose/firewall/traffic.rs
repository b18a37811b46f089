//! The traffic that a fix is to let through, and the ways in which firewalls write it.

use std::net::IpAddr;

use crate::diagnose::{Command, command};
use crate::journey::{Journey, Passage};
use crate::netfilter::docker_network;
use crate::record::TunnelKind;

/// This client's to this service, as the rule saw it.
pub struct Traffic {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub protocol: String,
    pub port: Option<Port>,
    /// It is to a VPN's own port, which clients call from anywhere.
    pub is_for_anyone: bool,
    /// The interface that it came in by, if all who are behind that belong to this machine.
    pub inside: Option<Inside>,
    pub out_interface: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Port {
    To(u16),
    /// Of a reply.
    From(u16),
}

pub struct Inside {
    pub interface: String,
    pub network: Network,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Vpn,
    Docker,
    Podman,
}

impl Port {
    fn parts(self) -> (&'static str, u16) {
        match self {
            Self::To(port) => ("dport", port),
            Self::From(port) => ("sport", port),
        }
    }
}

impl Inside {
    fn of(journey: &Journey) -> Option<Self> {
        let link = journey
            .here()
            .link_named(journey.last.arrived_on.as_ref()?)?;
        let is_bridge = link.kind == "bridge";
        let network = match link.name.as_str() {
            name if !is_plain(name) => return None,
            _ if link.vpn().is_some() => Network::Vpn,
            name if is_bridge && docker_network(name).is_some() => Network::Docker,
            name if is_bridge && name.trim_start_matches("cni-").starts_with("podman") => {
                Network::Podman
            }
            _ => return None,
        };
        Some(Self {
            interface: link.name.clone(),
            network,
        })
    }
}

impl Traffic {
    pub fn of(journey: &Journey) -> Option<Self> {
        let event = &journey.event;
        let mut traffic = Self {
            src: event.src?,
            dst: event.dst?,
            protocol: event.proto.as_ref()?.to_string(),
            port: match event.is_dropped_reply() {
                true => event.sport.map(Port::From),
                false => event.dport.map(Port::To),
            },
            is_for_anyone: journey.tunnel_if(Passage::Outer).is_some()
                && journey.here().has_address(event.dst?),
            inside: Inside::of(journey).filter(|_| !event.is_dropped_reply()),
            out_interface: event.out_interface.clone().filter(|name| is_plain(name)),
        };
        if let Some(tunnel) = &event.tunnel {
            traffic.protocol = String::from(match tunnel.kind {
                TunnelKind::Gre => "gre",
                TunnelKind::Ipip if traffic.dst.is_ipv6() => "41",
                TunnelKind::Ipip => "4",
                _ => "udp",
            });
            (traffic.src, traffic.dst, traffic.port) =
                (tunnel.src, tunnel.dst, tunnel.dport.map(Port::To));
        }
        Some(traffic)
    }

    pub fn source(&self) -> Option<IpAddr> {
        (!self.is_for_anyone).then_some(self.src)
    }

    /// The interface that it came in by, if that is of this kind.
    pub fn came_from(&self, network: Network) -> Option<&str> {
        let inside = self.inside.as_ref().filter(|it| it.network == network)?;
        Some(&inside.interface)
    }

    pub fn iptables(&self) -> Command {
        let port = self
            .port
            .map(Port::parts)
            .map(|(end, port)| command!("--{} {}", end, port));
        let source = self.source().map(|source| command!("-s {}", source));
        source
            .unwrap_or_default()
            .with([command!("-d {} -p {}", self.dst, self.protocol)])
            .with(port)
    }

    pub fn nft(&self) -> Command {
        let ip = if self.dst.is_ipv6() { "ip6" } else { "ip" };
        let rest = match self.port.map(Port::parts) {
            Some((end, port)) => command!("{} {} {}", self.protocol, end, port),
            None => command!("meta l4proto {}", self.protocol),
        };
        let source = self
            .source()
            .map(|source| command!("{} saddr {}", ip, source));
        source
            .unwrap_or_default()
            .with([command!("{} daddr {}", ip, self.dst), rest])
    }

    pub fn ufw(&self) -> Command {
        let (from, to) = match self.port {
            Some(Port::From(port)) => (Some(command!("port {}", port)), None),
            Some(Port::To(port)) => (None, Some(command!("port {}", port))),
            None => (None, None),
        };
        let protocol = self.port.map(|_| command!("proto {}", self.protocol));
        let source = self
            .source()
            .map_or("any".into(), |source| source.to_string());
        let ends = [
            command!("from {}", source).with(from),
            command!("to {}", self.dst).with(to),
        ];
        protocol.unwrap_or_default().with(ends)
    }

    /// For firewalld. It comes before the rules that have no priority.
    pub fn rich_rule(&self) -> String {
        let family = if self.src.is_ipv6() { "ipv6" } else { "ipv4" };
        let source = self
            .source()
            .map(|source| format!(" source address={source}"));
        let protocol = &self.protocol;
        let service = match self.port {
            Some(Port::To(port)) => format!("port port={port} protocol={protocol}"),
            Some(Port::From(port)) => format!("source-port port={port} protocol={protocol}"),
            None if protocol == "icmpv6" => "protocol value=ipv6-icmp".into(),
            None => format!("protocol value={protocol}"),
        };
        format!(
            "rule priority=-100 family={family}{} {service} accept",
            source.unwrap_or_default()
        )
    }
}

/// Whether a name means only itself, to a shell, to nft and to iptables.
pub fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}
