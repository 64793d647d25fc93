//! Queries and watchers.

use serde::Deserialize;
use serde_json::json;
use sync_device::rusqlite::Connection;
use sync_device::{Edit, Error};

use crate::harness::SyncHarness;

const JOIN: &str = "select i.city, t.name, sum(l.quantity * t.price) from invoice i
    join line l on l.invoice = i.id join track t on t.id = l.track group by 1, 2 order by 1, 2";

type Sale = (String, String, f64);

#[test]
fn a_join_gives_what_plain_sqlite_gives_and_shows_pending_writes() {
    let (harness, mut random) = (SyncHarness::new(), fastrand::Rng::with_seed(4));
    let (mut ana, plain) = (harness.create_device("ana"), Connection::open_in_memory().unwrap());
    let tables = "create table invoice (id, city); create table track (id, name, price);
        create table line (id, invoice, track, quantity)";
    plain.execute_batch(tables).unwrap();
    for n in 0..60 {
        let [invoice, track, quantity] = [(); 3].map(|()| random.u8(..12));
        let (city, name, price) =
            (format!("city {}", n % 4), format!("name {n}"), f64::from(n) / 4.0);
        plain.execute("insert into invoice values (?, ?)", (n, &city)).unwrap();
        plain.execute("insert into track values (?, ?, ?)", (n, &name, price)).unwrap();
        plain
            .execute("insert into line values (?, ?, ?, ?)", (n, invoice, track, quantity))
            .unwrap();
        for (table, fields) in [
            ("invoice", json!({"id": n, "city": city})),
            ("track", json!({"id": n, "name": name, "price": price})),
            ("line", json!({"invoice": invoice, "track": track, "quantity": quantity})),
        ] {
            ana.space.create_as(table, n.to_string(), &fields).unwrap();
        }
    }
    ana.sync();
    let expected = || {
        let mut statement = plain.prepare(JOIN).unwrap();
        statement
            .query_map([], |row| row.try_into())
            .unwrap()
            .map(Result::unwrap)
            .collect::<Vec<Sale>>()
    };
    assert_eq!(ana.space.query::<Sale>(JOIN, ()).unwrap(), expected());

    let before = expected();
    plain
        .execute_batch("update track set price = 99 where id = 3; delete from invoice where id = 5")
        .unwrap();
    ana.space.update("track", "3", Edit::new().set("price", 99)).unwrap();
    ana.space.delete("invoice", "5").unwrap();
    ana.space.index("line", ["track"]).unwrap();
    assert_ne!(expected(), before);
    assert_eq!(ana.space.query::<Sale>(JOIN, ()).unwrap(), expected());
}

#[test]
fn a_watcher_fires_when_its_result_changes_and_only_then() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    let mut titles = ana.space.watch::<String>("select title from task order by 1", ()).unwrap();
    let mut next = || titles.try_changed().unwrap();
    assert_eq!((next(), next()), (Some(vec!["Milk".into()]), None));
    ana.set("done", true);
    ana.space.create("note", &json!({"title": "Other"})).unwrap();
    assert_eq!(next(), None);
    ana.set("title", "Eggs");
    assert_eq!(next(), Some(vec!["Eggs".into()]));
    ana.sync();
    assert_eq!(next(), None);
    ben.sync();
    ben.space.delete("task", "t").unwrap();
    ben.sync();
    ana.sync();
    assert_eq!(next(), Some(vec![]));
}

#[test]
fn a_declared_column_can_be_queried_before_any_record_has_it() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Row {
        done: bool,
        tags: Vec<String>,
        due: Option<u64>,
    }
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let query = || ana.space.query::<Row>("select * from task where done = ?", true);
    assert!(query().unwrap_err().to_string().contains("task"));
    ana.space.declare("task", ["done", "tags", "due"]).unwrap();
    assert_eq!(query().unwrap(), []);
    ana.space.create("task", &json!({"done": true, "tags": ["a"]})).unwrap();
    assert_eq!(query().unwrap(), [Row { done: true, tags: vec!["a".into()], due: None }]);
}

#[test]
fn sql_that_writes_or_reads_beyond_the_space_is_refused() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "Milk"}));
    ana.device.space("other").unwrap().create("diary", &json!({"text": "private"})).unwrap();
    let elsewhere = harness.path("elsewhere");
    for sql in [
        "delete from task",
        "delete from replica_record",
        "update device_setting set value = ''",
        "select 1; drop table outbox_entry",
        "create temp table t (a)",
        "pragma user_version = 9",
        "begin",
        &format!("attach '{}' as other", harness.path("ben").display()),
        &format!("vacuum into '{}'", elsewhere.display()),
        "select load_extension('x')",
        "select * from diary",
        "select * from device_record",
        "select count(*) from device_setting",
        "select * from main.outbox_entry",
        "select name, value from device_setting natural full join (select '' name, '' value)",
        "with x as (select fields from main.device_record) select * from x",
        "select * from sqlite_temp_schema",
        "select * from dbstat",
        "select * from pragma_database_list",
        "with task as (select * from device_shadow) select * from task",
    ] {
        let result = ana.space.table(sql, ());
        assert!(matches!(result, Err(Error::NotASelect | Error::Sql(_))), "{sql}: {result:?}");
    }
    assert!(!elsewhere.exists());
    assert_eq!(ana.space.query::<String>("select title from task", ()).unwrap(), ["Milk"]);
}

#[test]
fn names_with_quotes_dots_or_only_a_difference_of_case_are_harmless() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    let names =
        ["a\"b", "a'; drop table x; --", "a.b", "$.a[0]", "a\\", "select", "é", "device_record"];
    for name in names {
        ana.space.create(name, &json!({name: name, "a": {"b": "nested"}})).unwrap();
        ana.space.index(name, [name]).unwrap();
    }
    ana.space.create("Task", &json!({"n": 1})).unwrap();
    ana.space.create("task", &json!({"Title": "first"})).unwrap();
    ana.space.create("task", &json!({"title": "second"})).unwrap();
    for _pending_then_synced in 0..2 {
        for name in names {
            let quoted = format!("\"{}\"", name.replace('"', "\"\""));
            let sql = format!("select {quoted} from {quoted} where {quoted} = ?");
            assert_eq!(ana.space.query::<String>(&sql, name).unwrap(), [name]);
        }
        let both = r#"select max("Title:2"), max(title), (select n from "Task:2") from task"#;
        let row = ana.space.query::<(String, String, u8)>(both, ()).unwrap();
        assert_eq!(row, [("first".into(), "second".into(), 1)]);
        ana.sync();
    }
}

#[test]
fn a_name_that_ends_in_an_unusual_space_does_not_reach_our_own_table() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let sql = "with \"device_setting\u{a0}\" as (select 1) select * from device_setting\u{a0}";
    assert!(ana.space.table(sql, ()).is_err());
}

#[test]
fn a_query_that_was_run_before_has_the_columns_that_came_since() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    for (field, columns) in [("a", 4), ("b", 5)] {
        ana.space.create("task", &json!({field: 1})).unwrap();
        assert_eq!(ana.space.table("select * from task", ()).unwrap().columns.len(), columns);
    }
}
