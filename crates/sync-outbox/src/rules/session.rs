//! One transaction of the outbox.
//!
//! Entries, lists and counts are stored separately but must agree. Every change to an entry
//! therefore goes through a `Session`, which updates all three. The totals and streams are cached
//! for the transaction, and `finish` stores those that changed.

use std::collections::{BTreeMap, BTreeSet};

use sync_core::{RecordId, SpaceId};

use super::Settings;
use crate::lists::{ASSERTIONS, BLOCKING, DISPLACED, HANDLES, HELD_BACK, List, QUEUE, UNDELIVERED};
use crate::stored::{self, Handle, Out, Stream, Totals};
use crate::{
    Cause, Effects, Entry, EntryState, EventKind, Moment, OutboxStore, Result, Span, Undelivered,
    WriteId,
};

const HANDLE: &[u8] = b"h";
const TOTALS: &[u8] = b"t";

fn stream_name(space: &SpaceId) -> Vec<u8> {
    [b"s", space.as_str().as_bytes()].concat()
}

fn handle_name(handle: &RecordId) -> Vec<u8> {
    [HANDLE, handle.as_str().as_bytes()].concat()
}

pub(super) fn value<T: serde::de::DeserializeOwned>(
    store: &impl OutboxStore,
    name: &[u8],
) -> Result<Option<T>> {
    store.value(name)?.map(|bytes| stored::unseal_state(&bytes)).transpose()
}

pub(super) fn totals(store: &impl OutboxStore) -> Result<Totals> {
    Ok(value(store, TOTALS)?.unwrap_or_default())
}

pub(super) fn stream(store: &impl OutboxStore, space: &SpaceId) -> Result<Stream> {
    Ok(value(store, &stream_name(space))?.unwrap_or_default())
}

pub(super) fn handle(store: &impl OutboxStore, handle: &RecordId) -> Result<Option<Handle>> {
    value(store, &handle_name(handle))
}

pub(super) fn list_spaces(store: &impl OutboxStore) -> Result<Vec<SpaceId>> {
    let (mut spaces, mut list) = (Vec::new(), List::all(QUEUE));
    while let Some(next) =
        store.next_list(&list.0)?.map(List).filter(|next| next.kind() == Some(QUEUE))
    {
        spaces.extend(next.as_queue());
        list = next;
    }
    Ok(spaces)
}

/// Builds the placeholder for a corrupt entry. Its space is recovered from `lists` if possible.
pub(super) fn damaged(write: WriteId, remains: Vec<u8>, lists: &[Vec<u8>]) -> Entry {
    let space = lists.iter().find_map(|name| List(name.clone()).as_record()).map(|it| it.0);
    let space = space.unwrap_or_else(|| SpaceId::new("unknown").expect("it is an identifier"));
    let why = Undelivered { cause: Cause::Damaged, may_have_landed: true, superseded: false };
    Entry {
        write,
        standing: EntryState::Undelivered(why),
        remains,
        ..Entry::new(space, Vec::new(), Moment::default())
    }
}

impl Stream {
    /// Returns the index of `write` in `out`. That is sorted by id, because writes are dispatched
    /// in id order or alone.
    pub fn find(&self, write: WriteId) -> Option<usize> {
        self.out.binary_search_by_key(&write.0, |out| out.write).ok()
    }

    /// If `entry` is dispatched, copies its position, attempt counts and last error into it.
    pub fn describe(&self, entry: &mut Entry) {
        if let Some(Out { position, attempts, unanswered, .. }) =
            self.find(entry.write).map(|it| self.out[it])
        {
            (entry.position, entry.attempts, entry.unanswered) =
                (Some(position), attempts, unanswered);
            entry.last_error = self.last_error.clone().or(entry.last_error.take());
        }
    }
}

pub(super) struct Session<'a, S> {
    pub store: &'a mut S,
    pub settings: &'a Settings,
    pub indexes_ids: bool,
    pub totals: Totals,
    pub effects: Effects,
    /// The totals as loaded, or `None` if they must be stored even if unchanged.
    stored_totals: Option<Totals>,
    /// Each loaded stream, as stored and as modified.
    streams: BTreeMap<SpaceId, (Stream, Stream)>,
}

