//! Applying the outcome of each attempt.
//!
//! Responses can be lost, late or duplicated. A receipt is final, so it is accepted from any
//! attempt; any other report counts only for the write's current attempt. A waiting write with an
//! unanswered attempt may already be applied, so it keeps its position until the server decides it
//! or asks for renumbering.

use std::collections::BTreeSet;

use sync_core::{
    Contested, FieldName, OnConflict, Operations, Order, Position, Reason, Receipt, Refusal,
    SpaceId, Version, WriteResult,
};

use super::{AttemptId, Outbox, Session};
use crate::lists::List;
use crate::stored::Out;
use crate::{Cause, Delivered, Effects, Entry, EventKind, OutboxStore, Result, Span, WriteId};

/// The outcome of one attempt to send a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    /// The server accepted the write: applied, as a no-op, partially or with a conflict. It is
    /// removed from the outbox.
    Acknowledged {
        /// One receipt for each mutation, or empty if the server issues none.
        receipts: Vec<Receipt>,
    },
    /// The server rejected the write. It is kept as undelivered.
    Refused {
        /// Why the write is undelivered.
        refusal: Refusal,
        /// The position that the write consumed, if the server reports it.
        position: Option<Position>,
    },
    /// The server asked for a merge. The write is sent again under the same mutation id.
    Rebase {
        /// The record version in the server's response. It must not be a newer one, because the
        /// operations were merged against this version.
        base: Version,
        /// The merged operations, which replace the write's.
        operations: Operations,
        /// The policy to apply if the write conflicts again.
        on_conflict: OnConflict,
        /// The fields that were not merged, and so still conflict at the new base.
        unseen_fields: BTreeSet<FieldName>,
    },
    /// No response arrived, or the response did not come from the sync server. The write may have
    /// been applied, and is retried.
    Unanswered {
        /// What went wrong.
        error: String,
    },
    /// This attempt was certainly not applied, for example because authentication failed. The write
    /// stays queued.
    Answered {
        /// What went wrong.
        error: String,
    },
    /// The server stopped before this write. It and the later writes release their positions,
    /// unless they have an earlier unanswered attempt.
    NotTried,
    /// The write's position was not the one that the server expected. Numbering resumes after the
    /// given position.
    ResumeAfter(Position),
    /// The write can never be sent under this id, or the transport abandons it. It is kept as
    /// undelivered.
    Abandon {
        /// Why the write is undelivered.
        cause: Cause,
        /// Whether this attempt got a response.
        answered: bool,
    },
    /// The write's receipt, if there was one, has been pruned, so its outcome is unknown. It is
    /// kept as undelivered.
    SettledUnknown {
        /// The last position that the server's stream has used.
        position: Position,
        /// The highest order that is pruned.
        order: Order,
    },
}

impl Report {
    /// Converts a syncd server's `answer` to a report. `merge` builds the report if the server asks
    /// for a merge.
    pub fn of(answer: WriteResult, merge: impl FnOnce(&Contested) -> Self) -> Self {
        match answer {
            WriteResult::Decided(receipts) => match receipts.first() {
                Some(Receipt { refusal: Some(refusal), position, .. }) => {
                    Self::Refused { refusal: refusal.clone(), position: Some(*position) }
                }
                _ => Self::Acknowledged { receipts },
            },
            WriteResult::IdentityReused => {
                Self::Abandon { cause: Cause::IdentityReused, answered: true }
            }
            WriteResult::ReceiptPruned { position, order } => {
                Self::SettledUnknown { position, order }
            }
            WriteResult::Gap { position } => Self::ResumeAfter(position),
            WriteResult::PullRequired(contested) => merge(&contested),
            WriteResult::NotTried => Self::NotTried,
        }
    }
}

impl<S: OutboxStore> Outbox<S> {
    /// Applies the reports of a batch, which must be in the batch's order. Duplicates are ignored,
    /// and so are reports for an outdated attempt, except acknowledgements and rejections.
    pub fn report(
        &mut self,
        space: &SpaceId,
        reports: Vec<(AttemptId, Report)>,
    ) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            let mut undelivered = Vec::new();
            for (ticket, report) in reports {
                undelivered.extend(session.report(space, ticket, report)?);
            }
            // The writes after the last unanswered one cannot have been applied, so they release
            // their positions.
            if let Some(last) = session.stream(space)?.out.iter().rposition(|it| it.unanswered > 0)
            {
                session.return_to_queue(space, last + 1)?;
            }
            // This runs last, so that a later write of the batch that the server did decide is not
            // held back.
            undelivered.iter().try_for_each(|entry| session.hold_back_dependents(entry))
        };
        Ok(self.change(work)?.1)
    }

    /// Abandons a pending write, with `why` as the reason. It is kept as undelivered.
    pub fn abandon(&mut self, write: WriteId, why: &str) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            let Some(entry) = session.load(write)?.filter(|it| it.undelivered().is_none()) else {
                return Ok(());
            };
            let entry =
                session.give_up(&entry, Cause::Abandoned(why.into()), entry.unanswered > 0)?;
            session.hold_back_dependents(&entry)
        };
        Ok(self.change(work)?.1)
    }
}

