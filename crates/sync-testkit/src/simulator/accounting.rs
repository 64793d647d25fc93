//! Checks that no write is silently lost or duplicated, independently of the merge rules.
//!
//! Every value or increment that a user wrote is, at the end, in a record, a conflict or an undelivered
//! write exactly once. Otherwise it was replaced by somebody who had seen it or had asked to overwrite,
//! or was lost to a configured policy, or the app was told of its loss.
//!
//! Each value is a number that is written once per run. Each increment is a distinct power of four,
//! so a counter's value shows which increments were applied and how often.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value as Json, json};
use sync_core::{
    Change, Commit, Kind, MutationId, OnHeldBack, Operation, RecordState, StoredCandidate,
};

use super::Result;
use super::model::decode_fields;

/// The field that is incremented.
pub const COUNTER: &str = "n";
/// The counter bits that no single increment sets. A set bit indicates a duplicated increment.
pub const DOUBLED: i64 = 0x2aaa_aaaa_aaaa_aaaa;

/// A value or increment that is unique within the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Value(i64),
    Increment(i64),
}

pub type Items = BTreeSet<Item>;

/// Returns the items in a field's value. A merged value contains the items of both sides.
pub fn list_items(field: &str, value: &Json) -> Vec<Item> {
    match (value.as_i64(), value.as_object()) {
        (Some(sum), _) if field == COUNTER => {
            let increments = (0..31).map(|index| 1 << (2 * index));
            increments.filter(|amount| sum & (3 * amount) != 0).map(Item::Increment).collect()
        }
        (Some(number), _) => vec![Item::Value(number)],
        (_, Some(sides)) => sides.values().flat_map(|side| list_items(field, side)).collect(),
        _ => Vec::new(),
    }
}

pub fn list_operation_items(field: &str, operation: &Operation) -> Vec<Item> {
    match operation {
        Operation::Set(value) => list_items(field, &json!(value)),
        Operation::Increment(amount) => list_items(field, &json!(amount)),
        Operation::Unset => Vec::new(),
    }
}

pub fn list_change_items(change: &Change) -> impl Iterator<Item = Item> {
    let operations = change.operations.iter();
    operations.flat_map(|(field, operation)| list_operation_items(field.as_str(), operation))
}

/// The items of a change, without those that a merge has added to it.
pub fn list_unmerged_items(change: &Change) -> impl Iterator<Item = Item> {
    change.operations.iter().flat_map(|(field, operation)| {
        let Operation::Set(value) = operation else {
            return list_operation_items(field.as_str(), operation);
        };
        let value = json!(value);
        let own = std::iter::successors(Some(&value), |merged| merged.get("mine")).last();
        list_items(field.as_str(), own.unwrap_or(&value))
    })
}

/// The items that have been displayed to a user.
#[derive(Clone, Default)]
pub struct Seen {
    /// Items displayed in a field or as a candidate.
    pub values: Items,
    /// Items listed under a candidate. Seeing one there permits deleting or discarding it, but not
    /// replacing it.
    pub held_back: Items,
}

/// What a mutation's author had seen, and whether they asked to overwrite.
#[derive(Clone, Default)]
pub struct Intent {
    pub seen: Seen,
    pub overwrites: bool,
}

/// The items of a record, each mapped to its field.
#[derive(Default)]
struct Contents {
    in_fields: BTreeMap<Item, String>,
    everywhere: BTreeMap<Item, String>,
}

fn list_candidate_operations(candidate: &StoredCandidate) -> Vec<(&str, Operation)> {
    let held_back = candidate.held_back().map(|(field, held)| (field.as_str(), held.clone()));
    held_back.chain([(candidate.field.as_str(), candidate.to_operation())]).collect()
}

impl Contents {
    fn read(state: &RecordState) -> Self {
        let mut contents = Self::default();
        for (field, value) in decode_fields(state).as_object().into_iter().flatten() {
            let items = list_items(field, value).into_iter();
            contents.in_fields.extend(items.map(|item| (item, field.clone())));
        }
        contents.everywhere = contents.in_fields.clone();
        for (field, operation) in state.candidates.iter().flat_map(list_candidate_operations) {
            let items = list_operation_items(field, &operation).into_iter();
            contents.everywhere.extend(items.map(|item| (item, field.into())));
        }
        contents
    }
}

#[derive(Default)]
pub struct Accounts {
    pub intents: HashMap<MutationId, Intent>,
    /// The latest mutation that was queued with each item.
    pub carriers: BTreeMap<Item, MutationId>,
    /// Items that were legitimately replaced, or lost to a policy.
    pub replaced: Items,
    /// Items of undelivered writes that a user dismissed.
    pub dismissed: Items,
    /// The dismissed items that were reported as definitely not applied.
    pub never_landed: Items,
    /// Items that a merge reintroduced as its other side after they had left the record.
    merged_copies: Items,
    /// Every item that the server has ever stored. The next field is this set as of the last restore.
    stored: Items,
    pub stored_before_restore: Items,
}

impl Accounts {
    pub fn record_restore(&mut self) {
        self.stored_before_restore = self.stored.clone();
    }

