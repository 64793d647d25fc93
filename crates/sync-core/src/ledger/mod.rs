//! The ledger: evaluates a batch of writes in memory, each exactly once and in order.
//!
//! Devices resend writes whose responses were lost. A mutation that already has a log entry gets
//! its stored receipt, and a new one is evaluated only at its stream's next position. The ledger
//! does no I/O: it reads rows that were loaded in advance, and produces one change set.

mod candidates;
mod decide;
mod delete;
mod merge;
mod names;
mod resolve;

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::permissions::{Permissions, TypeScopes};
use crate::record::{Author, Writer};
use crate::store::{ChangeSet, Head, Loaded, PrunedIds, StreamState};
use crate::{
    Caller, CommitHeader, Contested, Host, Kind, Limits, Mark, Mutation, MutationId, Operation,
    Order, Position, Problem, Reason, RecordId, RecordKey, Refusal, Sequence, SpaceId, Status,
    StoredCommit, StoredRecord, StreamId, Tag, Timestamp, UserId, Version, Write, WriteResult,
    codec,
};
use decide::{MutationEvaluator, Outcome, Stop};
pub(crate) use names::Rewritten;
pub(crate) use resolve::list_withdrawals;

/// The highest stored order. It fits a signed column, and a double represents it exactly.
const MAX_ORDER: Order = Order(1 << 53);

/// The stored rows that a batch needs, loaded before it is evaluated.
#[derive(Default)]
pub(crate) struct LoadedState {
    streams: HashMap<StreamId, StreamState>,
    pruned_ids: HashMap<StreamId, HashSet<[u8; 8]>>,
    pub records: HashMap<RecordKey, StoredRecord>,
    entries: HashMap<(StreamId, MutationId), StoredCommit>,
}

impl LoadedState {
    pub fn add(&mut self, loaded: Loaded) {
        self.streams.extend(loaded.streams);
        let pruned_ids = loaded.pruned_ids.into_iter();
        self.pruned_ids
            .extend(pruned_ids.map(|(stream, ids)| (stream, ids.0.into_iter().collect())));
        self.records.extend(loaded.records.into_iter().map(|record| (record.key.clone(), record)));
        self.entries.extend(loaded.entries.into_iter().filter_map(|entry| {
            let author = &entry.header.author;
            Some(((author.stream()?, author.mutation.clone()), entry))
        }));
    }

    pub fn has_pruned_receipts(&self, stream: &StreamId) -> bool {
        self.streams.get(stream).is_some_and(|state| state.pruned > Position::ZERO)
    }

    fn has_pruned_id(&self, stream: &StreamId, id: &MutationId) -> bool {
        self.pruned_ids.get(stream).is_some_and(|ids| ids.contains(&PrunedIds::digest_id(id)))
    }

    pub fn has_receipt(&self, stream: &StreamId, mutation: &Mutation) -> bool {
        self.entries.contains_key(&(stream.clone(), mutation.id.clone()))
    }
}

/// The source of a list of writes.
#[derive(Clone, Copy)]
pub(crate) enum Sender<'a> {
    Device {
        caller: &'a Caller,
        own_from: Position,
    },
    /// The host's own code, which has no stream and always writes on the current version.
    Host(&'a UserId),
}

impl Sender<'_> {
    pub fn stream(&self) -> Option<&StreamId> {
        match self {
            Self::Device { caller, .. } => Some(&caller.stream),
            Self::Host(_) => None,
        }
    }

    fn writer(&self, mutation: &Mutation, position: Position, current: Version) -> Writer {
        let (user, device, position, base, own_from) = match *self {
            Self::Device { caller: Caller { stream, .. }, own_from } => {
                (&stream.user, Some(stream.device.clone()), position, mutation.base, own_from)
            }
            Self::Host(user) => (user, None, Position::ZERO, current, Position::ZERO),
        };
        let author = Author { user: user.clone(), device, position, mutation: mutation.id.clone() };
        Writer { author, base, own_from }
    }
}

