//! Erasing, and one file that is open more than once.

use serde_json::json;
use sync_device::{Directions, Edit, Error, Unsent, View};

use crate::harness::SyncHarness;

#[test]
fn erasing_refuses_while_writes_are_unsent_unless_told_to_discard_them() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"title": "a synced secret"}));
    let other = ana.device.space("other").unwrap();
    other.create_as("note", "n", &json!({"text": "an unsent secret"})).unwrap();
    assert!(matches!(ana.device.wipe(Unsent::Refuse), Err(Error::Unsent(_))));
    assert!(matches!(ana.device.forget("other", Unsent::Refuse), Err(Error::Unsent(_))));
    assert_eq!((ana.list_ids().len(), ana.pending()), (1, 1));

    ana.device.forget("s", Unsent::Refuse).unwrap();
    assert_eq!((ana.list_ids().len(), ana.pending()), (0, 1));
    ana.device.wipe(Unsent::Discard).unwrap();
    assert_eq!((ana.pending(), ana.device.status().unwrap().views.len()), (0, 0));
    for file in ["ana", "ana-wal"] {
        let bytes = std::fs::read(harness.path(file)).unwrap();
        assert!(!bytes.windows(6).any(|it| it == b"secret"), "{file}");
    }

    ana.space.subscribe("all", View::all()).unwrap();
    ana.space.create_as("task", "later", &json!({})).unwrap();
    ana.sync();
    assert_eq!((ana.list_ids().len(), ana.undelivered().len()), (2, 0));
}

#[test]
fn an_answer_that_comes_after_erasing_brings_nothing_back() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({}));
    ben.set("n", 1);
    ben.sync();
    let page = ana.send(Directions::Pull);
    ana.device.wipe(Unsent::Refuse).unwrap();
    ana.receive(page);
    assert!(ana.list_ids().is_empty());
}

#[test]
fn two_openers_of_one_file_deliver_each_write_once_and_see_each_others_writes() {
    let harness = SyncHarness::new();
    let (first, _) = harness.create_pair(json!({"n": 0}));
    let test_devices = [first, harness.open("ana", "ana")];
    let mut seen = test_devices[0].space.watch::<u32>("select n from task", ()).unwrap();
    assert_eq!(seen.next().unwrap().unwrap(), [0]);
    test_devices[1].set("n", 1);
    assert_eq!(seen.next().unwrap().unwrap(), [1]);

    std::thread::scope(|scope| {
        for test_device in &test_devices {
            let (space, sync) = (
                &test_device.space,
                test_device.device.connect(harness.transport.clone()).unwrap(),
            );
            scope.spawn(move || {
                let add = |_| space.update("task", "t", Edit::new().increment("n", 1)).unwrap();
                Vec::from_iter((0..50).map(add))[49].wait().unwrap();
                drop(sync);
            });
        }
    });
    assert_eq!(
        (harness.task("t"), test_devices[0].list_causes()),
        (Some(json!({"n": 101})), vec![])
    );
    assert_eq!(test_devices[1].task("t"), Some(json!({"n": 101})));
}

/// Counts the requests of one sync.
#[derive(Clone)]
struct CountingTransport(
    sync_device::InProcess<sync_store_mem::MemoryStore>,
    std::sync::Arc<std::sync::atomic::AtomicU64>,
);

impl sync_device::Transport for CountingTransport {
    async fn send(
        &self,
        request: sync_device::Request,
    ) -> Result<sync_device::Reply, sync_device::TransportError> {
        self.1.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        self.0.send(request).await
    }
}

#[test]
fn a_second_sync_waits_for_the_firsts_result_and_takes_over_when_it_ends() {
    let harness = SyncHarness::new();
    let (ana, mut ben) = harness.create_pair(json!({}));
    let first = ana.device.connect(harness.transport.clone()).unwrap();
    ana.set("first", true).wait().unwrap();
    let counting = CountingTransport(harness.transport.clone(), Default::default());
    let count_requests = || counting.1.load(std::sync::atomic::Ordering::SeqCst);
    let _second = ana.device.connect(counting.clone()).unwrap();

    ben.set("title", "Ben's");
    ben.sync();
    ana.set("size", 1);
    ana.device.sync(counting.clone(), Default::default()).unwrap();
    assert_eq!(
        (ana.pending(), &ana.task("t").unwrap()["title"], count_requests()),
        (0, &json!("Ben's"), 0)
    );

    drop(first);
    ana.set("second", true).wait().unwrap();
    assert!(count_requests() > 0);
}

#[test]
fn a_guest_can_sign_up_with_all_its_writes() {
    let harness = SyncHarness::new();
    let guest = harness.open("guest", "guest").device;
    let draft = guest.space("draft").unwrap();
    draft.subscribe("all", sync_device::View::all()).unwrap();
    draft.index_full_text("task", ["title"]).unwrap();
    let list = draft.new_handle();
    draft.create_as("list", &list, &json!({})).unwrap();
    draft.create_as("task", "t", &json!({"title": "Milk", "list": list})).unwrap();

    let linked = guest.link_account("ana", [("draft", "s")]).unwrap();
    let hits = linked.space("s").unwrap().search::<serde_json::Value>("task", "milk").unwrap();
    assert!(
        hits[0].pending
            && draft.list::<serde_json::Value>(&sync_device::View::all()).unwrap().is_empty()
    );
    drop((guest, draft, linked));

    let mut ana = harness.open("guest", "ana");
    ana.sync();
    let name = ana.device.name_of(&list).unwrap().unwrap();
    assert_eq!(
        (harness.task("t"), ana.list_ids().len()),
        (Some(json!({"title": "Milk", "list": name})), 2)
    );
    let error = ana.device.link_account("ben", []).err().unwrap();
    assert!(matches!(error, sync_device::Error::AlreadySynced(_)), "{error}");
}

#[test]
fn a_file_whose_write_may_have_reached_the_server_cannot_change_its_account() {
    let harness = SyncHarness::new();
    let mut guest = harness.open("guest", "guest");
    guest.space.create("task", &json!({})).unwrap();
    drop(guest.send(sync_device::Directions::Push));
    assert!(matches!(
        guest.device.link_account("ana", []),
        Err(sync_device::Error::AlreadySynced(_))
    ));
}

#[test]
fn discarding_a_space_does_not_leave_another_waiting_for_it() {
    let harness = SyncHarness::with(|engine| {
        engine.with_limits(sync_core::Limits { fields: 1, ..Default::default() })
    });
    let mut ana = harness.create_device("ana");
    let list = ana.space.new_handle();
    ana.device.space("other").unwrap().create_as("list", &list, &json!({"a": 1, "b": 2})).unwrap();
    ana.space.create_as("task", "t", &json!({"list": list})).unwrap();
    ana.sync();
    assert_eq!(ana.device.status().unwrap().held_back, 1);
    ana.device.forget("other", Unsent::Discard).unwrap();
    ana.sync();
    assert_eq!((ana.pending(), ana.list_causes()), (0, vec!["parent_unknown t".into()]));
}
