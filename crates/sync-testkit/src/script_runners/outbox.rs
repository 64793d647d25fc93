//! Runs outbox scripts. The script acts as the app, the transport and the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use sync_core::{
    Change, FieldMap, Kind, Position, Reason, Receipt, RecordId, Refusal, SpaceId, Status, Version,
    Write,
};
use sync_outbox::{
    Assertion, AttemptId, Batch, BatchLimit, Cause, Effects, Entry, EntryState, EventKind, Moment,
    Outbox, OutboxError, OutboxStore, Report, Settings, Twice, WriteId,
};

use super::ScriptRunner;
use crate::script::{Result, Words, format_change, join, next_id, unknown};

pub(crate) struct OutboxRunner<S> {
    /// Only the store persists between steps, as across a restart.
    store: Option<S>,
    settings: Settings,
    ids: u64,
    /// The last attempt of each write.
    sent: BTreeMap<WriteId, (AttemptId, Write)>,
}

fn write_id(words: &mut Words) -> Result<WriteId> {
    Ok(words.word()?.trim_start_matches('w').parse()?)
}

fn format_entry(entry: &Entry) -> String {
    let standing = match &entry.standing {
        EntryState::Waiting => {
            entry.position.map_or("waiting".into(), |position| format!("out at @{position}"))
        }
        EntryState::HeldBack => "held back".into(),
        EntryState::Undelivered(why) => {
            let notes =
                [(why.may_have_landed, ", may have landed"), (why.superseded, ", superseded")];
            format!(
                "undelivered as {}{}",
                why.cause.code(),
                String::from_iter(notes.map(|(is, note)| if is { note } else { "" }))
            )
        }
    };
    let attempts = (entry.attempts > 0)
        .then(|| format!("{} sent, {} unanswered", entry.attempts, entry.unanswered));
    let error = entry.last_error.as_ref().map(|error| format!("last error {error:?}"));
    let content = join(entry.mutations.iter().map(|it| format_change(&it.change)), " & ");
    let state = join([standing].into_iter().chain(attempts).chain(error), ", ");
    format!("w{} ({state}) {content}", entry.write).trim_end().into()
}

fn format_events(effects: &Effects) -> impl Iterator<Item = String> {
    effects.events.iter().map(|event| match event.kind {
        EventKind::Undelivered(cause) => format!("event: w{} undelivered as {cause}", event.write),
        EventKind::Requeued(new) => format!("event: w{} requeued as w{new}", event.write),
        kind => format!("event: w{} {kind:?}", event.write).to_lowercase(),
    })
}

impl<S: OutboxStore> OutboxRunner<S> {
    pub fn new(store: S) -> Self {
        Self { store: Some(store), settings: Settings::default(), ids: 0, sent: BTreeMap::new() }
    }

    fn handed_out(&mut self, (batch, effects): (Option<Batch>, Effects)) -> (Vec<String>, Effects) {
        let Some(Batch { own_from, writes, tickets, .. }) = batch else {
            return (vec!["nothing".into()], effects);
        };
        let mut lines = Vec::from_iter((own_from.0 > 0).then(|| format!("own from @{own_from}")));
        for (ticket, write) in tickets.into_iter().zip(writes) {
            let mutations = write.mutations.iter().map(|it| {
                let base = if it.base.0 > 0 { format!(" base:{}", it.base) } else { String::new() };
                let unseen = if it.unseen_fields.is_empty() {
                    String::new()
                } else {
                    format!(" unseen:{}", join(&it.unseen_fields, ","))
                };
                format!("{} {}{base}{unseen}", it.id, format_change(&it.change))
            });
            lines.push(format!("w{} @{} {}", ticket.write, write.position, join(mutations, " & ")));
            self.sent.insert(ticket.write, (ticket, write));
        }
        (lines, effects)
    }

