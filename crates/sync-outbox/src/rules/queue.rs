//! Validating and queueing writes.

use std::collections::BTreeSet;

use sync_core::{
    Kind, LimitError, Mutation, Operation, Operations, Order, RecordKey, Sequence, SpaceId, Version,
};

use super::{Outbox, Session};
use crate::lists::{HELD_BACK, List, UNDELIVERED};
use crate::stored::Handle;
use crate::{
    Cause, Effects, Entry, EntryState, EventKind, Moment, OutboxError, OutboxStore, Result, Span,
    Undelivered, WriteId,
};

/// The bytes of a request that are reserved for everything other than its writes.
const REQUEST_OVERHEAD: usize = 8 << 10;
/// Caps the time used for orders, so that a clock set far in the future leaves them room to
/// increase.
const LATEST_ORDER_MS: u64 = 1 << 42;

impl<S: OutboxStore> Outbox<S> {
    /// Queues one mutation, or several as an atomic group. The write gets a position only when it
    /// is dispatched.
    ///
    /// Returns the entry as stored, with handles replaced by their server-assigned ids where known.
    pub fn queue(
        &mut self,
        space: &SpaceId,
        mutations: Vec<Mutation>,
        now: Moment,
    ) -> Result<(Entry, Effects)> {
        self.change(|session| {
            session.check_room()?;
            let mut entry = Entry::new(space.clone(), mutations, session.observe(now));
            session.prepare(&mut entry, None)?;
            session.append(entry)
        })
    }

    /// Coalesces `operations` into `write`. That must be a waiting write of one mutation with the
    /// same `base`, have no unanswered attempt, and be the last pending write to its record.
    /// Returns `false`, and changes nothing, if the operations cannot be coalesced.
    pub fn amend(
        &mut self,
        write: WriteId,
        base: Version,
        operations: &Operations,
    ) -> Result<(bool, Effects)> {
        self.change(|session| {
            let foldable = |it: &Entry| it.standing == EntryState::Waiting && it.unanswered == 0;
            let Some(old) = session.load(write)?.filter(foldable) else { return Ok(false) };
            let mut new = old.clone();
            let [Mutation { change, base: earlier, .. }] = &mut new.mutations[..] else {
                return Ok(false);
            };
            if *earlier != base {
                return Ok(false);
            }
            if session.list(&List::to_record(&old.space, &change.key), Span::Newest(1))? != [write]
            {
                return Ok(false);
            }
            for (field, later) in operations {
                let folded =
                    change.operations.get(field).map_or(Ok(later.clone()), |it| it.then(later));
                let Ok(folded) = folded else { return Ok(false) };
                change.operations.insert(field.clone(), folded);
            }
            // The amended write must not gain a dependency, which could be queued after it.
            if session.prepare(&mut new, Some(write)).is_err() || !new.needs().eq(old.needs()) {
                return Ok(false);
            }
            session.effects.touch(&new);
            session.replace(Some(&old), Some(&new)).map(|()| true)
        })
    }

    /// Lists a write as undelivered without ever sending it, for the app to requeue or dismiss.
    pub fn shelve(
        &mut self,
        space: &SpaceId,
        mutation: Mutation,
        cause: Cause,
        now: Moment,
    ) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            let mut entry = Entry::new(space.clone(), vec![mutation], session.observe(now));
            entry.write = session.next_id();
            session.effects.raise(&entry, EventKind::Undelivered(cause.code()));
            entry.standing = EntryState::Undelivered(Undelivered {
                cause,
                may_have_landed: false,
                superseded: false,
            });
            session.replace(None, Some(&entry))
        };
        Ok(self.change(work)?.1)
    }

    /// Clears the base versions of all writes of `space`. Call it when the server has lost the
    /// history that those versions belong to. The writes then conflict with the server's current
    /// values instead of overwriting them.
    pub fn forget_bases(&mut self, space: &SpaceId) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            for list in [List::queue(space), List::all(HELD_BACK), List::all(UNDELIVERED)] {
                for write in session.list(&list, Span::ALL)? {
                    let Some(entry) = session.load(write)?.filter(|it| it.space == *space) else {
                        continue;
                    };
                    session
                        .update(&entry, |entry| entry.mutations.iter_mut().for_each(forget_base))?;
                    session.effects.touch(&entry);
                }
            }
            // A clone of this device may since have used the lost positions, so that no gap is
            // reported.
            let stream = session.stream(space)?;
            stream.own_from = stream.used.next();
            Ok(())
        };
        Ok(self.change(work)?.1)
    }
}

