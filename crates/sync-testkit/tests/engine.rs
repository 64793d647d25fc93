//! Engine tests that fixture scripts cannot express: shuffles, restores, panics and exact bytes.

use std::collections::BTreeSet;

use pollster::block_on;
use serde_json::json;
use sync_core::store::{Access, Store, Transaction};
use sync_core::{
    Caller, Engine, EngineError, Environment, Follow, Mark, Pull, Push, RecordKey, ResetReason,
    Sequence, SpaceId, Status, StreamId, ViewReply, WriteResult, codec,
};
use sync_store_mem::MemoryStore;

fn space() -> SpaceId {
    "s".parse().unwrap()
}

fn engine() -> Engine<MemoryStore> {
    Engine::new(MemoryStore::new(), Environment::seeded(1))
}

fn caller(user: &str) -> Caller {
    Caller::unrestricted(StreamId { user: user.parse().unwrap(), device: "d".parse().unwrap() })
}

fn upsert(position: u64, base: u64, set: serde_json::Value) -> Push {
    let change = json!({"op": "upsert", "type": "task", "id": "t1", "set": set});
    let mutation = json!({"id": format!("m{position}"), "base": base, "change": change});
    let writes = json!([{"position": position, "mutations": [mutation]}]);
    serde_json::from_value(json!({"space": "s", "device": "d", "writes": writes})).unwrap()
}

fn pull(mark: Mark, follow: Follow) -> Pull {
    let (space, device) = (space(), "d".parse().unwrap());
    Pull { marks: vec![mark], ..Pull::new(space, device, vec![follow]) }
}

#[test]
fn a_hundred_rival_edits_all_survive_in_any_order() {
    for seed in 0..20 {
        let engine = engine();
        block_on(engine.push(&caller("owner"), &upsert(1, 0, json!({"title": "start"})))).unwrap();
        let mut rivals: Vec<_> = (0..100).map(|rival| format!("user{rival}")).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut rivals);
        for rival in &rivals {
            block_on(engine.push(&caller(rival), &upsert(1, 1, json!({"title": rival})))).unwrap();
        }

        let key = RecordKey::new("task", "t1").unwrap();
        let state = block_on(engine.get(&space(), &key)).unwrap().unwrap().state;
        assert_eq!(state.fields.unwrap().get("title"), Some(rivals[0].as_str().into()));
        assert!(state.candidates.iter().all(|it| it.value == Some(it.author.user.as_str().into())));
        let authors: Vec<_> = state.candidates.iter().map(|it| it.author.user.as_str()).collect();
        assert_eq!(authors, rivals, "seed {seed}");
    }
}

#[test]
fn an_observer_hears_after_the_commit_and_cannot_fail_it() {
    let engine = engine();
    let (store, (sender, heard)) = (engine.store().clone(), std::sync::mpsc::channel());
    engine.observe(|_, _| panic!("this observer is broken on purpose"));
    engine.observe(move |space, sequence| {
        let read = std::thread::scope(|scope| {
            scope.spawn(|| block_on(store.begin(space, Access::Read))).join()
        });
        sender.send((sequence, read.unwrap().unwrap().head().mark.sequence)).unwrap();
    });
    let reply = block_on(engine.push(&caller("ana"), &upsert(1, 0, json!({})))).unwrap();
    assert!(
        matches!(&reply.answers[0], WriteResult::Decided(it) if it[0].status == Status::Applied)
    );
    assert_eq!(Vec::from_iter(heard.try_iter()), [(Sequence(1), Sequence(1))]);
}

#[test]
fn a_restored_server_is_noticed_after_new_writes_have_passed_the_cursor() {
    let engine = engine();
    let write = |user, position| {
        block_on(engine.push(&caller(user), &upsert(position, 0, json!({user: position}))))
    };
    write("ana", 1).unwrap();
    let backup = block_on(engine.store().contents()).unwrap();
    let mark = write("ana", 2).unwrap().mark;
    let reply = block_on(engine.pull(&caller("ana"), &pull(mark, Follow::default()))).unwrap();
    let ViewReply::Page(page) = &reply.views[0] else { panic!("{reply:?}") };

    block_on(engine.store().restore(backup)).unwrap();
    (1..=5).for_each(|position| _ = write("ben", position).unwrap());

    // Either the cursor or the mark alone is enough to detect the divergence.
    let follow = Follow { cursor: Some(page.cursor.clone()), ..Follow::default() };
    for pull in [pull(Mark::default(), follow), pull(mark, Follow::default())] {
        let reply = block_on(engine.pull(&caller("ana"), &pull)).unwrap();
        assert_eq!(reply.views, [ViewReply::ResetRequired(ResetReason::HistoryDiverged)]);
    }
    let refused = block_on(
        engine.push(&caller("ana"), &Push { marks: vec![mark], ..upsert(2, 0, json!({})) }),
    );
    assert!(matches!(refused, Err(EngineError::HistoryDiverged)));
}

