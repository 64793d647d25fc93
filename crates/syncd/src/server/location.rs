//! Where a server keeps its data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sync_server::{Secret, system_environment};
use sync_store_sql::SqlStore;

pub type Engine = sync_core::Engine<SqlStore>;

pub const DEFAULT_DATA: &str = "sync-data";

#[derive(clap::Args)]
#[command(next_help_heading = "Server options")]
pub struct Location {
    /// The server's data directory, which contains server.db and the secret that signs tokens
    #[arg(long, global = true, env = "SYNCD_DATA", value_name = "DIR", default_value = DEFAULT_DATA)]
    pub data: PathBuf,

    /// A database to use instead of server.db: postgres://…, mysql://… or sqlite:FILE
    #[arg(long, global = true, env = "SYNCD_DB", hide_env_values = true, value_name = "URL")]
    pub db: Option<String>,

    /// A TOML file with rules, an identity provider, retention and limits
    #[arg(long, global = true, env = "SYNCD_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Location {
    /// Returns the data directory, creating it with owner-only permissions if it is missing.
    fn create_directory(&self) -> Result<&Path> {
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let made = builder.recursive(true).create(&self.data);
        made.map(|()| &*self.data)
            .with_context(|| format!("cannot create the directory {}", self.data.display()))
    }

    pub fn secret(&self) -> Result<Secret> {
        Ok(Secret::load_or_create(self.create_directory()?.join("secret"))?)
    }

    pub fn has_secret(&self) -> bool {
        self.data.join("secret").exists()
    }

    fn file(&self) -> Option<PathBuf> {
        let Some(url) = &self.db else { return Some(self.data.join("server.db")) };
        url.strip_prefix("sqlite://").or(url.strip_prefix("sqlite:")).map(Into::into)
    }

    /// The database's display name. Its URL is never shown, because it may contain a password.
    pub fn name(&self) -> String {
        self.file().map_or("the database that --db names".into(), |file| file.display().to_string())
    }

    /// Creates the store without connecting to it.
    pub fn store(&self) -> Result<SqlStore> {
        let store = self
            .db
            .as_deref()
            .map_or_else(|| Ok(SqlStore::sqlite(self.data.join("server.db"))), SqlStore::open);
        store.with_context(|| format!("cannot use {}", self.name()))
    }

    /// Migrates the store, and returns it with the statements that were run.
    pub async fn migrate(&self) -> Result<(SqlStore, Vec<String>)> {
        let store = self.store()?;
        if self.db.is_none() {
            self.create_directory()?;
        }
        let statements =
            store.migrate().await.with_context(|| format!("cannot use {}", self.name()))?;
        Ok((store, statements))
    }

    pub async fn create(&self) -> Result<Engine> {
        Ok(Engine::new(self.migrate().await?.0, system_environment()))
    }

    /// Opens an existing store. A mistyped directory must not look like an empty server, nor a wrong file be modified.
    pub async fn open(&self) -> Result<Engine> {
        let exists = self.file().is_none_or(|file| file.exists());
        ensure!(
            exists,
            "there is no {}; name the server's directory with --data, or its database with --db",
            self.name()
        );
        let store = self.store()?;
        let plan =
            store.plan_migration().await.with_context(|| format!("cannot use {}", self.name()))?;
        let lacks =
            plan.first().and_then(|sql| sql.lines().next()).map(|it| it.trim_end_matches(" ("));
        if let Some(lacks) = lacks {
            bail!(
                "{} needs `{lacks}`; if it is the server's database, run `syncd migrate`",
                self.name()
            );
        }
        Ok(Engine::new(store, system_environment()))
    }
}
