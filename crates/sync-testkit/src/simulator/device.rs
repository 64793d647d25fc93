//! A simulated device: its file, its syncer and the records that its user sees.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value as Json, json};
use sync_core::{
    Change, Conflict, Environment, Limits, MutationId, RecordId, RecordKey, SpaceId, Version,
};
use sync_device::rusqlite::Connection;
use sync_device::{Device, Directions, Editor, Options, Outcome, Record, Syncer, View, WriteId};
use sync_outbox::{ManualClock, Settings};

use super::accounting::{DOUBLED, Item, Items, Seen, list_items, list_operation_items};
use super::model::Model;
use super::{Result, app};

/// The user's knowledge, which is backed up and restored together with the device's file.
#[derive(Clone, Default)]
pub struct Memory {
    pub saw: Seen,
    /// The items that the user has written, in order.
    pub written: Vec<Item>,
    /// Other users' items that this user has requeued in a write-back or a recreated record.
    pub repeated: Items,
    /// For each mutation, the length of `written` just after the user first made it.
    pub written_counts: BTreeMap<MutationId, usize>,
    /// The mutations that must be delivered: all except those replaced or reported as undelivered.
    pub owed: BTreeMap<MutationId, Owed>,
    pub handles: Vec<(SpaceId, RecordId)>,
    /// The records that the user has deleted. Those deletes may still fail.
    pub deleted: BTreeSet<(SpaceId, RecordKey)>,
    views: BTreeMap<(SpaceId, usize), usize>,
    /// The lowest version at which each record may still be displayed.
    floors: BTreeMap<(SpaceId, RecordKey), Version>,
}

#[derive(Clone)]
pub struct Owed {
    pub write: WriteId,
    pub space: SpaceId,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Good,
    Expired,
    ReadOnly,
}

pub struct SimulatedDevice {
    pub name: String,
    pub user: &'static str,
    pub path: PathBuf,
    pub device: Device,
    /// A direct connection to the file, for inspecting the outbox and injecting write failures.
    pub file: Connection,
    pub syncer: Syncer,
    /// The syncer's incarnation. Responses to an earlier incarnation are discarded.
    pub life: u64,
    pub clock: ManualClock,
    pub token: Token,
    /// The number of remaining turns during which the device is offline.
    pub away: u8,
    pub memory: Memory,
    /// An open form, with the items that the user had seen when it was opened.
    pub form: Option<(Editor<Json>, Seen)>,
}

/// The row operations that most transactions perform, as trigger events.
const WRITES: [&str; 9] = [
    "INSERT ON device_landed",
    "INSERT ON replica_space",
    "INSERT ON outbox_entry",
    "DELETE ON outbox_entry",
    "INSERT ON outbox_list",
    "DELETE ON outbox_list",
    "INSERT ON outbox_value",
    "INSERT ON device_shadow",
    "DELETE ON device_shadow",
];

fn syncer(device: &Device, life: u64) -> Syncer {
    Syncer::new(device.clone(), Directions::Both, is_live(life))
}

pub fn is_live(life: u64) -> bool {
    life.is_multiple_of(2)
}

impl SimulatedDevice {
    pub fn open(path: PathBuf, user: &'static str, memory: Memory, life: u64) -> Result<Self> {
        let clock = ManualClock::default();
        let limits =
            Limits { push_mutations: [1, 2, 1000][(life % 3) as usize], ..Limits::default() };
        let options = Options {
            clock: Arc::new(clock.clone()),
            environment: Environment::seeded(life),
            outbox: Settings { limits, max_assertions: 2, ..Settings::default() },
            step_records: [1, 2, 500, 500, 500][(life % 5) as usize],
            merge: Some(Arc::new(app::merge)),
            ..Options::default()
        };
        let device = Device::open_with(&path, user, options)?;
        let (file, syncer) = (Connection::open(&path)?, syncer(&device, life));
        let name = path.file_name().unwrap_or_default().display().to_string();
        let (token, form) = (Token::Good, None);
        Ok(Self {
            name,
            user,
            path,
            device,
            file,
            syncer,
            life,
            clock,
            token,
            away: 0,
            memory,
            form,
        })
    }

