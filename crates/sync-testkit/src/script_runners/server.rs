//! Runs ledger and view scripts, in which devices send exactly the requests that the script specifies.

use std::collections::BTreeMap;
use std::sync::Arc;

use sync_core::store::{Access, Store, Transaction};
use sync_core::{
    Caller, Cursor, Engine, EngineError, Environment, FieldIndex, Follow, Mark, Position, Pull,
    Push, RecordType, Scope, Sequence, SpaceId, StreamId, Tag, View, ViewReply, Write, WriteResult,
};

use super::server_host::ScriptedHost;
use super::{ScriptRunner, server_output as tell};
use crate::script::{Result, Words, format_change, join, unknown};

pub(crate) struct ServerRunner<S> {
    store: S,
    environment: Environment,
    host: ScriptedHost,
    actors: BTreeMap<(SpaceId, StreamId), Actor>,
    /// The cursors that the script has saved, by name.
    cursors: BTreeMap<String, Cursor>,
}

struct Actor {
    caller: Caller,
    /// The last position that this actor has seen in a receipt.
    position: Position,
    ids: u64,
    mark: Mark,
    last_push: Option<Push>,
    views: BTreeMap<String, Follow>,
}

/// Converts a request-level rejection to a transcript line. A store error fails the fixture instead.
fn told(result: std::result::Result<Vec<String>, EngineError>) -> Result<Vec<String>> {
    match result {
        Err(EngineError::Store(error)) => Err(error.into()),
        told => Ok(told.unwrap_or_else(|error| vec![format!("error: {error}")])),
    }
}

impl<S: Store + Clone> ScriptRunner for ServerRunner<S> {
    async fn step(&mut self, mut words: Words) -> Result<Vec<String>> {
        let speaker = words.word()?;
        let speaker =
            speaker.strip_suffix(':').ok_or("a step begins with who takes it, as in `ana:`")?;
        let (who, space) = speaker.split_once('@').unwrap_or((speaker, "main"));
        let space = SpaceId::new(space)?;
        let lines = match who {
            "host" if words.peek() != Some("write") => {
                self.host.configure(words).map(|()| Vec::new())
            }
            "host" | "server" => self.server(&space, words).await,
            _ => self.device(space, who, words).await,
        }?;
        Ok([self.host.take_events(), lines].concat())
    }
}

impl<S: Store + Clone> ServerRunner<S> {
    pub fn new(store: S) -> Self {
        let (host, actors, cursors) = Default::default();
        Self { store, environment: Environment::seeded(1), host, actors, cursors }
    }

    /// Creates a new engine for each step, so that no state persists outside the store.
    fn engine(&self) -> Engine<S> {
        let host = Arc::new(self.host.clone());
        let engine = Engine::new(self.store.clone(), self.environment.clone())
            .with_limits(host.limits.clone())
            .with_page_budget(host.page_budget)
            .with_schema(host.schema)
            .with_host(host.clone());
        engine.observe(move |space, sequence| {
            host.hear(format!("the observer hears that {space} is at #{sequence}"))
        });
        engine
    }

