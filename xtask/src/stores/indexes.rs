//! Checks of the field index.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::json;
use sync_core::{Engine, FieldIndex, PageBudget, Pull, RecordKey, ViewReply};
use sync_store_sql::SqlStore;

use super::{assert_sound, caller, space, upsert, write};
use crate::databases::{Database, Kind};

/// Bootstraps a view of one project's tasks. Returns their ids and the number of pages.
async fn bootstrap(engine: &Engine<SqlStore>, project: u64) -> Result<(BTreeSet<u64>, usize)> {
    let view = json!({"view": {"type": "task", "where": {"project": project}}});
    let mut pull: Pull =
        serde_json::from_value(json!({"space": "s", "device": "d", "views": [view]}))?;
    let (mut ids, mut pages) = (BTreeSet::new(), 0);
    loop {
        let ViewReply::Page(page) = engine.pull(&caller("ana")?, &pull).await?.views.remove(0)
        else {
            bail!("it was reset")
        };
        ids.extend(page.records.iter().flat_map(|record| record.id.as_str().parse::<u64>()));
        (pull.views[0].cursor, pages) = (Some(page.cursor), pages + 1);
        if !page.more {
            return Ok((ids, pages));
        }
    }
}

async fn fill(database: &Database, tasks: u64) -> Result<Engine<SqlStore>> {
    let engine = database.empty_engine().await?.with_page_budget(PageBudget {
        records: 100,
        work_factor: 1,
        ..PageBudget::default()
    });
    for first in (0..tasks).step_by(500) {
        write(&engine, (first..first + 500).map(|id| upsert(id, json!({"project": id % 50}))))
            .await?;
    }
    Ok(engine)
}

pub async fn an_equality_page_starts_from_the_index_and_sorts_nothing(
    database: &Database,
) -> Result<()> {
    let engine = fill(database, 3000).await?;
    assert_eq!(
        database.sql("SELECT count(*) FROM sync_field").await?,
        [0],
        "a field that no view uses costs nothing"
    );
    let (scanned, pages) = bootstrap(&engine, 7).await?;
    assert!(scanned.len() == 60 && pages >= 30 && engine.misses_indexes());
    engine.build_indexes().await?;
    assert_eq!(bootstrap(&engine, 7).await?, (scanned, 1));

    for after in [None, Some(RecordKey::new("task", "1")?)] {
        let plan = engine.store().explain_indexed_page(&space(), after).await?;
        let by_index = match database.kind {
            Kind::Sqlite => {
                plan.contains("SEARCH sync_field USING PRIMARY KEY (space=? AND value_hash=?")
            }
            Kind::Postgres => {
                plan.contains("Scan using sync_field_pkey")
                    && plan.contains("Index Cond")
                    && !plan.contains("Filter")
            }
            Kind::Mysql => {
                plan.contains("on sync_field using PRIMARY") && !plan.contains("ndex scan on")
            }
        };
        assert!(
            by_index && !plan.to_lowercase().contains("sort") && !plan.contains("B-TREE"),
            "{plan}"
        );
    }
    Ok(())
}

pub async fn writes_made_while_an_index_is_built_are_all_in_it(database: &Database) -> Result<()> {
    let (engine, index) =
        (fill(database, 1500).await?, FieldIndex::new("task".parse()?, "project".parse()?));
    let (mut rng, mut expected) =
        (fastrand::Rng::with_seed(1), BTreeSet::from_iter((7..1500).step_by(50)));
    let mut ready = false;
    while !ready {
        // On both sides of the index build's position, records join the project, leave it and are deleted.
        let [joins, leaves, dies] = [rng.u64(..2000), rng.u64(..30) * 50 + 7, rng.u64(..1500)];
        let changes = [
            upsert(joins, json!({"project": 7})),
            upsert(leaves, json!({"project": 8})),
            json!({"op": "delete", "type": "task", "id": dies.to_string()}),
        ];
        let space = space();
        let (step, written) =
            tokio::join!(engine.build_index_step(&space, &index), write(&engine, changes));
        (ready, _) = (step?, written?);
        expected.insert(joins);
        expected.retain(|id| ![leaves, dies].contains(id));
    }
    assert_eq!(bootstrap(&engine, 7).await?, (expected, 1));
    let counts = database.sql("SELECT count(*) FROM sync_field UNION ALL SELECT count(*) FROM sync_record WHERE deleted = 0").await?;
    assert_eq!(counts[0], counts[1], "nothing stale is left in it");
    assert_sound(&engine).await
}
