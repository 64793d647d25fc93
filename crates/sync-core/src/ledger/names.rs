//! Replaces handles with server-assigned ids, and finds references between the writes of a batch.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::{Kind, Mutation, Operation, RecordId, RecordKey, RecordType, Write};

/// A write's mutations after the host's schema upgrade and the replacement of handles. Each is
/// paired with whether the server assigned its record's id. Empty if the write needs no rewriting.
#[derive(Clone, Default)]
pub(crate) struct Rewritten(Vec<(Mutation, bool)>);

impl Rewritten {
    pub fn new(
        write: &Write,
        upgraded: Option<Vec<Mutation>>,
        mut name: impl FnMut(&RecordType) -> RecordId,
    ) -> Self {
        let wants_name =
            |it: &Mutation| it.change.kind == Kind::Create && it.change.key.id.is_handle();
        let Some(mutations) = upgraded
            .or_else(|| write.mutations.iter().any(wants_name).then(|| write.mutations.clone()))
        else {
            return Self::default();
        };
        let mut names = HashMap::new();
        for RecordKey { record_type, id } in
            mutations.iter().filter(|it| wants_name(it)).map(|it| &it.change.key)
        {
            names.entry(id.clone()).or_insert_with(|| name(record_type));
        }
        let rewrite = |mut mutation: Mutation| {
            let named = wants_name(&mutation);
            mutation.change.rename(|handle| names.get(handle).cloned());
            (mutation, named)
        };
        Self(mutations.into_iter().map(rewrite).collect())
    }

    /// Iterates over the keys of the rewritten mutations. Yields nothing if the write was not
    /// rewritten.
    pub fn keys(&self) -> impl Iterator<Item = RecordKey> {
        self.0.iter().map(|(mutation, _)| mutation.change.key.clone())
    }

    pub fn get(&self, index: usize) -> Option<(&Mutation, bool)> {
        self.0.get(index).map(|(mutation, named)| (mutation, *named))
    }
}

/// Maps each id to the index of the last write that targets it or may refer to it.
///
/// The server does not know which fields are references, so any string or integer counts. A false
/// positive only makes the device resend the rest of its batch.
pub(super) fn last_mentions(writes: &[Write]) -> HashMap<Cow<'_, str>, usize> {
    let mut mentions = HashMap::new();
    for (index, write) in writes.iter().enumerate() {
        for Mutation { change, .. } in &write.mutations {
            mentions.insert(change.key.id.as_str().into(), index);
            for operation in change.operations.values() {
                if let Operation::Set(value) = operation {
                    mentions.extend(value.ids().into_iter().map(|id| (id, index)));
                }
            }
        }
    }
    mentions
}
