//! Requeues an undelivered write, so that it overwrites nothing that its user has not seen.
//!
//! A write keeps its base, and so conflicts with what has changed since. There are two exceptions, where it could
//! otherwise never apply and its user has been told why. One that was rejected as a conflict is based on what the
//! device shows now. One whose record was deleted recreates the saved record.

use std::collections::BTreeMap;

use sync_client::ReplicaState;
use sync_core::{
    Change, FieldMap, Kind, Mutation, MutationId, OnConflict, Operation, Reason, RecordKey,
    Sequence, SpaceId, Version,
};
use sync_outbox::{Cause, Entry, OutboxError, Twice, WriteId};

use super::Tx;
use super::saved_records::met_a_delete;
use super::{effects, overlay, queueing, saved_records};
use crate::Result;

/// With `overwrites`, the write replaces or deletes whatever is there.
pub(crate) fn requeue_write(
    tx: &mut Tx,
    write: WriteId,
    twice: Twice,
    overwrites: bool,
) -> Result<WriteId> {
    let entry = tx.outbox().entry(write)?.filter(|entry| entry.undelivered().is_some());
    let entry = entry.ok_or(OutboxError::NotUndelivered(write))?;
    let cause = match entry.undelivered().map(|why| &why.cause) {
        Some(Cause::Refused(refusal)) => refusal.cause(),
        _ => None,
    };
    let (space, mut recreated) = (&entry.space, list_recreated_records(tx, &entry)?);
    let may_be_transition =
        entry.mutations.len() > 1 && entry.mutations.iter().any(may_increment_or_create);

    let mut mutations = entry.mutations.clone();
    for mutation in &mut mutations {
        mutation.id = MutationId::from_uuid(tx.database.environment.uuid());
        let key = mutation.change.key.clone();
        if let Some(fields) = recreated.remove(&key) {
            let expected_fields = std::mem::take(&mut mutation.change.expected_fields);
            mutation.change =
                Change { expected_fields, ..Change::setting(Kind::Create, key.clone(), fields) };
            (mutation.base, mutation.synced) = (Version::ZERO, get_newest_sequence(tx, space)?);
            saved_records::mark_recreated(tx, space, &key)?;
        } else if cause == Some(Reason::RecordExists)
            && mutation.change.kind == Kind::Create
            && let Some(saved) = saved_records::get_recreated_record(tx, space, &key)?
        {
            // Another device recreated the record first. The write becomes an edit with no base, so it conflicts with
            // theirs.
            let Change { kind, operations, .. } = &mut mutation.change;
            let removed = saved.keys().filter(|field| !operations.contains_key(*field));
            let unsets = Vec::from_iter(removed.map(|field| (field.clone(), Operation::Unset)));
            operations
                .retain(|field, set| *set != Operation::replace_with(saved.get(field).cloned()));
            operations.extend(unsets);
            *kind = Kind::Upsert;
        } else if cause == Some(Reason::RecordDeleted) && !overwrites {
            rebase_after_delete(tx, space, mutation, entry.mutations.len() > 1)?;
        } else if cause == Some(Reason::Conflict) || overwrites {
            rebase_after_conflict(tx, space, mutation, may_be_transition && !overwrites)?;
        }
        if overwrites {
            (mutation.on_conflict, mutation.synced) =
                (OnConflict::Overwrite, get_newest_sequence(tx, space)?);
        }
        queueing::register_change_fields(tx, space, &mutation.change)?;
    }
    let mut renewed = mutations.into_iter();
    let renew =
        |mutation: &mut Mutation| renewed.next().into_iter().for_each(|new| *mutation = new);
    let (new, effects) = tx.outbox().requeue(write, twice, renew, tx.database.time.now())?;
    tx.changes.wakes_sync = true;
    effects::apply_effects(tx, effects).map(|()| new)
}

