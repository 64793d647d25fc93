//! A typed queue of assertions for any backend. It hides the outbox's spaces and positions.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sync_core::{FieldName, Mutation, MutationId, RecordKey, SpaceId, Value};

use crate::time::lock;
use crate::{
    Assertion, AttemptId, Backoff, BatchLimit, Cause, Clock, Counts, Effects, Entry, Event, Outbox,
    OutboxStore, Report, Result, Settings, SystemClock, Timekeeper, Twice, Undelivered, WriteId,
};

/// The outcome of a [`Delivery`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The backend accepted the assertion.
    Delivered,
    /// The backend permanently rejected the assertion, for the given reason. It is kept as
    /// undelivered, and delivery continues with the next one.
    Refused(String),
    /// A transient failure, such as a network error, a timeout, an overloaded server or an expired
    /// sign-in. The assertion is retried after a backoff.
    Retry {
        /// What went wrong.
        error: String,
        /// How long the backend asked to wait, as in `Retry-After`.
        after: Option<Duration>,
    },
    /// Like `Retry`, but the request certainly did not reach the backend, so a newer assertion may
    /// still replace this one.
    NotSent(String),
}

/// An assertion in flight. No other is dispatched until this one is [reported](Assertions::report)
/// or dropped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery<P> {
    /// The item that the assertion is about.
    pub target: String,
    /// Which of the target's states the assertion sets.
    pub kind: String,
    /// The desired state.
    pub payload: P,
    /// Increases from one assertion to the next. A backend can ignore values lower than the highest
    /// it has seen, to discard a timed-out request that arrives late.
    pub order: WriteId,
    attempt: u32,
    _turn: Turn,
}

#[derive(Debug)]
struct Turn(Arc<AtomicBool>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.store(false, Ordering::SeqCst);
    }
}

/// An assertion that is waiting or undelivered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Queued<P> {
    /// Its id, for [`requeue`](Assertions::requeue) and [`dismiss`](Assertions::dismiss).
    pub id: WriteId,
    /// The item that the assertion is about. Empty if the entry is corrupt.
    pub target: String,
    /// Which of the target's states the assertion sets.
    pub kind: String,
    /// The desired state, or `None` if the entry is corrupt or does not deserialize as `P`.
    pub payload: Option<P>,
    /// The time since this assertion, or the one that it replaced, was queued. `None` if the clocks
    /// are unreliable.
    pub age: Option<Duration>,
    /// How many times the assertion was dispatched.
    pub attempts: u32,
    /// Why the last attempt failed.
    pub last_error: Option<String>,
    /// Why the assertion is undelivered, or `None` if it is waiting.
    pub undelivered: Option<Undelivered>,
}

/// A durable, bounded queue of desired states of type `P`, delivered one at a time and in order.
///
/// A later assertion replaces a waiting one of the same target and kind. Delivery is at least once,
/// so a payload must be an absolute value, never a delta. Threads can share the queue by reference:
/// no lock is held while a delivery is in flight.
pub struct Assertions<P, S> {
    outbox: Mutex<Outbox<S>>,
    backoff: Mutex<Backoff>,
    time: Timekeeper,
    displaced: AtomicU64,
    delivering: Arc<AtomicBool>,
    listener: Box<dyn Fn(&Event) + Send + Sync>,
    payload: PhantomData<fn(P) -> P>,
}

/// The space id and record type of every assertion in the queue. It is never sent to a backend.
const NAME: &str = "assertion";

fn space() -> SpaceId {
    SpaceId::new(NAME).expect("it is an identifier")
}

fn create_mutation_id() -> MutationId {
    MutationId::from_uuid(fastrand::u128(..))
}

/// Extracts the target, kind and payload. The payload's field is named after the kind, so
/// assertions of different kinds never write the same field.
fn content<P: DeserializeOwned>(mutation: Option<&Mutation>) -> (String, String, Option<P>) {
    let Some((mutation, (kind, operation))) =
        mutation.and_then(|it| Some((it, it.change.operations.first_key_value()?)))
    else {
        return Default::default();
    };
    let payload = operation.result(None).ok().flatten().and_then(|value| value.decode().ok());
    (mutation.change.key.id.as_str().into(), kind.as_str().into(), payload)
}

