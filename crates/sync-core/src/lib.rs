#![doc = include_str!("../README.md")]

pub mod codec;
mod engine;
mod filter;
mod history;
mod host;
mod id;
mod ledger;
mod mutation;
mod pages;
mod permissions;
mod protocol;
mod record;
pub mod store;
mod value;

pub use engine::{Engine, EngineError, Fault, TransferError};
pub use filter::{Filter, FilterError, MAX_FILTER_BYTES, Rule, Subject, View, field, id};
pub use history::log::{Commit, CommitHeader, StoredCommit};
pub use history::restore::{RecordCopy, RestoreLoss, RestoreQuery};
pub use host::environment::{Environment, digest};
pub use host::{FieldConflict, Host, Policy, Proposal};
pub use id::counter::{
    CandidateId, Epoch, MAX_MARKS, Mark, Order, Position, Sequence, Tag, Timestamp, Version,
};
pub use id::{
    DeviceId, FieldName, HANDLE_PREFIX, IdError, MAX_ID_CHARS, MutationId, Printable, RecordId,
    RecordKey, RecordType, SpaceId, StreamId, UserId, ViewName,
};
pub use mutation::{
    Change, ChangeError, IncrementError, Kind, Mutation, OnConflict, OnHeldBack, Operation,
    Operations, Resolution,
};
pub use pages::{MAX_QUERIED_RECORDS, PageBudget, Tail};
pub use permissions::access::{Caller, Scope};
pub use permissions::{Rules, TypeRules};
pub use protocol::limits::{LimitError, Limits};
pub use protocol::receipt::{
    Contested, Decision, Problem, Reason, Receipt, Refusal, Status, WriteResult,
};
pub use protocol::{
    Candidate, Conflict, Cursor, Envelope, Failure, FailureCode, Follow, Gone, OwnConflict, Page,
    Pull, PullReply, Push, PushReply, Record, ResetReason, ViewReply, Write,
};
pub use record::candidate::StoredCandidate;
pub use record::index::{Built, FieldIndex, IndexEntry, ValueHash};
pub use record::lineage::Lineage;
pub use record::{Author, ClosedConflict, FieldVersion, RecordState, StoredRecord};
pub use value::{FieldMap, Fields, MAX_DEPTH, Value, ValueError};
