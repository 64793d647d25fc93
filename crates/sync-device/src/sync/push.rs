//! Sending one space's writes.
//!
//! The outbox *dispatches* a batch of writes by giving them positions. A batch then passes three stages:
//!
//! 1. `prefetched`: dispatched, and not sent yet.
//! 2. `in_flight`: sent, and awaiting its response. There is at most one request at a time.
//! 3. `awaiting_storage`: its response has come, and is not yet reported to the outbox.
//!
//! While one batch is in flight, the one before it is stored and the one after it is dispatched. That
//! assumes that each write takes its position. If a response says otherwise, the prefetched writes go
//! back to the outbox as not tried, and everything is stored before the next dispatch.

use std::collections::VecDeque;
use std::time::Duration;

use sync_core::{
    Contested, EngineError, Failure, FailureCode, Kind, Mark, MutationId, Position, Push,
    PushReply, Reason, Refusal, Sequence, SpaceId, Write, WriteResult,
};
use sync_outbox::{AttemptId, Batch, BatchLimit, Cause, Report};

use super::attempts::Attempts;
use super::context::{Context, Diverged};
use super::merge::rebase;
use super::{Reply, RequestId, TransportError};
use crate::Result;
use crate::storage::Database;
use crate::storage::sync_steps::{self, Dispatched, PushAdvance, PushOutcome};

/// The first batch is small, so that a slow connection shows progress.
const INITIAL_BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum QueueState {
    Empty,
    MayHaveWrites,
    /// Its first write needs a name from another space.
    Blocked,
}

/// The details of an in-flight write that its response is checked against.
struct SentWrite {
    ticket: AttemptId,
    position: Position,
    ids: Vec<MutationId>,
    has_create: bool,
}

#[derive(Default)]
struct Stages {
    prefetched: VecDeque<(AttemptId, Write)>,
    in_flight: Vec<SentWrite>,
    awaiting_storage: VecDeque<PushOutcome>,
    /// The last dispatched write, if its batch was full and so more may follow.
    prefetch_after: Option<AttemptId>,
}

pub(super) struct PushPipeline {
    space: SpaceId,
    pub attempts: Attempts,
    /// The newest commit that a push's response has named, which the pulls have to reach. A pull's
    /// response does not count: it may be dropped with its mark, and a restore would then go unnoticed.
    pub head: Sequence,
    queue: QueueState,
    stages: Stages,
    own_from: Position,
    /// The stream's acknowledged position when the first of these writes was dispatched.
    acknowledged: Position,
    /// The marks of the request in flight.
    sent_marks: Vec<Mark>,
    /// The marks for the next request: the database's when its writes were dispatched, plus the last response's.
    next_marks: Vec<Mark>,
    /// The batch size limit. It halves if a request is too large, and grows after a success.
    limit: BatchLimit,
    /// The cap on a batch's mutation count. It is set after a request was too large, until the queue is empty.
    mutation_ceiling: Option<usize>,
}

fn get_max_mutations(database: &Database) -> usize {
    BatchLimit::default().mutations.min(database.settings.limits.push_mutations)
}

/// How often a write was dispatched, if it is still in the outbox.
fn count_attempts(context: &Context, ticket: &AttemptId) -> Result<Option<u32>> {
    Ok(sync_steps::get_entry(context.get_database(), ticket.write)?.map(|entry| entry.attempts))
}

impl PushPipeline {
    pub fn new(space: SpaceId, database: &Database, seed: u64) -> Self {
        Self {
            space,
            attempts: Attempts::new(seed),
            head: Sequence::ZERO,
            queue: QueueState::Empty,
            stages: Stages::default(),
            own_from: Position::ZERO,
            acknowledged: Position::ZERO,
            sent_marks: Vec::new(),
            next_marks: Vec::new(),
            limit: BatchLimit {
                mutations: get_max_mutations(database),
                bytes: INITIAL_BATCH_BYTES,
            },
            mutation_ceiling: None,
        }
    }

    pub fn wake(&mut self) {
        self.queue = QueueState::MayHaveWrites;
    }

    pub fn unblock(&mut self) {
        if self.queue == QueueState::Blocked {
            self.wake();
        }
    }

    pub fn is_done(&self) -> bool {
        self.queue != QueueState::MayHaveWrites
    }

