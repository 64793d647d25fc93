//! The simulated server, which calls the engine as the HTTP router and an operator would.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::json;
use sync_core::store::Store;
use sync_core::{
    Caller, Change, Engine, EngineError, Environment, Failure, FailureCode, Fields, Kind,
    PageBudget, Pull, PullReply, RecordKey, Scope, Sequence, SpaceId, StreamId, Tail, UserId,
    ViewReply, Write,
};
use sync_device::{Reply, Request};

use super::app::{self, IDS, PROJECTS, Policies, SPACES};
use super::device::Token;
use super::fault_injection::{FailingStore, FaultInjector};
use super::model::Model;
use super::{Result, Run};

pub struct Server<S> {
    pub engine: Engine<FailingStore<Arc<S>>>,
    pub injector: FaultInjector,
    tails: BTreeMap<SpaceId, Tail>,
    backup: Option<Backup>,
}

/// An export, and the last sequence of each space's log.
type Backup = (Vec<String>, Vec<(SpaceId, Sequence)>);

impl<S: Store> Server<S> {
    pub fn start(store: Arc<S>, has_rules: bool, random: &mut Rng) -> Result<Self> {
        let (injector, records) = (FaultInjector::new(), [1, 2, 4, 12][random.usize(..4)]);
        let engine =
            Engine::new(FailingStore(store, injector.clone()), Environment::seeded(random.u64(..)))
                .with_page_budget(PageBudget { records, ..PageBudget::default() })
                .with_host(Arc::new(Policies))
                .with_rules(if has_rules { app::rules()? } else { BTreeMap::new() });
        Ok(Self { engine, injector, tails: BTreeMap::new(), backup: None })
    }

    pub fn restart(&mut self, has_rules: bool, random: &mut Rng) -> Result {
        let store = self.engine.store().0.clone();
        *self = Self { backup: self.backup.take(), ..Self::start(store, has_rules, random)? };
        Ok(())
    }

    /// Restores the backup, or creates one if there is none. Returns whether it restored.
    pub async fn back_up_or_restore(
        &mut self,
        empty_store: &impl AsyncFn() -> Result<S>,
        random: &mut Rng,
        model: &mut Model,
    ) -> Result<bool> {
        let Some((lines, ends)) = self.backup.take() else {
            let (mut lines, spaces) = (Vec::new(), SPACES.iter().flat_map(SpaceId::new));
            let keep = |line: &str| {
                lines.push(line.into());
                Ok(())
            };
            self.engine.export(keep).await?;
            self.backup = Some((lines, spaces.map(|it| (it.clone(), model.end(&it))).collect()));
            return Ok(false);
        };
        *self = Self::start(empty_store().await?.into(), model.has_rules, random)?;
        self.engine.import(|| Ok(lines.iter().cloned().map(Ok))).await?;
        ends.iter().for_each(|(space, end)| model.go_back(space, *end));
        Ok(true)
    }

    /// Changes a membership or a field through a host write.
    pub async fn write(
        &self,
        space: &SpaceId,
        membership: bool,
        value: u64,
        random: &mut Rng,
    ) -> Result {
        let (user, project) = (["ana", "ben"][random.usize(..2)], PROJECTS[random.usize(..2)]);
        let member = RecordKey::new("member", format!("{user}-{project}"))?;
        let (kind, key, fields) = match (membership, random.u8(..3)) {
            (true, 0) => (Kind::Delete, member, json!({})),
            (true, _) => (Kind::Upsert, member, json!({"user": user, "project": project})),
            (false, id) => {
                (Kind::Upsert, RecordKey::new("t", IDS[usize::from(id)])?, json!({"a": value}))
            }
        };
        let change = Change::setting(kind, key, Fields::encode(&fields)?.to_map());
        self.engine.write(space, &"host".parse()?, vec![change]).await?;
        Ok(())
    }

