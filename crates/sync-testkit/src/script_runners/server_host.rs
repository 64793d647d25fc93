//! A host that a script configures.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use sync_core::{
    FieldConflict, Filter, Host, Limits, PageBudget, Policy, Problem, Proposal, RecordId,
    RecordType, SpaceId, Value,
};

use crate::script::{Result, Words, join, unknown};

#[derive(Clone, Default)]
pub(super) struct ScriptedHost {
    pub limits: Limits,
    pub page_budget: PageBudget,
    pub schema: u32,
    /// Conflict policies by `type.field`. `join` is a custom merge function of this host.
    policies: BTreeMap<String, String>,
    /// The types whose deletes win, and each `type.field` that does not block a delete.
    delete_exemptions: BTreeSet<String>,
    /// For each type, the field to report in a rejection and the filter that its records must match.
    required: BTreeMap<RecordType, (sync_core::FieldName, Filter)>,
    /// A field that older apps know by another name.
    renamed: Option<(sync_core::FieldName, sync_core::FieldName)>,
    names: Option<String>,
    named: Arc<Mutex<u64>>,
    /// The calls to the host since the last step, if the script enabled recording them.
    pub heard: Option<Arc<Mutex<Vec<String>>>>,
}

impl ScriptedHost {
    pub fn configure(&mut self, mut words: Words) -> Result<()> {
        match &*words.word()? {
            "policy" => _ = self.policies.insert(words.word()?, words.word()?),
            "delete-wins" => _ = self.delete_exemptions.insert(words.word()?),
            "require" => {
                let (record_type, field) = (words.parse()?, words.parse()?);
                self.required.insert(record_type, (field, words.json()?.unwrap_or_default()));
            }
            "names" => self.names = Some(words.word()?),
            "renames" => self.renamed = Some((words.parse()?, words.parse()?)),
            "listen" => self.heard = Some(Arc::default()),
            "schema" => self.schema = words.parse()?,
            "limit" => {
                let limit = match &*words.word()? {
                    "mutation-bytes" => &mut self.limits.mutation_bytes,
                    "record-bytes" => &mut self.limits.record_bytes,
                    "fields" => &mut self.limits.fields,
                    "group" => &mut self.limits.group_mutations,
                    "page-records" => &mut self.page_budget.records,
                    "page-bytes" => &mut self.page_budget.bytes,
                    "page-work" => &mut self.page_budget.work_factor,
                    other => return Err(unknown(other)),
                };
                *limit = words.parse()?;
            }
            other => return Err(unknown(other)),
        }
        words.end()
    }

    pub fn hear(&self, line: String) {
        self.heard
            .iter()
            .for_each(|heard| heard.lock().expect("no holder panics").push(line.clone()));
    }

    pub fn take_events(&self) -> Vec<String> {
        self.heard
            .iter()
            .flat_map(|heard| std::mem::take(&mut *heard.lock().expect("no holder panics")))
            .collect()
    }
}

impl Host for ScriptedHost {
    fn policy(&self, contest: &FieldConflict) -> Policy {
        match self
            .policies
            .get(&format!("{}.{}", contest.key.record_type, contest.field))
            .map(String::as_str)
        {
            Some("server_wins") => Policy::ServerWins,
            Some("client_wins") => Policy::ClientWins,
            Some("reject") => Policy::Reject,
            Some("join") => {
                let texts = [contest.current, contest.proposed]
                    .into_iter()
                    .flatten()
                    .filter_map(Value::as_text);
                Policy::Merged(Some(join(texts, "+").into()))
            }
            _ => Policy::Preserve,
        }
    }

    fn delete_wins(&self, record_type: &RecordType) -> bool {
        self.delete_exemptions.contains(record_type.as_str())
    }

    fn blocks_delete(&self, record_type: &RecordType, field: &sync_core::FieldName) -> bool {
        !self.delete_exemptions.contains(&format!("{record_type}.{field}"))
    }

    fn validate(&self, Proposal { key, before, after, user, .. }: &Proposal) -> Vec<Problem> {
        let [before_text, after_text] =
            [before, after].map(|it| it.map_or("nothing".into(), ToString::to_string));
        self.hear(format!(
            "the validator sees {user} make {key} of {before_text} into {after_text}"
        ));
        let broken = self
            .required
            .get(&key.record_type)
            .filter(|it| after.is_some_and(|after| !it.1.matches(&key.id, after)));
        let problem = |(field, _): &(sync_core::FieldName, _)| Problem {
            code: "out_of_range".into(),
            field: Some(field.clone()),
            message: "it breaks the host's rule".into(),
        };
        broken.map(problem).into_iter().collect()
    }

    fn upgrade(&self, _: u32, change: &mut sync_core::Change) {
        if let Some((old, new)) = &self.renamed
            && let Some(operation) = change.operations.remove(old)
        {
            change.operations.insert(new.clone(), operation);
        }
    }

    fn name(&self, _: &SpaceId, _: &RecordType) -> Option<RecordId> {
        let mut named = self.named.lock().expect("no holder panics");
        *named += 1;
        RecordId::new(format!("{}{named}", self.names.as_ref()?)).ok()
    }
}