    /// Accounts for every item that `commit` removes from a record. `sent` is `None` for a host
    /// write, which overwrites.
    pub fn add_commit(&mut self, commit: &Commit, sent: Option<&Change>) -> Result {
        let (before, after) = (Contents::read(&commit.before), Contents::read(&commit.after));
        for (item, field) in &before.everywhere {
            let is_gone = !after.everywhere.contains_key(item);
            let has_left_field =
                before.in_fields.contains_key(item) && !after.in_fields.contains_key(item);
            if !is_gone && !has_left_field {
                continue;
            }
            let may_remove = |sent| self.may_remove(commit, sent, (*item, field), &after);
            if sent.is_none_or(may_remove) {
                self.replaced.insert(*item);
                continue;
            }
            // A withdrawal returns its items to their device, which must still account for them.
            let is_handed_back = sent.is_some_and(|sent| {
                matches!(sent.kind, Kind::Withdraw(_))
                    && list_change_items(sent).any(|withdrawn| withdrawn == *item)
            });
            // A merge may have copied it from a history that a restore has since erased.
            let is_stray_copy = self.stored_before_restore.contains(item)
                && decode_fields(&commit.before)[field].is_object()
                && self.merged_copies.contains(item);
            let was_replaced = self.replaced.contains(item) && !has_left_field;
            ensure!(
                !is_gone || is_handed_back || was_replaced || is_stray_copy,
                "removes {item:?} from {field}, and its writer had not seen it or did not mean to"
            );
        }
        let is_new = |item: &&Item| !before.in_fields.contains_key(item);
        after.in_fields.keys().filter(is_new).for_each(|item| _ = self.replaced.remove(item));
        let own = Items::from_iter(sent.into_iter().flat_map(list_unmerged_items));
        let merged =
            sent.into_iter().flat_map(list_change_items).filter(|item| !own.contains(item));
        self.merged_copies.extend(merged.filter(|item| !before.everywhere.contains_key(item)));
        self.stored.extend(after.everywhere.keys());

        let policy = sent.and_then(|sent| sent.operations.get("server_wins"));
        if let Some(operation) = policy.filter(|_| commit.receipt.refusal.is_none()) {
            let items = list_operation_items("server_wins", operation).into_iter();
            self.replaced.extend(items.filter(|item| !after.everywhere.contains_key(item)));
        }
        Ok(())
    }

    fn may_remove(
        &self,
        commit: &Commit,
        sent: &Change,
        (item, field): (Item, &str),
        after: &Contents,
    ) -> bool {
        // Withdrawals are generated by the device, so they have no user intent.
        let unaware = Intent::default();
        let own = self.intents.get(&commit.author.mutation).unwrap_or(&unaware);
        let has_seen = |intent: &Intent| intent.overwrites || intent.seen.values.contains(&item);
        let has_seen_held = own.seen.held_back.contains(&item);
        let is_targeted = sent.operations.get(field).is_some_and(Operation::replaces);
        let may_remove_directly = match &sent.kind {
            Kind::Delete => has_seen(own) || has_seen_held,
            _ if is_targeted => has_seen(own) || field == "client_wins",
            Kind::Resolve(resolution) => {
                resolution.on_held_back == OnHeldBack::Discard
                    && has_seen_held
                    && !Contents::read(&commit.before).in_fields.contains_key(&item)
            }
            _ => false,
        };
        // An operation that was held back may have replaced it, on its own writer's behalf.
        let held_writers = commit.closed().flat_map(|candidate| {
            let held = candidate.held_back().filter(|(name, _)| name.as_str() == field);
            held.flat_map(|(_, operation)| {
                let items = list_operation_items(field, operation);
                let is_kept = items.iter().all(|item| {
                    after.everywhere.contains_key(item)
                        || list_change_items(sent).any(|sent| sent == *item)
                });
                let carriers = items.into_iter().filter_map(|item| self.carriers.get(&item));
                carriers
                    .chain([&candidate.author.mutation])
                    .filter(move |_| is_kept && operation.replaces())
            })
        });
        may_remove_directly
            || held_writers
                .filter_map(|mutation| self.intents.get(mutation))
                .any(|intent| has_seen(intent) || field == "client_wins")
    }

    /// Returns the items of `written` that are neither in the final `states` nor otherwise accounted for.
    pub fn list_missing(&self, written: &Items, states: &[&RecordState]) -> Vec<Item> {
        let contents = Vec::from_iter(states.iter().map(|state| Contents::read(state)));
        let is_accounted_for = |item: &Item| {
            self.replaced.contains(item)
                || self.dismissed.contains(item)
                || contents.iter().any(|record| record.everywhere.contains_key(item))
        };
        written.iter().copied().filter(|item| !is_accounted_for(item)).collect()
    }

    /// Checks that no item is in two records, in a record and an undelivered write, or waiting to
    /// be added again.
    pub fn check_no_duplicates(&self, states: &[&RecordState]) -> Result {
        let mut found = self.never_landed.clone();
        for state in states {
            let contents = Contents::read(state);
            for item in contents.everywhere.keys() {
                ensure!(found.insert(*item), "{item:?} exists twice");
            }
            let counter = decode_fields(state)[COUNTER].as_i64().unwrap_or(0);
            ensure!(counter & DOUBLED == 0, "the counter {counter} has an increment twice");
            for (_, operation) in state.candidates.iter().flat_map(list_candidate_operations) {
                let Operation::Increment(amount) = operation else { continue };
                ensure!(amount & (counter | DOUBLED) == 0, "{amount} would be added twice");
            }
        }
        Ok(())
    }
}
