//! Preserves both sides of a conflict as candidates.
//!
//! The field keeps its current value, which is also recorded as the *incumbent* candidate, and the
//! writer's value becomes another candidate. An atomic mutation's other operations are *held back*
//! until one of its candidates is chosen. The candidates of one mutation form a *bundle*, whose
//! held-back operations are applied at most once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::decide::{Stop, check_weight};
use super::merge::{Draft, increment_failed};
use crate::record::candidate::{DeferredOperation, Snapshot, get_deferred_size_bytes};
use crate::record::{Author, Writer};
use crate::{
    CandidateId, FieldMap, FieldName, Operation, Operations, Sequence, StoredCandidate, Version,
};

/// The metadata shared by all candidates that one write opens.
pub(super) struct Opening {
    pub opened_at: (Version, Sequence),
    pub snapshot: Option<Arc<Snapshot>>,
}

impl Draft<'_> {
    /// Returns the metadata for this mutation's new candidates, with a snapshot of the draft.
    pub fn create_opening(&self) -> Opening {
        Opening {
            opened_at: (self.before.state.version.next(), self.sequence),
            snapshot: Some(Snapshot::capture(&self.before.key, &self.fields, self.read).into()),
        }
    }

    /// Gives a snapshot to candidates from a format that had none, before the record changes
    /// further.
    pub fn add_missing_snapshots(&mut self) {
        if self.candidates.iter().any(|candidate| candidate.snapshot.is_none()) {
            let snapshot = self.create_opening().snapshot;
            for candidate in
                self.candidates.iter_mut().filter(|candidate| candidate.snapshot.is_none())
            {
                candidate.snapshot.clone_from(&snapshot);
            }
        }
    }

    /// Removes the device's held-back operations on the fields that `operations` sets or unsets.
    /// Fields in `unseen_fields` are skipped, because the new operation may be the older of the
    /// two.
    pub fn cancel_held(
        &mut self,
        operations: &Operations,
        writer: &Writer,
        unseen_fields: &BTreeSet<FieldName>,
    ) {
        let is_replaced = |field: &FieldName| {
            operations.get(field).is_some_and(Operation::replaces) && !unseen_fields.contains(field)
        };
        for candidate in
            self.candidates.iter_mut().filter(|candidate| writer.made(&candidate.author))
        {
            candidate.held.retain(|field, _| !is_replaced(field));
        }
    }

    /// Applies an increment of `field` to the other values that it builds on: the writer's own
    /// earlier sets that are candidates or held back, and the incumbent for the current value.
    /// Choosing one of those would otherwise undo the increment.
    pub fn increment_candidates(
        &mut self,
        field: &FieldName,
        increment: &Operation,
        writer: &Writer,
    ) {
        if *increment == Operation::Increment(0) {
            return;
        }
        let current_version = self.stamp(field).map(|stamp| stamp.version);
        let next_version = self.before.state.version.next();
        for candidate in &mut self.candidates {
            if let Some(held) = candidate.held.get_mut(field)
                && held.operation.replaces()
                && writer.made(&held.writer.author)
                && let Ok(sum) = held.operation.then(increment)
            {
                held.operation = sum;
            }
            let builds_on_it = match candidate.incumbent {
                Some(version) => version == current_version.unwrap_or_default(),
                None => candidate.increment.is_none() && writer.made(&candidate.author),
            };
            if candidate.field == *field
                && builds_on_it
                && let Ok(sum) = increment.result(candidate.value.as_ref())
            {
                candidate.value = sum;
                candidate.incumbent = candidate.incumbent.and(Some(next_version));
            }
        }
    }

    /// Stores `conflicting` as candidates, and defers `held` until one of them is chosen. Each
    /// replaces the same device's earlier candidate on that field, unless the field is in
    /// `unseen_fields`.
    pub fn preserve(
        &mut self,
        conflicting: Operations,
        held: Operations,
        writer: &Writer,
        unseen_fields: &BTreeSet<FieldName>,
    ) -> Result<(), Stop> {
        if conflicting.is_empty() {
            return Ok(());
        }
        let is_replaced = |candidate: &mut StoredCandidate| {
            conflicting.contains_key(&candidate.field)
                && !unseen_fields.contains(&candidate.field)
                && writer.made(&candidate.author)
        };
        let replaced = self.candidates.extract_if(.., is_replaced);
        let inherited: BTreeMap<_, _> = replaced
            .filter(|candidate| candidate.bundle.is_some())
            .map(|candidate| (candidate.bundle, candidate.held))
            .collect();
        let bundles: BTreeSet<_> = inherited.keys().copied().collect();
        let own = held.into_iter().map(|(field, operation)| {
            (field, DeferredOperation { operation, writer: writer.clone() })
        });
        let held = combine(inherited.into_values().flatten().chain(own))?;

        let is_sibling = |candidate: &StoredCandidate| bundles.contains(&candidate.bundle);
        let sibling_count =
            self.candidates.iter().filter(|candidate| is_sibling(candidate)).count();
        check_weight(
            get_deferred_size_bytes(&held).saturating_mul(sibling_count + conflicting.len()),
        )?;
        // The next id is assigned below, to a conflicting value or an incumbent, so it is unique as
        // a bundle id.
        let (bundle, opening) = (self.next_id(), self.create_opening());
        // Move the device's candidates on other fields from the replaced bundles to the new one.
        for sibling in self.candidates.iter_mut().filter(|candidate| is_sibling(candidate)) {
            (sibling.bundle, sibling.held, sibling.opened_at) =
                (Some(bundle), held.clone(), opening.opened_at);
        }
        for (field, operation) in conflicting {
            self.add_incumbent(&field, &opening);
            let candidate = self.add_candidate(field, operation, writer.author.clone(), &opening);
            (candidate.bundle, candidate.held) = (Some(bundle), held.clone());
        }
        Ok(())
    }

    /// Records the current value of `field` as a candidate, so that it survives later ordinary
    /// writes. A field that was never set is attributed to the author of the record's origin.
    pub fn add_incumbent(&mut self, field: &FieldName, opening: &Opening) {
        let (version, author) = match self.stamp(field) {
            Some(stamp) => (stamp.version, stamp.author.clone()),
            None => (Version::ZERO, self.provenance.origin.author.clone()),
        };
        let is_listed = |candidate: &StoredCandidate| {
            candidate.field == *field && candidate.incumbent == Some(version)
        };
        if !self.candidates.iter().any(is_listed) {
            let current = Operation::replace_with(self.fields.get(field).cloned());
            self.add_candidate(field.clone(), current, author, opening).incumbent = Some(version);
        }
    }

    pub fn next_id(&self) -> CandidateId {
        CandidateId(self.provenance.last_candidate.0 + 1)
    }

    pub fn add_candidate(
        &mut self,
        field: FieldName,
        operation: Operation,
        author: Author,
        opening: &Opening,
    ) -> &mut StoredCandidate {
        let id = self.next_id();
        self.provenance.last_candidate = id;
        let (value, increment) = match operation {
            Operation::Set(value) => (Some(value), None),
            Operation::Unset => (None, None),
            Operation::Increment(amount) => (None, Some(amount)),
        };
        self.candidates.push(StoredCandidate {
            id,
            field,
            value,
            increment,
            author,
            incumbent: None,
            bundle: None,
            held: BTreeMap::new(),
            opened_at: opening.opened_at,
            snapshot: opening.snapshot.clone(),
        });
        self.candidates.last_mut().expect("a candidate was just pushed")
    }

    /// Returns the fields with all of this mutation's candidates chosen, or `None` if it made none.
    /// They are validated together because they were written together: a new start date may be
    /// valid only with its new end date.
    pub fn as_if_chosen(&self) -> Result<Option<FieldMap>, Stop> {
        let last_before = self.before.provenance.last_candidate;
        let new = self.candidates.iter().filter(|it| it.id > last_before && it.incumbent.is_none());
        let (mut fields, mut bundles) = (None, BTreeSet::new());
        for candidate in new {
            let fields = fields.get_or_insert_with(|| self.fields.clone());
            let result = match bundles.insert(candidate.bundle) {
                true => candidate.choose(fields),
                false => {
                    StoredCandidate { held: BTreeMap::new(), ..candidate.clone() }.choose(fields)
                }
            };
            result.map_err(|(field, error)| increment_failed(&field, error))?;
        }
        Ok(fields)
    }
}

/// Coalesces one device's held-back operations into one per field, in position order. A later set
/// replaces the earlier operation, and an increment adds to it.
fn combine(
    held: impl Iterator<Item = (FieldName, DeferredOperation)>,
) -> Result<BTreeMap<FieldName, DeferredOperation>, Stop> {
    let mut held: Vec<_> = held.collect();
    held.sort_by_key(|(_, held)| held.writer.author.position);
    let mut combined = BTreeMap::<FieldName, DeferredOperation>::new();
    for (field, mut later) in held {
        if let Some(earlier) = combined.remove(&field) {
            if !later.operation.replaces() {
                // If the result is a set, it must keep the base of the earlier operation.
                later.writer = earlier.writer;
            }
            let operation = earlier.operation.then(&later.operation);
            later.operation = operation.map_err(|error| increment_failed(&field, error))?;
        }
        combined.insert(field, later);
    }
    Ok(combined)
}
