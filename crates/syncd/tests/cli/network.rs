//! The device library against a real server, with a fault-injecting proxy between them.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use sync_device::{Edit, Error, Http, Link, Options, Outcome, SyncOptions};
use sync_outbox::ManualClock;
use sync_testkit::{Fate, Way};

use crate::app::App;
use crate::harness::CliHarness;

/// An HTTP proxy. `meddle` gets each request's size and a way to forward it, and returns the raw response.
struct FaultProxy(Arc<tiny_http::Server>);

type Forward<'a> = &'a dyn Fn() -> String;

fn answer(head: &str, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

impl FaultProxy {
    fn new(
        harness: &CliHarness,
        mut meddle: impl FnMut(usize, Forward) -> String + Send + 'static,
    ) -> Self {
        let (server, url) =
            (Arc::new(tiny_http::Server::http("127.0.0.1:0").unwrap()), harness.url.clone());
        let fault_proxy = Self(server.clone());
        let agent = crate::harness::agent();
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let mut body = Vec::new();
                _ = request.as_reader().read_to_end(&mut body);
                let forward = || {
                    let passed = request.headers().iter().filter(|it| {
                        it.field.equiv("authorization") || it.field.equiv("content-encoding")
                    });
                    let post = passed
                        .fold(agent.post(format!("{url}{}", request.url())), |post, it| {
                            post.header(it.field.to_string(), it.value.as_str())
                        });
                    post.send(&body).unwrap().body_mut().read_to_string().unwrap()
                };
                let raw = meddle(body.len(), &forward);
                let mut writer = request.into_writer();
                _ = writer.write_all(raw.as_bytes()).and_then(|()| writer.flush());
            }
        });
        fault_proxy
    }

    fn port(&self) -> u16 {
        self.0.server_addr().to_ip().unwrap().port()
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.0.unblock();
    }
}

#[test]
fn behind_a_proxy_that_refuses_large_requests_batches_shrink_and_all_land() {
    let (harness, mut random) = (CliHarness::new(), fastrand::Rng::with_seed(4));
    let (ana, refusals) = (App::new(&harness, "ana"), Arc::new(Mutex::new(0)));
    ana.space.unsubscribe("all").unwrap();
    let text = String::from_iter((0..4_000_000).map(|_| random.alphanumeric()));
    for n in 0..100 {
        // The windows lie far enough apart that compression finds nothing in common.
        let start = n % 10 * 400_000;
        ana.space.create("task", &json!({"text": text[start..start + 400_000]})).unwrap();
    }
    let counted = refusals.clone();
    let proxy = FaultProxy::new(&harness, move |bytes, forward| {
        *counted.lock().unwrap() += usize::from(bytes > 1_000_000);
        if bytes > 1_000_000 {
            answer("413 Too Large", "<html>")
        } else {
            answer("200 OK", &forward())
        }
    });
    ana.sync(proxy.port());
    let status = ana.device.status().unwrap();
    assert_eq!((status.pending, status.undelivered, harness.commits()), (0, 0, 100));
    assert!((1..50).contains(&*refusals.lock().unwrap()));
}

#[test]
fn what_is_not_the_servers_own_answer_settles_nothing_and_shows_as_an_error() {
    let harness = CliHarness::new();
    let (ana, ben) = (App::new(&harness, "ana"), App::new(&harness, "ben"));
    ben.space.create_as("task", "ben's", &json!({})).unwrap();
    ben.sync(harness.port());
    ana.space.create_as("task", "t", &json!({"n": 0})).unwrap();
    ana.space.update("task", "t", Edit::new().increment("n", 1)).unwrap();
    let (page, mut earlier) = ("<html>Sign in to the hotel's network</html>", String::new());
    let redirect = format!("302 Found\r\nLocation: {}", harness.url);
    let mut meddlers = Vec::from(
        [
            answer("200 OK", page),
            answer("200 OK", "{}"),
            answer(&redirect, ""),
            answer("403 No", page),
        ]
        .map(|raw| FaultProxy::new(&harness, move |_, _| raw.clone())),
    );
    meddlers.push(FaultProxy::new(&harness, |_, forward| {
        let mut cut_off = forward();
        cut_off.pop();
        answer("200 OK", &cut_off)
    }));
    meddlers.push(FaultProxy::new(&harness, move |_, forward| {
        answer("200 OK", &std::mem::replace(&mut earlier, forward()))
    }));
    for fault_proxy in meddlers {
        let options = SyncOptions { timeout: Duration::from_millis(300), ..SyncOptions::default() };
        let result = ana.device.sync(ana.http(fault_proxy.port()), options);
        assert!(matches!(result, Err(Error::Unreachable(_))), "{result:?}");
        let status = ana.device.status().unwrap();
        assert_eq!((status.pending, status.undelivered, status.views[0].ready), (2, 0, false));
        assert!(status.last_error.unwrap().contains("not from the sync server"));
    }
    ana.sync(harness.port());
    assert_eq!((ana.task("t"), ana.task("ben's")), (Some(json!({"n": 1})), Some(json!({}))));
    assert_eq!((harness.commits(), ana.device.status().unwrap().last_error), (3, None));
}

