//! The state machine that an app or a driver calls, over all of a device's spaces.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sync_core::{Failure, SpaceId};

use super::attempts::Attempts;
use super::context::{Context, Diverged};
use super::pull::PullPipeline;
use super::push::PushPipeline;
use super::{Link, LinkState, Reply, Request, RequestId, Summary, SyncShared, TransportError};
use crate::Result;
use crate::storage::sync_steps::{self, SpaceWork};

/// The directions in which to sync.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Directions {
    /// Push and pull.
    #[default]
    Both,
    /// Only send writes.
    Push,
    /// Only pull views.
    Pull,
}

struct SpaceSync {
    push: PushPipeline,
    pull: PullPipeline,
    /// Whether the database has changed since the pull's queries were read from it.
    has_stale_queries: bool,
}

impl SpaceSync {
    fn list_attempts(&self) -> [&Attempts; 2] {
        [&self.push.attempts, &self.pull.attempts]
    }

    fn is_settled(&self) -> bool {
        let Self { push, pull, has_stale_queries } = self;
        !has_stale_queries
            && !pull.is_sweeping
            && (push.is_done() || push.attempts.get_blocking_failure().is_some())
            && (pull.is_done(push.head) || pull.attempts.get_blocking_failure().is_some())
    }
}

/// Keeps a device in sync. Replies and time go in; requests and deadlines come out.
///
/// [`Device::connect`](crate::Device::connect) and [`Device::sync`](crate::Device::sync) drive it. To drive it
/// yourself, repeat:
///
/// 1. Send each of [`poll_request`](Self::poll_request).
/// 2. Call [`store`](Self::store), and go back to 1 if it stored anything.
/// 3. Wait for a reply, a local write or [`poll_deadline`](Self::poll_deadline).
/// 4. Pass a reply to [`handle_reply`](Self::handle_reply); after a write, call [`wake`](Self::wake).
///
/// It reads the time from the device's clock. After an error, drop it and create a new one: all durable state is in the
/// device's database. Drive only one at a time for each database.
pub struct Syncer {
    context: Context,
    directions: Directions,
    is_live: bool,
    /// Whether a space's pulls wait while its pushes are succeeding.
    pushes_first: bool,
    spaces: BTreeMap<SpaceId, SpaceSync>,
    last_request: RequestId,
}

impl Syncer {
    pub(crate) fn start(shared: Arc<SyncShared>, directions: Directions, is_live: bool) -> Self {
        Self {
            context: Context::new(shared),
            directions,
            is_live,
            pushes_first: false,
            spaces: BTreeMap::new(),
            last_request: RequestId(0),
        }
    }

    /// Defers each space's pulls until its queue is empty or a push has failed. A record is then
    /// downloaded once, in its final state, and [`Summary::pulled`] does not depend on timing.
    #[must_use]
    pub fn with_pushes_first(mut self) -> Self {
        self.pushes_first = true;
        self
    }

    /// Notifies the syncer that the database has new writes or views.
    pub fn wake(&mut self) {
        self.context.is_woken = true;
    }

    /// Retries failed requests immediately. Call it when the network is back or there is a new token.
    pub fn retry_now(&mut self) {
        for space in self.spaces.values_mut() {
            space.push.attempts.backoff.reset();
            space.pull.attempts.backoff.reset();
        }
    }

    /// Contacts the server again immediately, even in spaces that have caught up or have failed. It is not
    /// [settled](Self::is_settled) until those responses are stored.
    pub fn check_again(&mut self) {
        for space in self.spaces.values_mut() {
            space.push.attempts.forget_failure();
            space.pull.check_again();
        }
        self.wake();
    }

    /// The next request to send, if any is due. Requests that have timed out fail here.
    pub fn poll_request(&mut self) -> Result<Option<(RequestId, Request)>> {
        if std::mem::take(&mut self.context.is_woken) {
            self.load_spaces()?;
        }
        let now = self.context.get_clock().steady();
        for id in
            Vec::from_iter(self.iter_attempts().filter_map(|attempts| attempts.get_overdue(now)))
        {
            self.handle_reply(
                id,
                Err(TransportError::no_answer("the server did not respond in time")),
            )?;
        }
        let id = RequestId(self.last_request.0 + 1);
        for SpaceSync { push, pull, has_stale_queries } in self.spaces.values_mut() {
            if std::mem::take(has_stale_queries) && self.directions != Directions::Push {
                pull.refresh_queries(&self.context)?;
            }
            let mut request = push.poll_request(&mut self.context, id)?.map(Request::Push);
            let has_failed = push.attempts.error.is_some() || pull.attempts.error.is_some();
            let pull_must_wait = self.pushes_first && !push.is_done() && !has_failed;
            if request.is_none() && !pull_must_wait {
                request = pull
                    .poll_request(&self.context, id, push.head, self.is_live)?
                    .map(Request::Pull);
            }
            if let Some(request) = request {
                self.last_request = id;
                return Ok(Some((id, request)));
            }
        }
        self.publish_link();
        Ok(None)
    }

