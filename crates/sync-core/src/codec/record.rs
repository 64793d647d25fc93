//! The stored forms of a record and of its closed conflicts.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Added, CodecError, Result, decode_all, decode_value};
use crate as live;
use crate::record::candidate::{DeferredOperation, Snapshot};
use crate::record::{Agreement, Provenance, Writer};
use crate::{CandidateId, FieldName, Fields, Position, Sequence, Value, Version};

#[derive(Serialize, Deserialize)]
struct Author<'a> {
    user: &'a str,
    device: Option<&'a str>,
    position: u64,
    mutation: &'a str,
}

impl<'a> From<&'a live::Author> for Author<'a> {
    fn from(author: &'a live::Author) -> Self {
        Self {
            user: author.user.as_str(),
            device: author.device.as_ref().map(AsRef::as_ref),
            position: author.position.0,
            mutation: author.mutation.as_str(),
        }
    }
}

impl TryFrom<Author<'_>> for live::Author {
    type Error = CodecError;

    fn try_from(stored: Author) -> Result<Self> {
        Ok(Self {
            user: stored.user.parse()?,
            device: stored.device.map(str::parse).transpose()?,
            position: Position(stored.position),
            mutation: stored.mutation.parse()?,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Operation<'a> {
    Set(&'a str),
    Unset,
    Increment(i64),
}

impl<'a> From<&'a live::Operation> for Operation<'a> {
    fn from(operation: &'a live::Operation) -> Self {
        match operation {
            live::Operation::Set(value) => Self::Set(value.as_json()),
            live::Operation::Unset => Self::Unset,
            live::Operation::Increment(by) => Self::Increment(*by),
        }
    }
}

impl TryFrom<Operation<'_>> for live::Operation {
    type Error = CodecError;

    fn try_from(stored: Operation) -> Result<Self> {
        Ok(match stored {
            Operation::Set(json) => Self::Set(Value::from_stored(json)?),
            Operation::Unset => Self::Unset,
            Operation::Increment(by) => Self::Increment(by),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct HeldBack<'a> {
    field: &'a str,
    operation: Operation<'a>,
    author: Author<'a>,
    base: u64,
    own_from: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Candidate<'a, const V2: bool> {
    id: u64,
    field: &'a str,
    value: Option<&'a str>,
    author: Author<'a>,
    incumbent: Option<u64>,
    bundle: Option<u64>,
    held: Vec<HeldBack<'a>>,
    #[serde(borrow)]
    added: Added<CandidateV2<'a>, V2>,
}

#[derive(Default, Serialize, Deserialize)]
struct CandidateV2<'a> {
    increment: Option<i64>,
    opened_at: (Version, Sequence),
    /// The snapshot's fields as JSON, and the names of its omitted fields.
    #[serde(borrow)]
    snapshot: Option<(&'a str, Vec<&'a str>)>,
}

impl<'a> From<&'a live::StoredCandidate> for Candidate<'a, true> {
    fn from(candidate: &'a live::StoredCandidate) -> Self {
        let held = candidate.held.iter().map(|(field, DeferredOperation { operation, writer })| {
            HeldBack {
                field: field.as_str(),
                operation: operation.into(),
                author: (&writer.author).into(),
                base: writer.base.0,
                own_from: writer.own_from.0,
            }
        });
        Self {
            id: candidate.id.0,
            field: candidate.field.as_str(),
            value: candidate.value.as_ref().map(Value::as_json),
            author: (&candidate.author).into(),
            incumbent: candidate.incumbent.map(|version| version.0),
            bundle: candidate.bundle.map(|id| id.0),
            held: held.collect(),
            added: Added::new(CandidateV2 {
                increment: candidate.increment,
                opened_at: candidate.opened_at,
                snapshot: candidate.snapshot.as_deref().map(
                    |Snapshot { fields, omitted_fields }| {
                        (fields.as_json(), omitted_fields.iter().map(FieldName::as_str).collect())
                    },
                ),
            }),
        }
    }
}

impl<const V2: bool> TryFrom<Candidate<'_, V2>> for live::StoredCandidate {
    type Error = CodecError;

    fn try_from(stored: Candidate<V2>) -> Result<Self> {
        let held = stored.held.into_iter().map(|stored| {
            let (base, own_from) = (Version(stored.base), Position(stored.own_from));
            let writer = Writer { author: stored.author.try_into()?, base, own_from };
            Ok((
                stored.field.parse()?,
                DeferredOperation { operation: stored.operation.try_into()?, writer },
            ))
        });
        let CandidateV2 { increment, opened_at, snapshot } = stored.added.0.unwrap_or_default();
        let snapshot = snapshot.map(|(fields, omitted)| -> Result<_> {
            let omitted_fields =
                omitted.into_iter().map(|field| Ok(field.parse()?)).collect::<Result<_>>()?;
            Ok(Arc::new(Snapshot { fields: Fields::from_stored(fields)?, omitted_fields }))
        });
        Ok(Self {
            increment,
            opened_at,
            snapshot: snapshot.transpose()?,
            id: CandidateId(stored.id),
            field: stored.field.parse()?,
            value: decode_value(stored.value)?,
            author: stored.author.try_into()?,
            incumbent: stored.incumbent.map(Version),
            bundle: stored.bundle.map(CandidateId),
            held: held.collect::<Result<_>>()?,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct State<'a, const V2: bool> {
    version: u64,
    fields: Option<&'a str>,
    #[serde(borrow)]
    candidates: Vec<Candidate<'a, V2>>,
}

impl<'a> From<&'a live::RecordState> for State<'a, true> {
    fn from(state: &'a live::RecordState) -> Self {
        let candidates = state.candidates.iter().map(Into::into).collect();
        Self {
            version: state.version.0,
            fields: state.fields.as_ref().map(Fields::as_json),
            candidates,
        }
    }
}

impl<const V2: bool> TryFrom<State<'_, V2>> for live::RecordState {
    type Error = CodecError;

    fn try_from(stored: State<V2>) -> Result<Self> {
        let fields = stored.fields.map(Fields::from_stored).transpose()?;
        let (version, mut candidates) = (Version(stored.version), decode_all(stored.candidates)?);
        if !V2 {
            // Layout 1 does not store when a candidate was opened. The record's version is an upper
            // bound.
            candidates
                .iter_mut()
                .for_each(|candidate: &mut live::StoredCandidate| candidate.opened_at.0 = version);
        }
        Ok(Self { version, fields, candidates })
    }
}

#[derive(Serialize, Deserialize)]
struct FieldVersion<const V2: bool> {
    version: u64,
    /// An index into `Record::authors`. Authors are deduplicated because one mutation often changes
    /// many fields.
    author: usize,
    foreign: u64,
    /// The sequence of the change, and whether it was an increment.
    added: Added<(Sequence, bool), V2>,
}

#[derive(Serialize, Deserialize)]
pub struct Record<'a, const V2: bool> {
    #[serde(borrow)]
    state: State<'a, V2>,
    authors: Vec<Author<'a>>,
    origin: FieldVersion<V2>,
    origin_sequence: u64,
    changed: Vec<(&'a str, FieldVersion<V2>)>,
    forgotten: Option<FieldVersion<V2>>,
    last_candidate: u64,
    #[serde(borrow)]
    added: Added<RecordV2<'a>, V2>,
}

#[derive(Default, Serialize, Deserialize)]
struct RecordV2<'a> {
    created_digest: Option<[u8; 8]>,
    handle: Option<&'a str>,
    #[serde(borrow)]
    agreements: Vec<(Author<'a>, Version)>,
}

impl<'a> From<&'a live::StoredRecord> for Record<'a, true> {
    fn from(live::StoredRecord { state, provenance, .. }: &'a live::StoredRecord) -> Self {
        let (mut authors, mut indexes) = (Vec::new(), HashMap::new());
        let mut stamp = |stamp: &'a live::FieldVersion| FieldVersion {
            version: stamp.version.0,
            author: *indexes.entry(&stamp.author).or_insert_with(|| {
                authors.push(Author::from(&stamp.author));
                authors.len() - 1
            }),
            foreign: stamp.foreign.0,
            added: Added::new((stamp.sequence, stamp.is_increment)),
        };
        Self {
            state: state.into(),
            // The origin's sequence is stored in `origin_sequence` instead.
            origin: FieldVersion {
                added: Added::new(Default::default()),
                ..stamp(&provenance.origin)
            },
            origin_sequence: provenance.origin.sequence.0,
            changed: provenance
                .changed
                .iter()
                .map(|(field, stored)| (field.as_str(), stamp(stored)))
                .collect(),
            forgotten: provenance.forgotten.as_ref().map(stamp),
            last_candidate: provenance.last_candidate.0,
            authors,
            added: Added::new(RecordV2 {
                created_digest: provenance.created_digest,
                handle: provenance.handle.as_ref().map(AsRef::as_ref),
                agreements: Vec::from_iter(
                    provenance
                        .agreements
                        .iter()
                        .map(|Agreement { author, version }| (author.into(), *version)),
                ),
            }),
        }
    }
}

