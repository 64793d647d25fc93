//! The device library, as an app uses it.

use serde_json::Value;
use sync_device::{Device, Http, Options, Space, Status, SyncOptions, View};

use crate::harness::CliHarness;

pub struct App {
    pub device: Device,
    pub space: Space,
    pub token: String,
}

impl App {
    pub fn new(harness: &CliHarness, user: &str) -> Self {
        Self::with(harness, user, Options::default())
    }

    pub fn with(harness: &CliHarness, user: &str, options: Options) -> Self {
        let device = Device::open_with(harness.directory.path().join(user), user, options).unwrap();
        let space = device.space("s").unwrap();
        space.subscribe("all", View::all()).unwrap();
        Self { device, space, token: harness.token(user, &["--space", "s"]) }
    }

    pub fn http(&self, port: u16) -> Http<String> {
        Http::new(&format!("http://127.0.0.1:{port}"), self.token.clone()).unwrap()
    }

    pub fn sync(&self, port: u16) {
        self.device.sync(self.http(port), SyncOptions::default()).unwrap();
    }

    pub fn wait_until(&self, reached: impl Fn(&Status) -> bool) -> Status {
        self.device.watch_status().map(Result::unwrap).find(reached).unwrap()
    }

    pub fn task(&self, id: &str) -> Option<Value> {
        self.space.get("task", id).unwrap().map(|record| record.fields)
    }

    /// Creates an app whose token has the additional `claims`.
    pub fn claiming(harness: &CliHarness, user: &str, claims: Value) -> Self {
        let token = harness.token(user, &["--space", "s", "--claims", &claims.to_string()]);
        Self { token, ..Self::new(harness, user) }
    }

    /// Waits until the ids of a type are these, in order.
    pub fn until_it_holds(&self, record_type: &str, ids: &[&str]) {
        self.space.declare(record_type, [""; 0]).unwrap();
        let watch =
            self.space.watch::<String>(&format!("select _id from {record_type} order by 1"), ());
        watch.unwrap().map(Result::unwrap).find(|held| held == ids).unwrap();
    }

    /// The reason of each undelivered write.
    pub fn causes(&self) -> Vec<&'static str> {
        let entries = self.device.undelivered(Default::default(), 100).unwrap();
        entries.iter().map(|entry| entry.undelivered().unwrap().cause.code()).collect()
    }
}
