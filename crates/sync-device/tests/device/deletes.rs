//! A concurrent delete and edit of one record.

use serde_json::json;
use sync_device::{Directions, Edit, Twice, View, field};

use crate::harness::SyncHarness;

#[test]
fn a_delete_that_missed_an_edit_is_undelivered_and_the_record_reappears() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Note"}));
    let delete = ana.space.delete("task", "t").unwrap().write_id();
    ben.set("text", "Two pages");
    ben.sync();
    ana.sync();
    let expected = Some(json!({"title": "Note", "text": "Two pages"}));
    assert_eq!((harness.task("t"), ana.task("t")), (expected.clone(), expected));
    assert_eq!(ana.list_causes(), ["conflict t"]);

    // A requeue is based on what the device shows, which lacks the third page.
    ben.set("text", "Three pages");
    ben.sync();
    let delete = ana.device.requeue(delete, Twice::Never).unwrap();
    ana.sync();
    assert_eq!(ana.task("t").unwrap()["text"], "Three pages");
    ana.device.requeue(delete, Twice::Never).unwrap();
    ana.sync();
    assert_eq!((harness.task("t"), ana.list_causes()), (None, vec![]));
}

#[test]
fn a_pending_delete_does_not_count_a_pulled_edit_as_seen() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({}));
    ana.space.delete("task", "t").unwrap();
    ben.set("text", "Two pages");
    ben.sync();
    ana.sync_only(Directions::Pull);
    ana.space.delete("task", "t").unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"text": "Two pages"})));
}

#[test]
fn a_delete_is_unconditional_on_request_and_for_a_record_that_the_device_does_not_store() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    let ids = ["overwritten", "requeued", "unstored"];
    ids[..2].iter().for_each(|id| _ = ben.space.create_as("task", id, &json!({})).unwrap());
    ben.sync();
    ana.sync();
    ids.iter().for_each(|id| _ = ben.space.upsert("task", id, &json!({"n": 1})).unwrap());
    ben.sync();

    ana.space.delete_overwriting("task", "overwritten").unwrap();
    ana.space.delete("task", "unstored").unwrap();
    let rejected = ana.space.delete("task", "requeued").unwrap().write_id();
    ana.sync_only(Directions::Push);
    assert_eq!(ana.list_causes(), ["conflict requeued"]);
    ana.device.requeue_overwriting(rejected, Twice::Never).unwrap();
    ana.sync_only(Directions::Push);
    assert_eq!(ids.map(|id| harness.task(id)), [None, None, None]);
}

#[test]
fn requeueing_an_edit_that_met_a_delete_recreates_the_whole_record() {
    for pulls_first in [false, true] {
        let harness = SyncHarness::new();
        let (mut ana, mut ben) =
            harness.create_pair(json!({"title": "Note", "text": "", "count": 1}));
        ana.space.delete("task", "t").unwrap();
        ana.sync();
        ben.set("text", "Two pages");
        ben.space.update("task", "t", Edit::new().increment("count", 2)).unwrap();
        if pulls_first {
            ben.sync_only(Directions::Pull);
        }
        ben.sync();
        assert_eq!(ben.list_causes(), ["record_deleted t"; 2]);
        let entries = ben.undelivered();
        let (_, saved) = ben.device.list_saved_records(&entries[0]).unwrap().remove(0);
        let saved: serde_json::Value = saved.decode().unwrap();
        assert_eq!(saved, json!({"title": "Note", "text": "Two pages", "count": 1}));

        for entry in entries {
            ben.device.requeue(entry.write, Twice::Never).unwrap();
        }
        ben.sync();
        assert_eq!(
            harness.task("t"),
            Some(json!({"title": "Note", "text": "Two pages", "count": 3}))
        );
        assert_eq!((ben.list_causes(), ben.space.conflicts().unwrap()), (vec![], vec![]));
    }
}

#[test]
fn deleting_a_pending_upsert_does_not_erase_a_record_outside_the_views() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.open("ana", "ana"), harness.create_device("ben"));
    ana.space.subscribe("mine", View::all().filter(field("by").eq("ana"))).unwrap();
    ana.space.create_as("task", "t", &json!({"by": "ana"})).unwrap();
    ana.sync();
    ana.space.delete("task", "t").unwrap();
    ana.sync();
    ana.space.upsert("task", "t", &json!({"by": "ana"})).unwrap();
    ben.sync();
    ben.space.create_as("task", "t", &json!({"text": "Two pages"})).unwrap();
    ben.sync();
    ana.sync_only(Directions::Pull);
    ana.space.delete("task", "t").unwrap();
    ana.sync();
    assert_eq!(harness.task("t").unwrap()["text"], "Two pages");
}

#[test]
fn the_second_device_to_recreate_a_record_can_merge_its_edit_into_it() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Note"}));
    let mut cal = harness.create_device("cal");
    cal.sync();
    ana.space.delete("task", "t").unwrap();
    ana.sync();
    ben.set("title", "Ben's");
    cal.set("text", "Cal's");
    for (test_device, requeue_count) in [(&mut ben, 1), (&mut cal, 2)] {
        test_device.sync_only(Directions::Push);
        for _ in 0..requeue_count {
            test_device.device.requeue(test_device.undelivered()[0].write, Twice::Never).unwrap();
            test_device.sync();
        }
    }
    assert_eq!(harness.task("t"), Some(json!({"title": "Ben's", "text": "Cal's"})));
}
