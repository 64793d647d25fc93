//! Hooks, which update a host's own tables in the same transaction as the sync tables.
//!
//! If a write violates one of the host's constraints, failing its batch would make the devices
//! retry forever. The hook therefore runs in a savepoint, and after a violation a binary search
//! over prefixes of the batch finds the commit to veto. The hook's changes are kept only if it
//! accepts the whole batch.

use std::future::Future;
use std::pin::Pin;

use sqlx::Connection as _;
use sqlx::error::ErrorKind;
use sync_core::store::Veto;
use sync_core::{Commit, Reason, Refusal, SpaceId};

use crate::Database;

/// Host code that runs in the store's write transaction, just before it commits.
pub trait Hook<DB: Database>: Send + Sync + 'static {
    /// Receives the commits that are about to change records, in order, from any writer.
    ///
    /// To reject a commit, return a [`Veto`]. The hook's changes on `connection` are then rolled
    /// back, the batch is evaluated again with that write rejected, and the hook is called again. A
    /// constraint violation is treated as a veto of the commit that causes it. Any other error
    /// fails the whole batch, which devices retry.
    fn before_commit(
        &self,
        connection: &mut DB::Connection,
        space: &SpaceId,
        commits: &[Commit],
    ) -> impl Future<Output = sqlx::Result<Option<Veto>>> + Send;
}

type Reviewed = sqlx::Result<Option<Veto>>;

/// A dyn-compatible form of [`Hook`].
pub(crate) trait DynHook<DB: Database>: Send + Sync {
    fn call<'a>(
        &'a self,
        connection: &'a mut DB::Connection,
        space: &'a SpaceId,
        commits: &'a [Commit],
    ) -> Pin<Box<dyn Future<Output = Reviewed> + Send + 'a>>;
}

impl<DB: Database, H: Hook<DB>> DynHook<DB> for H {
    fn call<'a>(
        &'a self,
        connection: &'a mut DB::Connection,
        space: &'a SpaceId,
        commits: &'a [Commit],
    ) -> Pin<Box<dyn Future<Output = Reviewed> + Send + 'a>> {
        Box::pin(self.before_commit(connection, space, commits))
    }
}

fn breaks_a_constraint(reviewed: &Reviewed) -> bool {
    let Err(sqlx::Error::Database(error)) = reviewed else { return false };
    // SQLSTATE class 22 is a data exception, such as a value that is too long for its column.
    error.kind() != ErrorKind::Other
        || error.code().is_some_and(|code| code.len() == 5 && code.starts_with("22"))
}

/// Runs the hook in a savepoint, which is kept only if the hook accepts all `commits` and `keep` is
/// true.
async fn attempt<DB: Database>(
    hook: &dyn DynHook<DB>,
    connection: &mut DB::Connection,
    (space, commits): (&SpaceId, &[Commit]),
    keep: bool,
) -> Reviewed {
    let mut savepoint = connection.begin().await?;
    let reviewed = hook.call(&mut savepoint, space, commits).await;
    match &reviewed {
        Ok(None) if keep => savepoint.commit().await?,
        // The transaction fails anyway, and an error from the rollback would hide the cause.
        Err(_) if !breaks_a_constraint(&reviewed) => {}
        _ => savepoint.rollback().await?,
    }
    reviewed
}

pub(crate) async fn review<DB: Database>(
    hook: &dyn DynHook<DB>,
    connection: &mut DB::Connection,
    space: &SpaceId,
    commits: &[Commit],
) -> Reviewed {
    let reviewed = attempt(hook, connection, (space, commits), true).await;
    if !breaks_a_constraint(&reviewed) {
        return reviewed;
    }
    // Failing the batch would block its streams forever, so bisect to find the offending commit.
    let (mut passes, mut fails) = (0, commits.len());
    while fails - passes > 1 {
        let middle = passes.midpoint(fails);
        match attempt(hook, connection, (space, &commits[..middle]), false).await {
            reviewed if breaks_a_constraint(&reviewed) => fails = middle,
            Ok(None) => passes = middle,
            other => return other,
        }
    }
    // Use a fixed message: the database's may quote rows that the writer must not see.
    let refusal =
        Refusal::new(Reason::Vetoed, None, "it breaks a constraint of the server's own tables");
    Ok(commits.get(passes).map(|commit| Veto { sequence: commit.receipt.sequence, refusal }))
}
