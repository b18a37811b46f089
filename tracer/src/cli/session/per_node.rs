//! Failures that an output did not get, to be taken off the totals of the node that recorded them.

use std::collections::BTreeMap;

use crate::record::{Event, Record};

/// A capture can name any number.
const MOST_NODES: usize = 10_000;

#[derive(Default)]
pub struct PerNode(BTreeMap<String, u64>);

impl PerNode {
    pub fn add(&mut self, event: &Event) {
        let (node, count) = (
            event.node.as_deref().unwrap_or_default(),
            event.counts_as_seen(),
        );
        if let Some(sum) = self.0.get_mut(node) {
            *sum = sum.saturating_add(count);
        } else if self.0.len() < MOST_NODES {
            self.0.insert(node.to_owned(), count);
        }
    }

    /// The count for the node of `record`.
    pub fn of(&self, record: &Record) -> u64 {
        self.0
            .get(record.node().unwrap_or_default())
            .copied()
            .unwrap_or(0)
    }

    /// A new run's totals start from nothing.
    pub fn reset_at_header(&mut self, record: &Record) {
        if let Record::Header(header) = record
            && header.segment_start.is_none()
        {
            self.0.remove(&header.node);
        }
    }
}
