//! Serves the pages of views: first a bootstrap of the current records, then deltas from the log.

mod bootstrap;
mod cursor;
mod delta;
mod queries;
mod tail;

use std::collections::{BTreeMap, HashMap};

use crate::record::HandleOrigin;
use crate::store::{Budget, Head, LoadRequest, Result, Transaction};
use crate::{
    Caller, Candidate, Conflict, FieldIndex, Fields, Mark, Operation, Page, Position, Pull,
    PullReply, Record, RecordKey, ResetReason, Scope, Sequence, StoredCandidate, Tag, Version,
    View, ViewReply,
};
use cursor::{Binding, CursorState};
pub use queries::MAX_QUERIED_RECORDS;
pub(crate) use queries::{answer_queries, has_queries};
pub use tail::Tail;

/// The size limits of a pull response. They are divided among the views of the pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageBudget {
    /// Records in a bootstrap page, or commits in a delta. A group is never split.
    pub records: usize,
    /// Bytes of records. A single record or group that is larger gets a page of its own.
    pub bytes: usize,
    /// The multiple of these limits that the server may read to fill a page of a selective view.
    pub work_factor: usize,
}

impl Default for PageBudget {
    fn default() -> Self {
        Self { records: 2000, bytes: 2 << 20, work_factor: 10 }
    }
}

/// A view, with the permissions and budget of the caller that reads it.
struct ViewContext<'a> {
    view: &'a View,
    read: &'a Scope,
    caller: &'a Caller,
    binding: Binding,
    /// The caller's current stream position.
    position: Position,
    budget: Budget,
    work_factor: usize,
}

impl ViewContext<'_> {
    fn shows(&self, key: &RecordKey, fields: &Fields) -> bool {
        self.view.contains(key, fields) && self.read.allows(key, fields)
    }

    fn record(
        &self,
        key: RecordKey,
        version: Version,
        fields: Fields,
        candidates: Vec<StoredCandidate>,
        handle_origin: Option<&HandleOrigin>,
    ) -> Record {
        let stream = &self.caller.stream;
        let mut conflicts = BTreeMap::<_, Vec<_>>::new();
        for candidate in candidates {
            if !candidate.is_visible_to(&stream.user, self.read, &key, &fields) {
                continue;
            }
            let held_back =
                candidate.held_back().map(|(field, op)| (field.clone(), op.clone())).collect();
            let StoredCandidate { id, field, mut value, increment, author, .. } = candidate;
            if let Some(amount) = increment {
                let current = fields.get(field.as_str());
                value = Operation::Increment(amount).result(current.as_ref()).unwrap_or(current);
            }
            let candidate = Candidate { id, value, increment, user: author.user, held_back };
            conflicts.entry(field).or_default().push(candidate);
        }
        let conflicts = conflicts
            .into_iter()
            .map(|(field, candidates)| Conflict { field, candidates })
            .collect();
        let handle = handle_origin
            .filter(|origin| origin.stream == *stream)
            .map(|origin| origin.handle.clone());
        let RecordKey { record_type, id } = key;
        Record { record_type, id, version, fields, conflicts, handle }
    }

    /// Returns an empty page whose cursor is at `place`.
    fn page(&self, place: &CursorState, head: &Head) -> Page {
        let bootstrapping = place.after.is_some();
        Page {
            view: self.view.fingerprint(),
            cursor: place.to_cursor(&self.binding, &self.caller.stream, head),
            more: bootstrapping || place.mark.sequence < head.mark.sequence,
            synced: (!bootstrapping).then_some(place.mark.sequence),
            position: place.position,
            records: Vec::new(),
            removed: Vec::new(),
            deleted: Vec::new(),
        }
    }
}

/// Returns the sequences of the log entries that [`is_of_this_history`] needs to verify `marks`.
pub(crate) fn commits_to_check(head: &Head, marks: impl Iterator<Item = Mark>) -> Vec<Sequence> {
    let in_log = head.horizon.sequence.next()..head.mark.sequence;
    let mut sequences: Vec<_> =
        marks.map(|mark| mark.sequence).filter(|it| in_log.contains(it)).collect();
    sequences.sort();
    sequences.dedup();
    sequences
}

/// False if the space's history provably lacks `mark`.
pub(crate) fn is_of_this_history(head: &Head, tags: &HashMap<Sequence, Tag>, mark: Mark) -> bool {
    (mark.sequence < head.horizon.sequence && head.lineage.may_include(mark))
        || mark == head.horizon
        || mark == head.mark
        || tags.get(&mark.sequence) == Some(&mark.tag)
}

/// False if the space's history provably lacks any of `marks`.
pub(crate) async fn has_marks(tx: &mut impl Transaction, marks: &[Mark]) -> Result<bool> {
    let commits = commits_to_check(tx.head(), marks.iter().copied());
    let loaded = tx.load(&LoadRequest { commits, ..LoadRequest::default() }).await?;
    let tags = loaded.entries.iter().map(|entry| (entry.header.sequence, entry.tag)).collect();
    Ok(marks.iter().all(|mark| is_of_this_history(tx.head(), &tags, *mark)))
}

