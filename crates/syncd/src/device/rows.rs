//! What the device's listings print.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use sync_core::{
    CandidateId, Change, FieldName, Fields, Operation, Operations, Printable, RecordId, RecordKey,
    RecordType, UserId, Value, Version,
};
use sync_device::rusqlite::types::Value as Sql;
use sync_device::{Device, Entry, OpenConflict, Record, Table};

use crate::output::{Output, Row, count};

#[derive(Serialize)]
pub struct RecordRow<'a> {
    r#type: &'a RecordType,
    id: &'a RecordId,
    version: Version,
    fields: &'a Fields,
    pending: bool,
    conflicts: usize,
}

impl<'a> From<&'a Record> for RecordRow<'a> {
    fn from(record: &'a Record) -> Self {
        let Record { record_type, id, version, fields, pending, conflicts, .. } = record;
        Self {
            r#type: record_type,
            id,
            version: *version,
            fields,
            pending: *pending,
            conflicts: conflicts.len(),
        }
    }
}

impl Row for RecordRow<'_> {
    const HEADER: &'static [&'static str] = &["TYPE", "ID", "STATE", "FIELDS"];

    fn cells(&self) -> Vec<String> {
        let state = match (self.pending, self.conflicts) {
            (_, 1..) => "conflict",
            (true, _) => "pending",
            _ => "synced",
        };
        [self.r#type.as_str(), self.id.as_str(), state, self.fields.as_json()]
            .map(Into::into)
            .into()
    }
}

#[derive(Serialize)]
struct CandidateRow<'a> {
    id: CandidateId,
    value: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    increment: Option<i64>,
    user: &'a UserId,
    /// Distinguishes a candidate that unsets the field from one that sets it to null.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unset: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    held_back: &'a Operations,
}

#[derive(Serialize)]
pub struct ConflictRow<'a> {
    r#type: &'a RecordType,
    id: &'a RecordId,
    field: &'a FieldName,
    current: Option<&'a Value>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unset: bool,
    candidates: Vec<CandidateRow<'a>>,
}

impl<'a> From<&'a OpenConflict> for ConflictRow<'a> {
    fn from(OpenConflict { key, field, current, candidates, .. }: &'a OpenConflict) -> Self {
        let candidates = candidates.iter().map(|it| CandidateRow {
            id: it.id,
            value: it.value.as_ref(),
            increment: it.increment,
            user: &it.user,
            unset: it.value.is_none(),
            held_back: &it.held_back,
        });
        let (unset, current) = (current.is_none(), current.as_ref());
        Self {
            r#type: &key.record_type,
            id: &key.id,
            field,
            current,
            unset,
            candidates: candidates.collect(),
        }
    }
}

impl Row for ConflictRow<'_> {
    const HEADER: &'static [&'static str] = &["TYPE", "ID", "FIELD", "CURRENT", "CANDIDATES"];

    fn cells(&self) -> Vec<String> {
        let shown = |value: Option<&Value>| value.map_or("(unset)", Value::as_json).to_owned();
        let candidates = self.candidates.iter().map(|it| {
            let held = Vec::from_iter(it.held_back.keys().map(FieldName::as_str)).join(", ");
            let held = if held.is_empty() { held } else { format!(", with {held}") };
            let value =
                it.increment.map_or_else(|| shown(it.value), |amount| format!("{amount:+}"));
            format!("[{}] {value} ({}{held})", it.id, it.user)
        });
        let [record_type, id, field] =
            [self.r#type.as_str(), self.id.as_str(), self.field.as_str()].map(Into::into);
        vec![record_type, id, field, shown(self.current), Vec::from_iter(candidates).join("  ")]
    }
}

#[derive(Serialize)]
pub struct UndeliveredRow<'a> {
    write: String,
    r#type: Option<&'a RecordType>,
    id: Option<&'a RecordId>,
    reason: &'static str,
    set: BTreeMap<&'a FieldName, &'a Value>,
    may_have_landed: bool,
    message: String,
    attempts: u32,
    last_error: Option<&'a str>,
    /// All of its content, as `apply` takes it. The keys above describe only the first of a group.
    writes: Vec<&'a Change>,
    /// If its record was deleted: the whole record that requeueing creates. In a group, the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<&'a Fields>,
}

