//! What the capture loop hands to the writer thread.

use std::net::SocketAddr;
use std::time::Duration;

use tracer_common::Failure;

use crate::lookups::{Asking, Outcome};
use crate::record::{ResolverStats, Totals};

/// How many jobs may wait. Past that, failures are counted as lost.
pub const QUEUE_LEN: usize = 4096;

/// A drop or a socket error, with what the capture loop learned after it.
pub struct Failed {
    pub failure: Box<Failure>,
    /// The errno and the system call that its sender saw.
    pub result: Option<(i32, u32)>,
    /// Its process had just had a lookup answered.
    pub follows_answer: bool,
}

pub enum Subject {
    Failed(Failed),
    Outcome(Box<Outcome>),
}

/// How many events a subject stands for.
#[derive(Clone, Copy)]
pub struct Fold {
    pub count: u64,
    pub until: u64,
    /// Bits of [`tracer_common::varies`].
    pub varies: u32,
}

impl Fold {
    pub const ONE: Self = Self {
        count: 1,
        until: 0,
        varies: 0,
    };
}

pub struct Figures {
    /// All but `recorded` and `seen`; `filtered` is what the capture loop hid.
    pub totals: Totals,
    pub resolvers: Vec<ResolverStats>,
    pub askers: Vec<Asking>,
}

pub enum Job {
    Record(Subject, Fold),
    Latencies(Vec<(SocketAddr, Duration)>),
    Stats(Figures),
    /// The last.
    Summary(Figures),
}
