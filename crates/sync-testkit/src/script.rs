//! The script grammar that all runners share. `fixtures/README.md` describes it.

use std::collections::VecDeque;
use std::str::FromStr;

use sync_core::store::Source;
use sync_core::{
    Change, FieldName, Fields, Kind, Mutation, MutationId, Operation, RecordKey, Resolution,
    Sequence, Version,
};

pub(crate) type Result<T> = std::result::Result<T, Source>;

/// A line, with the indented lines that continue it.
pub(crate) struct Step {
    pub line: usize,
    pub text: String,
}

pub(crate) fn steps(script: &str) -> Vec<Step> {
    let mut steps = Vec::<Step>::new();
    for (index, line) in script.lines().enumerate() {
        match steps.last_mut().filter(|_| line.starts_with(' ')) {
            Some(step) => step.text += &format!("{line}\n"),
            None => steps.push(Step { line: index + 1, text: format!("{line}\n") }),
        }
    }
    steps
}

impl Step {
    /// Returns the words for each execution of the step: none for a comment, and N copies for `repeat N`.
    pub fn runs(&self) -> Result<Vec<Words>> {
        let text = self.text.trim();
        if text.is_empty() || text.starts_with('#') {
            return Ok(Vec::new());
        }
        let Some((times, step)) =
            text.strip_prefix("repeat ").and_then(|rest| rest.split_once(' '))
        else {
            return Ok(vec![Words::split(text)]);
        };
        Ok((1..=times.parse::<u32>()?)
            .map(|time| Words::split(&step.replace("{i}", &time.to_string())))
            .collect())
    }
}

/// The unparsed words of a step.
#[derive(Clone, Default)]
pub(crate) struct Words(VecDeque<String>);

impl Words {
    /// Splits at spaces, except within JSON strings, arrays and objects.
    fn split(text: &str) -> Self {
        let (mut depth, mut quoted, mut escaped) = (0, false, false);
        let words = text.split(|c: char| {
            match c {
                _ if escaped => escaped = false,
                '\\' => escaped = true,
                '"' => quoted = !quoted,
                '[' | '{' if !quoted => depth += 1,
                ']' | '}' if !quoted => depth -= 1,
                _ => {}
            }
            c.is_whitespace() && !quoted && depth == 0
        });
        Self(words.filter(|word| !word.is_empty()).map(String::from).collect())
    }

    pub fn peek(&self) -> Option<&str> {
        self.0.front().map(String::as_str)
    }

    pub fn word(&mut self) -> Result<String> {
        self.0.pop_front().ok_or_else(|| "a word is missing".into())
    }

    pub fn parse<T: FromStr<Err: Into<Source>>>(&mut self) -> Result<T> {
        unquote(&self.word()?)?.parse().map_err(Into::into)
    }

    /// The next word as JSON, if there is one.
    pub fn json<T: FromStr<Err: Into<Source>>>(&mut self) -> Result<Option<T>> {
        self.0.pop_front().map(|word| word.parse().map_err(Into::into)).transpose()
    }

    /// Removes and parses the option `name:value`, at any position.
    pub fn option<T: FromStr<Err: Into<Source>>>(&mut self, name: &str) -> Result<Option<T>> {
        let prefix = format!("{name}:");
        let word = self
            .0
            .iter()
            .position(|word| word.starts_with(&prefix))
            .and_then(|index| self.0.remove(index));
        word.map(|word| word[prefix.len()..].parse().map_err(Into::into)).transpose()
    }

    /// Removes the word `name`, at any position. Returns whether it was present.
    pub fn flag(&mut self, name: &str) -> bool {
        self.0.iter().position(|word| word == name).and_then(|index| self.0.remove(index)).is_some()
    }

    /// Splits the words at each `separator`.
    pub fn parts(self, separator: &str) -> Vec<Self> {
        Vec::from(self.0)
            .split(|word| word == separator)
            .map(|part| Self(part.to_vec().into()))
            .collect()
    }

    /// Fails if any word remains unparsed.
    pub fn end(&self) -> Result<()> {
        self.peek().map_or(Ok(()), |word| Err(unknown(word)))
    }

    pub fn key(&mut self) -> Result<RecordKey> {
        let word = self.word()?;
        let (record_type, id) = word.split_once('/').ok_or("a record is written as type/id")?;
        Ok(RecordKey::new(record_type, unquote(id)?)?)
    }

