//! Reading records as the app sees them.

use std::ops::ControlFlow;

use sync_core::{Conflict, Fields, RecordKey, RecordType, SpaceId, Version};

use super::replica::ReplicaMetadata;
use super::rows::{self, RecordRow};
use super::{Tx, read_key, shadows, tables};
use crate::Result;
use crate::domain::PendingBases;

/// A live record, with its pending writes applied.
pub(crate) struct StoredRecord {
    pub key: RecordKey,
    pub version: Version,
    pub fields: Fields,
    pub conflicts: Vec<Conflict>,
    pub is_pending: bool,
    pub covered: PendingBases,
}

fn complete_row(tx: &Tx, space: &SpaceId, key: RecordKey, row: RecordRow) -> Result<StoredRecord> {
    let RecordRow { is_overlaid, state, fields, conflicts } = row;
    let overlay = if is_overlaid { shadows::read_overlay(tx, space, &key)? } else { None };
    let (version, is_pending, covered) = match overlay {
        Some(overlay) => (overlay.version, overlay.is_pending, overlay.covered),
        None => (
            postcard::from_bytes::<ReplicaMetadata>(&state)?.version.unwrap_or_default(),
            false,
            PendingBases::default(),
        ),
    };
    Ok(StoredRecord { key, version, fields, conflicts, is_pending, covered })
}

pub(crate) fn get_record(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
) -> Result<Option<StoredRecord>> {
    rows::read_row(tx, space, key)?.map(|row| complete_row(tx, space, key.clone(), row)).transpose()
}

/// Visits the records of one type or of all, in the order of type and id, until `visit` breaks.
pub(crate) fn visit_records<B>(
    tx: &Tx,
    space: &SpaceId,
    record_type: Option<&RecordType>,
    mut visit: impl FnMut(StoredRecord) -> ControlFlow<B>,
) -> Result<Option<B>> {
    let mut next = match record_type {
        Some(record_type) => tables::find_table(tx, space, record_type)?,
        None => tables::find_next_table(tx, space, "")?,
    };
    while let Some(table) = next {
        let flow = rows::visit_rows(tx, &table, |key, row| {
            complete_row(tx, space, key, row).map(&mut visit)
        })?;
        if flow.is_break() || record_type.is_some() {
            return Ok(flow.break_value());
        }
        next = tables::find_next_table(tx, space, table.record_type.as_str())?;
    }
    Ok(None)
}

pub(crate) fn list_conflicted_records(tx: &Tx, space: &SpaceId) -> Result<Vec<StoredRecord>> {
    let keys = tx.select(
        "SELECT type, id FROM device_conflict WHERE space = ? ORDER BY type, id",
        [space.as_str()],
        read_key,
    )?;
    keys.iter().filter_map(|key| get_record(tx, space, key).transpose()).collect()
}

/// The number of contested fields in all spaces.
pub(crate) fn count_conflicts(tx: &Tx) -> Result<u64> {
    let sql = "SELECT coalesce(sum(json_array_length(conflicts)), 0) FROM device_conflict";
    Ok(tx.select(sql, [], |row| Ok(row.get::<_, u64>(0)?))?.into_iter().sum())
}
