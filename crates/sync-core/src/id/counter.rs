//! Counters. Each has its own type, so that they cannot be confused.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::de::{Deserializer, Error as _};
use serde::{Deserialize, Serialize, Serializer};

macro_rules! counter {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl $name {
            /// The value before the first.
            pub const ZERO: Self = Self(0);

            /// Returns this value plus one.
            #[must_use]
            pub fn next(self) -> Self {
                self.plus(1)
            }

            /// Returns this value plus `count`, saturating at the maximum.
            #[must_use]
            pub fn plus(self, count: usize) -> Self {
                Self(self.0.saturating_add(count as u64))
            }

            /// Returns this value minus one, saturating at zero.
            #[must_use]
            pub fn previous(self) -> Self {
                Self(self.0.saturating_sub(1))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

counter!(
    /// The index of a commit in its space's log. Sequences start at 1 and have no gaps.
    Sequence
);
counter!(
    /// The index of a mutation in its stream. Positions start at 1 and have no gaps.
    Position
);
counter!(
    /// A number that increases with each of a device's mutations. Unlike a position, it is never
    /// reassigned.
    Order
);
counter!(
    /// The number of changes to a record or its conflicts. Zero means that it has never existed.
    Version
);
counter!(
    /// A counter that an operator increments to make every device of a space bootstrap again.
    Epoch
);

/// Identifies a candidate among all that its record has ever had. In JSON it is a string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CandidateId(pub u64);

impl FromStr for CandidateId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

impl TryFrom<String> for CandidateId {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        text.parse()
    }
}

impl From<CandidateId> for String {
    fn from(id: CandidateId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for CandidateId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Wall-clock time in milliseconds since the Unix epoch. It never affects ordering or merging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Timestamp(pub u64);

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self(u64::try_from(since.as_millis()).unwrap_or(u64::MAX))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        SystemTime::UNIX_EPOCH + Duration::from_millis(time.0)
    }
}

/// Random bits that distinguish a commit from the commit with the same sequence in another history
/// of the space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag(pub u64);

// Serialized as a hexadecimal string, because a JavaScript number would lose precision.
impl Serialize for Tag {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:016x}", self.0))
    }
}

impl<'de> Deserialize<'de> for Tag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        u64::from_str_radix(&text, 16).map(Self).map_err(D::Error::custom)
    }
}

/// The maximum number of marks in one request.
pub const MAX_MARKS: usize = 16;

/// Identifies a commit in one history of a space. A server that was restored from a backup does not
/// recognise the marks of the commits that it lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct Mark {
    /// The commit's sequence. Zero denotes the empty log, which all histories share.
    pub sequence: Sequence,
    /// That commit's tag.
    pub tag: Tag,
}
