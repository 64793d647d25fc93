//! Through the command line and HTTP, nothing is lost, changed or leaked without notice.

use serde_json::json;

use crate::harness::{CliHarness, push, upsert};

const RULES: &str = r#"
[types.doc]
read = { editors = { "$contains" = { "$claim" = "sub" } } }
write = true
"#;

/// Devices that all have the record `doc/1`, which is created with `fields`.
fn create_devices(harness: &CliHarness, users: &[&str], fields: serde_json::Value) {
    users.iter().for_each(|user| harness.init(user));
    harness.rows(users[0], &["create", "doc", &fields.to_string(), "--id", "1"]);
    harness.sync(users);
}

fn update_doc(harness: &CliHarness, user: &str, fields: serde_json::Value) {
    harness.rows(user, &["update", "doc", "1", &fields.to_string()]);
}

#[test]
fn a_stale_delete_says_what_to_do_and_can_be_requeued_with_overwrite() {
    let harness = CliHarness::new();
    create_devices(&harness, &["ana", "ben"], json!({}));
    update_doc(&harness, "ben", json!({"text": "Two pages"}));
    harness.sync(&["ben"]);
    harness.rows("ana", &["delete", "doc", "1"]);
    harness.device("ana", &["sync", "--push-only"]).fails(5, "not delivered");
    let listing = harness.run(&["device", "ana", "undelivered"]).ok().stdout;
    assert!(listing.contains("text: somebody else changed") && listing.contains("requeue"));
    harness.rows("ana", &["requeue", "2", "--overwrite"]);
    harness.sync(&["ana", "ben"]);
    assert_eq!(harness.rows("ben", &["list"]).len(), 0);
}

#[test]
fn the_configuration_can_let_deletes_win_for_a_type_or_a_field() {
    for (configuration, exit_code) in [
        ("delete_wins = true", 0),
        ("fields.views.blocks_delete = false", 0),
        ("fields.other.blocks_delete = false", 5),
    ] {
        let harness = CliHarness::configured(&format!(
            "[types.doc]\nread = true\nwrite = true\n{configuration}"
        ));
        create_devices(&harness, &["ana", "ben"], json!({}));
        update_doc(&harness, "ben", json!({"views": 1}));
        harness.sync(&["ben"]);
        harness.rows("ana", &["delete", "doc", "1"]);
        assert_eq!(harness.device("ana", &["sync"]).code, exit_code, "{configuration}");
    }
}