    /// Handles the result of a request. One that is no longer [awaited](Self::awaits) is ignored.
    pub fn handle_reply(
        &mut self,
        id: RequestId,
        reply: Result<Reply, TransportError>,
    ) -> Result<()> {
        let awaits =
            |space: &SpaceSync| space.list_attempts().iter().any(|attempts| attempts.awaits(id));
        let Some((space_id, space)) = self.spaces.iter_mut().find(|(_, space)| awaits(space))
        else {
            return Ok(());
        };
        if let Ok(Reply::Push(_, time) | Reply::Pull(_, time)) = &reply {
            self.context.get_database().time.record_server_time(*time);
        }
        let diverged = if space.pull.attempts.awaits(id) {
            space.pull.handle_reply(&self.context, reply)
        } else {
            space.has_stale_queries = true;
            space.push.handle_reply(&mut self.context, reply)?
        };
        let space_id = space_id.clone();
        // A name that has just arrived may be what another space was waiting for.
        self.spaces.values_mut().for_each(|space| space.push.unblock());
        diverged.map_or(Ok(()), |Diverged| self.restart_after_restore(&space_id))
    }

    /// Stores some of the received data, and returns whether there was any. Handling a reply may only queue its data,
    /// so that the next request can be in flight while that is stored.
    pub fn store(&mut self) -> Result<bool> {
        let (mut has_stored_any, mut diverged) = (false, Vec::new());
        for (space, SpaceSync { push, pull, has_stale_queries }) in &mut self.spaces {
            let has_stored = push.store_next(&mut self.context)?
                | pull.sweep_next(&mut self.context)?
                | pull.has_unstored();
            has_stored_any |= has_stored;
            *has_stale_queries |= has_stored;
            diverged.extend(pull.store_next(&mut self.context)?.map(|Diverged| space.clone()));
        }
        diverged.iter().try_for_each(|space| self.restart_after_restore(space))?;
        Ok(has_stored_any)
    }

    /// How long until there is something to do, if no reply or write comes first. Timers may stop while the device is
    /// suspended, so do not rely on a long one.
    pub fn poll_deadline(&self) -> Option<Duration> {
        let clock = self.context.get_clock();
        self.iter_attempts().filter_map(|attempts| attempts.get_next_delay(clock)).min()
    }

    /// Whether a request's reply is still expected.
    pub fn awaits(&self, id: RequestId) -> bool {
        self.iter_attempts().any(|attempts| attempts.awaits(id))
    }

    /// Whether there is nothing left to push or pull, except what needs a new token or a newer app.
    pub fn is_settled(&self) -> bool {
        !self.context.is_woken && self.spaces.values().all(SpaceSync::is_settled)
    }

    /// Why the server needs another token or a newer app, if it does.
    pub fn refusal(&self) -> Option<&Failure> {
        self.iter_attempts().find_map(Attempts::get_blocking_failure)
    }

    /// Why sync is stalled, if it is.
    pub fn last_error(&self) -> Option<&TransportError> {
        self.iter_attempts().find_map(|attempts| attempts.error.as_ref())
    }

    /// What it has done so far.
    pub fn summary(&self) -> Summary {
        self.context.summary
    }

    fn iter_attempts(&self) -> impl Iterator<Item = &Attempts> {
        self.spaces.values().flat_map(SpaceSync::list_attempts)
    }

    fn load_spaces(&mut self) -> Result<()> {
        let database = self.context.get_database();
        for SpaceWork { space, has_writes, is_sweeping, views } in
            sync_steps::list_spaces(database)?
        {
            let create_seed = || database.environment.random() as u64;
            let sync = self.spaces.entry(space.clone()).or_insert_with(|| SpaceSync {
                push: PushPipeline::new(space.clone(), database, create_seed()),
                pull: PullPipeline::new(space, create_seed()),
                has_stale_queries: true,
            });
            if self.directions != Directions::Pull && has_writes {
                sync.push.wake();
            }
            if self.directions != Directions::Push {
                sync.pull.is_sweeping = is_sweeping;
                sync.pull.set_views(&views);
            }
        }
        Ok(())
    }

    /// Restarts `space` after a restore. Replies in flight describe the lost history, so they are ignored.
    fn restart_after_restore(&mut self, space: &SpaceId) -> Result<()> {
        if let Some(mut sync) = self.spaces.remove(space) {
            sync.push.stop(&mut self.context)?;
        }
        let events = sync_steps::handle_restore(self.context.get_database(), space)?;
        self.context.count_events(&events);
        self.wake();
        Ok(())
    }

    fn publish_link(&self) {
        let link = match (self.refusal(), self.last_error()) {
            (Some(failure), _) if failure.code.needs_sign_in() => Link::SignInNeeded,
            (Some(_), _) => Link::UpgradeRequired,
            (None, Some(_)) => Link::Offline,
            (None, None) if self.is_settled() => Link::Live,
            (None, None) => Link::Syncing,
        };
        let last_error = self.last_error().map(ToString::to_string);
        let progress = self.context.summary;
        self.context.shared.update_link(|state| *state = LinkState { link, last_error, progress });
    }
}

impl Drop for Syncer {
    fn drop(&mut self) {
        for space in self.spaces.values_mut() {
            if let Err(error) = space.push.stop(&mut self.context) {
                tracing::warn!(%error, "a sync's last responses were not stored, so their writes are sent again");
            }
        }
        self.context.shared.update_link(|state| state.link = Link::Offline);
    }
}
