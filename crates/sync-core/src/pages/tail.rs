//! An in-memory cache of a space's newest commits.
//!
//! One commit can wake many long polls, and each would otherwise read the same rows. A tail reads
//! them once and implements `Transaction` over them, so the usual paging code serves the pulls. A
//! read that needs anything outside the cache fails instead of returning partial data.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{CursorState, commits_to_check, is_of_this_history};
use crate::filter::Lookup;
use crate::permissions::Found;
use crate::store::{
    Budget, ChangeSet, Chunk, Head, LoadRequest, Loaded, LogRange, Probe, Result, Scan, StoreError,
    StreamState, Transaction,
};
use crate::{
    ClosedConflict, Mark, Position, Pull, RecordKey, SpaceId, StoredCommit, StoredRecord, StreamId,
    Value, Version,
};

/// Besides its newest step, a tail keeps at most `OLDER_STEPS` steps, of at most `OLDER_BYTES` in
/// total.
const OLDER_STEPS: usize = 64;
const OLDER_BYTES: usize = 256 << 10;
const MAX_LOOKUPS: usize = 10_000;

/// A snapshot of a space's head and its most recent commits. See
/// [`Engine::follow`](crate::Engine::follow).
pub struct Tail {
    head: Head,
    /// Newest first.
    steps: Vec<Arc<Step>>,
    lookups: Mutex<HashMap<String, Arc<Found>>>,
}

/// The commits from one read of the log, and the state of their records after them.
struct Step {
    after: Mark,
    entries: Vec<StoredCommit>,
    records: HashMap<RecordKey, StoredRecord>,
    bytes: usize,
}

impl Step {
    /// Reads the commits from `after` to the head. Returns `None` if they exceed `budget`, or if
    /// `after` is pruned or belongs to another history.
    async fn read(tx: &mut impl Transaction, after: Mark, budget: Budget) -> Result<Option<Self>> {
        let head = tx.head().clone();
        let through = head.mark.sequence;
        if !(head.horizon.sequence..through).contains(&after.sequence) {
            return Ok(None);
        }
        let range = LogRange { after: after.sequence, through, record_type: None, budget };
        let entries = tx.log(&range).await?.items;
        if entries.last().is_none_or(|entry| entry.header.sequence < through) {
            return Ok(None);
        }
        let mut records = Vec::from_iter(entries.iter().map(|entry| entry.header.key.clone()));
        records.sort();
        records.dedup();
        let (commits, budget) = (commits_to_check(&head, [after].into_iter()), Some(budget.bytes));
        let loaded =
            tx.load(&LoadRequest { records, commits, budget, ..LoadRequest::default() }).await?;
        let tags = loaded.entries.iter().map(|entry| (entry.header.sequence, entry.tag)).collect();
        let bytes = loaded.records.iter().map(StoredRecord::weight).sum::<usize>()
            + entries.iter().map(StoredCommit::weight).sum::<usize>();
        let records = loaded.records.into_iter().map(|it| (it.key.clone(), it)).collect();
        let whole = !loaded.over_budget && is_of_this_history(&head, &tags, after);
        Ok(whole.then_some(Self { after, entries, records, bytes }))
    }

    fn changes(&self, found: &Found) -> bool {
        self.records.values().any(|it| found.is_changed_by(&it.key, it.state.fields.as_ref()))
    }
}

impl Tail {
    /// Returns the space's head at the time of the snapshot.
    pub fn head(&self) -> &Head {
        &self.head
    }

    pub(crate) async fn read(
        tx: &mut impl Transaction,
        earlier: Option<&Self>,
        budget: Budget,
    ) -> Result<Self> {
        let mut tail =
            Self { head: tx.head().clone(), steps: Vec::new(), lookups: Mutex::default() };
        let Some(earlier) = earlier else { return Ok(tail) };
        if earlier.head.mark != tail.head.mark {
            let Some(step) = Step::read(tx, earlier.head.mark, budget).await? else {
                return Ok(tail);
            };
            tail.steps.push(step.into());
        }
        let mut lookups = earlier.lookups().clone();
        lookups.retain(|_, found| !tail.steps.iter().any(|step| step.changes(found)));
        let mut bytes = 0;
        let older = earlier.steps.iter().take(OLDER_STEPS).take_while(|step| {
            bytes += step.bytes;
            bytes <= OLDER_BYTES
        });
        tail.steps.extend(older.cloned());
        Ok(Self { lookups: lookups.into(), ..tail })
    }

