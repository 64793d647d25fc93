//! Benchmarks the engine with no network, against the bare database and across space sizes.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use sync_core::store::{Access, LoadRequest, Store, Transaction};
use sync_core::{
    Caller, Change, Cursor, FieldIndex, Fields, Follow, Kind, Page, Pull, RecordKey, Sequence,
    StreamId, View, ViewReply, codec, field,
};
use sync_store_sql::sqlx::{self, Connection};

use super::report::print;
use super::{BenchmarkHarness, data, harness, median, timed, wait};
use crate::databases::{Database, Sql, with_type};

fn caller(device: &str) -> Result<Caller> {
    Ok(Caller::unrestricted(StreamId { user: "ana".parse()?, device: device.parse()? }))
}

fn page(
    harness: &BenchmarkHarness,
    view: &View,
    cursor: Option<Cursor>,
    max_records: Option<usize>,
) -> Result<Page> {
    let pull = Pull::new("s".parse()?, "d".parse()?, vec![Follow { view: view.clone(), cursor }]);
    match wait(harness.engine.pull(&caller("d")?, &Pull { max_records, ..pull }))?.views.remove(0) {
        ViewReply::Page(page) => Ok(page),
        reset => bail!("{reset:?}"),
    }
}

/// Times writes through the engine, and the same rows (a record and a commit each) as bare multi-row SQL.
fn batches(database: &Database) -> Result<[Duration; 2]> {
    let (harness, tasks, caller) =
        (BenchmarkHarness::new(database, "")?, data::tasks(30_000), caller("d")?);
    let (mut pushes, mut statements) = (Vec::new(), Vec::new());
    for (tasks, first) in tasks.chunks(100).zip((1..).step_by(100)) {
        let creates = tasks.iter().map(|task| task.create("task")).collect::<Result<Vec<_>>>()?;
        pushes.push(harness::push("d", first, creates)?);
        let rows = |row: &dyn Fn(&data::Task, u64) -> String| {
            Vec::from_iter(tasks.iter().zip(first..).map(|(task, n)| row(task, n))).join(",")
        };
        statements.push(format!(
            "BEGIN; INSERT INTO sync_record VALUES {}; INSERT INTO sync_commit VALUES {}; COMMIT",
            rows(&|it, _| format!("('s','task','{}',0,'{}')", it.id, it.fields)),
            rows(&|it, n| format!(
                "('s',{n},0,'task','{}',NULL,'ana','d',{n},'{n:036}','{n:040}')",
                it.id
            )),
        ));
    }
    let ours = timed(|| {
        pushes.iter().try_for_each(|push| Ok(wait(harness.engine.push(&caller, push)).map(drop)?))
    })?;
    ensure!(
        wait(database.sql("SELECT count(*) FROM sync_record"))? == [30_000],
        "records are missing"
    );
    drop(harness);
    let _empty = BenchmarkHarness::new(database, "")?;
    let bare = with_type!(database.kind, Db => {
        let mut connection = wait(<Db as sqlx::Database>::Connection::connect(database.url.as_str()))?;
        timed(|| statements.into_iter().try_for_each(|sql| Ok(wait(Db::sql(&mut connection, sql)).map(drop)?)))?
    });
    Ok([ours, bare])
}

/// Times a 100-record page of an equality view, in a space of 32,000 records and then of 1,000,000.
fn equality_page(database: &Database) -> Result<[Duration; 2]> {
    let (harness, index) = (
        BenchmarkHarness::new(database, "")?,
        FieldIndex::new("task".parse()?, "project".parse()?),
    );
    let view = View::of("task").filter(field("project").eq("p7"));
    let grow = |numbers: std::ops::Range<usize>| {
        harness.seed(numbers.map(|number| data::task(number).create("task")))?;
        while !wait(harness.engine.build_index_step(&"s".parse()?, &index))? {}
        ensure!(page(&harness, &view, None, Some(100))?.records.len() == 100, "the page is short");
        median(201, |_| timed(|| page(&harness, &view, None, Some(100))))
    };
    let small = grow(0..32_000)?;
    Ok([grow(32_000..1_000_000)?, small])
}

/// Times a catch-up on one type's 200 commits, in a log with commits of `types` types.
fn catch_up(database: &Database, types: usize) -> Result<Duration> {
    let (harness, view) = (BenchmarkHarness::new(database, "")?, View::of("t0"));
    harness.seed([data::task(1 << 20).create("other")])?;
    let cursor = page(&harness, &view, None, None)?.cursor;
    harness.seed((0..200 * types).map(|n| data::task(n).create(&format!("t{}", n % types))))?;
    let next = || page(&harness, &view, Some(cursor.clone()), None);
    ensure!(
        next().is_ok_and(|it| it.records.len() == 200 && !it.more),
        "it takes a second request"
    );
    median(201, |_| timed(next))
}

/// Returns the stored size (columns and payload) of the commit for one edit of a record with ten
/// short fields.
fn stored_commit(database: &Database) -> Result<usize> {
    let (harness, task, device) =
        (BenchmarkHarness::new(database, "")?, data::task(0), data::task(1).id);
    let fields =
        serde_json::Map::from_iter((0..10).map(|n| (format!("field{n}"), json!("a short text"))));
    let create = Change::setting(
        Kind::Create,
        RecordKey::new("task", task.id)?,
        Fields::encode(&fields)?.to_map(),
    );
    let edit = Change::new(Kind::Update, create.key.clone()).set("field3".parse()?, "another text");
    wait(
        harness
            .engine
            .push(&caller(device.as_str())?, &harness::push(device.as_str(), 1, [create, edit])?),
    )?;
    let mut tx = wait(harness.engine.store().begin(&"s".parse()?, Access::Read))?;
    let entry =
        wait(tx.load(&LoadRequest { commits: vec![Sequence(2)], ..LoadRequest::default() }))?
            .entries
            .remove(0);
    let (key, author) = (&entry.header.key, &entry.header.author);
    let texts = [
        "s",
        key.record_type.as_str(),
        key.id.as_str(),
        "ana",
        device.as_str(),
        author.mutation.as_str(),
    ];
    Ok(texts.concat().len() + 4 * size_of::<i64>() + codec::encode_commit(&entry)?.len())
}

pub fn run(database: &Database, only: &str) -> Result<()> {
    type Work = fn(&Database) -> Result<[Duration; 2]>;
    let cases: [(&str, Work); 3] = [
        ("30,000 creates in batches of 100, against bare SQL", batches),
        ("a page of 100 of a view in 1,000,000, against 32,000", equality_page),
        ("a type's 200 commits among 2,000, against alone", |it| {
            Ok([catch_up(it, 10)?, catch_up(it, 1)?])
        }),
    ];
    let mut rows = Vec::new();
    for (name, work) in cases.into_iter().filter(|case| case.0.contains(only)) {
        let [time, against] = work(database)?;
        let ratio = format!("{:.2}", time.div_duration_f64(against));
        rows.push([name.into(), format!("{time:.2?}"), format!("{against:.2?}"), ratio]);
    }
    print(&["the engine", "time", "against", "ratio"], rows);
    println!("The commit for an edit of one short field has {} bytes.\n", stored_commit(database)?);
    Ok(())
}
