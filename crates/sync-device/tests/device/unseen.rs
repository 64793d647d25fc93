//! No path overwrites a value that its user has not seen, bypasses a policy, or counts twice.

use std::sync::Arc;

use serde_json::json;
use sync_core::{FieldConflict, Host, Policy};
use sync_device::{
    Directions, Edit, Failure, FailureCode, OnConflict, Options, Pick, Rivals, Twice, Value,
};

use crate::harness::{InFlight, SyncHarness, TestDevice};

/// Each open conflict's field, with its candidates' values as JSON.
fn list_conflicts(test_device: &TestDevice) -> Vec<(String, Vec<String>)> {
    let conflicts = test_device.space.conflicts().unwrap().into_iter();
    let format = |value: Option<Value>| value.map_or("unset".into(), |value| value.to_string());
    Vec::from_iter(conflicts.map(|conflict| {
        let values = conflict.candidates.into_iter().map(|candidate| format(candidate.value));
        (conflict.field.to_string(), values.collect())
    }))
}

#[test]
fn a_retry_after_a_pull_does_not_bypass_server_wins() {
    struct FixedPrice;
    impl Host for FixedPrice {
        fn policy(&self, contest: &FieldConflict) -> Policy {
            if contest.field.as_str() == "price" { Policy::ServerWins } else { Policy::Preserve }
        }
    }
    let harness = SyncHarness::with(|engine| engine.with_host(Arc::new(FixedPrice)));
    let (ana, mut ben) = harness.create_pair(json!({"title": "Bolt", "price": 1}));
    drop(ana);
    let keep_mine = |rivals: &Rivals| rivals.mine.cloned();
    let options = Options { merge: Some(Arc::new(keep_mine)), ..Options::default() };
    let mut ana = harness.open_with("ana", "ana", options);
    ben.space.update("task", "t", Edit::of(&json!({"title": "Nut", "price": 2}))).unwrap();
    ben.sync();
    let edit = Edit::of(&json!({"title": "Screw", "price": 3})).on_conflict(OnConflict::Pull);
    ana.space.update("task", "t", edit).unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"title": "Screw", "price": 2})));
}

#[test]
fn a_requeued_edit_conflicts_with_the_same_devices_later_edit() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"title": "Milk", "state": "open"}));
    let edit = Edit::new().set("title", "Older").expect_field("state", "review");
    let rejected = ana.space.update("task", "t", edit).unwrap().write_id();
    ana.sync();
    ana.set("title", "Newer");
    ana.sync();
    ana.set("state", "review");
    ana.device.requeue(rejected, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(harness.task("t").unwrap()["title"], "Newer");
}

#[test]
fn a_requeued_edit_does_not_conflict_with_the_same_devices_earlier_edit() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"title": "Milk", "state": "open"}));
    ana.set("title", "Older");
    let edit = Edit::new().set("title", "Newer").expect_field("state", "review");
    let rejected = ana.space.update("task", "t", edit).unwrap().write_id();
    ana.sync();
    ana.set("state", "review");
    ana.device.requeue(rejected, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(
        (&harness.task("t").unwrap()["title"], list_conflicts(&ana)),
        (&json!("Newer"), vec![])
    );
}

#[test]
fn an_edit_does_not_overwrite_a_value_that_a_pending_resolve_hid() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk", "notes": "Old"}));
    ben.set("title", "Ben's");
    ben.sync();
    ana.space.update("task", "t", Edit::of(&json!({"title": "Ana's", "notes": "Held"}))).unwrap();
    ana.sync();
    let conflict = ana.space.conflicts().unwrap().remove(0);
    ana.space.resolve(&conflict, Pick::Candidate(conflict.candidates[1].id)).unwrap();
    ben.sync();
    ben.set("notes", "Ben's newer notes");
    ben.sync();
    ana.sync_only(Directions::Pull);
    assert_eq!(ana.task("t").unwrap()["notes"], "Held");
    ana.set("notes", "Ana's next edit");
    ana.sync();
    assert_eq!(harness.task("t").unwrap()["notes"], "Ben's newer notes");
    let expected = [r#""Ben's newer notes""#, r#""Ana's next edit""#].map(String::from);
    assert_eq!(list_conflicts(&ana), [("notes".into(), expected.into())]);
}

