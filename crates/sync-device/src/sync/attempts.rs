//! When one direction of one space may send, and how long it waits for the response.

use std::time::Duration;

use sync_core::{Failure, FailureCode};
use sync_outbox::{Backoff, Clock};

use super::{RequestId, TransportError};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
const INITIAL_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_TIMEOUT: Duration = Duration::from_secs(480);

pub(super) struct Attempts {
    pub backoff: Backoff,
    /// Why the last attempt failed, until one succeeds.
    pub error: Option<TransportError>,
    /// The request in flight, and its deadline on the monotonic clock.
    in_flight: Option<(RequestId, Duration)>,
    /// The request timeout. It doubles on each expiry, so that a large response can finish on a slow connection.
    timeout: Duration,
}

impl Attempts {
    pub fn new(seed: u64) -> Self {
        Self {
            backoff: Backoff::new(INITIAL_BACKOFF, MAX_BACKOFF, seed),
            error: None,
            in_flight: None,
            timeout: INITIAL_TIMEOUT,
        }
    }

    pub fn may_send(&self, clock: &dyn Clock) -> bool {
        self.in_flight.is_none() && self.backoff.remaining(clock.elapsed()).is_zero()
    }

    /// Marks `id` as in flight, with a deadline of `poll_wait` plus the request timeout.
    pub fn start_request(&mut self, id: RequestId, clock: &dyn Clock, poll_wait: Duration) {
        self.in_flight = Some((id, clock.steady() + poll_wait + self.timeout));
    }

    pub fn awaits(&self, id: RequestId) -> bool {
        self.in_flight.is_some_and(|(in_flight, _)| in_flight == id)
    }

    pub fn get_overdue(&self, now: Duration) -> Option<RequestId> {
        self.in_flight.filter(|(_, deadline)| *deadline <= now).map(|(id, _)| id)
    }

    pub fn get_next_delay(&self, clock: &dyn Clock) -> Option<Duration> {
        match self.in_flight {
            Some((_, deadline)) => Some(deadline.saturating_sub(clock.steady())),
            None => self.error.as_ref().map(|_| self.backoff.remaining(clock.elapsed())),
        }
    }

    /// Stops awaiting the reply. Any backoff still applies.
    pub fn cancel(&mut self) {
        self.in_flight = None;
    }

    /// Stops awaiting the reply, and resets the backoff.
    pub fn clear(&mut self) {
        (self.in_flight, self.error, self.timeout) = (None, None, INITIAL_TIMEOUT);
        self.backoff.reset();
    }

    /// Clears the error, and lets the next attempt start immediately.
    pub fn forget_failure(&mut self) {
        self.error = None;
        self.backoff.reset();
    }

    pub fn record_failure(&mut self, error: TransportError, clock: &dyn Clock) {
        tracing::debug!(%error, "a request failed");
        if self.get_overdue(clock.steady()).is_some() {
            self.timeout = (self.timeout * 2).min(MAX_TIMEOUT);
        }
        let retry_after = match error {
            TransportError::NoAnswer { retry_after, .. }
            | TransportError::Failed { retry_after, .. } => retry_after,
            TransportError::NotSent(_) => None,
        };
        self.backoff.failed(clock.elapsed(), retry_after);
        (self.in_flight, self.error) = (None, Some(error));
    }

    /// The last failure, if only another token or a newer app can end it.
    pub fn get_blocking_failure(&self) -> Option<&Failure> {
        match &self.error {
            Some(TransportError::Failed { failure, .. })
                if failure.code.needs_sign_in() || failure.code == FailureCode::UpgradeRequired =>
            {
                Some(failure)
            }
            _ => None,
        }
    }
}
