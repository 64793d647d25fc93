//! Who may read and write what.

use serde_json::{Value, json};
use sync_device::Edit;

use crate::app::App;
use crate::harness::{CliHarness, page, pull, push, upsert};

const RULES: &str = r#"
[types.member]
read = { "$or" = [{ user = { "$claim" = "sub" } }, { "$allow" = { claim = "roles", contains = "admin" } }] }
write = true

[types.task]
write = { locked = { "$ne" = true } }
[[types.task.read."$or"]]
"$allow" = { claim = "roles", contains = "admin" }
[[types.task.read."$or"]]
project."$in"."$lookup" = { type = "member", field = "project", where = { user = { "$claim" = "sub" } } }
"#;

/// Ana is in the project `a`, and Ben in `b`. Each has a task of its name.
fn projects() -> (CliHarness, [App; 3]) {
    let harness = CliHarness::configured(RULES);
    let boss = App::claiming(&harness, "boss", json!({"roles": ["admin"]}));
    for (user, project) in [("ana", "a"), ("ben", "b")] {
        boss.space
            .create_as("member", project, &json!({"user": user, "project": project}))
            .unwrap();
        boss.space.create_as("task", project, &json!({"project": project})).unwrap();
    }
    boss.sync(harness.port());
    let [ana, ben] = ["ana", "ben"].map(|user| App::new(&harness, user));
    [&ana, &ben].iter().for_each(|app| app.sync(harness.port()));
    (harness, [boss, ana, ben])
}

#[test]
fn a_changed_membership_moves_records_between_devices_that_follow_live() {
    let (harness, apps) = projects();
    let _syncs = apps.each_ref().map(|app| app.device.connect(app.http(harness.port())).unwrap());
    let [boss, ana, ben] = &apps;
    ana.until_it_holds("task", &["a"]);
    boss.space.update("member", "a", Edit::new().set("user", "ben")).unwrap();
    ana.until_it_holds("task", &[]);
    ben.until_it_holds("task", &["a", "b"]);
}

#[test]
fn a_write_outside_the_rules_is_undelivered_as_forbidden() {
    let (harness, [_, ana, _]) = projects();
    ana.space.update("task", "b", Edit::new().set("project", "a")).unwrap();
    ana.space.update("task", "a", Edit::new().set("project", "b")).unwrap();
    ana.space.update("task", "a", Edit::new().set("locked", true)).unwrap();
    ana.space.delete("task", "b").unwrap();
    ana.space.create("undeclared", &json!({})).unwrap();
    ana.space.update("task", "a", Edit::new().set("done", true)).unwrap();
    ana.sync(harness.port());
    assert_eq!(ana.causes(), ["forbidden"; 5]);
    assert_eq!(ana.task("a"), Some(json!({"project": "a", "done": true})));
}

#[test]
fn a_write_whose_permission_was_lost_meanwhile_is_kept_and_the_record_goes_back() {
    let (harness, [boss, ana, _]) = projects();
    ana.space.update("task", "a", Edit::new().set("text", "written offline")).unwrap();
    boss.space.update("task", "a", Edit::new().set("done", true)).unwrap();
    boss.sync(harness.port());
    drop(ana);
    let ana = App {
        token: harness.token("ana", &["--space", "s", "--read-only"]),
        ..App::new(&harness, "ana")
    };
    ana.sync(harness.port());
    assert_eq!(ana.task("a"), Some(json!({"project": "a", "done": true})));
    let kept = ana.device.undelivered(Default::default(), 1).unwrap().remove(0);
    assert_eq!(json!(kept.mutations[0].change)["set"], json!({"text": "written offline"}));
    assert_eq!(ana.causes(), ["forbidden"]);
}

#[test]
fn a_record_leaves_when_it_is_deleted_in_one_group_with_its_membership() {
    for by_herself in [false, true] {
        let (harness, [boss, ana, _]) = projects();
        let writer = if by_herself { &ana } else { &boss };
        writer
            .space
            .transaction(|tx| tx.delete("member", "a").and(tx.delete("task", "a")).map(drop))
            .unwrap();
        [writer, &ana, &boss].iter().for_each(|app| app.sync(harness.port()));
        assert_eq!((ana.task("a"), boss.task("a"), writer.causes()), (None, None, vec![]));
    }
}

