//! The differences between the SQL dialects, and the statement builders that depend on them.

use crate::driver::Query;
use crate::rows::Cell;
use crate::schema::{Column, Index, Kind, Table};

/// How a statement is applied to many rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bulk {
    /// The statement runs once per row, which is cheap without network round trips.
    Repeat,
    /// Each column is bound as an array, so one prepared statement handles any number of rows.
    Arrays,
    /// The rows are listed in the SQL. List lengths are powers of two, to limit the number of
    /// prepared statements.
    Lists,
}

/// The maximum number of rows in a list. A longer one could exceed MySQL's memory limit for
/// planning, and cause a table scan.
const LIST_ROWS: usize = 256;
/// The maximum payload bytes in a list. It is well below MySQL's packet limit, even with one more
/// payload of the maximum size.
const LIST_BYTES: usize = 8 << 20;

pub struct Dialect {
    pub identity_type: &'static str,
    pub integer_type: &'static str,
    pub payload_type: &'static str,
    /// The signed integer type to use in `CAST`.
    pub signed: &'static str,
    /// The text after `CREATE TABLE (…)`: index 0 for tables with long rows, and 1 for narrow
    /// tables.
    pub table_suffix: [&'static str; 2],
    pub partial_indexes: bool,
    /// Whether `(a, b) > (?, ?)` can use an index.
    pub row_comparisons: bool,
    /// Whether upserts use `ON DUPLICATE KEY` instead of `ON CONFLICT`.
    pub on_duplicate_key: bool,
    pub forces_indexes: bool,
    pub bulk: Bulk,
    /// Begins a transaction that reads from one snapshot.
    pub begin_read: &'static str,
    /// Begins a write transaction in which each read sees the latest committed data.
    pub begin_write: &'static str,
    /// The suffix that makes a `SELECT` lock its row. Empty if `begin_write` locks the whole
    /// database.
    pub lock: &'static str,
    pub explain: &'static str,
    pub migration: Migration,
}

/// The SQL for inspecting and altering the schema. Every column that these queries select is text.
pub struct Migration {
    /// Whether changes to tables can be rolled back.
    pub transactional: bool,
    pub begin: &'static str,
    /// Acquires a lock that excludes concurrent migrations.
    pub lock: Option<&'static str>,
    pub unlock: Option<&'static str>,
    /// Selects, for each column: its table, its name, whether an insert must supply it, and whether
    /// it compares bytewise.
    pub columns: &'static str,
    /// Selects the table, index and column names, in each index's column order. The primary key is
    /// called `PRIMARY`.
    pub indexes: &'static str,
    /// Selects an error message if the database is unsupported, and otherwise no row.
    pub unfit: Option<&'static str>,
    /// The `ALTER TABLE` keywords before and after a column's name that change its type, if
    /// supported.
    pub retype: Option<[&'static str; 2]>,
    /// Whether a primary key can be added to an existing table.
    pub adds_keys: bool,
}

/// What an insert does if the key already exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    Fail,
    Replace,
    Keep,
}

fn marks(count: usize) -> String {
    vec!["?"; count].join(", ")
}

impl Dialect {
    pub fn column_type(&self, column: &Column) -> &'static str {
        match column.kind {
            Kind::Identity => self.identity_type,
            Kind::Integer => self.integer_type,
            Kind::Payload => self.payload_type,
        }
    }

    pub fn column(&self, column: &Column) -> String {
        let (null, default) = (
            if column.nullable { "" } else { " NOT NULL" },
            if column.zero_will_do { " DEFAULT 0" } else { "" },
        );
        format!("{} {}{null}{default}", column.name, self.column_type(column))
    }

    pub fn create_table(&self, table: &Table) -> String {
        let columns = String::from_iter(
            table.columns.iter().map(|column| format!("  {},\n", self.column(column))),
        );
        let (key, suffix) =
            (table.key_names().join(", "), self.table_suffix[usize::from(table.narrow)]);
        format!("CREATE TABLE {} (\n{columns}  PRIMARY KEY ({key})\n){suffix}", table.name)
    }

    pub fn create_index(
        &self,
        table: &Table,
        Index { name, columns, unless_null }: &Index,
    ) -> String {
        let rows = if self.partial_indexes {
            format!(" WHERE {unless_null} IS NOT NULL")
        } else {
            String::new()
        };
        format!("CREATE UNIQUE INDEX {name} ON {} ({}){rows}", table.name, columns.join(", "))
    }

