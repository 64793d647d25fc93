//! A space: subscribing to views and resolving conflicts.

use sync_core::{
    CandidateId, Change, HANDLE_PREFIX, Kind, OnHeldBack, Operation, RecordId, Resolution, SpaceId,
    Value, View, ViewName,
};

use super::{Device, OpenConflict, Write};
use crate::storage::{Draft, sweeping};
use crate::storage::{pages, queueing};
use crate::{Error, Result};

/// One space on a device. A write that has returned is on disk, and is visible to every read.
#[derive(Clone)]
pub struct Space {
    pub(crate) device: Device,
    pub(crate) id: SpaceId,
}

/// How to resolve a conflict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pick {
    /// Take this candidate, and apply the other fields that it held back.
    Candidate(CandidateId),
    /// Use this value, or unset the field if it is `None`.
    Value(Option<Value>),
}

impl Space {
    /// Its id.
    pub fn id(&self) -> &SpaceId {
        &self.id
    }

    /// Subscribes to `view` from the next sync on, replacing any view called `name`.
    pub fn subscribe(&self, name: impl AsRef<str>, view: View) -> Result<()> {
        self.device
            .0
            .database
            .write(|tx| pages::subscribe_view(tx, &self.id, &ViewName::new(name)?, view))
    }

    /// Unsubscribes from the view `name`. Records that are in no other view are removed from the device.
    pub fn unsubscribe(&self, name: impl AsRef<str>) -> Result<()> {
        let database = &self.device.0.database;
        database.write(|tx| pages::unsubscribe_view(tx, &self.id, &ViewName::new(name)?))?;
        while database.write(|tx| sweeping::take_sweep_step(tx, &self.id))? {}
        Ok(())
    }

    /// A fresh id for a record.
    pub fn new_id(&self) -> RecordId {
        RecordId::from_uuid(self.device.0.database.environment.uuid())
    }

    /// A fresh handle. A record that is created under it is named by the server, and the handle
    /// serves as its id, also in other records' fields, before and after that.
    pub fn new_handle(&self) -> RecordId {
        RecordId::new(format!("{HANDLE_PREFIX}{}", self.new_id()))
            .expect("it is short, and has no NUL")
    }

    /// Resolves a conflict as the user saw it. Candidates that have arrived since stay open, and if the field has
    /// changed since, the server rejects this as `stale_resolution`.
    ///
    /// Each field that an unchosen candidate held back becomes a conflict of its own.
    pub fn resolve(&self, conflict: &OpenConflict, pick: Pick) -> Result<Write> {
        self.resolve_with(conflict, pick, OnHeldBack::default())
    }

    /// As [`resolve`](Self::resolve), but the fields that unchosen candidates held back can be applied
    /// or discarded.
    pub fn resolve_with(
        &self,
        conflict: &OpenConflict,
        pick: Pick,
        on_held_back: OnHeldBack,
    ) -> Result<Write> {
        let OpenConflict { key, field, candidates, snapshot, .. } = conflict.clone();
        if snapshot.space != self.id {
            return Err(Error::OtherSpace(key));
        }
        let closes = candidates.iter().map(|candidate| candidate.id).collect();
        let (chosen, value) = match pick {
            Pick::Value(value) => (None, value),
            Pick::Candidate(id) => {
                let picked = candidates.into_iter().find(|candidate| candidate.id == id);
                (Some(id), picked.ok_or(Error::NoCandidate(id))?.value)
            }
        };
        let operations = [(field, Operation::replace_with(value))].into();
        let change = Change::with_operations(
            Kind::Resolve(Resolution { closes, chosen, on_held_back }),
            key,
            operations,
        );
        let draft = Draft { snapshot: Some(snapshot), ..change.into() };
        self.device.0.database.write(|tx| {
            Write::of(&self.device, &queueing::queue_drafts(tx, &self.id, vec![draft])?)
        })
    }
}
