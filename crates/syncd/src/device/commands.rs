//! The device's commands and their arguments.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand, ValueEnum};
use sync_core::{
    CandidateId, Change, FieldName, Fields, Filter, OnHeldBack, RecordId, RecordKey, RecordType,
    SpaceId, Value, ViewName,
};
use sync_device::WriteId;

use crate::arguments;

const APPLY: &str = r#"Lines:
  {"op":"create","type":"task","id":"t1","set":{"title":"Buy milk"}}
  {"op":"update","type":"task","id":"t1","set":{"done":true},"unset":["due"],"increment":{"views":1}}
  {"op":"update","type":"refund","id":"r1","set":{"status":"paid"},"expected_fields":{"status":"approved"}}
  {"op":"upsert","type":"settings","id":"me","set":{"theme":"dark"}}
  {"op":"delete","type":"task","id":"t1"}
  {"op":"assert","type":"progress","id":"film-9","kind":"position","set":{"seconds":1312}}
  {"op":"group","writes":[{"op":"create","type":"invoice","id":"i1"},{"op":"delete","type":"cart","id":"c1"}]}"#;

#[derive(Args, Clone)]
pub struct Target {
    /// The record's type
    #[arg(value_name = "TYPE")]
    pub record_type: RecordType,
    /// The record's id
    #[arg(allow_negative_numbers = true)]
    pub id: RecordId,
}

impl From<Target> for RecordKey {
    fn from(Target { record_type, id }: Target) -> Self {
        Self { record_type, id }
    }
}

#[derive(Args)]
pub struct Precondition {
    /// Reject the write unless the server's record has these values, such as '{"status": "open"}'
    #[arg(long, value_name = "JSON", value_parser = arguments::fields)]
    pub expected_fields: Option<Fields>,
}

