//! The typed queue keeps what it could not deliver.

use std::sync::Arc;

use sync_core::{Change, Kind, Mutation, RecordKey};
use sync_outbox::{
    Assertions, ManualClock, MemoryStore, Moment, Outbox, OutboxError, Settings, Verdict,
};

#[test]
fn a_displaced_assertion_is_counted_and_kept_until_it_is_requeued_or_dismissed() {
    let (settings, clock) =
        (Settings { max_assertions: 2, ..Settings::default() }, ManualClock::default());
    let queue =
        Assertions::<u32, _>::with(MemoryStore::default(), settings, Arc::new(clock)).unwrap();
    let [a, b, ..] = ["a", "b", "c", "d"].map(|target| queue.assert(target, "kind", &1).unwrap());
    let mut sent = String::new();
    let mut deliver = || {
        queue.deliver(|it| {
            sent += &it.target;
            Verdict::Delivered
        })
    };
    deliver().unwrap();
    assert_eq!((queue.displaced(), queue.undelivered().unwrap().len()), (2, 2));
    queue.dismiss(a).and(queue.requeue(b)).and_then(|_| deliver()).unwrap();
    assert_eq!((&*sent, queue.undelivered().unwrap().len()), ("cdb", 0));
}

#[test]
fn two_writes_cannot_share_a_mutation_id() {
    let mut outbox = Outbox::new(MemoryStore::default(), Arc::default());
    let mut queue = |id: &str| {
        let change = Change::new(Kind::Upsert, RecordKey::new("task", "t").unwrap());
        let mutations = vec![Mutation::new(id.parse().unwrap(), change)];
        outbox.queue(&"s".parse().unwrap(), mutations, Moment::default()).map(drop)
    };
    queue("m1").and(queue("m2")).unwrap();
    assert!(matches!(queue("m1"), Err(OutboxError::DuplicateMutationId(_))));
}