impl<S: OutboxStore> Session<'_, S> {
    /// Applies one report. Returns the newly undelivered entries whose dependents must be held
    /// back.
    fn report(&mut self, space: &SpaceId, ticket: AttemptId, report: Report) -> Result<Vec<Entry>> {
        let stream = self.stream(space)?;
        let Some(index) = stream.find(ticket.write) else { return Ok(Vec::new()) };
        let out = &mut stream.out[index];
        // A receipt is valid whichever attempt fetched it. Other reports apply only to the current
        // attempt.
        let receipt = matches!(report, Report::Acknowledged { .. } | Report::Refused { .. });
        let current = out.open && out.attempts == ticket.attempt;
        if !(receipt || current) {
            return Ok(Vec::new());
        }
        let position = out.position;
        out.open = false;
        if !matches!(report, Report::Unanswered { .. } | Report::Abandon { answered: false, .. }) {
            out.unanswered = out.unanswered.saturating_sub(1);
        }
        if let Report::Unanswered { error } | Report::Answered { error } = report {
            stream.last_error = Some(error);
            return Ok(Vec::new());
        }
        let Some(entry) = self.load_pending(ticket.write)? else { return Ok(Vec::new()) };

        let undelivered = match report {
            // The server has closed the candidates, so this write is now their only copy.
            Report::Acknowledged { receipts } if entry.is_withdrawal() => {
                self.took_position(&entry, receipts.first().map(|receipt| receipt.position))?;
                let message = "it was in an open conflict when you lost permission to read the \
                               record; requeue it if you get that back, or dismiss it";
                let cause = Cause::Refused(Refusal::new(Reason::Forbidden, None, message));
                Some(self.give_up(&entry, cause, false)?)
            }
            // The withdrawal is stale, and the server still has the open candidates, so nothing is
            // lost.
            Report::Refused { refusal, position }
                if entry.is_withdrawal() && refusal.reason == Reason::StaleResolution =>
            {
                self.took_position(&entry, position)?;
                self.remove(&entry)?;
                self.effects.touch(&entry);
                None
            }
            Report::Acknowledged { receipts } => {
                self.took_position(&entry, receipts.first().map(|receipt| receipt.position))?;
                self.record_field_writes(&entry)?;
                self.remove(&entry)?;
                for (key, receipt) in entry.keys().zip(&receipts) {
                    if let Some(name) = receipt.name.as_ref().filter(|_| key.id.is_handle()) {
                        self.name(&key.id, name)?;
                    }
                }
                self.effects.raise(&entry, EventKind::Delivered);
                self.effects.delivered.push(Delivered { entry, receipts });
                None
            }
            Report::Refused { refusal, position } => {
                self.took_position(&entry, position)?;
                Some(self.give_up(&entry, Cause::Refused(refusal), false)?)
            }
            Report::Rebase { base, operations, on_conflict, unseen_fields } => {
                self.not_tried(space, index + 1)?;
                let mut new = entry.clone();
                if let Some(mutation) = new.mutations.first_mut() {
                    (mutation.base, mutation.change.operations) = (base, operations);
                    (mutation.on_conflict, mutation.unseen_fields) = (on_conflict, unseen_fields);
                }
                self.effects.touch(&entry);
                self.replace(Some(&entry), Some(&new))?;
                None
            }
            Report::NotTried => {
                self.not_tried(space, index)?;
                None
            }
            Report::ResumeAfter(server) => {
                self.not_tried(space, index + 1)?;
                self.resume_after(space, server)?;
                None
            }
            Report::Abandon { cause, answered } => {
                if answered {
                    self.not_tried(space, index + 1)?;
                }
                let may_have_landed = entry.unanswered > 0 || cause == Cause::IdentityReused;
                Some(self.give_up(&entry, cause, may_have_landed)?)
            }
            Report::SettledUnknown { position: stream, order } => {
                self.totals.last_order = self.totals.last_order.max(order);
                return self.settle_unknown(&entry, index, position, stream);
            }
            Report::Unanswered { .. } | Report::Answered { .. } => None,
        };
        Ok(undelivered.into_iter().collect())
    }

    /// Marks the entry's positions as used, unless the receipt's position `took` differs. Such a
    /// receipt was issued to a clone, or before a restore. The dispatched position is then still
    /// free, and marking it as used would hide another writer that takes it.
    fn took_position(&mut self, entry: &Entry, took: Option<Position>) -> Result<()> {
        let stream = self.stream(&entry.space)?;
        if let Some(position) =
            entry.position.filter(|position| took.is_none_or(|took| took == *position))
        {
            if position > stream.used.next() {
                stream.own_from = stream.own_from.max(position);
            }
            stream.used = stream.used.max(position.plus(entry.mutations.len()).previous());
        }
        if stream.out.len() == 1 {
            stream.last_error = None;
        }
        Ok(())
    }

    /// Closes the open attempts from index `from` on, which the server did not process.
    fn close_untried(&mut self, space: &SpaceId, from: usize) -> Result<()> {
        for out in self.stream(space)?.out.iter_mut().skip(from).filter(|out| out.open) {
            (out.open, out.unanswered) = (false, out.unanswered.saturating_sub(1));
        }
        Ok(())
    }

    /// Releases the positions of the writes from index `from` on, but not up to the last write with
    /// an earlier unanswered attempt. If renumbered, such a write could be displayed twice, or be
    /// applied twice after its receipt is pruned.
    fn not_tried(&mut self, space: &SpaceId, from: usize) -> Result<()> {
        self.close_untried(space, from)?;
        let last = self.stream(space)?.out.iter().rposition(|out| out.unanswered > 0);
        self.return_to_queue(space, last.map_or(from, |last| from.max(last + 1)))
    }

    fn resume_after(&mut self, space: &SpaceId, server: Position) -> Result<()> {
        let (mut next, mut kept) = (server.next(), 0);
        for out in self.stream(space)?.out.clone() {
            let Some(entry) = self.load_pending(WriteId(out.write))? else { continue };
            // Positions determine which pending writes the replica already includes, so a write
            // that may have been applied must always have one.
            self.effects.touch(&entry);
            let stream = self.stream(space)?;
            if let Some(index) = stream.find(entry.write) {
                stream.out[index] = Out { position: next, open: false, ..out };
                kept = if out.unanswered > 0 { index + 1 } else { kept };
            }
            next = next.plus(entry.mutations.len());
        }
        self.return_to_queue(space, kept)?;
        let stream = self.stream(space)?;
        // If they are equal, the gap was only a position that one of this device's writes left
        // unused.
        if server != stream.used {
            stream.own_from = server.next();
        }
        (stream.used, stream.highest) = (server, server);
        Ok(())
    }

    fn settle_unknown(
        &mut self,
        entry: &Entry,
        index: usize,
        position: Position,
        server: Position,
    ) -> Result<Vec<Entry>> {
        let space = &entry.space;
        self.close_untried(space, index + 1)?;
        // The position is unused, so only the write's order is pruned, and the numbering is valid.
        if position > server {
            self.not_tried(space, index + 1)?;
            return Ok(vec![self.give_up(entry, Cause::ReceiptPruned, true)?]);
        }
        let stream = self.stream(space)?;
        if server <= stream.highest && entry.unanswered > 0 {
            // Advance `used` to the end of this write and no further.
            stream.used = position.plus(entry.mutations.len()).previous().min(server);
            // Without a receipt, it is unknown whether this device or a clone used the position.
            stream.own_from = stream.used.next();
            self.not_tried(space, index + 1)?;
            return Ok(vec![self.give_up(entry, Cause::ReceiptPruned, true)?]);
        }
        // The stream was used beyond what this device knows. The device is a restored backup or has
        // a reused id, so any write in its queue may already have been sent.
        self.resume_after(space, server)?;
        let mut settled = Vec::new();
        for write in self.list(&List::queue(space), Span::ALL)? {
            if let Some(entry) = self.load_pending(write)? {
                let entry = self.give_up(&entry, Cause::ReceiptPruned, true)?;
                settled.extend((!entry.holds_back().is_empty()).then_some(entry));
            }
        }
        Ok(settled)
    }
}
