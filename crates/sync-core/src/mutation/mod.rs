//! Mutations: the change that a writer requests, and the state that it had seen at the time.

mod operation;
mod wire;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::value::RESERVED_KEY;
use crate::{
    CandidateId, FieldMap, FieldName, MutationId, Order, RecordId, RecordKey, Sequence, Value,
    Version,
};
pub use operation::{IncrementError, Operation, Operations};
pub use wire::ChangeError;

/// What a change does to its record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Creates a record. If its id is a [handle](RecordId::is_handle), the server assigns the final
    /// id.
    Create,
    /// Edits a live record.
    Update,
    /// Updates the record if it exists, and creates it otherwise.
    Upsert,
    /// Deletes the record. It has no operations.
    Delete,
    /// Resolves a conflict. The change has one operation, which sets or unsets the conflicting
    /// field.
    Resolve(Resolution),
    /// Closes the writer's own candidates on a record that it may no longer read. The change's
    /// operations repeat those of the candidates, and are not applied. A pull response supplies the
    /// whole change.
    Withdraw(Vec<CandidateId>),
}

impl Kind {
    /// Returns the ids of the candidates that a resolve or a withdrawal closes.
    pub fn get_closed_ids(&self) -> &[CandidateId] {
        match self {
            Self::Resolve(Resolution { closes, .. }) | Self::Withdraw(closes) => closes,
            _ => &[],
        }
    }

    /// Returns the value of `op` in the JSON form.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Upsert => "upsert",
            Self::Delete => "delete",
            Self::Resolve(_) => "resolve",
            Self::Withdraw(_) => "withdraw",
        }
    }
}

/// The candidates that a resolve closes, and the one that it chooses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    /// The candidates that the user saw. Any that were added since stay open.
    pub closes: Vec<CandidateId>,
    /// The chosen candidate among `closes`, if any. Its held-back operations are applied.
    pub chosen: Option<CandidateId>,
    /// What to do with the held-back operations of the other closed candidates.
    pub on_held_back: OnHeldBack,
}

/// What a resolve does with the operations held back by the candidates that it does not choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum OnHeldBack {
    /// Each operation becomes a conflict on its own field, unless an open candidate still holds it
    /// back.
    #[default]
    Preserve = 0,
    /// The operations are merged by the usual rules, as if their candidate had been chosen.
    Apply = 1,
    /// The operations are discarded.
    Discard = 2,
}

/// The content of a mutation: kind, record and operations.
///
/// In JSON: `{"op":"update","type":"task","id":"t1","set":{"done":true},"unset":["due"]}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The kind of change.
    pub kind: Kind,
    /// The target record.
    pub key: RecordKey,
    /// The operations, at most one for each field.
    pub operations: Operations,
    /// A precondition: the write is rejected unless the record has these values. Null also matches
    /// an absent field.
    pub expected_fields: FieldMap,
}

impl Change {
    /// Creates a change with no operations.
    pub fn new(kind: Kind, key: RecordKey) -> Self {
        Self::with_operations(kind, key, Operations::new())
    }

    /// Creates a change with `operations`.
    pub fn with_operations(kind: Kind, key: RecordKey, operations: Operations) -> Self {
        Self { kind, key, operations, expected_fields: FieldMap::new() }
    }

    /// Creates a change that sets each of `fields`.
    pub fn setting(kind: Kind, key: RecordKey, fields: FieldMap) -> Self {
        let operations = fields.into_iter().map(|(field, value)| (field, Operation::Set(value)));
        Self::with_operations(kind, key, operations.collect())
    }

    /// Sets `field` to `value`, replacing any earlier operation on that field.
    #[must_use]
    pub fn set(mut self, field: FieldName, value: impl Into<Value>) -> Self {
        self.operations.insert(field, Operation::Set(value.into()));
        self
    }

    /// Adds the precondition that `field` has `value` on the server.
    #[must_use]
    pub fn expect_field(mut self, field: FieldName, value: impl Into<Value>) -> Self {
        self.expected_fields.insert(field, value.into());
        self
    }

    /// Adds `operation`. Fails if `field` already has an operation.
    pub fn add(&mut self, field: FieldName, operation: Operation) -> Result<(), ChangeError> {
        if self.operations.contains_key(&field) {
            return Err(ChangeError::TwoOperations(field));
        }
        self.operations.insert(field, operation);
        Ok(())
    }

