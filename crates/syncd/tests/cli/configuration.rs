//! The TOML file, and what the server offers beside the protocol.

use serde_json::{Value, json};

use crate::harness::{CliHarness, agent, page, pull, push, upsert, wait_until};

#[test]
fn a_mistake_stops_the_start_and_is_named_with_its_line() {
    let harness = CliHarness::new();
    let rule = |rule: &str| format!("[types.t]\nwrite = true\nread = {rule}");
    let lookup = |filter: &str| {
        format!("{{ a.'$in'.'$lookup' = {{ type = 't', field = 'a', where = {filter} }} }}")
    };
    for (toml, line, cause) in [
        ("\n\n[type.task]".into(), 3, "unknown field `type`"),
        ("[types.task]\nread = true".into(), 1, "missing field `write`"),
        (rule("'yes'"), 3, "a JSON object"),
        (rule("{ a.'$clam' = 'sub' }"), 3, "unknown operator"),
        (rule("{ a.'$ne'.'$clam' = 'sub' }"), 3, "$claim or $lookup"),
        (rule("{ a.'$in' = [{ '$claim' = 'sub' }] }"), 3, "$claim or $lookup"),
        (rule("{ '$allow'.claim = 'role' }"), 3, "`equals` or `contains`"),
        (rule(&lookup(&lookup("{}"))), 3, "outside any other"),
        ("cors_origins = ['*']".into(), 1, "an origin is like"),
        ("[retention]\nkeep = '90'".into(), 2, "a time is like"),
        (
            "[auth]\njwks_url = 'http://example.com'\nissuer = 'i'\naudience = 'a'".into(),
            1,
            "https://",
        ),
    ] {
        harness.write("bad.toml", toml);
        harness
            .run(&["serve", "--config", "bad.toml"])
            .fails(1, cause)
            .fails(1, &format!("line {line},"));
    }
    harness.write("bad.toml", rule("true\nschema = 'absent.json'"));
    harness.run(&["serve", "--config", "bad.toml"]).fails(1, "absent.json");
    harness.write("bad.toml", rule(&lookup("{}").replace("'t'", "'typo'")));
    harness.run(&["serve", "--config", "bad.toml"]).fails(1, "\"typo\", which is not declared");
}

#[test]
fn the_file_of_the_manual_is_accepted_however_it_was_saved() {
    let harness = CliHarness::new();
    let manual = include_str!("../../../../docs/configuration.md");
    let toml = manual.split("```").nth(1).unwrap().trim_start_matches("toml");
    harness.write("manual.toml", format!("\u{feff}{}", toml.replace('\n', "\r\n\r\n")));
    harness.write("task.schema.json", "\u{feff}{}\r\n");
    harness.run(&["spaces", "--config", "manual.toml"]).ok();
}

#[test]
fn a_type_can_have_a_schema_read_only_fields_and_conflict_policies() {
    let mut harness = CliHarness::new();
    harness.write(
        "task.json",
        r#"{"required": ["title"], "properties": {"title": {"type": "string"}}}"#,
    );
    let toml = "[metrics]\nlisten = '127.0.0.1:0'\n[types.task]\nread = true\nwrite = true\nschema = 'task.json'
        read_only_fields = ['approved']\nconflicts = { a = 'client_wins', b = 'server_wins' }";
    harness.write("sync.toml", toml);
    harness.kill_server();
    harness.start_server();
    let token = harness.token("ana", &["--space", "s"]);
    let write = |device: &str, set| {
        let mut answer =
            harness.call("push", &token, push(device, 1, [upsert("task", "t", set)])).1;
        answer["result"]["answers"][0]["decided"][0].take()
    };
    assert_eq!(write("1", json!({"title": "Milk", "a": 1, "b": 1}))["status"], "applied");
    assert_eq!(
        write("2", json!({"a": 2, "b": 2}))["decisions"],
        json!({"a": "client_wins", "b": "server_wins"})
    );
    for (code, field) in [("schema", "title"), ("read_only", "approved")] {
        let problem = &write(code, json!({field: true}))["refusal"]["problems"][0];
        assert_eq!([&problem["code"], &problem["field"]], [code, field]);
    }
}

#[test]
fn retention_prunes_in_the_background() {
    let harness = CliHarness::configured("retention.keep = '200ms'");
    harness.call(
        "push",
        &harness.token("ana", &["--space", "s"]),
        push("d", 1, [upsert("t", 1, json!({}))]),
    );
    wait_until(|| harness.run(&["--json", "spaces"]).rows()[0]["horizon"] == 1);
}

