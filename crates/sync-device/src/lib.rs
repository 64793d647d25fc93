#![doc = include_str!("../README.md")]

// Each layer may import only those below it.
mod platform;

mod facade;

mod api;

mod sync;

mod query;

mod storage;

mod domain;
mod error;

pub use api::{
    Bulk, Device, Edit, Editor, OpenConflict, Options, Pick, Record, Space, Status, Transaction,
    ViewStatus, Watch, Write,
};
pub use error::{Error, Result};
pub use facade::Facade;
pub use platform::*;
pub use query::Table;
pub use storage::{Changes, ContestedField, Listener, Outcome, Unsent};
pub use sync::{
    Directions, Link, Merge, Reply, Request, RequestId, Rivals, Summary, Syncer, TransportError,
};

pub use rusqlite;
pub use sync_client::ReplicaError;
pub use sync_core::{
    Candidate, CandidateId, Change, Conflict, Decision, Environment, Failure, FailureCode,
    FieldName, Fields, Filter, Limits, OnConflict, OnHeldBack, Reason, RecordId, RecordKey,
    RecordType, Refusal, SpaceId, UserId, Value, Version, View, field, id,
};
pub use sync_outbox::{
    Assertion, Cause, Clock, Entry, EntryState, Event, EventKind, ManualClock, OutboxError,
    Settings, Twice, Undelivered, WriteId,
};

#[cfg(doctest)]
#[doc = include_str!("../guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../overview.md")]
struct Overview;
