//! The device's error type.

use std::path::PathBuf;

use sync_client::ReplicaError;
use sync_core::codec::CodecError;
use sync_core::store::Source;
use sync_core::{
    CandidateId, ChangeError, Failure, FieldName, FilterError, IdError, IncrementError, LimitError,
    RecordKey, UserId, ValueError,
};
use sync_outbox::OutboxError;

/// An error from a device operation. A write that fails has changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A string is not a valid identifier.
    #[error(transparent)]
    Id(#[from] IdError),
    /// Something cannot be stored as a value or a record.
    #[error(transparent)]
    Value(#[from] ValueError),
    /// A filter is invalid.
    #[error(transparent)]
    Filter(#[from] FilterError),
    /// A write is invalid.
    #[error(transparent)]
    Change(#[from] ChangeError),
    /// A limit was exceeded.
    #[error(transparent)]
    TooLarge(#[from] LimitError),
    /// A create targets a record that already exists on this device.
    #[error("{0} exists already; update or upsert it")]
    Exists(RecordKey),
    /// An increment cannot be applied to the field's value on this device.
    #[error("cannot increment {0:?}: {1}")]
    Increment(FieldName, IncrementError),
    /// A record or a conflict was read in another space than it is written to.
    #[error("{0} was read in another space")]
    OtherSpace(RecordKey),
    /// A write was made through the space or the device, within a transaction or a bulk.
    #[error("within a transaction or a bulk, write only through the argument that it gives you")]
    Nested,
    /// A query is invalid, or its rows cannot be decoded as the requested type.
    #[error("the query failed: {0}")]
    Sql(String),
    /// A statement would write, or read anything but the space's records.
    #[error("only one SELECT over the space's own types is allowed")]
    NotASelect,
    /// A type was searched that has no full-text index, or whose index is still being built.
    #[error("the type {0:?} has no full-text index; create one on the fields to search")]
    NoSearchIndex(sync_core::RecordType),
    /// Only a database that has never synced can be linked to an account.
    #[error(
        "the space {0:?} has already synced, so this file cannot go to another account; use a new file"
    )]
    AlreadySynced(sync_core::SpaceId),
    /// A space cannot be renamed to one that the database already has.
    #[error("this file already has the space {0:?}; rename to another")]
    SpaceInUse(sync_core::SpaceId),
    /// Erasing would lose writes that the server does not have.
    #[error(
        "the space {0:?} has writes that the server does not have; sync, or choose to discard them"
    )]
    Unsent(sync_core::SpaceId),
    /// The server needs a newer app. Nothing is lost: sync again with one.
    #[error("{0}")]
    UpgradeRequired(Failure),
    /// The conflict has no such candidate.
    #[error("the conflict has no candidate {0}")]
    NoCandidate(CandidateId),
    /// A record cannot be decoded as the requested type.
    #[error("{key} does not match the type that it is read as: {error}")]
    Decode {
        /// The record.
        key: RecordKey,
        /// The decoding error.
        error: serde_json::Error,
    },
    /// The file was made for another account.
    #[error("this file belongs to {owner:?}, not to {user:?}")]
    WrongUser {
        /// The user that owns the file.
        owner: UserId,
        /// The user that tried to open it.
        user: UserId,
    },
    /// The file is not a device database. It is left unchanged.
    #[error("{} is not a device's file", .0.display())]
    NotADevice(PathBuf),
    /// There is no such file.
    #[error("there is no {}", .0.display())]
    Missing(PathBuf),
    /// The file could not be opened or created.
    #[error("cannot open {}: {error}", path.display())]
    Open {
        /// The file.
        path: PathBuf,
        /// The cause.
        error: std::io::Error,
    },
    /// A newer release made the file.
    #[error("the file has schema {found}, and this release knows only up to {supported}")]
    NewerSchema {
        /// The file's schema version.
        found: u32,
        /// The newest schema version that this release supports.
        supported: u32,
    },
    /// The outbox rejected the operation, or failed.
    #[error(transparent)]
    Outbox(#[from] OutboxError),
    /// The replica rejected the operation, or failed.
    #[error(transparent)]
    Replica(#[from] ReplicaError),
    /// The file could not be read or written.
    #[error("the device's file failed: {0}")]
    Storage(Source),
    /// The transport cannot be set up as asked.
    #[error("cannot use this server: {0}")]
    Transport(Source),
    /// A sync made no progress in time. Nothing is lost: sync again later.
    #[error("{0}")]
    Unreachable(String),
    /// The server requires a new token. Nothing is lost: sync again with one.
    #[error("sign-in needed: {0}")]
    SignIn(Failure),
}

macro_rules! storage_errors {
    ($($type:ty),*) => {$(
        impl From<$type> for Error {
            fn from(error: $type) -> Self {
                Self::Storage(error.into())
            }
        }
    )*};
}

storage_errors!(
    rusqlite::Error,
    rusqlite::types::FromSqlError,
    serde_json::Error,
    postcard::Error,
    CodecError
);

/// The result type of a device's methods.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Whether this is a storage failure, as opposed to an invalid request.
    pub(crate) fn is_storage(&self) -> bool {
        matches!(
            self,
            Self::Storage(_)
                | Self::Outbox(OutboxError::Storage(_))
                | Self::Replica(ReplicaError::Storage(_))
        )
    }
}
