//! The interface between the engine and a database. A store only persists data; the engine makes
//! every decision.
//!
//! A write transaction is one [`Store::begin`], one or two [`Transaction::load`] calls and one
//! [`Transaction::commit`], regardless of how many mutations it contains.

use std::collections::BTreeMap;
use std::future::Future;

use crate::codec::CodecError;
use crate::{
    Built, ClosedConflict, Commit, Epoch, FieldIndex, IndexEntry, Lineage, Mark, MutationId, Order,
    Position, RecordKey, RecordType, Refusal, Sequence, SpaceId, StoredCommit, StoredRecord,
    StreamId, Timestamp, ValueHash, Version,
};

/// The error of a database or driver.
pub type Source = Box<dyn std::error::Error + Send + Sync>;

/// Why a store operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// A deadlock, a timeout or a lost connection. The write may or may not have been stored, so
    /// retry with the same mutation.
    #[error("the database is busy or out of reach, so try again: {0}")]
    Transient(Source),
    /// A payload cannot be encoded or decoded.
    #[error(transparent)]
    Codec(#[from] CodecError),
    /// The payload of a specific row cannot be decoded.
    #[error("{row}: {error}")]
    Unreadable {
        /// A description of the row.
        row: String,
        /// The decoding error.
        error: CodecError,
    },
    /// The tables were created by a newer release.
    #[error("the database has schema {found}, and this release knows only up to {supported}")]
    NewerSchema {
        /// The database's schema version.
        found: u32,
        /// The highest schema version that this release supports.
        supported: u32,
    },
    /// The stored data is corrupt: it violates an invariant.
    #[error("the database is corrupt: {0}")]
    Damaged(Source),
    /// Any other failure. Retrying will not help.
    #[error("the database failed: {0}")]
    Failed(Source),
}

/// The result type of store operations.
pub type Result<T> = std::result::Result<T, StoreError>;

/// The current state of a space. A space that was never written has the default value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// The newest commit.
    pub mark: Mark,
    /// The newest pruned commit. The log contains only the commits after it.
    pub horizon: Mark,
    /// The engine runs that made the commits. Marks older than `horizon` are verified against it.
    pub lineage: Lineage,
    /// The current epoch. A cursor from another epoch is reset.
    pub epoch: Epoch,
    /// The key that authenticates cursors, generated at the first write. It is never sent to a
    /// device.
    pub secret: u128,
    /// Up to this commit, records were stored in a format that did not record the sequence of each
    /// field's last change.
    pub unsequenced_through: Sequence,
    /// The field indexes, and the build progress of each.
    pub indexes: BTreeMap<FieldIndex, Built>,
}

/// The current state of a stream. A stream that never pushed has the default value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamState {
    /// The last position used.
    pub position: Position,
    /// The highest position whose receipt is pruned.
    pub pruned: Position,
    /// The highest order whose receipt is pruned.
    pub pruned_order: Order,
    /// The time at which the stream last used a position.
    pub last_push: Timestamp,
}

/// Digests of the ids of a stream's most recently pruned writes that had no [`Order`], oldest
/// first.
///
/// Such a write can be resent under another position, and only its id identifies it as a duplicate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PrunedIds(pub(crate) Vec<[u8; 8]>);

impl PrunedIds {
    const MAX_COUNT: usize = 10_000;

    pub(crate) fn digest_id(id: &MutationId) -> [u8; 8] {
        crate::digest(id.as_str().as_bytes())
    }

    pub(crate) fn append(&mut self, newer: Self) {
        self.0.extend(newer.0);
        self.0.drain(..self.0.len().saturating_sub(Self::MAX_COUNT));
    }
}

/// The access mode of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The transaction reads a consistent snapshot of the space.
    Read,
    /// The transaction acquires the space's lock before it reads anything.
    Write,
}

