//! Builds field indexes while the space stays available for reads and writes.
//!
//! Indexing a large space in one transaction would block its writers. So a request that misses an
//! index (needs one that is not ready) scans instead and queues the index, and the host later
//! builds it one page per transaction. The first step registers the index in the space's head, and
//! every write maintains it from then on. Reads use an index only once it is `Built::Ready`.

use std::collections::BTreeSet;
use std::sync::{MutexGuard, PoisonError};

use super::{Engine, Result};
use crate::record::index;
use crate::store::{Access, ChangeSet, Head, Scan, Store, Transaction};
use crate::{Built, FieldIndex, Sequence, SpaceId};

/// Bounds the queue of missed indexes, in case the host never calls `build_indexes`.
const MAX_MISSED: usize = 10_000;

impl<S> Engine<S> {
    /// Adds `index` to every space, even if no view needs it.
    ///
    /// A new space has the index from its first write. For an existing space, the next write or
    /// pull queues it for [`build_indexes`](Self::build_indexes).
    #[must_use]
    pub fn with_index(mut self, index: FieldIndex) -> Self {
        self.listed_indexes.push(index);
        self
    }

    /// Whether any index is queued for [`build_indexes`](Self::build_indexes).
    pub fn misses_indexes(&self) -> bool {
        !self.missed().is_empty()
    }

    /// Whether the space may have `index`. The limits on the number of indexes do not apply to
    /// configured indexes or to fields that a rule may test, so that views cannot exhaust the
    /// capacity that those need.
    fn may_have(&self, head: &Head, index: &FieldIndex) -> bool {
        let mut rules = self.rules.values().flat_map(|it| [&it.read, &it.write]);
        head.has_room_for(index)
            || self.listed_indexes.contains(index)
            || rules.any(|it| it.may_test(&index.field))
    }

    fn missed(&self) -> MutexGuard<'_, BTreeSet<(SpaceId, FieldIndex)>> {
        self.missed_indexes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn record_missed_indexes<'a>(
        &self,
        space: &SpaceId,
        head: &Head,
        wanted: impl Iterator<Item = &'a FieldIndex>,
    ) {
        // Skip a space that has no commits: building an index would create it as a side effect of a
        // read.
        for index in
            wanted.filter(|index| head.mark.sequence > Sequence::ZERO && !head.is_ready(index))
        {
            let mut missed = self.missed();
            if missed.len() < MAX_MISSED && self.may_have(head, index) {
                missed.insert((space.clone(), index.clone()));
            }
        }
    }

    /// Marks the configured indexes as ready if the space has no commits yet. Otherwise queues
    /// those that are not ready.
    pub(super) fn record_listed_indexes(&self, space: &SpaceId, head: &mut Head) {
        if head.mark.sequence == Sequence::ZERO {
            head.indexes
                .extend(self.listed_indexes.iter().map(|index| (index.clone(), Built::Ready)));
        }
        self.record_missed_indexes(space, head, self.listed_indexes.iter());
    }
}

impl<S: Store> Engine<S> {
    /// Builds the queued indexes, and returns when the queue is empty. A server should call it in a
    /// background task whenever [`misses_indexes`](Self::misses_indexes) is true.
    ///
    /// After an error, the index that failed is no longer queued. The next request that misses it
    /// queues it again, and the build resumes from its stored progress.
    pub async fn build_indexes(&self) -> Result<()> {
        loop {
            let Some((space, index)) = self.missed().pop_first() else { return Ok(()) };
            while !self.build_index_step(&space, &index).await? {}
        }
    }

    /// Adds one page of records to `index` in one short transaction. The progress is stored, so any
    /// process can run the next step.
    ///
    /// Returns true if no steps remain: the index is ready, or the space has reached its index
    /// limit and cannot add it.
    pub async fn build_index_step(&self, space: &SpaceId, index: &FieldIndex) -> Result<bool> {
        let mut tx = self.store.begin(space, Access::Write).await?;
        let mut head = tx.head().clone();
        let after = match head.indexes.get(index) {
            Some(Built::Through(after)) => after.clone(),
            None if self.may_have(&head, index) => None,
            _ => return Ok(true),
        };
        let scan = Scan {
            record_type: index.record_type.clone(),
            after,
            tombstones: false,
            budget: self.budget(),
        };
        let chunk = tx.scan(&scan).await?;
        let last = chunk.items.last().map(|record| record.key.clone());
        head.indexes
            .insert(index.clone(), if chunk.more { Built::Through(last) } else { Built::Ready });
        let mut indexed: Vec<_> =
            chunk.items.iter().flat_map(|record| index::entries([index], record)).collect();
        indexed.sort();
        tx.commit(ChangeSet { head, indexed, ..ChangeSet::default() }).await?;
        Ok(!chunk.more)
    }
}
