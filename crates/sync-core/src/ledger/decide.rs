//! Evaluates one mutation against one record.
//!
//! Permissions, limits and preconditions are checked first. The mutation is then merged into a copy
//! of the record, and the result is validated. Evaluation changes no state: it returns what to
//! store, so that the caller can still discard the outcomes of a group that fails.

use std::collections::BTreeMap;

use super::Setting;
use super::merge::{Draft, MergeOptions};
use super::resolve::list_withdrawals;
use crate::history::log::Undo;
use crate::permissions::TypeScopes;
use crate::record::{Agreement, FieldVersion, Provenance, Writer};
use crate::{
    CandidateId, ClosedConflict, Contested, Decision, FieldName, Fields, Kind, LimitError,
    Mutation, Operation, Problem, Proposal, Reason, RecordId, RecordState, Refusal, Sequence,
    Status, StoredRecord, Version, digest,
};

/// The maximum size in bytes of a record with its candidates and stamps. It leaves room below the
/// codec's limit for what a log entry adds, so that every accepted write can be stored.
const MAX_WEIGHT: usize = 12 << 20;
const MAX_PROBLEMS: usize = 100;
const MAX_PROBLEM_BYTES: usize = 1000;
/// Only the writes queued behind a create need its agreement, so a record keeps only the latest
/// few.
const MAX_AGREEMENTS: usize = 8;

/// A processed mutation.
pub(super) struct Outcome {
    pub status: Status,
    pub decisions: BTreeMap<FieldName, Decision>,
    pub refusal: Option<Refusal>,
    /// The record to store, and its undo. If there is no undo, only the provenance has changed.
    pub change: Option<(StoredRecord, Option<Undo>)>,
    pub closed: Option<ClosedConflict>,
}

impl Outcome {
    pub fn unchanged(status: Status) -> Self {
        Self { status, decisions: BTreeMap::new(), refusal: None, change: None, closed: None }
    }

    pub fn refused(mut refusal: Refusal) -> Self {
        refusal.problems.truncate(MAX_PROBLEMS);
        for Problem { code, message, .. } in &mut refusal.problems {
            for text in [code, message] {
                text.truncate(text.floor_char_boundary(MAX_PROBLEM_BYTES));
            }
        }
        let status = refusal.status();
        Self { refusal: Some(refusal), ..Self::unchanged(status) }
    }

    /// Frees the record's contents after a later member of the group has superseded them. A group
    /// could otherwise keep a thousand copies of a large record in memory.
    pub fn strip_to_version(&mut self) {
        if let Some((StoredRecord { state, provenance, .. }, _)) = &mut self.change {
            *state = RecordState { version: state.version, ..RecordState::default() };
            provenance.changed.clear();
        }
    }

    pub fn record(&self) -> Option<&StoredRecord> {
        self.change.as_ref().map(|(record, _)| record)
    }
}

/// Why a mutation has no effect.
pub(super) enum Stop {
    Refused(Refusal),
    Pull(Contested),
}

impl From<LimitError> for Stop {
    fn from(error: LimitError) -> Self {
        Self::Refused(error.into())
    }
}

pub(super) fn create_rejection(
    reason: Reason,
    field: Option<&FieldName>,
    message: impl ToString,
) -> Stop {
    Stop::Refused(Refusal::new(reason, field, message))
}

pub(super) fn check_weight(weight: usize) -> Result<(), LimitError> {
    LimitError::check("bytes in a record with its conflicts", weight, MAX_WEIGHT)
}

/// One mutation, and the context needed to evaluate it.
pub(super) struct MutationEvaluator<'a> {
    pub setting: Setting<'a>,
    pub scopes: &'a TypeScopes,
    pub mutation: &'a Mutation,
    pub writer: Writer,
    /// The sequence that the mutation's commit will have.
    pub sequence: Sequence,
    /// The handle that the mutation was sent with, if the server assigned the record's id.
    pub handle: Option<&'a RecordId>,
    pub is_in_group: bool,
    /// Whether the mutation's group increments or creates, and so must not take effect twice.
    pub is_in_transition: bool,
}

