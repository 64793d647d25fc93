//! Transactions through sqlx, on a pool.
//!
//! A caller can drop its future at any point, which could return a connection to the pool with a
//! transaction still open. Each pooled transaction therefore runs in its own task, which the caller
//! drives through a channel. The task returns the connection to the pool only after the transaction
//! has ended cleanly, and otherwise closes it.

use std::future::Future;
use std::time::Duration;

use sync_core::store::{Result, StoreError, Veto};
use sync_core::{Commit, SpaceId};
use tokio::sync::{mpsc, oneshot};

use crate::borrowed::{BorrowedTransaction, SharedHook};
use crate::databases::{Database, classify};
use crate::dialect::Dialect;
use crate::driver::{Connection, Driver, Pending, Purpose, Query};
use crate::rows::Rows;

pub(crate) struct Pooled<DB: Database> {
    pub pool: sqlx::Pool<DB>,
    pub hook: SharedHook<DB>,
}

type Responder<T> = oneshot::Sender<Result<T>>;

enum Call {
    Run(Vec<Query>, Responder<Vec<Rows>>),
    Review(SpaceId, Vec<Commit>, Responder<Option<Veto>>),
    Commit(Vec<Query>, Responder<()>),
}

impl<DB: Database> Driver for Pooled<DB> {
    fn dialect(&self) -> &'static Dialect {
        DB::DIALECT
    }

    /// Runs the transaction in its own task. If sqlx's `begin` future is dropped midway, the
    /// connection can return to the pool with the transaction still open.
    fn begin(&self, purpose: Purpose, timeout: Duration) -> Pending<'_, Box<dyn Connection>> {
        let ((calls, inbox), (begun, outcome)) = (mpsc::channel(1), oneshot::channel());
        let (pool, hook) = (self.pool.clone(), self.hook.clone());
        let timeout = if purpose == Purpose::Migrate { Duration::MAX } else { timeout };
        tokio::spawn(async move {
            let acquired =
                run_with_timeout(timeout, async { pool.acquire().await.map_err(classify::<DB>) })
                    .await;
            match acquired.unwrap_or_else(|| Err(create_timeout_error())) {
                Err(error) => _ = begun.send(Err(error)),
                Ok(mut connection) => {
                    if serve::<DB>(&mut connection, purpose, hook, timeout, (begun, inbox))
                        .await
                        .is_none()
                    {
                        // The connection's state is unknown and a graceful close could hang, so
                        // drop it.
                        drop(connection.detach());
                    }
                }
            }
        });
        Box::pin(async move {
            outcome.await.unwrap_or_else(|_| Err(create_timeout_error()))?;
            Ok(Box::new(Remote { calls, has_hook: self.hook.is_some() }) as _)
        })
    }
}

fn create_timeout_error() -> StoreError {
    StoreError::Transient("the database did not respond in time".into())
}

async fn run_with_timeout<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::time::timeout(timeout, work).await.ok()
}

/// Executes the calls of one transaction. Returns `None` if the connection must not be reused.
async fn serve<DB: Database>(
    connection: &mut DB::Connection,
    purpose: Purpose,
    hook: SharedHook<DB>,
    timeout: Duration,
    (begun, mut calls): (Responder<()>, mpsc::Receiver<Call>),
) -> Option<()> {
    let begin = async {
        match purpose {
            Purpose::Read => {
                BorrowedTransaction::begin(connection, Some(DB::DIALECT.begin_read), None).await
            }
            Purpose::Write => {
                BorrowedTransaction::begin(connection, Some(DB::DIALECT.begin_write), hook).await
            }
            Purpose::Migrate => BorrowedTransaction::for_migration(connection).await,
        }
    };
    let mut borrowed = match run_with_timeout(timeout, begin).await? {
        Ok(borrowed) => borrowed,
        Err(error) => return begun.send(Err(error)).ok().and(None),
    };
    _ = begun.send(Ok(()));
    while let Some(call) = calls.recv().await {
        match call {
            Call::Run(queries, responder) => {
                _ = responder.send(run_with_timeout(timeout, borrowed.run(queries)).await?)
            }
            Call::Commit(queries, responder) => {
                _ = responder.send(run_with_timeout(timeout, borrowed.commit(queries)).await?)
            }
            Call::Review(space, commits, responder) => {
                let reviewed = std::panic::AssertUnwindSafe(borrowed.review(&space, &commits));
                let reviewed =
                    run_with_timeout(timeout, futures_util::FutureExt::catch_unwind(reviewed))
                        .await?;
                _ = responder.send(reviewed.unwrap_or_else(|_| {
                    Err(StoreError::Failed("the host's hook panicked".into()))
                }));
            }
        }
    }
    // Never reuse the connection of a MySQL migration: if it was cancelled, only closing the
    // connection releases its lock.
    run_with_timeout(timeout, borrowed.end(false))
        .await?
        .ok()
        .filter(|()| purpose != Purpose::Migrate || DB::DIALECT.migration.transactional)
}

/// The caller's handle to a transaction that runs in its own task.
struct Remote {
    calls: mpsc::Sender<Call>,
    has_hook: bool,
}

impl Remote {
    async fn call<T>(&self, call: impl FnOnce(Responder<T>) -> Call) -> Result<T> {
        let (responder, response) = oneshot::channel();
        self.calls.send(call(responder)).await.map_err(|_| create_timeout_error())?;
        response.await.unwrap_or_else(|_| Err(create_timeout_error()))
    }
}

impl Connection for Remote {
    fn run(&mut self, queries: Vec<Query>) -> Pending<'_, Vec<Rows>> {
        Box::pin(self.call(|responder| Call::Run(queries, responder)))
    }

    fn commit(&mut self, queries: Vec<Query>) -> Pending<'_, ()> {
        Box::pin(self.call(|responder| Call::Commit(queries, responder)))
    }

    fn has_hook(&self) -> bool {
        self.has_hook
    }

    fn review<'a>(
        &'a mut self,
        space: &'a SpaceId,
        commits: &'a [Commit],
    ) -> Pending<'a, Option<Veto>> {
        Box::pin(self.call(|responder| Call::Review(space.clone(), commits.into(), responder)))
    }
}