impl<'a, S: OutboxStore> Session<'a, S> {
    /// Starts a session, and migrates older contents. The format of the totals is taken as that of
    /// the whole outbox.
    pub fn begin(store: &'a mut S, settings: &'a Settings, indexes_ids: bool) -> Result<Self> {
        let bytes = store.value(TOTALS)?;
        let totals: Totals =
            bytes.as_deref().map(stored::unseal_state).transpose()?.unwrap_or_default();
        let format = bytes.map_or(stored::FORMAT, |bytes| bytes[0]);
        let stored_totals = (format == stored::FORMAT).then(|| totals.clone());
        let (effects, streams) = Default::default();
        let mut session =
            Self { store, settings, indexes_ids, stored_totals, totals, effects, streams };
        session.migrate(format)?;
        Ok(session)
    }

    pub fn finish(self) -> Result<Effects> {
        if Some(&self.totals) != self.stored_totals.as_ref() {
            self.store.set_value(TOTALS, Some(&stored::seal(&self.totals)?))?;
        }
        for (space, (_, now)) in self.streams.iter().filter(|(_, (stored, now))| stored != now) {
            self.store.set_value(&stream_name(space), Some(&stored::seal(now)?))?;
        }
        Ok(self.effects)
    }

    pub fn stream(&mut self, space: &SpaceId) -> Result<&mut Stream> {
        if !self.streams.contains_key(space) {
            let stored = stream(self.store, space)?;
            self.streams.insert(space.clone(), (stored.clone(), stored));
        }
        Ok(&mut self.streams.get_mut(space).expect("it was just inserted").1)
    }

    pub fn set_handle(&mut self, handle: &RecordId, state: &Handle) -> Result<()> {
        self.store.set_value(&handle_name(handle), Some(&stored::seal(state)?))
    }

    /// Lists a handle under its space, for as long as its name is kept.
    pub fn list_handle(&mut self, space: &SpaceId, handle: &RecordId) -> Result<()> {
        self.store.set_listed(
            &List::new(HANDLES, [space.as_str(), handle.as_str()]).0,
            WriteId(1),
            true,
        )
    }

    pub fn move_handles(&mut self, from: &SpaceId, to: &SpaceId) -> Result<()> {
        let [List(old_prefix), List(new_prefix)] =
            [from, to].map(|space| List::new(HANDLES, [space.as_str()]));
        while let Some(name) = self
            .store
            .next_list(&old_prefix)?
            .filter(|name| name.starts_with(&old_prefix) && from != to)
        {
            self.store.set_listed(&name, WriteId(1), false)?;
            self.store.set_listed(
                &[&new_prefix, &name[old_prefix.len()..]].concat(),
                WriteId(1),
                true,
            )?;
        }
        Ok(())
    }

    pub fn drop_handles(&mut self, space: &SpaceId) -> Result<()> {
        let List(prefix) = List::new(HANDLES, [space.as_str()]);
        while let Some(name) =
            self.store.next_list(&prefix)?.filter(|name| name.starts_with(&prefix))
        {
            self.store.set_listed(&name, WriteId(1), false)?;
            self.store.set_value(&[HANDLE, &name[prefix.len()..name.len() - 1]].concat(), None)?;
        }
        Ok(())
    }

    pub fn list(&self, list: &List, span: Span) -> Result<Vec<WriteId>> {
        self.store.list(&list.0, span)
    }

    /// The spaces that have writes waiting.
    pub fn list_spaces(&self) -> Result<Vec<SpaceId>> {
        list_spaces(self.store)
    }

    /// Loads an entry. A corrupt one is made undelivered, without failing the transaction.
    pub fn load(&mut self, write: WriteId) -> Result<Option<Entry>> {
        let bytes = self.store.entry(write)?;
        if let Some(mut entry) = bytes.as_ref().and_then(|bytes| stored::decode(write, bytes)) {
            self.stream(&entry.space)?.describe(&mut entry);
            return Ok(Some(entry));
        }
        bytes.map(|bytes| self.set_aside(write, bytes)).transpose()
    }

