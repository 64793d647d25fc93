//! The operator's commands.

use serde_json::{Value, json};

use crate::harness::CliHarness;

/// Creates a harness with three tasks, one of them deleted, and a device that has synced.
fn harness() -> CliHarness {
    let harness = CliHarness::new();
    harness.init("ana");
    ["1", "2", "3"].iter().for_each(|id| {
        _ = harness.device("ana", &["create", "task", r#"{"p":1}"#, "--id", id]).ok()
    });
    harness.device("ana", &["delete", "task", "3"]).ok();
    harness.sync(&["ana"]);
    harness
}

fn json_of(harness: &CliHarness, line: &str) -> Value {
    harness.run(&Vec::from_iter(line.split(' ').chain(["--json"]))).ok().rows().remove(0)
}

#[test]
fn pruning_and_rotating_show_in_the_listings_and_devices_carry_on() {
    let harness = harness();
    assert_eq!(json_of(&harness, "prune --space s --older-than 1h")["pruned"], 0);
    assert_eq!(json_of(&harness, "prune --space s --before 3")["horizon"], 2);
    assert_eq!(json_of(&harness, "log --space s")["sequence"], 3);
    harness.run(&["log", "--space", "s", "--after", "1"]).fails(1, "pruned up to 2");
    assert_eq!(json_of(&harness, "prune --space s --all")["pruned"], 2);
    assert_eq!(json_of(&harness, "epoch rotate --space s")["epoch"], 1);
    harness.run(&["prune", "--space", "typo", "--all"]).fails(1, r#"there is no space "typo""#);
    harness.run(&["prune", "--space", "s"]).fails(2, "required");

    let space = json_of(&harness, "spaces");
    let sizes = ["records", "tombstones", "commits", "sequence", "horizon", "epoch", "streams"]
        .map(|key| space[key].as_u64().unwrap());
    assert_eq!(sizes, [2, 1, 0, 4, 4, 1, 1]);
    let stream = json_of(&harness, "streams --space s");
    assert_eq!(
        (&stream["user"], &stream["position"], &stream["pruned"]),
        (&json!("ana"), &json!(4), &json!(4))
    );
    assert_eq!(harness.rows("ana", &["sync"])[0]["pulled"], 2);
    assert_eq!(json_of(&harness, "verify")["faults"], 0);
}

#[test]
fn the_server_indexes_a_field_once_a_view_filters_on_it() {
    let harness = harness();
    harness.device("ana", &["subscribe", "v", "--type", "task", "--where", r#"{"p":1}"#]).ok();
    harness.sync(&["ana"]);
    assert!((0..500).any(|_| json_of(&harness, "spaces")["indexes"] == json!(["task.p"])));
}

#[test]
fn a_backup_of_a_running_server_is_whole_and_verify_names_a_damaged_row() {
    let harness = harness();
    harness.run(&["backup", "copy.db"]).ok();
    harness.run(&["backup", "copy.db"]).fails(1, "exists already");
    let export = harness.run(&["export"]).ok().stdout;
    assert_eq!(harness.run(&["export", "--db", "sqlite:copy.db"]).ok().stdout, export);

    let copy =
        sync_device::rusqlite::Connection::open(harness.directory.path().join("copy.db")).unwrap();
    let damage = "UPDATE sync_record SET payload = CAST(replace(payload, ':1}', ':7}') AS BLOB) WHERE record_id = '2'";
    copy.execute_batch(damage).unwrap();
    harness
        .run(&["verify", "--db", "sqlite:copy.db"])
        .fails(1, "record task/2: a stored payload does not match its checksum");
}

#[test]
fn an_import_takes_a_whole_export_or_nothing_and_replaces_nothing() {
    let harness = harness();
    let export = harness.run(&["export"]).ok().stdout;
    let lines: Vec<_> = export.lines().collect();
    for (content, cause) in [
        (export[..export.len() / 2].to_owned(), "truncated"),
        (lines[..lines.len() - 1].join("\n"), "truncated"),
        ([&lines[..3], &lines[4..]].concat().join("\n"), "were changed, or some are missing"),
        (export.replace(r#"{"export":2}"#, r#"{"export":3}"#), "has format 3"),
        (format!("{export}{export}"), "after the end"),
        ("{\"id\":1}\n".into(), "line 1 is not part of an export"),
    ] {
        harness.run_with(&["import", "-", "--data", "new"], content.as_bytes()).fails(1, cause);
        assert_eq!(harness.run(&["spaces", "--data", "new"]).ok().stdout, "");
    }
    harness.write("saved", format!("\u{feff}{}", export.replace('\n', "\r\n\r\n")));
    assert_eq!(json_of(&harness, "import saved --data new")["spaces"], 1);
    assert_eq!(json_of(&harness, "import saved --data new")["spaces"], 0);
    assert_eq!(harness.run(&["export", "--data", "new"]).ok().stdout, export);

    harness.device("ana", &["delete", "task", "1"]).ok();
    harness.sync(&["ana"]);
    harness.run(&["import", "saved"]).fails(1, "exists already, with other data");
}

#[test]
fn a_database_address_is_never_shown() {
    let harness = harness();
    for url in ["oracle://ana:hunter2@127.0.0.1/db", "postgres://ana:hunter2@127.0.0.1:port/db"] {
        assert!(
            !harness
                .run(&["verify", "--db", url])
                .fails(1, "cannot use the database")
                .stderr
                .contains("hunter2")
        );
    }
    let printed =
        harness.run(&["migrate", "--print", "--db", "mysql://127.0.0.1/unused"]).ok().stdout;
    assert!(printed.contains("utf8mb4_0900_bin"));
}
