//! The tables that store the records: one for each type of each space, with a column for each field.
//!
//! The app's SQL then costs what it would on tables of the app's own. Tables and columns are added as records arrive,
//! and are named by number, so no name from a record is ever an identifier here.
//!
//! Any user can send any number of types and fields, so both have a limit. Past it, a field is stored in its row's
//! `extra`, and a type in one table that is shared. Both stay queryable, and move to a column or table of their own if
//! the app declares them.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use rusqlite::params;
use sync_core::{RecordId, RecordType, SpaceId};

use super::rows::Statements;
use super::{Tx, catalogue, columns};
use crate::Result;

/// Limited because opening the database reads the definitions of all tables.
const MAX_UNDECLARED_TABLES: u64 = 500;
/// Limited because each column costs one byte in every row of its table, even where it is null.
const MAX_UNDECLARED_COLUMNS: usize = 128;
/// Well below SQLite's own limit.
const MAX_COLUMNS: usize = 1000;
pub(super) const SHARED_TABLE: &str = "device_record_shared";

/// In a row's `flags`: the record has a row in `device_shadow`, or in `device_conflict`.
pub(super) const IS_OVERLAID: u8 = 1;
pub(super) const HAS_CONFLICTS: u8 = 2;

#[derive(Clone)]
pub(crate) struct RecordTable {
    pub(super) number: i64,
    pub(super) space: SpaceId,
    pub(super) record_type: RecordType,
    pub(super) is_shared: bool,
    /// The index of each field's column, which is named `c0`, `c1` and so on.
    columns: BTreeMap<String, usize>,
    /// A field named `id`, in any letter case, that every record has had.
    pub(super) universal_id: Option<String>,
    statements: OnceCell<Rc<Statements>>,
}

pub(super) fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn quote_path(field: &str) -> String {
    quote_text(&format!("$.{}", serde_json::Value::from(field)))
}

/// `id` has no type, because SQLite would use no index of a field to compare it with a typed column.
pub(super) fn build_definition(name: &str, column_count: usize) -> String {
    let columns = String::from_iter((0..column_count).map(|index| format!(", c{index}")));
    format!(
        "CREATE TABLE {name} (number INTEGER PRIMARY KEY, id NOT NULL UNIQUE, flags, state, kinds, extra{columns})"
    )
}

impl RecordTable {
    pub(super) fn get_name(&self) -> String {
        if self.is_shared { SHARED_TABLE.into() } else { format!("device_record_{}", self.number) }
    }

    pub(super) fn get_statements(&self) -> &Statements {
        self.statements.get_or_init(|| Statements::build(self).into())
    }

    /// The prefix of every value in the `id` column.
    pub(super) fn get_id_prefix(&self) -> String {
        if self.is_shared { format!("{}:", self.number) } else { String::new() }
    }

    pub(super) fn to_stored_id(&self, id: &RecordId) -> String {
        self.get_id_prefix() + id.as_str()
    }

    pub(super) fn count_columns(&self) -> usize {
        self.columns.len()
    }

    pub(crate) fn find_column(&self, field: &str) -> Option<usize> {
        self.columns.get(field).copied()
    }

    /// Each field that has a column, with its index, in the order of the fields' names.
    pub(super) fn iter_columns(&self) -> impl Iterator<Item = (&str, usize)> {
        self.columns.iter().map(|(field, index)| (field.as_str(), *index))
    }

    /// The SQL that follows `FROM`, and ends in a condition. The table has the alias `r`.
    pub(crate) fn build_source_sql(&self) -> String {
        let number = self.number;
        let condition = if self.is_shared {
            format!("r.id > '{number}:' AND r.id < '{number};'")
        } else {
            "1".into()
        };
        format!("main.{} AS r WHERE {condition}", self.get_name())
    }

    pub(crate) fn build_id_sql(&self) -> String {
        if self.is_shared {
            format!("substr(r.id, {})", self.get_id_prefix().len() + 1)
        } else {
            "r.id".into()
        }
    }

    pub(crate) fn build_space_sql(&self) -> String {
        quote_text(self.space.as_str())
    }

    pub(crate) fn build_pending_sql(&self) -> String {
        format!(
            "CASE WHEN r.flags & {IS_OVERLAID} THEN (SELECT s.pending FROM main.device_shadow AS s
               WHERE s.space = {} AND s.type = {} AND s.id = +{}) ELSE 0 END",
            self.build_space_sql(),
            quote_text(self.record_type.as_str()),
            self.build_id_sql()
        )
    }

    pub(crate) fn build_field_sql(&self, field: &str) -> String {
        match self.find_column(field) {
            Some(index) => format!("c{index}"),
            None => format!("(extra ->> {})", quote_path(field)),
        }
    }

    /// A condition that holds where the record has `field`, also if that is null.
    pub(crate) fn build_presence_sql(&self, field: &str) -> String {
        match self.find_column(field) {
            Some(index) => format!(
                "(c{index} IS NOT NULL OR unicode(substr(kinds, {}, 1)) IS {})",
                index + 1,
                columns::NULL
            ),
            None => format!("json_type(extra, {}) IS NOT NULL", quote_path(field)),
        }
    }

    /// Whether `field` is known to be in every record.
    pub(crate) fn is_universal(&self, field: &str) -> bool {
        self.universal_id.as_deref() == Some(field)
    }

    /// Whether SQLite can build an automatic index on `field` for a join.
    pub(crate) fn is_indexable(&self, field: &str) -> bool {
        self.find_column(field).is_some()
    }

    /// Whether the table has room for another field's column.
    pub(super) fn has_room(&self) -> bool {
        !self.is_shared && self.count_columns() < MAX_UNDECLARED_COLUMNS
    }
}