#[test]
fn two_devices_that_approve_one_refund_credit_it_once() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"state": "requested"}));
    ana.space.create_as("task", "account", &json!({"balance": 0})).unwrap();
    ana.sync();
    ben.sync();
    let approve = |test_device: &TestDevice| {
        let group = test_device.space.transaction(|tx| {
            tx.update("task", "t", Edit::new().set("state", "approved"))?;
            tx.update("task", "account", Edit::new().increment("balance", 999)).map(drop)
        });
        group.unwrap().write_id()
    };
    let (_, second) = (approve(&ana), approve(&ben));
    ana.sync();
    ben.sync();
    ben.device.requeue(second, Twice::Never).unwrap();
    ben.sync();
    assert_eq!((ben.task("account"), ben.list_causes().len()), (Some(json!({"balance": 999})), 1));

    // A form that saves the whole record makes no transition of a value that it already shows.
    ana.set("state", "paid");
    ben.set("state", "paid");
    approve(&ana);
    ana.sync();
    ben.sync();
    approve(&ben);
    ben.sync();
    assert_eq!(harness.task("account"), Some(json!({"balance": 3 * 999})));
}

#[test]
fn a_write_that_is_held_back_is_not_overlaid() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"stock": 10}));
    ben.space.create_as("sale", "s", &json!({"by": "ben"})).unwrap();
    ben.sync();
    let change_stock = |tx: &mut sync_device::Transaction, amount| {
        tx.update("task", "t", Edit::new().increment("stock", amount)).map(drop)
    };
    let sale = ana.space.transaction(|tx| {
        tx.create_as("sale", "mine", &json!({}))?;
        tx.create_as("sale", "s", &json!({"by": "ana"}))?;
        change_stock(tx, -3)
    });
    let cancellation = ana.space.transaction(|tx| {
        tx.delete("sale", "mine")?;
        change_stock(tx, 3)
    });
    _ = (sale.unwrap(), cancellation.unwrap());
    ana.sync();
    assert_eq!(ana.device.status().unwrap().held_back, 1);
    assert_eq!(ana.task("t"), Some(json!({"stock": 10})));
}

#[test]
fn a_record_that_the_server_named_shows_once_although_the_response_was_lost() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    let handle = ana.space.new_handle();
    ana.space.create_as("task", &handle, &json!({"total": 5})).unwrap();
    ana.space.update("task", &handle, Edit::new().increment("total", 1)).unwrap();
    drop(ana.send(Directions::Push));
    ana.sync_only(Directions::Pull);
    let query_total = |test_device: &TestDevice| {
        test_device.space.query::<i64>("select sum(total) from task", ())
    };
    assert_eq!((ana.list_ids().len(), query_total(&ana).unwrap()), (1, vec![6]));
    ana.sync();
    assert_eq!((ana.pending(), query_total(&ana).unwrap()), (0, vec![6]));
}

#[test]
fn two_devices_that_create_the_same_record_both_go_on_editing_it() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    for test_device in [&ana, &ben] {
        test_device.space.create_as("task", "t", &json!({"title": "Milk"})).unwrap();
    }
    ben.set("title", "Milk, 2 l");
    ana.sync();
    ben.sync();
    assert_eq!(
        (harness.task("t"), ben.list_causes()),
        (Some(json!({"title": "Milk, 2 l"})), vec![])
    );
}

#[test]
fn a_number_that_would_read_back_differently_is_rejected() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let large = std::collections::BTreeMap::from([("iccid", 89_014_103_211_118_510_720_u128)]);
    let error = ana.space.create("task", &large).unwrap_err().to_string();
    assert!(error.contains("89014103211118510720") && error.contains("text"), "{error}");
    assert_eq!(ana.pending(), 0);
}

