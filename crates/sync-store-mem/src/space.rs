//! One space's data.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;

use sync_core::codec::{self, CodecError};
use sync_core::store::{
    Budget, ChangeSet, Chunk, Head, LoadRequest, Loaded, LogRange, Probe, PrunedIds, Result, Scan,
    StoreError, StreamState,
};
use sync_core::{
    ClosedConflict, CommitHeader, IndexEntry, MutationId, RecordKey, Sequence, StoredCommit,
    StoredRecord, StreamId, ValueHash, Version,
};

type Coded<T> = std::result::Result<T, CodecError>;

/// The data that a database would store as columns and a payload.
trait Row: Clone {
    type Columns: Clone;

    fn encode(&self) -> Coded<(Self::Columns, Vec<u8>)>;
    fn decode(columns: Self::Columns, payload: &[u8]) -> Coded<Self>;
}

impl Row for StoredRecord {
    type Columns = RecordKey;

    fn encode(&self) -> Coded<(RecordKey, Vec<u8>)> {
        Ok((self.key.clone(), codec::encode_record(self)?))
    }

    fn decode(key: RecordKey, payload: &[u8]) -> Coded<Self> {
        codec::decode_record(key, payload)
    }
}

impl Row for StoredCommit {
    type Columns = CommitHeader;

    fn encode(&self) -> Coded<(CommitHeader, Vec<u8>)> {
        Ok((self.header.clone(), codec::encode_commit(self)?))
    }

    fn decode(header: CommitHeader, payload: &[u8]) -> Coded<Self> {
        codec::decode_commit(header, payload)
    }
}

impl Row for ClosedConflict {
    type Columns = (RecordKey, Version);

    fn encode(&self) -> Coded<(Self::Columns, Vec<u8>)> {
        Ok(((self.key.clone(), self.version), codec::encode_closed(self)?))
    }

    fn decode((key, version): Self::Columns, payload: &[u8]) -> Coded<Self> {
        codec::decode_closed(key, version, payload)
    }
}

impl Row for (StreamId, PrunedIds) {
    type Columns = StreamId;

    fn encode(&self) -> Coded<(StreamId, Vec<u8>)> {
        Ok((self.0.clone(), codec::encode_pruned_ids(&self.1)?))
    }

    fn decode(stream: StreamId, payload: &[u8]) -> Coded<Self> {
        Ok((stream, codec::decode_pruned_ids(payload)?))
    }
}

enum Kept<T: Row> {
    Live(T),
    Encoded((T::Columns, Vec<u8>)),
}

impl<T: Row> Kept<T> {
    fn all(rows: &[T], through_codec: bool) -> Result<Vec<Self>> {
        let keep = |row: &T| match through_codec {
            true => Ok(Self::Encoded(row.encode()?)),
            false => Ok(Self::Live(row.clone())),
        };
        rows.iter().map(keep).collect()
    }

    fn read(&self) -> Result<T> {
        match self {
            Self::Live(row) => Ok(row.clone()),
            Self::Encoded((columns, payload)) => Ok(T::decode(columns.clone(), payload)?),
        }
    }
}

#[derive(Default)]
pub(crate) struct Space {
    pub head: Head,
    pub streams: BTreeMap<StreamId, StreamState>,
    pruned_ids: BTreeMap<StreamId, Kept<(StreamId, PrunedIds)>>,
    records: BTreeMap<RecordKey, Kept<StoredRecord>>,
    log: BTreeMap<Sequence, Kept<StoredCommit>>,
    closed: BTreeMap<(RecordKey, Version), Kept<ClosedConflict>>,
    index: BTreeMap<ValueHash, BTreeSet<RecordKey>>,
    receipts: HashMap<(StreamId, MutationId), Sequence>,
    history: HashMap<(RecordKey, Version), Sequence>,
}

