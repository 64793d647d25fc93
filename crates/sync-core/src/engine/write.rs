//! The write path: processes pushes from devices and writes from the host.
//!
//! Devices retry, and several processes may share a store, yet each write must apply exactly once.
//! A transaction therefore locks the space, loads the streams, records and receipts that the batch
//! needs, evaluates the batch in memory, and commits one change set. A mutation's receipt is
//! committed atomically with its effects, so a retry is never applied a second time.

use std::collections::{BTreeSet, HashMap};
use std::sync::{MutexGuard, PoisonError};

use super::{Engine, EngineError, Result};
use crate::ledger::{Batch, LoadedState, Rewritten, Sender, Setting};
use crate::pages::{commits_to_check, is_of_this_history};
use crate::permissions::Permissions;
use crate::record::index;
use crate::store::{self, Access, ChangeSet, LoadRequest, Store, StoreError, Transaction};
use crate::{
    Author, Caller, Change, Kind, LimitError, Mark, Mutation, MutationId, Order, Position, Push,
    PushReply, Receipt, RecordId, Refusal, Sequence, SpaceId, Tag, UserId, Write, WriteResult,
    history,
};

/// The budget in bytes for a transaction's initial load. While it is exceeded, each push is halved,
/// down to one write. The writes left out get `WriteResult::NotTried`.
const LOAD_BUDGET: usize = 64 << 20;
/// The maximum size of `Engine::last_marks`. A full map is cleared, which only makes the engine
/// start a new run in each space.
const MAX_REMEMBERED_SPACES: usize = 100_000;

/// The writes of one sender in a transaction.
struct Part<'a> {
    sender: Sender<'a>,
    /// `None` for the host, and for a push that failed validation and so has no `writes`.
    permissions: Option<Permissions<'a>>,
    marks: &'a [Mark],
    writes: &'a [Write],
}

/// The outcome of a transaction.
struct Decided {
    /// The write results of each part, or `None` if the sender's history has diverged.
    answers: Vec<Option<Vec<WriteResult>>>,
    /// The space's mark after the transaction.
    mark: Mark,
}

impl<S: Store> Engine<S> {
    /// Processes a device's writes in order, each exactly once. A rejected write is reported in the
    /// response, not as an error.
    pub async fn push(&self, caller: &Caller, push: &Push) -> Result<PushReply> {
        only(self.push_together(&push.space, &[(caller, push)]).await?)
    }

    /// Processes several pushes to `space` in one transaction, and returns a result for each, in
    /// order. An invalid push does not affect the others, but a store error fails the whole call.
    pub async fn push_together(
        &self,
        space: &SpaceId,
        pushes: &[(&Caller, &Push)],
    ) -> store::Result<Vec<Result<PushReply>>> {
        let tx = self.store.begin(space, Access::Write).await?;
        let before = tx.head().mark;
        let (replies, mark) = self.decide_pushes(tx, pushes).await?;
        if mark != before {
            self.announce(space, mark.sequence);
        }
        Ok(replies)
    }

    /// Applies `changes` as the host, attributed to `user`, and returns a receipt for each. Several
    /// changes form an atomic group. A rejection is reported in the receipts, not as an error.
    ///
    /// A host write has no base version, so it overwrites the current values without a conflict. It
    /// also has no stream, so it is not deduplicated: calling this twice writes twice.
    pub async fn write(
        &self,
        space: &SpaceId,
        user: &UserId,
        changes: Vec<Change>,
    ) -> Result<Vec<Receipt>> {
        let tx = self.store.begin(space, Access::Write).await?;
        let receipts = self.decide_host_write(tx, user, changes).await?;
        receipts.last().inspect(|last| self.announce(space, last.sequence));
        Ok(receipts)
    }
}

fn only(mut replies: Vec<Result<PushReply>>) -> Result<PushReply> {
    replies.pop().expect("each push has a reply")
}

