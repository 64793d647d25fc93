//! A device that fails at each row that it writes, and at each request.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sync_core::PageBudget;
use sync_device::rusqlite::Connection;
use sync_device::{Error, Request, View};

use crate::harness::{SyncHarness, TestDevice};

/// Another connection to the file, which makes it fail at a given row.
struct FaultInjector(Connection);

impl FaultInjector {
    fn light(harness: &SyncHarness, rows: usize) -> Self {
        let injector = Self(Connection::open(harness.path("ana")).unwrap());
        let mut sql = format!("BEGIN; CREATE TABLE fuse AS SELECT {rows} AS rows;");
        for table in injector.tables() {
            for event in ["INSERT", "UPDATE", "DELETE"] {
                sql += &format!(
                    "CREATE TRIGGER {table}_{event} BEFORE {event} ON {table} BEGIN
                     SELECT RAISE(FAIL, 'dead') FROM fuse WHERE rows = 0;
                     UPDATE fuse SET rows = rows - 1; END;"
                );
            }
        }
        injector.0.execute_batch(&(sql + "COMMIT")).unwrap();
        injector
    }

    fn put_out(&self) {
        self.0.execute("DELETE FROM fuse", []).unwrap();
    }

    fn tables(&self) -> Vec<String> {
        let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('fuse', 'sqlite_sequence')";
        let mut statement = self.0.prepare(sql).unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }

    fn dump(&self) -> BTreeMap<String, Vec<String>> {
        let rows = |table: String| {
            let mut statement = self.0.prepare(&format!("SELECT * FROM {table}")).unwrap();
            let rows = statement.query_map([], |row| Ok(format!("{row:?}"))).unwrap();
            (table, rows.map(Result::unwrap).collect())
        };
        self.tables().into_iter().map(rows).collect()
    }

    /// Runs `step`, and checks that it changed nothing if it failed.
    fn step<T>(&self, step: impl FnOnce() -> Result<T, Error>) -> Option<T> {
        let before = self.dump();
        step().inspect_err(|_| assert_eq!(self.dump(), before)).ok()
    }

    /// Syncs, and returns `None` if storage fails.
    fn sync(&self, test_device: &mut TestDevice) -> Option<()> {
        test_device.syncer.wake();
        loop {
            match self.step(|| test_device.syncer.poll_request())? {
                Some(request) => {
                    let answer = test_device.serve(request);
                    self.step(|| test_device.syncer.handle_reply(answer.0, answer.1))?;
                }
                None if self.step(|| test_device.syncer.store())? => {}
                None => return Some(()),
            }
        }
    }
}

/// Runs a scenario once for each row at which its sync can fail, and returns the number of such rows.
fn die_at_each_row<T>(
    prepare: impl Fn() -> (SyncHarness, TestDevice, T),
    check: impl Fn(&SyncHarness, &mut TestDevice, T),
) -> usize {
    let survives = |rows: &usize| {
        let (harness, mut ana, scene) = prepare();
        let injector = FaultInjector::light(&harness, *rows);
        let survived = injector.sync(&mut ana).is_some();
        drop(ana);
        injector.put_out();
        check(&harness, &mut harness.open("ana", "ana"), scene);
        survived
    };
    (0..1000).find(survives).unwrap()
}

#[test]
fn children_point_at_the_servers_names_wherever_the_device_dies() {
    let prepare = || {
        let harness = SyncHarness::new();
        let ana = harness.create_device("ana");
        let [list, invoice, line] = [(); 3].map(|()| ana.space.new_handle());
        ana.device.space("z").unwrap().create_as("list", &list, &json!({})).unwrap();
        let group = ana.space.transaction(|tx| {
            tx.create_as("task", &invoice, &json!({"parent": list}))?;
            tx.create_as("task", &line, &json!({"parent": invoice})).map(drop)
        });
        group.unwrap();
        ana.space.create_as("task", "note", &json!({"parent": line})).unwrap();
        (harness, ana, [list, invoice, line])
    };
    let steps = die_at_each_row(prepare, |harness, ana, handles| {
        ana.sync();
        let names = handles.map(|handle| ana.device.name_of(handle).unwrap().unwrap());
        for (child, parent) in [names[1].as_str(), names[2].as_str(), "note"].iter().zip(&names) {
            assert!(!parent.as_str().contains("handle"));
            assert_eq!(harness.task(child), Some(json!({"parent": parent})));
            assert_eq!(ana.task(child), harness.task(child));
        }
        assert_eq!(
            (harness.count_commits(), ana.list_ids().len(), ana.list_causes()),
            (3, 3, vec![])
        );
    });
    assert!(steps > 30, "{steps}");
}

#[test]
fn a_page_is_there_whole_or_not_at_all_wherever_the_device_dies_and_the_bootstrap_resumes() {
    let prepare = || {
        let budget = PageBudget { records: 3, ..PageBudget::default() };
        let harness = SyncHarness::with(|engine| engine.with_page_budget(budget));
        let mut ben = harness.create_device("ben");
        (0..9).for_each(|n| _ = ben.space.create_as("task", n.to_string(), &json!({"n": n})));
        ben.sync();
        let ana = harness.create_device("ana");
        (harness, ana, ())
    };
    let steps = die_at_each_row(prepare, |_, ana, ()| {
        let held = ana.list_ids().len();
        assert_eq!(held % 3, 0);
        let (id, Request::Pull(pull)) = ana.poll_requests().remove(0) else {
            panic!("it only pulls")
        };
        assert_eq!(pull.views[0].cursor.is_some(), held > 0);
        let answer = ana.serve((id, Request::Pull(pull)));
        ana.receive(answer);
        assert_eq!(ana.list_ids().len(), 9.min(held + 3));
        ana.finish();
        assert_eq!(ana.space.list::<Value>(&View::all()).unwrap().len(), 9);
    });
    assert!(steps > 9, "{steps}");
}
