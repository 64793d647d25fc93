//! The queue through the command line: each command is a process of its own.

use serde_json::json;
use sync_testkit::{Fate, Way};

use crate::harness::CliHarness;

#[test]
fn writes_queued_with_no_server_take_effect_once_and_in_order_though_answers_are_lost() {
    let mut harness = CliHarness::new();
    let proxy = harness.proxy();
    harness.init("ana");
    harness
        .device("ana", &["login", "--server", &format!("http://127.0.0.1:{}", proxy.port())])
        .ok();
    harness.kill_server();
    let mut expected = Vec::new();
    for round in 0..3 {
        let id = format!("t{round}");
        harness.device("ana", &["create", "task", "{}", "--id", &id]).ok();
        harness.device("ana", &["update", "task", "t0", "--increment", "n=1"]).ok();
        expected.extend([id, "t0".into()]);
    }
    harness.device("ana", &["sync", "--timeout", "200ms"]).fails(3, "not reached");

    harness.start_server();
    proxy.set(|way, _| if way == Way::Down { Fate::Cut } else { Fate::Forward });
    while harness.commits() == 0 {
        harness.device("ana", &["sync", "--timeout", "300ms"]).fails(3, "not reached");
    }
    assert_eq!(harness.status("ana", "pending"), 6);
    proxy.heal();
    harness.sync(&["ana"]);
    let log = harness.run(&["--json", "log", "--space", "s"]).rows();
    assert_eq!(Vec::from_iter(log.iter().map(|it| it["id"].as_str().unwrap())), expected);
    assert_eq!(harness.rows("ana", &["get", "task", "t0"])[0]["fields"], json!({"n": 3}));
}

#[test]
fn assertions_fold_and_children_get_the_servers_name_of_their_parent() {
    let harness = CliHarness::new();
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    let handle = harness.rows("ana", &["create", "list", "{}", "--server-named"])[0]["id"].take();
    harness
        .device("ana", &["create", "task", &json!({"list": handle}).to_string(), "--id", "t"])
        .ok();
    for seconds in 1..=3 {
        let fields = json!({"seconds": seconds}).to_string();
        harness.device("ana", &["assert", "task", "t", "position", &fields]).ok();
    }
    assert_eq!(harness.status("ana", "pending"), 3);
    harness.sync(&["ana", "ben"]);
    let name = harness.rows("ben", &["list", "list"])[0]["id"].take();
    assert_ne!(name, handle);
    assert_eq!(
        harness.rows("ben", &["list", "task"])[0]["fields"],
        json!({"list": name, "seconds": 3})
    );
    assert_eq!(harness.rows("ana", &["get", "list", handle.as_str().unwrap()])[0]["id"], name);
}

/// Ana's create of a list is committed, its response is lost and its receipt is pruned. Returns its handle.
fn lose_the_outcome_of_a_create() -> (CliHarness, sync_testkit::Proxy, serde_json::Value) {
    let harness = CliHarness::new();
    let proxy = harness.proxy();
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    harness
        .device("ana", &["login", "--server", &format!("http://127.0.0.1:{}", proxy.port())])
        .ok();
    let handle = harness.rows("ana", &["create", "list", "{}", "--server-named"])[0]["id"].take();
    harness
        .device("ana", &["create", "task", &json!({"list": handle}).to_string(), "--id", "t"])
        .ok();
    proxy.set(|way, _| if way == Way::Down { Fate::Cut } else { Fate::Forward });
    while harness.rows("ben", &["list"]).is_empty() {
        harness.device("ana", &["sync", "--timeout", "300ms"]).fails(3, "not reached");
        harness.sync(&["ben"]);
    }
    harness.run(&["prune", "--space", "s", "--all"]).ok();
    proxy.heal();
    (harness, proxy, handle)
}

#[test]
fn a_create_of_unknown_outcome_is_found_by_a_pull() {
    let (harness, _proxy, _) = lose_the_outcome_of_a_create();
    harness.sync(&["ana", "ana", "ben"]);
    let name = harness.rows("ben", &["list", "list"])[0]["id"].take();
    assert_eq!(harness.rows("ben", &["list", "task"])[0]["fields"], json!({"list": name}));
    assert_eq!(harness.rows("ana", &["list", "list"]).len(), 1);
}

#[test]
fn a_create_of_unknown_outcome_holds_back_its_children_until_it_is_found() {
    let (harness, _proxy, handle) = lose_the_outcome_of_a_create();
    harness.device("ana", &["sync", "--push-only"]).fails(5, "undelivered");
    assert_eq!([harness.status("ana", "held_back"), harness.status("ana", "undelivered")], [1, 1]);
    harness.device("ana", &["requeue", "1"]).fails(1, "may have been applied");
    harness.device("ana", &["dismiss", "1"]).ok();
    assert_eq!(harness.rows("ana", &["undelivered"])[0]["reason"], "parent_unknown");
    let name = harness.rows("ben", &["list"])[0]["id"].take();
    harness.device("ana", &["found", handle.as_str().unwrap(), name.as_str().unwrap()]).ok();
    harness.device("ana", &["requeue", "2"]).ok();
    harness.sync(&["ana", "ben"]);
    assert_eq!(harness.rows("ben", &["list", "task"])[0]["fields"], json!({"list": name}));
}
