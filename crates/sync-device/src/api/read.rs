//! Reading a space: the replica, overlaid with pending writes.

use std::ops::ControlFlow;

use serde::de::DeserializeOwned;
use sync_core::{
    Candidate, Conflict, FieldName, Fields, RecordId, RecordKey, RecordType, Value, Version, View,
};

use super::Space;
use crate::domain::ReadSnapshot;
use crate::storage::reading::{self, StoredRecord};
use crate::storage::{overlay, queueing};
use crate::{Error, Result};

/// A record as this device shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record<T = Fields> {
    /// Its type.
    pub record_type: RecordType,
    /// Its id.
    pub id: RecordId,
    /// The version of the server's copy, without pending writes. Zero if the device has no server copy yet.
    pub version: Version,
    /// Its fields. Change them, and [`save`](Space::save) the record.
    pub fields: T,
    /// Whether writes to it have yet to reach the server.
    pub pending: bool,
    /// Its open conflicts.
    pub conflicts: Vec<Conflict>,
    pub(crate) as_read: Fields,
    pub(crate) snapshot: ReadSnapshot,
}

impl<T> Record<T> {
    /// Returns the record's type and id.
    pub fn key(&self) -> RecordKey {
        RecordKey { record_type: self.record_type.clone(), id: self.id.clone() }
    }
}

impl Record {
    /// The same record, with its fields as a `T`.
    pub fn decode<T: DeserializeOwned>(self) -> Result<Record<T>> {
        let fields =
            self.fields.decode().map_err(|error| Error::Decode { key: self.key(), error })?;
        let Self { record_type, id, version, pending, conflicts, as_read, snapshot, .. } = self;
        Ok(Record { record_type, id, version, fields, pending, conflicts, as_read, snapshot })
    }
}

/// A field with an unresolved conflict.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenConflict {
    /// The record.
    pub key: RecordKey,
    /// The field.
    pub field: FieldName,
    /// The field's current value, or `None` if it is absent.
    pub current: Option<Value>,
    /// The values that it could have, oldest first.
    pub candidates: Vec<Candidate>,
    pub(crate) snapshot: ReadSnapshot,
}

impl Space {
    /// A record, if this device has it. Read it as [`Fields`] for plain JSON.
    pub fn get<T: DeserializeOwned>(
        &self,
        record_type: impl AsRef<str>,
        id: impl AsRef<str>,
    ) -> Result<Option<Record<T>>> {
        let key = RecordKey::new(record_type, id)?;
        let record = self.device.0.database.read(|tx| {
            let row = reading::get_record(tx, &self.id, &queueing::resolve_key(tx, key)?)?;
            row.map(|row| Ok(self.to_record(queueing::get_history_number(tx, &self.id)?, row)))
                .transpose()
        })?;
        record.map(Record::decode).transpose()
    }

    /// Whether a record that [`get`](Self::get) does not return is known to be deleted. If not, it is outside the
    /// views, or never existed.
    pub fn is_deleted(&self, record_type: impl AsRef<str>, id: impl AsRef<str>) -> Result<bool> {
        let key = RecordKey::new(record_type, id)?;
        self.device.0.database.read(|tx| {
            let key = queueing::resolve_key(tx, key)?;
            let known = tx.replica().known(&self.id, &key)?;
            let shown = overlay::get_visible_record(tx, &self.id, &key, &known)?;
            Ok(shown.fields.is_none() && (shown.covered.deleted_at.is_some() || known.is_deleted()))
        })
    }

    /// The records on this device that are inside `view`, in the order of type and id. A record that cannot be decoded
    /// as `T` yields an `Err` item.
    pub fn list<T: DeserializeOwned>(&self, view: &View) -> Result<Vec<Result<Record<T>>>> {
        let mut records = Vec::new();
        self.for_each(view, |record| {
            records.push(record.decode());
            ControlFlow::<()>::Continue(())
        })?;
        Ok(records)
    }

    /// Visits the records that [`list`](Self::list) would return, one at a time, until `visit` breaks.
    pub fn for_each<B>(
        &self,
        view: &View,
        mut visit: impl FnMut(Record) -> ControlFlow<B>,
    ) -> Result<Option<B>> {
        let mut deferred = Vec::new();
        let result = self.device.0.database.read(|tx| {
            let history = queueing::get_history_number(tx, &self.id)?;
            // On one connection `visit` could not write during the read, so it runs afterwards.
            let must_defer = tx.database.blocks_writes(tx);
            reading::visit_records(tx, &self.id, view.record_type.as_ref(), |row| {
                if view.filter.matches(&row.key.id, &row.fields) {
                    let record = self.to_record(history, row);
                    if must_defer { deferred.push(record) } else { visit(record)? }
                }
                ControlFlow::Continue(())
            })
        })?;
        Ok(result.or_else(|| deferred.into_iter().try_for_each(visit).break_value()))
    }

    /// The open conflicts of the records on this device.
    pub fn conflicts(&self) -> Result<Vec<OpenConflict>> {
        self.device.0.database.read(|tx| {
            let history = queueing::get_history_number(tx, &self.id)?;
            let rows = reading::list_conflicted_records(tx, &self.id)?.into_iter();
            Ok(rows.flat_map(|row| self.to_record(history, row).open_conflicts()).collect())
        })
    }

    pub(super) fn to_record(&self, history: u64, row: StoredRecord) -> Record {
        let StoredRecord { key, version, fields, conflicts, is_pending, covered } = row;
        Record {
            record_type: key.record_type,
            id: key.id,
            version,
            as_read: fields.clone(),
            fields,
            pending: is_pending,
            conflicts,
            snapshot: ReadSnapshot { space: self.id.clone(), history, version, covered },
        }
    }
}

impl<T> Record<T> {
    /// Its conflicts, each ready to be [resolved](Space::resolve).
    pub fn open_conflicts(self) -> Vec<OpenConflict> {
        let (key, fields) = (self.key(), self.as_read.to_map());
        let open = |Conflict { field, candidates }| OpenConflict {
            key: key.clone(),
            current: fields.get(&field).cloned(),
            field,
            candidates,
            snapshot: self.snapshot.clone(),
        };
        self.conflicts.into_iter().map(open).collect()
    }
}