    /// Parses the remaining words into `change`, as `field=json`, `field+=n` or `-field`.
    pub fn operations(&mut self, change: &mut Change) -> Result<()> {
        while let Some(word) = self.0.pop_front() {
            let (field, operation) = match word.split_once('=') {
                Some((field, value)) => match field.strip_suffix('+') {
                    Some(field) => (field, Operation::Increment(value.parse()?)),
                    None => (field, Operation::Set(value.parse()?)),
                },
                None => (word.strip_prefix('-').ok_or_else(|| unknown(&word))?, Operation::Unset),
            };
            change.add(FieldName::new(unquote(field)?)?, operation)?;
        }
        Ok(())
    }

    /// Parses mutations joined by `&`. Those without `id:` are numbered from `count`.
    pub fn group(self, count: &mut u64) -> Result<Vec<Mutation>> {
        self.parts("&").into_iter().map(|words| words.mutation(count)).collect()
    }

    fn mutation(mut self, count: &mut u64) -> Result<Mutation> {
        let kind = match &*self.word()? {
            "create" => Kind::Create,
            "update" => Kind::Update,
            "upsert" => Kind::Upsert,
            "delete" => Kind::Delete,
            verb @ ("resolve" | "withdraw") => {
                let closes = self.option::<String>("closes")?.unwrap_or_default();
                let closes = closes
                    .split_terminator(',')
                    .map(str::parse)
                    .collect::<std::result::Result<_, _>>()?;
                let on_held_back = self
                    .option::<String>("on-held-back")?
                    .map(|word| serde_json::from_value(word.into()));
                let on_held_back = on_held_back.transpose()?.unwrap_or_default();
                match verb {
                    "withdraw" => Kind::Withdraw(closes),
                    _ => Kind::Resolve(Resolution {
                        closes,
                        chosen: self.option("pick")?,
                        on_held_back,
                    }),
                }
            }
            other => return Err(unknown(other)),
        };
        let id = self.option("id")?.unwrap_or_else(|| next_id(count));
        let mut mutation = Mutation::new(id, Change::new(kind, self.key()?));
        mutation.base = Version(self.option("base")?.unwrap_or(0));
        mutation.synced = Sequence(self.option("synced")?.unwrap_or(0));
        mutation.order = sync_core::Order(self.option("order")?.unwrap_or(0));
        mutation.expected_version = self.option("expect")?.map(Version);
        if let Some(fields) = self.option::<Fields>("expect-fields")? {
            mutation.change.expected_fields = fields.to_map();
        }
        for (name, fields) in
            [("unseen", &mut mutation.unseen_fields), ("unchanged", &mut mutation.unchanged_fields)]
        {
            for field in self.option::<String>(name)?.unwrap_or_default().split_terminator(',') {
                fields.insert(field.parse()?);
            }
        }
        mutation.schema = self.option("schema")?.unwrap_or(1);
        mutation.atomic = self.option("atomic")?.unwrap_or(true);
        if let Some(word) = self.option::<String>("on-conflict")? {
            mutation.on_conflict = serde_json::from_value(word.into())?;
        }
        self.operations(&mut mutation.change).map(|()| mutation)
    }
}

pub(crate) fn next_id(count: &mut u64) -> MutationId {
    *count += 1;
    MutationId::new(format!("m{count}")).expect("it is short")
}

pub(crate) fn unknown(word: &str) -> Source {
    format!("{word:?} means nothing here").into()
}

fn unquote(word: &str) -> Result<String> {
    Ok(if word.starts_with('"') { serde_json::from_str(word)? } else { word.into() })
}

/// Formats a change in script syntax.
pub(crate) fn format_change(change: &Change) -> String {
    let operations =
        change.operations.iter().map(|(field, it)| format!(" {}", format_operation(field, it)));
    format!("{} {}{}", change.kind.as_str(), change.key, String::from_iter(operations))
}

pub(crate) fn format_operation(field: &FieldName, operation: &Operation) -> String {
    match operation {
        Operation::Set(value) => format!("{field}={value}"),
        Operation::Unset => format!("-{field}"),
        Operation::Increment(by) => format!("{field}+={by}"),
    }
}

/// Joins `items` with `separator`.
pub(crate) fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}
