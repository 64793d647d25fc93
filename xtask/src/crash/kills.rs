//! Kills devices and the server at random while the devices write and sync continuously.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Tallies;
use crate::processes::{ANY_PORT, ProcessHarness, Running};

const DEVICES: [&str; 2] = ["ana", "ben"];

/// A device's two processes, and the file that the first is applying.
#[derive(Default)]
struct Busy {
    applying: Option<(Running, String)>,
    syncing: Option<Running>,
}

pub fn run(database: &str, kills: u32) -> Result<String> {
    let process_harness = ProcessHarness::new()?;
    let mut node = process_harness.serve(database, ANY_PORT)?;
    DEVICES.iter().try_for_each(|user| process_harness.init(user, &node.url))?;
    let (mut tallies, mut busy) = (Tallies::default(), DEVICES.map(|_| Busy::default()));
    let (mut servers, mut applies, mut syncs) = (0, 0, 0);
    while servers + applies + syncs < kills {
        for (device, Busy { applying, syncing }) in DEVICES.iter().zip(&mut busy) {
            let start = |arguments: [&str; 2]| {
                let mut command = process_harness.command(&["device", device])?;
                anyhow::Ok(Running(
                    command.args(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?,
                ))
            };
            if let Some((process, name)) = applying
                && let Some(status) = process.0.try_wait()?
            {
                ensure!(status.success(), "{device}'s apply ended with {status}");
                tallies.ended(name, true)?;
                *applying = None;
            }
            if applying.is_none() {
                let name = tallies.add(&process_harness, 0)?;
                *applying = Some((start(["apply", &name])?, name));
            }
            match syncing {
                Some(process) => {
                    ensure!(process.0.try_wait()?.is_none(), "{device}'s sync ended by itself")
                }
                None => *syncing = Some(start(["sync", "--follow"])?),
            }
        }
        // Mix short and long pauses, so that kills hit both the startup of a process and its later work.
        std::thread::sleep(Duration::from_micros(fastrand::u64(..1 << fastrand::u8(12..18))));
        let Busy { applying, syncing } = &mut busy[fastrand::usize(..DEVICES.len())];
        match (fastrand::u8(..5), &mut *applying) {
            (0, _) => {
                drop(node.process);
                node = process_harness.serve(database, &node.url)?;
                servers += 1;
            }
            (1 | 2, Some((process, _))) => {
                if process.0.try_wait()?.is_none() {
                    (*applying, applies) = (None, applies + 1);
                }
            }
            _ => (*syncing, syncs) = (None, syncs + 1),
        }
    }
    drop(busy);
    let during = process_harness
        .run(&["spaces", "--db", database])?
        .pop()
        .and_then(|it| it["sequence"].as_u64());
    let during = during.unwrap_or(0) / 2;
    ensure!(during > 0, "no write was applied between the kills");
    let writes = tallies.check(&process_harness, &DEVICES, database)?;
    Ok(format!(
        "killed {servers} servers, {applies} writing and {syncs} syncing devices; \
         {writes} writes were applied once each, {during} of them between the kills"
    ))
}
