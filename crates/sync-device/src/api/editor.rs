//! Saving a record that was read earlier, and editing one in a form.

use std::ops::{Deref, DerefMut};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sync_core::{Change, Fields, Kind, Operation, Operations, RecordKey};
use sync_outbox::WriteId;

use super::{Record, Space, Write};
use crate::domain::ReadSnapshot;
use crate::storage::Draft;
use crate::{Error, Result};

/// A record in a form. Change it as you would the `T`, and [`save`](Self::save) as often as you like.
///
/// The editor remembers what the user saw when it was opened. An edit by another user that arrives meanwhile is never
/// overwritten: if both change one field, that is a conflict.
pub struct Editor<T> {
    space: Space,
    record: Record<T>,
    last_save: Option<WriteId>,
}

impl<T> Deref for Editor<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.record.fields
    }
}

impl<T> DerefMut for Editor<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.record.fields
    }
}

impl<T: Serialize + DeserializeOwned> Editor<T> {
    /// Queues the changes since the last save, if any. If that save is still unsent, the two are coalesced.
    pub fn save(&mut self) -> Result<Option<Write>> {
        let write = self.space.save_into(&mut self.record, self.last_save)?;
        self.last_save = write.as_ref().map(Write::write_id).or(self.last_save);
        Ok(write)
    }
}

impl Space {
    /// Opens a record for a form, if this device has it.
    pub fn edit<T: DeserializeOwned>(
        &self,
        record_type: impl AsRef<str>,
        id: impl AsRef<str>,
    ) -> Result<Option<Editor<T>>> {
        Ok(self.get(record_type, id)?.map(|record| Editor {
            space: self.clone(),
            record,
            last_save: None,
        }))
    }

    /// Queues the fields that were changed in a record since it was read or last saved, if any were.
    ///
    /// Fields that `T` does not know are not written, so they are preserved, as are concurrent changes to other fields.
    pub fn save<T: Serialize + DeserializeOwned>(
        &self,
        record: &mut Record<T>,
    ) -> Result<Option<Write>> {
        self.save_into(record, None)
    }

    fn save_into<T: Serialize + DeserializeOwned>(
        &self,
        record: &mut Record<T>,
        unsent: Option<WriteId>,
    ) -> Result<Option<Write>> {
        if record.snapshot.space != self.id {
            return Err(Error::OtherSpace(record.key()));
        }
        // Round-trip both sides through `T`, so that its defaults and dropped fields do not count as changes.
        let before = record
            .as_read
            .decode::<T>()
            .map_err(|error| Error::Decode { key: record.key(), error })?;
        let (before, after) = (Fields::encode(&before)?, Fields::encode(&record.fields)?);
        let write =
            self.queue_difference((record.key(), &record.snapshot), (&before, &after), unsent)?;
        if write.is_some() {
            record.as_read = after;
        }
        Ok(write)
    }

    /// Queues the fields that differ between `before` and `after`, if any do, based on `snapshot`.
    pub(crate) fn queue_difference(
        &self,
        (key, snapshot): (RecordKey, &ReadSnapshot),
        (before, after): (&Fields, &Fields),
        coalesces_with: Option<WriteId>,
    ) -> Result<Option<Write>> {
        let (before, after) = (before.to_map(), after.to_map());
        let changed = before
            .keys()
            .chain(after.keys())
            .filter(|field| before.get(*field) != after.get(*field));
        let operations: Operations = changed
            .map(|field| (field.clone(), Operation::replace_with(after.get(field).cloned())))
            .collect();
        if operations.is_empty() {
            return Ok(None);
        }
        let change = Change::with_operations(Kind::Update, key, operations);
        let draft = Draft { snapshot: Some(snapshot.clone()), coalesces_with, ..change.into() };
        self.bulk(|bulk| bulk.add(draft)).map(Some)
    }
}