impl<S> Engine<S> {
    /// Like [`push`](Self::push), but in the host's transaction `tx`, which must be for the space
    /// of `push`. After committing that transaction, call [`announce`](Self::announce) with the
    /// sequence of the response's mark.
    pub async fn push_in(
        &self,
        tx: impl Transaction,
        caller: &Caller,
        push: &Push,
    ) -> Result<PushReply> {
        only(self.decide_pushes(tx, &[(caller, push)]).await?.0)
    }

    /// Like [`write`](Self::write), but in the host's transaction `tx`. After committing that
    /// transaction, call [`announce`](Self::announce) with the sequence of the last receipt.
    ///
    /// A rejected write returns [`EngineError::Rejected`], so that the host also rolls back the
    /// changes to its own tables.
    pub async fn write_in(
        &self,
        tx: impl Transaction,
        user: &UserId,
        changes: Vec<Change>,
    ) -> Result<Vec<Receipt>> {
        let receipts = self.decide_host_write(tx, user, changes).await?;
        match receipts.iter().find_map(|receipt| receipt.refusal.clone()) {
            Some(refusal) => Err(EngineError::Rejected(refusal)),
            None => Ok(receipts),
        }
    }

    async fn decide_host_write(
        &self,
        tx: impl Transaction,
        user: &UserId,
        changes: Vec<Change>,
    ) -> Result<Vec<Receipt>> {
        let id = || MutationId::from_uuid(self.environment.uuid());
        let mutations = changes.into_iter().map(|change| Mutation::new(id(), change)).collect();
        let writes = [Write { position: Position::ZERO, mutations }];
        self.check(&writes)?;
        let part =
            Part { sender: Sender::Host(user), permissions: None, marks: &[], writes: &writes };
        match self.transact(tx, vec![part]).await?.answers.into_iter().flatten().flatten().next() {
            Some(WriteResult::Decided(receipts)) => Ok(receipts),
            _ => unreachable!("only a stream or a base leaves a write undecided"),
        }
    }

    async fn decide_pushes(
        &self,
        mut tx: impl Transaction,
        pushes: &[(&Caller, &Push)],
    ) -> store::Result<(Vec<Result<PushReply>>, Mark)> {
        let mut checks = Vec::new();
        for (caller, push) in pushes {
            match self.validate_push(&mut tx, caller, push).await {
                Err(EngineError::Store(error)) => return Err(error),
                check => checks.push(check),
            }
        }
        let parts = pushes.iter().zip(&checks).map(|((caller, push), check)| Part {
            sender: Sender::Device { caller, own_from: push.own_from },
            permissions: check.as_ref().ok().cloned(),
            marks: if check.is_ok() { &push.marks } else { &[] },
            writes: if check.is_ok() { &push.writes } else { &[] },
        });
        let parts = parts.collect();
        let Decided { answers, mark } = self.transact(tx, parts).await?;
        let replies =
            pushes.iter().zip(checks).zip(answers).map(|(((_, push), check), answers)| {
                check?;
                let mut answers = answers.ok_or(EngineError::HistoryDiverged)?;
                answers.resize(push.writes.len(), WriteResult::NotTried);
                Ok(PushReply { mark, answers })
            });
        Ok((replies.collect(), mark))
    }

