//! Applies the outbox's effects to the visible records.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use rusqlite::params;
use sync_core::{Decision, RecordKey, Sequence, SpaceId, Status, codec};
use sync_outbox::{Delivered, Effects};

use super::{Tx, bind_key};
use super::{orphans, outcomes, overlay, own_conflicts, saved_records, shadows, sweeping};
use crate::Result;
use crate::domain::{get_reached_version, is_outdated};

/// The sequence up to which each view of `space` is synced.
pub(super) fn list_synced_sequences(tx: &Tx, space: &SpaceId) -> Result<Vec<Option<Sequence>>> {
    Ok(tx.replica().views(space)?.into_iter().map(|view| view.synced).collect())
}

/// The commit that every view has passed. With no views, that is every commit.
pub(super) fn get_passed_sequence(tx: &Tx, space: &SpaceId) -> Result<Sequence> {
    // An old copy of a record may still be visible.
    if sweeping::is_sweeping(tx, space)? {
        return Ok(Sequence::ZERO);
    }
    let each = list_synced_sequences(tx, space)?.into_iter().map(Option::unwrap_or_default);
    Ok(each.min().unwrap_or(Sequence(i64::MAX.cast_unsigned())))
}

/// Updates the visible records to reflect the outbox's `effects`.
pub(crate) fn apply_effects(tx: &mut Tx, effects: Effects) -> Result<()> {
    let mut stale = BTreeMap::<SpaceId, BTreeSet<RecordKey>>::new();
    outcomes::record_outcomes(tx, &effects)?;
    for (space, key) in effects.changed {
        stale.entry(space).or_default().insert(key);
    }
    for delivered in effects.delivered.chunk_by(|a, b| a.entry.space == b.entry.space) {
        let space = &delivered[0].entry.space;
        orphans::update_orphans(tx, space, delivered)?;
        store_acknowledged(tx, space, delivered, stale.entry(space.clone()).or_default())?;
    }
    saved_records::save_deleted_records(tx, &effects.events)?;
    own_conflicts::add_possible_conflicts(tx, &effects.events)?;
    tx.changes.events.extend(effects.events);
    for (space, keys) in stale {
        let keys = Vec::from_iter(keys);
        overlay::rebuild_overlays(tx, &space, &keys)?;
        saved_records::drop_unneeded_saved_records(tx, &space, keys.iter())?;
    }
    Ok(())
}

/// An acknowledged write stays in the overlay until the replica has its result, or every view has
/// passed its commit and so never will.
fn store_acknowledged(
    tx: &mut Tx,
    space: &SpaceId,
    delivered: &[Delivered],
    stale: &mut BTreeSet<RecordKey>,
) -> Result<()> {
    let passed = get_passed_sequence(tx, space)?;
    saved_records::drop_unneeded_saved_records(
        tx,
        space,
        delivered.iter().flat_map(|write| write.entry.keys()),
    )?;
    for Delivered { entry, receipts } in delivered {
        let named = entry
            .keys()
            .zip(receipts)
            .filter_map(|(key, receipt)| Some((&key.id, receipt.name.as_ref()?)));
        let names: HashMap<_, _> = named.map(|(handle, name)| (handle.as_str(), name)).collect();
        for (mutation, receipt) in entry.mutations.iter().zip(receipts) {
            let mut mutation = Cow::Borrowed(mutation);
            if !names.is_empty() {
                let change = &mut mutation.to_mut().change;
                stale.insert(change.key.clone());
                change.rename(|handle| names.get(handle).copied().cloned());
                stale.insert(change.key.clone());
            }
            let key = &mutation.change.key;
            if receipt.decisions.values().any(|decision| *decision == Decision::Preserved) {
                own_conflicts::add_own_conflict(tx, space, key, receipt.sequence)?;
            }
            let ([space_id, record_type, id], pending) =
                (bind_key(space, key), tx.outbox().has_pending_on(space, key)?);
            shadows::track_pending(tx, space, key, pending)?;
            // The shadow records that the result has not arrived yet, which avoids reading the replica.
            let sql = "UPDATE device_shadow SET pending = ? WHERE space = ? AND type = ? AND id = ? AND reached < ?";
            let row = params![pending, space_id, record_type, id, receipt.version.0];
            if receipt.sequence <= passed || tx.execute(sql, row)? == 0 {
                let known = tx.replica().known(space, key)?;
                let is_included = get_reached_version(&known) >= receipt.version;
                if is_included || (receipt.sequence <= passed && !is_outdated(&known)) {
                    // The shadow already excludes an echoed write. It may keep a write that is never echoed for as long
                    // as later writes depend on it.
                    let echoed = entry.position.is_some_and(|position| position <= known.includes)
                        && known.content.is_some();
                    let can_wait = receipt.status == Status::Applied && (echoed || !is_included);
                    stale.extend((!(can_wait && pending)).then(|| key.clone()));
                    continue;
                }
            }
            let payload = codec::encode_mutations(std::slice::from_ref(&mutation))?;
            let row =
                params![space_id, record_type, id, receipt.sequence.0, receipt.version.0, payload];
            tx.execute("REPLACE INTO device_landed VALUES (?, ?, ?, ?, ?, ?)", row)?;
            tx.mark_changed(space, key);
        }
    }
    Ok(())
}
