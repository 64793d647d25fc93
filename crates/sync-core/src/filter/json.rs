//! The JSON form of filters.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::de::{Deserializer, Error as _};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::rule::{RuleBindings, blank};
use super::{Filter, Node, Subject, Test, field, id};
use crate::value::{Members, elements};
use crate::{FieldName, IdError, LimitError, Value, ValueError};

/// The maximum size of a filter's JSON, in bytes.
pub const MAX_FILTER_BYTES: usize = 64 << 10;

/// Why a string is not a valid filter.
#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    /// The string is not a valid [`Value`].
    #[error("the filter is not valid JSON: {0}")]
    Json(#[from] ValueError),
    /// The operator is unknown. Guessing its meaning could select the wrong records.
    #[error(
        "unknown operator {0:?}; a field takes $eq, $ne, $gt, $gte, $lt, $lte, $in, $exists, \
         $contains and $not, and filters are joined by $and, $or and $not"
    )]
    UnknownOperator(String),
    /// A part of the filter has the wrong type or structure.
    #[error("{what} must be {expected}")]
    Shape {
        /// The invalid part.
        what: String,
        /// A description of the expected form.
        expected: &'static str,
    },
    /// A field name is not a valid identifier.
    #[error(transparent)]
    Field(#[from] IdError),
    /// The filter exceeds [`MAX_FILTER_BYTES`].
    #[error(transparent)]
    TooLarge(#[from] LimitError),
}

impl FromStr for Filter {
    type Err = FilterError;

    fn from_str(json: &str) -> Result<Self, FilterError> {
        LimitError::check("bytes in a filter", json.len(), MAX_FILTER_BYTES)?;
        Parser(None).filter(json.parse::<Value>()?.raw(), false)
    }
}

impl<'de> Deserialize<'de> for Filter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer)?.get().parse().map_err(D::Error::custom)
    }
}

pub(super) fn shape(what: &str, expected: &'static str) -> FilterError {
    FilterError::Shape { what: what.to_owned(), expected }
}

fn array<'a>(operator: &str, raw: &'a RawValue) -> Result<Vec<&'a RawValue>, FilterError> {
    raw.get().starts_with('[').then(|| elements(raw)).ok_or_else(|| shape(operator, "an array"))
}

/// Parses a filter or, if it has placeholder bindings, a rule. In its methods, `negated` is true
/// under an odd number of `$not` operators.
pub(super) struct Parser<'p, 'a, 'l>(pub Option<&'p mut RuleBindings<'a, 'l>>);

fn constant(matches: bool) -> Filter {
    if matches { Filter::everything() } else { Filter::nothing() }
}

impl Parser<'_, '_, '_> {
    pub fn filter(&mut self, raw: &RawValue, negated: bool) -> Result<Filter, FilterError> {
        let members = Members::parse(raw).map_err(|_| shape("a filter", "a JSON object"))?;
        members.0.into_iter().try_fold(Filter::everything(), |all, (key, operand)| {
            Ok(all.and(match (&*key, &self.0) {
                ("$and" | "$or", _) => {
                    let join = if key == "$and" { Filter::and } else { Filter::or };
                    let mut filters =
                        array(&key, operand)?.into_iter().map(|it| self.filter(it, negated));
                    filters.try_fold(constant(key == "$and"), |joined, next| {
                        next.map(|next| join(joined, next))
                    })?
                }
                ("$not", _) => !self.filter(operand, !negated)?,
                ("$id", _) => self.condition(&id(), operand, negated)?,
                ("$allow", Some(bindings)) => {
                    constant(bindings.allows(operand)?.unwrap_or(negated))
                }
                _ if key.starts_with('$') => return Err(FilterError::UnknownOperator(key.into())),
                (name, _) => {
                    self.condition(&field(FieldName::new(name)?.as_str()), operand, negated)?
                }
            }))
        })
    }

    /// Parses a condition on `subject`: a value that it must equal, or an object of operators.
    fn condition(
        &mut self,
        subject: &Subject,
        raw: &RawValue,
        negated: bool,
    ) -> Result<Filter, FilterError> {
        let members = Members::parse(raw).map_or(Vec::new(), |members| members.0);
        if !members.iter().any(|(key, _)| key.starts_with('$'))
            || (self.0.is_some() && blank(raw).is_some())
        {
            return self.test(subject.clone(), "$eq", raw, negated);
        }
        members.into_iter().try_fold(Filter::everything(), |all, (operator, operand)| {
            Ok(all.and(self.test(subject.clone(), &operator, operand, negated)?))
        })
    }

    fn test(
        &mut self,
        it: Subject,
        operator: &str,
        operand: &RawValue,
        negated: bool,
    ) -> Result<Filter, FilterError> {
        let test: fn(Subject, Value) -> Filter = match (operator, operand.get()) {
            ("$eq" | "$in", _) => Subject::eq,
            ("$ne", _) => Subject::ne,
            ("$gt", _) => Subject::gt,
            ("$gte", _) => Subject::gte,
            ("$lt", _) => Subject::lt,
            ("$lte", _) => Subject::lte,
            ("$contains", _) => Subject::contains,
            ("$not", _) => return Ok(!self.condition(&it, operand, !negated)?),
            ("$exists", "true") => return Ok(it.exists()),
            ("$exists", "false") => return Ok(!it.exists()),
            ("$exists", _) => return Err(shape("$exists", "true or false")),
            _ => return Err(FilterError::UnknownOperator(operator.into())),
        };
        let value = match &mut self.0 {
            Some(bindings) => bindings.operand(operator, operand, negated)?,
            None => Some(Value::from_part(operand)?),
        };
        Ok(match value {
            // The operand is missing. Use the constant that is false after the enclosing negations
            // are applied.
            None => constant(negated),
            Some(list) if operator == "$in" => {
                let values = array("$in", list.raw())?.into_iter().map(Value::from_part);
                it.one_of(values.collect::<Result<Vec<_>, _>>()?)
            }
            Some(value) => test(it, value),
        })
    }
}

impl Serialize for Filter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match self {
            Self::All(nodes) if nodes.is_empty() => {}
            Self::All(nodes) => map.serialize_entry("$and", nodes)?,
            Self::Any(nodes) => map.serialize_entry("$or", nodes)?,
            Self::Not(node) => map.serialize_entry("$not", node)?,
            Self::Test(Subject(field), test) => {
                let test = match test {
                    Test::Eq(value) => ("$eq", value.clone()),
                    Test::Gt(value) => ("$gt", value.clone()),
                    Test::Gte(value) => ("$gte", value.clone()),
                    Test::Lt(value) => ("$lt", value.clone()),
                    Test::Lte(value) => ("$lte", value.clone()),
                    Test::In(values) => ("$in", Value::plain(values)),
                    Test::Exists => ("$exists", true.into()),
                    Test::Contains(value) => ("$contains", value.clone()),
                };
                map.serialize_entry(field.as_deref().unwrap_or("$id"), &BTreeMap::from([test]))?;
            }
        }
        map.end()
    }
}
