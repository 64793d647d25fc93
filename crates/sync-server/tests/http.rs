//! The protocol over a real socket.

use std::time::Duration;

use reqwest::StatusCode;
use serde_json::{Value, json};
use sync_core::{Engine, Environment, Limits};
use sync_server::{Grant, Secret, Server};
use sync_store_mem::MemoryStore;

const KEY: &[u8] = b"0123456789abcdef0123456789abcdef";

struct Running {
    url: String,
    server: Server<MemoryStore, Secret>,
}

async fn start() -> Running {
    start_with(std::sync::Arc::new(())).await
}

async fn start_with(host: std::sync::Arc<dyn sync_core::Host>) -> Running {
    let limits = Limits { request_bytes: 1 << 20, ..Limits::default() };
    let engine = Engine::new(MemoryStore::new(), Environment::seeded(1)).with_limits(limits);
    let server = Server::new(engine.with_host(host), Secret::new(KEY).unwrap());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, server.router()).into_future());
    Running { url, server }
}

fn grant(user: &str) -> Grant {
    let (user, spaces) = (user.parse().unwrap(), ["s".parse().unwrap()].into());
    Grant {
        user,
        spaces,
        read_only: false,
        claims: Default::default(),
        ttl: Duration::from_secs(600),
    }
}

fn token(user: &str) -> String {
    Secret::new(KEY).unwrap().issue(&grant(user)).unwrap()
}

fn push(position: u64, change: Value) -> Value {
    let mutation = json!({"id": format!("m{position}"), "change": change});
    json!({"space": "s", "device": "d", "writes": [{"position": position, "mutations": [mutation]}]})
}

fn title(title: &str) -> Value {
    json!({"op": "upsert", "type": "task", "id": "t1", "set": {"title": title}})
}

fn pull(cursor: &Value, wait_ms: u64) -> Value {
    json!({"space": "s", "device": "d", "views": [{"cursor": cursor}], "wait_ms": wait_ms})
}

impl Running {
    fn request(&self, path: &str, token: &str) -> reqwest::RequestBuilder {
        let client =
            reqwest::Client::builder().no_proxy().no_zstd().tls_certs_only([]).build().unwrap();
        client.post(format!("{}{path}?request=r1", self.url)).bearer_auth(token)
    }

    async fn post(&self, path: &str, token: &str, body: &Value) -> (StatusCode, Value) {
        read(self.request(path, token).body(body.to_string())).await
    }

    async fn commits(&self) -> u64 {
        self.server.engine().head(&"s".parse().unwrap()).await.unwrap().mark.sequence.0
    }
}

async fn read(request: reqwest::RequestBuilder) -> (StatusCode, Value) {
    let response = request.send().await.unwrap();
    assert_eq!(response.headers()["cache-control"], "no-store");
    (response.status(), serde_json::from_slice(&response.bytes().await.unwrap()).unwrap())
}

#[tokio::test]
async fn the_wire_shapes_are_frozen() {
    let (running, mut transcript) = (start().await, String::new());
    let mut merging = push(2, title("Tea"));
    merging["writes"][0]["mutations"][0]["on_conflict"] = "pull".into();
    for (user, path, body) in [
        ("ana", "/v1/push", push(1, title("Milk"))),
        (
            "ben",
            "/v1/push",
            push(
                1,
                json!({"op": "upsert", "type": "task", "id": "t1", "set": {"title": null}, "increment": {"views": 1}}),
            ),
        ),
        (
            "cal",
            "/v1/push",
            push(1, json!({"op": "update", "type": "task", "id": "t2", "unset": ["due"]})),
        ),
        ("cal", "/v1/push", merging),
        ("cal", "/v1/push", push(1, title("Other content"))),
        ("ana", "/v1/push", push(5, title("Out of turn"))),
        (
            "ana",
            "/v1/pull",
            json!({"space": "s", "device": "d", "views": [{"view": {"type": "task", "where": {"title": "Milk"}}}, {"cursor": "old"}]}),
        ),
        (
            "ana",
            "/v1/pull",
            json!({"space": "s", "device": "d", "views": [{"view": {"where": {"a": {"$like": 1}}}}]}),
        ),
        ("ana", "/v1/push", push(2, json!({"op": "delete", "type": "task", "id": ""}))),
        ("ana", "/v2/push", json!({})),
    ] {
        let (status, answer) = running.post(path, &token(user), &body).await;
        transcript += &format!("{user}: POST {path} {body}\n{status} {answer}\n\n");
    }
    insta::assert_snapshot!(transcript);
}

#[tokio::test]
async fn no_request_is_served_without_a_good_token() {
    let running = start().await;
    let signed = |claims: Value, algorithm| {
        let key = jsonwebtoken::EncodingKey::from_secret(KEY).unwrap();
        jsonwebtoken::encode(&jsonwebtoken::Header::new(algorithm), &claims, &key).unwrap()
    };
    let (claims, hs256) = (
        json!({"sub": "ana", "spaces": ["s"], "exp": 99_999_999_999u64}),
        jsonwebtoken::Algorithm::HS256,
    );
    let good = signed(claims.clone(), hs256);
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap());
    for (token, cause) in [
        (String::new(), "no `Authorization: Bearer` token"),
        ("nonsense".into(), "malformed"),
        (unsigned, "malformed"),
        (Secret::new(&[7; 32]).unwrap().issue(&grant("ana")).unwrap(), "not signed by this server"),
        (signed(claims, jsonwebtoken::Algorithm::HS512), "not signed by this server"),
        (signed(json!({"sub": "ana", "spaces": ["s"], "exp": 1}), hs256), "expired"),
        (signed(json!({"sub": "ana", "spaces": ["s"]}), hs256), "malformed"),
    ] {
        for (path, body) in [("/v1/push", push(1, title("x"))), ("/v1/pull", pull(&Value::Null, 0))]
        {
            let (status, answer) = running.post(path, &token, &body).await;
            assert_eq!(
                (status, &answer["error"]["code"]),
                (StatusCode::UNAUTHORIZED, &json!("sign_in_needed"))
            );
            assert!(answer["error"]["message"].as_str().unwrap().contains(cause), "{answer}");
        }
    }
    assert_eq!(running.commits().await, 0);
    assert_eq!(running.post("/v1/push", &good, &push(1, title("x"))).await.0, StatusCode::OK);
}

