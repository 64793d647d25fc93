//! Pulls one space's views.
//!
//! One request asks for the next page of every view. Its response gives the cursors for the request after it, which is
//! sent while that response is being stored. Only a reset, or the response to a query about single records, has to be
//! stored first, because it changes the next request.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use sync_client::{Request, ViewState};
use sync_core::{
    FailureCode, Mark, Page, Position, Pull, PullReply, ResetReason, Sequence, SpaceId, ViewReply,
};

use super::attempts::Attempts;
use super::context::{Context, Diverged};
use super::{Reply, RequestId, TransportError};
use crate::Result;
use crate::storage::pages::{FetchedPull, Queries};
use crate::storage::sync_steps::{self, PullStorage};

/// How long the server may hold a long poll open when it has nothing new.
const POLL_WAIT: Duration = Duration::from_secs(25);
/// How many responses may await storage before fetching pauses.
const MAX_UNSTORED: usize = 2;
/// The page size after a request with no response. Each further failure divides it by four.
const RECORDS_AFTER_FAILURE: usize = 512;

pub(super) struct PullPipeline {
    space: SpaceId,
    pub attempts: Attempts,
    /// The views' generations, which change when the app changes a view.
    generations: Vec<u64>,
    /// The next page of each view. It is ahead of the database by the pages that await storage.
    next_pages: Vec<Request>,
    awaiting_storage: VecDeque<FetchedPull>,
    /// The queries about individual records.
    queries: Queries,
    /// The marks of the request in flight.
    sent_marks: Vec<Mark>,
    /// The stream's acknowledged position when that request was made. `None` for a long poll: the server may then
    /// respond from memory, where it has only a lower bound on the position.
    acknowledged: Option<Position>,
    /// Whether all responses must be stored before the next request can be built.
    must_store_first: bool,
    /// The last response left every view complete up to this commit.
    caught_up_to: Option<Sequence>,
    max_records: Option<usize>,
    /// Whether records that are no longer in any view are still to be dropped.
    pub is_sweeping: bool,
}

fn iter_pages(reply: &PullReply) -> impl Iterator<Item = &Page> {
    reply
        .views
        .iter()
        .filter_map(|view| if let ViewReply::Page(page) = view { Some(page) } else { None })
}

impl PullPipeline {
    pub fn new(space: SpaceId, seed: u64) -> Self {
        Self {
            space,
            attempts: Attempts::new(seed),
            generations: Vec::new(),
            next_pages: Vec::new(),
            awaiting_storage: VecDeque::new(),
            queries: Queries::default(),
            sent_marks: Vec::new(),
            acknowledged: None,
            must_store_first: false,
            caught_up_to: None,
            max_records: None,
            is_sweeping: false,
        }
    }

    /// Restarts from `views` if they differ from the views being pulled.
    pub fn set_views(&mut self, views: &[ViewState]) {
        if !views.iter().map(|view| &view.generation).eq(&self.generations) {
            self.restart(views);
        }
    }

    fn restart(&mut self, views: &[ViewState]) {
        self.generations = views.iter().map(|view| view.generation).collect();
        self.next_pages = views.iter().map(ViewState::request).collect();
        self.awaiting_storage.clear();
        self.attempts.clear();
        (self.must_store_first, self.caught_up_to) = (false, None);
    }

    /// Reloads the queries about individual records. A new query is sent immediately.
    pub fn refresh_queries(&mut self, context: &Context) -> Result<()> {
        let queries = sync_steps::get_queries(context.get_database(), &self.space)?;
        let asked = HashSet::<_>::from_iter(&self.queries.own_conflicts);
        if queries.orphans != self.queries.orphans
            || !queries.own_conflicts.iter().all(|key| asked.contains(key))
        {
            // The response in flight, if any, is to the old queries.
            self.attempts.cancel();
            self.caught_up_to = None;
        }
        self.queries = queries;
        Ok(())
    }

    pub fn check_again(&mut self) {
        // Only a long poll is cancelled.
        if self.caught_up_to.take().is_some() {
            self.attempts.cancel();
        }
        self.attempts.forget_failure();
    }

    fn has_nothing_to_ask(&self) -> bool {
        self.next_pages.is_empty() && self.queries == Queries::default()
    }

    pub fn has_unstored(&self) -> bool {
        !self.awaiting_storage.is_empty()
    }

    /// Whether everything up to the commit `head` is stored.
    pub fn is_done(&self, head: Sequence) -> bool {
        self.has_nothing_to_ask() || (self.caught_up_to >= Some(head) && !self.has_unstored())
    }

