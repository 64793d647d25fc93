//! Assertions: writes that state a desired value, of which only the latest matters.
//!
//! Frequent updates, such as a playback position, would otherwise fill the queue while offline. A
//! new assertion is therefore coalesced with the last pending one of the same target and kind, and
//! a full queue displaces its oldest assertion. Coalescing never modifies a write that the server
//! may have applied, and never reorders an assertion with an ordinary write to the same fields.

use std::collections::BTreeSet;

use sync_core::{Change, FieldMap, Kind, Mutation, MutationId, OnConflict, RecordKey, SpaceId};

use super::{Outbox, Session};
use crate::lists::{ASSERTIONS, DISPLACED, List};
use crate::{
    AssertionKind, Cause, Effects, Entry, EntryState, EventKind, Moment, OutboxError, OutboxStore,
    Result, Span, WriteId,
};

/// The maximum number of ordinary writes to a record that an assertion coalesces across, which
/// bounds the cost of queueing. Beyond it, both assertions are delivered.
const MAX_ORDINARY_WRITES_BEHIND: usize = 64;

/// A desired state. It has absolute values and no increments, so delivering it is idempotent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assertion {
    /// The record that it is about.
    pub target: RecordKey,
    /// Which of the target's states it is about.
    pub kind: AssertionKind,
    /// The desired field values.
    pub fields: FieldMap,
}

impl Assertion {
    /// Converts the assertion to an upsert that overwrites on conflict.
    pub fn to_mutation(&self, id: MutationId) -> Mutation {
        let change = Change::setting(Kind::Upsert, self.target.clone(), self.fields.clone());
        Mutation { on_conflict: OnConflict::Overwrite, ..Mutation::new(id, change) }
    }
}

impl<S: OutboxStore> Outbox<S> {
    /// Queues an assertion, and coalesces it with an earlier one of the same target and kind if it can.
    ///
    /// `seen` can set what the writer had observed on the mutation, such as its base version, for a
    /// server that uses it.
    pub fn assert(
        &mut self,
        space: &SpaceId,
        assertion: &Assertion,
        id: MutationId,
        seen: impl FnOnce(&mut Mutation),
        now: Moment,
    ) -> Result<(Entry, Effects)> {
        self.change(|session| {
            let mut mutation = assertion.to_mutation(id);
            seen(&mut mutation);
            let mut entry = Entry::new(space.clone(), vec![mutation], session.observe(now));
            entry.assertion = Some(assertion.kind.clone());
            session.prepare(&mut entry, None)?;
            if let Some(coalesced) = session.coalesce(&entry)? {
                return Ok(coalesced);
            }
            session.make_room_for_assertion()?;
            session.supersede_undelivered(&entry)?;
            session.append(entry)
        })
    }
}

fn same_assertion(entry: &Entry) -> Option<List> {
    Some(List::same_assertion(&entry.space, entry.keys().next()?, entry.assertion.as_ref()?))
}

