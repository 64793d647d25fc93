//! Compares a device's queries and search with plain SQLite on the same rows, and measures how long
//! its long-running jobs delay a local write.

use std::time::Duration;

use anyhow::{Result, ensure};
use sync_device::rusqlite::Connection;
use sync_device::rusqlite::types::Value;
use sync_device::{Directions, Fields, Space, View};

use super::data::Task;
use super::harness::App;
use super::{BenchmarkHarness, median, ms, report, timed, wait};
use crate::databases::Database;

const FIELDS: [&str; 10] = [
    "assignee", "body", "done", "due", "estimate", "priority", "project", "status", "tags", "title",
];
const INDEXES: [&[&str]; 3] = [&["status"], &["due"], &["project", "priority"]];
const UNINDEXED_QUERIES: [(&str, &str); 6] = [
    ("count with a filter", "select count(*) from task where priority = 3 and not done"),
    ("group and sum", "select assignee, sum(estimate) from task group by 1"),
    ("sort, first 50", "select title from task order by due, _id limit 50"),
    ("like", "select count(*) from task where title like '%an%'"),
    ("all columns of 1%", "select * from task where project = 'p7' order by _id"),
    (
        "join",
        "select count(*) from task a join task b on b.due = a.due and b.assignee = a.assignee where a.project = 'p7'",
    ),
];
const INDEXED_QUERIES: [(&str, &str); 4] = [
    ("group by an index", "select status, count(*) from task group by 1"),
    ("a page of 50", "select title from task where due >= '2027-06' order by due limit 50"),
    ("a covering index", "select count(*) from task where project = 'p7' and priority > 1"),
    (
        "join by id",
        "select sum(length(b.title)) from task a join task b on b._id = a._id where a.project = 'p7'",
    ),
];

/// Creates a table with the same columns as the device's, in a file with SQLite's default page size.
fn create_plain_table(path: &std::path::Path, tasks: &[Task]) -> Result<Connection> {
    let plain = Connection::open(path)?;
    let columns = FIELDS.join(", ");
    plain.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA temp_store = MEMORY;
         CREATE TABLE task (_id UNIQUE, _pending, id, {columns}); BEGIN"
    ))?;
    let values = FIELDS.map(|field| format!("?2 ->> '{field}'")).join(", ");
    let mut sorted = Vec::from_iter(tasks);
    sorted.sort_by_key(|task| &task.id);
    for Task { id, fields } in sorted {
        plain
            .prepare_cached(&format!("INSERT INTO task VALUES (?1, 0, ?1, {values})"))?
            .execute([id.as_str(), fields.as_json()])?;
    }
    plain.execute_batch("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)")?;
    Ok(plain)
}

