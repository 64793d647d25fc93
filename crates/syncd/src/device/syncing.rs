//! `sync`, once or continuously.

use std::collections::HashMap;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use sync_core::{Fields, Printable, RecordKey, digest};
use sync_device::{Device, Directions, EventKind, Link, Listener, Space, Status, SyncOptions};

use super::account;
use super::rows::{RecordRow, describe_lost_writes};
use crate::exit::Exit;
use crate::output::{Output, count};

/// A bar for the writes to push, with a count of what has arrived. It draws only on a terminal.
fn progress(device: &Device) -> Result<Option<(ProgressBar, Listener)>> {
    let bar = ProgressBar::new(device.status()?.pending);
    if bar.is_hidden() {
        return Ok(None);
    }
    let pushing =
        if bar.length() > Some(0) { "{bar:30} pushed {human_pos} of {human_len}, " } else { "" };
    bar.set_style(ProgressStyle::with_template(&format!("{{spinner}} {pushing}{{wide_msg}}"))?);
    bar.enable_steady_tick(Duration::from_millis(100));
    let (shown, watched) = (bar.clone(), device.clone());
    let listener = device.on_change(move |_| {
        if let Ok(Status { progress, last_error, .. }) = watched.status() {
            let error = last_error.map(|error| format!("; trying again: {}", Printable(&error)));
            shown.set_position(progress.pushed + progress.undelivered);
            shown.set_message(format!("pulled {}{}", progress.pulled, error.unwrap_or_default()));
        }
    });
    Ok(Some((bar, listener)))
}

pub fn once(device: &Device, options: SyncOptions, output: &mut Output) -> Result<()> {
    let ((url, transport), bar) = (account::transport(device)?, progress(device)?);
    let summary = device.sync(transport, options);
    bar.inspect(|(bar, _)| bar.finish_and_clear());
    let summary = summary.with_context(|| format!("cannot sync with {url}"))?;
    let Status { conflicts, held_back, views, lost_write_count, .. } = device.status()?;
    if lost_write_count > 0 {
        eprintln!("warning: {}", describe_lost_writes(lost_write_count));
    }
    if views.is_empty() && options.directions != Directions::Push {
        eprintln!(
            "note: this file follows no view, so nothing arrives; add one with `subscribe all`"
        );
    }
    let mut text = format!(
        "Pushed {} and pulled {}.",
        count(summary.pushed, "write"),
        count(summary.pulled, "change")
    );
    if conflicts > 0 {
        text += &format!(" See `conflicts` for {}.", count(conflicts, "open conflict"));
    }
    if held_back > 0 {
        eprintln!(
            "note: {} cannot go until an undelivered create is requeued or dismissed",
            count(held_back, "write")
        );
    }
    let (pushed, pulled, undelivered) = (summary.pushed, summary.pulled, summary.undelivered);
    output.say(&json!({ "pushed": pushed, "pulled": pulled, "undelivered": undelivered, "conflicts": conflicts }), text)?;
    if undelivered > 0 { Err(Exit::Undelivered(undelivered).into()) } else { Ok(()) }
}

/// Prints each change until the process is stopped. The link state is printed to standard error.
pub fn follow(
    device: &Device,
    space: &Space,
    directions: Directions,
    output: &mut Output,
) -> Result<()> {
    // Bounded, so that a slow reader slows the sync and does not fill the memory.
    let (sender, commits) = mpsc::sync_channel(16);
    let _listener = device.on_change(move |changes| _ = sender.send(changes.clone()));
    let connect = || anyhow::Ok(device.connect_with(account::transport(device)?.1, directions)?);
    let read_login = || anyhow::Ok((account::find_server(device)?, account::token(device)?));
    let (mut login, mut connection) = (read_login()?, connect()?);
    let (mut printed, mut told) = (HashMap::new(), (Link::Live, None));
    let mut reported_lost_count = 0;
    // The channel ends before the connection does, which frees the sync's thread if it is waiting.
    for changes in commits {
        for (_, key) in changes.records.iter().filter(|(of, _)| of == space.id()) {
            print_change(space, key, &mut printed, output)?;
        }
        output.flush()?;
        for event in &changes.events {
            if let EventKind::Undelivered(cause) = event.kind {
                eprintln!(
                    "note: write {} was not delivered ({cause}); see `undelivered`",
                    event.write
                );
            }
        }
        if changes.anything && std::mem::replace(&mut login, read_login()?) != login {
            // Dropping it joins its thread, which may be waiting for this loop to read the channel.
            let previous = std::mem::replace(&mut connection, connect()?);
            std::thread::spawn(|| drop(previous));
        }
        let Status { link, last_error, lost_write_count, .. } = device.status()?;
        if std::mem::replace(&mut reported_lost_count, lost_write_count) < lost_write_count {
            eprintln!("warning: {}", describe_lost_writes(lost_write_count));
        }
        let now = (link, last_error.filter(|_| link != Link::Live));
        if link != Link::Syncing && std::mem::replace(&mut told, now.clone()) != now {
            match now {
                (Link::SignInNeeded, Some(error)) => eprintln!(
                    "paused: {}; give this file a new token with `login`",
                    Printable(&error)
                ),
                (_, Some(error)) => eprintln!("trying again: {}", Printable(&error)),
                (_, None) => eprintln!("in sync again"),
            }
        }
    }
    Ok(())
}

/// `printed` has a digest of each record's last line, so that none is repeated.
fn print_change(
    space: &Space,
    key: &RecordKey,
    printed: &mut HashMap<[u8; 12], [u8; 8]>,
    output: &mut Output,
) -> Result<()> {
    let (line, text) = match space.get::<Fields>(&key.record_type, &key.id)? {
        Some(record) => {
            (serde_json::value::to_raw_value(&RecordRow::from(&record))?, record.fields.to_string())
        }
        None => {
            let word =
                if space.is_deleted(&key.record_type, &key.id)? { "deleted" } else { "removed" };
            (
                serde_json::value::to_raw_value(
                    &json!({ "type": key.record_type, "id": key.id, word: true }),
                )?,
                word.into(),
            )
        }
    };
    let (place, content) = (digest(format!("{key:?}").as_bytes()), digest(line.get().as_bytes()));
    if printed.insert(place, content) == Some(content) {
        Ok(())
    } else {
        output.say(&line, format_args!("{key} {text}"))
    }
}
