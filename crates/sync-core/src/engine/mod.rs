//! The [`Engine`], which connects the ledger (write evaluation) and the views (paging) to a
//! [`Store`].
//!
//! This file has the configuration, the errors and the host's direct reads. The submodules
//! implement pushes, pulls, index builds, pruning, verification, and export and import.

mod indexing;
mod prune;
mod read;
mod transfer;
mod verify;
mod write;

use std::collections::{BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use crate::history::LogSegment;
use crate::mutation::first_schema;
use crate::store::{Access, Budget, Head, LoadRequest, Store, StoreError, Transaction};
use crate::{
    ClosedConflict, Commit, Environment, Failure, FailureCode, FieldIndex, Host, LimitError,
    Limits, MAX_MARKS, Mark, PageBudget, RecordKey, RecordType, Refusal, Rules, Sequence, SpaceId,
    StoredRecord, Version,
};
pub use transfer::TransferError;
pub use verify::Fault;

/// Why the engine did not serve a request.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The request exceeds a limit. No write was processed.
    #[error(transparent)]
    TooLarge(#[from] LimitError),
    /// A write has no mutations. No write was processed.
    #[error("a write must have at least one mutation")]
    EmptyWrite,
    /// A write in the host's transaction was rejected. The host must roll that transaction back.
    #[error("the write was rejected as {}: {}", .0.reason, .0)]
    Rejected(Refusal),
    /// The app's schema version is below the server's minimum. No write was processed.
    #[error(
        "the app has schema version {found}, and the server needs at least {minimum}: upgrade it"
    )]
    UpgradeRequired {
        /// The schema version in the request.
        found: u32,
        /// The lowest schema version that the server accepts.
        minimum: u32,
    },
    /// The push and the transaction are for different spaces. No write was processed.
    #[error("the push is for another space than the transaction")]
    WrongSpace,
    /// The device has seen a commit that is not in the space's history, as happens after the store
    /// is restored from a backup. No write was processed.
    #[error("the server lacks a commit that this device has seen: it was restored from a backup")]
    HistoryDiverged,
    /// A lookup in an access rule matched more than [`Limits::looked_up`] records. No write was
    /// processed.
    #[error(
        "a rule of the server's looks up more than {limit} records of the type {record_type:?}"
    )]
    LookupTooLarge {
        /// The record type that the lookup queries.
        record_type: RecordType,
        /// The maximum number of records that one lookup may match.
        limit: usize,
    },
    /// The requested commits have been pruned.
    #[error("the log is pruned up to {horizon}, and can be read only after that")]
    HistoryUnavailable {
        /// The sequence of the newest pruned commit.
        horizon: Sequence,
    },
}

/// Converts an error to the response for a device. Store error messages are replaced with generic
/// ones, because they may quote stored data.
impl From<&EngineError> for Failure {
    fn from(error: &EngineError) -> Self {
        match error {
            EngineError::Store(StoreError::Transient(_)) => {
                Self::new(FailureCode::Busy, "the server's database is busy or out of reach")
            }
            EngineError::Store(_) => Self::new(
                FailureCode::Internal,
                "the server's database failed; its log has the cause",
            ),
            EngineError::UpgradeRequired { .. } => Self::new(FailureCode::UpgradeRequired, error),
            // Not `TooLarge`: a smaller request would fail too, so the device must keep its writes
            // queued and retry.
            EngineError::LookupTooLarge { .. } => Self::new(FailureCode::Internal, error),
            EngineError::TooLarge(_) => Self::new(FailureCode::TooLarge, error),
            EngineError::HistoryDiverged => Self::new(FailureCode::HistoryDiverged, error),
            _ => Self::new(FailureCode::BadRequest, error),
        }
    }
}

type Result<T> = std::result::Result<T, EngineError>;

/// The sync server without a transport: it processes writes and serves views over any [`Store`].
///
/// Device requests go to [`push`](Self::push) and [`pull`](Self::pull). The host (the program that
/// embeds the engine) uses [`write`](Self::write), [`get`](Self::get) and [`log`](Self::log).
///
/// The engine starts no background tasks. The host schedules maintenance such as
/// [`build_indexes`](Self::build_indexes) and [`prune`](Self::prune).
pub struct Engine<S> {
    store: S,
    environment: Environment,
    host: Arc<dyn Host>,
    rules: Rules,
    /// The last commit that this engine attempted in each space. If that commit is in the space's
    /// history, the next one continues its run: see [`Lineage`](crate::Lineage).
    last_marks: Mutex<HashMap<SpaceId, Mark>>,
    reads: AtomicU64,
    limits: Limits,
    page_budget: PageBudget,
    schema: u32,
    minimum_schema: u32,
    observers: RwLock<Vec<Observer>>,
    /// The indexes configured with `with_index`, which apply to every space.
    listed_indexes: Vec<FieldIndex>,
    /// Indexes that a request needed and that were not ready, queued for `build_indexes`.
    missed_indexes: Mutex<BTreeSet<(SpaceId, FieldIndex)>>,
}

type Observer = Box<dyn Fn(&SpaceId, Sequence) + Send + Sync>;

