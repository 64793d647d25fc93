//! One sync at a time for each database, whichever process runs it.
//!
//! The sync that runs holds a lock on a file beside the database. A one-time sync that finds it taken
//! stores a numbered request in the database. A background sync serves that by checking with the server
//! once more, and then stores its result. If the lock becomes free first, the requester takes it.

use std::fs::{File, TryLockError};

use serde::{Deserialize, Serialize};
use sync_core::Failure;

use crate::storage::{Database, Tx};
use crate::sync::{Directions, Summary, Syncer};
use crate::{Error, Result};

const REQUEST: &str = "sync_request";
const RESULT: &str = "sync_result";

/// The lock is released on drop, or when the process exits.
pub(super) struct SyncLock {
    /// None for a database in memory.
    _file: Option<File>,
}

impl SyncLock {
    /// Returns `None` if another sync holds the lock.
    pub fn try_acquire(database: &Database) -> Result<Option<Self>> {
        if database.path.as_os_str().is_empty() {
            return Ok(Some(Self { _file: None }));
        }
        let to_error = |error| Error::Open { path: database.path.clone(), error };
        // SQLite has its own locks on the database, which closing another descriptor of it would drop.
        let mut path = database.path.canonicalize().map_err(to_error)?.into_os_string();
        path.push("-sync");
        let to_error = |error| Error::Open { path: path.clone().into(), error };
        let file = super::file::create_private_options()
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(to_error)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _file: Some(file) })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(to_error(error)),
        }
    }
}

/// What a background sync did between receiving a request and settling.
#[derive(Serialize, Deserialize)]
pub(super) struct SyncResult {
    request: u64,
    pub directions: Directions,
    pub summary: Summary,
    pub failure: Option<Failure>,
}

fn get_request(tx: &Tx) -> Result<u64> {
    Ok(tx.get_setting(REQUEST)?.and_then(|text| text.parse().ok()).unwrap_or(0))
}

/// Asks the running sync to check with the server, and returns the request's number.
pub(super) fn request_sync(database: &Database) -> Result<u64> {
    database.write(|tx| {
        let request = get_request(tx)? + 1;
        tx.changes.wakes_sync = true;
        tx.set_setting(REQUEST, &request.to_string()).map(|()| request)
    })
}

/// The result of `request` or of a later one, once there is any.
pub(super) fn find_result(database: &Database, request: u64) -> Result<Option<SyncResult>> {
    let text = database.read(|tx| tx.get_setting(RESULT))?;
    let result: Option<SyncResult> = text.as_deref().map(serde_json::from_str).transpose()?;
    Ok(result.filter(|result| result.request >= request))
}

/// A background sync's side of the requests.
#[derive(Default)]
pub(super) struct RequestServer {
    last_request: u64,
    /// The sync's summary when the request arrived. Kept until the request's result is stored.
    summary_before: Option<Summary>,
}

impl RequestServer {
    /// Call it after the database has changed.
    pub fn accept_request(&mut self, database: &Database, syncer: &mut Syncer) -> Result<()> {
        let request = database.read(get_request)?;
        if std::mem::replace(&mut self.last_request, request) < request {
            self.summary_before.get_or_insert(syncer.summary());
            syncer.check_again();
        }
        Ok(())
    }

    pub fn store_result(
        &mut self,
        database: &Database,
        syncer: &Syncer,
        directions: Directions,
    ) -> Result<()> {
        let Some(before) = self.summary_before.take_if(|_| syncer.is_settled()) else {
            return Ok(());
        };
        let (summary, failure) = (syncer.summary().subtract(before), syncer.refusal().cloned());
        let result = serde_json::to_string(&SyncResult {
            request: self.last_request,
            directions,
            summary,
            failure,
        })?;
        database.write(|tx| tx.set_setting(RESULT, &result))
    }
}
