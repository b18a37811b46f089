//! Decides what each followed lookup amounts to, and keeps the resolvers' figures.
//!
//! A bad outcome is held for a moment, since what comes next may excuse it: the next name on a
//! search path, a retry over TCP, or the reply to the client that a resolver was asking for.
//! Nothing here reads a clock or the node.

mod figures;
mod halves;
mod held;
mod names;
mod outcome;
mod reach;
#[cfg(test)]
mod tests;
mod tracker;

pub use figures::{Asking, Figures};
pub use outcome::{Client, Ending, Outcome, Upstream};
pub use reach::{Plateau, Reach, Tally};
pub use tracker::{Dead, SearchPaths, Tracker};

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;