    /// Validates `push`, and runs the lookups of the access rules that apply to it.
    async fn validate_push<'a>(
        &'a self,
        tx: &mut impl Transaction,
        caller: &'a Caller,
        push: &Push,
    ) -> Result<Permissions<'a>> {
        if push.space != *tx.space() {
            return Err(EngineError::WrongSpace);
        }
        self.validate_mutation(push.schema, &push.marks)?;
        self.check(&push.writes)?;
        let mutations = || push.writes.iter().flat_map(|write| &write.mutations);
        // `Host::upgrade` may change the record type of a mutation with an older schema version, so
        // such a mutation needs the lookups of all types.
        let needed = |of: &_| {
            mutations().any(|it| it.change.key.record_type == *of || it.schema < self.schema)
        };
        let mut permissions = Permissions::new(caller, &self.rules);
        let lookups = permissions.lookups(needed, true);
        permissions.found = self.look_up(tx, caller, lookups).await?;
        Ok(permissions)
    }

    fn check(&self, writes: &[Write]) -> Result<()> {
        if writes.iter().any(|write| write.mutations.is_empty()) {
            return Err(EngineError::EmptyWrite);
        }
        let mutations = writes.iter().map(|write| write.mutations.len()).sum();
        Ok(LimitError::check("mutations in a push", mutations, self.limits.push_mutations)?)
    }

    async fn transact(
        &self,
        mut tx: impl Transaction,
        mut parts: Vec<Part<'_>>,
    ) -> store::Result<Decided> {
        let (space, mut head) = (&tx.space().clone(), tx.head().clone());
        self.record_listed_indexes(space, &mut head);
        let last_own_mark = self.lock_last_marks().get(space).copied();
        let marks = parts.iter().flat_map(|part| part.marks).copied().chain(last_own_mark);
        let commits = commits_to_check(&head, marks);
        let loaded = loop {
            let budget = parts.iter().any(|part| part.writes.len() > 1).then_some(LOAD_BUDGET);
            let loaded = tx
                .load(&LoadRequest { commits: commits.clone(), budget, ..wanted(&parts) })
                .await?;
            if !loaded.over_budget {
                break loaded;
            }
            for Part { writes, .. } in &mut parts {
                *writes = &writes[..writes.len().div_ceil(2)];
            }
        };
        let tags = loaded.entries.iter().map(|entry| (entry.header.sequence, entry.tag)).collect();
        let mut known = LoadedState::default();
        known.add(loaded);

        let rewritten: Vec<_> =
            parts.iter().map(|part| self.rewrite(space, part, &known)).collect();
        let records: BTreeSet<_> = rewritten.iter().flatten().flat_map(Rewritten::keys).collect();
        let lacks_order = |write: &Write| write.mutations[0].order == Order::ZERO;
        let pruned_ids: BTreeSet<_> = parts
            .iter()
            .filter(|part| part.writes.iter().any(lacks_order))
            .filter_map(|part| part.sender.stream())
            .filter(|stream| known.has_pruned_receipts(stream))
            .collect();
        if !records.is_empty() || !pruned_ids.is_empty() {
            let (records, pruned_ids) =
                (records.into_iter().collect(), pruned_ids.into_iter().cloned().collect());
            known.add(
                tx.load(&LoadRequest { records, pruned_ids, ..LoadRequest::default() }).await?,
            );
        }

        let (host, limits, now) = (&*self.host, &self.limits, self.environment.now());
        let random = self.environment.random();
        let bits = u32::from_le_bytes(crate::digest(&random.to_le_bytes()));
        // If this engine's last commit is not in the history, the store may have been restored from
        // a backup, so start a new run.
        let continued = last_own_mark.filter(|mark| is_of_this_history(&head, &tags, *mark));
        let tag = Tag::of_run(continued.map_or(bits, |mark| mark.tag.run()), bits);
        if head.mark.sequence == Sequence::ZERO {
            head.secret = random;
        }
        let mut vetoes = HashMap::new();
        loop {
            let unsequenced_through = head.unsequenced_through;
            let setting =
                Setting { space, host, limits, now, tag, unsequenced_through, vetoes: &vetoes };
            let mut batch = Batch::new(setting, head.clone(), &known);
            let answers = parts.iter().zip(&rewritten).map(|(part, rewritten)| {
                let same_history =
                    part.marks.iter().all(|mark| is_of_this_history(&head, &tags, *mark));
                same_history.then(|| {
                    batch.decide(part.sender, part.permissions.clone(), part.writes, rewritten)
                })
            });
            let answers = answers.collect();
            let mut changes = batch.finish();
            let decided = Decided { answers, mark: changes.head.mark };
            if changes.log.is_empty() {
                return Ok(decided);
            }
            if let Some((author, refusal)) = review(&mut tx, &changes).await? {
                vetoes.insert(author, refusal);
                continue;
            }
            index::update_entries(&mut changes, &known.records);
            self.remember_last_mark(space, decided.mark);
            return tx.commit(changes).await.map(|()| decided);
        }
    }

    fn lock_last_marks(&self) -> MutexGuard<'_, HashMap<SpaceId, Mark>> {
        self.last_marks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records `mark` as this engine's last commit in `space`. Call it before committing, because a
    /// commit can succeed even if the engine never receives the acknowledgement.
    fn remember_last_mark(&self, space: &SpaceId, mark: Mark) {
        let mut last_marks = self.lock_last_marks();
        if last_marks.len() >= MAX_REMEMBERED_SPACES && !last_marks.contains_key(space) {
            last_marks.clear();
        }
        last_marks.insert(space.clone(), mark);
    }

    /// Upgrades each write to the current schema version, and replaces its handles with record ids.
    /// A retry of a write that already has a receipt is left unchanged.
    fn rewrite(&self, space: &SpaceId, part: &Part, known: &LoadedState) -> Vec<Rewritten> {
        let rewrite = |write: &Write| {
            let Some(stream) = part.sender.stream() else { return self.name(space, write, None) };
            if known.has_receipt(stream, &write.mutations[0]) {
                return Rewritten::default();
            }
            // A withdrawal repeats stored operations, which have already been upgraded.
            let is_outdated = |mutation: &Mutation| {
                mutation.schema < self.schema && !matches!(mutation.change.kind, Kind::Withdraw(_))
            };
            let mut upgraded =
                write.mutations.iter().any(is_outdated).then(|| write.mutations.clone());
            for mutation in upgraded.iter_mut().flatten().filter(|mutation| is_outdated(mutation)) {
                self.host.upgrade(mutation.schema, &mut mutation.change);
            }
            self.name(space, write, upgraded)
        };
        part.writes.iter().map(rewrite).collect()
    }

    fn name(&self, space: &SpaceId, write: &Write, upgraded: Option<Vec<Mutation>>) -> Rewritten {
        Rewritten::new(write, upgraded, |record_type| {
            self.host
                .name(space, record_type)
                .unwrap_or_else(|| RecordId::from_uuid(self.environment.uuid()))
        })
    }
}

