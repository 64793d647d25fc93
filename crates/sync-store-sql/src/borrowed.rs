//! A transaction through sqlx on a connection that the host or the pool owns.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, Connection as _};
use sync_core::store::{Result, Veto};
use sync_core::{Commit, SpaceId};

use crate::databases::{Database, classify};
use crate::driver::{Connection, Pending, Query, ended};
use crate::hook::{self, DynHook};
use crate::rows::Rows;

pub(crate) type SharedHook<DB> = Option<Arc<dyn DynHook<DB>>>;

/// A transaction or savepoint on a borrowed connection.
pub(crate) struct BorrowedTransaction<'c, DB: Database> {
    state: State<'c, DB>,
    hook: SharedHook<DB>,
}

enum State<'c, DB: Database> {
    Open(sqlx::Transaction<'c, DB>),
    /// No transaction is open, because the database's DDL statements would commit it implicitly.
    Bare(&'c mut DB::Connection),
    Ended,
}

impl<'c, DB: Database> BorrowedTransaction<'c, DB> {
    /// Begins a transaction with `statement`. Without one, begins a default transaction, or a
    /// savepoint if a transaction is already open.
    pub async fn begin(
        connection: &'c mut DB::Connection,
        statement: Option<&'static str>,
        hook: SharedHook<DB>,
    ) -> Result<Self> {
        let transaction = match statement {
            Some(statement) => connection.begin_with(AssertSqlSafe(statement)).await,
            None => connection.begin().await,
        };
        Ok(Self { state: State::Open(transaction.map_err(classify::<DB>)?), hook })
    }

    pub async fn for_migration(connection: &'c mut DB::Connection) -> Result<Self> {
        match DB::DIALECT.migration.transactional {
            true => {
                let statement =
                    (!connection.is_in_transaction()).then_some(DB::DIALECT.migration.begin);
                Self::begin(connection, statement, None).await
            }
            false => Ok(Self { state: State::Bare(connection), hook: None }),
        }
    }

    fn connection(&mut self) -> Result<&mut DB::Connection> {
        match &mut self.state {
            State::Open(transaction) => Ok(transaction),
            State::Bare(connection) => Ok(connection),
            State::Ended => Err(ended()),
        }
    }

    pub async fn end(&mut self, commit: bool) -> Result<()> {
        let ended = match std::mem::replace(&mut self.state, State::Ended) {
            State::Open(transaction) if commit => transaction.commit().await,
            State::Open(transaction) => transaction.rollback().await,
            _ => Ok(()),
        };
        ended.map_err(classify::<DB>)
    }
}

impl<DB: Database> Connection for BorrowedTransaction<'_, DB> {
    fn run(&mut self, queries: Vec<Query>) -> Pending<'_, Vec<Rows>> {
        Box::pin(async move {
            let mut results = Vec::with_capacity(queries.len());
            for query in queries {
                results.push(DB::run(self.connection()?, query).await?);
            }
            Ok(results)
        })
    }

    fn commit(&mut self, queries: Vec<Query>) -> Pending<'_, ()> {
        Box::pin(async move {
            self.run(queries).await?;
            self.end(true).await
        })
    }

    fn has_hook(&self) -> bool {
        self.hook.is_some()
    }

    fn review<'a>(
        &'a mut self,
        space: &'a SpaceId,
        commits: &'a [Commit],
    ) -> Pending<'a, Option<Veto>> {
        Box::pin(async move {
            let Some(hook) = self.hook.clone() else { return Ok(None) };
            hook::review(&*hook, self.connection()?, space, commits).await.map_err(classify::<DB>)
        })
    }
}
