//! `conflicts` and `resolve`.
//!
//! They are separate processes, and a sync can run between them. So `conflicts` stores what it showed in the device's
//! file, and `resolve` resolves only that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sync_core::{CandidateId, FieldName, Fields, OnHeldBack, RecordKey, Tag, digest};
use sync_device::{Candidate, Device, OpenConflict, Pick, Record, Space, Write};

use super::rows::ConflictRow;
use crate::output::{Output, count};

const LISTING: &str = "listed_conflicts";

/// Each conflict of the last listing, by a digest of its record and field.
type Listing = BTreeMap<String, ListedConflict>;

/// Values are kept as digests, so that none outlives its record here.
#[derive(PartialEq, Serialize, Deserialize)]
struct ListedConflict {
    current: Tag,
    candidates: Vec<(CandidateId, Tag)>,
}

fn digest_json(value: &impl Serialize) -> Result<Tag> {
    Ok(Tag(u64::from_le_bytes(digest(&serde_json::to_vec(value)?))))
}

fn describe(conflict: &OpenConflict) -> Result<(String, ListedConflict)> {
    let name = digest_json(&(&conflict.key, &conflict.field))?.0.to_string();
    let candidates =
        conflict.candidates.iter().map(|candidate| Ok((candidate.id, digest_json(candidate)?)));
    let current = digest_json(&conflict.current.as_slice())?;
    Ok((name, ListedConflict { current, candidates: candidates.collect::<Result<_>>()? }))
}

fn load_listing(device: &Device) -> Result<Listing> {
    Ok(device
        .setting(LISTING)?
        .map(|json| serde_json::from_str(&json))
        .transpose()?
        .unwrap_or_default())
}

pub fn list(device: &Device, space: &Space, output: &mut Output) -> Result<()> {
    let conflicts = space.conflicts()?;
    let listing: Listing = conflicts.iter().map(describe).collect::<Result<_>>()?;
    if listing != load_listing(device)? {
        device.set_settings([(LISTING, &*serde_json::to_string(&listing)?)])?;
    }
    conflicts.iter().try_for_each(|conflict| output.row(&ConflictRow::from(conflict)))
}

pub fn resolve(
    device: &Device,
    space: &Space,
    (key, field): (RecordKey, FieldName),
    pick: Pick,
    on_held_back: OnHeldBack,
) -> Result<Write> {
    let conflicts = space.get::<Fields>(&key.record_type, &key.id)?.map(Record::open_conflicts);
    let conflict = conflicts.into_iter().flatten().find(|conflict| conflict.field == field);
    let mut conflict = conflict
        .with_context(|| format!("{key} has no open conflict on {field:?}; see `conflicts`"))?;
    let (name, now) = describe(&conflict)?;
    let Some(listed) = load_listing(device)?.remove(&name) else {
        return Ok(space.resolve_with(&conflict, pick, on_held_back)?);
    };
    ensure!(
        listed.current == now.current
            && listed.candidates.iter().all(|candidate| now.candidates.contains(candidate)),
        "the conflict on {field:?} of {key} has changed since `conflicts` listed it; run `conflicts` again"
    );
    let was_seen = |candidate: &Candidate| {
        pick == Pick::Candidate(candidate.id)
            || listed.candidates.iter().any(|(id, _)| *id == candidate.id)
    };
    conflict.candidates.retain(was_seen);
    let write = space.resolve_with(&conflict, pick, on_held_back)?;
    if let unlisted_count @ 1.. = now.candidates.len() - conflict.candidates.len() {
        eprintln!(
            "note: the conflict stays open for {} that arrived after `conflicts` listed it",
            count(unlisted_count as u64, "candidate")
        );
    }
    Ok(write)
}
