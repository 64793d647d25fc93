//! Merging a write on the device, when the server responds with `pull_required`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sync_core::{Contested, FieldName, Mutation, OnConflict, Operation, RecordKey, Value};
use sync_outbox::Report;

use super::SyncShared;

/// A field that this device and another device have both changed. `None` means that the field is absent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Rivals<'a> {
    /// The record.
    pub key: &'a RecordKey,
    /// The field.
    pub field: &'a FieldName,
    /// The value that this device wrote.
    pub mine: Option<&'a Value>,
    /// The server's value.
    pub theirs: Option<&'a Value>,
}

/// Merges two conflicting values, or returns `None` if it cannot, in which case both are kept as a conflict.
pub type Merge = dyn Fn(&Rivals) -> Option<Value> + Send + Sync;

/// Merges with the app's function, except the fields that a server policy resolves. If there is no function, or it
/// cannot merge, the write is sent again as it was and asks to keep both values.
pub(super) fn rebase(shared: &SyncShared, mutation: Mutation, contested: &Contested) -> Report {
    let merge_all = || {
        let (merge, mut merged) = (shared.merge.as_ref()?, mutation.clone());
        for field in contested.values.keys().chain(&contested.absent) {
            if contested.policies.contains_key(field) {
                merged.unseen_fields.insert(field.clone());
                continue;
            }
            // The device's own newer value may be in a candidate, which the function is not shown.
            if mutation.unseen_fields.contains(field) {
                return None;
            }
            let mine = mutation.change.operations.get(field)?.result(None).ok()?;
            let rivals = Rivals {
                key: &mutation.change.key,
                field,
                mine: mine.as_ref(),
                theirs: contested.values.get(field),
            };
            merged.change.operations.insert(field.clone(), Operation::Set(merge(&rivals)?));
        }
        shared.database.settings.limits.check_mutation(&merged).ok().map(|()| merged)
    };
    match catch_unwind(AssertUnwindSafe(merge_all)) {
        Ok(Some(merged)) => Report::Rebase {
            base: contested.version,
            operations: merged.change.operations,
            on_conflict: OnConflict::Pull,
            unseen_fields: merged.unseen_fields,
        },
        _ => Report::Rebase {
            base: mutation.base,
            operations: mutation.change.operations,
            on_conflict: OnConflict::Preserve,
            unseen_fields: mutation.unseen_fields,
        },
    }
}
