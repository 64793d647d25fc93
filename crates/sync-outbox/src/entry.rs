//! Outbox entries: a queued write, its state and its delivery history.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use sync_core::{
    FieldName, Kind, Mutation, Position, Printable, RecordId, RecordKey, Refusal, SpaceId,
};

use crate::Moment;

/// Identifies a write on its device. Ids increase, and define the order of the queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WriteId(pub u64);

impl fmt::Display for WriteId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for WriteId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

/// Which of a target's states an assertion is about, such as `position` or `watched`.
pub type AssertionKind = FieldName;

/// Why a write is undelivered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The server rejected the write.
    Refused(Refusal),
    /// The app or its transport abandoned the write, for the given reason.
    Abandoned(String),
    /// The server has a receipt for different content under the same mutation id.
    IdentityReused,
    /// The server has pruned its receipts, and cannot tell whether it processed the write.
    ReceiptPruned,
    /// The stored entry is corrupt.
    Damaged,
    /// The assertion was evicted from a full queue by newer assertions.
    Displaced,
    /// The write depends on a record whose create was dismissed.
    ParentAbandoned,
    /// The write depends on a record whose create has an unknown outcome: the server may have
    /// applied it.
    ParentUnknown,
    /// The write contains this device's values for a record, which the server lost when it was
    /// restored from a backup.
    ServerRestored,
}

impl Cause {
    /// Returns a stable, machine-readable code. For a rejection, it is the server's reason.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Refused(refusal) => refusal.reason.into(),
            Self::Abandoned(_) => "abandoned",
            Self::IdentityReused => "identity_reused",
            Self::ReceiptPruned => "receipt_pruned",
            Self::Damaged => "damaged",
            Self::Displaced => "displaced",
            Self::ParentAbandoned => "parent_abandoned",
            Self::ParentUnknown => "parent_unknown",
            Self::ServerRestored => "server_restored",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Refused(refusal) => return refusal.fmt(f),
            Self::Abandoned(why) => return Printable(why).fmt(f),
            Self::IdentityReused => "the server knows its id with other content",
            Self::ReceiptPruned => "the server no longer knows whether it has applied it",
            Self::Damaged => "its stored form is corrupt",
            Self::Displaced => "newer assertions pushed it out of a full queue",
            Self::ParentAbandoned => "it needs a record whose create was dismissed",
            Self::ParentUnknown => {
                "it needs a record whose create may or may not have been applied"
            }
            Self::ServerRestored => {
                "the server was restored from a backup that lacks this; requeue it to write it back"
            }
        })
    }
}

/// The details of a write that will not be sent unless the app requeues it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Undelivered {
    /// Why the write is undelivered.
    pub cause: Cause,
    /// Whether the server may nevertheless have applied the write.
    pub may_have_landed: bool,
    /// Whether it is an assertion, and a newer one has been made on the same target and kind.
    pub superseded: bool,
}

/// The state of an entry. Waiting and held-back entries are together called pending.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryState {
    /// The write is sent in queue order. It keeps this state while it is in flight.
    Waiting,
    /// The write depends, directly or through other writes, on an undelivered create. It is blocked
    /// until the app resolves that create.
    HeldBack,
    /// The write is kept until the app requeues or dismisses it.
    Undelivered(Undelivered),
}

/// A write (one mutation or an atomic group) and its delivery state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The write's id, which is also its sort key in the queue.
    pub write: WriteId,
    /// The space that the write belongs to.
    pub space: SpaceId,
    /// The write's mutations. Empty if the entry is corrupt.
    pub mutations: Vec<Mutation>,
    /// The assertion kind, or `None` for an ordinary write.
    pub assertion: Option<AssertionKind>,
    /// The entry's state.
    pub standing: EntryState,
    /// When the write, or the assertion that it replaced, was queued.
    pub queued: Moment,
    /// How many times the write was dispatched.
    pub attempts: u32,
    /// How many attempts have no response. The server may have applied any of them.
    pub unanswered: u32,
    /// Why the last attempt failed.
    pub last_error: Option<String>,
    /// The stream position of the first mutation, while the write is dispatched.
    pub position: Option<Position>,
    /// The write's original id, if it has since been requeued or become undelivered.
    pub(crate) requeued_from: Option<WriteId>,
    /// The handles that the write uses and that have no server-assigned id yet, except those that
    /// it creates itself.
    pub(crate) handles: Vec<RecordId>,
    /// The records that its declared references point to.
    pub(crate) references: Vec<RecordKey>,
    /// The raw bytes of a corrupt entry, kept for manual recovery.
    pub remains: Vec<u8>,
}

impl Entry {
    pub(crate) fn new(space: SpaceId, mutations: Vec<Mutation>, queued: Moment) -> Self {
        Self {
            write: WriteId::default(),
            space,
            mutations,
            assertion: None,
            standing: EntryState::Waiting,
            queued,
            attempts: 0,
            unanswered: 0,
            last_error: None,
            position: None,
            requeued_from: None,
            handles: Vec::new(),
            references: Vec::new(),
            remains: Vec::new(),
        }
    }

    /// Returns the details if the entry is undelivered.
    pub fn undelivered(&self) -> Option<&Undelivered> {
        if let EntryState::Undelivered(it) = &self.standing { Some(it) } else { None }
    }

    /// Returns the id that the write was first queued under, which orders writes by when the user
    /// made them. A write that repeats lost or withdrawn values gets id 0, so it is older than any
    /// other.
    pub(crate) fn get_original_id(&self) -> WriteId {
        let is_write_back =
            self.undelivered().is_some_and(|why| why.cause == Cause::ServerRestored);
        match is_write_back || self.is_withdrawal() {
            true => WriteId::default(),
            false => self.requeued_from.unwrap_or(self.write),
        }
    }

    /// Whether any of the mutations withdraws candidates from a conflict.
    pub fn is_withdrawal(&self) -> bool {
        self.mutations.iter().any(|mutation| matches!(mutation.change.kind, Kind::Withdraw(_)))
    }

    /// Returns the record key of each mutation.
    pub fn keys(&self) -> impl Iterator<Item = &RecordKey> {
        self.mutations.iter().map(|mutation| &mutation.change.key)
    }

    pub(crate) fn creates(&self) -> impl Iterator<Item = &RecordKey> {
        let changes = self.mutations.iter().map(|mutation| &mutation.change);
        changes.filter(|change| change.kind == Kind::Create).map(|change| &change.key)
    }

    /// Returns an upper bound on the write's size as JSON, in bytes. Escaping can expand one byte
    /// of a name to six.
    pub(crate) fn wire_size(&self) -> usize {
        let size = |Mutation { change, unseen_fields, unchanged_fields, .. }: &Mutation| {
            let listed = || unseen_fields.iter().chain(unchanged_fields).map(FieldName::as_str);
            let fields = change
                .operations
                .keys()
                .chain(change.expected_fields.keys())
                .map(FieldName::as_str);
            let key = [change.key.record_type.as_str(), change.key.id.as_str()];
            let count_escapes = |name: &str| {
                name.bytes().filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\')).count()
            };
            let escape_count: usize = fields.chain(listed()).chain(key).map(count_escapes).sum();
            let item_count = change.operations.len()
                + change.expected_fields.len()
                + change.kind.get_closed_ids().len();
            change.size()
                + listed().chain(key).map(|name| name.len() + 3).sum::<usize>()
                + 5 * escape_count
                + 24 * item_count
                + 400
        };
        self.mutations.iter().map(size).sum()
    }
}