/// The context that is constant throughout one transaction.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub space: &'a SpaceId,
    pub host: &'a dyn Host,
    pub limits: &'a Limits,
    pub now: Timestamp,
    pub tag: Tag,
    /// See [`Head::unsequenced_through`].
    pub unsequenced_through: Sequence,
    pub vetoes: &'a HashMap<Author, Refusal>,
}

/// The accumulated results of one transaction's writes.
pub(crate) struct Batch<'a> {
    setting: Setting<'a>,
    known: &'a LoadedState,
    changes: ChangeSet,
    streams: BTreeMap<StreamId, StreamState>,
    records: BTreeMap<RecordKey, StoredRecord>,
    /// The index of each mutation's entry in `changes.log`.
    entries: HashMap<(StreamId, MutationId), usize>,
}

/// One mutation of a write, with its handles replaced by assigned ids.
struct Member<'a> {
    mutation: &'a Mutation,
    /// The handle that the mutation was sent with, if the server assigned the record's id.
    handle: Option<&'a RecordId>,
    content: [u8; 16],
}

impl<'a> Batch<'a> {
    pub fn new(setting: Setting<'a>, head: Head, known: &'a LoadedState) -> Self {
        let changes = ChangeSet { head, ..ChangeSet::default() };
        let (streams, records, entries) = Default::default();
        Self { setting, known, changes, streams, records, entries }
    }

    pub fn finish(mut self) -> ChangeSet {
        let head = &mut self.changes.head;
        head.lineage.record_commit(head.mark);
        let streams = self.streams.into_iter().collect();
        let is_new = |it: &StoredRecord| !self.known.records.contains_key(&it.key);
        let (mut records, old): (Vec<_>, Vec<_>) = self.records.into_values().partition(is_new);
        let new_records = records.len();
        records.extend(old);
        ChangeSet { streams, records, new_records, ..self.changes }
    }

    /// Evaluates one sender's writes in order, and returns a result for each that was tried. Stops
    /// after a write that gets no receipts, or a rejected create that a later write may refer to.
    pub fn decide(
        &mut self,
        sender: Sender,
        mut permissions: Option<Permissions>,
        writes: &[Write],
        rewritten: &[Rewritten],
    ) -> Vec<WriteResult> {
        if let Some(permissions) =
            permissions.as_mut().filter(|permissions| !permissions.found.is_empty())
        {
            self.records
                .values()
                .for_each(|it| permissions.note(&it.key, it.state.fields.as_ref()));
        }
        let mut answers = Vec::with_capacity(writes.len());
        let (mut mentions, mut shifted) = (None, false);
        for (index, (write, rewritten)) in writes.iter().zip(rewritten).enumerate() {
            let answer = self.answer(sender, &mut permissions, write, rewritten, shifted);
            shifted |=
                matches!(&answer, WriteResult::Decided(it) if it[0].position != write.position);
            let ends = match &answer {
                WriteResult::Decided(receipts)
                    if receipts.iter().any(|it| it.refusal.is_some()) =>
                {
                    let mentions = mentions.get_or_insert_with(|| names::last_mentions(writes));
                    let changes = write.mutations.iter().map(|mutation| &mutation.change);
                    let mut creates = changes.filter(|change| change.kind == Kind::Create);
                    creates.any(|create| mentions.get(create.key.id.as_str()) > Some(&index))
                }
                WriteResult::Decided(_) => false,
                _ => true,
            };
            answers.push(answer);
            if ends {
                break;
            }
        }
        answers
    }

    fn answer(
        &mut self,
        sender: Sender,
        permissions: &mut Option<Permissions>,
        write: &Write,
        rewritten: &Rewritten,
        shifted: bool,
    ) -> WriteResult {
        let members = write.mutations.iter().enumerate().map(|(index, sent)| {
            let (mutation, server_named) = rewritten.get(index).unwrap_or((sent, false));
            let handle = server_named.then_some(&sent.change.key.id);
            Member { mutation, handle, content: codec::content_digest(&sent.change) }
        });
        let members: Vec<_> = members.collect();
        if let Some(stream) = sender.stream()
            && let Some(answer) =
                self.repeated_or_misplaced(stream, write.position, &members, shifted)
        {
            return answer;
        }
        let judged = self.evaluate(sender, permissions, write.position, &members);
        permissions.iter_mut().for_each(Permissions::end_group);
        let outcomes = match judged {
            Ok(outcomes) => outcomes,
            Err(contested) => return WriteResult::PullRequired(contested),
        };
        let first = self.changes.log.len();
        for (index, (member, outcome)) in members.iter().zip(outcomes).enumerate() {
            let rest = members.len() - index - 1;
            if let Some((permissions, record)) = permissions.as_mut().zip(outcome.record()) {
                permissions.note(&record.key, record.state.fields.as_ref());
            }
            self.append(sender, write.position.plus(index), member, rest, outcome);
        }
        WriteResult::Decided(self.changes.log[first..].iter().map(StoredCommit::receipt).collect())
    }

