//! Finds the firewall rule that dropped a packet.
//!
//! `read` fetches rules from the kernel, `parse` turns them into the `model`, `eval` walks a packet
//! through that, and `print` writes a rule out. Only `read` touches the kernel.

mod answer;
mod eval;
pub mod fuzz;
mod history;
mod model;
mod observed;
mod origin;
mod owner;
mod parse;
mod print;
mod read;
mod rulesets;
mod subject;
mod verdict;

pub use owner::{Owner, docker_network};
pub(crate) use parse::nfta;
pub use rulesets::{NamespaceKey, Rulesets};
pub use subject::*;
pub use verdict::*;
