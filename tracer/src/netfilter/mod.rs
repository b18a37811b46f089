//! Finds the firewall rule that dropped a packet.

mod rulesets;
mod subject;
mod verdict;

pub use rulesets::{NamespaceKey, Rulesets};
pub use subject::*;
pub use verdict::*;