#[test]
fn a_requeued_edit_is_not_merged_over_the_same_devices_newer_held_back_value() {
    let harness = SyncHarness::new();
    let (ana, mut ben) = harness.create_pair(json!({"title": "Milk", "notes": "Old"}));
    drop(ana);
    let keep_mine = |rivals: &Rivals| rivals.mine.cloned();
    let options = Options { merge: Some(Arc::new(keep_mine)), ..Options::default() };
    let mut ana = harness.open_with("ana", "ana", options);
    let edit = Edit::new().set("notes", "Older").expect_field("ready", true);
    let rejected = ana.space.update("task", "t", edit.on_conflict(OnConflict::Pull)).unwrap();
    ana.sync();
    ben.space.update("task", "t", Edit::of(&json!({"title": "Ben's", "ready": true}))).unwrap();
    ben.sync();
    ana.space.update("task", "t", Edit::of(&json!({"title": "Ana's", "notes": "Newer"}))).unwrap();
    ana.device.requeue(rejected.write_id(), Twice::Never).unwrap();
    ana.sync();
    let conflicts = format!("{:?}", ana.space.conflicts().unwrap());
    assert!(conflicts.contains("Newer"), "{conflicts}");
}

#[test]
fn a_held_back_assertion_that_coalesces_is_still_settled_with_its_create() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ben.space.create_as("task", "t", &json!({"by": "ben"})).unwrap();
    ben.sync();
    let create = ana.space.create_as("task", "t", &json!({})).unwrap().write_id();
    ana.space.assert("task", "t", "position", &json!({"seconds": 1})).unwrap();
    ana.sync();
    ana.space.assert("task", "t", "position", &json!({"seconds": 2})).unwrap();
    ana.device.dismiss(create).unwrap();
    ana.sync();
    assert_eq!(ana.pending(), 0);
}

#[test]
fn a_candidate_whose_receipt_was_pruned_is_withdrawn_once_its_author_may_not_read_it() {
    let rule = |json: &str| sync_core::Rule::new(json.parse().unwrap()).unwrap();
    let read = rule(r#"{"hidden_from": {"$ne": {"$claim": "sub"}}}"#);
    let rules = [("task".parse().unwrap(), sync_core::TypeRules { read, write: rule("true") })];
    let harness = SyncHarness::with(|engine| engine.with_rules(rules.into()));
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    ben.set("title", "Ben's");
    ben.sync();
    ana.set("title", "Ana's");
    drop(ana.send(Directions::Push));
    ben.set("hidden_from", "ana");
    ben.sync();
    harness.prune();
    (0..2).for_each(|_| ana.sync());
    ben.sync();
    assert_eq!(ana.list_causes(), ["receipt_pruned t", "forbidden t"]);
    assert_eq!(list_conflicts(&ben), []);
}

#[test]
fn a_create_that_a_page_has_named_is_never_said_not_to_have_landed() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    ana.space.create_as("task", ana.space.new_handle(), &json!({})).unwrap();
    drop(ana);
    std::fs::copy(harness.path("ana"), harness.path("clone")).unwrap();
    harness.open("ana", "ana").sync();
    let mut clone = harness.open("clone", "ana");
    clone.sync_only(Directions::Pull);
    let (request, _) = clone.poll_requests().remove(0);
    let too_large = Failure::new(FailureCode::TooLarge, "a proxy's limit");
    clone.receive(InFlight(request, Err(too_large.into())));
    assert!(clone.undelivered()[0].undelivered().unwrap().may_have_landed);
}

#[test]
fn a_transaction_of_one_edit_is_also_a_state_transition() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"state": "requested"}));
    for test_device in [&ana, &ben] {
        let edit = Edit::new().set("state", "approved").increment("paid", 999);
        test_device.space.transaction(|tx| tx.update("task", "t", edit).map(drop)).unwrap();
    }
    ana.sync();
    ben.sync();
    assert_eq!((&harness.task("t").unwrap()["paid"], ben.list_causes().len()), (&json!(999), 1));
}
