//! The simulated network, which delivers requests and responses in any order and with any delay.

use std::time::Duration;

use fastrand::Rng;
use sync_core::store::Store;
use sync_core::{Failure, FailureCode, Gone, Page, SpaceId, ViewReply, WriteResult};
use sync_device::{Reply, Request, RequestId, TransportError};

use super::device::Token;
use super::events::RequestFault;
use super::server::check_pages;
use super::simulation::Simulation;
use super::{Result, Run};

/// An in-flight request or response.
#[derive(Clone)]
pub struct Message {
    /// The incarnation of the syncer that sent the request, or 0 for a duplicate.
    pub life: u64,
    id: RequestId,
    name: String,
    token: Token,
    request: Request,
    /// Whether the long poll of a pull has timed out.
    pub is_due: bool,
    answer: Option<std::result::Result<Reply, TransportError>>,
}

impl Message {
    fn space(&self) -> &SpaceId {
        match &self.request {
            Request::Push(push) => &push.space,
            Request::Pull(pull) => &pull.space,
        }
    }

    /// Whether this is a duplicate push that may still reach the server.
    pub fn is_repeated_push(&self) -> bool {
        self.life == 0 && self.answer.is_none() && matches!(self.request, Request::Push(_))
    }

    fn describe(&self) -> String {
        let what = match &self.request {
            Request::Push(push) => {
                format!("push {:?}", Vec::from_iter(push.writes.iter().map(|it| it.position.0)))
            }
            Request::Pull(_) => "pull".into(),
        };
        format!("{}'s {what} in {}", self.name, self.space())
    }
}

impl<S: Store> Simulation<'_, S> {
    /// Sends a device's pending requests. Returns whether the device had anything to store afterwards.
    pub fn send(&mut self, who: usize, pause: Duration) -> Result<bool> {
        let simulated_device = &mut self.simulated_devices[who];
        simulated_device.clock.advance(pause);
        while let Some((id, request)) = simulated_device.syncer.poll_request()? {
            let (life, name, token) =
                (simulated_device.life, simulated_device.name.clone(), simulated_device.token);
            self.messages.push(Message {
                life,
                id,
                name,
                token,
                request,
                is_due: false,
                answer: None,
            });
        }
        simulated_device.store(&self.spaces, &self.model)
    }

    /// Delivers a message to the server or its device. Returns whether it progressed, since a pull may wait.
    pub async fn carry(
        &mut self,
        index: usize,
        request_fault: Option<RequestFault>,
        random: &mut Rng,
    ) -> Result<bool> {
        let mut message = self.messages.remove(index);
        if self.messages[..index].iter().any(|it| it.name == message.name) {
            self.run.count("fault: overtaken");
        }
        if message.answer.is_some() {
            return self.deliver(message, random.u8(..3) > 0).map(|()| true);
        }
        if let Some(request_fault) = request_fault {
            self.run.note(request_fault, message.describe());
        }
        let lost = || Some(Err(TransportError::no_answer("it was lost")));
        message.answer = match request_fault {
            Some(RequestFault::RequestNotSent) => {
                Some(Err(TransportError::NotSent("there is no network".into())))
            }
            Some(RequestFault::RequestTooLarge) => {
                self.model.has_doubts |= matches!(message.request, Request::Push(_));
                Some(Err(Failure::new(FailureCode::TooLarge, "a proxy says so").into()))
            }
            Some(RequestFault::RequestLost) => lost(),
            Some(RequestFault::AnswerLost) => self.serve(&message, None).await.map(|_| lost())?,
            Some(RequestFault::StoreFails) => self.serve(&message, Some(random.i64(0..5))).await?,
            Some(RequestFault::RequestRepeated) => {
                // The duplicate arrives at any later time. A request has one response, so the
                // duplicate's is discarded.
                self.messages.push(Message { life: 0, ..message.clone() });
                self.serve(&message, None).await?
            }
            _ => self.serve(&message, None).await?,
        };
        let moved = message.answer.is_some();
        // Drop a waiting pull if no syncer awaits it any longer.
        if moved
            || self
                .simulated_devices
                .iter()
                .any(|it| it.life == message.life && it.syncer.awaits(message.id))
        {
            self.messages.insert(index, message);
        }
        Ok(moved)
    }

    async fn serve(
        &mut self,
        message: &Message,
        calls: Option<i64>,
    ) -> Result<Option<std::result::Result<Reply, TransportError>>> {
        self.server.injector.set(calls);
        let mut answer = self.server.answer(&message.request, message.token).await?;
        self.server.injector.set(None);
        if let (Request::Pull(pull), Ok(Reply::Pull(reply, _))) = (&message.request, &answer) {
            check_pages(pull, reply, &self.model)?;
            if pull.wait_ms > 0 && !reply.is_news(pull) && !message.is_due {
                return Ok(None);
            } else if pull.wait_ms > 0 {
                self.run.count("page: after_waiting");
            }
        }
        if let (Request::Pull(pull), Ok(Reply::Pull(reply, _))) = (&message.request, &mut answer)
            && self.has_slow_views
            && !self.run.history.len().is_multiple_of(5)
            && let (Some(ViewReply::Page(page)), Some(follow)) =
                (reply.views.get_mut(1), pull.views.get(1))
            && let Some(cursor) = follow.cursor.clone().filter(|it| *it != page.cursor)
        {
            // Usually stall this view, while the other views advance.
            let (records, removed, deleted) = Default::default();
            *page = Page { cursor, more: true, records, removed, deleted, ..page.clone() };
            self.run.count("fault: view_stalls");
        }
        let told = describe(&answer, self.run);
        self.run.tell(format_args!("{} is served: {told}", message.describe()));
        if let Request::Push(push) = &message.request {
            let landed =
                self.server.read_log(&push.space, &push.writes, &mut self.model, self.run).await?;
            if landed && answer.is_err() {
                self.run.count("fault: commit_of_unknown_outcome");
            }
        }
        Ok(Some(answer.map_err(Into::into)))
    }

    fn deliver(&mut self, message: Message, stores: bool) -> Result {
        let awaits = |it: &&mut super::device::SimulatedDevice| {
            it.life == message.life && it.syncer.awaits(message.id)
        };
        let (what, space) = (message.describe(), message.space().clone());
        let Some((simulated_device, answer)) =
            self.simulated_devices.iter_mut().find(awaits).zip(message.answer)
        else {
            self.run.count("fault: answer_too_late");
            return Ok(());
        };
        self.run.tell(format_args!("{what} is answered"));
        simulated_device.syncer.handle_reply(message.id, answer)?;
        simulated_device.look(&space, &self.model)?;
        // If storing is deferred, any event may happen first, including the device's next requests.
        if stores {
            simulated_device.store(&self.spaces, &self.model)?;
        }
        Ok(())
    }
}

