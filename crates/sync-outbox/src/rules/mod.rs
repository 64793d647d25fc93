//! The outbox state machine. This module has the `Outbox` type and its queries. The submodules
//! implement the state transitions, each of which runs in one `Session`.

mod age;
mod assertions;
mod migration;
mod parents;
mod queue;
mod renaming;
mod report;
mod send;
mod session;
mod superseding;
mod undelivered;

use std::collections::BTreeMap;
use std::sync::Arc;

use sync_core::{FieldName, Limits, Position, RecordKey, RecordType, SpaceId};

use crate::lists::{HELD_BACK, List, UNDELIVERED};
use crate::stored::{self, Stream};
use crate::{Effects, Entry, OutboxStore, Result, Span, WriteId};
pub use assertions::Assertion;
pub use report::Report;
pub use send::{AttemptId, Batch, BatchLimit};
use session::Session;
pub use undelivered::Twice;

/// The configuration of an outbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The server's limits. A write that exceeds them is rejected when it is queued.
    pub limits: Limits,
    /// The maximum number of pending ordinary writes. At this limit, queueing fails.
    pub max_writes: u64,
    /// The maximum number of pending assertions. At this limit, a new one displaces the oldest.
    pub max_assertions: u64,
    /// How many of the newest displaced assertions stay listed as undelivered.
    pub max_displaced: u64,
    /// Maps a record type and field to the record type that the field refers to. A write that
    /// refers to a record is held back while that record's create is undelivered. Handles are
    /// recognised without being declared here.
    pub references: BTreeMap<(RecordType, FieldName), RecordType>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limits: Limits::default(),
            max_writes: 1_000_000,
            max_assertions: 1000,
            max_displaced: 1000,
            references: BTreeMap::new(),
        }
    }
}

/// The number of writes in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Writes that are waiting or held back, including assertions.
    pub pending: u64,
    /// Pending writes that are held back.
    pub held_back: u64,
    /// Writes that are listed as undelivered.
    pub undelivered: u64,
    /// Assertions that were ever displaced.
    pub displaced: u64,
    /// The highest write id assigned so far.
    pub last_write: WriteId,
}

/// A durable queue of the writes that the server has not acknowledged yet.
///
/// 1. [`queue`](Self::queue) or [`assert`](Self::assert) every write, online or not.
/// 2. For each of [`spaces`](Self::spaces), get a batch from [`head`](Self::head) and send it.
/// 3. [`report`](Self::report) the outcome of each write, and repeat from step 2.
/// 4. Show the user the [`undelivered`](Self::undelivered) writes, to [`requeue`](Self::requeue) or
///    [`dismiss`](Self::dismiss).
///
/// Each method that writes is one transaction. Nothing is cached, so it is cheap to create an
/// `Outbox` for each transaction.
#[derive(Debug)]
pub struct Outbox<S> {
    store: S,
    settings: Arc<Settings>,
    /// Whether it keeps an index of mutation ids, to reject a duplicate.
    indexes_ids: bool,
}

impl<S: OutboxStore> Outbox<S> {
    /// Creates an outbox over `store`.
    pub fn new(store: S, settings: Arc<Settings>) -> Self {
        Self { store, settings, indexes_ids: true }
    }

    /// Disables the check for duplicate mutation ids, which saves one index row per mutation. Use
    /// it only if ids cannot repeat, as with UUIDs, and either always or never with a given store.
    #[must_use]
    pub fn with_unique_ids(self) -> Self {
        Self { indexes_ids: false, ..self }
    }

    /// Returns the store.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// Consumes the outbox and returns its store.
    pub fn into_store(self) -> S {
        self.store
    }

    /// Returns the number of writes in each state. It reads one stored value, whatever the queue's
    /// length.
    pub fn counts(&self) -> Result<Counts> {
        let totals = session::totals(&self.store)?;
        let (held_back, undelivered) = (totals.held_back, totals.undelivered);
        Ok(Counts {
            pending: totals.waiting + held_back,
            held_back,
            undelivered,
            displaced: totals.displaced_ever,
            last_write: WriteId(totals.last_write),
        })
    }

    /// The spaces that have writes waiting.
    pub fn spaces(&self) -> Result<Vec<SpaceId>> {
        session::list_spaces(&self.store)
    }

