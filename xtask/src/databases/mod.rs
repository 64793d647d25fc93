//! Creates an empty test database of each kind, on a throwaway server or on one that the user specifies.

mod throwaway;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures_util::future::BoxFuture;
use sync_core::{Engine, Environment};
use sync_store_sql::SqlStore;
use sync_store_sql::sqlx::{self, AssertSqlSafe, Connection, Row};
use tempfile::TempDir;
use url::Url;

pub use throwaway::Throwaway;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Sqlite,
    Postgres,
    Mysql,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Runs `$body` with `$db` bound to the sqlx database type for `$kind`.
macro_rules! with_type {
    ($kind:expr, $db:ident => $body:expr) => {{
        use sync_store_sql::sqlx::{MySql, Postgres, Sqlite};
        match $kind {
            $crate::databases::Kind::Sqlite => {
                type $db = Sqlite;
                $body
            }
            $crate::databases::Kind::Postgres => {
                type $db = Postgres;
                $body
            }
            $crate::databases::Kind::Mysql => {
                type $db = MySql;
                $body
            }
        }
    }};
}
pub(crate) use with_type;

/// Runs plain SQL on any of the three databases, as a host would.
pub trait Sql: sync_store_sql::Database {
    /// Runs `sql` and returns the first column of each row, which must be a 64-bit integer.
    fn sql(connection: &mut Self::Connection, sql: String)
    -> BoxFuture<'_, sqlx::Result<Vec<i64>>>;
}

macro_rules! impl_sql {
    ($($db:ty),*) => {$(
        impl Sql for $db {
            fn sql(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<Vec<i64>>> {
                let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection);
                Box::pin(async { rows.await?.iter().map(|row| row.try_get(0)).collect() })
            }
        }
    )*};
}

impl_sql!(sqlx::Sqlite, sqlx::Postgres, sqlx::MySql);

async fn sql(kind: Kind, url: &Url, sql: &str) -> sqlx::Result<Vec<i64>> {
    with_type!(kind, Db => {
        let mut connection = <Db as sqlx::Database>::Connection::connect(url.as_str()).await?;
        let rows = Db::sql(&mut connection, sql.into()).await?;
        connection.close().await.map(|()| rows)
    })
}

/// Servers to use instead of throwaway ones. A scratch database is made on each, and dropped.
#[derive(clap::Args, Default)]
pub struct Servers {
    /// A PostgreSQL server on loopback, whose user may create databases
    #[arg(long, value_name = "URL", env = "XTASK_POSTGRES")]
    postgres: Option<Url>,
    /// A MySQL server on loopback, whose user may create databases
    #[arg(long, value_name = "URL", env = "XTASK_MYSQL")]
    mysql: Option<Url>,
    /// The data directory, if it is not the temporary directory.
    #[arg(skip)]
    disk: Option<PathBuf>,
}

/// Which databases to run on.
#[derive(clap::Args, Default)]
pub struct Choice {
    /// The databases [default: all]
    #[arg(value_enum)]
    pub kinds: Vec<Kind>,

    #[command(flatten)]
    pub servers: Servers,
}

impl Choice {
    pub fn kinds(&self) -> &[Kind] {
        if self.kinds.is_empty() { Kind::value_variants() } else { &self.kinds }
    }
}

pub struct Database {
    pub kind: Kind,
    pub url: Url,
    /// The URL used to create and drop this database.
    admin: Url,
    pub server: Option<Throwaway>,
    _folder: TempDir,
}

impl Servers {
    /// Uses throwaway servers that keep their data in `disk`.
    pub fn on(disk: PathBuf) -> Self {
        Self { disk: Some(disk), ..Self::default() }
    }

    pub async fn database(&self, kind: Kind) -> Result<Database> {
        let directory = tempfile::tempdir_in(self.disk.clone().unwrap_or_else(std::env::temp_dir))?;
        let given = match kind {
            Kind::Sqlite => {
                Some(format!("sqlite://{}/server.db", directory.path().display()).parse()?)
            }
            Kind::Postgres => self.postgres.clone(),
            Kind::Mysql => self.mysql.clone(),
        };
        let server = match given {
            Some(_) => None,
            None => {
                Some(Throwaway::start(kind, self.disk.as_deref()).await.with_context(|| {
                    format!("cannot start {kind}; ci/install installs it, or give --{kind} URL")
                })?)
            }
        };
        let admin = given.or(server.as_ref().map(Throwaway::url)).context("it has an address")?;
        let mut url = admin.clone();
        if kind != Kind::Sqlite {
            url.set_path(&format!("sync_test_{:08x}", fastrand::u32(..)));
        }
        let database = Database { kind, url, admin, server, _folder: directory };
        database.recreate().await.map(|()| database)
    }
}

impl Database {
    pub async fn sql(&self, statements: &str) -> Result<Vec<i64>> {
        sql(self.kind, &self.url, statements).await.with_context(|| format!("in {statements}"))
    }

    /// Drops and recreates the database, leaving it with no tables.
    pub async fn recreate(&self) -> Result<()> {
        self.drop_it().await?;
        match self.kind {
            Kind::Sqlite => std::fs::write(self.url.path(), "")?,
            _ => {
                _ = sql(
                    self.kind,
                    &self.admin,
                    &format!("CREATE DATABASE {}", &self.url.path()[1..]),
                )
                .await?
            }
        }
        Ok(())
    }

    async fn drop_it(&self) -> Result<()> {
        if self.kind == Kind::Sqlite {
            ["", "-wal", "-shm"].iter().for_each(|suffix| {
                _ = std::fs::remove_file(format!("{}{suffix}", self.url.path()))
            });
            return Ok(());
        }
        let force = if self.kind == Kind::Postgres { " WITH (FORCE)" } else { "" };
        Ok(sql(
            self.kind,
            &self.admin,
            &format!("DROP DATABASE IF EXISTS {}{force}", &self.url.path()[1..]),
        )
        .await
        .map(drop)?)
    }

    pub async fn remove(self) -> Result<()> {
        self.drop_it().await
    }

    pub fn store(&self) -> Result<SqlStore> {
        Ok(SqlStore::open(self.url.as_str())?)
    }

    /// Returns a migrated store whose tables are empty.
    pub async fn empty_store(&self) -> Result<SqlStore> {
        let store = self.store()?;
        store.migrate().await?;
        let tables =
            ["space", "stream", "record", "commit", "conflict", "field", "pruned_id", "setting"];
        self.sql(&String::from_iter(tables.map(|table| format!("DELETE FROM sync_{table};"))))
            .await?;
        Ok(store)
    }

    pub async fn empty_engine(&self) -> Result<Engine<SqlStore>> {
        Ok(Engine::new(self.empty_store().await?, Environment::seeded(fastrand::u64(..))))
    }
}
