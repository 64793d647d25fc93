//! The storage encoding. Released formats are frozen: any change needs a new format number.
//!
//! Each value is a format number, a postcard body, and a checksum of both. Format 2 appends
//! `requeued_from` to a format 1 entry, and encodes the counters identically.

use std::collections::VecDeque;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sync_core::{
    Order, Position, RecordId, RecordKey, RecordType, SpaceId, Timestamp, codec, digest,
};

use crate::{
    AssertionKind, Cause, Entry, EntryState, Moment, OutboxError, Result, Undelivered, WriteId,
};

pub(crate) const FORMAT: u8 = 2;

pub(crate) fn seal(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(value, vec![FORMAT])
        .map_err(|error| OutboxError::Storage(error.into()))?;
    bytes.extend(digest::<8>(&bytes));
    Ok(bytes)
}

/// Returns the decoded value and any bytes that a later format appended, or `None` if the checksum,
/// format number or body is invalid.
fn unseal<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<(T, &'a [u8])> {
    let (sealed, checksum) = bytes.split_last_chunk::<8>()?;
    let (format, body) = sealed.split_first()?;
    if !(1..=FORMAT).contains(format) || digest(sealed) != *checksum {
        return None;
    }
    postcard::take_from_bytes(body).ok()
}

pub(crate) fn unseal_state<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    unseal(bytes)
        .map(|(value, _)| value)
        .ok_or_else(|| OutboxError::Storage("its counters are corrupt".into()))
}

/// The counters and clock state of the whole outbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub last_write: u64,
    pub last_order: Order,
    pub waiting: u64,
    pub held_back: u64,
    pub assertions: u64,
    pub undelivered: u64,
    pub displaced_listed: u64,
    pub displaced_ever: u64,
    /// The number of members of all blocking lists. While it is 0, lookups in those lists are
    /// skipped.
    pub blocking: u64,
    /// The last observed moment: the wall-clock time and the server's time.
    pub last_moment: (Timestamp, Option<Timestamp>),
    /// The wall clock has jumped backwards since the writes up to this id were queued.
    pub wall_broken_through: u64,
}

/// The state of one space's stream: the sequence of positions that this device's mutations occupy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stream {
    /// The last position known to be used.
    pub used: Position,
    /// The highest position dispatched.
    pub highest: Position,
    /// The position at which numbering last resumed. Earlier ones may have been used by a clone of
    /// this device.
    pub own_from: Position,
    /// Why the last attempt failed.
    pub last_error: Option<String>,
    /// The dispatched writes, in position order. Listing them here instead of marking each entry
    /// lets the outbox dispatch a batch by writing one row.
    pub out: VecDeque<Out>,
}

/// A dispatched write. Its counts override those stored in its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Out {
    pub write: u64,
    pub position: Position,
    pub attempts: u32,
    pub unanswered: u32,
    /// Whether its last attempt has yet to be reported.
    pub open: bool,
}

/// The state of a handle: a temporary id for a record whose id the server assigns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Handle {
    /// The write with this id creates the record, or did until it was dismissed.
    CreatedBy(u64),
    Named(RecordId),
}

#[derive(Serialize, Deserialize)]
enum StoredCause {
    Refused(Vec<u8>),
    Abandoned(String),
    IdentityReused,
    ReceiptPruned,
    Damaged,
    Displaced,
    ParentAbandoned,
    ParentUnknown,
    ServerRestored,
}

#[derive(Serialize, Deserialize)]
enum StoredEntryState {
    Waiting,
    HeldBack,
    Undelivered { cause: StoredCause, may_have_landed: bool, superseded: bool },
}

#[derive(Serialize, Deserialize)]
struct StoredEntry<'a> {
    write: u64,
    space: SpaceId,
    #[serde(serialize_with = "as_bytes")]
    mutations: &'a [u8],
    assertion: Option<AssertionKind>,
    standing: StoredEntryState,
    queued: (Timestamp, Option<Timestamp>),
    attempts: u32,
    unanswered: u32,
    last_error: Option<&'a str>,
    handles: Vec<RecordId>,
    references: Vec<(RecordType, RecordId)>,
    #[serde(serialize_with = "as_bytes")]
    remains: &'a [u8],
}

