//! MySQL.

use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};
use sqlx::{Executor, MySql, MySqlConnection, MySqlPool};

use super::Particulars;
use crate::dialect::{Bulk, Dialect, Migration};
use crate::driver::{Pending, Query};
use crate::rows::Rows;

const DIALECT: Dialect = Dialect {
    // The default collation ignores case and accents, and `utf8mb4_bin` ignores trailing spaces.
    identity_type: "VARCHAR(150) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin",
    integer_type: "BIGINT",
    payload_type: "LONGBLOB",
    signed: "SIGNED",
    table_suffix: [" ENGINE = InnoDB ROW_FORMAT = DYNAMIC"; 2],
    partial_indexes: false,
    row_comparisons: false,
    on_duplicate_key: true,
    forces_indexes: true,
    bulk: Bulk::Lists,
    begin_read: "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION READ ONLY",
    // The default level takes gap locks, which deadlock unrelated spaces.
    begin_write: "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION",
    lock: " FOR UPDATE",
    explain: "EXPLAIN FORMAT = TREE",
    migration: Migration {
        transactional: false,
        begin: "",
        lock: Some("SELECT CAST(GET_LOCK(MD5(CONCAT('sync.', DATABASE())), -1) AS CHAR)"),
        unlock: Some("DO RELEASE_LOCK(MD5(CONCAT('sync.', DATABASE())))"),
        columns: "SELECT table_name, column_name,
              IF(is_nullable = 'NO' AND column_default IS NULL AND extra = '', '1', '0'),
              IF(collation_name = 'utf8mb4_0900_bin' OR data_type = 'varbinary', '1', '0')
            FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name LIKE 'sync%'",
        indexes: "SELECT table_name, index_name, column_name FROM information_schema.statistics
            WHERE table_schema = DATABASE() AND table_name LIKE 'sync%' AND column_name IS NOT NULL
            ORDER BY 1, 2, seq_in_index",
        unfit: Some(
            "SELECT 'it needs MySQL 8.0.17 or later, and an address that names a database' FROM DUAL
             WHERE DATABASE() IS NULL OR VERSION() LIKE '%MariaDB%'
               OR NOT EXISTS (SELECT 1 FROM information_schema.collations WHERE collation_name = 'utf8mb4_0900_bin')",
        ),
        retype: Some(["MODIFY COLUMN", ""]),
        adds_keys: true,
    },
};

pub(super) fn open(url: &str) -> sqlx::Result<MySqlPool> {
    // Limit how long a sync server that loses its connection can hold a space's lock.
    let options = super::pool_options::<MySql>().after_connect(|connection, _| {
        Box::pin(async { connection.execute("SET wait_timeout = 120").await.map(drop) })
    });
    Ok(options.connect_lazy_with(url.parse::<MySqlConnectOptions>()?.statement_cache_capacity(256)))
}

impl Particulars for MySql {
    const DIALECT: &'static Dialect = &DIALECT;

    fn is_transient(error: &dyn DatabaseError) -> bool {
        // In order: too many connections, shutdown, lock timeout, deadlock, session killed, idle
        // timeout.
        let numbers = [1040, 1053, 1205, 1213, 3169, 4031];
        error
            .as_error()
            .downcast_ref::<MySqlDatabaseError>()
            .is_some_and(|error| numbers.contains(&error.number()))
    }

    fn run(connection: &mut MySqlConnection, query: Query) -> Pending<'_, Rows> {
        Box::pin(super::run::<Self>(connection, query, super::no_arrays))
    }
}
