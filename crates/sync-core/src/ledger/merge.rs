//! Merges a mutation into a record, field by field.
//!
//! A set or an unset conflicts if its writer has not seen the field's last change; an increment
//! never conflicts. Every operation is planned before any is applied, because one conflict can
//! reject the mutation or hold back its other fields.

use std::collections::{BTreeMap, BTreeSet};

use super::Setting;
use super::decide::{Stop, create_rejection};
use crate::history::log::Undo;
use crate::record::{FieldVersion, Provenance, Writer};
use crate::{
    Contested, Decision, FieldConflict, FieldMap, FieldName, Fields, IncrementError, Mutation,
    OnConflict, Operation, Operations, Policy, Reason, RecordState, Scope, Sequence, Status,
    StoredCandidate, StoredRecord, Value, Version,
};

/// A working copy of a record, which one mutation modifies.
pub(super) struct Draft<'a> {
    setting: Setting<'a>,
    /// What the mutation's writer may read.
    pub read: &'a Scope,
    /// The sequence that the mutation's commit will have.
    pub sequence: Sequence,
    pub before: &'a StoredRecord,
    pub fields: FieldMap,
    pub candidates: Vec<StoredCandidate>,
    pub provenance: Provenance,
    pub decisions: BTreeMap<FieldName, Decision>,
    /// The earlier value of each field that was written.
    touched: BTreeMap<FieldName, Option<Value>>,
    /// Whether any part of the mutation was applied.
    pub took_effect: bool,
}

/// The inputs to a merge other than the operations and their writer.
#[derive(Clone, Copy)]
pub(super) struct MergeOptions<'a> {
    on_conflict: OnConflict,
    atomic: bool,
    /// The fields that count as unseen regardless of the writer's base.
    pub unseen_fields: &'a BTreeSet<FieldName>,
    /// The precondition, which has already passed. The writer has therefore seen these values.
    expected_fields: &'a FieldMap,
    /// In a group that increments or creates: the fields whose sets are not state transitions.
    transition_exemptions: Option<&'a BTreeSet<FieldName>>,
}

impl<'a> MergeOptions<'a> {
    /// The options for merging an operation that a candidate held back.
    pub const HELD_BACK: Self = Self {
        on_conflict: OnConflict::Preserve,
        atomic: false,
        unseen_fields: &BTreeSet::new(),
        expected_fields: &FieldMap::new(),
        transition_exemptions: None,
    };

    pub fn new(mutation: &'a Mutation, is_in_transition: bool) -> Self {
        Self {
            on_conflict: mutation.on_conflict,
            atomic: mutation.atomic,
            unseen_fields: &mutation.unseen_fields,
            expected_fields: &mutation.change.expected_fields,
            transition_exemptions: is_in_transition.then_some(&mutation.unchanged_fields),
        }
    }
}

/// What to do with one operation.
enum Plan {
    /// The field already has the requested value.
    Nothing,
    Apply,
    Settled(Policy),
    /// Return the conflicting value to the writer, and store nothing.
    Pull,
    /// Another writer has made the same state transition, so the group must not be applied.
    RepeatedTransition,
}

const CHANGED_BY_ANOTHER: &str = "somebody else changed this field; review its current value, then \
                                  requeue or dismiss the write";

pub(super) fn increment_failed(field: &FieldName, error: IncrementError) -> Stop {
    let reason = match error {
        IncrementError::NotAnInteger => Reason::NotAnInteger,
        IncrementError::Overflow => Reason::Overflow,
    };
    create_rejection(reason, Some(field), error)
}

impl<'a> Draft<'a> {
    pub fn new(
        setting: Setting<'a>,
        read: &'a Scope,
        sequence: Sequence,
        before: &'a StoredRecord,
    ) -> Self {
        let mut draft = Self {
            setting,
            read,
            sequence,
            before,
            fields: before.state.fields.as_ref().map(Fields::to_map).unwrap_or_default(),
            candidates: before.state.candidates.clone(),
            provenance: before.provenance.clone(),
            decisions: BTreeMap::new(),
            touched: BTreeMap::new(),
            took_effect: false,
        };
        draft.add_missing_snapshots();
        draft
    }

    /// Sets the initial fields of a new record. Only increments get their own stamp; the origin's
    /// stamp covers the other fields.
    pub fn fill(&mut self, operations: &Operations, writer: &Writer) -> Result<(), Stop> {
        self.took_effect = true;
        operations.iter().try_for_each(|(field, operation)| match operation {
            Operation::Increment(_) => self.write(field, operation, writer, Version::ZERO),
            _ => operation
                .apply(&mut self.fields, field)
                .map_err(|error| increment_failed(field, error)),
        })
    }

