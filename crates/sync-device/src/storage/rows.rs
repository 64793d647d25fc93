//! Reading and writing the rows of the [record tables](super::tables), which are the visible records.

use std::ops::ControlFlow;

use rusqlite::params;
use sync_core::{Conflict, Fields, RecordId, RecordKey, SpaceId};

use super::tables::{self, HAS_CONFLICTS, IS_OVERLAID, RecordTable};
use super::{Tx, bind_key, catalogue, columns};
use crate::Result;

/// A live record, with its pending writes applied.
pub(super) struct RecordRow {
    /// Whether the record has a [shadow](super::shadows), which then stores the metadata instead of `state`.
    pub is_overlaid: bool,
    /// The encoded [`ReplicaMetadata`](super::replica::ReplicaMetadata).
    pub state: Vec<u8>,
    pub fields: Fields,
    pub conflicts: Vec<Conflict>,
}

/// A [`RecordRow`] to write.
pub(super) struct NewRow<'a> {
    pub is_overlaid: bool,
    pub state: &'a [u8],
    pub fields: &'a Fields,
    pub conflicts: &'a [Conflict],
}

/// The SQL statements for one table, built once per transaction.
pub(super) struct Statements {
    select_state: String,
    select_row: String,
    upsert: String,
}

fn list_row_columns(table: &RecordTable) -> String {
    let fields = String::from_iter((0..table.count_columns()).map(|index| format!(", c{index}")));
    format!("flags, state, kinds, extra{fields}")
}

impl Statements {
    pub fn build(table: &RecordTable) -> Self {
        let (name, columns) = (table.get_name(), list_row_columns(table));
        let values =
            Vec::from_iter((0..table.count_columns() + 4).map(|index| format!("?{}", index + 2)))
                .join(", ");
        Self {
            select_state: format!("SELECT state FROM {name} WHERE id = ?"),
            select_row: format!("SELECT {columns} FROM {name} WHERE id = ?"),
            upsert: format!(
                "INSERT INTO {name} (id, {columns}) VALUES (?1, {values}) ON CONFLICT DO UPDATE SET ({columns}) = ({values})"
            ),
        }
    }
}

fn decode_row(
    tx: &Tx,
    table: &RecordTable,
    key: &RecordKey,
    row: &rusqlite::Row,
) -> Result<RecordRow> {
    let flags: u8 = row.get(0)?;
    let mut conflicts = Vec::new();
    if flags & HAS_CONFLICTS != 0 {
        let sql = "SELECT conflicts FROM device_conflict WHERE space = ? AND type = ? AND id = ?";
        let decode = |row: &rusqlite::Row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?);
        conflicts = tx.select(sql, bind_key(&table.space, key), decode)?.pop().unwrap_or_default();
    }
    let fields = columns::decode_fields(table, row, 2)?;
    Ok(RecordRow { is_overlaid: flags & IS_OVERLAID != 0, state: row.get(1)?, fields, conflicts })
}