fn read_rows(plain: &Connection, sql: &str) -> Result<Vec<Vec<Value>>> {
    let mut statement = plain.prepare_cached(sql)?;
    let columns = 0..statement.column_count();
    let rows =
        statement.query_map([], |row| columns.clone().map(|index| row.get(index)).collect())?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Runs `ours` and `plain` alternately and returns a report row with their median times.
fn compare<A, B>(
    name: &str,
    ours: impl Fn() -> Result<A>,
    plain: impl Fn() -> Result<B>,
) -> Result<[String; 4]> {
    let run_count = if timed(&plain)? < Duration::from_millis(5) { 301 } else { 7 };
    let times = (0..run_count)
        .map(|_| Ok([ms(timed(&ours)?), ms(timed(&plain)?)]))
        .collect::<Result<Vec<_>>>()?;
    let (ours, plain) =
        (median(run_count, |run| Ok(times[run][0]))?, median(run_count, |run| Ok(times[run][1]))?);
    Ok([name.into(), format!("{ours:.3}"), format!("{plain:.3}"), format!("{:.2}", ours / plain)])
}

fn compare_query(
    space: &Space,
    plain: &Connection,
    (name, sql): (&str, &str),
) -> Result<[String; 4]> {
    ensure!(
        space.table(sql, ())?.rows == read_rows(plain, sql)?,
        "`{sql}` differs from plain SQLite's result"
    );
    compare(name, || Ok(space.table(sql, ())?), || read_rows(plain, sql))
}

fn compare_search(space: &Space, plain: &Connection, tasks: &[Task]) -> Result<[[String; 4]; 2]> {
    plain.execute_batch(
        "CREATE VIRTUAL TABLE search USING fts5(body, title, content = task); INSERT INTO search (search) VALUES ('rebuild')",
    )?;
    let title: String =
        tasks[0].fields.get("title").map_or(Ok(String::new()), |title| title.decode())?;
    let word = title.split(' ').next().unwrap_or_default();
    let compare_text = |name, text: &str| {
        let sql = format!(
            "select task.* from (select rowid, rank from search where search match '\"{text}\"*' order by rank limit 50) s
             join task on task.rowid = s.rowid order by s.rank"
        );
        ensure!(
            space.search::<Fields>("task", text)?.len() == read_rows(plain, &sql)?.len(),
            "the search for {text:?} differs"
        );
        compare(name, || Ok(space.search::<Fields>("task", text)?), || read_rows(plain, &sql))
    };
    Ok([compare_text("search for a word", word)?, compare_text("search for a prefix", &word[..2])?])
}

/// Returns a report row with the duration of `job` and of the slowest concurrent write.
fn measure_job(
    app: &App,
    name: &str,
    job: impl FnOnce() -> Result<()> + Send,
) -> Result<[String; 3]> {
    let notes = app.device.space("notes")?;
    std::thread::scope(|scope| {
        let (job, mut slowest) = (scope.spawn(|| timed(job)), Duration::ZERO);
        while !job.is_finished() {
            slowest = slowest.max(timed(|| Ok(notes.create("note", &serde_json::json!({}))?))?);
            std::thread::sleep(Duration::from_millis(2));
        }
        let duration = job.join().expect("the job does not panic")?;
        Ok([name.into(), format!("{:.0}", ms(duration)), format!("{:.0}", ms(slowest))])
    })
}

pub fn run(database: &Database, tasks: &[Task]) -> Result<()> {
    let harness = BenchmarkHarness::new(database, "")?;
    harness.seed(tasks.iter().map(|task| task.create("task")))?;
    let (app, plain) = (
        harness.app("ana")?,
        create_plain_table(&harness.process_harness.directory.path().join("plain"), tasks)?,
    );
    app.sync(Directions::Pull)?;
    let (space, mut rows, mut jobs) = (&app.space, Vec::new(), Vec::new());
    for query in UNINDEXED_QUERIES {
        rows.push(compare_query(space, &plain, query)?);
    }
    for (number, fields) in INDEXES.iter().enumerate() {
        plain.execute_batch(&format!(
            "CREATE INDEX index_{number} ON task ({})",
            fields.join(", ")
        ))?;
        jobs.push(measure_job(&app, &format!("index {}", fields.join(", ")), || {
            Ok(space.index("task", *fields)?)
        })?);
    }
    for query in INDEXED_QUERIES {
        rows.push(compare_query(space, &plain, query)?);
    }
    jobs.push(measure_job(&app, "full-text index", || {
        Ok(space.index_full_text("task", ["title", "body"])?)
    })?);
    rows.extend(compare_search(space, &plain, tasks)?);
    report::print(
        &[&format!("{} tasks", tasks.len()), "syncd, ms", "plain SQLite, ms", "ratio"],
        rows,
    );

    // Use a device with no indexes, because each index would add to the cost of a step.
    let app = harness.app("ben")?;
    app.sync(Directions::Pull)?;
    wait(harness.engine.rotate_epoch(&"s".parse()?))?;
    jobs.push(measure_job(&app, "reset", || app.sync(Directions::Pull).map(drop))?);
    app.expect("select count(*) from task", tasks.len())?;
    jobs.push(measure_job(&app, "unsubscribe", || Ok(app.space.unsubscribe("all")?))?);
    ensure!(
        app.space.list::<Fields>(&View::all())?.is_empty(),
        "records are left after the unsubscribe"
    );
    report::print(&["job", "takes, ms", "slowest local write, ms"], jobs);
    Ok(())
}
