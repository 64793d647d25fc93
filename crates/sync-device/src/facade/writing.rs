//! Executing the commands that queue writes.

use sync_core::Fields;
use sync_outbox::{Twice, WriteId};

use super::command::{Assertion, Choice, NewWrite, Requeue, Resolution, Save, Transaction, Writes};
use super::response::{ConflictSnapshot, RecordSnapshot, Response, decode_snapshot};
use super::{CommandError, ErrorCode};
use crate::Result;
use crate::api::{Device, OpenConflict, Pick};
use crate::storage::Draft;

impl From<NewWrite> for Draft {
    fn from(NewWrite { change, on_conflict, field_by_field }: NewWrite) -> Self {
        Self { on_conflict, atomic: !field_by_field, ..change.into() }
    }
}

pub(super) fn queue_writes(device: &Device, Writes { space, writes }: Writes) -> Result<Response> {
    device
        .space(space)?
        .bulk(|bulk| writes.into_iter().map(|write| bulk.add(write.into())).collect())
}

pub(super) fn queue_transaction(
    device: &Device,
    Transaction { space, expected_records, writes }: Transaction,
) -> Result<Response, CommandError> {
    let write = device.space(space)?.transaction(|transaction| {
        for expected in expected_records {
            let current = transaction.get::<Fields>(&expected.r#type, &expected.id)?;
            if current.map(|fields| fields.to_map()) != expected.fields.map(|fields| fields.to_map()) {
                let message = format!(
                    "the record {:?} of type {:?} has changed since it was read; run the transaction again",
                    expected.id, expected.r#type
                );
                return Err(CommandError::new(ErrorCode::StaleRead, message));
            }
        }
        Ok(writes.into_iter().try_for_each(|write| transaction.add(write.into()).map(drop))?)
    })?;
    Ok(Response::from_iter([write]))
}

pub(super) fn queue_assertion(device: &Device, assertion: Assertion) -> Result<Response> {
    let Assertion { space, r#type, id, kind, fields } = assertion;
    Ok(Response::from_iter([device.space(space)?.assert(r#type, id, kind, &fields)?]))
}

pub(super) fn save_record(device: &Device, save: Save) -> Result<Response, CommandError> {
    let RecordSnapshot(key, snapshot) = decode_snapshot(&save.snapshot)?;
    let write = device.space(&snapshot.space)?.queue_difference(
        (key, &snapshot),
        (&save.previous_fields, &save.fields),
        save.previous_write_id.map(WriteId),
    )?;
    Ok(Response::from_iter(write))
}

pub(super) fn resolve_conflict(
    device: &Device,
    resolution: Resolution,
) -> Result<Response, CommandError> {
    let ConflictSnapshot(RecordSnapshot(key, snapshot), field, candidates) =
        decode_snapshot(&resolution.snapshot)?;
    let pick = match resolution.choice {
        Choice::Candidate(id) => Pick::Candidate(id),
        Choice::Value(value) => Pick::Value(Some(value)),
        Choice::Unset => Pick::Value(None),
    };
    let space = device.space(&snapshot.space)?;
    let conflict = OpenConflict { key, field, current: None, candidates, snapshot };
    Ok(Response::from_iter([space.resolve_with(&conflict, pick, resolution.on_held_back)?]))
}

pub(super) fn requeue_write(device: &Device, requeue: Requeue) -> Result<Response> {
    let twice = if requeue.allow_duplicate { Twice::IsAcceptable } else { Twice::Never };
    let write_id = match requeue.overwrite {
        true => device.requeue_overwriting(WriteId(requeue.write_id), twice)?,
        false => device.requeue(WriteId(requeue.write_id), twice)?,
    };
    Ok(Response::WriteId(write_id.0))
}
