//! Secondary indexes over the entries, stored as named lists of write ids.
//!
//! The outbox must find writes by space, state or record without scanning every entry. Each such
//! query has a list. `Entry::lists` derives an entry's memberships from the entry alone, and each
//! update stores the difference between the old and the new set, so the lists always match the
//! entries.

use std::collections::BTreeSet;

use sync_core::{MutationId, RecordId, RecordKey, SpaceId};

use crate::{AssertionKind, Cause, Entry, EntryState};

/// The name of a list of writes: one byte for its kind, then NUL-terminated identifiers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct List(pub Vec<u8>);

/// A space's waiting writes.
pub(crate) const QUEUE: u8 = b'q';
pub(crate) const HELD_BACK: u8 = b'h';
pub(crate) const UNDELIVERED: u8 = b'u';
pub(crate) const DISPLACED: u8 = b'd';
/// A marker, not a list of writes: its name records that a handle belongs to a space.
pub(crate) const HANDLES: u8 = b'n';
/// All pending assertions.
pub(crate) const ASSERTIONS: u8 = b'a';
/// The pending and undelivered assertions of one target and kind.
const SAME_ASSERTION: u8 = b's';
/// The pending writes to a record.
const TO_RECORD: u8 = b'k';
/// The pending writes that refer to a record.
const REFERRING: u8 = b'r';
/// The undelivered writes to a record.
const UNDELIVERED_TO_RECORD: u8 = b'v';
/// The write that has a mutation id.
const MUTATION_ID: u8 = b'm';
/// A prefix for the name of a list of pending writes. The prefixed list contains the entries that
/// block later members of the unprefixed list.
pub(crate) const BLOCKING: u8 = b'b';

impl List {
    pub fn new<'a>(kind: u8, parts: impl IntoIterator<Item = &'a str>) -> Self {
        let parts = parts.into_iter().flat_map(|part| part.bytes().chain([0]));
        Self([kind].into_iter().chain(parts).collect())
    }

    pub fn all(kind: u8) -> Self {
        Self(vec![kind])
    }

    pub fn queue(space: &SpaceId) -> Self {
        Self::new(QUEUE, [space.as_str()])
    }

    pub fn to_record(space: &SpaceId, key: &RecordKey) -> Self {
        Self::new(TO_RECORD, [space.as_str(), key.record_type.as_str(), key.id.as_str()])
    }

    pub fn undelivered_to_record(space: &SpaceId, key: &RecordKey) -> Self {
        Self::new(
            UNDELIVERED_TO_RECORD,
            [space.as_str(), key.record_type.as_str(), key.id.as_str()],
        )
    }

    pub fn with_mutation_id(space: &SpaceId, id: &MutationId) -> Self {
        Self::new(MUTATION_ID, [space.as_str(), id.as_str()])
    }

    pub fn is_of_undelivered_to_record(&self) -> bool {
        self.kind() == Some(UNDELIVERED_TO_RECORD)
    }

    /// The list of pending writes that refer to `key`. An id is scoped to its space and type,
    /// whereas a handle is unique on the device.
    pub fn referring(space: &SpaceId, key: &RecordKey) -> Self {
        match key.id.is_handle() {
            true => Self::using(&key.id),
            false => {
                Self::new(REFERRING, [space.as_str(), key.record_type.as_str(), key.id.as_str()])
            }
        }
    }

    pub fn using(handle: &RecordId) -> Self {
        Self::new(REFERRING, [handle.as_str()])
    }

    pub fn same_assertion(space: &SpaceId, key: &RecordKey, kind: &AssertionKind) -> Self {
        let parts = [space.as_str(), key.record_type.as_str(), key.id.as_str(), kind.as_str()];
        Self::new(SAME_ASSERTION, parts)
    }

    pub fn blocking(&self) -> Self {
        Self([&[BLOCKING], &self.0[..]].concat())
    }

    pub fn kind(&self) -> Option<u8> {
        self.0.first().copied()
    }

    fn parts(&self) -> Option<std::str::Split<'_, char>> {
        Some(std::str::from_utf8(self.0.get(1..)?).ok()?.split('\0'))
    }

    /// Returns the space, if this list is a space's queue.
    pub fn as_queue(&self) -> Option<SpaceId> {
        self.parts().filter(|_| self.kind() == Some(QUEUE))?.next()?.parse().ok()
    }

    /// Returns the record, if this is the list of a record's pending writes.
    pub fn as_record(&self) -> Option<(SpaceId, RecordKey)> {
        let mut parts = self.parts().filter(|_| self.kind() == Some(TO_RECORD))?;
        Some((parts.next()?.parse().ok()?, RecordKey::new(parts.next()?, parts.next()?).ok()?))
    }
}

impl Entry {
    /// Returns the lists of the records that the entry writes or refers to.
    pub(crate) fn needs(&self) -> impl Iterator<Item = List> {
        let written = self.keys().map(|key| List::to_record(&self.space, key));
        let referred = self.references.iter().map(|key| List::referring(&self.space, key));
        written.chain(referred).chain(self.handles.iter().map(List::using))
    }

    /// Returns the lists whose later members are blocked while this entry is held back or
    /// undelivered.
    pub(crate) fn holds_back(&self) -> Vec<List> {
        let of_create =
            |key| [List::to_record(&self.space, key), List::referring(&self.space, key)];
        match self.undelivered() {
            // If a create with an app-chosen id may have been applied, later writes proceed and the
            // server decides each one. Writes that use a handle cannot be sent without its id.
            Some(it) => {
                let creates =
                    self.creates().filter(|key| key.id.is_handle() || !it.may_have_landed);
                creates.flat_map(of_create).collect()
            }
            // Later writes to the same records must wait, or this one would overwrite them when it
            // is released.
            None => {
                let written = self.keys().map(|key| List::to_record(&self.space, key));
                written.chain(self.creates().flat_map(of_create)).collect()
            }
        }
    }

    pub(crate) fn lists(&self, indexes_ids: bool) -> BTreeSet<List> {
        let mut lists = BTreeSet::new();
        if indexes_ids {
            lists.extend(
                self.mutations
                    .iter()
                    .map(|mutation| List::with_mutation_id(&self.space, &mutation.id)),
            );
        }
        lists.insert(match &self.standing {
            EntryState::Waiting => List::queue(&self.space),
            EntryState::HeldBack => List::all(HELD_BACK),
            EntryState::Undelivered(_) => List::all(UNDELIVERED),
        });
        match self.undelivered() {
            Some(undelivered) => {
                lists.extend((undelivered.cause == Cause::Displaced).then(|| List::all(DISPLACED)));
                lists.extend(self.keys().map(|key| List::undelivered_to_record(&self.space, key)));
            }
            None => lists
                .extend(self.needs().chain(self.assertion.as_ref().map(|_| List::all(ASSERTIONS)))),
        }
        if self.standing != EntryState::Waiting {
            lists.extend(self.holds_back().iter().map(List::blocking));
        }
        if let (Some(kind), Some(key)) = (&self.assertion, self.keys().next()) {
            lists.insert(List::same_assertion(&self.space, key, kind));
        }
        lists
    }
}
