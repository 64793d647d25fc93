//! What a query reads, and so which changes can affect its result.
//!
//! A query is first prepared on an empty database in memory, which has a table for each of its views and
//! nothing else. That proves that it names none of the device's own tables, and SQLite's authorizer
//! reports each column that it reads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use sync_core::SpaceId;

use super::identifiers::Identifiers;
use super::to_query_error;
use super::views::{Source, View};
use crate::storage::{TableChange, TableChanges, configure_connection};
use crate::{Error, Result};

/// What a query reads of one type. It always depends on which records exist.
#[derive(Default)]
struct TableReads {
    reads_pending: bool,
    /// A new field would be a new column of the result.
    reads_all_fields: bool,
    fields: BTreeSet<String>,
}

/// Names are in ASCII lower case, because another spelling can change what a name means.
#[derive(Default)]
pub(crate) struct Dependencies(BTreeMap<String, TableReads>);

impl Dependencies {
    /// Whether `changes` can affect a query of `space`, or of all spaces if `space` is `None`.
    pub fn are_affected(&self, space: Option<&SpaceId>, changes: &TableChanges) -> bool {
        changes.0.iter().any(|((changed_space, record_type), change)| {
            let TableChange { has_new_membership, has_new_pending, fields } = change;
            let reads = self.0.get(&record_type.as_str().to_ascii_lowercase());
            reads.filter(|_| space.is_none_or(|space| space == changed_space)).is_some_and(
                |reads| {
                    *has_new_membership
                        || (*has_new_pending && reads.reads_pending)
                        || (reads.reads_all_fields && !fields.is_empty())
                        || !fields.is_disjoint(&reads.fields)
                },
            )
        })
    }
}

/// Each table and column that the statement being prepared reads, in lower case. None between statements.
type Reads = Arc<Mutex<Option<BTreeSet<(String, String)>>>>;

pub(super) struct Validator {
    connection: Connection,
    reads: Reads,
}

fn authorize(reads: &Reads, context: &AuthContext) -> Authorization {
    match (reads.lock().as_mut(), context.action) {
        (None, _)
        | (_, AuthAction::Select | AuthAction::Recursive | AuthAction::Function { .. }) => {
            Authorization::Allow
        }
        (Some(reads), AuthAction::Read { table_name, column_name })
            if !table_name.starts_with("sqlite_") =>
        {
            reads.insert((table_name.to_ascii_lowercase(), column_name.to_ascii_lowercase()));
            Authorization::Allow
        }
        _ => Authorization::Deny,
    }
}

impl Validator {
    pub fn open() -> Result<Self> {
        let (mut connection, reads) = (Connection::open_in_memory()?, Reads::default());
        configure_connection(&connection)?;
        // SQLite declares these on their first use, which the authorizer would mistake for a write.
        connection.execute_batch("SELECT 1 FROM json_each(1), json_tree(1) WHERE 0")?;
        let recorded = reads.clone();
        connection.authorizer(Some(move |context: AuthContext| authorize(&recorded, &context)))?;
        Ok(Self { connection, reads })
    }

    /// Rejects anything but a single `SELECT` from `views`, and returns what it reads.
    pub fn validate(
        &self,
        sql: &str,
        identifiers: &Identifiers,
        views: &[View],
    ) -> Result<Dependencies> {
        let transaction = self.connection.unchecked_transaction()?;
        for view in views {
            transaction.execute_batch(&format!("CREATE TEMP TABLE {}", view.build_signature()))?;
        }
        *self.reads.lock() = Some(BTreeSet::new());
        let is_select = transaction
            .prepare(sql)
            .map(|statement| statement.readonly() && statement.column_count() > 0);
        let reads = self.reads.lock().take().unwrap_or_default();
        // Every connection has these virtual tables, which describe the database.
        let is_internal = |name: &str| {
            let mut own_names = views
                .iter()
                .flat_map(|view| view.columns.iter().map(|(column, _)| column).chain([&view.name]));
            (name == "dbstat" || name.starts_with("pragma_"))
                && !own_names.any(|own| own.eq_ignore_ascii_case(name))
        };
        let mut names =
            identifiers.iter_names().chain(reads.iter().map(|(table, _)| table.as_str()));
        if !is_select.map_err(to_query_error)? || names.any(is_internal) {
            return Err(Error::NotASelect);
        }

        // The authorizer does not report the columns that these two kinds of join compare.
        let (is_natural, has_using) =
            (identifiers.has_name("natural"), identifiers.has_name("using"));
        let mut dependencies = Dependencies::default();
        for View { name, record_type, columns, .. } in views {
            let name = name.to_ascii_lowercase();
            let is_read = |column: &str| {
                is_natural
                    || (has_using && identifiers.has_name(column))
                    || reads.contains(&(name.clone(), column.to_ascii_lowercase()))
            };
            if !is_natural && !has_using && !reads.iter().any(|(table, _)| *table == name) {
                continue;
            }
            let table = dependencies.0.entry(record_type.to_ascii_lowercase()).or_default();
            table.reads_all_fields |= (is_natural || identifiers.has_star)
                && columns.iter().all(|(column, _)| is_read(column));
            for (column, source) in columns.iter().filter(|(column, _)| is_read(column)) {
                let fields = match source {
                    Source::Field(field) | Source::FieldOrId(field) => std::slice::from_ref(field),
                    Source::Search(fields) => fields,
                    // A field named `id` would take over this column.
                    Source::Id if column == "id" => std::slice::from_ref(column),
                    Source::Space | Source::Id | Source::Pending => &[],
                };
                table.fields.extend(fields.iter().map(|field| field.to_ascii_lowercase()));
                table.reads_pending |= *source == Source::Pending;
            }
        }
        Ok(dependencies)
    }
}
