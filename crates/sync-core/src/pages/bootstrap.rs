//! Bootstrap pages: the initial download of a view.
//!
//! Each page reads the view's current records in key order, so successive pages see different
//! states of the space. The cursor keeps the commit at which the bootstrap started, and the delta
//! from that commit then delivers whatever changed in the meantime.

use std::collections::BTreeSet;

use super::{CursorState, ViewContext};
use crate::filter::IndexPlan;
use crate::store::{Budget, LoadRequest, Probe, Result, Scan, Transaction};
use crate::{
    FieldIndex, Filter, Page, Record, RecordKey, RecordState, RecordType, Scope, StoredRecord,
};

/// The next batch of records that may be in the view, in key order.
struct Step {
    records: Vec<StoredRecord>,
    /// The batch is complete up to this key. `None` means that no records follow it.
    through: Option<RecordKey>,
}

pub(super) async fn page(
    tx: &mut impl Transaction,
    view_context: &ViewContext<'_>,
    mut place: CursorState,
    missed: &mut Vec<FieldIndex>,
) -> Result<Page> {
    let records = records(tx, view_context, &mut place, missed).await?;
    // The records reflect the current head, while the cursor stays at the starting commit.
    Ok(Page { records, position: view_context.position, ..view_context.page(&place, tx.head()) })
}

/// Reads the records of one page, and advances `place` past them.
pub(super) async fn records(
    tx: &mut impl Transaction,
    view_context: &ViewContext<'_>,
    place: &mut CursorState,
    missed: &mut Vec<FieldIndex>,
) -> Result<Vec<Record>> {
    // If the scope lists the readable types, scan only those, each with its own rule.
    let parts: Vec<(Option<&RecordType>, Option<&Filter>)> = match view_context.read {
        Scope::Everything => vec![(view_context.view.record_type.as_ref(), None)],
        Scope::Types(types) => {
            types.iter().map(|(record_type, rule)| (Some(record_type), Some(rule))).collect()
        }
    };
    let (mut records, mut bytes, mut steps) = (Vec::new(), 0, 0);
    let ended = 'filling: {
        for (record_type, rule) in parts {
            let reached = place.after.as_ref().map(|key| &key.record_type);
            if record_type.is_some() && record_type < reached {
                continue;
            }
            let filters = [&view_context.view.filter].into_iter().chain(rule);
            let narrowings: Vec<_> = filters
                .flat_map(|it| it.list_index_plans(record_type, tx.head(), missed))
                .collect();
            loop {
                let after = place
                    .after
                    .clone()
                    .filter(|key| record_type.is_none_or(|it| *it == key.record_type));
                let scan = Scan {
                    record_type: record_type.cloned(),
                    after,
                    tombstones: false,
                    budget: view_context.budget,
                };
                let step = step(tx, scan, &narrowings).await?;
                steps += usize::from(step.through.is_some() || !step.records.is_empty());
                for record in step.records {
                    let handle_origin = record.get_handle_origin();
                    let StoredRecord { key, state, .. } = record;
                    let weight = state.weight();
                    let RecordState { version, fields, candidates } = state;
                    if let Some(fields) = fields.filter(|fields| view_context.shows(&key, fields)) {
                        bytes += weight;
                        if !records.is_empty()
                            && (records.len() == view_context.budget.items
                                || bytes > view_context.budget.bytes)
                        {
                            break 'filling false;
                        }
                        records.push(view_context.record(
                            key.clone(),
                            version,
                            fields,
                            candidates,
                            handle_origin.as_ref(),
                        ));
                    }
                    place.after = Some(key);
                }
                let Some(through) = step.through else { break };
                place.after = Some(through);
                // Once the page is half full, most of the next batch would be read and then
                // discarded.
                if records.len() * 2 > view_context.budget.items
                    || bytes * 2 > view_context.budget.bytes
                    || steps >= view_context.work_factor
                {
                    break 'filling false;
                }
            }
        }
        true
    };
    place.after.take_if(|_| ended);
    Ok(records)
}

async fn step(tx: &mut impl Transaction, scan: Scan, narrowings: &[IndexPlan]) -> Result<Step> {
    // Choose the index plan that covers the largest key range, and then the one with fewest keys.
    let mut best: Option<(Vec<RecordKey>, Option<RecordKey>)> = None;
    for narrowing in narrowings {
        let (keys, through) = next_keys(tx, &scan, narrowing).await?;
        let reach = |keys: &[RecordKey], through: &Option<RecordKey>| {
            (through.is_none(), through.clone(), usize::MAX - keys.len())
        };
        if best.as_ref().is_none_or(|best| reach(&keys, &through) > reach(&best.0, &best.1)) {
            best = Some((keys, through));
        }
    }
    let Some((mut keys, mut through)) = best else {
        let chunk = tx.scan(&scan).await?;
        let through = chunk.items.last().filter(|_| chunk.more).map(|record| record.key.clone());
        return Ok(Step { records: chunk.items, through });
    };
    loop {
        let budget = (keys.len() > 1).then_some(scan.budget.bytes);
        let wanted = LoadRequest { records: keys, budget, ..LoadRequest::default() };
        let mut loaded = tx.load(&wanted).await?;
        if !loaded.over_budget {
            loaded.records.sort_by(|a, b| a.key.cmp(&b.key));
            return Ok(Step { records: loaded.records, through });
        }
        keys = wanted.records;
        keys.truncate((loaded.records.len() * 3 / 4).clamp(1, keys.len() - 1));
        through = keys.last().cloned();
    }
}

/// Returns the next keys that `narrowing` selects, and the key up to which that list is complete
/// (`None` if no keys follow).
async fn next_keys(
    tx: &mut impl Transaction,
    Scan { record_type, after, budget: Budget { items, .. }, .. }: &Scan,
    narrowing: &IndexPlan,
) -> Result<(Vec<RecordKey>, Option<RecordKey>)> {
    // Give each value twice its even share of the budget, since values differ in frequency.
    let limit = (items.saturating_mul(2) / narrowing.hashes.len().max(2)).max(8).min(*items);
    let probe = Probe {
        hashes: narrowing.hashes.clone(),
        record_type: record_type.clone(),
        after: after.clone(),
        limit,
    };
    let lists = if probe.hashes.is_empty() { Vec::new() } else { tx.probe(&probe).await? };
    let mut through = lists
        .iter()
        .filter(|list| list.len() == limit)
        .filter_map(|list| list.last())
        .min()
        .cloned();

    let named = narrowing.keys.iter().filter(|key| Some(*key) > after.as_ref()).cloned();
    let keys = lists
        .into_iter()
        .flatten()
        .chain(named)
        .filter(|key| through.as_ref().is_none_or(|it| key <= it));
    let mut keys = Vec::from_iter(keys.collect::<BTreeSet<_>>());
    if keys.len() > *items {
        keys.truncate(*items);
        through = keys.last().cloned();
    }
    Ok((keys, through))
}
