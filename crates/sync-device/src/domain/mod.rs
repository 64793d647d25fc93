//! Pure functions on records. Nothing here reads or writes the database.

mod overlay;
pub(crate) mod text;
mod write_back;

pub(crate) use overlay::{
    PendingBases, ReadSnapshot, VisibleRecord, get_reached_version, is_outdated,
};
pub(crate) use write_back::{Orphan, build_write_back, list_lost_candidates};
