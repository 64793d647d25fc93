//! Structs, forms and groups.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sync_device::{Directions, Edit, Error, Record, View};

use crate::harness::SyncHarness;

#[derive(Debug, Serialize, Deserialize)]
struct Task {
    title: String,
    #[serde(default)]
    done: bool,
}

#[test]
fn saving_a_struct_sends_only_what_changed_and_leaves_unknown_fields_alone() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk", "colour": "red"}));
    let mut task: Record<Task> = ana.space.get("task", "t").unwrap().unwrap();
    assert!(ana.space.save(&mut task).unwrap().is_none());
    ben.set("done", true);
    ben.sync();

    task.fields.title = "Eggs".into();
    ana.space.save(&mut task).unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"title": "Eggs", "colour": "red", "done": true})));
    assert!(ana.space.conflicts().unwrap().is_empty());
}

#[test]
fn an_edit_that_arrives_while_a_form_is_open_is_not_overwritten() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    let mut form = ana.space.edit::<Task>("task", "t").unwrap().unwrap();
    let mut read_earlier: Record<Task> = ana.space.get("task", "t").unwrap().unwrap();
    ben.set("title", "Ben's");
    ben.sync();
    ana.sync();

    form.title = "From the form".into();
    form.save().unwrap();
    ana.sync();
    read_earlier.fields.title = "From the record".into();
    ana.space.save(&mut read_earlier).unwrap();
    ana.sync();
    assert_eq!(harness.task("t"), Some(json!({"title": "Ben's"})));
    let candidates = ana.space.conflicts().unwrap().remove(0).candidates;
    assert!(candidates.iter().any(|it| it.value == Some("From the record".into())));
}

#[test]
fn autosaves_fold_while_unsent_and_never_conflict_with_each_other() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"title": ""}));
    let mut form = ana.space.edit::<Task>("task", "t").unwrap().unwrap();
    let mut type_in = |text: &str| {
        for letter in text.chars() {
            form.title.push(letter);
            form.save().unwrap().unwrap();
        }
    };
    type_in("Buy");
    assert_eq!(ana.pending(), 1);
    let held = ana.send(Directions::Push);
    type_in(" oat");
    assert_eq!(ana.pending(), 2);
    ana.receive(held);
    ana.sync();
    type_in(" milk");
    ana.sync();
    assert_eq!(
        (harness.task("t"), harness.count_commits()),
        (Some(json!({"title": "Buy oat milk"})), 4)
    );
    assert!(ana.space.conflicts().unwrap().is_empty());
}

#[test]
fn a_record_that_will_not_decode_fails_alone() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    for (id, title) in [("a", json!("Milk")), ("b", json!(7)), ("c", json!("Eggs"))] {
        ana.space.create_as("task", id, &json!({"title": title})).unwrap();
    }
    let tasks = ana.space.list::<Task>(&View::of("task")).unwrap();
    assert!(
        matches!(&tasks[..], [Ok(_), Err(Error::Decode { key, .. }), Ok(_)] if key.id.as_str() == "b")
    );
}

#[test]
fn a_transaction_is_whole_or_nothing_here_and_on_the_server() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"n": 1}));
    let write = |id: &str, finish: bool| {
        ana.space.transaction(|tx| {
            tx.update("task", "t", Edit::new().increment("n", 1))?;
            let seen: serde_json::Value = tx.get("task", "t")?.unwrap();
            tx.create_as("task", id, &seen)?;
            if finish { Ok(()) } else { Err(Error::NotASelect) }
        })
    };
    assert!(write("given up", false).is_err());
    write("copy", true).unwrap();
    write("taken", true).unwrap();
    assert_eq!((ana.task("taken"), ana.pending()), (Some(json!({"n": 3})), 2));

    ben.space.create_as("task", "taken", &json!({})).unwrap();
    ben.sync();
    ana.sync();
    assert_eq!(ana.list_ids(), ["copy", "t", "taken"]);
    assert_eq!((ana.task("t"), harness.task("t")), (Some(json!({"n": 2})), Some(json!({"n": 2}))));
    assert_eq!(ana.undelivered().len(), 1);
}

#[test]
fn a_write_that_bypasses_its_transaction_is_refused_and_does_not_hang() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    let nested = ana.space.transaction(|_| ana.space.create("task", &json!({})).map(drop));
    assert!(matches!(nested, Err(Error::Nested)) && ana.pending() == 0);
}

#[test]
fn a_resolve_does_not_overwrite_a_value_that_a_pending_write_hid() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "Milk"}));
    let mut cat = harness.create_device("cat");
    cat.sync();
    // The validator or a rule could reject this as well. Here its group fails.
    let hide = |tx: &mut sync_device::Transaction| {
        tx.update("task", "t", sync_device::Edit::new().set("title", "Cat's")).map(drop)?;
        tx.update("task", "missing", sync_device::Edit::new().set("n", 1)).map(drop)
    };
    cat.space.transaction(hide).unwrap();
    for (test_device, title) in [(&mut ana, "Ana's"), (&mut ben, "Ben's")] {
        test_device.set("title", title);
        test_device.sync();
    }
    ana.set("title", "Never shown to Cat");
    ana.sync();
    cat.sync_only(sync_device::Directions::Pull);
    let conflict = cat.space.conflicts().unwrap().remove(0);
    cat.space.resolve(&conflict, sync_device::Pick::Value(None)).unwrap();
    cat.sync();
    assert_eq!(cat.list_causes(), ["group_failed t", "stale_resolution t"]);
    assert_eq!(harness.task("t"), Some(json!({"title": "Never shown to Cat"})));
}