pub(crate) fn find_table(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
) -> Result<Option<Rc<RecordTable>>> {
    let cache = tx.tables.borrow();
    if let Some(table) = cache.get(space).and_then(|tables| tables.get(record_type)) {
        return Ok(Some(table.clone()));
    }
    drop(cache);
    let sql = "SELECT number, is_shared, columns, universal_id FROM main.device_table WHERE space = ? AND type = ?";
    let table = tx
        .select(sql, [space.as_str(), record_type.as_str()], |row| {
            Ok(RecordTable {
                number: row.get(0)?,
                space: space.clone(),
                record_type: record_type.clone(),
                is_shared: row.get(1)?,
                columns: serde_json::from_str(row.get_ref(2)?.as_str()?)?,
                universal_id: row.get(3)?,
                statements: OnceCell::new(),
            })
        })?
        .pop();
    Ok(table.map(|table| cache_table(tx, table)))
}

fn cache_table(tx: &Tx, mut table: RecordTable) -> Rc<RecordTable> {
    table.statements = OnceCell::new();
    let table = Rc::new(table);
    let mut cache = tx.tables.borrow_mut();
    cache.entry(table.space.clone()).or_default().insert(table.record_type.clone(), table.clone());
    table
}

pub(super) fn save_table(tx: &Tx, table: RecordTable) -> Result<Rc<RecordTable>> {
    let RecordTable { number, space, record_type, is_shared, columns, universal_id, .. } = &table;
    let columns = serde_json::to_string(columns)?;
    let row =
        params![number, space.as_str(), record_type.as_str(), is_shared, universal_id, columns];
    tx.execute("REPLACE INTO device_table VALUES (?, ?, ?, ?, ?, ?)", row)?;
    catalogue::advance_edition(tx)?;
    Ok(cache_table(tx, table))
}

/// The first of a space's types after `after`, in byte order.
pub(super) fn find_next_table(
    tx: &Tx,
    space: &SpaceId,
    after: &str,
) -> Result<Option<Rc<RecordTable>>> {
    let sql = "SELECT type FROM device_table WHERE space = ? AND type > ? ORDER BY type LIMIT 1";
    let mut types = tx.select(sql, [space.as_str(), after], |row| {
        Ok(RecordType::new(row.get_ref(0)?.as_str()?)?)
    })?;
    types.pop().map_or(Ok(None), |record_type| find_table(tx, space, &record_type))
}

/// Creates the type's table if it has none, and adds columns for `fields` as far as the limits allow.
///
/// With `is_declared` the limits are higher, and a shared type gets a table of its own. The caller must then rewrite
/// any rows that were stored without those.
pub(super) fn extend_table(
    tx: &Tx,
    space: &SpaceId,
    record_type: &RecordType,
    fields: &[&str],
    is_declared: bool,
) -> Result<Rc<RecordTable>> {
    let existing = find_table(tx, space, record_type)?;
    let mut table = match &existing {
        Some(table) => RecordTable::clone(table),
        None => {
            let sql = "SELECT coalesce(max(number), 0) + 1,
                         (SELECT count(*) FROM (SELECT 1 FROM device_table LIMIT +?)) FROM device_table";
            let (number, table_count) =
                tx.select(sql, [MAX_UNDECLARED_TABLES], |row| Ok(<(i64, u64)>::try_from(row)?))?[0];
            RecordTable {
                number,
                space: space.clone(),
                record_type: record_type.clone(),
                is_shared: table_count >= MAX_UNDECLARED_TABLES,
                columns: BTreeMap::new(),
                universal_id: None,
                statements: OnceCell::new(),
            }
        }
    };
    table.is_shared &= !is_declared;
    let is_new = !table.is_shared && existing.as_ref().is_none_or(|existing| existing.is_shared);
    let (name, earlier_count) = (table.get_name(), table.count_columns());
    for field in fields {
        let has_room =
            if is_declared { table.count_columns() < MAX_COLUMNS } else { table.has_room() };
        if has_room && table.find_column(field).is_none() {
            table.columns.insert((*field).into(), table.count_columns());
            if field.eq_ignore_ascii_case("id")
                && (is_new || !tx.exists(&format!("SELECT 1 FROM {name}"), [])?)
            {
                table.universal_id = Some((*field).into());
            }
        }
    }
    if is_new {
        tx.connection.execute_batch(&build_definition(&name, table.count_columns()))?;
    } else {
        for index in earlier_count..table.count_columns() {
            tx.connection.execute_batch(&format!("ALTER TABLE {name} ADD COLUMN c{index}"))?;
        }
    }
    match existing {
        Some(existing) if !is_new && table.count_columns() == earlier_count => Ok(existing),
        _ => save_table(tx, table),
    }
}

/// Drops all of a space's record tables.
pub(super) fn drop_tables(tx: &Tx, space: &SpaceId) -> Result<()> {
    while let Some(table) = find_next_table(tx, space, "")? {
        let sql = match table.is_shared {
            true => format!("DELETE FROM {}", table.build_source_sql()),
            false => format!("DROP TABLE {}", table.get_name()),
        };
        tx.connection.execute_batch(&sql)?;
        tx.execute("DELETE FROM device_table WHERE number = ?", [table.number])?;
    }
    tx.tables.borrow_mut().remove(space);
    catalogue::advance_edition(tx)
}
