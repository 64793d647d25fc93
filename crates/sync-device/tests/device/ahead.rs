//! Writes are dispatched while the previous request is in flight.

use pollster::block_on;
use serde_json::json;
use sync_device::{Directions, Limits, Options, Settings, Syncer, TransportError, Unsent, View};

use crate::harness::{InFlight, SyncHarness, TestDevice};

/// Creates a device that has queued three assertions, and sends one per request.
fn create_device(harness: &SyncHarness) -> TestDevice {
    let limits = Limits { push_mutations: 1, ..Limits::default() };
    let options =
        Options { outbox: Settings { limits, ..Settings::default() }, ..Options::default() };
    let test_device = harness.open_with("ana", "ana", options);
    ["a", "b", "c"].iter().for_each(|id| assert(&test_device, id));
    test_device
}

fn assert(test_device: &TestDevice, id: &str) {
    test_device.space.assert("task", id, "kind", &json!({"n": 1})).unwrap();
}

fn send_and_hand_out(test_device: &mut TestDevice) -> InFlight {
    let answer = test_device.send(Directions::Push);
    assert!(test_device.syncer.store().unwrap());
    answer
}

#[test]
fn the_next_request_leaves_before_the_last_answer_is_stored() {
    let harness = SyncHarness::new();
    let mut ana = create_device(&harness);
    let InFlight(id, reply) = send_and_hand_out(&mut ana);
    ana.syncer.handle_reply(id, reply).unwrap();
    assert_eq!((ana.poll_requests().len(), ana.pending()), (1, 3));
    assert!(ana.syncer.store().unwrap() && ana.pending() == 2);
}

#[test]
fn a_write_that_was_based_on_a_later_pull_shows_that_pull_to_a_restored_server() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (create_device(&harness), harness.create_device("ben"));
    ana.space.subscribe("all", View::all()).unwrap();
    ben.space.create_as("task", "t", &json!({"n": 0})).unwrap();
    ben.sync();
    let first = ana.send(Directions::Push);
    let backup = block_on(harness.engine.store().contents()).unwrap();
    ben.set("n", "lost");
    ben.sync();
    ana.sync_only(Directions::Pull);
    ana.set("n", "ana's");
    assert!(ana.syncer.store().unwrap());

    block_on(harness.engine.store().restore(backup)).unwrap();
    let mut cem = harness.create_device("cem");
    cem.sync();
    cem.set("n", "cem's");
    cem.sync();
    ana.receive(first);
    while let Some(request) = ana.poll_requests().pop() {
        ana.syncer.store().unwrap();
        let answer = ana.serve(request);
        ana.receive(answer);
    }
    ana.finish();
    assert_eq!((ana.pending(), harness.task("t")), (0, Some(json!({"n": "cem's"}))));
}

#[test]
fn writes_that_are_discarded_meanwhile_are_not_sent() {
    let harness = SyncHarness::new();
    let mut ana = create_device(&harness);
    let answer = send_and_hand_out(&mut ana);
    ana.device.forget("s", Unsent::Discard).unwrap();
    ana.receive(answer);
    ana.finish();
    assert_eq!(harness.count_commits(), 1);
}

#[test]
fn writes_that_never_left_can_still_be_replaced_after_a_failure_or_a_stop() {
    for stops in [false, true] {
        let harness = SyncHarness::new();
        let mut ana = create_device(&harness);
        let InFlight(id, _) = send_and_hand_out(&mut ana);
        match stops {
            true => ana.syncer = Syncer::new(ana.device.clone(), Directions::Push, false),
            false => ana.receive(InFlight(id, Err(TransportError::no_answer("lost")))),
        }
        ["a", "b"].iter().for_each(|id| assert(&ana, id));
        assert_eq!(ana.pending(), 4, "only the first may have landed");
    }
}

#[test]
fn the_wait_that_the_server_asks_for_is_kept() {
    let harness = SyncHarness::new();
    let mut ana = create_device(&harness);
    let (InFlight(id, _), minute) =
        (send_and_hand_out(&mut ana), std::time::Duration::from_secs(60));
    let busy = TransportError::NoAnswer { cause: "busy".into(), retry_after: Some(minute) };
    ana.receive(InFlight(id, Err(busy)));
    ana.clock.sleep(minute / 2);
    assert_eq!(ana.poll_requests().len(), 0);
    ana.clock.sleep(minute / 2);
    assert_eq!(ana.poll_requests().len(), 1);
}
