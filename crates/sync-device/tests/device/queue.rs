//! The bound on assertions, and queues that meet limits, copies, pruning and wrong clocks.

use std::sync::mpsc;

use pollster::block_on;
use serde_json::json;
use sync_core::{Limits, RecordKey, Sequence, Timestamp};
use sync_device::{Edit, EventKind};
use sync_outbox::{Correlator, Settings};

use crate::harness::{SyncHarness, space};

#[test]
fn past_the_bound_the_oldest_assertion_goes_and_is_reported_but_no_ordinary_write() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let (sender, events) = mpsc::channel();
    let listener = ana.device.on_change(move |it| sender.send(it.events.clone()).unwrap());
    ana.space.create_as("task", "ordinary", &json!({})).unwrap();
    let bound = Settings::default().max_assertions;
    let assert_all = |bulk: &mut sync_device::Bulk| {
        (0..=bound).try_for_each(|n| {
            bulk.assert("task", format!("film-{n}"), "position", &json!({"at": n})).map(drop)
        })
    };
    ana.space.bulk(assert_all).unwrap();
    drop(listener);

    let [event] = &Vec::from_iter(events.try_iter().flatten())[..] else { panic!("one event") };
    let oldest = Correlator::of(&space(), &RecordKey::new("task", "film-0").unwrap());
    assert_eq!((event.kind, event.target), (EventKind::Displaced, Some(oldest)));
    assert!(!format!("{event:?}").contains("film"));
    assert_eq!((ana.device.displaced(), ana.task("film-0")), (1, None));

    drop(ana);
    let mut ana = harness.open("ana", "ana");
    assert_eq!((ana.device.displaced(), ana.list_causes()), (1, vec!["displaced film-0".into()]));
    ana.sync();
    assert_eq!((harness.count_commits(), harness.task("ordinary")), (bound + 1, Some(json!({}))));
}

#[test]
fn a_write_over_the_servers_limit_is_listed_and_those_around_it_land() {
    let limits = Limits { mutation_bytes: 1000, ..Limits::default() };
    let harness = SyncHarness::with(|engine| engine.with_limits(limits));
    let ana = harness.create_device("ana");
    for (id, size) in [("before", 10), ("large", 2000), ("after", 10)] {
        ana.space.create_as("task", id, &json!({"text": "x".repeat(size)})).unwrap();
    }
    drop(ana);
    let mut ana = harness.open("ana", "ana");
    ana.sync();
    assert_eq!(ana.list_ids(), ["after", "before"]);
    assert!(harness.task("before").and(harness.task("after")).is_some());
    assert_eq!(ana.list_causes(), ["too_large large"]);
}

#[test]
fn a_copy_of_the_file_never_has_its_write_taken_for_a_resend() {
    for run_both in [false, true] {
        let harness = SyncHarness::new();
        drop(harness.create_pair(json!({})));
        std::fs::copy(harness.path("ana"), harness.path("copy")).unwrap();
        let mut test_devices = ["ana", "copy"].map(|file| harness.open(file, "ana"));
        let rounds = if run_both { 3 } else { 1 };
        for round in 0..rounds {
            for (test_device, name) in test_devices.iter_mut().zip(["x", "y"]) {
                test_device.set(&format!("{name}{round}"), true);
                test_device.sync();
                assert_eq!(test_device.task("t"), harness.task("t"));
            }
        }
        assert_eq!(harness.task("t").unwrap().as_object().unwrap().len(), 2 * rounds);
        assert!(test_devices.iter().all(|test_device| test_device.undelivered().is_empty()));
    }
}

#[test]
fn an_offline_edit_does_not_bring_back_a_record_whose_delete_was_pruned() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({}));
    ana.space.create_as("task", "q", &json!({})).unwrap();
    ana.sync();
    ana.set("n", 1);
    ana.space.update("task", "q", Edit::new().set("n", 1)).unwrap();
    ben.space.delete("task", "t").unwrap();
    ben.sync();
    harness.prune();
    ana.sync();
    assert_eq!((harness.task("q"), harness.task("t")), (Some(json!({"n": 1})), None));
    assert_eq!(
        (ana.list_ids(), ana.list_causes()),
        (vec!["q".into()], vec!["record_deleted t".into()])
    );
}

#[test]
fn wrong_and_jumping_clocks_give_the_same_data_in_the_same_order() {
    const YEAR: u64 = 365 * 86_400_000;
    let run = |walls: Option<[u64; 2]>| {
        let (harness, mut random) = (SyncHarness::new(), fastrand::Rng::with_seed(17));
        let mut test_devices = <[_; 2]>::from(harness.create_pair(json!({"n": 0})));
        for step in 0..60 {
            let (who, jump) = (random.usize(..2), random.u64(0..YEAR));
            let test_device = &mut test_devices[who];
            walls.inspect(|walls| test_device.clock.set_wall(Timestamp(walls[who] + jump)));
            match random.u8(..4) {
                0 => test_device.sync(),
                1 => {
                    drop(test_device.space.assert("task", "t", "at", &json!({"at": step})).unwrap())
                }
                2 => {
                    drop(test_device.space.create_as("task", step.to_string(), &json!({})).unwrap())
                }
                _ => drop(test_device.set("title", step)),
            }
        }
        [0, 1, 0].iter().for_each(|who| test_devices[*who].sync());
        let log = block_on(harness.engine.log(&space(), Sequence(0))).unwrap();
        let order = Vec::from_iter(log.iter().map(|commit| commit.key.clone()));
        (
            order,
            test_devices.map(|test_device| {
                (test_device.task("t"), test_device.list_ids(), test_device.list_causes())
            }),
        )
    };
    assert_eq!(run(Some([0, 58 * YEAR])), run(None));
}
