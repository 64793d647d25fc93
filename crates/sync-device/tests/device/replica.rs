//! After any sequence of events, a device converges on the records that its views select.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use pollster::block_on;
use serde_json::{Value, json};
use sync_device::{Directions, Request, Syncer, View, field};

use crate::harness::{InFlight, SyncHarness, space};

type Selects = fn(&Value) -> bool;

/// Overlapping views, each with an equivalent predicate.
fn view(number: usize) -> (View, Selects) {
    let tasks = View::of("task");
    match number {
        0 => (tasks.filter(field("a").eq(1)), |it| it["a"] == 1),
        1 => (tasks.filter(field("b").gte(1)), |it| it["b"] != 0),
        2 => (tasks.filter(field("a").ne(0).and(field("b").lt(2))), |it| {
            it["a"] != 0 && it["b"] != 2
        }),
        _ => (View::all(), |_| true),
    }
}

/// Returns the number of deletes that the reader was observed to know of.
fn run(seed: u64) -> usize {
    let (harness, mut random) = (SyncHarness::new(), Rng::with_seed(seed));
    let (mut writer, mut reader) = (harness.open("ben", "ben"), harness.open("ana", "ana"));
    let (mut model, mut views) = (BTreeMap::new(), BTreeMap::new());
    let (mut known_dead, mut answers) = (BTreeSet::new(), Vec::<InFlight>::new());
    // An id is never used again, so nothing that is deleted may ever come back.
    let mut ids = Vec::from_iter((0..8).map(|n| format!("{n}-0")));
    let mut all_ids = BTreeSet::new();
    for step in 1..150 {
        let slot = random.usize(..ids.len());
        match random.u8(..20) {
            0..5 => {
                let fields = json!({"a": random.u8(..3), "b": random.u8(..3)});
                writer.space.assert("task", &ids[slot], "all", &fields).unwrap();
                all_ids.insert(ids[slot].clone());
                model.insert(ids[slot].clone(), fields);
                writer.sync();
            }
            5 | 6 if model.remove(&ids[slot]).is_some() => {
                writer.space.subscribe("all", View::all()).unwrap();
                writer.sync();
                writer.space.delete("task", &ids[slot]).unwrap();
                ids[slot] = format!("{slot}-{step}");
                writer.sync();
            }
            7 => {
                let (name, (view, selects)) = (random.usize(..3), view(random.usize(..4)));
                reader.space.subscribe(name.to_string(), view).unwrap();
                views.insert(name, selects);
            }
            8 => match random.u8(..4) {
                0 if harness.count_commits() > 0 => harness.prune(),
                1 if harness.count_commits() > 0 => {
                    _ = block_on(harness.engine.rotate_epoch(&space())).unwrap()
                }
                2 if views.remove(&0).is_some() => reader.space.unsubscribe("0").unwrap(),
                _ => {}
            },
            9..15 => {
                // Two syncs on one file ask for the same pages, and either may get its response first.
                let mut rival = Syncer::new(reader.device.clone(), Directions::Pull, false);
                let repeated = rival.poll_request().unwrap().map(|it| reader.serve(it));
                for (id, mut request) in reader.poll_requests() {
                    if let Request::Pull(pull) = &mut request {
                        pull.max_records = Some(random.usize(1..4));
                    }
                    answers.push(reader.serve((id, request)));
                }
                if let Some(InFlight(id, reply)) = repeated.filter(|_| random.u8(..5) == 0) {
                    rival.handle_reply(id, reply).unwrap();
                    while rival.store().unwrap() {}
                }
            }
            _ => answers.drain(..).for_each(|answer| reader.receive(answer)),
        }
        for id in &all_ids {
            if reader.space.is_deleted("task", id).unwrap() {
                known_dead.insert(id.clone());
            }
        }
        assert!(
            reader.list_ids().iter().all(|id| !known_dead.contains(id)),
            "seed {seed}, step {step}"
        );
    }
    reader.sync();
    model.retain(|_, fields| views.values().any(|selects| selects(fields)));
    let held = reader.list_ids().into_iter().map(|id| (id.clone(), reader.task(&id).unwrap()));
    assert_eq!(BTreeMap::from_iter(held), model, "seed {seed}");
    known_dead.len()
}

#[test]
fn a_replica_ends_equal_to_its_filters_and_never_shows_a_deleted_record_again() {
    assert!((0..40).map(run).sum::<usize>() > 40);
}