    fn parse_report(&self, mut words: Words) -> Result<(AttemptId, Report)> {
        let (mut ticket, write) =
            self.sent.get(&write_id(&mut words)?).cloned().ok_or("it was never sent")?;
        ticket.attempt = words.option("attempt")?.unwrap_or(ticket.attempt);
        let position = words.option("took")?.map_or(write.position, Position);
        let report = match &*words.word()? {
            "acknowledged" => {
                let mut receipts = Vec::new();
                for (index, mutation) in write.mutations.into_iter().enumerate() {
                    let named =
                        mutation.change.kind == Kind::Create && mutation.change.key.id.is_handle();
                    let (sequence, version, decisions, refusal) = Default::default();
                    let (name, status) =
                        (if named { words.option("name")? } else { None }, Status::Applied);
                    let position = position.plus(index);
                    receipts.push(Receipt {
                        mutation: mutation.id,
                        position,
                        sequence,
                        status,
                        version,
                        name,
                        decisions,
                        refusal,
                    });
                }
                Report::Acknowledged { receipts }
            }
            "refused" => {
                let refusal = Refusal::new(words.parse::<Reason>()?, None, "refused");
                Report::Refused { refusal, position: Some(position) }
            }
            "rebase" => {
                let base = Version(words.option("base")?.ok_or("a rebase needs its base")?);
                let mut change = Change::new(Kind::Update, write.mutations[0].change.key.clone());
                words.operations(&mut change)?;
                Report::Rebase {
                    base,
                    operations: change.operations,
                    on_conflict: write.mutations[0].on_conflict,
                    unseen_fields: write.mutations[0].unseen_fields.clone(),
                }
            }
            "unanswered" => Report::Unanswered { error: words.parse()? },
            "answered" => Report::Answered { error: words.parse()? },
            "not-tried" => Report::NotTried,
            "gap" => Report::ResumeAfter(Position(words.parse()?)),
            "identity-reused" => Report::Abandon { cause: Cause::IdentityReused, answered: true },
            "abandon" => Report::Abandon {
                answered: words.flag("answered"),
                cause: Cause::Abandoned("given up".into()),
            },
            "pruned" => Report::SettledUnknown {
                position: Position(words.parse()?),
                order: Default::default(),
            },
            other => return Err(unknown(other)),
        };
        words.end().map(|()| (ticket, report))
    }

    fn configure(&mut self, words: &mut Words) -> Result<()> {
        let Settings { limits, max_writes, max_assertions, max_displaced, references } =
            &mut self.settings;
        match &*words.word()? {
            "writes" => *max_writes = words.parse()?,
            "assertions" => *max_assertions = words.parse()?,
            "displaced" => *max_displaced = words.parse()?,
            "mutation-bytes" => limits.mutation_bytes = words.parse()?,
            "reference" => _ = references.insert((words.parse()?, words.parse()?), words.parse()?),
            other => return Err(unknown(other)),
        }
        Ok(())
    }