/// Counts the outcomes in a response and returns a summary for the history.
fn describe(answer: &std::result::Result<Reply, Failure>, run: &mut Run) -> String {
    let mut told = Vec::new();
    let mut note = |what: String, detail: String| {
        told.push(format!("{what}{detail}"));
        run.count(what);
    };
    match answer {
        Err(failure) => note(format!("answer: {}", failure.code), String::new()),
        Ok(Reply::Push(reply, _)) => reply.answers.iter().for_each(|answer| {
            let (kind, detail) = match answer {
                WriteResult::Decided(receipts) => {
                    ("decided", format!(" #{}", receipts[0].sequence))
                }
                WriteResult::Gap { position: stream } => ("gap", format!(" at {stream}")),
                WriteResult::ReceiptPruned { position: stream, .. } => {
                    ("receipt_pruned", format!(" at {stream}"))
                }
                WriteResult::IdentityReused => ("identity_reused", String::new()),
                WriteResult::PullRequired(_) => ("pull_required", String::new()),
                WriteResult::NotTried => ("not_tried", String::new()),
            };
            note(format!("answer: {kind}"), detail);
        }),
        Ok(Reply::Pull(reply, _)) => reply.views.iter().for_each(|view| match view {
            ViewReply::ResetRequired(reason) => note(format!("reset: {reason}"), String::new()),
            ViewReply::Page(page) => {
                let gone = |how, list: &[Gone]| {
                    String::from_iter(
                        list.iter().map(|it| format!(" {how} {} v{}", it.id, it.version)),
                    )
                };
                let inside = String::from_iter(
                    page.records.iter().map(|it| format!(" {} v{}", it.id, it.version)),
                );
                let records =
                    inside + &gone("removed", &page.removed) + &gone("deleted", &page.deleted);
                match page.synced {
                    None => note("page: bootstrap".into(), records),
                    Some(synced) => note("page: delta".into(), format!(" to #{synced}{records}")),
                }
            }
        }),
    }
    told.join("; ")
}
