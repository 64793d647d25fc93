//! Access rules. A rule is a filter with placeholders, which are bound to a caller's claims and to
//! lookups in the space's records.

use serde::de::{Deserializer, Error as _};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::json::{Parser, shape};
use super::{Filter, FilterError};
use crate::value::{Members, elements};
use crate::{Caller, FieldName, RecordType, Value};

/// Defines the records that a caller may read or write: `true`, `false`, or a filter that may also
/// use these placeholders:
///
/// - `{"$claim": NAME}` in place of a value,
/// - `{"$lookup": {"type": T, "field": F, "where": FILTER}}` in place of the list of `$in`,
/// - `{"$allow": {"claim": NAME, "equals" or "contains": VALUE}}` in place of a filter.
///
/// A test of a missing claim matches nothing, even under `$not` or `$ne`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(Value);

impl Rule {
    /// Validates the whole of `rule`, so that errors are reported before it is bound to a caller.
    pub fn new(rule: Value) -> Result<Self, FilterError> {
        let rule = Self(rule);
        rule.parse(&mut RuleBindings { caller: None, look_up: Some(&mut |_| None) })?;
        Ok(rule)
    }

    /// Returns the record types that the rule's lookups read.
    pub fn looked_up(&self) -> Vec<RecordType> {
        let mut types = Vec::new();
        let note: LookUp = &mut |lookup| {
            types.push(lookup.record_type);
            None
        };
        _ = self.parse(&mut RuleBindings { caller: None, look_up: Some(note) });
        types
    }

    pub(crate) fn may_test(&self, field: &FieldName) -> bool {
        self.0.as_json().contains(&format!("{}:", Value::from(field.as_str()).as_json()))
    }

    /// Binds the placeholders for `caller`, and returns the filter. `look_up` must return a
    /// lookup's values as an array.
    pub(crate) fn fill(&self, caller: &Caller, look_up: LookUp) -> Filter {
        let mut bindings = RuleBindings { caller: Some(caller), look_up: Some(look_up) };
        self.parse(&mut bindings).unwrap_or_else(|_| Filter::nothing())
    }

    fn parse(&self, bindings: &mut RuleBindings) -> Result<Filter, FilterError> {
        match self.0.as_json() {
            "true" => Ok(Filter::everything()),
            "false" => Ok(Filter::nothing()),
            _ => Parser(Some(bindings)).filter(self.0.raw(), false),
        }
    }
}

impl<'de> Deserialize<'de> for Rule {
    /// Deserializes from any self-describing format, such as TOML.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = serde_json::Value::deserialize(deserializer)?;
        Self::new(Value::encode(&json).map_err(D::Error::custom)?).map_err(D::Error::custom)
    }
}

/// A query for the values of `field` in the records of `record_type` that match `filter`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Lookup {
    pub record_type: RecordType,
    /// The field to read. `$id` selects the record's id.
    pub field: FieldName,
    pub filter: Filter,
}

pub(crate) type LookUp<'a> = &'a mut dyn FnMut(Lookup) -> Option<Value>;

pub(super) struct RuleBindings<'a, 'l> {
    caller: Option<&'a Caller>,
    /// `None` inside a lookup, because lookups cannot be nested.
    look_up: Option<LookUp<'l>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Allow {
    claim: String,
    equals: Option<Value>,
    contains: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenLookup {
    r#type: RecordType,
    field: FieldName,
    r#where: Value,
}

/// If `raw` is a `$claim` or `$lookup` placeholder, returns whether it is a lookup, and its
/// argument.
pub(super) fn blank(raw: &RawValue) -> Option<(bool, &RawValue)> {
    match &Members::parse(raw).ok()?.0[..] {
        [(key, argument)] if matches!(&**key, "$claim" | "$lookup") => {
            Some((key == "$lookup", *argument))
        }
        _ => None,
    }
}

impl RuleBindings<'_, '_> {
    fn claim(&self, name: &str) -> Option<Value> {
        match name {
            "sub" => Some(self.caller?.stream.user.as_str().into()),
            _ => self.caller?.claims.get(name).filter(|it| it.as_json() != "null").cloned(),
        }
    }

    /// Evaluates an `$allow`. Returns `None` if the claim is missing, or if `contains` is used on a
    /// claim that is not an array.
    pub fn allows(&self, raw: &RawValue) -> Result<Option<bool>, FilterError> {
        let bad = || shape("$allow", "a claim with either `equals` or `contains`");
        let Allow { claim, equals, contains } =
            serde_json::from_str(raw.get()).map_err(|_| bad())?;
        match (self.claim(&claim), equals, contains) {
            (claim, Some(wanted), None) => Ok(claim.map(|claim| claim == wanted)),
            (claim, None, Some(wanted)) => Ok(claim
                .filter(|it| it.as_json().starts_with('['))
                .map(|claim| elements(claim.raw()).iter().any(|it| it.get() == wanted.as_json()))),
            _ => Err(bad()),
        }
    }

    /// Resolves an operand to its value. Returns `None` if the claim or lookup result is missing,
    /// or if `$in` is used with a claim that is not an array.
    pub fn operand(
        &mut self,
        operator: &str,
        raw: &RawValue,
        negated: bool,
    ) -> Result<Option<Value>, FilterError> {
        match blank(raw) {
            Some((false, name)) => {
                let name: String =
                    serde_json::from_str(name.get()).map_err(|_| shape("$claim", "a name"))?;
                Ok(self
                    .claim(&name)
                    .filter(|it| operator != "$in" || it.as_json().starts_with('[')))
            }
            Some((true, lookup)) if operator == "$in" => self.look_up(lookup, negated),
            Some(_) => Err(shape("$lookup", "the operand of $in")),
            // If it were treated as a literal, a misspelt or misplaced placeholder under `$ne`
            // would allow every record.
            None if raw.get().contains("{\"$") => {
                Err(shape("what begins with $ in an operand", "one $claim or $lookup, alone"))
            }
            None => Ok(Some(Value::from_part(raw)?)),
        }
    }

    fn look_up(&mut self, raw: &RawValue, negated: bool) -> Result<Option<Value>, FilterError> {
        let WrittenLookup { r#type, field, r#where } = serde_json::from_str(raw.get())
            .map_err(|_| shape("$lookup", "a `type`, a `field` and a `where`"))?;
        let mut inner = RuleBindings { caller: self.caller, look_up: None };
        let filter = Parser(Some(&mut inner)).filter(r#where.raw(), negated)?;
        let look_up = self.look_up.as_mut().ok_or_else(|| shape("$lookup", "outside any other"))?;
        Ok(look_up(Lookup { record_type: r#type, field, filter }))
    }
}
