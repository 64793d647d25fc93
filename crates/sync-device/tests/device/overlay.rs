//! Reads return the replica overlaid with pending writes.

use serde_json::{Value, json};
use sync_device::{Directions, Edit, Pick, TransportError, View, field};

use crate::harness::{InFlight, SyncHarness, TestDevice};

#[test]
fn a_write_shows_at_once_and_is_pending_until_it_is_answered() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.create_as("task", "t1", &json!({"title": "Milk", "due": 1})).unwrap();
    ana.space.update("task", "t1", Edit::new().unset("due").increment("views", 2)).unwrap();
    let shown = |ana: &crate::harness::TestDevice| {
        let record = ana.space.get::<Value>("task", "t1").unwrap().unwrap();
        assert_eq!(record.fields, json!({"title": "Milk", "views": 2}));
        (record.pending, record.version.0)
    };
    assert_eq!(shown(&ana), (true, 0));
    ana.sync_only(Directions::Push);
    assert_eq!(shown(&ana), (false, 0));
    ana.sync();
    assert_eq!(shown(&ana), (false, 2));
    ana.space.delete("task", "t1").unwrap();
    assert_eq!((ana.task("t1"), ana.list_ids().len()), (None, 0));
}

#[test]
fn an_increment_whose_echo_comes_before_its_answer_shows_once() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.create_as("task", "t1", &json!({"count": 0})).unwrap();
    ana.sync();
    ana.space.update("task", "t1", Edit::new().increment("count", 5)).unwrap();
    let answer = ana.send(Directions::Push);
    ana.space.update("task", "t1", Edit::new().increment("count", 1)).unwrap();
    ana.sync_only(Directions::Pull);
    assert_eq!(ana.task("t1"), Some(json!({"count": 6})));
    ana.receive(answer);
    assert_eq!(ana.task("t1"), Some(json!({"count": 6})));
    ana.sync();
    assert_eq!(
        (ana.task("t1"), harness.task("t1")),
        (Some(json!({"count": 6})), Some(json!({"count": 6})))
    );
}

#[test]
fn an_acknowledged_write_does_not_flicker_back_under_an_older_page() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ana.space.create_as("task", "t1", &json!({"count": 0})).unwrap();
    ana.sync();
    ben.space.update("task", "t1", Edit::new().set("note", "ben's")).unwrap();
    ben.sync();
    let older_page = ana.send(Directions::Pull);
    ana.space.update("task", "t1", Edit::new().increment("count", 1)).unwrap();
    ana.sync_only(Directions::Push);
    ana.receive(older_page);
    assert_eq!(ana.task("t1"), Some(json!({"count": 1, "note": "ben's"})));
}

#[test]
fn after_a_lost_answer_and_a_foreign_edit_the_resend_counts_once() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ana.space.upsert("task", "t1", &json!({"count": 0})).unwrap();
    ana.sync();
    ana.space.update("task", "t1", Edit::new().increment("count", 5)).unwrap();
    let InFlight(id, _) = ana.send(Directions::Push);
    ana.receive(InFlight(id, Err(TransportError::no_answer("lost"))));
    ben.space.update("task", "t1", Edit::new().set("shelf", "B")).unwrap();
    ben.sync();
    ana.sync();
    assert_eq!(
        (ana.task("t1"), harness.count_commits()),
        (Some(json!({"count": 5, "shelf": "B"})), 3)
    );
}

#[test]
fn edits_made_while_the_create_is_unanswered_do_not_conflict_with_it() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    let id = ana.space.create("task", &json!({"title": "M"})).unwrap().id().to_string();
    let answer = ana.send(Directions::Push);
    for title in ["Mi", "Milk"] {
        ana.space.update("task", &id, Edit::new().set("title", title)).unwrap();
    }
    ana.receive(answer);
    ana.sync();
    assert_eq!((ana.list_ids(), harness.task(&id)), (vec![id], Some(json!({"title": "Milk"}))));
    assert_eq!(ana.space.conflicts().unwrap(), []);
}

#[test]
fn a_refused_write_is_taken_back_and_kept() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ana.space.create_as("task", "t1", &json!({"count": 0})).unwrap();
    ana.sync();
    ben.sync();
    ben.space.update("task", "t1", Edit::new().set("count", "many")).unwrap();
    ben.sync();
    ana.space.update("task", "t1", Edit::new().increment("count", 1).set("seen", true)).unwrap();
    ana.space.update("task", "t1", Edit::new().set("note", "stays")).unwrap();
    ana.sync_only(Directions::Push);
    assert_eq!(ana.task("t1"), Some(json!({"count": 0, "note": "stays"})));
    assert_eq!(ana.list_causes(), ["not_an_integer t1"]);
}

