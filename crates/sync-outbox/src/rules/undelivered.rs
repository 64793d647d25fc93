//! Undelivered writes. Each is kept until the app requeues or dismisses it, except that only the
//! newest `max_displaced` displaced assertions are kept.

use sync_core::{Kind, Mutation, SpaceId};

use super::{Outbox, Session, session};
use crate::lists::{HELD_BACK, List, UNDELIVERED};
use crate::stored::Handle;
use crate::{
    Cause, Effects, Entry, EntryState, EventKind, Moment, OutboxError, OutboxStore, Result, Span,
    Undelivered, WriteId,
};

/// Whether a requeued write may be applied twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Twice {
    /// Fail if the server may already have applied the write.
    Never,
    /// Requeue the write even if the server may already have applied it.
    IsAcceptable,
}

impl<S: OutboxStore> Outbox<S> {
    /// Moves an undelivered write to the back of the queue, followed by the writes that it held
    /// back. `renew` must give each mutation a new id, and may change its base. Returns the new
    /// write id.
    ///
    /// Fields that the device has changed since are added to the mutations' `unseen_fields`, so
    /// that they conflict instead of overwriting the newer values.
    pub fn requeue(
        &mut self,
        write: WriteId,
        twice: Twice,
        renew: impl FnMut(&mut Mutation),
        now: Moment,
    ) -> Result<(WriteId, Effects)> {
        self.change(|session| {
            let (old, why) = session.load_undelivered(write)?;
            if why.cause == Cause::Damaged {
                return Err(OutboxError::Damaged(write));
            } else if why.superseded {
                return Err(OutboxError::Superseded(write));
            } else if why.may_have_landed && twice == Twice::Never {
                return Err(OutboxError::MayHaveLanded(write));
            } else if old.assertion.is_none() {
                session.check_room()?;
            }
            let mut new =
                Entry::new(old.space.clone(), old.mutations.clone(), session.observe(now));
            new.assertion = old.assertion.clone();
            new.requeued_from = Some(old.get_original_id());
            new.mutations.iter_mut().for_each(renew);
            // With its old mutation id, the write would only get its old receipt again.
            let mut pairs = new.mutations.iter().zip(&old.mutations);
            if let Some((unrenewed, _)) = pairs.find(|(new, old)| new.id == old.id) {
                return Err(OutboxError::DuplicateMutationId(unrenewed.id.clone()));
            }
            session.prepare(&mut new, Some(write))?;

            let mut dependents = session.dependents(&old)?;
            session.mark_superseded_fields(&mut new, &mut dependents)?;
            session.effects.touch(&old);
            dependents.iter().chain([&old]).try_for_each(|entry| session.remove(entry))?;
            if new.assertion.is_some() {
                session.make_room_for_assertion()?;
            }
            let requeued = session.move_to_back(write, new)?;
            for dependent in dependents {
                session.move_to_back(dependent.write, dependent)?;
            }
            Ok(requeued)
        })
    }

    /// Permanently removes all writes of `space`, pending or undelivered, and its handle mappings.
    /// The stream's positions are kept, so that numbering can continue.
    pub fn discard(&mut self, space: &SpaceId) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            for list in [List::queue(space), List::all(HELD_BACK), List::all(UNDELIVERED)] {
                for write in session.list(&list, Span::ALL)? {
                    if let Some(entry) = session.load(write)?.filter(|it| it.space == *space) {
                        session.remove(&entry)?;
                        session.effects.raise(&entry, EventKind::Dismissed);
                    }
                }
            }
            session.drop_handles(space)?;
            session.release_all()
        };
        Ok(self.change(work)?.1)
    }

    /// Permanently removes an undelivered write. The writes that it held back become undelivered.
    pub fn dismiss(&mut self, write: WriteId) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            let (entry, why) = session.load_undelivered(write)?;
            let cause =
                if why.may_have_landed { Cause::ParentUnknown } else { Cause::ParentAbandoned };
            let dependents = session.dependents(&entry)?;
            session.remove(&entry)?;
            session.effects.raise(&entry, EventKind::Dismissed);
            session.effects.touch(&entry);
            for dependent in dependents {
                session.give_up(&dependent, cause.clone(), dependent.unanswered > 0)?;
            }
            // A corrupt entry's dependents are unknown, so check every held-back write.
            if why.cause == Cause::Damaged { session.release_all() } else { Ok(()) }
        };
        Ok(self.change(work)?.1)
    }
}

impl<S: OutboxStore> Session<'_, S> {
    fn load_undelivered(&mut self, write: WriteId) -> Result<(Entry, Undelivered)> {
        let entry = self.load(write)?.and_then(|entry| Some((entry.undelivered()?.clone(), entry)));
        entry.map(|(why, entry)| (entry, why)).ok_or(OutboxError::NotUndelivered(write))
    }

    fn release_all(&mut self) -> Result<()> {
        let held_back = self.list(&List::all(HELD_BACK), Span::ALL)?;
        held_back.into_iter().try_for_each(|write| self.release(write))
    }

    fn move_to_back(&mut self, old: WriteId, mut entry: Entry) -> Result<WriteId> {
        entry.requeued_from.get_or_insert(old);
        let new = self.append(entry)?;
        self.effects.touch(&new);
        let write = new.write;
        self.effects.raise(&Entry { write: old, ..new }, EventKind::Requeued(write));
        Ok(write)
    }

    /// Makes a pending write undelivered.
    pub fn give_up(
        &mut self,
        entry: &Entry,
        cause: Cause,
        mut may_have_landed: bool,
    ) -> Result<Entry> {
        // If a pulled page has resolved the handle, the create was applied, possibly through a
        // clone of this device.
        for key in entry.creates().filter(|key| key.id.is_handle()) {
            may_have_landed |=
                matches!(session::handle(self.store, &key.id)?, Some(Handle::Named(_)));
        }
        let kind = if cause == Cause::Displaced {
            EventKind::Displaced
        } else {
            EventKind::Undelivered(cause.code())
        };
        let why =
            Undelivered { cause, may_have_landed, superseded: self.has_newer_assertion(entry)? };
        self.effects.raise(entry, kind);
        self.effects.touch(entry);
        if may_have_landed {
            self.record_field_writes(entry)?;
        }
        self.update(entry, |entry| {
            entry.requeued_from = Some(entry.get_original_id());
            entry.standing = EntryState::Undelivered(why);
            // An undelivered withdrawal becomes a plain update of the same values, which the user
            // can requeue.
            for Mutation { change, .. } in &mut entry.mutations {
                if matches!(change.kind, Kind::Withdraw(_)) {
                    change.kind = Kind::Update;
                }
            }
        })
    }
}