/// The records that requeueing `entry` would create: each as it was saved, with the first of the
/// entry's edits of it applied.
pub(crate) fn list_recreated_records(
    tx: &Tx,
    entry: &Entry,
) -> Result<BTreeMap<RecordKey, FieldMap>> {
    let (mut records, mut seen_keys) = (BTreeMap::new(), std::collections::BTreeSet::new());
    for Mutation { change, .. } in entry.mutations.iter().filter(|_| met_a_delete(entry)) {
        let (space, key) = (&entry.space, &change.key);
        if !seen_keys.insert(key) || matches!(change.kind, Kind::Create | Kind::Delete) {
            continue;
        }
        // The rejection of a group does not say which of its records were deleted, and an upsert
        // is meant for whichever record has the id.
        let may_use_live_record = entry.mutations.len() > 1 || change.kind == Kind::Upsert;
        if may_use_live_record && tx.replica().known(space, key)?.content.is_some() {
            continue;
        }
        let Some(mut fields) = saved_records::get_saved_record(tx, space, key)? else { continue };
        // If an increment does not apply to the saved value, the write stays an edit.
        if change
            .operations
            .iter()
            .all(|(field, operation)| operation.apply(&mut fields, field).is_ok())
        {
            records.insert(key.clone(), fields);
        }
    }
    Ok(records)
}

/// The newest commit that the server has reported, which is at or after any rejection.
pub(super) fn get_newest_sequence(tx: &Tx, space: &SpaceId) -> Result<Sequence> {
    let marks = tx.replica().state().space(space)?.marks;
    Ok(marks.iter().map(|mark| mark.sequence).max().unwrap_or_default())
}

/// Rebases a mutation that was rejected, alone or with its group, because of a delete, and has no saved record.
fn rebase_after_delete(
    tx: &Tx,
    space: &SpaceId,
    mutation: &mut Mutation,
    is_in_group: bool,
) -> Result<()> {
    let known = tx.replica().known(space, &mutation.change.key)?;
    if mutation.change.kind == Kind::Delete {
        return Ok(());
    }
    match known.content {
        // It may now use the id again. With no base, it overwrites nobody's new record.
        None if mutation.change.kind != Kind::Update => {
            (mutation.base, mutation.synced) = (Version::ZERO, get_newest_sequence(tx, space)?);
        }
        _ if !is_in_group || known.deleted > mutation.base => mutation.base = Version::ZERO,
        _ => {}
    }
    Ok(())
}

/// With `is_transition`, a change that somebody else has already made still conflicts. The group
/// would otherwise take effect twice.
fn rebase_after_conflict(
    tx: &Tx,
    space: &SpaceId,
    mutation: &mut Mutation,
    is_transition: bool,
) -> Result<()> {
    let Mutation { change, base, synced, unseen_fields, unchanged_fields, .. } = mutation;
    let known = tx.replica().known(space, &change.key)?;
    let shown = overlay::get_visible_record(tx, space, &change.key, &known)?;
    // The device has no content for the record, so the user cannot have seen what the delete would erase.
    if change.kind == Kind::Delete && known.content.is_none() {
        return Ok(());
    }
    let is_newer = known.base() > *base;
    *base = shown.covered.get_base(change, known.base(), &known);
    *synced = queueing::get_synced_without_record(tx, space, &known)?;
    if let Some(fields) = shown.fields.filter(|_| is_transition && is_newer) {
        for (field, operation) in
            change.operations.iter().filter(|(_, operation)| operation.replaces())
        {
            let is_equal = *operation == Operation::replace_with(fields.get(field).cloned());
            if is_equal && !unchanged_fields.contains(field) {
                unseen_fields.insert(field.clone());
            }
        }
    }
    Ok(())
}

fn may_increment_or_create(Mutation { change, .. }: &Mutation) -> bool {
    matches!(change.kind, Kind::Create | Kind::Upsert)
        || !change.operations.values().all(Operation::replaces)
}
