//! Checks of failures during a write, connection failures and corrupt stored data.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use sync_core::store::{Access, LoadRequest, Store, StoreError, Transaction};
use sync_core::{Engine, EngineError, Environment, FieldIndex, RecordKey, Sequence};
use sync_store_sql::SqlStore;
use sync_testkit::{Fate, Proxy, Way};

use super::{assert_sound, caller, export, push, space, upsert, write};
use crate::databases::{Database, Kind};

pub fn through_proxy(database: &Database) -> Result<(Proxy, SqlStore)> {
    let (proxy, mut url) = (
        Proxy::to(database.url.port().context("the address needs its port")?)?,
        database.url.clone(),
    );
    _ = url.set_port(Some(proxy.port()));
    Ok((proxy, SqlStore::open(url.as_str())?))
}

fn is_transient<T>(result: &Result<T, EngineError>) -> bool {
    matches!(result, Err(EngineError::Store(StoreError::Transient(_))))
}

/// Creates an indexed record with a conflict, in an otherwise empty database.
async fn create_populated_engine(database: &Database) -> Result<Engine<SqlStore>> {
    let index = FieldIndex::new("task".parse()?, "title".parse()?);
    let engine =
        Engine::new(database.empty_store().await?, Environment::seeded(1)).with_index(index);
    for (user, title) in [("ana", "a"), ("ben", "b")] {
        engine.push(&caller(user)?, &push(1, [upsert("t1", json!({"title": title}))])?).await?;
    }
    Ok(engine)
}

pub async fn a_write_that_fails_at_any_step_is_stored_whole_or_not_at_all(
    database: &Database,
) -> Result<()> {
    // This push writes to every table: a record, a closed conflict, the index, the log and the stream.
    let mut writing = push(
        2,
        [json!({"op": "delete", "type": "task", "id": "t1"}), upsert("t2", json!({"title": "c"}))],
    )?;
    writing.writes[0].mutations[0].on_conflict = sync_core::OnConflict::Overwrite;
    let attempt = async |store| {
        Ok::<_, anyhow::Error>(
            Engine::new(store, Environment::seeded(2)).push(&caller("ana")?, &writing).await,
        )
    };
    let engine = create_populated_engine(database).await?;
    let before = export(&engine).await?;
    attempt(database.store()?).await??;
    let after = export(&engine).await?;
    let mut engine = create_populated_engine(database).await?;

    if database.kind == Kind::Sqlite {
        for (event, table) in ["space", "stream", "record", "commit", "conflict", "field"]
            .map(|it| ("INSERT", it))
            .into_iter()
            .chain([("DELETE", "field")])
        {
            database.sql(&format!("CREATE TRIGGER t BEFORE {event} ON sync_{table} BEGIN SELECT RAISE(FAIL, 'full'); END")).await?;
            assert!(attempt(database.store()?).await?.is_err());
            database.sql("DROP TRIGGER t").await?;
            assert_eq!(export(&engine).await?, before, "torn at {event} on {table}");
            assert_sound(&engine).await?;
        }
        return Ok(());
    }
    // Close the connection at each message in turn, in either direction, until the write succeeds.
    let (mut absent, mut stored_unanswered, mut step, mut retry_count) = (0, 0, 0, 0);
    loop {
        let (proxy, store) = through_proxy(database)?;
        drop(store.begin(&space(), Access::Read).await?);
        tokio::time::sleep(Duration::from_millis(20)).await;
        let mut left = step;
        proxy.set(move |_, _| {
            left -= 1;
            if left == -1 { Fate::Cut } else { Fate::Forward }
        });
        let result = attempt(store).await?;
        // The lock is released once the database has processed everything that it received.
        drop(engine.store().begin(&space(), Access::Write).await?);
        let now = export(&engine).await?;
        assert!(now == after || (now == before && result.is_err()), "torn at step {step}");
        assert_sound(&engine).await?;
        if result.is_ok() {
            if stored_unanswered > 0 || retry_count == 20 {
                break;
            }
            // The proxy may read two messages as one, so the cuts can skip the commit's response.
            (step, retry_count) = (step - 2, retry_count + 1);
            engine = create_populated_engine(database).await?;
            continue;
        }
        assert!(is_transient(&result), "at step {step}: {result:?}");
        step += 1;
        if now == after {
            stored_unanswered += 1;
            engine = create_populated_engine(database).await?;
        }
        absent += usize::from(now == before);
    }
    assert!(
        absent > 20 && stored_unanswered > 0,
        "the cuts missed: {absent} and {stored_unanswered}"
    );
    Ok(())
}