    pub fn poll_request(&mut self, context: &mut Context, id: RequestId) -> Result<Option<Push>> {
        if self.is_done() || !self.attempts.may_send(context.get_clock()) {
            return Ok(None);
        }
        // The app may have discarded or replaced them meanwhile.
        if let Some((ticket, _)) = self.stages.prefetched.front()
            && count_attempts(context, ticket)? != Some(ticket.attempt)
        {
            self.stop(context)?;
        }
        if self.stages.prefetched.is_empty() {
            self.dispatch(context)?;
        }
        let (mut writes, mut mutation_count) = (Vec::new(), 0);
        while let Some((ticket, write)) = self.stages.prefetched.pop_front_if(|(_, next)| {
            mutation_count += next.mutations.len();
            writes.is_empty() || mutation_count <= self.limit.mutations
        }) {
            let ids = write.mutations.iter().map(|mutation| mutation.id.clone()).collect();
            let has_create =
                write.mutations.iter().any(|mutation| mutation.change.kind == Kind::Create);
            self.stages.in_flight.push(SentWrite {
                ticket,
                position: write.position,
                ids,
                has_create,
            });
            writes.push(write);
        }
        if writes.is_empty() {
            return Ok(None);
        }
        self.attempts.start_request(id, context.get_clock(), Duration::ZERO);
        self.sent_marks = std::mem::take(&mut self.next_marks);
        let stream = &context.shared.stream;
        Ok(Some(Push {
            space: self.space.clone(),
            device: stream.device.clone(),
            user: Some(stream.user.clone()),
            marks: self.sent_marks.clone(),
            schema: context.get_database().app_schema,
            own_from: self.own_from,
            writes,
        }))
    }

    fn dispatch(&mut self, context: &mut Context) -> Result<()> {
        let Dispatched { batch, is_blocked, history, events } =
            sync_steps::dispatch_batch(context.get_database(), &self.space, self.limit)?;
        context.count_events(&events);
        (self.next_marks, self.acknowledged) = (history.marks, history.acknowledged);
        if let Some(batch) = batch {
            self.prefetch(batch);
            return Ok(());
        }
        self.attempts.clear();
        self.queue = if is_blocked { QueueState::Blocked } else { QueueState::Empty };
        self.limit.mutations = get_max_mutations(context.get_database());
        self.mutation_ceiling = None;
        Ok(())
    }

    fn prefetch(&mut self, Batch { own_from, writes, tickets, full }: Batch) {
        debug_assert!(writes.is_sorted_by_key(|write| write.position));
        self.own_from = own_from;
        self.stages.prefetch_after = tickets.last().copied().filter(|_| full);
        self.stages.prefetched = tickets.into_iter().zip(writes).collect();
    }

    pub fn handle_reply(
        &mut self,
        context: &mut Context,
        reply: Result<Reply, TransportError>,
    ) -> Result<Option<Diverged>> {
        let mut reply = reply.and_then(|reply| match reply {
            Reply::Push(reply, _) if self.matches_request(&reply) => Ok(reply),
            _ => Err(TransportError::for_mismatch()),
        });
        let position = reply.as_ref().ok().and_then(|reply| self.find_server_position(reply));
        // The server has lost positions that it had acknowledged, even if pruning hides the rest.
        if position.is_some_and(|position| position < self.acknowledged) {
            reply = Err(Failure::from(&EngineError::HistoryDiverged).into());
        }
        let has_diverged = reply
            .as_ref()
            .is_err_and(|error| error.get_code() == Some(FailureCode::HistoryDiverged));
        let mark = reply.as_ref().ok().map(|reply| reply.mark);
        let keeps_prefetched = !self.stages.prefetched.is_empty()
            && reply.as_ref().is_ok_and(|reply| self.went_as_planned(reply));
        let (reports, prefetched_report) = match reply {
            Ok(reply) => (self.handle_success(context, reply)?, Report::NotTried),
            Err(error) => {
                let unsent = Report::Answered { error: error.to_string() };
                (vec![self.handle_failure(context, error); self.stages.in_flight.len()], unsent)
            }
        };
        let tickets = self.stages.in_flight.drain(..).map(|sent| sent.ticket);
        let mut reports = Vec::from_iter(tickets.zip(reports));
        if !keeps_prefetched {
            reports.extend(self.take_prefetched(&prefetched_report));
        }
        let sent_marks = std::mem::take(&mut self.sent_marks);
        self.next_marks.retain(|next| !sent_marks.contains(next) && Some(*next) != mark);
        self.next_marks.extend(mark);
        let position = mark.and(position);
        self.stages.awaiting_storage.push_back(PushOutcome { reports, sent_marks, mark, position });
        while !keeps_prefetched && self.store_next(context)? {}
        Ok(has_diverged.then_some(Diverged))
    }

    /// Removes the prefetched writes, and returns each with `report`.
    fn take_prefetched(&mut self, report: &Report) -> Vec<(AttemptId, Report)> {
        self.stages.prefetch_after = None;
        self.stages.prefetched.drain(..).map(|(ticket, _)| (ticket, report.clone())).collect()
    }

    /// Stores all responses, and returns the prefetched writes to the outbox.
    pub fn stop(&mut self, context: &mut Context) -> Result<()> {
        let reports = self.take_prefetched(&Report::NotTried);
        if !reports.is_empty() {
            let outcome =
                PushOutcome { reports, sent_marks: Vec::new(), mark: None, position: None };
            self.stages.awaiting_storage.push_back(outcome);
        }
        while self.store_next(context)? {}
        Ok(())
    }

