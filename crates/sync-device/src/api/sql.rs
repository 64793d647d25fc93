//! Read-only SQL, over one space or all of them, and search.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sync_core::{FieldName, RecordType, SpaceId};

use super::watch::Signal;
use super::{Device, Record, Space, Watch};
use crate::Result;
use crate::query::{Dependencies, Query, Table, rows};
use crate::storage::{catalogue, indexes, queueing, reading};

/// How many records [`Space::search`] returns.
pub(crate) const DEFAULT_SEARCH_LIMIT: usize = 50;

pub(crate) fn create_query(
    space: Option<&SpaceId>,
    sql: &str,
    parameters: impl Serialize,
) -> Result<Query> {
    Ok(Query { space: space.cloned(), sql: sql.into(), parameters: rows::parameters(parameters)? })
}

fn parse_names(
    record_type: impl AsRef<str>,
    fields: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<(RecordType, Vec<FieldName>)> {
    let fields = fields.into_iter().map(FieldName::new).collect::<Result<_, _>>()?;
    Ok((RecordType::new(record_type)?, fields))
}

impl Device {
    /// As [`Space::query`], over all spaces. Every table also has the column `_space`.
    pub fn query<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: impl Serialize,
    ) -> Result<Vec<T>> {
        self.table(sql, parameters)?.decode()
    }

    /// As [`query`](Self::query), for a caller that does not know the columns.
    pub fn table(&self, sql: &str, parameters: impl Serialize) -> Result<Table> {
        self.run_query(&create_query(None, sql, parameters)?)
    }

    /// As [`Space::watch`], over all spaces.
    pub fn watch<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: impl Serialize,
    ) -> Result<Watch<Vec<T>>> {
        self.watch_query(create_query(None, sql, parameters)?, |table| table.decode())
    }

    pub(crate) fn run_query(&self, query: &Query) -> Result<Table> {
        self.0.sessions.run(&self.0.database, query, drop)
    }

    pub(crate) fn watch_query<T>(
        &self,
        query: Query,
        convert: impl Fn(&Table) -> Result<T> + Send + 'static,
    ) -> Result<Watch<T>> {
        // `None` while a run is being planned: a commit at that time may affect columns that the last run did not read.
        let dependencies = Arc::new(Mutex::new(None::<Arc<Dependencies>>));
        let (current, space, tracking) =
            (dependencies.clone(), query.space.clone(), self.0.database.track_table_changes());
        let signal = Signal::new(self, move |changes| {
            let _tracking = &tracking;
            match &*current.lock() {
                Some(dependencies) => dependencies.are_affected(space.as_ref(), &changes.tables),
                None => !changes.tables.0.is_empty(),
            }
        });
        let device = self.clone();
        let run = move || {
            *dependencies.lock() = None;
            device
                .0
                .sessions
                .run(&device.0.database, &query, |planned| *dependencies.lock() = Some(planned))
        };
        // Run once now, so that an invalid query fails here instead of when the watch is read.
        run()?;
        let mut last = None;
        Ok(Watch::new(signal, move || {
            let table = run()?;
            if last.as_ref() == Some(&table) {
                return Ok(None);
            }
            convert(last.insert(table)).map(Some)
        }))
    }
}

impl Space {
    /// Runs a `SELECT`, with pending writes applied, and reads each row as a `T`: a struct by column name, a tuple, or
    /// for one column its value.
    ///
    /// `parameters` fill the `?`s: `()`, one value, or a tuple. Booleans are 1 and 0, arrays and objects are JSON text,
    /// and an absent field is null. Every table also has `_id`, `_pending`, and `id`, which is the record's id unless
    /// the record has a field of that name.
    pub fn query<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: impl Serialize,
    ) -> Result<Vec<T>> {
        self.table(sql, parameters)?.decode()
    }

    /// As [`query`](Self::query), for a caller that does not know the columns.
    pub fn table(&self, sql: &str, parameters: impl Serialize) -> Result<Table> {
        self.device.run_query(&create_query(Some(&self.id), sql, parameters)?)
    }

    /// Returns a [query](Self::query)'s rows now, and again whenever they have changed. It runs again only after a
    /// record of one of its types has been added or removed, or a column that it reads has changed.
    pub fn watch<T: DeserializeOwned>(
        &self,
        sql: &str,
        parameters: impl Serialize,
    ) -> Result<Watch<Vec<T>>> {
        self.device
            .watch_query(create_query(Some(&self.id), sql, parameters)?, |table| table.decode())
    }

    /// Adds these columns to a type's table, so that a query works before any record has them.
    pub fn declare(
        &self,
        record_type: impl AsRef<str>,
        fields: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let (record_type, fields) = parse_names(record_type, fields)?;
        self.device
            .0
            .database
            .write(|tx| catalogue::declare_fields(tx, &self.id, &record_type, &fields).map(drop))
    }

    /// [Declares](Self::declare) these columns, and indexes the type by them together. The first
    /// call reads all its records, and other writes wait for that.
    pub fn index(
        &self,
        record_type: impl AsRef<str>,
        fields: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let (record_type, fields) = parse_names(record_type, fields)?;
        self.device
            .0
            .database
            .write(|tx| indexes::create_index(tx, &self.id, &record_type, &fields, false))
    }

    /// Sets the fields of a type that [`search`](Self::search) matches against. With no fields, it drops the type's
    /// full-text index. The first call indexes all records, in steps, so other writes can run between them.
    pub fn index_full_text(
        &self,
        record_type: impl AsRef<str>,
        fields: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let ((record_type, fields), database) =
            (parse_names(record_type, fields)?, &self.device.0.database);
        database.write(|tx| indexes::create_index(tx, &self.id, &record_type, &fields, true))?;
        while database.write(|tx| indexes::build_search_step(tx, &self.id, &record_type))? {}
        Ok(())
    }

    /// The 50 records that best match what a user has typed, best first, with pending writes.
    ///
    /// A record must have every word of `text`, the last as a prefix, in any letter case and with or
    /// without accents. No character is query syntax. The type needs a [full-text index](Self::index_full_text).
    pub fn search<T: DeserializeOwned>(
        &self,
        record_type: impl AsRef<str>,
        text: &str,
    ) -> Result<Vec<Record<T>>> {
        self.search_with(record_type, text, DEFAULT_SEARCH_LIMIT)
    }

    /// As [`search`](Self::search), for up to `limit` records.
    pub fn search_with<T: DeserializeOwned>(
        &self,
        record_type: impl AsRef<str>,
        text: &str,
        limit: usize,
    ) -> Result<Vec<Record<T>>> {
        let record_type = RecordType::new(record_type)?;
        self.device.0.database.read(|tx| {
            let (history, mut records) = (queueing::get_history_number(tx, &self.id)?, Vec::new());
            for key in indexes::search_keys(tx, &self.id, &record_type, text, limit)? {
                if let Some(record) = reading::get_record(tx, &self.id, &key)? {
                    records.push(self.to_record(history, record).decode()?);
                }
            }
            Ok(records)
        })
    }
}