    /// Returns the last position in the stream of `space` that the server has confirmed as used.
    pub fn get_used_position(&self, space: &SpaceId) -> Result<Position> {
        Ok(session::stream(&self.store, space)?.used)
    }

    /// Returns the entry of `write`, or `None` if it was delivered or dismissed.
    pub fn entry(&self, write: WriteId) -> Result<Option<Entry>> {
        Ok(self.entries(vec![write])?.pop())
    }

    /// Up to `limit` of a space's waiting writes after `after`, in order.
    pub fn waiting(&self, space: &SpaceId, after: WriteId, limit: usize) -> Result<Vec<Entry>> {
        self.entries(self.store.list(&List::queue(space).0, Span::After(after, limit))?)
    }

    /// Up to `limit` of the writes after `after` that are held back, in order.
    pub fn held_back(&self, after: WriteId, limit: usize) -> Result<Vec<Entry>> {
        self.entries(self.store.list(&[HELD_BACK], Span::After(after, limit))?)
    }

    /// Up to `limit` of the undelivered writes after `after`, in order.
    pub fn undelivered(&self, after: WriteId, limit: usize) -> Result<Vec<Entry>> {
        self.entries(self.store.list(&[UNDELIVERED], Span::After(after, limit))?)
    }

    /// The writes to each of these records that are waiting or held back, in order.
    pub fn pending_on(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<Vec<Entry>>> {
        let mut streams = BTreeMap::new();
        let pending = keys.iter().map(|key| {
            let writes = self.store.list(&List::to_record(space, key).0, Span::ALL)?;
            self.read(writes, &mut streams)
        });
        pending.collect()
    }

    /// Returns the dispatched writes to a record (those that have positions), in order.
    pub fn handed_out_on(&self, space: &SpaceId, key: &RecordKey) -> Result<Vec<Entry>> {
        let stream = session::stream(&self.store, space)?;
        let mut writes = self.store.list(
            &List::to_record(space, key).0,
            Span::After(WriteId::default(), stream.out.len()),
        )?;
        writes.retain(|write| stream.find(*write).is_some());
        self.entries(writes)
    }

    /// Whether any write to a record is waiting or held back.
    pub fn has_pending_on(&self, space: &SpaceId, key: &RecordKey) -> Result<bool> {
        Ok(!self.store.list(&List::to_record(space, key).0, Span::Newest(1))?.is_empty())
    }

    /// Whether any write to a record is undelivered.
    pub fn has_undelivered_on(&self, space: &SpaceId, key: &RecordKey) -> Result<bool> {
        Ok(!self
            .store
            .list(&List::undelivered_to_record(space, key).0, Span::Newest(1))?
            .is_empty())
    }

    /// The undelivered writes to a record, in order.
    pub fn list_undelivered_on(&self, space: &SpaceId, key: &RecordKey) -> Result<Vec<Entry>> {
        self.entries(self.store.list(&List::undelivered_to_record(space, key).0, Span::ALL)?)
    }

    fn entries(&self, writes: Vec<WriteId>) -> Result<Vec<Entry>> {
        self.read(writes, &mut BTreeMap::new())
    }

    fn read(
        &self,
        writes: Vec<WriteId>,
        streams: &mut BTreeMap<SpaceId, Stream>,
    ) -> Result<Vec<Entry>> {
        let mut entries = Vec::with_capacity(writes.len());
        for write in writes {
            let Some(bytes) = self.store.entry(write)? else { continue };
            let mut entry = match stored::decode(write, &bytes) {
                Some(entry) => entry,
                None => session::damaged(write, bytes, &self.store.lists_of(write)?),
            };
            if !streams.contains_key(&entry.space) {
                streams.insert(entry.space.clone(), session::stream(&self.store, &entry.space)?);
            }
            streams[&entry.space].describe(&mut entry);
            entries.push(entry);
        }
        Ok(entries)
    }

    fn change<T>(
        &mut self,
        work: impl FnOnce(&mut Session<S>) -> Result<T>,
    ) -> Result<(T, Effects)> {
        self.store.atomically(|store| {
            let mut session = Session::begin(store, &self.settings, self.indexes_ids)?;
            let value = work(&mut session)?;
            Ok((value, session.finish()?))
        })
    }
}
