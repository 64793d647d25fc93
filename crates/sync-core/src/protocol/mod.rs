//! The messages that devices and the server exchange.

pub(crate) mod limits;
pub(crate) mod receipt;
#[cfg(feature = "schemars")]
mod schemas;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::mutation::{first_schema, is_default};
use crate::{
    CandidateId, Change, DeviceId, FieldName, Fields, Mark, Mutation, Operations, Position,
    Printable, RecordId, RecordKey, RecordType, RestoreLoss, RestoreQuery, Sequence, SpaceId, Tag,
    Timestamp, UserId, Value, Version, View, WriteResult,
};

/// One mutation, or a group of mutations that is applied atomically.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// The stream position of the first mutation. The others use the following positions.
    pub position: Position,
    /// The mutations, in order. There must be at least one.
    pub mutations: Vec<Mutation>,
}

/// A batch of writes from one stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Push {
    /// The space.
    pub space: SpaceId,
    /// The device.
    pub device: DeviceId,
    /// The user who owns the device. The server rejects a token issued to another user.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<UserId>,
    /// The marks from earlier responses that the server has not yet verified in a later request.
    /// Usually this is only the newest mark.
    #[serde(default, skip_serializing_if = "is_default")]
    pub marks: Vec<Mark>,
    /// The app's schema version.
    #[serde(default = "first_schema")]
    pub schema: u32,
    /// The position at which the device last renumbered its writes. The stream's writes from this
    /// position on are the device's own. Earlier ones may come from a clone, or from the device
    /// before it was restored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_from: Position,
    /// The writes, in position order.
    pub writes: Vec<Write>,
}

/// The response to a [`Push`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct PushReply {
    /// The space's newest commit.
    pub mark: Mark,
    /// One result for each write, in request order.
    pub answers: Vec<WriteResult>,
}

/// An opaque token that records a device's progress in a view. An invalid cursor makes the view
/// bootstrap again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Cursor(pub String);

/// A view to pull, and the device's progress in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Follow {
    /// The view.
    #[serde(default)]
    pub view: View,
    /// The cursor of the view's last page. Omit it to start a bootstrap.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cursor: Option<Cursor>,
}

/// A request for the next page of one or more views.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Pull {
    /// The space.
    pub space: SpaceId,
    /// The device.
    pub device: DeviceId,
    /// The user who owns the device. The server rejects a token issued to another user.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<UserId>,
    /// The marks from earlier responses that the server has not yet verified in a later request.
    /// Usually this is only the newest mark.
    #[serde(default, skip_serializing_if = "is_default")]
    pub marks: Vec<Mark>,
    /// The app's schema version.
    #[serde(default = "first_schema")]
    pub schema: u32,
    /// The views.
    pub views: Vec<Follow>,
    /// The long-poll timeout: how many milliseconds the server may wait if there are no changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wait_ms: u64,
    /// Lowers the number of records per page below the server's limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_records: Option<usize>,
    /// Records outside the device's views on which its writes became conflict candidates. The
    /// response reports which of those candidates are closed, and which the device must withdraw.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub own_conflicts: Vec<RecordKey>,
    /// Asks which changes in the device's copies were lost when the server was restored from a
    /// backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<RestoreQuery>,
}

/// The response to a [`Pull`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct PullReply {
    /// The space's newest commit.
    pub mark: Mark,
    /// One result for each view, in request order.
    pub views: Vec<ViewReply>,
    /// The records from the request's `own_conflicts` that the device should stop asking about.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub own_conflicts: Vec<OwnConflict>,
    /// The results for a prefix of the records in the request's `restore`, in order. If the request
    /// lists any record, there is at least one result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restore: Vec<RestoreLoss>,
}

/// A record on which a device has no open candidate that its user may read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct OwnConflict {
    /// The record.
    pub record: RecordKey,
    /// Empty if all of the device's candidates are closed. Otherwise the user may no longer read
    /// the record, and the device must push these [withdrawals](crate::Kind::Withdraw).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withdrawals: Vec<Change>,
}

impl Pull {
    /// Creates a pull of `views` with no long-poll timeout, no marks and no queries.
    pub fn new(space: SpaceId, device: DeviceId, views: Vec<Follow>) -> Self {
        Self {
            space,
            device,
            user: None,
            marks: Vec::new(),
            schema: first_schema(),
            views,
            wait_ms: 0,
            max_records: None,
            own_conflicts: Vec::new(),
            restore: None,
        }
    }
}

impl PullReply {
    /// Returns whether this response to `pull` has new information, so that a long poll must return
    /// it instead of waiting.
    pub fn is_news(&self, pull: &Pull) -> bool {
        let has_advanced = |(reply, follow): (&ViewReply, &Follow)| match reply {
            ViewReply::Page(page) => follow.cursor.as_ref() != Some(&page.cursor),
            ViewReply::ResetRequired(_) => true,
        };
        !self.own_conflicts.is_empty()
            || !self.restore.is_empty()
            || self.views.iter().zip(&pull.views).any(has_advanced)
    }
}

/// The result of a pull for one view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ViewReply {
    /// The view's next page.
    Page(Page),
    /// The cursor is no longer valid. The device must bootstrap the view again.
    ResetRequired(ResetReason),
}

