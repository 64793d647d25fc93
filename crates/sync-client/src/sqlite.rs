//! The SQLite replica storage, on a connection borrowed from the caller.

use rusqlite::{Connection, OptionalExtension, Row, params};
use sync_core::{Cursor, Fields, Position, RecordKey, Sequence, SpaceId, Version, ViewName};

use crate::{
    Content, ReplicaError, ReplicaRecord, ReplicaState, Result, SpaceState, Update, ViewMembership,
    ViewState,
};

/// The step at index N takes the tables from version N to N + 1.
const MIGRATIONS: &[&str] = &[TABLES];

// `fields` is last, so that reading the other columns of a large record touches one page. `id`
// contains text but has no declared type: SQLite would not use an index on a field when comparing
// that field with a typed column.
const TABLES: &str = "
CREATE TABLE replica_space (
  space TEXT PRIMARY KEY,
  marks TEXT NOT NULL,
  history INTEGER NOT NULL,
  counter INTEGER NOT NULL,
  views TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE replica_record (
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  id NOT NULL,
  highest INTEGER NOT NULL,
  deleted INTEGER NOT NULL,
  includes INTEGER NOT NULL,
  holds BLOB NOT NULL,
  version INTEGER,
  conflicts TEXT,
  fields TEXT,
  UNIQUE (space, type, id)
);
CREATE INDEX replica_conflicted ON replica_record (space, type, id) WHERE conflicts IS NOT NULL;
";

const KNOWN: &str = "highest, deleted, includes, holds, version, conflicts, fields";
const OUTLINE: &str = "highest, deleted, includes, holds, NULL, NULL, NULL";

/// Name, view, number, generation, cursor, synced and stale, as a JSON array.
type StoredView = (ViewName, sync_core::View, u64, u64, Option<Cursor>, Option<Sequence>, bool);

/// Keeps a replica in tables whose names begin with `replica_`.
///
/// It caches nothing and uses savepoints by default, so it can share a transaction with an outbox.
/// Other code may read `replica_record`: a row whose `fields` is not null is a live record, with
/// its fields as JSON.
#[derive(Clone, Copy, Debug)]
pub struct SqliteState<'c> {
    connection: &'c Connection,
    savepoints: bool,
}

fn storage(error: impl Into<sync_core::store::Source>) -> ReplicaError {
    ReplicaError::Storage(error.into())
}

impl From<rusqlite::Error> for ReplicaError {
    fn from(error: rusqlite::Error) -> Self {
        storage(error)
    }
}

impl<'c> SqliteState<'c> {
    /// Creates or migrates the tables, in one transaction. Fails if a newer release created them.
    pub fn migrate(connection: &'c Connection) -> Result<Self> {
        Self::new(connection).atomically(|_| {
            connection.execute_batch(
                "CREATE TABLE IF NOT EXISTS replica_schema (version INTEGER NOT NULL)",
            )?;
            let sql = "SELECT coalesce(max(version), 0) FROM replica_schema";
            let (found, supported) =
                (connection.query_row(sql, [], |row| row.get(0))?, MIGRATIONS.len() as u32);
            let steps = MIGRATIONS
                .get(found as usize..)
                .ok_or(ReplicaError::NewerSchema { found, supported })?;
            for (step, version) in steps.iter().zip(found + 1..) {
                connection.execute_batch(step)?;
                connection.execute("INSERT INTO replica_schema VALUES (?)", [version])?;
            }
            Ok(Self::new(connection))
        })
    }

    /// Uses tables that [`migrate`](Self::migrate) has made.
    pub fn new(connection: &'c Connection) -> Self {
        Self { connection, savepoints: true }
    }

    /// Disables savepoints inside an open transaction. The caller must then roll back after any
    /// error. Large pages are stored faster, because a savepoint copies everything that changes.
    #[must_use]
    pub fn without_savepoints(self) -> Self {
        Self { savepoints: false, ..self }
    }

    /// Stores `records` without updating the space's state. A record equal to `ReplicaRecord::default()` is
    /// deleted.
    pub fn write_records(
        &self,
        space: &SpaceId,
        records: &[(RecordKey, ReplicaRecord)],
    ) -> Result<()> {
        let mut upsert = self.connection.prepare_cached(&format!(
            "INSERT INTO replica_record VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
             ON CONFLICT DO UPDATE SET ({KNOWN}) = (?4, ?5, ?6, ?7, ?8, ?9, ?10)"
        ))?;
        for (key, known) in records {
            if *known == ReplicaRecord::default() {
                let sql = "DELETE FROM replica_record WHERE space = ? AND type = ? AND id = ?";
                let row = [space.as_str(), key.record_type.as_str(), key.id.as_str()];
                self.connection.prepare_cached(sql)?.execute(row)?;
                continue;
            }
            let content = known.content.as_ref();
            let conflicts =
                content.map(|content| &content.conflicts).filter(|conflicts| !conflicts.is_empty());
            let holds: Vec<_> =
                known.holds.iter().map(|hold| (hold.view, hold.generation)).collect();
            upsert.execute(params![
                space.as_str(),
                key.record_type.as_str(),
                key.id.as_str(),
                known.highest.0,
                known.deleted.0,
                known.includes.0,
                postcard::to_stdvec(&holds).map_err(storage)?,
                content.map(|content| content.version.0),
                conflicts.map(serde_json::to_string).transpose().map_err(storage)?,
                content.map(|content| content.fields.as_json()),
            ])?;
        }
        Ok(())
    }

