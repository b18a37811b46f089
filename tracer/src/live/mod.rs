//! A live trace: two threads, so that capture never waits for the node, a ruleset or a disk.
//!
//! The capture loop empties the kernel's buffer and tables and decides what happened. The writer
//! thread names and diagnoses each failure, and hands the record on.

mod capture;
mod describe;
mod errnos;
mod fields;
mod folding;
mod inspector;
mod intake;
mod naming;
mod queue;
mod subject;
mod writer;

pub use capture::{Capture, Settings};
pub use describe::Describer;
pub use naming::Surroundings;
pub use writer::{Sink, Writer};
