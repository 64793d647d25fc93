//! The ways to write: one at a time, many in one local commit, or as a group.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sync_core::{Change, Kind, OnConflict, RecordId, RecordKey};
use sync_outbox::{Assertion, Entry};

use super::{Edit, Space, Write};
use crate::storage::queueing;
use crate::storage::{Draft, Group, Tx, reading};
use crate::{Error, Result};

/// Defines the write methods shared by `Space`, `Bulk` and `Transaction`. Each provides an `add` that takes a draft.
macro_rules! write_methods {
    ($receiver:ty => $output:ty) => {
        /// Creates a record under a fresh id.
        pub fn create(
            self: $receiver,
            record_type: impl AsRef<str>,
            fields: &impl Serialize,
        ) -> Result<$output> {
            self.create_as(record_type, self.new_id(), fields)
        }

        /// Creates a record under an id or a [handle](Space::new_handle).
        pub fn create_as(
            self: $receiver,
            record_type: impl AsRef<str>,
            id: impl AsRef<str>,
            fields: &impl Serialize,
        ) -> Result<$output> {
            self.add(Edit::of(fields).into_draft(Kind::Create, RecordKey::new(record_type, id)?)?)
        }

        /// Edits a record. It need not be on this device.
        pub fn update(
            self: $receiver,
            record_type: impl AsRef<str>,
            id: impl AsRef<str>,
            edit: Edit,
        ) -> Result<$output> {
            self.add(edit.into_draft(Kind::Update, RecordKey::new(record_type, id)?)?)
        }

        /// Sets these fields of a record, and creates it if need be.
        pub fn upsert(
            self: $receiver,
            record_type: impl AsRef<str>,
            id: impl AsRef<str>,
            fields: &impl Serialize,
        ) -> Result<$output> {
            self.add(Edit::of(fields).into_draft(Kind::Upsert, RecordKey::new(record_type, id)?)?)
        }

        /// Deletes a record. If it has changes that this device has not seen, the delete is rejected as a conflict and
        /// the record reappears. A record that is not on this device is deleted unconditionally.
        pub fn delete(
            self: $receiver,
            record_type: impl AsRef<str>,
            id: impl AsRef<str>,
        ) -> Result<$output> {
            self.write(Change::new(Kind::Delete, RecordKey::new(record_type, id)?))
        }

        /// Deletes a record, with any changes that this device has not seen.
        pub fn delete_overwriting(
            self: $receiver,
            record_type: impl AsRef<str>,
            id: impl AsRef<str>,
        ) -> Result<$output> {
            self.write_with(
                Change::new(Kind::Delete, RecordKey::new(record_type, id)?),
                OnConflict::Overwrite,
            )
        }

        /// Makes any change, such as one with [preconditions](Change::expect_field).
        pub fn write(self: $receiver, change: Change) -> Result<$output> {
            self.add(change.into())
        }

        /// As `write`, with the action to take if the change conflicts with an edit that this device has not seen.
        pub fn write_with(
            self: $receiver,
            change: Change,
            on_conflict: OnConflict,
        ) -> Result<$output> {
            self.add(Draft { on_conflict, ..change.into() })
        }
    };
}

/// Many independent writes in one local commit. See [`Space::bulk`].
pub struct Bulk<'a, 't> {
    tx: &'a mut Tx<'t>,
    space: &'a Space,
    /// Whether storage failed partway through a write, in which case the whole bulk must be rolled back.
    has_failed: bool,
}

/// Writes that apply atomically. See [`Space::transaction`].
pub struct Transaction<'a, 't> {
    tx: &'a Tx<'t>,
    space: &'a Space,
    group: Group,
}

impl Space {
    write_methods!(&Self => Write);

    fn add(&self, draft: Draft) -> Result<Write> {
        self.bulk(|bulk| bulk.add(draft))
    }

