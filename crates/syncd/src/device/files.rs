//! `import` and `apply`: a whole file is queued, or nothing.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use sync_core::{
    Change, FieldMap, FieldName, Fields, Kind, RecordId, RecordKey, RecordType, Value, digest,
};
use sync_device::Space;

use super::lines::{Input, explain};
use crate::output::count;

pub fn import(
    space: &Space,
    record_type: &RecordType,
    file: &Path,
    id_field: Option<&FieldName>,
) -> Result<u64> {
    let (input, mut ids) = (Input::open(file)?, HashSet::<[u8; 8]>::new());
    let objects = space.bulk(|bulk| {
        input.for_each(|item| {
            ensure!(item.get().starts_with('{'), "it is not a JSON object");
            let fields = item.get().parse::<Fields>()?.to_map();
            let id = id_field.map_or_else(|| Ok(space.new_id()), |field| id_in(&fields, field))?;
            ids.extend(id_field.map(|_| digest(id.as_str().as_bytes())));
            let key = RecordKey { record_type: record_type.clone(), id };
            bulk.write(Change::setting(Kind::Upsert, key, fields))?;
            Ok(())
        })
    })?;
    if id_field.is_some() && objects > ids.len() as u64 {
        let repeated = count(objects - ids.len() as u64, "object");
        eprintln!(
            "note: {repeated} had the id of an earlier one, and set the fields of that record again"
        );
    }
    Ok(objects)
}

fn id_in(fields: &FieldMap, field: &FieldName) -> Result<RecordId> {
    let value: &Value = fields
        .get(field)
        .with_context(|| format!("it has no field {field:?} to take the id from"))?;
    match value.as_text() {
        Some(text) => Ok(RecordId::new(text)?),
        None if value.as_json().starts_with(['{', '[', 'n']) => {
            bail!("its id, in {field:?}, is neither text nor a number")
        }
        // Its digits would not be the id's, as 100000000000000000000 reads back as 1e20.
        None if value.decode::<f64>().is_ok() && value.as_json().contains('e') => {
            bail!(
                "its id, in {field:?}, would read back as {value}; store it as text, in double quotes"
            )
        }
        None => Ok(RecordId::new(value.as_json())?),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Op {
    Create,
    Update,
    Upsert,
    Delete,
    Assert,
    Group,
}

#[derive(Deserialize)]
#[serde(expecting = "a write: an object with an op")]
struct Line {
    op: Op,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AssertLine {
    #[serde(rename = "op")]
    _op: Op,
    r#type: RecordType,
    id: RecordId,
    kind: FieldName,
    set: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GroupLine {
    #[serde(rename = "op")]
    _op: Op,
    writes: Vec<Change>,
}

fn parse<'a, T: Deserialize<'a>>(item: &'a RawValue) -> Result<T> {
    serde_json::from_str(item.get()).map_err(|error| anyhow!(explain(&error)))
}

pub fn apply(space: &Space, file: &Path) -> Result<u64> {
    let input = Input::open(file)?;
    space.bulk(|bulk| {
        input.for_each(|item| {
            let line = parse::<Line>(item).map_err(|it| {
                anyhow!("{it}; `apply --help` shows writes, and `import` takes plain records")
            });
            match line?.op {
                Op::Group => {
                    let writes = parse::<GroupLine>(item)?.writes;
                    bulk.transaction(|group| {
                        writes.into_iter().try_for_each(|change| group.write(change).map(drop))
                    })?
                }
                Op::Assert => {
                    let AssertLine { r#type, id, kind, set, .. } = parse(item)?;
                    bulk.assert(r#type, id, kind, &set.get().parse::<Fields>()?)?
                }
                _ => bulk.write(parse(item)?)?,
            };
            Ok(())
        })
    })
}
