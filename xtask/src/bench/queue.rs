//! Measures the cost of a write in a short queue and in a long one.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use sync_device::{Directions, Edit, Fields};

use super::report::print;
use super::{BenchmarkHarness, data, median, timed};
use crate::databases::Database;

const SHORT: usize = 100;
const STEPS: [&str; 5] = ["queue in bulk", "one durable write", "get", "push", "own echo"];

/// Returns the per-write cost of each step. If `hot` is true, all writes are to one record.
fn costs(database: &Database, writes: usize, hot: bool) -> Result<[Duration; 5]> {
    let harness = BenchmarkHarness::new(database, "")?;
    let app = harness.app("ana")?;
    app.space.create_as("counter", "hot", &json!({"n": 0}))?;
    app.sync(Directions::Both)?;
    let (tasks, add) = (data::tasks(writes), || Edit::new().increment("n", 1));
    let queue = timed(|| {
        app.space.bulk(|bulk| {
            tasks.iter().try_for_each(|task| match hot {
                true => bulk.update("counter", "hot", add()).map(drop),
                false => bulk.create_as("task", &task.id, &task.fields).map(drop),
            })?;
            anyhow::Ok(())
        })
    })?;
    let singles = 21;
    let write = median(singles, |_| timed(|| Ok(app.space.update("counter", "hot", add())?)))?;
    let get = median(1000, |_| timed(|| Ok(app.space.get::<Fields>("counter", "hot")?)))?;
    let (push, echo) = (app.sync(Directions::Push)?, app.sync(Directions::Pull)?);
    app.expect("select n from counter where not _pending", singles + if hot { writes } else { 0 })?;
    let pushed = u32::try_from(writes + singles)?;
    Ok([queue / u32::try_from(writes)?, write, get, push / pushed, echo / pushed])
}

pub fn run(database: &Database, long: usize) -> Result<()> {
    let mut rows = Vec::new();
    for (hot, records) in [(false, "new records"), (true, "one record")] {
        let short = (0..5).map(|_| costs(database, SHORT, hot)).collect::<Result<Vec<_>>>()?;
        for (step, long) in costs(database, long, hot)?.into_iter().enumerate() {
            let short = median(5, |run| Ok(short[run][step]))?;
            rows.push([
                format!("{}, {records}", STEPS[step]),
                format!("{short:.1?}"),
                format!("{long:.1?}"),
                format!("{:.2}", long.div_duration_f64(short)),
            ]);
        }
    }
    print(
        &["for each write", &format!("{SHORT} pending"), &format!("{long} pending"), "ratio"],
        rows,
    );
    Ok(())
}