    pub async fn answer(
        &mut self,
        request: &Request,
        token: Token,
    ) -> Result<std::result::Result<Reply, Failure>> {
        let caller = |user: &Option<UserId>, device: &sync_core::DeviceId| {
            let stream =
                StreamId { user: user.clone().ok_or("it names no user")?, device: device.clone() };
            let write = if token == Token::ReadOnly { Scope::nothing() } else { Scope::Everything };
            Result::Ok(Caller { write, ..Caller::unrestricted(stream) })
        };
        let now = self.engine.environment().now();
        let reply = match request {
            _ if token == Token::Expired => {
                return Ok(Err(Failure::new(FailureCode::SignInNeeded, "the token has expired")));
            }
            Request::Push(push) => {
                let reply = self.engine.push(&caller(&push.user, &push.device)?, push).await;
                reply.map(|it| Reply::Push(it, now))
            }
            Request::Pull(pull) => self
                .pull(&caller(&pull.user, &pull.device)?, pull)
                .await
                .map(|it| Reply::Pull(it, now)),
        };
        let indexed = self.engine.build_indexes().await;
        for error in [reply.as_ref().err(), indexed.as_ref().err()].into_iter().flatten() {
            let expected = [FailureCode::Busy, FailureCode::HistoryDiverged];
            ensure!(expected.contains(&Failure::from(error).code), "the server failed: {error}");
        }
        Ok(reply.map_err(|error| Failure::from(&error)))
    }

    async fn pull(
        &mut self,
        caller: &Caller,
        pull: &Pull,
    ) -> std::result::Result<PullReply, EngineError> {
        if pull.wait_ms == 0 {
            return self.engine.pull(caller, pull).await;
        }
        let tail = self.engine.tail(&pull.space, self.tails.get(&pull.space)).await?;
        let reply = self.engine.follow(&tail, caller, pull).await;
        self.tails.insert(pull.space.clone(), tail);
        reply
    }

    /// Passes the commits caused by `writes` to the model. Returns whether there were any.
    pub async fn read_log(
        &self,
        space: &SpaceId,
        writes: &[Write],
        model: &mut Model,
        run: &mut Run,
    ) -> Result<bool> {
        let start = model.end(space);
        while let commits = self.engine.log(space, model.end(space)).await?
            && !commits.is_empty()
        {
            for commit in commits {
                let mut sent = writes.iter().flat_map(|write| &write.mutations);
                let sent =
                    sent.find(|it| it.id == commit.author.mutation).map(|it| it.change.clone());
                if let Some((sent, name)) = sent.as_ref().zip(commit.receipt.name.as_ref()) {
                    model.record_name(sent.key.id.as_str(), name.as_str());
                }
                let (receipt, after) = (&commit.receipt, &commit.after);
                let candidates = json!(Vec::from_iter(after.candidates.iter().map(|it| &it.value)));
                run.note(
                    format_args!("commit: {}", receipt.status),
                    format_args!(
                        "{space}#{} {} v{} {} {candidates}",
                        receipt.sequence,
                        commit.key,
                        after.version,
                        json!(after.fields)
                    ),
                );
                if sent.as_ref().is_some_and(|sent| matches!(sent.kind, Kind::Withdraw(_))) {
                    run.count("commit: withdrawal");
                }
                model.add(space, commit, sent)?;
            }
        }
        Ok(model.end(space) > start)
    }
}

/// Checks that every record in a page matches a state in the log and is currently readable by the user.
pub fn check_pages(pull: &Pull, reply: &PullReply, model: &Model) -> Result {
    let user = pull.user.as_ref().map_or("", UserId::as_str);
    for view in &reply.views {
        let ViewReply::Page(page) = view else { continue };
        for record in &page.records {
            let (key, fields) = (record.key(), record.fields.decode()?);
            ensure!(
                model.may_read(&pull.space, user, &key, &fields),
                "{user} is sent {key}: {fields}"
            );
            let logged = model.fields_at(&pull.space, &key, record.version);
            ensure!(fields == logged, "{key} is sent as {fields}, and was {logged}");
        }
    }
    Ok(())
}
