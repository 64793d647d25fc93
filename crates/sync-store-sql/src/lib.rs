#![doc = include_str!("../README.md")]

mod borrowed;
mod databases;
mod dialect;
mod driver;
mod hook;
mod migrate;
mod pooled;
mod rows;
mod schema;
mod transaction;

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub use sqlx;
use sync_core::store::{Access, Head, Probe, Result, Store, StoreError};
use sync_core::{SpaceId, ValueHash, codec};

use borrowed::BorrowedTransaction;
pub use databases::Database;
use dialect::Taken;
use driver::{Driver, Purpose, Query};
pub use hook::Hook;
use pooled::Pooled;
use rows::{Cell, Row, text};
pub use transaction::SqlTransaction;

/// A store on a SQL database, in tables whose names begin with `sync_`. Clones share connections.
///
/// It needs a tokio runtime, and connects when it is first used.
#[derive(Clone)]
pub struct SqlStore {
    driver: Arc<dyn Driver>,
    timeout: Duration,
    /// The average size of recently read rows, used to choose how many rows to request at once.
    row_bytes: Arc<AtomicUsize>,
}

/// The row counts and payload size of a space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// Live records.
    pub records: u64,
    /// Deleted records.
    pub tombstones: u64,
    /// Streams: one for each user and device that has pushed.
    pub streams: u64,
    /// The total payload size of the space's records, commits and closed conflicts, in bytes.
    pub bytes: u64,
}

impl SqlStore {
    fn new(driver: impl Driver) -> Self {
        Self {
            driver: Arc::new(driver),
            timeout: Duration::from_secs(30),
            row_bytes: Arc::new(512.into()),
        }
    }

    /// Creates a store for `sqlite:PATH`, `postgres://…` or `mysql://…`, with its own connection
    /// pool.
    pub fn open(url: &str) -> Result<Self> {
        databases::open(url)
    }

    /// Creates a store in the SQLite file at `path`. A missing file is created on first use.
    #[cfg(feature = "sqlite")]
    pub fn sqlite(path: impl Into<std::path::PathBuf>) -> Self {
        Self::new(databases::SqliteFile::new(path.into()))
    }

    /// Creates a store on the host's `pool`. Durability depends on the settings of its connections.
    pub fn on_pool<DB: Database>(pool: sqlx::Pool<DB>) -> Self {
        Self::new(Pooled { pool, hook: None })
    }

    /// Like [`on_pool`](Self::on_pool), with a `hook` that reviews every change before it commits.
    pub fn on_pool_with_hook<DB: Database>(pool: sqlx::Pool<DB>, hook: impl Hook<DB>) -> Self {
        Self::new(Pooled { pool, hook: Some(Arc::new(hook)) })
    }

