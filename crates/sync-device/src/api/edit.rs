//! Describing an update.

use serde::Serialize;
use sync_core::{
    Change, FieldMap, FieldName, Fields, Kind, OnConflict, Operation, RecordKey, Value,
};

use crate::Result;
use crate::storage::Draft;

/// A set of operations on a record's fields. An invalid name or value is reported when the edit is used.
#[derive(Debug)]
#[must_use]
pub struct Edit {
    operations: Result<Vec<(FieldName, Operation)>>,
    expected_fields: Result<FieldMap>,
    on_conflict: OnConflict,
    atomic: bool,
}

impl Default for Edit {
    fn default() -> Self {
        Self::new()
    }
}

impl Edit {
    /// Creates an empty edit.
    pub fn new() -> Self {
        Self {
            operations: Ok(Vec::new()),
            expected_fields: Ok(FieldMap::new()),
            on_conflict: OnConflict::Preserve,
            atomic: true,
        }
    }

    /// An edit that sets every field of a struct or a map.
    pub fn of<T: Serialize + ?Sized>(fields: &T) -> Self {
        let set = |fields: Fields| {
            fields.to_map().into_iter().map(|(field, it)| (field, Operation::Set(it))).collect()
        };
        Self { operations: Fields::encode(fields).map(set).map_err(Into::into), ..Self::new() }
    }

    /// Sets `field` to `value`, which may be null.
    pub fn set(self, field: impl AsRef<str>, value: impl Serialize) -> Self {
        self.with(field.as_ref(), || Ok(Operation::Set(Value::encode(&value)?)))
    }

    /// Makes a field absent.
    pub fn unset(self, field: impl AsRef<str>) -> Self {
        self.with(field.as_ref(), || Ok(Operation::Unset))
    }

    /// Adds to an integer. Increments from different devices add up, and never conflict.
    pub fn increment(self, field: impl AsRef<str>, by: i64) -> Self {
        self.with(field.as_ref(), || Ok(Operation::Increment(by)))
    }

    /// A precondition: the server rejects the write unless `field` has `value` there. Null also matches
    /// an absent field.
    pub fn expect_field(self, field: impl AsRef<str>, value: impl Serialize) -> Self {
        let expected_fields = self.expected_fields.and_then(|mut expected_fields| {
            expected_fields.insert(field.as_ref().parse()?, Value::encode(&value)?);
            Ok(expected_fields)
        });
        Self { expected_fields, ..self }
    }

    /// Sets what happens if this edit conflicts with an edit that this device has not seen. By default both are kept.
    /// [`OnConflict::Pull`] calls the app's [merge function](crate::Options::merge).
    pub fn on_conflict(self, on_conflict: OnConflict) -> Self {
        Self { on_conflict, ..self }
    }

    /// Lets the other fields apply even if one conflicts. By default they are held back with it.
    pub fn field_by_field(self) -> Self {
        Self { atomic: false, ..self }
    }

    fn with(self, field: &str, operation: impl FnOnce() -> Result<Operation>) -> Self {
        let operations = self.operations.and_then(|mut operations| {
            operations.push((field.parse()?, operation()?));
            Ok(operations)
        });
        Self { operations, ..self }
    }

    pub(crate) fn into_draft(self, kind: Kind, key: RecordKey) -> Result<Draft> {
        let mut change =
            Change { expected_fields: self.expected_fields?, ..Change::new(kind, key) };
        self.operations?
            .into_iter()
            .try_for_each(|(field, operation)| change.add(field, operation))?;
        Ok(Draft { on_conflict: self.on_conflict, atomic: self.atomic, ..change.into() })
    }
}
