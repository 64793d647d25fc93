//! The device's own tables, beside the replica's and the outbox's.

use std::path::Path;

use rusqlite::{Connection, ErrorCode};
use sync_client::{ReplicaRecord, ReplicaState, SqliteState};
use sync_core::{DeviceId, FieldName, RecordType, StreamId, UserId};
use sync_outbox::SqliteStore;

use super::effects;
use super::{Database, Tx, catalogue, indexes, read_key, replica, tables};
use crate::{Error, Result};

/// The step at index N migrates a file from version N to N + 1.
const MIGRATIONS: &[fn(&mut Tx) -> Result<()>] = &[create_version_1, migrate_to_version_2];
const VERSION: u32 = MIGRATIONS.len() as u32;
/// SQLite's application id for a device's file: "SYNC".
const APPLICATION: u32 = 0x5359_4e43;

const VERSION_1_TABLES: &str = "
CREATE TABLE device_setting (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE device_shadow (
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  id NOT NULL,
  version INTEGER NOT NULL,
  reached INTEGER NOT NULL,
  layers INTEGER NOT NULL,
  pending INTEGER NOT NULL,
  covered TEXT NOT NULL,
  conflicts TEXT,
  fields TEXT,
  UNIQUE (space, type, id)
);
CREATE INDEX device_shadow_conflicted ON device_shadow (space, type, id) WHERE conflicts IS NOT NULL;
CREATE INDEX device_shadow_deep ON device_shadow (space, type, id) WHERE layers > 32;
CREATE TABLE device_landed (
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  id TEXT NOT NULL,
  sequence INTEGER NOT NULL,
  version INTEGER NOT NULL,
  mutation BLOB NOT NULL,
  UNIQUE (space, type, id, sequence)
);
CREATE INDEX device_landed_sequence ON device_landed (space, sequence);
CREATE TABLE device_orphan (
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  id TEXT NOT NULL,
  fields TEXT,
  conflicts TEXT,
  UNIQUE (space, type, id)
);
CREATE TABLE device_outcome (write INTEGER PRIMARY KEY, outcome TEXT NOT NULL);
CREATE TABLE device_column (
  number INTEGER PRIMARY KEY AUTOINCREMENT,
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  field TEXT NOT NULL,
  declared INTEGER NOT NULL DEFAULT 0,
  UNIQUE (space, type, field)
);
CREATE VIEW device_record AS
  SELECT space, type, id, version, fields, conflicts, pending, covered
  FROM device_shadow WHERE fields IS NOT NULL
  UNION ALL
  SELECT space, type, id, version, fields, conflicts, CAST(0 AS INTEGER), CAST(NULL AS TEXT)
  FROM replica_record AS r WHERE fields IS NOT NULL AND NOT EXISTS
    (SELECT 1 FROM device_shadow AS s WHERE s.space = r.space AND s.type = r.type AND s.id = r.id);
";

// The copies of version 1 have no recorded version, so none counts as being in the backup.
const VERSION_2_TABLES: &str = "
ALTER TABLE device_orphan RENAME TO device_orphan_1;
CREATE TABLE device_orphan (
  space TEXT NOT NULL,
  history INTEGER NOT NULL,
  type TEXT NOT NULL,
  id TEXT NOT NULL,
  version INTEGER NOT NULL,
  is_partial INTEGER NOT NULL DEFAULT 0,
  is_different INTEGER NOT NULL DEFAULT 0,
  conflicts TEXT,
  fields TEXT,
  UNIQUE (space, history, type, id)
);
CREATE INDEX device_orphan_different ON device_orphan (space, is_different, history);
INSERT INTO device_orphan (space, history, type, id, version, conflicts, fields)
  SELECT space, -1, type, id, 9223372036854775807, conflicts, fields FROM device_orphan_1;
DROP TABLE device_orphan_1;
CREATE TABLE device_history (
  space TEXT NOT NULL,
  history INTEGER NOT NULL,
  cursors TEXT NOT NULL,
  marks TEXT NOT NULL,
  UNIQUE (space, history)
);
CREATE TABLE device_stream (space TEXT PRIMARY KEY, unverified INTEGER, ceiling INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE device_uncounted (
  space TEXT,
  last INTEGER,
  first INTEGER NOT NULL,
  PRIMARY KEY (space, last)
) WITHOUT ROWID;
CREATE TABLE device_own_conflict (
  space TEXT,
  type TEXT,
  id TEXT,
  sequence INTEGER NOT NULL,
  is_stored INTEGER NOT NULL,
  PRIMARY KEY (space, type, id)
) WITHOUT ROWID;
CREATE INDEX device_own_conflict_unstored ON device_own_conflict (space, sequence) WHERE NOT is_stored;
INSERT INTO device_own_conflict SELECT space, type, id, 0, 1 FROM replica_record WHERE conflicts IS NOT NULL;
CREATE TABLE device_saved_record (
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  id TEXT NOT NULL,
  version INTEGER NOT NULL,
  is_deleted INTEGER NOT NULL DEFAULT 0,
  is_recreated INTEGER NOT NULL DEFAULT 0,
  fields TEXT NOT NULL,
  UNIQUE (space, type, id)
);
DROP VIEW device_record;
DROP TABLE device_shadow;
CREATE TABLE device_shadow (
  space TEXT,
  type TEXT,
  id TEXT,
  version INTEGER NOT NULL,
  reached INTEGER NOT NULL,
  layers INTEGER NOT NULL,
  pending INTEGER NOT NULL,
  covered BLOB NOT NULL,
  server_copy BLOB NOT NULL,
  PRIMARY KEY (space, type, id)
) WITHOUT ROWID;
CREATE INDEX device_shadow_deep ON device_shadow (space, type, id) WHERE layers > 32;
CREATE TABLE device_conflict (
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  id TEXT NOT NULL,
  conflicts TEXT NOT NULL,
  UNIQUE (space, type, id)
);
CREATE TABLE device_table (
  number INTEGER PRIMARY KEY,
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  is_shared INTEGER NOT NULL,
  universal_id TEXT,
  columns TEXT NOT NULL,
  UNIQUE (space, type)
);
CREATE INDEX device_column_type ON device_column (space) WHERE field = '';
CREATE TABLE device_index (
  number INTEGER PRIMARY KEY,
  space TEXT NOT NULL,
  type TEXT NOT NULL,
  is_full_text INTEGER NOT NULL,
  fields TEXT NOT NULL,
  built_through INTEGER NOT NULL DEFAULT 0,
  UNIQUE (space, type, is_full_text, fields)
);
CREATE TABLE device_sweep (space TEXT PRIMARY KEY, type TEXT, id TEXT) WITHOUT ROWID;
";

fn create_version_1(tx: &mut Tx) -> Result<()> {
    let sql = format!("PRAGMA application_id = {APPLICATION}; {VERSION_1_TABLES}");
    Ok(tx.connection.execute_batch(&sql)?)
}

/// Version 1 kept every record as JSON in the replica's own table, and its overlay in `device_shadow`.
fn migrate_to_version_2(tx: &mut Tx) -> Result<()> {
    let read_shadow =
        |row: &rusqlite::Row| Ok((row.get_ref(2)?.as_str()?.parse()?, read_key(row)?));
    let shadows = tx.select("SELECT type, id, space FROM device_shadow", [], read_shadow)?;
    let sql = "SELECT name, sql FROM sqlite_schema WHERE type = 'index' AND name GLOB 'replica_record_app_*'";
    let app_indexes = tx.select(sql, [], |row| Ok(<(String, String)>::try_from(row)?))?;
    for (name, _) in &app_indexes {
        tx.connection.execute_batch(&format!("DROP INDEX {name}"))?;
    }
    tx.connection.execute_batch(VERSION_2_TABLES)?;
    tx.connection.execute_batch(&tables::build_definition(tables::SHARED_TABLE, 0))?;
    catalogue::restore_tables(tx, None)?;

    let old_tables = SqliteState::new(tx.connection);
    for space in old_tables.spaces()? {
        let mut after = None;
        while let records @ [.., (last, _)] = &old_tables.scan(&space, after.as_ref(), 256)?[..] {
            let live = records.iter().filter(|(_, known)| known.content.is_some());
            let emptied = Vec::from_iter(
                live.clone().map(|(key, _)| (key.clone(), ReplicaRecord::default())),
            );
            old_tables.write_records(&space, &emptied)?;
            replica::write_unshadowed(tx, &space, live.map(|(key, known)| (key, known)))?;
            after = Some(last.clone());
        }
    }
    let mut effects = tx.outbox().migrate()?;
    effects.changed.extend(shadows);
    effects::apply_effects(tx, effects)?;
    app_indexes.iter().try_for_each(|(_, definition)| migrate_app_index(tx, definition))
}

/// The string literals of an index of version 1 are its fields' JSON paths, and then its type.
fn migrate_app_index(tx: &Tx, definition: &str) -> Result<()> {
    // No name contains a NUL, so NUL can represent an escaped quote.
    let definition = definition.replace("''", "\0");
    let literals =
        definition.split('\'').skip(1).step_by(2).map(|literal| literal.replace('\0', "'"));
    let mut literals = Vec::from_iter(literals);
    let Some(record_type) = literals.pop().and_then(|text| RecordType::new(text).ok()) else {
        return Ok(());
    };
    let fields = literals.iter().map(|path| serde_json::from_str(path.strip_prefix("$.")?).ok());
    // An index only makes queries faster, and an app creates its indexes at each start.
    let Some(fields) = fields.collect::<Option<Vec<FieldName>>>() else { return Ok(()) };
    for (space, name) in catalogue::list_types(tx, None)? {
        if name.is_declared && name.text == record_type.as_str() {
            indexes::create_index(tx, &space, &record_type, &fields, false)?;
        }
    }
    Ok(())
}

/// Rejects a database that is not a device's, before anything in it is changed.
pub(crate) fn check_application_id(
    connection: &Connection,
    path: &Path,
    create: bool,
) -> Result<()> {
    let sql =
        "SELECT application_id, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id";
    match connection.query_row(sql, [], |row| <(i64, i64)>::try_from(row)) {
        Ok((application, _)) if application == i64::from(APPLICATION) => Ok(()),
        Ok((0, 0)) if create => Ok(()),
        Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
            Err(error.into())
        }
        _ => Err(Error::NotADevice(path.into())),
    }
}

/// The user that the caller expects to own the file.
#[derive(Clone, Copy)]
pub(crate) enum Owner<'a> {
    Is(&'a UserId),
    Whoever,
}

/// Creates or migrates the tables, in one transaction, and returns the stream that it writes under.
pub(crate) fn prepare_tables(database: &Database, owner: Owner) -> Result<StreamId> {
    // Usually the schema is current, and then opening need not wait for another process's write.
    let open_current = |tx: &Tx| migrate_parts(tx).and_then(|()| get_stream(tx, owner));
    match database.read(|tx| (get_version(tx)? == VERSION).then(|| open_current(tx)).transpose())? {
        Some(stream) => Ok(stream),
        None => database.write(|tx| migrate(tx, owner)),
    }
}

fn get_version(tx: &Tx) -> Result<u32> {
    match tx.connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
        found @ ..=VERSION => Ok(found),
        found => Err(Error::NewerSchema { found, supported: VERSION }),
    }
}

