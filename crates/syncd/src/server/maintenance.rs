//! The operator's commands that check or change a store.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sync_core::store::{Head, Store};
use sync_core::{Printable, Sequence, SpaceId};

use super::location::{Engine, Location};
use crate::output::{Output, count};

/// A mistyped space must not look like one that had nothing to change.
pub async fn existing(engine: &Engine, space: &SpaceId) -> Result<Head> {
    let head = engine.head(space).await?;
    ensure!(head != Head::default(), "there is no space {space:?}; `syncd spaces` lists them");
    Ok(head)
}

pub async fn prune(
    engine: &Engine,
    space: &SpaceId,
    before: Option<u64>,
    age: Option<Duration>,
    output: &mut Output,
) -> Result<()> {
    let earlier = existing(engine, space).await?.horizon.sequence;
    let horizon = match age {
        Some(age) => {
            engine
                .prune_before(
                    space,
                    SystemTime::now().checked_sub(age).map(Into::into).unwrap_or_default(),
                )
                .await?
        }
        None => engine.prune(space, Sequence(before.unwrap_or(u64::MAX))).await?,
    };
    let pruned = horizon.0 - earlier.0;
    let text =
        format!("Pruned {}. The log now begins after commit {horizon}.", count(pruned, "commit"));
    output.say(&json!({ "space": space, "pruned": pruned, "horizon": horizon }), text)
}

pub async fn rotate(engine: &Engine, space: &SpaceId, output: &mut Output) -> Result<()> {
    existing(engine, space).await?;
    let epoch = engine.rotate_epoch(space).await?;
    output.say(
        &json!({ "space": space, "epoch": epoch }),
        format_args!("{space} is at epoch {epoch}. Its devices will bootstrap again."),
    )
}

pub async fn verify(engine: &Engine, output: &mut Output) -> Result<()> {
    let (spaces, mut faults) = (engine.store().spaces().await?, 0);
    for space in &spaces {
        for fault in engine.verify(space).await? {
            eprintln!("in {space}: {}", Printable(&fault.to_string()));
            faults += 1;
        }
    }
    ensure!(
        faults == 0,
        "found {}; restore a backup, and devices will list what it lacks",
        count(faults, "fault")
    );
    let spaces = spaces.len() as u64;
    output.say(
        &json!({ "spaces": spaces, "faults": 0 }),
        format_args!("Checked {}, and all is in order.", count(spaces, "space")),
    )
}

pub async fn migrate(location: &Location, print: bool, output: &mut Output) -> Result<()> {
    if print {
        return location
            .store()?
            .schema()
            .iter()
            .try_for_each(|sql| output.say(&json!({ "sql": sql }), format_args!("{sql};")));
    }
    let (_, statements) = location.migrate().await?;
    let ran = statements.iter().map(|sql| {
        format!("Ran: {}\n", sql.lines().next().unwrap_or_default().trim_end_matches(" ("))
    });
    output.say(
        &json!({ "statements": statements }),
        String::from_iter(ran) + "The tables are up to date.",
    )
}

pub async fn import(location: &Location, path: &Path, output: &mut Output) -> Result<()> {
    // It is read twice, which a pipe does not allow.
    let mut file = match (path == Path::new("-"), File::open(path)) {
        (true, _) => spool(std::io::stdin())?,
        (_, Ok(file)) if file.metadata()?.is_file() => file,
        (_, opened) => {
            opened.and_then(spool).with_context(|| format!("cannot read {}", path.display()))?
        }
    };
    let open =
        || file.rewind().and_then(|()| file.try_clone()).map(|file| BufReader::new(file).lines());
    let spaces = location
        .create()
        .await?
        .import(open)
        .await
        .with_context(|| format!("cannot import {}", path.display()))?;
    output.say(&json!({ "spaces": spaces }), format_args!("Imported {}.", count(spaces, "space")))
}

fn spool(mut input: impl std::io::Read) -> std::io::Result<File> {
    let mut file = tempfile::tempfile()?;
    std::io::copy(&mut input, &mut file).map(|_| file)
}

/// Writes a backup with owner-only permissions. It is renamed to `path` only once it is complete.
pub async fn backup(engine: &Engine, path: &Path, output: &mut Output) -> Result<()> {
    ensure!(!path.exists(), "{} exists already; choose another name", path.display());
    let write = async {
        let copy =
            tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
        engine.store().backup(copy.path()).await?;
        copy.as_file().sync_all()?;
        anyhow::Ok(copy.persist_noclobber(path)?)
    };
    write.await.with_context(|| format!("cannot write {}", path.display()))?;
    let name = path.to_string_lossy();
    output.say(
        &json!({ "file": name }),
        format_args!("Wrote {}. It does not hold the secret that signs tokens.", Printable(&name)),
    )
}
