//! Whose packet it was: node-local evidence first, then the API server.

#[cfg(target_os = "linux")]
mod cgroup;
pub mod cluster;
#[cfg(target_os = "linux")]
mod containers;
#[cfg(target_os = "linux")]
mod local;
#[cfg(target_os = "linux")]
mod names;

#[cfg(target_os = "linux")]
pub use cgroup::Membership;
#[cfg(target_os = "linux")]
pub use local::LocalPods;
