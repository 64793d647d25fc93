//! A transaction on one space, for any SQL dialect.
//!
//! Writers to a space must be serialized, even across processes. A write transaction therefore
//! locks the space's row in `sync_space` (on SQLite, the whole database) before it reads anything
//! else, and updates that row when it commits. A read transaction uses one snapshot and locks no
//! row.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sync_core::store::{
    Access, Budget, ChangeSet, Chunk, Head, LoadRequest, Loaded, LogRange, Probe, PrunedIds,
    Result, Scan, StoreError, StreamState, Transaction, Veto,
};
use sync_core::{
    ClosedConflict, Commit, IndexEntry, RecordKey, RecordType, SpaceId, StoredCommit, StoredRecord,
    StreamId, Version, codec,
};

use crate::SqlStore;
use crate::dialect::{Bulk, Dialect, Taken};
use crate::driver::{Connection, Purpose, Query};
use crate::rows::{Cell, Rows, Stored, key, number, stream, text, unreadable};
use crate::schema::{COMMIT, CONFLICT, FIELD, HISTORY, Index, RECEIPTS, SPACE};

type Stream = (StreamId, StreamState);
type StreamIds = (StreamId, PrunedIds);

const SELECT_HEAD: &str = "SELECT payload FROM sync_space WHERE space = ?";

/// An open transaction of a [`SqlStore`].
pub struct SqlTransaction<'c> {
    connection: Box<dyn Connection + 'c>,
    dialect: &'static Dialect,
    row_bytes: Arc<AtomicUsize>,
    space: SpaceId,
    head: Head,
}

/// Additional `WHERE` conditions on a space's rows: the SQL text and its parameters.
#[derive(Default)]
struct Conditions(String, Vec<Cell>);

impl Conditions {
    fn and(mut self, (condition, parameters): (impl AsRef<str>, Vec<Cell>)) -> Self {
        self.0.extend([" AND ", condition.as_ref()]);
        self.1.extend(parameters);
        self
    }
}

impl SqlTransaction<'static> {
    pub(crate) async fn begin(store: &SqlStore, space: &SpaceId, access: Access) -> Result<Self> {
        let dialect = store.driver.dialect();
        let (purpose, lock) = if access == Access::Read {
            (Purpose::Read, "")
        } else {
            (Purpose::Write, dialect.lock)
        };
        let open = async || {
            Ok::<_, StoreError>(Self::new(
                store,
                store.driver.begin(purpose, store.timeout).await?,
                dialect,
                space,
            ))
        };
        let mut tx = open().await?;
        if !tx.read_head(lock).await? && !lock.is_empty() {
            // The space has no row to lock yet. Insert it in a separate transaction: on MySQL,
            // transactions that wait for a new row deadlock if its inserter rolls back.
            let add = tx.add_space()?;
            tx.connection.commit(add).await?;
            drop(tx);
            tx = open().await?;
            tx.read_head(lock).await?;
        }
        Ok(tx)
    }
}

impl<'c> SqlTransaction<'c> {
    fn new(
        store: &SqlStore,
        connection: Box<dyn Connection + 'c>,
        dialect: &'static Dialect,
        space: &SpaceId,
    ) -> Self {
        Self {
            connection,
            dialect,
            row_bytes: store.row_bytes.clone(),
            space: space.clone(),
            head: Head::default(),
        }
    }

    pub(crate) async fn within_host(
        store: &SqlStore,
        connection: Box<dyn Connection + 'c>,
        dialect: &'static Dialect,
        space: &SpaceId,
    ) -> Result<Self> {
        let mut tx = Self::new(store, connection, dialect, space);
        // Insert first: at REPEATABLE READ, MySQL would take a gap lock on a missing row.
        let add = tx.add_space()?;
        tx.connection.run(add).await?;
        tx.read_head(dialect.lock).await?;
        // The host's snapshot may predate the lock. Every write changes the head, so if the
        // snapshot has the locked head, it is current for the whole space and non-locking reads are
        // correct. Locking reads would be correct too, but their gap locks deadlock unrelated
        // spaces.
        let locked = std::mem::take(&mut tx.head);
        if !tx.read_head("").await? && locked != Head::default() || tx.head != locked {
            return Err(StoreError::Transient(
                "the space was written after this transaction's snapshot".into(),
            ));
        }
        Ok(tx)
    }

    fn add_space(&self) -> Result<Vec<Query>> {
        let row = self.in_space([Cell::Bytes(codec::encode_head(&Head::default())?)]);
        Ok(self.dialect.insert(&SPACE, Taken::Keep, vec![row]))
    }

