//! Finds the changes in a device's copies that the server lost in a restore from a backup.
//!
//! A copy can differ from the restored record for two reasons: the restore lost a change, or the
//! record has been written since. The device must write back only the first kind. Its old cursors
//! identify the last commit that both histories share, and the log rewinds each record to that
//! commit. The device sends digests and receives field names, so no old value leaves the server.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::store::{LoadRequest, Result, Transaction};
use crate::{
    CandidateId, Cursor, FieldMap, FieldName, Fields, Mark, RecordKey, RecordState, Scope,
    Sequence, StoredRecord, Tag, Value, Version, digest,
};

/// The maximum number of versions to undo for one record. They load in batches of `REWIND_STEP`.
const MAX_REWOUND_VERSIONS: u64 = 1024;
const REWIND_STEP: u64 = 32;

/// A device's evidence of the history that it followed before a restore.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RestoreQuery {
    /// The last cursors of the device's views in that history.
    pub cursors: Vec<Cursor>,
    /// The device's last marks in that history.
    pub marks: Vec<Mark>,
    /// The device's copies of records from that history.
    pub records: Vec<RecordCopy>,
}

/// A device's copy of a record, with each value replaced by its digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RecordCopy {
    /// The record.
    pub record: RecordKey,
    /// For each field, the first 8 bytes of the BLAKE3 hash of its canonical JSON.
    pub digests: BTreeMap<FieldName, Tag>,
}

impl RecordCopy {
    /// Computes the digests of a copy of `record` that has `fields`.
    pub fn new(record: RecordKey, fields: &FieldMap) -> Self {
        let digests = fields.iter().map(|(field, value)| (field.clone(), digest_value(value)));
        Self { record, digests: digests.collect() }
    }

    fn matches(&self, field: &FieldName, fields: &FieldMap) -> bool {
        self.digests.get(field).copied() == fields.get(field).map(digest_value)
    }
}

fn digest_value(value: &Value) -> Tag {
    Tag(u64::from_be_bytes(digest(value.as_json().as_bytes())))
}

/// How a device's copy compares with the backup and with the record now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct RestoreLoss {
    /// A version that the backup contained. A copy that is no newer has lost nothing. A write-back
    /// with this base conflicts with everything written since the restore.
    pub base: Version,
    /// Whether the record currently exists and is readable. If not, the lists below are empty.
    pub is_live: bool,
    /// The fields in which the copy differs both from the backup and from the record now.
    pub lost_fields: BTreeSet<FieldName>,
    /// Those of `lost_fields` that were written, or came into conflict, since the restore.
    pub rewritten_fields: BTreeSet<FieldName>,
    /// The candidates that were open in the backup, and so were not lost.
    pub backup_candidates: Vec<CandidateId>,
}

/// Compares `copy` with `record` as it was at the commit `shared`, and as it is now.
pub(crate) async fn find_loss(
    tx: &mut impl Transaction,
    read: &Scope,
    shared: Sequence,
    copy: &RecordCopy,
    record: &StoredRecord,
    budget_bytes: &mut usize,
) -> Result<RestoreLoss> {
    let key = &record.key;
    let is_readable = |state: &RecordState| match &state.fields {
        Some(fields) => read.allows(key, fields),
        None => read.has_type(&key.record_type),
    };
    let estimate = record.estimate_version_at(shared, tx.head().unsequenced_through);
    let backup = rewind(tx, record, copy, estimate, shared, budget_bytes).await?;
    let backup = backup.filter(is_readable);
    let base = match &backup {
        Some(backup) => backup.version,
        None if is_readable(&record.state) => estimate,
        None => Version::ZERO,
    };
    let Some(fields) = record.state.fields.as_ref().filter(|_| is_readable(&record.state)) else {
        return Ok(RestoreLoss { base, ..RestoreLoss::default() });
    };

    let current = fields.to_map();
    let backup_fields = backup.as_ref().and_then(|state| state.fields.as_ref()).map(Fields::to_map);
    let mut loss = RestoreLoss { base, is_live: true, ..RestoreLoss::default() };
    for field in copy.digests.keys().chain(current.keys()) {
        let is_in_backup = match (&backup, &backup_fields) {
            (_, Some(backup_fields)) => copy.matches(field, backup_fields),
            // The record was not live in the backup, so a field that the copy lacks was added
            // since.
            (Some(_), None) => !copy.digests.contains_key(field),
            (None, None) => false,
        };
        if is_in_backup || copy.matches(field, &current) {
            continue;
        }
        loss.lost_fields.insert(field.clone());
        let stamp = record.provenance.stamp(field.as_str(), current.contains_key(field));
        let is_contested = record.state.candidates.iter().any(|candidate| {
            candidate.opened_at.0 > base
                && (candidate.field == *field || candidate.held.contains_key(field))
        });
        if is_contested || stamp.is_some_and(|stamp| stamp.version > base) {
            loss.rewritten_fields.insert(field.clone());
        }
    }
    let candidates = backup.iter().flat_map(|state| &state.candidates);
    loss.backup_candidates = candidates.map(|candidate| candidate.id).collect();
    Ok(loss)
}

/// Returns the state of `record` at the commit `sequence`, where its version was at least
/// `lower_bound`. Returns `None` if the later commits are pruned or too many. The size of the
/// loaded commits is subtracted from `budget_bytes`.
async fn rewind(
    tx: &mut impl Transaction,
    record: &StoredRecord,
    copy: &RecordCopy,
    lower_bound: Version,
    sequence: Sequence,
    budget_bytes: &mut usize,
) -> Result<Option<RecordState>> {
    let mut state = record.state.clone();
    // Version 1 has no entry in the history index, so its commit is found by its sequence.
    let origin = &record.provenance.origin;
    if origin.version == Version(1) && origin.sequence > sequence {
        return Ok(Some(RecordState::default()));
    }
    while state.version > lower_bound {
        if record.state.version.0 - state.version.0 >= MAX_REWOUND_VERSIONS {
            return Ok(None);
        }
        let oldest = lower_bound.0.max(state.version.0.saturating_sub(REWIND_STEP)) + 1;
        let versions = Vec::from_iter((oldest..=state.version.0).rev().map(Version));
        let history = versions.iter().map(|version| (record.key.clone(), *version)).collect();
        let request =
            LoadRequest { history, budget: Some(*budget_bytes), ..LoadRequest::default() };
        let loaded = tx.load(&request).await?;
        let by_version: HashMap<_, _> =
            loaded.entries.iter().map(|entry| (entry.version, entry)).collect();
        for version in versions {
            match by_version.get(&version) {
                Some(entry) if entry.header.sequence > sequence => {
                    *budget_bytes = budget_bytes.saturating_sub(entry.weight() + state.weight());
                    state = entry.before(state);
                }
                Some(_) => return Ok(Some(state)),
                // The record was deleted since, so the sequence of its first create is unknown. If
                // that create equals the copy, nothing is lost whether or not the backup had it.
                None if version == Version(1) => {
                    let fields = state.fields.as_ref().map(Fields::to_map).unwrap_or_default();
                    let is_copy = RecordCopy::new(record.key.clone(), &fields) == *copy;
                    return Ok(is_copy.then_some(state));
                }
                // A pruned commit is in the backup if the horizon is no later than `sequence`.
                None => {
                    let is_in_backup =
                        !loaded.over_budget && tx.head().horizon.sequence <= sequence;
                    return Ok(is_in_backup.then_some(state));
                }
            }
        }
    }
    Ok(Some(state))
}
