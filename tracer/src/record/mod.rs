//! The record model, its filters and the capture format.

mod event;
mod run;
mod values;

pub use event::*;
pub use run::*;
pub use values::*;

use serde::Serialize;

/// The capture format that this release writes.
pub const FORMAT: u32 = 1;

/// One line of a capture.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    Header(Header),
    Stats(Stats),
    Summary(Summary),
    /// An event carries its own `type`.
    #[serde(untagged)]
    Event(Box<Event>),
}
