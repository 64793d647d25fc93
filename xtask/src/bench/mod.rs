//! Benchmarks the real server and devices over HTTP, and checks their final state.

mod crowd;
mod data;
mod engine;
mod floors;
mod harness;
mod headline;
mod queries;
mod queue;
mod report;
mod wide;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::runtime::Handle;

use crate::databases::{Database, Kind, Servers};
use harness::BenchmarkHarness;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// The server's database
    #[arg(long, value_enum, default_value_t = Kind::Sqlite)]
    db: Kind,
    /// The number of tasks to generate, and the length of the long queue
    #[arg(long, default_value_t = 100_000)]
    records: usize,
    /// Tasks to use instead: JSON Lines, each with an `id`, a `priority` and a `project` from p0 to p99
    #[arg(long, value_name = "FILE", conflicts_with = "records")]
    data: Option<PathBuf>,
    /// Other engines' figures to compare with: JSON Lines, each with a `peer` and the headline's keys
    #[arg(long, value_name = "FILE", requires = "data")]
    peers: Option<PathBuf>,
    /// The output file for the comparison chart
    #[arg(long, value_name = "SVG", requires = "peers")]
    chart: Option<PathBuf>,
    /// In `engine` and `wide`, run only the cases whose names contain this text
    #[arg(long, default_value = "")]
    only: String,
    #[command(flatten)]
    servers: Servers,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// The workloads used to compare sync engines
    Headline,
    /// Queries and search against plain SQLite, and local writes during long jobs
    Queries,
    /// The engine against the bare database, and against itself in a larger space
    Engine,
    /// The cost of a write in a short queue and in a long one
    Queue,
    /// 1,000 devices that long-poll one space
    Crowd,
    /// Every other feature, at one size and at ten times that size
    Wide,
}

pub async fn run(args: Args) -> Result<()> {
    if cfg!(debug_assertions) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["run", "--quiet", "--release", "--bin=xtask", "--"]);
        ensure!(cargo.args(std::env::args().skip(1)).status()?.success(), "the benchmark failed");
        return Ok(());
    }
    let database = args.servers.database(args.db).await?;
    let result = tokio::task::block_in_place(|| measure(&args, &database));
    database.remove().await.and(result)
}

fn measure(args: &Args, database: &Database) -> Result<()> {
    let is_selected = |part| args.parts.is_empty() || args.parts.contains(&part);
    let load_tasks =
        || args.data.as_deref().map_or_else(|| Ok(data::tasks(args.records)), data::read);
    if is_selected(Part::Headline) {
        let tasks = load_tasks()?;
        let peers = args.peers.as_deref().map_or(Ok(Vec::new()), report::read_peers)?;
        let figures = headline::run(database, &tasks)?;
        report::compare(&figures, &floors::of(&tasks)?, &peers);
        args.chart.iter().try_for_each(|to| std::fs::write(to, report::chart(&figures, &peers)))?;
    }
    if is_selected(Part::Queries) {
        queries::run(database, &load_tasks()?)?;
    }
    if is_selected(Part::Engine) {
        engine::run(database, &args.only)?;
    }
    if is_selected(Part::Queue) {
        queue::run(database, args.records)?;
    }
    if is_selected(Part::Crowd) {
        crowd::run(database)?;
    }
    if is_selected(Part::Wide) {
        wide::run(database, &args.only)?;
    }
    Ok(())
}

fn wait<T>(future: impl Future<Output = T>) -> T {
    Handle::current().block_on(future)
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|_| start.elapsed())
}

/// Calls `work` `runs` times and returns the median result.
fn median<T: PartialOrd + Copy>(runs: usize, work: impl FnMut(usize) -> Result<T>) -> Result<T> {
    let mut samples = (0..runs).map(work).collect::<Result<Vec<_>>>()?;
    samples.sort_by(|a, b| a.partial_cmp(b).expect("a figure is a number"));
    Ok(samples[runs / 2])
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
