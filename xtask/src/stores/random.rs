//! Compares a SQL store with the memory store under random writes, reads and prunes.

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use sync_core::store::Store;
use sync_core::{
    Cursor, Engine, Environment, Follow, PageBudget, Pull, Push, RecordKey, Sequence, View,
    ViewReply, WriteResult,
};
use sync_store_mem::MemoryStore;

use super::{assert_sound, caller, export, space};
use crate::databases::Database;

const SEEDS: u64 = 6;
const STEPS: usize = 150;
const USERS: [&str; 3] = ["ana", "Ana", "ana "];
const TYPES: [&str; 3] = ["t", "T", "t "];
const IDS: [&str; 8] = ["a", "A", "a ", "á", "9", "10", "1e2", "100"];

fn pick<T: Clone>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())].clone()
}

fn value(rng: &mut Rng) -> Value {
    let values = [
        json!(0),
        json!(1),
        json!(2),
        json!("a\0b"),
        json!(null),
        json!([1, "x"]),
        json!([2]),
        json!("long ".repeat(600)),
    ];
    pick(rng, &values)
}

async fn mutation(rng: &mut Rng, engine: &Engine<impl Store>) -> Result<Value> {
    let (record_type, id, field) = (pick(rng, &TYPES), pick(rng, &IDS), pick(rng, &["x", "y"]));
    let state = engine
        .get(&space(), &RecordKey::new(record_type, id)?)
        .await?
        .map(|it| it.state)
        .unwrap_or_default();
    let mut change = match (rng.u8(..12), state.candidates.last()) {
        (0..3, Some(it)) => {
            json!({"op": "resolve", "set": {it.field.as_str(): value(rng)}, "closes": [it.id], "chosen": it.id})
        }
        (3, _) => json!({"op": "delete"}),
        (4, _) => json!({"op": "create", "set": {field: value(rng)}}),
        (5, _) => json!({"op": "update", "unset": [field], "increment": {"n": 1}}),
        _ => json!({"op": "upsert", "set": {field: value(rng)}, "increment": {"n": 1}}),
    };
    (change["type"], change["id"]) = (record_type.into(), id.into());
    let base = if rng.bool() { state.version.0 } else { rng.u64(..=state.version.0) };
    Ok(json!({"id": rng.u32(..).to_string(), "base": base, "atomic": rng.bool(), "change": change}))
}

/// Runs the operations generated from `seed` and returns all of the engine's responses.
async fn play(store: impl Store, seed: u64) -> Result<Vec<String>> {
    let budget = PageBudget { records: 7, bytes: 8000, ..PageBudget::default() };
    let engine = Engine::new(store, Environment::seeded(seed)).with_page_budget(budget);
    let (rng, mut said) = (&mut Rng::with_seed(seed), Vec::new());
    let (mut positions, mut sent) = ([0; 3], Vec::<(usize, Push)>::new());
    let views = [
        json!({}),
        json!({"type": "t"}),
        json!({"type": "T", "where": {"x": {"$in": [1, 2]}}}),
        json!({"where": {"y": {"$contains": 1}}}),
    ];
    let mut cursors: [Option<Cursor>; 4] = Default::default();
    for _ in 0..STEPS {
        let head = engine.head(&space()).await?.mark.sequence;
        said.push(match rng.u8(..20) {
            0 => format!("{:?}", engine.prune(&space(), Sequence(rng.u64(..=head.0 + 1))).await?),
            1 => format!(
                "{:?}",
                engine
                    .log(&space(), Sequence(rng.u64(..=head.0)))
                    .await
                    .map(|it| it.first().cloned())
                    .map_err(|it| it.to_string())
            ),
            2 => format!("{:?}", engine.build_indexes().await?),
            3..7 => {
                // Page boundaries may differ, because each store estimates row sizes differently.
                let (index, mut shown) =
                    (rng.usize(..views.len()), std::collections::BTreeMap::new());
                cursors[index].take_if(|_| rng.u8(..4) == 0);
                loop {
                    let view: View = serde_json::from_value(views[index].clone())?;
                    let views = vec![Follow { view, cursor: cursors[index].take() }];
                    let pull = Pull {
                        views,
                        ..serde_json::from_value(json!({"space": "s", "device": "d", "views": []}))?
                    };
                    let ViewReply::Page(page) =
                        engine.pull(&caller(USERS[0])?, &pull).await?.views.remove(0)
                    else {
                        break;
                    };
                    shown.extend(page.records.into_iter().map(|it| (it.key(), Some(it))));
                    shown.extend(
                        page.removed.iter().chain(&page.deleted).map(|it| (it.key(), None)),
                    );
                    cursors[index] = Some(page.cursor);
                    if !page.more {
                        break;
                    }
                }
                format!("{shown:?} {:?}", cursors[index])
            }
            kind => {
                if kind > 8 || sent.is_empty() {
                    let (user, mut writes) = (rng.usize(..USERS.len()), Vec::new());
                    let mut position = positions[user] + 1;
                    for _ in 0..rng.usize(1..6) {
                        let mut mutations = Vec::new();
                        for _ in 0..pick(rng, &[1, 1, 1, 3]) {
                            mutations.push(mutation(rng, &engine).await?);
                        }
                        writes.push(json!({"position": position, "mutations": mutations}));
                        position += mutations.len() as u64;
                    }
                    sent.push((
                        user,
                        serde_json::from_value(
                            json!({"space": "s", "device": "d", "writes": writes}),
                        )?,
                    ));
                }
                let (user, push) =
                    &sent[if kind > 8 { sent.len() - 1 } else { rng.usize(..sent.len()) }];
                let reply = engine.push(&caller(USERS[*user])?, push).await?;
                let receipts = reply
                    .answers
                    .iter()
                    .flat_map(|it| if let WriteResult::Decided(it) = it { &it[..] } else { &[] });
                positions[*user] =
                    receipts.map(|it| it.position.0).fold(positions[*user], u64::max);
                format!("{reply:?}")
            }
        });
    }
    assert_sound(&engine).await?;
    Ok([said, export(&engine).await?].concat())
}

pub async fn it_answers_as_the_memory_store_does(database: &Database) -> Result<()> {
    for seed in 0..SEEDS {
        let (expected, found) = (
            play(MemoryStore::new(), seed).await?,
            play(database.empty_store().await?, seed).await?,
        );
        for (step, (expected, found)) in expected.iter().zip(&found).enumerate() {
            ensure!(
                expected == found,
                "seed {seed}, step {step}:\nmemory: {expected}\n found: {found}"
            );
        }
        ensure!(
            expected.len() == found.len() && expected.iter().any(|it| it.contains("Preserved")),
            "seed {seed} is no test"
        );
    }
    Ok(())
}