pub(super) fn read_row(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<Option<RecordRow>> {
    let Some(table) = tables::find_table(tx, space, &key.record_type)? else { return Ok(None) };
    let decode = |row: &rusqlite::Row| decode_row(tx, &table, key, row);
    Ok(tx.select(&table.get_statements().select_row, [table.to_stored_id(&key.id)], decode)?.pop())
}

/// Reads only [`RecordRow::state`].
pub(super) fn read_state(tx: &Tx, space: &SpaceId, key: &RecordKey) -> Result<Option<Vec<u8>>> {
    let Some(table) = tables::find_table(tx, space, &key.record_type)? else { return Ok(None) };
    Ok(tx
        .select(&table.get_statements().select_state, [table.to_stored_id(&key.id)], |row| {
            Ok(row.get(0)?)
        })?
        .pop())
}

/// Visits the rows of `table` in the order of their ids, until `visit` breaks.
pub(super) fn visit_rows<B>(
    tx: &Tx,
    table: &RecordTable,
    mut visit: impl FnMut(RecordKey, RecordRow) -> Result<ControlFlow<B>>,
) -> Result<ControlFlow<B>> {
    let (columns, id, source) =
        (list_row_columns(table), table.build_id_sql(), table.build_source_sql());
    let mut select = tx
        .connection
        .prepare_cached(&format!("SELECT {columns}, {id} FROM {source} ORDER BY r.id"))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let id = RecordId::new(row.get_ref(table.count_columns() + 4)?.as_str()?)?;
        let key = RecordKey { record_type: table.record_type.clone(), id };
        let record = decode_row(tx, table, &key, row)?;
        if let ControlFlow::Break(value) = visit(key, record)? {
            return Ok(ControlFlow::Break(value));
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// Up to `limit` keys of `table` after the id `after`, in order.
pub(super) fn list_keys(
    tx: &Tx,
    table: &RecordTable,
    after: &str,
    limit: usize,
) -> Result<Vec<RecordKey>> {
    let sql = format!(
        "SELECT {} FROM {} AND r.id > ? ORDER BY r.id LIMIT +?",
        table.build_id_sql(),
        table.build_source_sql()
    );
    tx.select(&sql, params![table.get_id_prefix() + after, limit], |row| {
        Ok(RecordKey {
            record_type: table.record_type.clone(),
            id: RecordId::new(row.get_ref(0)?.as_str()?)?,
        })
    })
}

/// Inserts or replaces a record's row, or deletes it if no row is given.
pub(super) fn write_row(
    tx: &Tx,
    space: &SpaceId,
    key: &RecordKey,
    row: Option<NewRow>,
) -> Result<()> {
    if let Some(changes) = &tx.table_changes {
        let earlier = read_row(tx, space, key)?.map(|row| row.fields);
        changes.borrow_mut().add_row(
            space,
            &key.record_type,
            earlier.as_ref(),
            row.as_ref().map(|row| row.fields),
        );
    }
    match row.as_ref().map(|row| row.conflicts) {
        Some(conflicts @ [_, ..]) => {
            let [space, record_type, id] = bind_key(space, key);
            let row = [space, record_type, id, &serde_json::to_string(conflicts)?];
            tx.execute("REPLACE INTO device_conflict VALUES (?, ?, ?, ?)", row)?;
            tx.has_conflicts.set(Some(true));
        }
        _ if has_any_conflict(tx)? => {
            tx.execute(
                "DELETE FROM device_conflict WHERE space = ? AND type = ? AND id = ?",
                bind_key(space, key),
            )?;
        }
        _ => {}
    }
    match (row, tables::find_table(tx, space, &key.record_type)?) {
        (Some(row), _) => upsert_row(tx, space, key, &row),
        (None, Some(table)) => delete_row(tx, &table, key),
        (None, None) => Ok(()),
    }
}

fn has_any_conflict(tx: &Tx) -> Result<bool> {
    let has_conflicts = tx
        .has_conflicts
        .get()
        .map_or_else(|| tx.exists("SELECT 1 FROM device_conflict", []), Ok)?;
    tx.has_conflicts.set(Some(has_conflicts));
    Ok(has_conflicts)
}

fn delete_row(tx: &Tx, table: &RecordTable, key: &RecordKey) -> Result<()> {
    tx.execute(
        &format!("DELETE FROM {} WHERE id = ?", table.get_name()),
        [table.to_stored_id(&key.id)],
    )
    .map(drop)
}

fn upsert_row(tx: &Tx, space: &SpaceId, key: &RecordKey, row: &NewRow) -> Result<()> {
    let members = Vec::from_iter(row.fields.iter_json());
    let names = || members.iter().map(|(field, _)| &**field);
    let mut table = catalogue::register_fields(tx, space, &key.record_type, names())?;
    if table.universal_id.is_some() && !names().any(|field| table.is_universal(field)) {
        let mut updated = RecordTable::clone(&table);
        updated.universal_id = None;
        table = tables::save_table(tx, updated)?;
    }
    let cells = columns::encode_fields(&table, &members)?;
    let flags = u8::from(row.is_overlaid) * IS_OVERLAID
        + u8::from(!row.conflicts.is_empty()) * HAS_CONFLICTS;
    let id = table.to_stored_id(&key.id);
    let leading = params![id, flags, row.state, cells.kinds, cells.extra].to_vec();
    let values = cells.values.iter().map(|value| value as &dyn rusqlite::ToSql);
    tx.execute(
        &table.get_statements().upsert,
        rusqlite::params_from_iter(leading.into_iter().chain(values)),
    )
    .map(drop)
}

/// Moves a type's rows from the layout `earlier` to its present one.
pub(super) fn rewrite_rows(tx: &Tx, earlier: &RecordTable) -> Result<()> {
    for key in list_keys(tx, earlier, "", i64::MAX as usize)? {
        let decode = |row: &rusqlite::Row| decode_row(tx, earlier, &key, row);
        for row in tx.select(
            &earlier.get_statements().select_row,
            [earlier.to_stored_id(&key.id)],
            decode,
        )? {
            if earlier.is_shared {
                delete_row(tx, earlier, &key)?;
            }
            let RecordRow { is_overlaid, state, fields, conflicts } = &row;
            upsert_row(
                tx,
                &earlier.space,
                &key,
                &NewRow { is_overlaid: *is_overlaid, state, fields, conflicts },
            )?;
        }
    }
    Ok(())
}
