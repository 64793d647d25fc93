//! Records in columns: every value reads back exactly, whatever the limits on tables and columns.

use serde_json::{Value, json};
use sync_device::{Edit, Options, Unsent, View, field};

use crate::harness::SyncHarness;

#[test]
fn every_kind_of_value_reads_back_exactly() {
    let values = json!([
        null, true, false, 0, 1, -1, i64::MIN, u64::MAX, 0.1, -2.5e-300, 1e300, "", "1", "true", "null", "[1]",
        "a\u{0}b", "\"quoted\" \\ \n é 日本 😀", [], [1, null], {}, {"a": {"b": "\u{1}"}},
    ]);
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    // The second record has more fields than get a column.
    let records = [1, 10].map(|repeat_count| {
        let values = values.as_array().unwrap().iter().cycle().take(22 * repeat_count);
        Value::from_iter(
            values.enumerate().map(|(index, value)| (format!("f\"{index}"), value.clone())),
        )
    });
    for (id, fields) in ["a", "b"].iter().zip(&records) {
        ana.space.create_as("task", id, fields).unwrap();
        assert_eq!(ana.task(id).as_ref(), Some(fields));
    }
    ana.sync();
    ben.sync();
    for test_device in [&ana, &ben] {
        assert_eq!(["a", "b"].map(|id| test_device.task(id).unwrap()), records);
        let sql = r#"select "f""7" from task where "f""7" = ?"#;
        assert_eq!(test_device.space.query::<f64>(sql, u64::MAX).unwrap(), [u64::MAX as f64; 2]);
    }
}

#[test]
fn numbers_beyond_sqlites_integers_sort_by_value() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    for (id, number) in
        [("d", json!(1e20)), ("c", json!(u64::MAX)), ("b", json!(1e19)), ("a", json!(1))]
    {
        ana.space.create_as("task", id, &json!({"n": number})).unwrap();
    }
    let ids = ana.space.query::<String>("select _id from task where n < 1e30 order by n", ());
    assert_eq!(ids.unwrap(), ["a", "b", "c", "d"]);
}

#[test]
fn an_index_on_id_does_not_hide_the_ids_of_records_without_that_field() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "Milk"}));
    ana.space.index("task", ["id"]).unwrap();
    assert_eq!(ana.space.query::<String>("select id from task", ()).unwrap(), ["t"]);
}

#[test]
fn types_and_fields_past_the_limits_can_be_queried_joined_and_declared() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let wide = Value::from_iter((0..200).map(|index| (format!("a{index}"), index)));
    ana.space
        .bulk(|bulk| {
            bulk.create_as("wide", "stray", &wide)?;
            bulk.create_as("wide", "w", &json!({"title": "Past the columns"}))?;
            (0..520).try_for_each(|index| {
                bulk.create_as(format!("t{index}"), "x", &json!({"of": "w", "n": index})).map(drop)
            })
        })
        .unwrap();
    let sql =
        "select title, t518.n, t518._id, t518._pending from t518 join wide on wide._id = t518.of";
    let expected = [("Past the columns".to_owned(), 518, "x".to_owned(), true)];
    assert_eq!(ana.space.query::<(String, u64, String, bool)>(sql, ()).unwrap(), expected);

    ana.space.index("wide", ["title"]).unwrap();
    ana.space.index("t518", ["of"]).unwrap();
    assert_eq!(ana.space.query::<(String, u64, String, bool)>(sql, ()).unwrap(), expected);
    assert_eq!(ana.space.get::<Value>("wide", "stray").unwrap().unwrap().fields, wide);
    assert_eq!(ana.space.query::<u64>("select n from t519", ()).unwrap(), [519]);
    assert_eq!(ana.list_ids().len(), 522);
}

#[test]
fn a_query_can_span_spaces() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    ana.space.create_as("task", "t", &json!({"title": "Milk"})).unwrap();
    let sql = "select _space, title from task order by 1";
    let mut watch = ana.device.watch::<(String, Option<String>)>(sql, ()).unwrap();
    assert_eq!(watch.try_changed().unwrap().unwrap().len(), 1);
    ana.device.space("other").unwrap().create_as("task", "t", &json!({"size": 1})).unwrap();
    let expected = [("other".into(), None), ("s".into(), Some("Milk".into()))];
    assert_eq!(watch.try_changed().unwrap().unwrap(), expected);

    for index in 0..600 {
        ana.device.space(index.to_string()).unwrap().subscribe("all", View::of("task")).unwrap();
    }
    assert_eq!(ana.device.query::<u64>("select sum(size) from task", ()).unwrap(), [1]);
}

#[test]
fn erasing_keeps_declarations_and_indexes() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "Milk", "secret_name": 1}));
    ana.space.index("task", ["due"]).unwrap();
    ana.space.index_full_text("task", ["title"]).unwrap();
    ana.device.forget("s", Unsent::Refuse).unwrap();
    assert_eq!(
        ana.space.table("select * from task", ()).unwrap().columns,
        ["_id", "_pending", "id", "due", "title"]
    );
    ana.space.create("task", &json!({"title": "Eggs"})).unwrap();
    let count_hits = |text| ana.space.search::<Value>("task", text).unwrap().len();
    assert_eq!([count_hits("milk"), count_hits("eggs")], [0, 1]);
}

#[test]
fn an_interrupted_sweep_is_finished_by_the_next_sync() {
    let harness = SyncHarness::new();
    let open =
        || harness.open_with("ana", "ana", Options { step_records: 2, ..Options::default() });
    let mut ana = open();
    ana.space.subscribe("all", View::all()).unwrap();
    (0..10).for_each(|index| {
        _ = ana.space.create_as("task", index.to_string(), &json!({"n": index})).unwrap()
    });
    ana.sync();
    ana.space.subscribe("all", View::all().filter(field("n").eq(0))).unwrap();
    let page = ana.send(sync_device::Directions::Pull);
    ana.syncer.handle_reply(page.0, page.1).unwrap();
    ana.syncer.store().unwrap();
    drop(ana);

    let mut ana = open();
    assert!(
        (2..10).contains(&ana.list_ids().len()) && !ana.device.status().unwrap().views[0].ready
    );
    ana.space.update("task", "0", Edit::new().set("done", true)).unwrap();
    ana.sync();
    assert!(ana.list_ids() == ["0"] && ana.device.status().unwrap().views[0].ready);
}
