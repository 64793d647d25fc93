//! A temporary database server on loopback, with its files in a temporary directory.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use url::Url;

use super::Kind;

/// Where `ci/install` puts MySQL.
const MYSQL_BIN: &str = "/opt/syncd-ci/mysql/bin";
/// The directory where Debian installs each PostgreSQL version. It is not on `PATH`.
const POSTGRES_VERSIONS: &str = "/usr/lib/postgresql";

pub struct Throwaway {
    kind: Kind,
    port: u16,
    process: Option<Child>,
    directory: TempDir,
    data: String,
}

fn find(program: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let versions = std::fs::read_dir(POSTGRES_VERSIONS)
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.path().join("bin"));
    let mut folders =
        [MYSQL_BIN.into()].into_iter().chain(std::env::split_paths(&path)).chain(versions);
    folders
        .find_map(|directory: PathBuf| Some(directory.join(program)).filter(|it| it.is_file()))
        .with_context(|| format!("{program} was not found"))
}

/// Neither server can run as root. Under root, runs the server as `nobody` and makes that user own its files.
#[cfg(unix)]
fn hand_over(directory: &Path, command: &mut Command) -> Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
    use std::os::unix::process::CommandExt;
    const NOBODY: u32 = 65534;
    std::fs::set_permissions(directory.join("key.pem"), std::fs::Permissions::from_mode(0o600))?;
    // This process created the log, so the log's owner is the current user.
    if directory.join("log").metadata()?.uid() == 0 {
        command.uid(NOBODY).gid(NOBODY);
        [directory.into(), directory.join("key.pem")]
            .iter()
            .try_for_each(|path: &PathBuf| chown(path, Some(NOBODY), Some(NOBODY)))?;
    }
    Ok(())
}

#[cfg(not(unix))]
fn hand_over(_: &Path, _: &mut Command) -> Result<()> {
    Ok(())
}

impl Throwaway {
    /// Starts a server. Its data is stored in `disk` if given, and otherwise in its temporary directory.
    pub async fn start(kind: Kind, disk: Option<&Path>) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let directory = tempfile::tempdir()?;
        let data = disk.unwrap_or(directory.path()).join("data").display().to_string();
        let mut server = Self { kind, port, process: None, directory, data: data.clone() };
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        std::fs::write(server.path("cert.pem"), identity.cert.pem())?;
        std::fs::write(server.path("key.pem"), identity.signing_key.serialize_pem())?;
        let mut initialise = match kind {
            Kind::Postgres => server.command(
                "initdb",
                [
                    "--no-sync",
                    "--auth=trust",
                    "--username=postgres",
                    "--encoding=UTF8",
                    "--locale=C.UTF-8",
                    &data,
                ],
            ),
            _ => server.command(
                "mysqld",
                ["--no-defaults", "--initialize-insecure", &format!("--datadir={data}")],
            ),
        }?;
        ensure!(initialise.status()?.success(), "it could not be set up:\n{}", server.log());
        server.launch().await.map(|()| server)
    }

    pub fn url(&self) -> Url {
        let (user, database) =
            if self.kind == Kind::Postgres { ("postgres", "postgres") } else { ("root", "mysql") };
        format!("{}://{user}@127.0.0.1:{}/{database}", self.kind, self.port)
            .parse()
            .expect("it is an address")
    }

    fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    fn command(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Command> {
        let (mut command, log) = (
            Command::new(find(program)?),
            File::options().create(true).append(true).open(self.path("log"))?,
        );
        command.args(arguments).current_dir(&self.directory).stdout(log.try_clone()?).stderr(log);
        hand_over(self.directory.path(), &mut command).map(|()| command)
    }

    async fn launch(&mut self) -> Result<()> {
        let (data, port) = (self.data.clone(), format!("--port={}", self.port));
        let mut command = match self.kind {
            Kind::Postgres => {
                let [cert, key] = ["cert", "key"]
                    .map(|name| format!("--ssl_{name}_file={}", self.path(&format!("{name}.pem"))));
                self.command(
                    "postgres",
                    [
                        "-D",
                        &data,
                        &port,
                        "--listen_addresses=127.0.0.1",
                        "--unix_socket_directories=",
                        "--ssl=on",
                        &cert,
                        &key,
                    ],
                )
            }
            _ => {
                let (data, socket) =
                    (format!("--datadir={data}"), format!("--socket={}", self.path("socket")));
                self.command(
                    "mysqld",
                    [
                        "--no-defaults",
                        &data,
                        &port,
                        &socket,
                        "--bind-address=127.0.0.1",
                        "--mysqlx=OFF",
                    ],
                )
            }
        }?;
        let (url, start) = (self.url(), Instant::now());
        let process = self.process.insert(command.spawn()?);
        while let Err(error) = super::sql(self.kind, &url, "SELECT 1 WHERE 1 = 0").await {
            if process.try_wait()?.is_some() || start.elapsed() > Duration::from_secs(60) {
                bail!("it did not start: {error}\n{}", self.log());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Simulates a crash. PostgreSQL gets an immediate shutdown, so that its child processes also exit.
    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let stop = self.command("pg_ctl", ["stop", "--mode=immediate", "-D", &self.data]);
            if self.kind != Kind::Postgres
                || !stop.is_ok_and(|mut it| it.status().is_ok_and(|it| it.success()))
            {
                _ = process.kill();
            }
            _ = process.wait();
        }
    }

    /// Kills the server and restarts it on the same port.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill();
        self.launch().await
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        self.kill();
    }
}