    /// Checks that the operations are valid for the kind, and that no field name is reserved.
    pub fn check(&self) -> Result<(), ChangeError> {
        let operations = || self.operations.values();
        match &self.kind {
            _ if self.operations.contains_key(RESERVED_KEY) => Err(ChangeError::ReservedField),
            Kind::Delete if operations().len() > 0 => Err(ChangeError::DeleteWithOperations),
            Kind::Resolve(Resolution { closes, chosen, .. }) => {
                let sets_one = operations().len() == 1 && operations().all(Operation::replaces);
                let names = !closes.is_empty() && chosen.is_none_or(|id| closes.contains(&id));
                if sets_one && names { Ok(()) } else { Err(ChangeError::BadResolve) }
            }
            _ => Ok(()),
        }
    }

    /// Returns the total size in bytes of the field names and values, including preconditions.
    pub fn size(&self) -> usize {
        let operations = self.operations.iter().map(|(field, operation)| (field, operation.size()));
        let expected =
            self.expected_fields.iter().map(|(field, value)| (field, value.as_json().len()));
        operations
            .chain(expected)
            .map(|(field, size_bytes)| field.as_str().len() + size_bytes)
            .sum()
    }

    /// Replaces handles with the ids that `name` returns: in the key, and at any depth in the
    /// values that the change sets or expects.
    pub fn rename(&mut self, mut name: impl FnMut(&str) -> Option<RecordId>) {
        if let Some(name) = name(self.key.id.as_str()) {
            self.key.id = name;
        }
        let set_values = self.operations.values_mut().filter_map(|operation| match operation {
            Operation::Set(value) => Some(value),
            _ => None,
        });
        for value in set_values.chain(self.expected_fields.values_mut()) {
            if let Some(renamed) = value.with_strings(|id| Some(name(id)?.as_str().into())) {
                *value = renamed;
            }
        }
    }
}

/// How the writer wants a conflict handled when the host's policy is to preserve it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::FromRepr)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum OnConflict {
    /// Keep both values as candidates until a user resolves the conflict.
    #[default]
    Preserve = 0,
    /// Store nothing and return the conflicting values, so that the writer can merge and retry.
    Pull = 1,
    /// Replace the conflicting value. A delete erases the record regardless of changes since its
    /// base.
    Overwrite = 2,
}

/// One write to one record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Mutation {
    /// Unique within the stream, and the same on every resend.
    pub id: MutationId,
    /// Assigned by the outbox. After the receipt is pruned, it lets the server detect that it may
    /// have processed the mutation under another position. Zero means no order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub order: Order,
    /// The content. A resend is recognised by id and content alone.
    pub change: Change,
    /// The version of the record that the writer saw, or zero if it saw none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base: Version,
    /// If the writer saw no record, the sequence up to which it had synced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub synced: Sequence,
    /// A precondition: the record must be at exactly this version. It is checked before merging.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expected_version: Option<Version>,
    /// Fields whose current value counts as unseen regardless of `base`, even if the writer's own
    /// device wrote it. Setting one to a different value is a conflict.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unseen_fields: BTreeSet<FieldName>,
    /// In a group, the fields that this mutation sets to the value that the writer already saw.
    /// These are not state transitions, so an equal value on the server is a no-op.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unchanged_fields: BTreeSet<FieldName>,
    /// What to do with a conflict.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_conflict: OnConflict,
    /// Whether a conflict on one field also holds back the operations on the other fields.
    #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
    pub atomic: bool,
    /// The schema version of the app that wrote it.
    #[serde(default = "first_schema", skip_serializing_if = "is_first_schema")]
    pub schema: u32,
}

impl Mutation {
    /// Creates an atomic mutation with no base version.
    pub fn new(id: MutationId, change: Change) -> Self {
        Self {
            id,
            order: Order::ZERO,
            change,
            base: Version::ZERO,
            synced: Sequence::ZERO,
            expected_version: None,
            unseen_fields: BTreeSet::new(),
            unchanged_fields: BTreeSet::new(),
            on_conflict: OnConflict::Preserve,
            atomic: true,
            schema: first_schema(),
        }
    }

    /// Sets the version of the record that the writer saw.
    #[must_use]
    pub fn based_on(self, base: Version) -> Self {
        Self { base, ..self }
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn yes() -> bool {
    true
}

pub(crate) fn first_schema() -> u32 {
    1
}

fn is_first_schema(schema: &u32) -> bool {
    *schema == first_schema()
}
