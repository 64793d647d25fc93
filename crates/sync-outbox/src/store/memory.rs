//! The in-memory outbox store.

use std::collections::{BTreeMap, BTreeSet};

use super::{OutboxStore, Span};
use crate::{Result, WriteId};

/// Stores an outbox in memory. Two stores are equal if their contents are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemoryStore {
    entries: BTreeMap<WriteId, Vec<u8>>,
    values: BTreeMap<Vec<u8>, Vec<u8>>,
    lists: BTreeSet<(Vec<u8>, WriteId)>,
    /// The undo log of the open transaction.
    undo: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    Entry(WriteId, Option<Vec<u8>>),
    Value(Vec<u8>, Option<Vec<u8>>),
    Listed((Vec<u8>, WriteId), bool),
}

fn replace<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}

impl MemoryStore {
    /// Applies `step` and returns its inverse.
    fn take(&mut self, step: Step) -> Step {
        match step {
            Step::Entry(write, bytes) => {
                Step::Entry(write, replace(&mut self.entries, write, bytes))
            }
            Step::Value(name, bytes) => {
                Step::Value(name.clone(), replace(&mut self.values, name, bytes))
            }
            Step::Listed(member, true) => Step::Listed(member.clone(), !self.lists.insert(member)),
            Step::Listed(member, false) => Step::Listed(member.clone(), self.lists.remove(&member)),
        }
    }

    fn write(&mut self, step: Step) -> Result<()> {
        let undo = self.take(step);
        self.undo.push(undo);
        Ok(())
    }
}

impl OutboxStore for MemoryStore {
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = work(self);
        let undo = std::mem::take(&mut self.undo);
        if result.is_err() {
            undo.into_iter().rev().for_each(|step| _ = self.take(step));
        }
        result
    }

    fn entry(&self, write: WriteId) -> Result<Option<Vec<u8>>> {
        Ok(self.entries.get(&write).cloned())
    }

    fn set_entry(&mut self, write: WriteId, bytes: Option<&[u8]>) -> Result<()> {
        self.write(Step::Entry(write, bytes.map(Into::into)))
    }

    fn value(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.values.get(name).cloned())
    }

    fn set_value(&mut self, name: &[u8], bytes: Option<&[u8]>) -> Result<()> {
        self.write(Step::Value(name.into(), bytes.map(Into::into)))
    }

    fn list(&self, name: &[u8], span: Span) -> Result<Vec<WriteId>> {
        let from = |first| {
            let members =
                self.lists.range((name.to_vec(), first)..=(name.to_vec(), WriteId(u64::MAX)));
            members.map(|member| member.1)
        };
        Ok(match span {
            Span::After(after, limit) => from(after).filter(|it| *it > after).take(limit).collect(),
            Span::Newest(limit) => from(WriteId(0)).rev().take(limit).collect(),
        })
    }

    fn set_listed(&mut self, name: &[u8], write: WriteId, listed: bool) -> Result<()> {
        self.write(Step::Listed((name.into(), write), listed))
    }

    fn next_list(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.lists.range((name.to_vec(), WriteId(u64::MAX))..).next().map(|it| it.0.clone()))
    }

    fn lists_of(&self, write: WriteId) -> Result<Vec<Vec<u8>>> {
        Ok(self.lists.iter().filter(|it| it.1 == write).map(|it| it.0.clone()).collect())
    }
}
