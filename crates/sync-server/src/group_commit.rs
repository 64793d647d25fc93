//! Group commit.
//!
//! Writes to a space are serialized, so one transaction per push would limit throughput to the
//! database's commit rate. Pushes that arrive during a transaction are queued, and share the next
//! one. There is no batching delay: a push to an idle space starts immediately. Each space has at
//! most one task, which processes its pushes in arrival order.

use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use sync_core::store::Store;
use sync_core::{Caller, Engine, Failure, FailureCode, Push, PushReply, SpaceId};
use tokio::sync::oneshot;

use crate::{Metrics, Reservation, failure};

/// A transaction accepts further pushes only while it has fewer writes than this.
const WRITES_PER_TRANSACTION: usize = 2000;

type Reply = Result<PushReply, Failure>;
/// A queued push. Its `Reservation` reserves its bytes until it is processed, even if the HTTP request is
/// cancelled.
type Request = (Caller, Push, Reservation);
type Job = (Request, oneshot::Sender<Reply>);

/// The queued pushes of each space. A space has an entry exactly while a task is processing its
/// pushes.
pub(crate) struct Queues {
    jobs: Mutex<HashMap<SpaceId, VecDeque<Job>>>,
    metrics: Metrics,
}

impl Queues {
    pub fn new(metrics: Metrics) -> Self {
        Self { jobs: Mutex::default(), metrics }
    }

    /// Queues a push and waits for its response. A separate task processes it, so dropping this
    /// future does not cancel the push.
    pub async fn push<S: Store>(
        self: &Arc<Self>,
        engine: &Arc<Engine<S>>,
        request: Request,
    ) -> Reply {
        let (space, (sender, receiver)) = (request.1.space.clone(), oneshot::channel());
        let start = || {
            tokio::spawn(self.clone().drain(engine.clone(), space.clone()));
            VecDeque::new()
        };
        self.jobs.lock().entry(space.clone()).or_insert_with(start).push_back((request, sender));
        receiver
            .await
            .unwrap_or_else(|_| Err(Failure::new(FailureCode::Busy, "the server is stopping")))
    }

    async fn drain<S: Store>(self: Arc<Self>, engine: Arc<Engine<S>>, space: SpaceId) {
        while let Some(jobs) = self.next(&space) {
            let (pushes, senders): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
            let start = std::time::Instant::now();
            let replies = match decide(&engine, &space, &pushes).await {
                Ok(replies) => replies,
                // One push may have caused the error, so retry each alone to let the others
                // succeed.
                Err(failure) if pushes.len() > 1 && failure.code == FailureCode::Internal => {
                    let mut replies = Vec::new();
                    for push in pushes.chunks(1) {
                        replies.extend(
                            decide(&engine, &space, push).await.unwrap_or_else(|it| vec![Err(it)]),
                        );
                    }
                    replies
                }
                Err(failure) => vec![Err(failure); pushes.len()],
            };
            self.metrics.pushes.inc_by(pushes.len() as u64);
            self.metrics.transactions.inc();
            self.metrics.transaction_seconds.observe(start.elapsed().as_secs_f64());
            senders.into_iter().zip(replies).for_each(|(sender, reply)| _ = sender.send(reply));
        }
    }

    fn next(&self, space: &SpaceId) -> Option<Vec<Job>> {
        let mut queues = self.jobs.lock();
        let queue = queues.get_mut(space)?;
        let (mut jobs, mut writes) = (Vec::new(), 0);
        while let Some(job) = queue.pop_front_if(|_| writes < WRITES_PER_TRANSACTION) {
            writes += job.0.1.writes.len();
            jobs.push(job);
        }
        if jobs.is_empty() {
            queues.remove(space);
        }
        Some(jobs).filter(|jobs| !jobs.is_empty())
    }
}

/// Processes `pushes` in one transaction. A panic in the host's code is caught, and fails only
/// these pushes.
async fn decide<S: Store>(
    engine: &Engine<S>,
    space: &SpaceId,
    pushes: &[Request],
) -> Result<Vec<Reply>, Failure> {
    let pushes = Vec::from_iter(pushes.iter().map(|job| (&job.0, &job.1)));
    let decided = AssertUnwindSafe(engine.push_together(space, &pushes)).catch_unwind().await;
    let decided = decided
        .map_err(|_| Failure::new(FailureCode::Internal, "the server failed while deciding"))?;
    let replies = decided.map_err(|error| failure(&error.into()))?;
    Ok(replies.into_iter().map(|reply| reply.map_err(|error| failure(&error))).collect())
}
