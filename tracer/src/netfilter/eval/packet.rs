//! The packet's bytes, as netfilter addresses them.

use std::net::IpAddr;

use super::Fact;
use crate::netfilter::model::{End, Header, Span};

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    bytes: Vec<u8>,
    pub length: usize,
    pub ipv6: bool,
    pub protocol: Fact<u8>,
    /// Where the transport header starts. A later fragment has none.
    transport: Fact<usize>,
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn address(octets: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
        .ok()
}

impl Packet {
    pub fn new(captured: &[u8], length: u32) -> Option<Self> {
        let (ipv6, (protocol, transport)) = match captured.first()? >> 4 {
            4 if captured.len() >= 20 => {
                let later_fragment = captured[6] & 0x1f != 0 || captured[7] != 0;
                let start = usize::from(captured[0] & 0xf) * 4;
                (
                    false,
                    (
                        Fact::Known(captured[9]),
                        if later_fragment {
                            Fact::Absent
                        } else {
                            Fact::Known(start)
                        },
                    ),
                )
            }
            6 if captured.len() >= 40 => (
                true,
                after_extensions(captured).unwrap_or((Fact::Unknown, Fact::Unknown)),
            ),
            _ => return None,
        };
        let length = captured.len().max(length as usize);
        Some(Self {
            bytes: captured.to_vec(),
            length,
            ipv6,
            protocol,
            transport,
        })
    }

    fn start(&self, span: Span) -> Fact<usize> {
        match span.header {
            Header::Link => Fact::Unknown,
            Header::Network => Fact::Known(span.offset),
            Header::Transport => self.transport.map(|start| start + span.offset),
        }
    }

    pub fn read(&self, span: Span) -> Fact<&[u8]> {
        if span == ETHER_TYPE {
            return Fact::Known(self.ether_type());
        }
        self.start(span).and_then(|start| {
            let uncaptured = if start + span.len <= self.length {
                Fact::Unknown
            } else {
                Fact::Absent
            };
            Fact::known_or(self.bytes.get(start..start + span.len), uncaptured)
        })
    }

    /// Does nothing where the bytes were not captured.
    pub fn write(&mut self, span: Span, bytes: &[u8]) {
        if let Fact::Known(start) = self.start(span)
            && let Some(place) = self.bytes.get_mut(start..start + span.len)
            && place.len() == bytes.len()
        {
            place.copy_from_slice(bytes);
        }
    }

    pub fn ether_type(&self) -> &'static [u8] {
        if self.ipv6 {
            &[0x86, 0xdd]
        } else {
            &[0x08, 0x00]
        }
    }

    pub fn address(&self, end: End) -> IpAddr {
        let span = Span::address(end, self.ipv6);
        address(&self.bytes[span.offset..][..span.len]).expect("the IP header was captured whole")
    }

    pub fn has_ports(&self) -> bool {
        // TCP, UDP, SCTP and UDP-Lite.
        matches!(self.protocol, Fact::Known(6 | 17 | 132 | 136))
    }

    pub fn port(&self, end: End) -> Option<u16> {
        match self.read(Span::port(end)) {
            Fact::Known(&[high, low]) if self.has_ports() => Some(u16::from_be_bytes([high, low])),
            _ => None,
        }
    }

    /// `None` for other protocols.
    pub fn tcp_flags(&self) -> Option<u8> {
        match (self.protocol, self.read(Span::transport(13, 1))) {
            (Fact::Known(6), Fact::Known(&[flags])) => Some(flags),
            _ => None,
        }
    }
}

pub const ETHER_TYPE: Span = Span {
    header: Header::Link,
    offset: 12,
    len: 2,
};

/// The transport protocol and where it starts; `None` if the capture ends first.
fn after_extensions(packet: &[u8]) -> Option<(Fact<u8>, Fact<usize>)> {
    let (mut next, mut offset) = (packet[6], 40);
    loop {
        let len = match i32::from(next) {
            libc::IPPROTO_HOPOPTS | libc::IPPROTO_ROUTING | libc::IPPROTO_DSTOPTS => {
                (usize::from(*packet.get(offset + 1)?) + 1) * 8
            }
            libc::IPPROTO_FRAGMENT => {
                let header = packet.get(offset..offset + 4)?;
                if u16::from_be_bytes([header[2], header[3]]) >> 3 != 0 {
                    return Some((Fact::Known(header[0]), Fact::Absent));
                }
                8
            }
            // nftables stops at an authentication header, and ip6tables looks past it.
            libc::IPPROTO_AH => return None,
            _ => return Some((Fact::Known(next), Fact::Known(offset))),
        };
        (next, offset) = (*packet.get(offset)?, offset + len);
    }
}
