//! The stored form of a log entry.

use serde::{Deserialize, Serialize};

use super::record::{Candidate, State};
use super::{CodecError, Result, decode_all, decode_value};
use crate as live;
use crate::{CandidateId, FieldName, Tag, Value, Version};

#[derive(Serialize, Deserialize)]
enum Undo<'a, const V2: bool> {
    Whole(#[serde(borrow)] State<'a, V2>),
    Edit {
        fields: Vec<(&'a str, Option<&'a str>)>,
        opened: Vec<u64>,
        closed: Vec<Candidate<'a, V2>>,
    },
}

impl<'a> From<&'a live::history::log::Undo> for Undo<'a, true> {
    fn from(undo: &'a live::history::log::Undo) -> Self {
        match undo {
            live::history::log::Undo::Whole(state) => Self::Whole(state.into()),
            live::history::log::Undo::Edit { fields, opened, closed } => Self::Edit {
                fields: fields
                    .iter()
                    .map(|(field, stored)| (field.as_str(), stored.as_ref().map(Value::as_json)))
                    .collect(),
                opened: opened.iter().map(|id| id.0).collect(),
                closed: closed.iter().map(Into::into).collect(),
            },
        }
    }
}

impl<const V2: bool> TryFrom<Undo<'_, V2>> for live::history::log::Undo {
    type Error = CodecError;

    fn try_from(stored: Undo<V2>) -> Result<Self> {
        Ok(match stored {
            Undo::Whole(state) => Self::Whole(state.try_into()?),
            Undo::Edit { fields, opened, closed } => {
                let fields = fields
                    .into_iter()
                    .map(|(field, stored)| Ok((field.parse()?, decode_value(stored)?)));
                let opened = opened.into_iter().map(CandidateId).collect();
                Self::Edit {
                    fields: fields.collect::<Result<_>>()?,
                    opened,
                    closed: decode_all(closed)?,
                }
            }
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Refusal<'a> {
    reason: &'a str,
    /// Code, field and message.
    problems: Vec<(&'a str, Option<&'a str>, &'a str)>,
}

impl<'a> From<&'a live::Refusal> for Refusal<'a> {
    fn from(refusal: &'a live::Refusal) -> Self {
        let problems = refusal.problems.iter().map(|stored| {
            (
                stored.code.as_str(),
                stored.field.as_ref().map(FieldName::as_str),
                stored.message.as_str(),
            )
        });
        Self { reason: refusal.reason.into(), problems: problems.collect() }
    }
}

impl TryFrom<Refusal<'_>> for live::Refusal {
    type Error = CodecError;

    fn try_from(stored: Refusal) -> Result<Self> {
        let problems = stored.problems.into_iter().map(|(code, field, message)| {
            let field = field.map(str::parse).transpose()?;
            Ok(live::Problem { code: code.into(), field, message: message.into() })
        });
        let reason = stored.reason.parse().unwrap_or(live::Reason::Other);
        Ok(Self { reason, problems: problems.collect::<Result<_>>()? })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Entry<'a, const V2: bool> {
    tag: [u8; 8],
    content: [u8; 16],
    order: u64,
    group_rest: u64,
    version: u64,
    status: u8,
    server_named: bool,
    decisions: Vec<(&'a str, u8)>,
    #[serde(borrow)]
    refusal: Option<Refusal<'a>>,
    undo: Option<Undo<'a, V2>>,
}

impl<'a> From<&'a live::StoredCommit> for Entry<'a, true> {
    fn from(entry: &'a live::StoredCommit) -> Self {
        Self {
            tag: entry.tag.0.to_le_bytes(),
            content: entry.content,
            order: entry.order.0,
            group_rest: entry.group_rest,
            version: entry.version.0,
            status: entry.status as u8,
            server_named: entry.server_named,
            decisions: entry
                .decisions
                .iter()
                .map(|(field, stored)| (field.as_str(), *stored as u8))
                .collect(),
            refusal: entry.refusal.as_ref().map(Into::into),
            undo: entry.undo.as_ref().map(Into::into),
        }
    }
}

impl<const V2: bool> Entry<'_, V2> {
    pub fn restore(self, header: live::CommitHeader) -> Result<live::StoredCommit> {
        let decisions = self.decisions.into_iter().map(|(field, stored)| {
            Ok((field.parse()?, live::Decision::from_repr(stored).ok_or(CodecError::Malformed)?))
        });
        Ok(live::StoredCommit {
            header,
            tag: Tag(u64::from_le_bytes(self.tag)),
            content: self.content,
            order: live::Order(self.order),
            group_rest: self.group_rest,
            version: Version(self.version),
            status: live::Status::from_repr(self.status).ok_or(CodecError::Malformed)?,
            server_named: self.server_named,
            decisions: decisions.collect::<Result<_>>()?,
            refusal: self.refusal.map(TryInto::try_into).transpose()?,
            undo: self.undo.map(TryInto::try_into).transpose()?,
        })
    }
}