    /// Loads an entry if it is waiting or held back. A listed but missing entry is treated as
    /// corrupt.
    pub fn load_pending(&mut self, write: WriteId) -> Result<Option<Entry>> {
        let entry = match self.load(write)? {
            Some(entry) => entry,
            None => self.set_aside(write, Vec::new())?,
        };
        Ok(entry.undelivered().is_none().then_some(entry))
    }

    fn set_aside(&mut self, write: WriteId, remains: Vec<u8>) -> Result<Entry> {
        let lists = self.store.lists_of(write)?;
        let entry = damaged(write, remains, &lists);
        for list in lists.into_iter().map(List) {
            self.effects.changed.extend(list.as_record());
            self.set_listed(&list, write, false)?;
        }
        self.stream(&entry.space)?.out.retain(|out| out.write != write.0);
        self.replace(None, Some(&entry))?;
        self.effects.raise(&entry, EventKind::Undelivered(Cause::Damaged.code()));
        Ok(entry)
    }

    /// Replaces `old` with `new` under the same id, and updates the lists and counts. `None` for
    /// `old` inserts, and `None` for `new` deletes.
    pub fn replace(&mut self, old: Option<&Entry>, new: Option<&Entry>) -> Result<()> {
        let Some(write) = new.or(old).map(|entry| entry.write) else { return Ok(()) };
        let [before, after] = [old, new]
            .map(|entry| entry.map_or_else(BTreeSet::new, |entry| entry.lists(self.indexes_ids)));
        for list in before.symmetric_difference(&after) {
            self.set_listed(list, write, after.contains(list))?;
        }
        self.store.set_entry(write, new.map(stored::encode).transpose()?.as_deref())
    }

    /// Applies `change` to an entry and stores it. An entry that is no longer waiting loses its
    /// position.
    pub fn update(&mut self, old: &Entry, change: impl FnOnce(&mut Entry)) -> Result<Entry> {
        let mut new = old.clone();
        change(&mut new);
        if new.standing != EntryState::Waiting && new.position.take().is_some() {
            self.withdraw(old)?;
        }
        self.replace(Some(old), Some(&new))?;
        Ok(new)
    }

    pub fn remove(&mut self, entry: &Entry) -> Result<()> {
        self.withdraw(entry)?;
        self.replace(Some(entry), None)
    }

    fn withdraw(&mut self, entry: &Entry) -> Result<()> {
        let stream = self.stream(&entry.space)?;
        stream.find(entry.write).map(|index| stream.out.remove(index));
        Ok(())
    }

    /// Releases the positions of the dispatched writes from index `from` on.
    pub fn return_to_queue(&mut self, space: &SpaceId, from: usize) -> Result<()> {
        while let Some(out) = self.stream(space)?.out.iter().skip(from).next_back().copied() {
            if let Some(entry) = self.load_pending(WriteId(out.write))? {
                // Persist the attempt counts from the stream in the entry.
                self.update(&entry, |_| {})?;
            }
            self.stream(space)?.out.pop_back_if(|last| last.write == out.write);
        }
        Ok(())
    }

    fn set_listed(&mut self, list: &List, write: WriteId, listed: bool) -> Result<()> {
        let count = match list.kind() {
            Some(QUEUE) => &mut self.totals.waiting,
            Some(HELD_BACK) => &mut self.totals.held_back,
            Some(ASSERTIONS) => &mut self.totals.assertions,
            Some(UNDELIVERED) => &mut self.totals.undelivered,
            Some(DISPLACED) => &mut self.totals.displaced_listed,
            Some(BLOCKING) => &mut self.totals.blocking,
            _ => &mut 0,
        };
        *count = count.saturating_add_signed(if listed { 1 } else { -1 });
        self.store.set_listed(&list.0, write, listed)?;
        if !listed && list.is_of_undelivered_to_record() {
            self.drop_unneeded_field_writes(list)?;
        }
        Ok(())
    }
}
