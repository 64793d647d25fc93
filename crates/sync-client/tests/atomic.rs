//! A page is one transaction, whatever step it fails at.

use std::cell::Cell;

use serde_json::json;
use sync_client::{
    MemoryState, Replica, ReplicaError, ReplicaRecord, ReplicaState, Result, SpaceState, Update,
};
use sync_core::{Page, RecordKey, SpaceId, View};

/// Fails once a shared count of calls has run out. A write fails after it has been made.
struct Failing<'a, S>(&'a mut S, Cell<usize>, bool);

impl<S> Failing<'_, S> {
    fn step(&self) -> Result<()> {
        let left = self.1.get().checked_sub(1).ok_or(ReplicaError::Storage("injected".into()))?;
        self.1.set(left);
        Ok(())
    }
}

impl<S: ReplicaState> ReplicaState for Failing<'_, S> {
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // The test opens the inner state's transaction, so the replica must ask for only one.
        assert!(
            !std::mem::replace(&mut self.2, true) || self.1.get() > 1000,
            "a second transaction"
        );
        work(self)
    }

    fn spaces(&self) -> Result<Vec<SpaceId>> {
        self.0.spaces()
    }

    fn space(&self, space: &SpaceId) -> Result<SpaceState> {
        self.step().and_then(|()| self.0.space(space))
    }

    fn records(&self, space: &SpaceId, keys: &[RecordKey]) -> Result<Vec<ReplicaRecord>> {
        self.step().and_then(|()| self.0.records(space, keys))
    }

    fn scan(
        &self,
        space: &SpaceId,
        after: Option<&RecordKey>,
        limit: usize,
    ) -> Result<Vec<(RecordKey, ReplicaRecord)>> {
        self.step().and_then(|()| self.0.scan(space, after, limit))
    }

    fn erase(&mut self, space: &SpaceId) -> Result<()> {
        self.0.erase(space)
    }

    fn write(&mut self, space: &SpaceId, update: Update) -> Result<()> {
        self.0.write(space, update).and_then(|()| self.step())
    }
}

fn page(cursor: &str, ids: &[&str]) -> Page {
    let records =
        ids.iter().map(|id| json!({"type": "t", "id": id, "version": 2, "fields": {"in": cursor}}));
    let page = json!({"view": View::all().fingerprint(), "cursor": cursor, "more": false, "synced": 1,
        "position": 0, "records": Vec::from_iter(records), "removed": [],
        "deleted": [{"type": "t", "id": format!("dead-{cursor}"), "version": 2}]});
    serde_json::from_value(page).unwrap()
}

fn dump(
    state: &impl ReplicaState,
    space: &SpaceId,
) -> (SpaceState, Vec<(RecordKey, ReplicaRecord)>) {
    (state.space(space).unwrap(), state.scan(space, None, usize::MAX).unwrap())
}

/// Applies a bootstrap's last page, which also sweeps, with each of its steps failing in turn.
fn fail_every_step(mut state: impl ReplicaState) {
    let (space, name) = (&"s".parse().unwrap(), &"all".parse().unwrap());
    let mut replica = Replica::new(Failing(&mut state, usize::MAX.into(), false));
    replica.subscribe(space, name, View::all()).unwrap();
    replica
        .apply(space, &replica.views(space).unwrap()[0].request(), page("c1", &["1", "2"]))
        .unwrap();
    replica.refresh_view(space, name).unwrap();
    let request = replica.views(space).unwrap()[0].request();
    state.atomically(|_| Ok(())).unwrap();
    let before = dump(&state, space);

    for steps in 0.. {
        let result = state.atomically(|state| {
            Replica::new(Failing(state, steps.into(), false)).apply(
                space,
                &request,
                page("c2", &["2", "3"]),
            )
        });
        let now = dump(&state, space);
        if result.is_ok() {
            let live = now.1.iter().filter(|it| it.1.content.is_some()).map(|it| it.0.id.as_str());
            assert_eq!(Vec::from_iter(live), ["2", "3"]);
            assert!(steps > 4, "the failures reached only {steps} steps");
            break;
        }
        assert_eq!(now, before, "torn at step {steps}");
    }
}

#[test]
fn in_memory_a_page_lands_whole_or_not_at_all() {
    fail_every_step(MemoryState::default());
}

#[cfg(feature = "sqlite")]
mod sqlite {
    use sync_client::SqliteState;
    use sync_client::rusqlite::Connection;

    use super::*;

    #[test]
    fn a_page_lands_whole_or_not_at_all() {
        fail_every_step(SqliteState::migrate(&Connection::open_in_memory().unwrap()).unwrap());
    }

    #[test]
    fn a_page_whose_cursor_or_any_record_cannot_be_written_changes_nothing() {
        for (table, row) in [
            ("replica_space", "1"),
            ("replica_record", "new.id = '1'"),
            ("replica_record", "new.id = '2'"),
        ] {
            let connection = Connection::open_in_memory().unwrap();
            let mut replica = Replica::new(SqliteState::migrate(&connection).unwrap());
            let space = &"s".parse().unwrap();
            replica.subscribe(space, &"all".parse().unwrap(), View::all()).unwrap();
            let views = replica.views(space).unwrap();
            let trigger = format!(
                "CREATE TRIGGER t BEFORE INSERT ON {table} WHEN {row} BEGIN SELECT RAISE(FAIL, 'full'); END"
            );
            connection.execute_batch(&trigger).unwrap();

            assert!(replica.apply(space, &views[0].request(), page("c1", &["1", "2"])).is_err());
            assert_eq!(replica.views(space).unwrap(), views);
            assert_eq!(replica.state().scan(space, None, 9).unwrap(), []);
        }
    }

    #[test]
    fn it_shares_the_transaction_of_whoever_lends_the_connection() {
        let mut connection = Connection::open_in_memory().unwrap();
        SqliteState::migrate(&connection).unwrap();
        let (space, transaction) = ("s".parse().unwrap(), connection.transaction().unwrap());
        let mut replica = Replica::new(SqliteState::new(&transaction));
        replica.subscribe(&space, &"all".parse().unwrap(), View::all()).unwrap();
        assert_eq!(replica.views(&space).unwrap().len(), 1);
        transaction.rollback().unwrap();
        assert_eq!(SqliteState::new(&connection).spaces().unwrap(), []);
    }

    #[test]
    fn a_newer_schema_is_refused_by_name() {
        let connection = Connection::open_in_memory().unwrap();
        SqliteState::migrate(&connection).unwrap();
        connection.execute_batch("UPDATE replica_schema SET version = 2").unwrap();
        assert!(matches!(
            SqliteState::migrate(&connection),
            Err(ReplicaError::NewerSchema { found: 2, .. })
        ));
    }
}
