//! The script runners, one for each fixture subject.

mod outbox;
mod replica;
mod server;
mod server_host;
mod server_output;

pub(crate) use outbox::OutboxRunner;
pub(crate) use replica::ReplicaRunner;
pub(crate) use server::ServerRunner;

use crate::script::{Result, Words};

pub(crate) trait ScriptRunner {
    /// Executes a step and returns its transcript lines.
    async fn step(&mut self, words: Words) -> Result<Vec<String>>;
}
