//! The replica's storage, on the device's own tables.
//!
//! What the replica knows of a record is in the first of these that has its key:
//!
//! 1. its [shadow](super::shadows), while it has an overlay;
//! 2. its [row](super::rows), while it is in a view;
//! 3. the replica's own tables, which also have each space's views and marks.

use std::collections::BTreeSet;

use rusqlite::params;
use serde::{Deserialize, Serialize};
use sync_client::{
    Content, ReplicaError, ReplicaRecord, ReplicaState, SpaceState, SqliteState, Update,
    ViewMembership,
};
use sync_core::{Conflict, Fields, Position, RecordKey, SpaceId, Version};

use super::rows::{self, NewRow};
use super::{Tx, read_key, shadows, tables};
use crate::{Error, Result};

/// A [`ReplicaRecord`] without its fields and conflicts.
#[derive(Serialize, Deserialize)]
pub(super) struct ReplicaMetadata {
    /// The content's version, if there is content.
    pub version: Option<Version>,
    highest: Version,
    deleted: Version,
    includes: Position,
    /// The id and generation of each view that contains the record.
    holds: Vec<(u64, u64)>,
}

impl From<&ReplicaRecord> for ReplicaMetadata {
    fn from(ReplicaRecord { content, highest, deleted, includes, holds }: &ReplicaRecord) -> Self {
        Self {
            version: content.as_ref().map(|content| content.version),
            highest: *highest,
            deleted: *deleted,
            includes: *includes,
            holds: holds.iter().map(|hold| (hold.view, hold.generation)).collect(),
        }
    }
}

impl ReplicaMetadata {
    pub fn into_known(self, content: Option<(Fields, Vec<Conflict>)>) -> ReplicaRecord {
        let Self { version, highest, deleted, includes, holds } = self;
        let content = version.zip(content).map(|(version, (fields, conflicts))| Content {
            version,
            fields,
            conflicts,
        });
        let holds = holds
            .into_iter()
            .map(|(view, generation)| ViewMembership { view, generation })
            .collect();
        ReplicaRecord { content, highest, deleted, includes, holds }
    }
}

pub(crate) struct DeviceReplica<'t, 'c>(pub(super) &'t Tx<'c>);

fn open_own_tables<'c>(tx: &Tx<'c>) -> SqliteState<'c> {
    SqliteState::new(tx.connection).without_savepoints()
}

fn to_replica_error(error: Error) -> ReplicaError {
    match error {
        Error::Replica(error) => error,
        Error::Storage(source) => ReplicaError::Storage(source),
        other => ReplicaError::Storage(other.into()),
    }
}

fn read_unshadowed(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    needs_content: bool,
) -> Result<Option<ReplicaRecord>> {
    let stored = match needs_content {
        true => rows::read_row(tx, space, key)?
            .map(|row| (row.state, Some((row.fields, row.conflicts)))),
        false => rows::read_state(tx, space, key)?.map(|state| (state, None)),
    };
    let Some((state, content)) = stored else { return Ok(None) };
    Ok(Some(postcard::from_bytes::<ReplicaMetadata>(&state)?.into_known(content)))
}

fn read_records(
    tx: &Tx,
    space: &SpaceId,
    keys: &[RecordKey],
    needs_content: bool,
) -> Result<Vec<ReplicaRecord>> {
    let may_have_shadows = keys.len() == 1 || shadows::has_any_shadow(tx, space)?;
    let (mut records, mut missing) = (Vec::with_capacity(keys.len()), Vec::new());
    for (index, key) in keys.iter().enumerate() {
        let mut known = None;
        if may_have_shadows {
            known = shadows::read_server_copy(tx, space, key, needs_content)?;
        }
        if known.is_none() {
            known = read_unshadowed(tx, space, key, needs_content)?;
        }
        missing.extend(known.is_none().then_some(index));
        records.push(known.unwrap_or_default());
    }
    let own_tables = open_own_tables(tx);
    if !missing.is_empty() && !own_tables.scan(space, None, 1)?.is_empty() {
        let missing_keys = Vec::from_iter(missing.iter().map(|index| keys[*index].clone()));
        for (index, known) in missing.into_iter().zip(own_tables.outlines(space, &missing_keys)?) {
            records[index] = known;
        }
    }
    Ok(records)
}

