#![doc = include_str!("../README.md")]

mod known;
mod memory;
mod replica;
#[cfg(feature = "sqlite")]
mod sqlite;
mod state;

pub use known::{Content, ReplicaRecord, ViewMembership};
pub use memory::MemoryState;
pub use replica::{Applied, Replica, Request};
#[cfg(feature = "sqlite")]
pub use rusqlite;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteState;
pub use state::{ReplicaState, SpaceState, Update, ViewState};

use sync_core::ViewName;
use sync_core::store::Source;

/// The error of a replica operation. A failed operation changes nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplicaError {
    /// The page was requested with a cursor other than the view's current one, or before the view
    /// was reset.
    #[error("a page of the view {0:?} is out of order")]
    OutOfOrder(ViewName),
    /// The page belongs to a view with a different type or filter.
    #[error("the page is not of the view {0:?}")]
    WrongView(ViewName),
    /// The space has no view of this name.
    #[error("there is no view named {0:?}")]
    UnknownView(ViewName),
    /// The tables were made by a newer release.
    #[error("the replica has schema {found}, and this release knows only up to {supported}")]
    NewerSchema {
        /// The schema version in the database.
        found: u32,
        /// The highest schema version that this release supports.
        supported: u32,
    },
    /// The state could not be read or written.
    #[error("the replica's storage failed: {0}")]
    Storage(Source),
}

/// The result of a replica operation.
pub type Result<T> = std::result::Result<T, ReplicaError>;
