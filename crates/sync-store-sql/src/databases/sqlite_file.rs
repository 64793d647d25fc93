//! The driver for a SQLite file that the store opens itself, using rusqlite.
//!
//! sqlx switches threads several times per statement. This driver switches at most once per call:
//! small reads run inline, and anything that may be slow runs on tokio's blocking threads. It has
//! one write connection and a pool of read connections. A connection returns to its pool only after
//! its transaction has ended.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{ErrorCode, ToSql, params_from_iter};
use sync_core::store::{Result, StoreError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::sqlite::DIALECT;
use crate::dialect::Dialect;
use crate::driver::{Connection, Driver, Pending, Purpose, Query, ended};
use crate::rows::{Cell, Rows};

const READERS: usize = 8;
/// How long to wait for another process's write.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
/// Reads of up to this many rows run inline, which is faster than switching threads.
const FEW_ROWS: usize = 128;
/// A commit of at least this many rows checkpoints the write-ahead log (WAL) after it returns,
/// concurrently with the next commit.
const MANY_ROWS: usize = 500;
/// The WAL size, in pages, at which writers must wait for the checkpoint.
const LONGEST_LOG: i64 = 16_000;

pub(crate) struct SqliteFile {
    writer: Arc<Pool>,
    readers: Arc<Pool>,
}

impl SqliteFile {
    pub fn new(path: PathBuf) -> Self {
        let pool = |size, cache_kib| {
            let (path, permits) = (path.clone(), Arc::new(Semaphore::new(size)));
            Arc::new(Pool { path, cache_kib, permits, idle: Mutex::default() })
        };
        // Every write invalidates the readers' page caches, so only the writer gets a large one.
        Self { writer: pool(1, 16_384), readers: pool(READERS, 2048) }
    }
}

impl Driver for SqliteFile {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn begin(&self, purpose: Purpose, _: Duration) -> Pending<'_, Box<dyn Connection>> {
        let (pool, begin) = match purpose {
            Purpose::Read => (&self.readers, DIALECT.begin_read),
            _ => (&self.writer, DIALECT.begin_write),
        };
        Box::pin(async move { Ok(Box::new(pool.acquire_connection(Some(begin)).await) as _) })
    }

    fn backup(&self, to: PathBuf) -> Pending<'_, ()> {
        Box::pin(async move {
            let to = to
                .to_str()
                .ok_or_else(|| StoreError::Failed("the backup's name is not UTF-8".into()))?;
            let copy = Query::new("VACUUM INTO ?", [Cell::Text(to.into())]);
            self.readers.acquire_connection(None).await.run(vec![copy]).await.map(drop)
        })
    }
}

struct Pool {
    path: PathBuf,
    cache_kib: u32,
    permits: Arc<Semaphore>,
    idle: Mutex<Vec<rusqlite::Connection>>,
}

impl Pool {
    async fn acquire_connection(self: &Arc<Self>, begin: Option<&'static str>) -> PooledConnection {
        let permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
        let connection = self.idle.lock().pop();
        PooledConnection {
            lease: Some(Lease { connection, pool: self.clone(), _permit: permit }),
            begin,
        }
    }

    fn open(&self) -> rusqlite::Result<rusqlite::Connection> {
        let connection = rusqlite::Connection::open(&self.path)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_prepared_statement_cache_capacity(64);
        // Otherwise SQLite plans many statements anew each time that their parameters are bound.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        // SQLite ignores the busy timeout for this pragma when two connections create the file at
        // once, so retry.
        let (start, to_wal) =
            (Instant::now(), || connection.execute_batch("PRAGMA journal_mode = WAL"));
        while let Err(error) = to_wal() {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy)
                || start.elapsed() > BUSY_TIMEOUT
            {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        connection.execute_batch(&format!(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
             PRAGMA temp_store = MEMORY; PRAGMA cache_size = -{}",
            self.cache_kib
        ))?;
        Ok(connection)
    }
}

/// A slot in the pool. Dropping it rolls back any open transaction before the slot is released.
struct Lease {
    connection: Option<rusqlite::Connection>,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // If the rollback fails, close the connection, which also rolls back.
        let clean =
            |it: &rusqlite::Connection| it.is_autocommit() || it.execute_batch("ROLLBACK").is_ok();
        let connection = self.connection.take().filter(clean);
        self.pool.idle.lock().extend(connection);
    }
}

impl Lease {
    fn connection(&mut self) -> Result<&rusqlite::Connection> {
        Ok(match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(self.pool.open().map_err(classify)?),
        })
    }

    fn run(&mut self, queries: Vec<Query>) -> Result<Vec<Rows>> {
        let connection = self.connection()?;
        queries.into_iter().map(|query| run(connection, query).map_err(classify)).collect()
    }

    /// Runs `queries`, which end with `COMMIT`, without an automatic checkpoint. Returns the WAL
    /// size in pages.
    fn commit_without_checkpoint(&mut self, queries: Vec<Query>) -> Result<i64> {
        self.connection()?.execute_batch("PRAGMA wal_autocheckpoint = 0").map_err(classify)?;
        let (committed, connection) = (self.run(queries), self.connection()?);
        committed
            .and(connection.execute_batch("PRAGMA wal_autocheckpoint = 1000").map_err(classify))?;
        Ok(connection.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| row.get(1)).unwrap_or(0))
    }
}

