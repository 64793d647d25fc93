//! Converting between a record's JSON and the columns of its row, with no loss either way.
//!
//! A field's column has the value that the app's SQL should see: text, a number, 1 or 0 for a boolean,
//! and JSON text for an array or an object. That alone cannot tell `true` from `1`, or null from absent.
//! So the row also has `kinds`, with one character for each column, and `extra`, a JSON object of the
//! fields that have no column. An integer that is too large for SQLite is a real in its column, and exact
//! in `extra`.

use std::borrow::Cow;

use rusqlite::Row;
use rusqlite::types::{ToSqlOutput, ValueRef};
use sync_core::{Fields, Value};

use super::tables::RecordTable;
use crate::{Error, Result};

/// Text, a number, or an absent field. Trailing ones are omitted from `kinds`.
const PLAIN: u8 = b'.';
pub(super) const NULL: u8 = b'n';
const BOOLEAN: u8 = b'b';
/// An array or an object.
const JSON: u8 = b'j';

/// A record's fields, as the values to bind.
pub(super) struct Cells<'a> {
    pub kinds: String,
    pub extra: Option<String>,
    pub values: Vec<ToSqlOutput<'a>>,
}

fn encode_value(json: &str) -> Result<(u8, ToSqlOutput<'_>)> {
    let integer = |number| ToSqlOutput::Borrowed(ValueRef::Integer(number));
    Ok(match json.as_bytes()[0] {
        b'"' if !json.contains('\\') => (PLAIN, json[1..json.len() - 1].into()),
        b'"' => (PLAIN, serde_json::from_str::<String>(json)?.into()),
        b'n' => (NULL, ToSqlOutput::Borrowed(ValueRef::Null)),
        b't' => (BOOLEAN, integer(1)),
        b'f' => (BOOLEAN, integer(0)),
        b'[' | b'{' => (JSON, json.into()),
        _ => match json.parse::<i64>() {
            Ok(number) => (PLAIN, integer(number)),
            Err(_) => {
                let number = json.parse().map_err(|error| Error::Storage(Box::new(error)))?;
                (PLAIN, ToSqlOutput::Borrowed(ValueRef::Real(number)))
            }
        },
    })
}

/// `members` are [the record's fields](Fields::iter_json).
pub(super) fn encode_fields<'a>(
    table: &RecordTable,
    members: &[(Cow<str>, &'a str)],
) -> Result<Cells<'a>> {
    let mut kinds = vec![PLAIN; table.count_columns()];
    let mut values = vec![ToSqlOutput::Borrowed(ValueRef::Null); kinds.len()];
    let mut extra = Vec::new();
    for (field, json) in members {
        let mut needs_extra = true;
        if let Some(index) = table.find_column(field) {
            (kinds[index], values[index]) = encode_value(json)?;
            let is_real = matches!(values[index], ToSqlOutput::Borrowed(ValueRef::Real(_)));
            needs_extra = is_real && json.parse::<u64>().is_ok();
        }
        if needs_extra {
            extra.push(format!("{}:{json}", serde_json::to_string(field)?));
        }
    }
    let kinds = String::from_utf8_lossy(&kinds).trim_end_matches(char::from(PLAIN)).to_owned();
    let extra = (!extra.is_empty()).then(|| format!("{{{}}}", extra.join(",")));
    Ok(Cells { kinds, extra, values })
}

/// `row` has `kinds` at the index `first`, then `extra`, and then the fields' columns.
pub(super) fn decode_fields(table: &RecordTable, row: &Row, first: usize) -> Result<Fields> {
    let kinds = row.get_ref(first)?.as_str()?.as_bytes();
    let mut json = Vec::with_capacity(512);
    json.push(b'{');
    for (field, index) in table.iter_columns() {
        let (kind, value) =
            (kinds.get(index).copied().unwrap_or(PLAIN), row.get_ref(first + 2 + index)?);
        if (kind, value) == (PLAIN, ValueRef::Null) {
            continue;
        }
        if json.len() > 1 {
            json.push(b',');
        }
        serde_json::to_writer(&mut json, field)?;
        json.push(b':');
        match (kind, value) {
            (NULL, _) => json.extend(b"null"),
            (BOOLEAN, _) => serde_json::to_writer(&mut json, &(value.as_i64()? != 0))?,
            (JSON, _) => json.extend(value.as_bytes()?),
            (_, ValueRef::Integer(number)) => serde_json::to_writer(&mut json, &number)?,
            (_, ValueRef::Real(number)) => json.extend(Value::try_from(number)?.as_json().bytes()),
            _ => serde_json::to_writer(&mut json, value.as_str()?)?,
        }
    }
    json.push(b'}');
    let json = String::from_utf8(json).map_err(|error| Error::Storage(error.into()))?;
    let fields = Fields::from_stored(&json)?;
    let Some(extra) = row.get_ref(first + 1)?.as_str_or_null()? else { return Ok(fields) };
    let mut all = fields.to_map();
    all.extend(Fields::from_stored(extra)?.to_map());
    Ok(Fields::from(&all))
}
