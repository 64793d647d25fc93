//! Checks `migrate` on schemas that are incomplete or unexpected.

use anyhow::Result;
use serde_json::json;
use sync_core::store::Store;
use sync_store_sql::SqlStore;
use sync_store_sql::sqlx::{self, Connection};
use sync_testkit::Fate;

use super::{assert_sound, caller, export, push, upsert};
use crate::databases::{Database, Kind, with_type};

fn drop_index(kind: Kind, name: &str) -> String {
    format!("DROP INDEX {name}{}", if kind == Kind::Mysql { " ON sync_commit" } else { "" })
}

async fn filled(database: &Database) -> Result<sync_core::Engine<SqlStore>> {
    database.recreate().await?;
    let engine = database.empty_engine().await?;
    engine
        .push(
            &caller("ana")?,
            &push(1, [upsert("a", json!({"n": 1})), upsert("a", json!({"n": 2}))])?,
        )
        .await?;
    Ok(engine)
}

pub async fn an_upgrade_that_is_interrupted_at_any_step_loses_nothing(
    database: &Database,
) -> Result<()> {
    let downgrade = "DROP TABLE sync_pruned_id; DROP TABLE sync_setting; \
                     DELETE FROM sync_schema; INSERT INTO sync_schema (version) VALUES (1)";
    let engine = filled(database).await?;
    let expected = export(&engine).await?;
    let finish_upgrade = async || {
        database.store()?.migrate().await?;
        assert_eq!(database.sql("SELECT max(version) FROM sync_schema").await?, [2]);
        assert_eq!(export(&engine).await?, expected);
        database.sql(downgrade).await
    };
    database.sql(downgrade).await?;
    let statements = database.store()?.migrate().await?;
    assert_eq!(statements.len(), 3, "{statements:?}");
    database.sql(downgrade).await?;

    // MySQL commits after each statement, and so may an operator who runs them by hand.
    for count in 1..statements.len() {
        database.sql(&statements[..count].join(";")).await?;
        finish_upgrade().await?;
    }
    // Close the connection at each message in turn, until the migration succeeds.
    for step in (0..).take_while(|_| database.kind != Kind::Sqlite) {
        let (proxy, store) = super::faults::through_proxy(database)?;
        store.heads(&[]).await?;
        let mut remaining = step;
        proxy.set(move |_, _| {
            remaining -= 1;
            if remaining == -1 { Fate::Cut } else { Fate::Forward }
        });
        let has_finished = store.migrate().await.is_ok_and(|executed| executed == statements);
        drop((store, proxy));
        finish_upgrade().await?;
        if has_finished && step > 20 {
            break;
        }
    }
    database.recreate().await
}

pub async fn what_is_missing_is_repaired_once(database: &Database) -> Result<()> {
    let mut damages = vec![
        ("ALTER TABLE sync_record DROP COLUMN deleted".to_owned(), "ADD COLUMN deleted"),
        (
            drop_index(database.kind, "sync_commit_receipt"),
            "CREATE UNIQUE INDEX sync_commit_receipt",
        ),
        ("DROP TABLE sync_conflict".into(), "CREATE TABLE sync_conflict"),
        ("DELETE FROM sync_schema".into(), "INSERT INTO sync_schema"),
    ];
    damages.extend(match database.kind {
        Kind::Sqlite => vec![],
        Kind::Postgres => vec![
            ("ALTER TABLE sync_record ALTER COLUMN record_id TYPE text".into(), r#"record_id TYPE text COLLATE "C""#),
            ("ALTER TABLE sync_record DROP CONSTRAINT sync_record_pkey".into(), "ADD PRIMARY KEY"),
        ],
        Kind::Mysql => Vec::from(["utf8mb4_0900_ai_ci", "utf8mb4_bin"].map(|collation| {
            (format!("ALTER TABLE sync_record MODIFY record_id VARCHAR(150) COLLATE {collation} NOT NULL"), "COLLATE utf8mb4_0900_bin NOT NULL")
        })),
    });
    for (damage, repair) in damages {
        let before = export(&filled(database).await?).await?;
        database
            .sql(&format!("ALTER TABLE sync_record ADD COLUMN hosts_own INTEGER; {damage}"))
            .await?;
        let engine = sync_core::Engine::new(database.store()?, sync_core::Environment::seeded(0));
        let statements = engine.store().migrate().await?;
        assert!(
            matches!(&statements[..], [only] if only.contains(repair)),
            "{damage}: {statements:?}"
        );
        assert_eq!(engine.store().migrate().await?, [""; 0]);
        assert_eq!(export(&engine).await?, before);
        engine
            .push(&caller("ana")?, &push(3, ["A", "a ", "á"].map(|id| upsert(id, json!({}))))?)
            .await?;
        assert_eq!(
            database.sql("SELECT count(*) FROM sync_record WHERE hosts_own IS NULL").await?,
            [4]
        );
        assert_sound(&engine).await?;
    }
    database.recreate().await
}

pub async fn what_cannot_be_repaired_is_refused_by_name(database: &Database) -> Result<()> {
    let without_history = drop_index(database.kind, "sync_commit_history");
    for (damage, named) in [
        (
            "ALTER TABLE sync_stream DROP COLUMN last_position".to_owned(),
            "sync_stream: its column last_position is missing, and is NOT NULL",
        ),
        (
            format!("{without_history}; ALTER TABLE sync_commit DROP COLUMN version"),
            "sync_commit: its column version is missing",
        ),
        (
            "DROP TABLE sync_field; CREATE TABLE sync_field (extra INTEGER NOT NULL)".into(),
            r#"sync_field: its column "extra" is NOT NULL and has no default"#,
        ),
        ("UPDATE sync_schema SET version = 99".into(), "the database has schema 99"),
    ] {
        filled(database).await?;
        database.sql(&format!("DROP TABLE sync_conflict; {damage}")).await?;
        let error = database
            .store()?
            .migrate()
            .await
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default();
        assert!(error.contains(named), "{damage}: {error}");
        assert!(
            database.sql("SELECT count(*) FROM sync_conflict").await.is_err(),
            "a refusal changes nothing"
        );
    }
    database.recreate().await
}

pub async fn servers_that_start_at_once_migrate_in_turn(database: &Database) -> Result<()> {
    for _ in 0..5 {
        database.recreate().await?;
        let mut servers = tokio::task::JoinSet::new();
        for _ in 0..4 {
            let store = database.store()?;
            servers.spawn(async move { store.migrate().await });
        }
        let statements = servers.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
        assert_eq!(statements.concat(), database.store()?.schema());
    }
    Ok(())
}

pub async fn a_host_can_migrate_on_its_own_connection_or_from_the_printed_statements(
    database: &Database,
) -> Result<()> {
    database.recreate().await?;
    with_type!(database.kind, Db => {
        let mut connection = <Db as sqlx::Database>::Connection::connect(database.url.as_str()).await?;
        let mut own_migration = connection.begin().await?;
        assert_eq!(SqlStore::migrate_on::<Db>(&mut own_migration).await?, database.store()?.schema());
        own_migration.commit().await?;
        connection.close().await?;
    });
    assert_eq!(database.store()?.migrate().await?, [""; 0]);

    database.recreate().await?;
    database.sql(&database.store()?.schema().join(";\n")).await?;
    assert_eq!(database.store()?.migrate().await?, [""; 0]);
    Ok(())
}