    pub fn merge(
        &mut self,
        operations: &Operations,
        writer: &Writer,
        options: MergeOptions,
    ) -> Result<(), Stop> {
        let plans = operations.iter().map(|(field, operation)| {
            (field, operation, self.plan(field, operation, writer, options))
        });
        let plans: Vec<_> = plans.collect();
        for (field, _, plan) in &plans {
            let message = match plan {
                Plan::Settled(Policy::Reject) => CHANGED_BY_ANOTHER,
                // If they were held back, the other operations would be applied later without a
                // check of the precondition.
                Plan::Settled(Policy::Preserve) if !options.expected_fields.is_empty() => {
                    CHANGED_BY_ANOTHER
                }
                Plan::RepeatedTransition => {
                    "somebody else has already set this field to the same value, so the group would \
                     take effect twice; dismiss it, or requeue it with overwrite to apply it again"
                }
                _ => continue,
            };
            return Err(create_rejection(Reason::Conflict, Some(field), message));
        }
        if plans.iter().any(|(_, _, plan)| matches!(plan, Plan::Pull)) {
            let plans = plans.iter().map(|(field, _, plan)| (*field, plan));
            return Err(Stop::Pull(self.describe_contested(plans)));
        }
        self.cancel_held(operations, writer, options.unseen_fields);

        let holds = options.atomic
            && plans.iter().any(|(_, _, plan)| matches!(plan, Plan::Settled(Policy::Preserve)));
        let (mut conflicting, mut held) = (Operations::new(), Operations::new());
        for (field, operation, plan) in plans {
            let decision = match plan {
                Plan::Nothing => continue,
                Plan::Settled(Policy::Preserve) => {
                    conflicting.insert(field.clone(), operation.clone());
                    Decision::Preserved
                }
                Plan::Settled(Policy::ServerWins) => Decision::ServerWins,
                _ if holds => {
                    held.insert(field.clone(), operation.clone());
                    Decision::HeldBack
                }
                Plan::Settled(Policy::ClientWins) => {
                    // The other writer's value is fully replaced, so it must not make this writer's
                    // next edit conflict.
                    self.write(field, operation, writer, writer.base)?;
                    Decision::ClientWins
                }
                Plan::Settled(Policy::Merged(value)) => {
                    self.apply(field, &Operation::replace_with(value), writer)?;
                    Decision::Merged
                }
                _ => {
                    self.apply(field, operation, writer)?;
                    continue;
                }
            };
            self.decisions.insert(field.clone(), decision);
        }
        self.preserve(conflicting, held, writer, options.unseen_fields)
    }

    /// Whether `writer` has seen the field's current value.
    pub fn has_seen(&self, field: &FieldName, writer: &Writer, options: MergeOptions) -> bool {
        options.expected_fields.contains_key(field)
            || (!options.unseen_fields.contains(field)
                && self.stamp(field).is_none_or(|stamp| writer.has_seen(stamp)))
    }

    fn plan(
        &self,
        field: &FieldName,
        operation: &Operation,
        writer: &Writer,
        options: MergeOptions,
    ) -> Plan {
        let current = self.fields.get(field);
        let proposed = match operation {
            Operation::Set(value) => Some(value),
            Operation::Unset => None,
            Operation::Increment(_) => return Plan::Apply,
        };
        let is_equal = proposed == current;
        if self.has_seen(field, writer, options) {
            return if is_equal { Plan::Nothing } else { Plan::Apply };
        }
        // An equal value is not a conflict, with two exceptions: an increment reached it by
        // coincidence, or the rest of the group would repeat the effects of a state transition.
        let was_incremented = self.stamp(field).is_some_and(|stamp| stamp.is_increment);
        let is_transition =
            options.transition_exemptions.is_some_and(|exempt| !exempt.contains(field));
        if is_equal && !was_incremented && !is_transition {
            return Plan::Nothing;
        }
        let (key, user) = (&self.before.key, &writer.author.user);
        let policy =
            self.setting.host.policy(&FieldConflict { key, field, current, proposed, user });
        match (policy, options.on_conflict) {
            (Policy::Preserve, OnConflict::Overwrite) | (Policy::ClientWins, _) => {
                Plan::Settled(Policy::ClientWins)
            }
            _ if is_equal && is_transition => Plan::RepeatedTransition,
            (Policy::Preserve, OnConflict::Pull) => Plan::Pull,
            (policy, _) => Plan::Settled(policy),
        }
    }