    pub fn restart_sync(&mut self, life: u64) {
        (self.syncer, self.life) = (syncer(&self.device, life), life);
    }

    /// Makes an upcoming row write fail. The caller that receives [that error](Self::death) kills the device.
    pub fn schedule_crash(&self, random: &mut Rng) -> Result {
        let (rows, write) = (random.u8(..3), WRITES[random.usize(..WRITES.len())]);
        self.spare()?;
        Ok(self.file.execute_batch(&format!(
            "BEGIN; CREATE TABLE fuse AS SELECT {rows} AS rows;
             CREATE TRIGGER doom BEFORE {write} BEGIN
                 UPDATE fuse SET rows = rows - 1;
                 SELECT RAISE(ABORT, '{}') FROM fuse WHERE rows < 0;
             END; COMMIT",
            self.death()
        ))?)
    }

    pub fn death(&self) -> String {
        format!("{} is killed", self.name)
    }

    pub fn spare(&self) -> Result {
        Ok(self.file.execute_batch("DROP TRIGGER IF EXISTS doom; DROP TABLE IF EXISTS fuse")?)
    }

    /// Subscribes to `view` under `name`, or unsubscribes if `view` is `None`.
    pub fn follow(&mut self, space: &SpaceId, name: usize, view: Option<usize>) -> Result {
        let (handle, key) = (self.device.space(space)?, (space.clone(), name));
        match view {
            Some(view) => handle.subscribe(name.to_string(), app::view(view))?,
            None if self.memory.views.contains_key(&key) => handle.unsubscribe(name.to_string())?,
            None => {}
        }
        self.memory.views.remove(&key);
        self.memory.views.extend(view.map(|view| (key, view)));
        self.syncer.wake();
        Ok(())
    }

    /// Stores all received responses. Returns whether there were any.
    pub fn store(&mut self, spaces: &[SpaceId], model: &Model) -> Result<bool> {
        let mut any = false;
        while self.syncer.store()? {
            spaces.iter().try_for_each(|space| self.look(space, model))?;
            any = true;
        }
        Ok(any)
    }

    fn records(&self, space: &SpaceId) -> Result<Vec<Record<Json>>> {
        let records = self.device.space(space)?.list(&View::all())?;
        Ok(records.into_iter().collect::<sync_device::Result<_>>()?)
    }

    /// Reads and checks the visible records, and marks their items as seen by the user.
    pub fn look(&mut self, space: &SpaceId, model: &Model) -> Result {
        let (records, name) = (self.records(space)?, &self.name);
        for record @ Record { id, fields, version, conflicts, .. } in &records {
            let Seen { values, held_back } = &mut self.memory.saw;
            for (field, value) in fields.as_object().into_iter().flatten() {
                values.extend(list_items(field, value));
            }
            for Conflict { field, candidates, .. } in conflicts {
                for candidate in candidates {
                    values.extend(list_items(field.as_str(), &json!(candidate.value)));
                    values.extend(list_items(field.as_str(), &json!(candidate.increment)));
                    for (field, operation) in &candidate.held_back {
                        held_back.extend(list_operation_items(field.as_str(), operation));
                    }
                }
            }
            let twice = fields["n"].as_i64().unwrap_or(0) & DOUBLED != 0;
            ensure!(!twice || !model.has_no_copies(), "{name} shows an increment of {id} twice");
            for field in ["a", "b"].into_iter().filter(|_| model.has_no_copies()) {
                let own = self.memory.owed.iter().filter(|(_, it)| {
                    it.space == *space
                        && it.change.key == record.key()
                        && it.change.operations.contains_key(field)
                });
                let replaced =
                    |it: &(_, _)| model.was_replaced_by(space, it.0, field, &fields[field]);
                let back = match own.max_by_key(|it| it.1.write).filter(replaced) {
                    Some((_, it)) => {
                        !matches!(self.device.outcome(it.write)?, Some(Outcome::Undelivered(_)))
                    }
                    None => false,
                };
                ensure!(
                    !back,
                    "{name}'s own write of {id}.{field} flickers back to {}",
                    fields[field]
                );
            }
            let floor = self.memory.floors.entry((space.clone(), record.key())).or_default();
            let back = (Version(1)..*floor).contains(version) && !model.was_restored;
            ensure!(!back, "{name} shows {id} at version {version}, and had come to {floor}");
            *floor = (*floor).max(*version);
        }
        for (place @ (_, key), floor) in self.memory.floors.iter_mut().filter(|it| it.0.0 == *space)
        {
            if records.iter().all(|it| it.key() != *key)
                && !self.memory.deleted.contains(place)
                && let Some(deleted) = model.delete_after(space, key, floor.previous())
                && deleted > *floor
                && self.device.space(space)?.is_deleted(&key.record_type, &key.id)?
            {
                *floor = deleted;
            }
        }
        Ok(())
    }

