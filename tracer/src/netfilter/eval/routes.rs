//! Where netfilter consults routes: `fib`, `addrtype`, `rpfilter`, and after changing a packet in OUTPUT.

use std::net::IpAddr;

use super::hook_point::LOOPBACK;
use super::packet::address;
use super::scene::State;
use super::values::Register;
use super::walk::Walk;
use super::{Fact, RouteQuery, Routed};
use crate::netfilter::Reroute;
use crate::netfilter::model::{End, Fib, FibAnswer, Side, Span};
use crate::record::Hook;

/// What `fib` gives when there is no such route.
const NO_INTERFACE: u32 = 0;

impl Walk<'_> {
    pub(super) fn fib(&mut self, question: Fib, state: State) -> Fact<Register> {
        self.address(question.address, state).and_then(|asked| {
            let answer = match question.answer {
                FibAnswer::AddressType => self
                    .address_type(asked, question)
                    .map(|kind| Register::word(kind.into())),
                FibAnswer::Exists => self
                    .way_to(asked, question, state)
                    .map(|index| Register::new(&[(index != NO_INTERFACE).into()])),
                FibAnswer::Index => self.way_to(asked, question, state).map(Register::word),
                FibAnswer::Name => {
                    self.way_to(asked, question, state)
                        .and_then(|index| match index {
                            NO_INTERFACE => Some(Register::new(&[])),
                            _ => Some(Register::new(self.ruleset.link(index)?.name.as_bytes())),
                        })
                }
            };
            Fact::known_or(answer, Fact::Unknown)
        })
    }

    fn address(&self, end: End, state: State) -> Fact<IpAddr> {
        let span = Span::address(end, self.scene.view(state).packet.ipv6);
        self.payload(span, state)
            .and_then(|bytes| Fact::known_or(address(bytes), Fact::Unknown))
    }

    fn address_type(&mut self, address: IpAddr, question: Fib) -> Option<u8> {
        let kind = match address {
            _ if address.is_multicast() => libc::RTN_MULTICAST,
            IpAddr::V4(address) if address.is_broadcast() || address.octets()[0] == 0 => {
                libc::RTN_BROADCAST
            }
            _ if self.scene.local_addresses.contains(&address) => libc::RTN_LOCAL,
            _ => match self.ruleset.route(RouteQuery::to(address))? {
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

    /// The interface that leads to an address. The lookup has the packet's other address as its
    /// source, so `ip rule from` applies.
    fn way_to(&mut self, to: IpAddr, question: Fib, state: State) -> Option<u32> {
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
        let other = match question.address {
            End::Source => End::Destination,
            End::Destination => End::Source,
        };
        let Fact::Known(from) = self.address(other, state) else {
            return None;
        };
        // DHCP and duplicate address detection are let through, and a VRF has tables of its own.
        if to.is_unspecified()
            || from.is_unspecified()
            || required.is_some_and(|index| self.is_in_vrf(index))
        {
            return None;
        }
        self.read_marks |= question.with_mark;
        let is_broadcast = matches!(from, IpAddr::V4(from) if from.is_broadcast());
        let query = RouteQuery {
            from: (!from.is_multicast() && !is_broadcast).then_some(from),
            mark: if question.with_mark {
                state.mark.exact()?
            } else {
                0
            },
            through: required
                .filter(|_| matches!(to, IpAddr::V6(to) if to.is_unicast_link_local())),
            ..RouteQuery::to(to)
        };
        let interfaces = self.next_hops(query)?;
        match (required, &interfaces[..]) {
            (None, []) => Some(NO_INTERFACE),
            (None, [only]) => Some(*only),
            (None, [first, ..]) => (question.answer == FibAnswer::Exists).then_some(*first),
            // Of IPv6's next hops, older kernels try only the one that this flow would take.
            (Some(index), all) if all.contains(&index) => {
                (to.is_ipv4() || all.len() == 1).then_some(index)
            }
            // Here the lookup also has the way out as its incoming interface.
            (Some(_), _) if self.scene.place.hook == Hook::Forward => None,
            // ip6tables, and nftables in newer kernels, take a route of a worse metric by the right
            // interface. The kernel insists on an interface only when it is given no source.
            (Some(_), [_, ..]) if to.is_ipv6() => {
                let by_it = RouteQuery {
                    from: None,
                    through: required,
                    ..query
                };
                let prefix = |routed| match routed {
                    Routed::Through {
                        table, prefix_len, ..
                    } => Some((table, prefix_len)),
                    Routed::Nowhere => None,
                };
                (prefix(self.ruleset.route(by_it)?) != prefix(self.ruleset.route(query)?))
                    .then_some(NO_INTERFACE)
            }
            (Some(_), _) => Some(NO_INTERFACE),
        }
    }

    /// `None` for a local or broadcast route too, on which the matches disagree.
    fn next_hops(&mut self, query: RouteQuery) -> Option<Vec<u32>> {
        match self.ruleset.route(query)? {
            Routed::Through {
                interfaces, kind, ..
            } => (kind == libc::RTN_UNICAST).then_some(interfaces),
            Routed::Nowhere => Some(Vec::new()),
        }
    }

    fn is_in_vrf(&mut self, index: u32) -> bool {
        let Some(link) = self.ruleset.link(index) else {
            return false;
        };
        let master = link.master.and_then(|master| self.ruleset.link(master));
        master.unwrap_or(link).kind == "vrf"
    }

    /// A packet whose mark or destination changes in OUTPUT is routed again, and netfilter drops it
    /// if that fails. Gives the states in which it goes on.
    pub(super) fn route_again(&mut self, mut states: Vec<State>) -> Vec<State> {
        let in_output = self.scene.place.hook == Hook::Output;
        let Some(death) = self
            .scene
            .death
            .filter(|death| in_output && !death.freed.by_rules())
        else {
            return states;
        };
        states.retain(|&state| {
            if !self.scene.may_die_in(state) {
                return true;
            }
            let query = self.scene.route_query(self.scene.view(state), death.mark);
            let failed = self.ruleset.route(query) == Some(Routed::Nowhere);
            if !self.reroute.is_some_and(|earlier| earlier.failed) {
                self.reroute = Some(Reroute {
                    source: query.from,
                    destination: query.to,
                    mark: query.mark,
                    uid: query.uid,
                    failed,
                });
            }
            !failed
        });
        states
    }
}
