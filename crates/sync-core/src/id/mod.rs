//! Identifiers. All types share one validation rule, so that every store accepts the same ids.

pub(crate) mod counter;

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use smol_str::SmolStr;

/// The maximum number of characters in an identifier.
pub const MAX_ID_CHARS: usize = 150;

/// Why a string is not a valid identifier.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdError {
    /// The string is empty or too long.
    #[error("a {kind} must have 1 to {MAX_ID_CHARS} characters, and this one has {chars}")]
    Length {
        /// The kind of identifier, such as "record id".
        kind: &'static str,
        /// The actual number of characters.
        chars: usize,
    },
    /// The string contains U+0000, which PostgreSQL cannot store in a text column.
    #[error("a {kind} must not contain a NUL character")]
    Nul {
        /// The kind of identifier, such as "record id".
        kind: &'static str,
    },
}

pub(crate) fn check(kind: &'static str, text: &str) -> Result<(), IdError> {
    if text.is_empty() || (text.len() > MAX_ID_CHARS && text.chars().count() > MAX_ID_CHARS) {
        Err(IdError::Length { kind, chars: text.chars().count() })
    } else if text.contains('\0') {
        Err(IdError::Nul { kind })
    } else {
        Ok(())
    }
}

struct IdVisitor(&'static str);

impl Visitor<'_> for IdVisitor {
    type Value = SmolStr;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a {} as text", self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<SmolStr, E> {
        check(self.0, text).map(|()| text.into()).map_err(E::custom)
    }
}

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident, $kind:literal) => {
        $(#[$doc])*
        ///
        /// It has 1 to 150 characters, none of them NUL, and is compared and ordered by its bytes.
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(SmolStr);

        impl $name {
            /// Validates `text` and creates the identifier.
            pub fn new(text: impl AsRef<str>) -> Result<Self, IdError> {
                let text = text.as_ref();
                check($kind, text).map(|()| Self(text.into()))
            }

            /// Creates an identifier by formatting `bits` as a lowercase, hyphenated UUID.
            pub fn from_uuid(bits: u128) -> Self {
                let uuid = uuid::Uuid::from_u128(bits).hyphenated();
                Self((&*uuid.encode_lower(&mut uuid::Uuid::encode_buffer())).into())
            }

            /// Returns the identifier as a string.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = IdError;

            fn from_str(text: &str) -> Result<Self, IdError> {
                Self::new(text)
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        /// Control characters are escaped, so that an id is safe in a log or a terminal.
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                Printable(&self.0).fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Debug::fmt(self.as_str(), f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.0)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(IdVisitor($kind)).map(Self)
            }
        }
    };
}

identifier!(
    /// Identifies a space: the unit of ordering, consistency and sharding.
    SpaceId,
    "space id"
);
identifier!(
    /// Names a type of record, such as `task`.
    RecordType,
    "record type"
);
identifier!(
    /// Identifies a record among those of its type.
    RecordId,
    "record id"
);
identifier!(
    /// Names a field of a record.
    FieldName,
    "field name"
);
identifier!(
    /// Identifies one of a user's devices.
    DeviceId,
    "device id"
);
identifier!(
    /// Identifies a mutation within its stream. It never changes on a resend.
    MutationId,
    "mutation id"
);
identifier!(
    /// Identifies a user, as authenticated by the host.
    UserId,
    "user id"
);
identifier!(
    /// Names one of a device's views of a space.
    ViewName,
    "view name"
);

/// The prefix of a *handle*: the temporary id of a record until the server assigns its final id.
pub const HANDLE_PREFIX: &str = "$handle:";

impl RecordId {
    /// Returns whether this is a temporary id that the server will replace.
    pub fn is_handle(&self) -> bool {
        self.0.starts_with(HANDLE_PREFIX)
    }
}

/// Displays a string with its control characters escaped.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut rest = self.0;
        while let Some((at, control)) = rest.char_indices().find(|(_, c)| c.is_control()) {
            write!(f, "{}\\u{:04x}", &rest[..at], u32::from(control))?;
            rest = &rest[at + control.len_utf8()..];
        }
        f.write_str(rest)
    }
}

/// Identifies a record within its space. Keys sort by type and then by id, which is the order of a
/// bootstrap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct RecordKey {
    /// The record's type.
    #[serde(rename = "type")]
    pub record_type: RecordType,
    /// The record's id within that type.
    pub id: RecordId,
}

impl RecordKey {
    /// Validates `record_type` and `id`, and creates the key.
    pub fn new(record_type: impl AsRef<str>, id: impl AsRef<str>) -> Result<Self, IdError> {
        Ok(Self { record_type: RecordType::new(record_type)?, id: RecordId::new(id)? })
    }
}

impl fmt::Display for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.record_type, self.id)
    }
}

/// Identifies one device's stream of mutations within a space.
///
/// The id includes the user, so no user can consume another's positions or read another's receipts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId {
    /// The user as authenticated by the host, never taken from a request body.
    pub user: UserId,
    /// The id that the device chose for itself.
    pub device: DeviceId,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_1_to_150_characters_and_no_nul() {
        assert!(RecordId::new("é".repeat(150)).is_ok());
        let length = |chars| Err(IdError::Length { kind: "record id", chars });
        assert_eq!(RecordId::new("a".repeat(151)), length(151));
        assert_eq!(RecordId::new(""), length(0));
        assert_eq!(FieldName::new("a\0b"), Err(IdError::Nul { kind: "field name" }));
        assert!(serde_json::from_str::<SpaceId>(r#""a\u0000""#).is_err());
    }

    #[test]
    fn ids_compare_and_sort_by_bytes() {
        let mut ids = ["á", "a ", "a", "A", "9", "10"].map(|id| RecordId::new(id).unwrap());
        ids.sort();
        assert_eq!(ids.each_ref().map(RecordId::as_str), ["10", "9", "A", "a", "a ", "á"]);
    }

    #[test]
    fn a_displayed_id_cannot_steer_a_terminal() {
        let id = RecordId::new("a\u{1b}[2J\n\u{9b}").unwrap();
        assert_eq!(id.to_string(), r"a\u001b[2J\u000a\u009b");
    }
}
