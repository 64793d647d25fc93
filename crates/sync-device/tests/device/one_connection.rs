//! A device with one connection and no thread of its own, as in a browser.

use std::ops::ControlFlow;
use std::process::Command;

use serde_json::json;
use sync_device::rusqlite::Connection;
use sync_device::{Device, Edit, Error, Options, Space, View};

use crate::harness::ONE_CONNECTION;

fn open_space() -> Space {
    let connection = Connection::open_in_memory().unwrap();
    Device::open_connection(connection, "ana", Options::default()).unwrap().space("s").unwrap()
}

#[test]
fn the_whole_suite_passes_on_one_connection() {
    let mut suite = Command::new(std::env::current_exe().unwrap());
    // The last two need what only several connections can do.
    for test in
        ["the_whole_suite_passes", "a_read_does_not_wait_for_a_write", "two_openers_of_one_file"]
    {
        suite.args(["--skip", test]);
    }
    let output = suite.env(ONE_CONNECTION, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("; 3 filtered out"), "{report}");
}

#[test]
fn a_read_within_a_write_does_not_end_that_write() {
    let space = open_space();
    let create_and_count = |id: &str, keeps: bool| {
        space.bulk(|bulk| {
            bulk.create_as("task", id, &json!({id: 1}))?;
            let counts = space.query::<u64>(&format!("select count({id}) from task"), ())?;
            assert!(counts == [1] && space.get::<serde_json::Value>("task", id)?.is_some());
            if keeps { Ok(()) } else { Err(Error::Nested) }
        })
    };
    create_and_count("dropped", false).unwrap_err();
    create_and_count("kept", true).unwrap();
    assert_eq!(
        space.query::<(String, u8)>("select _id, kept from task", ()).unwrap(),
        [("kept".into(), 1)]
    );
}

#[test]
fn a_visitor_can_write() {
    let space = open_space();
    space.create("task", &json!({})).unwrap();
    let mark_done = |record: sync_device::Record| {
        space.update("task", record.id, Edit::new().set("done", true)).unwrap();
        ControlFlow::<()>::Continue(())
    };
    space.for_each(&View::all(), mark_done).unwrap();
    assert_eq!(space.query::<bool>("select done from task", ()).unwrap(), [true]);
}

#[test]
fn a_type_named_as_one_of_the_devices_tables_does_not_hide_it() {
    let space = open_space();
    for table in
        ["outbox_entry", "Device_Setting", "device_shadow", "device_record_1", "replica_space"]
    {
        for expected in [1, 2] {
            space.create(table, &json!({"n": 1})).unwrap();
            let sql = format!("select sum(n * _pending) from {table}");
            assert_eq!(space.query::<u64>(&sql, ()).unwrap(), [expected], "{table}");
        }
    }
}