    /// Checks after convergence that the replica contains exactly the readable records in its views.
    pub fn check_replica(&self, space: &SpaceId, model: &Model) -> Result {
        let mut expected = model.list_readable(space, self.user);
        expected.retain(|key, (fields, _)| {
            let mut views = self.memory.views.iter().filter(|it| it.0.0 == *space);
            views.any(|it| app::is_inside(*it.1, key.record_type.as_str(), key.id.as_str(), fields))
        });
        let held = BTreeMap::from_iter(self.records(space)?.into_iter().map(|it| {
            let candidates = it.conflicts.iter().map(|it| it.candidates.len()).sum();
            (it.key(), (it.fields, candidates))
        }));
        let differs = |key: &&RecordKey| match (held.get(*key), expected.get(*key)) {
            (Some(held), Some((fields, counts))) => held.0 != *fields || !counts.contains(&held.1),
            _ => true,
        };
        if let Some(key) = held.keys().chain(expected.keys()).find(differs) {
            let (held, expected) = (json!(held.get(key)), json!(expected.get(key)));
            return Err(
                format!("{} holds {space}/{key} as {held}, not {expected}", self.name).into()
            );
        }
        let sql = "SELECT value FROM device_setting WHERE name = 'device'";
        let device: String = self.file.query_row(sql, [], |row| row.get(0))?;
        ensure!(
            model.has_twins || !model.has_unreadable_candidate(space, &device.parse()?),
            "{} has left a candidate in {space} on a record that it may not read",
            self.name
        );
        Ok(())
    }

    /// Checks after convergence that every item the user wrote is accounted for or reported as lost.
    pub fn check_accounts(&self, model: &Model) -> Result {
        let (name, lost_write_count) = (&self.name, self.device.status()?.lost_write_count);
        ensure!(
            lost_write_count == 0 || model.was_restored,
            "{name} reports a loss with no restore"
        );
        let written = Items::from_iter(self.memory.written.iter().copied());
        let mut missing_writes = BTreeSet::new();
        for item in model.accounts.list_missing(&written, &model.list_final_states()) {
            ensure!(
                model.accounts.stored_before_restore.contains(&item),
                "{name}'s {item:?} is lost"
            );
            let carrier = &model.accounts.carriers[&item];
            // The members of a group have the same count.
            missing_writes.insert(self.memory.written_counts.get(carrier));
        }
        // Only the copy of a file that received a write's receipt can detect that a restore lost the write.
        ensure!(
            model.has_twins
                || model.has_stale_pushes
                || missing_writes.len() as u64 <= lost_write_count,
            "{name} reports {lost_write_count} lost writes, and a restore lost {}",
            missing_writes.len()
        );
        Ok(())
    }
}
