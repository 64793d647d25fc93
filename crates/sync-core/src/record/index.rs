//! The field index, which lets a selective view read a page without scanning a large space.
//!
//! The index contains hashes, so a lookup can return false positives. The filter is still evaluated
//! on each record.

use std::collections::{BTreeSet, HashMap};

use serde_json::value::RawValue;

use crate::filter::identity;
use crate::store::{ChangeSet, Head};
use crate::value::elements;
use crate::{FieldName, RecordKey, RecordType, StoredRecord, digest};

/// Each index slows every write of its field, so the number that views can add is limited.
const MAX_PER_TYPE: usize = 16;
const MAX_PER_SPACE: usize = 256;

/// The definition of an index on one field.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldIndex {
    /// The record type to index, or `None` for all types.
    pub record_type: Option<RecordType>,
    /// The field.
    pub field: FieldName,
    /// If true, indexes the elements of an array, for `$contains`. Otherwise indexes the whole
    /// value, for `$eq` and `$in`.
    pub elements: bool,
}

/// The build progress of an index. Writes maintain an index from the moment that it is declared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Built {
    /// The index covers the records up to this key. `None` means that the build has not started.
    Through(Option<RecordKey>),
    /// The index covers all records, and views use it.
    Ready,
}

/// A hash of a field name and a value. It has 63 bits, so that it fits a signed column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueHash(pub u64);

/// An entry of the field index: the record `key` has a field and value with this `hash`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IndexEntry {
    /// The hash of the field name and the value.
    pub hash: ValueHash,
    /// The record.
    pub key: RecordKey,
}

impl FieldIndex {
    /// Creates the definition of an index on the whole value of `field` in `record_type`.
    pub fn new(record_type: RecordType, field: FieldName) -> Self {
        Self { record_type: Some(record_type), field, elements: false }
    }

    pub(crate) fn hash(&self, value: &RawValue) -> ValueHash {
        let parts = [
            self.field.as_str().as_bytes(),
            &[0, self.elements.into()],
            identity(value).as_bytes(),
        ];
        ValueHash(u64::from_le_bytes(digest(&parts.concat())) >> 1)
    }
}

impl Head {
    /// Returns whether `index`, or its equivalent on all types, exists with a build progress that
    /// satisfies `enough`.
    fn covers(&self, index: &FieldIndex, enough: impl Fn(&Built) -> bool) -> bool {
        let of_all_types = FieldIndex { record_type: None, ..index.clone() };
        [index, &of_all_types].into_iter().filter_map(|index| self.indexes.get(index)).any(enough)
    }

    /// Whether views can use `index`.
    pub fn is_ready(&self, index: &FieldIndex) -> bool {
        self.covers(index, |built| *built == Built::Ready)
    }

    pub(crate) fn has_room_for(&self, index: &FieldIndex) -> bool {
        let of_type = self.indexes.keys().filter(|it| it.record_type == index.record_type).count();
        self.indexes.contains_key(index)
            || (of_type < MAX_PER_TYPE && self.indexes.len() < MAX_PER_SPACE)
    }
}

/// A record's entries in `indexes`.
pub(crate) fn entries<'a>(
    indexes: impl IntoIterator<Item = &'a FieldIndex>,
    record: &StoredRecord,
) -> BTreeSet<IndexEntry> {
    let of_type = |index: &&FieldIndex| {
        index.record_type.as_ref().is_none_or(|it| *it == record.key.record_type)
    };
    let mut indexes = indexes.into_iter().filter(of_type).peekable();
    let Some(fields) = record.state.fields.as_ref().filter(|_| indexes.peek().is_some()) else {
        return BTreeSet::new();
    };
    let members = fields.members();
    let hashes = indexes.flat_map(|index| {
        let value = members.get(index.field.as_str());
        let values = if index.elements {
            value.map(elements).unwrap_or_default()
        } else {
            Vec::from_iter(value)
        };
        values.into_iter().map(|value| index.hash(value))
    });
    hashes.map(|hash| IndexEntry { hash, key: record.key.clone() }).collect()
}

/// Adds to `changes` the index insertions and removals that its records cause. `before` contains
/// the records' previous states.
pub(crate) fn update_entries(changes: &mut ChangeSet, before: &HashMap<RecordKey, StoredRecord>) {
    for record in &changes.records {
        let indexes = || changes.head.indexes.keys();
        let old = before.get(&record.key).map(|old| entries(indexes(), old)).unwrap_or_default();
        let new = entries(indexes(), record);
        changes.unindexed.extend(old.difference(&new).cloned());
        changes.indexed.extend(new.difference(&old).cloned());
    }
}
