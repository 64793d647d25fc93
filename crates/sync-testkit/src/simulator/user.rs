//! The actions of a simulated user.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value as Json, json};
use sync_core::{Kind, Mutation, Reason, RecordKey, SpaceId};
use sync_device::{Edit, Error, OnConflict, OnHeldBack, OutboxError, Pick, Twice, Write, WriteId};
use sync_outbox::{Cause, Entry, Outbox, SqliteStore};

use super::accounting::{Intent, Item, Items, Seen, list_change_items, list_unmerged_items};
use super::app::{IDS, PROJECTS};
use super::device::{Memory, Owed, SimulatedDevice};
use super::events::UserAction;
use super::model::Model;
use super::{Result, Run};

/// A value and an increment that have not yet been written in this run.
pub struct Fresh {
    pub value: u64,
    pub increment: i64,
}

impl SimulatedDevice {
    pub fn write(
        &mut self,
        (space, action): (&SpaceId, UserAction),
        fresh: &Fresh,
        random: &mut Rng,
        (model, run): (&mut Model, &mut Run),
    ) -> Result {
        self.look(space, model)?;
        let mut intent = Intent { seen: self.memory.saw.clone(), overwrites: false };
        let write = match self.queue(space, action, fresh, random, &mut intent) {
            Ok(Some(write)) => write,
            Ok(None) | Err(Error::Exists(_) | Error::Outbox(OutboxError::UnknownHandle(_))) => {
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        };
        run.count(action);
        let (value, increment) = (fresh.value as i64, Item::Increment(fresh.increment));
        let [first, second] = [value, value + 1000].map(Item::Value);
        self.memory.written.extend(match action {
            UserAction::Delete
            | UserAction::DeleteOverwriting
            | UserAction::Unset
            | UserAction::MoveToAProject
            | UserAction::Resolve => vec![],
            UserAction::ReferToAHandle if self.list_entry_items(write.write_id())?.is_empty() => {
                vec![]
            }
            UserAction::Increment => vec![increment],
            UserAction::SetAndIncrement => vec![first, second, increment],
            UserAction::FieldByField => vec![first, second],
            UserAction::Group => vec![first, increment],
            _ => vec![first],
        });
        let written_count = self.memory.written.len();
        self.declare(write.write_id(), (intent, written_count), model, run)
    }

    fn queue(
        &mut self,
        space_id: &SpaceId,
        action: UserAction,
        &Fresh { value, increment }: &Fresh,
        random: &mut Rng,
        intent: &mut Intent,
    ) -> sync_device::Result<Option<Write>> {
        let (space, id) = (self.device.space(space_id)?, IDS[random.usize(..5).saturating_sub(2)]);
        let (name, other) = if random.bool() { ("a", "b") } else { ("b", "a") };
        let (fields, set) = (json!({name: value}), || Edit::new().set(name, value));
        let update = |edit| space.update("t", id, edit);
        let write = match action {
            UserAction::Create => space.create_as("t", id, &fields),
            UserAction::Update => update(set()),
            UserAction::Upsert => space.upsert("t", id, &fields),
            UserAction::Delete => {
                // Deleting a record that the user cannot see counts as a request to overwrite it.
                let key = RecordKey::new("t", id)?;
                let mut is_deleted_already = false;
                for owed in self.memory.owed.values().filter(|owed| owed.space == *space_id) {
                    is_deleted_already |= (&owed.change.kind, &owed.change.key)
                        == (&Kind::Delete, &key)
                        && self.device.outcome(owed.write)?.is_none();
                }
                intent.overwrites = !is_deleted_already && space.get::<Json>("t", id)?.is_none();
                space.delete("t", id)
            }
            UserAction::DeleteOverwriting => {
                intent.overwrites = true;
                space.delete_overwriting("t", id)
            }
            UserAction::Unset => update(Edit::new().unset(name)),
            UserAction::Increment => update(Edit::new().increment("n", increment)),
            UserAction::SetAndIncrement => {
                update(set().set(other, value + 1000).increment("n", increment))
            }
            UserAction::FieldByField => update(set().set(other, value + 1000).field_by_field()),
            UserAction::AskToMerge => update(set().on_conflict(OnConflict::Pull)),
            UserAction::UnderAPolicy => update(
                Edit::new().set(["client_wins", "server_wins", "reject"][random.usize(..3)], value),
            ),
            UserAction::MoveToAProject => {
                update(match random.choice(PROJECTS).filter(|_| random.u8(..4) > 0) {
                    Some(project) => Edit::new().set("project", project),
                    None => Edit::new().unset("project"),
                })
            }
            UserAction::Group => space.transaction(|tx| {
                tx.upsert("t", id, &fields)?;
                tx.update("t", "x", Edit::new().increment("n", increment)).map(drop)
            }),
            UserAction::Assertion => {
                intent.overwrites = true;
                let kind = ["at", "mark"][random.usize(..3) / 2];
                space.assert("t", id, kind, &json!({kind: value}))
            }
            UserAction::Form => {
                let Some((form, seen)) = self.form.as_mut().filter(|_| random.u8(..4) > 0) else {
                    self.form = space.edit("t", id)?.map(|form| (form, intent.seen.clone()));
                    return Ok(None);
                };
                form[name] = value.into();
                intent.seen = seen.clone();
                return form.save();
            }
            UserAction::Resolve => {
                let Some(conflict) = random.choice(space.conflicts()?) else { return Ok(None) };
                let chosen = &conflict.candidates[random.usize(..conflict.candidates.len())];
                space.resolve(&conflict, Pick::Candidate(chosen.id))
            }
            UserAction::ResolveToAValue => {
                let mut conflicts = space.conflicts()?;
                conflicts.retain(|conflict| ["a", "b"].contains(&conflict.field.as_str()));
                let Some(conflict) = random.choice(conflicts) else { return Ok(None) };
                let choices = [OnHeldBack::default(), OnHeldBack::Apply, OnHeldBack::Discard];
                let on_held_back = choices[random.usize(..4).saturating_sub(1)];
                space.resolve_with(&conflict, Pick::Value(Some(value.into())), on_held_back)
            }
            UserAction::ServerNamed | UserAction::ServerNamedGroup => {
                let handle = space.new_handle();
                let write = space.transaction(|tx| {
                    tx.create_as("named", &handle, &fields)?;
                    if action == UserAction::ServerNamedGroup {
                        tx.upsert("t", id, &json!({"refers": handle}))?;
                    }
                    sync_device::Result::<()>::Ok(())
                });
                self.memory.handles.extend(write.is_ok().then(|| (space_id.clone(), handle)));
                write
            }
            UserAction::ReferToAHandle => match self.memory.handles.last() {
                Some((of, handle)) if of == space_id && random.bool() => {
                    space.update("named", handle, set())
                }
                Some((_, handle)) => space.create("named", &json!({"refers": handle})),
                None => return Ok(None),
            },
        };
        write.map(Some)
    }

    fn entry(&self, write: WriteId) -> Result<Option<Entry>> {
        Ok(Outbox::new(SqliteStore::new(&self.file), Arc::default()).entry(write)?)
    }

    fn list_entry_items(&self, write: WriteId) -> Result<Items> {
        let mutations = self.entry(write)?.into_iter().flat_map(|entry| entry.mutations);
        Ok(mutations
            .flat_map(|mutation| Vec::from_iter(list_change_items(&mutation.change)))
            .collect())
    }

    /// Returns the user's intent in requeueing `entry`, and how many items they had written when
    /// they first made it.
    ///
    /// The intent does not count the user's later writes as seen. It counts other newer values as
    /// seen only if the user was notified of a conflict.
    fn get_requeue_intent(&self, entry: &Entry, model: &Model) -> (Intent, usize) {
        let (Memory { saw, written, repeated, written_counts, .. }, id) =
            (&self.memory, &entry.mutations[0].id);
        let cause = entry.undelivered().map(|why| &why.cause);
        let is_conflict = matches!(cause, Some(Cause::Refused(refusal)) if refusal.cause() == Some(Reason::Conflict));
        let changes = entry.mutations.iter().map(|mutation| &mutation.change);
        let items = Items::from_iter(changes.clone().flat_map(list_change_items));
        let written_count = written_counts.get(id).copied().unwrap_or_else(|| {
            written.iter().rposition(|item| items.contains(item)).map_or(0, |index| index + 1)
        });
        let later = &written[written_count..];
        let seen_values = saw.values.iter().copied().filter(|item| !later.contains(item));
        let mut intent = model.accounts.intents.get(id).cloned().unwrap_or_else(|| {
            // The device generated this write from data lost in a restore or from a withdrawn candidate.
            let values = match cause {
                Some(Cause::ServerRestored) => model.accounts.stored_before_restore.clone(),
                _ => seen_values.clone().collect(),
            };
            Intent { seen: Seen { values, ..saw.clone() }, overwrites: false }
        });
        intent.seen.values.extend(repeated);
        if is_conflict {
            intent.seen.values.extend(seen_values);
            intent.seen.held_back.extend(&saw.held_back);
        }
        // Requeueing a delete also deletes the user's own writes to the record.
        if changes.into_iter().any(|change| change.kind == Kind::Delete) {
            intent.seen.values.extend(written);
        }
        (intent, written_count)
    }

    /// Registers with the model a write that was just queued or that replaced an earlier one.
    fn declare(
        &mut self,
        write: WriteId,
        (mut intent, written_count): (Intent, usize),
        model: &mut Model,
        run: &mut Run,
    ) -> Result {
        let entry = self.entry(write)?.ok_or("a write that has returned is not in the outbox")?;
        // An assertion replaces the earlier write, and saving a form extends it.
        for (_, earlier) in self.memory.owed.extract_if(.., |_, it| it.write == write) {
            let now = &entry.mutations[0].change;
            let kept = earlier.change.operations.keys().all(|it| now.operations.contains_key(it));
            ensure!(kept && now.key == earlier.change.key, "write {write} has lost a field");
            let remaining = Items::from_iter(list_change_items(now));
            let items = list_change_items(&earlier.change);
            model.accounts.replaced.extend(items.filter(|item| !remaining.contains(item)));
        }
        for Mutation { id, change, base, .. } in entry.mutations {
            run.tell(format_args!(
                "{} queues {write} in {}: {} on {base}",
                self.name,
                entry.space,
                json!(change)
            ));
            model.accounts.intents.insert(id.clone(), intent.clone());
            self.memory.written_counts.insert(id.clone(), written_count);
            for item in list_change_items(&change) {
                model.accounts.carriers.insert(item, id.clone());
                let form = self.form.as_mut().map(|form| &mut form.1);
                let all = [Some(&mut self.memory.saw), Some(&mut intent.seen), form];
                all.into_iter().flatten().for_each(|seen| _ = seen.values.insert(item));
            }
            if change.kind == Kind::Delete {
                self.memory.deleted.insert((entry.space.clone(), change.key.clone()));
            }
            self.memory.owed.insert(id, Owed { write, space: entry.space.clone(), change });
        }
        self.syncer.wake();
        self.look(&entry.space, model)
    }

    /// Requeues or dismisses the oldest undelivered write. Returns whether there was one.
    pub fn attend(&mut self, requeue: bool, model: &mut Model, run: &mut Run) -> Result<bool> {
        let Some(entry) = self.device.undelivered(WriteId::default(), 1)?.pop() else {
            return Ok(false);
        };
        let why = entry.undelivered().ok_or("a pending write is listed as undelivered")?;
        let what = format!("{}'s write {}", self.name, entry.write);
        run.note(format_args!("undelivered: {}", why.cause.code()), &what);
        // A copy of this file, or a duplicate request after a restore, may have received a
        // different response.
        let is_withdrawn = !model.accounts.intents.contains_key(&entry.mutations[0].id);
        let landed = !is_withdrawn && entry.mutations.iter().any(|it| model.took_effect(&it.id));
        ensure!(
            !landed || why.may_have_landed || !model.has_no_copies(),
            "{what} landed, and is said not to have"
        );
        self.look(&entry.space, model)?;
        let handle = entry.keys().map(|key| &key.id).find(|id| id.is_handle());
        let name = handle
            .and_then(|it| model.name_of(it.as_str()))
            .filter(|_| landed && why.may_have_landed);
        let requeued = match (handle.zip(name), requeue) {
            (Some((handle, name)), true) if entry.mutations[0].change.kind == Kind::Create => {
                run.tell(format_args!("{} finds {handle} as {name}", self.name));
                self.device.found(handle, name).map(|()| None)
            }
            (_, true) => self.device.requeue(entry.write, Twice::Never).map(Some),
            (_, false) => self.device.dismiss(entry.write).map(|()| None),
        };
        let requeued = match requeued {
            Err(Error::Outbox(
                OutboxError::MayHaveLanded(_)
                | OutboxError::Superseded(_)
                | OutboxError::UnknownHandle(_),
            )) => self.device.dismiss(entry.write).map(|()| None),
            other => other,
        }?;
        run.note(if requeued.is_some() { "person: requeues" } else { "person: dismisses" }, what);
        entry.mutations.iter().for_each(|it| _ = self.memory.owed.remove(&it.id));
        for Mutation { change, .. } in entry.mutations.iter().filter(|_| requeued.is_none()) {
            model.accounts.dismissed.extend(list_change_items(change));
            // A resolve or a create can repeat others' values, and a failed withdrawal its user's own.
            let is_only_copy = !matches!(change.kind, Kind::Resolve(_) | Kind::Create)
                && (!is_withdrawn || why.cause.code() == "forbidden");
            if is_only_copy && !why.may_have_landed {
                model.accounts.never_landed.extend(list_unmerged_items(change));
            }
        }
        if let Some(write) = requeued {
            model.requeued_keys.extend(entry.keys().cloned());
            self.declare(write, self.get_requeue_intent(&entry, model), model, run)?;
            let items = self.list_entry_items(write)?.into_iter();
            self.memory.repeated.extend(items.filter(|item| !self.memory.written.contains(item)));
            // The writes that it blocked have been requeued after it.
            for moved in (write.0..)
                .map_while(|it| self.entry(WriteId(it)).transpose())
                .collect::<Result<Vec<_>>>()?
            {
                for mutation in moved.mutations {
                    self.memory.owed.entry(mutation.id).and_modify(|it| it.write = moved.write);
                }
            }
        }
        self.syncer.wake();
        Ok(true)
    }

    /// Checks after convergence that every write was delivered, unless it was replaced or reported
    /// undelivered.
    pub fn check_writes(&self, model: &Model) -> Result {
        ensure!(self.device.status()?.pending == 0, "{}'s queue is wedged", self.name);
        for (id, Owed { write, change, .. }) in &self.memory.owed {
            ensure!(model.has_delivered(id, change), "{}'s write {write} is lost", self.name);
        }
        Ok(())
    }
}