#[test]
fn through_random_disconnects_no_read_goes_backwards_and_every_queue_drains_by_itself() {
    let (harness, mut random) = (CliHarness::new(), fastrand::Rng::with_seed(5));
    let proxy = harness.proxy();
    proxy.set(move |_, _| if random.u8(..8) == 0 { Fate::Cut } else { Fate::Forward });
    let users = ["a", "b", "c", "d", "e"];
    let run = |user: &str| {
        let app = App::new(&harness, user);
        let _sync = app.device.connect(app.http(proxy.port())).unwrap();
        let mut highest = [0; 5];
        let mut read = || {
            let task = app.task("t").unwrap_or_default();
            let now = users.map(|user| task[user].as_u64().unwrap_or(0));
            assert!(
                now.iter().zip(highest).all(|(now, before)| *now >= before),
                "{highest:?} {now:?}"
            );
            highest = now;
            now
        };
        for value in 1..=30 {
            app.space.upsert("task", "t", &json!({user: value})).unwrap();
            std::thread::sleep(Duration::from_millis(10));
            read();
        }
        while read() != [30; 5] {
            std::thread::sleep(Duration::from_millis(2));
        }
        let status = app.wait_until(|status| status.pending == 0);
        assert_eq!((status.undelivered, status.conflicts), (0, 0));
    };
    std::thread::scope(|scope| {
        users.into_iter().for_each(|user| _ = scope.spawn(move || run(user)))
    });
    assert_eq!(harness.commits(), 150);
}

#[test]
fn a_link_that_goes_silent_runs_out_says_so_and_is_made_again() {
    let (harness, clock) = (CliHarness::new(), ManualClock::default());
    let ana = App::with(
        &harness,
        "ana",
        Options { clock: Arc::new(clock.clone()), ..Options::default() },
    );
    let (proxy, (swallowed, silence)) = (harness.proxy(), std::sync::mpsc::channel());
    let sync = ana.device.connect(ana.http(proxy.port())).unwrap();
    ana.wait_until(|status| status.link == Link::Live);
    proxy.set(move |_, bytes| {
        _ = swallowed.send(bytes.starts_with(b"POST /v1/push"));
        Fate::Swallow
    });
    let write = ana.space.create("task", &json!({})).unwrap();
    assert!(silence.iter().any(|is_push| is_push));

    clock.advance(Duration::from_secs(60));
    let status = ana.wait_until(|status| status.link == Link::Offline);
    assert!(status.pending == 1 && status.last_error.is_some(), "{status:?}");
    proxy.heal();
    sync.retry_now();
    assert_eq!(write.wait().unwrap(), Outcome::Applied);
    ana.wait_until(|status| status.link == Link::Live);
}

#[test]
fn an_expired_token_pauses_and_a_new_one_resumes_without_a_restart() {
    let harness = CliHarness::new();
    let (ana, proxy) = (App::new(&harness, "ana"), harness.proxy());
    let token = Arc::new(Mutex::new(harness.token("ana", &["--space", "s", "--ttl", "1s"])));
    let write = ana.space.create("task", &json!({})).unwrap();
    std::thread::sleep(Duration::from_millis(2100));
    let source = token.clone();
    let tokens = move || std::future::ready(Ok(source.lock().unwrap().clone()));
    let url = format!("http://127.0.0.1:{}", proxy.port());
    let _sync = ana.device.connect(Http::new(&url, tokens).unwrap()).unwrap();

    let status = ana.wait_until(|status| status.link == Link::SignInNeeded);
    assert_eq!((status.pending, status.undelivered), (1, 0));
    assert!(status.last_error.unwrap().contains("expired"));
    *token.lock().unwrap() = ana.token.clone();
    assert_eq!(write.wait().unwrap(), Outcome::Applied);
}

#[test]
fn after_the_server_is_restored_a_device_converges_and_lists_what_only_it_had() {
    let mut harness = CliHarness::new();
    let (ana, ben, proxy) = (App::new(&harness, "ana"), App::new(&harness, "ben"), harness.proxy());
    let create = |app: &App, ids: std::ops::Range<u8>| {
        ids.for_each(|id| _ = app.space.create_as("task", id.to_string(), &json!({})).unwrap());
        let mut cuts = 2;
        proxy.set(move |way, _| {
            cuts -= i32::from(way == Way::Down);
            if way == Way::Down && cuts >= 0 { Fate::Cut } else { Fate::Forward }
        });
        app.sync(proxy.port());
    };
    create(&ana, 0..10);
    std::fs::create_dir(harness.directory.path().join("restored")).unwrap();
    harness.run(&["backup", "restored/server.db"]).ok();
    create(&ana, 10..20);
    harness.kill_server();
    let path = |name| harness.directory.path().join(name);
    std::fs::copy(path("sync-data/secret"), path("restored/secret")).unwrap();
    std::fs::remove_dir_all(path("sync-data")).unwrap();
    std::fs::rename(path("restored"), path("sync-data")).unwrap();
    harness.start_server();
    create(&ben, 20..36);
    create(&ana, 0..0);

    let ids = |app: &App| app.space.query::<String>("select id from task order by 1", ()).unwrap();
    assert_eq!((ids(&ana), ids(&ben).len()), (ids(&ben), 26));
    let lost = ana.device.undelivered(Default::default(), 100).unwrap();
    let lost = Vec::from_iter(lost.iter().map(|it| it.keys().next().unwrap().id.to_string()));
    assert_eq!(lost, Vec::from_iter((10..20).map(|id| id.to_string())));
}