#[test]
fn resolve_closes_only_the_candidates_that_conflicts_listed() {
    let harness = CliHarness::new();
    let users = ["ana", "ben", "cal"];
    create_devices(&harness, &users, json!({}));
    users.iter().for_each(|user| update_doc(&harness, user, json!({"title": user})));
    harness.sync(&["ana", "ben", "ana"]);
    assert_eq!(harness.rows("ana", &["conflicts"])[0]["candidates"].as_array().unwrap().len(), 2);
    harness.sync(&["cal", "ana"]);
    harness.rows("ana", &["resolve", "doc", "1", "title", "--value", r#""Ana and Ben""#]);
    harness.sync(&["ana"]);
    let conflicts = harness.device("ana", &["conflicts"]).ok().stdout;
    assert!(conflicts.contains(r#""value":"cal""#), "{conflicts}");
}

#[test]
fn a_write_with_expected_fields_applies_once() {
    let harness = CliHarness::new();
    create_devices(&harness, &["ana", "ben"], json!({"state": "requested"}));
    let approve = json!({
        "op": "update", "type": "doc", "id": "1", "set": {"state": "approved"},
        "increment": {"paid": 999}, "expected_fields": {"state": "requested"},
    });
    harness.run_with(&["device", "ana", "apply"], approve.to_string().as_bytes()).ok();
    let expected = ["--expected-fields", r#"{"state":"requested"}"#];
    harness
        .rows("ben", &[&["update", "doc", "1", r#"{"state":"denied"}"#], &expected[..]].concat());
    harness.sync(&["ana"]);
    harness.device("ben", &["sync"]).fails(5, "not delivered");
    let token = harness.token("cal", &["--space", "s"]);
    let (_, answer) = harness.call("push", &token, push("d", 1, [approve]));
    assert!(answer.to_string().contains("precondition_failed"), "{answer}");
    let fields = harness.rows("ben", &["get", "doc", "1"])[0]["fields"].take();
    assert_eq!(fields, json!({"state": "approved", "paid": 999}));
}

#[test]
fn every_entry_point_rejects_a_number_that_would_read_back_differently() {
    let harness = CliHarness::new();
    harness.init("ana");
    let fields = r#"{"id":89014103211118510720}"#;
    let change = upsert("sim", "1", json!("FIELDS")).to_string().replace(r#""FIELDS""#, fields);
    harness.write("sims.json", format!("[{fields}]"));
    for result in [
        harness.device("ana", &["create", "sim", fields]),
        harness.run_with(&["device", "ana", "apply"], change.as_bytes()),
        harness.device("ana", &["import", "sim", "sims.json"]),
        harness.device("ana", &["list", "sim", "--where", fields]),
    ] {
        let message = result.stderr;
        assert!(result.code != 0 && message.contains("89014103211118510720"), "{message}");
        assert!(message.contains("text"), "{message}");
    }
    let body = push("d", 1, [json!("CHANGE")]).to_string().replace(r#""CHANGE""#, &change);
    let (_, answer) = harness.call("push", &harness.token("ben", &["--space", "s"]), body);
    assert!(answer.to_string().contains("89014103211118510720"), "{answer}");
    assert_eq!((harness.status("ana", "pending"), harness.commits()), (json!(0), 0));

    harness.rows("ana", &["create", "sim", r#"{"mass":1e300,"ratio":0.10000000000000000001}"#]);
    assert_eq!(harness.rows("ana", &["list"])[0]["fields"], json!({"mass": 1e300, "ratio": 0.1}));
}

#[test]
fn a_database_that_was_served_with_rules_is_not_served_without_them_by_accident() {
    let mut harness = CliHarness::configured(RULES);
    harness.kill_server();
    let serve = ["serve", "--listen", "127.0.0.1:0"];
    harness.run(&serve).fails(1, "allow_unrestricted_access");
    harness.write("empty.toml", "# Nothing yet.\n");
    harness.run(&[&serve[..], &["--config", "empty.toml"]].concat()).fails(1, "empty");

    // The copy that an export makes is as private as the original.
    harness.write("export", harness.run(&["export"]).ok().stdout);
    harness.run(&["import", "export", "--data", "copy"]).ok();
    harness.run(&[&serve[..], &["--data", "copy"]].concat()).fails(1, "allow_unrestricted_access");

    harness
        .write("sync.toml", "allow_unrestricted_access = true\n[metrics]\nlisten = '127.0.0.1:0'");
    harness.start_server();
}

#[test]
fn serve_says_whether_rules_are_in_force() {
    for (configuration, has_rules) in [(RULES, true), ("", false)] {
        let harness = CliHarness::stopped(configuration);
        let arguments = ["serve", "--json", "--config", "sync.toml", "--listen", "127.0.0.1:0"];
        let mut command = harness.command(&arguments);
        let mut server =
            crate::harness::Running(command.stderr(std::process::Stdio::null()).spawn().unwrap());
        let lines = serde_json::Deserializer::from_reader(server.0.stdout.as_mut().unwrap());
        let line: serde_json::Value = lines.into_iter().next().unwrap().unwrap();
        assert_eq!(line["has_rules"], has_rules);
    }
}

#[test]
fn an_author_who_loses_access_lists_its_candidate_as_undelivered() {
    let harness = CliHarness::configured(RULES);
    create_devices(&harness, &["ana", "ben"], json!({"editors": ["ana", "ben"], "text": "Old"}));
    update_doc(&harness, "ana", json!({"text": "Ana's"}));
    update_doc(&harness, "ben", json!({"text": "Ben's essay", "notes": "Held back"}));
    harness.sync(&["ana", "ben"]);

    // Merely losing the view closes nothing.
    harness.rows("ben", &["unsubscribe", "all"]);
    harness.rows("ben", &["subscribe", "other", "--type", "doc", "--where", r#"{"text":"Other"}"#]);
    harness.sync(&["ben", "ana"]);
    assert_eq!(harness.status("ana", "conflicts"), 1);

    update_doc(&harness, "ana", json!({"editors": ["ana"]}));
    harness.sync(&["ana"]);
    harness.device("ben", &["sync"]).fails(5, "not delivered");
    let entry = harness.rows("ben", &["undelivered"]).remove(0);
    assert_eq!(entry["reason"], "forbidden");
    let text = entry.to_string();
    assert!(text.contains("Ben's essay") && text.contains("Held back"), "{text}");
    assert!(!text.contains("Ana's"), "{text}");
    harness.sync(&["ana"]);
    assert_eq!(harness.status("ana", "conflicts"), 0);
}

#[test]
fn an_undelivered_edit_keeps_its_record_after_a_delete_but_not_after_a_loss_of_access() {
    for (change, is_kept) in [
        (&["delete", "doc", "1"][..], true),
        (&["update", "doc", "1", r#"{"editors":["ana"]}"#], false),
    ] {
        let harness = CliHarness::configured(RULES);
        let fields = json!({"editors": ["ana", "ben"], "text": "Confidential"});
        create_devices(&harness, &["ana", "ben"], fields);
        harness.rows("ana", change);
        harness.sync(&["ana"]);
        update_doc(&harness, "ben", json!({"note": "Late"}));
        harness.device("ben", &["sync"]).fails(5, "not delivered");
        let listing = harness.device("ben", &["undelivered"]).ok().stdout;
        assert_eq!(listing.contains("Confidential"), is_kept, "{listing}");
    }
}

#[test]
fn lost_writes_show_in_the_status_until_they_are_acknowledged() {
    let mut harness = CliHarness::new();
    create_devices(&harness, &["ana"], json!({}));
    harness.run(&["backup", "backup.db"]).ok();
    update_doc(&harness, "ana", json!({"text": "Lost"}));
    harness.sync(&["ana"]);
    harness.kill_server();
    let data = harness.directory.path().join("sync-data");
    ["server.db-wal", "server.db-shm"]
        .iter()
        .for_each(|name| _ = std::fs::remove_file(data.join(name)));
    std::fs::rename(harness.directory.path().join("backup.db"), data.join("server.db")).unwrap();
    harness.start_server();
    harness.device("ana", &["sync"]).fails(5, "not delivered");
    assert_eq!(harness.status("ana", "lost_write_count"), 1);
    harness.rows("ana", &["acknowledge-lost-writes"]);
    assert_eq!(harness.status("ana", "lost_write_count"), 0);
}
