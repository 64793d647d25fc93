//! Runs every fixture on every store configuration.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use comfy_table::{Table, presets};
use sync_client::rusqlite::Connection;
use sync_store_mem::MemoryStore;
use sync_testkit::{Fixture, Subject, fixtures};

use crate::databases::{Database, Kind, Servers};

#[derive(clap::Args)]
pub struct Args {
    /// The configurations to run [default: all]
    #[arg(value_enum)]
    configurations: Vec<Configuration>,

    #[command(flatten)]
    servers: Servers,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Configuration {
    /// Everything in memory
    Memory,
    /// In memory, with everything passed through the payload codec
    Codec,
    /// SQLite files
    Sqlite,
    /// PostgreSQL
    Postgres,
    /// MySQL
    Mysql,
}

impl Configuration {
    fn subjects(self) -> &'static [Subject] {
        match self {
            Self::Memory | Self::Sqlite => &[Subject::Store, Subject::Replica, Subject::Outbox],
            _ => &[Subject::Store],
        }
    }

    fn kind(self) -> Option<Kind> {
        match self {
            Self::Memory | Self::Codec => None,
            Self::Sqlite => Some(Kind::Sqlite),
            Self::Postgres => Some(Kind::Postgres),
            Self::Mysql => Some(Kind::Mysql),
        }
    }

    async fn run(
        self,
        subject: Subject,
        fixture: &Fixture,
        database: Option<&Database>,
    ) -> Result<()> {
        let directory = tempfile::tempdir()?;
        let file = directory.path().join("db");
        let transcript = match (subject, self) {
            (Subject::Store, Self::Memory) => fixture.run_on_store(MemoryStore::new()).await,
            (Subject::Store, Self::Codec) => {
                fixture.run_on_store(MemoryStore::through_codec()).await
            }
            (Subject::Store, _) => {
                fixture
                    .run_on_store(database.context("it has a database")?.empty_store().await?)
                    .await
            }
            (Subject::Replica, Self::Sqlite) => {
                fixture
                    .run_on_replica(sync_client::SqliteState::migrate(&Connection::open(file)?)?)
                    .await
            }
            (Subject::Replica, _) => {
                fixture.run_on_replica(sync_client::MemoryState::default()).await
            }
            (Subject::Outbox, Self::Sqlite) => {
                fixture
                    .run_on_outbox(sync_outbox::SqliteStore::migrate(Connection::open(file)?)?)
                    .await
            }
            (Subject::Outbox, _) => {
                fixture.run_on_outbox(sync_outbox::MemoryStore::default()).await
            }
        };
        Ok(fixture.check(&transcript?)?)
    }
}

pub async fn run(Args { mut configurations, servers }: Args) -> Result<()> {
    if configurations.is_empty() {
        configurations = Configuration::value_variants().into();
    }
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header([
        "configuration",
        "fixtures",
        "passed",
        "failed",
    ]);
    let mut failures = 0;
    for configuration in configurations {
        let database = match configuration.kind() {
            Some(kind) => Some(servers.database(kind).await?),
            None => None,
        };
        for &subject in configuration.subjects() {
            let (fixtures, mut failed) = (fixtures(subject), 0);
            ensure!(!fixtures.is_empty(), "no fixtures were found for {subject:?}");
            for fixture in &fixtures {
                if let Err(error) = configuration.run(subject, fixture, database.as_ref()).await {
                    eprintln!("{configuration:?}: {error:#}");
                    failed += 1;
                }
            }
            let names = [format!("{configuration:?}"), format!("{subject:?}")]
                .map(|name| name.to_lowercase());
            table.add_row(
                names
                    .into_iter()
                    .chain([fixtures.len() - failed, failed].map(|count| count.to_string())),
            );
            failures += failed;
        }
        if let Some(database) = database {
            database.remove().await?;
        }
    }
    println!("{table}");
    ensure!(failures == 0, "{failures} fixtures failed");
    Ok(())
}

#[tokio::test]
async fn every_fixture_passes_on_the_configurations_that_need_no_server() {
    let configurations = vec![Configuration::Memory, Configuration::Codec, Configuration::Sqlite];
    run(Args { configurations, servers: Servers::default() }).await.unwrap();
}
