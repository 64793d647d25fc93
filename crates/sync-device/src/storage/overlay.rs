//! Keeping each record's overlay up to date as writes are queued and acknowledged and pages arrive.

use std::collections::BTreeSet;

use rusqlite::params;
use sync_client::{ReplicaRecord, ReplicaState};
use sync_core::{Fields, Mutation, Page, Record, RecordKey, SpaceId, Version, codec};
use sync_outbox::{Entry, EntryState};

use super::shadows::{self, Overlay};
use super::{Tx, bind_key, read_key};
use super::{own_conflicts, queueing, rows};
use crate::Result;
use crate::domain::{VisibleRecord, get_reached_version};

/// Whether `known` already includes a write that is still awaiting its response, and so must not be applied twice. A
/// write with no attempt that lacks a response was not applied: a clone of this device used its position.
fn has_echo(known: &ReplicaRecord, entry: &Entry) -> bool {
    entry.unanswered > 0 && entry.position.is_some_and(|position| position <= known.includes)
}

fn iter_mutations_on(key: &RecordKey, entry: Entry) -> impl Iterator<Item = Mutation> {
    entry.mutations.into_iter().filter(move |mutation| mutation.change.key == *key)
}

/// A record as the app sees it now. `known` is what the replica has of it.
pub(crate) fn get_visible_record(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
) -> Result<VisibleRecord> {
    let Some(Overlay { version, reached, layers, covered, .. }) =
        shadows::read_overlay(tx, space, key)?
    else {
        return Ok(known.into());
    };
    let (fields, conflicts) =
        rows::read_row(tx, space, key)?.map(|row| (row.fields.to_map(), row.conflicts)).unzip();
    Ok(VisibleRecord {
        version,
        reached,
        fields,
        conflicts: conflicts.unwrap_or_default(),
        covered,
        layers,
    })
}

/// Reapplies the pending writes of records that have changed in the replica.
pub(super) fn refresh_changed_records(
    tx: &mut Tx,
    space: &SpaceId,
    keys: Vec<RecordKey>,
) -> Result<()> {
    own_conflicts::update_own_conflicts(tx, space, &keys)?;
    let may_have_shadows = shadows::has_any_shadow(tx, space)?;
    let mut shadowed = Vec::new();
    for key in keys {
        match may_have_shadows && shadows::has_shadow(tx, space, &key)? {
            true => shadowed.push(key),
            false => tx.mark_changed(space, &key),
        }
    }
    rebuild_overlays(tx, space, &shadowed)
}

/// Rebuilds the shadows of `keys` from the replica and their pending writes.
pub(super) fn rebuild_overlays(tx: &mut Tx, space: &SpaceId, keys: &[RecordKey]) -> Result<()> {
    for keys in keys.chunks(256) {
        let known = tx.replica().state().records(space, keys)?;
        let pending = tx.outbox().pending_on(space, keys)?;
        for ((key, known), pending) in keys.iter().zip(known).zip(pending) {
            let is_pending = !pending.is_empty();
            let mut mutations = list_acknowledged_mutations(tx, space, key, &known)?;
            // Once the server has named the handle, the record is visible under that name.
            let is_renamed = is_pending && queueing::resolve_key(tx, key.clone())? != *key;
            // A held-back write depends on a rejected write, which is no longer visible.
            let shows = |entry: &Entry| {
                entry.standing == EntryState::Waiting && !is_renamed && !has_echo(&known, entry)
            };
            mutations.extend(
                pending.into_iter().filter(shows).flat_map(|entry| iter_mutations_on(key, entry)),
            );
            if mutations.is_empty() && !is_pending {
                shadows::remove_overlay(tx, space, key, &known)?;
                continue;
            }
            let mut shown = VisibleRecord::from(&known);
            // Skip operations that no longer apply. The server will report them.
            mutations.iter().for_each(|mutation| _ = shown.apply_mutation(mutation));
            let fields = shown.fields.as_ref().map(Fields::from);
            shadows::write_overlaid(tx, space, key, &known, (&shown, fields.as_ref()), is_pending)?;
        }
    }
    Ok(())
}

/// A record with its acknowledged writes applied, and none of its pending ones.
pub(super) fn get_acknowledged_record(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
) -> Result<VisibleRecord> {
    let mut shown = VisibleRecord::from(known);
    list_acknowledged_mutations(tx, space, key, known)?
        .iter()
        .for_each(|mutation| _ = shown.apply_mutation(mutation));
    Ok(shown)
}

