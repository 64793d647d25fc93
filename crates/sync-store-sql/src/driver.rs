//! The interface between the database-independent store and each client library.

use std::any::Any;
use std::future::Future;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use sync_core::store::{Result, StoreError, Veto};
use sync_core::{Commit, SpaceId};

use crate::dialect::Dialect;
use crate::rows::{Cell, Rows};

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// A statement, with `?` for each parameter.
pub struct Query {
    pub sql: String,
    /// The parameter sets. The statement runs once for each, and the resulting rows are
    /// concatenated.
    pub runs: Vec<Vec<Cell>>,
    /// Reading stops once the rows' payloads total this many bytes.
    pub max_bytes: usize,
    /// An upper bound on the number of rows that the query reads, if known.
    pub reach: Option<usize>,
}

impl Query {
    pub fn new(sql: impl Into<String>, parameters: impl IntoIterator<Item = Cell>) -> Self {
        Self::repeated(sql, vec![parameters.into_iter().collect()])
    }

    pub fn repeated(sql: impl Into<String>, runs: Vec<Vec<Cell>>) -> Self {
        Self { sql: sql.into(), runs, max_bytes: usize::MAX, reach: None }
    }

    pub fn reaching(self, rows: usize) -> Self {
        Self { reach: Some(rows), ..self }
    }

    pub fn within(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }
}

/// What a transaction is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Read,
    Write,
    /// A schema migration: it writes, and has no timeout.
    Migrate,
}

/// A pool of connections to one database.
pub(crate) trait Driver: Any + Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    /// Begins a transaction. `timeout` applies to each call on the returned connection.
    fn begin(&self, purpose: Purpose, timeout: Duration) -> Pending<'_, Box<dyn Connection>>;

    fn backup(&self, _to: PathBuf) -> Pending<'_, ()> {
        let error =
            "only a SQLite file can be backed up this way; use the database's own tools, or export";
        Box::pin(async { Err(StoreError::Failed(error.into())) })
    }
}

/// An open transaction. Dropping it, or one of its futures, rolls it back.
pub(crate) trait Connection: Send {
    /// Runs the queries in order, up to the first that fails.
    fn run(&mut self, queries: Vec<Query>) -> Pending<'_, Vec<Rows>>;

    /// Runs the queries, and commits.
    fn commit(&mut self, queries: Vec<Query>) -> Pending<'_, ()>;

    fn has_hook(&self) -> bool {
        false
    }

    fn review<'a>(
        &'a mut self,
        _space: &'a SpaceId,
        _commits: &'a [Commit],
    ) -> Pending<'a, Option<Veto>> {
        Box::pin(async { Ok(None) })
    }
}

impl dyn Connection + '_ {
    pub async fn fetch(&mut self, query: Query) -> Result<Rows> {
        Ok(self.run(vec![query]).await?.pop().unwrap_or_default())
    }
}

pub(crate) fn ended() -> StoreError {
    StoreError::Failed("the transaction has ended".into())
}
