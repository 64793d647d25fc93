//! Conversion between SQL rows and `sync-core` types. Everything read from the database is
//! validated.

use std::str::FromStr;

use smol_str::SmolStr;
use sync_core::codec::{self, CodecError};
use sync_core::store::{PrunedIds, Result, StoreError, StreamState};
use sync_core::{
    Author, ClosedConflict, CommitHeader, IdError, IndexEntry, Order, Position, RecordKey,
    Sequence, StoredCommit, StoredRecord, StreamId, Timestamp, ValueHash, Version,
};

use crate::schema::{COMMIT, CONFLICT, FIELD, Kind, PRUNED_ID, RECORD, STREAM, Table};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cell {
    Null,
    Integer(i64),
    Text(SmolStr),
    /// A payload, or text as a driver read it.
    Bytes(Vec<u8>),
    Array(Kind, Vec<Cell>),
}

impl Cell {
    pub fn bytes(&self) -> usize {
        if let Self::Bytes(bytes) = self { bytes.len() } else { 0 }
    }

    fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Bytes(bytes) => std::str::from_utf8(bytes).ok(),
            _ => None,
        }
    }
}

pub(crate) fn key(key: &RecordKey) -> Vec<Cell> {
    vec![text(&key.record_type), text(&key.id)]
}

pub(crate) fn stream(stream: &StreamId) -> Vec<Cell> {
    vec![text(&stream.user), text(&stream.device)]
}

pub(crate) fn unreadable(row: String, error: CodecError) -> StoreError {
    StoreError::Unreadable { row, error }
}

pub(crate) fn text(text: &impl AsRef<str>) -> Cell {
    Cell::Text(text.as_ref().into())
}

/// Converts `number` to a cell, saturating at `i64::MAX`. No stored value comes near that, so
/// comparisons are unaffected.
pub(crate) fn number(number: u64) -> Cell {
    Cell::Integer(i64::try_from(number).unwrap_or(i64::MAX))
}

/// The result of a query.
#[derive(Default)]
pub struct Rows {
    pub rows: Vec<Vec<Cell>>,
    /// The total size of the rows' payloads.
    pub bytes: usize,
    /// Whether reading stopped at the query's byte limit.
    pub cut: bool,
}

impl Rows {
    /// Appends `row`. Returns whether the total size is still below `max_bytes`.
    pub fn push(&mut self, row: Vec<Cell>, max_bytes: usize) -> bool {
        self.bytes += row.last().map_or(0, Cell::bytes);
        self.rows.push(row);
        self.cut = self.bytes >= max_bytes;
        !self.cut
    }

    pub fn iter<T>(self, read: impl Fn(&mut Row) -> Result<T>) -> impl Iterator<Item = Result<T>> {
        self.rows.into_iter().map(move |cells| read(&mut Row(cells.into_iter())))
    }

    pub fn decode<T>(self, read: impl Fn(&mut Row) -> Result<T>) -> Result<Vec<T>> {
        self.iter(read).collect()
    }
}

/// A row's cells, consumed in the order of the selected columns.
pub struct Row(std::vec::IntoIter<Cell>);

fn unexpected(expected_type: &str) -> StoreError {
    StoreError::Damaged(format!("a column does not contain {expected_type}").into())
}

impl Row {
    pub fn optional_id<T: FromStr<Err = IdError>>(&mut self) -> Result<Option<T>> {
        let id = |cell: Cell| {
            cell.as_text()
                .and_then(|text| text.parse().ok())
                .ok_or_else(|| unexpected("an identifier"))
        };
        self.0.next().filter(|cell| *cell != Cell::Null).map(id).transpose()
    }

    pub fn text(&mut self) -> Result<String> {
        self.0
            .next()
            .as_ref()
            .and_then(Cell::as_text)
            .map(Into::into)
            .ok_or_else(|| unexpected("text"))
    }

    /// Skips all cells but the last.
    pub fn last(&mut self) -> &mut Self {
        self.0 = Vec::from_iter(self.0.next_back()).into_iter();
        self
    }

    pub fn id<T: FromStr<Err = IdError>>(&mut self) -> Result<T> {
        self.optional_id()?.ok_or_else(|| unexpected("an identifier"))
    }

    pub fn number(&mut self) -> Result<u64> {
        match self.0.next() {
            Some(Cell::Integer(number)) => number.try_into().map_err(|_| unexpected("a count")),
            _ => Err(unexpected("an integer")),
        }
    }

    pub fn bytes(&mut self) -> Result<Vec<u8>> {
        match self.0.next() {
            Some(Cell::Bytes(bytes)) => Ok(bytes),
            // SQLite allows any type in any column. Pass text on, so that the decoding error
            // identifies the row.
            Some(Cell::Text(text)) => Ok(text.as_bytes().into()),
            _ => Err(unexpected("a payload")),
        }
    }

    fn key(&mut self) -> Result<RecordKey> {
        Ok(RecordKey { record_type: self.id()?, id: self.id()? })
    }
}

/// A `sync-core` type that is stored as a table row.
pub(crate) trait Stored: Sized {
    const TABLE: &Table;
    /// The columns that [`read`](Self::read) takes.
    const SELECT: &str;

    /// Returns the values of all the table's columns except `space`.
    fn cells(&self) -> Result<Vec<Cell>>;