#[cfg(feature = "sqlite")]
impl<P: Serialize + DeserializeOwned> Assertions<P, crate::SqliteStore<rusqlite::Connection>> {
    /// Opens or creates a queue in a dedicated SQLite file. Queued assertions survive a power
    /// failure.
    pub fn open(path: impl AsRef<std::path::Path>) -> Result<Self> {
        let connection = rusqlite::Connection::open(path)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON",
        )?;
        Self::new(crate::SqliteStore::migrate(connection)?)
    }
}

impl<P: Serialize + DeserializeOwned, S: OutboxStore> Assertions<P, S> {
    /// Creates a queue over `store` with a capacity of 1,000 assertions.
    pub fn new(store: S) -> Result<Self> {
        Self::with(store, Settings::default(), Arc::new(SystemClock::default()))
    }

    /// Like [`new`](Self::new), with custom `settings` and `clock`.
    pub fn with(store: S, settings: Settings, clock: Arc<dyn Clock>) -> Result<Self> {
        let outbox = Outbox::new(store, settings.into()).with_unique_ids();
        Ok(Self {
            displaced: outbox.counts()?.displaced.into(),
            outbox: outbox.into(),
            backoff: Backoff::new(
                Duration::from_secs(1),
                Duration::from_secs(300),
                fastrand::u64(..),
            )
            .into(),
            time: Timekeeper::new(clock),
            delivering: Arc::default(),
            listener: Box::new(|_| {}),
            payload: PhantomData,
        })
    }

    /// Calls `listener` with each event, once it is stored.
    #[must_use]
    pub fn on_event(self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self { listener: Box::new(listener), ..self }
    }

