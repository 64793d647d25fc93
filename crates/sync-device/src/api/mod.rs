//! The public types and methods that an app uses.

mod device;
mod edit;
mod editor;
mod erase;
mod outcome;
mod read;
mod space;
mod sql;
mod status;
mod watch;
mod writing;

pub use device::{Device, Options};
pub use edit::Edit;
pub use editor::Editor;
pub use outcome::Write;
pub use read::{OpenConflict, Record};
pub use space::{Pick, Space};
pub(crate) use sql::{DEFAULT_SEARCH_LIMIT, create_query};
pub use status::{Status, ViewStatus};
pub(crate) use watch::Signal;
pub use watch::Watch;
pub use writing::{Bulk, Transaction};
