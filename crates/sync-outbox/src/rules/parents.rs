//! Dependencies between writes.
//!
//! A record whose id the server assigns is created under a temporary id, a handle. A write that
//! uses the handle cannot be sent until the server-assigned id (the name) is known and substituted.
//! When a create becomes undelivered, the writes that depend on it are held back, transitively, so
//! that none is sent without its parent or overtakes an earlier write that it depends on.

use std::collections::{BTreeMap, BTreeSet};

use sync_core::{Change, HANDLE_PREFIX, Kind, Mutation, Operation, RecordId, Version};

use super::{Outbox, Session, session};
use crate::lists::List;
use crate::stored::Handle;
use crate::{
    Effects, Entry, EntryState, EventKind, OutboxError, OutboxStore, Result, Span, WriteId,
};

impl<S: OutboxStore> Outbox<S> {
    /// The name that the server gave the record created under `handle`, once it is known.
    pub fn name_of(&self, handle: &RecordId) -> Result<Option<RecordId>> {
        Ok(match session::handle(&self.store, handle)? {
            Some(Handle::Named(name)) => Some(name),
            _ => None,
        })
    }

    /// Replaces the handles in `change` with their server-assigned ids where known, as queueing
    /// does.
    pub fn use_names(&self, change: &mut Change) -> Result<()> {
        let mut names = BTreeMap::new();
        // Keep a create's own handle, so that queueing can detect its reuse and reject the create.
        for handle in
            handles_in(change).filter(|it| change.kind != Kind::Create || *it != change.key.id)
        {
            names.extend(self.name_of(&handle)?.map(|name| (handle, name)));
        }
        if !names.is_empty() {
            change.rename(|handle| names.get(handle).cloned());
        }
        Ok(())
    }

    /// Records that the server assigned `name` to the record created under `handle`, as seen in a
    /// pulled page, possibly before the create's receipt. Does nothing if the name is already
    /// known.
    pub fn record_name(&mut self, handle: &RecordId, name: &RecordId) -> Result<Effects> {
        let Some(Handle::CreatedBy(write)) = session::handle(&self.store, handle)? else {
            return Ok(Effects::default());
        };
        match self.entry(WriteId(write))? {
            Some(create) if create.undelivered().is_none() => {
                let work = |session: &mut Session<S>| {
                    session.effects.touch(&create);
                    session.name(handle, name)
                };
                Ok(self.change(work)?.1)
            }
            // This create was not applied, so the record belongs to a different create.
            Some(create) if !create.undelivered().is_some_and(|why| why.may_have_landed) => {
                Ok(Effects::default())
            }
            _ => self.found(handle, name),
        }
    }

    /// Records that the create under `handle`, whose outcome was unknown, was applied with the id
    /// `name`.
    ///
    /// The writes that it held back are released. Those that became undelivered when it was
    /// dismissed can be requeued.
    pub fn found(&mut self, handle: &RecordId, name: &RecordId) -> Result<Effects> {
        let work = |session: &mut Session<S>| {
            let create = match session::handle(session.store, handle)? {
                Some(Handle::CreatedBy(write)) if !name.is_handle() => {
                    session.load(WriteId(write))?
                }
                Some(Handle::Named(known)) if known == *name => return Ok(()),
                _ => return Err(OutboxError::NotLost(handle.clone())),
            };
            let Some(create) = create else { return session.name(handle, name) };
            if !create.undelivered().is_some_and(|why| why.may_have_landed) {
                return Err(OutboxError::NotLost(handle.clone()));
            }
            let dependents = session.dependents(&create)?;
            session.name(handle, name)?;
            // The create stays undelivered while other handles of its group are unresolved.
            let mut lost = false;
            for key in create.creates().filter(|key| key.id.is_handle()) {
                lost |= !matches!(session::handle(session.store, &key.id)?, Some(Handle::Named(_)));
            }
            if lost {
                return Ok(());
            }
            session.remove(&create)?;
            session.effects.raise(&create, EventKind::Delivered);
            dependents.iter().try_for_each(|dependent| session.release(dependent.write))
        };
        Ok(self.change(work)?.1)
    }
}

/// Returns the handles in a change's key and values. The handle prefix is reserved, so the fields
/// need not be declared.
fn handles_in(change: &Change) -> impl Iterator<Item = RecordId> {
    let set_values = change.operations.values().filter_map(|operation| match operation {
        Operation::Set(value) => Some(value),
        _ => None,
    });
    let values = set_values.chain(change.expected_fields.values());
    let values = values.filter(|value| value.as_json().contains(HANDLE_PREFIX));
    let ids = values.flat_map(|value| value.strings()).filter_map(|text| RecordId::new(text).ok());
    ids.chain([change.key.id.clone()]).filter(RecordId::is_handle)
}

fn rename(entry: &mut Entry, names: &BTreeMap<RecordId, RecordId>) {
    for Mutation { change, .. } in &mut entry.mutations {
        change.rename(|handle| names.get(handle).cloned());
    }
    entry.handles.retain(|handle| !names.contains_key(handle));
}

/// Whether `later` is based on the server's version of the record and `earlier` is not. For
/// example, a create that was rejected because the record exists does not hold back edits of that
/// record.
fn is_independent(later: &Entry, earlier: &Entry, list: &List) -> bool {
    let later = Vec::from_iter(bases(later, list));
    !later.is_empty() && !later.contains(&Version::ZERO) && is_unbased(earlier, list)
}

