//! Generates benchmark tasks, each with ten fields and about 480 bytes of JSON.

use std::path::Path;

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};
use sync_core::{Change, Fields, Kind, RecordId, RecordKey};

#[derive(Clone)]
pub struct Task {
    pub id: RecordId,
    pub fields: Fields,
}

impl Task {
    pub fn create(&self, record_type: &str) -> Result<Change> {
        Ok(Change::setting(
            Kind::Create,
            RecordKey::new(record_type, &self.id)?,
            self.fields.to_map(),
        ))
    }
}

/// Returns `count` random words from a vocabulary of 1,000.
pub fn words(count: usize, random: &mut Rng) -> Vec<String> {
    let word = |_| {
        let mut letters = Rng::with_seed(random.u64(..1000));
        String::from_iter((0..letters.usize(3..10)).map(|_| letters.lowercase()))
    };
    (0..count).map(word).collect()
}

/// Generates a task deterministically from `number`.
pub fn task(number: usize) -> Task {
    let random = &mut Rng::with_seed(number as u64);
    let fields = json!({
        "title": words(6, random).join(" "), "body": words(28, random).join(" "),
        "tags": words(3, random), "done": random.bool(), "priority": random.u8(..5),
        "status": random.choice(["todo", "doing", "review", "blocked", "done"]),
        "project": format!("p{}", number % 100),
        "assignee": RecordId::from_uuid(Rng::with_seed(random.u64(..200)).u128(..)),
        "due": format!("2027-{:02}-{:02}", random.u8(1..13), random.u8(1..29)),
        "estimate": f64::from(random.u16(..4000)) / 100.0,
    });
    let fields = Fields::encode(&fields).expect("it is plain JSON");
    Task { id: RecordId::from_uuid(random.u128(..)), fields }
}

pub fn tasks(count: usize) -> Vec<Task> {
    (0..count).map(task).collect()
}

pub fn read(path: &Path) -> Result<Vec<Task>> {
    let task = |mut fields: serde_json::Map<String, Value>| {
        let id = fields.remove("id").context("a task has no id")?;
        Ok(Task { id: serde_json::from_value(id)?, fields: Fields::encode(&fields)? })
    };
    super::report::read_lines(path)?.into_iter().map(task).collect()
}
