//! The candidates of an open conflict, and who may read each.
//!
//! A candidate keeps a value that the record no longer has, or never had. Permission to read the
//! record today is therefore not enough to read it: a private note that is rewritten and then shared
//! must not expose its earlier text. Each candidate carries a snapshot of the record from when it was
//! made, and a reader's rule must match that too.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::record::Writer;
use crate::{
    Author, CandidateId, FieldMap, FieldName, Fields, IncrementError, Operation, RecordKey, Scope,
    Sequence, UserId, Value, Version,
};

/// A snapshot includes every field that the writer's read rule tests, and other fields up to this
/// total size.
const SNAPSHOT_BYTES: usize = 1024;

/// An operation that is deferred until its candidate is chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeferredOperation {
    pub operation: Operation,
    pub writer: Writer,
}

/// A record's fields at one version, without the large values that no rule was known to test.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    pub fields: Fields,
    pub omitted_fields: Vec<FieldName>,
}

impl Snapshot {
    /// Takes a snapshot of `fields`, which includes every field that `read` tests.
    pub fn capture(key: &RecordKey, fields: &FieldMap, read: &Scope) -> Self {
        let mut by_size = Vec::from_iter(fields);
        by_size.sort_by_key(|(_, value)| value.as_json().len());
        let (mut included, mut omitted_fields, mut size_bytes) = (FieldMap::new(), Vec::new(), 0);
        for (field, value) in by_size {
            size_bytes += field.as_str().len() + value.as_json().len();
            if size_bytes <= SNAPSHOT_BYTES || read.tests_field(&key.record_type, field) {
                included.insert(field.clone(), value.clone());
            } else {
                omitted_fields.push(field.clone());
            }
        }
        Self { fields: Fields::from(&included), omitted_fields }
    }

    /// Returns whether `read` allows the snapshot. Returns false if `read` tests an omitted field,
    /// since the result is then unknown.
    fn is_allowed_by(&self, key: &RecordKey, read: &Scope) -> bool {
        !self.omitted_fields.iter().any(|field| read.tests_field(&key.record_type, field))
            && read.allows(key, &self.fields)
    }

    pub fn size_bytes(&self) -> usize {
        let names = self.omitted_fields.iter().map(|field| field.as_str().len() + 2);
        self.fields.as_json().len() + names.sum::<usize>()
    }
}

/// One of the conflicting values of a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCandidate {
    /// The id by which a resolve refers to the candidate.
    pub id: CandidateId,
    /// The field that has the conflict.
    pub field: FieldName,
    /// The value, or `None` if the author unset or incremented the field.
    pub value: Option<Value>,
    /// If the candidate is a held-back increment, the amount that choosing it adds to the field.
    pub increment: Option<i64>,
    /// The author of the value.
    pub author: Author,
    /// Set if this candidate is an *incumbent*: the value that the field had when the conflict
    /// began. It is the version of the change that wrote that value.
    pub(crate) incumbent: Option<Version>,
    /// Candidates in the same *bundle* hold back the same operations, which are applied at most
    /// once.
    pub(crate) bundle: Option<CandidateId>,
    pub(crate) held: BTreeMap<FieldName, DeferredOperation>,
    /// The earliest version and commit at which a device can have seen the candidate with all of
    /// its held-back operations.
    pub(crate) opened_at: (Version, Sequence),
    /// `None` if the stored format had no snapshots. The record's next change then captures one.
    pub(crate) snapshot: Option<Arc<Snapshot>>,
}

impl StoredCandidate {
    /// Returns the operation that choosing the candidate applies to its field.
    pub fn to_operation(&self) -> Operation {
        match self.increment {
            Some(amount) => Operation::Increment(amount),
            None => Operation::replace_with(self.value.clone()),
        }
    }

    /// Iterates over the other operations of the candidate's mutation. Choosing it applies them.
    pub fn held_back(&self) -> impl Iterator<Item = (&FieldName, &Operation)> {
        self.held.iter().map(|(field, held)| (field, &held.operation))
    }

    /// Applies the candidate and its held-back operations to `fields`.
    pub(crate) fn choose(&self, fields: &mut FieldMap) -> Result<(), (FieldName, IncrementError)> {
        let own = self.to_operation();
        let mut operations = [(&self.field, &own)].into_iter().chain(self.held_back());
        operations
            .try_for_each(|(field, op)| op.apply(fields, field).map_err(|e| (field.clone(), e)))
    }

    /// Whether `user`, who may read the record with these `fields`, may read this candidate.
    ///
    /// Its author may. For anybody else, `read` must match the record as it was when the candidate
    /// was made, and as it would be with the candidate chosen.
    pub(crate) fn is_visible_to(
        &self,
        user: &UserId,
        read: &Scope,
        key: &RecordKey,
        fields: &Fields,
    ) -> bool {
        if *read == Scope::Everything || self.author.user == *user {
            return true;
        }
        if self.snapshot.as_ref().is_some_and(|snapshot| !snapshot.is_allowed_by(key, read)) {
            return false;
        }
        let mut chosen = fields.to_map();
        // If a held-back increment fails, evaluate the record with the operations applied so far.
        _ = self.choose(&mut chosen);
        read.allows(key, &Fields::from(&chosen))
    }

    pub(crate) fn weight(&self) -> usize {
        let value = self.value.as_ref().map_or(0, |value| value.as_json().len());
        let snapshot = self.snapshot.as_ref().map_or(0, |snapshot| snapshot.size_bytes());
        self.field.as_str().len()
            + value
            + snapshot
            + self.author.weight()
            + get_deferred_size_bytes(&self.held)
    }
}

pub(crate) fn get_deferred_size_bytes(held: &BTreeMap<FieldName, DeferredOperation>) -> usize {
    let weight = |(field, held): (&FieldName, &DeferredOperation)| {
        field.as_str().len() + held.operation.size() + held.writer.author.weight()
    };
    held.iter().map(weight).sum()
}
