//! What a sync reads from the database and writes to it. Each function is one transaction.

use sync_client::{ReplicaError, ReplicaState, ViewState};
use sync_core::{MAX_MARKS, Mark, Position, SpaceId};
use sync_outbox::{AttemptId, Batch, BatchLimit, Entry, Event, Report, WriteId};

use super::pages::{FetchedPull, Queries};
use super::{Database, Tx, sweeping};
use super::{effects, lost_writes, orphans, pages};
use crate::{Error, Result};

/// What there is to sync in one space.
pub(crate) struct SpaceWork {
    pub space: SpaceId,
    pub has_writes: bool,
    pub is_sweeping: bool,
    pub views: Vec<ViewState>,
}

/// The history that this device has seen, as a request reports it to the server.
#[derive(Default)]
pub(crate) struct History {
    pub marks: Vec<Mark>,
    /// The stream's position that the server has acknowledged.
    pub acknowledged: Position,
}

/// The first writes of a queue, with their assigned positions.
pub(crate) struct Dispatched {
    pub batch: Option<Batch>,
    /// Whether there is no batch because the first write needs a name from another space.
    pub is_blocked: bool,
    pub history: History,
    pub events: Vec<Event>,
}

/// What the response to a push means for each of its writes.
pub(crate) struct PushOutcome {
    pub reports: Vec<(AttemptId, Report)>,
    /// The marks that the request sent, which `mark` replaces.
    pub sent_marks: Vec<Mark>,
    pub mark: Option<Mark>,
    /// The position of the server's stream before the request, if the response shows it.
    pub position: Option<Position>,
}

/// The result of [`advance_push`].
pub(crate) struct PushAdvance {
    /// The next batch, with the marks that its request must send.
    pub next: Option<(Batch, Vec<Mark>)>,
    pub events: Vec<Event>,
}

/// The result of [`store_pull`].
pub(crate) enum PullStorage {
    Stored {
        events: Vec<Event>,
        has_new_writes: bool,
        is_sweeping: bool,
    },
    /// The pages show that the server has lost history. Nothing was stored.
    Diverged,
    /// The views have changed since the request. Nothing was stored.
    Outdated,
}

pub(crate) fn list_spaces(database: &Database) -> Result<Vec<SpaceWork>> {
    database.read(|tx| {
        let (with_writes, replica) = (tx.outbox().spaces()?, tx.replica());
        let spaces = std::collections::BTreeSet::from_iter(
            [with_writes.clone(), replica.state().spaces()?].concat(),
        );
        let describe = |space: SpaceId| {
            let has_writes = with_writes.binary_search(&space).is_ok();
            Ok(SpaceWork {
                views: replica.views(&space)?,
                has_writes,
                is_sweeping: sweeping::is_sweeping(tx, &space)?,
                space,
            })
        };
        spaces.into_iter().map(describe).collect()
    })
}

pub(crate) fn list_views(database: &Database, space: &SpaceId) -> Result<Vec<ViewState>> {
    database.read(|tx| Ok(tx.replica().views(space)?))
}

pub(crate) fn get_entry(database: &Database, write: WriteId) -> Result<Option<Entry>> {
    database.read(|tx| Ok(tx.outbox().entry(write)?))
}

pub(crate) fn get_history(database: &Database, space: &SpaceId) -> Result<History> {
    database.read(|tx| read_history(tx, space))
}

fn read_history(tx: &Tx, space: &SpaceId) -> Result<History> {
    let marks = tx.replica().state().space(space)?.marks;
    Ok(History { marks, acknowledged: lost_writes::get_acknowledged_position(tx, space)? })
}

/// Returns whether there is more to do.
pub(crate) fn take_sweep_step(database: &Database, space: &SpaceId) -> Result<bool> {
    database.write(|tx| sweeping::take_sweep_step(tx, space))
}

pub(crate) fn get_queries(database: &Database, space: &SpaceId) -> Result<Queries> {
    database.read(|tx| pages::build_queries(tx, space))
}

