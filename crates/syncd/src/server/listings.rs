//! `log`, `spaces` and `streams`.

use anyhow::Result;
use serde::Serialize;
use sync_core::store::{Access, Store, Transaction};
use sync_core::{
    Commit, DeviceId, Epoch, Position, Reason, RecordId, RecordType, Sequence, SpaceId, Status,
    Timestamp, UserId, Version,
};

use super::location::Engine;
use crate::output::{Output, Row};

#[derive(Serialize)]
struct CommitRow<'a> {
    sequence: Sequence,
    r#type: &'a RecordType,
    id: &'a RecordId,
    status: Status,
    user: &'a UserId,
    device: Option<&'a DeviceId>,
    version: Version,
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

impl Row for CommitRow<'_> {
    const HEADER: &'static [&'static str] = &["SEQUENCE", "TIME", "USER", "TYPE", "ID", "STATUS"];

    fn cells(&self) -> Vec<String> {
        let status = self
            .reason
            .map_or(self.status.to_string(), |reason| format!("{} ({reason})", self.status));
        let [user, record_type, id] =
            [self.user.as_str(), self.r#type.as_str(), self.id.as_str()].map(Into::into);
        vec![self.sequence.to_string(), self.time.clone(), user, record_type, id, status]
    }
}

/// The formatter stops at the year 9999, and a stored time may be anything.
fn time(time: Timestamp) -> String {
    humantime::format_rfc3339_seconds(time.min(Timestamp(253_402_300_799_000)).into()).to_string()
}

pub async fn log(
    engine: &Engine,
    space: &SpaceId,
    after: Option<u64>,
    output: &mut Output,
) -> Result<()> {
    let head = super::maintenance::existing(engine, space).await?;
    let mut after = after.map_or(head.horizon.sequence, Sequence);
    while after < head.mark.sequence {
        let commits = engine.log(space, after).await?;
        after = commits.last().map_or(head.mark.sequence, |commit| commit.receipt.sequence);
        for commit @ Commit { key, author, receipt, .. } in &commits {
            output.row(&CommitRow {
                sequence: receipt.sequence,
                r#type: &key.record_type,
                id: &key.id,
                status: receipt.status,
                user: &author.user,
                device: author.device.as_ref(),
                version: commit.after.version,
                time: time(commit.time),
                reason: receipt.refusal.as_ref().map(|refusal| refusal.reason),
            })?;
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct SpaceRow {
    space: SpaceId,
    records: u64,
    tombstones: u64,
    commits: u64,
    sequence: Sequence,
    /// The newest commit that is pruned.
    horizon: Sequence,
    epoch: Epoch,
    streams: u64,
    bytes: u64,
    indexes: Vec<String>,
}

impl Row for SpaceRow {
    const HEADER: &'static [&'static str] = &[
        "SPACE",
        "RECORDS",
        "DELETED",
        "COMMITS",
        "SEQUENCE",
        "PRUNED TO",
        "EPOCH",
        "STREAMS",
        "BYTES",
        "INDEXES",
    ];

    fn cells(&self) -> Vec<String> {
        let Self { records, tombstones, commits, sequence, horizon, epoch, streams, bytes, .. } =
            *self;
        let numbers =
            [records, tombstones, commits, sequence.0, horizon.0, epoch.0, streams, bytes]
                .map(|it| it.to_string());
        [self.space.as_str().into()]
            .into_iter()
            .chain(numbers)
            .chain([self.indexes.join(", ")])
            .collect()
    }
}

pub async fn spaces(engine: &Engine, output: &mut Output) -> Result<()> {
    for space in engine.store().spaces().await? {
        let (head, sizes) = (engine.head(&space).await?, engine.store().sizes(&space).await?);
        let indexes = head.indexes.keys().map(|index| {
            let record_type = index.record_type.as_ref().map_or("*", RecordType::as_str);
            let [elements, state] =
                [(index.elements, "[]"), (!head.is_ready(index), " (building)")]
                    .map(|it| if it.0 { it.1 } else { "" });
            format!("{record_type}.{}{elements}{state}", index.field.as_str())
        });
        output.row(&SpaceRow {
            space,
            records: sizes.records,
            tombstones: sizes.tombstones,
            commits: head.mark.sequence.0.saturating_sub(head.horizon.sequence.0),
            sequence: head.mark.sequence,
            horizon: head.horizon.sequence,
            epoch: head.epoch,
            streams: sizes.streams,
            bytes: sizes.bytes,
            indexes: indexes.collect(),
        })?;
    }
    Ok(())
}

#[derive(Serialize)]
struct StreamRow {
    user: UserId,
    device: DeviceId,
    position: Position,
    pruned: Position,
    last_push: String,
}

impl Row for StreamRow {
    const HEADER: &'static [&'static str] =
        &["USER", "DEVICE", "POSITION", "PRUNED TO", "LAST PUSH"];

    fn cells(&self) -> Vec<String> {
        let [user, device] = [self.user.as_str(), self.device.as_str()].map(Into::into);
        vec![
            user,
            device,
            self.position.to_string(),
            self.pruned.to_string(),
            self.last_push.clone(),
        ]
    }
}

pub async fn streams(engine: &Engine, space: &SpaceId, output: &mut Output) -> Result<()> {
    super::maintenance::existing(engine, space).await?;
    let streams = engine.store().begin(space, Access::Read).await?.streams().await?;
    streams.into_iter().try_for_each(|(id, state)| {
        let (position, pruned, last_push) = (state.position, state.pruned, time(state.last_push));
        output.row(&StreamRow { user: id.user, device: id.device, position, pruned, last_push })
    })
}
