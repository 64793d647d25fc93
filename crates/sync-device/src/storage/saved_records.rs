//! Saves a record that was deleted elsewhere while this device had an edit of it.
//!
//! The rejected edit has only the fields that it changed, so the rest is saved for recreating the record. The delete
//! can arrive before the rejection, and after a reset the device cannot even distinguish a delete from a lost
//! permission. So any record that leaves the replica under a pending write is saved, and dropped again unless that
//! write is rejected as `record_deleted`.
//!
//! A saved record has no pending write applied, so requeueing several applies each of them once.

use std::collections::BTreeSet;

use rusqlite::params;
use sync_core::{FieldMap, Fields, Kind, Reason, RecordKey, SpaceId};
use sync_outbox::{Cause, Entry, Event, EventKind};

use super::overlay;
use super::{Tx, bind_key};
use crate::Result;

/// Whether the server rejected `entry` because one of its records was deleted.
pub(super) fn met_a_delete(entry: &Entry) -> bool {
    matches!(entry.undelivered().map(|why| &why.cause),
        Some(Cause::Refused(refusal)) if refusal.cause() == Some(Reason::RecordDeleted))
}

/// Saves those of `keys` that have pending writes, before the replica drops them.
pub(super) fn save_leaving_records(
    tx: &Tx,
    space: &SpaceId,
    keys: impl Iterator<Item = RecordKey>,
) -> Result<()> {
    for key in keys {
        let sql = "SELECT 1 FROM device_shadow WHERE space = ? AND type = ? AND id = ? AND pending";
        if tx.exists(sql, bind_key(space, &key))? {
            save_record(tx, space, &key)?;
        }
    }
    Ok(())
}

fn save_record(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<()> {
    let known = tx.replica().known(space, key)?;
    let shown = overlay::get_acknowledged_record(tx, space, key, &known)?;
    let Some(fields) = shown.fields.as_ref().map(Fields::from) else { return Ok(()) };
    let [space, record_type, id] = bind_key(space, key);
    // A copy from before a known delete stays, unless this device has recreated the record.
    let sql = "INSERT INTO device_saved_record (space, type, id, version, fields) VALUES (?1, ?2, ?3, ?4, ?5)
               ON CONFLICT DO UPDATE SET (version, fields) = (?4, ?5) WHERE version >= ?6 OR is_recreated";
    tx.execute(
        sql,
        params![space, record_type, id, shown.version.0, fields.as_json(), known.deleted.0],
    )
    .map(drop)
}

/// Saves the records of the writes that have just been rejected because of a delete.
pub(super) fn save_deleted_records(tx: &Tx, events: &[Event]) -> Result<()> {
    let mut records = BTreeSet::new();
    for event in events.iter().filter(|event| matches!(event.kind, EventKind::Undelivered(_))) {
        let Some(entry) = tx.outbox().entry(event.write)?.filter(met_a_delete) else {
            continue;
        };
        let changes = entry.mutations.into_iter().map(|mutation| mutation.change);
        let edits = changes.filter(|change| !matches!(change.kind, Kind::Create | Kind::Delete));
        records.extend(edits.map(|change| (entry.space.clone(), change.key)));
    }
    for (space, key) in &records {
        save_record(tx, space, key)?;
        let sql = "UPDATE device_saved_record SET is_deleted = 1, is_recreated = 0 WHERE space = ? AND type = ? AND id = ?";
        tx.execute(sql, bind_key(space, key))?;
    }
    Ok(())
}

/// Drops the saved records that are no longer needed, after the writes to these records have changed.
pub(super) fn drop_unneeded_saved_records<'k>(
    tx: &Tx,
    space: &SpaceId,
    keys: impl Iterator<Item = &'k RecordKey>,
) -> Result<()> {
    if !tx.exists("SELECT 1 FROM device_saved_record WHERE space = ?", [space.as_str()])? {
        return Ok(());
    }
    for key in keys {
        if !tx.outbox().has_pending_on(space, key)? {
            let [space_id, record_type, id] = bind_key(space, key);
            let sql = "DELETE FROM device_saved_record WHERE space = ? AND type = ? AND id = ? AND NOT (is_deleted AND ?)";
            tx.execute(
                sql,
                params![space_id, record_type, id, tx.outbox().has_undelivered_on(space, key)?],
            )?;
        }
    }
    Ok(())
}

/// A deleted record's saved fields, unless a requeued write has recreated it since.
pub(super) fn get_saved_record(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
) -> Result<Option<FieldMap>> {
    select_saved_record(tx, space, key, false)
}

/// The saved fields that a requeued write has tried to recreate the record from.
pub(super) fn get_recreated_record(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
) -> Result<Option<FieldMap>> {
    select_saved_record(tx, space, key, true)
}

fn select_saved_record(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    is_recreated: bool,
) -> Result<Option<FieldMap>> {
    let sql = "SELECT fields FROM device_saved_record
               WHERE space = ? AND type = ? AND id = ? AND is_deleted AND is_recreated = ?";
    let read = |row: &rusqlite::Row| Ok(Fields::from_stored(row.get_ref(0)?.as_str()?)?.to_map());
    let [space, record_type, id] = bind_key(space, key);
    Ok(tx.select(sql, params![space, record_type, id, is_recreated], read)?.pop())
}

pub(super) fn mark_recreated(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<()> {
    let sql =
        "UPDATE device_saved_record SET is_recreated = 1 WHERE space = ? AND type = ? AND id = ?";
    tx.execute(sql, bind_key(space, key)).map(drop)
}
