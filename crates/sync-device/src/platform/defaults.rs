//! The system's clock and randomness, as the default options.

use std::sync::Arc;
use std::time::SystemTime;

use sync_core::Environment;
use sync_outbox::{Settings, SystemClock};

use crate::api::Options;

impl Default for Options {
    fn default() -> Self {
        let environment = Environment::new(SystemTime::now, || uuid::Uuid::new_v4().as_u128());
        Self {
            schema: 1,
            merge: None,
            outbox: Settings::default(),
            clock: Arc::new(SystemClock::default()),
            environment,
            step_records: 500,
        }
    }
}
