//! SQLite's dialect, and SQLite on a host's sqlx pool.

use sqlx::error::DatabaseError;
use sqlx::{Sqlite, SqliteConnection};
use sync_core::store::{Result, StoreError};

use super::Particulars;
use crate::SqlStore;
use crate::dialect::{Bulk, Dialect, Migration};
use crate::driver::{Pending, Query};
use crate::rows::Rows;

pub(super) const DIALECT: Dialect = Dialect {
    identity_type: "TEXT",
    integer_type: "INTEGER",
    payload_type: "BLOB",
    signed: "INTEGER",
    table_suffix: ["", " WITHOUT ROWID"],
    partial_indexes: true,
    row_comparisons: true,
    on_duplicate_key: false,
    forces_indexes: false,
    bulk: Bulk::Repeat,
    begin_read: "BEGIN",
    begin_write: "BEGIN IMMEDIATE",
    lock: "",
    explain: "EXPLAIN QUERY PLAN",
    migration: Migration {
        transactional: true,
        begin: "BEGIN IMMEDIATE",
        lock: None,
        unlock: None,
        columns: r#"SELECT t.name, c.name,
              CAST(c."notnull" AND c.dflt_value IS NULL AS TEXT),
              CAST(NOT EXISTS (SELECT 1 FROM pragma_index_list(t.name) AS i, pragma_index_xinfo(i.name) AS x
                WHERE i."unique" AND x.name = c.name AND upper(x.coll) <> 'BINARY') AS TEXT)
            FROM sqlite_schema AS t, pragma_table_info(t.name) AS c
            WHERE t.type = 'table' AND t.name LIKE 'sync%'"#,
        indexes: r#"SELECT t.name, iif(i.origin = 'pk', 'PRIMARY', i.name), x.name
            FROM sqlite_schema AS t, pragma_index_list(t.name) AS i, pragma_index_info(i.name) AS x
            WHERE t.type = 'table' AND t.name LIKE 'sync%' ORDER BY 1, 2, x.seqno"#,
        unfit: None,
        retype: None,
        adds_keys: false,
    },
};

/// `path` is what follows `sqlite:`.
pub(super) fn open(path: &str) -> Result<SqlStore> {
    match path.strip_prefix("//").unwrap_or(path) {
        // Each connection would get its own temporary database, which is lost when it closes.
        "" | ":memory:" => {
            Err(StoreError::Failed("its address must name a file, as in sqlite:server.db".into()))
        }
        path => Ok(SqlStore::sqlite(path)),
    }
}

impl Particulars for Sqlite {
    const DIALECT: &'static Dialect = &DIALECT;

    fn is_transient(error: &dyn DatabaseError) -> bool {
        // `SQLITE_BUSY` (5) or `SQLITE_LOCKED` (6). The low byte of an extended code is the primary
        // code.
        matches!(
            error.code().and_then(|code| code.parse::<u32>().ok()).map(|code| code & 0xff),
            Some(5 | 6)
        )
    }

    fn run(connection: &mut SqliteConnection, query: Query) -> Pending<'_, Rows> {
        Box::pin(super::run::<Self>(connection, query, super::no_arrays))
    }
}