/// A request to load rows by key. No key is listed twice.
#[derive(Clone, Debug, Default)]
pub struct LoadRequest {
    /// Streams.
    pub streams: Vec<StreamId>,
    /// The streams whose [`PrunedIds`] are needed.
    pub pruned_ids: Vec<StreamId>,
    /// Records, live or deleted.
    pub records: Vec<RecordKey>,
    /// Log entries by sequence.
    pub commits: Vec<Sequence>,
    /// Log entries by stream and mutation id.
    pub receipts: Vec<(StreamId, MutationId)>,
    /// Log entries by record and [`StoredCommit::history_version`].
    pub history: Vec<(RecordKey, Version)>,
    /// Entries of the field index.
    pub indexed: Vec<IndexEntry>,
    /// A limit on the bytes of records and log entries to load. The store stops soon after it
    /// reaches the limit, and sets [`Loaded::over_budget`].
    pub budget: Option<usize>,
}

/// The rows that were found for a [`LoadRequest`] request, in any order.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    /// Streams.
    pub streams: Vec<(StreamId, StreamState)>,
    /// The pruned ids of the streams that have any.
    pub pruned_ids: Vec<(StreamId, PrunedIds)>,
    /// Records.
    pub records: Vec<StoredRecord>,
    /// Log entries.
    pub entries: Vec<StoredCommit>,
    /// Entries of the field index.
    pub indexed: Vec<IndexEntry>,
    /// Whether loading stopped at the byte budget, so that existing rows may be missing.
    pub over_budget: bool,
}

/// Limits on how much of a range to read. The first item is always read, regardless of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The maximum number of items.
    pub items: usize,
    /// Reading stops once the total size of the items reaches this many bytes.
    pub bytes: usize,
}

impl Budget {
    /// Collects from `items` until a limit is reached. `weight` returns an item's size in bytes.
    pub fn take<T, E>(
        self,
        mut items: impl Iterator<Item = std::result::Result<T, E>>,
        weight: impl Fn(&T) -> usize,
    ) -> std::result::Result<Chunk<T>, E> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while taken.is_empty() || (taken.len() < self.items && bytes < self.bytes) {
            let Some(item) = items.next().transpose()? else {
                return Ok(Chunk { items: taken, more: false });
            };
            bytes += weight(&item);
            taken.push(item);
        }
        Ok(Chunk { items: taken, more: true })
    }
}

/// A prefix of a range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk<T> {
    /// The items, in order.
    pub items: Vec<T>,
    /// Whether the range may continue after the last item.
    pub more: bool,
}

/// A request for a range of records, in key order.
#[derive(Clone, Debug)]
pub struct Scan {
    /// Only records of this type.
    pub record_type: Option<RecordType>,
    /// Only records after this key. If `record_type` is set, the key has that type.
    pub after: Option<RecordKey>,
    /// Whether to include deleted records.
    pub tombstones: bool,
    /// How much to read.
    pub budget: Budget,
}

/// A request for ranges of the field index: one range for each hash, in record key order.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The hashes to look up.
    pub hashes: Vec<ValueHash>,
    /// Only records of this type.
    pub record_type: Option<RecordType>,
    /// Only records after this key. If `record_type` is set, the key has that type.
    pub after: Option<RecordKey>,
    /// The maximum number of keys for each hash.
    pub limit: usize,
}

/// The host's rejection of a commit that was about to be stored. See [`Transaction::review`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Veto {
    /// The sequence of the rejected commit.
    pub sequence: Sequence,
    /// The rejection to return to the writer.
    pub refusal: Refusal,
}

/// A range of the log.
#[derive(Clone, Debug)]
pub struct LogRange {
    /// The exclusive start of the range.
    pub after: Sequence,
    /// The inclusive end of the range.
    pub through: Sequence,
    /// A hint: the store may omit commits on records of other types.
    pub record_type: Option<RecordType>,
    /// How much to read.
    pub budget: Budget,
}

/// Everything that one transaction writes. The store must apply it atomically.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChangeSet {
    /// The space's new head. If its horizon has advanced, the store deletes the log entries up to
    /// the horizon.
    pub head: Head,
    /// Streams to insert or replace.
    pub streams: Vec<(StreamId, StreamState)>,
    /// Pruned ids to insert or replace.
    pub pruned_ids: Vec<(StreamId, PrunedIds)>,
    /// Records to insert or replace.
    pub records: Vec<StoredRecord>,
    /// How many of the leading `records` are known to be new. A store may insert those faster.
    pub new_records: usize,
    /// Log entries to append.
    pub log: Vec<StoredCommit>,
    /// Closed conflicts to insert.
    pub closed: Vec<ClosedConflict>,
    /// For each of these records, the store deletes the closed conflicts up to the given version.
    pub pruned_conflicts: Vec<(RecordKey, Version)>,
    /// Entries to add to the field index. Some may exist already.
    pub indexed: Vec<IndexEntry>,
    /// Entries to remove from the field index. Some may not exist.
    pub unindexed: Vec<IndexEntry>,
}

