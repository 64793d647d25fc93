//! Runs the simulator on each store and counts the events that occurred.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use sync_core::store::{Source, Store};
use sync_store_mem::MemoryStore;
use sync_testkit::simulator;

use crate::databases::{Kind, Servers};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum On {
    Memory,
    Sqlite,
    Postgres,
    Mysql,
}

#[derive(clap::Args)]
pub struct Args {
    /// The server's stores [default: all]
    #[arg(value_enum)]
    stores: Vec<On>,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Seeds per store [default: 10 on a database; in memory 300, or until every event has occurred]
    #[arg(long)]
    seeds: Option<u64>,
    /// Run only this seed, and print its history
    #[arg(long, conflicts_with_all = ["from", "seeds"])]
    seed: Option<u64>,
    #[command(flatten)]
    servers: Servers,
}

const MOST_SEEDS: u64 = 10_000;

type Counts = BTreeMap<String, u64>;

async fn run_on<S: Store>(
    (args, on): (&Args, On),
    counts: &mut Counts,
    empty_store: impl AsyncFn(u64) -> Result<S, Source>,
) -> Result<()> {
    let count = args.seeds.unwrap_or(if on == On::Memory { 300 } else { 10 });
    let (first, count) = args.seed.map_or((args.from, count), |seed| (seed, 1));
    let goes_on = on == On::Memory && args.seeds.or(args.seed).is_none();
    let (name, start, mut passed) = (format!("{on:?}").to_lowercase(), Instant::now(), 0);
    while passed < count || (goes_on && passed < MOST_SEEDS && counts.values().any(|it| *it == 0)) {
        let seed = first + passed;
        let run = simulator::run(seed, async || empty_store(seed).await).await;
        if run.failure.is_some() || args.seed.is_some() {
            println!("{}", run.history.join("\n"));
        }
        if let Some(failure) = run.failure {
            bail!("{failure}\nTo see it again: cargo xtask sim {name} --seed {seed}");
        }
        run.counts.into_iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
        passed += 1;
    }
    println!("{name}: {passed} seeds passed in {:.0?}", start.elapsed());
    Ok(())
}

pub async fn run(args: Args) -> Result<()> {
    let mut counts = Counts::new();
    for &on in if args.stores.is_empty() { On::value_variants() } else { &args.stores } {
        let kind = match on {
            On::Memory => {
                let stores = [MemoryStore::new, MemoryStore::through_codec];
                run_on((&args, on), &mut counts, async |seed| Ok(stores[seed as usize % 2]()))
                    .await?;
                continue;
            }
            On::Sqlite => Kind::Sqlite,
            On::Postgres => Kind::Postgres,
            On::Mysql => Kind::Mysql,
        };
        let database = args.servers.database(kind).await?;
        let result =
            run_on((&args, on), &mut counts, async |_| Ok(database.empty_store().await?)).await;
        database.remove().await.and(result)?;
    }
    if args.seed.is_none() {
        counts.iter().for_each(|(what, count)| println!("{count:>10}  {what}"));
        let never = Vec::from_iter(counts.iter().filter(|it| *it.1 == 0).map(|it| it.0));
        ensure!(
            !counts.is_empty() && never.is_empty(),
            "run more seeds, since these never occurred: {never:?}"
        );
    }
    Ok(())
}