impl MutationEvaluator<'_> {
    pub fn decide(&self, record: Option<&StoredRecord>) -> Result<Outcome, Stop> {
        let kind = &self.mutation.change.kind;
        let version = record.map_or(Version::ZERO, |record| record.state.version);
        let fields = record.and_then(|record| record.state.fields.as_ref());
        if !matches!(kind, Kind::Withdraw(_)) {
            self.validate_mutation(version, fields)?;
        }
        if let Some(veto) = self.setting.vetoes.get(&self.writer.author) {
            return Err(Stop::Refused(veto.clone()));
        }
        if let Kind::Withdraw(ids) = kind {
            return self.withdraw(record, ids);
        }

        let deleted = || {
            let message =
                "the record was deleted; requeue the write to create it again, or dismiss it";
            Err(create_rejection(Reason::RecordDeleted, None, message))
        };
        let Some(record) = record else {
            return match kind {
                Kind::Create | Kind::Upsert => self.edit(&self.fresh(None), true),
                Kind::Delete => Ok(Outcome::unchanged(Status::Noop)),
                _ => Err(create_rejection(Reason::RecordNotFound, None, "there is no such record")),
            };
        };
        let knew = self.knew_origin(&record.provenance);
        // An upsert with no base does not target a specific incarnation of the id, so it merges.
        let unbound = *kind == Kind::Upsert && self.writer.base == Version::ZERO;
        let for_earlier_life = record.provenance.origin.version > Version(1) && !knew && !unbound;
        match (kind, fields) {
            (Kind::Delete, _) => self.delete(record, knew),
            (Kind::Create | Kind::Upsert, None) if knew => {
                self.edit(&self.fresh(Some(record)), true)
            }
            (_, None) => deleted(),
            (Kind::Create, Some(fields)) => self.create_again(record, fields),
            _ if for_earlier_life => deleted(),
            _ => self.edit(record, false),
        }
    }

    /// Evaluates a create of a record that already exists. It is a no-op if its fields equal the
    /// record's current or original fields. In a group it is always rejected, since a no-op would
    /// let the other members take effect twice.
    fn create_again(&self, record: &StoredRecord, current: &Fields) -> Result<Outcome, Stop> {
        let message = "the record exists already; review it, then requeue or dismiss the write";
        let exists = || Err(create_rejection(Reason::RecordExists, None, message));
        let operations = &self.mutation.change.operations;
        if self.is_in_group
            || self.writer.author.device.is_none()
            || !operations.values().all(Operation::replaces)
        {
            return exists();
        }
        let values = operations.iter().filter_map(|(field, operation)| match operation {
            Operation::Set(value) => Some((field.clone(), value.clone())),
            _ => None,
        });
        let (fields, provenance) = (Fields::from(&values.collect()), &record.provenance);
        let version = if fields == *current {
            record.state.version
        } else if provenance.created_digest == Some(digest(fields.as_json().as_bytes()))
            && self.scopes.read.allows(&record.key, &fields)
        {
            provenance.origin.version
        } else {
            return exists();
        };
        let mut record = record.clone();
        let agreements = &mut record.provenance.agreements;
        agreements.push(Agreement { author: self.writer.author.clone(), version });
        agreements.drain(..agreements.len().saturating_sub(MAX_AGREEMENTS));
        Ok(Outcome { change: Some((record, None)), ..Outcome::unchanged(Status::Noop) })
    }

    /// Evaluates a withdrawal. It needs no permission, since it closes only the writer's own
    /// candidates. It must repeat their operations exactly, because the device keeps that copy as
    /// an undelivered write.
    fn withdraw(
        &self,
        record: Option<&StoredRecord>,
        ids: &[CandidateId],
    ) -> Result<Outcome, Stop> {
        if let Some((record, stream)) = record.zip(self.writer.author.stream())
            && let Some(fields) = &record.state.fields
            && !self.scopes.read.allows(&record.key, fields)
            && list_withdrawals(record, &stream).contains(&self.mutation.change)
        {
            let mut draft = Draft::new(self.setting, &self.scopes.read, self.sequence, record);
            let closed = self.closing(record, draft.withdraw(ids), None);
            let (record, undo) = draft.finish(fields.clone(), &self.writer);
            let change = Some((record, Some(undo)));
            return Ok(Outcome { change, closed, ..Outcome::unchanged(Status::Applied) });
        }
        let message = "the candidates have changed, or the record is readable again; pull again";
        Err(create_rejection(Reason::StaleResolution, None, message))
    }

    /// Runs the checks that precede merging. Permission is checked first, so that no other
    /// rejection reveals anything about a record that the writer may not read.
    fn validate_mutation(&self, version: Version, fields: Option<&Fields>) -> Result<(), Stop> {
        let Mutation { change, expected_version, .. } = self.mutation;
        self.permit(fields)?;
        change.check().map_err(|error| create_rejection(Reason::Invalid, None, error))?;
        self.setting.limits.check_mutation(self.mutation)?;
        if change.key.id.is_handle() {
            let message = "the id is a handle, and no create in this write goes under it";
            return Err(create_rejection(Reason::UnknownHandle, None, message));
        }
        if let Some(expected) = expected_version.filter(|expected| *expected != version) {
            // Rules cannot be evaluated on a deleted record, so do not reveal its version.
            let found = fields
                .map_or("there is no record".into(), |_| format!("the record is at {version}"));
            let message = format!("expected version {expected}, and {found}");
            return Err(create_rejection(Reason::PreconditionFailed, None, message));
        }
        for (field, expected) in &change.expected_fields {
            let actual = fields.and_then(|fields| fields.get(field.as_str()));
            if actual.unwrap_or_else(|| ().into()) != *expected {
                let message = format!(
                    "expected {expected}, and the record does not have that value; review the \
                     record, and dismiss the write if it is no longer needed"
                );
                return Err(create_rejection(Reason::PreconditionFailed, Some(field), message));
            }
        }
        if self.writer.base > version {
            let message = format!("based on version {}, which does not exist", self.writer.base);
            return Err(create_rejection(Reason::FutureBase, None, message));
        }
        Ok(())
    }

    fn permit(&self, fields: Option<&Fields>) -> Result<(), Stop> {
        let key = &self.mutation.change.key;
        let allowed = match fields {
            Some(fields) => self.scopes.write.allows(key, fields),
            None => self.scopes.write.has_type(&key.record_type),
        };
        allowed.then_some(()).ok_or_else(|| {
            create_rejection(Reason::Forbidden, None, "you may not make this change")
        })
    }

    /// Checks a proposed record against the write scope and the host's validator.
    pub fn approve(&self, before: Option<&Fields>, after: Option<&Fields>) -> Result<(), Stop> {
        self.permit(after)?;
        let (space, key) = (self.setting.space, &self.mutation.change.key);
        let proposal = Proposal { space, key, before, after, user: &self.writer.author.user };
        match self.setting.host.validate(&proposal) {
            problems if problems.is_empty() => Ok(()),
            problems => Err(Stop::Refused(Refusal { reason: Reason::ValidationFailed, problems })),
        }
    }

    /// Whether the writer knew of the record's last delete or re-creation.
    fn knew_origin(&self, provenance: &Provenance) -> bool {
        self.writer.base >= provenance.origin.version
            || self.writer.made(&provenance.origin.author)
            || self.mutation.synced >= provenance.origin.sequence
    }

    /// Returns an empty record at the version of `earlier`, with this write as its origin. It is
    /// the starting point for a new incarnation or a tombstone.
    pub fn fresh(&self, earlier: Option<&StoredRecord>) -> StoredRecord {
        let version = earlier.map_or(Version::ZERO, |record| record.state.version);
        let provenance = Provenance {
            origin: FieldVersion {
                version: version.next(),
                sequence: self.sequence,
                author: self.writer.author.clone(),
                is_increment: false,
                foreign: Version::ZERO,
            },
            created_digest: None,
            handle: self.handle.cloned(),
            agreements: Vec::new(),
            changed: BTreeMap::new(),
            forgotten: None,
            last_candidate: earlier.map_or(CandidateId(0), |it| it.provenance.last_candidate),
        };
        let state = RecordState { version, ..RecordState::default() };
        StoredRecord { key: self.mutation.change.key.clone(), state, provenance }
    }

    fn edit(&self, record: &StoredRecord, creating: bool) -> Result<Outcome, Stop> {
        let (change, limits) = (&self.mutation.change, self.setting.limits);
        let options = MergeOptions::new(self.mutation, self.is_in_transition);
        let mut draft = Draft::new(self.setting, &self.scopes.read, self.sequence, record);
        let mut closed = None;
        match &change.kind {
            _ if creating => draft.fill(&change.operations, &self.writer)?,
            Kind::Resolve(resolution) => {
                let may_agree = !self.is_in_group;
                let candidates = draft.resolve(
                    resolution,
                    &change.operations,
                    &self.writer,
                    options,
                    may_agree,
                )?;
                closed = self.closing(record, candidates, resolution.chosen);
            }
            _ => draft.merge(&change.operations, &self.writer, options)?,
        }
        let outcome = Outcome {
            decisions: draft.decisions.clone(),
            closed,
            ..Outcome::unchanged(draft.status())
        };
        if !draft.changes_anything() {
            return Ok(outcome);
        }

        let before = record.state.fields.as_ref();
        let after = Fields::from(&draft.fields);
        if before != Some(&after) {
            limits.check_record(draft.fields.len(), after.as_json().len())?;
            self.approve(before, Some(&after))?;
        }
        // A resolve only reopens held-back operations. Those were checked when they were written,
        // and are checked again if they are chosen.
        if !matches!(change.kind, Kind::Resolve(_)) {
            self.check_new_candidates(&draft)?;
        }
        // Before the first edit, store a digest of the original fields, so that a later create with
        // the same fields is still recognised.
        let StoredRecord { state, provenance, .. } = draft.before;
        if !creating
            && provenance.created_digest.is_none()
            && provenance.changed.is_empty()
            && provenance.forgotten.is_none()
        {
            draft.provenance.created_digest =
                state.fields.as_ref().map(|fields| digest(fields.as_json().as_bytes()));
        }
        let (record, undo) = draft.finish(after, &self.writer);
        check_weight(record.weight())?;
        Ok(Outcome { change: Some((record, Some(undo))), ..outcome })
    }

    fn check_new_candidates(&self, draft: &Draft) -> Result<(), Stop> {
        let (before, limits) = (&draft.before.state, self.setting.limits);
        if let Some(chosen) = draft.as_if_chosen()? {
            let fields = Fields::from(&chosen);
            limits.check_record(chosen.len(), fields.as_json().len())?;
            self.approve(before.fields.as_ref(), Some(&fields))?;
        }
        if draft.candidates.len() > limits.candidates.max(before.candidates.len()) {
            let message = format!("the record has {} open candidates already", limits.candidates);
            return Err(create_rejection(Reason::TooManyCandidates, None, message));
        }
        Ok(())
    }

    pub fn closing(
        &self,
        record: &StoredRecord,
        candidates: Vec<crate::StoredCandidate>,
        chosen: Option<CandidateId>,
    ) -> Option<ClosedConflict> {
        (!candidates.is_empty()).then(|| ClosedConflict {
            key: record.key.clone(),
            version: record.state.version.next(),
            closed_by: self.writer.author.clone(),
            chosen,
            candidates,
        })
    }
}
