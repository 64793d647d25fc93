//! Reads a segment of the log, together with the state of its records at the end of the segment.
//!
//! The store has only each record's current state, so the earlier state is rebuilt by undoing later
//! commits. If that exceeds the budget, the segment is shortened and the read is retried. A segment
//! never splits a group.

pub(crate) mod log;
pub(crate) mod restore;

use std::collections::{BTreeMap, HashMap};

use crate::history::log::WHOLE_EVERY;
use crate::record::HandleOrigin;
use crate::store::{Budget, LoadRequest, LogRange, Result, StoreError, Transaction};
use crate::{Commit, Mark, RecordKey, RecordState, RecordType, Sequence, StoredCommit, Version};

/// Rebuilding the record of each commit may copy up to this multiple of the byte budget.
const WORK_FACTOR: usize = 16;

type States = BTreeMap<RecordKey, RecordState>;
type HandleOrigins = HashMap<RecordKey, HandleOrigin>;

/// A log segment of whole groups: as many as fit a budget, and at least one if any exists.
pub(crate) struct LogSegment {
    pub entries: Vec<StoredCommit>,
    /// The state of each record in `entries` after the last entry.
    pub states: BTreeMap<RecordKey, RecordState>,
    /// The handle and creating stream of each of those records whose id the server assigned.
    pub handle_origins: HandleOrigins,
    /// The commit after which the next segment begins.
    pub end: Mark,
}

impl LogSegment {
    /// Reads the segment that follows `after`, which must not be below the horizon.
    pub async fn read(
        tx: &mut impl Transaction,
        after: Sequence,
        record_type: Option<&RecordType>,
        budget: Budget,
    ) -> Result<Self> {
        let head = tx.head().mark;
        if after >= head.sequence {
            let (entries, states, handle_origins) = Default::default();
            return Ok(Self { entries, states, handle_origins, end: head });
        }
        let record_type = record_type.cloned();
        let range = LogRange { after, through: head.sequence, record_type, budget };
        let chunk = tx.log(&range).await?;
        let (mut entries, mut cut) = (chunk.items, chunk.more);
        if let Some(last) = entries.last().filter(|last| cut && last.group_rest > 0) {
            let budget = Budget { items: usize::MAX, bytes: usize::MAX };
            let (after, through) = (last.header.sequence, last.group_end());
            entries.extend(tx.log(&LogRange { after, through, budget, ..range }).await?.items);
        }
        let (states, handle_origins) = loop {
            let divisible = entries.first().map(StoredCommit::group_end)
                != entries.last().map(StoredCommit::group_end);
            match states_after(tx, &entries, divisible.then_some(budget.bytes)).await? {
                Ok(states) => break states,
                Err(fitting) => keep_groups(&mut entries, fitting),
            }
            cut = true;
        };
        let end = match entries.last() {
            // The members of a group share their tag.
            Some(last) if cut => Mark { sequence: last.group_end(), tag: last.tag },
            _ => head,
        };
        Ok(Self { entries, states, handle_origins, end })
    }

    pub fn into_commits(self) -> Vec<Commit> {
        commits(&self.entries, self.states)
    }
}

/// Rebuilds the record's state before and after each entry. `states` contains the records after the
/// last entry.
pub(crate) fn commits(
    entries: &[StoredCommit],
    mut states: BTreeMap<RecordKey, RecordState>,
) -> Vec<Commit> {
    let newest_first = entries.iter().rev().map(|entry| {
        let state = states.entry(entry.header.key.clone()).or_default();
        let commit = Commit::new(entry, std::mem::take(state));
        state.clone_from(&commit.before);
        commit
    });
    let mut commits: Vec<_> = newest_first.collect();
    commits.reverse();
    commits
}

/// Truncates `entries` to the whole groups among the first `fitting` entries, but always keeps the
/// first group.
fn keep_groups(entries: &mut Vec<StoredCommit>, fitting: usize) {
    let first = entries[0].group_end();
    let split = entries[fitting.min(entries.len() - 1)].group_end();
    entries.retain(|entry| entry.group_end() == first || entry.group_end() < split);
}

/// Returns the state of the entries' records after the last entry. If that exceeds `budget`, the
/// inner `Err` is an estimate of how many entries would fit.
async fn states_after(
    tx: &mut impl Transaction,
    entries: &[StoredCommit],
    budget: Option<usize>,
) -> Result<std::result::Result<(States, HandleOrigins), usize>> {
    let targets: BTreeMap<_, _> = entries.iter().map(|it| (&it.header.key, it.version)).collect();
    let records = targets.keys().map(|key| (*key).clone()).collect();
    let loaded = tx.load(&LoadRequest { records, budget, ..LoadRequest::default() }).await?;
    if loaded.over_budget {
        return Ok(Err((loaded.records.len() * 3 / 4).min(entries.len() / 2)));
    }
    let origins = loaded
        .records
        .iter()
        .filter_map(|record| record.get_handle_origin().map(|origin| (record.key.clone(), origin)));
    let handle_origins = origins.collect();
    let mut states: States = loaded.records.into_iter().map(|it| (it.key, it.state)).collect();

    let mut history = Vec::new();
    for (key, target) in targets {
        let state = match states.get_mut(key) {
            Some(state) if state.version >= target => state,
            None if target == Version::ZERO => continue,
            _ => return Err(create_corruption_error(key, target)),
        };
        if target == Version::ZERO {
            *state = RecordState::default();
        }
        let nearest_whole = target.next().0.next_multiple_of(WHOLE_EVERY);
        let later = (target.next().0..=nearest_whole.min(state.version.0)).rev();
        history.extend(later.map(|version| (key.clone(), Version(version))));
    }
    if !history.is_empty() {
        let work = budget.map(|bytes| bytes.saturating_mul(WORK_FACTOR));
        let wanted = LoadRequest { history, budget: work, ..LoadRequest::default() };
        let loaded = tx.load(&wanted).await?;
        if loaded.over_budget {
            return Ok(Err(entries.len() / 2));
        }
        let found: HashMap<_, _> =
            loaded.entries.iter().map(|it| ((&it.header.key, it.version), it)).collect();
        for (key, version) in &wanted.history {
            let entry = found
                .get(&(key, *version))
                .ok_or_else(|| create_corruption_error(key, *version))?;
            let state = states.entry(key.clone()).or_default();
            *state = entry.before(std::mem::take(state));
        }
    }

    let Some(budget) = budget else { return Ok(Ok((states, handle_origins))) };
    if states.values().map(RecordState::weight).sum::<usize>() > budget {
        return Ok(Err(entries.len() / 2));
    }
    let mut work = 0;
    let too_much = entries.iter().position(|entry| {
        work += states.get(&entry.header.key).map_or(0, RecordState::weight);
        work > budget.saturating_mul(WORK_FACTOR)
    });
    Ok(too_much.map_or(Ok((states, handle_origins)), Err))
}

fn create_corruption_error(key: &RecordKey, version: Version) -> StoreError {
    StoreError::Damaged(format!("version {version} of {key} is missing").into())
}
