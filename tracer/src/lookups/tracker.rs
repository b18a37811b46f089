//! Takes replies, drops and the lookups that still wait, and gives outcomes.

use rustc_hash::FxHashMap;
use tracer_common::lookup_flag::{HANDSHAKE, REPLY_TAKEN};
use tracer_common::{Flow, Lookup, Pending, Place, Sender, TCP};

use super::halves::Halves;
use super::held::{Held, Miss, Step};
use super::names::{Kinship, is_routine_miss, kinship};
use super::outcome::question;
use super::reach::Reaches;
use super::{Client, Ending, Figures, MILLISECOND, Outcome, SECOND, Tally};
use crate::packet::dns::Question;

/// A lookup that has waited this long counts as unanswered in the tallies, until it is answered.
const OVERDUE: u64 = 300 * MILLISECOND;
const MOST_EMPTY_ANSWERS: usize = 1024;

/// Gives the search domains of a process, if they can be known.
pub type SearchPaths = Box<dyn Fn(u32) -> Option<Vec<String>>>;

/// What is remembered of a waiting lookup from one sweep to the next.
#[derive(Clone, Copy, Default)]
struct Waiting {
    tallied: bool,
    /// It is the upstream half of a lookup that has succeeded without it.
    spare: bool,
}

pub struct Tracker {
    pub figures: Figures,
    timeout: u64,
    keep_answers: bool,
    search_paths: SearchPaths,
    held: Held,
    halves: Halves,
    reaches: Reaches,
    /// By key, as of the last sweep and of the one under way.
    waiting: [FxHashMap<u64, Waiting>; 2],
    /// Each client's last answer with no records: glibc goes on searching after one.
    empty_answers: FxHashMap<Client, (String, u64)>,
    ended: Vec<Outcome>,
}

impl Tracker {
    pub fn new(now: u64, timeout: u64, keep_answers: bool, search_paths: SearchPaths) -> Self {
        let (held, halves, reaches, waiting, empty_answers, ended) = Default::default();
        Self {
            figures: Figures::starting(now),
            timeout,
            keep_answers,
            search_paths,
            held,
            halves,
            reaches,
            waiting,
            empty_answers,
            ended,
        }
    }

    fn step(
        &mut self,
        lookup: &Lookup,
        question: Option<&Question>,
        ending: Option<Ending>,
        now: u64,
    ) -> Miss {
        let step = Step {
            client: Client::of(lookup),
            question,
            over_tcp: lookup.asked.proto == TCP,
            ending,
            now,
        };
        self.held
            .follow(&step, || (self.search_paths)(lookup.sender.pid))
    }

    pub fn reply(&mut self, lookup: &Lookup, packet: &[u8]) {
        self.end(
            lookup,
            packet,
            Ending::of_reply(lookup, self.timeout),
            lookup.replied,
        );
    }

    /// Whether the time has come to take a lookup out of the kernel and pass it to [`Self::expired`].
    pub fn is_due(&self, lookup: &Lookup, now: u64) -> bool {
        now >= if lookup.has(REPLY_TAKEN) {
            lookup.replied + OVERDUE
        } else {
            lookup.started + self.timeout
        }
    }

    pub fn expired(&mut self, pending: &Pending, now: u64) {
        let lookup = &pending.lookup;
        // A reply that was taken in and not dropped went to its client by a way with no tracepoint.
        let ending = if lookup.has(REPLY_TAKEN) {
            Ending::of_reply(lookup, self.timeout)
        } else {
            Ending::TimedOut
        };
        self.end(lookup, pending.query(), ending, now);
    }

    /// Call this in each sweep for every lookup that the kernel holds, then [`Self::swept`].
    pub fn waits(&mut self, pending: &Pending, now: u64) {
        let lookup = &pending.lookup;
        let mut state = self.waiting[0]
            .get(&lookup.key)
            .copied()
            .unwrap_or_default();
        let question = question(lookup, pending.query());
        self.step(lookup, question.as_ref(), None, now);
        if let Some(question) = &question {
            state.spare |= self.halves.client_succeeded(lookup, question) == Some(true);
            self.halves.troubled(lookup, question);
        }
        if !state.tallied && now >= lookup.started + OVERDUE {
            state.tallied = true;
            self.reaches.add(
                lookup,
                Tally {
                    sent: 1,
                    answered: 0,
                },
            );
        }
        self.waiting[1].insert(lookup.key, state);
    }

    pub fn swept(&mut self) {
        self.waiting = [std::mem::take(&mut self.waiting[1]), FxHashMap::default()];
    }