    async fn server(&mut self, space: &SpaceId, mut words: Words) -> Result<Vec<String>> {
        let engine = self.engine();
        let lines = match &*words.word()? {
            "write" => {
                let changes =
                    words.group(&mut 0)?.into_iter().map(|mutation| mutation.change).collect();
                let receipts = engine.write(space, &"admin".parse()?, changes).await;
                return told(receipts.map(|receipts| receipts.iter().map(tell::receipt).collect()));
            }
            "show" => {
                let state =
                    engine.get(space, &words.key()?).await?.map(|it| it.state).unwrap_or_default();
                [tell::fields(&state)]
                    .into_iter()
                    .chain(state.candidates.iter().map(tell::candidate))
                    .collect()
            }
            "count-candidates" => {
                vec![
                    engine
                        .get(space, &words.key()?)
                        .await?
                        .map_or(0, |it| it.state.candidates.len())
                        .to_string(),
                ]
            }
            "stamp" => {
                let record =
                    engine.get(space, &words.key()?).await?.ok_or("there is no such record")?;
                let stamp = record.stamp(&words.word()?);
                vec![stamp.map_or("never set".into(), |it| {
                    format!("v{} by {}", it.version, tell::author(&it.author))
                })]
            }
            "closed" => {
                let closed = engine.closed_conflicts(space, &words.key()?).await?;
                let lines = closed.iter().flat_map(|it| {
                    let chosen = it.chosen.map_or(String::new(), |id| format!(", choosing [{id}]"));
                    let line =
                        format!("closed at v{} by {}{chosen}", it.version, it.closed_by.user);
                    [line].into_iter().chain(it.candidates.iter().map(tell::candidate))
                });
                lines.collect()
            }
            "log" => {
                let commits =
                    engine.log(space, Sequence(words.option("after")?.unwrap_or(0))).await;
                told(commits.map(|commits| commits.iter().map(tell::commit).collect()))?
            }
            "prune" => {
                let from = Sequence(words.option("below")?.unwrap_or(u64::MAX));
                vec![format!("pruned up to #{}", engine.prune(space, from).await?)]
            }
            "index" => {
                let record_type =
                    Some(words.word()?).filter(|it| it != "*").map(RecordType::new).transpose()?;
                let index = FieldIndex {
                    record_type,
                    field: words.parse()?,
                    elements: words.flag("elements"),
                };
                let steps = words.option("steps")?.unwrap_or(usize::MAX);
                for _ in 0..steps {
                    if engine.build_index_step(space, &index).await? {
                        break;
                    }
                }
                vec![
                    if engine.head(space).await?.is_ready(&index) { "ready" } else { "not ready" }
                        .into(),
                ]
            }
            "verify" => engine
                .verify(space)
                .await?
                .iter()
                .map(ToString::to_string)
                .chain(["checked".into()])
                .collect(),
            "rotate" => vec![format!("epoch {}", engine.rotate_epoch(space).await?)],
            "spaces" => {
                vec![join(self.store.spaces().await?.iter().map(|it| format!("{it:?}")), " ")]
            }
            "streams" => {
                let streams = self.store.begin(space, Access::Read).await?.streams().await?;
                let tell = |(id, state): &(StreamId, sync_core::store::StreamState)| {
                    format!(
                        "{}/{} is at @{}, pruned to @{}",
                        id.user, id.device, state.position, state.pruned
                    )
                };
                streams.iter().map(tell).collect()
            }
            other => return Err(unknown(other)),
        };
        words.end().map(|()| lines)
    }

    async fn device(&mut self, space: SpaceId, who: &str, mut words: Words) -> Result<Vec<String>> {
        let engine = self.engine();
        let (user, device) = who.split_once('/').unwrap_or((who, "phone"));
        let stream = StreamId { user: user.parse()?, device: device.parse()? };
        let actor = self.actors.entry((space.clone(), stream.clone())).or_insert_with(|| {
            let (position, ids, mark, last_push, views) = Default::default();
            Actor { caller: Caller::unrestricted(stream), position, ids, mark, last_push, views }
        });
        match words.peek() {
            Some("may") => actor.permit(words).map(|()| Vec::new()),
            Some("knows") => {
                // Sets a mark for a commit that is not in this history, as a device would have
                // after a restore.
                words.word()?;
                actor.mark = Mark { sequence: Sequence(words.parse()?), tag: Tag(words.parse()?) };
                Ok(Vec::new())
            }
            Some("view") => {
                let (_, name, record_type) = (words.word()?, words.word()?, words.word()?);
                let record_type =
                    Some(record_type).filter(|it| it != "*").map(RecordType::new).transpose()?;
                actor.views.entry(name).or_default().view =
                    View { record_type, filter: words.json()?.unwrap_or_default() };
                Ok(Vec::new())
            }
            Some("pull") => actor.pull(&engine, space, words, &mut self.cursors).await,
            Some("ask-about") => actor.ask_about_conflict(&engine, space, words).await,
            Some("resend") => {
                let push = actor.last_push.clone().ok_or("nothing was sent")?;
                actor.push(&engine, push).await
            }
            _ => {
                let push = actor.parse_push(space, words)?;
                actor.push(&engine, push).await
            }
        }
    }
}

