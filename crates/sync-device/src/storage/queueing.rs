//! Queueing the app's writes, each with the version that its user saw as its base.

use std::collections::{BTreeMap, BTreeSet};

use sync_client::{ReplicaRecord, ReplicaState};
use sync_core::{
    Change, Fields, Kind, Mutation, MutationId, OnConflict, Operation, RecordKey, Sequence, SpaceId,
};
use sync_outbox::{Assertion, Effects, Entry, EntryState, WriteId};

use super::{Tx, shadows};
use super::{catalogue, effects, overlay};
use crate::domain::{ReadSnapshot, VisibleRecord};
use crate::{Error, Result};

/// A change that has not been converted to a mutation yet.
pub(crate) struct Draft {
    pub change: Change,
    pub on_conflict: OnConflict,
    pub atomic: bool,
    /// `None` if the change is based on the currently visible record.
    pub snapshot: Option<ReadSnapshot>,
    /// An earlier write that it may be coalesced with.
    pub coalesces_with: Option<WriteId>,
}

impl From<Change> for Draft {
    fn from(change: Change) -> Self {
        Self {
            change,
            on_conflict: OnConflict::Preserve,
            atomic: true,
            snapshot: None,
            coalesces_with: None,
        }
    }
}

/// One write's mutations so far, and its records with those applied.
#[derive(Default)]
pub(crate) struct Group {
    mutations: Vec<Mutation>,
    records: BTreeMap<RecordKey, (ReplicaRecord, VisibleRecord)>,
    coalesces_with: Option<WriteId>,
    /// Whether it may come to have several mutations.
    is_transaction: bool,
}

impl Group {
    pub fn for_transaction() -> Self {
        Self { is_transaction: true, ..Self::default() }
    }

    /// Returns `None` if the group does not touch the record.
    pub fn fields(&self, key: &RecordKey) -> Option<Option<Fields>> {
        self.records.get(key).map(|(_, shown)| shown.fields.as_ref().map(Fields::from))
    }
}

/// Creates a mutation with no base.
pub(crate) fn create_mutation(tx: &Tx, change: Change) -> Mutation {
    Mutation {
        schema: tx.database.app_schema,
        ..Mutation::new(MutationId::from_uuid(tx.database.environment.uuid()), change)
    }
}

/// Returns the record's current key: a handle is replaced by its server-assigned name.
pub(crate) fn resolve_key(tx: &Tx, mut key: RecordKey) -> Result<RecordKey> {
    if key.id.is_handle() {
        key.id = tx.outbox().name_of(&key.id)?.unwrap_or(key.id);
    }
    Ok(key)
}

pub(crate) fn get_history_number(tx: &Tx, space: &SpaceId) -> Result<u64> {
    Ok(tx.replica().state().history(space)?)
}

pub(crate) fn queue_drafts(tx: &mut Tx, space: &SpaceId, drafts: Vec<Draft>) -> Result<Entry> {
    let mut group = Group::default();
    drafts.into_iter().try_for_each(|draft| add_draft(tx, space, draft, &mut group).map(drop))?;
    queue_group(tx, space, group)
}

pub(crate) fn queue_group(tx: &mut Tx, space: &SpaceId, mut group: Group) -> Result<Entry> {
    let (mut mutations, coalesces_with) =
        (std::mem::take(&mut group.mutations), group.coalesces_with);
    // The server does not treat a single mutation as a group, and would repeat its increment after an equal set.
    if let [only] = &mutations[..]
        && group.is_transaction
        && only.change.operations.values().any(Operation::replaces)
        && !only.change.operations.values().all(Operation::replaces)
    {
        let empty_edit = create_mutation(tx, Change::new(Kind::Update, only.change.key.clone()));
        mutations.push(Mutation { base: only.base, synced: only.synced, ..empty_edit });
    }
    store_group(tx, space, group, |tx| {
        if let (Some(earlier), [only]) = (coalesces_with, &mutations[..])
            && let (true, effects) =
                tx.outbox().amend(earlier, only.base, &only.change.operations)?
            && let Some(entry) = tx.outbox().entry(earlier)?
        {
            return Ok((entry, effects));
        }
        Ok(tx.outbox().queue(space, mutations, tx.database.time.now())?)
    })
}

pub(crate) fn queue_assertion(
    tx: &mut Tx,
    space: &SpaceId,
    assertion: &Assertion,
) -> Result<Entry> {
    let change = Change::setting(Kind::Upsert, assertion.target.clone(), assertion.fields.clone());
    let mut group = Group::default();
    let Mutation { id, base, synced, schema, .. } =
        add_draft(tx, space, change.into(), &mut group)?.clone();
    let seen = |it: &mut Mutation| (it.base, it.synced, it.schema) = (base, synced, schema);
    store_group(tx, space, group, |tx| {
        Ok(tx.outbox().assert(space, assertion, id, seen, tx.database.time.now())?)
    })
}

