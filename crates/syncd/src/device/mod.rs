//! `syncd device FILE COMMAND`.

mod account;
mod commands;
mod conflicts;
mod files;
mod indexing;
mod lines;
mod rows;
mod syncing;

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::json;
use sync_core::{Change, Fields, Kind, OnConflict, RecordKey, View};
use sync_device::{Device, Directions, Edit, Pick, Space, SyncOptions, Twice, Write, WriteId};

use crate::output::{Output, count};
use commands::{Command, Target};
use rows::{RecordRow, UndeliveredRow};

#[derive(clap::Args)]
pub struct Args {
    /// The device's SQLite file
    file: PathBuf,

    #[command(subcommand)]
    command: Command,
}

pub fn run(Args { file, command }: Args, output: &mut Output) -> Result<()> {
    if let Command::Init(init) = command {
        return account::init(&file, init, output);
    }
    let device = Device::open_existing(&file)?;
    let before = device.displaced();
    let queues = !matches!(command, Command::Sync { .. });
    let nothing = match &command {
        Command::List { .. } => {
            Some("No record on this device matches. `sync` brings those of its views.")
        }
        Command::Search { .. } => Some("No record on this device has all those words."),
        Command::Conflicts => Some("There are no open conflicts."),
        Command::Undelivered => Some("There are no undelivered writes."),
        _ => None,
    };
    carry_out(command, &device, output)?;
    nothing.filter(|_| output.is_an_empty_table()).inspect(|note| eprintln!("{note}"));
    if let more @ 1.. = device.displaced() - before
        && queues
    {
        eprintln!(
            "warning: the queue of assertions is full, and displaced {}; see `undelivered`",
            count(more, "older one")
        );
    }
    Ok(())
}

