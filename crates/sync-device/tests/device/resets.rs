//! Views that must start again, and a server that was restored.

use pollster::block_on;
use serde_json::json;
use sync_core::PageBudget;
use sync_device::{Directions, Edit, Request, Twice};

use crate::harness::{InFlight, SyncHarness, space};

#[test]
fn after_a_reset_old_rows_stay_until_the_bootstrap_ends_and_pending_writes_survive() {
    let harness = SyncHarness::with(|engine| {
        engine.with_page_budget(PageBudget { records: 2, ..PageBudget::default() })
    });
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ["a", "b", "c", "gone"]
        .iter()
        .for_each(|id| _ = ana.space.create_as("task", id, &json!({})).unwrap());
    ana.sync();
    ben.space.delete("task", "gone").unwrap();
    ben.sync();
    harness.prune();
    ana.space.update("task", "c", Edit::new().set("mine", true)).unwrap();

    for _reset_and_first_page in 0..2 {
        let answer = ana.send(Directions::Pull);
        ana.receive(answer);
        assert_eq!((ana.list_ids().len(), ana.device.status().unwrap().views[0].ready), (4, false));
    }
    ana.sync_only(Directions::Pull);
    assert_eq!(
        (ana.list_ids().len(), ana.task("gone"), ana.task("c")),
        (3, None, Some(json!({"mine": true})))
    );
}

#[test]
fn a_device_notices_a_restored_server_converges_and_lists_what_only_it_had() {
    for prune_everything in [false, true] {
        let harness = SyncHarness::new();
        let mut ana = harness.create_device("ana");
        for id in ["same", "edited", "deleted", "contested"] {
            ana.space.create_as("task", id, &json!({"n": 0})).unwrap();
        }
        ana.sync();
        let backup = block_on(harness.engine.store().contents()).unwrap();
        ana.space.create_as("task", "new", &json!({"n": 1})).unwrap();
        ana.space.update("task", "edited", Edit::new().set("n", 1)).unwrap();
        ana.space.update("task", "contested", Edit::new().set("n", 1)).unwrap();
        ana.space.delete("task", "deleted").unwrap();
        ana.sync();
        // This is based on version 2, a number that the restored server is about to use again.
        ana.space.update("task", "contested", Edit::new().set("n", 2)).unwrap();

        block_on(harness.engine.store().restore(backup)).unwrap();
        let mut ben = harness.create_device("ben");
        ben.sync();
        ben.space.update("task", "contested", Edit::new().set("n", "ben's")).unwrap();
        (0..10).for_each(|n| _ = ben.space.upsert("task", "busy", &json!({"n": n})).unwrap());
        ben.sync();
        if prune_everything {
            // No tag can be checked any more, but a bootstrap brings versions that went back.
            harness.prune();
            ana.sync_only(Directions::Pull);
        }
        ana.sync();
        ben.sync();

        assert_eq!((ana.list_ids(), ana.task("edited")), (ben.list_ids(), Some(json!({"n": 0}))));
        assert_eq!(
            (harness.task("contested"), ana.space.conflicts().unwrap().len()),
            (Some(json!({"n": "ben's"})), 1)
        );
        let mut causes = ana.list_causes();
        causes.retain(|cause| !cause.ends_with("contested"));
        causes.sort();
        assert_eq!(
            causes,
            ["server_restored deleted", "server_restored edited", "server_restored new"]
        );

        for entry in ana.undelivered() {
            ana.device.requeue(entry.write, Twice::Never).unwrap();
        }
        ana.sync();
        assert_eq!(
            ["new", "edited", "deleted"].map(|id| harness.task(id)),
            [Some(json!({"n": 1})), Some(json!({"n": 1})), None]
        );
        assert_eq!(
            block_on(harness.engine.head(&space())).unwrap().epoch.0,
            0,
            "it needed nobody's help"
        );
    }
}

#[test]
fn no_push_goes_out_between_hearing_of_a_restore_and_forgetting_the_old_bases() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.create_as("task", "t1", &json!({"n": 0})).unwrap();
    ana.sync();
    let backup = block_on(harness.engine.store().contents()).unwrap();
    ana.space.update("task", "t1", Edit::new().set("n", 1)).unwrap();
    ana.sync();
    block_on(harness.engine.store().restore(backup)).unwrap();
    let mut ben = harness.create_device("ben");
    ben.sync();
    ["first", "ben's"]
        .iter()
        .for_each(|n| _ = ben.space.update("task", "t1", Edit::new().set("n", n)).unwrap());
    ben.space.create_as("task", "t2", &json!({})).unwrap();
    ben.sync();

    let InFlight(id, diverged) = ana.send(Directions::Both);
    ana.space.update("task", "t1", Edit::new().set("n", 2)).unwrap();
    ana.syncer.handle_reply(id, diverged).unwrap();
    let (_, Request::Push(push)) = ana.poll_requests().remove(0) else { panic!() };
    assert_eq!(push.writes[0].mutations[0].base.0, 0);
}

#[test]
fn candidates_that_a_restored_server_lost_are_listed_with_what_they_held_back() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ben.space.create_as("task", "t1", &json!({"text": "ben's"})).unwrap();
    ben.sync();
    let backup = block_on(harness.engine.store().contents()).unwrap();
    ana.space.upsert("task", "t1", &json!({"text": "ana's essay", "note": "held"})).unwrap();
    ana.sync();
    let conflicts = ana.space.conflicts().unwrap();
    block_on(harness.engine.store().restore(backup)).unwrap();
    ana.sync();
    assert_eq!(
        (ana.space.conflicts().unwrap(), ana.list_causes()),
        (vec![], vec!["server_restored t1".into()])
    );

    ana.device.requeue(ana.undelivered()[0].write, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(ana.space.conflicts().unwrap()[0].candidates, conflicts[0].candidates);
}

#[test]
fn a_record_that_is_a_tombstone_in_the_backup_can_be_written_back() {
    let harness = SyncHarness::new();
    let mut ana = harness.open("ana", "ana");
    ana.space.create_as("task", "t1", &json!({})).unwrap();
    ana.space.delete("task", "t1").unwrap();
    ana.sync();
    let backup = block_on(harness.engine.store().contents()).unwrap();
    let mut ben = harness.create_device("ben");
    ben.sync();
    ben.space.create_as("task", "t1", &json!({"life": 2})).unwrap();
    ben.sync();
    block_on(harness.engine.store().restore(backup)).unwrap();
    ben.sync();
    ben.device.requeue(ben.undelivered()[0].write, Twice::Never).unwrap();
    ben.sync();
    assert_eq!(harness.task("t1"), Some(json!({"life": 2})));
}

#[test]
fn a_sync_ends_when_a_restore_took_a_commit_that_only_a_dropped_page_had_named() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({}));
    let backup = block_on(harness.engine.store().contents()).unwrap();
    ben.set("n", 1);
    ben.sync();
    let InFlight(id, reply) = ana.send(Directions::Pull);
    ana.syncer.handle_reply(id, reply).unwrap();
    ana.space.subscribe("tasks", sync_device::View::of("task")).unwrap();
    block_on(harness.engine.store().restore(backup)).unwrap();

    ana.finish();
    assert_eq!(ana.task("t"), Some(json!({})));
}
