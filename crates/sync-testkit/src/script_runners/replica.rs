//! Runs replica scripts, which apply pages that the script defines.

use std::collections::BTreeMap;

use sync_client::{
    Applied, Replica, ReplicaError, ReplicaRecord, ReplicaState, Request, ViewState,
};
use sync_core::{
    Cursor, Gone, Page, Position, Record, RecordKey, Sequence, SpaceId, Version, View, ViewName,
};

use super::ScriptRunner;
use crate::script::{Result, Words, join, unknown};

pub(crate) struct ReplicaRunner<S> {
    replica: Replica<S>,
    /// Named requests whose pages the script supplies in a later step.
    requests: BTreeMap<String, Request>,
}

impl<S: ReplicaState> ReplicaRunner<S> {
    pub fn new(state: S) -> Self {
        Self { replica: Replica::new(state), requests: BTreeMap::new() }
    }

    fn request(&self, space: &SpaceId, name: &ViewName) -> Result<Request> {
        let views = self.replica.views(space)?;
        Ok(views.iter().find(|view| view.name == *name).ok_or("there is no such view")?.request())
    }

    fn show(&self, space: &SpaceId) -> Result<Vec<String>> {
        let views = self.replica.views(space)?;
        let records = self.replica.state().scan(space, None, usize::MAX)?;
        let records = records.iter().map(|(key, known)| format_replica_record(key, known, &views));
        let views = views.iter().map(|view| {
            let cursor = view.cursor.as_ref().map_or("the start", |cursor| &cursor.0);
            let synced = view
                .synced
                .map_or("bootstrapping".into(), |sequence| format!("synced to #{sequence}"));
            format!("view {} is at {cursor}, {synced}", view.name)
        });
        Ok(views.chain(records).collect())
    }
}

fn format_replica_record(key: &RecordKey, known: &ReplicaRecord, views: &[ViewState]) -> String {
    let content = known
        .content
        .as_ref()
        .map_or("absent".into(), |it| format!("v{} {}", it.version, it.fields));
    let holds =
        known.holds.iter().map(|hold| match views.iter().find(|view| view.number == hold.view) {
            Some(view) if view.generation == hold.generation => view.name.to_string(),
            Some(view) => format!("{} (stale)", view.name),
            None => "a view that is gone".into(),
        });
    let deleted = if known.deleted.0 > 0 {
        format!(", deleted at v{}", known.deleted)
    } else {
        String::new()
    };
    format!(
        "{key}: {content}, highest v{}{deleted}, held by [{}]",
        known.highest,
        join(holds, ", ")
    )
}

/// Returns the view of all records whose type is `name`.
fn view_named(name: &str) -> Result<View> {
    Ok(sync_core::RecordType::new(name)?.into())
}

/// Parses a page. Each record is `type/id version` followed by fields, `removed` or `deleted`.
fn parse_page(view: &View, mut words: Words) -> Result<Page> {
    let of = words.option::<String>("of")?.map(|name| view_named(&name)).transpose()?;
    let mut page = Page {
        view: of.as_ref().unwrap_or(view).fingerprint(),
        cursor: Cursor(words.option("to")?.ok_or("a page needs its cursor, as in to:c1")?),
        more: false,
        synced: words.option("synced")?.map(Sequence),
        position: Position::ZERO,
        records: Vec::new(),
        removed: Vec::new(),
        deleted: Vec::new(),
    };
    while words.peek().is_some() {
        let RecordKey { record_type, id } = words.key()?;
        let version = Version(words.word()?.trim_start_matches('v').parse()?);
        match &*words.word()? {
            "removed" => page.removed.push(Gone { record_type, id, version }),
            "deleted" => page.deleted.push(Gone { record_type, id, version }),
            fields => page.records.push(Record {
                record_type,
                id,
                version,
                fields: fields.parse()?,
                conflicts: Vec::new(),
                handle: None,
            }),
        }
    }
    Ok(page)
}

impl<S: ReplicaState> ScriptRunner for ReplicaRunner<S> {
    async fn step(&mut self, mut words: Words) -> Result<Vec<String>> {
        let space = &words.option("in")?.unwrap_or(SpaceId::new("main")?);
        let unchanged = |()| Applied::default();
        let applied = match &*words.word()? {
            "show" => return self.show(space),
            "forget-history" => self.replica.forget_history(space),
            verb => {
                let name: ViewName = words.parse()?;
                match verb {
                    "subscribe" => {
                        let view = view_named(&words.option("of")?.unwrap_or(name.to_string()))?;
                        self.replica.subscribe(space, &name, view).map(unchanged)
                    }
                    "unsubscribe" => self.replica.unsubscribe(space, &name),
                    "reset" => self.replica.reset_view(space, &name),
                    "refresh" => self.replica.refresh_view(space, &name).map(unchanged),
                    "request" => {
                        let mut request = self.request(space, &name)?;
                        request.follow.cursor =
                            words.option("from")?.map(Cursor).or(request.follow.cursor);
                        self.requests.insert(words.word()?, request);
                        Ok(Applied::default())
                    }
                    "page" => {
                        let request = match words.option::<String>("for")? {
                            Some(label) => {
                                self.requests.get(&label).ok_or("there is no such request")?.clone()
                            }
                            None => self.request(space, &name)?,
                        };
                        let page = parse_page(&request.follow.view, std::mem::take(&mut words))?;
                        self.replica.apply(space, &request, page)
                    }
                    other => return Err(unknown(other)),
                }
            }
        };
        words.end()?;
        match applied {
            Ok(applied) => {
                Ok(Vec::from_iter(applied.went_back.then(|| "the server went back".into())))
            }
            Err(error @ ReplicaError::Storage(_)) => Err(error.into()),
            Err(error) => Ok(vec![format!("refused: {error}")]),
        }
    }
}
