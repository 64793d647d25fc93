//! Argument parsers whose error messages include an example.

use std::fmt::Display;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use sync_core::{CandidateId, Fields, Filter, Value};
use sync_device::WriteId;

type Parsed<T> = Result<T, String>;

fn advising<T: FromStr<Err: Display>>(text: &str, advice: &str) -> Parsed<T> {
    text.parse().map_err(|error| format!("{error}; {advice}"))
}

pub fn fields(text: &str) -> Parsed<Fields> {
    advising(text, r#"give a JSON object in single quotes, such as '{"title": "Buy milk"}'"#)
}

pub fn value(text: &str) -> Parsed<Value> {
    advising(text, r#"give JSON, where text has quotes of its own: '"Buy milk"'"#)
}

pub fn filter(text: &str) -> Parsed<Filter> {
    advising(text, r#"a filter is like '{"done": false, "priority": {"$gte": 2}}'"#)
}

pub fn write(text: &str) -> Parsed<WriteId> {
    advising(text, "give the number that `undelivered` lists under WRITE")
}

pub fn candidate(text: &str) -> Parsed<CandidateId> {
    advising(text, "give the number that `conflicts` shows in brackets")
}

pub fn address(text: &str) -> Parsed<SocketAddr> {
    advising(text, "give an IP address and a port, such as 127.0.0.1:4680")
}

pub fn duration(text: &str) -> Parsed<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| "give a number and a unit, such as 90d, 12h or 30s".into())
}

pub fn increment(text: &str) -> Parsed<(sync_core::FieldName, i64)> {
    let (field, by) = text.rsplit_once('=').ok_or("write it as FIELD=N, such as views=1")?;
    let by = by.parse().map_err(|_| "N must be a whole number of 64 bits")?;
    Ok((advising(field, "write it as FIELD=N")?, by))
}
