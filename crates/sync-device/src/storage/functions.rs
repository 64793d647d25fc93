//! The SQL functions and the collation that every connection has.

use std::borrow::Cow;

use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::ValueRef;

use crate::domain::text::{LikePattern, compare_text, to_indexed_text, to_search_query};

/// An argument as text, as SQLite's own text functions take it. None if it is null.
fn get_text<'a>(context: &'a Context, index: usize) -> Option<Cow<'a, str>> {
    match context.get_raw(index) {
        ValueRef::Null => None,
        ValueRef::Integer(number) => Some(number.to_string().into()),
        ValueRef::Real(number) => Some(format!("{number:?}").into()),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(String::from_utf8_lossy(bytes)),
    }
}

/// `text LIKE pattern ESCAPE escape`, whose arguments SQLite passes as `(pattern, text, escape)`.
fn evaluate_like(context: &mut Context) -> rusqlite::Result<Option<bool>> {
    let Some(text) = get_text(context, 1) else { return Ok(None) };
    if context.len() == 2 {
        // SQLite caches the parsed pattern for as long as the argument is constant.
        let parse = |_: ValueRef| {
            Ok::<_, rusqlite::Error>(
                get_text(context, 0).map(|pattern| LikePattern::parse(&pattern, None)),
            )
        };
        return Ok(context
            .get_or_create_aux(0, parse)?
            .as_ref()
            .as_ref()
            .map(|pattern| pattern.matches(&text)));
    }
    let Some((pattern, escape)) = get_text(context, 0).zip(get_text(context, 2)) else {
        return Ok(None);
    };
    let escape = escape.parse().map_err(|_| {
        rusqlite::Error::UserFunctionError("ESCAPE takes exactly one character".into())
    })?;
    Ok(Some(LikePattern::parse(&pattern, Some(escape)).matches(&text)))
}

pub(crate) fn register_functions(connection: &Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8
        | FunctionFlags::SQLITE_DETERMINISTIC
        | FunctionFlags::SQLITE_INNOCUOUS;
    let conversions = [
        ("lower", str::to_lowercase as fn(&str) -> String),
        ("upper", str::to_uppercase),
        ("search_text", to_indexed_text),
    ];
    for (name, convert) in conversions {
        connection.create_scalar_function(name, 1, flags, move |context| {
            Ok(get_text(context, 0).map(|text| convert(&text)))
        })?;
    }
    connection.create_scalar_function("search_query", 1, flags, |context| {
        Ok(to_search_query(&get_text(context, 0).unwrap_or_default()))
    })?;
    for argument_count in [2, 3] {
        connection.create_scalar_function("like", argument_count, flags, evaluate_like)?;
    }
    connection.create_collation("unicode", compare_text)
}
