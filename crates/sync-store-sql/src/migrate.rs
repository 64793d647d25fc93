//! Schema migration. It compares the database's tables with those that this release needs, and
//! plans every statement before running any, so a schema that cannot be repaired is left unchanged.
//!
//! The steps run in order, and each records its version last. MySQL cannot roll back a change to a
//! table, so a step also skips what an interrupted run has already done.

use std::collections::BTreeMap;

use sync_core::store::{Result, StoreError};

use crate::dialect::Dialect;
use crate::driver::{Connection, Query};
use crate::rows::Row;
use crate::schema::{Kind, MIGRATIONS, SCHEMA, Table, VERSION};

/// A table as the database has it.
#[derive(Default)]
struct Found {
    columns: BTreeMap<String, FoundColumn>,
    indexes: BTreeMap<String, Vec<String>>,
}

struct FoundColumn {
    needs_a_value: bool,
    compares_by_bytes: bool,
}

fn create(dialect: &Dialect, table: &Table) -> impl Iterator<Item = String> {
    [dialect.create_table(table)]
        .into_iter()
        .chain(table.indexes.iter().map(|index| dialect.create_index(table, index)))
}

fn stamp() -> String {
    format!("INSERT INTO {} (version) VALUES ({VERSION})", SCHEMA.name)
}

pub(crate) fn from_nothing(dialect: &Dialect) -> Vec<String> {
    MIGRATIONS
        .iter()
        .copied()
        .flatten()
        .flat_map(|table| create(dialect, table))
        .chain([stamp()])
        .collect()
}

fn bare(statements: impl IntoIterator<Item = impl Into<String>>) -> Vec<Query> {
    statements.into_iter().map(|sql| Query::new(sql, [])).collect()
}

/// Returns the statements that the migration needs, and runs them if `apply` is true.
pub(crate) async fn run(
    mut connection: Box<dyn Connection + '_>,
    dialect: &Dialect,
    apply: bool,
) -> Result<Vec<String>> {
    if let Some(unfit) = dialect.migration.unfit
        && let Some(why) = connection.fetch(Query::new(unfit, [])).await?.decode(Row::text)?.pop()
    {
        return Err(StoreError::Failed(why.into()));
    }
    connection.run(bare(dialect.migration.lock)).await?;
    let migrated = async {
        let statements = plan(&mut *connection, dialect).await?;
        connection.run(bare(statements.iter().filter(|_| apply))).await.map(|_| statements)
    };
    let migrated = migrated.await;
    let unlocked = connection.run(bare(dialect.migration.unlock)).await;
    let statements = migrated.and_then(|statements| unlocked.map(|_| statements))?;
    connection.commit(Vec::new()).await.map(|()| statements)
}

async fn look(
    connection: &mut (dyn Connection + '_),
    dialect: &Dialect,
) -> Result<BTreeMap<String, Found>> {
    let mut tables = BTreeMap::<String, Found>::new();
    let columns = connection.fetch(Query::new(dialect.migration.columns, [])).await?;
    for [table, name, needs, bytes] in
        columns.decode(|row| Ok([row.text()?, row.text()?, row.text()?, row.text()?]))?
    {
        let column = FoundColumn { needs_a_value: needs == "1", compares_by_bytes: bytes == "1" };
        tables.entry(table).or_default().columns.insert(name, column);
    }
    let indexes = connection.fetch(Query::new(dialect.migration.indexes, [])).await?;
    for [table, index, column] in
        indexes.decode(|row| Ok([row.text()?, row.text()?, row.text()?]))?
    {
        tables.entry(table).or_default().indexes.entry(index).or_default().push(column);
    }
    Ok(tables)
}

async fn plan(connection: &mut (dyn Connection + '_), dialect: &Dialect) -> Result<Vec<String>> {
    let tables = look(connection, dialect).await?;
    let mut version = None;
    if tables.contains_key(SCHEMA.name) {
        let versions = connection
            .fetch(Query::new(format!("SELECT version FROM {}", SCHEMA.name), []))
            .await?;
        version = versions.decode(Row::number)?.into_iter().max();
    }
    if let Some(found) = version.filter(|found| *found > VERSION.into()) {
        return Err(StoreError::NewerSchema {
            found: found.try_into().unwrap_or(u32::MAX),
            supported: VERSION,
        });
    }
    let mut statements = Vec::new();
    for (step, step_version) in MIGRATIONS.iter().zip(1..) {
        for table in *step {
            match tables.get(table.name) {
                None => statements.extend(create(dialect, table)),
                Some(found) => {
                    let any = connection
                        .fetch(Query::new(format!("SELECT 1 FROM {} LIMIT 1", table.name), []))
                        .await?;
                    let repairs = repair(dialect, table, found, !any.rows.is_empty());
                    statements.extend(repairs.map_err(|why| {
                        StoreError::Failed(format!("cannot migrate {}: {why}", table.name).into())
                    })?);
                }
            }
        }
        if version.is_some_and(|found| found < step_version) {
            statements.push(format!("UPDATE {} SET version = {step_version}", SCHEMA.name));
        }
    }
    Ok(statements.into_iter().chain(version.is_none().then(stamp)).collect())
}

/// Returns the statements that alter `found` to match `table`, or the reason why that is
/// impossible.
fn repair(
    dialect: &Dialect,
    table: &Table,
    found: &Found,
    has_rows: bool,
) -> std::result::Result<Vec<String>, String> {
    let alter = |change: String| format!("ALTER TABLE {} {change}", table.name);
    let mut statements = Vec::new();
    if let Some((name, _)) = found
        .columns
        .iter()
        .find(|(name, it)| it.needs_a_value && !table.names().contains(&name.as_str()))
    {
        return Err(format!(
            "its column {name:?} is NOT NULL and has no default, so no row could be added"
        ));
    }
    for column in table.columns {
        let name = column.name;
        match found.columns.get(name) {
            None if column.zero_will_do || (column.nullable && !has_rows) => {
                statements.push(alter(format!("ADD COLUMN {}", dialect.column(column))));
            }
            None if column.nullable => return Err(format!("its column {name} is missing, and its rows need what that held; restore a backup")),
            None => return Err(format!("its column {name} is missing, and is NOT NULL with no default; restore a backup")),
            Some(it) if column.kind == Kind::Identity && !it.compares_by_bytes => statements.push(match dialect.migration.retype {
                Some([before, ""]) => alter(format!("{before} {}", dialect.column(column))),
                Some([before, after]) => alter(format!("{before} {name} {after} {}", dialect.column_type(column))),
                None => return Err(format!("its column {name} does not compare by bytes; export, and import into a new file")),
            }),
            Some(_) => {}
        }
    }
    let key = table.key_names();
    match found.indexes.get("PRIMARY") {
        Some(columns) if *columns == key => {}
        None if dialect.migration.adds_keys => {
            statements.push(alter(format!("ADD PRIMARY KEY ({})", key.join(", "))))
        }
        _ => return Err(format!("its primary key is not ({})", key.join(", "))),
    }
    for index in table.indexes {
        let columns = found.indexes.get(index.name);
        if columns.is_none_or(|columns| columns != index.columns) {
            // MySQL keeps what is left of an index when one of its columns is dropped.
            statements.extend(columns.map(|_| dialect.drop_index(table, index)));
            statements.push(dialect.create_index(table, index));
        }
    }
    Ok(statements)
}
