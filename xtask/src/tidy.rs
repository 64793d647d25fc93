//! Checks the workspace's layout and dependency rules, which the compiler does not enforce.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{DependencyKind, MetadataCommand};

/// Each crate, with the workspace crates that it may depend on.
const LAYERS: &[(&str, &[&str])] = &[
    ("sync-core", &[]),
    ("sync-store-mem", &["sync-core"]),
    ("sync-store-sql", &["sync-core"]),
    ("sync-client", &["sync-core"]),
    ("sync-outbox", &["sync-core"]),
    ("sync-server", &["sync-core"]),
    ("sync-device", &["sync-core", "sync-client", "sync-outbox"]),
    (
        "sync-testkit",
        &[
            "sync-core",
            "sync-store-mem",
            "sync-client",
            "sync-outbox",
            "sync-server",
            "sync-device",
        ],
    ),
];
/// The crates that may depend on anything.
const OUTERMOST: &[&str] = &["syncd", "xtask", "fuzz"];

/// For each crate, the dependencies that it must not pull in, even with all its features enabled.
const KEPT_OUT: &[(&str, &[&str])] = &[
    ("sync-core", &["tokio", "sqlx", "rusqlite", "getrandom", "rand", "fastrand", "http"]),
    ("sync-client", &["tokio", "sqlx", "http"]),
    ("sync-outbox", &["tokio", "sqlx", "http"]),
];

/// The directories of the device's source. Each may import only those after it.
const DEVICE_LAYERS: [&str; 7] =
    ["platform", "facade", "api", "sync", "query", "storage", "domain"];

const TOP_LEVEL: &[&str] = &[
    "CHANGELOG.md",
    "Cargo.lock",
    "Cargo.toml",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "README.md",
    "ci",
    "crates",
    "docs",
    "fixtures",
    "xtask",
];
const MAX_LINES: usize = 600;

pub fn output(root: &Path, program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).current_dir(root).args(arguments).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn layering_faults(name: &str, dependencies: &[&str]) -> Vec<String> {
    let Some((_, allowed)) = LAYERS.iter().find(|layer| layer.0 == name) else {
        return Vec::from_iter(
            (!OUTERMOST.contains(&name)).then(|| format!("{name} has no place in the layers")),
        );
    };
    let forbidden = dependencies.iter().filter(|dependency| !allowed.contains(dependency));
    forbidden.map(|dependency| format!("{name} must not depend on {dependency}")).collect()
}

fn file_faults(path: &str, text: &str) -> Vec<String> {
    let top = path.split('/').next().unwrap_or(path);
    let vague = path
        .trim_end_matches(".rs")
        .split('/')
        .any(|part| ["utils", "common", "helpers"].contains(&part));
    let faults = [
        (!top.starts_with('.') && !TOP_LEVEL.contains(&top), "does not belong at the top level"),
        (vague, "should be named for its job"),
        (
            path.ends_with(".rs") && text.lines().count() > MAX_LINES,
            "is so long that it must have a second job",
        ),
    ];
    faults.into_iter().filter(|fault| fault.0).map(|fault| format!("{path} {}", fault.1)).collect()
}

/// Checks a file of `sync-device` against [`DEVICE_LAYERS`].
fn list_device_faults(path: &str, text: &str) -> Vec<String> {
    let directory =
        path.strip_prefix("crates/sync-device/src/").and_then(|rest| rest.split_once('/'));
    let Some((layer, _)) = directory else { return Vec::new() };
    let Some(depth) = DEVICE_LAYERS.iter().position(|known| *known == layer) else {
        return vec![format!("{path} is in no layer of the device")];
    };
    let mut faults = Vec::new();
    let code = String::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//")));
    for import in code.split("crate::").skip(1) {
        // The crate's root exports every layer, so only its error types may be named through it.
        let names = match import.strip_prefix('{') {
            Some(group) => group.split('}').next(),
            None => import.split(|character: char| !character.is_alphanumeric()).next(),
        };
        for name in names.unwrap_or_default().split(',').map(str::trim) {
            if !DEVICE_LAYERS[depth..].contains(&name) && !["Error", "Result"].contains(&name) {
                faults.push(format!("{path} must not import crate::{name}"));
            }
        }
    }
    if code.contains("super::super") {
        faults.push(format!("{path} must name another layer as crate::LAYER"));
    }
    if layer != "platform"
        && ["wasm", "std::thread", "std::fs"].iter().any(|word| code.contains(word))
    {
        faults.push(format!("{path} depends on the target, and so belongs in platform/"));
    }
    faults
}