    fn end(&mut self, lookup: &Lookup, packet: &[u8], ending: Ending, now: u64) {
        let state = self.waiting[0].remove(&lookup.key).unwrap_or_default();
        let timed_out = ending == Ending::TimedOut;
        self.reaches.add(
            lookup,
            Tally {
                sent: (!state.tallied).into(),
                answered: (!timed_out).into(),
            },
        );
        let mut question = question(lookup, packet);
        let miss = self.step(lookup, question.as_ref(), Some(ending), now);
        if lookup.has(HANDSHAKE) && !timed_out {
            return;
        }
        self.figures
            .asked(&lookup.asked, &lookup.home, &lookup.sender, 1);
        if !timed_out {
            self.figures.replied(
                lookup.asked.destination(),
                lookup.replied.saturating_sub(lookup.started),
            );
        }

        let (mut routine, mut upstream) = (state.spare && ending != Ending::Answered, None);
        if let Some(question) = &mut question {
            if !timed_out {
                self.halves
                    .served(lookup, question, ending != Ending::Refused);
            }
            if ending == Ending::Answered {
                self.note_if_empty(lookup, question, now);
            } else {
                upstream = self.halves.upstream(lookup, question);
                self.halves.troubled(lookup, question);
            }
            routine |=
                matches!(ending, Ending::Missing | Ending::Refused) && is_routine_miss(question);
            if ending == Ending::Missing {
                routine |=
                    miss == Miss::Repeats || self.follows_empty_answer(lookup, question, now);
            }
        }
        if ending == Ending::Answered && !self.keep_answers {
            self.figures.answered += 1;
            return;
        }
        let asked_for = match miss {
            Miss::Expands(name) => Some(name),
            _ => None,
        };
        let reach = timed_out.then(|| self.reaches.of(lookup));
        let outcome = Outcome {
            lookup: *lookup,
            packet: packet.into(),
            question,
            asked_for,
            ending,
            routine,
            upstream,
            reach,
        };
        if let Some(oldest) = self.held.hold(outcome, now) {
            self.conclude(oldest);
        }
    }

    fn note_if_empty(&mut self, lookup: &Lookup, question: &Question, now: u64) {
        if lookup.reply_answers == 0 && self.empty_answers.len() < MOST_EMPTY_ANSWERS {
            self.empty_answers
                .insert(Client::of(lookup), (question.name.clone(), now));
        }
    }

    /// The name exists, so the misses on the rest of the search path are no failure.
    fn follows_empty_answer(&self, lookup: &Lookup, question: &Question, now: u64) -> bool {
        self.empty_answers
            .get(&Client::of(lookup))
            .is_some_and(|(name, time)| {
                now < time + SECOND
                    && kinship(name, &question.name, || Some(Vec::new())) != Kinship::Unrelated
            })
    }

    /// `count` queries, or their replies, died.
    pub fn dropped(&mut self, dead: &Dead, count: u64, now: u64) {
        let client = Client::new(dead.place, dead.query, dead.sender);
        let step = Step {
            client,
            question: dead.question,
            over_tcp: dead.query.proto == TCP,
            ending: Some(Ending::TimedOut),
            now,
        };
        self.held
            .follow(&step, || (self.search_paths)(dead.sender.pid));
        match dead.answered {
            Some(key) => {
                let still_held = self.held.revoke(key).is_some();
                self.figures.answered = self
                    .figures
                    .answered
                    .saturating_sub(count - u64::from(still_held));
            }
            None => self
                .figures
                .asked(dead.query, dead.place, dead.sender, count),
        }
        self.figures.fail(dead.query.destination(), count);
    }

    fn conclude(&mut self, mut outcome: Outcome) {
        if let Some(question) = outcome.question.as_ref().filter(|_| outcome.is_failure()) {
            // The client's own lookup reports any error. Only a timeout upstream adds to that.
            let client_succeeded = self.halves.client_succeeded(&outcome.lookup, question);
            outcome.routine = client_succeeded
                .is_some_and(|succeeded| succeeded || outcome.ending != Ending::TimedOut);
        }
        if outcome.is_failure() && outcome.ending != Ending::Slow {
            self.figures.fail(outcome.lookup.asked.destination(), 1);
        } else if outcome.ending != Ending::TimedOut {
            self.figures.answered += 1;
        }
        self.ended.push(outcome);
    }

    /// The outcomes that nothing can change any more. `u64::MAX` takes all.
    pub fn release(&mut self, now: u64) -> Vec<Outcome> {
        for outcome in self.held.release(now) {
            self.conclude(outcome);
        }
        self.halves.age(now);
        self.reaches.age(now);
        self.empty_answers
            .retain(|_, (_, time)| now < *time + SECOND);
        std::mem::take(&mut self.ended)
    }

    /// The outcomes that were let go early for want of room.
    pub fn overflow(&mut self) -> Vec<Outcome> {
        std::mem::take(&mut self.ended)
    }

    /// When the oldest lookup that is still held began.
    pub fn oldest_held(&self) -> Option<u64> {
        self.held.oldest()
    }
}

/// A query that a drop or a socket error ended.
pub struct Dead<'a> {
    /// As the client addressed it.
    pub query: &'a Flow,
    pub place: &'a Place,
    pub sender: &'a Sender,
    pub question: Option<&'a Question>,
    /// The key of its lookup, if the reply had been counted before it died.
    pub answered: Option<u64>,
}
