//! `fib`, and iptables' `addrtype` and `rpfilter`.

use std::net::IpAddr;

use super::packet::address;
use super::place::LOOPBACK;
use super::scene::State;
use super::values::Register;
use super::walk::Walk;
use super::{Fact, Routed};
use crate::netfilter::model::{Fib, FibAnswer, Side, Span};

impl Walk<'_> {
    pub(super) fn fib(&mut self, question: Fib, state: State) -> Fact<Register> {
        let span = Span::address(question.address, self.scene.view(state).packet.ipv6);
        let asked = self
            .payload(span, state)
            .and_then(|bytes| Fact::known_or(address(bytes), Fact::Unknown));
        asked.and_then(|asked| {
            let answer = match question.answer {
                FibAnswer::AddressType => self
                    .address_type(asked, question)
                    .map(|kind| Register::word(kind.into())),
                FibAnswer::Exists => self
                    .way_to(asked, question, state)
                    .map(|_| Register::new(&[1])),
                FibAnswer::Index => self.way_to(asked, question, state).map(Register::word),
                FibAnswer::Name => {
                    let link = self
                        .way_to(asked, question, state)
                        .and_then(|index| self.ruleset.link(index));
                    link.map(|link| Register::new(link.name.as_bytes()))
                }
            };
            Fact::known_or(answer, Fact::Unknown)
        })
    }

    fn address_type(&mut self, address: IpAddr, question: Fib) -> Option<u8> {
        let kind = match address {
            _ if address.is_multicast() => libc::RTN_MULTICAST,
            IpAddr::V4(address) if address.is_broadcast() || address.octets()[0] == 0 => {
                libc::RTN_BROADCAST
            }
            _ if self.scene.local_addresses.contains(&address) => libc::RTN_LOCAL,
            _ => match self.ruleset.route(address, 0)? {
                Routed::Through { kind, .. } => kind,
                // IPv4 asks only the local table.
                Routed::Nowhere if address.is_ipv4() => libc::RTN_UNICAST,
                Routed::Nowhere => libc::RTN_UNREACHABLE,
            },
        };
        let same_everywhere =
            kind == libc::RTN_MULTICAST || kind == libc::RTN_UNICAST && address.is_ipv4();
        (question.through.is_none() || same_everywhere).then_some(kind)
    }

    /// The interface that leads to an address. The kernel cannot be asked quite what the rule asked
    /// (with the packet's other address, and over all next hops), so a miss proves nothing.
    fn way_to(&mut self, address: IpAddr, question: Fib, state: State) -> Option<u32> {
        let index = |side| match self.scene.interface(side) {
            Fact::Known(interface) => Some(interface.index),
            _ => None,
        };
        if index(Side::In) == Some(LOOPBACK) {
            return Some(LOOPBACK);
        }
        let required = match question.through {
            Some(side) => Some(index(side)?),
            None => None,
        };
        self.read_marks |= question.with_mark;
        let mark = if question.with_mark {
            state.mark.exact()?
        } else {
            0
        };
        match self.ruleset.route(address, mark)? {
            Routed::Through {
                interface,
                kind: libc::RTN_UNICAST,
            } if required.is_none_or(|index| index == interface) => Some(interface),
            _ => None,
        }
    }
}
