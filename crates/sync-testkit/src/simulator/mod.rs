//! Runs the real engine and devices through random writes and faults, from a seed and in virtual
//! time. A model checks the results against the users' actions and observations.
//!
//! ```
//! use sync_store_mem::MemoryStore;
//!
//! let run = pollster::block_on(sync_testkit::simulator::run(7, async || Ok(MemoryStore::new())));
//! assert_eq!(run.failure, None, "{}", run.history.join("\n"));
//! ```

/// Fails the run unless a condition is true.
macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(format!($($message)*).into());
        }
    };
}

mod accounting;
mod app;
mod device;
mod events;
mod fault_injection;
mod model;
mod network;
mod server;
mod simulation;
mod user;

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use sync_core::store::{Source, Store};

use simulation::Simulation;

type Result<T = ()> = std::result::Result<T, Source>;

/// The result of running one seed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// The events of the run, one per line.
    pub history: Vec<String>,
    /// How often each kind of write, fault and outcome occurred, including counts of zero.
    pub counts: BTreeMap<String, u64>,
    /// The invariant violation, if there was one.
    pub failure: Option<String>,
}

/// Runs one seed deterministically. If the run fails, it is shrunk, and the history shows the
/// smallest failing subset of steps that was found.
///
/// `empty_store` is called at the start and for each restore of the server. The store that it
/// returned previously is then no longer used. Devices keep their files in the temporary directory.
pub async fn run<S: Store>(seed: u64, empty_store: impl AsyncFn() -> Result<S>) -> Run {
    // Most bugs need few steps to reproduce, so most runs are short.
    let length = 25.0 + 275.0 * fastrand::Rng::with_seed(seed).f64().powi(5);
    let mut steps = Vec::from_iter(1..=length as u64);
    let mut run = take_steps(seed, &steps, &empty_store).await;
    for size in [32, 8, 2, 1, 1] {
        let mut end = steps.len();
        while run.failure.is_some() && end > 0 {
            let start = end.saturating_sub(size);
            let fewer = [&steps[..start], &steps[end..]].concat();
            let shorter = take_steps(seed, &fewer, &empty_store).await;
            if shorter.failure.is_some() {
                (steps, run) = (fewer, shorter);
            }
            end = start;
        }
    }
    run
}

async fn take_steps<S: Store>(
    seed: u64,
    steps: &[u64],
    empty_store: &impl AsyncFn() -> Result<S>,
) -> Run {
    let mut run = Run { history: Vec::new(), counts: events::none_yet(), failure: None };
    let result = async {
        Simulation::new(seed, &mut run, empty_store().await?)?.run(steps, empty_store).await
    };
    let result = AssertUnwindSafe(result).catch_unwind().await;
    run.failure =
        result.unwrap_or_else(|_| Err("it panicked".into())).err().map(|it| it.to_string());
    run
}
