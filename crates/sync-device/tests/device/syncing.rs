//! The sync state machine, and its driver.

use std::time::{Duration, Instant};

use serde_json::json;
use sync_core::{Failure, FailureCode, PageBudget};
use sync_device::{Directions, Edit, Link, Reply, Request, SyncOptions, Syncer, TransportError};

use crate::harness::{InFlight, SyncHarness, TestDevice};

fn create_many(test_device: &TestDevice, count: usize) {
    for index in 0..count {
        test_device.space.create_as("task", format!("{index:03}"), &json!({})).unwrap();
    }
}

pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(20), "it did not happen");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn a_stuck_write_does_not_stop_incoming_data() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    create_many(&ben, 1);
    ben.sync();
    ana.space.create_as("task", "stuck", &json!({})).unwrap();
    let [(_, Request::Push(_)), pull] = <[_; 2]>::try_from(ana.poll_requests()).unwrap() else {
        panic!()
    };
    let page = ana.serve(pull);
    ana.receive(page);
    assert_eq!(ana.list_ids(), ["000", "stuck"]);
}

#[test]
fn writes_go_in_one_batch_and_the_next_page_is_fetched_before_this_one_is_stored() {
    let harness = SyncHarness::with(|engine| {
        engine.with_page_budget(PageBudget { records: 10, ..PageBudget::default() })
    });
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.create_device("ben"));
    create_many(&ana, 50);
    ana.send(Directions::Push);
    assert_eq!(harness.count_commits(), 50);

    let InFlight(id, reply) = ben.send(Directions::Pull);
    ben.syncer.handle_reply(id, reply).unwrap();
    let second = ben.poll_requests().remove(0);
    assert_eq!(ben.list_ids().len(), 0);
    let InFlight(id, reply) = ben.serve(second);
    ben.syncer.handle_reply(id, reply).unwrap();
    assert_eq!(ben.poll_requests(), [], "fetching runs only so far ahead");
    while ben.syncer.store().unwrap() {}
    assert_eq!(ben.list_ids().len(), 20);

    // The bootstrap resumes where it was, also in another process.
    drop(ben);
    let mut ben = harness.open("ben", "ben");
    assert!(!ben.device.status().unwrap().views[0].ready);
    ben.finish();
    assert_eq!((ben.list_ids().len(), ben.syncer.summary().pulled), (50, 30));
}

#[test]
fn a_silent_request_runs_out_and_its_late_answer_is_ignored() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    create_many(&ana, 1);
    let late = ana.send(Directions::Push);
    ana.clock.advance(ana.syncer.poll_deadline().unwrap());
    assert_eq!(ana.poll_requests(), [], "it waits before it tries again");
    ana.receive(late);
    let status = ana.device.status().unwrap();
    assert_eq!((status.link, status.pending), (Link::Offline, 1));
    assert_eq!(status.last_error.unwrap(), "the server did not respond in time");
    ana.finish();
    assert_eq!((ana.device.status().unwrap().pending, harness.count_commits()), (0, 1));
}

#[test]
fn an_answer_to_another_request_acknowledges_nothing() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    create_many(&ana, 1);
    let InFlight(id, old) = ana.send(Directions::Push);
    ana.receive(InFlight(id, old.clone()));
    ana.space.create_as("task", "second", &json!({})).unwrap();
    let (id, _) = ana.poll_requests().remove(0);
    ana.receive(InFlight(id, old));
    assert_eq!((ana.device.status().unwrap().pending, ana.list_causes().len()), (1, 0));
}

#[test]
fn a_refused_sign_in_pauses_and_refuses_nothing() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    create_many(&ana, 2);
    for (id, _) in ana.poll_requests() {
        ana.receive(InFlight(id, Err(Failure::new(FailureCode::SignInNeeded, "expired").into())));
    }
    assert_eq!(ana.poll_requests(), []);
    let status = ana.device.status().unwrap();
    assert_eq!((status.link, status.pending, status.undelivered), (Link::SignInNeeded, 2, 0));
    ana.syncer.retry_now();
    assert_eq!(ana.poll_requests().len(), 2);
}

#[test]
fn a_batch_that_is_too_large_is_halved_and_only_a_single_write_is_given_up() {
    let harness = SyncHarness::new();
    let mut ana = harness.create_device("ana");
    create_many(&ana, 5);
    ana.space.create_as("task", "large", &json!({"text": "x".repeat(5000)})).unwrap();
    ana.space.create_as("task", "last", &json!({})).unwrap();
    ana.syncer = Syncer::new(ana.device.clone(), Directions::Push, false);
    while let Some((id, request)) = ana.poll_requests().pop() {
        let Request::Push(push) = &request else { panic!() };
        let answer = match serde_json::to_vec(push).unwrap().len() > 5000 {
            true => InFlight(id, Err(Failure::new(FailureCode::TooLarge, "too large").into())),
            false => ana.serve((id, request)),
        };
        ana.receive(answer);
    }
    assert_eq!((harness.count_commits(), ana.list_causes()), (6, vec!["too_large large".into()]));
    assert!(!ana.undelivered()[0].undelivered().unwrap().may_have_landed);
}

#[test]
fn two_devices_stay_live_through_the_in_process_transport() {
    let harness = SyncHarness::new();
    let (ana, ben) = (harness.create_device("ana"), harness.open("ben", "ben"));
    let _connections = [&ana, &ben]
        .map(|test_device| test_device.device.connect(harness.transport.clone()).unwrap());
    create_many(&ana, 1);
    eventually(|| harness.count_commits() == 1);
    ben.space.subscribe("all", sync_device::View::all()).unwrap();
    eventually(|| ben.list_ids() == ["000"]);
    ana.space.delete("task", "000").unwrap();
    eventually(|| ben.list_ids().is_empty() && ben.device.status().unwrap().link == Link::Live);
}

#[test]
fn any_transport_will_do_and_a_sync_gives_up_without_progress() {
    struct Unplugged;

    impl sync_device::Transport for Unplugged {
        async fn send(&self, _: Request) -> Result<Reply, TransportError> {
            Err(TransportError::NotSent("no cable".into()))
        }
    }
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    create_many(&ana, 1);
    let options = SyncOptions { timeout: Duration::from_millis(300), ..SyncOptions::default() };
    assert_eq!(
        ana.device.sync(Unplugged, options).unwrap_err().to_string(),
        "the server was not reached: no cable"
    );
    assert_eq!(
        ana.device.sync(harness.transport.clone(), SyncOptions::default()).unwrap().pushed,
        1
    );
}

#[test]
fn an_increment_that_lands_late_under_its_old_position_shows_once() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"n": 0}));
    let large = ana.set("text", "large").write_id();
    ana.space.update("task", "t", Edit::new().increment("n", 1)).unwrap();
    ana.syncer = Syncer::new(ana.device.clone(), Directions::Push, false);
    let late = ana.poll_requests().remove(0);
    ana.syncer = Syncer::new(ana.device.clone(), Directions::Push, false);
    while ana.device.outcome(large).unwrap().is_none() {
        let (id, _) = ana.poll_requests().remove(0);
        ana.receive(InFlight(id, Err(Failure::new(FailureCode::TooLarge, "too large").into())));
    }
    let gap = ana.send(Directions::Push);
    ana.receive(gap);
    assert_eq!(harness.count_commits(), 1);
    ana.serve(late);
    ana.sync_only(Directions::Pull);
    assert_eq!(ana.task("t").unwrap()["n"], 1);
    ana.sync();
    assert_eq!((ana.pending(), &harness.task("t").unwrap()["n"]), (0, &json!(1)));
}
