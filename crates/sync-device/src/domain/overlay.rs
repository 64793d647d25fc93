//! A record as the app sees it: the server's copy, with pending writes applied.
//!
//! An overlay hides whatever arrives underneath it. The user has not seen that, so the overlay also remembers the base
//! of each pending write, and the user's next edit uses no newer base.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sync_client::{Content, ReplicaRecord};
use sync_core::{
    Candidate, Change, Conflict, FieldMap, FieldName, IncrementError, Kind, Mutation, OnHeldBack,
    Operation, Operations, Resolution, SpaceId, Version,
};

/// What the user had seen of a record when the app read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReadSnapshot {
    pub space: SpaceId,
    /// The server history that the versions belong to.
    pub history: u64,
    pub version: Version,
    pub covered: PendingBases,
}

/// The bases of the pending writes that cover parts of a record. The user has not seen server changes that those writes
/// hide, so the next edit must not use a base that includes them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PendingBases {
    pub deleted_at: Option<Version>,
    fields: BTreeMap<FieldName, Version>,
}

impl PendingBases {
    /// Returns the version at which the user saw everything that `change` replaces.
    pub fn get_base(&self, change: &Change, underneath: Version, known: &ReplicaRecord) -> Version {
        // A user who resolves a conflict has seen its candidates, even if a pending write covers the field.
        if let (Kind::Resolve(_), Some(Content { fields, conflicts, .. })) =
            (&change.kind, &known.content)
            && let Some(it) = conflicts.iter().find(|it| change.operations.contains_key(&it.field))
            && it.candidates.iter().any(|choice| choice.value == fields.get(it.field.as_str()))
        {
            return underneath;
        }
        let is_replaced = |field: &FieldName| {
            change.kind == Kind::Delete
                || change.operations.get(field).is_some_and(Operation::replaces)
        };
        let covered =
            self.fields.iter().filter(|(field, _)| is_replaced(field)).map(|(_, base)| *base);
        covered.chain(self.deleted_at).fold(underneath, Version::min)
    }
}

/// A record as the app sees it.
#[derive(Clone, Default)]
pub(crate) struct VisibleRecord {
    /// The version of the replica's record, without the overlay.
    pub version: Version,
    /// The version that the replica has [reached](get_reached_version).
    pub reached: Version,
    pub fields: Option<FieldMap>,
    pub conflicts: Vec<Conflict>,
    pub covered: PendingBases,
    /// The number of mutations in the overlay.
    pub layers: usize,
}

impl From<&ReplicaRecord> for VisibleRecord {
    fn from(known: &ReplicaRecord) -> Self {
        let nothing = || Self { reached: get_reached_version(known), ..Self::default() };
        known.content.as_ref().map_or_else(nothing, |content| Self {
            version: content.version,
            fields: Some(content.fields.to_map()),
            conflicts: content.conflicts.clone(),
            ..nothing()
        })
    }
}

type Failed = (FieldName, IncrementError);

impl VisibleRecord {
    /// Applies `mutation` as the server would if there were no concurrent write.
    pub fn apply_mutation(
        &mut self,
        Mutation { change, base, unseen_fields, .. }: &Mutation,
    ) -> Option<Failed> {
        self.layers += 1;
        let exists = self.fields.is_some();
        match &change.kind {
            Kind::Delete => {
                (self.fields, self.conflicts, self.covered.deleted_at) =
                    (None, Vec::new(), Some(*base));
                None
            }
            Kind::Withdraw(_) => None,
            Kind::Create if exists => None,
            Kind::Update | Kind::Resolve(_) if !exists => None,
            Kind::Resolve(resolution) => self.apply_resolve(resolution, &change.operations, *base),
            // A set of an unseen field will be a candidate, or lose to a policy.
            _ => self.apply(
                change
                    .operations
                    .iter()
                    .filter(|(field, _)| !exists || !unseen_fields.contains(*field)),
                *base,
            ),
        }
    }

    /// Applies every operation that can be applied, and returns the first failure.
    fn apply<'a>(
        &mut self,
        operations: impl IntoIterator<Item = (&'a FieldName, &'a Operation)>,
        base: Version,
    ) -> Option<Failed> {
        let (fields, mut failed) = (self.fields.get_or_insert_default(), None);
        for (field, operation) in operations {
            if operation.replaces() {
                self.covered.fields.insert(field.clone(), base);
            }
            failed =
                failed.or(operation.apply(fields, field).err().map(|error| (field.clone(), error)));
        }
        failed
    }

    fn apply_resolve(
        &mut self,
        resolution: &Resolution,
        operations: &Operations,
        base: Version,
    ) -> Option<Failed> {
        let mut closed = Vec::new();
        for conflict in &mut self.conflicts {
            closed.extend(
                conflict
                    .candidates
                    .extract_if(.., |candidate| resolution.closes.contains(&candidate.id)),
            );
        }
        self.conflicts.retain(|conflict| !conflict.candidates.is_empty());
        let is_chosen = |candidate: &Candidate| Some(candidate.id) == resolution.chosen;
        let mut failed = match closed
            .iter()
            .find(|candidate| is_chosen(candidate))
            .and_then(|chosen| chosen.increment)
        {
            Some(amount) => {
                self.apply(operations.keys().zip([&Operation::Increment(amount)]), base)
            }
            None => self.apply(operations, base),
        };
        closed.retain(|candidate| {
            is_chosen(candidate) || resolution.on_held_back == OnHeldBack::Apply
        });
        for Candidate { mut held_back, .. } in closed {
            // Candidates of one mutation hold back the same operations, which apply only once.
            let open = self.conflicts.iter_mut().flat_map(|conflict| &mut conflict.candidates);
            open.filter(|candidate| candidate.held_back == held_back)
                .for_each(|sibling| sibling.held_back.clear());
            // Held-back operations are not based on the pending writes, so they will not replace them.
            held_back.retain(|field, operation| {
                !(operation.replaces() && self.covered.fields.contains_key(field))
            });
            failed = failed.or(self.apply(&held_back, base));
        }
        failed
    }
}

/// The version at which the replica shows the record, or knows it to be gone.
pub(crate) fn get_reached_version(known: &ReplicaRecord) -> Version {
    known.content.as_ref().map_or(known.highest, |content| content.version)
}

/// Whether a faster view has announced a newer version than the copy that a slower one holds.
pub(crate) fn is_outdated(known: &ReplicaRecord) -> bool {
    known.content.as_ref().is_some_and(|content| content.version < known.highest)
}