/// Assigns a draft its base, and applies it to the group's visible records. A draft that fails changes nothing.
pub(crate) fn add_draft<'g>(
    tx: &Tx,
    space: &SpaceId,
    draft: Draft,
    group: &'g mut Group,
) -> Result<&'g Mutation> {
    let Draft { mut change, on_conflict, atomic, snapshot, coalesces_with } = draft;
    tx.database.settings.limits.check_group(group.mutations.len() + 1)?;
    tx.outbox().use_names(&mut change)?;
    let key = change.key.clone();
    let (known, mut shown) = match group.records.get(&key) {
        Some(earlier) => earlier.clone(),
        None => {
            let known = tx.replica().known(space, &key)?;
            let shown = overlay::get_visible_record(tx, space, &key, &known)?;
            (known, shown)
        }
    };
    if change.kind == Kind::Create && shown.fields.is_some() {
        return Err(Error::Exists(key));
    }
    let mut unseen_fields = BTreeSet::new();
    let (base, synced) = match snapshot {
        None => (
            shown.covered.get_base(&change, known.base(), &known),
            get_synced_without_record(tx, space, &known)?,
        ),
        Some(snapshot) if snapshot.history == get_history_number(tx, space)? => {
            (snapshot.covered.get_base(&change, snapshot.version, &known), Sequence::ZERO)
        }
        // The record was read before a restore, so its candidate ids may have been reused since.
        Some(_) => {
            if let Kind::Resolve(_) = change.kind {
                unseen_fields.extend(change.operations.keys().cloned());
            }
            Default::default()
        }
    };
    let mut mutation = Mutation {
        base,
        synced,
        on_conflict,
        atomic,
        unseen_fields,
        ..create_mutation(tx, change)
    };
    if mutation.change.kind == Kind::Delete && known.content.is_none() {
        // The log has not delivered this record, so the synced sequence does not prove that the user saw it.
        mutation.synced = Sequence::ZERO;
        // The app is deleting a record that the device does not store.
        if shown.layers == 0 && !known.is_deleted() {
            mutation.on_conflict = OnConflict::Overwrite;
        }
    }
    if let Some(fields) = shown.fields.as_ref().filter(|_| group.is_transaction) {
        for (field, operation) in &mutation.change.operations {
            if *operation == Operation::replace_with(fields.get(field).cloned()) {
                mutation.unchanged_fields.insert(field.clone());
            }
        }
    }
    if let Some((field, error)) = shown.apply_mutation(&mutation) {
        return Err(Error::Increment(field, error));
    }
    group.records.insert(key, (known, shown));
    group.coalesces_with = coalesces_with;
    group.mutations.push(mutation);
    Ok(&group.mutations[group.mutations.len() - 1])
}

/// The sequence up to which the device has synced, if it did so without receiving this record.
pub(super) fn get_synced_without_record(
    tx: &Tx,
    space: &SpaceId,
    known: &ReplicaRecord,
) -> Result<Sequence> {
    let synced = if known.content.is_none() {
        effects::list_synced_sequences(tx, space)?
    } else {
        Vec::new()
    };
    Ok(synced.into_iter().flatten().max().unwrap_or_default())
}

/// Nothing is written before all checks have passed, the outbox's included.
fn store_group(
    tx: &mut Tx,
    space: &SpaceId,
    group: Group,
    queue: impl FnOnce(&Tx) -> Result<(Entry, Effects)>,
) -> Result<Entry> {
    let overlays = group.records.into_iter().map(|(key, (known, shown))| {
        let fields = shown.fields.as_ref().map(Fields::from);
        if let Some((map, text)) = shown.fields.as_ref().zip(fields.as_ref()) {
            tx.database.settings.limits.check_record(map.len(), text.as_json().len())?;
        }
        Ok((key, known, shown, fields))
    });
    let overlays = overlays.collect::<Result<Vec<_>>>()?;
    let (entry, mut effects) = queue(tx)?;
    for (key, known, shown, fields) in overlays {
        shadows::write_overlaid(tx, space, &key, &known, (&shown, fields.as_ref()), true)?;
        // Applied last, it gives the same result as a write that it replaced or was coalesced with.
        if effects.events.is_empty() && entry.standing == EntryState::Waiting {
            effects.changed.retain(|(_, changed)| *changed != key);
        }
    }
    for mutation in &entry.mutations {
        register_change_fields(tx, space, &mutation.change)?;
    }
    tx.changes.wakes_sync = true;
    effects::apply_effects(tx, effects).map(|()| entry)
}

/// An edit of a record that the device does not store has no row, and its fields can still be queried.
pub(super) fn register_change_fields(tx: &Tx, space: &SpaceId, change: &Change) -> Result<()> {
    let fields = change.operations.keys().map(|field| field.as_str());
    catalogue::register_fields(tx, space, &change.key.record_type, fields).map(drop)
}
