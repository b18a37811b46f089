//! The draft of a drop or a socket error.

use tracer_common::failure_flag::*;
use tracer_common::{Failure, Flow, TCP, kind, lookup_flag, tunnel};

use super::{Describer, Draft};
use crate::diagnose::Facts;
use crate::kernel::clock;
use crate::kernel::probes::Probes;
use crate::live::fields::*;
use crate::live::queue::Failed;
use crate::live::subject::{subject, text};
use crate::netfilter::Subject;
use crate::node::conntrack::DST_NAT;
use crate::packet::{self, Expect, dns};
use crate::record::{Event, Kind, Proto, Severity, Vpn, VpnKind};

const LOOPBACK: u32 = 1;

impl Describer {
    pub(super) fn draft_failure(&mut self, failed: &Failed) -> Draft {
        let failure = &*failed.failure;
        let kind = if failure.kind == kind::DROP {
            Kind::Drop
        } else {
            Kind::SocketError
        };
        let mut draft = Draft::new(
            Event::new(kind, clock::timestamp(failure.time)),
            failure.time,
            failure.place,
        );
        draft.sender = failure.sender;
        draft.is_local = failure.iif == 0 && (kind == Kind::SocketError || failure.has(HAS_SOCKET));
        if let Some(lookup) = failure.lookup() {
            note_lookup(&mut draft.signs, lookup);
            (draft.home, draft.resolver, draft.sender) = (lookup.home, lookup.last, lookup.sender);
            draft.is_local = !lookup.has(lookup_flag::FROM_OUTSIDE);
            if failure.conntrack.present == 0 || failure.conntrack.status & DST_NAT == 0 {
                draft.nat = lookup.translated_in;
            }
        }
        self.surroundings
            .catch_up(&[&draft.here, &draft.home], failure.time);
        if kind == Kind::Drop {
            self.draft_drop(&mut draft, failed);
        } else {
            self.draft_socket_error(&mut draft, failed);
        }
        if kind == Kind::SocketError || draft.event.reason.as_deref() == Some("BPF_CGROUP_EGRESS") {
            draft.signs.cgroup = self.surroundings.cgroup(&draft.sender);
        }
        draft
    }

    fn draft_socket_error(&self, draft: &mut Draft, failed: &Failed) {
        let (failure, event) = (&*failed.failure, &mut draft.event);
        event.proto = Some(Proto::from_number(failure.flow.proto));
        (event.dst, event.dport) = (Some(failure.flow.dst.ip()), Some(failure.flow.dport));
        (event.errno, event.syscall) = (
            Some(errno_name(failure.reason as i32)),
            syscall_name(failure.syscall),
        );
        if let (Some(message), None) = dns::decode(failure.packet()) {
            event.dns = message.question.is_some().then(|| message.to_record());
        }
        draft.signs.follows_answer = failed.follows_answer;
        draft.signs.known_resolver = self.resolvers.contains(&failure.flow.dst.ip());
    }

    fn draft_drop(&mut self, draft: &mut Draft, failed: &Failed) {
        let (failure, event) = (&*failed.failure, &mut draft.event);
        if failure.has(ROUTINE) {
            event.severity = Severity::Info;
        }
        if failure.has(WIREGUARD_OUTER) {
            event.vpn = Some(Vpn {
                kind: VpnKind::Wireguard,
                peer: None,
            });
        }
        if !failure.has(WIREGUARD_REFUSED) {
            event.reason = self.names.reasons.name(failure.reason).map(str::to_owned);
        }
        self.names
            .symbols
            .cover(failure.stack().iter().copied().chain([failure.location]));
        event.stack = self.names.symbols.stack(failure.stack());
        event.location = self.names.symbols.name(failure.location).map(str::to_owned);
        if failure.has(WIREGUARD_REFUSED) {
            event.location = event
                .stack
                .iter()
                .find(|function| function.starts_with("wg_"))
                .cloned();
        }
        self.draft_packet(draft, failure);
        self.draft_interfaces(draft, failure);

        let event = &mut draft.event;
        let by_netfilter = event.reason.as_deref() == Some("NETFILTER_DROP")
            || event
                .location
                .as_deref()
                .is_some_and(Subject::is_netfilter_drop);
        match failed.result {
            Some((errno @ 1.., syscall)) => {
                (event.errno, event.syscall) = (Some(errno_name(errno)), syscall_name(syscall))
            }
            // Without the system call hook it is inferred: this is what a netfilter drop returns.
            None if self.scope.drops_only
                && by_netfilter
                && failure.has(IN_SYSCALL)
                && failure.flow.proto != TCP
                && failure.inner_at == 0 =>
            {
                event.errno = Some(errno_name(libc::EPERM));
            }
            _ => {}
        }
        if by_netfilter {
            self.probes.iter().for_each(Probes::dropped);
            self.draft_verdict(draft, failure);
        }
    }

