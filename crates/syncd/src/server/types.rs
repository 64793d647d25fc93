//! The record types that the TOML file declares: their rules, indexes, policies and schemas.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use sync_core::{
    FieldConflict, FieldIndex, FieldName, Host, Policy, Problem, Proposal, RecordType, Rule,
    TypeRules,
};

use super::config::read_text;
use super::location::Engine;

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Types(BTreeMap<RecordType, Type>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Type {
    read: Rule,
    write: Rule,
    #[serde(default)]
    index: Vec<FieldName>,
    #[serde(default)]
    read_only_fields: Vec<FieldName>,
    #[serde(default)]
    conflicts: BTreeMap<FieldName, Conflicts>,
    #[serde(default)]
    delete_wins: bool,
    #[serde(default)]
    fields: BTreeMap<FieldName, Field>,
    schema: Option<PathBuf>,
    #[serde(skip)]
    validator: Option<jsonschema::Validator>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Field {
    blocks_delete: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Conflicts {
    Preserve,
    ServerWins,
    ClientWins,
    Reject,
}

impl Types {
    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    /// A misspelt type would have no records, which under `$not` allows everything.
    pub fn check_lookups(&self) -> Result<()> {
        for (name, Type { read, write, .. }) in &self.0 {
            for other in [read.looked_up(), write.looked_up()].concat() {
                ensure!(
                    self.0.contains_key(&other),
                    "a rule of {name:?} looks up the type {other:?}, which is not declared"
                );
            }
        }
        Ok(())
    }

    pub fn read_schemas(&mut self, directory: &Path) -> Result<()> {
        for declared in self.0.values_mut() {
            let Some(path) = declared.schema.as_ref().map(|path| directory.join(path)) else {
                continue;
            };
            let read = || {
                let schema = serde_json::from_str(&read_text(&path)?)?;
                jsonschema::validator_for(&schema).map_err(|error| anyhow!("{error}"))
            };
            declared.validator =
                Some(read().with_context(|| format!("the schema {}", path.display()))?);
        }
        Ok(())
    }

    pub fn apply(self, engine: Engine) -> Engine {
        let rules = self.0.iter().map(|(name, Type { read, write, .. })| {
            (name.clone(), TypeRules { read: read.clone(), write: write.clone() })
        });
        let indexes = self.0.iter().flat_map(|(name, declared)| {
            let index =
                |field| FieldIndex { record_type: Some(name.clone()), field, elements: false };
            declared.index.iter().cloned().map(index)
        });
        indexes
            .fold(engine.with_rules(rules.collect()), Engine::with_index)
            .with_host(Arc::new(self))
    }
}

impl Host for Types {
    fn policy(&self, contest: &FieldConflict) -> Policy {
        match self.0.get(&contest.key.record_type).and_then(|it| it.conflicts.get(contest.field)) {
            None | Some(Conflicts::Preserve) => Policy::Preserve,
            Some(Conflicts::ServerWins) => Policy::ServerWins,
            Some(Conflicts::ClientWins) => Policy::ClientWins,
            Some(Conflicts::Reject) => Policy::Reject,
        }
    }

    fn delete_wins(&self, record_type: &RecordType) -> bool {
        self.0.get(record_type).is_some_and(|declared| declared.delete_wins)
    }

    fn blocks_delete(&self, record_type: &RecordType, field: &FieldName) -> bool {
        let field = self.0.get(record_type).and_then(|declared| declared.fields.get(field));
        field.and_then(|field| field.blocks_delete).unwrap_or(true)
    }

    fn validate(&self, Proposal { key, before, after, .. }: &Proposal) -> Vec<Problem> {
        let Some((declared, after)) = self.0.get(&key.record_type).zip(*after) else {
            return Vec::new();
        };
        let problem = |code: &str, field, message| Problem { code: code.into(), field, message };
        let changed = declared.read_only_fields.iter().filter(|field| {
            before.and_then(|it| it.get(field.as_str())) != after.get(field.as_str())
        });
        let mut problems = Vec::from_iter(changed.map(|field| {
            problem("read_only", Some(field.clone()), "a device may not change it".into())
        }));
        if let Some(validator) = &declared.validator {
            let record = after.decode().unwrap_or_default();
            problems.extend(validator.iter_errors(&record).take(20).map(|error| {
                let field =
                    error.instance_path().iter().next().and_then(|it| it.to_string().parse().ok());
                problem("schema", field, error.masked().to_string())
            }));
        }
        problems
    }
}
