//! The results that the server returns for writes. A rejection is an outcome, not an error.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, IntoStaticStr};

use crate::mutation::is_default;
use crate::{
    FieldName, LimitError, MutationId, Order, Position, Printable, RecordId, Sequence, Value,
    Version,
};

/// The outcome of a mutation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, FromRepr)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Status {
    /// The whole mutation took effect.
    Applied = 0,
    /// The record was already in the requested state.
    Noop = 1,
    /// Some fields took effect. The others became candidates, or lost to the server's value.
    Partial = 2,
    /// No field took effect. Each became a candidate, was held back, or lost to the server's value.
    Conflict = 3,
    /// The mutation was rejected. The receipt's `refusal` gives the reason.
    Rejected = 4,
    /// The host's validator rejected the mutation.
    ValidationFailed = 5,
    /// The record is not at the expected version, or lacks an expected value.
    PreconditionFailed = 6,
}

/// The outcome for a field that conflicted, or was held back by a conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, FromRepr)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Decision {
    /// The field kept its value, and the writer's value is a candidate.
    Preserved = 0,
    /// The operation is deferred until the candidate of another field is chosen.
    HeldBack = 1,
    /// The field kept its value, and the writer's value was dropped.
    ServerWins = 2,
    /// The writer's value replaced one that the writer had not seen.
    ClientWins = 3,
    /// The host's policy merged the two values into one.
    Merged = 4,
}

/// Why a mutation was rejected.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr,
)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// A create targeted a record that already exists.
    RecordExists,
    /// An edit targeted a record that does not exist.
    RecordNotFound,
    /// The record was deleted, and the writer had not seen the delete.
    RecordDeleted,
    /// The base is a version that the record has not reached.
    FutureBase,
    /// The mutation conflicts with a change that its writer had not seen, and the conflict cannot
    /// be preserved as candidates: the mutation is a delete, is in a group or has a precondition,
    /// or the policy rejects it.
    Conflict,
    /// The field or its candidates changed after the user chose a resolution.
    StaleResolution,
    /// An increment targeted a value that is not an integer.
    NotAnInteger,
    /// The result of an increment does not fit in 64 bits.
    Overflow,
    /// The record would exceed the limit on open candidates.
    TooManyCandidates,
    /// The mutation, the group or the record exceeds a limit.
    TooLarge,
    /// A member of the mutation's group could not be applied.
    GroupFailed,
    /// The writer may not make this change.
    Forbidden,
    /// The id is a handle, and no create in the same group uses that handle.
    UnknownHandle,
    /// The operations are not valid for the kind of change.
    Invalid,
    /// The host's validator rejected the mutation.
    ValidationFailed,
    /// The record is not at the expected version, or lacks an expected value.
    PreconditionFailed,
    /// The host could not apply the mutation to its own tables.
    Vetoed,
    /// A reason from a newer server that this release does not know.
    #[serde(other)]
    Other,
}

/// One cause of a mutation's rejection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Problem {
    /// A stable, machine-readable code.
    pub code: String,
    /// The field that caused the problem, if there is a single one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<FieldName>,
    /// A human-readable description.
    pub message: String,
}

/// The reason for a mutation's rejection, with details.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Refusal {
    /// The category of the rejection.
    pub reason: Reason,
    /// The validator's failures, the cause of a group's failure, or a description of `reason`.
    pub problems: Vec<Problem>,
}

impl Refusal {
    /// Creates a rejection with one problem, whose code is the name of `reason`.
    pub fn new(reason: Reason, field: Option<&FieldName>, message: impl ToString) -> Self {
        let (code, message) = (reason.to_string(), message.to_string());
        Self { reason, problems: vec![Problem { code, field: field.cloned(), message }] }
    }

    /// Returns the reason or, for a failed group, the reason of the member that failed. Returns
    /// `None` if that member's problem code is not a [`Reason`], as with a validator's own codes.
    pub fn cause(&self) -> Option<Reason> {
        match self.reason {
            Reason::GroupFailed => self.problems.first()?.code.parse().ok(),
            reason => Some(reason),
        }
    }

    /// Returns the status of a receipt with this rejection.
    pub fn status(&self) -> Status {
        match self.reason {
            Reason::ValidationFailed => Status::ValidationFailed,
            Reason::PreconditionFailed => Status::PreconditionFailed,
            _ => Status::Rejected,
        }
    }
}

impl From<LimitError> for Refusal {
    fn from(error: LimitError) -> Self {
        Self::new(Reason::TooLarge, None, error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, problem) in self.problems.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "; " })?;
            if let Some(field) = &problem.field {
                write!(f, "{field}: ")?;
            }
            Printable(&problem.message).fmt(f)?;
        }
        Ok(())
    }
}

/// The stored result of a mutation. Every resend gets the same receipt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Receipt {
    /// The mutation's id.
    pub mutation: MutationId,
    /// The mutation's position in its stream. Zero for the host's own writes.
    pub position: Position,
    /// The sequence of the mutation's commit.
    pub sequence: Sequence,
    /// The outcome.
    pub status: Status,
    /// The record's version after the mutation. Zero on a rejection, so that the receipt reveals
    /// nothing about the record.
    pub version: Version,
    /// The id that the server assigned to a record created under a handle.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<RecordId>,
    /// The outcome for each field that conflicted or was held back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub decisions: BTreeMap<FieldName, Decision>,
    /// Why the mutation was rejected, if it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refusal: Option<Refusal>,
}

/// The server's current values of the fields on which a mutation conflicts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Contested {
    /// The record version that has these values. Use it as the base of the next attempt.
    pub version: Version,
    /// The conflicting fields that have a value.
    pub values: BTreeMap<FieldName, Value>,
    /// The conflicting fields that are absent.
    pub absent: Vec<FieldName>,
    /// The conflicting fields that a host policy resolves, with the decision that it would make.
    /// The writer must not merge these: its next attempt lists them in `unseen_fields`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policies: BTreeMap<FieldName, Decision>,
}

/// The result of one write in a push. Only [`Decided`](Self::Decided) stores anything.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum WriteResult {
    /// A receipt for each of the write's mutations, from this attempt or an earlier one.
    Decided(Vec<Receipt>),
    /// A mutation id was already used for different content.
    IdentityReused,
    /// The receipts for the write's position, order or id are pruned, so the server may have
    /// processed it already.
    ReceiptPruned {
        /// The last position that the stream has used.
        position: Position,
        /// The highest pruned order. New mutations must use higher orders.
        #[serde(default, skip_serializing_if = "is_default")]
        order: Order,
    },
    /// The write's position is not the next one in the stream.
    Gap {
        /// The last position that the stream has used.
        position: Position,
    },
    /// The write would conflict, and its `on_conflict` is `pull`.
    PullRequired(Contested),
    /// The write was not processed because an earlier write ended the batch.
    NotTried,
}
