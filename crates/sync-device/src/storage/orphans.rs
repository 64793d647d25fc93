//! After the server was restored from a backup, this device's copies may be the last ones.
//!
//! They are set aside as *orphans*, with the cursors and marks of the history that they come from. Once the views have
//! bootstrapped, the device queries the server about each orphan that differs from the replica. What the restore lost
//! becomes an undelivered write, based on the backup's version.

use rusqlite::params;
use sync_client::{ReplicaRecord, ReplicaState};
use sync_core::{
    Conflict, FieldMap, FieldName, Fields, Kind, MAX_QUERIED_RECORDS, Mutation, RecordCopy,
    RecordKey, RestoreLoss, RestoreQuery, SpaceId, Version,
};
use sync_outbox::{Cause, Delivered};

use super::{Tx, bind_key, read_key, sweeping};
use super::{effects, lost_writes, overlay, queueing};
use crate::Result;
use crate::domain::{Orphan, VisibleRecord, build_write_back, list_lost_candidates};

/// The maximum number of fields in a query, which keeps it well within the request size limit.
const MAX_QUERIED_FIELDS: usize = 4000;
const HAS_NO_SHADOW: &str = "NOT EXISTS (SELECT 1 FROM device_shadow AS s
                             WHERE s.space = o.space AND s.type = o.type AND s.id = o.id)";

/// A query about orphans, and the history that they come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OrphanQuery {
    history: i64,
    pub query: RestoreQuery,
}

fn read_fields(row: &rusqlite::Row, index: usize) -> Result<Option<FieldMap>> {
    let fields = row.get_ref(index)?.as_str_or_null()?.map(Fields::from_stored).transpose()?;
    Ok(fields.as_ref().map(Fields::to_map))
}

/// Saves the old copies as orphans, and restarts the space on the server's history.
///
/// It cannot run in steps: a write or a page between two steps would mix the versions of both histories.
pub(crate) fn forget_history(tx: &mut Tx, space: &SpaceId) -> Result<()> {
    let state = tx.replica().state().space(space)?;
    let cursors = Vec::from_iter(state.views.iter().filter_map(|view| view.cursor.as_ref()));
    let (cursors, marks) = (serde_json::to_string(&cursors)?, serde_json::to_string(&state.marks)?);
    tx.execute(
        "REPLACE INTO device_history VALUES (?, ?, ?, ?)",
        params![space.as_str(), state.history, cursors, marks],
    )?;
    let sql = "SELECT type, id FROM device_shadow WHERE space = ?";
    for key in tx.select(sql, [space.as_str()], read_key)? {
        save_acknowledged_orphan(tx, space, &key, state.history)?;
    }
    let mut after = None;
    while let records @ [.., (last, _)] =
        &tx.replica().state().scan(space, after.as_ref(), 256)?[..]
    {
        records.iter().try_for_each(|(key, known)| {
            save_replica_orphan(tx, space, key, known, state.history)
        })?;
        after = Some(last.clone());
    }
    tx.execute("UPDATE device_own_conflict SET sequence = 0 WHERE space = ?", [space.as_str()])?;
    lost_writes::mark_position_unverified(tx, space)?;
    let landed = tx.select(
        "DELETE FROM device_landed WHERE space = ? RETURNING type, id",
        [space.as_str()],
        read_key,
    )?;
    let applied = tx.replica().forget_history(space)?;
    let effects = tx.outbox().forget_bases(space)?;
    effects::apply_effects(tx, effects)?;
    overlay::refresh_changed_records(tx, space, [applied.changed, landed].concat())?;
    compare_orphans(tx, space)
}

fn encode_conflicts(conflicts: &[Conflict]) -> Result<Option<String>> {
    Ok((!conflicts.is_empty()).then(|| serde_json::to_string(conflicts)).transpose()?)
}

/// Saves the replica's copy or tombstone as an orphan, unless the record has an orphan already.
fn save_replica_orphan(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
    history: u64,
) -> Result<()> {
    let (version, conflicts, fields) = match &known.content {
        // A copy at version 0 is from before an earlier restore.
        Some(content) if content.version > Version::ZERO => {
            (content.version, encode_conflicts(&content.conflicts)?, Some(content.fields.as_json()))
        }
        None if known.is_deleted() => (known.deleted, None, None),
        _ => return Ok(()),
    };
    let [space, record_type, id] = bind_key(space, key);
    let sql = "INSERT OR IGNORE INTO device_orphan (space, history, type, id, version, conflicts, fields) VALUES (?, ?, ?, ?, ?, ?, ?)";
    tx.execute(sql, params![space, history, record_type, id, version.0, conflicts, fields])
        .map(drop)
}

