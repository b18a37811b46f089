//! What the API server adds: Services, pods on other nodes, workloads and NetworkPolicies.
//!
//! The API server is often part of the outage, so nothing here is waited for. Watchers on a thread
//! of their own keep a [`View`] in memory, and the tracer asks only that.

mod annotate;
mod backends;
mod connect;
mod health;
mod isolation;
mod labels;
mod objects;
#[cfg(test)]
pub(crate) mod samples;
mod slim;
mod table;
#[cfg(test)]
mod tests;
mod view;
mod watch;
mod word;

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Context, Result};

pub use backends::{Backends, Hindrance, Shortage, Untolerated};
pub use connect::ClusterArgs;
pub use isolation::{Direction, Isolation};
pub use view::{Client, View};

use crate::record::Event;

/// A handle on the cluster's state. The default one knows nothing.
#[derive(Clone, Default)]
pub struct Cluster(Arc<RwLock<View>>);

impl Cluster {
    /// Starts watching, if `args` or the environment name a cluster, and returns at once. It fails
    /// only when a flag names something unusable.
    pub fn start(args: &ClusterArgs, _node: &str) -> Result<Self> {
        let cluster = Self::default();
        let Some(config) = args.config()? else {
            return Ok(cluster);
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let view = Arc::clone(&cluster.0);
        // Parsing a page of pods, or running a credential plug-in, must not hold up capture.
        std::thread::Builder::new()
            .name("cluster".into())
            .spawn(move || runtime.block_on(watch::all(config, view)))
            .context("cannot start the thread that watches the API server")?;
        Ok(cluster)
    }

    /// Fills in what the cluster knows and `event` lacks. Call it after the node has had its say.
    pub fn annotate(&self, event: &mut Event) {
        self.view().annotate(event);
    }

    /// The watchers wait while this is held.
    pub fn view(&self) -> RwLockReadGuard<'_, View> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}