    /// Consumes the queue and returns its store.
    pub fn into_store(self) -> S {
        self.outbox.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner).into_store()
    }

    /// Queues `payload` as the desired state. `target` and `kind` must have 1 to 150 characters.
    pub fn assert(&self, target: &str, kind: &str, payload: &P) -> Result<WriteId> {
        let kind = FieldName::new(kind)?;
        let fields = [(kind.clone(), Value::encode(payload)?)].into();
        let (assertion, id) = (
            Assertion { target: RecordKey::new(NAME, target)?, kind, fields },
            create_mutation_id(),
        );
        Ok(self
            .change(|outbox| outbox.assert(&space(), &assertion, id, |_| {}, self.time.now()))?
            .write)
    }

    /// Passes each assertion to `send`, in order, until the queue is empty or one must be retried.
    /// Returns the time until the next attempt is due, or `None` if nothing is pending.
    ///
    /// Timers pause while a device sleeps, so also call this on wake-up, or about once a second.
    pub fn deliver(
        &self,
        mut send: impl FnMut(&Delivery<P>) -> Verdict,
    ) -> Result<Option<Duration>> {
        while let Some(delivery) = self.next()? {
            let verdict = send(&delivery);
            self.report(delivery, verdict)?;
        }
        Ok((self.counts()?.pending > 0).then(|| self.wait()))
    }

    /// Returns the next assertion, if one is due and none is in flight. Async callers use this and
    /// [`report`](Self::report) instead of [`deliver`](Self::deliver).
    pub fn next(&self) -> Result<Option<Delivery<P>>> {
        if !self.wait().is_zero() || self.delivering.swap(true, Ordering::SeqCst) {
            return Ok(None);
        }
        let _turn = Turn(self.delivering.clone());
        while let Some(batch) =
            self.change(|outbox| outbox.head(&space(), BatchLimit { mutations: 1, bytes: 0 }))?
        {
            let AttemptId { write: order, attempt } = batch.tickets[0];
            if let (target, kind, Some(payload)) = content(batch.writes[0].mutations.first()) {
                return Ok(Some(Delivery { target, kind, payload, order, attempt, _turn }));
            }
            self.give(
                batch.tickets[0],
                refusal("its payload no longer matches the queue's type".into()),
            )?;
        }
        Ok(None)
    }

    /// Records the outcome of `delivery`, and updates the backoff.
    pub fn report(&self, delivery: Delivery<P>, verdict: Verdict) -> Result<()> {
        let (mut backoff, now) = (lock(&self.backoff), self.time.clock().elapsed());
        match &verdict {
            Verdict::Delivered | Verdict::Refused(_) => backoff.reset(),
            Verdict::Retry { after, .. } => backoff.failed(now, *after),
            Verdict::NotSent(_) => backoff.failed(now, None),
        }
        drop(backoff);
        let report = match verdict {
            Verdict::Delivered => Report::Acknowledged { receipts: Vec::new() },
            Verdict::Refused(why) => refusal(why),
            Verdict::Retry { error, .. } => Report::Unanswered { error },
            Verdict::NotSent(error) => Report::Answered { error },
        };
        self.give(AttemptId { write: delivery.order, attempt: delivery.attempt }, report)
    }

    /// Resets the backoff, so that the next attempt is due immediately. Call it when the network
    /// returns.
    pub fn retry_now(&self) {
        lock(&self.backoff).reset();
    }

    /// Records the backend's time, for example from a `Date` header. Ages of assertions queued
    /// afterwards do not depend on the device's wall clock.
    pub fn record_server_time(&self, time: SystemTime) -> Result<()> {
        self.time.record_server_time(time.into());
        lock(&self.outbox).record_time(self.time.now())
    }

    /// Returns the numbers of pending and undelivered assertions.
    pub fn counts(&self) -> Result<Counts> {
        lock(&self.outbox).counts()
    }

    /// Returns how many assertions were ever evicted from the full queue. It takes no lock and does
    /// no I/O.
    pub fn displaced(&self) -> u64 {
        self.displaced.load(Ordering::Relaxed)
    }

    /// Returns the waiting assertions, in order.
    pub fn waiting(&self) -> Result<Vec<Queued<P>>> {
        self.list(|outbox| outbox.waiting(&space(), WriteId::default(), usize::MAX))
    }

    /// Returns the rejected, corrupt and displaced assertions, oldest first.
    pub fn undelivered(&self) -> Result<Vec<Queued<P>>> {
        self.list(|outbox| outbox.undelivered(WriteId::default(), usize::MAX))
    }

    /// Queues an undelivered assertion again, unless a newer one has superseded it.
    pub fn requeue(&self, id: WriteId) -> Result<WriteId> {
        let renew = |mutation: &mut Mutation| mutation.id = create_mutation_id();
        self.change(|outbox| outbox.requeue(id, Twice::IsAcceptable, renew, self.time.now()))
    }

    /// Permanently removes an undelivered assertion.
    pub fn dismiss(&self, id: WriteId) -> Result<()> {
        self.change(|outbox| Ok(((), outbox.dismiss(id)?)))
    }

    fn wait(&self) -> Duration {
        lock(&self.backoff).remaining(self.time.clock().elapsed())
    }

    fn give(&self, ticket: AttemptId, report: Report) -> Result<()> {
        self.change(|outbox| Ok(((), outbox.report(&space(), vec![(ticket, report)])?)))
    }

    fn list(
        &self,
        entries: impl FnOnce(&Outbox<S>) -> Result<Vec<Entry>>,
    ) -> Result<Vec<Queued<P>>> {
        let outbox = lock(&self.outbox);
        let queued = entries(&outbox)?.into_iter().map(|entry| {
            let (target, kind, payload) = content(entry.mutations.first());
            let (age, undelivered) =
                (outbox.age(&entry, self.time.now())?, entry.undelivered().cloned());
            Ok(Queued {
                id: entry.write,
                target,
                kind,
                payload,
                age,
                attempts: entry.attempts,
                last_error: entry.last_error,
                undelivered,
            })
        });
        queued.collect()
    }

    fn change<T>(&self, work: impl FnOnce(&mut Outbox<S>) -> Result<(T, Effects)>) -> Result<T> {
        let (value, effects) = work(&mut lock(&self.outbox))?;
        self.displaced.fetch_add(effects.displaced(), Ordering::Relaxed);
        effects.events.iter().for_each(&self.listener);
        Ok(value)
    }
}

fn refusal(why: String) -> Report {
    Report::Abandon { cause: Cause::Abandoned(why), answered: true }
}
