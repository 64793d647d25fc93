//! Checkpoints SQLite's write-ahead log (WAL) in the background after a large commit.
//!
//! A commit is durable once it is in the WAL. After small commits, SQLite checkpoints automatically.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rusqlite::Connection;

use super::file::connect;
use crate::Result;

/// The row count at which a commit counts as large.
const LARGE_ROW_COUNT: u64 = 500;
/// The WAL restarts only when fully checkpointed. At this many pages, a writer waits for the checkpoint.
const MAX_LOG_PAGES: i64 = 20_000;

#[derive(Default)]
pub(super) struct Checkpoints {
    thread: Mutex<Option<JoinHandle<()>>>,
    /// Whether there is a commit whose checkpoint has not started.
    due: Arc<AtomicBool>,
}

/// Runs a checkpoint. Whatever remains in the WAL is checkpointed after a later commit.
fn copy(path: &Path) {
    let sql = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA wal_checkpoint(PASSIVE)";
    if let Err(error) = connect(path).and_then(|connection| Ok(connection.execute_batch(sql)?)) {
        tracing::debug!(%error, "the log was not copied into the file");
    }
}

impl Checkpoints {
    /// Commits, and returns whether the log is so long that the caller must [`finish`](Self::finish).
    pub fn commit(&self, writer: &Connection, row_count: u64, path: &Path) -> Result<bool> {
        let is_large = row_count >= LARGE_ROW_COUNT;
        if !is_large && !self.is_running() {
            writer.prepare_cached("COMMIT")?.execute([])?;
            return Ok(false);
        }
        let committed = writer.execute_batch("PRAGMA wal_autocheckpoint = 0; COMMIT");
        writer.execute_batch("PRAGMA wal_autocheckpoint = 1000").and(committed)?;
        if !is_large {
            return Ok(false);
        }
        let page_count =
            writer.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| row.get::<_, i64>(1));
        self.start(path);
        Ok(page_count.is_ok_and(|page_count| page_count >= MAX_LOG_PAGES))
    }

    fn is_running(&self) -> bool {
        let Some(thread) = self.thread.try_lock() else { return true };
        thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Only the holder of the writing connection calls it.
    fn start(&self, path: &Path) {
        let (mut thread, path, due) = (self.thread.lock(), path.to_owned(), self.due.clone());
        due.store(true, Ordering::SeqCst);
        if thread.as_ref().is_none_or(JoinHandle::is_finished) {
            let work = move || {
                while due.swap(false, Ordering::SeqCst) {
                    copy(&path);
                }
            };
            *thread = std::thread::Builder::new().spawn(work).ok();
        }
    }

    /// Waits until all large commits are checkpointed.
    pub fn finish(&self) {
        let mut thread = self.thread.lock();
        thread.take().map(JoinHandle::join);
    }
}

/// Waits for the checkpoints, so that the file is closed once the device is dropped.
impl Drop for Checkpoints {
    fn drop(&mut self) {
        self.finish();
    }
}
