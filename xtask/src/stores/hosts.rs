//! Checks of a host that has its own pool, transactions and tables.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use sync_core::store::Veto;
use sync_core::{
    Commit, Engine, EngineError, Environment, Reason, Refusal, Sequence, SpaceId, WriteResult,
};
use sync_store_sql::{Hook, SqlStore, sqlx};
use tokio::sync::Notify;

use super::{assert_sound, caller, export, push, space, upsert, write};
use crate::databases::{Database, Sql, with_type};

/// Copies each task's number into the host's table, where it must be unique.
#[derive(Clone, Default)]
struct Mirror {
    /// On the number 0, the hook signals one `Notify` and then waits on the other.
    stall: Arc<(Notify, Notify)>,
}

impl<DB: Sql> Hook<DB> for Mirror {
    async fn before_commit(
        &self,
        connection: &mut DB::Connection,
        _: &SpaceId,
        commits: &[Commit],
    ) -> sqlx::Result<Option<Veto>> {
        for commit in commits {
            let number = commit
                .after
                .fields
                .as_ref()
                .and_then(|fields| fields.get("number")?.as_integer())
                .unwrap_or(-1);
            if number < 0 {
                let refusal = Refusal::new(Reason::Vetoed, None, "a task needs a number");
                return Ok(Some(Veto { sequence: commit.receipt.sequence, refusal }));
            } else if number == 0 {
                self.stall.0.notify_one();
                self.stall.1.notified().await;
            }
            DB::sql(connection, format!("INSERT INTO host_task VALUES ({number})")).await?;
        }
        Ok(None)
    }
}

async fn host<DB: Sql>(
    database: &Database,
    mirror: Mirror,
) -> Result<(sqlx::Pool<DB>, Engine<SqlStore>)> {
    database.empty_store().await?;
    database
        .sql("DROP TABLE IF EXISTS host_task; CREATE TABLE host_task (number BIGINT PRIMARY KEY)")
        .await?;
    let pool = sqlx::Pool::<DB>::connect(database.url.as_str()).await?;
    Ok((
        pool.clone(),
        Engine::new(SqlStore::on_pool_with_hook(pool, mirror), Environment::seeded(1)),
    ))
}

async fn numbers(database: &Database) -> Result<Vec<i64>> {
    database.sql("SELECT number FROM host_task ORDER BY number").await
}

pub async fn the_ledger_commits_and_rolls_back_with_the_hosts_transaction(
    database: &Database,
) -> Result<()> {
    with_type!(database.kind, Db => with_the_hosts_transaction::<Db>(database).await)
}

async fn with_the_hosts_transaction<DB: Sql>(database: &Database) -> Result<()> {
    let (pool, engine) = host::<DB>(database, Mirror::default()).await?;
    let empty = export(&engine).await?;
    for commits in [false, true] {
        let mut tx = pool.begin().await?;
        DB::sql(&mut tx, "INSERT INTO host_task VALUES (100)".into()).await?;
        // Dropping a ledger transaction does not roll back the host's work.
        drop(engine.store().begin_within(&mut tx, &space()).await?);
        for number in [1, 2] {
            let changes = vec![serde_json::from_value(upsert("t1", json!({"number": number})))?];
            let receipts = engine
                .write_in(
                    engine.store().begin_within(&mut tx, &space()).await?,
                    &"host".parse()?,
                    changes,
                )
                .await?;
            assert_eq!((receipts[0].sequence.0, receipts[0].version.0), (number, number));
        }
        assert_eq!(export(&engine).await?, empty, "nothing shows before the host commits");
        if commits {
            tx.commit().await?
        } else {
            tx.rollback().await?
        }
        assert_eq!(numbers(database).await?, if commits { vec![1, 2, 100] } else { vec![] });
        assert_eq!(engine.head(&space()).await?.mark.sequence.0, if commits { 2 } else { 0 });
    }
    assert_sound(&engine).await
}

pub async fn a_rejected_write_in_the_hosts_transaction_is_an_error(
    database: &Database,
) -> Result<()> {
    with_type!(database.kind, Db => {
        let (pool, engine) = host::<Db>(database, Mirror::default()).await?;
        let mut tx = pool.begin().await?;
        let change = json!({"op": "update", "type": "task", "id": "absent", "set": {"number": 1}});
        let ledger = engine.store().begin_within(&mut tx, &space()).await?;
        let result =
            engine.write_in(ledger, &"host".parse()?, vec![serde_json::from_value(change)?]).await;
        assert!(
            matches!(&result, Err(EngineError::Rejected(refusal)) if refusal.reason == Reason::RecordNotFound),
            "{result:?}"
        );
        Ok(tx.rollback().await?)
    })
}

pub async fn a_hook_keeps_the_hosts_table_in_step_and_can_refuse(
    database: &Database,
) -> Result<()> {
    let engine = with_type!(database.kind, Db => host::<Db>(database, Mirror::default()).await?.1);
    // The hook rejects the second task. The table's unique key rejects the fourth, and the last of the group.
    let tasks = [1, -1, 2, 1, 3, 4, 2]
        .into_iter()
        .enumerate()
        .map(|(id, number)| upsert(id, json!({"number": number})));
    let mut push = push(1, tasks)?;
    let last = push.writes.remove(6).mutations;
    push.writes[5].mutations.extend(last);
    for _sending in 0..2 {
        let answers = engine.push(&caller("ana")?, &push).await?.answers;
        let reason = |it: &WriteResult| {
            if let WriteResult::Decided(it) = it {
                it[0].refusal.as_ref().map(|it| it.reason)
            } else {
                panic!("{it:?}")
            }
        };
        let expected = [
            None,
            Some(Reason::Vetoed),
            None,
            Some(Reason::Vetoed),
            None,
            Some(Reason::GroupFailed),
        ];
        assert_eq!(Vec::from_iter(answers.iter().map(reason)), expected);
        assert_eq!(numbers(database).await?, [1, 2, 3]);
        assert_eq!(database.sql("SELECT count(*) FROM sync_record").await?, [3]);
    }
    assert_sound(&engine).await
}

pub async fn a_stalled_commit_is_not_overtaken(database: &Database) -> Result<()> {
    let mirror = Mirror::default();
    let engine = with_type!(database.kind, Db => host::<Db>(database, mirror.clone()).await?.1);
    let second = async {
        mirror.stall.0.notified().await;
        // The first write already has its sequence. While it stalls, the second must not become visible.
        let mut second = Box::pin(write(&engine, [upsert("second", json!({"number": 1}))]));
        assert!(tokio::time::timeout(Duration::from_millis(300), &mut second).await.is_err());
        assert_eq!(engine.log(&space(), Sequence::ZERO).await?, []);
        if database.kind != crate::databases::Kind::Sqlite {
            let changes = vec![serde_json::from_value(upsert("free", json!({"number": 2})))?];
            engine.write(&"another".parse()?, &"host".parse()?, changes).await?;
        }
        mirror.stall.1.notify_one();
        second.await
    };
    tokio::try_join!(write(&engine, [upsert("first", json!({"number": 0}))]), second)?;
    let log = engine.log(&space(), Sequence::ZERO).await?;
    assert_eq!(
        Vec::from_iter(log.iter().map(|commit| commit.key.id.as_str())),
        ["first", "second"]
    );
    Ok(())
}
