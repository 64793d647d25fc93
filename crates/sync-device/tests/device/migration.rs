//! Opening the file of an earlier release.

use std::path::Path;

use sync_device::Device;
use sync_device::rusqlite::Connection;
use sync_device::rusqlite::types::Value;

const RELEASED_FILE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/device/released/0.1.0/device.db");

fn list_tables(connection: &Connection) -> Vec<String> {
    let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY 1";
    let mut statement = connection.prepare(sql).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// The file's version, and every row of every table.
fn dump_file(path: &Path) -> Vec<Vec<Value>> {
    let connection = Connection::open(path).unwrap();
    let mut rows = Vec::new();
    for table in ["pragma_user_version".into()].into_iter().chain(list_tables(&connection)) {
        let mut statement = connection.prepare(&format!("SELECT * FROM {table}")).unwrap();
        let columns = 0..statement.column_count();
        let read = |row: &sync_device::rusqlite::Row| columns.clone().map(|n| row.get(n)).collect();
        rows.push(vec![table.into()]);
        rows.extend(statement.query_map([], read).unwrap().map(Result::unwrap));
    }
    rows
}

#[test]
fn a_migration_that_fails_at_any_write_changes_nothing_and_can_be_repeated() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("device.db");
    std::fs::copy(RELEASED_FILE, &path).unwrap();
    let (original, tables) = (dump_file(&path), list_tables(&Connection::open(&path).unwrap()));
    let mut failure_count = 0;
    for (table, event) in
        tables.iter().flat_map(|table| ["INSERT", "UPDATE", "DELETE"].map(|event| (table, event)))
    {
        std::fs::copy(RELEASED_FILE, &path).unwrap();
        let execute = |sql: &str| Connection::open(&path).unwrap().execute_batch(sql).unwrap();
        execute(&format!(
            "CREATE TRIGGER fault BEFORE {event} ON {table} BEGIN SELECT RAISE(FAIL, 'disk full'); END"
        ));
        let has_failed = Device::open_existing(&path).is_err();
        execute("DROP TRIGGER IF EXISTS fault");
        if has_failed {
            failure_count += 1;
            assert_eq!(dump_file(&path), original, "torn at {event} on {table}");
        }
        let status = Device::open_existing(&path).unwrap().status().unwrap();
        assert_eq!([status.pending, status.undelivered, status.conflicts], [5, 1, 1]);
    }
    assert!(failure_count >= 3, "only {failure_count} of the faults were reached");
}
