//! The responses and events that a binding receives.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sync_core::{
    Candidate, Change, FieldName, Fields, RecordId, RecordKey, RecordType, Refusal, SpaceId, Value,
    View,
};

use super::{CommandError, ErrorCode, encode_json};
use crate::api;
use crate::domain::ReadSnapshot;
use crate::storage::ContestedField;
use crate::sync::{Link, Summary};

/// An object with one key, which names the kind of result.
#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(super) enum Response {
    Done {},
    Error(CommandError),
    Id(Option<RecordId>),
    Writes(Vec<QueuedWrite>),
    WriteId(u64),
    Record(Option<VisibleRecord>),
    Records(Vec<VisibleRecord>),
    IsDeleted(bool),
    /// Booleans are 1 and 0, arrays and objects are JSON text, and a blob is an array of bytes.
    Table {
        columns: Vec<String>,
        rows: Vec<Vec<serde_json::Value>>,
    },
    Conflicts(Vec<OpenConflict>),
    UndeliveredWrites(Vec<UndeliveredWrite>),
    Outcome(Outcome),
    Setting(Option<String>),
    Status(Status),
}

/// The current result of a watch.
#[derive(Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct Event {
    pub watch_id: u32,
    pub response: Response,
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct QueuedWrite {
    write_id: u64,
    /// The id of the write's first record.
    id: RecordId,
}

impl FromIterator<api::Write> for Response {
    fn from_iter<T: IntoIterator<Item = api::Write>>(writes: T) -> Self {
        let describe_write = |write: api::Write| QueuedWrite {
            write_id: write.write_id().0,
            id: write.id().clone(),
        };
        Self::Writes(writes.into_iter().map(describe_write).collect())
    }
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct VisibleRecord {
    r#type: RecordType,
    id: RecordId,
    fields: Fields,
    /// Whether the record has writes that the server has not acknowledged.
    pending: bool,
    conflicts: Vec<OpenConflict>,
    /// Opaque. Pass it to `save_record`.
    snapshot: String,
}

impl From<api::Record> for VisibleRecord {
    fn from(record: api::Record) -> Self {
        let snapshot = encode_json(&RecordSnapshot(record.key(), record.snapshot.clone()));
        let (key, fields, pending) = (record.key(), record.fields.clone(), record.pending);
        let conflicts = record.open_conflicts().into_iter().map(Into::into).collect();
        Self { r#type: key.record_type, id: key.id, fields, pending, conflicts, snapshot }
    }
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct OpenConflict {
    r#type: RecordType,
    id: RecordId,
    field: FieldName,
    /// The field's value. It is omitted if the field is absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    current: Option<Value>,
    /// Oldest first.
    candidates: Vec<Candidate>,
    /// Opaque. Pass it to `resolve_conflict`.
    snapshot: String,
}

impl From<api::OpenConflict> for OpenConflict {
    fn from(conflict: api::OpenConflict) -> Self {
        let api::OpenConflict { key, field, current, candidates, snapshot } = conflict;
        let record = RecordSnapshot(key.clone(), snapshot);
        let snapshot = encode_json(&ConflictSnapshot(record, field.clone(), candidates.clone()));
        Self { r#type: key.record_type, id: key.id, field, current, candidates, snapshot }
    }
}

/// It contains the key, so that one record's version can never become the base of another's edit.
#[derive(Serialize, Deserialize)]
pub(super) struct RecordSnapshot(pub RecordKey, pub ReadSnapshot);

#[derive(Serialize, Deserialize)]
pub(super) struct ConflictSnapshot(pub RecordSnapshot, pub FieldName, pub Vec<Candidate>);

pub(super) fn decode_snapshot<T: DeserializeOwned>(snapshot: &str) -> Result<T, CommandError> {
    serde_json::from_str(snapshot).map_err(|error| {
        let message = format!("snapshot is not the unchanged string from a read: {error}");
        CommandError::new(ErrorCode::InvalidArgument, message)
    })
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct UndeliveredWrite {
    pub write_id: u64,
    pub space: SpaceId,
    pub changes: Vec<Change>,
    pub cause: Cause,
    /// Whether the server may have applied it.
    pub may_be_applied: bool,
    /// Whether it is an assertion that a newer one has replaced.
    pub is_superseded: bool,
    /// If its records were deleted: what requeueing it creates.
    pub saved_records: Vec<SavedRecord>,
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct SavedRecord {
    pub r#type: RecordType,
    pub id: RecordId,
    pub fields: Fields,
}

/// Why a write is undelivered.
#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct Cause {
    code: &'static str,
    message: String,
    /// Null unless the server rejected the write.
    rejection: Option<Refusal>,
}

impl From<&sync_outbox::Cause> for Cause {
    fn from(cause: &sync_outbox::Cause) -> Self {
        let rejection = match cause {
            sync_outbox::Cause::Refused(rejection) => Some(rejection.clone()),
            _ => None,
        };
        Self { code: cause.code(), message: cause.to_string(), rejection }
    }
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(tag = "state", rename_all = "snake_case")]
pub(super) enum Outcome {
    Pending,
    Applied,
    /// The server has the write, but these fields conflicted with another edit.
    Contested {
        fields: Vec<ContestedField>,
    },
    Undelivered {
        cause: Cause,
    },
    Dismissed,
    /// The write is too old, or never existed.
    Unknown,
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct Status {
    link: Link,
    /// What the running sync has done.
    progress: Summary,
    pending_write_count: u64,
    /// Pending writes that wait for an undelivered create to be requeued or dismissed.
    held_back_write_count: u64,
    oldest_pending_age_seconds: Option<f64>,
    undelivered_write_count: u64,
    /// Assertions that a full queue has ever displaced.
    displaced_assertion_count: u64,
    /// Writes that the server acknowledged, and then lost in a restore from a backup.
    lost_write_count: u64,
    conflict_count: u64,
    views: Vec<ViewStatus>,
    last_error: Option<String>,
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
struct ViewStatus {
    space: SpaceId,
    name: String,
    view: View,
    /// Whether the view's first sync has ended.
    is_ready: bool,
}

impl From<api::Status> for Response {
    fn from(status: api::Status) -> Self {
        let describe_view = |api::ViewStatus { space, name, view, ready }| ViewStatus {
            space,
            name: name.to_string(),
            view,
            is_ready: ready,
        };
        Self::Status(Status {
            link: status.link,
            progress: status.progress,
            pending_write_count: status.pending,
            held_back_write_count: status.held_back,
            oldest_pending_age_seconds: status.oldest_age.map(|age| age.as_secs_f64()),
            undelivered_write_count: status.undelivered,
            displaced_assertion_count: status.displaced,
            lost_write_count: status.lost_write_count,
            conflict_count: status.conflicts,
            views: status.views.into_iter().map(describe_view).collect(),
            last_error: status.last_error,
        })
    }
}
