//! The requests that a sync sends, and their replies and errors.

use std::time::Duration;

use sync_core::{Failure, FailureCode, Pull, PullReply, Push, PushReply, Timestamp};

/// Identifies a request until its reply is handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// A request from a device to the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Submits writes.
    Push(Push),
    /// Requests the next pages.
    Pull(Pull),
}

/// The server's response, with the server's timestamp.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The response to a push.
    Push(PushReply, Timestamp),
    /// The response to a pull.
    Pull(PullReply, Timestamp),
}

/// Why there is no reply. The variant determines whether a write may have been applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// The request provably never left the device.
    #[error("{0}")]
    NotSent(String),
    /// No response arrived, or it was not the server's response to this request.
    #[error("{cause}")]
    NoAnswer {
        /// A description of the failure.
        cause: String,
        /// The retry delay that an intermediary requested.
        retry_after: Option<Duration>,
    },
    /// The server responded with an error.
    #[error("{failure}")]
    Failed {
        /// The server's error.
        failure: Failure,
        /// The retry delay that the server requested.
        retry_after: Option<Duration>,
    },
}

impl TransportError {
    pub(crate) fn for_mismatch() -> Self {
        Self::no_answer("the response does not match the request")
    }

    /// The server's own error code, if it sent one.
    pub(crate) fn get_code(&self) -> Option<FailureCode> {
        if let Self::Failed { failure, .. } = self { Some(failure.code) } else { None }
    }

    /// Creates a `NoAnswer` error with `cause`.
    pub fn no_answer(cause: impl ToString) -> Self {
        Self::NoAnswer { cause: cause.to_string(), retry_after: None }
    }
}

impl From<Failure> for TransportError {
    fn from(failure: Failure) -> Self {
        Self::Failed { failure, retry_after: None }
    }
}
