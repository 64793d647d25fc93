//! Another user's record cannot change the meaning of a query.

use serde_json::json;

use crate::harness::{SyncHarness, TestDevice};

fn query_texts(test_device: &TestDevice, sql: &str) -> Result<Vec<String>, String> {
    test_device.space.query(sql, ()).map_err(|error| error.to_string())
}

#[test]
fn a_stray_spelling_does_not_take_the_name_of_a_table_or_column() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ben.space.create_as("task", "stray", &json!({"title": "Stray table"})).unwrap();
    ben.space.create_as("Task", "stray", &json!({"title": "Stray column"})).unwrap();
    ben.sync();
    ana.space.create_as("Task", "t", &json!({"Title": "Milk"})).unwrap();
    ana.sync();
    ben.sync();
    for test_device in [&ana, &ben] {
        let sql = "select Title from Task where Title is not null";
        assert_eq!(query_texts(test_device, sql).unwrap(), ["Milk"]);
        assert_eq!(query_texts(test_device, "select title from task").unwrap(), ["Stray table"]);
        let error = query_texts(test_device, "select * from Task").unwrap_err();
        assert!(error.contains(r#""Title""#) && error.contains(r#""title""#), "{error}");
        let error = query_texts(test_device, "select id from TASK").unwrap_err();
        assert!(error.contains(r#""Task""#) && error.contains(r#""task""#), "{error}");
    }

    ana.space.declare("Task", ["Title"]).unwrap();
    let sql = "select title from task where title is not null";
    assert_eq!(query_texts(&ana, sql).unwrap(), ["Milk"]);
}

#[test]
fn a_deleted_record_leaves_no_trace_in_a_query() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.create_as("task", "stray", &json!({})).unwrap();
    ana.space.create_as("Task", "stray", &json!({"title": "Stray", "extra": 1})).unwrap();
    ana.space.create_as("Task", "t", &json!({"Title": "Milk"})).unwrap();
    ana.sync();
    ["task", "Task"].iter().for_each(|table| _ = ana.space.delete(table, "stray").unwrap());
    ana.sync();
    let mut ben = harness.create_device("ben");
    ben.sync();
    let query_rows = |test_device: &TestDevice| {
        test_device.space.query::<serde_json::Value>("select * from TASK", ()).unwrap()
    };
    assert_eq!(query_rows(&ana), query_rows(&ben));
    assert_eq!(query_texts(&ana, "select TITLE from TASK").unwrap(), ["Milk"]);
}

#[test]
fn records_with_very_many_fields_remove_no_column() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    for id in ["a", "b", "c"] {
        let fields = serde_json::Map::from_iter((0..750).map(|n| (format!("{id}{n}"), n.into())));
        ben.space.create_as("task", id, &fields).unwrap();
    }
    ben.sync();
    ana.sync();
    ana.space.create_as("task", "t", &json!({"title": "Milk"})).unwrap();
    assert_eq!(query_texts(&ana, "select title from task where id = 't'").unwrap(), ["Milk"]);
}
