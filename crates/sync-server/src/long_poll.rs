//! Long polling.
//!
//! Many pulls can wait on one space, and a commit must not cost a database read for each. They
//! share a cached tail of the space's log, which the first pull to find it outdated reloads.
//! Commits in this process notify the space directly; one task polls the database for commits by
//! other processes. A pull never uses a tail older than the last notification before it asked.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sync_core::store::Store;
use sync_core::{Engine, EngineError, SpaceId, Tail};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::metrics::Metrics;

/// The minimum interval between polls for commits by other processes.
const POLL: Duration = Duration::from_millis(50);
/// How long a space stays watched after its last pull, since another pull is likely to follow.
const LINGER: Duration = Duration::from_secs(5);

/// The watched spaces. The polling task runs while the map is not empty.
#[derive(Default)]
pub(crate) struct Spaces(Mutex<HashMap<SpaceId, (Arc<Watched>, Instant)>>);

#[derive(Default)]
pub(crate) struct Watched {
    /// Counts the notifications that the space may have changed.
    changes: watch::Sender<u64>,
    /// The cached tail, and the value of `changes` before it was read.
    tail: Mutex<Option<(u64, Arc<Tail>)>>,
    reading: tokio::sync::Mutex<()>,
}

impl Watched {
    /// Returns a receiver that is notified when [`tail`](Self::tail) may have changed.
    pub fn listen(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    fn notify(&self) {
        self.changes.send_modify(|count| *count += 1);
    }

    /// Returns the current tail. If the cache is outdated, one caller reloads it and the others
    /// wait.
    pub async fn tail<S: Store>(
        &self,
        engine: &Engine<S>,
        space: &SpaceId,
    ) -> Result<Arc<Tail>, EngineError> {
        let wanted = *self.changes.borrow();
        let current = || self.tail.lock().clone().filter(|it| it.0 >= wanted).map(|it| it.1);
        if let Some(tail) = current() {
            return Ok(tail);
        }
        let _turn = self.reading.lock().await;
        if let Some(tail) = current() {
            return Ok(tail);
        }
        let (count, earlier) = (*self.changes.borrow(), self.tail.lock().clone());
        let tail = Arc::new(engine.tail(space, earlier.as_ref().map(|it| &*it.1)).await?);
        *self.tail.lock() = Some((count, tail.clone()));
        Ok(tail)
    }
}

impl Spaces {
    pub fn notify(&self, space: &SpaceId) {
        self.0.lock().get(space).inspect(|(watched, _)| watched.notify());
    }

    pub fn watch<S: Store>(
        self: &Arc<Self>,
        space: &SpaceId,
        engine: &Arc<Engine<S>>,
        metrics: &Metrics,
    ) -> Arc<Watched> {
        let mut spaces = self.0.lock();
        if spaces.is_empty() {
            tokio::spawn(self.clone().poll(Arc::downgrade(engine), metrics.clone()));
        }
        let now = Instant::now();
        let (watched, used) = spaces.entry(space.clone()).or_insert_with(|| (Arc::default(), now));
        *used = now;
        watched.clone()
    }

    /// Removes the spaces that have had no waiting pull for `LINGER`, and returns the rest.
    fn sweep(&self) -> (Vec<SpaceId>, Vec<Arc<Watched>>) {
        let (mut spaces, now) = (self.0.lock(), Instant::now());
        spaces.retain(|_, (watched, used)| {
            if Arc::strong_count(watched) > 1 {
                *used = now;
            }
            now - *used < LINGER
        });
        spaces.iter().map(|(space, (watched, _))| (space.clone(), watched.clone())).unzip()
    }

    async fn poll<S: Store>(self: Arc<Self>, engine: Weak<Engine<S>>, metrics: Metrics) {
        let mut took = Duration::ZERO;
        loop {
            // Sleep for ten times the last poll's duration, within bounds, so that polling normally
            // uses at most a tenth of one connection.
            tokio::time::sleep((took * 10).clamp(POLL, Duration::from_secs(2))).await;
            let (spaces, watched) = self.sweep();
            let Some(engine) = engine.upgrade().filter(|_| !spaces.is_empty()) else { return };
            let start = Instant::now();
            // On failure, every space with a cached tail is notified. Its pulls then read again,
            // and report the error if it persists.
            let heads = engine.store().heads(&spaces).await.unwrap_or_default();
            took = start.elapsed();
            metrics.polls.inc();
            for (index, watched) in watched.iter().enumerate() {
                let tail = watched.tail.lock().clone();
                if tail.is_some_and(|(_, tail)| heads.get(index) != Some(tail.head())) {
                    watched.notify();
                }
            }
        }
    }
}
