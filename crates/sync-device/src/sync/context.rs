//! What the pipelines of all spaces share: the device, and the progress so far.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sync_outbox::{Clock, Event, EventKind, WriteId};

use super::SyncShared;
use crate::storage::Database;

/// What a sync has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Summary {
    /// Writes that the server now has.
    pub pushed: u64,
    /// Records that arrived, changed or left.
    pub pulled: u64,
    /// Writes that became undelivered.
    pub undelivered: u64,
    /// A count of progress of any kind. While it increases, the sync is not stalled.
    pub steps: u64,
}

impl Summary {
    /// What the same sync has done since its summary was `earlier`.
    #[must_use]
    pub fn subtract(self, earlier: Self) -> Self {
        Self {
            pushed: self.pushed.saturating_sub(earlier.pushed),
            pulled: self.pulled.saturating_sub(earlier.pulled),
            undelivered: self.undelivered.saturating_sub(earlier.undelivered),
            steps: self.steps.saturating_sub(earlier.steps),
        }
    }
}

/// The server lacks a commit that the device has seen.
pub(super) struct Diverged;

pub(super) struct Context {
    pub shared: Arc<SyncShared>,
    pub summary: Summary,
    /// The database may have writes or views that the pipelines do not know of.
    pub is_woken: bool,
    /// The writes that were counted as undelivered. A page may yet show that one was applied.
    undelivered_writes: BTreeSet<WriteId>,
}

impl Context {
    pub fn new(shared: Arc<SyncShared>) -> Self {
        Self {
            shared,
            summary: Summary::default(),
            is_woken: true,
            undelivered_writes: BTreeSet::new(),
        }
    }

    pub fn get_database(&self) -> &Database {
        &self.shared.database
    }

    pub fn get_clock(&self) -> &dyn Clock {
        self.shared.database.time.clock()
    }

    pub fn count_events(&mut self, events: &[Event]) {
        for event in events {
            match event.kind {
                EventKind::Delivered => {
                    self.summary.pushed += 1;
                    self.undelivered_writes.remove(&event.write);
                }
                EventKind::Undelivered(_) => _ = self.undelivered_writes.insert(event.write),
                _ => {}
            }
        }
        self.summary.undelivered = self.undelivered_writes.len() as u64;
    }
}
