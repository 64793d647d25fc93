//! Checks export and import between databases, using real processes.

use anyhow::Result;
use serde_json::json;

use crate::databases::Database;
use crate::processes::{ANY_PORT, ProcessHarness};

pub async fn a_device_carries_on_through_exports_and_imports(databases: &[Database]) -> Result<()> {
    let process_harness = ProcessHarness::new()?;
    for database in databases {
        database.recreate().await?;
    }
    let mut node = process_harness.serve(databases[0].url.as_str(), ANY_PORT)?;
    let tasks =
        (0..3000).map(|id| format!("{}\n", json!({"id": id, "title": "a\0b", "project": id % 10})));
    process_harness.write("tasks", String::from_iter(tasks))?;
    for user in ["ana", "ben"] {
        process_harness.init(user, &node.url)?;
        process_harness
            .device(user, &["upsert", "note", "contested", &json!({"by": user}).to_string()])?;
    }
    process_harness.device("ana", &["import", "task", "tasks", "--id-field", "id"])?;
    process_harness.device("ana", &["delete", "task", "1"])?;
    process_harness
        .device("ben", &["subscribe", "narrow", "--type", "task", "--where", r#"{"project":3}"#])?;
    ["ana", "ben", "ana"]
        .iter()
        .try_for_each(|user| process_harness.device(user, &["sync"]).map(drop))?;

    for (round, pair) in databases.windows(2).enumerate() {
        let [from, to] = [&pair[0], &pair[1]].map(|database| database.url.as_str());
        let url = node.url.clone();
        drop(node);
        process_harness.run(&[
            "prune",
            "--space",
            "s",
            "--before",
            &(100 * (round + 1)).to_string(),
            "--db",
            from,
        ])?;
        let export = process_harness.text(&["export", "--db", from])?;
        process_harness.write("export", &export)?;
        assert_eq!(process_harness.run(&["import", "export", "--db", to])?, [json!({"spaces": 1})]);
        process_harness.run(&["verify", "--db", to])?;
        assert!(
            process_harness.text(&["export", "--db", to])? == export,
            "it differs after the import"
        );

        node = process_harness.serve(to, &url)?;
        process_harness.device("ana", &["update", "task", "0", "--increment", "moves=1"])?;
        for user in ["ana", "ben"] {
            assert_eq!(
                process_harness.device(user, &["sync"])?[0]["pulled"],
                1,
                "a reset would bring everything"
            );
        }
        assert_eq!(
            process_harness.device("ben", &["get", "task", "0"])?[0]["fields"]["moves"],
            round + 1
        );
        assert_eq!(process_harness.device("ben", &["conflicts"])?.len(), 1);
    }
    Ok(())
}
