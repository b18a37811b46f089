//! The first packet of a connection that does not exist, and whether the rules would drop it.

use anyhow::{Context, Result};

use super::hook_point::{HookPoint, Layer};
use super::marks::Bits;
use super::packet::{Packet, octets};
use super::scene::{NEW, Scene, View};
use super::walk::Walk;
use super::{Fact, Ruleset, Stop, nat};
use crate::netfilter::model::*;
use crate::netfilter::{Connection, Conntrack, Interface, NatTarget, NewFlow, Socket, Tuple};
use crate::node::conntrack::DST_NAT;
use crate::record::Hook;

/// The rules of which one would surely drop it, wherever DNAT sends it. Empty if it may get through.
pub fn culprits(
    ruleset: &mut dyn Ruleset,
    flow: &NewFlow,
    leaves_by: Option<&Interface>,
) -> Result<Vec<Stop>> {
    let (targets, complete) = nat::destinations(ruleset, flow)?;
    let mut targets: Vec<_> = targets.into_keys().map(Some).collect();
    if !complete {
        return Ok(Vec::new());
    } else if targets.is_empty() {
        targets.push(None);
    }
    let mut all = Vec::new();
    for target in targets {
        let found = cross(ruleset, flow, target, leaves_by)?;
        if found.is_empty() {
            return Ok(found);
        }
        found.into_iter().for_each(|stop| stop.add_to(&mut all));
    }
    Ok(all)
}

fn cross(
    ruleset: &mut dyn Ruleset,
    flow: &NewFlow,
    target: Option<NatTarget>,
    leaves_by: Option<&Interface>,
) -> Result<Vec<Stop>> {
    let hooks: &[Hook] = match (flow.local, leaves_by) {
        (true, _) => &[Hook::Output, Hook::Postrouting],
        (false, Some(_)) => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        (false, None) => &[Hook::Prerouting, Hook::Input],
    };
    // A program may mark its own packets.
    let first_mark = if flow.local {
        Bits::UNKNOWN
    } else {
        Bits::exactly(0)
    };
    let (mut marks, mut culprits) = (vec![(first_mark, Bits::exactly(0))], Vec::new());
    for &hook in hooks {
        let mut scene = imagine(flow, hook)?;
        (scene.runs_filter_chains, scene.entry_marks) = (true, marks);
        if scene.place.has_conntrack() {
            scene.tracked_on_entry = &[false];
        }
        if let (Some(interface), Fact::Unknown) = (leaves_by, &scene.interfaces[1]) {
            scene.interfaces[1] = Fact::Known(interface.clone());
        }
        // Only the hook that translates it sees the old destination.
        let unchanged = usize::from(scene.place.has_conntrack());
        for view in &mut scene.views[unchanged..] {
            target.inspect(|&target| view.redirect(target));
        }
        let walked = Walk::until_settled(ruleset, scene)?;
        walked
            .culprits
            .into_iter()
            .for_each(|stop| stop.add_to(&mut culprits));
        if walked.survivors.is_empty() {
            return Ok(culprits);
        }
        marks = walked
            .survivors
            .iter()
            .map(|state| (state.mark, state.ct_mark))
            .collect();
    }
    Ok(Vec::new())
}

impl View {
    fn redirect(&mut self, to: NatTarget) {
        let address = Span::address(End::Destination, self.packet.ipv6);
        self.packet.write(address, &octets(to.address));
        self.packet
            .write(Span::port(End::Destination), &to.port.to_be_bytes());
        if let Conntrack::Entry(entry) = &mut self.conntrack {
            entry.status |= DST_NAT;
            (entry.reply.src, entry.reply.sport) = (to.address, to.port);
        }
    }
}

