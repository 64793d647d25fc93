//! Which type or field a name in SQL refers to.
//!
//! Records may spell a name in several letter cases, and SQL ignores case. Any user can add such a record, so which
//! spelling gets the plain name must not depend on insertion order, or on deleted records. The declared spelling
//! decides, then the query's own. If neither does, the query fails.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use super::identifiers::Identifiers;
use crate::storage::catalogue::Name;
use crate::{Error, Result};

pub(super) fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Groups names by their SQL name in lower case. Within a group the order is the same on every device:
/// what is declared comes first, and lower case before upper.
pub(super) fn group_spellings<'n>(
    names: impl Iterator<Item = &'n Name>,
    to_sql_name: impl Fn(&str) -> String,
) -> BTreeMap<String, Vec<&'n Name>> {
    let mut groups = BTreeMap::<_, Vec<&Name>>::new();
    for name in names {
        groups.entry(to_sql_name(&name.text).to_ascii_lowercase()).or_default().push(name);
    }
    for spellings in groups.values_mut() {
        spellings.sort_by_key(|name| Reverse((name.is_declared, &name.text)));
    }
    groups
}

/// Assigns names that differ in more than letter case, by appending `:2`, `:3` and so on.
#[derive(Default)]
pub(super) struct SqlNames(HashSet<String>);

impl SqlNames {
    pub fn take(&mut self, text: &str) -> String {
        let mut names =
            (1..).map(|count| if count == 1 { text.into() } else { format!("{text}:{count}") });
        names.find(|name: &String| self.0.insert(name.to_ascii_lowercase())).unwrap_or_default()
    }

    /// Reserves each of `built_ins`, unless the app has declared that name.
    pub fn reserve<'n>(
        &mut self,
        built_ins: &[&str],
        names: impl Iterator<Item = &'n Name> + Clone,
    ) {
        let is_declared = |text: &str| {
            names.clone().any(|name| name.is_declared && name.text.eq_ignore_ascii_case(text))
        };
        self.0.extend(built_ins.iter().filter(|text| !is_declared(text)).map(ToString::to_string));
    }
}

/// SQLite reserves names that begin with `sqlite_`.
pub(super) fn get_table_name(record_type: &str) -> String {
    let is_reserved = record_type.to_ascii_lowercase().starts_with("sqlite_");
    format!("{}{record_type}", if is_reserved { "_" } else { "" })
}

/// Orders the spellings of one name, so that the first gets it in SQL. Those that are neither declared nor present are
/// left out, unless all are. `is_selected` indicates that a `*` uses the name.
pub(super) fn order_spellings<'n>(
    spellings: &[&'n Name],
    is_present: impl Fn(&Name) -> bool,
    (identifiers, is_selected): (&Identifiers, bool),
    describe: impl FnOnce() -> String,
) -> Result<Vec<&'n Name>> {
    let mut ordered = Vec::from_iter(
        spellings.iter().copied().filter(|name| name.is_declared || is_present(name)),
    );
    let Some(first) = ordered.first() else { return Ok(vec![spellings[0]]) };
    // The declared ones come first.
    let contenders =
        &ordered[..ordered.iter().take_while(|name| name.is_declared == first.is_declared).count()];
    let own = Vec::from_iter(
        (0..contenders.len()).filter(|index| identifiers.has_spelling(&contenders[*index].text)),
    );
    match own[..] {
        [index] => ordered[..=index].rotate_right(1),
        _ if contenders.len() > 1 && (is_selected || identifiers.has_name(&first.text)) => {
            let names = Vec::from_iter(contenders.iter().map(|name| format!("{:?}", name.text)))
                .join(" and ");
            return Err(Error::Sql(format!(
                "{} {names} differ only in letter case; name one of them exactly, or declare or index only one",
                describe()
            )));
        }
        _ => {}
    }
    Ok(ordered)
}