impl<'a> UndeliveredRow<'a> {
    pub fn of(entry: &'a Entry, saved_records: &'a [(RecordKey, Fields)]) -> Option<Self> {
        let why = entry.undelivered()?;
        let writes: Vec<_> = entry.mutations.iter().map(|mutation| &mutation.change).collect();
        let first = writes.first().copied();
        let set = first.into_iter().flat_map(|change| &change.operations).filter_map(
            |(field, operation)| {
                if let Operation::Set(value) = operation { Some((field, value)) } else { None }
            },
        );
        Some(Self {
            write: entry.write.to_string(),
            r#type: first.map(|change| &change.key.record_type),
            id: first.map(|change| &change.key.id),
            reason: why.cause.code(),
            set: set.collect(),
            may_have_landed: why.may_have_landed,
            message: why.cause.to_string(),
            attempts: entry.attempts,
            last_error: entry.last_error.as_deref(),
            writes,
            record: saved_records.first().map(|(_, fields)| fields),
        })
    }
}

impl Row for UndeliveredRow<'_> {
    const HEADER: &'static [&'static str] = &["WRITE", "REASON", "MAY HAVE LANDED", "CONTENT"];

    fn cells(&self) -> Vec<String> {
        let content = self.writes.iter().filter_map(|change| serde_json::to_string(change).ok());
        let content =
            content.chain(self.record.map(|record| format!("of the record {}", record.as_json())));
        let landed = if self.may_have_landed { "yes" } else { "no" };
        vec![
            self.write.clone(),
            format!("{}: {}", self.reason, self.message),
            landed.into(),
            Vec::from_iter(content).join(" "),
        ]
    }
}

pub fn status(device: &Device, output: &mut Output) -> Result<()> {
    let (status, server) = (device.status()?, super::account::find_server(device)?);
    let views = status.views.iter().map(|it| json!({ "name": it.name, "ready": it.ready }));
    let age = status.oldest_age.map(|age| age.as_secs());
    let value = json!({
        "pending": status.pending,
        "held_back": status.held_back,
        "undelivered": status.undelivered,
        "displaced": status.displaced,
        "lost_write_count": status.lost_write_count,
        "conflicts": status.conflicts,
        "oldest_seconds": age,
        "last_error": status.last_error,
        "user": device.user(),
        "server": server,
        "views": Vec::from_iter(views),
    });

    let waited = match age {
        Some(age) => {
            format!(" (the oldest for {})", humantime::format_duration(Duration::from_secs(age)))
        }
        None if status.pending > 0 => " (the oldest for an unknown time)".into(),
        None => String::new(),
    };
    let views = status
        .views
        .iter()
        .map(|it| format!("{}{}", it.name, if it.ready { "" } else { " (incomplete)" }));
    let held = if status.held_back > 0 {
        format!(", of which {} wait for an undelivered create", status.held_back)
    } else {
        String::new()
    };
    let lines = [
        ("account", format!("{} at {}", device.user(), server.as_deref().unwrap_or("no server"))),
        ("views", Vec::from_iter(views).join(", ")),
        ("pending", format!("{}{waited}{held}", status.pending)),
        ("undelivered", status.undelivered.to_string()),
        ("displaced", status.displaced.to_string()),
        ("conflicts", status.conflicts.to_string()),
    ];
    let lost = (status.lost_write_count > 0)
        .then(|| ("lost", describe_lost_writes(status.lost_write_count)));
    let lines =
        lines.into_iter().chain(lost).chain(status.last_error.map(|error| ("last error", error)));
    output.say(
        &value,
        Vec::from_iter(lines.map(|(name, text)| format!("{name:<12} {}", Printable(&text))))
            .join("\n"),
    )
}

pub fn describe_lost_writes(lost_count: u64) -> String {
    format!(
        "the server lost {} of this device's in a restore; `undelivered` lists any that it still has a copy of. Afterwards, run `acknowledge-lost-writes`",
        count(lost_count, "write")
    )
}

/// A query's rows. In JSON a repeated column name gets `:2`, so that no value is lost.
pub fn table(table: &Table, output: &mut Output) -> Result<()> {
    let mut names = Vec::<String>::new();
    for column in &table.columns {
        let mut tries = (1..)
            .map(|count| if count == 1 { column.clone() } else { format!("{column}:{count}") });
        names.extend(tries.find(|name| !names.contains(name)));
    }
    for row in &table.rows {
        let values = row.iter().map(|cell| match cell {
            Sql::Null => json!(null),
            Sql::Integer(number) => json!(number),
            Sql::Real(number) if number.is_finite() => json!(number),
            Sql::Real(number) => json!(number.to_string()),
            Sql::Text(text) => json!(text),
            Sql::Blob(bytes) => json!(bytes),
        });
        match output.is_json() {
            true => output.say(&Object(names.iter().zip(values).collect()), "")?,
            false => output.cells(
                &names,
                values.map(|it| it.as_str().map_or_else(|| it.to_string(), Into::into)).collect(),
            )?,
        }
    }
    Ok(())
}

/// An object whose keys keep their order.
struct Object<'a>(Vec<(&'a String, serde_json::Value)>);

impl Serialize for Object<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}
