//! The clock and the random source. The caller injects both; this crate never reads the system's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use crate::Timestamp;

/// A wall clock and a source of random bits.
#[derive(Clone)]
pub struct Environment {
    clock: Arc<dyn Fn() -> SystemTime + Send + Sync>,
    random: Arc<dyn Fn() -> u128 + Send + Sync>,
}

impl Environment {
    /// Creates an environment. `random` must not repeat its values in another process, or after a
    /// restore from a backup.
    pub fn new(
        clock: impl Fn() -> SystemTime + Send + Sync + 'static,
        random: impl Fn() -> u128 + Send + Sync + 'static,
    ) -> Self {
        Self { clock: Arc::new(clock), random: Arc::new(random) }
    }

    /// Creates a deterministic environment for tests. `seed` determines the random values, and the
    /// clock advances by one millisecond on each read.
    pub fn seeded(seed: u64) -> Self {
        let (ticks, draws) = (AtomicU64::new(1_000_000_000_000), AtomicU64::new(0));
        Self::new(
            move || Timestamp(ticks.fetch_add(1, Ordering::Relaxed)).into(),
            move || {
                let draw = draws.fetch_add(1, Ordering::Relaxed);
                u128::from_le_bytes(digest([seed, draw].map(u64::to_le_bytes).as_flattened()))
            },
        )
    }

    /// Returns the current wall-clock time.
    pub fn now(&self) -> Timestamp {
        (self.clock)().into()
    }

    /// Returns 128 random bits.
    pub fn random(&self) -> u128 {
        (self.random)()
    }

    /// Generates a UUIDv7. Ids generated close in time sort close together, which keeps indexes
    /// compact.
    pub fn uuid(&self) -> u128 {
        let random = digest(&self.random().to_le_bytes());
        uuid::Builder::from_unix_timestamp_millis(self.now().0, &random).as_uuid().as_u128()
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Environment").finish_non_exhaustive()
    }
}

/// The first `N` bytes of the BLAKE3 hash.
#[doc(hidden)]
pub fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let hash = blake3::hash(bytes);
    std::array::from_fn(|index| hash.as_bytes()[index])
}
