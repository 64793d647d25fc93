//! The temporary views that one query runs on: one for each type that it names.
//!
//! A view only renames the columns of a record table, so SQLite flattens it into the query.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use sync_core::{RecordType, SpaceId};

use super::identifiers::Identifiers;
use super::names::{SqlNames, get_table_name, group_spellings, order_spellings, quote_name};
use crate::Result;
use crate::storage::catalogue::{self, Name};
use crate::storage::tables::{self, RecordTable};
use crate::storage::{Tx, indexes};

/// Well below SQLite's own limit. A record used as a map could otherwise exceed any limit.
const MAX_COLUMNS: usize = 1500;
/// Below SQLite's limit on the terms of one `UNION ALL`.
const MAX_UNION_TERMS: usize = 400;
/// A table or column of these names would shadow SQL's built-in one, so only a declared type or field gets such a name.
const BUILT_IN_TABLES: [&str; 2] = ["json_each", "json_tree"];
const BUILT_IN_VALUES: [&str; 2] = ["true", "false"];
const SEARCH_SUFFIX: &str = "_search";

/// What a view's column shows.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Source {
    Space,
    Id,
    Pending,
    /// The record's id, unless it has a field that is spelt like this.
    FieldOrId(String),
    Field(String),
    /// A search column, which depends on all of these fields.
    Search(Vec<String>),
}

#[derive(PartialEq, Eq)]
pub(super) struct View {
    pub name: String,
    pub record_type: String,
    pub columns: Vec<(String, Source)>,
    pub select: String,
}

/// For each table and field, the number of the last row that was found to have it.
pub(super) type RowHints = HashMap<(String, Option<String>), i64>;

/// One type's table in each space that has it.
type TypeTables<'a> = Vec<(&'a SpaceId, Rc<RecordTable>)>;

pub(super) struct Planner<'a> {
    pub tx: &'a Tx<'a>,
    /// None for a query of all spaces.
    pub space: Option<&'a SpaceId>,
    pub identifiers: &'a Identifiers,
    pub hints: &'a mut RowHints,
    /// Whether the views depend on which records exist.
    pub has_read_records: bool,
}

/// Merges the names of several spaces. A name is declared if any of them declares it.
fn merge_names(names: impl Iterator<Item = Name>) -> Vec<Name> {
    let mut merged = BTreeMap::<String, bool>::new();
    names.for_each(|name| *merged.entry(name.text).or_default() |= name.is_declared);
    merged.into_iter().map(|(text, is_declared)| Name { text, is_declared }).collect()
}

fn build_column_sql(table: &RecordTable, source: &Source) -> String {
    match source {
        Source::Space => table.build_space_sql(),
        Source::Id | Source::Search(_) => table.build_id_sql(),
        Source::Pending => table.build_pending_sql(),
        Source::FieldOrId(field) if !table.is_universal(field) => {
            format!(
                "iif({}, {}, {})",
                table.build_presence_sql(field),
                table.build_field_sql(field),
                table.build_id_sql()
            )
        }
        Source::Field(field) | Source::FieldOrId(field) => table.build_field_sql(field),
    }
}

fn is_indexable(table: &RecordTable, source: &Source) -> bool {
    match source {
        Source::Field(field) => table.is_indexable(field),
        Source::FieldOrId(field) => table.is_universal(field),
        _ => true,
    }
}

