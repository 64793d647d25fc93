//! The names that a query's text uses, as it spells them.

use std::collections::HashSet;

#[derive(Debug, Default)]
pub(super) struct Identifiers {
    spellings: HashSet<String>,
    lowercase: HashSet<String>,
    /// Whether it selects `*` or `TABLE.*`.
    pub has_star: bool,
    /// The number of `SELECT` and `JOIN` keywords.
    pub source_count: usize,
}

fn is_word_char(character: char) -> bool {
    !character.is_ascii() || character.is_ascii_alphanumeric() || matches!(character, '_' | '$')
}

/// The length of the token that `text` begins with, by SQLite's rules for comments and quotes.
fn measure_token(text: &str, first: char) -> usize {
    let through = |start: usize, end: &str| {
        text[start..].find(end).map_or(text.len(), |index| start + index + end.len())
    };
    match first {
        '-' if text.starts_with("--") => through(2, "\n"),
        '/' if text.starts_with("/*") => through(2, "*/"),
        '[' => through(1, "]"),
        '"' | '`' | '\'' => {
            let mut length = through(1, &text[..1]);
            // A doubled quote is an escaped quote.
            while text[length..].starts_with(first) {
                length = through(length + 1, &text[..1]);
            }
            length
        }
        _ if is_word_char(first) => {
            text.find(|character| !is_word_char(character)).unwrap_or(text.len())
        }
        _ => 1,
    }
}

impl Identifiers {
    /// Keywords count as names, and aliases after `AS` do not.
    pub fn scan(mut sql: &str) -> Self {
        let (mut identifiers, mut previous) = (Self::default(), String::new());
        while let Some(first) = sql.chars().next() {
            let token;
            (token, sql) = sql.split_at(measure_token(sql, first));
            if first.is_ascii_whitespace() || token.starts_with("--") || token.starts_with("/*") {
                continue;
            }
            let name = match first {
                '[' => Some(token[1..].trim_end_matches(']').to_owned()),
                // SQLite also treats a string literal as an identifier where only an identifier is valid.
                '"' | '`' | '\''
                    if first != '\'' || ["from", "join", "."].contains(&&*previous) =>
                {
                    let (quote, inner) = token.split_at(1);
                    Some(
                        inner.strip_suffix(quote).unwrap_or(inner).replace(&quote.repeat(2), quote),
                    )
                }
                _ => is_word_char(first).then(|| token.to_owned()),
            };
            if let Some(name) = name.filter(|_| previous != "as") {
                identifiers.lowercase.insert(name.to_ascii_lowercase());
                identifiers.spellings.insert(name);
            }
            identifiers.has_star |=
                token == "*" && ["select", "distinct", "all", ",", "."].contains(&&*previous);
            previous = token.to_ascii_lowercase();
            identifiers.source_count += usize::from(["select", "join"].contains(&&*previous));
        }
        identifiers
    }

    /// Every name, in ASCII lower case.
    pub fn iter_names(&self) -> impl Iterator<Item = &str> {
        self.lowercase.iter().map(String::as_str)
    }

    /// Whether the query has `name` in exactly this letter case.
    pub fn has_spelling(&self, name: &str) -> bool {
        self.spellings.contains(name)
    }

    /// Whether the query has `name` in any letter case.
    pub fn has_name(&self, name: &str) -> bool {
        self.lowercase.contains(&name.to_ascii_lowercase())
    }
}

#[test]
fn names_are_found_in_any_quotes_but_not_in_strings_comments_or_aliases() {
    let sql = r#"select Ünï, "a""b", [c d], `e` as Alias, 'it''s' -- comment
                 from /* block */ T where count(*) * 2"#;
    let identifiers = Identifiers::scan(sql);
    assert!(["Ünï", "a\"b", "c d", "e", "T"].iter().all(|name| identifiers.has_spelling(name)));
    assert!(
        !["alias", "it", "s", "comment", "block"].iter().any(|name| identifiers.has_name(name))
    );
    assert!(identifiers.has_name("t") && !identifiers.has_spelling("t") && !identifiers.has_star);
    assert!(
        ["select * from t", "SELECT a, t . /**/ * from t"]
            .iter()
            .all(|sql| Identifiers::scan(sql).has_star)
    );
    assert!(Identifiers::scan("select \"unclosed").has_spelling("unclosed"));
}
