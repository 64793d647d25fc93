//! The stored form of a mutation on a device.

use serde::{Deserialize, Serialize};

use super::record::Operation;
use super::{Added, CodecError, Result};
use crate as live;
use crate::{CandidateId, FieldName, Sequence, Value, Version};

#[derive(Serialize, Deserialize)]
enum Kind {
    Create,
    Update,
    Upsert,
    Delete,
    Resolve { closes: Vec<u64>, chosen: Option<u64> },
    Withdraw { closes: Vec<u64> },
}

/// Log entries store a digest of this struct, so it must never gain a field.
#[derive(Serialize, Deserialize)]
pub struct Change<'a> {
    kind: Kind,
    record_type: &'a str,
    id: &'a str,
    operations: Vec<(&'a str, Operation<'a>)>,
}

impl<'a> From<&'a live::Change> for Change<'a> {
    fn from(live::Change { kind, key, operations, .. }: &'a live::Change) -> Self {
        let kind = match kind {
            live::Kind::Create => Kind::Create,
            live::Kind::Update => Kind::Update,
            live::Kind::Upsert => Kind::Upsert,
            live::Kind::Delete => Kind::Delete,
            live::Kind::Resolve(stored) => Kind::Resolve {
                closes: stored.closes.iter().map(|id| id.0).collect(),
                chosen: stored.chosen.map(|id| id.0),
            },
            live::Kind::Withdraw(ids) => {
                Kind::Withdraw { closes: ids.iter().map(|id| id.0).collect() }
            }
        };
        let operations =
            operations.iter().map(|(field, stored)| (field.as_str(), stored.into())).collect();
        Self { kind, record_type: key.record_type.as_str(), id: key.id.as_str(), operations }
    }
}

impl TryFrom<Change<'_>> for live::Change {
    type Error = CodecError;

    fn try_from(stored: Change) -> Result<Self> {
        let kind = match stored.kind {
            Kind::Create => live::Kind::Create,
            Kind::Update => live::Kind::Update,
            Kind::Upsert => live::Kind::Upsert,
            Kind::Delete => live::Kind::Delete,
            Kind::Resolve { closes, chosen } => live::Kind::Resolve(live::Resolution {
                closes: closes.into_iter().map(CandidateId).collect(),
                chosen: chosen.map(CandidateId),
                on_held_back: live::OnHeldBack::default(),
            }),
            Kind::Withdraw { closes } => {
                live::Kind::Withdraw(closes.into_iter().map(CandidateId).collect())
            }
        };
        let operations = stored
            .operations
            .into_iter()
            .map(|(field, stored)| Ok((field.parse()?, stored.try_into()?)));
        let key = live::RecordKey::new(stored.record_type, stored.id)?;
        Ok(Self::with_operations(kind, key, operations.collect::<Result<_>>()?))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Mutation<'a, const V2: bool> {
    id: &'a str,
    order: u64,
    change: Change<'a>,
    base: u64,
    synced: u64,
    expected_version: Option<u64>,
    on_conflict: u8,
    atomic: bool,
    schema: u32,
    #[serde(borrow)]
    added: Added<MutationV2<'a>, V2>,
}

#[derive(Default, Serialize, Deserialize)]
struct MutationV2<'a> {
    #[serde(borrow)]
    expected_fields: Vec<(&'a str, &'a str)>,
    unseen_fields: Vec<&'a str>,
    unchanged_fields: Vec<&'a str>,
    on_held_back: u8,
}

impl<'a> From<&'a live::Mutation> for Mutation<'a, true> {
    fn from(mutation: &'a live::Mutation) -> Self {
        Self {
            id: mutation.id.as_str(),
            order: mutation.order.0,
            change: (&mutation.change).into(),
            base: mutation.base.0,
            synced: mutation.synced.0,
            expected_version: mutation.expected_version.map(|version| version.0),
            on_conflict: mutation.on_conflict as u8,
            atomic: mutation.atomic,
            schema: mutation.schema,
            added: Added::new(MutationV2 {
                expected_fields: Vec::from_iter(
                    mutation
                        .change
                        .expected_fields
                        .iter()
                        .map(|(field, value)| (field.as_str(), value.as_json())),
                ),
                unseen_fields: mutation.unseen_fields.iter().map(FieldName::as_str).collect(),
                unchanged_fields: mutation.unchanged_fields.iter().map(FieldName::as_str).collect(),
                on_held_back: match &mutation.change.kind {
                    live::Kind::Resolve(resolution) => resolution.on_held_back as u8,
                    _ => 0,
                },
            }),
        }
    }
}

impl<const V2: bool> TryFrom<Mutation<'_, V2>> for live::Mutation {
    type Error = CodecError;

    fn try_from(stored: Mutation<V2>) -> Result<Self> {
        let added = stored.added.0.unwrap_or_default();
        let mut change = live::Change::try_from(stored.change)?;
        for (field, value) in added.expected_fields {
            change.expected_fields.insert(field.parse()?, Value::from_stored(value)?);
        }
        if let live::Kind::Resolve(resolution) = &mut change.kind {
            resolution.on_held_back =
                live::OnHeldBack::from_repr(added.on_held_back).ok_or(CodecError::Malformed)?;
        }
        let parse_names = |names: Vec<&str>| {
            names.into_iter().map(|name| Ok(name.parse()?)).collect::<Result<_>>()
        };
        Ok(Self {
            unseen_fields: parse_names(added.unseen_fields)?,
            unchanged_fields: parse_names(added.unchanged_fields)?,
            id: stored.id.parse()?,
            order: live::Order(stored.order),
            change,
            base: Version(stored.base),
            synced: Sequence(stored.synced),
            expected_version: stored.expected_version.map(Version),
            on_conflict: live::OnConflict::from_repr(stored.on_conflict)
                .ok_or(CodecError::Malformed)?,
            atomic: stored.atomic,
            schema: stored.schema,
        })
    }
}
