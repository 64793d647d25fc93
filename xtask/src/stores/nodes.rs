//! Checks that run real servers and clients on each database.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sync_device::{
    Device, Edit, Http, Link, Outcome, Reply, Request, Space, Transport, TransportError, View,
};
use sync_testkit::{Fate, Proxy};

use crate::databases::Database;
use crate::processes::{ANY_PORT, Node, ProcessHarness, Running, build};

/// A transport that sends each request to a random node.
struct Balancer(Vec<Http<String>>, Mutex<fastrand::Rng>);

impl Transport for Balancer {
    async fn send(&self, request: Request) -> Result<Reply, TransportError> {
        let node = self.1.lock().expect("choosing does not panic").usize(..self.0.len());
        self.0[node].send(request).await
    }
}

struct App {
    device: Device,
    space: Space,
    sync: sync_device::Connection,
}

impl App {
    fn live(
        process_harness: &ProcessHarness,
        user: &str,
        token: &str,
        urls: &[&str],
    ) -> Result<Self> {
        let device = Device::open(process_harness.directory.path().join(user), user)?;
        let space = device.space("s")?;
        space.subscribe("all", View::all())?;
        let nodes =
            urls.iter().map(|url| Http::new(url, token.to_owned())).collect::<Result<_, _>>()?;
        let sync =
            device.connect(Balancer(nodes, fastrand::Rng::with_seed(user.len() as u64).into()))?;
        let app = Self { device, space, sync };
        app.until_live().map(|()| app)
    }

    fn until_live(&self) -> Result<()> {
        until("the device is live", || {
            self.sync.retry_now();
            Ok(self.device.status().map(|it| it.link == Link::Live && it.pending == 0)?)
        })
    }

    fn until_it_shows(&self, record_type: &str, id: &str, fields: Value) -> Result<()> {
        until("the record arrives", || {
            Ok(self.space.get::<Value>(record_type, id)?.is_some_and(|it| it.fields == fields))
        })
    }
}