/// Serializes `bytes` in one copy. The encoding is identical to that of a sequence.
fn as_bytes<S: serde::Serializer>(bytes: &[u8], to: S) -> std::result::Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

pub(crate) fn encode(entry: &Entry) -> Result<Vec<u8>> {
    let standing = match &entry.standing {
        EntryState::Waiting => StoredEntryState::Waiting,
        EntryState::HeldBack => StoredEntryState::HeldBack,
        EntryState::Undelivered(it) => StoredEntryState::Undelivered {
            cause: match &it.cause {
                Cause::Refused(refusal) => StoredCause::Refused(codec::encode_refusal(refusal)?),
                Cause::Abandoned(why) => StoredCause::Abandoned(why.clone()),
                Cause::IdentityReused => StoredCause::IdentityReused,
                Cause::ReceiptPruned => StoredCause::ReceiptPruned,
                Cause::Damaged => StoredCause::Damaged,
                Cause::Displaced => StoredCause::Displaced,
                Cause::ParentAbandoned => StoredCause::ParentAbandoned,
                Cause::ParentUnknown => StoredCause::ParentUnknown,
                Cause::ServerRestored => StoredCause::ServerRestored,
            },
            may_have_landed: it.may_have_landed,
            superseded: it.superseded,
        },
    };
    let stored = StoredEntry {
        write: entry.write.0,
        space: entry.space.clone(),
        mutations: &codec::encode_mutations(&entry.mutations)?,
        assertion: entry.assertion.clone(),
        standing,
        queued: (entry.queued.wall, entry.queued.server),
        attempts: entry.attempts,
        unanswered: entry.unanswered,
        last_error: entry.last_error.as_deref(),
        handles: entry.handles.clone(),
        references: entry.references.iter().cloned().map(|key| (key.record_type, key.id)).collect(),
        remains: &entry.remains,
    };
    seal(&(stored, entry.requeued_from.map(|write| write.0)))
}

/// Decodes an entry. Returns `None` if `bytes` is corrupt or belongs to a write other than `write`.
pub(crate) fn decode(write: WriteId, bytes: &[u8]) -> Option<Entry> {
    let (it, appended) =
        unseal::<StoredEntry>(bytes).filter(|(entry, _)| entry.write == write.0)?;
    let requeued_from: Option<u64> =
        if appended.is_empty() { None } else { postcard::from_bytes(appended).ok()? };
    let standing = match it.standing {
        StoredEntryState::Waiting => EntryState::Waiting,
        StoredEntryState::HeldBack => EntryState::HeldBack,
        StoredEntryState::Undelivered { cause, may_have_landed, superseded } => {
            let cause = match cause {
                StoredCause::Refused(refusal) => {
                    Cause::Refused(codec::decode_refusal(&refusal).ok()?)
                }
                StoredCause::Abandoned(why) => Cause::Abandoned(why),
                StoredCause::IdentityReused => Cause::IdentityReused,
                StoredCause::ReceiptPruned => Cause::ReceiptPruned,
                StoredCause::Damaged => Cause::Damaged,
                StoredCause::Displaced => Cause::Displaced,
                StoredCause::ParentAbandoned => Cause::ParentAbandoned,
                StoredCause::ParentUnknown => Cause::ParentUnknown,
                StoredCause::ServerRestored => Cause::ServerRestored,
            };
            EntryState::Undelivered(Undelivered { cause, may_have_landed, superseded })
        }
    };
    Some(Entry {
        write,
        space: it.space,
        mutations: codec::decode_mutations(it.mutations).ok()?,
        assertion: it.assertion,
        standing,
        queued: Moment { wall: it.queued.0, server: it.queued.1 },
        attempts: it.attempts,
        unanswered: it.unanswered,
        last_error: it.last_error.map(Into::into),
        position: None,
        requeued_from: requeued_from.map(WriteId),
        handles: it.handles,
        references: it
            .references
            .into_iter()
            .map(|(record_type, id)| RecordKey { record_type, id })
            .collect(),
        remains: it.remains.to_vec(),
    })
}
