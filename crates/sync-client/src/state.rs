//! The storage interface of the replica. An implementation contains no sync logic.

use sync_core::{Cursor, Mark, RecordKey, Sequence, SpaceId, View, ViewName};

use crate::{ReplicaRecord, Result};

/// A subscribed view and its sync progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ViewState {
    /// The app's name for the view.
    pub name: ViewName,
    /// The view's record type and filter.
    pub view: View,
    /// Identifies the view in a record's holds. Never reused within the space.
    pub number: u64,
    /// Increases at each reset of the view. Never reused within the space.
    pub generation: u64,
    /// The cursor for the next page, or `None` before the first page.
    pub cursor: Option<Cursor>,
    /// The commit up to which the view is complete, or `None` until its bootstrap (initial
    /// download) has finished.
    pub synced: Option<Sequence>,
    /// Whether holds from earlier generations are kept until the current bootstrap finishes.
    pub stale: bool,
}

/// The replica's state for a space, apart from its records.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpaceState {
    /// The marks to send with the next request, which let the server detect that its history has
    /// diverged. See [`Replica::note`](crate::Replica::note).
    pub marks: Vec<Mark>,
    /// How many times the server's history was found to have diverged. Record versions are not
    /// comparable across a change of this counter.
    pub history: u64,
    /// The last number or generation given to a view.
    pub counter: u64,
    /// The space's views, sorted by name.
    pub views: Vec<ViewState>,
}

/// Changes to one space.
#[derive(Debug)]
pub struct Update<'a> {
    /// The space's new state.
    pub space: &'a SpaceState,
    /// Records to insert or replace. A record equal to `ReplicaRecord::default()` must be deleted.
    pub records: &'a [(RecordKey, ReplicaRecord)],
}

/// The storage of a [`Replica`](crate::Replica).
pub trait ReplicaState {
    /// Runs `work` in a transaction, which commits if `work` succeeds, and rolls back if it fails
    /// or the process dies. The replica writes only within this call.
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T>;

    /// The spaces that have been written, in order.
    fn spaces(&self) -> Result<Vec<SpaceId>>;

    /// Returns the state of `space`, or the default if it was never written.
    fn space(&self, space: &SpaceId) -> Result<SpaceState>;

    /// A space's [`history`](SpaceState::history).
    fn history(&self, space: &SpaceId) -> Result<u64> {
        Ok(self.space(space)?.history)
    }

    /// Returns one value for each of `keys`, in the same order. An unknown record yields the
    /// default.
    fn records(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<ReplicaRecord>>;

    /// Like [`records`](Self::records), but may omit the content to save reading it.
    fn outlines(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<ReplicaRecord>> {
        self.records(space, keys)
    }

    /// Up to `limit` records after `after`, in the order of their keys.
    fn scan(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> Result<Vec<(RecordKey, ReplicaRecord)>>;

    /// Like [`scan`](Self::scan), but may omit the content to save reading it.
    fn scan_outlines(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> Result<Vec<(RecordKey, ReplicaRecord)>> {
        self.scan(space, after, limit)
    }

    /// Drops all records of a space.
    fn erase(&mut self, space: &SpaceId) -> Result<()>;

    /// Stores the space state and the records in `update`.
    fn write(&mut self, space: &SpaceId, update: Update) -> Result<()>;
}
