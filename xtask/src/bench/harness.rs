//! The benchmark harness: a real server with default settings, and devices of each kind.

use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sync_core::{Change, Engine, Mutation, MutationId, Position, Push, Write};
use sync_device::{Device, Directions, Http, Reply, Request, Space, SyncOptions, Transport, View};
use sync_store_sql::SqlStore;

use super::{timed, wait};
use crate::databases::Database;
use crate::processes::{Node, ProcessHarness};

pub struct BenchmarkHarness {
    pub node: Node,
    pub process_harness: ProcessHarness,
    /// An engine connected directly to the server's database.
    pub engine: Engine<SqlStore>,
    pub database: String,
}

impl BenchmarkHarness {
    pub fn new(database: &Database, configuration: &str) -> Result<Self> {
        wait(database.recreate())?;
        let (process_harness, engine) = (ProcessHarness::new()?, wait(database.empty_engine())?);
        // Cases with and without access rules share one database.
        process_harness
            .write("sync.toml", format!("allow_unrestricted_access = true\n{configuration}"))?;
        let database = database.url.to_string();
        let serve =
            ["serve", "--db", &database, "--config", "sync.toml", "--listen", "127.0.0.1:0"];
        Ok(Self {
            node: Node::start(&mut process_harness.command(&serve)?)?,
            process_harness,
            engine,
            database,
        })
    }

    /// Writes `changes` as the host, in batches of 1,000.
    pub fn seed(&self, changes: impl IntoIterator<Item = Result<Change>>) -> Result<()> {
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let group = changes.by_ref().take(1000).collect::<Result<_>>()?;
            let receipts = wait(self.engine.write(&"s".parse()?, &"seed".parse()?, group))?;
            ensure!(receipts[0].refusal.is_none(), "{:?}", receipts[0].refusal);
        }
        Ok(())
    }

    pub fn http(&self, user: &str) -> Result<Http<String>> {
        Ok(Http::new(&self.node.url, self.process_harness.token(user)?)?)
    }

    /// Opens a device that subscribes to the whole space.
    pub fn app(&self, user: &str) -> Result<App> {
        let device = Device::open(self.process_harness.directory.path().join(user), user)?;
        let space = device.space("s")?;
        space.subscribe("all", View::all())?;
        Ok(App {
            device,
            space,
            url: self.node.url.clone(),
            token: self.process_harness.token(user)?,
        })
    }

    /// Times an operator's command.
    pub fn operate(&self, arguments: &[&str]) -> Result<Duration> {
        timed(|| self.process_harness.text(&[arguments, &["--db", &self.database]].concat()))
    }
}

pub struct App {
    pub device: Device,
    pub space: Space,
    url: String,
    pub token: String,
}

impl App {
    pub fn http(&self) -> Result<Http<String>> {
        Ok(Http::new(&self.url, self.token.clone())?)
    }

    pub fn sync(&self, directions: Directions) -> Result<Duration> {
        let options = SyncOptions { directions, ..SyncOptions::default() };
        timed(|| Ok(self.device.sync(self.http()?, options)?))
    }

    pub fn expect(&self, sql: &str, expected: usize) -> Result<()> {
        let found: Vec<usize> = self.space.query(sql, ())?;
        ensure!(found == [expected], "`{sql}` gave {found:?}, and not {expected}");
        Ok(())
    }
}

/// Builds a push of `changes` with no base version, at positions from `first`.
pub fn push(device: &str, first: u64, changes: impl IntoIterator<Item = Change>) -> Result<Push> {
    let write = |(change, position): (Change, u64)| Write {
        position: Position(position),
        mutations: vec![Mutation::new(MutationId::from_uuid(position.into()), change)],
    };
    let (space, device, writes) =
        ("s".parse()?, device.parse()?, changes.into_iter().zip(first..).map(write).collect());
    Ok(Push {
        space,
        device,
        user: None,
        marks: Vec::new(),
        schema: 1,
        own_from: Position(0),
        writes,
    })
}

/// Sends a push directly, as a client with no local database would.
pub async fn send(http: &Http<String>, push: Push) -> Result<()> {
    let reply = http.send(Request::Push(push)).await?;
    let applied =
        |it: &_| matches!(it, sync_core::WriteResult::Decided(it) if it[0].refusal.is_none());
    ensure!(matches!(&reply, Reply::Push(it, _) if it.answers.iter().all(applied)), "{reply:?}");
    Ok(())
}

/// Reads a process's memory use in MB from `/proc`. `figure` is `VmRSS` for current use or `VmHWM`
/// for the peak.
pub fn memory(process: &Child, figure: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix(figure)?.split_whitespace().nth(1));
    Ok(kilobytes.context("the process has ended")?.parse::<f64>()? / 1024.0)
}