/// Why a view must bootstrap again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ResetReason {
    /// The cursor was issued for another space, filter, permission, device or schema version, or it
    /// cannot be decoded.
    ViewChanged,
    /// An operator rotated the space's epoch.
    EpochChanged,
    /// The commits after the cursor are pruned.
    HistoryPruned,
    /// The server lacks a commit that the device has seen: it was restored from a backup.
    HistoryDiverged,
}

/// One batch of changes to a view. Each record appears in it at most once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Page {
    /// The [fingerprint](View::fingerprint) of the requested view.
    pub view: Tag,
    /// The cursor to send in order to get the next page.
    pub cursor: Cursor,
    /// Whether the next page is available immediately.
    pub more: bool,
    /// With this page, the view is complete up to this commit. None during a bootstrap.
    pub synced: Option<Sequence>,
    /// The records in this page reflect the caller's own mutations up to this stream position, and
    /// no later ones.
    pub position: Position,
    /// Records that are in the view.
    pub records: Vec<Record>,
    /// Records that left the view but still exist.
    pub removed: Vec<Gone>,
    /// Records that were in the view and are now deleted.
    pub deleted: Vec<Gone>,
}

/// A live record with its open conflicts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Record {
    /// The record's type.
    #[serde(rename = "type")]
    pub record_type: RecordType,
    /// The record's id.
    pub id: RecordId,
    /// The record's version.
    pub version: Version,
    /// All of the record's fields.
    pub fields: Fields,
    /// One entry for each field that has an open conflict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<Conflict>,
    /// The handle (temporary id) under which the requesting device created the record, if the
    /// server assigned its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handle: Option<RecordId>,
}

/// A record that left a view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Gone {
    /// The record's type.
    #[serde(rename = "type")]
    pub record_type: RecordType,
    /// The record's id.
    pub id: RecordId,
    /// The record's version.
    pub version: Version,
}

/// A field's open conflict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Conflict {
    /// The field.
    pub field: FieldName,
    /// The candidate values, oldest first.
    pub candidates: Vec<Candidate>,
}

/// One of the conflicting values of a field, as sent to a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Candidate {
    /// The id by which a resolve refers to the candidate.
    pub id: CandidateId,
    /// The value. Omitted if the author unset the field.
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "null_is_a_value")]
    pub value: Option<Value>,
    /// If the candidate is a held-back increment, the amount that choosing it adds to the field.
    /// `value` is then the field's current value plus this amount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub increment: Option<i64>,
    /// The user who wrote the value.
    pub user: UserId,
    /// The other operations of the candidate's mutation. Choosing the candidate applies them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub held_back: Operations,
}

fn null_is_a_value<'de, D: serde::Deserializer<'de>>(it: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(it).map(Some)
}

impl Record {
    /// Returns the record's key.
    pub fn key(&self) -> RecordKey {
        RecordKey { record_type: self.record_type.clone(), id: self.id.clone() }
    }
}

impl Gone {
    /// Returns the record's key.
    pub fn key(&self) -> RecordKey {
        RecordKey { record_type: self.record_type.clone(), id: self.id.clone() }
    }
}

/// The body of every HTTP response. It contains either `result` or `error`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Envelope<T> {
    /// Echoes the request's `request` parameter, so that the client can match the response to its
    /// request.
    pub request: Option<String>,
    /// The server's wall-clock time.
    pub time: Timestamp,
    /// The result, if the request succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<T>,
    /// The error, if the request failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Failure>,
}

/// Why the server did not serve a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Failure {
    /// The machine-readable error code.
    pub code: FailureCode,
    /// A human-readable description of the cause.
    pub message: String,
    /// Whether the same request may succeed later.
    pub retry: bool,
}

impl Failure {
    /// Creates a failure. `retry` is true if `code` is `Busy` or `Internal`.
    pub fn new(code: FailureCode, message: impl ToString) -> Self {
        let retry = matches!(code, FailureCode::Busy | FailureCode::Internal);
        Self { code, message: message.to_string(), retry }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Printable(&self.message).fmt(f)
    }
}

/// The error codes of a [`Failure`]. Every code except `Busy` and `Internal` guarantees that
/// nothing was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum FailureCode {
    /// The request is malformed.
    BadRequest,
    /// The token is missing, expired or invalid.
    SignInNeeded,
    /// The token belongs to a user other than the device's owner.
    WrongUser,
    /// The token does not grant access to the space.
    SpaceNotGranted,
    /// The app's schema version is below the server's minimum.
    UpgradeRequired,
    /// The request exceeds a limit.
    TooLarge,
    /// The server lacks a commit that the device has seen.
    HistoryDiverged,
    /// The server does not support the path or the protocol version.
    NotFound,
    /// The server or its database is temporarily unavailable.
    Busy,
    /// The server had an internal error, or sent a code that this release does not know.
    #[serde(other)]
    Internal,
}

impl FailureCode {
    /// Returns whether the request might succeed with another token.
    pub fn needs_sign_in(self) -> bool {
        matches!(self, Self::SignInNeeded | Self::WrongUser | Self::SpaceNotGranted)
    }
}
