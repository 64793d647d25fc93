//! The model, which checks invariants using only the users' actions and observations and the server's log.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};
use sync_core::{
    Change, Commit, DeviceId, Kind, MutationId, Operation, RecordKey, RecordState, Sequence,
    SpaceId, StoredCandidate, Value, Version,
};

use super::Result;
use super::accounting::Accounts;

#[derive(Default)]
pub struct Model {
    pub accounts: Accounts,
    /// Each space's complete log, including pruned commits, with each change as it was sent.
    logs: BTreeMap<SpaceId, Vec<(Commit, Option<Change>)>>,
    /// The commits that were lost to server restores.
    taken: Vec<(Commit, Option<Change>)>,
    /// Every pair of a handle and a name that was assigned to it.
    names: HashSet<(String, String)>,
    /// The records of requeued writes, which may conflict with their own device's later ones.
    pub requeued_keys: HashSet<RecordKey>,
    pub has_rules: bool,
    /// Whether a device was ever restored or cloned from a copy of its file.
    pub has_twins: bool,
    pub was_restored: bool,
    /// Whether a duplicate push was in flight across a restore, and so may take the position of a lost write.
    pub has_stale_pushes: bool,
    /// Whether a device may have abandoned a write without a receipt. It then trusts no earlier write.
    pub has_doubts: bool,
}

fn json_of(value: &Value) -> Json {
    value.decode().unwrap_or_default()
}

pub fn decode_fields(state: &RecordState) -> Json {
    state.fields.as_ref().and_then(|fields| fields.decode().ok()).unwrap_or_default()
}

fn is_merged_from(merged: &Json, side: &str, value: &Json) -> bool {
    merged.is_object() && (merged[side] == *value || is_merged_from(&merged["mine"], side, value))
}

impl Model {
    /// Whether no device file was copied and the server was never restored. Otherwise a user can
    /// requeue or write back a change that was already delivered.
    pub fn has_no_copies(&self) -> bool {
        !self.has_twins && !self.was_restored
    }

    fn log(&self, space: &SpaceId) -> impl DoubleEndedIterator<Item = &Commit> {
        self.logs.get(space).into_iter().flatten().map(|it| &it.0)
    }

    pub fn end(&self, space: &SpaceId) -> Sequence {
        Sequence(self.log(space).count() as u64)
    }

    pub fn go_back(&mut self, space: &SpaceId, end: Sequence) {
        self.taken.extend(self.logs.entry(space.clone()).or_default().drain(end.0 as usize..));
        self.was_restored = true;
        self.accounts.record_restore();
    }

    pub fn took_effect(&self, id: &MutationId) -> bool {
        let mut commits = self.logs.values().flatten();
        commits.any(|(it, _)| it.author.mutation == *id && it.receipt.refusal.is_none())
    }

    /// Whether the log contains every operation of `asked`, or did until a restore.
    pub fn has_delivered(&self, id: &MutationId, asked: &Change) -> bool {
        let has_all = |sent: &Change| {
            asked.operations.iter().all(|(field, asked)| {
                match (asked, sent.operations.get(field)) {
                    (Operation::Set(asked), Some(Operation::Set(sent))) => {
                        self.stands_for(&json_of(sent), &json_of(asked))
                    }
                    (asked, sent) => Some(asked) == sent,
                }
            })
        };
        self.logs.values().flatten().chain(&self.taken).any(|(commit, sent)| {
            commit.author.mutation == *id
                && commit.receipt.refusal.is_none()
                && sent.as_ref().is_some_and(|sent| sent.kind == asked.kind && has_all(sent))
        })
    }

    fn stands_for(&self, value: &Json, asked: &Json) -> bool {
        let pair = asked.as_str().zip(value.as_str());
        value == asked
            || is_merged_from(value, "mine", asked)
            || pair.is_some_and(|(handle, name)| self.names.contains(&(handle.into(), name.into())))
    }

    pub fn name_of(&self, handle: &str) -> Option<&str> {
        self.names.iter().filter(|it| it.0 == handle).map(|it| it.1.as_str()).min()
    }

    /// Checks and records a commit. `sent` is `None` for a commit by the host.
    pub fn add(&mut self, space: &SpaceId, commit: Commit, sent: Option<Change>) -> Result {
        sent.iter()
            .try_for_each(|sent| self.judge(space, &commit, sent))
            .and_then(|()| self.accounts.add_commit(&commit, sent.as_ref()))
            .map_err(|cause| format!("commit {} {cause}", commit.receipt.sequence))?;
        self.logs.entry(space.clone()).or_default().push((commit, sent));
        Ok(())
    }

    pub fn record_name(&mut self, handle: &str, name: &str) {
        self.names.insert((handle.into(), name.into()));
    }

