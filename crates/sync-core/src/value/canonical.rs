//! Canonical JSON text: no whitespace, keys in byte order, and one representation of each number.
//!
//! This module works on raw text, so its result does not depend on the features of `serde_json`.

use std::borrow::Cow;
use std::fmt;
use std::io::Write as _;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{MAX_DEPTH, Number, RESERVED_KEY, ValueError};

/// Canonicalizes `raw`. Returns `raw` itself if it is already canonical, as most input is.
pub(super) fn canonicalize(raw: Box<RawValue>, depth: usize) -> Result<Box<RawValue>, ValueError> {
    if raw.get().starts_with(['"', 't', 'f', 'n']) && !raw.get().contains('\\') {
        return Ok(raw);
    }
    let mut json = Vec::with_capacity(raw.get().len());
    write(&raw, depth, &mut json)?;
    Ok(if json == raw.get().as_bytes() { raw } else { serde_json::from_slice(&json)? })
}

/// Appends the canonical text of `raw` to `out`. Fails if `raw` nests more than `depth` levels.
fn write(raw: &RawValue, depth: usize, out: &mut Vec<u8>) -> Result<(), ValueError> {
    let json = raw.get();
    let inner = || depth.checked_sub(1).ok_or(ValueError::TooDeep);
    match json.as_bytes().first() {
        Some(b'{') => {
            let depth = inner()?;
            out.push(b'{');
            for (index, (key, value)) in Members::parse(raw)?.0.iter().enumerate() {
                if key == RESERVED_KEY {
                    return Err(ValueError::ReservedKey);
                }
                out.extend(&b","[..index.min(1)]);
                serde_json::to_writer(&mut *out, key)?;
                out.push(b':');
                write(value, depth, out)?;
            }
            out.push(b'}');
        }
        Some(b'[') => {
            let depth = inner()?;
            out.push(b'[');
            for (index, value) in elements(raw).into_iter().enumerate() {
                out.extend(&b","[..index.min(1)]);
                write(value, depth, out)?;
            }
            out.push(b']');
        }
        Some(b'"') if json.contains('\\') => {
            serde_json::to_writer(out, &serde_json::from_str::<String>(json)?)?;
        }
        Some(b'-' | b'0'..=b'9') => {
            let number = Number::parse_exact(json)?;
            write!(out, "{number}").map_err(serde_json::Error::io)?;
        }
        _ => out.extend(json.as_bytes()),
    }
    Ok(())
}

pub(super) fn check_depth(raw: &RawValue) -> Result<(), ValueError> {
    let json = raw.get();
    let brackets = || json.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count();
    if json.starts_with(['[', '{']) && json.len() > 2 * MAX_DEPTH && brackets() > MAX_DEPTH {
        write(raw, MAX_DEPTH, &mut Vec::new())?;
    }
    Ok(())
}

/// Returns the elements of `raw`, or an empty list if it is not an array.
pub(crate) fn elements(raw: &RawValue) -> Vec<&RawValue> {
    match raw.get().starts_with('[') {
        true => serde_json::from_str(raw.get()).unwrap_or_default(),
        false => Vec::new(),
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Returns the unescaped contents of `raw`, if it is a string.
pub(crate) fn text(raw: &RawValue) -> Option<Cow<'_, str>> {
    let json = Some(raw.get()).filter(|json| json.starts_with('"'))?;
    serde_json::from_str::<Text>(json).ok().map(|text| text.0)
}

/// The members of an object in byte order of their keys, with the values left as text.
pub(crate) struct Members<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Members<'a> {
    pub fn parse(raw: &'a RawValue) -> Result<Self, ValueError> {
        let mut members = Self::as_written(raw)?;
        members.0.sort_by(|a, b| a.0.cmp(&b.0));
        match members.0.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(ValueError::DuplicateKey(pair[0].0.to_string())),
            None => Ok(members),
        }
    }

    /// Parses an object without sorting its keys. The caller must know or check that they are
    /// sorted.
    pub(super) fn as_written(raw: &'a RawValue) -> serde_json::Result<Self> {
        serde_json::Deserializer::from_str(raw.get()).deserialize_map(MembersVisitor)
    }

    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        let index = self.0.binary_search_by(|member| (*member.0).cmp(key)).ok()?;
        Some(self.0[index].1)
    }
}

struct MembersVisitor;

impl<'a> Visitor<'a> for MembersVisitor {
    type Value = Members<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Members<'a>, A::Error> {
        let mut members = Vec::with_capacity(16);
        while let Some((Text(key), value)) = map.next_entry()? {
            members.push((key, value));
        }
        Ok(Members(members))
    }
}
