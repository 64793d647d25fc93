//! PostgreSQL.

use sqlx::error::DatabaseError;
use sqlx::postgres::PgArguments;
use sqlx::{Arguments, PgConnection, PgPool, Postgres};

use super::{Added, Particulars};
use crate::dialect::{Bulk, Dialect, Migration};
use crate::driver::{Pending, Query};
use crate::rows::{Cell, Rows};
use crate::schema::Kind;

// Every statement is written for a specific index. A plan cached while a table was small is reused
// as it grows, so the planner's alternatives are disabled.
macro_rules! by_index {
    ($begin:literal) => {
        concat!(
            $begin,
            "; SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
               set_config('enable_sort', 'off', true), set_config('jit', 'off', true)"
        )
    };
}

const DIALECT: Dialect = Dialect {
    identity_type: r#"text COLLATE "C""#,
    integer_type: "bigint",
    payload_type: "bytea",
    signed: "bigint",
    table_suffix: ["", ""],
    partial_indexes: true,
    row_comparisons: true,
    on_duplicate_key: false,
    forces_indexes: false,
    bulk: Bulk::Arrays,
    begin_read: by_index!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"),
    // Limit how long a sync server that loses its connection can hold a space's lock.
    begin_write: by_index!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '2min'"),
    lock: " FOR UPDATE",
    explain: "EXPLAIN",
    migration: Migration {
        transactional: true,
        begin: "BEGIN ISOLATION LEVEL READ COMMITTED",
        // The number is "sync" in ASCII.
        lock: Some("SELECT pg_advisory_xact_lock(1937337955)::text"),
        unlock: None,
        columns: "SELECT table_name::text, column_name::text,
              (is_nullable = 'NO' AND column_default IS NULL AND is_identity = 'NO' AND is_generated = 'NEVER')::int::text,
              coalesce(collation_name IN ('C', 'POSIX'), false)::int::text
            FROM information_schema.columns WHERE table_schema = current_schema() AND table_name LIKE 'sync%'",
        indexes: "SELECT t.relname::text, CASE WHEN x.indisprimary THEN 'PRIMARY' ELSE i.relname::text END, a.attname::text
            FROM pg_index AS x JOIN pg_class AS t ON t.oid = x.indrelid JOIN pg_class AS i ON i.oid = x.indexrelid
              CROSS JOIN unnest(x.indkey) WITH ORDINALITY AS k (attnum, place)
              JOIN pg_attribute AS a ON a.attrelid = t.oid AND a.attnum = k.attnum
            WHERE t.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema()) AND t.relname LIKE 'sync%'
            ORDER BY 1, 2, k.place",
        unfit: Some(
            "SELECT 'it needs PostgreSQL 14 or later, and a database whose encoding is UTF8'
             WHERE current_setting('server_version_num')::int < 140000 OR current_setting('server_encoding') <> 'UTF8'",
        ),
        retype: Some(["ALTER COLUMN", "TYPE"]),
        adds_keys: true,
    },
};

pub(super) fn open(url: &str) -> sqlx::Result<PgPool> {
    super::pool_options().connect_lazy(url)
}

fn add_array(arguments: &mut PgArguments, array: &Cell) -> Added {
    let Cell::Array(kind, cells) = array else { return Err("it is not an array".into()) };
    let cells = cells.iter();
    match kind {
        Kind::Identity => arguments.add(Vec::from_iter(
            cells.map(|it| if let Cell::Text(it) = it { Some(it.as_str()) } else { None }),
        )),
        Kind::Integer => arguments.add(Vec::from_iter(
            cells.map(|it| if let Cell::Integer(it) = it { Some(*it) } else { None }),
        )),
        Kind::Payload => arguments.add(Vec::from_iter(
            cells.map(|it| if let Cell::Bytes(it) = it { Some(&it[..]) } else { None }),
        )),
    }
}

impl Particulars for Postgres {
    const DIALECT: &'static Dialect = &DIALECT;

    fn is_transient(error: &dyn DatabaseError) -> bool {
        // Serialisation failure, deadlock, lock timeout, too many connections, idle timeouts, and
        // shutdown or startup. Class 08 is a connection error.
        let codes =
            ["40001", "40P01", "55P03", "53300", "25P03", "57P01", "57P02", "57P03", "57P05"];
        error.code().is_some_and(|code| code.starts_with("08") || codes.contains(&&*code))
    }

    fn run(connection: &mut PgConnection, mut query: Query) -> Pending<'_, Rows> {
        let numbered =
            query.sql.split('?').enumerate().map(|(index, part)| {
                if index == 0 { part.into() } else { format!("${index}{part}") }
            });
        query.sql = numbered.collect();
        Box::pin(super::run::<Self>(connection, query, add_array))
    }
}
