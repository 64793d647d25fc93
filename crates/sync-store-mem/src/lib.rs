#![doc = include_str!("../README.md")]

mod space;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_lock::{Mutex, RwLock, RwLockReadGuardArc, RwLockUpgradableReadGuardArc};
use sync_core::store::{
    Access, Budget, ChangeSet, Chunk, Head, LoadRequest, Loaded, LogRange, Probe, Result, Scan,
    Store, StoreError, StreamState, Transaction,
};
use sync_core::{
    ClosedConflict, RecordKey, SpaceId, StoredCommit, StoredRecord, StreamId, Version,
};

use space::Space;

/// An in-memory store. Clones share their contents.
#[derive(Clone, Default)]
pub struct MemoryStore {
    spaces: Arc<Mutex<BTreeMap<SpaceId, Arc<RwLock<Space>>>>>,
    settings: Arc<Mutex<BTreeMap<String, String>>>,
    through_codec: bool,
}

impl MemoryStore {
    /// Creates an empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates an empty store that keeps only encoded payloads, as a database does.
    pub fn through_codec() -> Self {
        Self { through_codec: true, ..Self::default() }
    }

    /// Returns, for each space, the change set that recreates it in an empty store. Settings are
    /// not included.
    pub async fn contents(&self) -> Result<BTreeMap<SpaceId, ChangeSet>> {
        let mut contents = BTreeMap::new();
        for id in self.spaces().await? {
            let space = self.space(&id).await.read().await.contents()?;
            contents.insert(id, space);
        }
        Ok(contents)
    }

    /// Replaces all spaces with earlier [`contents`](Self::contents), to simulate a restore from a backup.
    pub async fn restore(&self, contents: BTreeMap<SpaceId, ChangeSet>) -> Result<()> {
        let mut spaces = BTreeMap::new();
        for (id, changes) in contents {
            let mut space = Space::default();
            space.apply(changes, self.through_codec)?;
            spaces.insert(id, Arc::new(RwLock::new(space)));
        }
        *self.spaces.lock().await = spaces;
        Ok(())
    }

    async fn space(&self, id: &SpaceId) -> Arc<RwLock<Space>> {
        self.spaces.lock().await.entry(id.clone()).or_default().clone()
    }
}

impl Store for MemoryStore {
    type Transaction = MemoryTransaction;

    async fn begin(&self, space: &SpaceId, access: Access) -> Result<MemoryTransaction> {
        let (id, space) = (space.clone(), self.space(space).await);
        let guard = match access {
            Access::Read => Guard::Read(space.read_arc().await),
            Access::Write => Guard::Write(space.upgradable_read_arc().await),
        };
        Ok(MemoryTransaction {
            id,
            guard,
            staged: ChangeSet::default(),
            through_codec: self.through_codec,
        })
    }

    async fn spaces(&self) -> Result<Vec<SpaceId>> {
        let (all, mut written) = (self.spaces.lock().await.clone(), Vec::new());
        for (id, space) in all {
            written.extend((space.read().await.head != Head::default()).then_some(id));
        }
        Ok(written)
    }

    async fn read_settings(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.settings.lock().await.clone())
    }

    async fn write_setting(&self, name: &str, value: &str) -> Result<()> {
        self.settings.lock().await.insert(name.into(), value.into());
        Ok(())
    }
}

enum Guard {
    Read(RwLockReadGuardArc<Space>),
    Write(RwLockUpgradableReadGuardArc<Space>),
}

/// An open transaction of a [`MemoryStore`]. A commit waits for the space's open readers.
pub struct MemoryTransaction {
    id: SpaceId,
    guard: Guard,
    staged: ChangeSet,
    through_codec: bool,
}

impl MemoryTransaction {
    fn data(&self) -> &Space {
        match &self.guard {
            Guard::Read(space) => space,
            Guard::Write(space) => space,
        }
    }
}

impl Transaction for MemoryTransaction {
    fn space(&self) -> &SpaceId {
        &self.id
    }

    fn head(&self) -> &Head {
        &self.data().head
    }

    async fn load(&mut self, wanted: &LoadRequest) -> Result<Loaded> {
        self.data().load(wanted)
    }

    async fn scan(&mut self, scan: &Scan) -> Result<Chunk<StoredRecord>> {
        self.data().scan(scan)
    }

    async fn probe(&mut self, probe: &Probe) -> Result<Vec<Vec<RecordKey>>> {
        Ok(self.data().probe(probe))
    }

    async fn log(&mut self, range: &LogRange) -> Result<Chunk<StoredCommit>> {
        self.data().log(range)
    }

    async fn closed_conflicts(
        &mut self,
        after: Option<&(RecordKey, Version)>,
        budget: Budget,
    ) -> Result<Chunk<ClosedConflict>> {
        self.data().closed_conflicts(after, budget)
    }

    async fn streams(&mut self) -> Result<Vec<(StreamId, StreamState)>> {
        Ok(self.data().streams.clone().into_iter().collect())
    }

    async fn stage(&mut self, changes: ChangeSet) -> Result<()> {
        self.data().check_new(&changes)?;
        let staged = &mut self.staged;
        staged.head = changes.head;
        staged.streams.extend(changes.streams);
        staged.pruned_ids.extend(changes.pruned_ids);
        staged.records.extend(changes.records);
        staged.log.extend(changes.log);
        staged.closed.extend(changes.closed);
        staged.pruned_conflicts.extend(changes.pruned_conflicts);
        staged.indexed.extend(changes.indexed);
        staged.unindexed.extend(changes.unindexed);
        Ok(())
    }

    async fn commit(mut self, changes: ChangeSet) -> Result<()> {
        self.stage(changes).await?;
        let Guard::Write(guard) = self.guard else {
            return Err(StoreError::Failed("a reading transaction cannot commit".into()));
        };
        RwLockUpgradableReadGuardArc::upgrade(guard).await.apply(self.staged, self.through_codec)
    }
}