#[test]
fn each_write_of_a_push_is_judged_by_the_memberships_that_those_before_it_left() {
    let (harness, [_, ana, _]) = projects();
    let [member, task] = [json!({"user": "ana", "project": "new"}), json!({"project": "new"})];
    let failing = ana.space.transaction(|tx| {
        tx.create("member", &member)?;
        tx.update("task", "b", Edit::new().set("n", 1)).map(drop)
    });
    failing.unwrap();
    ana.space.upsert("task", "too early", &task).unwrap();
    let group = ana.space.transaction(|tx| {
        tx.create_as("member", "new", &member)
            .and(tx.create_as("task", "in the group", &task))
            .map(drop)
    });
    group.unwrap();
    ana.space.upsert("task", "in time", &task).unwrap();
    ana.space.delete("member", "new").unwrap();
    ana.space.upsert("task", "too late", &task).unwrap();
    ana.sync(harness.port());
    assert_eq!(ana.causes(), ["group_failed", "forbidden", "forbidden"]);
}

#[test]
fn a_missing_claim_matches_nothing_and_a_claim_is_never_an_operator() {
    let rules = [
        r#"{ team = { "$claim" = "team" } }"#,
        r#"{ team = { "$ne" = { "$claim" = "other" } } }"#,
        r#"{ "$not" = { team = { "$in" = { "$claim" = "others" } } } }"#,
        r#"{ "$not" = { "$allow" = { claim = "others", contains = 3 } } }"#,
    ];
    let types = rules
        .iter()
        .zip(0..)
        .map(|(rule, n)| format!("[types.t{n}]\nread = {rule}\nwrite = true\n"));
    let harness = CliHarness::configured(&String::from_iter(types));
    let token =
        |claims: Value| harness.token("ana", &["--space", "s", "--claims", &claims.to_string()]);
    let fitting = token(json!({"team": 1, "other": 2, "others": [2]}));
    harness.call(
        "push",
        &fitting,
        push("d", 1, (0..4).map(|n| upsert(&format!("t{n}"), "r", json!({"team": 1})))),
    );
    let odd = token(json!({"team": {"$ne": 0}, "other": null, "others": 2}));
    for (token, count) in [(fitting, 4), (token(json!({})), 0), (odd, 0)] {
        let (_, answer) = harness.call("pull", &token, pull(&Value::Null, 0));
        assert_eq!(page(&answer)["records"].as_array().unwrap().len(), count);
    }
}

