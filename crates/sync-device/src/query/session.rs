//! Running the app's SQL. A session is a connection with its temporary views and its cached plans.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};
use sync_core::SpaceId;

use super::dependencies::{Dependencies, Validator};
use super::identifiers::Identifiers;
use super::names::quote_name;
use super::views::{Planner, RowHints, View};
use super::{Table, to_query_error};
use crate::Result;
use crate::storage::{Database, Tx, catalogue};

const MAX_IDLE_SESSIONS: usize = 8;
const MAX_CACHED_PLANS: usize = 256;
/// A view with one of these prefixes may shadow a table from our own SQL, which shares the connection if there is only
/// one.
const RESERVED_PREFIXES: [&str; 4] = ["device_", "outbox_", "replica_", "pragma_"];

/// A statement with its parameters.
#[derive(Clone)]
pub(crate) struct Query {
    /// None for a query of all spaces.
    pub space: Option<SpaceId>,
    pub sql: String,
    pub parameters: Vec<Value>,
}

/// The idle sessions, most recently used first.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<Vec<Session>>);

struct Session {
    /// None if the database has only one connection.
    reader: Option<Connection>,
    state: SessionState,
}

struct SessionState {
    validator: Validator,
    /// The space of the session's last query, which its views probably belong to.
    space: Option<SpaceId>,
    /// The catalogue's edition when the plans were made.
    edition: u64,
    plans: HashMap<(Option<SpaceId>, String), Plan>,
    hints: RowHints,
    /// The definition of each view that exists, by its name in lower case.
    views: HashMap<String, String>,
}

struct Plan {
    views: Vec<View>,
    /// Each view's name in lower case, with the statement that creates it.
    definitions: Vec<(String, String)>,
    dependencies: Arc<Dependencies>,
    /// The database's data version, if the views depend on which records exist.
    data_version: Option<(i64, u64)>,
}

impl Sessions {
    /// Runs `query`, and first passes what it reads to `on_planned`.
    pub fn run(
        &self,
        database: &Database,
        query: &Query,
        on_planned: impl FnOnce(Arc<Dependencies>),
    ) -> Result<Table> {
        // One connection has one set of views, so there its session is taken under the connection's lock.
        match self
            .take_idle(query, true)
            .map_or_else(|| Session::open(database), |idle| Ok(Some(idle)))?
        {
            Some(mut session) => {
                let Session { reader, state } = &mut session;
                let result = database.read_on(reader.as_ref(), |tx, connection| {
                    state.run(tx, connection, query, on_planned)
                });
                self.put_idle(session, &result);
                result
            }
            None => database.read_on(None, |tx, connection| {
                let mut session =
                    self.take_idle(query, false).map_or_else(|| Session::create(None), Ok)?;
                let result = session.state.run(tx, connection, query, on_planned);
                self.put_idle(session, &result);
                result
            }),
        }
    }

    fn take_idle(&self, query: &Query, has_reader: bool) -> Option<Session> {
        let mut idle = self.0.lock();
        let is_usable = |session: &Session| session.reader.is_some() == has_reader;
        let same_space = idle
            .iter()
            .position(|session| is_usable(session) && session.state.space == query.space);
        let may_reuse_any = !has_reader || idle.len() >= MAX_IDLE_SESSIONS;
        let index =
            same_space.or_else(|| idle.iter().rposition(is_usable).filter(|_| may_reuse_any))?;
        Some(idle.remove(index))
    }

    /// Returns `session` to the idle list. After a database failure its views are unknown, so it is dropped instead.
    fn put_idle(&self, session: Session, result: &Result<Table>) {
        if !result.as_ref().is_err_and(|error| error.is_storage()) {
            let mut idle = self.0.lock();
            idle.insert(0, session);
            idle.truncate(MAX_IDLE_SESSIONS);
        }
    }
}

impl Session {
    /// None if the database has only one connection.
    fn open(database: &Database) -> Result<Option<Self>> {
        database.open_reader()?.map(|reader| Self::create(Some(reader))).transpose()
    }

