//! Many devices on one space, by the server's own counts.

use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use crate::harness::{CliHarness, page, pull, push, upsert, wait_until};

#[test]
fn pushes_of_many_clients_share_transactions() {
    let harness = CliHarness::new();
    let token = harness.token("ana", &["--space", "s"]);
    let client = |device: usize| {
        for position in 1..=20 {
            let change = json!({"op": "upsert", "type": "t", "id": "hot", "increment": {"n": 1}});
            assert_eq!(
                harness.call("push", &token, push(&device.to_string(), position, [change])).0,
                200
            );
        }
    };
    std::thread::scope(|scope| (0..32).for_each(|device| _ = scope.spawn(move || client(device))));
    let (pushes, transactions) =
        (harness.metric("sync_pushes_total"), harness.metric("sync_transactions_total"));
    println!("{pushes} pushes in {transactions} transactions");
    assert!(pushes == 640 && transactions < pushes / 2);
    assert_eq!(
        page(&harness.call("pull", &token, pull(&Value::Null, 0)).1)["records"][0]["fields"]["n"],
        640
    );
}

#[test]
fn a_thousand_waiting_devices_cost_about_one_read_for_each_commit() {
    const DEVICES: u64 = 1000;
    const COMMITS: u64 = 5;
    let harness = CliHarness::configured(
        "limits.waiting_pulls = 1000
         types.member = { read = true, write = true }
         types.t = { write = true, read.team.'$in'.'$lookup' = { type = 'member', field = '$id', where = {} } }",
    );
    let (token, received) = (harness.token("ana", &["--space", "s"]), AtomicU64::new(0));
    harness.call("push", &token, push("writer", 1, [upsert("member", "a", json!({}))]));
    let follow = |device: u64| {
        let mut body = json!({"space": "s", "device": device.to_string(), "views": [{"view": {"type": "t"}}], "wait_ms": 30_000});
        let (mut records, start) = (0, std::time::Instant::now());
        while records < COMMITS + 2 {
            assert!(start.elapsed().as_secs() < 180, "the commits stopped coming");
            let (_, answer) = harness.call("pull", &token, &body);
            body["views"][0]["cursor"] = page(&answer)["cursor"].clone();
            let count = page(&answer)["records"].as_array().unwrap().len() as u64;
            received.fetch_add(count, Ordering::SeqCst);
            records += count;
        }
    };
    let commit = |n: u64| {
        _ = harness.call(
            "push",
            &token,
            push("writer", 2 + n, [upsert("t", n, json!({"team": "a"}))]),
        )
    };
    let all_wait_with = |records: u64| {
        wait_until(|| {
            received.load(Ordering::SeqCst) == DEVICES * records
                && harness.metric("sync_waiting_pulls") == DEVICES
        });
        harness.metric("sync_reads_total")
    };
    commit(0);
    let reads = std::thread::scope(|scope| {
        (0..DEVICES).for_each(|device| _ = scope.spawn(move || follow(device)));
        let before = all_wait_with(1);
        let after = (1..=COMMITS).fold(before, |_, n| {
            commit(n);
            all_wait_with(n + 1)
        });
        commit(COMMITS + 1);
        after - before
    });
    println!("{reads} reads for {COMMITS} commits");
    assert!((COMMITS..=3 * COMMITS).contains(&reads));
}