/// Stores records that have no overlay.
pub(super) fn write_unshadowed<'r>(
    tx: &Tx,
    space: &SpaceId,
    records: impl Iterator<Item = (&'r RecordKey, &'r ReplicaRecord)>,
) -> Result<()> {
    let mut without_content = Vec::new();
    for (key, known) in records {
        let state = postcard::to_stdvec(&ReplicaMetadata::from(known))?;
        let row = known.content.as_ref().map(|Content { fields, conflicts, .. }| NewRow {
            is_overlaid: false,
            state: &state,
            fields,
            conflicts,
        });
        if row.is_none() {
            without_content.push((key.clone(), known.clone()));
        }
        rows::write_row(tx, space, key, row)?;
    }
    if !without_content.is_empty() {
        open_own_tables(tx).write_records(space, &without_content)?;
    }
    Ok(())
}

fn write_records(tx: &Tx, space: &SpaceId, records: &[(RecordKey, ReplicaRecord)]) -> Result<()> {
    let may_have_shadows = !records.is_empty() && shadows::has_any_shadow(tx, space)?;
    let mut unshadowed = Vec::with_capacity(records.len());
    for (key, known) in records {
        if may_have_shadows && shadows::has_shadow(tx, space, key)? {
            shadows::write_server_copy(tx, space, key, known)?;
        } else {
            unshadowed.push((key, known));
        }
    }
    write_unshadowed(tx, space, unshadowed.into_iter())
}

fn scan_records(
    tx: &Tx,
    space: &SpaceId,
    after: Option<&RecordKey>,
    limit: usize,
    needs_content: bool,
) -> Result<Vec<(RecordKey, ReplicaRecord)>> {
    let (after_type, after_id) =
        after.map_or(("", ""), |key| (key.record_type.as_str(), key.id.as_str()));
    let mut keys = BTreeSet::new();
    if let Some(table) =
        after.map_or(Ok(None), |key| tables::find_table(tx, space, &key.record_type))?
    {
        keys.extend(rows::list_keys(tx, &table, after_id, limit)?);
    }
    let mut last_type = after_type.to_owned();
    while keys.len() < limit
        && let Some(table) = tables::find_next_table(tx, space, &last_type)?
    {
        keys.extend(rows::list_keys(tx, &table, "", limit - keys.len())?);
        last_type = table.record_type.as_str().into();
    }
    let sql = "SELECT type, id FROM device_shadow WHERE space = ? AND (type, id) > (?, ?) ORDER BY type, id LIMIT +?";
    keys.extend(tx.select(sql, params![space.as_str(), after_type, after_id, limit], read_key)?);
    keys.extend(open_own_tables(tx).scan(space, after, limit)?.into_iter().map(|(key, _)| key));
    let keys = Vec::from_iter(keys.into_iter().take(limit));
    let records = read_records(tx, space, &keys, needs_content)?;
    Ok(keys.into_iter().zip(records).collect())
}

impl ReplicaState for DeviceReplica<'_, '_> {
    /// The device's transaction is rolled back after any error.
    fn atomically<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> sync_client::Result<T>,
    ) -> sync_client::Result<T> {
        work(self)
    }

    fn spaces(&self) -> sync_client::Result<Vec<SpaceId>> {
        open_own_tables(self.0).spaces()
    }

    fn space(&self, space: &SpaceId) -> sync_client::Result<SpaceState> {
        open_own_tables(self.0).space(space)
    }

    fn history(&self, space: &SpaceId) -> sync_client::Result<u64> {
        open_own_tables(self.0).history(space)
    }

    fn records(
        &self,
        space: &SpaceId,
        keys: &[RecordKey],
    ) -> sync_client::Result<Vec<ReplicaRecord>> {
        read_records(self.0, space, keys, true).map_err(to_replica_error)
    }

    fn outlines(
        &self,
        space: &SpaceId,
        keys: &[RecordKey],
    ) -> sync_client::Result<Vec<ReplicaRecord>> {
        read_records(self.0, space, keys, false).map_err(to_replica_error)
    }

    fn scan(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> sync_client::Result<Vec<(RecordKey, ReplicaRecord)>> {
        scan_records(self.0, space, after, limit, true).map_err(to_replica_error)
    }

    fn scan_outlines(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> sync_client::Result<Vec<(RecordKey, ReplicaRecord)>> {
        scan_records(self.0, space, after, limit, false).map_err(to_replica_error)
    }

    /// The caller drops the space's record tables and shadows.
    fn erase(&mut self, space: &SpaceId) -> sync_client::Result<()> {
        open_own_tables(self.0).erase(space)
    }

    fn write(&mut self, space: &SpaceId, update: Update) -> sync_client::Result<()> {
        open_own_tables(self.0).write(space, Update { space: update.space, records: &[] })?;
        write_records(self.0, space, update.records).map_err(to_replica_error)
    }
}
