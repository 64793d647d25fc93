//! The workloads used to compare sync engines. Each figure is the median of three runs.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use sync_device::{Directions, Edit, View, field};
use sync_testkit::{Fate, Proxy, Way};

use super::data::Task;
use super::harness::{self, App, memory};
use super::report::Figures;
use super::{BenchmarkHarness, median, ms, timed, wait};
use crate::databases::{Database, Kind};

pub fn run(database: &Database, tasks: &[Task]) -> Result<Figures> {
    let (harness, mut figures) = (BenchmarkHarness::new(database, "")?, Figures::new());
    let mut note = |key: &str, figure| _ = figures.insert(key.into(), figure);
    harness.seed(tasks.iter().map(|task| task.create("task")))?;
    let (ana, ben, busy) = (harness.app("ana")?, harness.app("ben")?, harness.app("busy")?);
    let apps = [&ana, &ben, &harness.app("third")?];
    note("first_sync_ms", median(3, |run| apps[run].sync(Directions::Both).map(ms))?);
    apps.iter().try_for_each(|app| app.expect("select count(*) from task", tasks.len()))?;
    let (bytes, peak) = download(&harness)?;
    note("first_sync_bytes", bytes);
    note("device_mb", peak);
    note("server_mb", memory(&harness.node.process.0, "VmHWM")?);
    note("slowest_write_ms", ms(slowest_write_during_a_sync(&busy)?));
    note("view_ms", ms(narrow_view(&harness, tasks)?));

    let (edited, before) = (Vec::from_iter(tasks.iter().step_by(10)), disk(database)?);
    let (mut runs, cold) = (Vec::new(), |user, directions| harness.app(user)?.sync(directions));
    drop((ana, ben));
    for value in 11..14 {
        let ana = harness.app("ana")?;
        let edit = |n: usize| {
            Ok(ana.space.update("task", &edited[n].id, Edit::new().set("priority", value))?)
        };
        let write = median(edited.len(), |n| timed(|| edit(n)))?;
        drop(ana);
        runs.push([write, cold("ana", Directions::Push)?, cold("ben", Directions::Both)?]);
        cold("ana", Directions::Both)?;
        harness
            .app("ben")?
            .expect(&format!("select count(*) from task where priority = {value}"), edited.len())?;
    }
    for (step, key) in ["local_write_ms", "push_ms", "catch_up_ms"].into_iter().enumerate() {
        note(key, median(3, |run| Ok(ms(runs[run][step])))?);
    }
    note("edit_bytes", (disk(database)? - before) / (3 * edited.len()) as f64);
    note("live_ms", ms(live(&harness.app("ana")?, &harness.app("ben")?, &tasks[0])?));
    for (key, clients) in [("writes_per_s_1", 1), ("writes_per_s_32", 32)] {
        note(key, median(3, |run| single_writes(&harness, tasks, clients, run))?);
    }
    Ok(figures)
}

/// The size of all tables with their indexes.
fn disk(database: &Database) -> Result<f64> {
    let sql = match database.kind {
        Kind::Sqlite => "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
        Kind::Postgres => "SELECT pg_database_size(current_database())",
        Kind::Mysql => {
            "SELECT CAST(sum(file_size) AS SIGNED) FROM information_schema.innodb_tablespaces
             WHERE name LIKE CONCAT(DATABASE(), '/%')"
        }
    };
    Ok(wait(database.sql(sql))?[0] as f64)
}

/// Measures the downloaded bytes and peak memory of a first sync by `syncd device`.
fn download(harness: &BenchmarkHarness) -> Result<(f64, f64)> {
    let proxy = Proxy::to(harness.node.url.rsplit(':').next().unwrap_or_default().parse()?)?;
    let bytes = Arc::new(AtomicUsize::new(0));
    let counted = bytes.clone();
    proxy.set(move |way, read| {
        counted.fetch_add(read.len() * usize::from(way == Way::Down), Ordering::SeqCst);
        Fate::Forward
    });
    harness.process_harness.init("cli", &format!("http://127.0.0.1:{}", proxy.port()))?;
    let (mut process, mut peak) =
        (harness.process_harness.command(&["device", "cli", "sync"])?.spawn()?, None);
    while let Ok(so_far) = memory(&process, "VmHWM") {
        peak = Some(so_far);
        std::thread::sleep(Duration::from_millis(5));
    }
    ensure!(process.wait()?.success(), "the sync failed");
    Ok((bytes.load(Ordering::SeqCst) as f64, peak.context("measuring memory needs Linux")?))
}

