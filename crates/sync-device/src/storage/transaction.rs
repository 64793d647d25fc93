//! An open transaction: the connection, the replica and outbox on it, and the changes to publish.
//!
//! It contains no domain logic. That is in the modules that own the tables.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use rusqlite::{Connection, OptionalExtension, Params, Row};
use sync_client::Replica;
use sync_core::{RecordKey, RecordType, SpaceId};
use sync_outbox::{Outbox, SqliteStore};

use super::replica::DeviceReplica;
use super::tables::RecordTable;
use super::{Changes, Database, TableChanges};
use crate::Result;

/// Dropping it rolls back whatever is not committed.
pub(crate) struct Tx<'a> {
    pub database: &'a Database,
    pub(super) connection: &'a Connection,
    /// To be published after the commit.
    pub changes: Changes,
    /// Whether any listener needs the list of changed records.
    pub(super) lists_records: bool,
    /// What has changed of the app's tables, if any query is being watched.
    pub(super) table_changes: Option<RefCell<TableChanges>>,
    /// False for a read within another transaction on the same connection.
    pub is_outermost: bool,
    /// The definitions that have been read so far.
    pub(super) tables: RefCell<HashMap<SpaceId, HashMap<RecordType, Rc<RecordTable>>>>,
    /// Whether `device_conflict` has any row, once that is known.
    pub(super) has_conflicts: Cell<Option<bool>>,
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        if self.is_outermost
            && !self.connection.is_autocommit()
            && let Err(error) = self.execute("ROLLBACK", [])
        {
            tracing::error!(%error, "a transaction could not be rolled back");
        }
    }
}

impl<'a> Tx<'a> {
    /// Runs the statement `begin`, unless `connection` is already in a transaction.
    pub(super) fn begin(
        database: &'a Database,
        connection: &'a Connection,
        begin: &str,
    ) -> Result<Self> {
        let tx = Self {
            database,
            connection,
            changes: Changes::default(),
            lists_records: false,
            is_outermost: connection.is_autocommit(),
            table_changes: None,
            tables: RefCell::default(),
            has_conflicts: Cell::new(None),
        };
        if tx.is_outermost {
            tx.execute(begin, [])?;
        }
        Ok(tx)
    }

    /// Ends a read, and keeps the temporary views that it made.
    pub(super) fn finish_read(self) -> Result<()> {
        if self.is_outermost {
            self.execute("COMMIT", [])?;
        }
        Ok(())
    }

    pub fn replica(&self) -> Replica<DeviceReplica<'_, 'a>> {
        Replica::new(DeviceReplica(self)).with_deferred_sweeps()
    }

    /// Changes whenever this connection or another has written.
    pub fn get_data_version(&self) -> Result<(i64, u64)> {
        let versions = self.select("PRAGMA data_version", [], |row| Ok(row.get(0)?))?;
        Ok((versions[0], self.connection.total_changes()))
    }

    pub fn outbox(&self) -> Outbox<SqliteStore<&'a Connection>> {
        Outbox::new(SqliteStore::new(self.connection), self.database.settings.clone())
            .with_unique_ids()
    }

    pub(super) fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        Ok(self.connection.prepare_cached(sql)?.execute(parameters)?)
    }

    pub(super) fn select<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read_row: impl FnMut(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.connection.prepare_cached(sql)?.query_and_then(parameters, read_row)?.collect()
    }

    pub(super) fn exists(&self, sql: &str, parameters: impl Params) -> Result<bool> {
        Ok(self.connection.prepare_cached(sql)?.exists(parameters)?)
    }

    pub fn get_setting(&self, name: &str) -> Result<Option<String>> {
        let sql = "SELECT value FROM main.device_setting WHERE name = ?";
        Ok(self.connection.prepare_cached(sql)?.query_row([name], |row| row.get(0)).optional()?)
    }

    pub fn set_setting(&self, name: &str, value: &str) -> Result<()> {
        self.execute("REPLACE INTO device_setting VALUES (?, ?)", [name, value]).map(drop)
    }

    /// Makes every watcher of a type run again, whichever of its columns it reads.
    pub(super) fn mark_table_changed(&self, space: &SpaceId, record_type: &RecordType) {
        if let Some(changes) = &self.table_changes {
            changes.borrow_mut().add_membership(space, record_type);
        }
    }

    pub(super) fn mark_changed(&mut self, space: &SpaceId, key: &RecordKey) {
        if self.lists_records {
            self.changes.records.push((space.clone(), key.clone()));
        }
    }
}

/// The parameters of `space = ? AND type = ? AND id = ?`.
pub(super) fn bind_key<'a>(space: &'a SpaceId, key: &'a RecordKey) -> [&'a str; 3] {
    [space.as_str(), key.record_type.as_str(), key.id.as_str()]
}

/// The key in a row's first two columns.
pub(super) fn read_key(row: &Row) -> Result<RecordKey> {
    Ok(RecordKey::new(row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_str()?)?)
}