    /// Returns the result for a write that is a duplicate or out of position, or `None` if the
    /// write should be evaluated.
    ///
    /// `shifted` means that an earlier write in the batch had a receipt from another position. A
    /// clone of the device is then using the stream, and only a `Gap` result lets the device detect
    /// that.
    fn repeated_or_misplaced(
        &self,
        stream: &StreamId,
        position: Position,
        members: &[Member],
        shifted: bool,
    ) -> Option<WriteResult> {
        let earlier = members.iter().map(|member| {
            let key = (stream.clone(), member.mutation.id.clone());
            let in_this_batch = self.entries.get(&key).map(|index| &self.changes.log[*index]);
            in_this_batch.or_else(|| self.known.entries.get(&key))
        });
        let earlier: Vec<_> = earlier.collect();
        if earlier.iter().any(Option::is_some) {
            let receipts = earlier.iter().zip(members).map(|(entry, member)| {
                entry.filter(|entry| entry.content == member.content).map(StoredCommit::receipt)
            });
            let receipts: Option<_> = receipts.collect();
            return Some(receipts.map_or(WriteResult::IdentityReused, WriteResult::Decided));
        }
        let state = self.stream(stream);
        let mut ids = HashSet::new();
        let pruned =
            WriteResult::ReceiptPruned { position: state.position, order: state.pruned_order };
        if members.len() > 1 && !members.iter().all(|member| ids.insert(&member.mutation.id)) {
            Some(WriteResult::IdentityReused)
        } else if (Position(1)..=state.pruned).contains(&position) {
            Some(pruned)
        } else if shifted || position != state.position.next() {
            Some(WriteResult::Gap { position: state.position })
        } else if (Order(1)..=state.pruned_order).contains(&members[0].mutation.order)
            || self.known.has_pruned_id(stream, &members[0].mutation.id)
        {
            // A clone of the device, or the device before it was restored, may have sent the write
            // under another position.
            Some(pruned)
        } else {
            None
        }
    }

