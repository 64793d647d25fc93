//! The clocks that the outbox reads.

mod backoff;
mod timekeeper;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use sync_core::Timestamp;

pub use backoff::Backoff;
pub(crate) use timekeeper::CLOCK_SLACK;
pub use timekeeper::{Moment, Timekeeper};

/// A source of time: two monotonic clocks and the wall clock.
pub trait Clock: Send + Sync + 'static {
    /// Returns the monotonic time used for request timeouts. It may pause while the device sleeps.
    fn steady(&self) -> Duration;

    /// Returns the monotonic time used for retry backoff. It includes time spent asleep.
    fn elapsed(&self) -> Duration;

    /// Returns the wall-clock time, which can jump forwards or backwards.
    fn wall(&self) -> Timestamp;
}

/// The operating system's clocks.
#[derive(Clone, Copy, Debug)]
pub struct SystemClock(Instant, boot_time::Instant);

impl Default for SystemClock {
    fn default() -> Self {
        Self(Instant::now(), boot_time::Instant::now())
    }
}

impl Clock for SystemClock {
    fn steady(&self) -> Duration {
        self.0.elapsed()
    }

    fn elapsed(&self) -> Duration {
        self.1.elapsed()
    }

    fn wall(&self) -> Timestamp {
        SystemTime::now().into()
    }
}

/// A clock that tests advance manually. Clones share the same time.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Mutex<(Duration, Duration, Timestamp)>>);

/// Locks `mutex`, ignoring poisoning: the guarded values are always consistent, even after a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ManualClock {
    /// Advances all three clocks by `by`.
    pub fn advance(&self, by: Duration) {
        lock(&self.0).0 += by;
        self.sleep(by);
    }

    /// Simulates device sleep: advances the elapsed and wall clocks by `by`, but not the steady
    /// clock.
    pub fn sleep(&self, by: Duration) {
        let mut now = lock(&self.0);
        (now.1, now.2) = (now.1 + by, add_duration(now.2, by));
    }

    /// Sets the wall clock, and leaves the monotonic clocks unchanged.
    pub fn set_wall(&self, wall: Timestamp) {
        lock(&self.0).2 = wall;
    }
}

impl Clock for ManualClock {
    fn steady(&self) -> Duration {
        lock(&self.0).0
    }

    fn elapsed(&self) -> Duration {
        lock(&self.0).1
    }

    fn wall(&self) -> Timestamp {
        lock(&self.0).2
    }
}

pub(crate) fn add_duration(time: Timestamp, by: Duration) -> Timestamp {
    Timestamp(time.0.saturating_add(by.as_millis().try_into().unwrap_or(u64::MAX)))
}
