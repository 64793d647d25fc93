//! The app's indexes: ordinary ones, and the full-text index of a type.
//!
//! A full-text index is an FTS5 table with no copy of the text, which triggers keep up to date. It is
//! built in steps: it covers the rows up to the number `built_through`, and the triggers leave the others
//! to the steps that are still to come.

use rusqlite::params;
use sync_core::{FieldName, RecordId, RecordKey, RecordType, SpaceId};

use super::tables::{self, RecordTable};
use super::{Tx, catalogue};
use crate::{Error, Result};

const COMPLETE: i64 = i64::MAX;

/// The full-text index of one table.
pub(crate) struct SearchIndex {
    number: i64,
    pub fields: Vec<FieldName>,
    built_through: i64,
}

impl SearchIndex {
    fn get_name(&self) -> String {
        format!("device_search_{}", self.number)
    }

    pub fn is_complete(&self) -> bool {
        self.built_through == COMPLETE
    }

    /// A `SELECT` of each record's id, its rank, and the column to `MATCH`.
    pub fn build_select_sql(&self, table: &RecordTable) -> String {
        let (name, records) = (self.get_name(), table.get_name());
        format!(
            "SELECT r.id, s.rank, s.{name} FROM main.{name} AS s CROSS JOIN main.{records} AS r ON r.number = s.rowid"
        )
    }

    /// The index's columns, and the values for them from the row named `row`.
    fn list_columns(&self, table: &RecordTable, row: &str) -> (String, String) {
        let columns = self.fields.iter().filter_map(|field| table.find_column(field.as_str()));
        let (names, values): (Vec<_>, Vec<_>) = columns
            .map(|index| (format!("c{index}"), format!("search_text({row}.c{index})")))
            .unzip();
        (names.join(", "), values.join(", "))
    }
}

/// Declares `fields` and indexes them together, unless they already are. With `is_full_text`, it
/// replaces the type's search index, and the caller must [finish building it](build_search_step).
pub(crate) fn create_index(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
    fields: &[FieldName],
    is_full_text: bool,
) -> Result<()> {
    let mut fields = fields.to_vec();
    if is_full_text {
        fields.sort();
        fields.dedup();
    }
    let table = catalogue::declare_fields(tx, space, record_type, &fields)?;
    if let Some(field) = fields.iter().find(|field| table.find_column(field.as_str()).is_none()) {
        return Err(Error::Sql(format!(
            "cannot index {field:?}: the type {record_type:?} has too many declared fields"
        )));
    }
    let fields_json = serde_json::to_string(&fields)?;
    let row = params![space.as_str(), record_type.as_str(), is_full_text, fields_json];
    let sql = "SELECT 1 FROM device_index WHERE space = ? AND type = ? AND is_full_text = ? AND fields = ?";
    if tx.exists(sql, row)? {
        return Ok(());
    }
    if is_full_text && let Some(earlier) = find_search_index(tx, &table)? {
        drop_search_index(tx, &earlier)?;
        tx.mark_table_changed(space, record_type);
    }
    if fields.is_empty() {
        return Ok(());
    }
    tx.execute(
        "INSERT INTO device_index (space, type, is_full_text, fields) VALUES (?, ?, ?, ?)",
        row,
    )?;
    let (number, records) = (tx.connection.last_insert_rowid(), table.get_name());
    if is_full_text {
        return create_search_table(tx, &table, &SearchIndex { number, fields, built_through: 0 });
    }
    let columns =
        Vec::from_iter(fields.iter().map(|field| table.build_field_sql(field.as_str()))).join(", ");
    Ok(tx
        .connection
        .execute_batch(&format!("CREATE INDEX device_index_{number} ON {records} ({columns})"))?)
}

fn create_search_table(tx: &Tx, table: &RecordTable, index: &SearchIndex) -> Result<()> {
    let (name, records) = (index.get_name(), table.get_name());
    let [(columns, old_values), (_, new_values)] =
        ["old", "new"].map(|row| index.list_columns(table, row));
    let built_through =
        format!("(SELECT built_through FROM device_index WHERE number = {})", index.number);
    let insert =
        format!("INSERT INTO {name} (rowid, {columns}) VALUES (new.number, {new_values});");
    let delete = format!(
        "INSERT INTO {name} ({name}, rowid, {columns}) VALUES ('delete', old.number, {old_values});"
    );
    let differences = Vec::from_iter(
        columns.split(", ").map(|column| format!("old.{column} IS NOT new.{column}")),
    );
    tx.connection.execute_batch(&format!(
        "CREATE VIRTUAL TABLE {name} USING fts5({columns}, content = '',
           tokenize = \"unicode61 remove_diacritics 0 categories 'L* N* M* Co'\");
         INSERT INTO {name} ({name}, rank) VALUES ('secure-delete', 1);
         CREATE TRIGGER {name}_insert AFTER INSERT ON {records} WHEN new.number <= {built_through} BEGIN {insert} END;
         CREATE TRIGGER {name}_delete AFTER DELETE ON {records} WHEN old.number <= {built_through} BEGIN {delete} END;
         CREATE TRIGGER {name}_update AFTER UPDATE ON {records} WHEN ({}) AND old.number <= {built_through}
           BEGIN {delete} {insert} END;",
        differences.join(" OR ")
    ))?;
    catalogue::advance_edition(tx)
}

