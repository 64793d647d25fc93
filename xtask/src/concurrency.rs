//! Runs concurrent writer processes while a reader tails the log.

use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use comfy_table::{Table, presets};
use serde_json::json;
use sync_core::store::{Access, Store, StoreError, Transaction};
use sync_core::{
    Caller, Engine, EngineError, Environment, Push, PushReply, RecordKey, Sequence, SpaceId,
    StreamId, WriteResult,
};
use sync_store_sql::SqlStore;
use sync_store_sql::sqlx::{self, AssertSqlSafe};

use crate::databases::{Choice, Database, Kind, Sql, with_type};

/// Each push adds to a shared counter and creates a record of its own.
const MUTATIONS_PER_PUSH: u64 = 2;
const MAX_RETRIES: u64 = 100_000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// The number of writer processes
    #[arg(long, default_value_t = 6)]
    writers: u64,
    /// The number of pushes per writer
    #[arg(long, default_value_t = 100)]
    pushes: u64,
}

#[derive(clap::Args)]
pub struct Writer {
    kind: Kind,
    url: String,
    space: SpaceId,
    user: String,
    pushes: u64,
    /// Push within a host's transaction at REPEATABLE READ that has read first
    #[arg(long)]
    within_host: bool,
}

fn engine(store: SqlStore) -> Engine<SqlStore> {
    Engine::new(store, Environment::new(SystemTime::now, || fastrand::u128(..)))
}

impl Writer {
    /// Runs the writer, then prints its retry count and how many of the retries were deadlocks.
    pub async fn run(self) -> Result<()> {
        let (retries, deadlocks) = with_type!(self.kind, Db => self.push_all::<Db>().await?);
        println!("{retries} {deadlocks}");
        Ok(())
    }

    async fn push_all<DB: Sql>(&self) -> Result<(u64, u64)> {
        let (engine, pool) =
            (engine(SqlStore::open(&self.url)?), sqlx::Pool::<DB>::connect_lazy(&self.url)?);
        let caller =
            Caller::unrestricted(StreamId { user: self.user.parse()?, device: "d".parse()? });
        let (mut retries, mut deadlocks, mut done) = (0, 0, 0);
        while done < self.pushes {
            let changes = [
                json!({"op": "upsert", "type": "counter", "id": "c", "increment": {"n": 1}}),
                json!({"op": "create", "type": "item", "id": format!("{}-{done}", self.user)}),
            ];
            let writes = changes.into_iter().zip(done * MUTATIONS_PER_PUSH + 1..).map(|(change, position)| {
                json!({"position": position, "mutations": [{"id": format!("m{position}"), "change": change}]})
            });
            let push = serde_json::from_value(
                json!({"space": self.space, "device": "d", "writes": Vec::from_iter(writes)}),
            )?;
            let reply = match self.within_host {
                true => self.push_within_host(&engine, &pool, &caller, &push).await?,
                false => engine.push(&caller, &push).await,
            };
            match reply {
                Ok(reply)
                    if reply.answers.iter().all(
                        |it| matches!(it, WriteResult::Decided(it) if it[0].refusal.is_none()),
                    ) =>
                {
                    done += 1
                }
                Err(EngineError::Store(StoreError::Transient(error))) if retries < MAX_RETRIES => {
                    retries += 1;
                    deadlocks += u64::from(error.to_string().to_lowercase().contains("deadlock"));
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..10))).await;
                }
                other => bail!("{} could not write: {other:?}", self.user),
            }
        }
        Ok((retries, deadlocks))
    }

    async fn push_within_host<DB: Sql>(
        &self,
        engine: &Engine<SqlStore>,
        pool: &sqlx::Pool<DB>,
        caller: &Caller,
        push: &Push,
    ) -> Result<Result<PushReply, EngineError>> {
        let begin = match self.kind {
            Kind::Sqlite => "BEGIN",
            Kind::Postgres => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Kind::Mysql => "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION",
        };
        let mut host = pool.begin_with(AssertSqlSafe(begin)).await?;
        // This read establishes the transaction's snapshot before the space is locked.
        DB::sql(&mut host, "SELECT count(*) FROM host_row".into()).await?;
        let reply = match engine.store().begin_within(&mut host, &self.space).await {
            Ok(tx) => engine.push_in(tx, caller, push).await,
            Err(error) => Err(error.into()),
        };
        if reply.is_ok() {
            DB::sql(&mut host, "INSERT INTO host_row VALUES (1)".into()).await?;
            host.commit().await?;
        }
        Ok(reply)
    }
}

