//! The errors of commands, each with a code that a binding maps to its own error class.

use serde::Serialize;
use sync_outbox::OutboxError;

use crate::Error;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(super) enum ErrorCode {
    /// The text does not match the schema of a command.
    InvalidCommand,
    /// An argument is invalid, or does not match the device's state.
    InvalidArgument,
    /// The SQL is invalid, or is not one `SELECT`.
    InvalidQuery,
    /// A write exceeds a size limit.
    TooLarge,
    /// The device already has the record to create.
    AlreadyExists,
    /// A record that a transaction read has changed. Compute the transaction again.
    StaleRead,
    /// The queue has its maximum number of writes.
    QueueFull,
    /// The server may already have applied the write to requeue.
    MayBeApplied,
    /// Erasing would lose writes that the server does not have.
    UnsentWrites,
    /// The database has synced, so it cannot be linked to another account.
    AlreadySynced,
    /// The type has no full-text index.
    NoSearchIndex,
    /// The database could not be read or written.
    Storage,
}

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub(super) struct CommandError {
    code: ErrorCode,
    message: String,
}

impl CommandError {
    pub fn new(code: ErrorCode, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        let code = match &error {
            _ if error.is_storage() => ErrorCode::Storage,
            Error::Sql(_) | Error::NotASelect => ErrorCode::InvalidQuery,
            Error::TooLarge(_) | Error::Outbox(OutboxError::TooLarge(_)) => ErrorCode::TooLarge,
            Error::Exists(_) => ErrorCode::AlreadyExists,
            Error::Outbox(OutboxError::QueueFull { .. }) => ErrorCode::QueueFull,
            Error::Outbox(OutboxError::MayHaveLanded(_)) => ErrorCode::MayBeApplied,
            Error::Unsent(_) => ErrorCode::UnsentWrites,
            Error::AlreadySynced(_) | Error::Outbox(OutboxError::AlreadySent(_)) => {
                ErrorCode::AlreadySynced
            }
            Error::NoSearchIndex(_) => ErrorCode::NoSearchIndex,
            _ => ErrorCode::InvalidArgument,
        };
        Self::new(code, error)
    }
}