impl<S: OutboxStore> Session<'_, S> {
    /// Coalesces `new` with the last assertion of its target and kind into one entry with the
    /// fields of both. Returns `None` if it cannot, for example because the earlier one may have
    /// been applied or an ordinary write depends on their order.
    fn coalesce(&mut self, new: &Entry) -> Result<Option<Entry>> {
        let Some(list) = same_assertion(new) else { return Ok(None) };
        let Some(write) = self.list(&list, Span::Newest(1))?.pop() else { return Ok(None) };
        let Some(earlier) = self.load_pending(write)?.filter(|earlier| earlier.unanswered == 0)
        else {
            return Ok(None);
        };
        let (later, mut kept) = (&new.mutations[0], earlier.mutations[0].change.operations.clone());
        kept.retain(|field, _| !later.change.operations.contains_key(field));

        let (mut ordinary_count, mut is_overwritten) = (0, false);
        let mut overwritten_fields = BTreeSet::new();
        let to_record = List::to_record(&new.space, &later.change.key);
        let limit =
            (self.totals.assertions as usize).saturating_add(MAX_ORDINARY_WRITES_BEHIND + 1);
        for write in self.list(&to_record, Span::After(earlier.write, limit))? {
            let Some(behind) = self.load_pending(write)? else { continue };
            ordinary_count += usize::from(behind.assertion.is_none());
            for Mutation { change, .. } in
                behind.mutations.iter().filter(|mutation| mutation.change.key == later.change.key)
            {
                let mut fields = change.operations.keys().chain(change.expected_fields.keys());
                is_overwritten |= change.kind == Kind::Delete
                    || fields.any(|field| later.change.operations.contains_key(field));
                overwritten_fields.extend(change.operations.keys().cloned());
            }
            if ordinary_count > MAX_ORDINARY_WRITES_BEHIND || (is_overwritten && ordinary_count > 0)
            {
                return Ok(None);
            }
        }
        // Later assertions of other kinds set the same fields, so the result moves behind them and
        // must not restore the values that they overwrite.
        if is_overwritten {
            kept.retain(|field, _| !overwritten_fields.contains(field));
        }

        let mut mutation = Mutation { order: earlier.mutations[0].order, ..later.clone() };
        // Keep the base: with a different one, the entry would no longer depend on the create that
        // must release it.
        if earlier.standing == EntryState::HeldBack {
            mutation.base = earlier.mutations[0].base;
        }
        if !kept.is_empty() {
            if mutation.schema != earlier.mutations[0].schema {
                return Ok(None);
            }
            mutation.base = mutation.base.min(earlier.mutations[0].base);
            mutation.change.operations.extend(kept);
        }
        let mut coalesced = Entry { mutations: vec![mutation], ..earlier.clone() };
        match self.prepare(&mut coalesced, Some(earlier.write)) {
            Err(OutboxError::TooLarge(_) | OutboxError::UnknownHandle(_)) => return Ok(None),
            prepared => prepared?,
        }
        self.effects.touch(&coalesced);
        if is_overwritten {
            self.remove(&earlier)?;
            let moved = self.append(Entry { position: None, ..coalesced })?;
            self.effects.raise(&earlier, EventKind::Requeued(moved.write));
            return Ok(Some(moved));
        }
        // The entry keeps its index in the queue, so it must not gain a dependency on a later
        // create.
        if !coalesced.needs().eq(earlier.needs()) {
            return Ok(None);
        }
        self.replace(Some(&earlier), Some(&coalesced))?;
        Ok(Some(coalesced))
    }

    /// Marks the previous assertion of the same target and kind as superseded, if it is
    /// undelivered. Older ones were marked when it was queued, or when they became undelivered.
    fn supersede_undelivered(&mut self, new: &Entry) -> Result<()> {
        let Some(list) = same_assertion(new) else { return Ok(()) };
        let Some(write) = self.list(&list, Span::Newest(1))?.pop() else { return Ok(()) };
        if let Some(earlier) =
            self.load(write)?.filter(|it| it.undelivered().is_some_and(|why| !why.superseded))
        {
            self.update(&earlier, |earlier| {
                if let EntryState::Undelivered(why) = &mut earlier.standing {
                    why.superseded = true;
                }
            })?;
        }
        Ok(())
    }

    pub fn has_newer_assertion(&self, entry: &Entry) -> Result<bool> {
        let Some(list) = same_assertion(entry) else { return Ok(false) };
        Ok(!self.list(&list, Span::After(entry.write, 1))?.is_empty())
    }

    /// Displaces the oldest assertions until one more fits. One with an unanswered attempt may have
    /// been applied, and is listed as such.
    pub fn make_room_for_assertion(&mut self) -> Result<()> {
        let mut after = WriteId::default();
        while self.totals.assertions >= self.settings.max_assertions {
            let Some(write) = self.list(&List::all(ASSERTIONS), Span::After(after, 1))?.pop()
            else {
                break;
            };
            after = write;
            if let Some(oldest) = self.load_pending(write)? {
                self.totals.displaced_ever += 1;
                self.give_up(&oldest, Cause::Displaced, oldest.unanswered > 0)?;
            }
        }
        let excess = self.totals.displaced_listed.saturating_sub(self.settings.max_displaced);
        let oldest = Span::After(WriteId::default(), excess as usize);
        for write in if excess > 0 { self.list(&List::all(DISPLACED), oldest)? } else { Vec::new() }
        {
            if let Some(entry) = self.load(write)? {
                self.remove(&entry)?;
            }
        }
        Ok(())
    }
}