/// Saves a record as an orphan, with its acknowledged writes applied. The outbox still delivers or reports its pending
/// writes, so a write-back must not repeat them.
fn save_acknowledged_orphan(tx: &Tx, space: &SpaceId, key: &RecordKey, history: u64) -> Result<()> {
    let shown = overlay::get_acknowledged_record(tx, space, key, &tx.replica().known(space, key)?)?;
    if shown.fields.is_none() && shown.covered.deleted_at.is_none() {
        return Ok(());
    }
    let conflicts = encode_conflicts(&shown.conflicts)?;
    let fields = shown.fields.as_ref().map(Fields::from);
    let [space, record_type, id] = bind_key(space, key);
    tx.execute(
        "INSERT INTO device_orphan (space, history, type, id, version, is_partial, conflicts, fields)
         SELECT ?1, ?4, ?2, ?3, max(version), ?5 = 0, ?6, ?7 FROM device_landed
         WHERE space = ?1 AND type = ?2 AND id = ?3 HAVING count(*) > 0",
        params![space, record_type, id, history, shown.version.0, conflicts, fields.as_ref().map(Fields::as_json)],
    )
    .map(drop)
}

/// Applies writes that the restored server has acknowledged to the orphans of their records. A
/// lost value that its own device has replaced is then not offered, and a lost sum stays whole.
pub(super) fn update_orphans(tx: &Tx, space: &SpaceId, delivered: &[Delivered]) -> Result<()> {
    if !tx.exists("SELECT 1 FROM device_orphan WHERE space = ?", [space.as_str()])? {
        return Ok(());
    }
    let sql =
        "SELECT orphan.rowid, fields FROM device_history AS h CROSS JOIN device_orphan AS orphan
               ON orphan.space = h.space AND orphan.history = h.history
               WHERE h.space = ? AND type = ? AND id = ? AND fields IS NOT NULL";
    let mutations =
        delivered.iter().flat_map(|write| write.entry.mutations.iter().zip(&write.receipts));
    for (Mutation { change, .. }, receipt) in mutations {
        let read = |row: &rusqlite::Row| Ok((row.get::<_, i64>(0)?, read_fields(row, 1)?));
        for (row_id, fields) in tx.select(sql, bind_key(space, &change.key), read)? {
            if change.kind == Kind::Delete {
                tx.execute("DELETE FROM device_orphan WHERE rowid = ?", [row_id])?;
                continue;
            }
            let mut fields = fields.unwrap_or_default();
            for (field, operation) in &change.operations {
                // A held-back increment has not been added yet. An operation that cannot apply is skipped.
                if operation.replaces() || !receipt.decisions.contains_key(field) {
                    _ = operation.apply(&mut fields, field);
                }
            }
            let fields = Fields::from(&fields);
            tx.execute(
                "UPDATE device_orphan SET fields = ? WHERE rowid = ?",
                params![fields.as_json(), row_id],
            )?;
        }
    }
    Ok(())
}

/// Once every view has bootstrapped, drops the orphans that equal the replica and marks the rest. A record with pending
/// writes waits until their outcome is known.
pub(crate) fn compare_orphans(tx: &mut Tx, space: &SpaceId) -> Result<()> {
    let sql = "SELECT 1 FROM device_orphan WHERE space = ? AND is_different = 0";
    if !tx.exists(sql, [space.as_str()])?
        || effects::list_synced_sequences(tx, space)?.contains(&None)
        || sweeping::is_sweeping(tx, space)?
    {
        return Ok(());
    }
    let sql = format!(
        "SELECT type, id, rowid FROM device_orphan AS o WHERE space = ? AND is_different = 0 AND {HAS_NO_SHADOW}"
    );
    for (key, row_id) in
        tx.select(&sql, [space.as_str()], |row| Ok((read_key(row)?, row.get::<_, i64>(2)?)))?
    {
        let content = tx.replica().known(space, &key)?.content;
        let sql = "DELETE FROM device_orphan WHERE rowid = ? AND conflicts IS NULL AND fields IS ?";
        if tx.execute(
            sql,
            params![row_id, content.as_ref().map(|content| content.fields.as_json())],
        )? == 0
        {
            tx.execute("UPDATE device_orphan SET is_different = 1 WHERE rowid = ?", [row_id])?;
        }
    }
    drop_unneeded_histories(tx, space)
}

