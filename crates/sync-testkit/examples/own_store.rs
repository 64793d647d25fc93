//! A minimal store, run through the fixtures. It keeps plain lists, and a transaction works on a
//! copy of its space. A real store would use keyed lookups.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_lock::{Mutex, MutexGuardArc};
use sync_core::store::{
    Access, Budget, ChangeSet, Chunk, Head, LoadRequest, Loaded, LogRange, Probe, Result, Scan,
    Store, StreamState, Transaction,
};
use sync_core::{
    ClosedConflict, RecordKey, SpaceId, StoredCommit, StoredRecord, StreamId, Version,
};
use sync_testkit::{FixtureError, Subject, fixtures};

/// Each space, as the change set that recreates it in an empty store.
type Spaces = BTreeMap<SpaceId, ChangeSet>;

#[derive(Clone, Default)]
struct Lists(Arc<Mutex<Spaces>>);

struct Open {
    space: SpaceId,
    copy: ChangeSet,
    /// The write lock. It is `None` in a read transaction.
    lock: Option<MutexGuardArc<Spaces>>,
}

impl Store for Lists {
    type Transaction = Open;

    async fn begin(&self, space: &SpaceId, access: Access) -> Result<Open> {
        let spaces = self.0.lock_arc().await;
        let copy = spaces.get(space).cloned().unwrap_or_default();
        Ok(Open { space: space.clone(), copy, lock: (access == Access::Write).then_some(spaces) })
    }

    async fn spaces(&self) -> Result<Vec<SpaceId>> {
        Ok(self.0.lock().await.keys().cloned().collect())
    }
}

fn those<T: Clone>(all: &[T], wanted: impl Fn(&T) -> bool) -> impl Iterator<Item = T> {
    all.iter().filter(move |it| wanted(it)).cloned()
}

/// Adds `new` to `all`, replacing the items that have the same key.
fn put<T, K: Ord>(all: &mut Vec<T>, new: Vec<T>, key: impl Fn(&T) -> K) {
    *all = BTreeMap::from_iter(all.drain(..).chain(new).map(|it| (key(&it), it)))
        .into_values()
        .collect();
}

impl Transaction for Open {
    fn space(&self) -> &SpaceId {
        &self.space
    }

    fn head(&self) -> &Head {
        &self.copy.head
    }

    async fn load(&mut self, wanted: &LoadRequest) -> Result<Loaded> {
        let is_wanted = |entry: &StoredCommit| {
            let (header, author) = (&entry.header, &entry.header.author);
            wanted.commits.contains(&header.sequence)
                || author
                    .stream()
                    .is_some_and(|it| wanted.receipts.contains(&(it, author.mutation.clone())))
                || entry
                    .history_version()
                    .is_some_and(|it| wanted.history.contains(&(header.key.clone(), it)))
        };
        let budget = Budget { items: usize::MAX, bytes: wanted.budget.unwrap_or(usize::MAX) };
        let records = those(&self.copy.records, |it| wanted.records.contains(&it.key));
        let records = budget.take(records.map(Result::Ok), StoredRecord::weight)?;
        let entries = those(&self.copy.log, is_wanted);
        let entries = budget.take(entries.map(Result::Ok), StoredCommit::weight)?;
        Ok(Loaded {
            streams: those(&self.copy.streams, |it| wanted.streams.contains(&it.0)).collect(),
            pruned_ids: those(&self.copy.pruned_ids, |ids| wanted.pruned_ids.contains(&ids.0))
                .collect(),
            indexed: those(&self.copy.indexed, |it| wanted.indexed.contains(it)).collect(),
            over_budget: records.more || entries.more,
            records: records.items,
            entries: entries.items,
        })
    }

    async fn scan(&mut self, scan: &Scan) -> Result<Chunk<StoredRecord>> {
        let records = those(&self.copy.records, |it| {
            Some(&it.key) > scan.after.as_ref()
                && scan.record_type.as_ref().is_none_or(|of| *of == it.key.record_type)
                && (scan.tombstones || it.state.fields.is_some())
        });
        scan.budget.take(records.map(Ok), StoredRecord::weight)
    }

    async fn probe(&mut self, probe: &Probe) -> Result<Vec<Vec<RecordKey>>> {
        let keys = |hash| {
            let entries = those(&self.copy.indexed, move |it| {
                it.hash == hash
                    && Some(&it.key) > probe.after.as_ref()
                    && probe.record_type.as_ref().is_none_or(|of| *of == it.key.record_type)
            });
            entries.map(|it| it.key).take(probe.limit).collect()
        };
        Ok(probe.hashes.iter().copied().map(keys).collect())
    }

    async fn log(&mut self, range: &LogRange) -> Result<Chunk<StoredCommit>> {
        let entries = those(&self.copy.log, |it| {
            (range.after.next()..=range.through).contains(&it.header.sequence)
                && range.record_type.as_ref().is_none_or(|of| *of == it.header.key.record_type)
        });
        range.budget.take(entries.map(Ok), StoredCommit::weight)
    }

    async fn closed_conflicts(
        &mut self,
        after: Option<&(RecordKey, Version)>,
        budget: Budget,
    ) -> Result<Chunk<ClosedConflict>> {
        let closed = those(&self.copy.closed, |it| Some(&(it.key.clone(), it.version)) > after);
        budget.take(closed.map(Ok), ClosedConflict::weight)
    }

    async fn streams(&mut self) -> Result<Vec<(StreamId, StreamState)>> {
        Ok(self.copy.streams.clone())
    }

    async fn stage(&mut self, changes: ChangeSet) -> Result<()> {
        let copy = &mut self.copy;
        put(&mut copy.streams, changes.streams, |it| it.0.clone());
        put(&mut copy.records, changes.records, |it| it.key.clone());
        put(&mut copy.closed, changes.closed, |it| (it.key.clone(), it.version));
        put(&mut copy.pruned_ids, changes.pruned_ids, |ids| ids.0.clone());
        for (key, version) in &changes.pruned_conflicts {
            copy.closed.retain(|closed| closed.key != *key || closed.version > *version);
        }
        copy.indexed.retain(|it| !changes.unindexed.contains(it));
        put(&mut copy.indexed, changes.indexed, Clone::clone);
        copy.log.extend(changes.log);
        Ok(())
    }

    async fn commit(mut self, changes: ChangeSet) -> Result<()> {
        let head = changes.head.clone();
        self.stage(changes).await?;
        self.copy.log.retain(|it| it.header.sequence > head.horizon.sequence);
        let mut spaces = self.lock.expect("the engine commits only what it began for writing");
        spaces.insert(self.space, ChangeSet { head, ..self.copy });
        Ok(())
    }
}

fn main() -> std::result::Result<(), FixtureError> {
    for fixture in fixtures(Subject::Store) {
        fixture.check(&pollster::block_on(fixture.run_on_store(Lists::default()))?)?;
        println!("ok {}", fixture.name);
    }
    Ok(())
}
