//! A transport with no network, for testing an app against a real engine.

use std::sync::Arc;
use std::time::Duration;

use sync_core::store::Store;
use sync_core::{Caller, DeviceId, Engine, EngineError, Failure, FailureCode, StreamId, UserId};
use tokio::sync::watch;

use super::Transport;
use crate::sync::{Reply, Request, TransportError};

/// Calls an [`Engine`] in this process. It trusts the user id that each device sends, and lets it read and write every
/// space. Clones serve any number of devices.
pub struct InProcess<S> {
    engine: Arc<Engine<S>>,
    commits: watch::Receiver<()>,
}

impl<S> Clone for InProcess<S> {
    fn clone(&self) -> Self {
        Self { engine: self.engine.clone(), commits: self.commits.clone() }
    }
}

impl<S: Store> InProcess<S> {
    /// A transport to `engine`.
    pub fn new(engine: Arc<Engine<S>>) -> Self {
        let (sender, commits) = watch::channel(());
        engine.observe(move |_, _| sender.send_replace(()));
        Self { engine, commits }
    }

    /// Responds immediately, even to a long poll. It needs no runtime unless the store does.
    pub async fn answer(&self, request: &Request) -> Result<Reply, TransportError> {
        let caller = |user: &Option<UserId>, device: &DeviceId| {
            let user = user.clone().ok_or_else(|| {
                Failure::new(FailureCode::SignInNeeded, "the request names no user")
            })?;
            Ok::<_, Failure>(Caller::unrestricted(StreamId { user, device: device.clone() }))
        };
        let (engine, now) = (&self.engine, self.engine.environment().now());
        let reply = match request {
            Request::Push(push) => engine
                .push(&caller(&push.user, &push.device)?, push)
                .await
                .map(|it| Reply::Push(it, now)),
            Request::Pull(pull) => engine
                .pull(&caller(&pull.user, &pull.device)?, pull)
                .await
                .map(|it| Reply::Pull(it, now)),
        };
        let reply = engine.build_indexes().await.and(reply);
        reply.map_err(|error: EngineError| Failure::from(&error).into())
    }
}

impl<S: Store> Transport for InProcess<S> {
    async fn send(&self, request: Request) -> Result<Reply, TransportError> {
        let Request::Pull(pull) = &request else { return self.answer(&request).await };
        let deadline = tokio::time::Instant::now() + Duration::from_millis(pull.wait_ms);
        let mut commits = self.commits.clone();
        loop {
            commits.mark_unchanged();
            let reply = self.answer(&request).await?;
            let nothing = matches!(&reply, Reply::Pull(reply, _) if !reply.is_news(pull));
            if !nothing || tokio::time::timeout_at(deadline, commits.changed()).await.is_err() {
                return Ok(reply);
            }
        }
    }
}
