//! Tracks this device's candidates on records that it does not store.
//!
//! A candidate whose author may no longer read its record could be visible to nobody. Only the server can distinguish
//! that from a record that has merely left the views, so each pull asks about these records. If the permission is gone,
//! the device withdraws the candidates and keeps them as undelivered writes.

use rusqlite::params;
use sync_core::{MAX_QUERIED_RECORDS, Mutation, OwnConflict, RecordKey, Sequence, SpaceId};

use sync_outbox::{Event, EventKind};

use super::{Tx, bind_key, read_key};
use super::{effects, queueing, requeueing};
use crate::Result;

/// Whether the replica has the record with its conflicts, so that pages report changes to them.
fn is_stored(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<bool> {
    Ok(tx.replica().known(space, key)?.content.is_some_and(|content| !content.conflicts.is_empty()))
}

/// Records that a write became a candidate on this record, in the commit `sequence`.
pub(super) fn add_own_conflict(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    sequence: Sequence,
) -> Result<()> {
    let is_stored = is_stored(tx, space, key)?;
    let [space, record_type, id] = bind_key(space, key);
    let row = params![space, record_type, id, sequence.0, is_stored];
    tx.execute("REPLACE INTO device_own_conflict VALUES (?, ?, ?, ?, ?)", row).map(drop)
}

/// A write that is abandoned without a receipt may have become a candidate, so its records are tracked too.
pub(super) fn add_possible_conflicts(tx: &Tx, events: &[Event]) -> Result<()> {
    for event in events.iter().filter(|event| matches!(event.kind, EventKind::Undelivered(_))) {
        let Some(entry) = tx.outbox().entry(event.write)? else { continue };
        if let [Mutation { change, .. }] = &entry.mutations[..]
            && entry.undelivered().is_some_and(|why| why.may_have_landed)
            && !change.key.id.is_handle()
        {
            add_own_conflict(
                tx,
                &entry.space,
                &change.key,
                requeueing::get_newest_sequence(tx, &entry.space)?,
            )?;
        }
    }
    Ok(())
}

/// Updates the tracked conflicts of records that have changed in the replica.
pub(super) fn update_own_conflicts(tx: &Tx, space: &SpaceId, keys: &[RecordKey]) -> Result<()> {
    if keys.is_empty()
        || !tx.exists("SELECT 1 FROM device_own_conflict WHERE space = ?", [space.as_str()])?
    {
        return Ok(());
    }
    let sql = "SELECT sequence FROM device_own_conflict WHERE space = ? AND type = ? AND id = ?";
    for key in keys {
        if let Some(sequence) =
            tx.select(sql, bind_key(space, key), |row| Ok(Sequence(row.get(0)?)))?.pop()
        {
            add_own_conflict(tx, space, key, sequence)?;
        }
    }
    Ok(())
}

/// The records to ask about, newest first. One with pending writes waits for their outcome.
pub(super) fn list_unstored_conflicts(tx: &Tx, space: &SpaceId) -> Result<Vec<RecordKey>> {
    let sql =
        "SELECT type, id FROM device_own_conflict AS c INDEXED BY device_own_conflict_unstored
               WHERE space = ? AND NOT is_stored AND NOT EXISTS (SELECT 1 FROM device_shadow AS s
                 WHERE s.space = c.space AND s.type = c.type AND s.id = c.id)
               ORDER BY sequence DESC LIMIT +?";
    tx.select(sql, params![space.as_str(), MAX_QUERIED_RECORDS], read_key)
}

/// Stores the server's response about the queried records, as of the commit `sequence`.
pub(super) fn store_own_conflicts(
    tx: &mut Tx,
    space: &SpaceId,
    conflicts: Vec<OwnConflict>,
    sequence: Sequence,
) -> Result<()> {
    for OwnConflict { record, mut withdrawals } in conflicts {
        // One that a proxy has found too large is not queued again.
        let mut unsent = tx.outbox().list_undelivered_on(space, &record)?;
        unsent
            .retain(|entry| entry.undelivered().is_some_and(|why| why.cause.code() == "too_large"));
        for mutation in unsent.iter().flat_map(|entry| &entry.mutations) {
            withdrawals.retain(|change| change.operations != mutation.change.operations);
        }
        if withdrawals.is_empty() {
            let [space, record_type, id] = bind_key(space, &record);
            let sql = "DELETE FROM device_own_conflict WHERE space = ? AND type = ? AND id = ? AND sequence <= ?";
            tx.execute(sql, params![space, record_type, id, sequence.0])?;
        } else if !tx.outbox().has_pending_on(space, &record)? {
            for change in withdrawals {
                // If it is requeued, it is meant for this incarnation of the record.
                let mutation =
                    Mutation { synced: sequence, ..queueing::create_mutation(tx, change) };
                let (_, mut effects) =
                    tx.outbox().queue(space, vec![mutation], tx.database.time.now())?;
                effects.changed.push((space.clone(), record.clone()));
                effects::apply_effects(tx, effects)?;
                tx.changes.wakes_sync = true;
            }
        }
    }
    Ok(())
}
