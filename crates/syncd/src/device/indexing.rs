//! Checking the names that `create-index` is given.
//!
//! An index declares its names, and SQL prefers a declared name to one in another letter case. A name
//! that is typed in the wrong case would therefore hide the records' own from every later query.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use sync_core::{FieldName, RecordType, View};
use sync_device::{Record, Space};

/// Fails if the records have `record_type` or one of `fields` only in another letter case.
pub fn check_spelling(space: &Space, record_type: &RecordType, fields: &[FieldName]) -> Result<()> {
    let type_view = View { record_type: Some(record_type.clone()), ..View::all() };
    if space.for_each(&type_view, |_| ControlFlow::Break(()))?.is_none() {
        let list_type = |record: Record| vec![record.record_type.to_string()];
        return check_names(space, &View::all(), "type", [record_type.as_str()].into(), list_type);
    }
    let list_fields =
        |record: Record| record.fields.iter_json().map(|(field, _)| field.into_owned()).collect();
    check_names(
        space,
        &type_view,
        "field",
        fields.iter().map(FieldName::as_str).collect(),
        list_fields,
    )
}

/// Reads the records of `view` until `list_names` has returned each of the `missing` names.
fn check_names(
    space: &Space,
    view: &View,
    kind: &str,
    mut missing: BTreeSet<&str>,
    list_names: impl Fn(Record) -> Vec<String>,
) -> Result<()> {
    let mut other_spellings = BTreeSet::new();
    space.for_each(view, |record| {
        for name in list_names(record) {
            if !missing.remove(name.as_str())
                && missing.iter().any(|typed| typed.eq_ignore_ascii_case(&name))
            {
                other_spellings.insert(name);
            }
        }
        if missing.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    for typed in missing {
        if let Some(name) = other_spellings.iter().find(|name| name.eq_ignore_ascii_case(typed)) {
            bail!("no record has the {kind} {typed:?}, but some have {name:?}; use that spelling");
        }
        eprintln!("note: no record on this device has the {kind} {typed:?} yet");
    }
    Ok(())
}
