//! The main workflow, end to end.

use serde_json::json;

use crate::harness::CliHarness;

#[test]
fn two_devices_share_a_catalogue_edit_it_offline_and_settle_their_conflict() {
    let mut harness = CliHarness::new();
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    let track = |id: u32| json!({"Id": id, "Name": format!("Träck {id}"), "Composer": null, "Price": 0.99, "Tags": [id]});
    harness
        .write("tracks.jsonl", String::from_iter((1..=2500).map(|id| format!("{}\n", track(id)))));

    harness.kill_server();
    harness.device("ana", &["import", "track", "tracks.jsonl", "--id-field", "Id"]).ok();
    harness.start_server();
    harness.sync(&["ana", "ben"]);
    let rows = harness.rows("ben", &["list"]);
    assert_eq!((rows.len(), &rows), (2500, &harness.rows("ana", &["list"])));
    assert!(
        rows.iter().all(|row| row["fields"] == track(row["id"].as_str().unwrap().parse().unwrap()))
    );

    harness.kill_server();
    for (user, edit) in [
        ("ana", r#"{"Composer": "Bach"}"#),
        ("ana", r#"{"Name": "Ana's"}"#),
        ("ben", r#"{"Price": 1.29}"#),
        ("ben", r#"{"Name": "Ben's"}"#),
    ] {
        harness.device(user, &["update", "track", "7", edit]).ok();
    }
    assert_eq!(harness.rows("ben", &["get", "track", "7"])[0]["pending"], true);
    harness.start_server();
    harness.sync(&["ana", "ben", "ana"]);

    let mut merged =
        json!({"Id": 7, "Name": "Ana's", "Composer": "Bach", "Price": 1.29, "Tags": [7]});
    let candidates = json!([{"id": "1", "value": "Ana's", "user": "ana"}, {"id": "2", "value": "Ben's", "user": "ben"}]);
    let conflict = json!({"type": "track", "id": "7", "field": "Name", "current": "Ana's", "candidates": candidates});
    for user in ["ana", "ben"] {
        assert_eq!(harness.rows(user, &["get", "track", "7"])[0]["fields"], merged);
        assert_eq!(harness.rows(user, &["conflicts"]), std::slice::from_ref(&conflict));
    }

    harness.device("ana", &["resolve", "track", "7", "Name", "--pick", "2"]).ok();
    harness.sync(&["ana", "ben"]);
    merged["Name"] = "Ben's".into();
    assert_eq!(harness.rows("ben", &["get", "track", "7"])[0]["fields"], merged);
    assert_eq!(
        (harness.rows("ben", &["conflicts"]).len(), harness.status("ben", "conflicts")),
        (0, json!(0))
    );

    let log = harness.run(&["log", "--space", "s", "--after", "2502", "--json"]).ok().rows();
    let told = log
        .iter()
        .map(|it| format!("{} {} {} {}", it["sequence"], it["id"], it["status"], it["user"]));
    let expected = [
        r#"2503 "7" "applied" "ben""#,
        r#"2504 "7" "conflict" "ben""#,
        r#"2505 "7" "applied" "ana""#,
    ];
    assert_eq!(Vec::from_iter(told), expected);
}

#[test]
fn what_people_see() {
    let harness = CliHarness::new();
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    let mut transcript = String::new();
    for line in [
        r#"ana create task {"title":"Milk\u001b[2J\u009b","views":1} --id t1"#,
        "ana sync",
        r#"ben upsert task t1 {"title":"Eggs","size":12}"#,
        "ben update task t9 --increment views=-1 --unset due",
        "ben list",
        "ben sync",
        "ben conflicts",
        "ben undelivered",
        "ben undelivered --json",
        "ben status",
        "ben resolve task t1 title --pick 9",
        r#"ben resolve task t1 title --value "Both""#,
        r#"ben list task --where {"title":"Both"} --json"#,
        r#"ben subscribe small --type task --where {"size":{"$lt":5}}"#,
        "ben delete task t1",
        "ben get task t1",
    ] {
        let ran = harness.run(&Vec::from_iter(["device"].into_iter().chain(line.split(' '))));
        transcript += &format!("$ {line}\n{}{}[exit {}]\n\n", ran.stdout, ran.stderr, ran.code);
    }
    insta::assert_snapshot!(transcript.replace(&harness.url, "URL"));
}

#[test]
fn a_device_holds_only_its_views() {
    let harness = CliHarness::new();
    harness.init("ana");
    let token = harness.token("ben", &["--space", "s"]);
    harness
        .device(
            "ben",
            &[
                "init",
                "--server",
                &harness.url,
                "--token",
                &token,
                "--space",
                "s",
                "--no-subscribe",
            ],
        )
        .ok();
    harness
        .device(
            "ben",
            &["subscribe", "urgent", "--type", "task", "--where", r#"{"priority":{"$gte":2}}"#],
        )
        .ok();
    for (record_type, id, priority) in
        [("task", "low", 1), ("task", "high", 2), ("note", "other", 3)]
    {
        harness
            .device(
                "ana",
                &["create", record_type, &json!({"priority": priority}).to_string(), "--id", id],
            )
            .ok();
    }
    harness.sync(&["ana", "ben"]);
    assert_eq!(
        Vec::from_iter(harness.rows("ben", &["list"]).iter().map(|row| &row["id"])),
        ["high"]
    );
}

#[test]
fn a_device_that_is_killed_while_it_syncs_loses_and_doubles_nothing() {
    let harness = CliHarness::new();
    harness.init("ana");
    harness.device("ana", &["create", "counter", "{}", "--id", "c"]).ok();
    let line = concat!(r#"{"op":"update","type":"counter","id":"c","increment":{"n":1}}"#, "\n");
    harness.run_with(&["device", "ana", "apply"], line.repeat(3000).as_bytes()).ok();
    for delay in [20, 60, 100, 140, 180, 220] {
        let mut syncing = harness.command(&["device", "ana", "sync"]).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(delay));
        syncing.kill().and_then(|()| syncing.wait()).unwrap();
        assert_eq!(harness.rows("ana", &["get", "counter", "c"])[0]["fields"]["n"], 3000);
    }
    harness.init("ben");
    harness.sync(&["ana", "ben"]);
    assert_eq!(harness.rows("ben", &["get", "counter", "c"])[0]["fields"]["n"], 3000);
}
