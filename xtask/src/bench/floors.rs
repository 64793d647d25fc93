//! Baselines: bare SQLite, with the same durability as syncd, doing the minimum that each workload needs.

use anyhow::Result;
use sync_device::rusqlite::Connection;

use super::data::Task;
use super::report::Figures;
use super::{median, ms, timed};

const PUT: &str = "INSERT INTO task VALUES (?1, ?2) ON CONFLICT DO UPDATE SET fields = ?2";

pub fn of(tasks: &[Task]) -> Result<Figures> {
    let directory = tempfile::tempdir()?;
    let file = Connection::open(directory.path().join("floor"))?;
    file.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -16384;
         CREATE TABLE task (id TEXT PRIMARY KEY, fields TEXT)",
    )?;
    // Varying `before` produces new ids, and varying `after` produces new field values.
    let put = |tasks: &[&Task], per_commit, before: &str, after: &str| {
        let commit = |tasks: &[&Task]| {
            file.execute_batch("BEGIN")?;
            for Task { id, fields } in tasks {
                let row = [[before, id.as_str()].concat(), [fields.as_json(), after].concat()];
                file.prepare_cached(PUT)?.execute(row)?;
            }
            anyhow::Ok(file.execute_batch("COMMIT")?)
        };
        timed(|| tasks.chunks(per_commit).try_for_each(commit))
    };
    let (mut all, edited) = (Vec::from_iter(tasks), Vec::from_iter(tasks.iter().step_by(10)));
    all.sort_by_key(|task| &task.id);
    let rate = |clients, name| {
        anyhow::Ok(edited.len() as f64 / put(&edited, clients, name, "")?.as_secs_f64())
    };
    let figures = [
        ("first_sync_ms", ms(put(&all, 2000, "", "")?)),
        ("push_ms", ms(put(&edited, 1000, "", " ")?)),
        ("catch_up_ms", ms(put(&edited, 2000, "", "\n")?)),
        ("local_write_ms", ms(median(edited.len(), |n| put(&edited[n..=n], 1, "", "\t"))?)),
        ("writes_per_s_1", rate(1, "a")?),
        ("writes_per_s_32", rate(32, "b")?),
    ];
    Ok(figures.map(|(key, figure)| (key.into(), figure)).into())
}
