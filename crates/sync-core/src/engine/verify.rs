//! Checks the stored data of a space against the engine's invariants.
//!
//! The check reads one snapshot, a page at a time, and writes nothing. It verifies that sequences
//! and stream positions have no gaps, that the commits of each record lead to its current version,
//! that each record's origin commit exists unless it is pruned, that ready indexes contain every
//! expected entry, and that no conflict is closed at a version that its record has not reached.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;

use super::{Engine, Result};
use crate::record::index;
use crate::store::{
    self, Access, Budget, LoadRequest, LogRange, Scan, Store, StoreError, StreamState, Transaction,
};
use crate::{
    Built, Mark, Position, RecordKey, Sequence, SpaceId, StoredCommit, StoredRecord, StreamId,
    Version,
};

/// The limit on the invariant violations reported for one space.
const MAX_FAULTS: usize = 100;

/// A violated invariant or an unreadable row, found by [`Engine::verify`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault(String);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl<S: Store> Engine<S> {
    /// Checks a consistent snapshot of `space`, and returns the faults found, or an empty list if
    /// there are none. At most 100 invariant violations are reported.
    ///
    /// An unreadable row is also a fault. It ends the current phase (log, records or closed
    /// conflicts), and the check continues with the next.
    pub async fn verify(&self, space: &SpaceId) -> Result<Vec<Fault>> {
        let mut faults = Vec::new();
        let Some(tx) = readable(self.store.begin(space, Access::Read).await, &mut faults)? else {
            return Ok(faults);
        };
        let mut check = Check { tx, budget: Budget { items: 500, ..self.budget() }, faults };
        readable(check.log().await, &mut check.faults)?;
        readable(check.records().await, &mut check.faults)?;
        readable(check.closed_conflicts().await, &mut check.faults)?;
        let mut seen = HashSet::new();
        check.faults.retain(|fault| seen.insert(fault.0.clone()));
        Ok(check.faults)
    }
}

/// Appends a corruption error to `faults` and returns `None`. Any other error means that the check
/// itself failed, and is propagated.
fn readable<T>(result: store::Result<T>, faults: &mut Vec<Fault>) -> store::Result<Option<T>> {
    match result {
        Err(
            error @ (StoreError::Codec(_) | StoreError::Unreadable { .. } | StoreError::Damaged(_)),
        ) => {
            faults.push(Fault(error.to_string()));
            Ok(None)
        }
        result => result.map(Some),
    }
}

struct Check<T> {
    tx: T,
    budget: Budget,
    faults: Vec<Fault>,
}

impl<T: Transaction> Check<T> {
    fn require(&mut self, holds: bool, fault: impl FnOnce() -> String) {
        if !holds && self.faults.len() < MAX_FAULTS {
            self.faults.push(Fault(fault()));
        }
    }

    /// Returns the current version of each record in `keys` that exists. Records are loaded in
    /// small batches, because a small commit may belong to a large record.
    async fn versions(
        &mut self,
        keys: BTreeSet<&RecordKey>,
    ) -> store::Result<BTreeMap<RecordKey, Version>> {
        let mut versions = BTreeMap::new();
        for records in Vec::from_iter(keys.into_iter().cloned()).chunks(64) {
            let loaded = self
                .tx
                .load(&LoadRequest { records: records.into(), ..LoadRequest::default() })
                .await?;
            versions.extend(
                loaded.records.into_iter().map(|record| (record.key, record.state.version)),
            );
        }
        Ok(versions)
    }

    async fn log(&mut self) -> store::Result<()> {
        let head = self.tx.head().clone();
        let streams: BTreeMap<StreamId, StreamState> =
            self.tx.streams().await?.into_iter().collect();
        for (stream, _) in streams.iter().filter(|(_, state)| state.pruned > Position::ZERO) {
            // The result is unused: loading verifies that the payload can be decoded.
            self.tx
                .load(&LoadRequest { pruned_ids: vec![stream.clone()], ..LoadRequest::default() })
                .await?;
        }
        let mut positions: BTreeMap<_, _> =
            streams.iter().map(|(id, state)| (id.clone(), state.pruned)).collect();
        let (mut last, mut after, mut more) = (head.horizon, Sequence::ZERO, true);
        while more {
            let range = LogRange {
                after,
                through: Sequence(u64::MAX),
                record_type: None,
                budget: self.budget,
            };
            let chunk = self.tx.log(&range).await?;
            for entry in &chunk.items {
                let (sequence, author) = (entry.header.sequence, &entry.header.author);
                self.require(sequence == last.sequence.next(), || {
                    format!("commit {sequence} follows commit {}", last.sequence)
                });
                self.require(entry.group_end() <= head.mark.sequence, || {
                    format!("the group of commit {sequence} is incomplete")
                });
                if let Some(stream) = author.stream() {
                    let before =
                        positions.insert(stream, author.position).unwrap_or(Position::ZERO);
                    self.require(author.position == before.next(), || {
                        format!(
                            "commit {sequence} has position {} in its stream, after {before}",
                            author.position
                        )
                    });
                }
                (last, after) = (entry.mark(), sequence);
            }
            self.commits_fit_records(&chunk.items).await?;
            more = chunk.more;
        }
        let Mark { sequence, .. } = head.mark;
        self.require(last == head.mark, || {
            format!(
                "the space is at commit {sequence}, and its log ends with another, {}",
                last.sequence
            )
        });
        for (id, position) in positions {
            let stored = streams.get(&id).map(|state| state.position);
            self.require(stored == Some(position), || {
                format!(
                    "the stream of {}/{} is at {}, and its commits end at {position}",
                    id.user,
                    id.device,
                    stored.unwrap_or_default()
                )
            });
        }
        Ok(())
    }