    /// Queues desired field values, replacing the record's last assertion of this kind if that is unsent. They
    /// overwrite the current values. A full queue evicts the oldest assertion.
    pub fn assert(
        &self,
        record_type: impl AsRef<str>,
        id: impl AsRef<str>,
        kind: impl AsRef<str>,
        fields: &impl Serialize,
    ) -> Result<Write> {
        self.bulk(|bulk| bulk.assert(record_type, id, kind, fields))
    }

    /// Makes the writes of `work` one group: here and on the server, all apply or none does.
    ///
    /// Other writes wait meanwhile, so within `work` write only through the [`Transaction`].
    pub fn transaction<E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Transaction) -> Result<(), E>,
    ) -> Result<Write, E> {
        self.bulk(|bulk| bulk.transaction(work))
    }

    /// Queues many independent writes in one local commit: all of them, or none if `work` fails.
    ///
    /// Other writes wait meanwhile, so within `work` write only through the [`Bulk`].
    pub fn bulk<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Bulk) -> Result<T, E>,
    ) -> Result<T, E> {
        self.device.0.database.write(|tx| {
            let mut bulk = Bulk { tx, space: self, has_failed: false };
            let value = work(&mut bulk)?;
            Ok(bulk.check().map(|()| value)?)
        })
    }
}

impl Bulk<'_, '_> {
    write_methods!(&mut Self => Write);

    /// As [`Space::assert`].
    pub fn assert(
        &mut self,
        record_type: impl AsRef<str>,
        id: impl AsRef<str>,
        kind: impl AsRef<str>,
        fields: &impl Serialize,
    ) -> Result<Write> {
        let (target, fields) =
            (RecordKey::new(record_type, id)?, sync_core::Fields::encode(fields)?.to_map());
        let assertion = Assertion { target, kind: kind.as_ref().parse()?, fields };
        self.step(|tx, space| queueing::queue_assertion(tx, &space.id, &assertion))
    }

    /// As [`Space::transaction`].
    pub fn transaction<E: From<Error>>(
        &mut self,
        work: impl FnOnce(&mut Transaction) -> Result<(), E>,
    ) -> Result<Write, E> {
        let mut transaction =
            Transaction { tx: self.tx, space: self.space, group: Group::for_transaction() };
        work(&mut transaction)?;
        let group = transaction.group;
        Ok(self.step(|tx, space| queueing::queue_group(tx, &space.id, group))?)
    }

    fn new_id(&self) -> RecordId {
        self.space.new_id()
    }

    pub(crate) fn add(&mut self, draft: Draft) -> Result<Write> {
        self.step(|tx, space| queueing::queue_drafts(tx, &space.id, vec![draft]))
    }

    fn step(&mut self, queue: impl FnOnce(&mut Tx, &Space) -> Result<Entry>) -> Result<Write> {
        self.check()?;
        let queued = queue(self.tx, self.space);
        self.has_failed = queued.as_ref().is_err_and(Error::is_storage);
        Write::of(&self.space.device, &queued?)
    }

    fn check(&self) -> Result<()> {
        if self.has_failed {
            Err(Error::Storage("an earlier write of this bulk failed".into()))
        } else {
            Ok(())
        }
    }
}

/// Each write method returns its record's id.
impl Transaction<'_, '_> {
    write_methods!(&mut Self => RecordId);

    /// A record's fields, with this transaction's writes so far.
    pub fn get<T: DeserializeOwned>(
        &self,
        record_type: impl AsRef<str>,
        id: impl AsRef<str>,
    ) -> Result<Option<T>> {
        let key = queueing::resolve_key(self.tx, RecordKey::new(record_type, id)?)?;
        let fields = match self.group.fields(&key) {
            Some(fields) => fields,
            None => reading::get_record(self.tx, &self.space.id, &key)?.map(|row| row.fields),
        };
        fields
            .map(|fields| fields.decode().map_err(|error| Error::Decode { key, error }))
            .transpose()
    }

    fn new_id(&self) -> RecordId {
        self.space.new_id()
    }

    pub(crate) fn add(&mut self, draft: Draft) -> Result<RecordId> {
        queueing::add_draft(self.tx, &self.space.id, draft, &mut self.group)
            .map(|mutation| mutation.change.key.id.clone())
    }
}
