//! Each limit, just below it and just above it.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{CliHarness, agent, page, pull, push, upsert, wait_until};

const MIB: usize = 1 << 20;

/// Checks both sides of `limit`. `call` sends a request of the given size and returns the response.
fn at_the_limit(limit: usize, name: &str, call: impl Fn(usize) -> Value) {
    let (within, past) = (call(limit), call(limit + 1).to_string());
    assert!(within["error"].is_null() && !within.to_string().contains("refusal"), "{within}");
    assert!(past.contains(name) && past.contains(&limit.to_string()), "{name}: {past:.500}");
}

#[test]
fn the_sizes_of_writes_and_pulls_are_refused_by_name() {
    let harness = CliHarness::new();
    let token = harness.token("ana", &["--space", "s"]);
    let write = |n: usize, changes: Vec<Value>| {
        harness.call("push", &token, push(&n.to_string(), 1, changes)).1
    };
    let one = |device: usize, set| write(device, vec![upsert("t", device, set)]);
    at_the_limit(MIB, "mutation", |n| one(n, json!({"a": "x".repeat(n - 3)})));
    at_the_limit(1000, "fields", |n| one(n, (0..n).map(|it| (it.to_string(), 1)).collect()));
    at_the_limit(64, "nest", |n| one(n, json!({"a": (0..n).fold(json!(1), |it, _| json!([it]))})));
    at_the_limit(1000, "group", |n| {
        write(n + 10, (0..n).map(|id| upsert("g", id, json!({}))).collect())
    });
    at_the_limit(4 * MIB, "record", |n| {
        // Five fields of one letter take 36 bytes beside their texts.
        let sizes = [1_000_000, 1_000_000, 1_000_000, 1_000_000, n - 4_000_036];
        let sets = ["a", "b", "c", "d", "e"].into_iter().zip(sizes);
        write(
            n,
            sets.map(|(field, size)| upsert("r", n, json!({field: "x".repeat(size)}))).collect(),
        )
    });
    at_the_limit(10_000, "push", |n| {
        let writes = vec![push("d", 9, [upsert("t", 1, json!({}))])["writes"][0].take(); n];
        harness.call("push", &token, json!({"space": "s", "device": "d", "writes": writes})).1
    });

    let read = |views: Vec<Value>| json!({"space": "s", "device": "d", "views": views});
    let nothing = json!({"view": {"type": "none"}});
    at_the_limit(100, "views", |n| harness.call("pull", &token, read(vec![nothing.clone(); n])).1);
    at_the_limit(64 << 10, "filter", |n| {
        harness
            .call(
                "pull",
                &token,
                read(vec![json!({"view": {"type": "none", "where": {"a": "x".repeat(n - 8)}}})]),
            )
            .1
    });
    at_the_limit(16 * MIB, "request", |n| {
        let body = read(vec![]).to_string();
        harness.call("pull", &token, " ".repeat(n - body.len()) + &body).1
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_body_that_inflates_past_the_limit_is_refused_under_a_memory_cap() {
    let mut harness = CliHarness::new();
    let process = harness.server().id();
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let data = status.split("VmData:").nth(1).unwrap().split_whitespace().next().unwrap();
    let cap = format!("--data={}", data.parse::<usize>().unwrap() * 1024 + 200 * MIB);
    let capped =
        std::process::Command::new("prlimit").args([&format!("--pid={process}"), &cap]).status();
    assert!(capped.unwrap().success());

    // A zstd frame of blocks that each repeat a space 128 Ki times: 4 GiB in all.
    let bomb =
        [&[0x28, 0xb5, 0x2f, 0xfd, 0, 0x58], &[2, 0, 0x10, b' '].repeat(1 << 15)[..]].concat();
    let token = harness.token("ana", &["--space", "s"]);
    let request =
        agent().post(format!("{}/v1/push", harness.url)).header("content-encoding", "zstd");
    let answer = request.header("authorization", format!("Bearer {token}")).send(&bomb).unwrap();
    assert_eq!(answer.status(), 413);
    assert_eq!(harness.call("pull", &token, pull(&Value::Null, 0)).0, 200);
}

#[test]
fn a_user_has_only_so_many_waiting_pulls() {
    let harness = CliHarness::configured("limits.waiting_pulls = 2");
    let [ana, ben] = ["ana", "ben"].map(|user| harness.token(user, &["--space", "s"]));
    let cursor = page(&harness.call("pull", &ana, pull(&Value::Null, 0)).1)["cursor"].clone();
    let wait = || harness.call("pull", &ana, pull(&cursor, 30_000));
    std::thread::scope(|scope| {
        let waiting = [scope.spawn(wait), scope.spawn(wait)];
        wait_until(|| harness.metric("sync_waiting_pulls") == 2);
        let (status, answer) = wait();
        assert!(status == 503 && answer.to_string().contains("2 waiting pulls"), "{answer}");
        assert_eq!(harness.call("pull", &ben, pull(&Value::Null, 1)).0, 200);
        harness.call("push", &ben, push("d", 1, [upsert("t", 1, json!({}))]));
        assert_eq!(waiting.map(|it| it.join().unwrap().0), [200, 200]);
    });
    assert_eq!(wait().0, 200);
}

/// Sends a request head that declares `length`, followed by `body`, which may be shorter.
fn begin(harness: &CliHarness, token: &str, length: usize, body: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", harness.port())).unwrap();
    let head = format!("Authorization: Bearer {token}\r\nContent-Length: {length}");
    write!(stream, "POST /v1/pull HTTP/1.1\r\n{head}\r\n\r\n")
        .and_then(|()| stream.write_all(body))
        .unwrap();
    stream
}

#[test]
fn overload_is_a_quick_503_and_one_user_cannot_take_all() {
    let harness = CliHarness::configured(&format!("limits.open_bytes = {}", 16 * MIB + 1000));
    let [ana, ben] = ["ana", "ben"].map(|user| harness.token(user, &["--space", "s"]));
    let ask = |token: &str, bytes: usize| {
        let request = agent()
            .post(format!("{}/v1/pull", harness.url))
            .header("authorization", format!("Bearer {token}"));
        let answer = request.send(format!("{:bytes$}", pull(&Value::Null, 0).to_string())).unwrap();
        assert_eq!(answer.headers().contains_key("retry-after"), answer.status() == 503);
        answer.status()
    };
    let hog = begin(&harness, &ana, 16 * MIB, &vec![b' '; 16 * MIB - 1000]);
    // A request sent while the large body is still arriving could cause the large request to be rejected instead.
    std::thread::sleep(std::time::Duration::from_secs(1));
    wait_until(|| ask(&ana, 1001) == 503);
    assert_eq!([ask(&ana, 1000), ask(&ben, 2000), ask(&ben, 2001)], [200, 200, 503]);
    drop(hog);
    wait_until(|| ask(&ana, 2001) == 200);
}

#[test]
fn a_client_that_falls_silent_loses_its_connection() {
    let harness = CliHarness::configured("limits.client_timeout = '300ms'");
    let token = harness.token("ana", &["--space", "s"]);
    let mut in_the_head = TcpStream::connect(("127.0.0.1", harness.port())).unwrap();
    in_the_head.write_all(b"POST /v1/pu").unwrap();
    let in_the_body = begin(&harness, &token, 100, b"{");
    assert_eq!(in_the_head.read(&mut [0]).unwrap(), 0);
    assert!(std::io::read_to_string(in_the_body).unwrap().contains("too slowly"));

    // Each view returns the record, so the response is larger than the socket buffers.
    harness.call(
        "push",
        &token,
        push("d", 1, [upsert("t", 1, json!({"a": "x".repeat(MIB - 10)}))]),
    );
    let body = json!({"space": "s", "device": "d", "views": vec![json!({}); 30]}).to_string();
    let mut not_reading = begin(&harness, &token, body.len(), body.as_bytes());
    not_reading.read_exact(&mut [0]).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut taken = Vec::new();
    _ = not_reading.read_to_end(&mut taken);
    assert!(taken.len() < 29 * MIB);
}
