//! Benchmarks every other feature at one size and at ten times that size. A time ratio of 10 is linear.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use sync_core::{Change, Fields, Kind, RecordKey};
use sync_device::{Bulk, Directions, Edit, Pick, View, field};

use super::report::print;
use super::{BenchmarkHarness, data, harness, timed, wait};
use crate::databases::Database;

type Steps = Vec<(&'static str, Duration)>;
/// A case: the unit counted, the count in the large run, the server's configuration, and the workload.
type Case = (&'static str, usize, &'static str, fn(&BenchmarkHarness, usize) -> Result<Steps>);

const RULES: &str = "
    types.member = { read = true, write = true }
    types.task = { write = true, read.project.'$in'.'$lookup' = { type = 'member', field = 'project', where.user.'$claim' = 'sub' } }";

const CASES: [Case; 14] = [
    ("fields in each of 200 records", 1000, "", wide_records),
    ("bytes in each of 200 values", 200_000, "", large_values),
    ("edits of one record", 50_000, "", hot_record),
    ("refused edits of one record", 20_000, "", refusals),
    ("writes in each of 20 groups", 1000, "", groups),
    ("server-named records, each with a child", 5000, "", handles),
    ("candidates on one field", 990, "", candidates),
    ("views on a device", 50, "", views),
    ("types in a space", 2000, "", types),
    ("spaces on a device", 500, "", spaces_on_a_device),
    ("spaces on the server", 10_000, "", spaces),
    ("memberships under a lookup rule", 5000, RULES, lookups),
    ("records under a watcher", 100_000, "", watched),
    ("records by the command line", 100_000, "", command_line),
];

pub fn run(database: &Database, only: &str) -> Result<()> {
    let mut rows = Vec::new();
    for (name, size, configuration, work) in CASES.into_iter().filter(|case| case.0.contains(only))
    {
        let [small, large] = [size / 10, size]
            .map(|size| work(&BenchmarkHarness::new(database, configuration)?, size));
        for ((step, small), (_, large)) in small?.into_iter().zip(large?) {
            let ratio = format!("{:.1}", large.div_duration_f64(small));
            rows.push([
                format!("{size} {name}: {step}"),
                format!("{small:.1?}"),
                format!("{large:.1?}"),
                ratio,
            ]);
        }
    }
    print(&["", "a tenth", "in full", "ratio"], rows);
    Ok(())
}

/// One device writes and syncs, and another pulls. `check` is a query and its expected result on the latter.
fn round_trip(
    harness: &BenchmarkHarness,
    check: (&str, usize),
    write: impl FnOnce(&mut Bulk) -> Result<()>,
) -> Result<Steps> {
    let (ana, ben) = (harness.app("ana")?, harness.app("ben")?);
    ana.sync(Directions::Both).and(ben.sync(Directions::Both))?;
    let queue = timed(|| ana.space.bulk(write))?;
    let (sync, fetch) = (ana.sync(Directions::Both)?, ben.sync(Directions::Both)?);
    ben.expect(check.0, check.1)?;
    Ok(vec![("queue", queue), ("sync", sync), ("fetch elsewhere", fetch)])
}

fn created_and_edited(harness: &BenchmarkHarness, fields: &Value) -> Result<Steps> {
    round_trip(harness, ("select sum(n) from t", 200), |bulk| {
        for id in (0..200).map(|id| id.to_string()) {
            bulk.create_as("t", &id, fields)?;
            bulk.update("t", &id, Edit::new().increment("n", 1))?;
        }
        Ok(())
    })
}

fn wide_records(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    created_and_edited(
        harness,
        &Map::from_iter((1..size).map(|n| (format!("field{n}"), json!(n)))).into(),
    )
}

fn large_values(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    created_and_edited(
        harness,
        &json!({"text": data::words(size / 7, &mut fastrand::Rng::with_seed(1)).join(" ")}),
    )
}

fn hot_record(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    round_trip(harness, ("select n from t", size), |bulk| {
        bulk.create_as("t", "hot", &data::task(0).fields)?;
        (0..size).try_for_each(|_| {
            Ok(bulk.update("t", "hot", Edit::new().increment("n", 1)).map(drop)?)
        })
    })
}

fn refusals(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    round_trip(harness, ("select count(*) from t", 1), |bulk| {
        bulk.create("t", &json!({}))?;
        (0..size)
            .try_for_each(|n| Ok(bulk.update("t", "missing", Edit::new().set("n", n)).map(drop)?))
    })
}

fn groups(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    round_trip(harness, ("select count(*) from task", 20 * size), |bulk| {
        for tasks in data::tasks(20 * size).chunks(size) {
            bulk.transaction(|tx| {
                tasks.iter().try_for_each(|task| anyhow::Ok(_ = tx.write(task.create("task")?)?))
            })?;
        }
        Ok(())
    })
}

fn handles(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    round_trip(
        harness,
        ("select count(*) from line join invoice on invoice.id = line.invoice", size),
        |bulk| {
            for handle in (0..size).map(|n| format!("{}{n}", sync_core::HANDLE_PREFIX)) {
                bulk.create_as("invoice", &handle, &json!({}))?;
                bulk.create("line", &json!({"invoice": handle}))?;
            }
            Ok(())
        },
    )
}

fn candidates(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    let (http, app) = (harness.http("rival")?, harness.app("ana")?);
    let propose = |n: usize| {
        let change =
            Change::new(Kind::Upsert, RecordKey::new("t", "x")?).set("a".parse()?, n as u64);
        wait(harness::send(&http, harness::push(&n.to_string(), 1, [change])?))
    };
    let (push, fetch) = (timed(|| (0..size).try_for_each(propose))?, app.sync(Directions::Both)?);
    let conflict = app.space.conflicts()?.remove(0);
    ensure!(conflict.candidates.len() == size, "candidates are missing");
    app.space.resolve(&conflict, Pick::Value(None))?;
    Ok(vec![("a push for each", push), ("fetch", fetch), ("resolve", app.sync(Directions::Both)?)])
}

fn seed_tasks(harness: &BenchmarkHarness, count: usize) -> Result<()> {
    harness.seed((0..count).map(|n| data::task(n).create("task")))
}

fn views(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    seed_tasks(harness, 40_000)?;
    let app = harness.app("ana")?;
    app.space.unsubscribe("all")?;
    for project in (0..size).map(|n| format!("p{n}")) {
        app.space.subscribe(&project, View::of("task").filter(field("project").eq(&*project)))?;
    }
    let first = app.sync(Directions::Both)?;
    harness.seed((40_000..50_000).map(|n| data::task(n).create("task")))?;
    let steps = vec![("first sync", first), ("catch up on 10,000", app.sync(Directions::Both)?)];
    app.expect("select count(*) from task", 500 * size).map(|()| steps)
}

fn types(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    harness.seed((0..size).map(|n| data::task(n).create(&format!("t{n}"))))?;
    let app = harness.app("ana")?;
    Ok(vec![
        ("first sync", app.sync(Directions::Both)?),
        ("first query", timed(|| app.expect("select count(*) from t1", 1))?),
    ])
}

fn spaces_on_a_device(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    let (mut app, names) = (harness.app("ana")?, Vec::from_iter((1..size).map(|n| n.to_string())));
    let mut arguments = vec!["token", "--user", "ana", "--space", "s"];
    for name in &names {
        arguments.extend(["--space", name]);
        app.device.space(name)?.subscribe("all", View::all())?;
        app.device.space(name)?.create("t", &json!({}))?;
    }
    app.token =
        harness.process_harness.run(&arguments)?[0]["token"].as_str().unwrap_or_default().into();
    let sync = app.sync(Directions::Both)?;
    ensure!(app.device.status()?.pending == 0, "writes are left");
    Ok(vec![("sync", sync)])
}

fn upkeep(harness: &BenchmarkHarness) -> Result<Steps> {
    let (start, export) = (
        std::time::Instant::now(),
        harness.process_harness.text(&["export", "--db", &harness.database])?,
    );
    let exported = start.elapsed();
    harness.process_harness.write("export", export)?;
    let import =
        timed(|| harness.process_harness.text(&["import", "export", "--db", "sqlite:copy.db"]))?;
    Ok(vec![
        ("export", exported),
        ("import to SQLite", import),
        ("verify", harness.operate(&["verify"])?),
        ("spaces", harness.operate(&["spaces"])?),
    ])
}

fn spaces(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    let write = |n: usize| {
        let create = vec![data::task(n).create("task")?];
        anyhow::Ok(
            _ = wait(harness.engine.write(&n.to_string().parse()?, &"host".parse()?, create))?,
        )
    };
    Ok([vec![("a write to each", timed(|| (0..size).try_for_each(write))?)], upkeep(harness)?]
        .concat())
}

fn lookups(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    let member = |n: usize| {
        let user = ["ana", "ben"][n % 2];
        let fields = Fields::encode(&json!({"user": user, "project": format!("p{}", n / 2)}))?;
        Ok(Change::setting(Kind::Create, RecordKey::new("member", n.to_string())?, fields.to_map()))
    };
    harness.seed((0..2 * size).map(member))?;
    round_trip(harness, ("select count(*) from task", 2 * size), |bulk| {
        (0..2 * size).try_for_each(|n| {
            Ok(bulk.create("task", &json!({"project": format!("p{}", n / 2)})).map(drop)?)
        })
    })
}

fn watched(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    seed_tasks(harness, size)?;
    let app = harness.app("ana")?;
    app.space.declare("task", ["done"])?;
    let mut watch =
        app.space.watch::<usize>("select count(*) from task where done is not null", ())?;
    let first = timed(|| {
        let _sync = app.device.connect(app.http()?)?;
        Ok(watch.find(|rows| rows.as_ref().map_or(true, |rows| *rows == [size])).transpose()?)
    })?;
    wait(harness.engine.rotate_epoch(&"s".parse()?))?;
    let again = app.sync(Directions::Both)?;
    let index = timed(|| Ok(app.space.index("task", ["project"])?))?;
    let leave = timed(|| Ok(app.space.unsubscribe("all")?))?;
    Ok(vec![
        ("first sync", first),
        ("after a reset", again),
        ("index", index),
        ("unsubscribe", leave),
    ])
}

fn command_line(harness: &BenchmarkHarness, size: usize) -> Result<Steps> {
    harness.process_harness.write(
        "tasks",
        String::from_iter((0..size).map(|n| format!("{}\n", data::task(n).fields))),
    )?;
    ["ana", "ben"]
        .iter()
        .try_for_each(|user| harness.process_harness.init(user, &harness.node.url))?;
    let device = |user, arguments: &[&str]| {
        timed(|| harness.process_harness.text(&[&["device", user], arguments].concat()))
    };
    let steps = vec![
        ("import", device("ana", &["import", "task", "tasks"])?),
        ("sync", device("ana", &["sync"])?),
        ("fetch elsewhere", device("ben", &["sync"])?),
        ("list", device("ben", &["list"])?),
        ("sql", device("ben", &["sql", "select project, avg(estimate) from task group by 1"])?),
        ("log", harness.operate(&["log", "--space", "s"])?),
    ];
    harness.app("ben")?.expect("select count(*) from task", size)?;
    Ok([
        steps,
        upkeep(harness)?,
        vec![("prune", harness.operate(&["prune", "--space", "s", "--all"])?)],
    ]
    .concat())
}
