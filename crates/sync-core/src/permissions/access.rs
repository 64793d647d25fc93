//! The identity of a caller, and the records that it may read and write.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{FieldMap, FieldName, Fields, Filter, RecordKey, RecordType, StreamId};

/// A set of records, defined by a filter for each type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Scope {
    /// The whole space.
    Everything,
    /// The records that match the filter of their type. Types that are not listed are excluded.
    Types(BTreeMap<RecordType, Filter>),
}

impl Scope {
    /// Returns the empty set.
    pub fn nothing() -> Self {
        Self::Types(BTreeMap::new())
    }

    /// Whether a record is in the set.
    pub fn allows(&self, key: &RecordKey, fields: &Fields) -> bool {
        match self {
            Self::Everything => true,
            Self::Types(types) => {
                types.get(&key.record_type).is_some_and(|filter| filter.matches(&key.id, fields))
            }
        }
    }

    /// Returns the intersection of the two sets.
    pub(crate) fn and(self, other: &Self) -> Self {
        match (self, other) {
            (scope, Self::Everything) => scope,
            (Self::Everything, other) => other.clone(),
            (Self::Types(types), Self::Types(others)) => {
                let both = |(of, filter): (_, Filter)| {
                    others.get(&of).map(|other| (of, filter.and(other.clone())))
                };
                Self::Types(types.into_iter().filter_map(both).collect())
            }
        }
    }

    /// Whether the result of [`allows`](Self::allows) can depend on `field`.
    pub(crate) fn tests_field(&self, record_type: &RecordType, field: &FieldName) -> bool {
        match self {
            Self::Everything => false,
            Self::Types(types) => {
                types.get(record_type).is_some_and(|filter| filter.tests_field(field.as_str()))
            }
        }
    }

    pub(crate) fn has_type(&self, record_type: &RecordType) -> bool {
        match self {
            Self::Everything => true,
            Self::Types(types) => types.contains_key(record_type),
        }
    }

    /// Restricts a per-type scope to the type `wanted`, if given. `Everything` is returned
    /// unchanged.
    pub(crate) fn of_type(&self, wanted: Option<&RecordType>) -> Self {
        match (self, wanted) {
            (Self::Types(types), Some(wanted)) => {
                let only = types.get(wanted).map(|filter| (wanted.clone(), filter.clone()));
                Self::Types(only.into_iter().collect())
            }
            _ => self.clone(),
        }
    }
}

/// A signed-in device, as the host has authorised it for one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The user and the device.
    pub stream: StreamId,
    /// The records that the caller may read. Every view is restricted to them.
    pub read: Scope,
    /// The records that the caller may write. A record must be in both `read` and `write`, before
    /// and after the write.
    pub write: Scope,
    /// The claims for the engine's [rules](crate::Engine::with_rules), which restrict `read` and
    /// `write` further. The claim `sub` is always the user's id.
    pub claims: FieldMap,
}

impl Caller {
    /// Creates a caller that only the engine's rules restrict.
    pub fn unrestricted(stream: StreamId) -> Self {
        Self { stream, read: Scope::Everything, write: Scope::Everything, claims: FieldMap::new() }
    }
}