    /// Returns an outcome for each member. The batch is not modified, so a group can still fail
    /// atomically.
    fn evaluate(
        &self,
        sender: Sender,
        permissions: &mut Option<Permissions>,
        position: Position,
        members: &[Member],
    ) -> Result<Vec<Outcome>, Contested> {
        let refuse_all = |refusal: Refusal| {
            Ok(members.iter().map(|_| Outcome::refused(refusal.clone())).collect())
        };
        if let Err(error) = self.setting.limits.check_group(members.len()) {
            return refuse_all(error.into());
        }
        let mut outcomes: Vec<Outcome> = Vec::with_capacity(members.len());
        let mut latest: HashMap<&RecordKey, usize> = HashMap::new();
        let is_in_group = members.len() > 1;
        let is_in_transition =
            is_in_group && members.iter().any(|member| self.increments_or_creates(member.mutation));
        for (index, Member { mutation, handle, .. }) in members.iter().enumerate() {
            let key = &mutation.change.key;
            let in_this_group = latest.get(key).and_then(|index| outcomes[*index].record());
            let record = in_this_group.or_else(|| self.record(key));
            let version = record.map_or(Version::ZERO, |record| record.state.version);
            let mut writer = sender.writer(mutation, position.plus(index), version);
            if let Some(record) = record {
                writer.base = writer.base.max(record.provenance.get_agreed_version(&writer));
            }
            let judge = MutationEvaluator {
                setting: self.setting,
                scopes: permissions.as_mut().map_or(TypeScopes::EVERYTHING, |permissions| {
                    permissions.get_scopes(&key.record_type)
                }),
                mutation,
                writer,
                sequence: self.changes.head.mark.sequence.plus(index + 1),
                handle: *handle,
                is_in_group,
                is_in_transition,
            };
            let cause = match (judge.decide(record), members.len()) {
                (Ok(outcome), 1) => return Ok(vec![outcome]),
                (Err(Stop::Refused(refusal)), 1) => return refuse_all(refusal),
                (Err(Stop::Pull(contested)), 1) => return Err(contested),
                (Ok(outcome), _) if matches!(outcome.status, Status::Applied | Status::Noop) => {
                    if let Some((permissions, record)) = permissions.as_mut().zip(outcome.record())
                    {
                        permissions.record_within_group(key, record.state.fields.as_ref());
                    }
                    if outcome.record().is_some()
                        && let Some(earlier) = latest.insert(key, index)
                    {
                        outcomes[earlier].strip_to_version();
                    }
                    outcomes.push(outcome);
                    continue;
                }
                (Err(Stop::Refused(refusal)), _) => refusal,
                _ => Refusal::new(
                    Reason::Conflict,
                    None,
                    "it conflicts with another edit; review the record, then requeue or dismiss the group",
                ),
            };
            return refuse_all(group_failure(index, key, cause));
        }
        Ok(outcomes)
    }

    /// Whether applying `mutation` a second time would have a second effect.
    fn increments_or_creates(&self, mutation: &Mutation) -> bool {
        let change = &mutation.change;
        let is_live =
            || self.record(&change.key).is_some_and(|record| record.state.fields.is_some());
        change.kind == Kind::Create
            || (change.kind == Kind::Upsert && !is_live())
            || !change.operations.values().all(Operation::replaces)
    }

    fn append(
        &mut self,
        sender: Sender,
        position: Position,
        member: &Member,
        group_rest: usize,
        outcome: Outcome,
    ) {
        let Setting { now, tag, .. } = self.setting;
        let key = member.mutation.change.key.clone();
        let undo = outcome.change.and_then(|(record, undo)| {
            self.records.insert(key.clone(), record);
            undo
        });
        let version = self.record(&key).map_or(Version::ZERO, |record| record.state.version);
        let sequence: Sequence = self.changes.head.mark.sequence.next();
        self.changes.head.mark = Mark { sequence, tag };
        self.changes.closed.extend(outcome.closed);
        if let Some(stream) = sender.stream() {
            let state = StreamState { position, last_push: now, ..self.stream(stream) };
            self.streams.insert(stream.clone(), state);
            self.entries
                .insert((stream.clone(), member.mutation.id.clone()), self.changes.log.len());
        }
        let author = sender.writer(member.mutation, position, version).author;
        self.changes.log.push(StoredCommit {
            header: CommitHeader { sequence, time: now, key, author },
            tag,
            content: member.content,
            order: member.mutation.order.min(MAX_ORDER),
            group_rest: group_rest as u64,
            version,
            status: outcome.status,
            server_named: member.handle.is_some() && outcome.refusal.is_none(),
            decisions: outcome.decisions,
            refusal: outcome.refusal,
            undo,
        });
    }

    fn record(&self, key: &RecordKey) -> Option<&StoredRecord> {
        self.records.get(key).or_else(|| self.known.records.get(key))
    }

    fn stream(&self, stream: &StreamId) -> StreamState {
        self.streams
            .get(stream)
            .or_else(|| self.known.streams.get(stream))
            .copied()
            .unwrap_or_default()
    }
}

/// Builds the rejection of a group whose member `index` failed. Every member stores a copy, so it
/// includes only the first problem of `cause`.
fn group_failure(index: usize, key: &RecordKey, cause: Refusal) -> Refusal {
    let problems = cause.problems.into_iter().take(1).map(|problem| Problem {
        message: format!("write {} of the group, on {key}: {}", index + 1, problem.message),
        ..problem
    });
    Refusal { reason: Reason::GroupFailed, problems: problems.collect() }
}
