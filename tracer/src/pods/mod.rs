//! Whose packet it was: node-local evidence first, then the API server.

mod cgroup;
pub mod cluster;
mod local;
mod names;

pub use cgroup::Owner;
pub use local::LocalPods;