/// Passes the commits that change records to `Transaction::review`. If the host vetoes one, returns
/// its author and the rejection.
async fn review(
    tx: &mut impl Transaction,
    changes: &ChangeSet,
) -> store::Result<Option<(Author, Refusal)>> {
    if !tx.reviews() || changes.log.iter().all(|entry| entry.undo.is_none()) {
        return Ok(None);
    }
    let states = changes.records.iter().map(|record| (record.key.clone(), record.state.clone()));
    let changing: Vec<_> =
        changes.log.iter().filter(|entry| entry.undo.is_some()).cloned().collect();
    let commits = history::commits(&changing, states.collect());
    let Some(veto) = tx.review(&commits).await? else { return Ok(None) };
    let vetoed = commits.into_iter().find(|commit| commit.receipt.sequence == veto.sequence);
    let vetoed = vetoed.ok_or_else(|| {
        StoreError::Failed("the host vetoed a commit that it was not shown".into())
    })?;
    Ok(Some((vetoed.author, veto.refusal)))
}

fn wanted(parts: &[Part]) -> LoadRequest {
    let (mut streams, mut records, mut receipts) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for part in parts {
        streams.extend(part.sender.stream());
        for mutation in part.writes.iter().flat_map(|write| &write.mutations) {
            records.insert(&mutation.change.key);
            receipts.extend(part.sender.stream().map(|stream| (stream, &mutation.id)));
        }
    }
    LoadRequest {
        streams: streams.into_iter().cloned().collect(),
        records: records.into_iter().cloned().collect(),
        receipts: receipts.into_iter().map(|(stream, id)| (stream.clone(), id.clone())).collect(),
        ..LoadRequest::default()
    }
}
