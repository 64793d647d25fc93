//! Transfers a guest's database to an account.

use std::collections::BTreeSet;

use sync_client::ReplicaState;
use sync_core::{SpaceId, UserId};

use super::{Changes, Tx, catalogue};
use crate::{Error, Result};

/// The tables that have rows for a space that has never synced, besides the outbox's and the replica's.
const TABLES: [&str; 4] = ["device_shadow", "device_table", "device_column", "device_index"];

fn list_spaces(tx: &Tx) -> Result<BTreeSet<SpaceId>> {
    let with_types = catalogue::list_types(tx, None)?.into_iter().map(|(space, _)| space);
    let mut spaces = BTreeSet::from_iter(with_types);
    for space in tx.replica().state().spaces()? {
        let state = tx.replica().state().space(&space)?;
        if !state.views.is_empty() || !state.marks.is_empty() {
            spaces.insert(space);
        }
    }
    Ok(spaces)
}

pub(crate) fn link_account(
    tx: &mut Tx,
    user: &UserId,
    renames: &[(SpaceId, SpaceId)],
) -> Result<()> {
    for space in list_spaces(tx)? {
        let state = tx.replica().state().space(&space)?;
        let has_pulled = state.history > 0 || state.views.iter().any(|view| view.cursor.is_some());
        if has_pulled || !state.marks.is_empty() || tx.outbox().may_have_sent(&space)? {
            return Err(Error::AlreadySynced(space));
        }
    }
    for (from, to) in renames.iter().filter(|(from, to)| from != to) {
        let spaces = list_spaces(tx)?;
        if !spaces.contains(from) {
            continue;
        } else if spaces.contains(to) {
            return Err(Error::SpaceInUse(to.clone()));
        }
        tx.outbox().rename_space(from, to)?;
        for table in TABLES {
            tx.execute(
                &format!("UPDATE {table} SET space = ? WHERE space = ?"),
                [to.as_str(), from.as_str()],
            )?;
        }
        tx.tables.borrow_mut().clear();
        for view in tx.replica().views(from)? {
            tx.replica().subscribe(to, &view.name, view.view)?;
        }
        tx.replica().erase(from)?;
    }
    tx.changes = Changes::of_anything();
    catalogue::advance_edition(tx)?;
    tx.set_setting("user", user.as_str())
}
