//! A builder API for filters.

use super::{Filter, Node, Test, identity};
use crate::Value;

/// The subject of a condition: a field, or the record's id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject(pub(super) Option<String>);

/// Starts a condition on the field `name`. A dot in `name` is literal, not a path separator.
pub fn field(name: impl Into<String>) -> Subject {
    Subject(Some(name.into()))
}

/// Starts a condition on the record's id.
pub fn id() -> Subject {
    Subject(None)
}

impl Subject {
    fn test(self, test: Test) -> Filter {
        Filter(Node::Test(self, test))
    }

    /// Matches if the subject equals `value`. An absent field does not equal null.
    pub fn eq(self, value: impl Into<Value>) -> Filter {
        self.test(Test::Eq(value.into()))
    }

    /// Matches if the subject is absent or differs from `value`.
    pub fn ne(self, value: impl Into<Value>) -> Filter {
        !self.eq(value)
    }

    /// Matches if the subject has the JSON type of `value` and is greater than it.
    pub fn gt(self, value: impl Into<Value>) -> Filter {
        self.test(Test::Gt(value.into()))
    }

    /// Matches if the subject has the JSON type of `value` and is greater than or equal to it.
    pub fn gte(self, value: impl Into<Value>) -> Filter {
        self.test(Test::Gte(value.into()))
    }

    /// Matches if the subject has the JSON type of `value` and is less than it.
    pub fn lt(self, value: impl Into<Value>) -> Filter {
        self.test(Test::Lt(value.into()))
    }

    /// Matches if the subject has the JSON type of `value` and is less than or equal to it.
    pub fn lte(self, value: impl Into<Value>) -> Filter {
        self.test(Test::Lte(value.into()))
    }

    /// Matches if the subject equals one of `values`.
    pub fn one_of(self, values: impl IntoIterator<Item = impl Into<Value>>) -> Filter {
        let mut values: Vec<Value> = values.into_iter().map(Into::into).collect();
        values.sort_by(|a, b| identity(a.raw()).cmp(identity(b.raw())));
        values.dedup();
        self.test(Test::In(values))
    }

    /// Matches if the subject has any value, including null.
    pub fn exists(self) -> Filter {
        self.test(Test::Exists)
    }

    /// Matches if the subject is an array that contains `value`.
    pub fn contains(self, value: impl Into<Value>) -> Filter {
        self.test(Test::Contains(value.into()))
    }
}

impl Filter {
    /// Matches every record.
    pub fn everything() -> Self {
        Self(Node::All(Vec::new()))
    }

    /// Matches no record.
    pub fn nothing() -> Self {
        Self(Node::Any(Vec::new()))
    }

    /// Matches the records that both `self` and `other` match.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let parts = |Self(node)| if let Node::All(nodes) = node { nodes } else { vec![node] };
        Self::joined(parts(self), parts(other), Node::All)
    }

    /// Matches the records that either `self` or `other` matches.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        let parts = |Self(node)| if let Node::Any(nodes) = node { nodes } else { vec![node] };
        Self::joined(parts(self), parts(other), Node::Any)
    }

    fn joined(mut nodes: Vec<Node>, more: Vec<Node>, join: fn(Vec<Node>) -> Node) -> Self {
        nodes.extend(more);
        Self(<[Node; 1]>::try_from(nodes).map_or_else(join, |[only]| only))
    }
}

impl std::ops::Not for Filter {
    type Output = Self;

    fn not(self) -> Self {
        Self(match self.0 {
            Node::Not(node) => *node,
            node => Node::Not(Box::new(node)),
        })
    }
}