fn slowest_write_during_a_sync(app: &App) -> Result<Duration> {
    std::thread::scope(|scope| {
        let (sync, mut slowest) = (scope.spawn(|| app.sync(Directions::Pull)), Duration::ZERO);
        while !sync.is_finished() {
            slowest =
                slowest.max(timed(|| Ok(app.space.create("note", &serde_json::json!({}))?))?);
            std::thread::sleep(Duration::from_millis(5));
        }
        sync.join().expect("a sync does not panic").map(|_| slowest)
    })
}

fn narrow_view(harness: &BenchmarkHarness, tasks: &[Task]) -> Result<Duration> {
    let index = sync_core::FieldIndex::new("task".parse()?, "project".parse()?);
    while !wait(harness.engine.build_index_step(&"s".parse()?, &index))? {}
    let inside = tasks.iter().filter(|it| it.fields.get("project") == Some("p7".into())).count();
    median(3, |run| {
        let app = harness.app(&format!("narrow{run}"))?;
        app.space.subscribe("all", View::of("task").filter(field("project").eq("p7")))?;
        let time = app.sync(Directions::Both)?;
        app.expect("select count(*) from task", inside).map(|()| time)
    })
}

/// Measures the median latency from an edit to the other device's watcher. Edits are 50 ms apart.
fn live(ana: &App, ben: &App, task: &Task) -> Result<Duration> {
    let _syncs = (ana.device.connect(ana.http()?)?, ben.device.connect(ben.http()?)?);
    let mut seen = ben.space.watch::<usize>("select priority from task where id = ?", &task.id)?;
    median(100, |n| {
        std::thread::sleep(Duration::from_millis(50));
        timed(|| {
            ana.space.update("task", &task.id, Edit::new().set("priority", n + 100))?;
            seen.by_ref().flatten().find(|rows| *rows == [n + 100]).context("the watch has no end")
        })
    })
}

/// Each client creates tasks sequentially for two seconds, waiting for each response.
fn single_writes(
    harness: &BenchmarkHarness,
    tasks: &[Task],
    clients: usize,
    run: usize,
) -> Result<f64> {
    let (http, name, space) = (harness.http("writer")?, format!("w{clients}-{run}"), "s".parse()?);
    let creates = tasks.iter().take(50_000).map(|task| task.create(&name));
    let creates = Mutex::new(creates.collect::<Result<Vec<_>>>()?);
    let (before, start) = (wait(harness.engine.head(&space))?.mark.sequence, Instant::now());
    let next = || creates.lock().ok()?.pop().filter(|_| start.elapsed() < Duration::from_secs(2));
    let client = async |client: usize| {
        let (device, mut position) = (format!("{name}-{client}"), 0);
        while let Some(create) = next() {
            position += 1;
            harness::send(&http, harness::push(&device, position, [create])?).await?;
        }
        anyhow::Ok(position)
    };
    // Run the clients on a separate thread, as they would be in a client process.
    let alone = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime
            .block_on(FuturesUnordered::from_iter((0..clients).map(client)).try_collect::<Vec<_>>())
    };
    let written =
        std::thread::scope(|scope| scope.spawn(alone).join().expect("it does not panic"))?;
    let (written, time) = (written.iter().sum::<u64>(), start.elapsed());
    let after = wait(harness.engine.head(&space))?.mark.sequence;
    ensure!(after.0 - before.0 == written, "the log does not have each write once");
    Ok(written as f64 / time.as_secs_f64())
}