/// Waits until `reached` returns true. It times out before a long poll would expire and be resent.
fn until(what: &str, mut reached: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !reached()? {
        ensure!(start.elapsed() < Duration::from_secs(20), "it did not come about that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
}

pub async fn two_nodes_wake_each_other_and_lose_nothing_when_one_or_the_database_dies(
    database: &mut Database,
) -> Result<()> {
    database.recreate().await?;
    let (process_harness, url) = (ProcessHarness::new()?, database.url.to_string());
    let [mut first, second] =
        [process_harness.serve(&url, ANY_PORT)?, process_harness.serve(&url, ANY_PORT)?];
    let live = |user, urls: &[&str]| {
        App::live(&process_harness, user, &process_harness.token(user)?, urls)
    };
    let (writer, reader) = (live("writer", &[&first.url])?, live("reader", &[&second.url])?);
    writer.space.create_as("task", "t", &json!({"n": 0}))?;
    reader.until_it_shows("task", "t", json!({"n": 0}))?;

    let apps = ["a", "bb", "ccc"].map(|user| live(user, &[&first.url, &second.url]));
    let apps = apps.into_iter().collect::<Result<Vec<_>>>()?;
    for round in 0..120 {
        for app in &apps {
            app.space.update("task", "t", Edit::new().increment("n", 1))?;
        }
        match round {
            30 => first.process.0.kill().and_then(|()| first.process.0.wait()).map(drop)?,
            50 => first = process_harness.serve(&url, &first.url)?,
            80 => database.server.as_mut().context("it is a throwaway")?.restart().await?,
            _ => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    for app in apps.iter().chain([&writer, &reader]) {
        app.until_live()?;
    }
    for app in apps.iter().chain([&writer, &reader]) {
        app.until_it_shows("task", "t", json!({"n": 360}))?;
        assert_eq!(app.device.status()?.undelivered, 0);
    }
    assert_eq!(process_harness.run(&["log", "--space", "s", "--db", &url])?.len(), 361);
    process_harness.run(&["verify", "--db", &url]).map(drop)
}

pub async fn a_node_whose_database_falls_silent_is_not_ready_and_recovers(
    database: &Database,
) -> Result<()> {
    database.recreate().await?;
    let (process_harness, mut url) = (ProcessHarness::new()?, database.url.clone());
    let proxy = Proxy::to(url.port().context("it has a port")?)?;
    url.set_port(Some(proxy.port())).ok().context("it takes a port")?;
    let node = process_harness.serve(url.as_str(), ANY_PORT)?;
    let status =
        |path| anyhow::Ok(agent().get(format!("{}/{path}", node.url)).call()?.status().as_u16());
    assert_eq!(status("readyz")?, 200);
    proxy.set(|_, _| Fate::Swallow);
    assert_eq!([status("readyz")?, status("healthz")?], [503, 200]);
    proxy.heal();
    until("it is ready again", || Ok(status("readyz")? == 200))?;
    let app = App::live(&process_harness, "ana", &process_harness.token("ana")?, &[&node.url])?;
    assert_eq!(app.space.create("task", &json!({}))?.outcome().await?, Outcome::Applied);
    Ok(())
}

pub async fn the_example_client_in_python_pushes_bootstraps_and_follows(
    database: &Database,
) -> Result<()> {
    database.recreate().await?;
    let process_harness = ProcessHarness::new()?;
    let node = process_harness.serve(database.url.as_str(), ANY_PORT)?;
    let app = App::live(&process_harness, "ana", &process_harness.token("ana")?, &[&node.url])?;
    let seed = |bulk: &mut sync_device::Bulk| {
        (0..2500).try_for_each(|id| {
            bulk.create_as("task", id.to_string(), &json!({"title": "old"})).map(drop)
        })
    };
    app.space.bulk(seed).map_err(Into::into).and_then(|()| app.until_live())?;

    let mut python = Command::new("python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/client.py")).stdout(Stdio::piped());
    let mut client = Running(
        python
            .args([&node.url, &process_harness.token("ben")?, "s", "from Python"])
            .spawn()
            .context("cannot run python3")?,
    );
    let mut lines = BufReader::new(client.0.stdout.take().context("it is piped")?).lines();
    let mut titles = || {
        anyhow::Ok(serde_json::from_str::<Vec<String>>(
            &lines.next().context("the client ended")??,
        )?)
    };
    let first = titles()?;
    assert_eq!((first.len(), &*first[0]), (2501, "from Python"));
    app.space.update("task", "0", Edit::new().set("title", "edited"))?;
    assert_eq!(titles()?[..2], ["edited", "from Python"]);
    process_harness.run(&["epoch", "rotate", "--space", "s", "--db", database.url.as_str()])?;
    app.space.delete("task", "0")?;
    assert_eq!(titles()?.len(), 2500);
    Ok(())
}

pub async fn the_example_host_keeps_its_tables_and_its_devices_in_step(
    database: &Database,
) -> Result<()> {
    database.recreate().await?;
    let process_harness = ProcessHarness::new()?;
    let host = Node::start(
        Command::new(build("--example=invoices")?).args([database.url.as_str(), "127.0.0.1:0"]),
    )?;
    database.sql("INSERT INTO session VALUES ('key', 'ana', 's', true)").await?;
    let app = App::live(&process_harness, "ana", "key", &[&format!("{}/sync", host.url)])?;
    for (record_type, id, cents) in
        [("invoice", "1", 5), ("invoice", "2", -5), ("invoice", "3", 7), ("price", "tea", 1)]
    {
        app.space.create_as(record_type, id, &json!({"cents": cents}))?;
    }
    app.space.delete("invoice", "1")?.outcome().await?;
    assert_eq!(database.sql("SELECT cents FROM invoice").await?, [7]);
    let refused = app.device.undelivered(Default::default(), 9)?;
    let causes = refused.iter().filter_map(|entry| Some(entry.undelivered()?.cause.code()));
    assert_eq!(Vec::from_iter(causes), ["vetoed", "forbidden"]);

    for (token, status) in [("Bearer other", 403), ("Bearer key", 204)] {
        let request =
            agent().put(format!("{}/prices/tea/350", host.url)).header("authorization", token);
        assert_eq!(request.send_empty()?.status(), status);
    }
    assert_eq!(database.sql("SELECT cents FROM price").await?, [350]);
    app.until_it_shows("price", "tea", json!({"cents": 350}))
}