pub async fn a_dropped_write_leaves_no_lock_and_no_half(database: &Database) -> Result<()> {
    let (engine, other) =
        (database.empty_engine().await?, Engine::new(database.store()?, Environment::seeded(0)));
    let pair =
        || vec![json!({"op": "upsert", "type": "task", "id": "c", "increment": {"n": 1}}); 2];
    for polls in 1..12 {
        let mut dropped = Box::pin(write(&engine, pair()));
        for _ in 0..polls {
            if tokio::time::timeout(Duration::ZERO, &mut dropped).await.is_ok() {
                break;
            }
        }
        drop(dropped);
        write(&other, pair()).await?;
        let last = write(&engine, pair()).await?.remove(1);
        assert!(last.sequence.0 == last.version.0 && last.version.0.is_multiple_of(2));
    }
    assert_sound(&engine).await
}

pub async fn a_reader_sees_one_moment_through_a_prune(database: &Database) -> Result<()> {
    let engine = create_populated_engine(database).await?;
    let mut reader = engine.store().begin(&space(), Access::Read).await?;
    write(&engine, [upsert("t2", json!({}))]).await?;
    engine.prune(&space(), Sequence(u64::MAX)).await?;
    let wanted = LoadRequest { commits: (1..=3).map(Sequence).collect(), ..LoadRequest::default() };
    assert_eq!(reader.load(&wanted).await?.entries.len(), 2);
    assert!(matches!(
        engine.log(&space(), Sequence(1)).await,
        Err(EngineError::HistoryUnavailable { .. })
    ));
    assert_eq!(database.sql("SELECT count(*) FROM sync_commit").await?, [0]);
    Ok(())
}

pub async fn damaged_rows_are_refused_and_named(database: &Database) -> Result<()> {
    let bytes = |hex: &str| {
        if database.kind == Kind::Postgres { format!("'\\x{hex}'") } else { format!("X'{hex}'") }
    };
    // A deflate stream that decompresses to 17 MiB of zeros.
    let bomb = format!("02ecc101010000008090feafee080a{}", "00".repeat(17_500));
    for (damage, named) in [
        (
            "UPDATE sync_record SET payload = substr(payload, 1, 20)".into(),
            "record task/t1: a stored payload is truncated",
        ),
        (
            format!("UPDATE sync_record SET payload = {}", bytes("0900")),
            "record task/t1: a stored payload has format 9",
        ),
        (
            format!("UPDATE sync_commit SET payload = {} WHERE sequence = 2", bytes(&bomb)),
            "commit 2: a payload is larger than",
        ),
        ("UPDATE sync_record SET deleted = 1".into(), "record task/t1 is marked as deleted"),
        (
            "UPDATE sync_record SET record_id = 't9'".into(),
            "record task/t9 was not made by the commit",
        ),
        ("DELETE FROM sync_record".into(), "record task/t1 is at version 0"),
        ("DELETE FROM sync_commit WHERE sequence = 1".into(), "commit 2 follows commit 0"),
        ("DELETE FROM sync_commit WHERE sequence = 2".into(), "its log ends with another"),
        ("UPDATE sync_commit SET version = NULL".into(), "no commit leads there from version 1"),
        ("UPDATE sync_stream SET last_position = 5".into(), "the stream of ana/d is at 5"),
        ("DELETE FROM sync_field".into(), "record task/t1 is missing from a field index"),
    ] {
        let engine = create_populated_engine(database).await?;
        assert_sound(&engine).await?;
        database.sql(&damage).await?;
        let faults = engine.verify(&space()).await?;
        assert!(
            faults.iter().any(|fault| fault.to_string().contains(named)),
            "{named}: {faults:?}"
        );
    }
    Ok(())
}