fn drop_search_index(tx: &Tx, index: &SearchIndex) -> Result<()> {
    let name = index.get_name();
    tx.connection.execute_batch(&format!(
        "DROP TRIGGER {name}_insert; DROP TRIGGER {name}_delete; DROP TRIGGER {name}_update; DROP TABLE {name}"
    ))?;
    tx.execute("DELETE FROM device_index WHERE number = ?", [index.number])?;
    catalogue::advance_edition(tx)
}

pub(crate) fn find_search_index(tx: &Tx, table: &RecordTable) -> Result<Option<SearchIndex>> {
    let sql = "SELECT number, fields, built_through FROM main.device_index WHERE space = ? AND type = ? AND is_full_text";
    let decode = |row: &rusqlite::Row| {
        Ok(SearchIndex {
            number: row.get(0)?,
            fields: serde_json::from_str(row.get_ref(1)?.as_str()?)?,
            built_through: row.get(2)?,
        })
    };
    Ok(tx.select(sql, [table.space.as_str(), table.record_type.as_str()], decode)?.pop())
}

/// Adds the next rows to a type's search index, and returns whether any are left.
pub(crate) fn build_search_step(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
) -> Result<bool> {
    let Some(table) = tables::find_table(tx, space, record_type)? else { return Ok(false) };
    let Some(index) = find_search_index(tx, &table)?.filter(|index| !index.is_complete()) else {
        return Ok(false);
    };
    let (name, records, (columns, values)) =
        (index.get_name(), table.get_name(), index.list_columns(&table, "r"));
    let sql =
        format!("SELECT number FROM {records} WHERE number > ? ORDER BY number LIMIT 1 OFFSET +?");
    let mut last =
        tx.select(&sql, params![index.built_through, tx.database.step_records - 1], |row| {
            Ok(row.get(0)?)
        })?;
    let last = last.pop().unwrap_or(COMPLETE);
    let sql = format!(
        "INSERT INTO {name} (rowid, {columns}) SELECT number, {values} FROM {records} AS r WHERE number > ? AND number <= ?"
    );
    tx.execute(&sql, [index.built_through, last])?;
    tx.execute("UPDATE device_index SET built_through = ? WHERE number = ?", [last, index.number])?;
    if last == COMPLETE {
        tx.mark_table_changed(space, record_type);
        catalogue::advance_edition(tx)?;
    }
    Ok(last != COMPLETE)
}

/// The keys of up to `limit` records that match the typed `text`, best first.
pub(crate) fn search_keys(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
    text: &str,
    limit: usize,
) -> Result<Vec<RecordKey>> {
    let missing = || Error::NoSearchIndex(record_type.clone());
    let table = tables::find_table(tx, space, record_type)?.ok_or_else(missing)?;
    let name = find_search_index(tx, &table)?
        .filter(SearchIndex::is_complete)
        .ok_or_else(missing)?
        .get_name();
    let sql = format!(
        "SELECT r.id FROM (SELECT rowid, rank FROM {name} WHERE {name} MATCH search_query(?) ORDER BY rank LIMIT +?) AS s
         CROSS JOIN {} AS r ON r.number = s.rowid ORDER BY s.rank, r.id",
        table.get_name()
    );
    tx.select(&sql, params![text, i64::try_from(limit).unwrap_or(i64::MAX)], |row| {
        Ok(RecordKey {
            record_type: record_type.clone(),
            id: RecordId::new(row.get_ref(0)?.as_str()?)?,
        })
    })
}

/// Drops a space's record tables, and creates its declared ones again, empty and with their indexes.
pub(super) fn recreate_tables(tx: &Tx, space: &SpaceId) -> Result<()> {
    let sql =
        "DELETE FROM device_index WHERE space = ? RETURNING number, type, fields, is_full_text";
    let indexes =
        tx.select(sql, [space.as_str()], |row| Ok(<(i64, String, String, bool)>::try_from(row)?))?;
    tables::drop_tables(tx, space)?;
    for (number, ..) in indexes.iter().filter(|(.., is_full_text)| *is_full_text) {
        tx.connection.execute_batch(&format!("DROP TABLE device_search_{number}"))?;
    }
    tx.execute("DELETE FROM device_column WHERE space = ? AND NOT declared", [space.as_str()])?;
    catalogue::restore_tables(tx, Some(space))?;
    for (_, record_type, fields, is_full_text) in indexes {
        let record_type = RecordType::new(record_type)?;
        create_index(
            tx,
            space,
            &record_type,
            &serde_json::from_str::<Vec<_>>(&fields)?,
            is_full_text,
        )?;
        build_search_step(tx, space, &record_type)?;
    }
    Ok(())
}
