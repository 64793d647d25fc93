//! Drives the state machine: the file on one thread, and the network on a tokio runtime.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sync_core::Failure;
use tokio::runtime::Runtime;
use tokio::task::AbortHandle;

use super::sync_lock::{self, RequestServer, SyncLock};
use crate::api::Device;
use crate::storage::Listener;
use crate::sync::{Directions, Reply, Request, RequestId, Summary, Syncer, TransportError};
use crate::{Error, Result};

/// Carries requests to the server. It need not time out or retry: the device does both.
pub trait Transport: Send + Sync + 'static {
    /// Sends one request. The future runs on a tokio runtime, and may be dropped at any point.
    fn send(&self, request: Request) -> impl Future<Output = Result<Reply, TransportError>> + Send;
}

/// The maximum sleep duration. Timers stop while the device is suspended, so longer ones are unreliable.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// How often a sync that waits for another one tries the lock.
const LOCK_INTERVAL: Duration = Duration::from_millis(20);

/// How to [sync](Device::sync) once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyncOptions {
    /// Whether to push, pull or both.
    pub directions: Directions,
    /// The sync fails after this long without progress.
    pub timeout: Duration,
}

impl Default for SyncOptions {
    fn default() -> Self {
        Self { directions: Directions::Both, timeout: Duration::from_secs(30) }
    }
}

/// One thread serves the requests of all devices in the process, whatever runtime the app has.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let build = || {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("sync-network")
            .enable_all()
            .build()
    };
    RUNTIME.get_or_init(build).as_ref().map_err(|error| Error::Transport(error.into()))
}

enum Input {
    Reply(RequestId, Result<Reply, TransportError>),
    Wake,
    RetryNow,
    Stop,
}

struct Driver<T> {
    transport: Arc<T>,
    runtime: &'static Runtime,
    sender: Sender<Input>,
    inputs: Receiver<Input>,
    requests: HashMap<RequestId, AbortHandle>,
    /// Whether the database has changed since this was last reset.
    was_woken: bool,
    _wakes: Listener,
}

impl<T> Drop for Driver<T> {
    fn drop(&mut self) {
        self.requests.values().for_each(AbortHandle::abort);
    }
}

impl<T: Transport> Driver<T> {
    fn new(device: &Device, transport: T) -> Result<Self> {
        let (sender, inputs) = mpsc::channel();
        let waker = sender.clone();
        let _wakes = device.on_change(move |changes| {
            if changes.wakes_sync {
                _ = waker.send(Input::Wake);
            }
        });
        Ok(Self {
            transport: transport.into(),
            runtime: runtime()?,
            sender,
            inputs,
            requests: HashMap::new(),
            was_woken: true,
            _wakes,
        })
    }

    /// Sends due requests and stores received responses. Returns whether there may be more work now.
    fn work(&mut self, syncer: &mut Syncer) -> Result<bool> {
        while let Some((id, request)) = syncer.poll_request()? {
            let (transport, sender) = (self.transport.clone(), self.sender.clone());
            let task =
                async move { _ = sender.send(Input::Reply(id, transport.send(request).await)) };
            self.requests.insert(id, self.runtime.spawn(task).abort_handle());
        }
        self.requests.extract_if(|id, _| !syncer.awaits(*id)).for_each(|(_, task)| task.abort());
        syncer.store()
    }