fn drop_unneeded_histories(tx: &Tx, space: &SpaceId) -> Result<()> {
    let sql = "DELETE FROM device_history AS h WHERE space = ? AND NOT EXISTS
               (SELECT 1 FROM device_orphan AS o WHERE o.space = h.space AND o.history = h.history)";
    tx.execute(sql, [space.as_str()]).map(drop)
}

/// The next orphans to ask the server about, all from one history.
pub(super) fn build_orphan_query(tx: &Tx, space: &SpaceId) -> Result<Option<OrphanQuery>> {
    let sql = format!(
        "SELECT type, id, fields, history FROM device_orphan AS o
         WHERE space = ? AND is_different = 1 AND {HAS_NO_SHADOW} ORDER BY history"
    );
    let mut select = tx.connection.prepare_cached(&sql)?;
    let mut rows = select.query([space.as_str()])?;
    let (mut history, mut records, mut field_count) = (None, Vec::new(), 0);
    while records.len() < MAX_QUERIED_RECORDS
        && field_count < MAX_QUERIED_FIELDS
        && let Some(row) = rows.next()?
        && *history.get_or_insert(row.get::<_, i64>(3)?) == row.get::<_, i64>(3)?
    {
        let fields = read_fields(row, 2)?.unwrap_or_default();
        field_count += fields.len();
        records.push(RecordCopy::new(read_key(row)?, &fields));
    }
    let Some(history) = history else { return Ok(None) };
    let sql = "SELECT cursors, marks FROM device_history WHERE space = ? AND history = ?";
    let evidence = tx.select(sql, params![space.as_str(), history], |row| {
        Ok((
            serde_json::from_str(row.get_ref(0)?.as_str()?)?,
            serde_json::from_str(row.get_ref(1)?.as_str()?)?,
        ))
    })?;
    let (cursors, marks) = evidence.into_iter().next().unwrap_or_default();
    Ok(Some(OrphanQuery { history, query: RestoreQuery { cursors, marks, records } }))
}

/// Records what the restore lost of the queried orphans as undelivered writes.
pub(super) fn list_losses(
    tx: &mut Tx,
    space: &SpaceId,
    asked: &OrphanQuery,
    losses: Vec<RestoreLoss>,
) -> Result<()> {
    // A record that has been written since the query is queried again.
    let sql = format!(
        "DELETE FROM device_orphan AS o WHERE space = ? AND type = ? AND id = ? AND history = ? AND {HAS_NO_SHADOW}
         RETURNING version, is_partial, fields, conflicts"
    );
    for (RecordCopy { record: key, .. }, loss) in asked.query.records.iter().zip(losses) {
        let [space_id, record_type, id] = bind_key(space, key);
        let orphans =
            tx.select(&sql, params![space_id, record_type, id, asked.history], |row| {
                let conflicts =
                    row.get_ref(3)?.as_str_or_null()?.map(serde_json::from_str).transpose()?;
                let (version, is_partial) = (Version(row.get(0)?), row.get(1)?);
                Ok(Orphan {
                    version,
                    is_partial,
                    fields: read_fields(row, 2)?,
                    conflicts: conflicts.unwrap_or_default(),
                })
            })?;
        let Some(orphan) = orphans.into_iter().find(|orphan| orphan.version > loss.base) else {
            continue;
        };
        let current = VisibleRecord::from(&tx.replica().known(space, key)?);
        let mut mutations = Vec::new();
        if let Some(change) = build_write_back(key, &orphan, &loss, &current) {
            let unseen_fields =
                loss.rewritten_fields.iter().filter(|field| change.operations.contains_key(*field));
            let unseen_fields = unseen_fields.cloned().collect();
            mutations.push(Mutation {
                base: loss.base,
                unseen_fields,
                ..queueing::create_mutation(tx, change)
            });
        }
        // With no base, a candidate that is written back is a candidate again.
        for change in list_lost_candidates(key, orphan, &loss, &current) {
            let replaced = change.operations.iter().filter(|(_, operation)| operation.replaces());
            let is_in_use = |field: &&FieldName| {
                current.fields.as_ref().is_some_and(|fields| fields.contains_key(*field))
                    || current.conflicts.iter().any(|conflict| conflict.field == **field)
                    || loss.rewritten_fields.contains(*field)
            };
            let unseen_fields =
                replaced.map(|(field, _)| field).filter(is_in_use).cloned().collect();
            mutations.push(Mutation { unseen_fields, ..queueing::create_mutation(tx, change) });
        }
        for mutation in mutations {
            let effects = tx.outbox().shelve(
                space,
                mutation,
                Cause::ServerRestored,
                tx.database.time.now(),
            )?;
            effects::apply_effects(tx, effects)?;
        }
    }
    drop_unneeded_histories(tx, space)
}