    fn act(&mut self, outbox: &mut Outbox<S>, words: &mut Words) -> Result<(Vec<String>, Effects)> {
        let space = &words.option("in")?.unwrap_or(SpaceId::new("main")?);
        let now = Moment::default();
        let queued =
            |(entry, effects): (Entry, Effects)| (vec![format!("w{}", entry.write)], effects);
        let silent = |effects| (Vec::new(), effects);
        Ok(match &*words.word()? {
            "set" => self.configure(words).map(|()| Default::default())?,
            "restart" => Default::default(),
            "queue" => {
                queued(outbox.queue(space, std::mem::take(words).group(&mut self.ids)?, now)?)
            }
            "assert" => {
                let (mut change, kind) = (Change::new(Kind::Upsert, words.key()?), words.parse()?);
                words.operations(&mut change)?;
                let mut fields = FieldMap::new();
                change
                    .operations
                    .iter()
                    .try_for_each(|(field, operation)| operation.apply(&mut fields, field))?;
                let assertion = Assertion { target: change.key, kind, fields };
                queued(outbox.assert(space, &assertion, next_id(&mut self.ids), |_| {}, now)?)
            }
            "head" => {
                let limit = BatchLimit::default();
                let (mutations, bytes) = (words.option("max")?, words.option("bytes")?);
                let limit = BatchLimit {
                    mutations: mutations.unwrap_or(limit.mutations),
                    bytes: bytes.unwrap_or(limit.bytes),
                };
                self.handed_out(outbox.head(space, limit)?)
            }
            "extend" => {
                let (last, _) = self.sent.get(&write_id(words)?).ok_or("it was never sent")?;
                self.handed_out(outbox.extend(space, *last, BatchLimit::default())?)
            }
            "take" => self.handed_out(outbox.take(write_id(words)?)?),
            "awaited" => (
                vec![outbox.awaited(space)?.map_or("nothing".into(), |it| format!("w{it}"))],
                Effects::default(),
            ),
            "report" => {
                let reports = std::mem::take(words)
                    .parts(";")
                    .into_iter()
                    .map(|words| self.parse_report(words));
                silent(outbox.report(space, reports.collect::<Result<_>>()?)?)
            }
            "abandon" => silent(outbox.abandon(write_id(words)?, "given up")?),
            "requeue" => {
                let twice = if words.flag("twice-is-acceptable") {
                    Twice::IsAcceptable
                } else {
                    Twice::Never
                };
                silent(
                    outbox
                        .requeue(write_id(words)?, twice, |it| it.id = next_id(&mut self.ids), now)?
                        .1,
                )
            }
            "dismiss" => silent(outbox.dismiss(write_id(words)?)?),
            "found" => silent(outbox.found(&words.parse()?, &words.parse()?)?),
            "forget-bases" => silent(outbox.forget_bases(space)?),
            "name-of" => {
                let name = outbox.name_of(&words.parse::<RecordId>()?)?;
                (vec![name.map_or("unknown".into(), |name| name.to_string())], Effects::default())
            }
            verb @ ("show" | "count") => {
                let (start, all) = (WriteId::default(), usize::MAX);
                let mut entries =
                    [outbox.held_back(start, all)?, outbox.undelivered(start, all)?].concat();
                for space in outbox.spaces()? {
                    entries.extend(outbox.waiting(&space, start, all)?);
                }
                entries.sort_by_key(|entry| entry.write);
                let counts = outbox.counts()?;
                let counts = format!(
                    "{} pending, {} undelivered, {} displaced",
                    counts.pending, counts.undelivered, counts.displaced
                );
                let entries = entries.iter().filter(|_| verb == "show").map(format_entry);
                (entries.chain([counts]).collect(), Effects::default())
            }
            other => return Err(unknown(other)),
        })
    }
}

impl<S: OutboxStore> ScriptRunner for OutboxRunner<S> {
    async fn step(&mut self, mut words: Words) -> Result<Vec<String>> {
        let mut store = self.store.take().ok_or("an earlier step failed")?;
        if words.flag("damage") {
            let write = write_id(&mut words)?;
            let mut bytes = store.entry(write)?.ok_or("there is no such write")?;
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            store.atomically(|store| store.set_entry(write, Some(&bytes)))?;
            self.store = Some(store);
            return words.end().map(|()| Vec::new());
        }
        let mut outbox = Outbox::new(store, Arc::new(self.settings.clone()));
        let result = self.act(&mut outbox, &mut words);
        self.store = Some(outbox.into_store());
        match result {
            Ok((lines, effects)) => {
                words.end().map(|()| lines.into_iter().chain(format_events(&effects)).collect())
            }
            Err(error) => match error.downcast_ref::<OutboxError>() {
                None | Some(OutboxError::Storage(_)) => Err(error),
                Some(refusal) => Ok(vec![format!("error: {refusal}")]),
            },
        }
    }
}