    /// Loads the head, with `lock` as the query's suffix. Returns whether the space has a row.
    async fn read_head(&mut self, lock: &str) -> Result<bool> {
        let rows = self
            .connection
            .fetch(Query::new([SELECT_HEAD, lock].concat(), [text(&self.space)]).reaching(1))
            .await?;
        let read = |payload: Vec<u8>| {
            codec::decode_head(&payload)
                .map_err(|error| unreadable(format!("space {}", self.space), error))
        };
        let head = rows.decode(|row| read(row.bytes()?))?.pop();
        Ok(head.map(|head| self.head = head).is_some())
    }

    fn in_space(&self, cells: impl IntoIterator<Item = Cell>) -> Vec<Cell> {
        [text(&self.space)].into_iter().chain(cells).collect()
    }

    /// Estimates how many rows to request for a budget of `bytes`. A remote database sends every
    /// requested row, even if reading stops early.
    fn rows_within(&self, bytes: usize) -> usize {
        match self.dialect.bulk {
            Bulk::Repeat => usize::MAX,
            _ => (bytes / self.row_bytes.load(Ordering::Relaxed).max(1)).saturating_add(1),
        }
    }

    /// Decodes `rows` within `budget`. Payloads may be compressed, so the budget is checked again
    /// against their decoded size.
    fn take<T: Stored>(&self, rows: Rows, budget: Budget) -> Result<Chunk<T>> {
        if let Some(average) =
            rows.bytes.checked_div(rows.rows.len()).filter(|_| rows.cut || rows.rows.len() > 1)
        {
            self.row_bytes.store(average, Ordering::Relaxed);
        }
        let cut = rows.cut;
        let chunk = budget.take(rows.iter(T::read), T::weight)?;
        Ok(Chunk { more: chunk.more || cut, ..chunk })
    }

    fn lookup<T: Stored>(
        &self,
        index: Option<&Index>,
        keys: impl Iterator<Item = Vec<Cell>>,
        bytes: usize,
    ) -> Query {
        let (space, keys) = (text(&self.space), Vec::from_iter(keys));
        let query = match keys.len() {
            0 => Query::repeated("", Vec::new()).reaching(0),
            count => {
                let per_run = self.rows_within(bytes);
                self.dialect
                    .lookup((T::TABLE, index), T::SELECT, &space, keys, per_run)
                    .reaching(count)
            }
        };
        query.within(bytes)
    }

    fn insert<T: Stored>(&self, taken: Taken, rows: &[T]) -> Result<Vec<Query>> {
        let rows = rows.iter().map(|row| Ok(self.in_space(row.cells()?)));
        Ok(self.dialect.insert(T::TABLE, taken, rows.collect::<Result<_>>()?))
    }

    /// Builds a `SELECT` in primary key order. The last parameter is the limit.
    fn select<T: Stored>(&self, Conditions(conditions, _): &Conditions) -> String {
        let (source, order) =
            (self.dialect.source(T::TABLE, None), T::TABLE.key_names().join(", "));
        // With a plain `LIMIT ?`, SQLite would prepare the statement again each time it is bound.
        format!(
            "SELECT {} FROM {source} WHERE space = ?{conditions} ORDER BY {order} LIMIT {}",
            T::SELECT,
            if self.dialect.bulk == Bulk::Repeat { "+?" } else { "?" }
        )
    }

    /// Reads rows in key order until `budget` or the range is exhausted. `conditions` builds each
    /// query's conditions from the last row read.
    async fn range<T: Stored>(
        &mut self,
        mut budget: Budget,
        reach: Option<usize>,
        conditions: impl Fn(&Dialect, Option<&T>) -> Conditions,
    ) -> Result<Chunk<T>> {
        let mut items = Vec::new();
        loop {
            let conditions = conditions(self.dialect, items.last());
            let limit = budget.items.max(1).min(self.rows_within(budget.bytes));
            let query = Query::new(
                self.select::<T>(&conditions),
                self.in_space(conditions.1.into_iter().chain([number(limit as u64)])),
            );
            let rows = self.connection.fetch(Query { reach, ..query.within(budget.bytes) }).await?;
            let chunk = self.take::<T>(rows, budget)?;
            let ended = chunk.more || chunk.items.len() < limit;
            budget.items = budget.items.saturating_sub(chunk.items.len());
            budget.bytes = budget.bytes.saturating_sub(chunk.items.iter().map(T::weight).sum());
            items.extend(chunk.items);
            if ended {
                return Ok(Chunk { items, more: chunk.more });
            }
        }
    }

