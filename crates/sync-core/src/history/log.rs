//! Log entries.
//!
//! An entry stores only how to undo its change. Earlier versions are rebuilt by undoing entries,
//! starting from the current record. The log therefore stays small, a create stores its content
//! only once, and no entry depends on an older one that may be pruned.

use std::collections::BTreeMap;

use crate::record::Author;
use crate::{
    CandidateId, Decision, FieldName, Fields, Mark, Operation, Order, Receipt, RecordKey,
    RecordState, Refusal, Sequence, Status, StoredCandidate, Tag, Timestamp, Value, Version,
};

/// The interval, in versions, at which an entry stores the whole previous record. It bounds the
/// undo steps needed to rebuild any version, however often the record has changed since.
pub(crate) const WHOLE_EVERY: u64 = 32;

/// The part of a log entry that a store keeps in columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitHeader {
    /// The entry's position in the log.
    pub sequence: Sequence,
    /// When the server processed the mutation.
    pub time: Timestamp,
    /// The record.
    pub key: RecordKey,
    /// Who made the mutation.
    pub author: Author,
}

/// A commit, as a store keeps it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCommit {
    /// The parts of the entry that a store can query.
    pub header: CommitHeader,
    pub(crate) tag: Tag,
    /// A digest of the mutation's content, which distinguishes a resend from a reused id.
    pub(crate) content: [u8; 16],
    pub(crate) order: Order,
    /// The number of members of the same group that follow this entry.
    pub(crate) group_rest: u64,
    /// The record's version afterwards.
    pub(crate) version: Version,
    pub(crate) status: Status,
    pub(crate) server_named: bool,
    pub(crate) decisions: BTreeMap<FieldName, Decision>,
    pub(crate) refusal: Option<Refusal>,
    /// How to undo the change, or `None` if the record did not change.
    pub(crate) undo: Option<Undo>,
}

impl StoredCommit {
    /// Returns the version under which [`LoadRequest::history`](crate::store::LoadRequest) must find this
    /// entry. Returns `None` for an entry that changed nothing, and for a first create, which has
    /// no earlier state.
    pub fn history_version(&self) -> Option<Version> {
        (self.undo.is_some() && self.version > Version(1)).then_some(self.version)
    }

    /// Returns the mark that identifies this commit.
    pub fn mark(&self) -> Mark {
        Mark { sequence: self.header.sequence, tag: self.tag }
    }

    /// Returns the receipt of the entry's mutation.
    pub fn receipt(&self) -> Receipt {
        let CommitHeader { sequence, key, author, .. } = &self.header;
        Receipt {
            mutation: author.mutation.clone(),
            position: author.position,
            sequence: *sequence,
            status: self.status,
            version: if self.refusal.is_some() { Version::ZERO } else { self.version },
            name: self.server_named.then(|| key.id.clone()),
            decisions: self.decisions.clone(),
            refusal: self.refusal.clone(),
        }
    }

    /// Returns the entry's approximate size in bytes.
    pub fn weight(&self) -> usize {
        self.header.author.weight() + self.undo.as_ref().map_or(0, Undo::weight)
    }

    /// Returns the sequence of the last commit of the entry's group, or its own if it has no group.
    pub(crate) fn group_end(&self) -> Sequence {
        Sequence(self.header.sequence.0.saturating_add(self.group_rest))
    }

    /// Returns the record's state before this entry, given its state `after` it.
    pub(crate) fn before(&self, after: RecordState) -> RecordState {
        match &self.undo {
            None => after,
            Some(Undo::Whole(before)) => before.clone(),
            Some(Undo::Edit { fields, opened, closed }) => {
                let mut before = RecordState { version: self.version.previous(), ..after };
                if let Some(current) = before.fields.as_mut().filter(|_| !fields.is_empty()) {
                    let mut map = current.to_map();
                    for (field, value) in fields {
                        let restored =
                            Operation::replace_with(value.clone()).apply(&mut map, field);
                        debug_assert!(restored.is_ok(), "only an increment can fail");
                    }
                    *current = Fields::from(&map);
                }
                before.candidates.retain(|candidate| opened.binary_search(&candidate.id).is_err());
                before.candidates.extend(closed.iter().cloned());
                before.candidates.sort_by_key(|candidate| candidate.id);
                before
            }
        }
    }
}

/// The data that turns a record's state after a commit into its state before the commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Undo {
    Whole(RecordState),
    /// A modified candidate appears in both `opened` and `closed`.
    Edit {
        fields: Vec<(FieldName, Option<Value>)>,
        opened: Vec<CandidateId>,
        closed: Vec<StoredCandidate>,
    },
}

impl Undo {
    /// Builds the undo from `after` to `before`. `touched` must contain the previous value of every
    /// field that differs.
    pub fn between(
        before: &RecordState,
        after: &RecordState,
        touched: BTreeMap<FieldName, Option<Value>>,
    ) -> Self {
        if before.fields.is_none()
            || after.fields.is_none()
            || after.version.0.is_multiple_of(WHOLE_EVERY)
        {
            return Self::Whole(before.clone());
        }
        Self::Edit {
            fields: touched.into_iter().collect(),
            opened: missing_from(after, before).map(|candidate| candidate.id).collect(),
            closed: missing_from(before, after).cloned().collect(),
        }
    }

    fn weight(&self) -> usize {
        match self {
            Self::Whole(state) => state.weight(),
            Self::Edit { fields, closed, .. } => {
                let values = fields.iter().filter_map(|(_, value)| value.as_ref());
                let values = values.map(|value| value.as_json().len());
                values.chain(closed.iter().map(StoredCandidate::weight)).sum()
            }
        }
    }
}

/// Iterates over the candidates of `state` that are absent from `other`, or differ there.
fn missing_from<'a>(
    state: &'a RecordState,
    other: &'a RecordState,
) -> impl Iterator<Item = &'a StoredCandidate> {
    state.candidates.iter().filter(|candidate| {
        let found = other.candidates.binary_search_by_key(&candidate.id, |it| it.id);
        !found.is_ok_and(|index| other.candidates[index] == **candidate)
    })
}

/// One processed mutation, with the record's state before and after it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Commit {
    /// When the server processed the mutation.
    pub time: Timestamp,
    /// The record.
    pub key: RecordKey,
    /// Who made the mutation.
    pub author: Author,
    /// The mutation's receipt, which includes the commit's sequence.
    pub receipt: Receipt,
    /// The record before.
    pub before: RecordState,
    /// The record after.
    pub after: RecordState,
}

impl Commit {
    pub(crate) fn new(entry: &StoredCommit, after: RecordState) -> Self {
        let CommitHeader { time, key, author, .. } = entry.header.clone();
        let before = entry.before(after.clone());
        Self { time, key, author, receipt: entry.receipt(), before, after }
    }

    /// Iterates over the candidates that the commit added or modified, in their new state.
    pub fn opened(&self) -> impl Iterator<Item = &StoredCandidate> {
        missing_from(&self.after, &self.before)
    }

    /// Iterates over the candidates that the commit closed, replaced or modified, in their old
    /// state.
    pub fn closed(&self) -> impl Iterator<Item = &StoredCandidate> {
        missing_from(&self.before, &self.after)
    }
}