fn get_stream(tx: &Tx, owner: Owner) -> Result<StreamId> {
    let [user, device] =
        ["user", "device"].map(|name| tx.get_setting(name).map(Option::unwrap_or_default));
    let stream = StreamId { user: user?.parse()?, device: device?.parse()? };
    match owner {
        Owner::Is(user) if *user != stream.user => {
            Err(Error::WrongUser { owner: stream.user, user: user.clone() })
        }
        _ => Ok(stream),
    }
}

/// Also called in a read transaction, to reject newer tables. A migration of the replica or the outbox therefore needs
/// a device migration too.
fn migrate_parts(tx: &Tx) -> Result<()> {
    SqliteState::migrate(tx.connection)?;
    SqliteStore::migrate(tx.connection)?;
    Ok(())
}

fn migrate(tx: &mut Tx, owner: Owner) -> Result<StreamId> {
    let found = get_version(tx)?;
    migrate_parts(tx)?;
    MIGRATIONS[found as usize..].iter().try_for_each(|step| step(tx))?;
    tx.connection.pragma_update(None, "user_version", VERSION)?;
    if found == 0 {
        let Owner::Is(user) = owner else {
            return Err(Error::NotADevice(tx.database.path.clone()));
        };
        tx.set_setting("user", user.as_str())?;
        tx.set_setting("device", DeviceId::from_uuid(tx.database.environment.uuid()).as_str())?;
    }
    get_stream(tx, owner)
}
