//! Comparing and searching text as users expect: in any letter case, and with or without accents.

use std::cmp::Ordering;

use serde_json::Value as Json;
use unicode_normalization::UnicodeNormalization;

/// The maximum number of words in a search, and of characters in each word.
const MAX_SEARCH_WORDS: usize = 32;
const MAX_WORD_CHARS: usize = 100;

/// `text` in lower case and without accents. Marks that change a letter in other scripts are kept.
fn fold_text(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let is_accent = |character: &char| ('\u{300}'..='\u{36f}').contains(character);
    let mut folded = String::with_capacity(text.len());
    for character in
        text.nfkd().filter(|character| !is_accent(character)).nfc().flat_map(char::to_lowercase)
    {
        // Unicode gives these no decomposition.
        match character {
            'æ' => folded.push_str("ae"),
            'œ' => folded.push_str("oe"),
            'ß' => folded.push_str("ss"),
            'đ' | 'ð' => folded.push('d'),
            'ı' => folded.push('i'),
            'ł' => folded.push('l'),
            'ø' => folded.push('o'),
            'ς' => folded.push('σ'),
            other => folded.push(other),
        }
    }
    folded
}

/// The order of `COLLATE unicode`. Texts that differ only in case or accents are ordered by their bytes.
pub(crate) fn compare_text(left: &str, right: &str) -> Ordering {
    let folded = if left.is_ascii() && right.is_ascii() {
        let to_lowercase = |byte: u8| byte.to_ascii_lowercase();
        left.bytes().map(to_lowercase).cmp(right.bytes().map(to_lowercase))
    } else {
        fold_text(left).cmp(&fold_text(right))
    };
    folded.then_with(|| left.cmp(right))
}

/// Whether a script has no spaces between words: Thai, Lao, kana, Han, and Hangul with its particles.
fn is_unspaced(character: char) -> bool {
    matches!(character as u32,
        0xe00..=0xeff | 0x3040..=0x30ff | 0x31f0..=0x31ff | 0x3400..=0x9fff | 0xac00..=0xd7af | 0xf900..=0xfaff | 0x20000..=0x3ffff)
}

/// Whether a character only affects rendering: a soft hyphen, a joiner, or a variation selector.
fn is_invisible(character: char) -> bool {
    matches!(character as u32, 0xad | 0x200c | 0x200d | 0x2060 | 0x20e3 | 0xfe00..=0xfe0f | 0xe0100..=0xe01ef)
}

/// What a full-text index stores of a column. An array or an object is JSON text there, in which an
/// escape such as `\n` would otherwise become part of the next word.
pub(crate) fn to_indexed_text(column: &str) -> String {
    fn join_words(json: &Json) -> String {
        match json {
            Json::Null => String::new(),
            Json::String(text) => format!("{text} "),
            Json::Array(items) => items.iter().map(join_words).collect(),
            Json::Object(members) => {
                members.iter().map(|(key, value)| format!("{key} {}", join_words(value))).collect()
            }
            scalar => format!("{scalar} "),
        }
    }
    if column.starts_with(['[', '{'])
        && let Ok(json) = serde_json::from_str(column)
    {
        return to_search_text(&join_words(&json));
    }
    to_search_text(column)
}

/// `text` as the tokenizer must get it. Each character of an unspaced script is a word.
fn to_search_text(text: &str) -> String {
    if text.is_ascii() {
        return fold_text(text);
    }
    // These signs would decompose into letters, and so join the word before them.
    let folded = fold_text(&text.replace(is_invisible, "").replace(['™', '℠'], " "));
    let mut spaced = String::with_capacity(2 * folded.len());
    for character in folded.chars() {
        if is_unspaced(character) {
            spaced.extend([' ', character, ' '])
        } else {
            spaced.push(character)
        }
    }
    spaced
}

/// The FTS5 query for what a user has typed: every word as a phrase, and the last as a prefix.
pub(crate) fn to_search_query(typed: &str) -> String {
    let words = typed.split_whitespace().filter(|word| word.chars().any(char::is_alphanumeric));
    let phrases = words.take(MAX_SEARCH_WORDS).map(|word| {
        let word = String::from_iter(word.chars().take(MAX_WORD_CHARS));
        format!("\"{}\"", to_search_text(&word).replace(['"', '\0'], " "))
    });
    let query = Vec::from_iter(phrases).join(" ");
    // An empty phrase matches nothing.
    if query.is_empty() { "\"\"".into() } else { query + "*" }
}

#[derive(Clone, Copy)]
enum LikeToken {
    AnyText,
    AnyCharacter,
    Literal(char),
}

/// A pattern of SQL's `LIKE`, which ignores letter case in every script.
pub(crate) struct LikePattern(Option<Vec<LikeToken>>);

fn fold_case(character: char) -> char {
    if character.is_ascii() {
        return character.to_ascii_lowercase();
    }
    match character.to_lowercase().next() {
        Some('ς') => 'σ',
        lowercase => lowercase.unwrap_or(character),
    }
}

impl LikePattern {
    pub fn parse(pattern: &str, escape: Option<char>) -> Self {
        let mut characters = pattern.chars();
        let read_token = || {
            Some(match characters.next()? {
                // A pattern that ends in its escape character matches nothing.
                character if Some(character) == escape => {
                    characters.next().map(|next| LikeToken::Literal(fold_case(next)))
                }
                '%' => Some(LikeToken::AnyText),
                '_' => Some(LikeToken::AnyCharacter),
                character => Some(LikeToken::Literal(fold_case(character))),
            })
        };
        Self(std::iter::from_fn(read_token).collect())
    }

    pub fn matches(&self, text: &str) -> bool {
        let Some(mut tokens) = self.0.as_deref() else { return false };
        let mut text = text.chars();
        // After a mismatch, the last `%` consumes one more character.
        let mut retry = None;
        loop {
            if let [LikeToken::AnyText, rest @ ..] = tokens {
                if rest.is_empty() {
                    return true;
                }
                (tokens, retry) = (rest, Some((rest, text.clone())));
                continue;
            }
            match (tokens, text.next()) {
                (_, None) => return tokens.is_empty(),
                ([LikeToken::AnyCharacter, rest @ ..], _) => tokens = rest,
                ([LikeToken::Literal(expected), rest @ ..], Some(found))
                    if *expected == fold_case(found) =>
                {
                    tokens = rest
                }
                _ => {
                    let Some((retry_tokens, retry_text)) = &mut retry else { return false };
                    retry_text.next();
                    (tokens, text) = (retry_tokens, retry_text.clone());
                }
            }
        }
    }
}