    fn probe_query(&self, probe: &Probe) -> Query {
        let conditions = Conditions::default().and(("value_hash = ?", Vec::new()));
        let conditions =
            of_records(conditions, self.dialect, probe.record_type.as_ref(), probe.after.as_ref());
        let run = |hash: &sync_core::ValueHash| {
            self.in_space(
                [number(hash.0)]
                    .into_iter()
                    .chain(conditions.1.clone())
                    .chain([number(probe.limit as u64)]),
            )
        };
        Query::repeated(
            self.select::<IndexEntry>(&conditions),
            probe.hashes.iter().map(run).collect(),
        )
    }

    pub(crate) async fn explain(&mut self, probe: &Probe) -> Result<String> {
        let query = self.probe_query(probe);
        let rows = self
            .connection
            .fetch(Query { sql: format!("{} {}", self.dialect.explain, query.sql), ..query })
            .await?;
        Ok(rows.decode(|row| row.last().text())?.join("\n"))
    }

    /// Builds the statements that store `changes`. `head` is the space's new row, if it must be
    /// written too.
    fn writes(&self, changes: &ChangeSet, head: Option<Vec<Cell>>) -> Result<Vec<Query>> {
        let unindexed = changes.unindexed.iter().map(Stored::cells).collect::<Result<_>>()?;
        let (new, others) =
            changes.records.split_at(changes.new_records.min(changes.records.len()));
        let inserts = [
            self.insert(Taken::Replace, &changes.streams)?,
            self.insert(Taken::Replace, &changes.pruned_ids)?,
            self.insert(Taken::Fail, new)?,
            self.insert(Taken::Replace, others)?,
            self.insert(Taken::Fail, &changes.log)?,
            self.insert(Taken::Fail, &changes.closed)?,
            self.insert(Taken::Keep, &changes.indexed)?,
            self.dialect.insert(&SPACE, Taken::Replace, Vec::from_iter(head)),
        ];
        let mut queries = vec![self.dialect.delete(&FIELD, &text(&self.space), unindexed)];
        if !changes.pruned_conflicts.is_empty() {
            let sql = format!(
                "{} WHERE space = ? AND record_type = ? AND record_id = ? AND version <= ?",
                self.dialect.delete_from(&CONFLICT)
            );
            let runs = changes.pruned_conflicts.iter().map(|(record, version)| {
                self.in_space([key(record), vec![number(version.0)]].concat())
            });
            queries.push(Query::repeated(sql, runs.collect()));
        }
        queries.extend(self.dialect.together(inserts.into_iter().flatten().collect()));
        Ok(queries)
    }
}

fn of_records(
    conditions: Conditions,
    dialect: &Dialect,
    record_type: Option<&RecordType>,
    after: Option<&RecordKey>,
) -> Conditions {
    match (record_type, after) {
        (Some(_), Some(after)) => conditions.and(("record_type = ? AND record_id > ?", key(after))),
        (Some(wanted), None) => conditions.and(("record_type = ?", vec![text(wanted)])),
        (None, Some(after)) => {
            conditions.and(dialect.after(&["record_type", "record_id"], &key(after)))
        }
        (None, None) => conditions,
    }
}

