//! The delay before a failed request is retried.

use std::time::Duration;

/// Exponential backoff with jitter, on the [elapsed](crate::Clock::elapsed) clock. It is not persisted, so
/// the first attempt after a restart is immediate.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    jitter: fastrand::Rng,
    failures: u32,
    until: Duration,
}

/// The upper limit on a delay that the server requests.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

impl Backoff {
    /// Creates a backoff whose maximum delay starts at `first` and doubles with each failure, up to
    /// `cap`. Each delay is 50% to 100% of that maximum; `seed` seeds this jitter.
    pub fn new(first: Duration, cap: Duration, seed: u64) -> Self {
        Self {
            first,
            cap,
            jitter: fastrand::Rng::with_seed(seed),
            failures: 0,
            until: Duration::ZERO,
        }
    }

    /// Records a failure at `now`. The delay is at least `retry_after`, which is capped at one
    /// hour.
    pub fn failed(&mut self, now: Duration, retry_after: Option<Duration>) {
        let full = self.first.saturating_mul(2u32.saturating_pow(self.failures)).min(self.cap);
        let wait = full.mul_f64(0.5 + self.jitter.f64() / 2.0);
        self.failures = self.failures.saturating_add(1);
        self.until = now + wait.max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER));
    }

    /// Makes the next attempt due immediately. Call it after a success, or when the network
    /// returns.
    pub fn reset(&mut self) {
        (self.failures, self.until) = (0, Duration::ZERO);
    }

    /// Returns the time from `now` until the next attempt is due.
    pub fn remaining(&self, now: Duration) -> Duration {
        self.until.saturating_sub(now)
    }
}
