//! Views and their filters. This evaluator alone determines which records are in a view.

mod build;
mod json;
mod narrow;
mod rule;

use std::cell::OnceCell;
use std::cmp::Ordering;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::value::{Members, Number, elements, text};
use crate::{Fields, RecordId, RecordKey, RecordType, Tag, Value, digest};
pub use build::{Subject, field, id};
pub use json::{FilterError, MAX_FILTER_BYTES};
pub(crate) use narrow::IndexPlan;
pub(crate) use rule::Lookup;
pub use rule::Rule;

/// A condition on a record, in the form that MongoDB and CouchDB use.
///
/// ```
/// use sync_core::{Filter, field};
///
/// let parsed: Filter = r#"{"project": "alpha", "priority": {"$gte": 2}}"#.parse()?;
/// assert_eq!(parsed, field("priority").gte(2).and(field("project").eq("alpha")));
/// # Ok::<(), sync_core::FilterError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter(Node);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    Not(Box<Node>),
    Test(Subject, Test),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    Eq(Value),
    Gt(Value),
    Gte(Value),
    Lt(Value),
    Lte(Value),
    /// Sorted by [`identity`].
    In(Vec<Value>),
    Exists,
    Contains(Value),
}

impl Default for Filter {
    fn default() -> Self {
        Self::everything()
    }
}

impl Filter {
    /// Whether the record with this id and these fields matches.
    pub fn matches(&self, id: &RecordId, fields: &Fields) -> bool {
        self.0.matches(&Examined { id, fields, members: OnceCell::new() })
    }

    pub(crate) fn tests_field(&self, field: &str) -> bool {
        self.0.tests_field(field)
    }

    /// Returns whether the filter has no conditions.
    pub fn is_everything(&self) -> bool {
        matches!(&self.0, Node::All(nodes) if nodes.is_empty())
    }
}

/// A record under evaluation. Its fields are parsed lazily, when a test first needs one.
struct Examined<'a> {
    id: &'a RecordId,
    fields: &'a Fields,
    members: OnceCell<Members<'a>>,
}

impl Node {
    fn tests_field(&self, field: &str) -> bool {
        match self {
            Self::All(nodes) | Self::Any(nodes) => nodes.iter().any(|node| node.tests_field(field)),
            Self::Not(node) => node.tests_field(field),
            Self::Test(Subject(subject), _) => subject.as_deref() == Some(field),
        }
    }

    fn matches(&self, record: &Examined) -> bool {
        match self {
            Self::All(nodes) => nodes.iter().all(|node| node.matches(record)),
            Self::Any(nodes) => nodes.iter().any(|node| node.matches(record)),
            Self::Not(node) => !node.matches(record),
            Self::Test(Subject(None), test) => test.passes(Value::from(record.id.as_str()).raw()),
            Self::Test(Subject(Some(field)), test) => {
                let members = record.members.get_or_init(|| record.fields.members());
                members.get(field).is_some_and(|value| test.passes(value))
            }
        }
    }
}

impl Test {
    fn passes(&self, value: &RawValue) -> bool {
        let ordered = |other: &Value, wanted: fn(Ordering) -> bool| {
            compare(value, other.raw()).is_some_and(wanted)
        };
        match self {
            Self::Eq(other) => identity(value) == identity(other.raw()),
            Self::Gt(other) => ordered(other, Ordering::is_gt),
            Self::Gte(other) => ordered(other, Ordering::is_ge),
            Self::Lt(other) => ordered(other, Ordering::is_lt),
            Self::Lte(other) => ordered(other, Ordering::is_le),
            Self::In(others) => {
                others.binary_search_by_key(&identity(value), |it| identity(it.raw())).is_ok()
            }
            Self::Exists => true,
            Self::Contains(other) => {
                elements(value).into_iter().any(|it| identity(it) == identity(other.raw()))
            }
        }
    }
}

/// Returns the text by which filters compare values for equality. It is the canonical JSON, except
/// that negative zero maps to zero.
pub(crate) fn identity(value: &RawValue) -> &str {
    match value.get() {
        "-0.0" => "0",
        json => json,
    }
}

/// Compares two numbers, two strings or two booleans. Returns `None` for any other pair.
fn compare(a: &RawValue, b: &RawValue) -> Option<Ordering> {
    if let (Some(a), Some(b)) = (text(a), text(b)) {
        return Some(a.cmp(&b));
    }
    if let (Ok(a), Ok(b)) = (a.get().parse::<bool>(), b.get().parse()) {
        return Some(a.cmp(&b));
    }
    Number::parse(a.get())?.compare(Number::parse(b.get())?)
}

/// A subset of a space's records, selected by an optional record type and a filter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct View {
    /// The record type. If it is absent, the view covers all types.
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub record_type: Option<RecordType>,
    /// The filter that the records must match.
    #[serde(rename = "where", default, skip_serializing_if = "Filter::is_everything")]
    pub filter: Filter,
}

impl From<RecordType> for View {
    fn from(record_type: RecordType) -> Self {
        Self { record_type: Some(record_type), filter: Filter::everything() }
    }
}

impl View {
    /// Returns the view of the whole space.
    pub fn all() -> Self {
        Self::default()
    }

    /// Returns the view of all records of `record_type`. For a type that is not a literal, use
    /// `View::from`.
    ///
    /// # Panics
    ///
    /// If `record_type` is not a valid identifier.
    pub fn of(record_type: &'static str) -> Self {
        RecordType::new(record_type).expect("a view's type must be an identifier").into()
    }

    /// Restricts the view to the records that also match `filter`.
    #[must_use]
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter: self.filter.and(filter), ..self }
    }

    /// Returns whether the live record with this `key` and these `fields` is in the view.
    pub fn contains(&self, key: &RecordKey, fields: &Fields) -> bool {
        self.record_type.as_ref().is_none_or(|wanted| *wanted == key.record_type)
            && self.filter.matches(&key.id, fields)
    }

    /// Returns a hash that identifies the view. Each of the view's pages includes it.
    pub fn fingerprint(&self) -> Tag {
        Tag(u64::from_le_bytes(digest(Value::plain(self).as_json().as_bytes())))
    }
}

#[cfg(test)]
mod tests;
