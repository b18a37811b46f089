//! Outcomes that wait to see whether what their client does next excuses them.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::names::{Kinship, digest, first_label, kinship};
use super::{Client, Ending, MILLISECOND, Outcome, SECOND};
use crate::packet::dns::Question;

/// Past this many, the oldest are let go early.
const MOST_HELD: usize = 4096;
/// How many of a client's held outcomes a new one is compared with.
const MOST_COMPARED: usize = 32;

struct Entry {
    outcome: Outcome,
    until: u64,
    /// The same name has been seen to miss for another type, as A and AAAA do together.
    paired: bool,
}

/// What a client was seen to do.
pub struct Step<'a> {
    pub client: Client,
    /// `None` for a TCP handshake.
    pub question: Option<&'a Question>,
    pub over_tcp: bool,
    /// `None` while it still waits for its reply. A drop counts as a timeout.
    pub ending: Option<Ending>,
    pub now: u64,
}

#[derive(Default)]
pub struct Held {
    entries: BTreeMap<u64, Entry>,
    /// The entries that a later step may excuse, by client and first label.
    index: FxHashMap<u64, Vec<u64>>,
    next: u64,
}

fn key(client: Client, name: Option<&str>) -> u64 {
    let address = tracer_common::Addr::from(client.address);
    digest(
        name.map_or("", first_label),
        u64::from(client.netns) ^ address.0[0] ^ address.0[1],
    )
}

fn patience(ending: Ending) -> u64 {
    match ending {
        Ending::Missing => SECOND,
        Ending::Truncated => 2 * SECOND,
        Ending::Refused | Ending::Slow => 300 * MILLISECOND,
        // Only for a drop of the reply inside the client's namespace.
        Ending::Answered => 50 * MILLISECOND,
        Ending::TimedOut => 0,
    }
}

impl Held {
    /// Returns the oldest outcome if there is no more room.
    pub fn hold(&mut self, outcome: Outcome, now: u64) -> Option<Outcome> {
        self.next += 1;
        let client = Client::of(&outcome.lookup);
        let keys = match outcome.ending {
            Ending::Missing => vec![key(client, outcome.name())],
            Ending::Truncated => vec![key(client, outcome.name()), key(client, None)],
            _ => Vec::new(),
        };
        for key in keys {
            let ids = self.index.entry(key).or_default();
            ids.drain(..ids.len().saturating_sub(MOST_COMPARED));
            ids.push(self.next);
        }
        self.entries.insert(
            self.next,
            Entry {
                until: now + patience(outcome.ending),
                outcome,
                paired: false,
            },
        );
        (self.entries.len() > MOST_HELD)
            .then(|| self.entries.pop_first())
            .flatten()
            .map(|(_, entry)| entry.outcome)
    }

    /// Applies a step to what is held. If the step is itself a miss, says what becomes of it.
    pub fn follow(&mut self, step: &Step, search_path: impl Fn() -> Option<Vec<String>>) -> Miss {
        let mut miss = Miss::Stands;
        if self.index.is_empty() {
            return miss;
        }
        let name = step.question.map(|question| question.name.as_str());
        for id in self
            .index
            .get(&key(step.client, name))
            .into_iter()
            .flatten()
        {
            let Some(entry) = self.entries.get_mut(id) else {
                continue;
            };
            if entry.outcome.routine || !Client::of(&entry.outcome.lookup).may_be(step.client) {
                continue;
            }
            if entry.outcome.ending == Ending::Truncated {
                let whole = step.ending == Some(Ending::Answered)
                    && step.question == entry.outcome.question.as_ref();
                entry.outcome.routine = step.over_tcp || whole;
            } else if let (Some(earlier), Some(later)) = (&entry.outcome.question, step.question) {
                let (kinship, same_type) = (
                    kinship(&earlier.name, &later.name, &search_path),
                    earlier.qtype == later.qtype,
                );
                miss = entry.follow(step, kinship, same_type).unwrap_or(miss);
            }
        }
        miss
    }

    /// Takes back the outcome of the lookup with this key.
    pub fn revoke(&mut self, key: u64) -> Option<Outcome> {
        let (&id, _) = self
            .entries
            .iter()
            .rev()
            .take(256)
            .find(|(_, entry)| entry.outcome.lookup.key == key)?;
        self.entries.remove(&id).map(|entry| entry.outcome)
    }

    pub fn release(&mut self, now: u64) -> Vec<Outcome> {
        let due = self
            .entries
            .extract_if(.., |_, entry| entry.until <= now || entry.outcome.routine);
        let due = due.map(|(_, entry)| entry.outcome).collect();
        self.index
            .retain(|_, ids| ids.iter().any(|id| self.entries.contains_key(id)));
        due
    }

    pub fn oldest(&self) -> Option<u64> {
        self.entries
            .values()
            .map(|entry| entry.outcome.lookup.started)
            .min()
    }
}

/// What earlier misses make of a new one.
#[derive(Debug, PartialEq)]
pub enum Miss {
    Stands,
    /// An earlier one speaks for it.
    Repeats,
    /// It is an expansion of this name, which is what the program asked for.
    Expands(String),
}

impl Entry {
    /// For a held miss.
    fn follow(&mut self, step: &Step, kinship: Kinship, same_type: bool) -> Option<Miss> {
        match (kinship, step.ending) {
            (Kinship::Unrelated, _) => {}
            (Kinship::Same, Some(Ending::Missing)) if !same_type && !self.paired => {
                self.paired = true;
                return Some(Miss::Repeats);
            }
            // The program asked again.
            (Kinship::Same, _) => {}
            (_, None) => self.until = self.until.max(step.now + patience(Ending::Missing)),
            (Kinship::Expanded, Some(Ending::Missing)) => {
                self.until = step.now + patience(Ending::Missing);
                return Some(Miss::Repeats);
            }
            (Kinship::Siblings(stem), Some(Ending::Missing)) => {
                self.outcome.routine = true;
                return Some(Miss::Expands(stem));
            }
            // The search went on, and whatever ended it is the lookup's outcome.
            (_, Some(_)) => self.outcome.routine = true,
        }
        None
    }
}