#[test]
fn a_write_outside_every_view_shows_until_the_views_have_passed_it() {
    let harness = SyncHarness::new();
    let mut ana = harness.open("ana", "ana");
    ana.space.subscribe("open", View::all().filter(field("done").eq(false))).unwrap();
    ana.sync();
    ana.space.create_as("task", "t1", &json!({"done": true})).unwrap();
    ana.sync_only(Directions::Push);
    assert_eq!(ana.list_ids(), ["t1"]);
    ana.sync();
    assert_eq!((ana.task("t1"), harness.task("t1")), (None, Some(json!({"done": true}))));
}

#[test]
fn a_record_moved_out_of_its_view_leaves_and_comes_back_whole() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.open("ana", "ana"), harness.create_device("ben"));
    ana.space.subscribe("mine", View::all().filter(field("owner").eq("ana"))).unwrap();
    ana.space.create_as("task", "r", &json!({"owner": "ana", "title": "Milk"})).unwrap();
    ana.sync();
    ana.space.update("task", "r", Edit::new().set("owner", "ben")).unwrap();
    ana.sync();
    assert_eq!(ana.task("r"), None);
    ben.sync();
    ben.space.update("task", "r", Edit::new().set("owner", "ana").set("note", "back")).unwrap();
    ben.sync();
    ana.sync();
    assert_eq!(ana.task("r"), Some(json!({"owner": "ana", "title": "Milk", "note": "back"})));
}

#[test]
fn an_edit_does_not_claim_to_have_seen_what_a_pending_write_covered() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ana.space.create_as("task", "t1", &json!({"title": "Milk", "size": 1})).unwrap();
    ana.sync();
    ben.sync();
    ben.space.update("task", "t1", Edit::new().set("title", "ben's").set("size", 2)).unwrap();
    ben.sync();
    ana.space.update("task", "t1", Edit::new().set("title", "first")).unwrap();
    ana.sync_only(Directions::Pull);
    // She has seen ben's size, and not his title.
    ana.space.update("task", "t1", Edit::new().set("title", "second")).unwrap();
    ana.space.update("task", "t1", Edit::new().set("size", 3)).unwrap();
    ana.sync();

    assert_eq!(ana.task("t1"), Some(json!({"title": "ben's", "size": 3})));
    let conflicts = ana.space.conflicts().unwrap();
    let values = conflicts.iter().flat_map(|it| &it.candidates).map(|it| it.value.clone().unwrap());
    assert_eq!(Vec::from_iter(values), ["ben's".into(), "second".into()]);
}

/// Ben's title for `t1` is a candidate beside Ana's, and holds back his size.
fn rivals(harness: &SyncHarness) -> (TestDevice, TestDevice) {
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ana.space.create_as("task", "t1", &json!({"title": "Milk"})).unwrap();
    ana.sync();
    ben.space.upsert("task", "t1", &json!({"title": "Eggs", "size": 12})).unwrap();
    ben.sync();
    (ana, ben)
}

#[test]
fn a_conflict_resolved_offline_shows_settled_with_what_it_held_back() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = rivals(&harness);
    assert_eq!(
        (ben.task("t1"), ben.device.status().unwrap().conflicts),
        (Some(json!({"title": "Milk"})), 1)
    );

    let pick = Pick::Candidate(ben.space.conflicts().unwrap()[0].candidates[1].id);
    ben.space.resolve(&ben.space.conflicts().unwrap()[0], pick).unwrap();
    let settled = Some(json!({"title": "Eggs", "size": 12}));
    assert_eq!((&ben.task("t1"), ben.device.status().unwrap().conflicts), (&settled, 0));
    ben.sync();
    ana.sync();
    assert_eq!((ana.task("t1"), ana.space.conflicts().unwrap()), (settled, vec![]));
}

#[test]
fn what_a_chosen_candidate_held_back_does_not_hide_a_later_pending_write() {
    let harness = SyncHarness::new();
    let (_, mut ben) = rivals(&harness);

    ben.space.update("task", "t1", Edit::new().set("size", 6)).unwrap();
    let conflict = ben.space.conflicts().unwrap().remove(0);
    ben.space.resolve(&conflict, Pick::Candidate(conflict.candidates[1].id)).unwrap();
    let settled = Some(json!({"title": "Eggs", "size": 6}));
    assert_eq!(ben.task("t1"), settled);
    ben.sync();
    assert_eq!(ben.task("t1"), settled);
}

#[test]
fn a_record_can_be_made_again_by_a_device_that_never_saw_it_die() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    ana.space.create_as("task", "t1", &json!({"life": 1})).unwrap();
    ana.space.delete("task", "t1").unwrap();
    ana.sync();
    let mut ben = harness.create_device("ben");
    ben.sync();
    ben.space.create_as("task", "t1", &json!({"life": 2})).unwrap();
    ben.sync();
    assert_eq!(harness.task("t1"), Some(json!({"life": 2})));
}

