//! The device's API as JSON commands, responses and events, for bindings to other languages.
//!
//! A binding passes text in both directions and implements no rule. State that must outlive a call,
//! such as the version that a user saw, travels as an opaque snapshot, so a caller in another thread
//! or tab holds no handle and no lock.

mod command;
mod error_code;
mod reading;
mod response;
mod writing;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::api::{Device, Watch};
use crate::storage::Unsent;
use command::Command;
use error_code::{CommandError, ErrorCode};
use response::{Event, Response};

/// A device for a binding to another language: JSON commands in, JSON responses and events out.
///
/// The binding opens the [`Device`] and starts its sync, since files and transports depend on the
/// platform. It passes everything else to [`execute`](Self::execute), and calls
/// [`take_events`](Self::take_events) after each command and whenever [`Device::on_change`] fires.
/// `facade.schema.json` in this crate describes every message.
///
/// ```
/// use sync_device::{Device, Facade};
///
/// let directory = tempfile::tempdir()?;
/// let mut facade = Facade::new(Device::open(directory.path().join("tasks.db"), "ana")?);
/// facade.execute(r#"{"queue_writes": {"space": "team-1", "writes": [
///     {"change": {"op": "create", "type": "task", "id": "t1", "set": {"title": "Buy milk"}}}]}}"#);
/// facade.execute(r#"{"watch": {"watch_id": 1, "read":
///     {"execute_query": {"space": "team-1", "sql": "select title from task"}}}}"#);
/// assert_eq!(
///     facade.take_events(),
///     [r#"{"watch_id":1,"response":{"table":{"columns":["title"],"rows":[["Buy milk"]]}}}"#]
/// );
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Facade {
    device: Device,
    watches: BTreeMap<u32, Watch<Response>>,
}

impl Facade {
    /// Creates a facade with no watches. A device can have several, such as one for each window.
    pub fn new(device: Device) -> Self {
        Self { device, watches: BTreeMap::new() }
    }

    /// The device to sync. The command `link_account` replaces it.
    pub fn get_device(&self) -> &Device {
        &self.device
    }

    /// Runs one command, and returns its response. A command that responds with `error` has queued nothing.
    pub fn execute(&mut self, command: &str) -> String {
        let response = serde_json::from_str(command)
            .map_err(|error| CommandError::new(ErrorCode::InvalidCommand, error))
            .and_then(|command| self.dispatch(command));
        encode_json(&response.unwrap_or_else(Response::Error))
    }

    /// Returns one event for each watch that is new, or whose result has changed since its last event.
    pub fn take_events(&mut self) -> Vec<String> {
        let mut events = Vec::new();
        for (&watch_id, watch) in &mut self.watches {
            if let Some(result) = watch.try_changed().transpose() {
                let response = result.unwrap_or_else(|error| Response::Error(error.into()));
                events.push(encode_json(&Event { watch_id, response }));
            }
        }
        events
    }

    /// Generates one JSON Schema whose properties describe a command, a response and an event.
    #[cfg(feature = "schemars")]
    pub fn generate_schema() -> schemars::Schema {
        #[derive(schemars::JsonSchema)]
        #[expect(dead_code, reason = "only its schema is used")]
        struct Messages {
            command: Command,
            response: Response,
            event: Event,
        }
        schemars::schema_for!(Messages)
    }

    fn dispatch(&mut self, command: Command) -> Result<Response, CommandError> {
        let device = &self.device;
        let to_unsent = |discards| if discards { Unsent::Discard } else { Unsent::Refuse };
        match command {
            Command::Read(read) => return Ok(reading::execute_read(device, &read)?),
            Command::QueueWrites(writes) => return Ok(writing::queue_writes(device, writes)?),
            Command::QueueTransaction(group) => return writing::queue_transaction(device, group),
            Command::QueueAssertion(state) => return Ok(writing::queue_assertion(device, state)?),
            Command::SaveRecord(save) => return writing::save_record(device, save),
            Command::ResolveConflict(choice) => return writing::resolve_conflict(device, choice),
            Command::RequeueWrite(requeue) => return Ok(writing::requeue_write(device, requeue)?),
            Command::GenerateId { space, is_handle } => {
                let space = device.space(space)?;
                let id = if is_handle { space.new_handle() } else { space.new_id() };
                return Ok(Response::Id(Some(id)));
            }
            Command::Watch { watch_id, read } => {
                self.watches.insert(watch_id, reading::create_watch(device, read)?);
            }
            Command::Unwatch { watch_id } => _ = self.watches.remove(&watch_id),
            Command::SubscribeView { space, name, view } => {
                device.space(space)?.subscribe(name, view)?;
            }
            Command::UnsubscribeView { space, name } => device.space(space)?.unsubscribe(name)?,
            Command::DeclareFields(set) => {
                device.space(set.space)?.declare(set.r#type, set.fields)?
            }
            Command::CreateIndex(set) => device.space(set.space)?.index(set.r#type, set.fields)?,
            Command::CreateFullTextIndex(set) => {
                device.space(set.space)?.index_full_text(set.r#type, set.fields)?;
            }
            Command::DismissWrite { write_id } => device.dismiss(sync_outbox::WriteId(write_id))?,
            Command::SetAssignedId { handle, id } => device.found(handle, id)?,
            Command::AcknowledgeLostWrites { count } => device.acknowledge_lost_writes(count)?,
            Command::SetSettings(settings) => device.set_settings(borrow_pairs(&settings))?,
            Command::EraseSpace { space, discard_unsent_writes } => {
                device.forget(space, to_unsent(discard_unsent_writes))?;
            }
            Command::EraseAll { discard_unsent_writes } => {
                device.wipe(to_unsent(discard_unsent_writes))?;
            }
            Command::LinkAccount { user, renamed_spaces } => {
                *self = Self::new(device.link_account(user, borrow_pairs(&renamed_spaces))?);
            }
        }
        Ok(Response::Done {})
    }
}

fn borrow_pairs(map: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, &str)> {
    map.iter().map(|(key, value)| (key.as_str(), value.as_str()))
}

fn encode_json(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("every map in a message has string keys")
}
