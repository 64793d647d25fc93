#![doc = include_str!("../README.md")]

mod entry;
mod event;
mod lists;
mod queue;
mod rules;
mod store;
mod stored;
mod time;

#[cfg(feature = "sqlite")]
pub use rusqlite;

pub use entry::{AssertionKind, Cause, Entry, EntryState, Undelivered, WriteId};
pub use event::{Correlator, Delivered, Effects, Event, EventKind};
pub use queue::{Assertions, Delivery, Queued, Verdict};
pub use rules::{Assertion, AttemptId, Batch, BatchLimit, Counts, Outbox, Report, Settings, Twice};
#[cfg(feature = "sqlite")]
pub use store::SqliteStore;
pub use store::{MemoryStore, OutboxStore, Span};
pub use time::{Backoff, Clock, ManualClock, Moment, SystemClock, Timekeeper};

use sync_core::codec::CodecError;
use sync_core::store::Source;
use sync_core::{ChangeError, LimitError, MutationId, RecordId};

/// The error of an outbox operation. A failed operation changes nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OutboxError {
    /// The number of pending ordinary writes has reached [`Settings::max_writes`].
    #[error("{limit} writes are waiting to be sent, and no more can be queued until some are")]
    QueueFull {
        /// The value of `max_writes`.
        limit: u64,
    },
    /// The write exceeds one of the server's size limits.
    #[error(transparent)]
    TooLarge(#[from] LimitError),
    /// A change in the write is invalid.
    #[error(transparent)]
    Invalid(#[from] ChangeError),
    /// An assertion's target or kind is not a valid identifier.
    #[error(transparent)]
    Id(#[from] sync_core::IdError),
    /// An assertion's payload cannot be encoded as JSON.
    #[error(transparent)]
    Value(#[from] sync_core::ValueError),
    /// A write has no mutations.
    #[error("a write must have at least one mutation")]
    Empty,
    /// The mutation id is already in use. The server would treat the second write as a retry of the
    /// first, and not apply it.
    #[error("the mutation id {0:?} is already in the outbox; give each mutation an id of its own")]
    DuplicateMutationId(MutationId),
    /// A space cannot be renamed, because a server has or may have some of its writes.
    #[error("a server may already have writes to the space {0:?}, so they cannot be moved")]
    AlreadySent(sync_core::SpaceId),
    /// An earlier create already used this handle.
    #[error("the handle {0:?} is taken by an earlier create")]
    HandleReused(RecordId),
    /// The write uses a handle that has no server-assigned id and no create in the outbox.
    #[error(
        "no name is known for {0:?}, and no create waits under it; if it was applied, state the id that the server assigned"
    )]
    UnknownHandle(RecordId),
    /// [`Outbox::found`] does not apply: for example, the handle already has a different
    /// server-assigned id, or its create is still pending.
    #[error("the handle {0:?} is not waiting to be found")]
    NotLost(RecordId),
    /// No undelivered write has this id.
    #[error("there is no undelivered write {0}")]
    NotUndelivered(WriteId),
    /// The server may have applied the write, so requeueing could apply it twice.
    #[error("write {0} may have been applied, so sending it again could apply it twice")]
    MayHaveLanded(WriteId),
    /// Requeueing would undo a newer assertion.
    #[error("write {0} is superseded by a newer assertion, so it can only be dismissed")]
    Superseded(WriteId),
    /// The write cannot be requeued because its stored entry is corrupt.
    #[error("write {0} is corrupt, so it can only be dismissed")]
    Damaged(WriteId),
    /// The tables were made by a newer release.
    #[error("the outbox has schema {found}, and this release knows only up to {supported}")]
    NewerSchema {
        /// The schema version in the database.
        found: u32,
        /// The highest schema version that this release supports.
        supported: u32,
    },
    /// The store could not be read or written.
    #[error("the outbox's storage failed: {0}")]
    Storage(Source),
}

impl From<CodecError> for OutboxError {
    fn from(error: CodecError) -> Self {
        Self::Storage(error.into())
    }
}

/// The result of an outbox operation.
pub type Result<T> = std::result::Result<T, OutboxError>;
