//! A store that can be made to fail at any one of its next calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use sync_core::store::{
    Access, Budget, ChangeSet, Chunk, Head, LoadRequest, Loaded, LogRange, Probe, Result, Scan,
    Store, StoreError, StreamState, Transaction,
};
use sync_core::{
    ClosedConflict, RecordKey, SpaceId, StoredCommit, StoredRecord, StreamId, Version,
};

/// The number of calls that succeed before one fails. If it is negative, all calls succeed.
#[derive(Clone)]
pub struct FaultInjector(Arc<AtomicI64>);

impl FaultInjector {
    pub fn new() -> Self {
        Self(Arc::new((-1).into()))
    }

    pub fn set(&self, calls: Option<i64>) {
        self.0.store(calls.unwrap_or(-1), Ordering::Relaxed);
    }

    fn inject_fault(&self) -> Result<()> {
        match self.0.fetch_sub(1, Ordering::Relaxed) {
            0 => Err(StoreError::Transient("the link to the database broke".into())),
            _ => Ok(()),
        }
    }
}

/// Wraps a store or one of its transactions to inject failures.
pub struct FailingStore<T>(pub T, pub FaultInjector);

impl<S: Store> Store for FailingStore<Arc<S>> {
    type Transaction = FailingStore<S::Transaction>;

    async fn begin(&self, space: &SpaceId, access: Access) -> Result<Self::Transaction> {
        self.1.inject_fault()?;
        Ok(FailingStore(self.0.begin(space, access).await?, self.1.clone()))
    }

    async fn spaces(&self) -> Result<Vec<SpaceId>> {
        self.0.spaces().await
    }
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        async fn $name(&mut self, $($argument: $type),*) -> Result<$output> {
            self.1.inject_fault()?;
            self.0.$name($($argument),*).await
        }
    )*};
}

impl<T: Transaction> Transaction for FailingStore<T> {
    fn space(&self) -> &SpaceId {
        self.0.space()
    }

    fn head(&self) -> &Head {
        self.0.head()
    }

    calls! {
        load(wanted: &LoadRequest) -> Loaded;
        scan(scan: &Scan) -> Chunk<StoredRecord>;
        probe(probe: &Probe) -> Vec<Vec<RecordKey>>;
        log(range: &LogRange) -> Chunk<StoredCommit>;
        closed_conflicts(after: Option<&(RecordKey, Version)>, budget: Budget) -> Chunk<ClosedConflict>;
        streams() -> Vec<(StreamId, StreamState)>;
        stage(changes: ChangeSet) -> ();
    }

    /// Counts as two calls, because the connection can also fail after the commit has succeeded.
    async fn commit(self, changes: ChangeSet) -> Result<()> {
        self.1.inject_fault()?;
        self.0.commit(changes).await?;
        self.1.inject_fault()
    }
}
