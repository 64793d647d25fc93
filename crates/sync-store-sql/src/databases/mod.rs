//! The three databases: each one's dialect, and how its client library is called.

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(feature = "sqlite")]
mod sqlite_file;

use futures_util::StreamExt;
use sqlx::error::{BoxDynError, DatabaseError};
use sqlx::{Arguments, AssertSqlSafe, Column, Row as _, SqlSafeStr, TypeInfo};
use sync_core::store::{Result, StoreError};

use crate::SqlStore;
use crate::dialect::Dialect;
use crate::driver::{Pending, Query};
use crate::rows::{Cell, Rows};
#[cfg(feature = "sqlite")]
pub(crate) use sqlite_file::SqliteFile;

/// A database that the store runs on: sqlx's `Sqlite`, `Postgres` or `MySql`.
pub trait Database: sqlx::Database + Particulars {}

impl<DB: sqlx::Database + Particulars> Database for DB {}

/// The database-specific behaviour. It is not exported, which seals [`Database`].
pub trait Particulars: sqlx::Database {
    const DIALECT: &'static Dialect;

    /// Whether `error` is a deadlock, a serialisation failure, a lock timeout or a lost connection.
    fn is_transient(error: &dyn DatabaseError) -> bool;

    fn run(connection: &mut Self::Connection, query: Query) -> Pending<'_, Rows>;
}

pub(crate) fn open(url: &str) -> Result<SqlStore> {
    match url.split_once(':') {
        #[cfg(feature = "sqlite")]
        Some(("sqlite", path)) => sqlite::open(path),
        #[cfg(feature = "postgres")]
        Some(("postgres" | "postgresql", _)) => postgres::open(url).map(SqlStore::on_pool).map_err(classify::<sqlx::Postgres>),
        #[cfg(feature = "mysql")]
        Some(("mysql", _)) => mysql::open(url).map(SqlStore::on_pool).map_err(classify::<sqlx::MySql>),
        // The error omits the URL, which may contain a password.
        _ => Err(StoreError::Failed(
            "its address must be like sqlite:FILE, postgres://HOST/NAME or mysql://HOST/NAME, with that feature built in".into(),
        )),
    }
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
fn pool_options<DB: Database>() -> sqlx::pool::PoolOptions<DB> {
    use std::time::Duration;
    // A ping before each use would cost a round trip, whereas a dead connection costs one transient
    // error.
    let options = sqlx::pool::PoolOptions::new().max_connections(16).test_before_acquire(false);
    options.acquire_timeout(Duration::from_secs(10)).idle_timeout(Duration::from_secs(60))
}

pub(crate) fn classify<DB: Database>(error: sqlx::Error) -> StoreError {
    let transient = match &error {
        // The pool retries a refused connection until it times out, and its error omits that cause.
        sqlx::Error::PoolTimedOut => {
            let cause =
                "no connection to it could be had; check that it runs at that host and port";
            return StoreError::Transient(cause.into());
        }
        sqlx::Error::Io(_) => true,
        sqlx::Error::Database(error) => DB::is_transient(&**error),
        _ => false,
    };
    if transient { StoreError::Transient(error.into()) } else { StoreError::Failed(error.into()) }
}

type Added = std::result::Result<(), BoxDynError>;

/// Runs a query on any of sqlx's databases. `add_array` binds a parameter that is an array.
async fn run<DB: Database>(
    connection: &mut DB::Connection,
    Query { sql, runs, max_bytes, .. }: Query,
    add_array: fn(&mut DB::Arguments, &Cell) -> Added,
) -> Result<Rows>
where
    for<'c> &'c mut DB::Connection: sqlx::Executor<'c, Database = DB>,
    DB::Arguments: sqlx::IntoArguments<DB>,
    usize: sqlx::ColumnIndex<DB::Row>,
    for<'a> i64: sqlx::Type<DB> + sqlx::Encode<'a, DB> + sqlx::Decode<'a, DB>,
    for<'a> Option<i64>: sqlx::Encode<'a, DB>,
    for<'a> &'a str: sqlx::Type<DB> + sqlx::Encode<'a, DB> + sqlx::Decode<'a, DB>,
    for<'a> Vec<u8>: sqlx::Type<DB> + sqlx::Encode<'a, DB> + sqlx::Decode<'a, DB>,
{
    // The SQL text comes only from this crate. All user input is bound as parameters.
    let (sql, mut read) =
        (AssertSqlSafe(std::sync::Arc::<str>::from(sql)).into_sql_str(), Rows::default());
    for cells in runs {
        let mut arguments = DB::Arguments::default();
        for cell in cells {
            let added = match cell {
                Cell::Null => arguments.add(None::<i64>),
                Cell::Integer(number) => arguments.add(number),
                Cell::Text(text) => arguments.add(text.as_str()),
                Cell::Bytes(bytes) => arguments.add(bytes),
                Cell::Array(..) => add_array(&mut arguments, &cell),
            };
            added.map_err(StoreError::Failed)?;
        }
        let mut rows = match arguments.len() {
            // Some statements cannot be prepared, and those without parameters are too rare to
            // benefit.
            0 => sqlx::raw_sql(sql.clone()).fetch(&mut *connection),
            _ => sqlx::query_with(sql.clone(), arguments).fetch(&mut *connection),
        };
        while let Some(row) = rows.next().await {
            let row = row.map_err(classify::<DB>)?;
            let cells = row.columns().iter().map(|column| {
                let (at, name) = (column.ordinal(), column.type_info().name());
                let cell = if name.contains("INT") {
                    row.try_get_unchecked::<Option<i64>, _>(at)?.map(Cell::Integer)
                } else if name == "BYTEA" || name.ends_with("BLOB") {
                    row.try_get_unchecked::<Option<Vec<u8>>, _>(at)?.map(Cell::Bytes)
                } else {
                    row.try_get_unchecked::<Option<&str>, _>(at)?
                        .map(|text| Cell::Text(text.into()))
                };
                Ok(cell.unwrap_or(Cell::Null))
            });
            if !read.push(cells.collect::<sqlx::Result<_>>().map_err(classify::<DB>)?, max_bytes) {
                return Ok(read);
            }
        }
    }
    Ok(read)
}

#[cfg(any(feature = "sqlite", feature = "mysql"))]
fn no_arrays<A>(_: &mut A, _: &Cell) -> Added {
    Err("this database has no arrays".into())
}
