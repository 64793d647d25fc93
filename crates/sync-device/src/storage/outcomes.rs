//! The outcome of each write.

use rusqlite::params;
use serde::{Deserialize, Serialize};
use sync_core::{Decision, FieldName, RecordId, RecordType};
use sync_outbox::{Cause, Effects, EventKind, WriteId};

use super::Tx;
use crate::Result;

/// Outcomes other than `Applied` are kept for this many recent writes.
const KEPT: u64 = 100_000;
const FORGOTTEN_THROUGH: &str = "outcomes_forgotten_through";

/// The outcome of a write.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The server applied the whole write.
    Applied,
    /// The server accepted the write, but these fields conflicted with another edit.
    Contested(Vec<ContestedField>),
    /// It will not be sent again unless it is requeued, and is no longer shown.
    Undelivered(Cause),
    /// The write was undelivered, and has been permanently discarded.
    Dismissed,
    /// The write is too old for its outcome to be known, or never existed.
    Unknown,
}

/// A field of a write that conflicted with another edit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ContestedField {
    /// The type of its record.
    pub record_type: RecordType,
    /// The id of its record.
    pub id: RecordId,
    /// Its name.
    pub field: FieldName,
    /// How the server decided the conflict. With [`Decision::ServerWins`] the write's value is discarded.
    pub decision: Decision,
}

/// A write that has no row, and is not in the outbox, was applied. So the usual case costs nothing.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored {
    Contested(Vec<ContestedField>),
    Requeued(u64),
    Displaced,
    Dismissed,
}

/// The outcome of `write`, or of what it was requeued as. None while it is pending.
pub(crate) fn get_outcome(tx: &Tx, mut write: WriteId) -> Result<Option<Outcome>> {
    loop {
        if let Some(entry) = tx.outbox().entry(write)? {
            return Ok(entry.undelivered().map(|why| Outcome::Undelivered(why.cause.clone())));
        }
        let read = |row: &rusqlite::Row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?);
        let id = write.0.min(i64::MAX.cast_unsigned());
        let outcome = match tx
            .select("SELECT outcome FROM device_outcome WHERE write = ?", [id], read)?
            .pop()
        {
            Some(Stored::Requeued(new)) if new > write.0 => {
                write = WriteId(new);
                continue;
            }
            Some(Stored::Contested(decisions)) => Outcome::Contested(decisions),
            Some(Stored::Displaced) => Outcome::Undelivered(Cause::Displaced),
            Some(Stored::Dismissed) => Outcome::Dismissed,
            None if write.0 > get_forgotten_through(tx)?
                && write <= tx.outbox().counts()?.last_write =>
            {
                Outcome::Applied
            }
            _ => Outcome::Unknown,
        };
        return Ok(Some(outcome));
    }
}

fn get_forgotten_through(tx: &Tx) -> Result<u64> {
    Ok(tx.get_setting(FORGOTTEN_THROUGH)?.and_then(|text| text.parse().ok()).unwrap_or(0))
}

pub(crate) fn forget_outcomes(tx: &Tx, through: u64) -> Result<()> {
    if tx.execute("DELETE FROM device_outcome WHERE write <= ?", [through])? > 0 {
        tx.set_setting(FORGOTTEN_THROUGH, &through.max(get_forgotten_through(tx)?).to_string())?;
    }
    Ok(())
}

pub(crate) fn record_outcomes(tx: &Tx, effects: &Effects) -> Result<()> {
    let contested = effects.delivered.iter().filter_map(|it| {
        let decisions =
            Vec::from_iter(it.entry.keys().zip(&it.receipts).flat_map(|(key, receipt)| {
                receipt.decisions.clone().into_iter().map(|(field, decision)| ContestedField {
                    record_type: key.record_type.clone(),
                    id: key.id.clone(),
                    field,
                    decision,
                })
            }));
        (!decisions.is_empty()).then_some((it.entry.write, Stored::Contested(decisions)))
    });
    let others = effects.events.iter().filter_map(|event| match event.kind {
        EventKind::Requeued(new) => Some((event.write, Stored::Requeued(new.0))),
        EventKind::Displaced => Some((event.write, Stored::Displaced)),
        EventKind::Dismissed => Some((event.write, Stored::Dismissed)),
        _ => None,
    });
    let mut newest = None;
    for (write, outcome) in contested.chain(others) {
        tx.execute(
            "REPLACE INTO device_outcome VALUES (?, ?)",
            params![write.0, serde_json::to_string(&outcome)?],
        )?;
        newest = newest.max(Some(write.0));
    }
    newest.map_or(Ok(()), |newest| forget_outcomes(tx, newest.saturating_sub(KEPT)))
}
