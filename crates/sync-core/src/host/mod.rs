//! The hooks that the embedding program provides: conflict policies, validation and id assignment.

pub(crate) mod environment;

use crate::{
    Change, FieldName, Fields, Problem, RecordId, RecordKey, RecordType, SpaceId, UserId, Value,
};

/// A conflict on one field: the writer proposes a value without having seen the current one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FieldConflict<'a> {
    /// The record.
    pub key: &'a RecordKey,
    /// The field.
    pub field: &'a FieldName,
    /// The field's current value, or `None` if it is absent.
    pub current: Option<&'a Value>,
    /// The writer's value, or `None` if the writer unsets the field.
    pub proposed: Option<&'a Value>,
    /// The writer.
    pub user: &'a UserId,
}

/// How a conflict on a field is resolved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Keep both values as candidates until a user resolves the conflict.
    #[default]
    Preserve,
    /// Keep the current value, and drop the proposed one.
    ServerWins,
    /// Take the proposed value.
    ClientWins,
    /// Reject the whole mutation. The writer's device keeps it.
    Reject,
    /// Store this value, or unset the field if it is `None`.
    Merged(Option<Value>),
}

/// A proposed change to a record, for validation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Proposal<'a> {
    /// The record's space.
    pub space: &'a SpaceId,
    /// The record's key.
    pub key: &'a RecordKey,
    /// The record's current fields, or `None` if it is being created.
    pub before: Option<&'a Fields>,
    /// All of the record's fields after the change, or `None` if it is being deleted.
    pub after: Option<&'a Fields>,
    /// The writer.
    pub user: &'a UserId,
}

/// The hooks of the program that embeds the [`Engine`](crate::Engine). `()` uses every default.
///
/// The hooks run under the space's lock, and may run for a write that is never stored. They should
/// be fast and have no side effects.
pub trait Host: Send + Sync + 'static {
    /// Chooses the policy for a conflict on one field.
    fn policy(&self, _contest: &FieldConflict) -> Policy {
        Policy::Preserve
    }

    /// Whether a delete of this type erases edits that its writer has not seen. By default it is
    /// rejected as a conflict.
    fn delete_wins(&self, _record_type: &RecordType) -> bool {
        false
    }

    /// Whether an unseen change of `field` makes a delete conflict. Return false for a field that
    /// changes with no user's intent, such as a view counter.
    fn blocks_delete(&self, _record_type: &RecordType, _field: &FieldName) -> bool {
        true
    }

    /// Returns the problems with a proposed record, or an empty list to accept it. It is also
    /// called for new candidates, with the record as it would be if they were chosen.
    fn validate(&self, _proposal: &Proposal) -> Vec<Problem> {
        Vec::new()
    }

    /// Migrates a change that was written by an app with an older schema version. Resends are
    /// detected by the content as sent, before the migration.
    fn upgrade(&self, _schema: u32, _change: &mut Change) {}

    /// Assigns the id of a record that was created under a handle. `None` selects a UUIDv7.
    fn name(&self, _space: &SpaceId, _record_type: &RecordType) -> Option<RecordId> {
        None
    }
}

impl Host for () {}
