//! The capture format: JSON Lines, written strictly and read forgivingly.

mod line;

pub use line::{Line, json_line};

/// How every status line starts, so that a log with stdout and stderr mixed is still a capture.
pub const STATUS_PREFIX: &str = "dnsdrop: ";