    fn lookups(&self) -> MutexGuard<'_, HashMap<String, Arc<Found>>> {
        self.lookups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn found(&self, lookup: &Lookup) -> Option<Arc<Found>> {
        let name = Value::plain(lookup);
        self.lookups().get(name.as_json()).cloned()
    }

    /// Caches the lookup results `found`, if they were read at this tail's head.
    pub(crate) fn keep(&self, at: Mark, found: &[Arc<Found>]) {
        let mut lookups = self.lookups();
        if at == self.head.mark && lookups.len() < MAX_LOOKUPS {
            lookups
                .extend(found.iter().map(|it| (Value::plain(&it.lookup).to_string(), it.clone())));
        }
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = &StoredCommit> {
        self.steps.iter().rev().flat_map(|step| &step.entries)
    }

    /// Returns a reader for `pull`, or `None` if the pull has a mark older than the tail, which
    /// only the store can verify.
    pub(crate) fn reader<'a>(&'a self, stream: &StreamId, pull: &'a Pull) -> Option<Reader<'a>> {
        let start = self.steps.last().map_or(self.head.mark, |step| step.after);
        let horizon = std::cmp::max_by_key(start, self.head.horizon, |mark| mark.sequence);
        let is_own = |entry: &&StoredCommit| {
            let author = &entry.header.author;
            author.user == stream.user && author.device.as_ref() == Some(&stream.device)
        };
        let own = self.entries().rfind(is_own).map(|entry| entry.header.author.position);
        let places =
            pull.views.iter().filter_map(|it| CursorState::from_cursor(it.cursor.as_ref()?));
        let position = places.map(|place| place.position).chain(own).max().unwrap_or_default();
        let head = Head { horizon, ..self.head.clone() };
        let checkable = pull.marks.iter().all(|mark| mark.sequence >= horizon.sequence);
        checkable.then_some(Reader { tail: self, space: &pull.space, head, position })
    }
}

/// Presents a tail as a transaction whose log is pruned up to the start of the tail. Any read of
/// data outside the tail fails.
pub(crate) struct Reader<'a> {
    tail: &'a Tail,
    space: &'a SpaceId,
    head: Head,
    /// The position of the one stream that this reader serves.
    position: Position,
}

fn lacking<T>() -> Result<T> {
    Err(StoreError::Failed("it is not in the tail".into()))
}

impl Transaction for Reader<'_> {
    fn space(&self) -> &SpaceId {
        self.space
    }

    fn head(&self) -> &Head {
        &self.head
    }

    async fn load(&mut self, wanted: &LoadRequest) -> Result<Loaded> {
        if !wanted.history.is_empty() {
            return lacking();
        }
        let state = StreamState { position: self.position, ..StreamState::default() };
        let record = |key| self.tail.steps.iter().find_map(|step| step.records.get(key)).cloned();
        let entries = self.tail.entries().filter(|it| wanted.commits.contains(&it.header.sequence));
        Ok(Loaded {
            streams: wanted.streams.iter().map(|stream| (stream.clone(), state)).collect(),
            records: wanted
                .records
                .iter()
                .map(|key| record(key).map_or_else(lacking, Ok))
                .collect::<Result<_>>()?,
            entries: entries.cloned().collect(),
            ..Loaded::default()
        })
    }

    async fn log(&mut self, range: &LogRange) -> Result<Chunk<StoredCommit>> {
        let sequences = range.after.next()..=range.through;
        let entries = self.tail.entries().filter(|it| sequences.contains(&it.header.sequence));
        range.budget.take(entries.cloned().map(Ok), StoredCommit::weight)
    }

    async fn scan(&mut self, _: &Scan) -> Result<Chunk<StoredRecord>> {
        lacking()
    }

    async fn probe(&mut self, _: &Probe) -> Result<Vec<Vec<RecordKey>>> {
        lacking()
    }

    async fn closed_conflicts(
        &mut self,
        _: Option<&(RecordKey, Version)>,
        _: Budget,
    ) -> Result<Chunk<ClosedConflict>> {
        lacking()
    }

    async fn streams(&mut self) -> Result<Vec<(StreamId, StreamState)>> {
        lacking()
    }

    async fn stage(&mut self, _: ChangeSet) -> Result<()> {
        lacking()
    }

    async fn commit(self, _: ChangeSet) -> Result<()> {
        lacking()
    }
}
