//! Drops the records that are no longer in a view, in steps, so that local writes can run between them.
//!
//! A *sweep* scans a space after an `unsubscribe`, and at the end of a bootstrap after a reset. Its position is stored,
//! so the next sync finishes one that was interrupted. Until it has ended, old records may still be visible, and the
//! space's views count as not ready.

use sync_core::SpaceId;

use super::{Tx, bind_key, overlay, pages, read_key, saved_records};
use crate::Result;

pub(crate) fn is_sweeping(tx: &Tx, space: &SpaceId) -> Result<bool> {
    tx.exists("SELECT 1 FROM device_sweep WHERE space = ?", [space.as_str()])
}

/// Restarts the sweep from the first record, and runs its first step.
pub(super) fn start_sweep(tx: &mut Tx, space: &SpaceId) -> Result<()> {
    tx.execute("REPLACE INTO device_sweep VALUES (?, NULL, NULL)", [space.as_str()])?;
    take_sweep_step(tx, space).map(drop)
}

/// Returns whether there is more to do.
pub(crate) fn take_sweep_step(tx: &mut Tx, space: &SpaceId) -> Result<bool> {
    if !is_sweeping(tx, space)? {
        return Ok(false);
    }
    let sql = "SELECT type, id FROM device_sweep WHERE space = ? AND id IS NOT NULL";
    let after = tx.select(sql, [space.as_str()], read_key)?.pop();
    let (expired, last) =
        tx.replica().find_expired(space, after.as_ref(), tx.database.step_records)?;
    saved_records::save_leaving_records(tx, space, expired.iter().cloned())?;
    let applied = tx.replica().release_expired(space, expired)?;
    overlay::refresh_changed_records(tx, space, applied.changed)?;
    if let Some(last) = &last {
        tx.execute("REPLACE INTO device_sweep VALUES (?, ?, ?)", bind_key(space, last))?;
        return Ok(true);
    }
    tx.execute("DELETE FROM device_sweep WHERE space = ?", [space.as_str()])?;
    pages::handle_views_advanced(tx, space).map(|()| false)
}