fn carry_out(command: Command, device: &Device, output: &mut Output) -> Result<()> {
    let space = account::space(device)?;
    match command {
        Command::Init(_) => unreachable!("it needs no file, and was handled above"),
        Command::Login { server, token, link_account, space: new_space } => {
            let link = link_account.then(|| new_space.unwrap_or_else(|| space.id().clone()));
            account::login(device, (server, token), link, output)
        }
        Command::Subscribe { name, record_type, filter } => {
            space.subscribe(&name, View { record_type, filter: filter.unwrap_or_default() })?;
            output.say(
                &json!({ "view": name }),
                format_args!("Subscribed to {name}. Its records arrive with the next sync."),
            )
        }
        Command::Unsubscribe { name } => {
            space.unsubscribe(&name)?;
            output.say(&json!({ "view": name }), format_args!("Unsubscribed from {name}."))
        }

        Command::Create { record_type, fields, id, server_named } => {
            let id = id
                .unwrap_or_else(|| if server_named { space.new_handle() } else { space.new_id() });
            queued(space.create_as(record_type, id, &fields)?, output)
        }
        Command::Update { target, fields, unset, increment, precondition } => {
            let expected_fields = precondition.expected_fields.iter().flat_map(Fields::to_map);
            let edit = fields.as_ref().map_or_else(Edit::new, Edit::of);
            let edit =
                expected_fields.fold(edit, |edit, (field, value)| edit.expect_field(field, value));
            let edit =
                increment.iter().fold(unset.iter().fold(edit, Edit::unset), |edit, (field, by)| {
                    edit.increment(field, *by)
                });
            note_if_absent(&space, &target.clone().into())?;
            queued(space.update(target.record_type, target.id, edit)?, output)
        }
        Command::Upsert { target, fields, precondition } => {
            let change = Change::setting(Kind::Upsert, target.into(), fields.to_map());
            queued(space.write(precondition.add_to(change))?, output)
        }
        Command::Delete { target, overwrite, precondition } => {
            let change = precondition.add_to(Change::new(Kind::Delete, target.into()));
            note_if_absent(&space, &change.key)?;
            let on_conflict = if overwrite { OnConflict::Overwrite } else { OnConflict::Preserve };
            queued(space.write_with(change, on_conflict)?, output)
        }
        Command::Assert { target, kind, fields } => {
            queued(space.assert(target.record_type, target.id, kind, &fields)?, output)
        }
        Command::Import { record_type, file, id_field } => {
            all_queued(files::import(&space, &record_type, &file, id_field.as_ref())?, output)
        }
        Command::Apply { file } => all_queued(files::apply(&space, &file)?, output),

        Command::Get { target: Target { record_type, id } } => {
            let record = space.get(&record_type, &id)?;
            output.row(&RecordRow::from(&record.with_context(|| {
                format!(
                    "{record_type}/{id} was not found on this device; `sync` first, or see `list`"
                )
            })?))
        }
        Command::List { record_type, filter } => {
            let view = View { record_type, filter: filter.unwrap_or_default() };
            let print = |record| {
                output
                    .row(&RecordRow::from(&record))
                    .map_or_else(ControlFlow::Break, ControlFlow::Continue)
            };
            space.for_each(&view, print)?.map_or(Ok(()), Err)
        }
        Command::Sql { query } => rows::table(&space.table(&query, ())?, output),
        Command::CreateIndex { record_type, fields, full_text } => {
            indexing::check_spelling(&space, &record_type, &fields)?;
            match full_text {
                true => space.index_full_text(&record_type, &fields)?,
                false => space.index(&record_type, &fields)?,
            }
            output.say(
                &json!({ "type": record_type, "fields": fields }),
                format_args!("Indexed {record_type}."),
            )
        }
        Command::Search { record_type, text, limit } => {
            let records = space.search_with(&record_type, &text, limit)?;
            records.iter().try_for_each(|record| output.row(&RecordRow::from(record)))
        }
        Command::Sync { follow, push_only, pull_only, timeout } => {
            let directions = match (push_only, pull_only) {
                (true, _) => Directions::Push,
                (_, true) => Directions::Pull,
                _ => Directions::Both,
            };
            match follow {
                true => syncing::follow(device, &space, directions, output),
                false => syncing::once(device, SyncOptions { directions, timeout }, output),
            }
        }
        Command::Status => rows::status(device, output),
        Command::AcknowledgeLostWrites => {
            let lost_count = device.status()?.lost_write_count;
            device.acknowledge_lost_writes(lost_count)?;
            output.say(
                &json!({ "acknowledged": lost_count }),
                format_args!("Acknowledged {}.", count(lost_count, "lost write")),
            )
        }

        Command::Conflicts => conflicts::list(device, &space, output),
        Command::Resolve { target, field, pick, value, on_held_back } => {
            let pick = pick.map_or(Pick::Value(value), Pick::Candidate);
            queued(
                conflicts::resolve(
                    device,
                    &space,
                    (target.into(), field),
                    pick,
                    on_held_back.into(),
                )?,
                output,
            )
        }
        Command::Undelivered => {
            let mut after = WriteId::default();
            while let entries @ [.., last] = &device.undelivered(after, 100)?[..] {
                for entry in entries {
                    let saved_records = device.list_saved_records(entry)?;
                    UndeliveredRow::of(entry, &saved_records)
                        .iter()
                        .try_for_each(|row| output.row(row))?;
                }
                after = last.write;
            }
            Ok(())
        }
        Command::Requeue { write, even_if_landed, overwrite } => {
            let twice = if even_if_landed { Twice::IsAcceptable } else { Twice::Never };
            let requeue = if overwrite { Device::requeue_overwriting } else { Device::requeue };
            print_requeued(requeue(device, write, twice), output)
        }
        Command::Dismiss { write } => {
            device.dismiss(write)?;
            output.say(
                &json!({ "dismissed": write.to_string() }),
                format_args!("Dismissed write {write}."),
            )
        }
        Command::Found { handle, name } => {
            device.found(&handle, &name)?;
            output
                .say(&json!({ "handle": handle, "id": name }), format_args!("{handle} is {name}."))
        }
    }
}

fn queued(write: Write, output: &mut Output) -> Result<()> {
    output.say(&json!({ "id": write.id(), "write": write.write_id().to_string() }), write.id())
}

fn all_queued(writes: u64, output: &mut Output) -> Result<()> {
    output.say(&json!({ "queued": writes }), format_args!("Queued {}.", count(writes, "write")))
}

/// Prints a notice if the record is not on this device. That is no error: the server may have it outside the views.
fn note_if_absent(space: &Space, key: &RecordKey) -> Result<()> {
    if space.get::<Fields>(&key.record_type, &key.id)?.is_none() {
        eprintln!("note: {key} is not on this device, so the server will say whether it exists");
    }
    Ok(())
}

fn print_requeued(requeued: sync_device::Result<WriteId>, output: &mut Output) -> Result<()> {
    match requeued {
        Ok(new) => output.say(
            &json!({ "write": new.to_string() }),
            format_args!("Queued again, as write {new}."),
        ),
        Err(error @ sync_device::Error::Outbox(sync_device::OutboxError::MayHaveLanded(_))) => {
            bail!("{error}; add --even-if-landed if that is acceptable")
        }
        Err(error) => Err(error.into()),
    }
}
