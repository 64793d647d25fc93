//! The server's commands.

mod config;
mod connections;
mod listings;
mod location;
mod maintenance;
mod serve;
mod types;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use serde_json::json;
use sync_core::{Fields, SpaceId, UserId};
use sync_server::Grant;

use crate::arguments;
use crate::output::Output;
pub use location::Location;

#[derive(Subcommand)]
pub enum Command {
    /// Run the server
    #[command(
        after_help = "Example:\n  syncd serve --db postgres://localhost/sync --config sync.toml"
    )]
    Serve {
        /// The address to listen on
        #[arg(
            long,
            env = "SYNCD_LISTEN",
            value_name = "ADDRESS",
            default_value = "127.0.0.1:4680",
 value_parser = arguments::address
        )]
        listen: SocketAddr,
    },
    /// Print a token that signs a user in
    #[command(
        after_help = "Example:\n  syncd token --user ana --space team-1 --space team-2 --ttl 12h"
    )]
    Token {
        /// The user
        #[arg(long)]
        user: UserId,
        /// A space that they may use; give it once for each
        #[arg(long = "space", value_name = "SPACE", required = true, num_args = 1..)]
        spaces: Vec<SpaceId>,
        /// Reject all their writes
        #[arg(long)]
        read_only: bool,
        /// More claims, as a JSON object
        #[arg(long, value_name = "JSON", value_parser = arguments::fields)]
        claims: Option<Fields>,
        /// How long the token is valid
        #[arg(long, default_value = "30d", value_parser = arguments::duration)]
        ttl: Duration,
    },
    /// List a space's commits
    Log {
        /// The space
        #[arg(long)]
        space: SpaceId,
        /// Begin after this sequence [default: at the oldest commit that is kept]
        #[arg(long, value_name = "N")]
        after: Option<u64>,
    },
    /// List the spaces, with their sizes and how much history each has
    Spaces,
    /// List a space's devices, with the position and time of each one's last push
    Streams {
        /// The space
        #[arg(long)]
        space: SpaceId,
    },
    /// Drop a space's old commits and their receipts. Live records and their conflicts stay
    #[command(group = ArgGroup::new("which").required(true))]
    #[command(
        after_help = "A device that is further behind bootstraps again.\n\nExample:\n  syncd prune --space team-1 --older-than 90d"
    )]
    Prune {
        /// The space
        #[arg(long)]
        space: SpaceId,
        /// The commits below this sequence
        #[arg(long, value_name = "N", group = "which")]
        before: Option<u64>,
        /// The commits older than this, such as 30d
        #[arg(long, value_name = "AGE", group = "which", value_parser = arguments::duration)]
        older_than: Option<Duration>,
        /// All commits
        #[arg(long, group = "which")]
        all: bool,
    },
    /// Check all stored data, and report any corruption
    Verify,
    /// Create the tables, or repair them
    Migrate {
        /// Only print the statements that create them in an empty database
        #[arg(long)]
        print: bool,
    },
    /// Change a space's epoch
    #[command(subcommand)]
    Epoch(Epoch),
    /// Write everything to standard output, for `import` into any other store
    #[command(
        after_help = "Example:\n  syncd export > all.jsonl\n  syncd import all.jsonl --db postgres://localhost/sync"
    )]
    Export,
    /// Store an export. It never replaces a space that has other data
    Import {
        /// The export, or - for standard input
        file: PathBuf,
    },
    /// Write a consistent copy of a SQLite server's database, also while it runs
    #[command(
        after_help = "To restore it, stop the server, remove server.db-wal and server.db-shm, and put it in the place of server.db."
    )]
    Backup {
        /// The copy, which must not exist yet
        file: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum Epoch {
    /// Make every device of a space bootstrap again. Their pending writes are untouched
    Rotate {
        /// The space
        #[arg(long)]
        space: SpaceId,
    },
}

pub fn run(command: Command, location: &Location, output: &mut Output) -> Result<()> {
    let config = config::Config::read(location.config.as_deref())?;
    tokio::runtime::Runtime::new()?.block_on(async {
        match command {
            Command::Serve { listen } => serve::run(location, config, listen, output).await,
            Command::Token { user, spaces, read_only, claims, ttl } => {
                let claims = claims.as_ref().map(Fields::to_map).unwrap_or_default();
                let grant =
                    Grant { user, spaces: spaces.into_iter().collect(), read_only, claims, ttl };
                if !location.has_secret() {
                    eprintln!(
                        "note: {} has no secret, so one is made; if the server uses another directory, name it with --data",
                        location.data.display()
                    );
                }
                let token = location.secret()?.issue(&grant)?;
                output.say(&json!({ "token": token }), &token)
            }
            Command::Log { space, after } => {
                listings::log(&location.open().await?, &space, after, output).await
            }
            Command::Spaces => listings::spaces(&location.open().await?, output).await,
            Command::Streams { space } => {
                listings::streams(&location.open().await?, &space, output).await
            }
            Command::Prune { space, before, older_than, .. } => {
                maintenance::prune(&location.open().await?, &space, before, older_than, output).await
            }
            Command::Verify => maintenance::verify(&location.open().await?, output).await,
            Command::Migrate { print } => maintenance::migrate(location, print, output).await,
            Command::Epoch(Epoch::Rotate { space }) => {
                maintenance::rotate(&location.open().await?, &space, output).await
            }
            Command::Export => Ok(location.open().await?.export(|line| output.raw(line)).await?),
            Command::Import { file } => maintenance::import(location, &file, output).await,
            Command::Backup { file } => {
                maintenance::backup(&location.open().await?, &file, output).await
            }
        }
    })
}
