//! An in-memory server, and devices whose requests the test delivers manually.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pollster::block_on;
use serde_json::Value;
use sync_core::{Engine, Environment, RecordKey, SpaceId};
use sync_device::{
    Device, Directions, Edit, Entry, InProcess, Options, Reply, Request, RequestId, Space, Syncer,
    TransportError, View, Write, WriteId,
};
use sync_outbox::ManualClock;
use sync_store_mem::MemoryStore;
use tempfile::TempDir;

pub struct SyncHarness {
    pub engine: Arc<Engine<MemoryStore>>,
    pub transport: InProcess<MemoryStore>,
    pub directory: TempDir,
}

/// Set when the suite runs itself a second time.
pub const ONE_CONNECTION: &str = "SYNC_DEVICE_TEST_ONE_CONNECTION";

pub fn has_one_connection() -> bool {
    std::env::var_os(ONE_CONNECTION).is_some()
}

pub fn space() -> SpaceId {
    "s".parse().unwrap()
}

impl SyncHarness {
    pub fn new() -> Self {
        Self::with(|engine| engine)
    }

    pub fn with(configure: impl FnOnce(Engine<MemoryStore>) -> Engine<MemoryStore>) -> Self {
        let engine = Arc::new(configure(Engine::new(MemoryStore::new(), Environment::seeded(1))));
        Self {
            transport: InProcess::new(engine.clone()),
            engine,
            directory: tempfile::tempdir().unwrap(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A device that follows the whole space.
    pub fn create_device(&self, user: &str) -> TestDevice {
        let test_device = self.open(user, user);
        test_device.space.subscribe("all", View::all()).unwrap();
        test_device
    }

    pub fn open(&self, file: &str, user: &str) -> TestDevice {
        self.open_with(file, user, Options::default())
    }

    pub fn open_with(&self, file: &str, user: &str, options: Options) -> TestDevice {
        let clock = ManualClock::default();
        let options = Options { clock: Arc::new(clock.clone()), ..options };
        let device = match has_one_connection() {
            true => {
                let connection = sync_device::rusqlite::Connection::open(self.path(file)).unwrap();
                Device::open_connection(connection, user, options)
            }
            false => Device::open_with(self.path(file), user, options),
        };
        let device = device.unwrap();
        let (space, transport) = (device.space("s").unwrap(), self.transport.clone());
        TestDevice {
            syncer: Syncer::new(device.clone(), Directions::Both, false),
            device,
            space,
            clock,
            transport,
        }
    }

    /// Two devices that both have the task `t` with these fields.
    pub fn create_pair(&self, fields: Value) -> (TestDevice, TestDevice) {
        let (mut ana, mut ben) = (self.create_device("ana"), self.create_device("ben"));
        ana.space.create_as("task", "t", &fields).unwrap();
        ana.sync();
        ben.sync();
        (ana, ben)
    }

    /// The server's fields of a task.
    pub fn task(&self, id: &str) -> Option<Value> {
        let record =
            block_on(self.engine.get(&space(), &RecordKey::new("task", id).unwrap())).unwrap()?;
        Some(record.state.fields?.decode().unwrap())
    }

    pub fn count_commits(&self) -> u64 {
        block_on(self.engine.head(&space())).unwrap().mark.sequence.0
    }

    pub fn prune(&self) {
        block_on(self.engine.prune(&space(), sync_core::Sequence(u64::MAX))).unwrap();
    }
}

pub struct TestDevice {
    pub device: Device,
    pub space: Space,
    pub syncer: Syncer,
    pub clock: ManualClock,
    transport: InProcess<MemoryStore>,
}

/// A response that has not been delivered to the device yet.
pub struct InFlight(pub RequestId, pub Result<Reply, TransportError>);

impl TestDevice {
    /// The requests that are due.
    pub fn poll_requests(&mut self) -> Vec<(RequestId, Request)> {
        self.syncer.wake();
        std::iter::from_fn(|| self.syncer.poll_request().unwrap()).collect()
    }

    pub fn serve(&self, (id, request): (RequestId, Request)) -> InFlight {
        InFlight(id, block_on(self.transport.answer(&request)))
    }

    pub fn receive(&mut self, InFlight(id, reply): InFlight) {
        self.syncer.handle_reply(id, reply).unwrap();
        while self.syncer.store().unwrap() {}
    }

    /// Starts a new sync in `directions`, and serves its first request. Returns the response without delivering it.
    pub fn send(&mut self, directions: Directions) -> InFlight {
        self.syncer = Syncer::new(self.device.clone(), directions, false);
        let request = self.poll_requests().remove(0);
        self.serve(request)
    }

    /// Runs a separate sync to completion. A sync that the test has paused stays paused.
    pub fn sync_only(&mut self, directions: Directions) {
        let held = std::mem::replace(
            &mut self.syncer,
            Syncer::new(self.device.clone(), directions, false),
        );
        self.finish();
        self.syncer = held;
    }

    pub fn sync(&mut self) {
        self.sync_only(Directions::Both);
    }

    /// Delivers requests and responses until there are none left.
    pub fn finish(&mut self) {
        for _ in 0..1000 {
            let requests = self.poll_requests();
            if self.syncer.is_settled() {
                return;
            }
            for request in requests {
                let answer = self.serve(request);
                self.receive(answer);
            }
            self.clock.advance(Duration::from_secs(1));
        }
        panic!("the sync does not end: {:?}", self.syncer.last_error());
    }

    /// Sets a field of the task `t`.
    pub fn set(&self, field: &str, value: impl Into<Value>) -> Write {
        self.space.update("task", "t", Edit::new().set(field, value.into())).unwrap()
    }

    pub fn pending(&self) -> u64 {
        self.device.status().unwrap().pending
    }

    /// The visible fields of the task `id`.
    pub fn task(&self, id: &str) -> Option<Value> {
        self.space.get("task", id).unwrap().map(|record| record.fields)
    }

    pub fn list_ids(&self) -> Vec<String> {
        let records = self.space.list::<Value>(&View::all()).unwrap();
        records.into_iter().map(|record| record.unwrap().id.to_string()).collect()
    }

    pub fn undelivered(&self) -> Vec<Entry> {
        self.device.undelivered(WriteId::default(), usize::MAX).unwrap()
    }

    /// Each undelivered write as its cause and record.
    pub fn list_causes(&self) -> Vec<String> {
        let tell = |it: &Entry| {
            format!("{} {}", it.undelivered().unwrap().cause.code(), it.keys().next().unwrap().id)
        };
        self.undelivered().iter().map(tell).collect()
    }
}
