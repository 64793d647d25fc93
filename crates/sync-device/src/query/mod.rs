//! The app's SQL: each type is a table, with a column for each field.
//!
//! To run a query, a [session](session) scans it for [names](identifiers), plans a [view](views) for each
//! type among them, [validates](dependencies) it against those, and runs it on them.

mod dependencies;
mod identifiers;
mod names;
pub(crate) mod rows;
mod session;
mod views;

pub(crate) use dependencies::Dependencies;
pub use rows::Table;
pub(crate) use session::{Query, Sessions};

use rusqlite::ErrorCode;

use crate::Error;

fn to_query_error(error: rusqlite::Error) -> Error {
    match error {
        _ if error.sqlite_error_code() == Some(ErrorCode::AuthorizationForStatementDenied) => {
            Error::NotASelect
        }
        rusqlite::Error::MultipleStatement => Error::NotASelect,
        rusqlite::Error::SqlInputError { msg, .. } => Error::Sql(msg),
        error => Error::Sql(error.to_string()),
    }
}