    /// With `is_live`, a pull that has caught up with `head` long-polls the server for more.
    pub fn poll_request(
        &mut self,
        context: &Context,
        id: RequestId,
        head: Sequence,
        is_live: bool,
    ) -> Result<Option<Pull>> {
        let has_caught_up = self.caught_up_to >= Some(head);
        let is_paused = self.must_store_first || self.awaiting_storage.len() >= MAX_UNSTORED;
        if self.has_nothing_to_ask()
            || is_paused
            || (has_caught_up && !is_live)
            || !self.attempts.may_send(context.get_clock())
        {
            return Ok(None);
        }
        let history = sync_steps::get_history(context.get_database(), &self.space)?;
        self.sent_marks = history.marks;
        self.acknowledged = (!has_caught_up).then_some(history.acknowledged);
        let poll_wait = if has_caught_up { POLL_WAIT } else { Duration::ZERO };
        self.attempts.start_request(id, context.get_clock(), poll_wait);
        let stream = &context.shared.stream;
        Ok(Some(Pull {
            space: self.space.clone(),
            device: stream.device.clone(),
            user: Some(stream.user.clone()),
            marks: self.sent_marks.clone(),
            schema: context.get_database().app_schema,
            views: self.next_pages.iter().map(|request| request.follow.clone()).collect(),
            wait_ms: poll_wait.as_secs() * 1000,
            max_records: self.max_records,
            own_conflicts: self.queries.own_conflicts.clone(),
            restore: self.queries.orphans.as_ref().map(|orphans| orphans.query.clone()),
        }))
    }

    pub fn handle_reply(
        &mut self,
        context: &Context,
        reply: Result<Reply, TransportError>,
    ) -> Option<Diverged> {
        let reply = match reply {
            Ok(Reply::Pull(reply, _)) if self.matches_request(&reply) => reply,
            Err(error) if error.get_code() == Some(FailureCode::HistoryDiverged) => {
                return Some(Diverged);
            }
            other => {
                self.handle_failure(
                    context,
                    other.err().unwrap_or_else(TransportError::for_mismatch),
                );
                return None;
            }
        };
        // A delta that ends before the head has the position as of its own end.
        let at_head = iter_pages(&reply).find(|page| page.synced.is_none() || !page.more);
        let position = self.acknowledged.and(at_head).map(|page| page.position);
        let went_back = position.is_some() && position < self.acknowledged;
        // Handle this immediately, so that no more of the old history is stored or used as a base.
        if went_back
            || reply.views.contains(&ViewReply::ResetRequired(ResetReason::HistoryDiverged))
        {
            return Some(Diverged);
        }
        self.attempts.clear();
        self.max_records =
            self.max_records.map(|count| count * 2).filter(|count| *count <= RECORDS_AFTER_FAILURE);
        let requests = self.next_pages.clone();
        for (request, view) in self.next_pages.iter_mut().zip(&reply.views) {
            match view {
                ViewReply::Page(page) => *request = request.after(page),
                ViewReply::ResetRequired(_) => self.must_store_first = true,
            }
        }
        self.must_store_first |= !reply.own_conflicts.is_empty() || !reply.restore.is_empty();
        let has_more = self.must_store_first || iter_pages(&reply).any(|page| page.more);
        self.caught_up_to = (!has_more).then_some(reply.mark.sequence);
        if self.must_store_first || requests != self.next_pages {
            let (queries, sent_marks) =
                (self.queries.clone(), std::mem::take(&mut self.sent_marks));
            self.awaiting_storage.push_back(FetchedPull {
                requests,
                queries,
                sent_marks,
                position,
                reply,
            });
        }
        None
    }

    fn matches_request(&self, reply: &PullReply) -> bool {
        let matches_view = |(view, request): (&ViewReply, &Request)| match view {
            ViewReply::Page(page) => page.view == request.follow.view.fingerprint(),
            ViewReply::ResetRequired(_) => true,
        };
        reply.restore.is_empty() == self.queries.orphans.is_none()
            && reply.views.len() == self.next_pages.len()
            && reply.views.iter().zip(&self.next_pages).all(matches_view)
    }

    fn handle_failure(&mut self, context: &Context, error: TransportError) {
        if matches!(error, TransportError::NoAnswer { .. }) {
            self.max_records =
                Some(self.max_records.map_or(RECORDS_AFTER_FAILURE, |count| (count / 4).max(1)));
        }
        // The next pull must not be a long poll, so that the status shows immediately when the server is back.
        self.caught_up_to = None;
        self.attempts.record_failure(error, context.get_clock());
    }

    /// Runs one step of the sweep, and returns whether there was one to run.
    pub fn sweep_next(&mut self, context: &mut Context) -> Result<bool> {
        if !self.is_sweeping {
            return Ok(false);
        }
        self.is_sweeping = sync_steps::take_sweep_step(context.get_database(), &self.space)?;
        context.summary.steps += 1;
        Ok(true)
    }

    /// Stores the oldest response that awaits storage.
    pub fn store_next(&mut self, context: &mut Context) -> Result<Option<Diverged>> {
        let Some(fetched) = self.awaiting_storage.pop_front() else { return Ok(None) };
        let count_records =
            |page: &Page| page.records.len() + page.removed.len() + page.deleted.len();
        let record_count: usize = iter_pages(&fetched.reply).map(count_records).sum();
        match sync_steps::store_pull(context.get_database(), &self.space, fetched)? {
            PullStorage::Stored { events, has_new_writes, is_sweeping } => {
                self.is_sweeping = is_sweeping;
                context.is_woken |= has_new_writes;
                context.count_events(&events);
                context.summary.pulled += record_count as u64;
                context.summary.steps += 1;
                if !self.must_store_first || self.has_unstored() {
                    return Ok(None);
                }
            }
            PullStorage::Diverged => return Ok(Some(Diverged)),
            PullStorage::Outdated => {}
        }
        self.restart(&sync_steps::list_views(context.get_database(), &self.space)?);
        Ok(None)
    }
}