    /// Sets the timeout for each step of a transaction on a sqlx pool, including lock waits. On
    /// timeout, the connection is dropped and the error is transient. Default: 30 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Locks `space` within the transaction `host`, for
    /// [`Engine::write_in`](sync_core::Engine::write_in) or
    /// [`push_in`](sync_core::Engine::push_in). Their writes go into a savepoint, and commit or
    /// roll back with `host`.
    ///
    /// After a [transient](StoreError::Transient) error, repeat the whole host transaction.
    pub async fn begin_within<'t, DB: Database>(
        &self,
        host: &'t mut sqlx::Transaction<'_, DB>,
        space: &SpaceId,
    ) -> Result<SqlTransaction<'t>> {
        let hook = (&*self.driver as &dyn Any)
            .downcast_ref::<Pooled<DB>>()
            .and_then(|pooled| pooled.hook.clone());
        let connection = BorrowedTransaction::<DB>::begin(host, None, hook).await?;
        SqlTransaction::within_host(self, Box::new(connection), DB::DIALECT, space).await
    }

    /// Creates or repairs the tables, and returns the statements that it ran. It never drops data.
    /// If a table cannot be repaired, the error names it.
    pub async fn migrate(&self) -> Result<Vec<String>> {
        self.run_migration(true).await
    }

    /// The statements that [`migrate`](Self::migrate) would run. It changes nothing.
    pub async fn plan_migration(&self) -> Result<Vec<String>> {
        self.run_migration(false).await
    }

    async fn run_migration(&self, apply: bool) -> Result<Vec<String>> {
        let connection = self.driver.begin(Purpose::Migrate, self.timeout).await?;
        migrate::run(connection, self.driver.dialect(), apply).await
    }

    /// Like [`migrate`](Self::migrate), on the host's `connection`, for example within the host's
    /// own migration.
    pub async fn migrate_on<DB: Database>(connection: &mut DB::Connection) -> Result<Vec<String>> {
        migrate::run(
            Box::new(BorrowedTransaction::<DB>::for_migration(connection).await?),
            DB::DIALECT,
            true,
        )
        .await
    }

    /// Returns the statements that create the tables in an empty database, in this store's dialect.
    pub fn schema(&self) -> Vec<String> {
        migrate::from_nothing(self.driver.dialect())
    }

    /// Returns the sizes of `space`. It scans all of the space's rows, with no timeout.
    pub async fn sizes(&self, space: &SpaceId) -> Result<Sizes> {
        let dialect = self.driver.dialect();
        let figure = |what: &str, from: &str| {
            let sql = format!(
                "SELECT CAST(coalesce({what}, 0) AS {}) FROM {from} space = ?",
                dialect.signed
            );
            Query::new(sql, [text(space)])
        };
        let counts = [
            "sync_record WHERE deleted = 0 AND",
            "sync_record WHERE deleted = 1 AND",
            "sync_stream WHERE",
        ];
        let sums = ["sync_record WHERE", "sync_commit WHERE", "sync_conflict WHERE"];
        let queries = [
            counts.map(|from| figure("count(*)", from)),
            sums.map(|from| figure("sum(length(payload))", from)),
        ];
        let mut connection = self.driver.begin(Purpose::Read, Duration::MAX).await?;
        let results = connection.run(queries.into_iter().flatten().collect()).await?;
        let figures = results
            .into_iter()
            .flat_map(|rows| rows.iter(Row::number))
            .collect::<Result<Vec<_>>>()?;
        match figures[..] {
            [records, tombstones, streams, ref bytes @ ..] => {
                Ok(Sizes { records, tombstones, streams, bytes: bytes.iter().sum() })
            }
            _ => Err(StoreError::Failed("a count is missing".into())),
        }
    }

    /// The database's plan for reading a page of an indexed view, from the start or after a key.
    #[doc(hidden)]
    pub async fn explain_indexed_page(
        &self,
        space: &SpaceId,
        after: Option<sync_core::RecordKey>,
    ) -> Result<String> {
        let record_type = after.as_ref().map(|key| key.record_type.clone());
        let probe = Probe { hashes: vec![ValueHash(0)], record_type, after, limit: 100 };
        self.begin(space, Access::Read).await?.explain(&probe).await
    }

    /// Writes a consistent copy of a store that was opened on a SQLite file, while it is in use.
    /// `to` must be missing or empty.
    pub async fn backup(&self, to: &std::path::Path) -> Result<()> {
        self.driver.backup(to.into()).await
    }
}

impl Store for SqlStore {
    type Transaction = SqlTransaction<'static>;

    async fn begin(&self, space: &SpaceId, access: Access) -> Result<Self::Transaction> {
        SqlTransaction::begin(self, space, access).await
    }

    async fn heads(&self, spaces: &[SpaceId]) -> Result<Vec<Head>> {
        let query = |spaces: &[SpaceId]| {
            // Pad the list to a power of two, to limit the number of distinct prepared statements.
            let count = spaces.len().next_power_of_two();
            let list = vec!["?"; count].join(", ");
            let sql = format!("SELECT space, payload FROM sync_space WHERE space IN ({list})");
            Query::new(sql, spaces.iter().cycle().take(count).map(text))
        };
        let mut connection = self.driver.begin(Purpose::Read, self.timeout).await?;
        let mut heads = HashMap::<SpaceId, Head>::new();
        for rows in connection.run(spaces.chunks(512).map(query).collect()).await? {
            heads.extend(rows.decode(|row| Ok((row.id()?, codec::decode_head(&row.bytes()?)?)))?);
        }
        Ok(spaces.iter().map(|space| heads.get(space).cloned().unwrap_or_default()).collect())
    }

    async fn spaces(&self) -> Result<Vec<SpaceId>> {
        let mut connection = self.driver.begin(Purpose::Read, self.timeout).await?;
        let rows = connection
            .fetch(Query::new("SELECT space, payload FROM sync_space ORDER BY space", []))
            .await?;
        // A space has a row from the first time that it is locked, even if nothing is written.
        let is_unwritten = |payload: Vec<u8>| {
            codec::decode_head(&payload).is_ok_and(|head| head == Head::default())
        };
        let spaces = rows.decode(|row| Ok((row.id()?, !is_unwritten(row.bytes()?))))?;
        Ok(spaces.into_iter().filter_map(|(space, written)| written.then_some(space)).collect())
    }

    async fn read_settings(&self) -> Result<BTreeMap<String, String>> {
        let mut connection = self.driver.begin(Purpose::Read, self.timeout).await?;
        let rows =
            connection.fetch(Query::new("SELECT name, payload FROM sync_setting", [])).await?;
        rows.iter(|row| Ok((row.text()?, row.text()?))).collect()
    }

    async fn write_setting(&self, name: &str, value: &str) -> Result<()> {
        let row = vec![text(&name), Cell::Bytes(value.into())];
        let insert = self.driver.dialect().insert(&schema::SETTING, Taken::Replace, vec![row]);
        self.driver.begin(Purpose::Write, self.timeout).await?.commit(insert).await
    }
}
