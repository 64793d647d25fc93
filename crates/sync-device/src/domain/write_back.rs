//! Builds the writes that recover, from a device's copy, data that the server lost in a restore.

use sync_core::{
    Candidate, Change, Conflict, FieldMap, Kind, Operation, RecordKey, RestoreLoss, Version,
};

use super::VisibleRecord;

/// A device's copy of a record from before a restore.
pub(crate) struct Orphan {
    /// The newest version that the server had acknowledged or sent.
    pub version: Version,
    /// Whether the copy contains only this device's own writes, to a record that the device did not store.
    pub is_partial: bool,
    /// None if it was deleted.
    pub fields: Option<FieldMap>,
    pub conflicts: Vec<Conflict>,
}

fn iter_candidates<'a>(
    shown: &'a VisibleRecord,
    field: &'a sync_core::FieldName,
) -> impl Iterator<Item = &'a Candidate> {
    shown
        .conflicts
        .iter()
        .filter(move |conflict| conflict.field == *field)
        .flat_map(|conflict| &conflict.candidates)
}

/// Builds the change that recovers the lost data. A value that is an open candidate is omitted.
pub(crate) fn build_write_back(
    key: &RecordKey,
    orphan: &Orphan,
    loss: &RestoreLoss,
    current: &VisibleRecord,
) -> Option<Change> {
    let fields = match (&orphan.fields, loss.is_live) {
        (None, false) => return None,
        (None, true) => return Some(Change::new(Kind::Delete, key.clone())),
        (Some(fields), false) => {
            return Some(Change::setting(Kind::Upsert, key.clone(), fields.clone()));
        }
        (Some(fields), true) => fields,
    };
    let mut change = Change::new(Kind::Upsert, key.clone());
    for field in &loss.lost_fields {
        let value = fields.get(field);
        let is_candidate =
            iter_candidates(current, field).any(|candidate| candidate.value.as_ref() == value);
        if !is_candidate && (value.is_some() || !orphan.is_partial) {
            change.operations.insert(field.clone(), Operation::replace_with(value.cloned()));
        }
    }
    (!change.operations.is_empty()).then_some(change)
}

/// A change for each candidate that was neither in the backup nor is anywhere on the server now.
pub(crate) fn list_lost_candidates(
    key: &RecordKey,
    orphan: Orphan,
    loss: &RestoreLoss,
    current: &VisibleRecord,
) -> Vec<Change> {
    let mut changes = Vec::<Change>::new();
    for Conflict { field, candidates } in orphan.conflicts {
        for Candidate { id, value, increment, mut held_back, .. } in candidates {
            let is_open = iter_candidates(current, &field)
                .any(|open| (&open.value, open.increment) == (&value, increment));
            let mut records = [&orphan.fields, &current.fields].into_iter().flatten();
            let is_value = increment.is_none()
                && held_back.is_empty()
                && records.any(|fields| fields.get(&field) == value.as_ref());
            if is_open || is_value || loss.backup_candidates.contains(&id) {
                continue;
            }
            let operation = increment.map_or(Operation::replace_with(value), Operation::Increment);
            // Candidates of one mutation hold back the same operations, which must apply only once.
            let is_sibling = |change: &&mut Change| {
                !held_back.is_empty()
                    && !change.operations.contains_key(&field)
                    && held_back
                        .iter()
                        .all(|(field, held)| change.operations.get(field) == Some(held))
            };
            match changes.iter_mut().find(is_sibling) {
                Some(sibling) => _ = sibling.operations.insert(field.clone(), operation),
                None => {
                    held_back.insert(field.clone(), operation);
                    changes.push(Change::with_operations(Kind::Upsert, key.clone(), held_back));
                }
            }
        }
    }
    changes
}
