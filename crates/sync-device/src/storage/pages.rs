//! Stores the server's pages, and applies changes to the views.

use std::collections::BTreeSet;

use rusqlite::params;
use sync_client::Request;
use sync_core::{
    Gone, LimitError, Mark, Position, PullReply, RecordKey, SpaceId, View, ViewName, ViewReply,
};

use super::orphans::OrphanQuery;
use super::{Tx, bind_key, read_key, sweeping};
use super::{catalogue, effects, lost_writes, orphans, overlay, own_conflicts, saved_records};
use crate::Result;
use crate::domain::is_outdated;

/// A pull's queries about individual records, in addition to its views.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Queries {
    pub own_conflicts: Vec<RecordKey>,
    pub orphans: Option<OrphanQuery>,
}

/// The response to a pull, with the details of its request.
pub(crate) struct FetchedPull {
    pub requests: Vec<Request>,
    pub queries: Queries,
    /// The marks that the request sent.
    pub sent_marks: Vec<Mark>,
    /// The position of the server's stream, if the response states it exactly.
    pub position: Option<Position>,
    pub reply: PullReply,
}

pub(crate) fn subscribe_view(
    tx: &mut Tx,
    space: &SpaceId,
    name: &ViewName,
    view: View,
) -> Result<()> {
    // A filter that the server would reject must not be stored, or no view of the space would sync.
    serde_json::to_string(&view.filter)?.parse::<sync_core::Filter>()?;
    if let Some(record_type) = &view.record_type {
        catalogue::register_fields(tx, space, record_type, std::iter::empty())?;
    }
    tx.replica().subscribe(space, name, view)?;
    LimitError::check(
        "views of a space",
        effects::list_synced_sequences(tx, space)?.len(),
        tx.database.settings.limits.views,
    )?;
    tx.changes.wakes_sync = true;
    Ok(())
}

pub(crate) fn unsubscribe_view(tx: &mut Tx, space: &SpaceId, name: &ViewName) -> Result<()> {
    tx.replica().unsubscribe(space, name)?;
    tx.changes.wakes_sync = true;
    sweeping::start_sweep(tx, space)
}

pub(crate) fn build_queries(tx: &Tx, space: &SpaceId) -> Result<Queries> {
    Ok(Queries {
        own_conflicts: own_conflicts::list_unstored_conflicts(tx, space)?,
        orphans: orphans::build_orphan_query(tx, space)?,
    })
}

/// Stores the response to a pull, and returns whether it shows that the server has lost history. If so, the caller must
/// roll back the transaction, so that the pages do not mix with the old history.
pub(crate) fn store_pages(tx: &mut Tx, space: &SpaceId, fetched: FetchedPull) -> Result<bool> {
    let FetchedPull { requests, queries, sent_marks, position, reply } = fetched;
    for (request, view) in requests.iter().zip(reply.views) {
        match view {
            ViewReply::Page(page) => {
                let leaving = page.removed.iter().chain(&page.deleted).map(Gone::key);
                saved_records::save_leaving_records(tx, space, leaving)?;
                let names = Vec::from_iter(
                    page.records
                        .iter()
                        .filter_map(|record| Some((record.handle.clone()?, record.id.clone()))),
                );
                let deep = overlay::list_deep_overlays(tx, space, &page)?;
                let mut applied = tx.replica().apply(space, request, page)?;
                // All views are pulled together, so a page that is in order has the newest state.
                if applied.went_back {
                    return Ok(true);
                }
                for (key, before) in deep {
                    if overlay::advance_overlay(tx, space, &key, &before)? {
                        applied.changed.retain(|changed| *changed != key);
                    }
                }
                overlay::refresh_changed_records(tx, space, applied.changed)?;
                if applied.needs_sweep {
                    sweeping::start_sweep(tx, space)?;
                }
                // The create may still be pending, and would show the record a second time.
                for (handle, name) in names {
                    let effects = tx.outbox().record_name(&handle, &name)?;
                    tx.changes.wakes_sync |= !effects.changed.is_empty();
                    effects::apply_effects(tx, effects)?;
                }
            }
            ViewReply::ResetRequired(_) => tx.replica().refresh_view(space, &request.name)?,
        }
    }
    tx.replica().note(space, &sent_marks, reply.mark)?;
    if let Some(position) = position {
        lost_writes::verify_position(tx, space, position, false)?;
    }
    own_conflicts::store_own_conflicts(tx, space, reply.own_conflicts, reply.mark.sequence)?;
    if let Some(asked) = &queries.orphans {
        orphans::list_losses(tx, space, asked, reply.restore)?;
    }
    tx.outbox().record_time(tx.database.time.now())?;
    handle_views_advanced(tx, space).map(|()| false)
}

/// Drops the acknowledged writes that every view has passed, and whose result will therefore never come.
pub(super) fn handle_views_advanced(tx: &mut Tx, space: &SpaceId) -> Result<()> {
    let passed = effects::get_passed_sequence(tx, space)?.0;
    let sql = "SELECT type, id FROM device_landed WHERE space = ? AND sequence <= ?";
    let keys = Vec::from_iter(BTreeSet::from_iter(tx.select(
        sql,
        params![space.as_str(), passed],
        read_key,
    )?));
    let mut dropped = Vec::new();
    for key in keys {
        if !is_outdated(&tx.replica().known(space, &key)?) {
            let [space, record_type, id] = bind_key(space, &key);
            let sql = "DELETE FROM device_landed WHERE space = ? AND type = ? AND id = ? AND +sequence <= ?";
            tx.execute(sql, params![space, record_type, id, passed])?;
            dropped.push(key);
        }
    }
    overlay::rebuild_overlays(tx, space, &dropped)?;
    orphans::compare_orphans(tx, space)
}
