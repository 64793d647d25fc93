//! Targets with files, threads and sockets.

mod checkpoints;
mod driver;
mod file;
#[cfg(feature = "http")]
mod http;
mod in_process;
mod sync_lock;

pub use driver::{Connection, SyncOptions, Transport};
#[cfg(feature = "http")]
pub use http::{Http, TokenSource};
pub use in_process::InProcess;