/// Runs one configuration and returns its retry and deadlock counts.
async fn experiment(
    database: &Database,
    args: &Args,
    spaces: u64,
    within_host: bool,
) -> Result<(u64, u64)> {
    let engine = engine(database.empty_store().await?);
    database.sql("DROP TABLE IF EXISTS host_row; CREATE TABLE host_row (n INTEGER)").await?;
    let names: Vec<SpaceId> =
        (0..spaces).map(|index| format!("s{index}").parse()).collect::<Result<_, _>>()?;
    let mut writers = tokio::task::JoinSet::new();
    for (index, space) in (0..args.writers).zip(names.iter().cycle()) {
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        command.args([
            "writer",
            &database.kind.to_string(),
            database.url.as_str(),
            space.as_str(),
            &format!("w{index}"),
            &args.pushes.to_string(),
        ]);
        command
            .args(within_host.then_some("--within-host"))
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        writers.spawn(command.spawn()?.wait_with_output());
    }

    // The reader only moves forward, so it would miss a commit that became visible out of order.
    let (mut seen, mut counts, mut ended) = (vec![Sequence::ZERO; names.len()], (0, 0), false);
    let mut progress = Instant::now();
    loop {
        let before = seen.clone();
        for (space, seen) in names.iter().zip(&mut seen) {
            for commit in engine.log(space, *seen).await? {
                ensure!(
                    commit.receipt.sequence == seen.next(),
                    "in {space}, commit {} follows {seen}",
                    commit.receipt.sequence
                );
                *seen = seen.next();
            }
        }
        if seen != before {
            progress = Instant::now();
        } else if ended {
            break;
        }
        ensure!(progress.elapsed() < Duration::from_secs(60), "the writers are stuck");
        while let Some(output) = writers.try_join_next() {
            let output = output??;
            ensure!(output.status.success(), "a writer failed");
            let text = String::from_utf8(output.stdout)?;
            let (retries, deadlocks) =
                text.trim().split_once(' ').context("a writer prints two numbers")?;
            counts = (counts.0 + retries.parse::<u64>()?, counts.1 + deadlocks.parse::<u64>()?);
        }
        ended = writers.is_empty();
        tokio::time::sleep(Duration::from_millis(5)).await;
    }

    let mut streams = 0;
    for (space, seen) in names.iter().zip(seen) {
        let positions = engine.store().begin(space, Access::Read).await?.streams().await?;
        ensure!(
            positions.iter().all(|it| it.1.position.0 == args.pushes * MUTATIONS_PER_PUSH),
            "a stream of {space} is not fully acknowledged"
        );
        let pushes = positions.len() as u64 * args.pushes;
        ensure!(seen.0 == pushes * MUTATIONS_PER_PUSH, "the reader saw {seen} commits in {space}");
        let counter = engine
            .get(space, &RecordKey::new("counter", "c")?)
            .await?
            .and_then(|it| it.state.fields?.get("n"));
        ensure!(
            counter == Some(pushes.into()),
            "the counter of {space} is {counter:?} after {pushes} increments"
        );
        let faults = engine.verify(space).await?;
        ensure!(faults.is_empty(), "{space} has faults: {faults:?}");
        streams += positions.len() as u64;
    }
    let host_rows = database.sql("SELECT count(*) FROM host_row").await?[0].unsigned_abs();
    ensure!(
        streams == args.writers && host_rows == u64::from(within_host) * streams * args.pushes,
        "there are {streams} streams and {host_rows} host rows"
    );
    ensure!(counts.1 == 0, "there were {} deadlocks", counts.1);
    Ok(counts)
}

pub async fn run(args: Args) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header([
        "database",
        "transaction",
        "writers",
        "spaces",
        "commits",
        "retries",
        "deadlocks",
    ]);
    for &kind in args.choice.kinds() {
        let database = args.choice.servers.database(kind).await?;
        for (within_host, whose) in [(false, "the store's"), (true, "the host's, repeatable read")]
        {
            for spaces in [1, args.writers] {
                let counts = experiment(&database, &args, spaces, within_host).await;
                let (retries, deadlocks) = counts.with_context(|| {
                    format!("on {kind}, with {spaces} spaces, in {whose} transactions")
                })?;
                let numbers = [
                    args.writers,
                    spaces,
                    args.writers * args.pushes * MUTATIONS_PER_PUSH,
                    retries,
                    deadlocks,
                ];
                table.add_row(
                    [kind.to_string(), whose.into()]
                        .into_iter()
                        .chain(numbers.map(|number| number.to_string())),
                );
            }
        }
        database.remove().await?;
    }
    println!("{table}");
    Ok(())
}
