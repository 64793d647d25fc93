//! Index planning: finds the records that may match a filter without a full scan.

use super::{Filter, Node, Subject, Test};
use crate::store::Head;
use crate::{FieldIndex, FieldName, RecordKey, RecordType, Value, ValueHash};

/// With more values than this, a scan of the whole type is likely to be as fast.
const MAX_HASHES: usize = 512;

/// An index plan. It selects a superset of the records that match a filter.
#[derive(Clone, Debug, Default)]
pub(crate) struct IndexPlan {
    /// The hashes to look up in the field index.
    pub hashes: Vec<ValueHash>,
    /// Additional records, which the filter names by id.
    pub keys: Vec<RecordKey>,
}

impl Filter {
    /// Returns alternative plans, each of which covers every matching record. Appends to `missed`
    /// the indexes that would allow more plans but are not ready.
    pub(crate) fn list_index_plans(
        &self,
        record_type: Option<&RecordType>,
        head: &Head,
        missed: &mut Vec<FieldIndex>,
    ) -> Vec<IndexPlan> {
        let mut found = Search { record_type, head, missed }.node(&self.0);
        found.retain(|narrowing| narrowing.hashes.len() <= MAX_HASHES);
        found
    }
}

struct Search<'a> {
    record_type: Option<&'a RecordType>,
    head: &'a Head,
    missed: &'a mut Vec<FieldIndex>,
}

impl Search<'_> {
    fn node(&mut self, node: &Node) -> Vec<IndexPlan> {
        match node {
            Node::All(nodes) => nodes.iter().flat_map(|node| self.node(node)).collect(),
            Node::Any(nodes) => {
                // Visit every branch, so that all missing indexes are reported in one pass.
                let branches: Vec<_> =
                    nodes.iter().map(|node| self.node(node).into_iter().next()).collect();
                let union =
                    branches.into_iter().try_fold(IndexPlan::default(), |mut union, branch| {
                        let IndexPlan { hashes, keys } = branch?;
                        union.hashes.extend(hashes);
                        union.keys.extend(keys);
                        Some(union)
                    });
                Vec::from_iter(union)
            }
            Node::Test(subject, Test::Eq(value)) => {
                Vec::from_iter(self.test(subject, std::slice::from_ref(value), false))
            }
            Node::Test(subject, Test::In(values)) => {
                Vec::from_iter(self.test(subject, values, false))
            }
            Node::Test(subject, Test::Contains(value)) => {
                Vec::from_iter(self.test(subject, std::slice::from_ref(value), true))
            }
            Node::Test(..) | Node::Not(_) => Vec::new(),
        }
    }

    fn test(
        &mut self,
        Subject(field): &Subject,
        values: &[Value],
        elements: bool,
    ) -> Option<IndexPlan> {
        let Some(field) = field else {
            let record_type = self.record_type?;
            let keys =
                values.iter().filter_map(|id| RecordKey::new(record_type, id.as_text()?).ok());
            return Some(IndexPlan { hashes: Vec::new(), keys: keys.collect() });
        };
        let index = FieldIndex {
            record_type: self.record_type.cloned(),
            field: FieldName::new(field).ok()?,
            elements,
        };
        if !self.head.is_ready(&index) {
            self.missed.push(index);
            return None;
        }
        Some(IndexPlan {
            hashes: values.iter().map(|value| index.hash(value.raw())).collect(),
            keys: Vec::new(),
        })
    }
}
