//! Checks that a pull served from memory returns the same response as one served from the store.

use pollster::block_on;
use serde_json::json;
use sync_core::{
    Caller, Engine, Environment, Follow, Limits, Pull, Push, Rules, Sequence, SpaceId, StreamId,
    TypeRules, View, ViewReply, field,
};
use sync_store_mem::MemoryStore;

fn engine() -> Engine<MemoryStore> {
    let members = json!({"$lookup": {"type": "member", "field": "team", "where": {"user": {"$claim": "sub"}}}});
    let rules = |(name, read): (&str, _)| {
        let [read, write] = [read, json!(true)].map(|it| serde_json::from_value(it).unwrap());
        (name.parse().unwrap(), TypeRules { read, write })
    };
    let types = [("member", json!(true)), ("task", json!({"team": {"$in": members}}))];
    Engine::new(MemoryStore::new(), Environment::seeded(1))
        .with_rules(Rules::from(types.map(rules)))
}

fn caller(user: &str) -> Caller {
    Caller::unrestricted(StreamId { user: user.parse().unwrap(), device: "d".parse().unwrap() })
}

fn push(position: u64, change: serde_json::Value) -> Push {
    let writes = json!([{"position": position, "mutations": [{"id": position.to_string(), "change": change}]}]);
    serde_json::from_value(json!({"space": "s", "device": "d", "writes": writes})).unwrap()
}

#[test]
fn a_tail_gives_the_same_pages_as_the_store() {
    let (space, mut from_memory): (SpaceId, _) = ("s".parse().unwrap(), 0);
    for seed in 0..30 {
        let (engine, mut random) = (engine(), fastrand::Rng::with_seed(seed));
        let mut tail = block_on(engine.tail(&space, None)).unwrap();
        let mut devices = ["ana", "ben"].map(|user| {
            let views = [View::all(), View::of("task").filter(field("n").eq(1))];
            let views = views.map(|view| Follow { view, cursor: None }).into();
            (caller(user), 0, Pull::new(space.clone(), "d".parse().unwrap(), views))
        });
        for _ in 0..200 {
            let (caller, position, pull) = &mut devices[random.usize(..2)];
            let (id, set) = (
                random.u8(..5).to_string(),
                json!({"team": random.u8(..2), "n": random.u8(..2), "user": caller.stream.user}),
            );
            let change = match random.u8(..40) {
                0..2 => json!({"op": "upsert", "type": "member", "id": id, "set": set}),
                2..16 => json!({"op": "upsert", "type": "task", "id": id, "set": set}),
                16 => json!({"op": "delete", "type": "task", "id": id}),
                17 => {
                    block_on(engine.prune(&space, Sequence(random.u64(..60)))).unwrap();
                    continue;
                }
                _ => {
                    tail = block_on(engine.tail(&space, Some(&tail))).unwrap();
                    let reads = engine.reads();
                    let reply = block_on(engine.follow(&tail, caller, pull)).unwrap();
                    from_memory += usize::from(engine.reads() == reads);
                    assert_eq!(reply, block_on(engine.pull(caller, pull)).unwrap(), "seed {seed}");
                    pull.marks = vec![reply.mark];
                    for (follow, reply) in pull.views.iter_mut().zip(reply.views) {
                        follow.cursor = if let ViewReply::Page(page) = reply {
                            Some(page.cursor)
                        } else {
                            None
                        };
                    }
                    continue;
                }
            };
            *position += 1;
            block_on(engine.push(caller, &push(*position, change))).unwrap();
        }
    }
    assert!(from_memory > 1000, "{from_memory}");
}

#[test]
fn past_the_limit_of_a_lookup_writes_wait_and_are_not_refused() {
    let (engine, ana) =
        (engine().with_limits(Limits { looked_up: 2, ..Limits::default() }), caller("ana"));
    let write = |position: u64, record_type: &str| {
        let set = json!({"user": "ana", "team": 1});
        let change =
            json!({"op": "upsert", "type": record_type, "id": position.to_string(), "set": set});
        block_on(engine.push(&ana, &push(position, change)))
    };
    (1..)
        .zip(["member", "member", "task", "member"])
        .for_each(|(position, of)| _ = write(position, of).unwrap());
    let failure = sync_core::Failure::from(&write(5, "task").unwrap_err());
    assert!(failure.retry && failure.message.contains("more than 2 records"), "{failure}");
}