impl Planner<'_> {
    pub fn plan_views(&mut self) -> Result<Vec<View>> {
        // `task:2` is another spelling of `task`.
        let mut named = HashSet::new();
        for name in self.identifiers.iter_names() {
            named.extend(
                [
                    Some(name),
                    name.rsplit_once(':').map(|(plain, _)| plain),
                    name.strip_suffix(SEARCH_SUFFIX),
                ]
                .into_iter()
                .flatten(),
            );
        }
        let mut types = catalogue::list_types(self.tx, self.space)?;
        types.retain(|(_, name)| named.contains(&*get_table_name(&name.text).to_ascii_lowercase()));
        let mut tables_by_type = BTreeMap::<&str, Vec<_>>::new();
        for (space, name) in &types {
            let table = tables::find_table(self.tx, space, &RecordType::new(&name.text)?)?;
            tables_by_type.entry(&name.text).or_default().extend(table.map(|table| (space, table)));
        }

        // Each name's first spelling is named before any other, which could otherwise take it as `x:2`.
        let merged = merge_names(types.iter().map(|(_, name)| name.clone()));
        let (mut first_spellings, mut other_spellings) = (Vec::new(), Vec::new());
        for spellings in group_spellings(merged.iter(), get_table_name).values() {
            let mut absent = BTreeSet::new();
            for name in spellings.iter().filter(|name| spellings.len() > 1 && !name.is_declared) {
                if !self.is_present(&tables_by_type[name.text.as_str()], None)? {
                    absent.insert(&name.text);
                }
            }
            let is_present = |name: &Name| !absent.contains(&name.text);
            let ordered =
                order_spellings(spellings, is_present, (self.identifiers, false), || {
                    "the types".into()
                })?;
            first_spellings.push(ordered[0]);
            other_spellings.extend(&ordered[1..]);
        }

        let (mut names, mut views) = (SqlNames::default(), Vec::new());
        names.reserve(&BUILT_IN_TABLES, first_spellings.iter().copied());
        // The app has created these, so they come before any type of the same name.
        for Name { text: record_type, .. } in &first_spellings {
            views.extend(self.plan_search_view(
                record_type,
                &tables_by_type[record_type.as_str()],
                &mut names,
            )?);
        }
        for Name { text: record_type, .. } in first_spellings.into_iter().chain(other_spellings) {
            let name = names.take(&get_table_name(record_type));
            if self.identifiers.has_name(&name) {
                views.push(self.plan_view(
                    name,
                    record_type,
                    &tables_by_type[record_type.as_str()],
                )?);
            }
        }
        self.materialize_for_joins(&mut views, &tables_by_type);
        Ok(views)
    }

    /// Whether any record of `tables` has `field`. If `field` is `None`, whether any record exists.
    fn is_present(&mut self, tables: &TypeTables, field: Option<&str>) -> Result<bool> {
        self.has_read_records = true;
        for (_, table) in tables {
            let hint =
                self.hints.entry((table.build_source_sql(), field.map(Into::into))).or_default();
            if let Some(number) = catalogue::find_row_with(self.tx, table, field, *hint)? {
                *hint = number;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn plan_search_view(
        &self,
        record_type: &str,
        tables: &TypeTables,
        names: &mut SqlNames,
    ) -> Result<Option<View>> {
        let name = get_table_name(record_type) + SEARCH_SUFFIX;
        let ([(_, table)], Some(_), true) =
            (&tables[..], self.space, self.identifiers.has_name(&name))
        else {
            return Ok(None);
        };
        let index = indexes::find_search_index(self.tx, table)?;
        let Some(index) = index.filter(|index| index.is_complete()) else { return Ok(None) };
        let fields =
            Source::Search(index.fields.iter().map(|field| field.as_str().into()).collect());
        Ok(Some(View {
            name: names.take(&name),
            record_type: record_type.into(),
            columns: vec![
                ("_id".into(), Source::Id),
                ("rank".into(), fields.clone()),
                ("text".into(), fields),
            ],
            select: index.build_select_sql(table),
        }))
    }

    fn plan_view(&mut self, name: String, record_type: &str, tables: &TypeTables) -> Result<View> {
        let columns = self.plan_columns(record_type, tables)?;
        let mut selects = Vec::from_iter(tables.iter().map(|(_, table)| {
            let values =
                Vec::from_iter(columns.iter().map(|(_, source)| build_column_sql(table, source)));
            format!("SELECT {} FROM {}", values.join(", "), table.build_source_sql())
        }));
        while selects.len() > MAX_UNION_TERMS {
            selects = selects
                .chunks(MAX_UNION_TERMS)
                .map(|terms| format!("SELECT * FROM ({})", terms.join(" UNION ALL ")))
                .collect();
        }
        Ok(View {
            name,
            record_type: record_type.into(),
            columns,
            select: selects.join(" UNION ALL "),
        })
    }

    /// SQLite builds an automatic index for a join only on a real column. A `LIMIT` makes it materialize the view
    /// first, which turns every column into a real one.
    fn materialize_for_joins(
        &self,
        views: &mut [View],
        tables_by_type: &BTreeMap<&str, TypeTables>,
    ) {
        if views.len() < 2 && self.identifiers.source_count < 2 {
            return;
        }
        for View { record_type, columns, select, .. } in views {
            let named = columns.iter().filter(|(name, _)| self.identifiers.has_name(name));
            let tables = &tables_by_type[record_type.as_str()];
            if named
                .into_iter()
                .any(|(_, source)| tables.iter().any(|(_, table)| !is_indexable(table, source)))
            {
                select.push_str(" LIMIT -1");
            }
        }
    }

    fn plan_columns(
        &mut self,
        record_type: &str,
        tables: &TypeTables,
    ) -> Result<Vec<(String, Source)>> {
        let (identifiers, mut all_fields) = (self.identifiers, Vec::new());
        for (space, _) in tables {
            all_fields.extend(catalogue::list_fields(
                self.tx,
                space,
                &RecordType::new(record_type)?,
            )?);
        }
        let fields = merge_names(all_fields.into_iter());
        // A natural join also uses every column.
        let uses_all = identifiers.has_star || identifiers.has_name("natural");

        // Each entry records whether it is the first spelling of its name.
        let mut chosen = Vec::new();
        for (name, spellings) in group_spellings(fields.iter(), str::to_owned) {
            let is_named = identifiers.has_name(&name)
                || (2..=spellings.len())
                    .any(|count| identifiers.has_name(&format!("{name}:{count}")));
            // Finding a field may read all records, so it is done only where the result depends on it.
            let is_relevant = uses_all || (is_named && (spellings.len() > 1 || name == "id"));
            let mut absent = BTreeSet::new();
            for field in spellings.iter().filter(|field| is_relevant && !field.is_declared) {
                if !self.is_present(tables, Some(&field.text))? {
                    absent.insert(&field.text);
                }
            }
            let is_present = |field: &Name| !absent.contains(&field.text);
            let describe = || format!("in the type {record_type:?}, the fields");
            let ordered =
                order_spellings(&spellings, is_present, (identifiers, uses_all), describe)?;
            // A query that names a field keeps working after the last record with that field loses it.
            if is_present(ordered[0]) || (is_named && name != "id") {
                chosen.extend(
                    ordered.into_iter().enumerate().map(|(index, field)| (field, index == 0)),
                );
            }
        }
        if chosen.len() > MAX_COLUMNS {
            chosen
                .sort_by_key(|(field, _)| (!identifiers.has_name(&field.text), !field.is_declared));
            chosen.truncate(MAX_COLUMNS);
        }
        chosen.sort_by_cached_key(|(field, is_first)| {
            (!is_first, !field.is_declared, field.text.to_ascii_lowercase())
        });

        let mut names = SqlNames::default();
        names.reserve(&BUILT_IN_VALUES, fields.iter());
        let mut columns =
            Vec::from_iter(self.space.is_none().then(|| (names.take("_space"), Source::Space)));
        columns
            .extend([(names.take("_id"), Source::Id), (names.take("_pending"), Source::Pending)]);
        let is_id = |field: &Name| field.text.eq_ignore_ascii_case("id");
        if !chosen.iter().any(|(field, _)| is_id(field)) {
            columns.push((names.take("id"), Source::Id));
        }
        for (field, is_first) in chosen {
            let source = match is_id(field) && is_first {
                // One record with an `id` field must not hide the ids of all the other records.
                true => Source::FieldOrId(field.text.clone()),
                false => Source::Field(field.text.clone()),
            };
            columns.push((names.take(&field.text), source));
        }
        Ok(columns)
    }
}

impl View {
    /// The name with its column list, as `CREATE VIEW` and `CREATE TABLE` both take it.
    pub fn build_signature(&self) -> String {
        let columns = Vec::from_iter(self.columns.iter().map(|(name, _)| quote_name(name)));
        format!("{} ({})", quote_name(&self.name), columns.join(", "))
    }
}