impl Precondition {
    pub fn add_to(self, change: Change) -> Change {
        let expected_fields = self.expected_fields.as_ref().map(Fields::to_map).unwrap_or_default();
        Change { expected_fields, ..change }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum HeldBackChoice {
    /// Each becomes a conflict on its own field
    Preserve,
    /// Apply them, as if their candidate were picked
    Apply,
    /// Drop them
    Discard,
}

impl From<HeldBackChoice> for OnHeldBack {
    fn from(choice: HeldBackChoice) -> Self {
        match choice {
            HeldBackChoice::Preserve => Self::Preserve,
            HeldBackChoice::Apply => Self::Apply,
            HeldBackChoice::Discard => Self::Discard,
        }
    }
}

#[derive(Args)]
pub struct Init {
    /// The server's address, such as http://127.0.0.1:4680
    #[arg(long, value_name = "URL", required_unless_present = "guest")]
    pub server: Option<String>,
    /// From `syncd token`. The file belongs to its user permanently
    #[arg(long, env = "SYNCD_TOKEN", hide_env_values = true, required_unless_present = "guest")]
    pub token: Option<String>,
    /// Work with no account, until `login --link-account`
    #[arg(long)]
    pub guest: bool,
    /// The space to work in
    #[arg(long)]
    pub space: SpaceId,
    /// Do not subscribe to the whole space as the view "all"
    #[arg(long)]
    pub no_subscribe: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create the device's file
    #[command(after_help = r#"Example:
  syncd device ana.db init --server http://127.0.0.1:4680 --space demo \
      --token "$(syncd token --user ana --space demo)""#)]
    Init(Init),
    /// Change the server's address or the token
    #[command(group = ArgGroup::new("what").required(true).multiple(true))]
    Login {
        /// The server's address
        #[arg(long, value_name = "URL", group = "what")]
        server: Option<String>,
        /// A token for the same user
        #[arg(long, env = "SYNCD_TOKEN", hide_env_values = true, group = "what")]
        token: Option<String>,
        /// Transfer a file that has never synced to the token's user, with all its writes
        #[arg(long, requires = "token")]
        link_account: bool,
        /// With --link-account: the space's new name
        #[arg(long, requires = "link_account")]
        space: Option<SpaceId>,
    },
    /// Follow the records that match a filter
    #[command(after_help = r#"Example:
  syncd device ana.db subscribe urgent --type task --where '{"priority": {"$gte": 2}}'"#)]
    Subscribe {
        /// A name for the view. It replaces any other of this name
        name: ViewName,
        /// Only records of this type
        #[arg(long = "type", value_name = "TYPE")]
        record_type: Option<RecordType>,
        /// Only records that match
        #[arg(long = "where", value_name = "FILTER", value_parser = arguments::filter)]
        filter: Option<Filter>,
    },
    /// Stop following a view, and drop the records that are in no other view
    Unsubscribe {
        /// The view's name
        name: ViewName,
    },

    /// Create a record, and print its id
    #[command(after_help = r#"Example:
  syncd device ana.db create task '{"title": "Buy milk"}'"#)]
    Create {
        /// The record's type
        #[arg(value_name = "TYPE")]
        record_type: RecordType,
        /// Its fields
        #[arg(value_name = "JSON", value_parser = arguments::fields)]
        fields: Fields,
        /// Its id [default: a new one]
        #[arg(long, allow_negative_numbers = true)]
        id: Option<RecordId>,
        /// Let the server name it. The handle that is printed serves as its id meanwhile
        #[arg(long, conflicts_with = "id")]
        server_named: bool,
    },
    /// Edit a record
    #[command(
        override_usage = "syncd device <FILE> update <TYPE> <ID> [JSON] [--unset <FIELD>]... [--increment <FIELD=N>]... [--expected-fields <JSON>]"
    )]
    #[command(group = ArgGroup::new("edit").required(true).multiple(true))]
    #[command(after_help = r#"Example:
  syncd device ana.db update task t1 '{"done": true}' --unset due --increment views=1"#)]
    Update {
        #[command(flatten)]
        target: Target,
        /// The fields to set
        #[arg(value_name = "JSON", group = "edit", value_parser = arguments::fields)]
        fields: Option<Fields>,
        /// Make a field absent
        #[arg(long, value_name = "FIELD", group = "edit")]
        unset: Vec<FieldName>,
        /// Add to an integer
        #[arg(long, value_name = "FIELD=N", group = "edit", value_parser = arguments::increment)]
        increment: Vec<(FieldName, i64)>,
        #[command(flatten)]
        precondition: Precondition,
    },
    /// Set a record's fields, and create it if need be
    Upsert {
        #[command(flatten)]
        target: Target,
        /// The fields to set
        #[arg(value_name = "JSON", value_parser = arguments::fields)]
        fields: Fields,
        #[command(flatten)]
        precondition: Precondition,
    },
    /// Delete a record, unless it has changes that this device has not seen
    Delete {
        #[command(flatten)]
        target: Target,
        /// Delete it even if it has changed
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        precondition: Precondition,
    },
    /// Set desired values, replacing the last unsent assertion of this kind
    #[command(after_help = r#"Example:
  syncd device ana.db assert progress film-9 position '{"seconds": 1312}'"#)]
    Assert {
        #[command(flatten)]
        target: Target,
        /// Which of the record's states it is about
        kind: FieldName,
        /// The desired fields
        #[arg(value_name = "JSON", value_parser = arguments::fields)]
        fields: Fields,
    },
    /// Upsert the objects of a JSON array or a JSON Lines file: all of them, or none
    #[command(
        after_help = "Example:\n  syncd device ana.db import track track.jsonl --id-field TrackId"
    )]
    Import {
        /// The records' type
        #[arg(value_name = "TYPE")]
        record_type: RecordType,
        /// The file, or - for standard input
        #[arg(value_name = "INPUT")]
        file: PathBuf,
        /// The field whose value is the id [default: a new id for each]
        #[arg(long, value_name = "FIELD")]
        id_field: Option<FieldName>,
    },
    /// Queue the writes in a JSON Lines file: all of them, or none
    #[command(after_help = APPLY)]
    Apply {
        /// The file, or - for standard input
        #[arg(value_name = "INPUT", default_value = "-")]
        file: PathBuf,
    },

    /// Print a record, with its pending writes
    Get {
        #[command(flatten)]
        target: Target,
    },
    /// List the records on this device
    List {
        /// Only records of this type
        #[arg(value_name = "TYPE")]
        record_type: Option<RecordType>,
        /// Only records that match, such as '{"done": false}'
        #[arg(long = "where", value_name = "FILTER", value_parser = arguments::filter)]
        filter: Option<Filter>,
    },
    /// Run a SELECT. Each type is a table, with a column for each field
    #[command(
        after_help = "Example:\n  syncd device ana.db sql 'select project, count(*) from task group by project'"
    )]
    Sql {
        /// The query
        query: String,
    },
    /// Index a type by these fields together, or for `search`
    #[command(
        after_help = "Example:\n  syncd device ana.db create-index task title body --full-text"
    )]
    CreateIndex {
        /// The records' type
        #[arg(value_name = "TYPE")]
        record_type: RecordType,
        /// The fields
        #[arg(value_name = "FIELD", required = true)]
        fields: Vec<FieldName>,
        /// Make these the fields that `search` looks in
        #[arg(long)]
        full_text: bool,
    },
    /// List the records that have all these words, best first
    Search {
        /// The records' type
        #[arg(value_name = "TYPE")]
        record_type: RecordType,
        /// What to find. Case and accents are ignored, and the last word may be a prefix
        #[arg(allow_hyphen_values = true)]
        text: String,
        /// The maximum number of results
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Push and pull until there is nothing left
    Sync {
        /// Keep running, and print each change as it arrives
        #[arg(long)]
        follow: bool,
        /// Only send writes
        #[arg(long, conflicts_with = "pull_only")]
        push_only: bool,
        /// Only follow views
        #[arg(long)]
        pull_only: bool,
        /// Fail after this long without progress
        #[arg(long, default_value = "30s", value_parser = arguments::duration, conflicts_with = "follow")]
        timeout: Duration,
    },
    /// Count what is pending, undelivered and in conflict
    Status,
    /// Reset the count of writes that the server lost in a restore
    AcknowledgeLostWrites,

    /// List the open conflicts
    Conflicts,
    /// Resolve a conflict as `conflicts` last listed it. Candidates that arrived since stay open
    #[command(
        override_usage = "syncd device <FILE> resolve <TYPE> <ID> <FIELD> <--pick <CANDIDATE>|--value <JSON>> [--on-held-back <CHOICE>]"
    )]
    #[command(after_help = "Example:\n  syncd device ana.db resolve task t1 title --pick 2")]
    #[command(group = ArgGroup::new("choice").required(true))]
    Resolve {
        #[command(flatten)]
        target: Target,
        /// The conflicting field
        field: FieldName,
        /// Take this candidate, and apply the fields that it held back
        #[arg(long, value_name = "CANDIDATE", group = "choice", value_parser = arguments::candidate)]
        pick: Option<CandidateId>,
        /// Take this value, such as '"Buy oat milk"'
        #[arg(long, value_name = "JSON", group = "choice", allow_hyphen_values = true)]
        #[arg(value_parser = arguments::value)]
        value: Option<Value>,
        /// What becomes of the fields that the other candidates held back
        #[arg(long, value_name = "CHOICE", value_enum, default_value = "preserve")]
        on_held_back: HeldBackChoice,
    },
    /// List the writes that will not be sent, with their content and the reason
    Undelivered,
    /// Queue an undelivered write again
    Requeue {
        /// Its number, from `undelivered`
        #[arg(value_parser = arguments::write)]
        write: WriteId,
        /// Requeue even if it may have been applied already, and so could apply twice
        #[arg(long)]
        even_if_landed: bool,
        /// Overwrite the record, including changes that this device has not seen
        #[arg(long)]
        overwrite: bool,
    },
    /// Permanently discard an undelivered write
    Dismiss {
        /// Its number, from `undelivered`
        #[arg(value_parser = arguments::write)]
        write: WriteId,
    },
    /// Record the id that the server assigned to a create whose outcome was unknown
    Found {
        /// The handle that it was created under
        handle: RecordId,
        /// The id that the server gave it
        name: RecordId,
    },
}
