//! JSON values, represented as canonical text.
//!
//! Equal values have equal bytes, so comparing, hashing, storing and sending need no parsing.

mod canonical;
mod fields;
mod finite;
mod number;

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::de::{DeserializeOwned, Deserializer, Error as _};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) use canonical::{Members, elements, text};
pub use fields::{FieldMap, Fields};
pub(crate) use number::Number;

/// The maximum nesting depth of arrays and objects in one value.
pub const MAX_DEPTH: usize = 64;

/// The one key that `serde_json` cannot read back as raw text.
pub(crate) const RESERVED_KEY: &str = "$serde_json::private::RawValue";

/// Why the input is not a valid [`Value`].
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    /// The input is not JSON, or cannot be serialized as JSON.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    /// The number is NaN, infinite or beyond the range of a double.
    #[error("NaN, infinity and numbers beyond the range of a double cannot be stored")]
    NotFinite,
    /// Neither a 64-bit integer nor a double can represent the number's integer part.
    #[error(
        "the number {written} would read back as {rounded}; store it as text, in double quotes"
    )]
    InexactNumber {
        /// The number as written, truncated if it is long.
        written: String,
        /// The nearest double.
        rounded: String,
    },
    /// The nesting depth exceeds [`MAX_DEPTH`].
    #[error("a value is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    /// An object has a duplicate key. Keeping one of the values would silently lose the other.
    #[error("an object has the key {0:?} twice")]
    DuplicateKey(String),
    /// An object has the reserved key, so it could be stored but not read back.
    #[error("the key {RESERVED_KEY:?} is reserved")]
    ReservedKey,
    /// A field name is not a valid identifier.
    #[error(transparent)]
    FieldName(#[from] crate::IdError),
}

/// Any JSON value.
///
/// Key order does not matter, and `1` equals `1.0`. Signed and unsigned 64-bit integers stay exact.
/// Any other number is stored as a double, and is rejected if that would change its integer part. A
/// value can be serialized only with `serde_json`.
///
/// ```
/// use sync_core::Value;
///
/// let value: Value = r#"{"b": 1.0, "a": null}"#.parse()?;
/// assert_eq!(value.as_json(), r#"{"a":null,"b":1}"#);
/// assert!(Value::encode(&f64::NAN).is_err());
/// # Ok::<(), sync_core::ValueError>(())
/// ```
#[derive(Clone, Serialize)]
#[serde(transparent)]
pub struct Value(Box<RawValue>);

impl Value {
    /// Serializes `value`. NaN and infinity are rejected.
    pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Self, ValueError> {
        finite::check(value)?;
        Self::canonical(serde_json::value::to_raw_value(value)?)
    }

    /// Deserializes the value into `T`.
    pub fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.as_json())
    }

    /// The canonical JSON text.
    pub fn as_json(&self) -> &str {
        self.0.get()
    }

    /// The text, if this is a string.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        text(&self.0)
    }

    /// The number, if this is an integer of 64 bits.
    pub fn as_integer(&self) -> Option<i128> {
        match Number::parse(self.as_json())? {
            Number::Integer(integer) => Some(integer),
            Number::Double(double) => (double == 0.0).then_some(0),
        }
    }

    /// Returns the strings in the value at any depth, excluding object keys.
    pub fn strings(&self) -> Vec<Cow<'_, str>> {
        let mut strings = Vec::new();
        find_strings(&self.0, &mut |raw| strings.extend(text(raw)));
        strings
    }

    /// Returns the record ids that the value might refer to: its strings, or its decimal text if it
    /// is an integer.
    pub fn ids(&self) -> Vec<Cow<'_, str>> {
        if self.as_integer().is_some() { vec![self.as_json().into()] } else { self.strings() }
    }

    /// Returns a copy in which `replace` has been applied to each of the [strings](Self::strings),
    /// or `None` if it replaced none.
    pub fn with_strings(&self, mut replace: impl FnMut(&str) -> Option<Value>) -> Option<Value> {
        let (json, mut replaced, mut copied) = (self.as_json(), String::new(), 0);
        find_strings(&self.0, &mut |raw| {
            if let Some(new) = text(raw).and_then(|text| replace(&text)) {
                let start = raw.get().as_ptr().addr() - json.as_ptr().addr();
                replaced.extend([&json[copied..start], new.as_json()]);
                copied = start + raw.get().len();
            }
        });
        (copied > 0).then(|| Self::from_stored(&(replaced + &json[copied..])).ok())?
    }

    pub(crate) fn raw(&self) -> &RawValue {
        &self.0
    }

    fn canonical(raw: Box<RawValue>) -> Result<Self, ValueError> {
        canonical::canonicalize(raw, MAX_DEPTH).map(Self)
    }

    /// Parses text that was canonical when it was stored, but may have been corrupted since.
    pub(crate) fn from_stored(json: &str) -> Result<Self, ValueError> {
        Self::from_part(serde_json::from_str(json)?)
    }

    pub(crate) fn from_part(raw: &RawValue) -> Result<Self, ValueError> {
        canonical::check_depth(raw).map(|()| Self(raw.to_owned()))
    }

    /// Serializes `value` without canonicalizing it. Use only for types whose serde output is
    /// already canonical.
    pub(crate) fn plain<T: Serialize + ?Sized>(value: &T) -> Self {
        Self(serde_json::value::to_raw_value(value).expect("plain data serialises"))
    }
}

/// Visits the strings of a canonical value in the order of its text.
fn find_strings<'a>(raw: &'a RawValue, found: &mut impl FnMut(&'a RawValue)) {
    let inner = match raw.get().as_bytes().first() {
        Some(b'"') => return found(raw),
        Some(b'{') => {
            Members::as_written(raw).into_iter().flat_map(|it| it.0).map(|it| it.1).collect()
        }
        _ => elements(raw),
    };
    inner.into_iter().for_each(|raw| find_strings(raw, found));
}

impl FromStr for Value {
    type Err = ValueError;

    fn from_str(json: &str) -> Result<Self, ValueError> {
        Self::canonical(serde_json::from_str(json)?)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::canonical(Box::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.as_json() == other.as_json()
    }
}

impl Eq for Value {}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        crate::Printable(self.as_json()).fmt(f)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! plain_values {
    ($($type:ty),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::plain(&value)
            }
        }
    )*};
}

plain_values!((), bool, i32, i64, u32, u64, &str, String);

impl TryFrom<f64> for Value {
    type Error = ValueError;

    fn try_from(number: f64) -> Result<Self, ValueError> {
        Self::encode(&number)
    }
}

#[cfg(test)]
mod tests;