pub async fn the_longest_ids_and_the_largest_records_fit(database: &Database) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    // Random four-byte characters, so that no database can compress them.
    let mut longest = || String::from_iter((0..150).map(|_| rng.char('\u{20000}'..'\u{2a000}')));
    let [space, user, record_type, id, field] = std::array::from_fn(|_| longest());
    let engine = database
        .empty_engine()
        .await?
        .with_index(FieldIndex::new(record_type.parse()?, field.parse()?));
    let write = |(mutation, position): (String, u64)| {
        let noise =
            String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(1_000_000));
        let change = json!({"op": "upsert", "type": record_type, "id": id, "set": {&field: position, format!("f{position}"): noise}});
        json!({"position": position, "mutations": [{"id": mutation, "change": change}]})
    };
    let writes = Vec::from_iter(std::iter::repeat_with(&mut longest).zip(1..=4).map(write));
    let caller = sync_core::Caller::unrestricted(sync_core::StreamId {
        user: user.parse()?,
        device: id.parse()?,
    });
    engine
        .push(
            &caller,
            &serde_json::from_value(json!({"space": space, "device": id, "writes": writes}))?,
        )
        .await?;
    let stored = engine
        .get(&space.parse()?, &RecordKey::new(&record_type, &id)?)
        .await?
        .context("it is stored")?;
    assert!(stored.state.version.0 == 4 && stored.state.weight() > 4_000_000);
    assert_eq!(engine.verify(&space.parse()?).await?, []);
    Ok(())
}

pub async fn tls_works(database: &Database) -> Result<()> {
    database.empty_store().await?;
    let (option, modes) = if database.kind == Kind::Postgres {
        ("sslmode", ["disable", "require"])
    } else {
        ("ssl-mode", ["disabled", "required"])
    };
    for (mode, readable) in modes.into_iter().zip([true, false]) {
        let (proxy, mut url) = (through_proxy(database)?.0, database.url.clone());
        _ = url.set_port(Some(proxy.port()));
        url.query_pairs_mut().append_pair(option, mode);
        let (seen, overheard) = std::sync::mpsc::channel();
        proxy.set(move |_, bytes| {
            _ = seen.send(bytes.windows(6).any(|window| window == b"secret"));
            Fate::Forward
        });
        let engine =
            Engine::new(SqlStore::open(url.as_str())?, Environment::seeded(readable.into()));
        write(&engine, [upsert(mode, json!({"title": "secret"}))]).await?;
        assert_eq!(overheard.try_iter().any(|seen| seen), readable, "with {mode}");
    }
    Ok(())
}

pub async fn a_silent_link_is_a_transient_error_and_heals(database: &Database) -> Result<()> {
    database.empty_store().await?;
    let (proxy, store) = through_proxy(database)?;
    let engine = Engine::new(store.with_timeout(Duration::from_secs(1)), Environment::seeded(1));
    let (ana, writes) =
        (caller("ana")?, [1, 2].map(|position| push(position, [upsert(position, json!({}))])));
    let [first, second] = writes;
    let (first, second) = (first?, second?);
    engine.push(&ana, &first).await?;
    tokio::time::sleep(Duration::from_millis(50)).await;
    // The proxy starts dropping traffic once the space is locked.
    let mut sent = 0;
    proxy.set(move |way, _| {
        sent += usize::from(way == Way::Up);
        if sent > 4 { Fate::Swallow } else { Fate::Forward }
    });
    assert!(is_transient(&engine.push(&ana, &second).await));
    proxy.heal();
    assert_eq!(engine.push(&ana, &second).await?.mark.sequence, Sequence(2));
    Ok(())
}

pub async fn an_answered_write_survives_a_crash_of_the_database(
    database: &mut Database,
) -> Result<()> {
    let engine = create_populated_engine(database).await?;
    let before = export(&engine).await?;
    database.server.as_mut().context("it is a throwaway")?.restart().await?;
    // Each stale connection in the pool fails once.
    for _ in 0..20 {
        let head = engine.head(&space()).await;
        assert!(head.is_ok() || is_transient(&head), "{head:?}");
    }
    assert_eq!(export(&engine).await?, before);
    Ok(())
}