pub(super) fn forget_base(mutation: &mut Mutation) {
    (mutation.base, mutation.synced) = (Version::ZERO, Sequence::ZERO);
    // The version number may since have been reused for a different state of the record.
    mutation.expected_version =
        mutation.expected_version.map(|it| if it.0 == 0 { it } else { Version(u64::MAX) });
    // Likewise, the ids of the candidates that it resolves may have been reused.
    if let Kind::Resolve(_) = mutation.change.kind {
        mutation.unseen_fields.extend(mutation.change.operations.keys().cloned());
    }
}

impl<S: OutboxStore> Session<'_, S> {
    pub fn check_room(&self) -> Result<()> {
        match (
            (self.totals.waiting + self.totals.held_back).saturating_sub(self.totals.assertions),
            self.settings.max_writes,
        ) {
            (writes, limit) if writes >= limit => Err(OutboxError::QueueFull { limit }),
            _ => Ok(()),
        }
    }

    /// Validates `entry`, resolves its handles and records its dependencies. `earlier` is the write
    /// that it replaces, whose handles and mutation ids it may reuse.
    pub fn prepare(&mut self, entry: &mut Entry, earlier: Option<WriteId>) -> Result<()> {
        if entry.mutations.is_empty() {
            return Err(OutboxError::Empty);
        }
        let limits = &self.settings.limits;
        limits.check_group(entry.mutations.len())?;
        for mutation in &entry.mutations {
            mutation.change.check()?;
            limits.check_mutation(mutation)?;
        }
        LimitError::check(
            "bytes in a group",
            entry.wire_size() + REQUEST_OVERHEAD,
            limits.request_bytes,
        )?;
        self.check_ids_are_unique(entry, earlier)?;
        self.resolve_handles(entry, earlier)?;

        entry.references.clear();
        for Mutation { change, .. } in
            entry.mutations.iter().filter(|_| !self.settings.references.is_empty())
        {
            for (field, operation) in &change.operations {
                let declared =
                    self.settings.references.get(&(change.key.record_type.clone(), field.clone()));
                let (Some(record_type), Operation::Set(value)) = (declared, operation) else {
                    continue;
                };
                let ids = value.ids().into_iter();
                let keys = ids.filter_map(|id| RecordKey::new(record_type, id).ok());
                entry.references.extend(keys.filter(|key| !key.id.is_handle()));
            }
        }
        Ok(())
    }

    fn check_ids_are_unique(&self, entry: &Entry, earlier: Option<WriteId>) -> Result<()> {
        if !self.indexes_ids {
            return Ok(());
        }
        let mut ids = BTreeSet::new();
        for Mutation { id, .. } in &entry.mutations {
            let writes = self.list(&List::with_mutation_id(&entry.space, id), Span::Newest(2))?;
            if !ids.insert(id) || writes.into_iter().any(|write| Some(write) != earlier) {
                return Err(OutboxError::DuplicateMutationId(id.clone()));
            }
        }
        Ok(())
    }

    pub fn next_id(&mut self) -> WriteId {
        self.totals.last_write += 1;
        WriteId(self.totals.last_write)
    }

    /// Assigns the next order to the entry's mutations. A write that others have overtaken also
    /// needs a new order, or the server would treat it as pruned once their receipts are. A write
    /// with an unanswered attempt keeps its order.
    pub fn assign_order(&mut self, entry: &mut Entry) {
        // Orders track the time, so new writes from a restored database usually sort after
        // everything that the original sent. If not, they are reported as pruned, and the response
        // carries the server's highest pruned order.
        let time = entry.queued.server.unwrap_or(entry.queued.wall).0.min(LATEST_ORDER_MS);
        self.totals.last_order = self.totals.last_order.next().max(Order(time * 1000));
        if entry.unanswered == 0 {
            entry.mutations.iter_mut().for_each(|it| it.order = self.totals.last_order);
        }
    }

    /// Puts a prepared entry at the back of the queue.
    pub fn append(&mut self, mut entry: Entry) -> Result<Entry> {
        entry.write = self.next_id();
        entry.standing = EntryState::Waiting;
        self.assign_order(&mut entry);
        for key in entry.creates().filter(|key| key.id.is_handle()) {
            self.set_handle(&key.id, &Handle::CreatedBy(entry.write.0))?;
            self.list_handle(&entry.space, &key.id)?;
        }
        if self.is_blocked(&entry)? {
            entry.standing = EntryState::HeldBack;
            self.effects.raise(&entry, EventKind::HeldBack);
            self.effects.touch(&entry);
        }
        self.replace(None, Some(&entry))?;
        Ok(entry)
    }
}
