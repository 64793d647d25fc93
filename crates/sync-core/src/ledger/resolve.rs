//! Closes candidates, through a resolve or their author's withdrawal.
//!
//! A held-back operation is never lost silently when its candidates close. It is applied, becomes a
//! conflict on its own field, is returned to its author, or is discarded at the resolver's request.

use std::collections::{BTreeMap, BTreeSet};

use super::candidates::Opening;
use super::decide::{Stop, create_rejection};
use super::merge::{Draft, MergeOptions};
use crate::record::Writer;
use crate::record::candidate::DeferredOperation;
use crate::{
    CandidateId, Change, FieldName, Kind, OnHeldBack, Operations, Reason, Resolution,
    StoredCandidate, StoredRecord, StreamId,
};

impl Draft<'_> {
    /// Sets the field, processes the held-back operations of the closed candidates, and returns
    /// those candidates.
    ///
    /// If `may_agree` is true, it is not an error that another writer has already resolved the
    /// conflict to the same value.
    pub fn resolve(
        &mut self,
        resolution: &Resolution,
        operations: &Operations,
        writer: &Writer,
        options: MergeOptions,
        may_agree: bool,
    ) -> Result<Vec<StoredCandidate>, Stop> {
        let (field, operation) = operations.first_key_value().expect("the change was checked");
        let named: BTreeSet<CandidateId> = resolution.closes.iter().copied().collect();
        let is_named = |candidate: &mut StoredCandidate| {
            candidate.field == *field && named.contains(&candidate.id)
        };
        let mut closed: Vec<_> = self.candidates.extract_if(.., is_named).collect();
        let chosen =
            closed.iter().find(|candidate| Some(candidate.id) == resolution.chosen).cloned();
        // The resolver's own increments may have changed the chosen value since the resolver saw
        // it.
        let was_incremented = self
            .stamp(field)
            .is_some_and(|stamp| stamp.is_increment && stamp.version > writer.base);
        let operation = match &chosen {
            Some(chosen) if chosen.increment.is_some() || was_incremented => chosen.to_operation(),
            _ => operation.clone(),
        };

        // Detect an earlier resolve to the same value. A resolve closes the incumbent, whereas
        // replacing a candidate leaves the incumbent open.
        let agrees = may_agree
            && closed.len() < named.len()
            && named.last() <= Some(&self.provenance.last_candidate)
            && closed.iter().all(|candidate| candidate.incumbent.is_none())
            && operation.replaces()
            && operation.result(None).is_ok_and(|value| value.as_ref() == self.fields.get(field));
        let reject = |cause: &str| {
            let message = format!("{cause}; dismiss this write, and resolve what is still open");
            Err(create_rejection(Reason::StaleResolution, Some(field), message))
        };
        if !agrees && closed.len() < named.len() {
            return reject("a candidate was settled or replaced meanwhile");
        }
        let needs_current_value = operation.replaces() || options.unseen_fields.contains(field);
        if !agrees && needs_current_value && !self.has_seen(field, writer, options) {
            return reject("the field changed meanwhile");
        }
        if closed.is_empty() {
            return Ok(closed);
        }
        self.apply(field, &operation, writer)?;
        self.took_effect = true;

        let mut bundles = BTreeSet::new();
        for carrier in chosen.iter().chain(&closed).filter(|carrier| bundles.insert(carrier.bundle))
        {
            match resolution.on_held_back {
                _ if Some(carrier.id) == resolution.chosen => self.apply_held(carrier)?,
                OnHeldBack::Apply => self.apply_held(carrier)?,
                // Discard only if the resolver saw all of the held-back operations. More may have
                // been added since its base.
                OnHeldBack::Discard if carrier.opened_at.0 <= writer.base => {}
                _ => self.reopen_held(carrier),
            }
        }
        closed.extend(self.close_lone_incumbents(field));
        Ok(closed)
    }

    /// Applies the held-back operations of `carrier`, and removes them from the rest of its bundle.
    fn apply_held(&mut self, carrier: &StoredCandidate) -> Result<(), Stop> {
        for sibling in self.candidates.iter_mut().filter(|sibling| sibling.bundle == carrier.bundle)
        {
            sibling.held.clear();
        }
        for (field, DeferredOperation { operation, writer }) in &carrier.held {
            let operation = Operations::from([(field.clone(), operation.clone())]);
            self.merge(&operation, writer, MergeOptions::HELD_BACK)?;
        }
        Ok(())
    }

    /// If `carrier` was the last open candidate of its bundle, turns each of its held-back
    /// operations into a conflict.
    fn reopen_held(&mut self, carrier: &StoredCandidate) {
        if carrier.held.is_empty()
            || self.candidates.iter().any(|open| open.bundle == carrier.bundle)
        {
            return;
        }
        // The new candidates inherit the version and the visibility snapshot of `carrier`.
        let inherited =
            Opening { opened_at: carrier.opened_at, snapshot: carrier.snapshot.clone() };
        let opening = self.create_opening();
        for (field, DeferredOperation { operation, writer }) in &carrier.held {
            let current = self.fields.get(field);
            if operation.result(current).is_ok_and(|result| result.as_ref() == current) {
                continue;
            }
            self.add_incumbent(field, &opening);
            let bundle = Some(self.next_id());
            self.add_candidate(
                field.clone(),
                operation.clone(),
                writer.author.clone(),
                &inherited,
            )
            .bundle = bundle;
        }
    }

    /// Closes the incumbents of `field` if it has no other candidates. Each is the current value,
    /// or was replaced by an ordinary write. An incumbent that the resolver cannot read could
    /// otherwise stay open forever.
    fn close_lone_incumbents(&mut self, field: &FieldName) -> Vec<StoredCandidate> {
        let is_conflicting = |candidate: &StoredCandidate| {
            candidate.field == *field && candidate.incumbent.is_none()
        };
        if self.candidates.iter().any(is_conflicting) {
            return Vec::new();
        }
        self.candidates.extract_if(.., |candidate| candidate.field == *field).collect()
    }

    /// Closes the candidates that a [withdrawal](list_withdrawals) names, and returns them.
    pub fn withdraw(&mut self, ids: &[CandidateId]) -> Vec<StoredCandidate> {
        let mut closed: Vec<_> =
            self.candidates.extract_if(.., |candidate| ids.contains(&candidate.id)).collect();
        let fields = Vec::from_iter(closed.iter().map(|candidate| candidate.field.clone()));
        for field in &fields {
            closed.extend(self.close_lone_incumbents(field));
        }
        self.took_effect = true;
        closed
    }
}

/// Returns one withdrawal for each bundle of `stream`'s open candidates, with all of the bundle's
/// operations.
pub(crate) fn list_withdrawals(record: &StoredRecord, stream: &StreamId) -> Vec<Change> {
    let mut bundles = BTreeMap::<_, Vec<&StoredCandidate>>::new();
    for candidate in &record.state.candidates {
        if candidate.incumbent.is_none() && candidate.author.stream().as_ref() == Some(stream) {
            bundles.entry(candidate.bundle).or_default().push(candidate);
        }
    }
    let to_withdrawal = |candidates: Vec<&StoredCandidate>| {
        let conflicting =
            candidates.iter().map(|candidate| (candidate.field.clone(), candidate.to_operation()));
        let mut operations = Operations::from_iter(conflicting);
        for (field, held) in candidates[0].held_back() {
            let combined = operations.get(field).and_then(|earlier| earlier.then(held).ok());
            operations.insert(field.clone(), combined.unwrap_or_else(|| held.clone()));
        }
        let ids = candidates.iter().map(|candidate| candidate.id).collect();
        Change::with_operations(Kind::Withdraw(ids), record.key.clone(), operations)
    };
    bundles.into_values().map(to_withdrawal).collect()
}
