//! Runs real `syncd` processes in their own directory.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use cargo_metadata::Message;
use serde_json::Value;
use tempfile::TempDir;

/// Builds a target such as `--bin=syncd`, in the profile that this program was built in.
pub fn build(target: &str) -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    cargo.args(["build", "--quiet", target, "--message-format=json"]);
    let output = cargo
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .stderr(Stdio::inherit())
        .output()?;
    let built =
        Message::parse_stream(&output.stdout[..]).flatten().find_map(|message| match message {
            Message::CompilerArtifact(artifact) => artifact.executable,
            _ => None,
        });
    built.map(Into::into).with_context(|| format!("{target} did not build"))
}

fn binary() -> Result<&'static PathBuf> {
    static BINARY: OnceLock<Result<PathBuf>> = OnceLock::new();
    BINARY.get_or_init(|| build("--bin=syncd")).as_ref().map_err(|error| anyhow!("{error:#}"))
}

pub struct ProcessHarness {
    pub directory: TempDir,
}

/// A process that is killed when this is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A running server.
pub struct Node {
    pub process: Running,
    pub url: String,
}

impl Node {
    /// Starts a server. The first line of its standard output must contain its address.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = Running(command.stdout(Stdio::piped()).spawn()?);
        let line = BufReader::new(process.0.stdout.as_mut().context("it is piped")?).lines().next();
        let first: Value = serde_json::from_str(&line.context("the server did not start")??)?;
        Ok(Self {
            process,
            url: first["listening"].as_str().context("it names its address")?.into(),
        })
    }
}

impl ProcessHarness {
    pub fn new() -> Result<Self> {
        Ok(Self { directory: tempfile::tempdir()? })
    }

    pub fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = Command::new(binary()?);
        command
            .env_clear()
            .current_dir(&self.directory)
            .arg("--json")
            .args(arguments)
            .stdout(Stdio::piped());
        Ok(command)
    }

    /// Runs `syncd` and returns its standard output, or an error with its exit code and standard error.
    pub fn text(&self, arguments: &[&str]) -> Result<String> {
        let output = self.command(arguments)?.output()?;
        ensure!(
            output.status.success(),
            "{arguments:?} ended with {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn run(&self, arguments: &[&str]) -> Result<Vec<Value>> {
        self.text(arguments)?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
    }

    pub fn device(&self, file: &str, arguments: &[&str]) -> Result<Vec<Value>> {
        self.run(&[&["device", file], arguments].concat())
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(std::fs::write(self.directory.path().join(name), content)?)
    }

    /// Starts a server that listens at `url`. Pass `http://127.0.0.1:0` for any free port.
    pub fn serve(&self, database: &str, url: &str) -> Result<Node> {
        let address = url.trim_start_matches("http://");
        Node::start(&mut self.command(&["serve", "--db", database, "--listen", address])?)
    }

    pub fn token(&self, user: &str) -> Result<String> {
        Ok(self.run(&["token", "--user", user, "--space", "s"])?[0]["token"]
            .as_str()
            .context("it prints a token")?
            .into())
    }

    /// Creates a device file named after `user`, for the space `s`.
    pub fn init(&self, user: &str, url: &str) -> Result<()> {
        self.device(user, &["init", "--server", url, "--token", &self.token(user)?, "--space", "s"])
            .map(drop)
    }
}

pub const ANY_PORT: &str = "http://127.0.0.1:0";
