//! Runs the fuzz targets, through `cargo fuzz`.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

const TARGETS: [&str; 4] = ["payload", "cursor", "filter", "request"];

#[derive(clap::Args)]
pub struct Args {
    /// The targets [default: all]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long to run each target
    #[arg(long, default_value_t = 300)]
    seconds: u32,
}

pub fn run(Args { targets, seconds }: Args) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for target in
        TARGETS.iter().filter(|it| targets.is_empty() || targets.contains(&it.to_string()))
    {
        let (corpus, seeds) =
            (format!("target/fuzz/{target}"), format!("xtask/fuzz/seeds/{target}"));
        std::fs::create_dir_all(root.join(&corpus))?;
        let status = Command::new(env!("CARGO"))
            .current_dir(&root)
            // There is no unsafe code for a sanitizer to check, and a sanitizer would require nightly Rust.
            .args(["fuzz", "run", "--fuzz-dir=xtask/fuzz", "--sanitizer=none", target, &corpus])
            .args(root.join(&seeds).exists().then_some(&seeds))
            .args([
                "--",
                "-timeout=2",
                "-rss_limit_mb=512",
                "-verbosity=0",
                "-print_funcs=0",
                "-print_final_stats=1",
            ])
            .args([format!("-max_total_time={seconds}"), format!("-artifact_prefix={corpus}-")])
            .status()?;
        ensure!(status.success(), "{target} failed, or `cargo install cargo-fuzz` is needed");
    }
    Ok(())
}
