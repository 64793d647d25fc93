//! Distinguishes the histories of a space that diverge after a restore from a backup.
//!
//! Devices must detect a restore even after the log is pruned. The upper 32 bits of a commit's tag
//! therefore identify its *run*: the commits that one engine made in one space with no restore
//! between them. An engine begins a new run when it starts, or when it finds that its last commit
//! is missing. A backup contains each run only up to the time of the backup. So a commit that a
//! restore lost either belongs to an unknown run, or comes after the last known commit of its run.

use std::collections::BTreeMap;

use crate::{Mark, Sequence, Tag};

/// Bounds `Lineage::runs`, because the head is rewritten with every commit.
const MAX_PRUNED_RUNS: usize = 128;
/// Bounds `Lineage::recent_runs`, because every cursor includes them.
const MAX_RECENT_RUNS: usize = 16;

/// A run's id, and the sequence of its last commit.
pub(crate) type RunEnd = (u32, Sequence);

/// The engine runs that made a space's commits. It lets the server detect a restore from a backup
/// after the log is pruned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// The last pruned commit of each run.
    pub(crate) runs: BTreeMap<u32, Sequence>,
    /// Runs that ended at or before this sequence may have been evicted from `runs`.
    pub(crate) forgotten: Sequence,
    /// The runs that committed most recently, oldest first.
    pub(crate) recent_runs: Vec<RunEnd>,
}

impl Tag {
    pub(crate) fn of_run(run: u32, random: u32) -> Self {
        Self(u64::from(run) << 32 | u64::from(random))
    }

    pub(crate) fn run(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl Lineage {
    pub(crate) fn record_commit(&mut self, mark: Mark) {
        self.recent_runs.retain(|(run, _)| *run != mark.tag.run());
        self.recent_runs.push((mark.tag.run(), mark.sequence));
        self.recent_runs.drain(..self.recent_runs.len().saturating_sub(MAX_RECENT_RUNS));
    }

    pub(crate) fn record_pruned(&mut self, mark: Mark) {
        self.runs.insert(mark.tag.run(), mark.sequence);
        if self.runs.len() > MAX_PRUNED_RUNS {
            self.forgotten = self.runs.values().copied().min().unwrap_or_default();
            self.runs.retain(|_, last| *last > self.forgotten);
        }
    }

    /// Returns false if `mark` is provably not among the pruned commits.
    pub(crate) fn may_include(&self, mark: Mark) -> bool {
        mark.sequence <= self.runs.get(&mark.tag.run()).copied().unwrap_or(self.forgotten)
    }

    /// The last commit that this history provably shares with one that has `other_runs`.
    pub(crate) fn find_shared_sequence(&self, other_runs: &[RunEnd]) -> Sequence {
        let shared = other_runs.iter().filter_map(|(run, other_end)| {
            let recent = self.recent_runs.iter().find(|(recent, _)| recent == run);
            let end = recent.map(|(_, end)| end).or_else(|| self.runs.get(run))?;
            Some(*end.min(other_end))
        });
        shared.max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_mark(run: u32, sequence: u64) -> Mark {
        Mark { sequence: Sequence(sequence), tag: Tag::of_run(run, 0) }
    }

    #[test]
    fn the_oldest_runs_are_forgotten_and_their_marks_taken_on_trust() {
        let mut lineage = Lineage::default();
        (1..=200).for_each(|run| lineage.record_pruned(create_mark(run, u64::from(run) * 10)));
        assert_eq!(lineage.runs.len(), MAX_PRUNED_RUNS);
        assert!((1..=200).all(|run| lineage.may_include(create_mark(run, u64::from(run) * 10))));
        assert!(!lineage.may_include(create_mark(150, 1501)));
        assert!(!lineage.may_include(create_mark(999, 1000)));
    }

    #[test]
    fn a_node_that_lost_no_commit_does_not_move_the_shared_sequence_by_continuing_its_run() {
        let mut restored = Lineage::default();
        [(1, 3), (2, 5)]
            .into_iter()
            .for_each(|(run, end)| restored.record_commit(create_mark(run, end)));
        let mut lost = restored.clone();
        lost.record_commit(create_mark(2, 9));
        [(3, 7), (1, 12)]
            .into_iter()
            .for_each(|(run, end)| restored.record_commit(create_mark(run, end)));
        assert_eq!(restored.find_shared_sequence(&lost.recent_runs), Sequence(5));
    }
}
