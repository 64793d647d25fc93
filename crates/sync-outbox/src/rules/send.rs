//! Dispatching writes in batches, and assigning their positions.
//!
//! A device's mutations occupy consecutive positions in a per-space stream. Positions are assigned
//! at dispatch, so a write can be coalesced or held back before then without leaving a gap. While
//! any dispatched write is unanswered, the dispatched writes are pinned: a retry sends them under
//! the same positions.

use sync_core::{Order, Position, SpaceId, Write};

use super::{Outbox, Session};
use crate::lists::List;
use crate::stored::{Handle, Out};
use crate::{Cause, Effects, Entry, EntryState, OutboxStore, Result, Span, WriteId};

/// Identifies one attempt to send a write. Pass it back with the attempt's report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttemptId {
    /// The write.
    pub write: WriteId,
    /// The attempt number, starting at 1.
    pub attempt: u32,
}

/// Consecutive writes of one stream, to be sent together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// The position at which numbering last resumed. Earlier positions may have been used by a
    /// clone of this device.
    pub own_from: Position,
    /// The writes, in order. Never empty.
    pub writes: Vec<Write>,
    /// One ticket for each write, in the same order.
    pub tickets: Vec<AttemptId>,
    /// Whether the batch limit excluded a further write.
    pub full: bool,
}

/// The maximum size of a batch. A single write that exceeds it is sent alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimit {
    /// The maximum number of mutations.
    pub mutations: usize,
    /// The maximum size as JSON, in bytes.
    pub bytes: usize,
}

impl Default for BatchLimit {
    fn default() -> Self {
        Self { mutations: 1000, bytes: 4 << 20 }
    }
}

impl<S: OutboxStore> Outbox<S> {
    /// Dispatches the next batch of `space`, or returns `None` if no write can be sent. Commit any
    /// enclosing transaction before sending the batch.
    ///
    /// While any dispatched write is unanswered, only the dispatched writes are returned, with the
    /// same positions.
    pub fn head(&mut self, space: &SpaceId, limit: BatchLimit) -> Result<(Option<Batch>, Effects)> {
        self.change(|session| {
            if let Some(pinned) = session.pinned(space)? {
                let next = |_: &Session<S>, after, _| {
                    Ok(pinned.iter().copied().filter(|write| *write > after).collect())
                };
                let filled = session.fill(WriteId::default(), limit, next)?;
                // If all pinned writes were corrupt, continue with the rest of the queue.
                if !filled.entries.is_empty() {
                    return session.dispatch(space, filled, true);
                }
            }
            let filled = session.fill_from_queue(space, WriteId::default(), limit)?;
            session.dispatch(space, filled, false)
        })
    }

    /// Dispatches the writes after `last` in advance, so that they can be sent as soon as the
    /// response to its batch arrives. Send them only if every earlier write consumed its position;
    /// otherwise report them as [`NotTried`](crate::Report::NotTried).
    ///
    /// Returns `None` unless all writes up to `last` are in flight, with no earlier unanswered
    /// attempt.
    pub fn extend(
        &mut self,
        space: &SpaceId,
        last: AttemptId,
        limit: BatchLimit,
    ) -> Result<(Option<Batch>, Effects)> {
        self.change(|session| {
            let Some(entry) = session.load(last.write)? else { return Ok(None) };
            let out = session.stream(space)?.out.clone();
            let is_last = |it: &&Out| (it.write, it.attempts) == (last.write.0, last.attempt);
            let Some(Out { position, .. }) = out.back().filter(is_last) else { return Ok(None) };
            // A released write may now precede them in the queue, and must not be overtaken.
            let first = session.list(&List::queue(space), Span::After(WriteId(0), out.len()))?;
            let on_its_way =
                |(it, write): (&Out, WriteId)| it.write == write.0 && it.open && it.unanswered == 1;
            if !out.iter().zip(first).all(on_its_way) {
                return Ok(None);
            }
            let filled = session.fill_from_queue(space, last.write, limit)?;
            session.number(space, filled, position.plus(entry.mutations.len()), false)
        })
    }

    /// Returns the create whose server-assigned id the first waiting write of `space` needs, if
    /// any.
    pub fn awaited(&self, space: &SpaceId) -> Result<Option<WriteId>> {
        let first = self.waiting(space, WriteId::default(), 1)?.pop();
        let Some(handle) = first.as_ref().and_then(|entry| entry.handles.first()) else {
            return Ok(None);
        };
        Ok(match super::session::handle(&self.store, handle)? {
            Some(Handle::CreatedBy(write)) => Some(WriteId(write)),
            _ => None,
        })
    }