    pub fn drop_index(&self, table: &Table, index: &Index) -> String {
        let on = if self.forces_indexes { format!(" ON {}", table.name) } else { String::new() };
        format!("DROP INDEX {}{on}", index.name)
    }

    /// Returns the table reference for a `FROM` clause. Where the dialect needs it, this forces
    /// `index`, or else the primary key.
    pub fn source(&self, table: &Table, index: Option<&Index>) -> String {
        match self.forces_indexes {
            true => format!(
                "{} FORCE INDEX ({})",
                table.name,
                index.map_or("PRIMARY", |index| index.name)
            ),
            false => table.name.into(),
        }
    }

    /// Returns the condition that `columns` sort after `cells`, and its parameters.
    pub fn after(&self, columns: &[&str], cells: &[Cell]) -> (String, Vec<Cell>) {
        match (columns, cells) {
            ([first, rest @ ..], [cell, cells @ ..])
                if !self.row_comparisons && !rest.is_empty() =>
            {
                let (rest, parameters) = self.after(rest, cells);
                (
                    format!("({first} > ? OR ({first} = ? AND {rest}))"),
                    [vec![cell.clone(); 2], parameters].concat(),
                )
            }
            _ => (format!("({}) > ({})", columns.join(", "), marks(cells.len())), cells.into()),
        }
    }

    /// Selects a space's rows by `keys` in `index` or the primary key. The keys omit the space
    /// column. `per_run` limits the keys per execution; lists round it up to a power of two.
    pub fn lookup(
        &self,
        (table, index): (&Table, Option<&Index>),
        select: &str,
        space: &Cell,
        keys: Vec<Vec<Cell>>,
        per_run: usize,
    ) -> Query {
        let columns = &index.map_or_else(|| table.key_names(), |index| index.columns.into())[1..];
        let select = format!("SELECT {select} FROM {}", self.source(table, index));
        self.by_keys(table, columns, space, keys, per_run, |condition, arrays| match arrays {
            // `LIMIT 1` forces the planner to do one index lookup per key.
            Some(arrays) => format!("SELECT found.* FROM {arrays} CROSS JOIN LATERAL ({select} WHERE {condition} LIMIT 1) AS found"),
            None => format!("{select} WHERE {condition}"),
        })
    }

    /// Returns the start of a `DELETE` by primary key, up to the `WHERE` clause.
    pub fn delete_from(&self, table: &Table) -> String {
        // On MySQL, a scan would block on other spaces' rows, and only the multi-table form accepts
        // an index hint.
        let target = if self.forces_indexes { table.name } else { "" };
        format!("DELETE {target} FROM {}", self.source(table, None))
    }

    /// Deletes a space's rows by primary key. The `keys` omit the space column.
    pub fn delete(&self, table: &Table, space: &Cell, keys: Vec<Vec<Cell>>) -> Query {
        let name = table.name;
        self.by_keys(table, &table.key_names()[1..], space, keys, usize::MAX, |condition, arrays| match arrays {
            Some(arrays) => format!(
                "DELETE FROM {name} WHERE ctid = ANY (ARRAY(SELECT (SELECT ctid FROM {name} WHERE {condition}) FROM {arrays}))"
            ),
None => format!("{} WHERE {condition}", self.delete_from(table)),
        })
    }

    /// Builds a query over `keys`. `statement` receives the `WHERE` condition and, if the keys are
    /// bound as arrays, the derived table that unnests them.
    fn by_keys(
        &self,
        table: &Table,
        columns: &[&str],
        space: &Cell,
        mut keys: Vec<Vec<Cell>>,
        per_run: usize,
        statement: impl Fn(&str, Option<&str>) -> String,
    ) -> Query {
        let in_space = |cells: Vec<Cell>| [vec![space.clone()], cells].concat();
        match self.bulk {
            Bulk::Arrays if keys.len() > 1 => {
                let aliases: Vec<_> = (0..columns.len()).map(|index| format!("k{index}")).collect();
                let pairs = columns
                    .iter()
                    .zip(&aliases)
                    .map(|(column, alias)| format!(" AND {column} = {alias}"));
                let arrays = format!(
                    "(SELECT ? AS k_space, * FROM unnest({}) AS k ({})) AS keys",
                    marks(columns.len()),
                    aliases.join(", ")
                );
                let sql = statement(
                    &format!("space = k_space{}", String::from_iter(pairs)),
                    Some(&arrays),
                );
                let runs = keys
                    .chunks(per_run.max(1))
                    .map(|keys| in_space(transpose(table, columns, keys.into())));
                Query::repeated(sql, runs.collect())
            }
            Bulk::Lists if keys.len() > 1 => {
                let length = keys.len().min(per_run).next_power_of_two().min(LIST_ROWS);
                // Pad with the last key. A duplicate in an `IN` list matches its row only once.
                keys.resize(keys.len().next_multiple_of(length), keys[keys.len() - 1].clone());
                let list = vec![format!("({})", marks(columns.len())); length].join(", ");
                let sql =
                    statement(&format!("space = ? AND ({}) IN ({list})", columns.join(", ")), None);
                Query::repeated(
                    sql,
                    keys.chunks(length).map(|keys| in_space(keys.concat())).collect(),
                )
            }
            _ => {
                let sql =
                    statement(&format!("space = ? AND {} = ?", columns.join(" = ? AND ")), None);
                Query::repeated(sql, keys.into_iter().map(in_space).collect())
            }
        }
    }