    fn select(
        &self,
        columns: &str,
        space: &SpaceId,
        keys: &[RecordKey],
    ) -> Result<Vec<ReplicaRecord>> {
        let sql =
            format!("SELECT {columns} FROM replica_record WHERE space = ? AND type = ? AND id = ?");
        let mut select = self.connection.prepare_cached(&sql)?;
        let known = keys.iter().map(|key| {
            let mut rows =
                select.query([space.as_str(), key.record_type.as_str(), key.id.as_str()])?;
            Ok(rows.next()?.map(read_known).transpose()?.unwrap_or_default())
        });
        known.collect()
    }

    fn execute(&self, sql: &str) -> Result<()> {
        Ok(self.connection.prepare_cached(sql)?.execute([]).map(drop)?)
    }
}

fn read_known(row: &Row) -> Result<ReplicaRecord> {
    let text = |column| row.get_ref(column)?.as_str_or_null().map_err(storage);
    let holds = row.get_ref(3)?.as_blob().map_err(storage)?;
    let holds: Vec<(u64, u64)> = postcard::from_bytes(holds).map_err(storage)?;
    let content = text(6)?.map(|fields| -> Result<_> {
        let conflicts = text(5)?.map(serde_json::from_str).transpose().map_err(storage)?;
        let fields = Fields::from_stored(fields).map_err(storage)?;
        Ok(Content {
            version: Version(row.get(4)?),
            fields,
            conflicts: conflicts.unwrap_or_default(),
        })
    });
    Ok(ReplicaRecord {
        content: content.transpose()?,
        highest: Version(row.get(0)?),
        deleted: Version(row.get(1)?),
        includes: Position(row.get(2)?),
        holds: holds
            .into_iter()
            .map(|(view, generation)| ViewMembership { view, generation })
            .collect(),
    })
}

impl ReplicaState for SqliteState<'_> {
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // Outside a transaction, take the write lock first: SQLite does not wait for the lock when
        // it upgrades a read transaction.
        let [begin, keep, undo] = match self.connection.is_autocommit() {
            true => ["BEGIN IMMEDIATE", "COMMIT", "ROLLBACK"],
            false if !self.savepoints => return work(self),
            false => {
                ["SAVEPOINT replica", "RELEASE replica", "ROLLBACK TO replica; RELEASE replica"]
            }
        };
        self.execute(begin)?;
        let result = work(self).and_then(|value| self.execute(keep).map(|()| value));
        if result.is_err() {
            // Ignore a failed rollback: on a full disk SQLite has already rolled back, and the
            // first error is the cause.
            _ = self.connection.execute_batch(undo);
        }
        result
    }

    fn spaces(&self) -> Result<Vec<SpaceId>> {
        let mut select =
            self.connection.prepare_cached("SELECT space FROM replica_space ORDER BY space")?;
        select
            .query_and_then([], |row| row.get::<_, String>(0)?.parse().map_err(storage))?
            .collect()
    }

    fn space(&self, space: &SpaceId) -> Result<SpaceState> {
        let sql = "SELECT marks, history, counter, views FROM replica_space WHERE space = ?";
        let row = self
            .connection
            .prepare_cached(sql)?
            .query_row([space.as_str()], |row| row.try_into())
            .optional()?;
        let Some((marks, history, counter, views)): Option<(String, u64, u64, String)> = row else {
            return Ok(SpaceState::default());
        };
        let views: Vec<StoredView> = serde_json::from_str(&views).map_err(storage)?;
        let views =
            views.into_iter().map(|(name, view, number, generation, cursor, synced, stale)| {
                ViewState { name, view, number, generation, cursor, synced, stale }
            });
        let marks = serde_json::from_str(&marks).map_err(storage)?;
        Ok(SpaceState { marks, history, counter, views: views.collect() })
    }

    fn history(&self, space: &SpaceId) -> Result<u64> {
        let mut select =
            self.connection.prepare_cached("SELECT history FROM replica_space WHERE space = ?")?;
        Ok(select.query_row([space.as_str()], |row| row.get(0)).optional()?.unwrap_or(0))
    }

    fn records(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<ReplicaRecord>> {
        self.select(KNOWN, space, keys)
    }

    fn outlines(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<ReplicaRecord>> {
        self.select(OUTLINE, space, keys)
    }

    fn scan(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> Result<Vec<(RecordKey, ReplicaRecord)>> {
        let mut select = self.connection.prepare_cached(&format!(
            "SELECT {KNOWN}, type, id FROM replica_record WHERE space = ? AND (type, id) > (?, ?)
             ORDER BY type, id LIMIT +?"
        ))?;
        let (record_type, id) =
            after.map_or(("", ""), |key| (key.record_type.as_str(), key.id.as_str()));
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let rows =
            select.query_and_then(params![space.as_str(), record_type, id, limit], |row| {
                let key = RecordKey::new(row.get::<_, String>(7)?, row.get::<_, String>(8)?);
                Ok((key.map_err(storage)?, read_known(row)?))
            })?;
        rows.collect()
    }

    fn erase(&mut self, space: &SpaceId) -> Result<()> {
        Ok(self
            .connection
            .execute("DELETE FROM replica_record WHERE space = ?", [space.as_str()])
            .map(drop)?)
    }

    fn write(&mut self, space: &SpaceId, update: Update) -> Result<()> {
        let SpaceState { marks, history, counter, views } = update.space;
        let views = views.iter().cloned().map(|it| -> StoredView {
            (it.name, it.view, it.number, it.generation, it.cursor, it.synced, it.stale)
        });
        let views = serde_json::to_string(&Vec::from_iter(views)).map_err(storage)?;
        let row = params![
            space.as_str(),
            serde_json::to_string(marks).map_err(storage)?,
            history,
            counter,
            views
        ];
        self.connection
            .prepare_cached("REPLACE INTO replica_space VALUES (?, ?, ?, ?, ?)")?
            .execute(row)?;

        self.write_records(space, update.records)
    }
}