#[tokio::test]
async fn a_token_serves_only_its_own_spaces_and_user() {
    let running = start().await;
    for (path, body) in [("/v1/push", push(1, title("x"))), ("/v1/pull", pull(&Value::Null, 0))] {
        for (key, value, code) in
            [("space", "S", "space_not_granted"), ("user", "ben", "wrong_user")]
        {
            let mut body = body.clone();
            body[key] = value.into();
            let (status, answer) = running.post(path, &token("ana"), &body).await;
            assert_eq!((status, &answer["error"]["code"]), (StatusCode::FORBIDDEN, &json!(code)));
        }
    }
    assert_eq!(running.commits().await, 0);
}

#[tokio::test]
async fn a_read_only_token_reads_and_its_writes_are_refused() {
    let running = start().await;
    running.post("/v1/push", &token("ana"), &push(1, title("Milk"))).await;
    let reader =
        Secret::new(KEY).unwrap().issue(&Grant { read_only: true, ..grant("ben") }).unwrap();
    let (_, answer) = running.post("/v1/push", &reader, &push(1, title("Eggs"))).await;
    assert_eq!(answer["result"]["answers"][0]["decided"][0]["refusal"]["reason"], "forbidden");
    let (_, answer) = running.post("/v1/pull", &reader, &pull(&Value::Null, 0)).await;
    let expected = json!([{"type": "task", "id": "t1", "version": 1, "fields": {"title": "Milk"}}]);
    assert_eq!(answer["result"]["views"][0]["page"]["records"], expected);
}

#[tokio::test]
async fn both_ways_are_compressed_and_the_limit_counts_after_decompression() {
    let running = start().await;
    let send = |position, length| {
        let body = zstd::bulk::compress(
            push(position, title(&"x".repeat(length))).to_string().as_bytes(),
            1,
        );
        read(
            running
                .request("/v1/push", &token("ana"))
                .header("content-encoding", "zstd")
                .body(body.unwrap()),
        )
    };
    assert_eq!(send(1, 1_000_000).await.0, StatusCode::OK);
    let (status, answer) = send(2, 1 << 20).await;
    assert_eq!(
        (status, &answer["error"]["code"]),
        (StatusCode::PAYLOAD_TOO_LARGE, &json!("too_large"))
    );

    for encoding in ["zstd", "gzip"] {
        let request =
            running.request("/v1/pull", &token("ana")).header("accept-encoding", encoding);
        let response = request.body(pull(&Value::Null, 0).to_string()).send().await.unwrap();
        assert_eq!(response.headers()["content-encoding"], encoding);
        assert!(response.bytes().await.unwrap().len() < 20_000);
    }
}

#[tokio::test]
async fn a_waiting_pull_is_answered_by_a_commit_by_its_deadline_or_by_a_shutdown() {
    let (running, ana) = (start().await, token("ana"));
    let page = async |cursor: &Value, wait_ms| {
        let (_, mut answer) = running.post("/v1/pull", &ana, &pull(cursor, wait_ms)).await;
        answer["result"]["views"][0]["page"].take()
    };
    let cursor = page(&Value::Null, 30_000).await["cursor"].take();
    assert_eq!(page(&cursor, 20).await["cursor"], cursor);

    let later = || tokio::time::sleep(Duration::from_millis(100));
    let write = async {
        later().await;
        running.post("/v1/push", &token("ben"), &push(1, title("Milk"))).await
    };
    let (woken, _) = tokio::join!(page(&cursor, 30_000), write);
    assert_eq!(woken["records"][0]["fields"]["title"], "Milk");

    let close = async {
        later().await;
        running.server.close();
    };
    let waiting = tokio::time::timeout(Duration::from_secs(20), page(&woken["cursor"], 30_000));
    assert_eq!(tokio::join!(waiting, close).0.unwrap()["records"], json!([]));
}

#[test]
fn the_secret_is_made_once_for_its_owner_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("secret");
    Secret::load_or_create(&path).unwrap();
    let first = std::fs::read_to_string(&path).unwrap();
    Secret::load_or_create(&path).unwrap();
    assert_eq!((first.trim().len(), &first), (64, &std::fs::read_to_string(&path).unwrap()));
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);

    std::fs::write(&path, "short\n").unwrap();
    assert!(matches!(Secret::load_or_create(&path), Err(sync_server::TokenError::WeakSecret)));
}

#[tokio::test]
async fn a_push_that_makes_the_host_panic_fails_alone() {
    struct Touchy;
    impl sync_core::Host for Touchy {
        fn validate(&self, proposal: &sync_core::Proposal) -> Vec<sync_core::Problem> {
            assert_ne!(proposal.user.as_str(), "u3");
            Vec::new()
        }
    }
    let running = start_with(std::sync::Arc::new(Touchy)).await;
    let send = async |user: usize| {
        let change = json!({"op": "create", "type": "task", "id": user.to_string()});
        running.post("/v1/push", &token(&format!("u{user}")), &push(1, change)).await.0.as_u16()
    };
    let statuses = futures_util::future::join_all((0..6).map(send)).await;
    assert_eq!((statuses, running.commits().await), (vec![200, 200, 200, 500, 200, 200], 5));
}