    /// Checks that each entry that changed a record either produced its current version, or is
    /// followed by a log entry for the next version.
    async fn commits_fit_records(&mut self, entries: &[StoredCommit]) -> store::Result<()> {
        let changes: Vec<_> = entries.iter().filter(|entry| entry.undo.is_some()).collect();
        let versions =
            self.versions(changes.iter().map(|entry| &entry.header.key).collect()).await?;
        let current =
            |entry: &StoredCommit| versions.get(&entry.header.key).copied().unwrap_or_default();
        let next = |entry: &&StoredCommit| (entry.header.key.clone(), entry.version.next());
        let history: BTreeSet<_> =
            changes.iter().filter(|entry| entry.version < current(entry)).map(next).collect();
        let mut found = BTreeSet::new();
        for history in Vec::from_iter(history).chunks(64) {
            let loaded = self
                .tx
                .load(&LoadRequest { history: history.into(), ..LoadRequest::default() })
                .await?;
            found.extend(loaded.entries.into_iter().map(|entry| (entry.header.key, entry.version)));
        }
        for entry in changes {
            let (sequence, key, version) =
                (entry.header.sequence, &entry.header.key, entry.version);
            self.require(version == current(entry) || found.contains(&next(&entry)), || {
                format!("record {key} is at version {}, and no commit leads there from version {version} in commit {sequence}", current(entry))
            });
        }
        Ok(())
    }

    async fn records(&mut self) -> store::Result<()> {
        let head = self.tx.head().clone();
        let ready = || {
            head.indexes.iter().filter(|(_, built)| **built == Built::Ready).map(|(index, _)| index)
        };
        let mut scan =
            Scan { record_type: None, after: None, tombstones: true, budget: self.budget };
        loop {
            let chunk = self.tx.scan(&scan).await?;
            let origin = |record: &StoredRecord| {
                Some(record.provenance.origin.sequence).filter(|it| *it > head.horizon.sequence)
            };
            let commits =
                Vec::from_iter(chunk.items.iter().filter_map(origin).collect::<BTreeSet<_>>());
            let indexed =
                chunk.items.iter().flat_map(|record| index::entries(ready(), record)).collect();
            let wanted = LoadRequest { commits, indexed, ..LoadRequest::default() };
            let loaded = self.tx.load(&wanted).await?;
            let origins: BTreeSet<_> = loaded
                .entries
                .iter()
                .map(|entry| (entry.header.sequence, &entry.header.key))
                .collect();
            for record in &chunk.items {
                let found = origin(record)
                    .is_none_or(|sequence| origins.contains(&(sequence, &record.key)));
                self.require(found, || {
                    format!("record {} was not made by the commit that it names", record.key)
                });
            }
            let found: HashSet<_> = loaded.indexed.iter().collect();
            for entry in &wanted.indexed {
                self.require(found.contains(entry), || {
                    format!("record {} is missing from a field index", entry.key)
                });
            }
            scan.after = chunk.items.last().map(|record| record.key.clone());
            if !chunk.more {
                return Ok(());
            }
        }
    }

    async fn closed_conflicts(&mut self) -> store::Result<()> {
        let mut after = None;
        loop {
            let chunk = self.tx.closed_conflicts(after.as_ref(), self.budget).await?;
            let versions =
                self.versions(chunk.items.iter().map(|closed| &closed.key).collect()).await?;
            for closed in &chunk.items {
                self.require(versions.get(&closed.key) >= Some(&closed.version), || {
                    format!(
                        "record {} has a conflict closed at version {}, which it has not reached",
                        closed.key, closed.version
                    )
                });
            }
            after = chunk.items.last().map(|closed| (closed.key.clone(), closed.version));
            if !chunk.more {
                return Ok(());
            }
        }
    }
}