#[test]
fn values_arrive_exactly_and_what_json_cannot_hold_is_refused() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    let values = json!({"odd": 9_007_199_254_740_993u64, "min": i64::MIN, "max": u64::MAX, "a": 1.789,
        "zero": -0.0, "tiny": 5e-324, "null": null, "empty": "", "word": "null", "nul": "a\0b"});
    ana.space.create_as("task", "t1", &values).unwrap();
    assert!(ana.space.update("task", "t1", Edit::new().set("a", f64::NAN)).is_err());
    ana.sync();
    ben.sync();
    assert_eq!(ben.task("t1").unwrap().to_string(), values.to_string());
    ben.space.upsert("task", "t1", &values).unwrap();
    ben.sync();
    assert_eq!(ben.space.get::<Value>("task", "t1").unwrap().unwrap().version.0, 1);
}

#[test]
fn a_write_after_a_pending_delete_does_not_overwrite_a_new_life_that_it_hid() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ana.space.create_as("task", "t1", &json!({"by": "nobody"})).unwrap();
    ana.sync();
    ben.sync();
    ben.space.delete("task", "t1").unwrap();
    ben.space.create_as("task", "t1", &json!({"by": "ben"})).unwrap();
    ben.sync();
    ana.space.delete("task", "t1").unwrap();
    ana.sync_only(Directions::Pull);
    ana.space.upsert("task", "t1", &json!({"by": "ana"})).unwrap();
    ana.sync();
    assert_eq!(
        (harness.task("t1"), ana.list_causes()),
        (Some(json!({"by": "ben"})), vec!["record_deleted t1".into()])
    );

    // When requeued, her value becomes a candidate alongside his.
    ana.device.requeue(ana.undelivered()[0].write, sync_device::Twice::Never).unwrap();
    ana.sync();
    assert_eq!(harness.task("t1"), Some(json!({"by": "ben"})));
    assert_eq!(ana.space.conflicts().unwrap().len(), 1);
}

#[test]
fn a_long_queue_on_one_record_shows_right_while_it_drains_among_foreign_edits() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    ben.space.create_as("task", "t1", &json!({"n": 0})).unwrap();
    ben.sync();
    ana.sync();
    let increment = json!({"op": "update", "type": "task", "id": "t1", "increment": {"n": 1}});
    ana.space
        .bulk(|bulk| {
            (0..3000)
                .try_for_each(|_| bulk.write(serde_json::from_value(increment.clone())?).map(drop))
        })
        .unwrap();
    let mut total = 3000;
    for round in 0.. {
        if ana.device.status().unwrap().pending == 0 {
            assert!(round > 3);
            break;
        }
        if round == 2 {
            ben.space.update("task", "t1", Edit::new().increment("n", 1_000_000)).unwrap();
            ben.sync();
            total += 1_000_000;
        }
        // The echo arrives before the response, and in the next round after it.
        let answer = ana.send(Directions::Push);
        if round % 2 == 0 {
            ana.sync_only(Directions::Pull);
            assert_eq!(ana.task("t1"), Some(json!({"n": total})));
        }
        ana.receive(answer);
        ana.sync_only(Directions::Pull);
        assert_eq!(ana.task("t1"), Some(json!({"n": total})));
    }
    assert_eq!(ana.space.get::<Value>("task", "t1").unwrap().unwrap().version.0, 3002);
}

#[test]
fn an_acknowledged_write_still_shows_when_a_faster_view_keeps_its_result_from_installing() {
    use sync_device::{Reply, View, field};
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Old"}));
    ana.space.unsubscribe("all").unwrap();
    ana.space.subscribe("1 fast", View::all().filter(!field("done").exists())).unwrap();
    ana.space.subscribe("2 slow", View::all()).unwrap();
    ana.sync();
    ana.set("title", "New");
    ana.sync_only(Directions::Push);

    ana.syncer = sync_device::Syncer::new(ana.device.clone(), Directions::Pull, false);
    let request = ana.poll_requests().remove(0);
    let mut earlier = ana.serve(request.clone());
    ben.set("done", true);
    ben.sync();
    let (Ok(Reply::Pull(slow, _)), Ok(Reply::Pull(fast, _))) =
        (&mut earlier.1, ana.serve(request).1)
    else {
        panic!("expected two pages")
    };
    slow.views[0] = fast.views[0].clone();
    ana.receive(earlier);
    assert_eq!(ana.task("t"), Some(json!({"title": "New"})));
}
