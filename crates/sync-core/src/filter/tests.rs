use super::*;

const RECORD: &str = r#"{"n":2,"big":9007199254740993,"zero":-0.0,"s":"é\"b","yes":true,"nil":null,
    "tags":["a",1,{"k":1}],"object":{"k":1},"a.b":1}"#;

fn matches(filter: &str) -> bool {
    let filter: Filter = filter.parse().unwrap();
    assert_eq!(serde_json::to_string(&filter).unwrap().parse::<Filter>().unwrap(), filter);
    filter.matches(&"r1".parse().unwrap(), &RECORD.parse().unwrap())
}

#[test]
fn each_operator_selects_what_it_says() {
    for (yes, no) in [
        (r#"{}"#, r#"{"$or":[]}"#),
        (r#"{"n":2.0}"#, r#"{"n":3}"#),
        (r#"{"n":{"$ne":3}}"#, r#"{"n":{"$ne":2}}"#),
        (r#"{"n":{"$gt":1.5,"$lt":2.5}}"#, r#"{"n":{"$gt":2}}"#),
        (r#"{"n":{"$gte":2,"$lte":2}}"#, r#"{"n":{"$lt":2}}"#),
        (r#"{"big":{"$gt":9007199254740992}}"#, r#"{"big":{"$gt":1e30}}"#),
        (r#"{"zero":{"$eq":0,"$gte":0,"$in":[5,0]}}"#, r#"{"zero":{"$lt":0}}"#),
        (r#"{"s":{"$gt":"é\"a"}}"#, r##"{"s":{"$gt":"é#"}}"##),
        (r#"{"yes":{"$gt":false}}"#, r#"{"yes":{"$lt":true}}"#),
        (r#"{"n":{"$in":[10,2,"x"]}}"#, r#"{"n":{"$in":[]}}"#),
        (r#"{"nil":{"$exists":true}}"#, r#"{"nil":{"$exists":false}}"#),
        (r#"{"tags":{"$contains":{"k":1}}}"#, r#"{"s":{"$contains":"b"}}"#),
        (r#"{"object":{"k":1}}"#, r#"{"tags":"a"}"#),
        (r#"{"a.b":1}"#, r#"{"object.k":1}"#),
        (r#"{"$id":{"$gte":"r1"}}"#, r#"{"$id":"r2"}"#),
        (r#"{"$or":[{"n":1},{"n":2}]}"#, r#"{"$and":[{"n":1},{"n":2}]}"#),
        (r#"{"$not":{"n":1}}"#, r#"{"n":{"$not":{"$gt":1}}}"#),
    ] {
        assert!(matches(yes), "{yes}");
        assert!(!matches(no), "{no}");
    }
}

#[test]
fn comparisons_across_types_are_false() {
    for operator in ["$eq", "$gt", "$gte", "$lt", "$lte"] {
        for (name, other) in [("n", r#""2""#), ("s", "1"), ("yes", "1"), ("nil", "0")] {
            assert!(!matches(&format!(r#"{{"{name}":{{"{operator}":{other}}}}}"#)));
        }
    }
}

#[test]
fn an_absent_field_is_not_null() {
    assert!(matches(r#"{"nil":null}"#));
    assert!(!matches(r#"{"absent":null}"#));
    assert!(matches(r#"{"absent":{"$ne":null}}"#));
}

#[test]
fn a_bad_filter_is_an_error_that_names_the_cause() {
    let huge = format!(r#"{{"a":"{}"}}"#, "x".repeat(MAX_FILTER_BYTES));
    for (filter, cause) in [
        (r#"{"n":{"$regex":"a"}}"#, r#"unknown operator "$regex""#),
        (r#"{"$nor":[]}"#, r#"unknown operator "$nor""#),
        (r#"{"n":{"$gt":1,"k":2}}"#, r#"unknown operator "k""#),
        (r#"{"n":{"$in":1}}"#, "$in must be an array"),
        (r#"{"n":{"$exists":1}}"#, "$exists must be true or false"),
        (r#"{"$or":[1]}"#, "a filter must be a JSON object"),
        (r#"{"":1}"#, "a field name must have 1 to 150 characters"),
        (r#"{"n":1,"n":2}"#, r#"the key "n" twice"#),
        ("{", "not valid JSON"),
        (&huge, "too many bytes in a filter"),
    ] {
        let error = filter.parse::<Filter>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
