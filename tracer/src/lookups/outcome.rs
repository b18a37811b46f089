//! How a lookup ended.

use std::net::{IpAddr, SocketAddr};

use tracer_common::{Flow, Lookup, Place, Sender, lookup_flag};

use super::{Reach, SECOND};
use crate::packet::dns::{self, Question};
use crate::packet::{self, Expect};
use crate::record::Rcode;

/// A reply that takes longer is slow.
const SLOW: u64 = SECOND;
const TRUNCATED: u16 = 0x0200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    Answered,
    /// NXDOMAIN.
    Missing,
    /// Any other error code.
    Refused,
    Slow,
    Truncated,
    TimedOut,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub lookup: Lookup,
    /// The reply, or the query if there was none or it did not repeat the question.
    pub packet: Vec<u8>,
    pub question: Option<Question>,
    /// For the last miss on a search path, the name without its domain.
    pub asked_for: Option<String>,
    pub ending: Ending,
    /// It is part of normal working, or another record speaks for it.
    pub routine: bool,
    /// Where the resolver, on this node, had forwarded the question to no avail.
    pub upstream: Option<Upstream>,
    /// For a timeout, how others on the same way have fared.
    pub reach: Option<Reach>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Upstream {
    pub server: SocketAddr,
    /// The forwarding process, if known.
    pub pid: u32,
    /// The forwarded question arrived in the resolver's own namespace, at its own port.
    pub came_back: bool,
}

/// Who asked, as far as can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Client {
    pub netns: u32,
    pub address: IpAddr,
    /// Zero if unknown.
    pub pid: u32,
}

impl Client {
    pub fn new(place: &Place, query: &Flow, sender: &Sender) -> Self {
        Self {
            netns: place.netns,
            address: query.src.ip(),
            pid: sender.global_pid,
        }
    }

    pub fn of(lookup: &Lookup) -> Self {
        Self::new(&lookup.home, &lookup.asked, &lookup.sender)
    }

    pub(super) fn may_be(self, other: Self) -> bool {
        self.pid == other.pid || self.pid == 0 || other.pid == 0
    }
}

pub(super) fn question(lookup: &Lookup, packet: &[u8]) -> Option<Question> {
    if lookup.has(lookup_flag::HANDSHAKE) {
        None
    } else {
        packet::decode(packet, Expect::Dns).dns?.question
    }
}

impl Ending {
    pub(super) fn of_reply(lookup: &Lookup, timeout: u64) -> Self {
        let latency = lookup.replied.saturating_sub(lookup.started);
        match dns::rcode(lookup.reply_header) {
            // The reply is to a later try. Whether the sweep saw the first expire must not matter.
            _ if latency >= timeout && lookup.has(lookup_flag::RESENT) => Self::TimedOut,
            _ if lookup.has(lookup_flag::HANDSHAKE) => Self::Answered,
            Rcode::NxDomain => Self::Missing,
            Rcode::NoError
                if lookup.reply_header & TRUNCATED != 0
                    && lookup.asked.proto == tracer_common::UDP =>
            {
                Self::Truncated
            }
            Rcode::NoError if latency > SLOW => Self::Slow,
            Rcode::NoError => Self::Answered,
            _ => Self::Refused,
        }
    }
}

impl Outcome {
    pub fn is_failure(&self) -> bool {
        self.ending != Ending::Answered && !self.routine
    }

    /// Where, and with which addresses, its record shows it: as last seen if it was never answered,
    /// else as its client asked.
    pub fn position(&self) -> (&Place, &Flow) {
        let lookup = &self.lookup;
        if self.ending == Ending::TimedOut {
            (&lookup.last, &lookup.latest)
        } else {
            (&lookup.home, &lookup.asked)
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.question
            .as_ref()
            .map(|question| question.name.as_str())
    }

    /// In nanoseconds; `None` for a timeout.
    pub fn latency(&self) -> Option<u64> {
        (self.ending != Ending::TimedOut)
            .then(|| self.lookup.replied.saturating_sub(self.lookup.started))
    }

    pub fn rcode(&self) -> Option<Rcode> {
        (self.ending != Ending::TimedOut).then(|| dns::rcode(self.lookup.reply_header))
    }
}
