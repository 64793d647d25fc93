//! Write outcomes and sync status.

use std::sync::Arc;

use serde_json::json;
use sync_core::{FieldConflict, Host, Policy};
use sync_device::{
    Decision, Edit, Error, Link, OnConflict, Options, Outcome, Rivals, SyncOptions, Twice, WriteId,
};

use crate::harness::SyncHarness;

#[test]
fn an_outcome_can_be_awaited_and_is_still_known_after_a_restart() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    ben.set("title", "Ben's");
    ben.space.create_as("task", "taken", &json!({"by": "ben"})).unwrap();
    ben.sync();
    let writes = [
        ana.set("done", true),
        ana.set("title", "Ana's"),
        ana.space.create_as("task", "taken", &json!({})).unwrap(),
    ];
    let ids = writes.each_ref().map(|write| write.write_id());
    assert_eq!(ana.device.outcome(ids[0]).unwrap(), None);
    let waiter = std::thread::spawn(move || writes.map(|write| write.wait().unwrap()));
    ana.sync();
    let outcomes = waiter.join().unwrap();
    assert!(matches!(outcomes, [Outcome::Applied, Outcome::Contested(_), Outcome::Undelivered(_)]));

    drop(ana);
    let device = harness.open("ana", "ana").device;
    assert_eq!(ids.map(|id| device.outcome(id).unwrap().unwrap()), outcomes);
    let again = device.requeue(ids[2], Twice::Never).unwrap();
    assert_eq!(device.outcome(ids[2]).unwrap(), None);
    device.sync(harness.transport.clone(), SyncOptions::default()).unwrap();
    device.dismiss(again).unwrap();
    assert_eq!(device.outcome(ids[2]).unwrap(), Some(Outcome::Dismissed));
    assert_eq!(device.outcome(WriteId(u64::MAX)).unwrap(), Some(Outcome::Unknown));
}

#[test]
fn a_value_that_lost_to_the_servers_says_so() {
    struct ServerWins;
    impl Host for ServerWins {
        fn policy(&self, _: &FieldConflict) -> Policy {
            Policy::ServerWins
        }
    }
    let harness = SyncHarness::with(|engine| engine.with_host(Arc::new(ServerWins)));
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    ben.set("title", "Ben's");
    ben.sync();
    let write = ana.set("title", "Ana's");
    ana.sync();
    let Outcome::Contested(fields) = write.wait().unwrap() else { panic!("it lost") };
    assert_eq!((fields[0].field.as_str(), fields[0].decision), ("title", Decision::ServerWins));
    assert_eq!(ana.task("t"), Some(json!({"title": "Ben's"})));
}

#[test]
fn the_apps_merge_function_settles_what_it_can_and_the_rest_is_kept() {
    let harness = SyncHarness::new();
    let (_, mut ben) = harness.create_pair(json!({"tags": "", "title": ""}));
    let merge = |it: &Rivals| {
        let [theirs, mine] = [it.theirs?, it.mine?].map(|it| it.decode::<String>().unwrap());
        (it.field.as_str() == "tags").then(|| format!("{theirs} {mine}").as_str().into())
    };
    let options = Options { merge: Some(Arc::new(merge)), ..Options::default() };
    let mut ana = harness.open_with("ana", "ana", options);
    for field in ["tags", "title"] {
        ben.set(field, "ben");
        let edit = Edit::new().set(field, "ana").on_conflict(OnConflict::Pull);
        ana.space.update("task", "t", edit).unwrap();
    }
    ben.sync();
    ana.sync();
    assert_eq!(ana.task("t"), Some(json!({"tags": "ben ana", "title": "ben"})));
    let conflicts = ana.space.conflicts().unwrap();
    assert_eq!((conflicts.len(), conflicts[0].field.as_str()), (1, "title"));
}

