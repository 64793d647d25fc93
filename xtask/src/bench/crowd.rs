//! Measures one write while 1,000 devices long-poll its space.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use sync_core::{Follow, Pull, ViewReply};
use sync_device::{Reply, Request, Transport};

use super::harness::{self, memory};
use super::{BenchmarkHarness, data, median, wait};
use crate::databases::Database;

const DEVICES: usize = 1000;

pub fn run(database: &Database) -> Result<()> {
    let harness = BenchmarkHarness::new(database, &format!("limits.waiting_pulls = {DEVICES}"))?;
    let (http, server) = (harness.http("ana")?, &harness.node.process.0);
    let write = async |n: usize| {
        harness::send(
            &http,
            harness::push("writer", n as u64 + 1, [data::task(n).create("task")?])?,
        )
        .await
    };
    let follow = async |pull: &mut Pull| {
        let Reply::Pull(mut reply, _) = http.send(Request::Pull(pull.clone())).await? else {
            bail!("it is no pull's")
        };
        let ViewReply::Page(page) = reply.views.remove(0) else { bail!("it was reset") };
        ensure!(page.records.len() == 1, "a device did not get the write");
        (pull.views[0].cursor, pull.wait_ms) = (Some(page.cursor), 30_000);
        Ok(())
    };
    wait(write(0))?;
    let mut pulls = Vec::new();
    for device in 0..DEVICES {
        pulls.push(Pull::new("s".parse()?, device.to_string().parse()?, vec![Follow::default()]));
        wait(follow(&mut pulls[device]))?;
    }
    let (before, mut each) = (memory(server, "VmRSS")?, 0.0);
    let time = median(5, |n| {
        let writer = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            each = (memory(server, "VmRSS")? - before) * 1024.0 / DEVICES as f64;
            let start = Instant::now();
            write(n + 1).await.map(|()| start)
        };
        let (_, start) =
            wait(async { tokio::try_join!(try_join_all(pulls.iter_mut().map(follow)), writer) })?;
        Ok(start.elapsed())
    })?;
    println!(
        "{DEVICES} waiting devices have a write within {time:.0?}, and take {each:.0} kB each of the server.\n"
    );
    Ok(())
}
