//! A temporary directory with a server and devices.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use sync_testkit::Proxy;
use tempfile::TempDir;

pub struct CliHarness {
    pub directory: TempDir,
    pub url: String,
    metrics: String,
    server: Option<Running>,
}

/// A process that is killed when this is dropped.
pub struct Running(pub Child);

pub struct CommandResult {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandResult {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == code && self.stderr.contains(cause),
            "exit {}: {}",
            self.code,
            self.stderr
        );
        self
    }

    pub fn rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl CliHarness {
    /// Creates a harness with a running server.
    pub fn new() -> Self {
        Self::configured("")
    }

    pub fn configured(toml: &str) -> Self {
        let mut harness = Self::stopped(toml);
        harness.start_server();
        harness
    }

    pub fn stopped(toml: &str) -> Self {
        let harness = Self {
            directory: tempfile::tempdir().unwrap(),
            url: "http://127.0.0.1:0".into(),
            metrics: String::new(),
            server: None,
        };
        harness.write("sync.toml", format!("{toml}\n[metrics]\nlisten = '127.0.0.1:0'"));
        harness
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_syncd"));
        command.env_clear().current_dir(&self.directory).args(arguments).stdout(Stdio::piped());
        command
    }

    /// Starts the server on its previous address.
    pub fn start_server(&mut self) {
        let address = self.url.trim_start_matches("http://");
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.directory.path().join("log"));
        let mut serve =
            self.command(&["serve", "--json", "--config", "sync.toml", "--listen", address]);
        let server = self.server.insert(Running(serve.stderr(log.unwrap()).spawn().unwrap()));
        let line = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next();
        let line = line.unwrap_or_else(|| panic!("{}", self.log())).unwrap();
        let addresses: Value = serde_json::from_str(&line).unwrap();
        [self.url, self.metrics] =
            ["listening", "metrics"].map(|it| addresses[it].as_str().unwrap().into());
    }

    pub fn server(&mut self) -> &mut Child {
        &mut self.server.as_mut().unwrap().0
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    pub fn metric(&self, name: &str) -> u64 {
        let text = agent().get(&self.metrics).call().unwrap().body_mut().read_to_string().unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    }

    /// Calls the protocol endpoint `name`, and returns the response's status and body.
    pub fn call(&self, name: &str, token: &str, body: impl ToString) -> (u16, Value) {
        let request = agent().post(format!("{}/v1/{name}", self.url));
        let mut answer = request
            .header("authorization", format!("Bearer {token}"))
            .send(body.to_string())
            .unwrap();
        (
            answer.status().as_u16(),
            serde_json::from_reader(BufReader::new(answer.body_mut().as_reader())).unwrap(),
        )
    }

    pub fn kill_server(&mut self) {
        self.server = None;
    }

    pub fn port(&self) -> u16 {
        self.url.rsplit(':').next().unwrap().parse().unwrap()
    }

    /// Starts a proxy in front of the server.
    pub fn proxy(&self) -> Proxy {
        Proxy::to(self.port()).unwrap()
    }

    /// The number of commits in the log of the space `s`.
    pub fn commits(&self) -> usize {
        self.run(&["--json", "log", "--space", "s"]).rows().len()
    }

    pub fn run(&self, arguments: &[&str]) -> CommandResult {
        self.run_with(arguments, b"")
    }

    pub fn run_with(&self, arguments: &[&str], input: &[u8]) -> CommandResult {
        let mut child =
            self.command(arguments).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // A command that rejects its input may stop reading it.
        _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        CommandResult { code: output.status.code().unwrap(), stdout, stderr }
    }

    pub fn token(&self, user: &str, more: &[&str]) -> String {
        self.run(&[&["token", "--user", user], more].concat()).ok().stdout.trim().into()
    }

    /// Creates a device file named after `user`, in the space `s`.
    pub fn init(&self, user: &str) {
        let token = self.token(user, &["--space", "s"]);
        self.device(user, &["init", "--server", &self.url, "--token", &token, "--space", "s"]).ok();
    }

    /// A device's command, with `--json`.
    pub fn device(&self, file: &str, arguments: &[&str]) -> CommandResult {
        self.run(&[&["--json", "device", file], arguments].concat())
    }

    #[track_caller]
    pub fn rows(&self, file: &str, arguments: &[&str]) -> Vec<Value> {
        self.device(file, arguments).ok().rows()
    }

    #[track_caller]
    pub fn sync(&self, files: &[&str]) {
        files.iter().for_each(|file| _ = self.device(file, &["sync"]).ok());
    }

    pub fn status(&self, file: &str, key: &str) -> Value {
        self.rows(file, &["status"])[0][key].take()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.directory.path().join(name), content).unwrap();
    }
}

pub fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
}

/// A push of one write, which is a group if it has several changes.
pub fn push(device: &str, position: u64, changes: impl IntoIterator<Item = Value>) -> Value {
    let mutation = |(change, n)| json!({"id": format!("m{n}"), "change": change});
    let mutations = Vec::from_iter(changes.into_iter().zip(position..).map(mutation));
    json!({"space": "s", "device": device, "writes": [{"position": position, "mutations": mutations}]})
}

pub fn upsert(record_type: &str, id: impl ToString, set: Value) -> Value {
    json!({"op": "upsert", "type": record_type, "id": id.to_string(), "set": set})
}

/// A pull of the whole space.
pub fn pull(cursor: &Value, wait_ms: u64) -> Value {
    json!({"space": "s", "device": "d", "views": [{"cursor": cursor}], "wait_ms": wait_ms})
}

pub fn page(answer: &Value) -> &Value {
    &answer["result"]["views"][0]["page"]
}

pub fn wait_until(mut reached: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !reached() {
        assert!(start.elapsed().as_secs() < 60, "it did not come about");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
