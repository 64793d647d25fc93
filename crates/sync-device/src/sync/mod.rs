//! The sync loop, as a state machine with no network and no SQL in it.
//!
//! Responses, the time and [reads of storage](crate::storage::sync_steps) go in. Requests and writes
//! to storage come out. Each space has a push pipeline and a pull pipeline, which do not wait for
//! each other.

mod attempts;
mod context;
mod link;
mod merge;
mod messages;
mod pull;
mod push;
mod syncer;

pub use context::Summary;
pub use link::Link;
pub(crate) use link::{LinkState, SyncShared};
pub use merge::{Merge, Rivals};
pub use messages::{Reply, Request, RequestId, TransportError};
pub use syncer::{Directions, Syncer};