pub(crate) fn dispatch_batch(
    database: &Database,
    space: &SpaceId,
    mut limit: BatchLimit,
) -> Result<Dispatched> {
    database.write(|tx| {
        // A new process must not start with the batch size that failed in the previous process.
        let first = tx.outbox().waiting(space, WriteId::default(), 1)?.pop();
        limit.bytes =
            limit.bytes.checked_shr(first.map_or(0, |entry| entry.unanswered)).unwrap_or(0);
        let (batch, effects) = tx.outbox().head(space, limit)?;
        effects::apply_effects(tx, effects)?;
        let is_blocked = batch.is_none() && tx.outbox().awaited(space)?.is_some();
        Ok(Dispatched {
            batch,
            is_blocked,
            history: read_history(tx, space)?,
            events: tx.changes.events.clone(),
        })
    })
}

/// Stores `outcome`, and dispatches the writes behind `prefetch_after`, which is in flight.
pub(crate) fn advance_push(
    database: &Database,
    space: &SpaceId,
    outcome: Option<PushOutcome>,
    prefetch_after: Option<(AttemptId, BatchLimit)>,
) -> Result<PushAdvance> {
    database.write(|tx| {
        if let Some(outcome) = outcome {
            store_push_outcome(tx, space, outcome)?;
        }
        let mut next = None;
        if let Some((last, limit)) = prefetch_after {
            let marks = tx.replica().state().space(space)?.marks;
            // The response in flight will add a mark.
            if marks.len() < MAX_MARKS {
                let (batch, effects) = tx.outbox().extend(space, last, limit)?;
                effects::apply_effects(tx, effects)?;
                next = batch.map(|batch| (batch, marks));
            }
        }
        Ok(PushAdvance { next, events: tx.changes.events.clone() })
    })
}

fn store_push_outcome(tx: &mut Tx, space: &SpaceId, outcome: PushOutcome) -> Result<()> {
    let PushOutcome { reports, sent_marks, mark, position } = outcome;
    if let Some(mark) = mark {
        tx.replica().note(space, &sent_marks, mark)?;
    }
    tx.outbox().record_time(tx.database.time.now())?;
    let used_before = tx.outbox().get_used_position(space)?;
    let effects = tx.outbox().report(space, reports)?;
    if let Some(position) = position {
        // The outbox ignores a response to a write that has left it meanwhile.
        let used = tx.outbox().get_used_position(space)?;
        lost_writes::verify_position(tx, space, position, used != used_before || used <= position)?;
    }
    lost_writes::record_used_positions(tx, space, used_before, &effects.delivered)?;
    effects::apply_effects(tx, effects)?;
    orphans::compare_orphans(tx, space)
}

pub(crate) fn store_pull(
    database: &Database,
    space: &SpaceId,
    fetched: FetchedPull,
) -> Result<PullStorage> {
    // `None` represents a diverged history, and rolls the transaction back as any error does.
    let stored = database.write(|tx| match pages::store_pages(tx, space, fetched)? {
        true => Err(None),
        false => Ok(PullStorage::Stored {
            events: tx.changes.events.clone(),
            has_new_writes: tx.changes.wakes_sync,
            is_sweeping: sweeping::is_sweeping(tx, space)?,
        }),
    });
    match stored {
        Ok(stored) => Ok(stored),
        Err(None) => Ok(PullStorage::Diverged),
        Err(Some(Error::Replica(
            ReplicaError::OutOfOrder(_) | ReplicaError::WrongView(_) | ReplicaError::UnknownView(_),
        ))) => Ok(PullStorage::Outdated),
        Err(Some(error)) => Err(error),
    }
}

/// Handles a restore: the server has lost commits that this device has seen.
pub(crate) fn handle_restore(database: &Database, space: &SpaceId) -> Result<Vec<Event>> {
    database.write(|tx| orphans::forget_history(tx, space).map(|()| tx.changes.events.clone()))
}
