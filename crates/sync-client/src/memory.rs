//! A replica's state in memory.

use std::collections::BTreeMap;
use std::ops::Bound;

use sync_core::{RecordKey, SpaceId};

use crate::{ReplicaRecord, ReplicaState, Result, SpaceState, Update};

/// Stores a replica in memory. Two states are equal if their contents are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryState {
    spaces: BTreeMap<SpaceId, (SpaceState, BTreeMap<RecordKey, ReplicaRecord>)>,
    /// The undo log of the open transaction.
    undo: Vec<Undo>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Undo {
    Space(SpaceId, Option<SpaceState>),
    Record(SpaceId, RecordKey, Option<ReplicaRecord>),
}

impl MemoryState {
    fn revert(&mut self, undo: Undo) {
        match undo {
            Undo::Space(space, None) => _ = self.spaces.remove(&space),
            Undo::Space(space, Some(state)) => self.spaces.entry(space).or_default().0 = state,
            Undo::Record(space, key, known) => {
                let records = &mut self.spaces.entry(space).or_default().1;
                records.remove(&key);
                records.extend(known.map(|known| (key, known)));
            }
        }
    }
}

impl ReplicaState for MemoryState {
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = work(self);
        let undo = std::mem::take(&mut self.undo);
        if result.is_err() {
            undo.into_iter().rev().for_each(|undo| self.revert(undo));
        }
        result
    }

    fn spaces(&self) -> Result<Vec<SpaceId>> {
        Ok(self.spaces.keys().cloned().collect())
    }

    fn space(&self, space: &SpaceId) -> Result<SpaceState> {
        Ok(self.spaces.get(space).map(|(state, _)| state.clone()).unwrap_or_default())
    }

    fn records(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<ReplicaRecord>> {
        let known = |key| self.spaces.get(space)?.1.get(key).cloned();
        Ok(keys.iter().map(|key| known(key).unwrap_or_default()).collect())
    }

    fn scan(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> Result<Vec<(RecordKey, ReplicaRecord)>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let records =
            self.spaces.get(space).into_iter().flat_map(|it| it.1.range::<RecordKey, _>(range));
        Ok(records.take(limit).map(|(key, known)| (key.clone(), known.clone())).collect())
    }

    fn erase(&mut self, space: &SpaceId) -> Result<()> {
        let records =
            self.spaces.get_mut(space).map(|it| std::mem::take(&mut it.1)).unwrap_or_default();
        self.undo.extend(
            records.into_iter().map(|(key, known)| Undo::Record(space.clone(), key, Some(known))),
        );
        Ok(())
    }

    fn write(&mut self, space: &SpaceId, update: Update) -> Result<()> {
        self.undo.push(Undo::Space(space.clone(), self.spaces.get(space).map(|it| it.0.clone())));
        let (state, records) = self.spaces.entry(space.clone()).or_default();
        state.clone_from(update.space);
        for (key, known) in update.records {
            let replaced = match *known == ReplicaRecord::default() {
                true => records.remove(key),
                false => records.insert(key.clone(), known.clone()),
            };
            self.undo.push(Undo::Record(space.clone(), key.clone(), replaced));
        }
        Ok(())
    }
}
