//! Erasing a space, or all of an account's data.

use std::collections::BTreeSet;

use sync_client::ReplicaState;
use sync_core::SpaceId;
use sync_outbox::WriteId;

use super::{Tx, catalogue, indexes};
use super::{effects, outcomes};
use crate::{Error, Result};

/// How erasing handles writes that the server does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    /// Fail if any writes are pending or undelivered.
    Refuse,
    /// Erase those writes too, permanently.
    Discard,
}

pub(crate) fn erase_all(tx: &mut Tx, unsent: Unsent) -> Result<()> {
    let (outbox, start) = (tx.outbox(), WriteId::default());
    let unqueued = [outbox.held_back(start, usize::MAX)?, outbox.undelivered(start, usize::MAX)?];
    let mut spaces =
        BTreeSet::from_iter([outbox.spaces()?, tx.replica().state().spaces()?].concat());
    spaces.extend(unqueued.into_iter().flatten().map(|entry| entry.space));
    spaces.extend(catalogue::list_types(tx, None)?.into_iter().map(|(space, _)| space));
    spaces.iter().try_for_each(|space| erase_space(tx, space, unsent))?;
    outcomes::forget_outcomes(tx, tx.outbox().counts()?.last_write.0)?;
    tx.execute("DELETE FROM device_setting WHERE name GLOB 'app.*'", []).map(drop)
}

pub(crate) fn erase_space(tx: &mut Tx, space: &SpaceId, unsent: Unsent) -> Result<()> {
    let effects = tx.outbox().discard(space)?;
    let orphans = tx.exists("SELECT 1 FROM device_orphan WHERE space = ?", [space.as_str()])?;
    if unsent == Unsent::Refuse && (orphans || !effects.events.is_empty()) {
        return Err(Error::Unsent(space.clone()));
    }
    tx.replica().erase(space)?;
    for table in [
        "device_shadow",
        "device_conflict",
        "device_sweep",
        "device_landed",
        "device_orphan",
        "device_history",
        "device_own_conflict",
        "device_saved_record",
    ] {
        tx.execute(&format!("DELETE FROM {table} WHERE space = ?"), [space.as_str()])?;
    }
    indexes::recreate_tables(tx, space)?;
    effects::apply_effects(tx, effects)
}