#[test]
fn the_status_is_given_again_whenever_it_has_changed() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let mut statuses = ana.device.watch_status();
    let first = statuses.try_changed().unwrap().unwrap();
    assert_eq!((first.link, first.pending, first.views[0].ready), (Link::Offline, 0, false));
    ana.device.set_settings([("theme", "dark")]).unwrap();
    assert_eq!(statuses.try_changed().unwrap(), None);
    ana.space.create("task", &json!({})).unwrap();
    assert_eq!(statuses.try_changed().unwrap().unwrap().pending, 1);

    let connection = ana.device.connect(harness.transport.clone()).unwrap();
    let live = statuses.by_ref().flatten().find(|status| status.link == Link::Live).unwrap();
    assert_eq!((live.pending, live.progress.pushed, live.views[0].ready), (0, 1, true));
    drop(connection);
    assert_eq!(statuses.try_changed().unwrap().unwrap().link, Link::Offline);
}

#[test]
fn an_app_that_is_too_old_pauses_and_its_writes_go_with_a_newer_one() {
    struct Renames;
    impl Host for Renames {
        fn upgrade(&self, _: u32, change: &mut sync_core::Change) {
            let old = change.operations.remove(&"name".parse::<sync_core::FieldName>().unwrap());
            change.operations.extend(old.map(|it| ("title".parse().unwrap(), it)));
        }
    }
    let harness = SyncHarness::with(|engine| {
        engine.with_host(Arc::new(Renames)).with_schema(2).with_minimum_schema(2)
    });
    let old = harness.create_device("ana");
    old.space.create_as("task", "t", &json!({"name": "Milk"})).unwrap();
    let refused = old.device.sync(harness.transport.clone(), SyncOptions::default());
    assert!(matches!(refused, Err(Error::UpgradeRequired(_))), "{refused:?}");
    assert_eq!((old.pending(), old.undelivered().len(), harness.count_commits()), (1, 0, 0));

    let mut new = harness.open_with("ana", "ana", Options { schema: 2, ..Options::default() });
    new.sync();
    assert_eq!(new.task("t"), Some(json!({"title": "Milk"})));
}

#[test]
fn a_listener_that_panics_stops_nothing() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let _listener = ana.device.on_change(|_| panic!("the app's fault"));
    let _sync = ana.device.connect(harness.transport.clone()).unwrap();
    assert_eq!(ana.space.create("task", &json!({})).unwrap().wait().unwrap(), Outcome::Applied);
}

#[test]
fn a_requeued_write_overwrites_nothing_that_its_refusal_did_not_tell_of() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    let group = ana.space.transaction(|tx| {
        tx.update("task", "t", Edit::new().set("title", "Ana's"))?;
        tx.update("task", "absent", Edit::new().set("n", 1)).map(drop)
    });
    ana.sync();
    ben.set("title", "Ben's");
    ben.space.create_as("task", "absent", &json!({})).unwrap();
    ben.sync();
    ana.sync();
    let again = ana.device.requeue(group.unwrap().write_id(), Twice::Never).unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"title": "Ben's"})));
    // This time it was rejected because of the conflict.
    ana.device.requeue(again, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"title": "Ana's"})));

    let late = ana.set("title", "Too late").write_id();
    ben.sync();
    ben.space.delete("task", "t").unwrap();
    ben.space.create_as("task", "t", &json!({"title": "Another"})).unwrap();
    ben.sync();
    ana.sync();
    ana.device.requeue(late, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"title": "Another"})));
    assert_eq!(ana.list_causes(), ["record_exists t"]);
}

#[test]
fn a_write_that_was_held_back_does_not_pass_for_pruned_with_those_that_overtook_it() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ben.space.create_as("task", "t", &json!({"by": "ben"})).unwrap();
    ben.sync();
    let create = ana.space.create_as("task", "t", &json!({})).unwrap();
    ana.set("title", "Held back");
    ana.space.create_as("task", "overtakes", &json!({})).unwrap();
    ben.space.delete("task", "t").unwrap();
    ana.sync();
    ben.sync();
    harness.prune();
    ana.sync();
    // The first time it learns that it must know of the delete.
    ana.device.requeue(create.write_id(), sync_device::Twice::Never).unwrap();
    ana.sync();
    let again = ana.undelivered().remove(0).write;
    ana.device.requeue(again, sync_device::Twice::Never).unwrap();
    ana.sync();
    assert!(
        !ana.list_causes().iter().any(|it| it.contains("receipt_pruned")) && ana.pending() == 0
    );
    assert_eq!(harness.task("t"), Some(json!({"title": "Held back"})));
}