#[test]
fn only_listed_origins_are_allowed_and_metrics_are_not_public() {
    let listed = "https://app.example.com";
    let harnesses =
        [CliHarness::new(), CliHarness::configured(&format!("cors_origins = ['{listed}']"))];
    let allows = |harness: &CliHarness, origin| {
        let request = agent().options(format!("{}/v1/pull", harness.url)).header("origin", origin);
        let answer = request.header("access-control-request-method", "POST").call().unwrap();
        answer.headers().contains_key("access-control-allow-origin")
    };
    assert!(allows(&harnesses[1], listed));
    assert!(!allows(&harnesses[0], listed) && !allows(&harnesses[1], "https://other.example.com"));
    let status = |path| {
        agent().get(format!("{}/{path}", harnesses[0].url)).call().unwrap().status().as_u16()
    };
    assert_eq!(["healthz", "readyz", "metrics"].map(status), [200, 200, 404]);
}

#[test]
fn the_served_openapi_document_fits_real_requests_and_answers() {
    let harness = CliHarness::new();
    let mut document = agent().get(format!("{}/v1/openapi.json", harness.url)).call().unwrap();
    let mut document: Value = serde_json::from_reader(document.body_mut().as_reader()).unwrap();
    // So that a key which the document lacks is noticed.
    let schemas = document["components"]["schemas"].as_object_mut().unwrap().values_mut();
    schemas
        .filter(|it| it["properties"].is_object())
        .for_each(|it| it["additionalProperties"] = false.into());
    let fits = |part: &Value, body: &Value| {
        let mut schema = part["content"]["application/json"]["schema"].clone();
        schema["components"] = document["components"].clone();
        jsonschema::validate(&schema, body).map_err(|error| error.to_string())
    };
    let token = harness.token("ana", &["--space", "s"]);
    let exchange = |name: &str, body: Value| {
        let (call, (status, answer)) =
            (&document["paths"][format!("/v1/{name}")]["post"], harness.call(name, &token, &body));
        assert_eq!(fits(&call["requestBody"], &body).is_ok(), status != 400, "{body}");
        let described = &call["responses"][if status == 200 { "200" } else { "default" }];
        assert_eq!(fits(described, &answer), Ok(()));
        assert!(fits(described, &json!({"time": 1, "result": {}})).is_err());
        answer
    };
    let cursor = page(&exchange("pull", pull(&Value::Null, 0)))["cursor"].clone();
    let mut asks = push("c", 1, [upsert("t", 1, json!({"a": 3}))]);
    asks["writes"][0]["mutations"][0]["on_conflict"] = "pull".into();
    for body in [
        push("a", 1, [upsert("t", 1, json!({"a": 1})), upsert("t", 2, json!({}))]),
        push("a", 3, [json!({"op": "delete", "type": "t", "id": "2"})]),
        push("a", 4, [json!({"op": "create", "type": "t", "id": "$handle:1"})]),
        push(
            "a",
            5,
            [
                json!({"op": "update", "type": "t", "id": "absent", "unset": ["a"], "increment": {"n": 1}}),
            ],
        ),
        push("a", 5, [upsert("t", "other content", json!({}))]),
        push("a", 9, [upsert("t", "a gap", json!({}))]),
        push("b", 1, [upsert("t", 1, json!({"a": null, "held": [1]}))]),
        push("b", 2, [json!({"op": "unknown", "type": "t", "id": "1"})]),
        asks,
    ] {
        exchange("push", body);
    }
    for body in [
        pull(&cursor, 0),
        pull(&"damaged".into(), 0),
        json!({"space": "other", "device": "d", "views": []}),
        json!({}),
    ] {
        exchange("pull", body);
    }
}

#[cfg(unix)]
#[test]
fn sigterm_finishes_an_open_push() {
    use std::io::{Read, Write};
    let mut harness = CliHarness::new();
    let (token, body) = (
        harness.token("ana", &["--space", "s"]),
        push("d", 1, [upsert("t", 1, json!({}))]).to_string(),
    );
    let connect = |port| std::net::TcpStream::connect(("127.0.0.1", port));
    let (mut stream, length) = (connect(harness.port()).unwrap(), body.len());
    let head = format!(
        "Authorization: Bearer {token}\r\nContent-Length: {length}\r\nExpect: 100-continue"
    );
    write!(stream, "POST /v1/push HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    stream.read_exact(&mut [0; 12]).unwrap();
    let kill = format!("kill {}", harness.server().id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    wait_until(|| connect(harness.port()).is_err());
    stream.write_all(body.as_bytes()).unwrap();
    assert!(std::io::read_to_string(stream).unwrap().contains("applied"));
    assert!(harness.server().wait().unwrap().success());
}
