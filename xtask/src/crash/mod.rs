//! Checks real `syncd` processes that are killed at random or run out of disk space.

pub mod full_disk;
mod kills;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::databases::{Choice, Kind};
use crate::processes::ProcessHarness;

const WRITES_PER_FILE: u64 = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// The number of kills on each database
    #[arg(long, default_value_t = 500)]
    kills: u32,
}

pub async fn run(Args { choice, kills }: Args) -> Result<()> {
    for &kind in choice.kinds() {
        let database = choice.servers.database(kind).await?;
        let is_ours = kind == Kind::Sqlite || database.server.is_some();
        let result = kills::run(database.url.as_str(), kills);
        println!("{kind}: {}", database.remove().await.and(result)?);
        match is_ours {
            true => full_disk::run(kind)?,
            false => println!("{kind}: a full disk was not tried, since the server is yours"),
        }
    }
    Ok(())
}

/// Files of writes. Each file increments its own counter and the total.
#[derive(Default)]
struct Tallies {
    /// For each file, whether its `apply` reported success, or `None` if the process was killed.
    acknowledged: Vec<Option<bool>>,
}

impl Tallies {
    /// Writes the next file and returns its name. `padding` is the size of a value in each write.
    fn add(&mut self, process_harness: &ProcessHarness, padding: usize) -> Result<String> {
        let name = self.acknowledged.len().to_string();
        let line = |at| {
            let text = String::from_iter((0..padding).map(|_| fastrand::alphanumeric()));
            let own = json!({"op": "upsert", "type": "tally", "id": name, "increment": {"n": 1}, "set": {format!("text{at}"): text}});
            let total =
                json!({"op": "upsert", "type": "tally", "id": "total", "increment": {"n": 1}});
            format!("{}\n", json!({"op": "group", "writes": [own, total]}))
        };
        process_harness.write(&name, String::from_iter((0..WRITES_PER_FILE).map(line)))?;
        self.acknowledged.push(None);
        Ok(name)
    }

    fn ended(&mut self, name: &str, well: bool) -> Result<()> {
        self.acknowledged[name.parse::<usize>()?] = Some(well);
        Ok(())
    }

    /// Syncs the devices and checks that each has every acknowledged file once, no failed file, and
    /// any other file at most once. Returns the number of applied writes.
    fn check(
        &self,
        process_harness: &ProcessHarness,
        devices: &[&str],
        database: &str,
    ) -> Result<u64> {
        devices
            .iter()
            .chain(devices)
            .try_for_each(|it| process_harness.device(it, &["sync"]).map(drop))?;
        process_harness.run(&["verify", "--db", database])?;
        let records = process_harness.device(devices[0], &["list"])?;
        for device in devices {
            let status = process_harness.device(device, &["status"])?.remove(0);
            let owes = ["pending", "undelivered", "conflicts"].iter().any(|key| status[key] != 0);
            ensure!(!owes, "{device} is left with {status}");
            ensure!(
                process_harness.device(device, &["list"])? == records,
                "{device} differs from {}",
                devices[0]
            );
        }
        let count = |it: &Value| Some((it["id"].as_str()?.to_owned(), it["fields"]["n"].as_u64()?));
        let mut counts = BTreeMap::from_iter(records.iter().filter_map(count));
        let total = counts.remove("total").context("no write was applied")?;
        for (name, acknowledged) in self.acknowledged.iter().enumerate() {
            let count = counts.get(&name.to_string());
            let right = count.is_none_or(|it| *it == WRITES_PER_FILE)
                && acknowledged.is_none_or(|it| it == count.is_some());
            ensure!(
                right,
                "of the {WRITES_PER_FILE} writes of file {name}, {count:?} were applied"
            );
        }
        ensure!(
            total == counts.values().sum::<u64>(),
            "the total, {total}, is not the tallies' sum"
        );
        Ok(total)
    }
}
