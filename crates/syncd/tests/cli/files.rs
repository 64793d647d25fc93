//! `import` and `apply` accept files as users save them, and queue each file atomically.

use serde_json::json;

use crate::harness::CliHarness;

#[test]
fn a_file_gives_the_same_records_however_it_was_saved() {
    let harness = CliHarness::new();
    harness.init("ana");
    let [a, b] = [r#"{"id":1,"name":"é"}"#, r#"{"id":"two","name":null}"#];
    for (index, content) in [
        format!("{a}\n{b}\n"),
        format!("\u{feff}{a}\r\n{b}"),
        format!("\n\n  {a}  \n \t\r\n\u{feff}{b}\n\n"),
        format!("[{a},{b}]"),
        format!("\u{feff}\r\n[\r\n  {},\r\n\r\n  {b}\r\n]\r\n", a.replace(',', ",\r\n")),
    ]
    .iter()
    .enumerate()
    {
        let record_type = format!("type{index}");
        harness.write("input", content);
        assert_eq!(
            harness.rows("ana", &["import", &record_type, "input", "--id-field", "id"]),
            [json!({"queued": 2})]
        );
        let rows = harness
            .rows("ana", &["list", &record_type])
            .into_iter()
            .map(|row| json!([row["id"], row["fields"]]));
        assert_eq!(
            Vec::from_iter(rows),
            [json!(["1", {"id": 1, "name": "é"}]), json!(["two", {"id": "two", "name": null}])]
        );
    }
}

#[test]
fn a_bad_line_is_named_and_nothing_is_queued() {
    let harness = CliHarness::new();
    harness.init("ana");
    let endless = format!("{{\"id\":1}}\n{}", " ".repeat(17 << 20));
    for (content, line, cause) in [
        (&b"{\"id\":1}\r\n\r\n{\"id\":2,\r\n{\"id\":3}"[..], 3, "not valid JSON"),
        (b"{\"id\":1}\n7\n", 2, "not a JSON object"),
        (b"{\"id\":1}\n{\"name\":2}\n", 2, r#"no field "id""#),
        (b"{\"id\":null}\n", 1, "neither text nor a number"),
        (b"{\"id\":1}\n{\"id\":\"\"}\n", 2, "a record id must have"),
        (b"{\"id\":1,\"a\":1,\"a\":2}\n", 1, r#"the key "a" twice"#),
        (b"{\"id\":1}\n{\"id\":\"\xe9\"}\n", 2, "not UTF-8"),
        (b"\n[{\"id\":1},\n{\n\"name\":2\n}]", 3, r#"no field "id""#),
        (b"[{\"id\":1},\n{\"id\":2}", 2, "not valid JSON"),
        (endless.as_bytes(), 2, "more than 16777216 bytes"),
    ] {
        harness.write("input", content);
        let ran =
            harness.device("ana", &["import", "t", "input", "--id-field", "id"]).fails(1, cause);
        ran.fails(1, &format!("nothing was queued, because of line {line} of input"));
    }
    harness.write("input", b"\xff\xfe{\0}\0");
    harness.device("ana", &["import", "t", "input"]).fails(1, "UTF-16");

    let good = r#"{"op":"create","type":"t","id":"1"}"#;
    for (line, cause) in [
        (r#"{"op":"move","type":"t","id":"1"}"#, "unknown variant `move`"),
        (r#"{"op":"update","type":"t","id":"1","sett":{}}"#, "unknown field `sett`"),
        (
            r#"{"op":"update","type":"t","id":"1","set":{"a":1},"unset":["a"]}"#,
            "more than one operation",
        ),
        (r#"{"op":"delete","type":"t","id":"1","set":{"a":1}}"#, "a delete takes no set"),
        (r#"{"op":"group","writes":[]}"#, "at least one mutation"),
        (good, "exists already"),
    ] {
        harness
            .run_with(&["device", "ana", "apply"], format!("{good}\n{line}").as_bytes())
            .fails(1, cause)
            .fails(1, "line 2 of");
    }
    assert_eq!(
        (harness.status("ana", "pending"), harness.rows("ana", &["list"]).len()),
        (json!(0), 0)
    );
}

#[test]
fn apply_takes_every_kind_of_write() {
    let harness = CliHarness::new();
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    let lines = r#"{"op":"create","type":"task","id":"t1","set":{"title":"Buy milk","due":1}}
        {"op":"update","type":"task","id":"t1","set":{"done":true},"unset":["due"],"increment":{"views":1}}
        {"op":"upsert","type":"stock","id":"s1","set":{"count":5}}
        {"op":"create","type":"task","id":"t2"}
        {"op":"delete","type":"task","id":"t2"}
        {"op":"assert","type":"progress","id":"film-9","kind":"position","set":{"seconds":1312}}
        {"op":"group","writes":[{"op":"create","type":"invoice","id":"i1","set":{}},{"op":"update","type":"stock","id":"s1","increment":{"count":-1}}]}"#;
    harness.run_with(&["device", "ana", "apply"], lines.as_bytes()).ok();
    harness.sync(&["ana", "ben"]);
    let fields = harness.rows("ben", &["list"]).into_iter().map(|mut row| row["fields"].take());
    let expected = [
        json!({}),
        json!({"seconds": 1312}),
        json!({"count": 4}),
        json!({"title": "Buy milk", "done": true, "views": 1}),
    ];
    assert_eq!(Vec::from_iter(fields), expected);
}
