//! The stored form of a space's head.

use serde::{Deserialize, Serialize};

use super::Added;
use crate as live;
use crate::{Epoch, FieldName, Sequence, Tag};

#[derive(Serialize, Deserialize)]
struct Mark(u64, [u8; 8]);

impl From<live::Mark> for Mark {
    fn from(mark: live::Mark) -> Self {
        Self(mark.sequence.0, mark.tag.0.to_le_bytes())
    }
}

impl From<Mark> for live::Mark {
    fn from(Mark(sequence, tag): Mark) -> Self {
        Self { sequence: Sequence(sequence), tag: Tag(u64::from_le_bytes(tag)) }
    }
}

#[derive(Serialize, Deserialize)]
enum Built {
    Through(Option<(live::RecordType, live::RecordId)>),
    Ready,
}

#[derive(Serialize, Deserialize)]
struct Index {
    record_type: Option<live::RecordType>,
    field: FieldName,
    elements: bool,
    built: Built,
}

#[derive(Serialize, Deserialize)]
pub struct Head<const V2: bool> {
    mark: Mark,
    horizon: Mark,
    runs: Vec<(u32, u64)>,
    forgotten: u64,
    epoch: u64,
    secret: u128,
    indexes: Vec<Index>,
    added: Added<HeadV2, V2>,
}

#[derive(Serialize, Deserialize)]
struct HeadV2 {
    recent_runs: Vec<(u32, Sequence)>,
    unsequenced_through: Sequence,
}

impl From<&live::store::Head> for Head<true> {
    fn from(head: &live::store::Head) -> Self {
        let indexes = head.indexes.clone().into_iter().map(|(index, built)| Index {
            record_type: index.record_type,
            field: index.field,
            elements: index.elements,
            built: match built {
                live::Built::Through(key) => {
                    Built::Through(key.map(|key| (key.record_type, key.id)))
                }
                live::Built::Ready => Built::Ready,
            },
        });
        Self {
            mark: head.mark.into(),
            horizon: head.horizon.into(),
            runs: head.lineage.runs.iter().map(|(run, last)| (*run, last.0)).collect(),
            forgotten: head.lineage.forgotten.0,
            epoch: head.epoch.0,
            secret: head.secret,
            added: Added::new(HeadV2 {
                recent_runs: head.lineage.recent_runs.clone(),
                unsequenced_through: head.unsequenced_through,
            }),
            indexes: indexes.collect(),
        }
    }
}

impl<const V2: bool> From<Head<V2>> for live::store::Head {
    fn from(stored: Head<V2>) -> Self {
        let mark = live::Mark::from(stored.mark);
        let added = stored.added.0.unwrap_or_else(|| HeadV2 {
            recent_runs: Vec::from_iter(
                (mark.sequence > Sequence::ZERO).then_some((mark.tag.run(), mark.sequence)),
            ),
            unsequenced_through: mark.sequence,
        });
        let indexes =
            stored.indexes.into_iter().map(|Index { record_type, field, elements, built }| {
                let built = match built {
                    Built::Through(key) => live::Built::Through(
                        key.map(|(record_type, id)| live::RecordKey { record_type, id }),
                    ),
                    Built::Ready => live::Built::Ready,
                };
                (live::FieldIndex { record_type, field, elements }, built)
            });
        Self {
            mark,
            horizon: stored.horizon.into(),
            lineage: live::Lineage {
                runs: stored.runs.into_iter().map(|(run, last)| (run, Sequence(last))).collect(),
                forgotten: Sequence(stored.forgotten),
                recent_runs: added.recent_runs,
            },
            epoch: Epoch(stored.epoch),
            secret: stored.secret,
            unsequenced_through: added.unsequenced_through,
            indexes: indexes.collect(),
        }
    }
}
