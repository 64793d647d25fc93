//! The timestamps from which an entry's age is computed, when either clock may be wrong.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sync_core::Timestamp;

use super::{Clock, add_duration, lock};

/// A point in time according to the device and to the server. Either clock may be wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    /// The device's wall clock.
    pub wall: Timestamp,
    /// The last time that the server reported, plus the time elapsed since, if known.
    pub server: Option<Timestamp>,
}

/// Computes the current [`Moment`]. Its state lasts only as long as the process.
pub struct Timekeeper {
    clock: Arc<dyn Clock>,
    /// A reference moment, and the reading of the elapsed clock at that moment.
    anchor: Mutex<(Moment, Duration)>,
}

impl Timekeeper {
    /// Creates a timekeeper that does not know the server's time yet.
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        let anchor = (Moment { wall: clock.wall(), server: None }, clock.elapsed());
        Self { clock, anchor: Mutex::new(anchor) }
    }

    /// Returns the underlying clock.
    pub fn clock(&self) -> &dyn Clock {
        &*self.clock
    }

    /// Returns the current moment. Backward jumps of the wall clock are ignored, because they would
    /// make old entries look recent.
    pub fn now(&self) -> Moment {
        let (wall, elapsed) = (self.clock.wall(), self.clock.elapsed());
        let mut anchor = lock(&self.anchor);
        let (then, since) = (anchor.0, elapsed.saturating_sub(anchor.1));
        let carried = Moment {
            wall: add_duration(then.wall, since),
            server: then.server.map(|it| add_duration(it, since)),
        };
        if wall <= add_duration(carried.wall, CLOCK_SLACK) {
            return carried;
        }
        *anchor = (Moment { wall, ..carried }, elapsed);
        anchor.0
    }

    /// Records the time that the server has just reported.
    pub fn record_server_time(&self, server: Timestamp) {
        let now = Moment { server: Some(server), ..self.now() };
        *lock(&self.anchor) = (now, self.clock.elapsed());
    }
}

/// The tolerance for clock drift. A smaller difference does not count as a jump.
pub(crate) const CLOCK_SLACK: Duration = Duration::from_secs(2);