    fn create(reader: Option<Connection>) -> Result<Self> {
        let (plans, hints, views) = Default::default();
        Ok(Self {
            reader,
            state: SessionState {
                validator: Validator::open()?,
                space: None,
                edition: 0,
                plans,
                hints,
                views,
            },
        })
    }
}

impl SessionState {
    fn run(
        &mut self,
        tx: &Tx,
        connection: &Connection,
        query: &Query,
        on_planned: impl FnOnce(Arc<Dependencies>),
    ) -> Result<Table> {
        // The statement cache trims SQL text, and the text that runs must be the text that was validated.
        let key = (query.space.clone(), query.sql.trim().to_owned());
        self.space.clone_from(&query.space);
        let edition = catalogue::get_edition(tx)?;
        if std::mem::replace(&mut self.edition, edition) != edition
            || self.plans.len() >= MAX_CACHED_PLANS
            || !tx.is_outermost
        {
            self.plans.clear();
            self.hints.clear();
        }
        let plan = self.get_plan(tx, &key)?;
        on_planned(plan.dependencies.clone());
        let result = self
            .create_views(connection, &plan)
            .and_then(|()| read_table(connection, &key.1, &query.parameters));

        // Within another transaction, a rollback could undo the views and the catalogue's edition.
        for (name, _) in &plan.definitions {
            if !tx.is_outermost || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                self.drop_view(connection, name)?;
            }
        }
        if tx.is_outermost {
            self.plans.insert(key, plan);
        }
        result
    }

    /// Removes the plan from the cache and returns it, or builds a new one.
    fn get_plan(&mut self, tx: &Tx, key: &(Option<SpaceId>, String)) -> Result<Plan> {
        let cached = match self.plans.remove(key) {
            Some(plan)
                if plan.data_version.is_none()
                    || plan.data_version == Some(tx.get_data_version()?) =>
            {
                return Ok(plan);
            }
            outdated => outdated,
        };
        let (space, sql) = (key.0.as_ref(), &key.1);
        let identifiers = Identifiers::scan(sql);
        let mut planner = Planner {
            tx,
            space,
            identifiers: &identifiers,
            hints: &mut self.hints,
            has_read_records: false,
        };
        let views = planner.plan_views()?;
        let data_version = planner.has_read_records.then(|| tx.get_data_version()).transpose()?;
        if let Some(cached) = cached.filter(|cached| cached.views == views) {
            return Ok(Plan { data_version, ..cached });
        }
        let dependencies = self.validator.validate(sql, &identifiers, &views)?.into();
        let define = |view: &View| {
            (
                view.name.to_ascii_lowercase(),
                format!("CREATE TEMP VIEW {} AS {}", view.build_signature(), view.select),
            )
        };
        Ok(Plan {
            definitions: views.iter().map(define).collect(),
            views,
            dependencies,
            data_version,
        })
    }

    fn create_views(&mut self, connection: &Connection, plan: &Plan) -> Result<()> {
        for (name, definition) in &plan.definitions {
            if self.views.get(name) != Some(definition) {
                self.drop_view(connection, name)?;
                connection.execute_batch(definition)?;
                self.views.insert(name.clone(), definition.clone());
            }
        }
        Ok(())
    }

    fn drop_view(&mut self, connection: &Connection, name: &str) -> Result<()> {
        self.views.remove(name);
        // A cached statement keeps its columns, and the table that a name meant, from when it was prepared.
        connection.flush_prepared_statement_cache();
        Ok(connection.execute_batch(&format!("DROP VIEW IF EXISTS temp.{}", quote_name(name)))?)
    }
}

fn read_table(connection: &Connection, sql: &str, parameters: &[Value]) -> Result<Table> {
    let mut statement = connection.prepare_cached(sql).map_err(to_query_error)?;
    let columns: Vec<String> = statement.column_names().map(Into::into).collect();
    let rows = statement.query_map(params_from_iter(parameters), |row| {
        (0..columns.len()).map(|index| row.get(index)).collect()
    });
    let rows = rows.and_then(Iterator::collect).map_err(to_query_error)?;
    Ok(Table { columns, rows })
}
