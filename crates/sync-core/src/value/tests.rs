use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn value(json: &str) -> Value {
    json.parse().unwrap()
}

#[test]
fn spellings_of_one_value_are_equal() {
    assert_eq!(value("1"), value("1.0"));
    assert_eq!(value("100"), value("1e2"));
    assert_eq!(value(r#"{"a":1,"b":[2.50]}"#), value(r#"{ "b": [2.5], "\u0061": 1 }"#));
    assert_eq!(value(r#""\u00e9\/""#), Value::from("é/"));
    assert_ne!(value("null"), value(r#""null""#));
}

#[test]
fn numbers_stay_exact() {
    let exact = ["9007199254740993", "-9223372036854775808", "18446744073709551615"];
    for json in exact.into_iter().chain(["1.789", "-0.0", "5e-324", "1.7976931348623157e308"]) {
        assert_eq!(value(json).as_json(), json);
    }
}

#[test]
fn a_number_whose_integer_part_would_change_is_rejected() {
    for json in [
        "18446744073709551616",
        "89014103211118510720",
        "-9223372036854775809",
        "8.9014103211118510720e19",
        "9007199254740993.5",
        r#"{"ids":[1,89014103211118510720]}"#,
    ] {
        let error = json.parse::<Value>().unwrap_err();
        assert!(matches!(error, ValueError::InexactNumber { .. }), "{json}");
        assert!(error.to_string().contains("store it as text"));
    }
    assert!(Value::encode(&(u128::from(u64::MAX) + 2)).is_err());
    assert!(r#"{"id":89014103211118510720}"#.parse::<Fields>().is_err());
    assert!(r#"{"id":89014103211118510720}"#.parse::<crate::Filter>().is_err());
}

#[test]
fn a_number_whose_integer_part_reads_back_is_accepted() {
    for (json, expected) in [
        ("1e300", "1e300"),
        ("100000000000000000000", "1e20"),
        ("-0.00125e25", "-1.25e22"),
        ("9007199254740993.0", "9007199254740993"),
        ("9.007199254740993e15", "9007199254740993"),
        ("9007199254740992.25", "9007199254740992"),
        ("0.1000000000000000000001", "0.1"),
    ] {
        assert_eq!(value(json).as_json(), expected);
    }
}

#[test]
fn nan_and_infinity_are_refused_wherever_they_hide() {
    #[derive(Serialize)]
    struct Reading {
        samples: Vec<Option<f32>>,
    }
    let hidden = Fields::encode(&Reading { samples: vec![None, Some(f32::NAN)] });
    assert!(matches!(hidden, Err(ValueError::NotFinite)));
    assert!(matches!(Value::try_from(f64::INFINITY), Err(ValueError::NotFinite)));
    assert!(matches!("1e999".parse::<Value>(), Err(ValueError::NotFinite)));
}

#[test]
fn nesting_is_bounded_in_values_and_in_fields() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(nested(64).parse::<Value>().is_ok());
    assert!(Fields::from_stored(&format!(r#"{{"a":{}}}"#, nested(64))).is_ok());
    for depth in [65, 100_000] {
        assert!(matches!(nested(depth).parse::<Value>(), Err(ValueError::TooDeep)));
        let stored = Fields::from_stored(&format!(r#"{{"a":{}}}"#, nested(depth)));
        assert!(matches!(stored, Err(ValueError::TooDeep)));
    }
}

#[test]
fn a_repeated_key_or_a_bad_field_name_is_refused() {
    assert!(matches!(r#"{"a":1,"a":2}"#.parse::<Value>(), Err(ValueError::DuplicateKey(_))));
    assert!(matches!(r#"{"a\u0000":1}"#.parse::<Fields>(), Err(ValueError::FieldName(_))));
    assert!("[1]".parse::<Fields>().is_err());
    assert_eq!(value(r#"{"a\u0000":"\u0000"}"#).as_json(), r#"{"a\u0000":"\u0000"}"#);
}

#[test]
fn the_key_that_could_not_be_read_back_is_refused() {
    let object = std::collections::BTreeMap::from([(RESERVED_KEY, 1)]);
    assert!(Value::encode(&object).is_err());
    let first_once_sorted = format!(r#"{{"z":1,"{RESERVED_KEY}":1}}"#);
    assert!(matches!(first_once_sorted.parse::<Value>(), Err(ValueError::ReservedKey)));
    let change = crate::Change::new(crate::Kind::Create, crate::RecordKey::new("a", "b").unwrap());
    let checked = change.set(RESERVED_KEY.parse().unwrap(), 1).check();
    assert_eq!(checked, Err(crate::ChangeError::ReservedField));
    let harmless = r#"{"$serde_json::private::Number":"1"}"#;
    assert_eq!(value(harmless).as_json(), harmless);
}

#[test]
fn strings_are_found_and_replaced_at_any_depth_but_not_in_keys_or_within_text() {
    let nested = value(r#"{"h":["h",{"k":"h"},"say \"h\""]}"#);
    assert_eq!(nested.strings(), ["h", "h", r#"say "h""#]);
    let replaced = nested.with_strings(|text| (text == "h").then(|| "name".into()));
    assert_eq!(replaced, Some(value(r#"{"h":["name",{"k":"name"},"say \"h\""]}"#)));
    assert_eq!(nested.with_strings(|_| None), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_finite_double_round_trips(bits: u64) {
        let double = f64::from_bits(bits);
        prop_assume!(double.is_finite());
        let stored = Value::try_from(double).unwrap();
        prop_assert_eq!(stored.decode::<f64>().unwrap().to_bits(), bits);
        prop_assert_eq!(&value(stored.as_json()), &stored);
    }

    #[test]
    fn any_text_round_trips(text in "(?s).*") {
        let stored = value(Value::from(text.as_str()).as_json());
        prop_assert_eq!(stored.as_text().unwrap(), text);
    }
}
