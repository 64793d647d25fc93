//! Each mistake gets a clear message and its exit code, and loses nothing.

use crate::harness::CliHarness;

#[test]
fn a_bad_argument_is_wrong_usage_and_names_the_cause() {
    let harness = CliHarness::new();
    harness.init("ana");
    let long = "x".repeat(151);
    for (arguments, cause) in [
        (&["list", "--where", r#"{"a":{"$regex":"x"}}"#][..], r#"unknown operator "$regex""#),
        (&["subscribe", "v", "--where", "{oops"], "the filter is not valid JSON"),
        (
            &["create", "task", "{}", "--id", &long],
            "must have 1 to 150 characters, and this one has 151",
        ),
        (&["delete", "task", ""], "a record id must have 1 to 150 characters"),
        (&["create", "task", "[1]"], "expected a JSON object"),
        (&["create", "task", r#"{"a":1e999}"#], "beyond the range of a double"),
        (&["update", "task", "t1", "--increment", "views=1.5"], "N must be a whole number"),
        (&["update", "task", "t1"], "required"),
    ] {
        assert_eq!(harness.device("ana", arguments).fails(2, cause).stdout, "");
    }
    assert_eq!(harness.status("ana", "pending"), 0);
    assert_eq!(harness.status("ana", "views").as_array().unwrap().len(), 1);
}

#[test]
fn a_wrong_token_exits_4_and_the_write_goes_with_the_right_one() {
    let harness = CliHarness::new();
    harness.init("ana");
    harness.device("ana", &["create", "task", "{}"]).ok();
    for (token, cause) in [
        (
            harness.token("ana", &["--space", "s", "--data", "another-server"]),
            "not signed by this server",
        ),
        (harness.token("ana", &["--space", "other"]), r#"does not grant the space "s""#),
    ] {
        harness.device("ana", &["login", "--token", &token]).ok();
        harness.device("ana", &["sync"]).fails(4, cause);
    }
    let bens = harness.token("ben", &["--space", "s"]);
    harness
        .device("ana", &["login", "--token", &bens])
        .fails(4, r#"belongs to "ana", not to "ben""#);
    harness.device("ana", &["login", "--token", "nonsense"]).fails(4, "not a token");
    assert_eq!(
        (harness.status("ana", "pending"), harness.status("ana", "undelivered")),
        (1.into(), 0.into())
    );

    harness.device("ana", &["login", "--token", &harness.token("ana", &["--space", "s"])]).ok();
    assert_eq!(harness.rows("ana", &["sync"])[0]["pushed"], 1);
}

#[test]
fn an_absent_server_exits_3_and_the_write_goes_when_it_is_back() {
    let mut harness = CliHarness::new();
    harness.init("ana");
    harness.device("ana", &["create", "task", "{}"]).ok();
    harness.kill_server();
    harness.device("ana", &["sync", "--timeout", "300ms"]).fails(3, "the server was not reached");
    harness.start_server();
    assert_eq!(harness.rows("ana", &["sync"])[0]["pushed"], 1);
}

#[test]
fn a_refused_write_exits_5_once_and_is_kept() {
    let harness = CliHarness::new();
    harness.init("ana");
    harness
        .device(
            "ana",
            &["login", "--token", &harness.token("ana", &["--space", "s", "--read-only"])],
        )
        .ok();
    harness.device("ana", &["upsert", "task", "t1", r#"{"title":"Milk"}"#]).ok();
    harness.device("ana", &["sync"]).fails(5, "1 write was not delivered");
    harness.sync(&["ana"]);
    let kept = harness.rows("ana", &["undelivered"]).remove(0);
    assert_eq!((&kept["reason"], &kept["set"]["title"]), (&"forbidden".into(), &"Milk".into()));
    harness.device("ana", &["get", "task", "t1"]).fails(1, "not found");
}

#[test]
fn a_missing_file_or_folder_is_named_and_not_made() {
    let harness = CliHarness::new();
    harness.device("typo", &["list"]).fails(1, "there is no typo");
    harness.run(&["log", "--space", "s", "--data", "typo"]).fails(1, "there is no typo/server.db");
    let token = harness.token("ana", &["--space", "s"]);
    harness
        .device("typo", &["init", "--server", "localhost:4680", "--token", &token, "--space", "s"])
        .fails(1, "is not an address");
    assert!(!harness.directory.path().join("typo").exists());
    harness
        .run(&["serve", "--listen", harness.url.trim_start_matches("http://")])
        .fails(1, "cannot listen on");
}

#[test]
fn a_mistake_is_answered_with_what_to_do_next() {
    let harness = CliHarness::new();
    harness.init("ana");
    harness.write("text", "A shopping list");
    let init = format!(
        "device new init --server {} --token {}",
        harness.url,
        harness.token("ana", &["--space", "s"])
    );
    for (line, code, advice) in [
        ("sync", 2, "syncd device ana.db sync"),
        (&format!("{init} --space typo"), 4, r#"grants {"s"}, and not "typo""#),
        ("device new list", 1, "syncd device FILE init"),
        ("device text list", 1, "Choose another name"),
        ("device ana resolve task t1 title --value eggs", 2, "quotes of its own"),
        ("device ana dismiss t1", 2, "`undelivered`"),
        ("device ana requeue 99 --even-if-landed", 1, "`undelivered`"),
        ("device ana unsubscribe nope", 1, "`status`"),
        ("device ana import task text", 1, "one object a line"),
        ("log --space typo", 1, "`syncd spaces`"),
        ("prune --space s --older-than 30", 2, "90d"),
        ("import text", 1, "`syncd export`"),
        ("verify --db sqlite:ana", 1, "`syncd migrate`"),
        ("verify --db sqlite:ana", 1, "CREATE TABLE sync_schema"),
    ] {
        harness.run(&Vec::from_iter(line.split(' '))).fails(code, advice);
    }
    let help = |arguments: &[&str]| harness.run(arguments).ok().stdout.contains("--db");
    assert!(help(&["verify", "--help"]) && !help(&["device", "ana", "list", "--help"]));
    assert!(harness.run(&["completions", "bash"]).ok().stdout.contains("undelivered"));
}
