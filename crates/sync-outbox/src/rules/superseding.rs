//! Keeping a requeued write from overwriting its own device's later edits.
//!
//! The server assumes that each write was made after all earlier writes in its device's stream. A
//! requeued write breaks that assumption: it is older than writes that precede it in the stream. So
//! while a record has an undelivered write, the outbox records the last write delivered to each
//! field. On requeueing, the fields that a later write has changed are added to the mutation's
//! `unseen_fields`, so that they conflict instead of overwriting.

use std::collections::{BTreeMap, BTreeSet, btree_map};

use sync_core::{FieldName, Mutation, RecordKey, SpaceId};

use super::{Session, session};
use crate::lists::List;
use crate::{Entry, OutboxStore, Result, Span, WriteId, stored};

/// The original id of the last write to each field.
type FieldWrites = BTreeMap<FieldName, u64>;

fn add_field_writes(field_writes: &mut FieldWrites, entry: &Entry, key: &RecordKey) {
    let changes =
        entry.mutations.iter().map(|mutation| &mutation.change).filter(|change| change.key == *key);
    for field in changes.flat_map(|change| change.operations.keys()) {
        let last = field_writes.entry(field.clone()).or_default();
        *last = entry.get_original_id().0.max(*last);
    }
}

impl<S: OutboxStore> Session<'_, S> {
    /// The field writes are stored under the name of the list of the record's undelivered writes.
    fn load_field_writes(&self, space: &SpaceId, key: &RecordKey) -> Result<FieldWrites> {
        Ok(session::value(self.store, &List::undelivered_to_record(space, key).0)?
            .unwrap_or_default())
    }

    /// Records the fields of a write that the server has, or may have, applied. Only records that
    /// have an undelivered write are tracked.
    pub fn record_field_writes(&mut self, entry: &Entry) -> Result<()> {
        if self.totals.undelivered == 0 {
            return Ok(());
        }
        for key in entry.keys() {
            let list = List::undelivered_to_record(&entry.space, key);
            if !self.list(&list, Span::Newest(1))?.is_empty() {
                let mut field_writes = self.load_field_writes(&entry.space, key)?;
                add_field_writes(&mut field_writes, entry, key);
                self.store.set_value(&list.0, Some(&stored::seal(&field_writes)?))?;
            }
        }
        Ok(())
    }

    /// Drops a record's field writes once it has no undelivered write left in `list`.
    pub fn drop_unneeded_field_writes(&mut self, list: &List) -> Result<()> {
        match self.list(list, Span::Newest(1))?.is_empty() {
            true => self.store.set_value(&list.0, None),
            false => Ok(()),
        }
    }

    /// Adds to `unseen_fields` each replaced field that a newer write has changed, or will change
    /// first. `requeued` and then its `followers` are about to move to the back of the queue.
    pub fn mark_superseded_fields(
        &mut self,
        requeued: &mut Entry,
        followers: &mut [Entry],
    ) -> Result<()> {
        let moving_writes = BTreeSet::from_iter(followers.iter().map(|follower| follower.write));
        let oldest =
            followers.iter().map(Entry::get_original_id).fold(requeued.get_original_id(), Ord::min);
        let mut writes_by_record = BTreeMap::<(SpaceId, RecordKey), FieldWrites>::new();
        for entry in [requeued].into_iter().chain(followers) {
            let original_id = entry.get_original_id().0;
            for Mutation { change, unseen_fields, .. } in &mut entry.mutations {
                let field_writes =
                    match writes_by_record.entry((entry.space.clone(), change.key.clone())) {
                        btree_map::Entry::Occupied(known) => known.into_mut(),
                        btree_map::Entry::Vacant(vacant) => vacant.insert(self.list_field_writes(
                            &entry.space,
                            &change.key,
                            oldest,
                            &moving_writes,
                        )?),
                    };
                for (field, operation) in &change.operations {
                    let last = field_writes.entry(field.clone()).or_default();
                    if operation.replaces() && *last > original_id {
                        unseen_fields.insert(field.clone());
                    }
                    *last = original_id.max(*last);
                }
            }
        }
        Ok(())
    }

    /// Returns a record's delivered field writes, merged with those of its pending writes that
    /// follow `after` and are not in `excluded`.
    fn list_field_writes(
        &mut self,
        space: &SpaceId,
        key: &RecordKey,
        after: WriteId,
        excluded: &BTreeSet<WriteId>,
    ) -> Result<FieldWrites> {
        let mut field_writes = self.load_field_writes(space, key)?;
        for write in self.list(&List::to_record(space, key), Span::After(after, usize::MAX))? {
            if !excluded.contains(&write)
                && let Some(pending) = self.load_pending(write)?
            {
                add_field_writes(&mut field_writes, &pending, key);
            }
        }
        Ok(field_writes)
    }
}
