//! The JSON form of a change.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::{Change, Kind, OnHeldBack, Operation, Resolution, is_default};
use crate::{CandidateId, FieldMap, FieldName, RecordId, RecordKey, RecordType, Value};

/// Why a change is invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChangeError {
    /// A field has more than one operation.
    #[error("the field {0:?} has more than one operation")]
    TwoOperations(FieldName),
    /// A precondition names a field twice.
    #[error("expected_fields has the field {0:?} twice")]
    TwoExpectations(FieldName),
    /// The field name is reserved: a record with it could be stored, but not read back.
    #[error("the field name {:?} is reserved", crate::value::RESERVED_KEY)]
    ReservedField,
    /// A delete has operations.
    #[error("a delete takes no set, unset or increment")]
    DeleteWithOperations,
    /// A resolve is incomplete, or another kind of change has keys that belong to a resolve.
    #[error(
        "a resolve, and nothing else, sets or unsets one field and names the candidates that it \
         closes, the chosen one among them"
    )]
    BadResolve,
}

#[derive(Serialize)]
struct Written<'a> {
    op: &'static str,
    r#type: &'a RecordType,
    id: &'a RecordId,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    set: BTreeMap<&'a FieldName, &'a Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unset: Vec<&'a FieldName>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    increment: BTreeMap<&'a FieldName, i64>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    closes: &'a [CandidateId],
    #[serde(skip_serializing_if = "Option::is_none")]
    chosen: Option<CandidateId>,
    #[serde(skip_serializing_if = "is_default")]
    on_held_back: OnHeldBack,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    expected_fields: &'a FieldMap,
}

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let resolution = if let Kind::Resolve(it) = &self.kind { Some(it) } else { None };
        let mut written = Written {
            op: self.kind.as_str(),
            r#type: &self.key.record_type,
            id: &self.key.id,
            set: BTreeMap::new(),
            unset: Vec::new(),
            increment: BTreeMap::new(),
            closes: self.kind.get_closed_ids(),
            chosen: resolution.and_then(|resolution| resolution.chosen),
            on_held_back: resolution.map(|resolution| resolution.on_held_back).unwrap_or_default(),
            expected_fields: &self.expected_fields,
        };
        for (field, operation) in &self.operations {
            match operation {
                Operation::Set(value) => _ = written.set.insert(field, value),
                Operation::Unset => written.unset.push(field),
                Operation::Increment(by) => _ = written.increment.insert(field, *by),
            }
        }
        written.serialize(serializer)
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
enum Op {
    Create,
    Update,
    Upsert,
    Delete,
    Resolve,
    Withdraw,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a write: an object with op, type and id")]
struct Read {
    op: Op,
    r#type: RecordType,
    id: RecordId,
    #[serde(default, deserialize_with = "pairs")]
    #[cfg_attr(
        feature = "schemars",
        schemars(with = "BTreeMap<FieldName, Value>", skip_serializing_if = "Vec::is_empty")
    )]
    set: Vec<(FieldName, Value)>,
    #[serde(default)]
    unset: Vec<FieldName>,
    #[serde(default, deserialize_with = "pairs")]
    #[cfg_attr(
        feature = "schemars",
        schemars(with = "BTreeMap<FieldName, i64>", skip_serializing_if = "Vec::is_empty")
    )]
    increment: Vec<(FieldName, Step)>,
    #[serde(default)]
    closes: Vec<CandidateId>,
    chosen: Option<CandidateId>,
    on_held_back: Option<OnHeldBack>,
    #[serde(default, deserialize_with = "pairs")]
    #[cfg_attr(
        feature = "schemars",
        schemars(with = "BTreeMap<FieldName, Value>", skip_serializing_if = "Vec::is_empty")
    )]
    expected_fields: Vec<(FieldName, Value)>,
}

/// The amount of an increment. As in any value, `1.0` equals `1`.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Step(i64);

impl TryFrom<Value> for Step {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        value
            .as_integer()
            .and_then(|it| it.try_into().ok())
            .map(Self)
            .ok_or("an increment must be a signed integer of 64 bits")
    }
}

impl Read {
    fn into_change(self) -> Result<Change, ChangeError> {
        let Self { closes, chosen, on_held_back, .. } = self;
        let kind = match self.op {
            Op::Resolve => {
                let on_held_back = on_held_back.unwrap_or_default();
                Kind::Resolve(Resolution { closes, chosen, on_held_back })
            }
            _ if chosen.is_some() || on_held_back.is_some() => return Err(ChangeError::BadResolve),
            Op::Withdraw => Kind::Withdraw(closes),
            _ if !closes.is_empty() => return Err(ChangeError::BadResolve),
            Op::Create => Kind::Create,
            Op::Update => Kind::Update,
            Op::Upsert => Kind::Upsert,
            Op::Delete => Kind::Delete,
        };
        let mut change = Change::new(kind, RecordKey { record_type: self.r#type, id: self.id });
        let set = self.set.into_iter().map(|(field, value)| (field, Operation::Set(value)));
        let unset = self.unset.into_iter().map(|field| (field, Operation::Unset));
        let add = self.increment.into_iter().map(|(field, by)| (field, Operation::Increment(by.0)));
        for (field, operation) in set.chain(unset).chain(add) {
            change.add(field, operation)?;
        }
        for (field, value) in self.expected_fields {
            if change.expected_fields.insert(field.clone(), value).is_some() {
                return Err(ChangeError::TwoExpectations(field));
            }
        }
        change.check().map(|()| change)
    }
}

impl<'de> Deserialize<'de> for Change {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Read::deserialize(deserializer)?.into_change().map_err(D::Error::custom)
    }
}

/// Deserializes an object as a list of pairs. A map would silently drop duplicate keys.
fn pairs<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<(FieldName, T)>, D::Error> {
    struct Pairs<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Pairs<T> {
        type Value = Vec<(FieldName, T)>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object of fields")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }

    deserializer.deserialize_map(Pairs(PhantomData))
}

#[cfg(feature = "schemars")]
impl schemars::JsonSchema for Change {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Change".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        Read::json_schema(generator)
    }
}
