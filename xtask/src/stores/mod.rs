//! Checks on each real database what fixtures cannot cover. Each check is named for the property it tests.

mod faults;
mod hosts;
mod indexes;
mod migrations;
mod nodes;
mod random;
mod transfers;

use std::panic::AssertUnwindSafe;

use anyhow::{Result, anyhow, ensure};
use futures_util::FutureExt;
use serde_json::{Value, json};
use sync_core::store::Store;
use sync_core::{Caller, Engine, Push, Receipt, SpaceId, StreamId};

use crate::databases::{Choice, Database};

#[derive(clap::Args, Default)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Run only the checks whose names contain this text
    #[arg(long, default_value = "")]
    only: String,
}

fn space() -> SpaceId {
    "s".parse().expect("it is an identifier")
}

fn caller(user: &str) -> Result<Caller> {
    Ok(Caller::unrestricted(StreamId { user: user.parse()?, device: "d".parse()? }))
}

/// Builds a push with one write per change, at positions from `first`. Mutation ids derive from the
/// positions.
fn push(first: u64, changes: impl IntoIterator<Item = Value>) -> Result<Push> {
    let write = |(change, position)| json!({"position": position, "mutations": [{"id": format!("m{position}"), "change": change}]});
    let writes = Vec::from_iter(changes.into_iter().zip(first..).map(write));
    Ok(serde_json::from_value(json!({"space": "s", "device": "d", "writes": writes}))?)
}

fn upsert(id: impl ToString, set: Value) -> Value {
    json!({"op": "upsert", "type": "task", "id": id.to_string(), "set": set})
}

async fn write(
    engine: &Engine<impl Store>,
    changes: impl IntoIterator<Item = Value>,
) -> Result<Vec<Receipt>> {
    let changes = serde_json::from_value(changes.into_iter().collect())?;
    Ok(engine.write(&space(), &"host".parse()?, changes).await?)
}

/// Exports the store's entire contents as lines.
pub async fn export(engine: &Engine<impl Store>) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    let keep = |line: &str| {
        lines.push(line.to_owned());
        Ok(())
    };
    engine.export(keep).await?;
    Ok(lines)
}

async fn assert_sound(engine: &Engine<impl Store>) -> Result<()> {
    assert_eq!(engine.verify(&space()).await?, []);
    Ok(())
}

pub async fn run(args: Args) -> Result<()> {
    let (mut passed, mut failed) = (0, 0);
    macro_rules! check {
        ($on:expr, $input:expr; $($check:path),* $(,)?) => {$(
            if stringify!($check).contains(&args.only) {
                let result = AssertUnwindSafe(Box::pin($check($input))).catch_unwind().await;
                match result.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
                    Ok(()) => { passed += 1; println!("{}: {} ... ok", $on, stringify!($check)) }
                    Err(error) => { failed += 1; println!("{}: {} ... FAILED: {error:#}", $on, stringify!($check)) }
                }
            }
        )*};
    }
    let mut databases = Vec::<Database>::new();
    for &kind in args.choice.kinds() {
        let mut database = args.choice.servers.database(kind).await?;
        check!(kind, &database;
            random::it_answers_as_the_memory_store_does,
            faults::a_write_that_fails_at_any_step_is_stored_whole_or_not_at_all,
            faults::a_dropped_write_leaves_no_lock_and_no_half,
            faults::a_reader_sees_one_moment_through_a_prune,
            faults::damaged_rows_are_refused_and_named,
            faults::the_longest_ids_and_the_largest_records_fit,
            indexes::an_equality_page_starts_from_the_index_and_sorts_nothing,
            indexes::writes_made_while_an_index_is_built_are_all_in_it,
            hosts::the_ledger_commits_and_rolls_back_with_the_hosts_transaction,
            hosts::a_hook_keeps_the_hosts_table_in_step_and_can_refuse,
            hosts::a_stalled_commit_is_not_overtaken,
            hosts::a_rejected_write_in_the_hosts_transaction_is_an_error,
            migrations::an_upgrade_that_is_interrupted_at_any_step_loses_nothing,
            migrations::what_is_missing_is_repaired_once,
            migrations::what_cannot_be_repaired_is_refused_by_name,
            migrations::servers_that_start_at_once_migrate_in_turn,
            migrations::a_host_can_migrate_on_its_own_connection_or_from_the_printed_statements,
        );
        if kind != crate::databases::Kind::Sqlite {
            check!(kind, &database;
                faults::tls_works,
                faults::a_silent_link_is_a_transient_error_and_heals,
                nodes::a_node_whose_database_falls_silent_is_not_ready_and_recovers,
            );
        }
        if kind == crate::databases::Kind::Postgres {
            check!(kind, &database;
                nodes::the_example_client_in_python_pushes_bootstraps_and_follows,
                nodes::the_example_host_keeps_its_tables_and_its_devices_in_step,
            );
        }
        if database.server.is_some() {
            check!(kind, &mut database;
                faults::an_answered_write_survives_a_crash_of_the_database,
                nodes::two_nodes_wake_each_other_and_lose_nothing_when_one_or_the_database_dies,
            );
        }
        databases.push(database);
    }
    if databases.len() > 1 {
        check!("in turn", &databases; transfers::a_device_carries_on_through_exports_and_imports);
    }
    for database in databases {
        database.remove().await?;
    }
    println!("{passed} passed, {failed} failed");
    ensure!(failed == 0 && passed > 0, "not all checks passed");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn every_check_passes_on_sqlite() {
    let choice = Choice { kinds: vec![crate::databases::Kind::Sqlite], ..Choice::default() };
    run(Args { choice, ..Args::default() }).await.unwrap();
}
