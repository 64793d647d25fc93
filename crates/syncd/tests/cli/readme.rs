//! The README's walk-through, as it is written.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::CliHarness;

#[test]
fn the_walk_through_ends_with_the_conflict_settled_on_both_devices() {
    let blocks = include_str!("../../README.md").split("```");
    let script =
        blocks.filter_map(|it| it.strip_prefix("sh")).find(|it| it.contains("syncd device"));
    let (harness, binary) = (CliHarness::new(), Path::new(env!("CARGO_BIN_EXE_syncd")));
    let output = Command::new("/bin/sh")
        .args(["-ec", &script.unwrap().replace("http://127.0.0.1:4680", &harness.url)])
        .env_clear()
        .env("PATH", binary.parent().unwrap())
        .current_dir(&harness.directory)
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{stderr}");
    assert!(
        stdout.contains(r#""Buy oat milk" (ana)"#) && stdout.contains(r#""Buy eggs" (ben)"#),
        "{stdout}"
    );
    for file in ["ana.db", "ben.db"] {
        let task = &harness.rows(file, &["get", "task", "t1"])[0];
        assert_eq!(
            (&task["fields"], &task["conflicts"]),
            (&json!({"title": "Buy both"}), &json!(0))
        );
    }
}