    /// Lists every conflicting field, including those that a policy resolves. The writer needs all
    /// of them, because its rebased mutation counts as having seen every field.
    fn describe_contested<'p>(
        &self,
        plans: impl Iterator<Item = (&'p FieldName, &'p Plan)>,
    ) -> Contested {
        let (values, absent, policies) = Default::default();
        let mut contested =
            Contested { version: self.before.state.version, values, absent, policies };
        for (field, plan) in plans {
            let decision = match plan {
                Plan::Pull => None,
                Plan::Settled(Policy::ServerWins) => Some(Decision::ServerWins),
                Plan::Settled(Policy::ClientWins) => Some(Decision::ClientWins),
                Plan::Settled(Policy::Merged(_)) => Some(Decision::Merged),
                _ => continue,
            };
            contested.policies.extend(decision.map(|decision| (field.clone(), decision)));
            match self.fields.get(field) {
                Some(value) => _ = contested.values.insert(field.clone(), value.clone()),
                None => contested.absent.push(field.clone()),
            }
        }
        contested
    }

    pub fn stamp(&self, field: &FieldName) -> Option<&FieldVersion> {
        self.provenance.stamp(field.as_str(), self.fields.contains_key(field))
    }

    /// Applies `operation`, and records the last change by another writer that the result depends
    /// on.
    pub fn apply(
        &mut self,
        field: &FieldName,
        operation: &Operation,
        writer: &Writer,
    ) -> Result<(), Stop> {
        let foreign = match self.stamp(field) {
            Some(stamp) if writer.made(&stamp.author) => stamp.foreign,
            Some(stamp) => stamp.version,
            None => Version::ZERO,
        };
        if !operation.replaces() {
            self.increment_candidates(field, operation, writer);
        }
        self.write(field, operation, writer, foreign)
    }

    fn write(
        &mut self,
        field: &FieldName,
        operation: &Operation,
        writer: &Writer,
        foreign: Version,
    ) -> Result<(), Stop> {
        let earlier = self.fields.get(field).cloned();
        operation.apply(&mut self.fields, field).map_err(|error| increment_failed(field, error))?;
        if self.fields.get(field) != earlier.as_ref() {
            let stamp = FieldVersion {
                version: self.before.state.version.next(),
                sequence: self.sequence,
                author: writer.author.clone(),
                is_increment: !operation.replaces(),
                foreign,
            };
            self.provenance.changed.insert(field.clone(), stamp);
            self.touched.entry(field.clone()).or_insert(earlier);
            self.took_effect = true;
        }
        Ok(())
    }

    pub fn status(&self) -> Status {
        let lost = |it: &Decision| matches!(it, Decision::Preserved | Decision::ServerWins);
        match (self.took_effect, self.decisions.values().any(lost)) {
            (true, false) => Status::Applied,
            (false, false) => Status::Noop,
            (true, true) => Status::Partial,
            (false, true) => Status::Conflict,
        }
    }

    pub fn changes_anything(&self) -> bool {
        self.took_effect
            || self.provenance.last_candidate != self.before.provenance.last_candidate
            || self.candidates.iter().map(|candidate| (candidate.id, &candidate.held)).ne(self
                .before
                .state
                .candidates
                .iter()
                .map(|candidate| (candidate.id, &candidate.held)))
    }

    /// Returns the new record and its undo. `fields` must be the draft's fields, encoded as JSON.
    pub fn finish(mut self, fields: Fields, writer: &Writer) -> (StoredRecord, Undo) {
        self.forget_absent_fields(writer);
        let version = self.before.state.version.next();
        let state = RecordState { version, fields: Some(fields), candidates: self.candidates };
        let undo = Undo::between(&self.before.state, &state, self.touched);
        (StoredRecord { key: self.before.key.clone(), state, provenance: self.provenance }, undo)
    }

    /// Bounds the number of stamps for absent fields. A record used as a map would otherwise keep a
    /// stamp for every key that it ever had. One stamp replaces the oldest ones, which can cause a
    /// spurious conflict but never hides a real one.
    fn forget_absent_fields(&mut self, writer: &Writer) {
        let Provenance { changed, forgotten, .. } = &mut self.provenance;
        let limit = self.setting.limits.fields;
        if changed.len() <= limit {
            return;
        }
        let absent = changed.iter().filter(|(field, _)| !self.fields.contains_key(*field));
        let mut absent: Vec<_> =
            absent.map(|(field, stamp)| (stamp.version, field.clone())).collect();
        absent.sort();
        for (_, field) in &absent[..absent.len().saturating_sub(limit)] {
            let Some(mut stamp) = changed.remove(field) else { continue };
            if let Some(older) = forgotten {
                let both_own = writer.made(&older.author) && writer.made(&stamp.author);
                stamp.foreign =
                    stamp.foreign.max(if both_own { older.foreign } else { older.version });
            }
            *forgotten = Some(stamp);
        }
    }
}