/// Returns the records of `view`, ignoring read permissions. Stops soon after the count exceeds
/// `limit`.
pub(crate) async fn matching(
    tx: &mut impl Transaction,
    caller: &Caller,
    view: &View,
    limit: usize,
    PageBudget { records: items, bytes, work_factor }: PageBudget,
    missed: &mut Vec<FieldIndex>,
) -> Result<Vec<Record>> {
    let (read, budget) = (&Scope::Everything, Budget { items, bytes });
    let binding = Binding::new(view, read, &caller.stream, 0, tx.head());
    let view_context =
        ViewContext { view, read, caller, binding, position: Position::ZERO, budget, work_factor };
    let (mut place, mut records) =
        (CursorState::start(tx.space(), view_context.position, tx.head()), Vec::new());
    loop {
        records.extend(bootstrap::records(tx, &view_context, &mut place, missed).await?);
        if place.after.is_none() || records.len() > limit {
            return Ok(records);
        }
    }
}

/// Reads the next page of each view in one transaction. Appends to `missed` the indexes that would
/// have sped up the read but are not ready.
pub(crate) async fn serve(
    tx: &mut impl Transaction,
    caller: &Caller,
    pull: &Pull,
    schema: u32,
    budget: PageBudget,
    missed: &mut Vec<FieldIndex>,
) -> Result<PullReply> {
    let head = tx.head().clone();
    let places =
        pull.views.iter().map(|follow| follow.cursor.as_ref().map(CursorState::from_cursor));
    let places: Vec<_> = places.collect();
    let marks = || {
        places.iter().flatten().flatten().map(|place| place.mark).chain(pull.marks.iter().copied())
    };
    let commits = commits_to_check(&head, marks());
    let streams = vec![caller.stream.clone()];
    let loaded = tx.load(&LoadRequest { streams, commits, ..LoadRequest::default() }).await?;
    let tags = loaded.entries.iter().map(|entry| (entry.header.sequence, entry.tag)).collect();
    let position = loaded.streams.first().map_or(Position::ZERO, |(_, state)| state.position);

    let share = |whole: usize| (whole / pull.views.len().max(1)).max(1);
    let items = share(budget.records).min(pull.max_records.unwrap_or(usize::MAX)).max(1);
    let (work_factor, budget) = (budget.work_factor, Budget { items, bytes: share(budget.bytes) });
    let views = || pull.views.iter().map(|follow| &follow.view);
    let scopes = Vec::from_iter(views().map(|view| caller.read.of_type(view.record_type.as_ref())));
    let lenses = Vec::from_iter(views().zip(&scopes).map(|(view, read)| {
        let binding = Binding::new(view, read, &caller.stream, schema, &head);
        ViewContext { view, read, caller, binding, position, budget, work_factor }
    }));

    let (mut replies, mut deltas) = (BTreeMap::new(), BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
    for (index, (view_context, place)) in lenses.iter().zip(&places).enumerate() {
        let start = CursorState::start(&pull.space, position, &head);
        // The mark of a cursor from another space refers to another log, so it cannot show that
        // this history diverged.
        let own = place.iter().flatten().filter(|place| place.space == start.space);
        let mut marks = own.map(|place| place.mark).chain(pull.marks.iter().copied());
        let place = match place {
            _ if !marks.all(|mark| is_of_this_history(&head, &tags, mark)) => {
                Err(ResetReason::HistoryDiverged)
            }
            None => Ok(start),
            Some(None) => Err(ResetReason::ViewChanged),
            // A space that was never written has no secret, so anybody could forge a cursor from
            // that time. A device with such a cursor has no records yet, so start a bootstrap.
            Some(Some(place))
                if place.space == start.space
                    && place.mark.sequence == Sequence::ZERO
                    && head.mark.sequence > Sequence::ZERO =>
            {
                Ok(start)
            }
            Some(Some(place)) => match place.outdated_by(&start, &view_context.binding, &head) {
                Some(reason) => Err(reason),
                None if place.after.is_some() => Ok(place.clone()),
                None => {
                    let alike = deltas.entry((&view_context.view.record_type, place.mark.sequence));
                    alike.or_default().extend([(index, (view_context, place.clone()))]);
                    continue;
                }
            },
        };
        let reply = match place {
            Ok(place) => ViewReply::Page(bootstrap::page(tx, view_context, place, missed).await?),
            Err(reason) => ViewReply::ResetRequired(reason),
        };
        replies.insert(index, reply);
    }
    for (indexes, alike) in deltas.into_values() {
        let pages = delta::pages(tx, &alike).await?;
        replies.extend(indexes.into_iter().zip(pages.into_iter().map(ViewReply::Page)));
    }
    let views = replies.into_values().collect();
    Ok(PullReply { mark: head.mark, views, own_conflicts: Vec::new(), restore: Vec::new() })
}
