//! `sql` and `sync --follow`.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::harness::{CliHarness, Running, wait_until};

#[test]
fn sql_reads_with_pending_writes_and_refuses_to_write() {
    let harness = CliHarness::new();
    harness.init("ana");
    harness.device("ana", &["create", "task", r#"{"title": "Milk", "n": 2}"#, "--id", "t"]).ok();
    assert_eq!(
        harness.rows("ana", &["sql", "select id, title, n * 2 as twice from task"]),
        [json!({"id": "t", "title": "Milk", "twice": 4})]
    );
    harness.device("ana", &["sql", "delete from task"]).fails(1, "only one SELECT");
    harness.device("ana", &["sql", "select colour from task"]).fails(1, "colour");
}

#[test]
fn follow_prints_each_change_through_an_outage_and_sends_what_other_processes_queue() {
    let mut harness = CliHarness::new();
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    let mut follower =
        Running(harness.command(&["--json", "device", "ben", "sync", "--follow"]).spawn().unwrap());
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();

    harness.device("ana", &["create", "task", r#"{"n": 1}"#, "--id", "t"]).ok();
    harness.sync(&["ana"]);
    assert_eq!(next()["fields"], json!({"n": 1}));
    harness.kill_server();
    harness.device("ana", &["delete", "task", "t"]).ok();
    harness.start_server();
    harness.sync(&["ana"]);
    assert_eq!(next(), json!({"type": "task", "id": "t", "deleted": true}));

    harness.device("ben", &["create", "task", "{}", "--id", "from ben"]).ok();
    assert_eq!(next()["id"], "from ben");
    harness.sync(&["ana"]);
    assert_eq!(harness.rows("ana", &["list"])[0]["id"], "from ben");
}

#[test]
fn follow_switches_to_the_server_that_login_names() {
    let harness = CliHarness::new();
    harness.init("ana");
    harness.rows("ana", &["login", "--server", "http://127.0.0.1:1"]);
    harness.rows("ana", &["create", "task", "{}"]);
    let _follower =
        Running(harness.command(&["device", "ana", "sync", "--follow"]).spawn().unwrap());
    wait_until(|| !harness.status("ana", "last_error").is_null());
    harness.rows("ana", &["login", "--server", &harness.url]);
    wait_until(|| harness.status("ana", "pending") == 0);
    assert_eq!(harness.commits(), 1);
}

#[test]
fn a_guest_searches_its_records_and_then_signs_up() {
    let harness = CliHarness::new();
    harness.rows("guest", &["init", "--guest", "--space", "draft"]);
    harness.rows("guest", &["create", "task", r#"{"title": "Crème brûlée"}"#, "--id", "t"]);
    harness.device("guest", &["search", "task", "creme"]).fails(1, "create-index");
    harness.device("guest", &["create-index", "Task", "title"]).fails(1, "some have \"task\"");
    harness.device("guest", &["create-index", "task", "Title"]).fails(1, "some have \"title\"");
    harness.rows("guest", &["create-index", "task", "title", "--full-text"]);
    assert_eq!(harness.rows("guest", &["search", "task", "-CREME bru"])[0]["id"], "t");
    assert_eq!(harness.status("guest", "pending"), 1);
    harness.device("guest", &["sync"]).fails(1, "--link-account");

    let token = harness.token("ana", &["--space", "s"]);
    let login = ["login", "--server", &harness.url, "--token", &token];
    harness.device("guest", &login).fails(4, "--link-account");
    harness.rows("guest", &[&login[..], &["--link-account", "--space", "s"]].concat());
    harness.sync(&["guest"]);
    assert_eq!(harness.run(&["--json", "log", "--space", "s"]).rows()[0]["user"], "ana");
}
