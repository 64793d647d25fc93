//! What a device offers, and reports, after its server was restored from a backup.

use std::sync::Arc;

use pollster::block_on;
use serde_json::json;
use sync_core::{Engine, Environment};
use sync_device::{Directions, Edit, InProcess, Pick, Twice, View, field};

use crate::harness::{SyncHarness, TestDevice};

/// Takes a backup, and returns the function that restores it.
fn take_backup(harness: &SyncHarness) -> impl FnOnce() + use<> {
    let store = harness.engine.store().clone();
    let contents = block_on(store.contents()).unwrap();
    move || block_on(store.restore(contents)).unwrap()
}

fn count_lost_writes(test_device: &TestDevice) -> u64 {
    test_device.device.status().unwrap().lost_write_count
}

fn requeue_all(test_device: &mut TestDevice) {
    for entry in test_device.undelivered() {
        test_device.device.requeue(entry.write, Twice::Never).unwrap();
    }
    test_device.sync();
}

#[test]
fn a_record_of_which_the_restore_lost_nothing_is_not_offered() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "In the backup"}));
    let restore = take_backup(&harness);
    ana.space.create_as("task", "lost", &json!({})).unwrap();
    ana.sync();
    restore();
    ben.set("title", "After the restore");
    ben.sync();
    ana.sync();
    assert_eq!(ana.list_causes(), ["server_restored lost"]);
    requeue_all(&mut ana);
    assert_eq!(harness.task("t"), Some(json!({"title": "After the restore"})));
}

#[test]
fn a_write_back_has_only_the_lost_fields_and_conflicts_with_newer_work() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Old", "size": 1}));
    let restore = take_backup(&harness);
    ana.set("title", "Lost");
    ana.sync();
    restore();
    ben.space.update("task", "t", Edit::of(&json!({"title": "Newer", "size": 2}))).unwrap();
    ben.sync();
    ana.sync();
    let operations = ana.undelivered().remove(0).mutations.remove(0).change.operations;
    assert_eq!(Vec::from_iter(operations.keys().map(|field| field.as_str())), ["title"]);
    requeue_all(&mut ana);
    assert_eq!(harness.task("t"), Some(json!({"title": "Newer", "size": 2})));
    assert_eq!(ana.space.conflicts().unwrap()[0].candidates[1].value, Some("Lost".into()));
}

#[test]
fn writing_back_a_lost_delete_does_not_erase_newer_work() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({}));
    let restore = take_backup(&harness);
    ana.space.delete("task", "t").unwrap();
    ana.sync();
    restore();
    ben.set("title", "Newer");
    ben.sync();
    ana.sync();
    assert_eq!(ana.list_causes(), ["server_restored t"]);
    requeue_all(&mut ana);
    assert_eq!(harness.task("t"), Some(json!({"title": "Newer"})));
    assert_eq!(ana.list_causes(), ["conflict t"]);
}

#[test]
fn a_lost_edit_that_moved_its_record_out_of_the_view_is_reported_until_acknowledged() {
    let harness = SyncHarness::new();
    let mut ana = harness.open("ana", "ana");
    ana.space.subscribe("open", View::all().filter(field("done").eq(false))).unwrap();
    ana.space.create_as("task", "t", &json!({"done": false})).unwrap();
    ana.sync();
    let restore = take_backup(&harness);
    ana.set("done", true);
    ana.sync();
    assert_eq!((ana.task("t"), count_lost_writes(&ana)), (None, 0));
    restore();
    ana.sync();
    drop(ana);

    let mut ana = harness.open("ana", "ana");
    ana.sync();
    assert_eq!(count_lost_writes(&ana), 1);
    ana.device.acknowledge_lost_writes(1).unwrap();
    ana.sync();
    assert_eq!(count_lost_writes(&ana), 0);
}

#[test]
fn a_restore_under_a_running_server_is_reported_although_the_log_was_pruned_since() {
    // After this many restarts the server no longer remembers which server process made the device's commits.
    for restart_count in [0, 200] {
        let mut harness = SyncHarness::new();
        let (mut ana, ben) = harness.create_pair(json!({}));
        let restore = take_backup(&harness);
        for id in ["only copy", "another"] {
            ana.space.create_as("task", id, &json!({"text": id})).unwrap();
        }
        ana.sync();
        drop((ana, ben));
        restore();
        for round in 0..restart_count.max(5) {
            if round < restart_count {
                let store = harness.engine.store().clone();
                harness.engine = Arc::new(Engine::new(store, Environment::seeded(round + 2)));
                harness.transport = InProcess::new(harness.engine.clone());
            }
            let change = json!({"op": "upsert", "type": "task", "id": "t", "set": {"n": round}});
            let changes = vec![serde_json::from_value(change).unwrap()];
            block_on(harness.engine.write(
                &crate::harness::space(),
                &"host".parse().unwrap(),
                changes,
            ))
            .unwrap();
        }
        harness.prune();

        let mut ana = harness.open("ana", "ana");
        ana.sync();
        assert_eq!(count_lost_writes(&ana), 2, "after {restart_count} restarts");
        requeue_all(&mut ana);
        assert_eq!(harness.task("only copy"), Some(json!({"text": "only copy"})));
    }
}

