//! The workspace's own checks: `cargo xtask --help`.

mod bench;
mod concurrency;
mod conformance;
mod crash;
mod databases;
mod fuzz;
mod package;
mod processes;
mod sim;
mod stores;
mod tidy;

use clap::Parser;

/// The workspace's own checks.
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run every fixture on every configuration, and print a table of the results
    Conformance(conformance::Args),
    /// Check on each database what fixtures cannot: faults, plans, migrations, hooks, transfers
    Stores(stores::Args),
    /// Run concurrent writer processes, with a reader tailing the log
    Concurrency(concurrency::Args),
    /// One writer of `concurrency`
    #[command(hide = true)]
    Writer(concurrency::Writer),
    /// Run the real engine and devices through random writes and faults, against a model
    Sim(sim::Args),
    /// Kill real devices and servers at random, and fill their disks
    Crash(crash::Args),
    /// The part of `crash` that runs in a namespace
    #[command(hide = true)]
    FullDisk { kind: databases::Kind, disk: std::path::PathBuf },
    /// Fuzz the decoders of payloads, cursors, filters and requests
    Fuzz(fuzz::Args),
    /// Benchmark the real server and devices, in a release build
    Bench(bench::Args),
    /// Check the layout, and which crate may depend on which
    Tidy,
    /// Build each feature, each package, and projects that use the packages. Nothing is published
    Package,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Conformance(args) => conformance::run(args).await,
        Task::Stores(args) => stores::run(args).await,
        Task::Concurrency(args) => concurrency::run(args).await,
        Task::Writer(writer) => writer.run().await,
        Task::Sim(args) => sim::run(args).await,
        Task::Crash(args) => crash::run(args).await,
        Task::FullDisk { kind, disk } => crash::full_disk::within_a_namespace(kind, disk).await,
        Task::Fuzz(args) => fuzz::run(args),
        Task::Bench(args) => bench::run(args).await,
        Task::Package => package::run(),
        Task::Tidy => tidy::run(),
    }
}
