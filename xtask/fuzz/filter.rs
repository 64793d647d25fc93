//! Parses arbitrary text as a filter and as a rule, and evaluates it on a record from the second line.
#![no_main]

use sync_core::{Fields, Filter, Rule};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (filter, fields) = text.split_once('\n').unwrap_or((text, "{}"));
    _ = filter.parse().map(|rule| Rule::new(rule).map(|rule| rule.looked_up()));
    let (Ok(filter), Ok(fields)) = (filter.parse::<Filter>(), fields.trim().parse::<Fields>())
    else {
        return;
    };
    assert_eq!(fields.as_json().parse::<Fields>().unwrap(), fields);
    let id = "x".parse().unwrap();
    let matches = filter.matches(&id, &fields);
    assert_ne!((!filter.clone()).matches(&id, &fields), matches);
    // The serialized form may be longer and deeper than the input, and so exceed a limit.
    if let Ok(sent) = serde_json::to_string(&filter).unwrap().parse::<Filter>() {
        assert_eq!(sent.matches(&id, &fields), matches);
    }
});
