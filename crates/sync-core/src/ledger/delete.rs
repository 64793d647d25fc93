//! Evaluates deletes. By default, a delete is rejected if it would erase a change that its writer
//! has not seen.

use super::decide::{MutationEvaluator, Outcome, Stop, create_rejection};
use crate::history::log::Undo;
use crate::record::Writer;
use crate::{
    FieldName, Fields, OnConflict, Reason, Status, StoredCandidate, StoredRecord, Version,
};

impl MutationEvaluator<'_> {
    /// Evaluates a delete of a record that is live or has a tombstone.
    pub fn delete(&self, record: &StoredRecord, knew_origin: bool) -> Result<Outcome, Stop> {
        let overwrites = self.mutation.on_conflict == OnConflict::Overwrite;
        let delete_wins = self.setting.host.delete_wins(&record.key.record_type);
        // The writer missed a delete: the record is now a tombstone, or its id was reused.
        let missed_delete = !knew_origin && record.provenance.origin.version > Version(1);
        let is_for_any_incarnation =
            overwrites && self.writer.base == Version::ZERO && record.state.fields.is_some();
        if missed_delete && self.is_in_transition && !is_for_any_incarnation {
            let message = "somebody else has already deleted this record, so the group would take \
                           effect twice; dismiss it, or requeue it with overwrite to apply it again";
            return Err(create_rejection(Reason::Conflict, None, message));
        }
        let Some(fields) = &record.state.fields else {
            return Ok(Outcome::unchanged(Status::Noop));
        };
        // A delete of an earlier incarnation is a no-op. With no base the intended incarnation is
        // unknown, so unless deletes win, continue to the conflict check.
        if missed_delete && !overwrites && (delete_wins || self.writer.base > Version::ZERO) {
            return Ok(Outcome::unchanged(Status::Noop));
        }
        if !overwrites && !delete_wins && self.writer.author.device.is_some() {
            self.check_all_is_seen(record, fields)?;
        }
        self.approve(Some(fields), None)?;
        let mut tombstone = self.fresh(Some(record));
        tombstone.state.version = record.state.version.next();
        Ok(Outcome {
            closed: self.closing(record, record.state.candidates.clone(), None),
            change: Some((tombstone, Some(Undo::Whole(record.state.clone())))),
            ..Outcome::unchanged(Status::Applied)
        })
    }

    fn check_all_is_seen(&self, record: &StoredRecord, fields: &Fields) -> Result<(), Stop> {
        let StoredRecord { key, state, provenance } = record;
        let stated_base = match self.mutation.base {
            Version::ZERO => {
                record.estimate_version_at(self.mutation.synced, self.setting.unsequenced_through)
            }
            base => base,
        };
        let stated_base = stated_base.max(self.mutation.expected_version.unwrap_or_default());
        let writer = Writer { base: stated_base.max(self.writer.base), ..self.writer.clone() };
        let blocks = |field: &FieldName| self.setting.host.blocks_delete(&key.record_type, field);
        let reject = |field: Option<&FieldName>, cause: &str| {
            let message = format!(
                "{cause}, and the delete would erase that; review the record and requeue the \
                 delete, or requeue it with overwrite"
            );
            Err(create_rejection(Reason::Conflict, field, message))
        };

        for (field, stamp) in &provenance.changed {
            let is_expected = self.mutation.change.expected_fields.contains_key(field);
            if !writer.has_seen(stamp) && !is_expected && blocks(field) {
                return reject(Some(field), "somebody else changed this field");
            }
        }
        if !writer.has_seen(&provenance.origin) {
            return reject(None, "somebody else created the record");
        }
        if provenance.forgotten.as_ref().is_some_and(|stamp| !writer.has_seen(stamp)) {
            return reject(None, "somebody else unset a field");
        }
        let is_foreign_write = |candidate: &&StoredCandidate| {
            candidate.incumbent.is_none()
                && !writer.made(&candidate.author)
                && (blocks(&candidate.field) || candidate.held.keys().any(blocks))
        };
        for candidate in state.candidates.iter().filter(is_foreign_write) {
            if !candidate.is_visible_to(&writer.author.user, &self.scopes.read, key, fields) {
                let message = "the delete would erase an open conflict that you may not read; have \
                               its authors resolve it, or requeue the delete with overwrite";
                return Err(create_rejection(Reason::Conflict, None, message));
            }
            if candidate.opened_at.0 > stated_base {
                return reject(Some(&candidate.field), "somebody else's edit is in conflict");
            }
        }
        Ok(())
    }
}
