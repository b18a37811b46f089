//! The journey of a query that no trace showed, from the node's routes, rules and files alone.

use std::net::SocketAddr;
use std::time::Duration;

use tracer_common::{Flow, Place, Sender, TCP, UDP};

use super::fields::{errno_name, set_flow, set_original};
use super::{Describer, Draft};
use crate::journey::{Dropped, Journey, Sign, Silence};
use crate::kernel::clock;
use crate::lookups::Ending;
use crate::netfilter::{Interface, NewFlow, Tuple};
use crate::node::routes::{self, Query, Target};
use crate::packet::dns::{Content, Message, Question};
use crate::record::{Event, Kind, NetnsInode, Rcode};

#[derive(Clone)]
pub struct Supposed {
    /// The namespace that sends it, or that it comes into.
    pub netns: NetnsInode,
    /// The process that sends it; `None` if it comes from another machine.
    pub pid: Option<u32>,
    pub source: Option<SocketAddr>,
    pub server: SocketAddr,
    pub over_tcp: bool,
    pub id: u16,
    pub question: (String, u16),
    pub end: SupposedEnd,
}

#[derive(Clone)]
pub enum SupposedEnd {
    /// With the reason that the kernel would give. A rule that would drop it is looked for.
    Dropped(&'static str),
    RefusedByWireguard,
    CallFailed(i32),
    Silence(Silence),
    Replied {
        ending: Ending,
        rcode: Option<Rcode>,
        after: Duration,
    },
    /// With the `hosts:` line of `nsswitch.conf`.
    NeverAsked(String),
}

impl Describer {
    pub fn suppose(&mut self, supposed: &Supposed) -> Journey {
        let place = Place {
            netns: supposed.netns.0,
            ..Place::default()
        };
        let (now, arrived) = (clock::now(), supposed.pid.is_none());
        let dropped = |wireguard_refused| {
            Sign::Dropped(Dropped {
                arrived,
                wireguard_refused,
                ..Dropped::default()
            })
        };
        let (kind, sign) = match &supposed.end {
            SupposedEnd::Dropped(_) => (Kind::Drop, dropped(false)),
            SupposedEnd::RefusedByWireguard => (Kind::Drop, dropped(true)),
            SupposedEnd::CallFailed(_) => (
                Kind::SocketError,
                Sign::CallFailed {
                    is_address_probe: false,
                },
            ),
            SupposedEnd::Silence(silence) => (Kind::Timeout, Sign::Unanswered(*silence)),
            SupposedEnd::Replied {
                ending: Ending::Answered,
                ..
            } => (
                Kind::Answer,
                Sign::Replied {
                    ending: Ending::Answered,
                    resent: false,
                },
            ),
            SupposedEnd::Replied { ending, .. } => (
                Kind::DnsError,
                Sign::Replied {
                    ending: *ending,
                    resent: false,
                },
            ),
            SupposedEnd::NeverAsked(order) => (Kind::DnsError, Sign::NeverAsked(order.clone())),
        };
        let mut draft = Draft::new(Event::new(kind, clock::timestamp(now)), sign, now, place);
        draft.is_local = !arrived;
        if let Some(pid) = supposed.pid {
            draft.sender = Sender {
                pid,
                global_pid: pid,
                ..Sender::default()
            };
            let name = crate::node::processes::name(pid).unwrap_or_default();
            bytemuck::bytes_of_mut(&mut draft.sender.name.0)
                .iter_mut()
                .zip(name.bytes().take(15))
                .for_each(|(to, byte)| *to = byte);
            draft.sender.uid = crate::node::processes::credentials(pid).map_or(0, |(uid, _)| uid);
        }
        self.suppose_packet(supposed, &mut draft);
        self.suppose_way(supposed, &mut draft);
        self.gathered.forget();
        let draft = self.named(draft);
        self.gather(draft)
    }

    fn suppose_packet(&self, supposed: &Supposed, draft: &mut Draft) {
        let (event, (name, qtype)) = (&mut draft.event, &supposed.question);
        let source = supposed.source.unwrap_or(supposed.server);
        draft.flow = Flow {
            src: source.ip().into(),
            dst: supposed.server.ip().into(),
            sport: source.port(),
            dport: supposed.server.port(),
            proto: if supposed.over_tcp { TCP } else { UDP },
            ..Flow::default()
        };
        set_flow(event, &draft.flow);
        if supposed.source.is_none() {
            (event.src, event.sport) = (None, None);
        }
        let question = Some(Question {
            name: name.clone(),
            qtype: (*qtype).into(),
        });
        let message = Message {
            id: supposed.id,
            is_reply: false,
            rcode: Rcode::NoError,
            question,
            content: Content::Answer,
        };
        let mut dns = message.to_record();
        match &supposed.end {
            SupposedEnd::Replied { rcode, after, .. } => {
                (dns.rcode, dns.latency_ms) =
                    (rcode.clone(), Some(after.as_micros() as f64 / 1000.0))
            }
            SupposedEnd::CallFailed(errno) => {
                (event.errno, event.syscall) = (Some(errno_name(*errno)), Some("connect".into()))
            }
            SupposedEnd::Dropped(reason) => {
                event.reason = Some((*reason).into());
                event.location = (*reason == "IP_INADDRERRORS").then(|| "ip_error".into());
            }
            _ => {}
        }
        (event.dns, draft.packet.dns) = (Some(dns), Some(message));
    }

    /// Its interfaces, its translation, and the rule that would drop it.
    fn suppose_way(&self, supposed: &Supposed, draft: &mut Draft) -> Option<()> {
        let (here, asked) = (self.view.inspector(&draft.here), draft.flow);
        let towards = |address| {
            let Target::Via { link, .. } =
                here.inside(|| routes::route(&Query::to(address)))?.target
            else {
                return None;
            };
            Some(Interface {
                index: link,
                name: here.namespace?.link(link)?.name.clone(),
            })
        };
        let flow = NewFlow {
            protocol: asked.proto,
            tuple: Tuple {
                src: asked.src.ip(),
                sport: asked.sport,
                dst: asked.dst.ip(),
                dport: asked.dport,
            },
            local: draft.is_local,
            arrived_on: towards(supposed.source?.ip()).filter(|_| !draft.is_local),
            local_addresses: here.addresses().collect(),
        };
        let translation = here
            .ask_rules(|rules, key| rules.destination_nat(key, &flow).ok())
            .flatten();
        if let Some(target) = translation.as_ref().and_then(|nat| nat.targets.first()) {
            (draft.flow.dst, draft.flow.dport) = (target.address.into(), target.port);
            set_flow(&mut draft.event, &draft.flow);
            set_original(&mut draft.event, &asked);
        }
        let leaves_by = towards(draft.flow.dst.ip());
        draft.arrived_on = flow.arrived_on.as_ref().map(|link| link.index);
        draft.event.out_interface = leaves_by.as_ref().map(|link| link.name.clone());
        draft.event.interface = flow
            .arrived_on
            .as_ref()
            .map(|link| link.name.clone())
            .or(draft.event.out_interface.clone());
        if matches!(
            supposed.end,
            SupposedEnd::Dropped("NOT_SPECIFIED" | "NETFILTER_DROP")
        ) {
            let verdict =
                here.ask_rules(|rules, key| rules.would_drop(key, &flow, leaves_by).ok())???;
            (draft.event.netfilter, draft.event.service) =
                (Some(verdict.netfilter.clone()), verdict.service.clone());
            draft.verdict = Some(verdict);
        }
        Some(())
    }
}