    /// Waits up to `longest` for an event, and returns whether to continue.
    fn wait(&mut self, syncer: &mut Syncer, longest: Duration) -> Result<bool> {
        let longest = syncer.poll_deadline().unwrap_or(longest).min(longest).min(LONGEST_SLEEP);
        for input in self.inputs.recv_timeout(longest).into_iter().chain(self.inputs.try_iter()) {
            match input {
                Input::Reply(id, reply) => syncer.handle_reply(id, reply)?,
                Input::Wake => {
                    syncer.wake();
                    self.was_woken = true;
                }
                Input::RetryNow => syncer.retry_now(),
                Input::Stop => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Syncs until it is stopped.
    fn follow(&mut self, device: &Device, directions: Directions) -> Result<()> {
        let database = &device.0.database;
        let _lock = loop {
            if let Some(lock) = SyncLock::try_acquire(database)? {
                break lock;
            }
            let message =
                "another sync is running on this file, and this one takes over when it ends";
            device
                .0
                .sync
                .update_link(|state| _ = state.last_error.get_or_insert_with(|| message.into()));
            if !self.sleep(10 * LOCK_INTERVAL) {
                return Ok(());
            }
        };
        let mut syncer = Syncer::new(device.clone(), directions, true);
        let mut requests = RequestServer::default();
        self.was_woken = true;
        loop {
            if std::mem::take(&mut self.was_woken) {
                requests.accept_request(database, &mut syncer)?;
            }
            let longest = if self.work(&mut syncer)? { Duration::ZERO } else { LONGEST_SLEEP };
            requests.store_result(database, &syncer, directions)?;
            if !self.wait(&mut syncer, longest)? {
                return Ok(());
            }
        }
    }

    /// Ignores all input for `duration`, and returns whether to go on.
    fn sleep(&self, duration: Duration) -> bool {
        let deadline = Instant::now() + duration;
        while let Ok(input) =
            self.inputs.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            if let Input::Stop = input {
                return false;
            }
        }
        true
    }
}

fn to_sync_result(summary: Summary, failure: Option<Failure>) -> Result<Summary> {
    match failure {
        None => Ok(summary),
        Some(failure) if failure.code.needs_sign_in() => Err(Error::SignIn(failure)),
        Some(failure) => Err(Error::UpgradeRequired(failure)),
    }
}

/// Returns the lock, or else the result of the sync that has it.
fn wait_for_lock(device: &Device, options: SyncOptions) -> Result<ControlFlow<Summary, SyncLock>> {
    let database = &device.0.database;
    if let Some(lock) = SyncLock::try_acquire(database)? {
        return Ok(ControlFlow::Continue(lock));
    }
    let request = sync_lock::request_sync(database)?;
    // The other sync commits whenever it makes progress.
    let last_progress = Arc::new(Mutex::new(Instant::now()));
    let updated = last_progress.clone();
    let _listener = device.on_change(move |changes| {
        if changes.anything || !changes.records.is_empty() {
            *updated.lock() = Instant::now();
        }
    });
    let mut cause = "made no progress in time; its status has the cause";
    while last_progress.lock().elapsed() < options.timeout {
        std::thread::sleep(LOCK_INTERVAL);
        match sync_lock::find_result(database, request)? {
            Some(result) if [Directions::Both, options.directions].contains(&result.directions) => {
                return to_sync_result(result.summary, result.failure).map(ControlFlow::Break);
            }
            Some(_) => cause = "does not sync in this direction; stop it first",
            None => {}
        }
        if let Some(lock) = SyncLock::try_acquire(database)? {
            return Ok(ControlFlow::Continue(lock));
        }
    }
    Err(Error::Unreachable(format!("another sync is running on this file, and {cause}")))
}

/// Sync in the background. It stops when this is dropped.
#[must_use = "sync stops when this is dropped"]
pub struct Connection {
    sender: Sender<Input>,
    thread: Option<JoinHandle<()>>,
}

impl Connection {
    /// Retries failed requests immediately. Call it when the network is back or there is a new token.
    pub fn retry_now(&self) {
        _ = self.sender.send(Input::RetryNow);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        _ = self.sender.send(Input::Stop);
        // A listener may drop the connection on the sync thread, which cannot join itself.
        let other = |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        self.thread.take().filter(other).map(JoinHandle::join);
    }
}

impl Device {
    /// Pushes and pulls until there is nothing left. It blocks the calling thread.
    ///
    /// If a sync of this file is already running, in any process, it waits for that one's result.
    pub fn sync(&self, transport: impl Transport, options: SyncOptions) -> Result<Summary> {
        let _lock = match wait_for_lock(self, options)? {
            ControlFlow::Continue(lock) => lock,
            ControlFlow::Break(summary) => return Ok(summary),
        };
        let mut driver = Driver::new(self, transport)?;
        let mut syncer = Syncer::new(self.clone(), options.directions, false).with_pushes_first();
        let mut progress = (0, Instant::now());
        loop {
            let busy = driver.work(&mut syncer)?;
            if syncer.is_settled() {
                return to_sync_result(syncer.summary(), syncer.refusal().cloned());
            }
            if syncer.summary().steps > progress.0 {
                progress = (syncer.summary().steps, Instant::now());
            }
            let Some(left) = options.timeout.checked_sub(progress.1.elapsed()) else {
                return Err(Error::Unreachable(match syncer.last_error() {
                    Some(TransportError::Failed { failure, .. }) => {
                        format!("the server cannot serve it now: {failure}")
                    }
                    Some(error) => format!("the server was not reached: {error}"),
                    None => "the server was not reached: it did not respond in time".into(),
                }));
            };
            driver.wait(&mut syncer, if busy { Duration::ZERO } else { left })?;
        }
    }

    /// Keeps the device in sync in the background, through any outage. See [`status`](Self::status).
    ///
    /// If a sync of this file is already running, in any process, this one takes over when that ends.
    pub fn connect(&self, transport: impl Transport) -> Result<Connection> {
        self.connect_with(transport, Directions::Both)
    }

    /// As [`connect`](Self::connect), one way or both.
    pub fn connect_with(
        &self,
        transport: impl Transport,
        directions: Directions,
    ) -> Result<Connection> {
        let mut driver = Driver::new(self, transport)?;
        let (device, sender) = (self.clone(), driver.sender.clone());
        let run = move || {
            // Storage failed, for example on a full disk. That may be temporary, so restart after a delay.
            while let Err(error) = driver.follow(&device, directions) {
                tracing::warn!(%error, "sync failed, and starts again");
                device.0.sync.update_link(|state| state.last_error = Some(error.to_string()));
                driver.requests.drain().for_each(|(_, task)| task.abort());
                if !driver.sleep(LONGEST_SLEEP) {
                    break;
                }
            }
        };
        let thread = std::thread::Builder::new().name("sync".into()).spawn(run);
        Ok(Connection {
            sender,
            thread: Some(thread.map_err(|error| Error::Transport(error.into()))?),
        })
    }
}