/// The flow's first packet at a hook, with all but its addresses and ports unknown.
pub(super) fn imagine(flow: &NewFlow, hook: Hook) -> Result<Scene> {
    let Tuple {
        src,
        sport,
        dst,
        dport,
    } = flow.tuple;
    let ipv6 = dst.is_ipv6();
    let (first_byte, header_len, protocol_at) = if ipv6 { (0x60, 40, 6) } else { (0x45, 20, 9) };
    let mut bytes = vec![0; header_len];
    (bytes[0], bytes[protocol_at]) = (first_byte, flow.protocol);
    bytes.extend([sport, dport].iter().flat_map(|port| port.to_be_bytes()));
    if flow.protocol == libc::IPPROTO_TCP as u8 {
        // Up to the flags, which are SYN.
        bytes.extend([0, 0, 0, 0, 0, 0, 0, 0, 0x50, 0x02]);
    }
    let mut packet = Packet::new(&bytes, u32::MAX).context("the flow has no IP header")?;
    packet.write(Span::address(End::Source, ipv6), &octets(src));
    packet.write(Span::address(End::Destination, ipv6), &octets(dst));

    let reply = Tuple {
        src: dst,
        sport: dport,
        dst: src,
        dport: sport,
    };
    let conntrack = Conntrack::Entry(Connection {
        info: NEW,
        status: 0,
        mark: 0,
        original: flow.tuple,
        reply,
    });
    let view = View { packet, conntrack };
    let came_from = if flow.local {
        Fact::Absent
    } else {
        Fact::known_or(flow.arrived_on.clone(), Fact::Unknown)
    };
    let going_to = if matches!(hook, Hook::Prerouting | Hook::Input) {
        Fact::Absent
    } else {
        Fact::Unknown
    };
    let unknown = if ipv6 {
        [Span::network(0, 6), Span::network(7, 1)]
    } else {
        [Span::network(1, 5), Span::network(8, 1)]
    };
    Ok(Scene {
        place: HookPoint {
            layer: Layer::Ip,
            hook,
        },
        views: [view.clone(), view],
        interfaces: [came_from, going_to],
        ports: [Fact::Unknown, Fact::Unknown],
        socket: Socket::Unknown,
        packet_type: libc::PACKET_HOST,
        local_addresses: flow.local_addresses.clone(),
        doubts: unknown.map(Rewrite::Payload).into(),
        tracked_on_entry: &[true],
        runs_nat_chains: true,
        skips_nat_chains: false,
        runs_filter_chains: false,
        entry_marks: Vec::new(),
        death: None,
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::netfilter::fuzz::Fixed;
    use crate::record::Backend;

    const MARK: Value = Value::Meta(Meta::Mark);

    fn to(address: [u8; 4]) -> Op {
        Op::Test(Test::equal(
            Value::Payload(Span::address(End::Destination, false)),
            &address,
            false,
        ))
    }

    /// The index of the forward rule that drops a query to 10.0.0.3, which prerouting marks with 7
    /// and sends to 10.0.0.9.
    fn dropped_by(forward: Vec<Vec<Op>>, leaves_by: Option<Interface>) -> Vec<Option<usize>> {
        let nat = Nat {
            end: End::Destination,
            address: Some(Value::Constant([10, 0, 0, 9].into())),
            port: None,
        };
        let prerouting = vec![vec![
            to([10, 0, 0, 3]),
            Op::SetMark(MARK.rewritten(0, 7)),
            Op::End(FinalAction::Nat(nat.into())),
        ]];
        let (mut base_chains, mut chains) = (Vec::new(), Vec::new());
        for (hook, kind, rules) in [
            (Hook::Prerouting, ChainKind::Nat, prerouting),
            (Hook::Forward, ChainKind::Filter, forward),
        ] {
            let name = hook.as_str().to_owned();
            let rule = |ops: Vec<Op>| Rule {
                steps: ops.into_iter().map(Step::from).collect(),
                ..Rule::default()
            };
            chains.push(Arc::new(Chain::new(
                name.clone(),
                rules.into_iter().map(rule).collect(),
            )));
            base_chains.push(BaseChain {
                name,
                handle: None,
                hook,
                priority: 0,
                kind,
                drops_by_policy: false,
                devices: Vec::new(),
            });
        }
        let table = Table {
            backend: Backend::Nftables,
            family: Family::Ip,
            name: "t".into(),
            handle: None,
            base_chains,
        };
        let mut ruleset = Fixed {
            table: table.into(),
            chains,
            sets: Default::default(),
        };
        let flow = NewFlow {
            protocol: libc::IPPROTO_UDP as u8,
            tuple: Tuple {
                src: [10, 8, 0, 2].into(),
                sport: 4000,
                dst: [10, 0, 0, 3].into(),
                dport: 53,
            },
            local: false,
            arrived_on: None,
            local_addresses: Vec::new(),
        };
        let found = culprits(&mut ruleset, &flow, leaves_by.as_ref()).unwrap();
        found.iter().map(|stop| stop.rule).collect()
    }

    #[test]
    fn a_flow_is_dropped_only_if_no_path_lets_it_through() {
        let (drop, eth0) = (
            Op::End(FinalAction::Drop),
            Some(Interface {
                index: 2,
                name: "eth0".into(),
            }),
        );
        let marked = |mark: u32| Op::Test(Test::equal(MARK, &mark.to_ne_bytes(), false));
        let rules = vec![
            vec![to([10, 0, 0, 3]), drop.clone()],
            vec![marked(8), drop.clone()],
            vec![marked(7), to([10, 0, 0, 9]), drop.clone()],
        ];
        assert_eq!(dropped_by(rules.clone(), eth0.clone()), [Some(2)]);
        assert_eq!(dropped_by(rules, None), []);
        assert_eq!(
            dropped_by(vec![vec![Op::Test(Test::Unknowable), drop]], eth0),
            []
        );
    }
}
