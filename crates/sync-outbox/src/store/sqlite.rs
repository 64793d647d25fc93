//! The SQLite outbox store.

use std::borrow::Borrow;

use rusqlite::types::FromSql;
use rusqlite::{Connection, Params, params};

use super::{OutboxStore, Span};
use crate::{OutboxError, Result, WriteId};

/// The step at index N migrates the tables from version N to N + 1. Version 2 changes no table: it
/// stops an older release from opening format 2 entries and treating them as corrupt.
const MIGRATIONS: &[&str] = &[TABLES, ""];

const TABLES: &str = "
CREATE TABLE outbox_entry (write INTEGER PRIMARY KEY, bytes BLOB NOT NULL);
CREATE TABLE outbox_value (name BLOB PRIMARY KEY, bytes BLOB NOT NULL);
CREATE TABLE outbox_list (name BLOB, write INTEGER, PRIMARY KEY (name, write)) WITHOUT ROWID;
";

/// Keeps an outbox in tables whose names begin with `outbox_`, on a connection that it owns or
/// borrows.
///
/// It uses a savepoint inside an open transaction and caches nothing, so it can share a transaction
/// with the app's own tables. Durability depends on the connection's `synchronous` setting.
#[derive(Clone, Copy, Debug)]
pub struct SqliteStore<C>(C);

impl From<rusqlite::Error> for OutboxError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Storage(error.into())
    }
}

fn signed(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl<C: Borrow<Connection>> SqliteStore<C> {
    /// Creates or migrates the tables, in one transaction. Fails if a newer release created them.
    pub fn migrate(connection: C) -> Result<Self> {
        let mut store = Self(connection);
        store.atomically(|store| {
            store.execute(
                "CREATE TABLE IF NOT EXISTS outbox_schema (version INTEGER NOT NULL)",
                [],
            )?;
            let found = store
                .select("SELECT version FROM outbox_schema", [])?
                .into_iter()
                .max()
                .unwrap_or(0u32);
            let supported = MIGRATIONS.len() as u32;
            let steps = MIGRATIONS
                .get(found as usize..)
                .ok_or(OutboxError::NewerSchema { found, supported })?;
            for (step, version) in steps.iter().zip(found + 1..) {
                store.0.borrow().execute_batch(step)?;
                store.execute("INSERT INTO outbox_schema VALUES (?)", [version])?;
            }
            Ok(())
        })?;
        Ok(store)
    }

    /// Uses tables that [`migrate`](Self::migrate) has made.
    pub fn new(connection: C) -> Self {
        Self(connection)
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<()> {
        Ok(self.0.borrow().prepare_cached(sql)?.execute(parameters).map(drop)?)
    }

    fn select<T: FromSql>(&self, sql: &str, parameters: impl Params) -> Result<Vec<T>> {
        let mut select = self.0.borrow().prepare_cached(sql)?;
        select.query_and_then(parameters, |row| Ok(row.get(0)?))?.collect()
    }
}

impl<C: Borrow<Connection>> OutboxStore for SqliteStore<C> {
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // Outside a transaction, take the write lock first: SQLite does not wait for the lock when
        // it upgrades a read transaction.
        let [begin, keep, undo] = match self.0.borrow().is_autocommit() {
            true => ["BEGIN IMMEDIATE", "COMMIT", "ROLLBACK"],
            false => ["SAVEPOINT outbox", "RELEASE outbox", "ROLLBACK TO outbox; RELEASE outbox"],
        };
        self.execute(begin, [])?;
        let result = work(self).and_then(|value| self.execute(keep, []).map(|()| value));
        if result.is_err() {
            // Ignore a failed rollback: on a full disk SQLite has already rolled back, and the
            // first error is the cause.
            _ = self.0.borrow().execute_batch(undo);
        }
        result
    }

    fn entry(&self, write: WriteId) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT CAST(bytes AS BLOB) FROM outbox_entry WHERE write = ?";
        Ok(self.select(sql, [signed(write.0)])?.pop())
    }

    fn set_entry(&mut self, write: WriteId, bytes: Option<&[u8]>) -> Result<()> {
        match bytes {
            Some(bytes) => {
                self.execute("REPLACE INTO outbox_entry VALUES (?, ?)", params![write.0, bytes])
            }
            None => self.execute("DELETE FROM outbox_entry WHERE write = ?", [write.0]),
        }
    }

    fn value(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.select("SELECT bytes FROM outbox_value WHERE name = ?", [name])?.pop())
    }

    fn set_value(&mut self, name: &[u8], bytes: Option<&[u8]>) -> Result<()> {
        let Some(bytes) = bytes else {
            return self.execute("DELETE FROM outbox_value WHERE name = ?", [name]);
        };
        let sql = "INSERT INTO outbox_value VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = ?2";
        self.execute(sql, [name, bytes])
    }

    fn list(&self, name: &[u8], span: Span) -> Result<Vec<WriteId>> {
        let writes = match span {
            Span::After(after, limit) => self.select(
                "SELECT write FROM outbox_list WHERE name = ? AND write > ? ORDER BY write LIMIT +?",
                params![name, signed(after.0), signed(limit)],
            ),
            Span::Newest(limit) => self.select(
                "SELECT write FROM outbox_list WHERE name = ? ORDER BY write DESC LIMIT +?",
                params![name, signed(limit)],
            ),
        };
        Ok(writes?.into_iter().map(WriteId).collect())
    }

    fn set_listed(&mut self, name: &[u8], write: WriteId, listed: bool) -> Result<()> {
        let sql = match listed {
            true => "INSERT OR IGNORE INTO outbox_list VALUES (?, ?)",
            false => "DELETE FROM outbox_list WHERE name = ? AND write = ?",
        };
        self.execute(sql, params![name, write.0])
    }

    fn next_list(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self
            .select("SELECT name FROM outbox_list WHERE name > ? ORDER BY name LIMIT 1", [name])?
            .pop())
    }

    fn lists_of(&self, write: WriteId) -> Result<Vec<Vec<u8>>> {
        self.select("SELECT name FROM outbox_list WHERE write = ?", [write.0])
    }
}