impl<S> Engine<S> {
    /// Creates an engine with default limits and no access rules or validation. It preserves both
    /// values of a conflict.
    pub fn new(store: S, environment: Environment) -> Self {
        let (limits, page_budget, observers, listed_indexes, missed_indexes) = Default::default();
        let (host, schema) = (Arc::new(()), first_schema());
        Self {
            store,
            environment,
            host,
            rules: Rules::new(),
            last_marks: Mutex::default(),
            reads: AtomicU64::new(0),
            limits,
            page_budget,
            schema,
            minimum_schema: 0,
            observers,
            listed_indexes,
            missed_indexes,
        }
    }

    /// Sets the callbacks that resolve conflicts, validate records, upgrade old changes and assign
    /// record ids.
    #[must_use]
    pub fn with_host(self, host: Arc<dyn Host>) -> Self {
        Self { host, ..self }
    }

    /// Sets the access rules: who may read and write which records. They do not apply to the host's
    /// own writes.
    #[must_use]
    pub fn with_rules(self, rules: Rules) -> Self {
        Self { rules, ..self }
    }

    /// Sets the size limits for requests, mutations and records.
    #[must_use]
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Sets the maximum size of a page. It also sets the batch size for pruning, index builds and
    /// exports.
    #[must_use]
    pub fn with_page_budget(self, page_budget: PageBudget) -> Self {
        Self { page_budget, ..self }
    }

    /// Sets the app's schema version. Changing it makes every view bootstrap again.
    #[must_use]
    pub fn with_schema(self, schema: u32) -> Self {
        Self { schema, ..self }
    }

    /// Sets the lowest schema version that may push or pull. Older apps get
    /// [`EngineError::UpgradeRequired`].
    #[must_use]
    pub fn with_minimum_schema(self, minimum_schema: u32) -> Self {
        Self { minimum_schema, ..self }
    }

    /// Validates what pushes and pulls have in common: the number of `marks`, and the app's schema
    /// version `found`.
    fn validate_mutation(&self, found: u32, marks: &[Mark]) -> Result<()> {
        LimitError::check("marks in a request", marks.len(), MAX_MARKS)?;
        if found < self.minimum_schema {
            return Err(EngineError::UpgradeRequired { found, minimum: self.minimum_schema });
        }
        Ok(())
    }

    /// Registers `observer`, which is called with the space and its new sequence after this engine
    /// commits a write, and on each [`announce`](Self::announce).
    ///
    /// It is not called for writes by other engines that share the store.
    pub fn observe(&self, observer: impl Fn(&SpaceId, Sequence) + Send + Sync + 'static) {
        self.observers.write().unwrap_or_else(PoisonError::into_inner).push(Box::new(observer));
    }

    /// Notifies the observers that `space` is now at `sequence`. Call it after committing a host
    /// transaction that was passed to [`write_in`](Self::write_in) or [`push_in`](Self::push_in).
    pub fn announce(&self, space: &SpaceId, sequence: Sequence) {
        for observer in self.observers.read().unwrap_or_else(PoisonError::into_inner).iter() {
            // The write is already committed, so a panic in an observer must not prevent the
            // response to the writer.
            _ = catch_unwind(AssertUnwindSafe(|| observer(space, sequence)));
        }
    }

    /// The store.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// The clock and the random source.
    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// The size limits for requests, mutations and records.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }
}

impl<S: Store> Engine<S> {
    /// Returns the current head of `space`, or the default head if the space was never written.
    pub async fn head(&self, space: &SpaceId) -> Result<Head> {
        Ok(self.store.begin(space, Access::Read).await?.head().clone())
    }

    /// Returns the record at `key`, its tombstone if it was deleted, or `None` if it never existed.
    /// Access rules do not apply.
    pub async fn get(&self, space: &SpaceId, key: &RecordKey) -> Result<Option<StoredRecord>> {
        let mut tx = self.store.begin(space, Access::Read).await?;
        let wanted = LoadRequest { records: vec![key.clone()], ..LoadRequest::default() };
        Ok(tx.load(&wanted).await?.records.pop())
    }

    /// Returns about one page of the commits that follow `after`, or an empty list at the end of
    /// the log.
    ///
    /// Fails with [`EngineError::HistoryUnavailable`] if a commit that follows `after` has been
    /// pruned.
    pub async fn log(&self, space: &SpaceId, after: Sequence) -> Result<Vec<Commit>> {
        let mut tx = self.store.begin(space, Access::Read).await?;
        let horizon = tx.head().horizon.sequence;
        if after < horizon {
            return Err(EngineError::HistoryUnavailable { horizon });
        }
        Ok(LogSegment::read(&mut tx, after, None, self.budget()).await?.into_commits())
    }

    /// Returns the conflicts of the record at `key` that were resolved or closed by a delete,
    /// oldest first.
    pub async fn closed_conflicts(
        &self,
        space: &SpaceId,
        key: &RecordKey,
    ) -> Result<Vec<ClosedConflict>> {
        let mut tx = self.store.begin(space, Access::Read).await?;
        let mut closed = Vec::<ClosedConflict>::new();
        loop {
            let after = (key.clone(), closed.last().map_or(Version::ZERO, |it| it.version));
            let budget = Budget { items: 64, ..self.budget() };
            let chunk = tx.closed_conflicts(Some(&after), budget).await?;
            let more = chunk.more && chunk.items.last().is_some_and(|it| it.key == *key);
            closed.extend(chunk.items.into_iter().filter(|it| it.key == *key));
            if !more {
                return Ok(closed);
            }
        }
    }

    fn budget(&self) -> Budget {
        Budget { items: self.page_budget.records, bytes: self.page_budget.bytes }
    }
}
