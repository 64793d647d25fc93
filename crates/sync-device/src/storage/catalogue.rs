//! Which types and fields each space has had, and which of them the app has declared.
//!
//! They are registered as records arrive, so that no query has to read all records to find out.

use std::rc::Rc;

use sync_core::{FieldName, RecordType, SpaceId};

use super::tables::{self, RecordTable};
use super::{Tx, rows};
use crate::Result;

const EDITION: &str = "catalogue_edition";
/// No field has an empty name, so the empty name represents the type itself.
const TYPE_ITSELF: &str = "";

/// A type or a field.
#[derive(Clone)]
pub(crate) struct Name {
    pub text: String,
    pub is_declared: bool,
}

/// A number that changes whenever a table, a column, a declaration or a search index does.
pub(crate) fn get_edition(tx: &Tx) -> Result<u64> {
    Ok(tx.get_setting(EDITION)?.and_then(|text| text.parse().ok()).unwrap_or(0))
}

pub(super) fn advance_edition(tx: &Tx) -> Result<()> {
    tx.set_setting(EDITION, &(get_edition(tx)? + 1).to_string())
}

/// Registers a type and these fields of it, and returns its table.
pub(super) fn register_fields<'f>(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
    fields: impl Iterator<Item = &'f str>,
) -> Result<Rc<RecordTable>> {
    let table = tables::find_table(tx, space, record_type)?;
    // A field that has a column is registered already.
    let has_column =
        |field: &str| table.as_ref().is_some_and(|table| table.find_column(field).is_some());
    let fields = Vec::from_iter(fields.filter(|field| !has_column(field)));
    let mut added_count = 0;
    for field in table.is_none().then_some(&TYPE_ITSELF).into_iter().chain(&fields) {
        let row = [space.as_str(), record_type.as_str(), field];
        if !tx
            .exists("SELECT 1 FROM device_column WHERE space = ? AND type = ? AND field = ?", row)?
        {
            added_count +=
                tx.execute("INSERT INTO device_column (space, type, field) VALUES (?, ?, ?)", row)?;
        }
    }
    if added_count > 0 {
        advance_edition(tx)?;
    }
    match table {
        Some(table) if fields.is_empty() || !table.has_room() => Ok(table),
        _ => tables::extend_table(tx, space, record_type, &fields, false),
    }
}

/// Declares a type and these fields of it, and returns its table, in which each has a column.
pub(crate) fn declare_fields(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
    fields: &[FieldName],
) -> Result<Rc<RecordTable>> {
    let fields = Vec::from_iter(fields.iter().map(FieldName::as_str));
    let earlier = tables::find_table(tx, space, record_type)?.filter(|table| !table.has_room());
    let mut needs_rewrite = earlier.as_ref().is_some_and(|table| table.is_shared);
    for field in [&TYPE_ITSELF].into_iter().chain(&fields) {
        let row = [space.as_str(), record_type.as_str(), field];
        let is_registered = tx.exists(
            "SELECT 1 FROM device_column WHERE space = ? AND type = ? AND field = ?",
            row,
        )?;
        let sql = "INSERT INTO device_column (space, type, field, declared) VALUES (?, ?, ?, 1)
                   ON CONFLICT DO UPDATE SET declared = 1 WHERE NOT declared";
        if tx.execute(sql, row)? > 0 {
            advance_edition(tx)?;
            tx.mark_table_changed(space, record_type);
        }
        let is_in_extra = |table: &Rc<RecordTable>| {
            is_registered && *field != TYPE_ITSELF && table.find_column(field).is_none()
        };
        needs_rewrite |= earlier.as_ref().is_some_and(is_in_extra);
    }
    let table = tables::extend_table(tx, space, record_type, &fields, true)?;
    match earlier.filter(|earlier| {
        needs_rewrite && (earlier.is_shared || earlier.count_columns() < table.count_columns())
    }) {
        Some(earlier) => rows::rewrite_rows(tx, &earlier).map(|()| table),
        None => Ok(table),
    }
}

/// Creates the table of every type and the column of every declared field, in `space` or in all spaces.
pub(super) fn restore_tables(tx: &Tx, space: Option<&SpaceId>) -> Result<()> {
    for (space, Name { text, is_declared }) in list_types(tx, space)? {
        let record_type = RecordType::new(text)?;
        let fields = list_fields(tx, &space, &record_type)?;
        let declared = Vec::from_iter(
            fields.iter().filter(|field| field.is_declared).map(|field| field.text.as_str()),
        );
        tables::extend_table(tx, &space, &record_type, &declared, is_declared)?;
    }
    Ok(())
}

/// The types of `space`, or of all spaces.
pub(crate) fn list_types(tx: &Tx, space: Option<&SpaceId>) -> Result<Vec<(SpaceId, Name)>> {
    let condition = if space.is_some() { "space = ?" } else { "? IS NULL" };
    let sql = format!(
        "SELECT space, type, declared FROM main.device_column WHERE field = '' AND {condition}"
    );
    tx.select(&sql, [space.map(SpaceId::as_str)], |row| {
        Ok((
            SpaceId::new(row.get_ref(0)?.as_str()?)?,
            Name { text: row.get(1)?, is_declared: row.get(2)? },
        ))
    })
}

pub(crate) fn list_fields(tx: &Tx, space: &SpaceId, record_type: &RecordType) -> Result<Vec<Name>> {
    let sql =
        "SELECT field, declared FROM main.device_column WHERE space = ? AND type = ? AND field > ?";
    tx.select(sql, [space.as_str(), record_type.as_str(), TYPE_ITSELF], |row| {
        Ok(Name { text: row.get(0)?, is_declared: row.get(1)? })
    })
}

/// Finds the number of a row that has `field`, or of any row if `field` is `None`. The search begins at `hint`.
pub(crate) fn find_row_with(
    tx: &Tx,
    table: &RecordTable,
    field: Option<&str>,
    hint: i64,
) -> Result<Option<i64>> {
    let condition = field.map_or("1".into(), |field| table.build_presence_sql(field));
    for range in [">=", "<"] {
        let sql = format!(
            "SELECT number FROM {} AND number {range} ? AND {condition} LIMIT 1",
            table.build_source_sql()
        );
        if let Some(number) = tx.select(&sql, [hint], |row| Ok(row.get(0)?))?.pop() {
            return Ok(Some(number));
        }
    }
    Ok(None)
}
