//! How many lookups each server, and each overlay peer, has lately been sent and has answered.

use std::net::{IpAddr, SocketAddr};

use rustc_hash::FxHashMap;
use tracer_common::{Lookup, lookup_flag, tunnel};

use super::SECOND;

const SECONDS: usize = 30;
const MOST_TARGETS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub sent: u64,
    pub answered: u64,
}

/// Replies stay level while more queries than that are sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plateau {
    pub replies_a_second: u64,
    pub most_queries_a_second: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reach {
    /// Since this lookup was sent, or a few seconds before.
    pub server: Tally,
    /// For one sent through an overlay: to its peer, and to all other peers.
    pub peer: Tally,
    pub other_peers: Tally,
    pub plateau: Option<Plateau>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Target {
    Server(SocketAddr, u8),
    Peer(IpAddr),
}

/// A tally for each of the last seconds, by when the query was sent.
#[derive(Default)]
struct History([(u64, Tally); SECONDS]);

impl History {
    fn since(&self, second: u64) -> impl Iterator<Item = Tally> + Clone {
        self.0
            .iter()
            .filter(move |(at, _)| *at >= second)
            .map(|(_, tally)| *tally)
    }

    /// Random loss grows with the load, and an outage answers nothing; a limit does neither.
    fn plateau(&self, second: u64) -> Option<Plateau> {
        const LOWEST_LIMIT: u64 = 10;
        let seconds = self.since(second.saturating_sub(10));
        let lossy: Vec<_> = seconds
            .clone()
            .filter(|tally| tally.sent * 10 > tally.answered * 11)
            .collect();
        let lowest = lossy
            .iter()
            .map(|tally| tally.answered)
            .filter(|&answered| answered >= LOWEST_LIMIT);
        let level = lowest
            .clone()
            .map(|level| {
                (
                    lowest
                        .clone()
                        .filter(|&other| other.abs_diff(level) * 5 <= level)
                        .count(),
                    level,
                )
            })
            .max()?
            .1;
        let on_level: Vec<_> = lossy
            .iter()
            .filter(|tally| tally.answered.abs_diff(level) * 5 <= level)
            .map(|tally| tally.sent)
            .collect();
        let (least, most) = (*on_level.iter().min()?, *on_level.iter().max()?);
        let load_rose = most * 2 >= least * 3;
        let fine_below = seconds.clone().any(|tally| {
            tally.sent >= LOWEST_LIMIT && tally.sent == tally.answered && tally.sent <= level
        });
        let cloud_limit = level.abs_diff(1024) <= 100;
        (on_level.len() >= 2 && (load_rose || fine_below || cloud_limit)).then_some(Plateau {
            replies_a_second: level,
            most_queries_a_second: most,
        })
    }
}

fn sum(tallies: impl Iterator<Item = Tally>) -> Tally {
    tallies.fold(Tally::default(), |sum, tally| Tally {
        sent: sum.sent + tally.sent,
        answered: sum.answered + tally.answered,
    })
}

#[derive(Default)]
pub struct Reaches(FxHashMap<Target, History>);

fn targets(lookup: &Lookup) -> (Target, Option<Target>) {
    let sent_in_tunnel =
        lookup.outer.tunnel != tunnel::NONE && !lookup.has(lookup_flag::FROM_OUTSIDE);
    (
        Target::Server(lookup.latest.destination(), lookup.latest.proto),
        sent_in_tunnel.then(|| Target::Peer(lookup.outer.dst.ip())),
    )
}

impl Reaches {
    pub fn add(&mut self, lookup: &Lookup, more: Tally) {
        let second = lookup.started / SECOND;
        let (server, peer) = targets(lookup);
        for target in [Some(server), peer].into_iter().flatten() {
            if self.0.len() >= MOST_TARGETS && !self.0.contains_key(&target) {
                continue;
            }
            let slot = &mut self.0.entry(target).or_default().0[second as usize % SECONDS];
            if slot.0 < second {
                *slot = (second, Tally::default());
            }
            if slot.0 == second {
                slot.1 = sum([slot.1, more].into_iter());
            }
        }
    }

    pub fn of(&self, lookup: &Lookup) -> Reach {
        // Answers from well before this lookup say nothing about the fault that it met.
        let second = lookup.started / SECOND;
        let lately = |history: &History| sum(history.since(second.saturating_sub(2)));
        let (server, peer) = targets(lookup);
        let others = self
            .0
            .iter()
            .filter(|(target, _)| matches!(target, Target::Peer(_)) && Some(**target) != peer);
        Reach {
            server: self.0.get(&server).map_or(
                Tally {
                    sent: 1,
                    answered: 0,
                },
                lately,
            ),
            peer: peer
                .and_then(|peer| self.0.get(&peer))
                .map(lately)
                .unwrap_or_default(),
            other_peers: sum(others.map(|(_, history)| lately(history))),
            plateau: self
                .0
                .get(&server)
                .and_then(|history| history.plateau(second)),
        }
    }

    pub fn age(&mut self, now: u64) {
        self.0.retain(|_, history| {
            history
                .since((now / SECOND).saturating_sub(SECONDS as u64))
                .next()
                .is_some()
        });
    }
}