#[test]
fn a_device_whose_writes_are_all_in_the_backup_counts_none_as_lost() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({}));
    let restore = take_backup(&harness);
    ben.set("title", "Lost");
    ben.sync();
    ana.sync();
    restore();
    ana.sync();
    ben.sync();
    assert_eq!([&ana, &ben].map(count_lost_writes), [0, 1]);
}

#[test]
fn a_write_back_is_older_than_any_of_its_devices_other_writes() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"title": "Old"}));
    let restore = take_backup(&harness);
    ana.set("title", "Lost");
    ana.sync();
    restore();
    let edit = Edit::new().set("title", "Newer").expect_field("ready", true);
    let newer = ana.space.update("task", "t", edit).unwrap().write_id();
    ana.sync();
    ana.set("ready", true);
    ana.sync();
    ana.device.requeue_overwriting(newer, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(ana.list_causes(), ["server_restored t"]);
    requeue_all(&mut ana);
    assert_eq!(harness.task("t").unwrap()["title"], "Newer");
}

#[test]
fn no_write_back_replaces_its_devices_newer_candidate() {
    let harness = SyncHarness::new();
    let (mut ben, mut ana) = harness.create_pair(json!({"title": "Old"}));
    let restore = take_backup(&harness);
    ana.set("title", "Lost");
    ana.sync();
    restore();
    let reset = ana.send(Directions::Pull);
    ana.receive(reset);
    ana.set("title", "Newer");
    ana.sync();
    ben.set("title", "Ben's");
    ben.sync();
    requeue_all(&mut ana);
    let conflicts = format!("{:?}", ana.space.conflicts().unwrap());
    assert!(conflicts.contains("Newer"), "{conflicts}");
}

#[test]
fn a_lost_candidate_of_an_absent_field_does_not_replace_its_devices_newer_candidate() {
    let harness = SyncHarness::new();
    let (mut ben, mut ana) = harness.create_pair(json!({"title": "Old"}));
    ben.space.update("task", "t", Edit::new().unset("title")).unwrap();
    ben.sync();
    let restore = take_backup(&harness);
    ana.set("title", "Lost");
    ana.sync();
    ana.set("title", "Newer");
    restore();
    ana.sync();
    assert_eq!(ana.list_causes(), ["server_restored t"]);
    requeue_all(&mut ana);
    let conflicts = format!("{:?}", ana.space.conflicts().unwrap());
    assert!(conflicts.contains("Newer") && conflicts.contains("Lost"), "{conflicts}");
}

#[test]
fn a_resolve_from_before_a_restore_does_not_close_newer_candidates_with_the_same_ids() {
    for is_queued_first in [true, false] {
        let harness = SyncHarness::new();
        let (mut ana, mut ben) = harness.create_pair(json!({}));
        let restore = take_backup(&harness);
        let make_conflict = |first: &mut TestDevice, second: &mut TestDevice, title: &str| {
            first.set("title", "Ana's");
            second.set("title", title);
            first.sync();
            second.sync();
        };
        make_conflict(&mut ana, &mut ben, "Before");
        ana.sync();
        let conflict = ana.space.conflicts().unwrap().remove(0);
        let space = ana.space.clone();
        let resolve = || space.resolve(&conflict, Pick::Value(Some("Resolved".into()))).unwrap();
        restore();
        let rejected = is_queued_first.then(resolve);
        ana.sync();
        make_conflict(&mut ana, &mut harness.create_device("cal"), "After");
        match rejected {
            Some(write) => _ = ana.device.requeue(write.write_id(), Twice::Never).unwrap(),
            None => _ = resolve(),
        }
        ana.sync();
        let conflicts = format!("{:?}", ana.space.conflicts().unwrap());
        assert!(conflicts.contains("After"), "{conflicts}");
    }
}

#[test]
fn a_write_back_does_not_repeat_a_write_that_was_pending() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"n": 0}));
    let restore = take_backup(&harness);
    ana.space.create_as("task", "lost", &json!({"n": 1})).unwrap();
    ana.space.update("task", "t", Edit::new().increment("n", 1)).unwrap();
    ana.sync();
    for id in ["lost", "t"] {
        ana.space.update("task", id, Edit::new().increment("n", 10)).unwrap();
    }
    restore();
    ana.sync();
    (0..2).for_each(|_| requeue_all(&mut ana));
    assert_eq!(harness.task("lost"), Some(json!({"n": 11})));
    // The increment that applied after the restore is in the sum that is offered.
    assert_eq!(ana.space.conflicts().unwrap()[0].candidates[1].value, Some(11.into()));
}