/// A database of spaces.
pub trait Store: Send + Sync + 'static {
    /// The store's transaction type.
    type Transaction: Transaction;

    /// Opens a transaction on one space, which need not exist yet.
    fn begin(
        &self,
        space: &SpaceId,
        access: Access,
    ) -> impl Future<Output = Result<Self::Transaction>> + Send;

    /// Lists the spaces that have been written, in order.
    fn spaces(&self) -> impl Future<Output = Result<Vec<SpaceId>>> + Send;

    /// Reads the database-wide settings, by name. An export includes them.
    fn read_settings(&self) -> impl Future<Output = Result<BTreeMap<String, String>>> + Send {
        async { Ok(BTreeMap::new()) }
    }

    /// Inserts or replaces a setting durably. `name` is an identifier.
    fn write_setting(&self, name: &str, _value: &str) -> impl Future<Output = Result<()>> + Send {
        async move {
            Err(StoreError::Failed(format!("this store cannot keep the setting {name:?}").into()))
        }
    }

    /// Reads the head of each of `spaces`. Servers that share a store call this frequently.
    fn heads(&self, spaces: &[SpaceId]) -> impl Future<Output = Result<Vec<Head>>> + Send {
        async move {
            let mut heads = Vec::new();
            for space in spaces {
                heads.push(self.begin(space, Access::Read).await?.head().clone());
            }
            Ok(heads)
        }
    }
}

/// An open transaction on one space. Dropping it, or one of its futures, must release the lock and
/// must not leave a partial write.
pub trait Transaction: Send {
    /// Returns the transaction's space.
    fn space(&self) -> &SpaceId;

    /// Returns the space's head as of the start of the transaction.
    fn head(&self) -> &Head;

    /// Loads the rows that `wanted` lists.
    fn load(&mut self, wanted: &LoadRequest) -> impl Future<Output = Result<Loaded>> + Send;

    /// Reads a range of records in key order.
    fn scan(&mut self, scan: &Scan) -> impl Future<Output = Result<Chunk<StoredRecord>>> + Send;

    /// Reads the record keys that the field index contains for each hash of `probe`.
    fn probe(&mut self, probe: &Probe) -> impl Future<Output = Result<Vec<Vec<RecordKey>>>> + Send;

    /// Reads log entries in order.
    fn log(&mut self, range: &LogRange)
    -> impl Future<Output = Result<Chunk<StoredCommit>>> + Send;

    /// Reads closed conflicts in the order of record and version, beginning after `after`.
    fn closed_conflicts(
        &mut self,
        after: Option<&(RecordKey, Version)>,
        budget: Budget,
    ) -> impl Future<Output = Result<Chunk<ClosedConflict>>> + Send;

    /// Reads all streams, in order.
    fn streams(&mut self) -> impl Future<Output = Result<Vec<(StreamId, StreamState)>>> + Send;

    /// Returns whether the engine should call [`review`](Self::review).
    fn reviews(&self) -> bool {
        false
    }

    /// Passes the store's host the commits that are about to change records. On a veto, all of the
    /// host's side effects must be rolled back. The engine then evaluates the batch again and
    /// repeats the call.
    fn review(&mut self, _commits: &[Commit]) -> impl Future<Output = Result<Option<Veto>>> + Send {
        async { Ok(None) }
    }

    /// Writes `changes`, except for the head, as part of the eventual commit. An import uses this
    /// because it is too large for one change set. Staged data need not be readable before the
    /// commit.
    fn stage(&mut self, changes: ChangeSet) -> impl Future<Output = Result<()>> + Send;

    /// Writes `changes` durably, and ends a transaction that was begun for [`Access::Write`].
    fn commit(self, changes: ChangeSet) -> impl Future<Output = Result<()>> + Send;
}
