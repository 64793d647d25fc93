//! All of a device's state is stored in one file.

use std::sync::mpsc;

use serde_json::json;
use sync_device::rusqlite::Connection;
use sync_device::{Change, Device, Directions, Edit, Error, View, field};

use crate::harness::SyncHarness;

fn create(id: &str) -> Change {
    serde_json::from_value(json!({"op": "create", "type": "task", "id": id})).unwrap()
}

#[test]
fn writes_views_and_records_are_there_after_reopening() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.write(create("synced")).unwrap();
    ana.sync();
    ana.space.write(create("pending")).unwrap();
    drop(ana);

    let mut ana = harness.open("ana", "ana");
    assert_eq!(
        (ana.list_ids(), ana.device.status().unwrap().pending),
        (vec!["pending".into(), "synced".into()], 1)
    );
    ana.sync();
    assert_eq!((harness.count_commits(), ana.list_ids().len()), (2, 2));
}

#[test]
fn the_outbox_and_the_reads_change_together_or_not_at_all() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.write(create("t1")).unwrap();
    let saboteur = Connection::open(harness.path("ana")).unwrap();
    let fail_on = |table| {
        let trigger = format!(
            "CREATE TRIGGER t BEFORE INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'full'); END"
        );
        saboteur.execute_batch(&format!("DROP TRIGGER IF EXISTS t; {trigger}")).unwrap();
    };
    for table in ["outbox_entry", "device_shadow"] {
        fail_on(table);
        assert!(ana.space.write(create("t2")).is_err());
        // A bulk that ignores the failure must not keep half of that write either.
        assert!(ana.space.bulk(|bulk| Ok::<_, Error>(bulk.write(create("t2")).is_ok())).is_err());
        assert_eq!((ana.list_ids(), ana.device.status().unwrap().pending), (vec!["t1".into()], 1));
    }
    fail_on("device_landed");
    let answer = ana.send(Directions::Push);
    assert!(ana.syncer.handle_reply(answer.0, answer.1).is_err());
    assert_eq!((ana.list_ids(), ana.device.status().unwrap().pending), (vec!["t1".into()], 1));
}

#[test]
fn a_read_does_not_wait_for_a_write_on_another_thread() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let ((inside, entered), (release, released)) = (mpsc::channel(), mpsc::channel());
    let space = ana.space.clone();
    let writer = std::thread::spawn(move || {
        space.bulk(|bulk| {
            let write = bulk.write(create("t1"));
            inside.send(()).unwrap();
            released.recv().map(|()| write).unwrap()
        })
    });
    entered.recv().unwrap();
    assert_eq!((ana.task("t1"), ana.device.status().unwrap().pending), (None, 0));
    release.send(()).unwrap();
    writer.join().unwrap().unwrap();
    assert_eq!(ana.list_ids(), ["t1"]);
}

#[test]
fn what_cannot_work_is_refused_when_it_is_written_and_leaves_nothing() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    ana.space.create_as("task", "t1", &json!({"title": "Milk"})).unwrap();
    let update = |edit| ana.space.update("task", "t1", edit).map(drop);
    for (result, cause) in [
        (ana.space.write(create("t1")).map(drop), "exists already"),
        (ana.space.create_as("task", "a\0", &json!({})).map(drop), "NUL"),
        (ana.space.create("task", &json!([1])).map(drop), "a JSON object"),
        (update(Edit::new().set("", 1)), "a field name must have"),
        (update(Edit::new().set("a", 1).unset("a")), "more than one operation"),
        (update(Edit::new().increment("title", 1)), "does not hold an integer"),
        (update(Edit::new().set("big", "x".repeat(1 << 20))), "too many bytes in a mutation"),
        (
            ana.space
                .transaction(|it| it.write(create("t2")).and(it.write(create("t2"))).map(drop))
                .map(drop),
            "exists already",
        ),
        (ana.space.subscribe("v", View::all().filter(field("$where").eq(1))), "unknown operator"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let status = ana.device.status().unwrap();
    assert_eq!((ana.list_ids().len(), status.pending, status.views.len()), (1, 1, 1));
}

#[test]
fn a_file_that_is_not_this_users_device_is_refused_and_left_alone() {
    let harness = SyncHarness::new();
    drop(harness.create_device("ana"));
    assert!(matches!(Device::open(harness.path("ana"), "ben"), Err(Error::WrongUser { .. })));
    assert!(matches!(Device::open_existing(harness.path("missing")), Err(Error::Missing(_))));
    assert!(!harness.path("missing").exists());

    std::fs::write(harness.path("text"), "A shopping list, and no database at all.").unwrap();
    Connection::open(harness.path("other"))
        .unwrap()
        .execute_batch("CREATE TABLE mine (a)")
        .unwrap();
    for name in ["text", "other"] {
        let before = std::fs::read(harness.path(name)).unwrap();
        assert!(matches!(Device::open(harness.path(name), "ana"), Err(Error::NotADevice(_))));
        assert_eq!(std::fs::read(harness.path(name)).unwrap(), before);
    }
}

#[test]
fn a_file_of_a_newer_release_is_refused_by_name() {
    for newer in [
        "PRAGMA user_version = 9",
        "UPDATE replica_schema SET version = 9",
        "UPDATE outbox_schema SET version = 9",
    ] {
        let harness = SyncHarness::new();
        drop(harness.create_device("ana"));
        Connection::open(harness.path("ana")).unwrap().execute_batch(newer).unwrap();
        let error = Device::open(harness.path("ana"), "ana").err().unwrap().to_string();
        assert!(error.contains("has schema 9, and this release knows only up to"), "{error}");
    }
}

#[test]
fn the_schema_is_frozen() {
    let harness = SyncHarness::new();
    drop(harness.create_device("ana"));
    let sql = "SELECT group_concat(sql, ';' || char(10) ORDER BY name) FROM sqlite_schema";
    let schema: String = Connection::open(harness.path("ana"))
        .unwrap()
        .query_row(sql, [], |row| row.get(0))
        .unwrap();
    insta::assert_snapshot!(schema);
}