/// The acknowledged mutations whose result the replica lacks. The others are dropped.
fn list_acknowledged_mutations(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
) -> Result<Vec<Mutation>> {
    let (mut lacking, (_, all)) = (Vec::new(), take_included_mutations(tx, space, key, known)?);
    if !all {
        let sql = "SELECT mutation FROM device_landed WHERE space = ? AND type = ? AND id = ? ORDER BY sequence";
        let decode = |row: &rusqlite::Row| Ok(codec::decode_mutations(row.get_ref(0)?.as_blob()?)?);
        lacking = tx.select(sql, bind_key(space, key), decode)?.concat();
    }
    Ok(lacking)
}

/// Drops the acknowledged mutations whose result the replica has. Returns their payloads, and
/// whether they were all that there are.
fn take_included_mutations(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
) -> Result<(Vec<Vec<u8>>, bool)> {
    let sql = "SELECT rowid, version, mutation FROM device_landed WHERE space = ? AND type = ? AND id = ? ORDER BY sequence";
    let (mut included, mut all) = (Vec::<(i64, _)>::new(), true);
    let mut select = tx.connection.prepare_cached(sql)?;
    let mut rows = select.query(bind_key(space, key))?;
    while all && let Some(row) = rows.next()? {
        all = get_reached_version(known) >= Version(row.get(1)?);
        included.extend(all.then_some((row.get(0)?, row.get(2)?)));
    }
    drop(rows);
    for (row, _) in &included {
        tx.execute("DELETE FROM device_landed WHERE rowid = ?", [row])?;
    }
    Ok((included.into_iter().map(|(_, payload)| payload).collect(), all))
}

/// Returns the replica's state for each record of a page that has many writes in its overlay.
pub(super) fn list_deep_overlays(
    tx: &Tx,
    space: &SpaceId,
    page: &Page,
) -> Result<Vec<(RecordKey, ReplicaRecord)>> {
    let sql = "SELECT type, id FROM device_shadow WHERE space = ? AND layers > 32";
    let deep = BTreeSet::from_iter(tx.select(sql, [space.as_str()], read_key)?);
    let keys = page
        .records
        .iter()
        .filter(|_| !deep.is_empty())
        .map(Record::key)
        .filter(|key| deep.contains(key));
    keys.map(|key| Ok((key.clone(), tx.replica().known(space, &key)?))).collect()
}

/// If the only change to a record since `before` is that its oldest pending writes were echoed, its shadow is still
/// correct. Rebuilding it for every page would take time quadratic in the queue length. Returns whether that was the
/// only change.
pub(super) fn advance_overlay(
    tx: &mut Tx,
    space: &SpaceId,
    key: &RecordKey,
    before: &ReplicaRecord,
) -> Result<bool> {
    let known = tx.replica().known(space, key)?;
    let (mut expected, now) = (VisibleRecord::from(before), VisibleRecord::from(&known));
    for payload in take_included_mutations(tx, space, key, &known)?.0 {
        codec::decode_mutations(&payload)?
            .iter()
            .for_each(|mutation| _ = expected.apply_mutation(mutation));
    }
    let dispatched = tx.outbox().handed_out_on(space, key)?.into_iter();
    let echoed = dispatched.filter(|entry| has_echo(&known, entry) && !has_echo(before, entry));
    echoed
        .flat_map(|entry| iter_mutations_on(key, entry))
        .for_each(|mutation| _ = expected.apply_mutation(&mutation));
    if (&expected.fields, &expected.conflicts) != (&now.fields, &now.conflicts) {
        return Ok(false);
    }
    let [space_id, record_type, id] = bind_key(space, key);
    let sql = "UPDATE device_shadow SET version = ?4, reached = ?6, layers = layers - ?5
               WHERE space = ?1 AND type = ?2 AND id = ?3 AND layers > ?5 AND (pending OR
                 EXISTS (SELECT 1 FROM device_landed WHERE space = ?1 AND type = ?2 AND id = ?3))";
    tx.mark_changed(space, key);
    Ok(tx.execute(
        sql,
        params![space_id, record_type, id, now.version.0, expected.layers, now.reached.0],
    )? > 0)
}
