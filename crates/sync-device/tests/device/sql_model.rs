//! Compares queries and watchers with plain SQLite on the same rows, under a random workload.

use fastrand::Rng;
use serde_json::{Value, json};
use sync_device::rusqlite::Connection;
use sync_device::rusqlite::types::Value as Cell;
use sync_device::{Directions, Edit, Options, View, Watch, field};

use crate::harness::{SyncHarness, TestDevice};

/// Each query, with all the columns of `task` and of `tag` that it reads. `None` if it does not read that table.
type Case = (&'static str, [Option<&'static str>; 2]);

const CASES: [Case; 9] = [
    ("select count(*) from task", [Some("_id"), None]),
    ("select _id, a from task order by 1", [Some("_id, a"), None]),
    (
        "select b, count(*), max(c) from task where a > 1 group by 1 order by 1",
        [Some("_id, a, b, c"), None],
    ),
    ("select _id from task where _pending order by 1", [Some("_id, _pending"), None]),
    (
        "select _id, _pending, a, b, c from (select * from tag) order by 1",
        [None, Some("_id, _pending, a, b, c")],
    ),
    (
        "select task._id, tag.c from task join tag on tag.a = task.b order by 1, tag._id",
        [Some("_id, b"), Some("_id, a, c")],
    ),
    ("select count(*) from task join tag using (c)", [Some("_id, c"), Some("_id, c")]),
    (
        "select _id from task where c in (select b from tag) order by 1",
        [Some("_id, c"), Some("_id, b")],
    ),
    (
        "select count(*) from task natural join (select 2 as b)",
        [Some("_id, _pending, a, b, c"), None],
    ),
];
const TYPES: [&str; 2] = ["task", "tag"];

fn read_rows(connection: &Connection, sql: &str) -> Vec<Vec<Cell>> {
    let mut statement = connection.prepare(sql).unwrap();
    let columns = 0..statement.column_count();
    let rows = statement.query_map([], |row| columns.clone().map(|index| row.get(index)).collect());
    rows.unwrap().map(Result::unwrap).collect()
}

/// Plain tables with the records that the device lists.
fn copy_records(test_device: &TestDevice) -> Connection {
    let plain = Connection::open_in_memory().unwrap();
    plain
        .execute_batch(
            "create table task (_id, _pending, a, b, c); create table tag (_id, _pending, a, b, c)",
        )
        .unwrap();
    for record in test_device.space.list::<Value>(&View::all()).unwrap() {
        let record = record.unwrap();
        let sql = format!(
            "insert into {} values (?1, ?2, ?3 ->> 'a', ?3 ->> 'b', ?3 ->> 'c')",
            record.record_type
        );
        plain
            .execute(&sql, (record.id.as_str(), record.pending, record.fields.to_string()))
            .unwrap();
    }
    plain
}

/// The values that a case reads.
fn read_inputs(plain: &Connection, (_, columns): &Case) -> Vec<Vec<Vec<Cell>>> {
    let tables =
        TYPES.iter().zip(columns).filter_map(|(table, columns)| Some((table, (*columns)?)));
    tables
        .map(|(table, columns)| {
            read_rows(plain, &format!("select {columns} from {table} order by _id"))
        })
        .collect()
}

fn write_at_random(test_device: &TestDevice, random: &mut Rng) {
    let (record_type, id) = (TYPES[random.usize(..2)], random.u8(..4).to_string());
    let name = ["a", "b", "c"][random.usize(..3)];
    let value = [json!(1), json!(2), json!(3), json!(2.5), json!("2"), json!([2])]
        [random.usize(..6)]
    .clone();
    let write = match random.u8(..8) {
        0 => test_device.space.delete(record_type, id),
        1 => test_device.space.update(record_type, id, Edit::new().unset(name)),
        2 => test_device.space.update(
            record_type,
            id,
            Edit::new().set(name, value).expect_field("absent", 1),
        ),
        _ => test_device.space.upsert(record_type, id, &json!({name: value})),
    };
    write.unwrap();
}

/// A watcher of the query, and one whose result is new each time that it runs.
fn watch_case(test_device: &TestDevice, (sql, _): &Case) -> [Watch<Vec<Value>>; 2] {
    let counting = format!("select random(), (select count(*) from ({sql}))");
    [sql.to_string(), counting].map(|sql| {
        let mut watch = test_device.space.watch(&sql, ()).unwrap();
        watch.try_changed().unwrap().unwrap();
        watch
    })
}

#[test]
fn queries_and_watchers_agree_with_plain_sqlite() {
    for seed in 0..12 {
        let (harness, mut random) = (SyncHarness::new(), Rng::with_seed(seed));
        let options = Options { step_records: 3, ..Options::default() };
        let (mut ana, mut ben) =
            (harness.open_with("ana", "ana", options), harness.create_device("ben"));
        ana.space.subscribe("all", View::all()).unwrap();
        TYPES.iter().for_each(|table| ana.space.declare(table, ["a", "b", "c"]).unwrap());
        ana.space.index("task", [["a", "b", "c"][seed as usize % 3]]).unwrap();
        let mut watches = CASES.each_ref().map(|case| watch_case(&ana, case));
        let mut before = copy_records(&ana);
        for step in 0..120 {
            // A sync is several commits, of which a later one may undo an earlier.
            let mut is_one_commit = false;
            match random.u8(..12) {
                0..5 => {
                    write_at_random(&ana, &mut random);
                    is_one_commit = true;
                }
                5..8 => {
                    write_at_random(&ben, &mut random);
                    ben.sync();
                }
                8 => ana.sync_only(Directions::Push),
                9 => ana.sync_only(Directions::Pull),
                10 => harness.prune(),
                _ => ana
                    .space
                    .subscribe("all", View::all().filter(!field("a").eq(random.i32(0..4))))
                    .unwrap(),
            }
            let after = copy_records(&ana);
            for (case, [results, runs]) in CASES.iter().zip(&mut watches) {
                let context = format!("seed {seed}, step {step}: {}", case.0);
                let expected = read_rows(&after, case.0);
                assert_eq!(ana.space.table(case.0, ()).unwrap().rows, expected, "{context}");
                let has_changed = expected != read_rows(&before, case.0);
                assert_eq!(results.try_changed().unwrap().is_some(), has_changed, "{context}");
                let (has_run, has_new_inputs) = (
                    runs.try_changed().unwrap().is_some(),
                    read_inputs(&before, case) != read_inputs(&after, case),
                );
                assert!(
                    !has_run || has_new_inputs || !is_one_commit,
                    "it ran needlessly at {context}"
                );
            }
            before = after;
        }
    }
}