    fn draft_packet(&self, draft: &mut Draft, failure: &Failure) {
        let (event, signs, at) = (
            &mut draft.event,
            &mut draft.signs,
            failure.inner_at as usize,
        );
        let entry = Some(&failure.conntrack).filter(|entry| entry.present != 0);
        if failure.flow.src != Flow::default().src || failure.flow.dst != Flow::default().dst {
            set_flow(event, &failure.flow);
        }
        if at > 0 {
            set_tunnel(event, &failure.outer);
        }
        // Conntrack forgets at each veth, and in a tunnel its entry is the outer packet's. An ICMP
        // error's is that of the packet it is about.
        match (failure.lookup().filter(|_| !failure.has(REPLY)), entry) {
            (Some(lookup), _) => set_original(event, &lookup.asked),
            (None, Some(entry)) if at == 0 && entry.original.proto == failure.flow.proto => {
                set_original(event, entry.before_nat())
            }
            _ => {}
        }
        let expect = match self.expectation(event.ports().collect::<Vec<_>>()) {
            Expect::Other if failure.lookup().is_some() => Expect::MaybeDns,
            expect => expect,
        };
        signs.packet = packet::decode(failure.packet().get(at..).unwrap_or_default(), expect);
        set_packet(event, &signs.packet, failure.packet(), at);
        event.length = event
            .length
            .or(Some(failure.length.saturating_sub(failure.inner_at)));
        signs.mark = failure.mark;
        signs.arrived = failure.iif != 0;
        signs.route_error = (failure.route.error != 0).then_some(failure.route.error.abs());
        signs.route_mtu = (failure.route.present != 0).then_some(failure.route.mtu);
        signs.conntrack_status = entry.map(|entry| entry.status);
        signs.overlay_port = matches!(failure.outer.tunnel, tunnel::VXLAN | tunnel::GENEVE)
            .then_some(failure.outer.dport);
        signs.wireguard_refused = failure.has(WIREGUARD_REFUSED);
    }

    /// `skb->dev` is the way in until the packet is handed to the way out.
    fn draft_interfaces(&self, draft: &mut Draft, failure: &Failure) {
        let (event, route, place) = (&mut draft.event, &failure.route, &failure.place);
        let device = (place.ifindex != 0).then(|| (text(&place.name), text(&failure.device_kind)));
        draft.signs.device = device.as_ref().map(|(name, _)| name.clone());
        // What is delivered locally, or refused, is routed to the loopback.
        let routed = (route.present != 0 && (route.ifindex != LOOPBACK || failure.iif == 0))
            .then(|| (text(&route.name), text(&route.kind)));
        let here = self.surroundings.inspector(place);
        let came_by = (&here as &dyn Facts)
            .link(failure.iif)
            .map(|link| (link.name.clone(), link.kind.clone()));
        let is_bridge = device
            .as_ref()
            .is_some_and(|(_, driver)| driver == "bridge");
        let is_leaving = match failure.iif {
            0 => failure.has(HAS_SOCKET) || routed.is_some(),
            iif => place.ifindex != iif && !(is_bridge && routed.is_none()),
        };
        let (inward, outward) = if is_leaving {
            (came_by.or(device.clone()), routed.or(device))
        } else {
            (device.or(came_by), routed)
        };
        // In the output hook there is only the route.
        let inward = inward.or(outward.clone());
        [
            (event.interface, draft.drivers[0]),
            (event.out_interface, draft.drivers[1]),
        ] = [inward, outward].map(|found| {
            found.map_or((None, String::new()), |(name, driver)| (Some(name), driver))
        });
    }

    fn draft_verdict(&mut self, draft: &mut Draft, failure: &Failure) {
        let here = self.surroundings.inspector(&failure.place);
        let subject = subject(failure, &draft.event, &here);
        let trouble = match here.ask_rules(|rulesets, key| rulesets.explain(key, &subject)) {
            Some(Ok(verdict)) => {
                let is_empty = verdict.netfilter == Default::default();
                draft.event.netfilter = (!is_empty).then(|| verdict.netfilter.clone());
                draft.event.service = verdict.service.clone();
                draft.event.evidence.extend(
                    verdict
                        .subsystem
                        .map(|subsystem| ("dropped_by".into(), subsystem.name().into())),
                );
                draft.verdict = Some(verdict);
                return;
            }
            Some(Err(error)) => format!("{error:#}"),
            None => "the namespace has ended, or may not be entered".into(),
        };
        if self.reported.len() < 16 && self.reported.insert(trouble.clone()) {
            log::warn!(
                "cannot name the firewall rule in {}: {trouble}",
                here.label()
            );
        }
    }
}