#[test]
fn pushes_that_share_a_transaction_see_each_other_and_a_bad_one_fails_alone() {
    let (engine, [ana, ben]) = (engine(), ["ana", "ben"].map(caller));
    let (first, mut empty) = (upsert(1, 0, json!({"title": "a"})), upsert(1, 0, json!({})));
    empty.writes[0].mutations.clear();
    let pushes = [
        (&ana, &first),
        (&ben, &empty),
        (&ana, &first),
        (&ben, &upsert(1, 0, json!({"title": "b"}))),
    ];
    let replies = block_on(engine.push_together(&space(), &pushes)).unwrap();

    assert!(matches!(replies[1], Err(EngineError::EmptyWrite)));
    assert_eq!(replies[0].as_ref().unwrap(), replies[2].as_ref().unwrap());
    let log = &block_on(engine.store().contents()).unwrap()[&space()].log;
    assert_eq!(
        Vec::from_iter(log.iter().map(|it| it.receipt().status)),
        [Status::Applied, Status::Conflict]
    );
    assert_eq!(BTreeSet::from_iter(log.iter().map(|it| it.mark().tag.0)).len(), 1);
}

#[test]
fn the_stored_bytes_are_frozen() {
    let engine = engine();
    let push = |user, push: Push| block_on(engine.push(&caller(user), &push)).unwrap();
    push("ana", upsert(1, 0, json!({"title": "a", "size": 1})));
    push("ben", upsert(1, 0, json!({"title": "b", "size": 2, "note": null})));
    let mut resolve = upsert(2, 2, json!({}));
    let change = r#"{"op":"resolve","type":"task","id":"t1","set":{"size":3},"closes":["1","2"]}"#;
    resolve.writes[0].mutations[0].change = serde_json::from_str(change).unwrap();
    push("ana", resolve.clone());
    push("ana", upsert(3, 9, json!({})));

    let stored = &block_on(engine.store().contents()).unwrap()[&space()];
    let payloads = [("space", codec::encode_head(&stored.head))]
        .into_iter()
        .chain(stored.records.iter().map(|it| ("record", codec::encode_record(it))))
        .chain(stored.log.iter().map(|it| ("commit", codec::encode_commit(it))))
        .chain(stored.closed.iter().map(|it| ("closed", codec::encode_closed(it))))
        .chain([("mutations", codec::encode_mutations(&resolve.writes[0].mutations))]);
    let lines =
        payloads.map(|(name, bytes)| format!("{name}: {}\n", bytes.unwrap().escape_ascii()));
    insta::assert_snapshot!(String::from_iter(lines));
}

#[test]
fn a_field_that_a_rule_tests_is_indexed_however_many_views_have_asked_for() {
    let rule = |json: &str| sync_core::Rule::new(json.parse().unwrap()).unwrap();
    let rules = sync_core::TypeRules { read: rule(r#"{"owner": "ana"}"#), write: rule("true") };
    let engine = engine().with_rules([("task".parse().unwrap(), rules)].into());
    block_on(engine.push(&caller("ana"), &upsert(1, 0, json!({"owner": "ana"})))).unwrap();
    let index =
        |field: &str| sync_core::FieldIndex::new("task".parse().unwrap(), field.parse().unwrap());
    for field in (0..20).map(|it| it.to_string()).chain(["owner".into()]) {
        block_on(engine.build_index_step(&space(), &index(&field))).unwrap();
    }
    let head = block_on(engine.head(&space())).unwrap();
    assert!(head.is_ready(&index("owner")) && !head.is_ready(&index("19")));
}

#[test]
fn views_that_are_equally_far_pool_their_budget_unless_they_overlap() {
    let engine =
        engine().with_page_budget(sync_core::PageBudget { records: 8, ..Default::default() });
    let next = |views: Vec<Follow>| {
        let reply =
            block_on(engine.pull(&caller("ana"), &Pull::new(space(), "d".parse().unwrap(), views)));
        let page =
            |view| if let ViewReply::Page(page) = view { page } else { panic!("it was reset") };
        Vec::from_iter(reply.unwrap().views.into_iter().map(page))
    };
    let follow = |filter: sync_core::Filter| {
        let view = sync_core::View::all().filter(filter);
        Follow {
            cursor: Some(next(vec![Follow { view: view.clone(), cursor: None }]).remove(0).cursor),
            view,
        }
    };
    // A cursor from an empty space would continue as a bootstrap.
    let first = json!({"op": "create", "type": "other", "id": "first"});
    let first = vec![serde_json::from_value(first).unwrap()];
    block_on(engine.write(&space(), &"host".parse().unwrap(), first)).unwrap();
    let [even, odd] = [0, 1].map(|it| follow(sync_core::field("odd").eq(it)));
    for n in 0..20 {
        let change =
            json!({"op": "create", "type": "t", "id": n.to_string(), "set": {"odd": n % 2}});
        let change = serde_json::from_value(change).unwrap();
        block_on(engine.write(&space(), &"host".parse().unwrap(), vec![change])).unwrap();
    }
    let reach = |views| {
        Vec::from_iter(next(views).iter().map(|it| (it.synced.unwrap().0, it.records.len())))
    };
    assert_eq!(reach(vec![even.clone(), odd]), [(9, 4); 2]);
    assert_eq!(reach(vec![even; 4]), [(3, 1); 4]);
}
