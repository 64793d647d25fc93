//! The age of a write. Age is informational: it never expires or reorders a write.
//!
//! A device's wall clock can be unset or jump, so age is measured in server time when that is
//! known. Otherwise the wall clock is used, unless it has jumped backwards since the write was
//! queued, in which case the age is unknown.

use std::time::Duration;

use sync_core::Timestamp;

use super::{Outbox, Session, session};
use crate::stored::Totals;
use crate::time::{CLOCK_SLACK, add_duration};
use crate::{Entry, Moment, OutboxStore, Result, WriteId};

/// An age of this much or more is assumed to come from a clock that was never set.
const ABSURD: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Returns `now - then`, or `None` if `now` precedes `then` by more than `CLOCK_SLACK`.
fn since(then: Timestamp, now: Timestamp) -> Option<Duration> {
    (add_duration(now, CLOCK_SLACK) >= then)
        .then(|| Duration::from_millis(now.0.saturating_sub(then.0)))
}

impl Totals {
    /// Records `now` and returns it. A missing server time is extrapolated from the last known one.
    fn observe(&mut self, now: Moment) -> Moment {
        let (wall, server) = self.last_moment;
        let passed = since(wall, now.wall);
        if passed.is_none() {
            self.wall_broken_through = self.last_write;
        }
        let server =
            now.server.or(server.zip(passed).map(|(server, passed)| add_duration(server, passed)));
        self.last_moment = (now.wall, server);
        Moment { server, ..now }
    }
}

impl<S: OutboxStore> Session<'_, S> {
    pub fn observe(&mut self, now: Moment) -> Moment {
        self.totals.observe(now)
    }
}

impl<S: OutboxStore> Outbox<S> {
    /// Persists `now`, so that the server's time is known after a restart.
    pub fn record_time(&mut self, now: Moment) -> Result<()> {
        self.change(|session| Ok(session.observe(now))).map(drop)
    }

    /// Returns how long ago `entry` was queued. If the clocks are unreliable it returns `None`,
    /// rather than an age that is too low.
    pub fn age(&self, entry: &Entry, now: Moment) -> Result<Option<Duration>> {
        let mut totals = session::totals(&self.store)?;
        let now = totals.observe(now);
        let age = match entry.queued.server.zip(now.server) {
            Some((then, now)) => since(then, now),
            None if entry.write.0 <= totals.wall_broken_through => None,
            None => since(entry.queued.wall, now.wall),
        };
        Ok(age.filter(|age| *age < ABSURD))
    }

    /// The pending write that has waited longest.
    pub fn oldest(&self) -> Result<Option<Entry>> {
        let mut firsts = self.held_back(WriteId::default(), 1)?;
        for space in self.spaces()? {
            firsts.extend(self.waiting(&space, WriteId::default(), 1)?);
        }
        Ok(firsts.into_iter().min_by_key(|entry| entry.write))
    }
}
