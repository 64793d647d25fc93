//! The effects of an outbox call. The caller applies and publishes them after its transaction
//! commits.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use sync_core::{Receipt, RecordKey, SpaceId};

use crate::{Entry, WriteId};

/// An opaque stand-in for a record key in events and logs. It is a short digest with a per-process
/// salt, so it only shows whether two events of one process concern the same record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Correlator(u32);

impl Correlator {
    /// Returns the correlator of the record `key` in `space`.
    pub fn of(space: &SpaceId, key: &RecordKey) -> Self {
        static SALT: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(SALT.hash_one((space, key)) as u32)
    }
}

impl fmt::Display for Correlator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl fmt::Debug for Correlator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A change in a write's state. It contains no record id and no field value, so it is safe to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The write.
    pub write: WriteId,
    /// The correlator of the write's first record, or `None` if the entry is corrupt.
    pub target: Option<Correlator>,
    /// What happened.
    pub kind: EventKind,
}

/// What can happen to a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The server acknowledged the write.
    Delivered,
    /// The write became undelivered, with this [cause code](crate::Cause::code).
    Undelivered(&'static str),
    /// The assertion was evicted from a full queue, and is listed as undelivered.
    Displaced,
    /// The write is blocked until the app resolves an undelivered create.
    HeldBack,
    /// The write moved to the back of the queue, under this new id.
    Requeued(WriteId),
    /// The write was permanently removed.
    Dismissed,
}

/// A write that the server acknowledged and that was removed from the outbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivered {
    /// The write.
    pub entry: Entry,
    /// The server's receipts. Empty if the server issues none.
    pub receipts: Vec<Receipt>,
}

/// The effects of one outbox call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// The events, in the order in which they occurred.
    pub events: Vec<Event>,
    /// The writes that were acknowledged.
    pub delivered: Vec<Delivered>,
    /// The records whose pending writes changed, other than by a delivery or by appending a write.
    /// A caller that overlays pending writes on records must recompute these.
    pub changed: Vec<(SpaceId, RecordKey)>,
}

impl Effects {
    /// How many assertions were displaced.
    pub fn displaced(&self) -> u64 {
        self.events.iter().filter(|event| event.kind == EventKind::Displaced).count() as u64
    }

    pub(crate) fn raise(&mut self, entry: &Entry, kind: EventKind) {
        let target = entry.keys().next().map(|key| Correlator::of(&entry.space, key));
        self.events.push(Event { write: entry.write, target, kind });
    }

    pub(crate) fn touch(&mut self, entry: &Entry) {
        self.changed.extend(entry.keys().map(|key| (entry.space.clone(), key.clone())));
    }
}
