//! A device on a single connection that the caller has opened, which is all that a browser offers.

use std::path::PathBuf;

use rusqlite::Connection;
use sync_core::UserId;

use crate::Result;
use crate::api::{Device, Options};
use crate::storage::Platform;
use crate::storage::schema::{Owner, check_application_id};

/// Applies only to a new file. Pages are small because a local write changes a little of several pages.
pub(super) const SET_PAGE_SIZE: &str = "PRAGMA page_size = 2048";

struct OneConnection;

impl Platform for OneConnection {}

impl Device {
    /// Opens `user`'s device on `connection`, and uses no other connection and no thread.
    ///
    /// Reads then wait for writes, and listeners are not notified of another process's commits. For
    /// storage with no shared memory, set `locking_mode = EXCLUSIVE` first, or WAL mode stays off.
    pub fn open_connection(
        connection: Connection,
        user: impl AsRef<str>,
        options: Options,
    ) -> Result<Self> {
        let (user, path) =
            (UserId::new(user)?, PathBuf::from(connection.path().unwrap_or_default()));
        check_application_id(&connection, &path, true)?;
        connection.execute_batch(&format!("{SET_PAGE_SIZE}; PRAGMA journal_mode = WAL"))?;
        Self::new(connection, Box::new(OneConnection), path, Owner::Is(&user), options)
    }
}
