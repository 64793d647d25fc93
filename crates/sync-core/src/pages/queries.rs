//! The per-record queries of a pull: the state of the device's own conflicts, and the changes that
//! a restore lost.

use std::collections::{BTreeSet, HashMap};

use super::{PageBudget, cursor};
use crate::history::restore;
use crate::ledger::list_withdrawals;
use crate::store::{LoadRequest, Result, Transaction};
use crate::{
    Caller, OwnConflict, Pull, PullReply, RecordKey, RestoreLoss, RestoreQuery, Sequence,
    StoredRecord,
};

/// The maximum number of records in each of a pull's `own_conflicts` and `restore`.
pub const MAX_QUERIED_RECORDS: usize = 1000;
/// The number of records in one load, which bounds memory use when records are large.
const LOAD_STEP: usize = 16;

/// Returns whether `pull` has a query, or has no views.
pub(crate) fn has_queries(pull: &Pull) -> bool {
    pull.views.is_empty() || !pull.own_conflicts.is_empty() || pull.restore.is_some()
}

/// Fills in the parts of `reply` that answer the queries of `pull`.
pub(crate) async fn answer_queries(
    tx: &mut impl Transaction,
    caller: &Caller,
    pull: &Pull,
    budget: PageBudget,
    reply: &mut PullReply,
) -> Result<()> {
    reply.own_conflicts = check_own_conflicts(tx, caller, &pull.own_conflicts, budget).await?;
    if let Some(query) = &pull.restore {
        reply.restore = find_losses(tx, caller, query, budget).await?;
    }
    Ok(())
}

async fn load_records<'k>(
    tx: &mut impl Transaction,
    keys: impl Iterator<Item = &'k RecordKey>,
) -> Result<HashMap<RecordKey, StoredRecord>> {
    let records = Vec::from_iter(BTreeSet::from_iter(keys.cloned()));
    let loaded = tx.load(&LoadRequest { records, ..LoadRequest::default() }).await?;
    Ok(loaded.records.into_iter().map(|record| (record.key.clone(), record)).collect())
}

async fn check_own_conflicts(
    tx: &mut impl Transaction,
    caller: &Caller,
    keys: &[RecordKey],
    budget: PageBudget,
) -> Result<Vec<OwnConflict>> {
    let (mut conflicts, mut size_bytes) = (Vec::new(), 0);
    for keys in keys.chunks(LOAD_STEP) {
        let records = load_records(tx, keys.iter()).await?;
        for key in keys {
            let record = records.get(key);
            let withdrawals =
                record.map(|record| list_withdrawals(record, &caller.stream)).unwrap_or_default();
            let fields = record.and_then(|record| record.state.fields.as_ref());
            if withdrawals.is_empty()
                || !fields.is_some_and(|fields| caller.read.allows(key, fields))
            {
                size_bytes += withdrawals.iter().map(|change| change.size()).sum::<usize>();
                conflicts.push(OwnConflict { record: key.clone(), withdrawals });
            }
            // The device asks about the remaining records in its next pull.
            if size_bytes >= budget.bytes {
                return Ok(conflicts);
            }
        }
    }
    Ok(conflicts)
}

async fn find_losses(
    tx: &mut impl Transaction,
    caller: &Caller,
    query: &RestoreQuery,
    budget: PageBudget,
) -> Result<Vec<RestoreLoss>> {
    let shared = find_shared_sequence(tx, caller, query);
    let work_bytes = budget.bytes.saturating_mul(budget.work_factor);
    let (mut losses, mut spent_bytes) = (Vec::new(), 0);
    for copies in query.records.chunks(LOAD_STEP) {
        let records = load_records(tx, copies.iter().map(|copy| &copy.record)).await?;
        for copy in copies {
            let Some(record) = records.get(&copy.record) else {
                losses.push(RestoreLoss::default());
                continue;
            };
            let mut remaining_bytes = work_bytes;
            losses.push(
                restore::find_loss(tx, &caller.read, shared, copy, record, &mut remaining_bytes)
                    .await?,
            );
            spent_bytes += record.weight() + work_bytes - remaining_bytes;
            if spent_bytes >= work_bytes {
                return Ok(losses);
            }
        }
    }
    Ok(losses)
}

/// Returns the last commit that the device's earlier history provably shares with this one.
///
/// Only a cursor that the server issued to this device proves that the device had access at a given
/// commit. Marks can be forged, so they may only advance the result.
fn find_shared_sequence(tx: &impl Transaction, caller: &Caller, query: &RestoreQuery) -> Sequence {
    let head = tx.head();
    let runs =
        query.cursors.iter().flat_map(|cursor| cursor::read_runs(cursor, &caller.stream, head));
    let proven = head.lineage.find_shared_sequence(&Vec::from_iter(runs));
    if proven == Sequence::ZERO {
        return proven;
    }
    let marks = Vec::from_iter(query.marks.iter().map(|mark| (mark.tag.run(), mark.sequence)));
    proven.max(head.lineage.find_shared_sequence(&marks))
}
