//! A record's fields as one JSON text, which passes from the store to the wire to the replica
//! without being converted to a tree.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::de::{DeserializeOwned, Deserializer, Error as _};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{MAX_DEPTH, Members, Value, ValueError, canonical};
use crate::{FieldName, id};

/// A record's fields as an editable map.
pub type FieldMap = BTreeMap<FieldName, Value>;

/// A record's fields: a JSON object whose keys are field names.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Fields(Value);

impl Fields {
    /// Serializes a struct or a map. NaN and infinity are rejected.
    pub fn encode<T: Serialize + ?Sized>(fields: &T) -> Result<Self, ValueError> {
        super::finite::check(fields)?;
        Self::canonical(serde_json::value::to_raw_value(fields)?)
    }

    /// Deserializes the fields into `T`.
    pub fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        self.0.decode()
    }

    /// Parses text that [`as_json`](Self::as_json) produced. It validates the structure, but
    /// assumes that the values are canonical. For any other text, use [`str::parse`].
    pub fn from_stored(json: &str) -> Result<Self, ValueError> {
        Self::checked(serde_json::from_str(json)?)
    }

    /// The canonical JSON text.
    pub fn as_json(&self) -> &str {
        self.0.as_json()
    }

    /// Returns the value of the field `name`. Each call parses the object, so use
    /// [`to_map`](Self::to_map) to read many fields.
    pub fn get(&self, name: &str) -> Option<Value> {
        self.members().get(name).map(|raw| Value(raw.to_owned()))
    }

    /// Iterates over the field names in byte order.
    pub fn names(&self) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
        self.members().0.into_iter().map(|(name, _)| name)
    }

    /// Iterates over each field's name and canonical JSON text in byte order, without copying the
    /// values.
    pub fn iter_json(&self) -> impl Iterator<Item = (std::borrow::Cow<'_, str>, &str)> {
        self.members().0.into_iter().map(|(name, raw)| (name, raw.get()))
    }

    /// Copies all fields into a map.
    pub fn to_map(&self) -> FieldMap {
        let members = self.members().0.into_iter();
        let name = |name| FieldName::new(name).expect("checked when the fields were made");
        members.map(|(key, raw)| (name(key), Value(raw.to_owned()))).collect()
    }

    pub(crate) fn members(&self) -> Members<'_> {
        Members::as_written(self.0.raw()).expect("checked when the fields were made")
    }

    fn canonical(raw: Box<RawValue>) -> Result<Self, ValueError> {
        Self::checked(canonical::canonicalize(raw, MAX_DEPTH + 1)?)
    }

    fn checked(raw: Box<RawValue>) -> Result<Self, ValueError> {
        let Members(members) = Members::as_written(&raw)?;
        if !members.is_sorted_by(|a, b| a.0 < b.0) {
            return Self::canonical(raw.clone());
        }
        for (name, value) in members {
            id::check("field name", &name)?;
            canonical::check_depth(value)?;
        }
        Ok(Self(Value(raw)))
    }
}

impl From<&FieldMap> for Fields {
    fn from(fields: &FieldMap) -> Self {
        Self(Value::plain(fields))
    }
}

impl FromStr for Fields {
    type Err = ValueError;

    fn from_str(json: &str) -> Result<Self, ValueError> {
        Self::canonical(serde_json::from_str(json)?)
    }
}

/// Deserializes fields that the server sent, with the same validation as [`Fields::from_stored`].
impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::checked(Box::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