    /// Dispatches one write out of queue order, such as a create that another space
    /// [awaits](Self::awaited). Returns `None` while other writes of its stream are unanswered, or
    /// an earlier write to a record that it writes or refers to is pending.
    pub fn take(&mut self, write: WriteId) -> Result<(Option<Batch>, Effects)> {
        self.change(|session| {
            let ready = |it: &Entry| it.standing == EntryState::Waiting && it.handles.is_empty();
            let Some(entry) = session.load(write)?.filter(ready) else { return Ok(None) };
            let space = entry.space.clone();
            for key in entry.keys().chain(&entry.references) {
                let first =
                    session.list(&List::to_record(&space, key), Span::After(WriteId(0), 1))?;
                if first.first().is_some_and(|first| *first < write) {
                    return Ok(None);
                }
            }
            match session.pinned(&space)? {
                Some(pinned) if pinned[0] != write => Ok(None),
                pinned => {
                    // Clear the order. Otherwise, once its receipt is pruned, the server would
                    // treat the writes that it overtook as pruned too.
                    let unordered = |it: &mut Entry| {
                        it.mutations.iter_mut().for_each(|it| it.order = Order::ZERO)
                    };
                    let entry = session.update(&entry, unordered)?;
                    let alone = Filled { entries: vec![entry], full: false };
                    session.dispatch(&space, alone, pinned.is_some())
                }
            }
        })
    }
}

/// The entries of a batch, and whether the batch limit excluded a further one.
struct Filled {
    entries: Vec<Entry>,
    full: bool,
}

impl<S: OutboxStore> Session<'_, S> {
    fn fill_from_queue(
        &mut self,
        space: &SpaceId,
        after: WriteId,
        limit: BatchLimit,
    ) -> Result<Filled> {
        let next =
            |it: &Self, after, count| it.list(&List::queue(space), Span::After(after, count));
        self.fill(after, limit, next)
    }

    /// Collects sendable entries up to `limit`. `next(session, after, count)` returns the ids that
    /// follow `after`; `count` is a hint for how many.
    fn fill(
        &mut self,
        mut after: WriteId,
        limit: BatchLimit,
        next: impl Fn(&Self, WriteId, usize) -> Result<Vec<WriteId>>,
    ) -> Result<Filled> {
        let (mut entries, mut mutations, mut bytes) = (Vec::new(), 0, 0);
        loop {
            // Read few ids at first, since a handle or a large write may end the batch early.
            let writes = next(self, after, entries.len().max(16))?;
            let Some(last) = writes.last() else { return Ok(Filled { entries, full: false }) };
            after = *last;
            for write in writes {
                let Some(entry) = self.load_pending(write)? else { continue };
                if entry.standing != EntryState::Waiting {
                    continue;
                } else if self.is_orphan(&entry)? {
                    let entry = self.give_up(&entry, Cause::ParentUnknown, false)?;
                    self.hold_back_dependents(&entry)?;
                    continue;
                }
                mutations += entry.mutations.len();
                bytes += entry.wire_size();
                let full =
                    !entries.is_empty() && (mutations > limit.mutations || bytes > limit.bytes);
                // A dispatched write must not change, so its handles must be resolved first.
                if full || !entry.handles.is_empty() {
                    return Ok(Filled { entries, full });
                }
                entries.push(entry);
            }
        }
    }

    /// Returns all dispatched writes if any is unanswered, in which case they keep their positions.
    fn pinned(&mut self, space: &SpaceId) -> Result<Option<Vec<WriteId>>> {
        let out = &self.stream(space)?.out;
        let unanswered = out.iter().any(|out| out.unanswered > 0);
        Ok(unanswered.then(|| out.iter().map(|out| WriteId(out.write)).collect()))
    }

    fn dispatch(&mut self, space: &SpaceId, filled: Filled, pinned: bool) -> Result<Option<Batch>> {
        if filled.entries.is_empty() {
            return Ok(None);
        }
        if !pinned {
            let out = &self.stream(space)?.out;
            let same = out
                .iter()
                .zip(&filled.entries)
                .take_while(|(out, entry)| out.write == entry.write.0)
                .count();
            self.return_to_queue(space, same)?;
            self.stream(space)?.out.clear();
        }
        let stream = self.stream(space)?;
        // Close the earlier attempts: the response to this one says nothing about their outcome.
        stream.out.iter_mut().for_each(|out| out.open = false);
        let next = stream.used.next();
        self.number(space, filled, next, pinned)
    }

    /// Builds the batch and opens an attempt for each write. Positions start at `next`, except that
    /// `pinned` entries keep theirs.
    fn number(
        &mut self,
        space: &SpaceId,
        Filled { entries, full }: Filled,
        mut next: Position,
        pinned: bool,
    ) -> Result<Option<Batch>> {
        let stream = self.stream(space)?;
        let (mut writes, mut tickets, mut own_from) = (Vec::new(), Vec::new(), stream.own_from);
        for Entry { write, mutations, position, attempts, unanswered, .. } in entries {
            let position = position.filter(|_| pinned).unwrap_or(next);
            // A gap means that an earlier write left the stream without a receipt. If its position
            // is used, a clone of this device may have used it.
            match position != next {
                true if writes.is_empty() => own_from = own_from.max(position),
                true => break,
                false => {}
            }
            let (attempts, unanswered) = (attempts.saturating_add(1), unanswered.saturating_add(1));
            let out = Out { write: write.0, position, attempts, unanswered, open: true };
            match stream.find(write) {
                Some(index) => stream.out[index] = out,
                None => stream.out.push_back(out),
            }
            next = position.plus(mutations.len());
            stream.highest = stream.highest.max(next.previous());
            writes.push(Write { position, mutations });
            tickets.push(AttemptId { write, attempt: attempts });
        }
        Ok((!writes.is_empty()).then_some(Batch { own_from, writes, tickets, full }))
    }
}