    fn read(row: &mut Row) -> Result<Self>;

    /// Returns the size in bytes that counts against a read budget.
    fn weight(&self) -> usize {
        0
    }
}

impl Stored for (StreamId, StreamState) {
    const TABLE: &Table = &STREAM;
    const SELECT: &str =
        "user_id, device_id, last_position, pruned_position, pruned_order, last_push";

    fn cells(&self) -> Result<Vec<Cell>> {
        let (StreamId { user, device }, state) = self;
        let numbers =
            [state.position.0, state.pruned.0, state.pruned_order.0, state.last_push.0].map(number);
        Ok([text(user), text(device)].into_iter().chain(numbers).collect())
    }

    fn read(row: &mut Row) -> Result<Self> {
        let stream = StreamId { user: row.id()?, device: row.id()? };
        let (position, pruned) = (Position(row.number()?), Position(row.number()?));
        let (pruned_order, last_push) = (Order(row.number()?), Timestamp(row.number()?));
        Ok((stream, StreamState { position, pruned, pruned_order, last_push }))
    }
}

impl Stored for (StreamId, PrunedIds) {
    const TABLE: &Table = &PRUNED_ID;
    const SELECT: &str = "user_id, device_id, payload";

    fn cells(&self) -> Result<Vec<Cell>> {
        Ok([stream(&self.0), vec![Cell::Bytes(codec::encode_pruned_ids(&self.1)?)]].concat())
    }

    fn read(row: &mut Row) -> Result<Self> {
        let stream = StreamId { user: row.id()?, device: row.id()? };
        let ids = codec::decode_pruned_ids(&row.bytes()?).map_err(|error| {
            unreadable(format!("the pruned ids of {}/{}", stream.user, stream.device), error)
        })?;
        Ok((stream, ids))
    }
}

impl Stored for StoredRecord {
    const TABLE: &Table = &RECORD;
    const SELECT: &str = "record_type, record_id, deleted, payload";

    fn weight(&self) -> usize {
        self.weight()
    }

    fn cells(&self) -> Result<Vec<Cell>> {
        let deleted = number(self.state.fields.is_none().into());
        let payload = Cell::Bytes(codec::encode_record(self)?);
        Ok(vec![text(&self.key.record_type), text(&self.key.id), deleted, payload])
    }

    fn read(row: &mut Row) -> Result<Self> {
        let (key, deleted) = (row.key()?, row.number()? != 0);
        match codec::decode_record(key.clone(), &row.bytes()?) {
            Ok(record) if deleted && record.state.fields.is_some() => Err(StoreError::Damaged(
                format!("record {key} is marked as deleted, and is not").into(),
            )),
            decoded => decoded.map_err(|error| unreadable(format!("record {key}"), error)),
        }
    }
}

impl Stored for StoredCommit {
    const TABLE: &Table = &COMMIT;
    const SELECT: &str = "sequence, decided_at, record_type, record_id, user_id, device_id, \
                          stream_position, mutation_id, payload";

    fn weight(&self) -> usize {
        self.weight()
    }

    fn cells(&self) -> Result<Vec<Cell>> {
        let CommitHeader { sequence, time, key, author } = &self.header;
        Ok(vec![
            number(sequence.0),
            number(time.0),
            text(&key.record_type),
            text(&key.id),
            self.history_version().map_or(Cell::Null, |version| number(version.0)),
            text(&author.user),
            author.device.as_ref().map_or(Cell::Null, text),
            number(author.position.0),
            text(&author.mutation),
            Cell::Bytes(codec::encode_commit(self)?),
        ])
    }

    fn read(row: &mut Row) -> Result<Self> {
        let (sequence, time, key) = (Sequence(row.number()?), Timestamp(row.number()?), row.key()?);
        let (user, device, position) = (row.id()?, row.optional_id()?, Position(row.number()?));
        let author = Author { user, device, position, mutation: row.id()? };
        let entry =
            codec::decode_commit(CommitHeader { sequence, time, key, author }, &row.bytes()?);
        entry.map_err(|error| unreadable(format!("commit {sequence}"), error))
    }
}

impl Stored for ClosedConflict {
    const TABLE: &Table = &CONFLICT;
    const SELECT: &str = "record_type, record_id, version, payload";

    fn weight(&self) -> usize {
        self.weight()
    }

    fn cells(&self) -> Result<Vec<Cell>> {
        let payload = Cell::Bytes(codec::encode_closed(self)?);
        Ok(vec![text(&self.key.record_type), text(&self.key.id), number(self.version.0), payload])
    }

    fn read(row: &mut Row) -> Result<Self> {
        let (key, version) = (row.key()?, Version(row.number()?));
        let closed = codec::decode_closed(key.clone(), version, &row.bytes()?);
        closed.map_err(|error| {
            unreadable(format!("the conflict of {key} closed at version {version}"), error)
        })
    }
}

impl Stored for IndexEntry {
    const TABLE: &Table = &FIELD;
    const SELECT: &str = "value_hash, record_type, record_id";

    fn cells(&self) -> Result<Vec<Cell>> {
        Ok(vec![number(self.hash.0), text(&self.key.record_type), text(&self.key.id)])
    }

    fn read(row: &mut Row) -> Result<Self> {
        Ok(Self { hash: ValueHash(row.number()?), key: row.key()? })
    }
}
