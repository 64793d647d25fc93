//! Compatibility with earlier releases: their files must open intact, and their requests get the same responses.

use std::path::Path;

use serde_json::{Value, json};
use sync_core::{Envelope, PullReply, PushReply};
use sync_testkit::{Fate, Way};

use crate::harness::{CliHarness, pull, push, upsert};

const FILES: [&str; 3] = ["server.db", "device.db", "export.jsonl"];
/// Keys whose values vary between runs, or are human-readable text that may be reworded.
const UNSTABLE: [&str; 8] =
    ["time", "tag", "cursor", "message", "oldest_seconds", "last_error", "server", "bytes"];

/// Leaves a device with a conflict, and with writes at every stage.
fn live_a_little() -> CliHarness {
    let (harness, apply) = (CliHarness::new(), |lines: Value| lines.to_string().into_bytes());
    let write = |file, lines| _ = harness.run_with(&["device", file, "apply"], &apply(lines)).ok();
    let add = json!({"op": "update", "type": "task", "id": "t1", "increment": {"views": 1}});
    ["ana", "ben"].iter().for_each(|user| harness.init(user));
    harness.rows("ben", &["subscribe", "open", "--type", "task", "--where", r#"{"done":false}"#]);
    let milk = json!({"title": "Milk", "done": false, "größe": [1.5, u64::MAX, null]});
    let long = json!({"title": "Notes", "text": "so long that it is deflated ".repeat(100)});
    write(
        "ana",
        json!([
            upsert("task", "t1", milk),
            upsert("task", "t2", long),
            upsert("task", "gone", json!({}))
        ]),
    );
    harness.sync(&["ana", "ben"]);
    for user in ["ana", "ben"] {
        let held_back = json!({"title": user, user: true});
        write(
            user,
            json!([upsert("task", "t1", held_back), upsert("task", "t2", json!({"title": user}))]),
        );
    }
    write("ana", json!([{"op": "delete", "type": "task", "id": "gone"}]));
    harness.sync(&["ana", "ben", "ana"]);
    harness.rows("ana", &["resolve", "task", "t2", "title", "--value", r#""Both""#]);
    harness.sync(&["ana", "ben"]);
    harness.run(&["prune", "--space", "s", "--before", "3"]).ok();

    write(
        "ben",
        json!([{"op": "update", "type": "task", "id": "gone", "set": {"refused": true}}, add]),
    );
    harness.device("ben", &["sync", "--push-only"]).fails(5, "not delivered");
    let proxy = harness.proxy();
    proxy.set(|way, _| if way == Way::Down { Fate::Cut } else { Fate::Forward });
    harness.rows("ben", &["login", "--server", &format!("http://127.0.0.1:{}", proxy.port())]);
    write("ben", json!([add]));
    harness.device("ben", &["sync", "--push-only", "--timeout", "2s"]).fails(3, "not reached");
    write(
        "ben",
        json!([
            add,
            {"op": "assert", "type": "task", "id": "t2", "kind": "read", "set": {"read": true}},
            {"op": "create", "type": "list", "id": "$handle:h"},
            {"op": "group", "writes": [upsert("line", "l1", json!({"list": "$handle:h"})), add]},
        ]),
    );
    harness.run(&["backup", "server.db"]).ok();
    harness.write("export.jsonl", harness.run(&["export"]).ok().stdout);
    std::fs::rename(
        harness.directory.path().join("ben"),
        harness.directory.path().join("device.db"),
    )
    .unwrap();
    harness
}

fn steps() -> Vec<Value> {
    let device =
        |arguments: &[&str]| json!({"run": ([&["device", "device.db"], arguments].concat())});
    let rival = push("by-hand", 1, [upsert("task", "t2", json!({"title": "A rival"}))]);
    let counts = "select views, (select count(*) from line join list on list.id = line.list) from task where id = 't1'";
    vec![
        json!({"run": ["verify"]}),
        json!({"run": ["spaces"]}),
        json!({"run": ["log", "--space", "s"]}),
        json!({"call": "pull", "body": pull(&Value::Null, 0)}),
        device(&["status"]),
        device(&["list"]),
        device(&["conflicts"]),
        device(&["undelivered"]),
        device(&["sync"]),
        device(&["list", "task"]),
        device(&["sql", counts]),
        device(&["resolve", "task", "t1", "title", "--pick", "2"]),
        device(&["sync"]),
        device(&["get", "task", "t1"]),
        json!({"call": "push", "body": rival}),
        json!({"call": "push", "body": rival}),
        json!({"call": "push", "body": push("by-hand", 9, [upsert("task", "t3", json!({}))])}),
        json!({"call": "push", "body": push("by-hand", 2, [json!({"op": "create", "type": "task", "id": "t1"})])}),
        json!({"call": "pull", "body": pull(&json!("damaged"), 0)}),
        json!({"call": "pull", "body": {"space": "other", "device": "d", "views": []}}),
        json!({"run": ["verify"]}),
    ]
}

/// Starts from a release's files, runs `steps`, and returns each with its result.
fn take(release: &Path, from_the_export: bool, steps: &[Value]) -> Vec<Value> {
    let mut harness = CliHarness::stopped("");
    let (directory, token) =
        (harness.directory.path().to_owned(), harness.token("ben", &["--space", "s"]));
    FILES
        .iter()
        .for_each(|file| _ = std::fs::copy(release.join(file), directory.join(file)).unwrap());
    match from_the_export {
        true => _ = harness.run(&["import", "export.jsonl"]).ok(),
        false => {
            std::fs::rename(directory.join("server.db"), directory.join("sync-data/server.db"))
                .unwrap()
        }
    }
    harness.start_server();
    harness.rows("device.db", &["login", "--server", &harness.url, "--token", &token]);
    let take = |step: &Value| {
        let mut step = step.clone();
        step["result"] = match step["call"].as_str() {
            Some(call) => json!(harness.call(call, &token, &step["body"])),
            None => {
                let arguments = step["run"].as_array().unwrap().iter().flat_map(Value::as_str);
                json!(
                    harness
                        .run(&Vec::from_iter(["--json"].into_iter().chain(arguments)))
                        .ok()
                        .rows()
                )
            }
        };
        step
    };
    steps.iter().map(take).collect()
}

/// A later release may add keys.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => then.iter().all(|(key, then)| {
            // How many pages a sync takes depends on timing.
            UNSTABLE.contains(&&**key)
                || key == "pulled"
                || now.get(key).is_some_and(|now| keeps(now, then))
        }),
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

fn replay(release: &Path) {
    let recorded = std::fs::read_to_string(release.join("exchanges.jsonl")).unwrap();
    let recorded =
        Vec::from_iter(recorded.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    for from_the_export in [false, true] {
        for (now, then) in take(release, from_the_export, &recorded).iter().zip(&recorded) {
            assert!(keeps(now, then), "{}\n now: {now}\nthen: {then}", release.display());
        }
    }
    // Today's devices must also understand that release's server.
    for step in &recorded {
        let answer = step["result"][1].to_string();
        match step["call"].as_str() {
            Some("push") => _ = serde_json::from_str::<Envelope<PushReply>>(&answer).unwrap(),
            Some(_) => _ = serde_json::from_str::<Envelope<PullReply>>(&answer).unwrap(),
            None => {}
        }
    }
}

#[test]
fn what_each_release_stored_opens_whole_and_is_answered_as_it_was() {
    let releases = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/released"));
    assert!(releases.unwrap().map(|release| replay(&release.unwrap().path())).count() > 0);
}

/// With `KEEP_RELEASE=DIRECTORY`, saves the recording in that directory.
#[test]
fn this_release_can_be_recorded() {
    let harness = live_a_little();
    let (directory, results) =
        (harness.directory.path(), take(harness.directory.path(), false, &steps()));
    let row = |step: usize| &results[step]["result"][0];
    let stages = ["pending", "undelivered", "conflicts"].map(|key| row(4)[key].as_u64());
    assert_eq!((stages, &row(10)["views"]), ([5, 1, 1].map(Some), &json!(4)));
    harness.write("exchanges.jsonl", String::from_iter(results.iter().map(|it| format!("{it}\n"))));
    replay(directory);
    if let Some(kept) = std::env::var_os("KEEP_RELEASE").as_ref().map(Path::new) {
        std::fs::create_dir(kept).unwrap();
        for file in FILES.iter().chain(&["exchanges.jsonl"]) {
            std::fs::copy(directory.join(file), kept.join(file)).unwrap();
        }
    }
}