impl Actor {
    fn permit(&mut self, mut words: Words) -> Result<()> {
        let (_, verb) = (words.word()?, words.word()?);
        let mut types = BTreeMap::new();
        while words.peek().is_some() {
            types.insert(words.parse()?, words.json()?.unwrap_or_default());
        }
        match &*verb {
            "read" => self.caller.read = Scope::Types(types),
            "write" => self.caller.write = Scope::Types(types),
            other => return Err(unknown(other)),
        }
        Ok(())
    }

    fn parse_push(&mut self, space: SpaceId, mut words: Words) -> Result<Push> {
        let own_from = Position(words.option("own-from")?.unwrap_or(0));
        let (mut writes, mut next) = (Vec::new(), self.position.next());
        for mut words in words.parts(";") {
            let position = words.option("at")?.map_or(next, Position);
            let mutations = words.group(&mut self.ids)?;
            next = position.plus(mutations.len());
            writes.push(Write { position, mutations });
        }
        Ok(Push {
            space,
            device: self.caller.stream.device.clone(),
            user: None,
            marks: vec![self.mark],
            schema: 1,
            own_from,
            writes,
        })
    }

    async fn push(&mut self, engine: &Engine<impl Store>, push: Push) -> Result<Vec<String>> {
        // Round-trip the push through JSON, as on the wire.
        let reply =
            engine.push(&self.caller, &serde_json::from_str(&serde_json::to_string(&push)?)?).await;
        self.last_push = Some(push);
        told(reply.map(|reply| {
            self.mark = reply.mark;
            let receipts = reply
                .answers
                .iter()
                .flat_map(|it| if let WriteResult::Decided(it) = it { &it[..] } else { &[] });
            self.position =
                receipts.map(|receipt| receipt.position).fold(self.position, Position::max);
            reply.answers.iter().flat_map(tell::answer).collect()
        }))
    }

    async fn ask_about_conflict(
        &self,
        engine: &Engine<impl Store>,
        space: SpaceId,
        mut words: Words,
    ) -> Result<Vec<String>> {
        let (_, key) = (words.word()?, words.key()?);
        let pull = Pull {
            own_conflicts: vec![key],
            ..Pull::new(space, self.caller.stream.device.clone(), Vec::new())
        };
        Ok(match engine.pull(&self.caller, &pull).await?.own_conflicts.pop() {
            None => vec!["open".into()],
            Some(conflict) if conflict.withdrawals.is_empty() => vec!["settled".into()],
            Some(conflict) => Vec::from_iter(conflict.withdrawals.iter().map(|change| {
                format!(
                    "{} closes:{}",
                    format_change(change),
                    join(change.kind.get_closed_ids(), ",")
                )
            })),
        })
    }

    async fn pull(
        &mut self,
        engine: &Engine<impl Store>,
        space: SpaceId,
        mut words: Words,
        cursors: &mut BTreeMap<String, Cursor>,
    ) -> Result<Vec<String>> {
        let (max_records, to_the_end) = (words.option("max")?, words.flag("to-the-end"));
        let (save, from) = (words.option::<String>("save")?, words.option::<String>("from")?);
        let (_, name) = (words.word()?, words.word()?);
        words.end()?;
        let follow = self.views.entry(name).or_default();
        if let Some(from) = from {
            follow.cursor = Some(cursors.get(&from).cloned().unwrap_or(Cursor(from)));
        }
        let mut lines = Vec::new();
        loop {
            let (space, device, views) =
                (space.clone(), self.caller.stream.device.clone(), vec![follow.clone()]);
            let pull =
                Pull { marks: vec![self.mark], max_records, ..Pull::new(space, device, views) };
            let reply = engine.pull(&self.caller, &pull).await?;
            let view: ViewReply = serde_json::from_str(&serde_json::to_string(&reply.views[0])?)?;
            lines.extend(tell::view(&view));
            let page = if let ViewReply::Page(page) = view { Some(page) } else { None };
            (self.mark, follow.cursor) =
                (reply.mark, page.as_ref().map(|page| page.cursor.clone()));
            cursors.extend(save.clone().zip(follow.cursor.clone()));
            if !(to_the_end && page.is_some_and(|page| page.more)) {
                return Ok(lines);
            }
        }
    }
}