    /// Stores the oldest response that awaits storage, and prefetches the next batch. Returns whether
    /// there was either to do.
    pub fn store_next(&mut self, context: &mut Context) -> Result<bool> {
        let Stages { prefetched, awaiting_storage, prefetch_after, .. } = &mut self.stages;
        let prefetch_after =
            prefetch_after.take_if(|_| prefetched.is_empty()).map(|last| (last, self.limit));
        let outcome = awaiting_storage.pop_front();
        if outcome.is_none() && prefetch_after.is_none() {
            return Ok(false);
        }
        let PushAdvance { next, events } =
            sync_steps::advance_push(context.get_database(), &self.space, outcome, prefetch_after)?;
        context.count_events(&events);
        if let Some((batch, marks)) = next {
            self.next_marks = marks;
            self.prefetch(batch);
        }
        Ok(true)
    }

    /// The position of the server's stream before the request, or a lower bound that is not below the
    /// positions that were acknowledged.
    fn find_server_position(&self, reply: &PushReply) -> Option<Position> {
        match (reply.answers.first()?, self.stages.in_flight.first()?) {
            (WriteResult::Gap { position }, _) => Some(*position),
            (WriteResult::Decided(receipts), sent) if receipts[0].position == sent.position => {
                Some(sent.position.previous().max(self.acknowledged))
            }
            _ => None,
        }
    }

    /// Whether each write took its position, and no create was rejected that later ones may need.
    fn went_as_planned(&self, reply: &PushReply) -> bool {
        reply.answers.iter().zip(&self.stages.in_flight).all(|(answer, sent)| {
            let WriteResult::Decided(receipts) = answer else { return false };
            receipts[0].position == sent.position
                && !(sent.has_create && receipts[0].refusal.is_some())
        })
    }

    fn matches_request(&self, reply: &PushReply) -> bool {
        let matches_write =
            |(answer, SentWrite { ids, .. }): (&WriteResult, &SentWrite)| match answer {
                WriteResult::Decided(receipts) => {
                    receipts.iter().map(|receipt| &receipt.mutation).eq(ids)
                }
                _ => true,
            };
        reply.answers.len() == self.stages.in_flight.len()
            && reply.answers.first() != Some(&WriteResult::NotTried)
            && reply.answers.iter().zip(&self.stages.in_flight).all(matches_write)
    }

    /// Grows the batch, and returns what the response means for each of its writes.
    fn handle_success(&mut self, context: &mut Context, reply: PushReply) -> Result<Vec<Report>> {
        self.attempts.clear();
        self.head = self.head.max(reply.mark.sequence);
        context.summary.steps += 1;

        let (mut tried_count, mut contested) = (0, None);
        for (answer, sent) in reply.answers.iter().zip(&self.stages.in_flight) {
            if *answer != WriteResult::NotTried {
                tried_count += sent.ids.len();
            }
            if let WriteResult::PullRequired(_) = answer {
                contested = sync_steps::get_entry(context.get_database(), sent.ticket.write)?;
            }
        }
        // If the server ended the batch early, sending the remaining writes was wasted.
        let was_cut_short = reply.answers.last() == Some(&WriteResult::NotTried);
        let useful_count = if was_cut_short { tried_count } else { self.limit.mutations };
        let ceiling = self.mutation_ceiling.unwrap_or(get_max_mutations(context.get_database()));
        self.limit.mutations = (2 * useful_count).min(ceiling);
        self.limit.bytes = (4 * self.limit.bytes).min(BatchLimit::default().bytes);

        let mut merge = |current: &Contested| {
            let mutation = contested.take().and_then(|mut entry| entry.mutations.pop());
            mutation.map_or(Report::NotTried, |mutation| rebase(&context.shared, mutation, current))
        };
        Ok(reply.answers.into_iter().map(|answer| Report::of(answer, &mut merge)).collect())
    }

    /// Returns what a failed request means for each of its writes.
    fn handle_failure(&mut self, context: &mut Context, failure: TransportError) -> Report {
        let error = failure.to_string();
        if failure.get_code() == Some(FailureCode::TooLarge) {
            self.attempts.clear();
            context.summary.steps += 1;
            if self.stages.in_flight.len() > 1 {
                let half =
                    self.stages.in_flight.iter().map(|sent| sent.ids.len()).sum::<usize>() / 2;
                (self.limit.mutations, self.mutation_ceiling) = (half, Some(half));
                return Report::Answered { error };
            }
            // This write was the cause, so the others can be sent in large batches again.
            self.mutation_ceiling = None;
            let cause = Cause::Refused(Refusal::new(Reason::TooLarge, None, error));
            return Report::Abandon { cause, answered: true };
        }
        let may_have_landed = matches!(failure, TransportError::NoAnswer { .. })
            || matches!(failure.get_code(), Some(FailureCode::Busy | FailureCode::Internal));
        self.attempts.record_failure(failure, context.get_clock());
        if may_have_landed { Report::Unanswered { error } } else { Report::Answered { error } }
    }
}