impl<const V2: bool> Record<'_, V2> {
    pub fn restore(self, key: live::RecordKey) -> Result<live::StoredRecord> {
        let authors: Vec<live::Author> = decode_all(self.authors)?;
        let stamp = |stored: FieldVersion<V2>| -> Result<_> {
            let author = authors.get(stored.author).ok_or(CodecError::Malformed)?.clone();
            let (sequence, is_increment) = stored.added.0.unwrap_or_default();
            let (version, foreign) = (Version(stored.version), Version(stored.foreign));
            Ok(live::FieldVersion { version, sequence, author, is_increment, foreign })
        };
        let changed =
            self.changed.into_iter().map(|(field, stored)| Ok((field.parse()?, stamp(stored)?)));
        let RecordV2 { created_digest, handle, agreements } = self.added.0.unwrap_or_default();
        let agreements = agreements
            .into_iter()
            .map(|(author, version)| Ok(Agreement { author: author.try_into()?, version }));
        let provenance = Provenance {
            origin: live::FieldVersion {
                sequence: Sequence(self.origin_sequence),
                ..stamp(self.origin)?
            },
            created_digest,
            handle: handle.map(str::parse).transpose()?,
            agreements: agreements.collect::<Result<_>>()?,
            changed: changed.collect::<Result<_>>()?,
            forgotten: self.forgotten.map(stamp).transpose()?,
            last_candidate: CandidateId(self.last_candidate),
        };
        Ok(live::StoredRecord { key, state: self.state.try_into()?, provenance })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Closed<'a, const V2: bool> {
    #[serde(borrow)]
    closed_by: Author<'a>,
    chosen: Option<u64>,
    candidates: Vec<Candidate<'a, V2>>,
}

impl<'a> From<&'a live::ClosedConflict> for Closed<'a, true> {
    fn from(closed: &'a live::ClosedConflict) -> Self {
        Self {
            closed_by: (&closed.closed_by).into(),
            chosen: closed.chosen.map(|id| id.0),
            candidates: closed.candidates.iter().map(Into::into).collect(),
        }
    }
}

impl<const V2: bool> Closed<'_, V2> {
    pub fn restore(self, key: live::RecordKey, version: Version) -> Result<live::ClosedConflict> {
        let (closed_by, chosen) = (self.closed_by.try_into()?, self.chosen.map(CandidateId));
        Ok(live::ClosedConflict {
            key,
            version,
            closed_by,
            chosen,
            candidates: decode_all(self.candidates)?,
        })
    }
}
