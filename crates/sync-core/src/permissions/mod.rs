//! Evaluates the access rules for one caller.
//!
//! A rule can look up records in the space, such as memberships, so a write can change what the
//! writes after it may do. The lookup results are updated as each write is accepted, and the cached
//! scopes are discarded whenever a result changes.

pub(crate) mod access;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::filter::Lookup;
use crate::{Caller, Fields, Filter, RecordId, RecordKey, RecordType, Rule, Scope, Value};

/// The access rules for one record type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypeRules {
    /// The records that a caller may read. Every view is restricted to them.
    pub read: Rule,
    /// The records that a caller may write. A record must match both `read` and `write`, before and
    /// after the write.
    pub write: Rule,
}

/// The access rules by record type. An empty map allows every type. Otherwise, types that are not
/// listed are denied.
pub type Rules = BTreeMap<RecordType, TypeRules>;

/// The result of a lookup: the value from each matching record.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub lookup: Lookup,
    values: BTreeMap<RecordId, Value>,
}

impl Found {
    pub fn new(lookup: Lookup) -> Self {
        Self { lookup, values: BTreeMap::new() }
    }

    fn value_in(&self, key: &RecordKey, fields: Option<&Fields>) -> Option<Value> {
        let Lookup { record_type, field, filter } = &self.lookup;
        let fields =
            fields.filter(|it| key.record_type == *record_type && filter.matches(&key.id, it))?;
        match field.as_str() {
            "$id" => Some(key.id.as_str().into()),
            field => fields.get(field).filter(|it| it.as_json() != "null"),
        }
    }

    pub fn is_changed_by(&self, key: &RecordKey, fields: Option<&Fields>) -> bool {
        key.record_type == self.lookup.record_type
            && self.values.get(&key.id) != self.value_in(key, fields).as_ref()
    }

    /// Updates the result for a record, which must have the lookup's type.
    pub fn note(&mut self, key: &RecordKey, fields: Option<&Fields>) {
        match self.value_in(key, fields) {
            Some(value) => self.values.insert(key.id.clone(), value),
            None => self.values.remove(&key.id),
        };
    }
}

/// One caller's permissions, kept current across the writes of a transaction.
#[derive(Clone)]
pub(crate) struct Permissions<'a> {
    caller: &'a Caller,
    rules: &'a Rules,
    pub found: Vec<Arc<Found>>,
    /// The lookup values that the group under evaluation has added, each with its index in `found`.
    added: Vec<(usize, Value)>,
    /// A cache of the evaluated read and write rules of each type.
    scopes: BTreeMap<RecordType, TypeScopes>,
}

/// The records of one type that a caller may read and write.
#[derive(Clone)]
pub(crate) struct TypeScopes {
    pub read: Scope,
    /// A subset of `read`.
    pub write: Scope,
}

impl TypeScopes {
    pub const EVERYTHING: &Self = &Self { read: Scope::Everything, write: Scope::Everything };
}

impl<'a> Permissions<'a> {
    /// Starts with no lookup results. A lookup that is missing from [`found`](Self::found) allows
    /// nothing.
    pub fn new(caller: &'a Caller, rules: &'a Rules) -> Self {
        Self { caller, rules, found: Vec::new(), added: Vec::new(), scopes: BTreeMap::new() }
    }

    /// Returns the lookups in the read rules of the types that `wanted` selects, and in their write
    /// rules if `writing` is true.
    pub fn lookups(&self, wanted: impl Fn(&RecordType) -> bool, writing: bool) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        for (_, TypeRules { read, write }) in self.rules.iter().filter(|(of, _)| wanted(of)) {
            for rule in [read].into_iter().chain(writing.then_some(write)) {
                rule.fill(self.caller, &mut |lookup| {
                    lookups.extend((!lookups.contains(&lookup)).then_some(lookup));
                    None
                });
            }
        }
        lookups
    }

    fn fill(&self, rule: &Rule) -> Filter {
        rule.fill(self.caller, &mut |lookup| {
            let index = self.found.iter().position(|found| found.lookup == lookup)?;
            let added = self.added.iter().filter(|it| it.0 == index).map(|it| &it.1);
            Some(Value::plain(&Vec::from_iter(self.found[index].values.values().chain(added))))
        })
    }

    fn scope(&self, rule: impl Fn(&RecordType, &TypeRules) -> Option<Filter>) -> Scope {
        if self.rules.is_empty() {
            return Scope::Everything;
        }
        let filled =
            self.rules.iter().filter_map(|(of, rules)| Some((of.clone(), rule(of, rules)?)));
        Scope::Types(filled.collect())
    }

    /// Returns the caller with its read scope restricted by the read rules.
    pub fn reader(&self) -> Caller {
        let read = self.scope(|_, rules| Some(self.fill(&rules.read))).and(&self.caller.read);
        Caller { read, ..Caller::unrestricted(self.caller.stream.clone()) }
    }

    /// The records of a type that the caller may read, and those that it may also write.
    pub fn get_scopes(&mut self, record_type: &RecordType) -> &TypeScopes {
        if !self.scopes.contains_key(record_type) {
            let read = self.scope(|of, rules| (of == record_type).then(|| self.fill(&rules.read)));
            let write =
                self.scope(|of, rules| (of == record_type).then(|| self.fill(&rules.write)));
            let read = read.and(&self.caller.read);
            let write = write.and(&self.caller.write).and(&read);
            self.scopes.insert(record_type.clone(), TypeScopes { read, write });
        }
        &self.scopes[record_type]
    }

    /// Updates the lookup results for a record that will be stored.
    pub fn note(&mut self, key: &RecordKey, fields: Option<&Fields>) {
        for found in self.found.iter_mut().filter(|found| found.is_changed_by(key, fields)) {
            Arc::make_mut(found).note(key, fields);
            self.scopes.clear();
        }
    }

    /// Adds a group member's record to the lookup results until the group ends. Within a group
    /// results only grow, so that it can add a membership and use it, or delete a membership
    /// together with the records that it gave access to.
    pub fn record_within_group(&mut self, key: &RecordKey, fields: Option<&Fields>) {
        for (index, found) in self.found.iter().enumerate() {
            if let Some(value) = found.value_in(key, fields) {
                self.added.push((index, value));
                self.scopes.clear();
            }
        }
    }

    pub fn end_group(&mut self) {
        if !std::mem::take(&mut self.added).is_empty() {
            self.scopes.clear();
        }
    }
}
