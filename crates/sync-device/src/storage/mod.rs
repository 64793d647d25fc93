//! The database: its schema, its transactions, and all SQL on the device's own tables.

pub(crate) mod catalogue;
mod changes;
mod columns;
mod database;
pub(crate) mod effects;
pub(crate) mod erasing;
mod functions;
pub(crate) mod indexes;
pub(crate) mod linking;
pub(crate) mod lost_writes;
mod orphans;
pub(crate) mod outcomes;
pub(crate) mod overlay;
mod own_conflicts;
pub(crate) mod pages;
pub(crate) mod queueing;
pub(crate) mod reading;
mod replica;
pub(crate) mod requeueing;
mod rows;
mod saved_records;
pub(crate) mod schema;
mod shadows;
pub(crate) mod sweeping;
pub(crate) mod sync_steps;
pub(crate) mod tables;
mod transaction;

pub use changes::{Changes, Listener};
pub(crate) use changes::{TableChange, TableChanges};
pub(crate) use database::{Configuration, Database, Platform, configure_connection};
pub use erasing::Unsent;
pub use outcomes::{ContestedField, Outcome};
pub(crate) use queueing::{Draft, Group};
pub(crate) use transaction::Tx;
use transaction::{bind_key, read_key};
