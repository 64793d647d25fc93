//! Builds the crates as users receive them: each feature, each package, and projects that depend on
//! the packages. Nothing is published.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{MetadataCommand, Package};

use crate::tidy::output;

/// For each project: the package and the file that contain its program, and its dependencies.
const PROJECTS: [(&str, &str, &[&str]); 3] = [
    ("sync-outbox", "README.md", &["sync-outbox"]),
    ("sync-store-mem", "README.md", &["sync-core", "sync-store-mem", "pollster"]),
    (
        "sync-testkit",
        "examples/own_store.rs",
        &["sync-core", "sync-testkit", "async-lock", "pollster"],
    ),
];

const QUICKLY: &str = "--config=profile.dev.debug=false";

fn cargo(directory: &Path, arguments: &[&str]) -> Result<()> {
    println!("cargo {}", arguments.join(" "));
    let status =
        Command::new(env!("CARGO")).current_dir(directory).args(arguments).arg("--quiet").status();
    ensure!(status?.success(), "it failed");
    Ok(())
}

fn check_features(root: &Path, package: &Package) -> Result<()> {
    let each =
        package.features.keys().filter(|it| *it != "default").map(|it| format!("--features={it}"));
    let together = (package.features.keys().filter(|it| *it != "default").count() > 1)
        .then(|| "--all-features".into());
    each.chain(together).chain(["--features=".into()]).try_for_each(|features| {
        cargo(
            root,
            &["check", "--locked", "--package", &package.name, "--no-default-features", &features],
        )
    })
}

pub fn run() -> Result<()> {
    let metadata = MetadataCommand::new().no_deps().exec()?;
    let (root, target) = (metadata.workspace_root.as_std_path(), &metadata.target_directory);
    let published = Vec::from_iter(metadata.packages.iter().filter(|it| it.publish.is_none()));
    published.iter().try_for_each(|package| check_features(root, package))?;

    // Cargo builds each crate from its package, after its dependencies. Use a new target directory,
    // because Cargo would reuse cached dependencies that had the same version and path.
    let built = tempfile::tempdir_in(target)?;
    let to = format!("--target-dir={}", built.path().display());
    let names = published.iter().flat_map(|it| ["--package", it.name.as_str()]);
    let package = ["package", "--allow-dirty", QUICKLY, &to];
    cargo(root, &Vec::from_iter(package.into_iter().chain(names)))?;

    let (outside, version) = (tempfile::tempdir()?, &published[0].version);
    let mut patch = String::from("[patch.crates-io]\n");
    for Package { name, .. } in &published {
        let file = built.path().join(format!("package/{name}-{version}.crate"));
        output(outside.path(), "tar", &["xzf", &file.to_string_lossy()])?;
        patch += &format!("{name}.path = '../{name}-{version}'\n");
    }
    for (name, file, dependencies) in PROJECTS {
        let text =
            std::fs::read_to_string(outside.path().join(format!("{name}-{version}/{file}")))?;
        let program = match file {
            "README.md" => text
                .split("```")
                .find_map(|it| it.strip_prefix("rust"))
                .context("it has no example")?,
            _ => &text,
        };
        let project = outside.path().join(format!("uses-{name}"));
        std::fs::create_dir_all(project.join("src"))?;
        std::fs::write(project.join("src/main.rs"), program)?;
        let dependencies = String::from_iter(dependencies.iter().map(|it| format!("{it} = '*'\n")));
        let manifest = format!(
            "[package]\nname = 'uses-{name}'\nedition = '2024'\n[dependencies]\n{dependencies}{patch}"
        );
        std::fs::write(project.join("Cargo.toml"), manifest)?;
        output(&project, env!("CARGO"), &["run", QUICKLY, &to])?;
        let tree = output(&project, env!("CARGO"), &["tree", "--prefix=none", "--edges=normal"])?;
        let heavy = tree
            .lines()
            .find(|line| ["tokio", "sqlx", "http"].iter().any(|it| line.starts_with(it)));
        ensure!(heavy.is_none(), "a project that uses {name} compiles {heavy:?}");
        println!("A project outside the workspace runs {name}'s {file}.");
    }
    Ok(())
}
