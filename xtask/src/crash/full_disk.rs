//! Runs a device, and then the server's database, on a small file system that fills up.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Tallies;
use crate::databases::{Kind, Servers};
use crate::processes::{ANY_PORT, Node, ProcessHarness};

/// Mounting in a private namespace needs no privileges and no cleanup. The nested namespace maps to
/// a non-root user, because the databases do not run as root.
const ON_A_SMALL_DISK: &str = r#"mount -t tmpfs -o size=400m tmpfs "$0" &&
    exec unshare --map-user=1 --map-group=1 "$@""#;

pub fn run(kind: Kind) -> Result<()> {
    let disk = tempfile::tempdir()?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK]).arg(disk.path());
    unshare.arg(std::env::current_exe()?).args(["full-disk", &kind.to_string()]).arg(disk.path());
    let status = unshare.status().context("it needs Linux's unshare")?;
    ensure!(status.success(), "a full disk failed");
    Ok(())
}

/// Fills the disk with the file `ballast`, leaving one megabyte free.
fn fill(ballast: &Path) -> Result<()> {
    let mut file = std::fs::File::create(ballast)?;
    let error = std::io::copy(&mut std::io::repeat(1), &mut file).err().map(|it| it.kind());
    ensure!(error == Some(std::io::ErrorKind::StorageFull), "{error:?}");
    Ok(file.set_len(file.metadata()?.len() - (1 << 20))?)
}

/// Repeats `work` until it fails, and returns the error message.
fn until_it_fails(mut work: impl FnMut() -> Result<()>) -> Result<String> {
    let error = (0..200).find_map(|_| work().err()).context("the disk did not fill up")?;
    Ok(error.to_string())
}

fn tells_of_a_full_disk(text: &str) -> Result<()> {
    let named = ["is full", "No space left"].iter().any(|it| text.contains(it));
    ensure!(named, "this does not name the cause: {text}");
    Ok(())
}

pub async fn within_a_namespace(kind: Kind, disk: PathBuf) -> Result<()> {
    let process_harness = ProcessHarness::new()?;
    let (ballast, log) = (disk.join("ballast"), process_harness.directory.path().join("log"));
    let mut server = Servers::on(disk.clone()).database(kind).await?;
    let (database, small) = (&server.url.to_string(), &*disk.join("ana").display().to_string());
    let mut serve =
        process_harness.command(&["serve", "--db", database, "--listen", &ANY_PORT[7..]])?;
    let node = Node::start(serve.stderr(Stdio::from(std::fs::File::create(&log)?)))?;
    let token = process_harness.token("ana")?;
    process_harness
        .device(small, &["init", "--server", &node.url, "--token", &token, "--space", "s"])?;
    process_harness.init("ben", &node.url)?;
    let mut tallies = Tallies::default();
    let mut apply = |device| {
        let name = tallies.add(&process_harness, 5000)?;
        let applied = process_harness.device(device, &["apply", &name]);
        tallies.ended(&name, applied.is_ok()).and(applied.map(drop))
    };

    fill(&ballast)?;
    tells_of_a_full_disk(&until_it_fails(|| apply(small))?)?;
    std::fs::remove_file(&ballast)?;
    process_harness.device(small, &["sync"])?;

    fill(&ballast)?;
    // If its binary log runs out of space first, MySQL waits for space and reports that only in its own log.
    let waits =
        || server.server.as_ref().is_some_and(|it| it.log().contains("Disk is full writing"));
    let sync = || match process_harness.device("ben", &["sync", "--timeout", "2s"]) {
        // A timeout while MySQL is not waiting for space only means that the machine is slow.
        Err(error) if error.to_string().contains("did not respond in time") && !waits() => Ok(()),
        result => result.map(drop),
    };
    let told = until_it_fails(|| apply("ben").and_then(|()| sync()))?;
    if !waits() {
        ensure!(told.contains("the server's database failed"), "this blames another: {told}");
        tells_of_a_full_disk(&std::fs::read_to_string(log)?)?;
    }

    // Make the device pull more data than fits in the remaining space plus its file's free pages.
    std::fs::remove_file(&ballast)?;
    if let Some(server) = &mut server.server {
        server.restart().await?;
    }
    (0..40).try_for_each(|_| apply("ben"))?;
    process_harness.device("ben", &["sync"])?;
    fill(&ballast)?;
    let stored =
        process_harness.device(small, &["sync"]).err().context("a page fitted on a full disk")?;
    tells_of_a_full_disk(&stored.to_string())?;

    std::fs::remove_file(&ballast)?;
    let writes = tallies.check(&process_harness, &[small, "ben"], database)?;
    println!(
        "{kind}: on a full disk a write, a page and a push failed; {writes} writes were applied once each"
    );
    Ok(())
}
