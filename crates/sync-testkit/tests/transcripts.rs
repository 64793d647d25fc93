//! The memory stores are the reference: their transcripts are the fixtures' snapshots.

use sync_testkit::{Fixture, FixtureError, Subject, fixtures};

fn snapshot(subject: Subject, run: impl AsyncFn(&Fixture) -> Result<String, FixtureError>) {
    let fixtures = fixtures(subject);
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let transcript =
            pollster::block_on(run(&fixture)).unwrap_or_else(|error| panic!("{error}"));
        let (directory, name) = fixture.name.split_once('/').unwrap();
        insta::with_settings!({
            snapshot_path => format!("../fixtures/{directory}"),
            prepend_module_to_snapshot => false,
            omit_expression => true,
        }, { insta::assert_snapshot!(name, transcript) });
    }
}

#[test]
fn the_ledger_and_views_give_their_transcripts() {
    snapshot(Subject::Store, async |it| it.run_on_store(sync_store_mem::MemoryStore::new()).await);
}

#[test]
fn the_replica_gives_its_transcripts() {
    snapshot(Subject::Replica, async |it| {
        it.run_on_replica(sync_client::MemoryState::default()).await
    });
}

#[test]
fn the_outbox_gives_its_transcripts() {
    snapshot(Subject::Outbox, async |it| {
        it.run_on_outbox(sync_outbox::MemoryStore::default()).await
    });
}

#[test]
fn a_transcript_that_differs_or_ends_early_fails_the_check() {
    let fixture = &fixtures(Subject::Store)[0];
    let transcript =
        pollster::block_on(fixture.run_on_store(sync_store_mem::MemoryStore::new())).unwrap();
    fixture.check(&transcript).unwrap();
    let (cut, _) = transcript.trim().rsplit_once('\n').unwrap();
    for wrong in [cut, &transcript.replacen('>', "<", 1), &format!("{transcript}more")] {
        assert!(matches!(fixture.check(wrong), Err(FixtureError::Mismatch { .. })));
    }
}
