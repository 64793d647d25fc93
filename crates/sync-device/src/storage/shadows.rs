//! The *shadow* of a record that has an overlay: the state that its row does not store.
//!
//! A record's row has its fields with pending writes applied. Its shadow has the server's copy, as only the fields in
//! which that differs, and the state of the overlay. So a local write changes one small row and one record, and a
//! record with no pending writes is stored once.

use std::collections::BTreeSet;

use rusqlite::params;
use serde::{Deserialize, Serialize};
use sync_client::ReplicaRecord;
use sync_core::{FieldMap, FieldName, Fields, RecordKey, SpaceId, Value, Version};

use super::replica::{self, ReplicaMetadata};
use super::rows::{self, NewRow};
use super::{Tx, bind_key};
use crate::Result;
use crate::domain::{PendingBases, VisibleRecord};

/// The server's copy of a record, relative to its row.
#[derive(Serialize, Deserialize)]
struct ServerCopy {
    metadata: ReplicaMetadata,
    /// The conflicts as JSON, or an empty string.
    conflicts: String,
    /// Each field that differs, with the server's value as JSON unless it is absent.
    differences: Vec<(String, Option<String>)>,
}

fn encode_server_copy(known: &ReplicaRecord, visible: Option<&FieldMap>) -> Result<Vec<u8>> {
    let mut copy =
        ServerCopy { metadata: known.into(), conflicts: String::new(), differences: Vec::new() };
    if let Some(content) = &known.content {
        let (server, empty) = (content.fields.to_map(), FieldMap::new());
        let visible = visible.unwrap_or(&empty);
        for field in BTreeSet::from_iter(server.keys().chain(visible.keys())) {
            if server.get(field) != visible.get(field) {
                copy.differences.push((
                    field.to_string(),
                    server.get(field).map(|value| value.as_json().into()),
                ));
            }
        }
        if !content.conflicts.is_empty() {
            copy.conflicts = serde_json::to_string(&content.conflicts)?;
        }
    }
    Ok(postcard::to_stdvec(&copy)?)
}

fn read_visible_fields(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<Option<FieldMap>> {
    Ok(rows::read_row(tx, space, key)?.map(|row| row.fields.to_map()))
}

pub(super) fn has_any_shadow(tx: &Tx, space: &SpaceId) -> Result<bool> {
    tx.exists("SELECT 1 FROM device_shadow WHERE space = ?", [space.as_str()])
}

pub(super) fn has_shadow(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<bool> {
    tx.exists(
        "SELECT 1 FROM device_shadow WHERE space = ? AND type = ? AND id = ?",
        bind_key(space, key),
    )
}

/// What the replica knows of a record, if that has a shadow.
pub(super) fn read_server_copy(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    needs_content: bool,
) -> Result<Option<ReplicaRecord>> {
    let sql = "SELECT server_copy FROM device_shadow WHERE space = ? AND type = ? AND id = ?";
    let decode =
        |row: &rusqlite::Row| Ok(postcard::from_bytes::<ServerCopy>(row.get_ref(0)?.as_blob()?)?);
    let Some(copy) = tx.select(sql, bind_key(space, key), decode)?.pop() else { return Ok(None) };
    if !needs_content || copy.metadata.version.is_none() {
        return Ok(Some(copy.metadata.into_known(None)));
    }
    let mut fields = read_visible_fields(tx, space, key)?.unwrap_or_default();
    for (field, json) in copy.differences {
        match json {
            Some(json) => fields.insert(FieldName::new(field)?, json.parse::<Value>()?),
            None => fields.remove(field.as_str()),
        };
    }
    let conflicts =
        if copy.conflicts.is_empty() { Vec::new() } else { serde_json::from_str(&copy.conflicts)? };
    Ok(Some(copy.metadata.into_known(Some((Fields::from(&fields), conflicts)))))
}

/// Replaces the server's copy under an overlay. The caller must then bring the overlay up to date.
pub(super) fn write_server_copy(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
) -> Result<()> {
    let copy = encode_server_copy(known, read_visible_fields(tx, space, key)?.as_ref())?;
    let [space, record_type, id] = bind_key(space, key);
    let sql = "UPDATE device_shadow SET server_copy = ? WHERE space = ? AND type = ? AND id = ?";
    tx.execute(sql, params![copy, space, record_type, id]).map(drop)
}

/// A shadow, without the server's copy.
pub(super) struct Overlay {
    pub version: Version,
    pub reached: Version,
    pub layers: usize,
    pub is_pending: bool,
    pub covered: PendingBases,
}

pub(super) fn read_overlay(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<Option<Overlay>> {
    let sql = "SELECT version, reached, layers, pending, covered FROM device_shadow WHERE space = ? AND type = ? AND id = ?";
    let decode = |row: &rusqlite::Row| {
        Ok(Overlay {
            version: Version(row.get(0)?),
            reached: Version(row.get(1)?),
            layers: row.get(2)?,
            is_pending: row.get(3)?,
            covered: postcard::from_bytes(row.get_ref(4)?.as_blob()?)?,
        })
    };
    Ok(tx.select(sql, bind_key(space, key), decode)?.pop())
}

/// Notifies the watchers if a record's pending flag is about to change.
pub(super) fn track_pending(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    is_pending: bool,
) -> Result<()> {
    if let Some(changes) = &tx.table_changes
        && read_overlay(tx, space, key)?.is_some_and(|overlay| overlay.is_pending) != is_pending
        && rows::read_state(tx, space, key)?.is_some()
    {
        changes.borrow_mut().add_pending(space, &key.record_type);
    }
    Ok(())
}

/// Stores a record as `visible`, over the server's copy `known`. `fields` is its fields as text.
pub(super) fn write_overlaid(
    tx: &mut Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
    (visible, fields): (&VisibleRecord, Option<&Fields>),
    is_pending: bool,
) -> Result<()> {
    track_pending(tx, space, key, is_pending)?;
    let copy = encode_server_copy(known, visible.fields.as_ref())?;
    let covered = postcard::to_stdvec(&visible.covered)?;
    let [space_id, record_type, id] = bind_key(space, key);
    tx.execute(
        "REPLACE INTO device_shadow VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        params![
            space_id,
            record_type,
            id,
            visible.version.0,
            visible.reached.0,
            visible.layers,
            is_pending,
            covered,
            copy
        ],
    )?;
    // `state` is not read while there is a shadow. Keeping it keeps the row's size, and so its page.
    let state = postcard::to_stdvec(&ReplicaMetadata::from(known))?;
    let row = fields.map(|fields| NewRow {
        is_overlaid: true,
        state: &state,
        fields,
        conflicts: &visible.conflicts,
    });
    tx.mark_changed(space, key);
    rows::write_row(tx, space, key, row)
}

/// Drops a record's overlay, if it has one, so that the server's copy `known` becomes visible.
pub(super) fn remove_overlay(
    tx: &mut Tx,
    space: &SpaceId,
    key: &RecordKey,
    known: &ReplicaRecord,
) -> Result<()> {
    tx.mark_changed(space, key);
    track_pending(tx, space, key, false)?;
    if tx.execute(
        "DELETE FROM device_shadow WHERE space = ? AND type = ? AND id = ?",
        bind_key(space, key),
    )? > 0
    {
        replica::write_unshadowed(tx, space, [(key, known)].into_iter())?;
    }
    Ok(())
}
