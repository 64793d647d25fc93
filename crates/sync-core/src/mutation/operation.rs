//! Operations on a field. The server's merge and a device's optimistic update share this code.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::value::Number;
use crate::{FieldMap, FieldName, Value};

/// At most one operation for each field.
pub type Operations = BTreeMap<FieldName, Operation>;

/// An operation on one field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// Sets the field to a value, which may be null.
    Set(Value),
    /// Removes the field.
    Unset,
    /// Adds to the field, treating an absent field as 0. An increment never conflicts.
    Increment(i64),
}

/// Why an increment cannot be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IncrementError {
    /// The field's value is not an integer.
    #[error("the field does not hold an integer")]
    NotAnInteger,
    /// The sum is outside both the signed and the unsigned 64-bit range.
    #[error("the sum does not fit in 64 bits")]
    Overflow,
}

impl Operation {
    /// Returns the operation that sets `value`, or unsets the field if `value` is `None`.
    pub fn replace_with(value: Option<Value>) -> Self {
        value.map_or(Self::Unset, Self::Set)
    }

    /// Returns whether the result is independent of the field's previous value.
    pub fn replaces(&self) -> bool {
        !matches!(self, Self::Increment(_))
    }

    /// Returns the result of applying the operation to `current`. `None` denotes an absent field.
    pub fn result(&self, current: Option<&Value>) -> Result<Option<Value>, IncrementError> {
        match self {
            Self::Set(value) => Ok(Some(value.clone())),
            Self::Unset => Ok(None),
            Self::Increment(by) => {
                let current = current.map_or(Some(0), Value::as_integer);
                let sum = current.ok_or(IncrementError::NotAnInteger)? + i128::from(*by);
                Number::integer(sum).ok_or(IncrementError::Overflow)?;
                Ok(Some(Value::plain(&sum)))
            }
        }
    }

    /// Applies the operation to `field` in `fields`.
    pub fn apply(&self, fields: &mut FieldMap, field: &FieldName) -> Result<(), IncrementError> {
        match self.result(fields.get(field))? {
            Some(value) => fields.insert(field.clone(), value),
            None => fields.remove(field),
        };
        Ok(())
    }

    /// Returns the single operation that is equivalent to `self` followed by `later`.
    pub fn then(&self, later: &Self) -> Result<Self, IncrementError> {
        match (self, later) {
            (Self::Increment(a), Self::Increment(b)) => {
                a.checked_add(*b).map(Self::Increment).ok_or(IncrementError::Overflow)
            }
            (_, Self::Increment(_)) => {
                later.result(self.result(None)?.as_ref()).map(Self::replace_with)
            }
            _ => Ok(later.clone()),
        }
    }

    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Set(value) => value.as_json().len(),
            Self::Unset | Self::Increment(_) => 8,
        }
    }
}