    fn judge(&self, space: &SpaceId, commit: &Commit, sent: &Change) -> Result {
        let Commit { author, receipt, before, after, .. } = commit;
        if receipt.refusal.is_some() {
            ensure!(before == after, "was refused, and changed its record");
            return Ok(());
        }
        ensure!(!self.took_effect(&author.mutation), "applies a write for the second time");
        if matches!(sent.kind, Kind::Withdraw(_)) {
            return Ok(());
        }
        ensure!(
            self.accounts.intents.contains_key(&author.mutation),
            "is of a write that nobody made"
        );
        let fields = decode_fields(after);
        ensure!(!fields.to_string().contains("$handle"), "stores a handle");
        let is_alone = self.has_no_copies()
            && !self.has_doubts
            && !self.requeued_keys.contains(&commit.key)
            && self
                .log(space)
                .all(|earlier| earlier.key != commit.key || earlier.author.device == author.device);
        ensure!(after.candidates.is_empty() || !is_alone, "makes a device conflict with itself");
        Ok(())
    }

    /// Whether a field had `value` before a mutation changed it, and has not had it since.
    pub fn was_replaced_by(
        &self,
        space: &SpaceId,
        id: &MutationId,
        field: &str,
        value: &Json,
    ) -> bool {
        let mut since = self.log(space).skip_while(|it| it.author.mutation != *id).peekable();
        let Some(own) = since.peek().copied().filter(|_| !value.is_null()) else { return false };
        let has = |state| decode_fields(state)[field] == *value;
        let is_candidate = own
            .after
            .candidates
            .iter()
            .any(|it| it.value.as_ref().map(json_of).as_ref() == Some(value));
        has(&own.before) && !is_candidate && since.all(|it| it.key != own.key || !has(&it.after))
    }

    fn states(&self, space: &SpaceId) -> BTreeMap<&RecordKey, &RecordState> {
        self.log(space).filter(|it| it.before != it.after).map(|it| (&it.key, &it.after)).collect()
    }

    pub fn list_final_states(&self) -> Vec<&RecordState> {
        self.logs.keys().flat_map(|space| self.states(space).into_values()).collect()
    }

    /// Whether `device` has an unapplied candidate on a record that its user may not read.
    pub fn has_unreadable_candidate(&self, space: &SpaceId, device: &DeviceId) -> bool {
        self.states(space).into_iter().any(|(key, state)| {
            let was_applied = |candidate: &StoredCandidate| {
                let value = candidate.value.as_ref().map(json_of).unwrap_or_default();
                let mut commits = self.log(space).filter(|commit| commit.key == *key);
                commits
                    .any(|commit| decode_fields(&commit.after)[candidate.field.as_str()] == value)
            };
            state.candidates.iter().any(|candidate| {
                candidate.author.device.as_ref() == Some(device)
                    && !self.may_read(
                        space,
                        candidate.author.user.as_str(),
                        key,
                        &decode_fields(state),
                    )
                    && !was_applied(candidate)
            })
        })
    }

    pub fn may_read(&self, space: &SpaceId, user: &str, key: &RecordKey, fields: &Json) -> bool {
        let membership = json!({"user": user, "project": fields["project"]});
        let is_member = || self.states(space).values().any(|it| decode_fields(it) == membership);
        !self.has_rules
            || (key.record_type.as_str() != "member"
                && (fields["project"].is_null() || is_member()))
    }

    /// Returns a record's fields at `version`, or null if it had none.
    pub fn fields_at(&self, space: &SpaceId, key: &RecordKey, version: Version) -> Json {
        let commit = self.log(space).find(|it| it.key == *key && it.after.version == version);
        commit.map(|it| decode_fields(&it.after)).unwrap_or_default()
    }

    /// The version of a record's first delete after `version`.
    pub fn delete_after(
        &self,
        space: &SpaceId,
        key: &RecordKey,
        version: Version,
    ) -> Option<Version> {
        let states = self.log(space).filter(|it| it.key == *key).map(|it| &it.after);
        states.filter(|it| it.fields.is_none()).map(|it| it.version).find(|it| *it > version)
    }

    /// Returns each record that `user` may read, with bounds on the number of candidates visible to them.
    pub fn list_readable(
        &self,
        space: &SpaceId,
        user: &str,
    ) -> BTreeMap<RecordKey, (Json, RangeInclusive<usize>)> {
        let read = |(key, state): (&RecordKey, &RecordState)| {
            let fields = Some(decode_fields(state)).filter(|fields| !fields.is_null())?;
            let is_own = |candidate: &StoredCandidate| candidate.author.user.as_str() == user;
            let is_readable_if_chosen = |candidate: &StoredCandidate| {
                let own = candidate.to_operation();
                let mut operations =
                    [(&candidate.field, &own)].into_iter().chain(candidate.held_back());
                match operations.find(|(field, _)| field.as_str() == "project") {
                    Some((_, Operation::Set(project))) => {
                        self.may_read(space, user, key, &json!({"project": project}))
                    }
                    _ => true,
                }
            };
            let was_always_readable = self.log(space).all(|commit| {
                commit.key != *key || self.may_read(space, user, key, &decode_fields(&commit.after))
            });
            let count = |is_shown: &dyn Fn(&StoredCandidate) -> bool| {
                state.candidates.iter().filter(|candidate| is_shown(candidate)).count()
            };
            let minimum =
                count(&|candidate| was_always_readable && is_readable_if_chosen(candidate));
            let maximum = count(&|candidate| is_own(candidate) || is_readable_if_chosen(candidate));
            self.may_read(space, user, key, &fields)
                .then(|| (key.clone(), (fields, minimum..=maximum)))
        };
        self.states(space).into_iter().filter_map(read).collect()
    }
}
