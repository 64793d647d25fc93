//! Delta pages: the net effect on a view of the commits after a cursor.

use std::collections::BTreeMap;

use super::{CursorState, ViewContext};
use crate::history::LogSegment;
use crate::store::{Budget, Head, Result, Transaction};
use crate::{Gone, Page, RecordKey, RecordState, StoredCommit};

/// Builds the pages of views that have the same record type and cursor sequence. The views share
/// one read of the log, with their budgets combined. If the pages exceed the combined budget
/// because the views overlap, the read is repeated with a single view's budget.
pub(super) async fn pages(
    tx: &mut impl Transaction,
    views: &[(&ViewContext<'_>, CursorState)],
) -> Result<Vec<Page>> {
    let Some((view_context, place)) = views.first() else { return Ok(Vec::new()) };
    let (after, record_type, share) =
        (place.mark.sequence, view_context.view.record_type.as_ref(), view_context.budget);
    let [items, bytes] = [share.items, share.bytes].map(|it| it.saturating_mul(views.len()));
    let mut budget = Budget { items, bytes };
    loop {
        let segment = LogSegment::read(tx, after, record_type, budget).await?;
        let mut changes = Changes::new();
        for entry in segment.entries.iter().filter(|entry| entry.undo.is_some()) {
            changes.entry(&entry.header.key).or_default().push(entry);
        }
        let (mut records, mut weight) = (0, 0);
        let pages = views.iter().map(|(view_context, place)| {
            let page =
                page(tx.head(), view_context, place.clone(), &segment, &changes, &mut weight);
            records += page.records.len() + page.removed.len() + page.deleted.len();
            (budget == share || (records <= items && weight <= bytes)).then_some(page)
        });
        match pages.collect() {
            Some(pages) => return Ok(pages),
            None => budget = share,
        }
    }
}

/// The commits that changed each record.
type Changes<'a> = BTreeMap<&'a RecordKey, Vec<&'a StoredCommit>>;

fn page(
    head: &Head,
    view_context: &ViewContext,
    place: CursorState,
    LogSegment { entries, states, handle_origins, end }: &LogSegment,
    changes: &Changes,
    weight: &mut usize,
) -> Page {
    // If the segment ends before the head, it may omit the caller's commits on other types. The
    // position then lags only by those commits, which affect no record of this view.
    let stream = &view_context.caller.stream;
    let authors = entries.iter().map(|entry| &entry.header.author);
    let mut own =
        authors.filter(|it| it.user == stream.user && it.device.as_ref() == Some(&stream.device));
    let position = match *end == head.mark {
        true => view_context.position,
        false => own.next_back().map_or(place.position, |author| author.position),
    };
    let mut page = view_context.page(&CursorState { mark: *end, position, ..place }, head);
    for ((&key, entries), state) in changes.iter().filter_map(|it| Some((it, states.get(*it.0)?))) {
        match &state.fields {
            Some(fields) if view_context.shows(key, fields) => {
                *weight += state.weight();
                let candidates = state.candidates.clone();
                page.records.push(view_context.record(
                    key.clone(),
                    state.version,
                    fields.clone(),
                    candidates,
                    handle_origins.get(key),
                ));
            }
            fields if was_ever_inside(view_context, entries, state.clone()) => {
                let RecordKey { record_type, id } = key.clone();
                let list = if fields.is_some() { &mut page.removed } else { &mut page.deleted };
                list.push(Gone { record_type, id, version: state.version });
            }
            _ => {}
        }
    }
    page
}

/// Returns whether the record was in the view before any of `entries`. Every intermediate state
/// counts, because a bootstrap page may have delivered it.
fn was_ever_inside(
    view_context: &ViewContext,
    entries: &[&StoredCommit],
    mut state: RecordState,
) -> bool {
    entries.iter().rev().any(|entry| {
        state = entry.before(std::mem::take(&mut state));
        state.fields.as_ref().is_some_and(|fields| view_context.shows(&entry.header.key, fields))
    })
}
