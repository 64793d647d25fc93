//! Size limits. The server's rejection names the exceeded limit, and a device checks a write before
//! it queues it.

use crate::{Kind, Mutation};

/// The maximum sizes of writes, records and requests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of field names and values in one mutation.
    pub mutation_bytes: usize,
    /// Bytes of a record's fields, as JSON.
    pub record_bytes: usize,
    /// Fields of a record.
    pub fields: usize,
    /// Open candidates of a record.
    pub candidates: usize,
    /// Mutations in a group.
    pub group_mutations: usize,
    /// Mutations in a push.
    pub push_mutations: usize,
    /// Bytes of a request, after decompression.
    pub request_bytes: usize,
    /// Views in a pull.
    pub views: usize,
    /// Records that one `$lookup` in a rule may match.
    pub looked_up: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            mutation_bytes: 1 << 20,
            record_bytes: 4 << 20,
            fields: 1000,
            candidates: 1000,
            group_mutations: 1000,
            push_mutations: 10_000,
            request_bytes: 16 << 20,
            views: 100,
            looked_up: 10_000,
        }
    }
}

/// A count or a size exceeds its limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("too many {what}: {found}, and the limit is {limit}")]
pub struct LimitError {
    /// What was counted, such as "bytes in a mutation".
    pub what: &'static str,
    /// The actual count.
    pub found: usize,
    /// The maximum allowed count.
    pub limit: usize,
}

impl LimitError {
    /// Returns an error if `found` exceeds `limit`.
    pub fn check(what: &'static str, found: usize, limit: usize) -> Result<(), Self> {
        if found > limit { Err(Self { what, found, limit }) } else { Ok(()) }
    }
}

impl Limits {
    /// Checks the size and the field counts of `mutation`.
    pub fn check_mutation(&self, mutation: &Mutation) -> Result<(), LimitError> {
        // A withdrawal repeats the held-back operations of several mutations, so only the record
        // size limit bounds it.
        if matches!(mutation.change.kind, Kind::Withdraw(_)) {
            return Ok(());
        }
        let expected_count = mutation.change.expected_fields.len();
        LimitError::check("expected fields in a mutation", expected_count, self.fields)?;
        LimitError::check("bytes in a mutation", mutation.change.size(), self.mutation_bytes)?;
        LimitError::check("fields in a mutation", mutation.change.operations.len(), self.fields)
    }

    /// Checks the number of mutations in a group.
    pub fn check_group(&self, mutations: usize) -> Result<(), LimitError> {
        LimitError::check("mutations in a group", mutations, self.group_mutations)
    }

    /// Checks a record's field count, and its size in bytes as JSON.
    pub fn check_record(&self, fields: usize, bytes: usize) -> Result<(), LimitError> {
        LimitError::check("fields in a record", fields, self.fields)?;
        LimitError::check("bytes in a record", bytes, self.record_bytes)
    }
}
