#![doc = include_str!("../README.md")]

mod capacity;
mod group_commit;
mod http;
mod long_poll;
mod metrics;
mod openapi;
#[cfg(feature = "jwks")]
mod provider;
mod sign_in;
mod tokens;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use sync_core::store::Store;
use sync_core::{
    Engine, EngineError, Environment, Failure, FailureCode, Pull, PullReply, Push, PushReply,
};
use tokio::sync::watch;

pub use capacity::Capacity;
use capacity::{Load, Reservation};
use group_commit::Queues;
use long_poll::Spaces;
use metrics::Metrics;
#[cfg(feature = "jwks")]
pub use provider::{Provider, ProviderError};
pub use sign_in::{Identity, SignIn};
pub use tokens::{Grant, Secret, TokenError, read_unverified};

/// The maximum duration of a long poll. It is below the idle timeout of common proxies.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// The operating system's clock and randomness, for an [`Engine`].
pub fn system_environment() -> Environment {
    Environment::new(SystemTime::now, || uuid::Uuid::new_v4().as_u128())
}

/// An HTTP server for an [`Engine`], with authentication. Clones share the same state.
pub struct Server<S, A>(Arc<Inner<S, A>>);

struct Inner<S, A> {
    engine: Arc<Engine<S>>,
    sign_in: A,
    queues: Arc<Queues>,
    spaces: Arc<Spaces>,
    load: Arc<Load>,
    metrics: Metrics,
    indexing: Arc<tokio::sync::Mutex<()>>,
    closing: watch::Sender<bool>,
}

impl<S, A> Clone for Server<S, A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Store, A: SignIn> Server<S, A> {
    /// Creates a server for the users that `sign_in` authenticates, with the default [`Capacity`].
    pub fn new(engine: impl Into<Arc<Engine<S>>>, sign_in: A) -> Self {
        Self::with_capacity(engine, sign_in, Capacity::default())
    }

    /// Like [`new`](Self::new), with custom load limits.
    pub fn with_capacity(
        engine: impl Into<Arc<Engine<S>>>,
        sign_in: A,
        capacity: Capacity,
    ) -> Self {
        let (engine, spaces, metrics) =
            (engine.into(), Arc::<Spaces>::default(), Metrics::default());
        let observer = spaces.clone();
        engine.observe(move |space, _| observer.notify(space));
        let (queues, load) = (Queues::new(metrics.clone()).into(), Load::new(capacity).into());
        let (indexing, closing) = Default::default();
        Self(Arc::new(Inner { engine, sign_in, queues, spaces, load, metrics, indexing, closing }))
    }

    /// The engine, for the host's own reads and writes. Its writes wake waiting pulls.
    pub fn engine(&self) -> &Arc<Engine<S>> {
        &self.0.engine
    }

    /// Returns the server's metrics in the Prometheus text format. The router does not serve them.
    pub fn metrics(&self) -> String {
        self.0.metrics.clone().render(self.0.engine.reads())
    }

    /// Serves `/v1/push`, `/v1/pull`, `/v1/openapi.json`, `/healthz` and `/readyz`.
    pub fn router(&self) -> Router {
        http::router(self.clone())
    }

    /// Completes all waiting pulls and stops new ones from waiting, so that a graceful shutdown is
    /// quick. `/readyz` then responds with 503.
    pub fn close(&self) {
        self.0.closing.send_replace(true);
    }

    async fn push(
        &self,
        identity: Identity,
        push: Push,
        held: Reservation,
    ) -> Result<PushReply, Failure> {
        let caller = identity.caller(&push.space, &push.device, push.user.as_ref())?;
        let reply = self.0.queues.push(&self.0.engine, (caller, push, held)).await;
        self.build_missed_indexes();
        reply
    }

    /// Builds the indexes that requests needed but did not find, in at most one background task.
    fn build_missed_indexes(&self) {
        if self.0.engine.misses_indexes()
            && let Ok(turn) = self.0.indexing.clone().try_lock_owned()
        {
            let engine = self.0.engine.clone();
            tokio::spawn(async move {
                if let Err(error) = engine.build_indexes().await {
                    tracing::warn!(%error, "an index was not built, and will be when it is missed again");
                }
                drop(turn);
            });
        }
    }

    async fn pull(
        &self,
        identity: Identity,
        pull: Pull,
        mut held: Reservation,
    ) -> Result<PullReply, Failure> {
        let Inner { engine, spaces, metrics, closing, .. } = &*self.0;
        let wait = Duration::from_millis(pull.wait_ms).min(MAX_WAIT).min(identity.remaining());
        let caller = identity.caller(&pull.space, &pull.device, pull.user.as_ref())?;
        let served = |reply: Result<_, EngineError>| {
            self.build_missed_indexes();
            reply.map_err(|error| failure(&error))
        };
        if wait.is_zero() {
            return served(Box::pin(engine.pull(&caller, &pull)).await);
        }
        let deadline = tokio::time::Instant::now() + wait;
        held.wait(&metrics.waiting)?;
        let watched = spaces.watch(&pull.space, engine, metrics);
        // Subscribe before the first read, so that no commit is missed between the two.
        let (mut changes, mut closing) = (watched.listen(), closing.subscribe());
        loop {
            let follow = async {
                engine.follow(&*watched.tail(engine, &pull.space).await?, &caller, &pull).await
            };
            // The future is boxed so that its memory is freed while the pull waits.
            let reply = served(Box::pin(follow).await)?;
            if reply.is_news(&pull) {
                return Ok(reply);
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep_until(deadline) => return Ok(reply),
                _ = closing.wait_for(|closing| *closing) => return Ok(reply),
            }
        }
    }
}

/// Converts `error` to the failure sent to the device, and logs the details of internal and busy
/// errors.
fn failure(error: &EngineError) -> Failure {
    let failure = Failure::from(error);
    match failure.code {
        FailureCode::Internal => tracing::error!(%error, "a request failed"),
        FailureCode::Busy => tracing::warn!(%error, "a request must be sent again"),
        _ => {}
    }
    failure
}
