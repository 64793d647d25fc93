//! Log pruning and epoch rotation.
//!
//! The log grows with every mutation, but its entries also contain the receipts that deduplicate
//! retries and the tags that detect a restore. Pruning deletes the oldest entries in short
//! transactions, and each transaction stores a summary of what it deletes: every stream's highest
//! pruned position and order, id digests for writes that have no order, and the last pruned commit
//! of each run. The remaining log is always contiguous and starts at a group boundary.

use std::collections::{BTreeMap, BTreeSet};

use super::{Engine, Result};
use crate::history::log::Undo;
use crate::store::{Access, ChangeSet, Head, LoadRequest, LogRange, PrunedIds, Store, Transaction};
use crate::{
    Epoch, Order, Position, RecordKey, Sequence, SpaceId, StoredCommit, StreamId, Timestamp,
    Version,
};

/// The summary of the commits that one transaction prunes.
#[derive(Default)]
struct PruneStep {
    /// The highest pruned position and order of each stream.
    streams: BTreeMap<StreamId, (Position, Order)>,
    pruned_ids: BTreeMap<StreamId, PrunedIds>,
    /// For each record, the versions whose commits may be deletes. `into_changes` checks them
    /// against the stored record.
    possible_deletes: BTreeMap<RecordKey, BTreeSet<Version>>,
    /// Whether the last commit added is followed by more members of its group.
    is_within_group: bool,
}

impl PruneStep {
    fn add(&mut self, entry: &StoredCommit, head: &mut Head) {
        head.horizon = entry.mark();
        head.lineage.record_pruned(head.horizon);
        if matches!(&entry.undo, Some(Undo::Whole(before)) if before.fields.is_some()) {
            self.possible_deletes
                .entry(entry.header.key.clone())
                .or_default()
                .insert(entry.version);
        }
        let starts_write = !std::mem::replace(&mut self.is_within_group, entry.group_rest > 0);
        let author = &entry.header.author;
        let Some(stream) = author.stream() else { return };
        if starts_write && entry.order == Order::ZERO {
            let ids = self.pruned_ids.entry(stream.clone()).or_default();
            ids.0.push(PrunedIds::digest_id(&author.mutation));
        }
        let (position, order) = self.streams.entry(stream).or_default();
        (*position, *order) = (author.position, entry.order.max(*order));
    }

    async fn into_changes(self, tx: &mut impl Transaction, head: Head) -> Result<ChangeSet> {
        let request = LoadRequest {
            streams: self.streams.keys().cloned().collect(),
            pruned_ids: self.pruned_ids.keys().cloned().collect(),
            ..LoadRequest::default()
        };
        let loaded = tx.load(&request).await?;
        let mut streams = loaded.streams;
        for (stream, state) in &mut streams {
            let (position, order) = self.streams[stream];
            (state.pruned, state.pruned_order) = (position, order.max(state.pruned_order));
        }
        let mut pruned_ids = BTreeMap::from_iter(loaded.pruned_ids);
        for (stream, newer) in self.pruned_ids {
            pruned_ids.entry(stream).or_default().append(newer);
        }

        let mut pruned_conflicts = Vec::new();
        // Load in small batches, because a small commit may belong to a large record.
        for keys in Vec::from_iter(self.possible_deletes.keys().cloned()).chunks(64) {
            for record in tx
                .load(&LoadRequest { records: keys.into(), ..LoadRequest::default() })
                .await?
                .records
            {
                let origin = record.provenance.origin.version;
                let last_delete =
                    if record.state.fields.is_some() { origin.previous() } else { origin };
                let had_conflicts = record.provenance.last_candidate.0 > 0;
                if had_conflicts && self.possible_deletes[&record.key].contains(&last_delete) {
                    pruned_conflicts.push((record.key, last_delete));
                }
            }
        }
        pruned_conflicts.sort();
        let pruned_ids = pruned_ids.into_iter().collect();
        Ok(ChangeSet { head, streams, pruned_ids, pruned_conflicts, ..ChangeSet::default() })
    }
}

impl<S: Store> Engine<S> {
    /// Deletes the commits with a sequence below `from`, including their receipts. Returns the new
    /// horizon: the sequence of the newest pruned commit.
    ///
    /// A group that extends to `from` or beyond is kept entirely. Records, tombstones, counters and
    /// open conflicts are kept. Closed conflicts are kept too, except those up to a record's latest
    /// delete when that delete is pruned.
    ///
    /// A view whose cursor is below the horizon must bootstrap again.
    pub async fn prune(&self, space: &SpaceId, from: Sequence) -> Result<Sequence> {
        self.prune_while(space, |entry| entry.group_end() < from).await
    }

    /// Like [`prune`](Self::prune), but stops before the first commit made at or after `time`.
    pub async fn prune_before(&self, space: &SpaceId, time: Timestamp) -> Result<Sequence> {
        self.prune_while(space, |entry| entry.header.time < time).await
    }

    /// Prunes from the start of the log while `goes` returns true. `goes` must return the same
    /// result for all members of a group.
    async fn prune_while(
        &self,
        space: &SpaceId,
        goes: impl Fn(&StoredCommit) -> bool,
    ) -> Result<Sequence> {
        // Ignore commits made after this point, or pruning a busy space might never finish.
        let through = self.head(space).await?.mark.sequence;
        loop {
            // Use one short transaction per step, so that writers can take the lock between steps.
            let mut tx = self.store.begin(space, Access::Write).await?;
            let mut head = tx.head().clone();
            let after = head.horizon.sequence;
            let range = LogRange { after, through, record_type: None, budget: self.budget() };
            let mut entries = tx.log(&range).await?.items;
            entries.truncate(entries.iter().take_while(|entry| goes(entry)).count());
            let Some(last) = entries.last() else { return Ok(after) };
            let group_end = last.group_end();
            let mut step = PruneStep::default();
            while let Some(last) = entries.last() {
                entries.iter().for_each(|entry| step.add(entry, &mut head));
                // The budget may have ended the chunk inside a group. Prune the rest of that group
                // too.
                let rest =
                    LogRange { after: last.header.sequence, through: group_end, ..range.clone() };
                entries =
                    if rest.after < group_end { tx.log(&rest).await?.items } else { Vec::new() };
            }
            let changes = step.into_changes(&mut tx, head).await?;
            tx.commit(changes).await?;
        }
    }

    /// Increments the epoch of `space`, which makes every view bootstrap again. Returns the new
    /// epoch.
    pub async fn rotate_epoch(&self, space: &SpaceId) -> Result<Epoch> {
        let tx = self.store.begin(space, Access::Write).await?;
        let epoch = tx.head().epoch.next();
        let head = Head { epoch, ..tx.head().clone() };
        tx.commit(ChangeSet { head, ..ChangeSet::default() }).await?;
        Ok(epoch)
    }
}
