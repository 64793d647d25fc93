#![doc = include_str!("../README.md")]

mod proxy;
mod script;
mod script_runners;
#[cfg(feature = "simulator")]
pub mod simulator;

use include_dir::{Dir, include_dir};
use sync_client::ReplicaState;
use sync_core::store::{Source, Store};
use sync_outbox::OutboxStore;

pub use proxy::{Fate, Proxy, Way};
use script_runners::{OutboxRunner, ReplicaRunner, ScriptRunner, ServerRunner};

static FIXTURES: Dir = include_dir!("$CARGO_MANIFEST_DIR/fixtures");

/// The component that a fixture tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// A server's store, through the ledger and the views.
    Store,
    /// A replica's state.
    Replica,
    /// An outbox's store.
    Outbox,
}

/// Why a fixture did not pass.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FixtureError {
    /// A step of the script could not be executed.
    #[error("{fixture}, line {line}: {error}")]
    Step {
        /// The fixture's name.
        fixture: String,
        /// The step's line in the script.
        line: usize,
        /// The underlying error.
        error: Source,
    },
    /// The transcript is not the expected one.
    #[error("{fixture}, transcript line {line}:\n  expected: {expected}\n     found: {found}")]
    Mismatch {
        /// The fixture's name.
        fixture: String,
        /// The number of the first transcript line that differs, starting at 1.
        line: usize,
        /// The expected line.
        expected: String,
        /// The actual line.
        found: String,
    },
}

/// A script and its expected transcript.
#[derive(Clone, Debug)]
pub struct Fixture {
    /// The fixture's directory and name, such as `ledger/a_resend_counts_once`.
    pub name: String,
    script: &'static str,
    expected: &'static str,
}

/// Returns all fixtures for `subject`.
pub fn fixtures(subject: Subject) -> Vec<Fixture> {
    let folders: &[&str] = match subject {
        Subject::Store => &["ledger", "views"],
        Subject::Replica => &["replica"],
        Subject::Outbox => &["outbox"],
    };
    let files =
        folders.iter().filter_map(|directory| FIXTURES.get_dir(directory)).flat_map(Dir::files);
    let scripts = files.filter(|file| file.path().extension().is_some_and(|it| it == "txt"));
    let fixtures = scripts.map(|file| {
        let snapshot =
            FIXTURES.get_file(file.path().with_extension("snap")).and_then(|it| it.contents_utf8());
        Fixture {
            name: file.path().with_extension("").to_string_lossy().replace('\\', "/"),
            script: file.contents_utf8().expect("fixtures are UTF-8"),
            // The transcript follows the snapshot's header. If the snapshot is missing, no
            // transcript matches.
            expected: snapshot.and_then(|it| it.splitn(3, "---").nth(2)).unwrap_or_default(),
        }
    });
    fixtures.collect()
}

impl Fixture {
    /// Runs a fixture for [`Subject::Store`] on an empty store and returns the transcript.
    pub async fn run_on_store<S: Store + Clone>(&self, store: S) -> Result<String, FixtureError> {
        self.run(ServerRunner::new(store)).await
    }

    /// Runs a fixture for [`Subject::Replica`] on an empty state and returns the transcript.
    pub async fn run_on_replica(&self, state: impl ReplicaState) -> Result<String, FixtureError> {
        self.run(ReplicaRunner::new(state)).await
    }

    /// Runs a fixture for [`Subject::Outbox`] on an empty store and returns the transcript.
    pub async fn run_on_outbox(&self, store: impl OutboxStore) -> Result<String, FixtureError> {
        self.run(OutboxRunner::new(store)).await
    }

    /// Compares a transcript with the expected one.
    pub fn check(&self, transcript: &str) -> Result<(), FixtureError> {
        let lines = |text: &'_ str| {
            Vec::from_iter(text.trim().lines().chain(["(the end)"]).map(String::from))
        };
        let pairs = lines(self.expected).into_iter().zip(lines(transcript));
        match pairs.enumerate().find(|(_, (expected, found))| expected != found) {
            Some((index, (expected, found))) => Err(FixtureError::Mismatch {
                fixture: self.name.clone(),
                line: index + 1,
                expected,
                found,
            }),
            None => Ok(()),
        }
    }

    async fn run(&self, mut runner: impl ScriptRunner) -> Result<String, FixtureError> {
        let mut transcript = String::new();
        for step in script::steps(self.script) {
            transcript += &step.text;
            let failed =
                |error| FixtureError::Step { fixture: self.name.clone(), line: step.line, error };
            let mut said = Vec::new();
            for words in step.runs().map_err(failed)? {
                // For a repeated step, only the output of the last repetition is recorded.
                said = runner.step(words).await.map_err(failed)?;
            }
            transcript.extend(said.iter().map(|line| format!("  > {line}\n")));
        }
        Ok(transcript)
    }
}
