//! The commands that a binding sends. An unknown key is an error, so a misspelt option is never ignored.

use std::collections::BTreeMap;

use serde::Deserialize;
use sync_core::{
    CandidateId, Change, FieldName, Fields, OnConflict, OnHeldBack, RecordId, RecordType, SpaceId,
    UserId, Value, View,
};

/// An object with one key, which is the command's name. The response is `done` unless stated.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Command {
    /// Responds with the read's result.
    Read(Read),
    /// Sends the read's result as an event, now and whenever it changes. It replaces any watch with this id.
    Watch { watch_id: u32, read: Read },
    /// Ends a watch.
    Unwatch { watch_id: u32 },
    /// Responds with a new record `id`. The server assigns the final id of a record created under a handle.
    GenerateId {
        space: SpaceId,
        #[serde(default)]
        is_handle: bool,
    },
    /// Queues independent writes in one local commit. Responds with `writes`.
    QueueWrites(Writes),
    /// Queues changes that the server applies atomically. Responds with one of `writes`.
    QueueTransaction(Transaction),
    /// Replaces the last unsent assertion of this kind on the record. Responds with one of `writes`.
    QueueAssertion(Assertion),
    /// Queues the fields that differ between two states of a record. Responds with one of `writes`, or none.
    SaveRecord(Save),
    /// Responds with one of `writes`.
    ResolveConflict(Resolution),
    /// Queues an undelivered write again. Responds with its new `write_id`.
    RequeueWrite(Requeue),
    /// Deletes an undelivered write.
    DismissWrite { write_id: u64 },
    /// States that the create under `handle`, whose outcome was unknown, was applied as `id`.
    SetAssignedId { handle: RecordId, id: RecordId },
    /// Subtracts `count` from the status's `lost_write_count`.
    AcknowledgeLostWrites { count: u64 },
    /// Syncs a view from now on. It replaces any view with this name.
    SubscribeView { space: SpaceId, name: String, view: View },
    /// Stops syncing a view, and removes the records that are in no other.
    UnsubscribeView { space: SpaceId, name: String },
    /// Gives a type's table these columns before any record has them.
    DeclareFields(FieldList),
    /// Indexes a type by these fields together.
    CreateIndex(FieldList),
    /// Sets the fields that a search reads.
    CreateFullTextIndex(FieldList),
    /// Stores strings on this device only.
    SetSettings(BTreeMap<String, String>),
    /// Erases a space's records, views and writes.
    EraseSpace {
        space: SpaceId,
        #[serde(default)]
        discard_unsent_writes: bool,
    },
    /// Erases every space and setting.
    EraseAll {
        #[serde(default)]
        discard_unsent_writes: bool,
    },
    /// Assigns a database that has never synced to `user`, and ends all watches.
    LinkAccount {
        user: UserId,
        #[serde(default)]
        renamed_spaces: BTreeMap<String, String>,
    },
}

/// An object with one key, which is the read's name. Every read includes pending writes.
#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Read {
    /// Results in `record`, which is null if the device does not have it.
    GetRecord { space: SpaceId, r#type: RecordType, id: RecordId },
    /// Results in `is_deleted`, which is false for a record that is only outside the views.
    IsDeleted { space: SpaceId, r#type: RecordType, id: RecordId },
    /// Results in `records`, in the order of type and id.
    ListRecords { space: SpaceId, view: View },
    /// Results in `records`, best match first.
    SearchRecords { space: SpaceId, r#type: RecordType, text: String, limit: Option<usize> },
    /// Results in `table`. Without `space`, the query reads all spaces.
    ExecuteQuery {
        space: Option<SpaceId>,
        sql: String,
        #[serde(default)]
        parameters: Vec<Value>,
    },
    /// Results in `conflicts`.
    ListConflicts { space: SpaceId },
    /// Results in `undelivered_writes`: up to `limit` whose ids are greater than `after`, oldest first.
    ListUndeliveredWrites {
        #[serde(default)]
        after: u64,
        limit: usize,
    },
    /// Results in `outcome`.
    GetOutcome { write_id: u64 },
    /// Results in the `id` that the server assigned to the record created under `handle`, or null.
    GetAssignedId { handle: RecordId },
    /// Results in `setting`.
    GetSetting { name: String },
    /// Results in `status`.
    GetStatus {},
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct FieldList {
    pub space: SpaceId,
    pub r#type: RecordType,
    pub fields: Vec<FieldName>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct NewWrite {
    pub change: Change,
    #[serde(default)]
    pub on_conflict: OnConflict,
    /// Applies the other fields even if one conflicts. By default they are held back with it.
    #[serde(default)]
    pub field_by_field: bool,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Writes {
    pub space: SpaceId,
    pub writes: Vec<NewWrite>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Transaction {
    pub space: SpaceId,
    /// The records that the writes were computed from. If one differs now, the error is `stale_read`.
    #[serde(default)]
    pub expected_records: Vec<ExpectedRecord>,
    pub writes: Vec<NewWrite>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct ExpectedRecord {
    pub r#type: RecordType,
    pub id: RecordId,
    /// Null if the device did not have the record.
    pub fields: Option<Fields>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Assertion {
    pub space: SpaceId,
    pub r#type: RecordType,
    pub id: RecordId,
    pub kind: FieldName,
    pub fields: Fields,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Save {
    /// The record's `snapshot` when the form was opened. A later edit by another user conflicts.
    pub snapshot: String,
    /// The fields as they were read or last saved.
    pub previous_fields: Fields,
    pub fields: Fields,
    /// The form's last save. While that is unsent, this one is coalesced into it.
    pub previous_write_id: Option<u64>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Resolution {
    /// The conflict's `snapshot`. Candidates that have arrived since stay open.
    pub snapshot: String,
    pub choice: Choice,
    #[serde(default)]
    pub on_held_back: OnHeldBack,
}

/// One of the conflict's candidates, another value, or no value.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(super) enum Choice {
    Candidate(CandidateId),
    Value(Value),
    Unset,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Requeue {
    pub write_id: u64,
    /// Replaces whatever has changed since the write was made.
    #[serde(default)]
    pub overwrite: bool,
    /// Requeues it even if the server may already have applied it.
    #[serde(default)]
    pub allow_duplicate: bool,
}