/// Returns the base versions of the entry's mutations on the record that `list` indexes.
fn bases<'a>(entry: &'a Entry, list: &'a List) -> impl Iterator<Item = Version> {
    let on_record = |it: &&Mutation| List::to_record(&entry.space, &it.change.key) == *list;
    entry.mutations.iter().filter(on_record).map(|mutation| mutation.base)
}

fn is_unbased(entry: &Entry, list: &List) -> bool {
    bases(entry, list).all(|base| base == Version::ZERO)
}

impl<S: OutboxStore> Session<'_, S> {
    pub fn resolve_handles(&mut self, entry: &mut Entry, earlier: Option<WriteId>) -> Result<()> {
        let mut own = BTreeSet::new();
        for Mutation { change, .. } in &entry.mutations {
            let handle = &change.key.id;
            if change.kind == Kind::Create && handle.is_handle() {
                let state = session::handle(self.store, handle)?;
                let free =
                    state.is_none() || state == earlier.map(|write| Handle::CreatedBy(write.0));
                if !(free && own.insert(handle.clone())) {
                    return Err(OutboxError::HandleReused(handle.clone()));
                }
            }
        }
        let used: BTreeSet<_> =
            entry.mutations.iter().flat_map(|it| handles_in(&it.change)).collect();
        let mut names = BTreeMap::new();
        entry.handles.clear();
        for handle in used.difference(&own) {
            match session::handle(self.store, handle)? {
                Some(Handle::Named(name)) => _ = names.insert(handle.clone(), name),
                Some(Handle::CreatedBy(create))
                    if self
                        .load(WriteId(create))?
                        .is_some_and(|it| it.creates().any(|key| key.id == *handle)) =>
                {
                    entry.handles.push(handle.clone());
                }
                // In a field value, a string that was never a handle on this device is plain text.
                None if entry.keys().all(|key| key.id != *handle) => {}
                _ => return Err(OutboxError::UnknownHandle(handle.clone())),
            }
        }
        if !names.is_empty() {
            rename(entry, &names);
        }
        Ok(())
    }

    /// Stores `name` as the id of `handle`, and substitutes it in every pending write.
    pub fn name(&mut self, handle: &RecordId, name: &RecordId) -> Result<()> {
        self.set_handle(handle, &Handle::Named(name.clone()))?;
        let names = BTreeMap::from([(handle.clone(), name.clone())]);
        for write in self.list(&List::using(handle), Span::ALL)? {
            let Some(old) = self.load_pending(write)? else { continue };
            let new = self.update(&old, |entry| rename(entry, &names))?;
            self.effects.touch(&old);
            self.effects.touch(&new);
        }
        Ok(())
    }

    /// Whether an earlier held-back or undelivered entry blocks `entry`.
    pub fn is_blocked(&mut self, entry: &Entry) -> Result<bool> {
        if self.totals.blocking == 0 {
            return Ok(false);
        }
        for list in entry.needs() {
            let mut after = WriteId::default();
            while let Some(write) = self.list(&list.blocking(), Span::After(after, 1))?.pop() {
                if write >= entry.write {
                    break;
                }
                if self.load(write)?.is_some_and(|earlier| !is_independent(entry, &earlier, &list))
                {
                    return Ok(true);
                }
                after = write;
            }
        }
        Ok(false)
    }

    /// Returns the pending writes that depend on `parent`, directly or transitively, in order.
    pub fn dependents(&mut self, parent: &Entry) -> Result<Vec<Entry>> {
        let mut found = BTreeMap::new();
        let mut followed = BTreeSet::new();
        // Visit the oldest first, so that each list is scanned only from its earliest blocker.
        let mut open = BTreeMap::from([(parent.write, parent.clone())]);
        while let Some((write, earlier)) = open.pop_first() {
            for list in earlier.holds_back() {
                if !followed.insert((list.clone(), is_unbased(&earlier, &list))) {
                    continue;
                }
                for later in self.list(&list, Span::After(write, usize::MAX))? {
                    if !found.contains_key(&later) && !open.contains_key(&later) {
                        let entry = self.load_pending(later)?;
                        let entry = entry.filter(|later| !is_independent(later, &earlier, &list));
                        open.extend(entry.map(|entry| (later, entry)));
                    }
                }
            }
            if write != parent.write {
                found.insert(write, earlier);
            }
        }
        Ok(found.into_values().collect())
    }

    pub fn hold_back_dependents(&mut self, parent: &Entry) -> Result<()> {
        for entry in self.dependents(parent)?.iter().filter(|it| it.standing == EntryState::Waiting)
        {
            self.effects.raise(entry, EventKind::HeldBack);
            self.effects.touch(entry);
            self.update(entry, |entry| entry.standing = EntryState::HeldBack)?;
        }
        Ok(())
    }

    /// Returns a held-back write to the queue under its existing id, unless another entry blocks
    /// it.
    pub fn release(&mut self, write: WriteId) -> Result<()> {
        if let Some(entry) = self.load_pending(write)?
            && !self.is_blocked(&entry)?
        {
            let mut released = Entry { standing: EntryState::Waiting, ..entry.clone() };
            self.assign_order(&mut released);
            self.effects.touch(&released);
            self.replace(Some(&entry), Some(&released))?;
        }
        Ok(())
    }

    /// Whether a waiting write uses a handle that will never be resolved, because its create is
    /// corrupt or was acknowledged without an id.
    pub fn is_orphan(&mut self, entry: &Entry) -> Result<bool> {
        for handle in &entry.handles {
            let create = match session::handle(self.store, handle)? {
                Some(Handle::CreatedBy(create)) => self.load(WriteId(create))?,
                _ => None,
            };
            if create.is_none_or(|create| create.undelivered().is_some()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