    /// Inserts whole rows.
    pub fn insert(&self, table: &Table, taken: Taken, rows: Vec<Vec<Cell>>) -> Vec<Query> {
        if rows.is_empty() {
            return Vec::new();
        }
        let names = table.names();
        let (key, others) = names.split_at(table.key);
        let assign = |new: fn(&str) -> String| {
            Vec::from_iter(others.iter().map(|name| format!("{name} = {}", new(name)))).join(", ")
        };
        let ending = match (taken, self.on_duplicate_key) {
            (Taken::Fail, _) => String::new(),
            (Taken::Keep, true) => " ON DUPLICATE KEY UPDATE space = space".into(),
            (Taken::Keep, false) => " ON CONFLICT DO NOTHING".into(),
            (Taken::Replace, true) => {
                format!(" ON DUPLICATE KEY UPDATE {}", assign(|name| format!("VALUES({name})")))
            }
            (Taken::Replace, false) => {
                format!(
                    " ON CONFLICT ({}) DO UPDATE SET {}",
                    key.join(", "),
                    assign(|name| format!("excluded.{name}"))
                )
            }
        };
        let statement = |source: &str| {
            format!("INSERT INTO {} ({}) {source}{ending}", table.name, names.join(", "))
        };
        let values = |count| {
            statement(&format!(
                "VALUES {}",
                vec![format!("({})", marks(names.len())); count].join(", ")
            ))
        };
        match self.bulk {
            Bulk::Repeat => vec![Query::repeated(values(1), rows)],
            Bulk::Arrays => {
                vec![Query::new(
                    statement(&format!("SELECT * FROM unnest({})", marks(names.len()))),
                    transpose(table, &names, rows),
                )]
            }
            Bulk::Lists => {
                let (mut rows, mut queries) = (rows.into_iter(), Vec::new());
                while rows.len() > 0 {
                    let sizes = rows.as_slice().iter().take(LIST_ROWS).scan(0, |bytes, row| {
                        *bytes += row.iter().map(Cell::bytes).sum::<usize>();
                        Some(*bytes)
                    });
                    let count =
                        1 << sizes.take_while(|bytes| *bytes <= LIST_BYTES).count().max(1).ilog2();
                    queries.push(Query::new(values(count), rows.by_ref().take(count).flatten()));
                }
                queries
            }
        }
    }

    /// Combines `inserts`, which must affect distinct rows, into as few statements as the database
    /// allows.
    pub fn together(&self, mut inserts: Vec<Query>) -> Vec<Query> {
        if self.bulk != Bulk::Arrays || inserts.len() < 2 {
            return inserts;
        }
        let parameters =
            Vec::from_iter(inserts.iter_mut().flat_map(|it| it.runs.drain(..).flatten()));
        let parts =
            inserts.iter().enumerate().map(|(index, it)| format!("w{index} AS ({})", it.sql));
        vec![Query::new(format!("WITH {} SELECT", Vec::from_iter(parts).join(", ")), parameters)]
    }
}

/// Converts `rows` to one array per column.
fn transpose(table: &Table, columns: &[&str], rows: Vec<Vec<Cell>>) -> Vec<Cell> {
    let mut arrays = vec![Vec::new(); columns.len()];
    for row in rows {
        arrays.iter_mut().zip(row).for_each(|(array, cell)| array.push(cell));
    }
    let kinds =
        columns.iter().flat_map(|name| table.columns.iter().find(|column| column.name == *name));
    kinds.zip(arrays).map(|(column, array)| Cell::Array(column.kind, array)).collect()
}
