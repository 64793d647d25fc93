//! Waits and ages, with clocks that the test moves.

use std::sync::Arc;
use std::time::Duration;

use sync_core::Timestamp;
use sync_outbox::{Assertions, Clock, ManualClock, MemoryStore, Settings, Verdict};

type Queue = Assertions<u32, MemoryStore>;

const HOUR: Duration = Duration::from_secs(3600);
const TODAY: Timestamp = Timestamp(1_800_000_000_000);

fn hours(from: Timestamp, hours: i64) -> Timestamp {
    Timestamp(from.0.saturating_add_signed(hours * 3_600_000))
}

/// A new process, on a machine whose wall clock shows `wall`.
fn start(store: MemoryStore, wall: Timestamp) -> (Queue, ManualClock) {
    let clock = ManualClock::default();
    clock.set_wall(wall);
    (Queue::with(store, Settings::default(), Arc::new(clock.clone())).unwrap(), clock)
}

fn with_one_entry() -> (Queue, ManualClock) {
    let (queue, clock) = start(MemoryStore::default(), TODAY);
    queue.assert("film", "position", &1).unwrap();
    (queue, clock)
}

/// Whether an attempt was made, and the wait until the next.
fn fail(queue: &Queue, after: Option<Duration>) -> (bool, Duration) {
    let mut tried = false;
    let wait = queue.deliver(|_| {
        tried = true;
        Verdict::Retry { error: "busy".into(), after }
    });
    (tried, wait.unwrap().unwrap())
}

fn age(queue: &Queue) -> Option<Duration> {
    queue.waiting().unwrap()[0].age
}

#[test]
fn the_wait_doubles_with_jitter_up_to_a_cap_and_honours_the_server() {
    let (queue, clock) = with_one_entry();
    for full in (0..12).map(|failures| Duration::from_secs((1 << failures).min(300))) {
        let (tried, wait) = fail(&queue, None);
        assert!(tried && (full / 2..=full).contains(&wait), "{wait:?} of {full:?}");
        assert_eq!(fail(&queue, None), (false, wait));
        clock.advance(wait);
    }
    assert_eq!(fail(&queue, Some(HOUR)), (true, HOUR));
}

#[test]
fn a_sleep_past_the_wait_a_restart_or_a_returning_network_brings_an_attempt_at_once() {
    let (queue, clock) = with_one_entry();
    fail(&queue, Some(HOUR));
    clock.set_wall(hours(TODAY, 48));
    assert!(!fail(&queue, Some(HOUR)).0, "the wall clock has no say");
    clock.sleep(HOUR);
    assert!(fail(&queue, Some(HOUR)).0 && clock.steady().is_zero());
    queue.retry_now();
    assert!(fail(&queue, Some(HOUR)).0);
    assert!(fail(&start(queue.into_store(), TODAY).0, None).0);
}

#[test]
fn an_age_survives_sleep_restart_and_replacement() {
    let (queue, clock) = with_one_entry();
    clock.sleep(HOUR);
    queue.assert("film", "position", &2).unwrap();
    assert_eq!(age(&queue), Some(HOUR));
    assert_eq!(age(&start(queue.into_store(), hours(TODAY, 5)).0), Some(HOUR * 5));
}

#[test]
fn a_wall_clock_that_jumps_never_makes_an_old_entry_look_fresh() {
    for back_to in [Timestamp(0), TODAY, hours(TODAY, 1)] {
        // While the process lives, it knows better.
        let (queue, clock) = with_one_entry();
        clock.advance(HOUR * 10);
        clock.set_wall(back_to);
        assert_eq!(age(&queue), Some(HOUR * 10));
        queue.assert("other", "position", &1).unwrap();

        // After a restart it knows only that the clock went back, and it does not forget that.
        let (queue, _) = start(queue.into_store(), back_to);
        assert_eq!(age(&queue), None);
        queue.assert("third", "position", &1).unwrap();
        assert_eq!(age(&start(queue.into_store(), hours(back_to, 2)).0), None);
    }
    let (queue, _) = with_one_entry();
    assert_eq!(
        age(&start(queue.into_store(), hours(TODAY, 24 * 365 * 50)).0),
        None,
        "it is absurd"
    );
}

#[test]
fn the_servers_time_anchors_an_age_whatever_the_wall_clock_does() {
    let (queue, clock) = start(MemoryStore::default(), Timestamp(0));
    queue.record_server_time(TODAY.into()).unwrap();
    clock.advance(HOUR);
    // Another process queues it, and carries the server's time forward.
    let (queue, _) = start(queue.into_store(), clock.wall());
    queue.assert("film", "position", &1).unwrap();

    let (queue, _) = start(queue.into_store(), hours(TODAY, 9000));
    queue.record_server_time(hours(TODAY, 4).into()).unwrap();
    assert_eq!(age(&queue), Some(HOUR * 3));
}

#[test]
fn jumps_and_great_ages_change_no_order_and_drop_nothing() {
    let (mut queue, _) = start(MemoryStore::default(), TODAY);
    for (index, wall) in
        (0..).zip([hours(TODAY, 9000), Timestamp(0), TODAY, Timestamp(u64::MAX), Timestamp(5)])
    {
        queue.assert(&format!("film-{index}"), "position", &index).unwrap();
        queue = start(queue.into_store(), wall).0;
    }
    let mut sent = Vec::new();
    let send = |it: &sync_outbox::Delivery<u32>| {
        sent.push(it.payload);
        Verdict::Delivered
    };
    assert_eq!((queue.deliver(send).unwrap(), sent), (None, vec![0, 1, 2, 3, 4]));
}
