//! A media player that remembers where you were, for a plain REST backend, with or without a network.
//!
//! ```sh
//! cargo run -p sync-outbox --features sqlite --example media_player
//! ```

mod backend;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sync_outbox::rusqlite::Connection;
use sync_outbox::{Assertions, Delivery, SqliteStore, Verdict};

use backend::Backend;

/// Each is a state to be in, so it does no harm if it arrives twice.
#[derive(Debug, Serialize, Deserialize)]
enum State {
    Position { seconds: u32 },
    Watched(bool),
}

type Queue = Assertions<State, SqliteStore<Connection>>;

fn send(url: &str, delivery: &Delivery<State>) -> Verdict {
    let body = match delivery.payload {
        State::Position { seconds } => seconds.to_string(),
        State::Watched(watched) => watched.to_string(),
    };
    let agent = ureq::Agent::config_builder()
        .proxy(None)
        .timeout_global(Some(Duration::from_secs(5)))
        .build()
        .new_agent();
    match agent.put(format!("{url}/films/{}/{}", delivery.target, delivery.kind)).send(body) {
        // Anything but the backend's own answer, such as a hotel's login page, proves nothing.
        Ok(response) if response.status() == 204 => Verdict::Delivered,
        Ok(response) => {
            Verdict::Retry { error: format!("status {}", response.status()), after: None }
        }
        Err(ureq::Error::StatusCode(422)) => {
            Verdict::Refused("the backend has no such film".into())
        }
        Err(ureq::Error::Io(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
            Verdict::NotSent(error.to_string())
        }
        Err(error) => Verdict::Retry { error: error.to_string(), after: None },
    }
}

/// A minute of scrubbing leaves one position in the queue.
fn watch_films(queue: &Queue) -> sync_outbox::Result<()> {
    for seconds in (1..=1312).step_by(23) {
        queue.assert("film-9", "position", &State::Position { seconds })?;
    }
    queue.assert("film-4", "watched", &State::Watched(true))?;
    queue.assert("withdrawn", "watched", &State::Watched(true))?;
    queue.assert("film-4", "position", &State::Position { seconds: 0 }).map(drop)
}

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let directory = tempfile::tempdir()?;
    let (path, backend) = (directory.path().join("player.db"), Backend::reserve()?);

    println!("On a train, with the backend out of reach:");
    let queue = Queue::open(&path)?;
    watch_films(&queue)?;
    queue.deliver(|delivery| send(&backend.url(), delivery))?;
    for waiting in queue.waiting()? {
        println!("  waiting: {} {:?}", waiting.target, waiting.payload);
    }
    drop(queue);

    println!("At home, after a restart:");
    let queue = Queue::open(&path)?.on_event(|event| println!("  {event:?}"));
    let running = backend.start(|_| false)?;
    while let Some(wait) = queue.deliver(|delivery| send(&backend.url(), delivery))? {
        std::thread::sleep(wait.min(Duration::from_secs(1)));
    }
    println!("The backend now has: {:?}", running.changes());
    for kept in queue.undelivered()? {
        println!(
            "To tell the person: {} {:?} was not saved: {:?}",
            kept.target,
            kept.payload,
            kept.undelivered.map(|it| it.cause)
        );
    }
    Ok(())
}
