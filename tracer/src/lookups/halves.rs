//! Pairs a client's lookup with the one that a resolver on this node made for it.

use rustc_hash::FxHashMap;
use tracer_common::lookup_flag::{ARRIVED, FROM_OUTSIDE};
use tracer_common::{Lookup, Place};

use super::names::digest;
use super::{SECOND, Upstream};
use crate::packet::dns::Question;

/// A map that forgets: an entry lasts for one or two generations.
struct Recent<V> {
    generations: [FxHashMap<u64, V>; 2],
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Self {
            generations: Default::default(),
        }
    }
}

impl<V: Default> Recent<V> {
    const MOST: usize = 7000;

    fn entry(&mut self, key: u64) -> &mut V {
        if self.generations[0].len() >= Self::MOST {
            self.age();
        }
        self.generations[0].entry(key).or_default()
    }

    fn get(&self, key: u64) -> impl Iterator<Item = &V> {
        self.generations
            .iter()
            .filter_map(move |generation| generation.get(&key))
    }

    fn age(&mut self) {
        self.generations.swap(0, 1);
        self.generations[0].clear();
    }
}

/// A resolver's time with one client's question.
#[derive(Clone, Copy, Default)]
struct Served {
    from: u64,
    until: u64,
    port: u16,
    succeeded: bool,
}

#[derive(Default)]
pub struct Halves {
    /// By question and the resolver's namespace: the latest few, newest first.
    served: Recent<[Served; 4]>,
    /// By question and the sender's namespace: the latest that went badly or still waits.
    forwarded: Recent<Option<(u64, u64, Upstream)>>,
    aged_at: u64,
}

fn key(question: &Question, place: &Place) -> u64 {
    digest(
        &question.name,
        u64::from(place.netns) << 16 | u64::from(u16::from(question.qtype)),
    )
}

fn stays_home(lookup: &Lookup) -> bool {
    lookup.has(ARRIVED) && lookup.last.netns == lookup.home.netns
}

impl Halves {
    /// Notes a reply. If the query had reached a resolver here, it may have had an upstream half.
    pub fn served(&mut self, lookup: &Lookup, question: &Question, succeeded: bool) {
        if lookup.has(ARRIVED) {
            let spans = self.served.entry(key(question, &lookup.last));
            spans.rotate_right(1);
            spans[0] = Served {
                from: lookup.started,
                until: lookup.replied,
                port: lookup.latest.dport,
                succeeded,
            };
        }
    }

    /// Whether this was asked while a resolver in its namespace was serving the same question, and
    /// if so, whether that client got its answer.
    pub fn client_succeeded(&self, lookup: &Lookup, question: &Question) -> Option<bool> {
        if lookup.has(FROM_OUTSIDE) {
            return None;
        }
        let spans = self.served.get(key(question, &lookup.home)).flatten();
        // A second client of the same local resolver is no half of the first.
        let mut around = spans.filter(|span| {
            span.from < lookup.started
                && lookup.started < span.until
                && !(stays_home(lookup) && lookup.latest.dport == span.port)
        });
        around.next().map(|span| span.succeeded)
    }

    /// Notes a lookup that went badly or still waits, in case it is an upstream half.
    pub fn troubled(&mut self, lookup: &Lookup, question: &Question) {
        let slot = self.forwarded.entry(key(question, &lookup.home));
        if !lookup.has(FROM_OUTSIDE) && slot.is_none_or(|(started, ..)| started <= lookup.started) {
            let upstream = Upstream {
                server: lookup.latest.destination(),
                pid: lookup.sender.pid,
                came_back: stays_home(lookup),
            };
            *slot = Some((lookup.started, lookup.key, upstream));
        }
    }

    /// The troubled lookup that the resolver which got this one then made.
    pub fn upstream(&self, lookup: &Lookup, question: &Question) -> Option<Upstream> {
        let mut forwarded = self.forwarded.get(key(question, &lookup.last)).flatten();
        let (.., upstream) = forwarded.find(|(started, key, _)| {
            lookup.has(ARRIVED) && *started > lookup.started && *key != lookup.key
        })?;
        Some(Upstream {
            came_back: upstream.came_back && upstream.server.port() == lookup.latest.dport,
            ..*upstream
        })
    }

    pub fn age(&mut self, now: u64) {
        if now > self.aged_at + 3 * SECOND {
            self.aged_at = now;
            self.served.age();
            self.forwarded.age();
        }
    }
}