pub fn run() -> Result<()> {
    let metadata = MetadataCommand::new().no_deps().exec()?;
    let (root, mut faults) = (metadata.workspace_root.as_std_path(), Vec::new());
    for package in &metadata.packages {
        let ours = package
            .dependencies
            .iter()
            .filter(|it| it.path.is_some() && it.kind != DependencyKind::Development);
        faults.extend(layering_faults(
            &package.name,
            &Vec::from_iter(ours.map(|it| it.name.as_str())),
        ));
    }

    let tree = |arguments: &[&str]| {
        output(
            root,
            env!("CARGO"),
            &[&["tree", "--all-features", "--prefix=none"], arguments].concat(),
        )
    };
    for (name, kept_out) in KEPT_OUT {
        let compiled = tree(&["--edges=normal", "--package", name])?;
        let found = kept_out
            .iter()
            .filter(|it| compiled.lines().any(|line| line.starts_with(&format!("{it} "))));
        faults.extend(found.map(|found| format!("{name} must not bring {found} with it")));
    }
    let features = tree(&["--edges=normal,features", "--invert=serde_json", "--workspace"])?;
    let leaking =
        ["arbitrary_precision", "preserve_order"].into_iter().filter(|it| features.contains(it));
    faults.extend(
        leaking.map(|feature| format!("serde_json's {feature} would leak into users' builds")),
    );

    let files = output(root, "git", &["ls-files", "--cached", "--others", "--exclude-standard"])?;
    for path in files.lines().filter(|path| root.join(path).is_file()) {
        let text = String::from_utf8_lossy(&std::fs::read(root.join(path))?).into_owned();
        faults.extend([file_faults(path, &text), list_device_faults(path, &text)].concat());
        let twin = |from, to| {
            Some(format!("{}{to}", path.strip_prefix("fixtures/").and(path.strip_suffix(from))?))
        };
        let missing = twin(".txt", ".snap")
            .or(twin(".snap", ".txt"))
            .filter(|twin| !root.join(twin).exists());
        faults.extend(missing.map(|twin| format!("{twin} is missing")));
    }
    ensure!(faults.is_empty(), "the workspace is not tidy:\n{}", faults.join("\n"));
    println!("The workspace is tidy.");
    Ok(())
}

#[test]
fn a_broken_layer_or_a_stray_file_is_found() {
    assert_eq!(
        layering_faults("sync-outbox", &["sync-core", "sync-client"]),
        ["sync-outbox must not depend on sync-client"]
    );
    assert_eq!(layering_faults("sync-new", &[]), ["sync-new has no place in the layers"]);
    assert_eq!(file_faults("notes.md", ""), ["notes.md does not belong at the top level"]);
    assert_eq!(file_faults("crates/a/src/utils.rs", &"\n".repeat(601)).len(), 2);
}

#[test]
fn a_layer_of_the_device_may_import_only_those_below_it() {
    let count_faults = |text| list_device_faults("crates/sync-device/src/sync/push.rs", text).len();
    assert_eq!(count_faults("use crate::storage::{Database, Tx}; use crate::{Error, Result};"), 0);
    for text in [
        "use crate::api::Device;",
        "use crate::{Device, Result};",
        "#[cfg(target_family = \"wasm\")]",
    ] {
        assert_eq!(count_faults(text), 1, "{text}");
    }
}