fn run(connection: &rusqlite::Connection, query: Query) -> rusqlite::Result<Rows> {
    let mut read = Rows::default();
    if query.runs.is_empty() {
        return Ok(read);
    }
    let mut statement = connection.prepare_cached(&query.sql)?;
    let columns = statement.column_count();
    for parameters in query.runs {
        let mut rows = statement.query(params_from_iter(parameters))?;
        while let Some(row) = rows.next()? {
            let cells = (0..columns).map(|column| row.get_ref(column).map(cell));
            if !read.push(cells.collect::<rusqlite::Result<_>>()?, query.max_bytes) {
                return Ok(read);
            }
        }
    }
    Ok(read)
}

struct PooledConnection {
    /// `None` during a call, and permanently if that call's future was dropped.
    lease: Option<Lease>,
    /// The pending `BEGIN` statement. It runs with the first call, which saves a thread switch.
    begin: Option<&'static str>,
}

impl PooledConnection {
    /// Begins the transaction, unless that requires opening the file or waiting for another
    /// process. Returns whether it has begun.
    fn begins_at_once(&mut self) -> rusqlite::Result<bool> {
        let Some(connection) = self.lease.as_ref().and_then(|it| it.connection.as_ref()) else {
            return Ok(false);
        };
        if let Some(begin) = self.begin {
            connection.busy_timeout(Duration::ZERO)?;
            self.begin.take_if(|_| run(connection, Query::new(begin, [])).is_ok());
            connection.busy_timeout(BUSY_TIMEOUT)?;
        }
        Ok(self.begin.is_none())
    }

    fn take(&mut self, queries: Vec<Query>) -> Result<(Lease, Vec<Query>)> {
        let begin = self.begin.take().map(|begin| Query::new(begin, []));
        Ok((self.lease.take().ok_or_else(ended)?, begin.into_iter().chain(queries).collect()))
    }
}

impl Connection for PooledConnection {
    fn run(&mut self, queries: Vec<Query>) -> Pending<'_, Vec<Rows>> {
        Box::pin(async move {
            let reach = queries.iter().try_fold(0, |rows, it| it.reach?.checked_add(rows));
            let quick = reach.is_some_and(|rows| rows <= FEW_ROWS)
                && self.begins_at_once().map_err(classify)?;
            let (count, (mut lease, queries)) = (queries.len(), self.take(queries)?);
            let work = move || (lease.run(queries), lease);
            let (results, lease) = match quick {
                true => work(),
                false => tokio::task::spawn_blocking(work)
                    .await
                    .map_err(|it| StoreError::Failed(it.into()))?,
            };
            self.lease = Some(lease);
            results.map(|mut results| results.split_off(results.len() - count))
        })
    }

    fn commit(&mut self, mut queries: Vec<Query>) -> Pending<'_, ()> {
        let large = queries.iter().map(|query| query.runs.len()).sum::<usize>() >= MANY_ROWS;
        queries.push(Query::new("COMMIT", []));
        Box::pin(async move {
            let ((mut lease, queries), (responder, response)) =
                (self.take(queries)?, oneshot::channel());
            tokio::task::spawn_blocking(move || {
                let result = match large {
                    true => lease.commit_without_checkpoint(queries),
                    false => lease.run(queries).map(|_| 0),
                };
                // The WAL restarts only once it is fully checkpointed. When it is too long, keep
                // the lease during the checkpoint, so that writers wait.
                let pool = lease.pool.clone();
                let _waiting =
                    result.as_ref().is_ok_and(|pages| *pages >= LONGEST_LOG).then_some(lease);
                _ = responder.send(result);
                if large {
                    // Errors are ignored: a later checkpoint copies whatever remains in the WAL.
                    _ = pool
                        .open()
                        .and_then(|it| it.execute_batch("PRAGMA wal_checkpoint(PASSIVE)"));
                }
            });
            response.await.map_err(|error| StoreError::Failed(error.into()))?.map(drop)
        })
    }
}

fn classify(error: rusqlite::Error) -> StoreError {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            StoreError::Transient(error.into())
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            StoreError::Damaged(error.into())
        }
        _ => StoreError::Failed(error.into()),
    }
}

/// Converts a SQLite value. A real number or invalid UTF-8, which the store never writes, becomes
/// empty text, which is not a valid id, number or payload.
fn cell(value: ValueRef) -> Cell {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(number) => Cell::Integer(number),
        ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
        ValueRef::Text(_) | ValueRef::Real(_) => {
            Cell::Text(value.as_str().unwrap_or_default().into())
        }
    }
}

impl ToSql for Cell {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(ToSqlOutput::Borrowed(match self {
            Self::Null | Self::Array(..) => ValueRef::Null,
            Self::Integer(number) => ValueRef::Integer(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::Bytes(bytes) => ValueRef::Blob(bytes),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rows::Row;

    #[tokio::test]
    async fn the_file_is_in_wal_mode_and_syncs_every_commit() {
        let directory = tempfile::tempdir().unwrap();
        let mut writer = SqliteFile::new(directory.path().join("db"))
            .begin(Purpose::Write, Duration::MAX)
            .await
            .unwrap();
        let mode = writer.fetch(Query::new("PRAGMA journal_mode", [])).await.unwrap();
        assert_eq!(mode.rows, [[Cell::Text("wal".into())]]);
        let synchronous = writer.fetch(Query::new("PRAGMA synchronous", [])).await.unwrap();
        assert_eq!(synchronous.decode(Row::number).unwrap(), [2], "2 is FULL");
    }
}