#[test]
fn no_answer_and_no_log_holds_what_the_user_may_not_read() {
    const MARK: &str = "m4rk3d";
    let (harness, [boss, ana, ben]) = projects();
    let mut answers = Vec::new();
    let mut ask = |name: &str, body: Value| {
        answers.push(harness.call(name, &ana.token, body).1);
        answers.last().unwrap().clone()
    };
    let early = page(&ask("pull", pull(&Value::Null, 0)))["cursor"].clone();
    let bens = page(&harness.call("pull", &ben.token, pull(&Value::Null, 0)).1)["cursor"].clone();

    // In a record of Ben's, in its history and candidates, in one that left her, and in another space.
    let secret = |n: u8| json!({"project": "b", "text": format!("{MARK} {n}"), MARK: 1});
    boss.space.create_as("task", "left", &json!({"project": "a"})).unwrap();
    for (id, n) in [("b", 1), ("left", 2), (MARK, 3), ("deleted", 4)] {
        boss.space.upsert("task", id, &secret(n)).unwrap();
    }
    boss.space.delete("task", "deleted").unwrap();
    boss.sync(harness.port());
    harness.call("push", &ben.token, push("bens", 1, [upsert("task", "b", secret(5))]));
    let mut elsewhere = push("d", 1, [upsert("member", "x", json!({"user": "ana", "text": MARK}))]);
    elsewhere["space"] = "other".into();
    let planted = harness.call("push", &harness.token("ana", &["--space", "other"]), &elsewhere).1;
    assert_eq!(planted["result"]["answers"][0]["decided"][0]["status"], "applied");
    assert!(harness.call("pull", &ben.token, pull(&bens, 0)).1.to_string().contains(MARK));

    for wait in [0, 50] {
        for cursor in [&Value::Null, &early, &bens] {
            ask("pull", pull(cursor, wait));
        }
        for filter in [
            json!({"project": "b"}),
            json!({"text": {"$gt": ""}}),
            json!({"$id": "b"}),
            json!({"$not": {"$or": []}}),
        ] {
            let views = [
                json!({"view": {"type": "task", "where": filter}}),
                json!({"view": {"where": filter}}),
            ];
            ask("pull", json!({"space": "s", "device": "bens", "views": views, "wait_ms": wait}));
        }
        ask("pull", json!({"space": "other", "device": "d", "views": [{}], "wait_ms": wait}));
        ask("pull", json!({"space": "s", "user": "ben", "device": "bens", "views": [{}]}));
    }
    let mut devices = (0..).map(|n| if n == 0 { "bens".into() } else { format!("d{n}") });
    for id in ["b", "left", "deleted"] {
        for (op, more) in [
            ("upsert", json!({"set": {"project": "a", "text": "rival"}})),
            ("create", json!({"set": {"project": "b"}})),
            ("update", json!({"increment": {"text": 1}})),
            ("update", json!({"set": {"text": "rival"}})),
            ("resolve", json!({"set": {"text": "mine"}, "closes": ["1", "2"], "chosen": "2"})),
            ("delete", json!({})),
        ] {
            for (key, value) in
                [("on_conflict", json!("pull")), ("expected_version", json!(9)), ("base", json!(1))]
            {
                let mut change = more.clone();
                (change["op"], change["type"], change["id"]) =
                    (op.into(), "task".into(), id.into());
                let mut body = push(&devices.next().unwrap(), 1, [change]);
                body["writes"][0]["mutations"][0][key] = value;
                let answer = ask("push", body);
                let receipt = &answer["result"]["answers"][0]["decided"][0];
                assert!(id == "deleted" || receipt["refusal"]["reason"] == "forbidden", "{answer}");
            }
        }
    }
    ask(
        "push",
        push("group", 1, [upsert("task", "a", json!({"n": 1})), upsert("task", "b", json!({}))]),
    );
    ask("pull", pull(&early, 0));
    for text in answers.iter().map(Value::to_string).chain([harness.log()]) {
        assert!(!text.contains(MARK) && !text.contains(&ana.token), "{text}");
    }
}

#[test]
fn a_cursor_that_is_moved_back_does_not_open_what_was_written_before_access_was_given() {
    use base64::Engine;
    let base64 = base64::engine::general_purpose::URL_SAFE_NO_PAD;
    let (harness, [boss, ana, _]) = projects();
    let cursor = || {
        let (_, answer) = harness.call("pull", &ana.token, pull(&Value::Null, 0));
        base64.decode(page(&answer)["cursor"].as_str().unwrap()).unwrap()
    };
    let early = cursor();
    for text in ["before she joined", "since"] {
        boss.space.update("task", "b", Edit::new().set("text", text)).unwrap();
    }
    boss.space.create("member", &json!({"user": "ana", "project": "b"})).unwrap();
    boss.sync(harness.port());
    let late = cursor();
    // Wherever a cursor keeps its commit, one of these has the old commit and the new permissions.
    for (head, tail) in [(&late, &early), (&early, &late)] {
        for cut in 0..early.len().min(late.len()) {
            let mut body = pull(&base64.encode([&head[..cut], &tail[cut..]].concat()).into(), 0);
            body["max_records"] = 1.into();
            assert!(!harness.call("pull", &ana.token, body).1.to_string().contains("before she"));
        }
    }
}
