//! Executing a read once, or again after each commit that can change its result.

use rusqlite::types::Value as Cell;
use serde_json::Value as Json;
use sync_outbox::WriteId;

use super::command::Read;
use super::response::{Outcome, Response, SavedRecord, UndeliveredWrite};
use crate::api::{DEFAULT_SEARCH_LIMIT, Device, Signal, Watch, create_query};
use crate::query::Table;
use crate::storage::{self, Changes};
use crate::{Error, Result};

pub(super) fn execute_read(device: &Device, read: &Read) -> Result<Response> {
    Ok(match read {
        Read::GetRecord { space, r#type, id } => {
            Response::Record(device.space(space)?.get(r#type, id)?.map(Into::into))
        }
        Read::IsDeleted { space, r#type, id } => {
            Response::IsDeleted(device.space(space)?.is_deleted(r#type, id)?)
        }
        Read::ListRecords { space, view } => {
            let records = device.space(space)?.list(view)?.into_iter();
            Response::Records(records.map(|record| record.map(Into::into)).collect::<Result<_>>()?)
        }
        Read::SearchRecords { space, r#type, text, limit } => {
            let limit = limit.unwrap_or(DEFAULT_SEARCH_LIMIT);
            let records = device.space(space)?.search_with(r#type, text, limit)?;
            Response::Records(records.into_iter().map(Into::into).collect())
        }
        Read::ExecuteQuery { space, sql, parameters } => {
            convert_table(&device.run_query(&create_query(space.as_ref(), sql, parameters)?)?)?
        }
        Read::ListConflicts { space } => {
            let conflicts = device.space(space)?.conflicts()?;
            Response::Conflicts(conflicts.into_iter().map(Into::into).collect())
        }
        Read::ListUndeliveredWrites { after, limit } => {
            Response::UndeliveredWrites(list_undelivered_writes(device, WriteId(*after), *limit)?)
        }
        Read::GetOutcome { write_id } => {
            Response::Outcome(match device.outcome(WriteId(*write_id))? {
                None => Outcome::Pending,
                Some(storage::Outcome::Applied) => Outcome::Applied,
                Some(storage::Outcome::Contested(fields)) => Outcome::Contested { fields },
                Some(storage::Outcome::Undelivered(cause)) => {
                    Outcome::Undelivered { cause: (&cause).into() }
                }
                Some(storage::Outcome::Dismissed) => Outcome::Dismissed,
                Some(storage::Outcome::Unknown) => Outcome::Unknown,
            })
        }
        Read::GetAssignedId { handle } => Response::Id(device.name_of(handle)?),
        Read::GetSetting { name } => Response::Setting(device.setting(name)?),
        Read::GetStatus {} => device.status()?.into(),
    })
}

pub(super) fn create_watch(device: &Device, read: Read) -> Result<Watch<Response>> {
    let signal = match read.clone() {
        Read::ExecuteQuery { space, sql, parameters } => {
            let query = create_query(space.as_ref(), &sql, parameters)?;
            return device.watch_query(query, convert_table);
        }
        Read::GetStatus {} => return Ok(device.watch_status().map_results(Response::from)),
        // The key's id may be a handle, which a commit lists under the id that the server assigned.
        Read::GetRecord { space, r#type, .. } => Signal::new(device, move |changes: &Changes| {
            changes.records.iter().any(|(id, key)| *id == space && key.record_type == r#type)
        }),
        Read::ListRecords { space, .. } | Read::ListConflicts { space } => {
            Signal::new(device, move |changes| changes.records.iter().any(|(id, _)| *id == space))
        }
        _ => Signal::new(device, |_| true),
    };
    let (device, mut previous) = (device.clone(), None);
    Ok(Watch::new(signal, move || {
        let response =
            execute_read(&device, &read).unwrap_or_else(|error| Response::Error(error.into()));
        let has_changed = previous.as_ref() != Some(&response);
        Ok(has_changed.then(|| previous.insert(response).clone()))
    }))
}

fn convert_table(table: &Table) -> Result<Response> {
    let convert_cell = |(column, cell): (&String, &Cell)| match cell {
        Cell::Null => Ok(Json::Null),
        Cell::Integer(number) => Ok(Json::from(*number)),
        Cell::Real(number) if number.is_finite() => Ok(Json::from(*number)),
        Cell::Real(number) => {
            Err(Error::Sql(format!("column {column:?} is {number}, which JSON cannot represent")))
        }
        Cell::Text(text) => Ok(Json::from(text.as_str())),
        Cell::Blob(bytes) => Ok(Json::from(bytes.as_slice())),
    };
    let rows =
        table.rows.iter().map(|row| table.columns.iter().zip(row).map(convert_cell).collect());
    Ok(Response::Table { columns: table.columns.clone(), rows: rows.collect::<Result<_>>()? })
}

fn list_undelivered_writes(
    device: &Device,
    after: WriteId,
    limit: usize,
) -> Result<Vec<UndeliveredWrite>> {
    let mut writes = Vec::new();
    for entry in device.undelivered(after, limit)? {
        let undelivered = entry.undelivered().expect("only undelivered entries are listed");
        let saved_records = device.list_saved_records(&entry)?.into_iter();
        writes.push(UndeliveredWrite {
            write_id: entry.write.0,
            space: entry.space.clone(),
            changes: entry.mutations.iter().map(|mutation| mutation.change.clone()).collect(),
            cause: (&undelivered.cause).into(),
            may_be_applied: undelivered.may_have_landed,
            is_superseded: undelivered.superseded,
            saved_records: saved_records
                .map(|(key, fields)| SavedRecord { r#type: key.record_type, id: key.id, fields })
                .collect(),
        });
    }
    Ok(writes)
}