fn beyond<K>(after: Option<&K>) -> (Bound<&K>, Bound<&K>) {
    (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
}

fn receipt_key(entry: &StoredCommit) -> Option<(StreamId, MutationId)> {
    Some((entry.header.author.stream()?, entry.header.author.mutation.clone()))
}

fn history_key(entry: &StoredCommit) -> Option<(RecordKey, Version)> {
    Some((entry.header.key.clone(), entry.history_version()?))
}

impl Space {
    pub fn contents(&self) -> Result<ChangeSet> {
        Ok(ChangeSet {
            head: self.head.clone(),
            streams: self.streams.clone().into_iter().collect(),
            records: self.records.values().map(Kept::read).collect::<Result<_>>()?,
            pruned_ids: self.pruned_ids.values().map(Kept::read).collect::<Result<_>>()?,
            log: self.log.values().map(Kept::read).collect::<Result<_>>()?,
            closed: self.closed.values().map(Kept::read).collect::<Result<_>>()?,
            indexed: self
                .index
                .iter()
                .flat_map(|(&hash, keys)| {
                    keys.iter().map(move |key| IndexEntry { hash, key: key.clone() })
                })
                .collect(),
            ..ChangeSet::default()
        })
    }

    pub fn load(&self, wanted: &LoadRequest) -> Result<Loaded> {
        let streams =
            wanted.streams.iter().filter_map(|id| Some((id.clone(), *self.streams.get(id)?)));
        let receipts = wanted.receipts.iter().filter_map(|key| self.receipts.get(key));
        let history = wanted.history.iter().filter_map(|key| self.history.get(key));
        let entries =
            wanted.commits.iter().chain(receipts).chain(history).filter_map(|it| self.log.get(it));
        let records = wanted.records.iter().filter_map(|key| self.records.get(key));

        let budget = Budget { items: usize::MAX, bytes: wanted.budget.unwrap_or(usize::MAX) };
        let records = budget.take(records.map(Kept::read), StoredRecord::weight)?;
        let entries = budget.take(entries.map(Kept::read), StoredCommit::weight)?;
        let pruned_ids = wanted.pruned_ids.iter().filter_map(|stream| self.pruned_ids.get(stream));
        Ok(Loaded {
            pruned_ids: pruned_ids.map(Kept::read).collect::<Result<_>>()?,
            streams: streams.collect(),
            indexed: wanted
                .indexed
                .iter()
                .filter(|it| self.index.get(&it.hash).is_some_and(|keys| keys.contains(&it.key)))
                .cloned()
                .collect(),
            over_budget: records.more || entries.more,
            records: records.items,
            entries: entries.items,
        })
    }

    pub fn scan(&self, scan: &Scan) -> Result<Chunk<StoredRecord>> {
        let wanted = scan.record_type.as_ref();
        let records = self.records.range(beyond(scan.after.as_ref()));
        let records = records.filter(|(key, _)| wanted.is_none_or(|it| key.record_type == *it));
        let tombstone =
            |it: &Result<StoredRecord>| it.as_ref().is_ok_and(|it| it.state.fields.is_none());
        let records =
            records.map(|(_, it)| it.read()).filter(|it| scan.tombstones || !tombstone(it));
        scan.budget.take(records, StoredRecord::weight)
    }

    pub fn probe(&self, probe: &Probe) -> Vec<Vec<RecordKey>> {
        let keys = |hash| {
            let keys = self
                .index
                .get(hash)
                .into_iter()
                .flat_map(|keys| keys.range(beyond(probe.after.as_ref())));
            let of_type = |key: &&RecordKey| {
                probe.record_type.as_ref().is_none_or(|it| key.record_type == *it)
            };
            keys.filter(of_type).take(probe.limit).cloned().collect()
        };
        probe.hashes.iter().map(keys).collect()
    }

    pub fn log(&self, range: &LogRange) -> Result<Chunk<StoredCommit>> {
        let entries = self.log.range(beyond(Some(&range.after)));
        let entries = entries.take_while(|(sequence, _)| **sequence <= range.through);
        let other_type = |entry: &StoredCommit| {
            range.record_type.as_ref().is_some_and(|it| entry.header.key.record_type != *it)
        };
        let entries =
            entries.map(|(_, it)| it.read()).filter(|it| !it.as_ref().is_ok_and(other_type));
        range.budget.take(entries, StoredCommit::weight)
    }

    pub fn closed_conflicts(
        &self,
        after: Option<&(RecordKey, Version)>,
        budget: Budget,
    ) -> Result<Chunk<ClosedConflict>> {
        budget
            .take(self.closed.range(beyond(after)).map(|(_, it)| it.read()), ClosedConflict::weight)
    }

    pub fn apply(&mut self, changes: ChangeSet, through_codec: bool) -> Result<()> {
        // All fallible steps run first, so that a failure leaves the space unchanged.
        self.check(&changes)?;
        let records = Kept::all(&changes.records, through_codec)?;
        let log = Kept::all(&changes.log, through_codec)?;
        let closed = Kept::all(&changes.closed, through_codec)?;
        let pruned_ids = Kept::all(&changes.pruned_ids, through_codec)?;
        let pruned = self.log.range(..=changes.head.horizon.sequence).map(|(_, it)| it.read());
        let pruned = pruned.collect::<Result<Vec<_>>>()?;
        self.head = match through_codec {
            true => codec::decode_head(&codec::encode_head(&changes.head)?)?,
            false => changes.head,
        };

        for entry in pruned {
            self.log.remove(&entry.header.sequence);
            receipt_key(&entry).map(|key| self.receipts.remove(&key));
            history_key(&entry).map(|key| self.history.remove(&key));
        }
        for (entry, kept) in changes.log.iter().zip(log) {
            let sequence = entry.header.sequence;
            self.log.insert(sequence, kept);
            self.receipts.extend(receipt_key(entry).map(|key| (key, sequence)));
            self.history.extend(history_key(entry).map(|key| (key, sequence)));
        }
        for IndexEntry { hash, key } in changes.unindexed {
            self.index.entry(hash).or_default().remove(&key);
        }
        for IndexEntry { hash, key } in changes.indexed {
            self.index.entry(hash).or_default().insert(key);
        }
        for (key, version) in changes.pruned_conflicts {
            let versions = (key.clone(), Version::ZERO)..=(key, version);
            self.closed.extract_if(versions, |_, _| true).for_each(drop);
        }
        self.streams.extend(changes.streams);
        self.pruned_ids
            .extend(changes.pruned_ids.into_iter().map(|(stream, _)| stream).zip(pruned_ids));
        self.records.extend(changes.records.into_iter().map(|it| it.key).zip(records));
        self.closed.extend(changes.closed.into_iter().map(|it| (it.key, it.version)).zip(closed));
        Ok(())
    }

    pub fn check_new(&self, changes: &ChangeSet) -> Result<()> {
        let mut new = changes.records.iter().take(changes.new_records);
        match new.find(|it| self.records.contains_key(&it.key)) {
            Some(it) => Err(StoreError::Failed(format!("{} is not new", it.key).into())),
            None => Ok(()),
        }
    }

    /// Rejects duplicate commits, as a database's constraints would, and also gaps in the log.
    fn check(&self, changes: &ChangeSet) -> Result<()> {
        let last = self.log.keys().next_back().copied().unwrap_or_default();
        let last = last.max(changes.head.horizon.sequence);
        for (index, entry) in changes.log.iter().enumerate() {
            let repeated = receipt_key(entry).is_some_and(|key| self.receipts.contains_key(&key))
                || history_key(entry).is_some_and(|key| self.history.contains_key(&key));
            if repeated || entry.header.sequence != last.plus(index + 1) {
                let sequence = entry.header.sequence;
                return Err(StoreError::Failed(
                    format!("commit {sequence} is repeated or out of order").into(),
                ));
            }
        }
        Ok(())
    }
}