impl Transaction for SqlTransaction<'_> {
    fn space(&self) -> &SpaceId {
        &self.space
    }

    fn head(&self) -> &Head {
        &self.head
    }

    async fn load(&mut self, wanted: &LoadRequest) -> Result<Loaded> {
        let budget = Budget { items: usize::MAX, bytes: wanted.budget.unwrap_or(usize::MAX) };
        let commits = wanted.commits.iter().map(|sequence| vec![number(sequence.0)]);
        let receipts = wanted.receipts.iter().map(|(of, id)| [stream(of), vec![text(id)]].concat());
        let history = wanted.history.iter().map(|(of, at)| [key(of), vec![number(at.0)]].concat());
        let indexed = wanted.indexed.iter().map(Stored::cells).collect::<Result<Vec<_>>>()?;
        let queries = vec![
            self.lookup::<Stream>(None, wanted.streams.iter().map(stream), usize::MAX),
            self.lookup::<IndexEntry>(None, indexed.into_iter(), usize::MAX),
            self.lookup::<StreamIds>(None, wanted.pruned_ids.iter().map(stream), usize::MAX),
            self.lookup::<StoredRecord>(None, wanted.records.iter().map(key), budget.bytes),
            self.lookup::<StoredCommit>(None, commits, budget.bytes),
            self.lookup::<StoredCommit>(Some(&RECEIPTS), receipts, budget.bytes),
            self.lookup::<StoredCommit>(Some(&HISTORY), history, budget.bytes),
        ];
        let mut results = self.connection.run(queries).await?.into_iter();
        let mut next = || results.next().unwrap_or_default();
        let (streams, indexed) = (next().decode(Stream::read)?, next().decode(IndexEntry::read)?);
        let pruned_ids = next().decode(StreamIds::read)?;
        let Chunk { items: records, more: mut over_budget } = self.take(next(), budget)?;
        let mut entries = Vec::new();
        for rows in results {
            let chunk = self.take(rows, budget)?;
            entries.extend(chunk.items);
            over_budget |= chunk.more;
        }
        Ok(Loaded { streams, pruned_ids, records, entries, indexed, over_budget })
    }

    async fn scan(&mut self, scan: &Scan) -> Result<Chunk<StoredRecord>> {
        let conditions = |dialect: &Dialect, last: Option<&StoredRecord>| {
            let after = last.map(|record| &record.key).or(scan.after.as_ref());
            let conditions =
                of_records(Conditions::default(), dialect, scan.record_type.as_ref(), after);
            if scan.tombstones { conditions } else { conditions.and(("deleted = 0", Vec::new())) }
        };
        self.range(scan.budget, None, conditions).await
    }

    async fn probe(&mut self, probe: &Probe) -> Result<Vec<Vec<RecordKey>>> {
        let query = self.probe_query(probe);
        let mut entries =
            self.connection.fetch(query).await?.decode(IndexEntry::read)?.into_iter().peekable();
        let keys = |hash| {
            std::iter::from_fn(|| entries.next_if(|it| it.hash == hash))
                .take(probe.limit)
                .map(|it| it.key)
                .collect()
        };
        Ok(probe.hashes.iter().copied().map(keys).collect())
    }

    async fn log(&mut self, range: &LogRange) -> Result<Chunk<StoredCommit>> {
        let conditions = |_: &Dialect, last: Option<&StoredCommit>| {
            let bounds = [last.map_or(range.after, |entry| entry.header.sequence), range.through]
                .map(|it| number(it.0));
            let conditions =
                Conditions::default().and(("sequence > ? AND sequence <= ?", bounds.into()));
            range.record_type.iter().fold(conditions, |conditions, it| {
                conditions.and(("record_type = ?", vec![text(it)]))
            })
        };
        self.range(
            range.budget,
            range.through.0.saturating_sub(range.after.0).try_into().ok(),
            conditions,
        )
        .await
    }

    async fn closed_conflicts(
        &mut self,
        after: Option<&(RecordKey, Version)>,
        budget: Budget,
    ) -> Result<Chunk<ClosedConflict>> {
        let conditions = |dialect: &Dialect, last: Option<&ClosedConflict>| {
            let after = last
                .map(|it| (&it.key, it.version))
                .or(after.map(|(key, version)| (key, *version)));
            let cells =
                after.map(|(record, version)| [key(record), vec![number(version.0)]].concat());
            let after =
                cells.map(|cells| dialect.after(&["record_type", "record_id", "version"], &cells));
            after.into_iter().fold(Conditions::default(), Conditions::and)
        };
        self.range(budget, None, conditions).await
    }

    async fn streams(&mut self) -> Result<Vec<Stream>> {
        let query = Query::new(
            self.select::<Stream>(&Conditions::default()),
            self.in_space([number(u64::MAX)]),
        );
        self.connection.fetch(query).await?.decode(Stream::read)
    }

    fn reviews(&self) -> bool {
        self.connection.has_hook()
    }

    async fn review(&mut self, commits: &[Commit]) -> Result<Option<Veto>> {
        self.connection.review(&self.space, commits).await
    }

    async fn stage(&mut self, changes: ChangeSet) -> Result<()> {
        let queries = self.writes(&changes, None)?;
        self.connection.run(queries).await.map(drop)
    }

    async fn commit(mut self, changes: ChangeSet) -> Result<()> {
        let head = self.in_space([Cell::Bytes(codec::encode_head(&changes.head)?)]);
        let mut queries = self.writes(&changes, Some(head))?;
        if changes.head.horizon != self.head.horizon {
            let pruned =
                [self.head.horizon, changes.head.horizon].map(|mark| number(mark.sequence.0));
            queries.push(Query::new(
                format!(
                    "{} WHERE space = ? AND sequence > ? AND sequence <= ?",
                    self.dialect.delete_from(&COMMIT)
                ),
                self.in_space(pruned),
            ));
        }
        self.connection.commit(queries).await
    }
}
