//! The draft of a timeout, a DNS error or an answer.

use tracer_common::lookup_flag::*;

use super::{Describer, Draft};
use crate::diagnose::Facts;
use crate::kernel::clock;
use crate::live::fields::*;
use crate::live::subject::text;
use crate::lookups::{Ending, Outcome};
use crate::node::routes::Route;
use crate::packet::{self, Expect};
use crate::record::{Event, Fate, Kind, Lookup, Severity};

impl Describer {
    pub(super) fn draft_outcome(&mut self, outcome: &Outcome) -> Draft {
        let lookup = &outcome.lookup;
        let kind = match outcome.ending {
            Ending::Answered => Kind::Answer,
            Ending::TimedOut => Kind::Timeout,
            _ => Kind::DnsError,
        };
        let (place, flow) = outcome.position();
        let mut draft = Draft::new(
            Event::new(kind, clock::timestamp(lookup.started)),
            lookup.started,
            *place,
        );
        (draft.sender, draft.is_local) = (lookup.sender, !lookup.has(FROM_OUTSIDE));
        (draft.home, draft.resolver, draft.nat) = (lookup.home, lookup.last, lookup.translated_in);
        self.surroundings
            .catch_up(&[&lookup.last, &lookup.home], lookup.started);

        let Draft { event, signs, .. } = &mut draft;
        if !outcome.is_failure() {
            event.severity = Severity::Info;
        }
        event.interface = Some(text(&place.name));
        set_flow(event, flow);
        set_original(event, &lookup.asked);
        signs.packet = packet::decode(
            &outcome.packet,
            if lookup.has(HANDSHAKE) {
                Expect::Other
            } else {
                Expect::Dns
            },
        );
        set_packet(event, &signs.packet, &outcome.packet, 0);
        if let Some(dns) = &mut event.dns {
            dns.rcode = outcome.rcode();
            dns.latency_ms = outcome
                .latency()
                .map(|latency| (latency / 1000) as f64 / 1000.0);
            dns.name = outcome
                .asked_for
                .clone()
                .filter(|_| outcome.is_failure())
                .or(dns.name.take());
        }
        (signs.ending, signs.upstream) = (Some(outcome.ending), outcome.upstream);
        signs.resent = lookup.has(RESENT);
        if kind == Kind::Timeout {
            self.draft_timeout(&mut draft, outcome);
        } else {
            // The record describes the query, whose length is not kept.
            (event.length, event.tcp) = (None, None);
            event.dst_pod = self.surroundings.pods.at(
                &self.surroundings.node,
                lookup.latest.dst.ip(),
                lookup.started,
            );
        }
        draft
    }

    fn draft_timeout(&self, draft: &mut Draft, outcome: &Outcome) {
        let (lookup, Draft { event, signs, .. }) = (&outcome.lookup, draft);
        note_lookup(signs, lookup);
        signs.reach = outcome.reach.unwrap_or_default();
        signs.icmp = icmp_error(lookup);
        // A reply to a later try ends the lookup too, but says nothing about the first.
        signs.reply_seen = lookup.has(REPLY_SEEN) && !lookup.has(RESENT);
        signs.top_asker = self.top_asker.clone();
        set_tunnel(event, &lookup.outer);

        let (here, destination) = (
            self.surroundings.inspector(&lookup.last),
            lookup.latest.dst.ip(),
        );
        let fate = match () {
            () if signs.wrong_source.is_some() => Fate::WrongSource,
            () if signs.queued => Fate::InNode,
            () if !lookup.has(ARRIVED) => Fate::LeftNode,
            () if here.has_address(destination)
                || here.route(destination, 0) == Some(Route::Local) =>
            {
                Fate::Delivered
            }
            () => Fate::InNode,
        };
        if !lookup.has(ARRIVED) {
            event.out_interface = event.interface.clone();
        }
        let tally = signs.reach.server;
        event.lookup = Some(Lookup {
            fate,
            sent: tally.sent.max(1),
            answered: tally.answered,
            reply_from: signs.wrong_source.map(|(from, _)| from),
        });
    }
}
