//! Whose packet it was: node-local evidence first, then the API server.

mod cgroup;
pub mod cluster;
mod containers;
mod local;
mod names;

pub use cgroup::Membership;
pub use local::LocalPods;
