//! Full-text search, and comparing text in any script.

use serde_json::{Value, json};
use sync_device::{Edit, Error, Options, Space};

use crate::harness::SyncHarness;

fn search_ids(space: &Space, text: &str) -> Vec<String> {
    let records = space.search::<Value>("task", text).unwrap();
    records.into_iter().map(|record| record.id.to_string()).collect()
}

#[test]
fn search_ignores_case_and_accents_and_finds_words_in_chinese_and_japanese() {
    let harness = SyncHarness::new();
    let ana = harness.open_with("ana", "ana", Options { step_records: 2, ..Options::default() });
    assert!(matches!(ana.space.search::<Value>("task", "a"), Err(Error::NoSearchIndex(_))));
    for (id, title) in [
        ("fr", "Crème brûlée for ÉMILE"),
        ("pl", "Łódź, Straße"),
        ("zh", "明天在北京开会"),
        ("ja", "東京でカメラを買う"),
        ("hi", "किताब पढ़ना"),
    ] {
        ana.space.create_as("task", id, &json!({"title": title, "other": "hidden"})).unwrap();
    }
    ana.space.index_full_text("task", ["title", "body"]).unwrap();
    for (text, expected) in [
        ("creme emi", &["fr"][..]),
        ("BRÛLÉE", &["fr"]),
        ("cre emile", &[]),
        ("lodz strasse", &["pl"]),
        ("北京", &["zh"]),
        ("京北", &[]),
        ("ｶﾒﾗ", &["ja"]),
        ("買う 東京", &["ja"]),
        ("ガメラ", &[]),
        ("किताब", &["hi"]),
        ("hidden", &[]),
    ] {
        assert_eq!(search_ids(&ana.space, text), expected, "{text}");
    }
}

#[test]
fn any_typed_text_is_harmless() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "milk or eggs, not tea"}));
    ana.space.index_full_text("task", ["title"]).unwrap();
    for text in
        ["milk OR eggs", "NOT tea", "\"milk", "milk* (eggs", "^tea -eggs +", "milk\0", "{milk}:"]
    {
        assert_eq!(search_ids(&ana.space, text), ["t"], "{text}");
    }
    let (mut random, characters) =
        (fastrand::Rng::with_seed(1), Vec::from_iter("\"'*():^-+{} \0\u{301}z＂京".chars()));
    let texts = (0..500).map(|length| {
        String::from_iter((0..length % 12).map(|_| random.choice(&characters).unwrap()))
    });
    for text in texts.chain(["z ".repeat(100_000), "京".repeat(100_000)]) {
        assert_eq!(search_ids(&ana.space, &text), [""; 0], "{text}");
    }
}

#[test]
fn search_follows_pending_writes_pulls_and_rejections_and_ranks_its_hits() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) =
        harness.create_pair(json!({"title": "Buy milk and many other things"}));
    ana.space.index_full_text("task", ["title"]).unwrap();
    ana.space.create_as("task", "best", &json!({"title": "Milk"})).unwrap();
    assert_eq!(search_ids(&ana.space, "milk"), ["best", "t"]);
    ana.space
        .update("task", "t", Edit::new().set("title", "Tea").expect_field("absent", 1))
        .unwrap();
    assert_eq!(search_ids(&ana.space, "milk"), ["best"]);
    ana.sync();
    assert_eq!((search_ids(&ana.space, "milk").len(), search_ids(&ana.space, "tea").len()), (2, 0));
    ben.sync();
    ben.space.delete("task", "best").unwrap();
    ben.sync();
    ana.sync();
    assert_eq!(search_ids(&ana.space, "milk"), ["t"]);
}

#[test]
fn search_can_be_joined_and_watched() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "Milk", "size": 2}));
    ana.space.index_full_text("task", ["title"]).unwrap();
    let sql = "select size from task_search s join task t on t._id = s._id where s.text match search_query(?) order by s.rank";
    let mut sizes = ana.space.watch::<u8>(sql, "MIL").unwrap();
    assert_eq!(sizes.try_changed().unwrap(), Some(vec![2]));
    ana.set("title", "Eggs");
    assert_eq!(sizes.try_changed().unwrap(), Some(vec![]));
}

#[test]
fn like_lower_upper_and_the_collation_understand_unicode() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    for name in ["Zofia", "Émile", "adam", "Łukasz"] {
        ana.space.create("person", &json!({"name": name})).unwrap();
    }
    let query = |sql| ana.space.query::<String>(sql, ()).unwrap();
    assert_eq!(
        query("select name from person order by name collate unicode"),
        ["adam", "Émile", "Łukasz", "Zofia"]
    );
    assert_eq!(
        query("select upper(name) || lower(name) from person where name like 'é_il%'"),
        ["ÉMILEémile"]
    );
}

#[test]
fn like_agrees_with_sqlites_own_on_ascii() {
    let harness = SyncHarness::new();
    let (ana, plain) = (
        harness.create_device("ana"),
        sync_device::rusqlite::Connection::open_in_memory().unwrap(),
    );
    let mut random = fastrand::Rng::with_seed(2);
    let sql = "select ?1 like ?2, ?1 like ?2 escape '!'";
    for _ in 0..3000 {
        let [text, pattern] = ["aAb%!", "aB%%_!"].map(|alphabet| {
            String::from_iter(
                (0..random.usize(..6))
                    .map(|_| char::from(*random.choice(alphabet.as_bytes()).unwrap())),
            )
        });
        let expected: (bool, bool) =
            plain.query_row(sql, [&text, &pattern], |row| row.try_into()).unwrap();
        assert_eq!(
            ana.space.query::<(bool, bool)>(sql, (&text, &pattern)).unwrap(),
            [expected],
            "{text} like {pattern}"
        );
    }
}

#[test]
fn search_finds_words_beside_symbols_invisible_characters_and_escapes() {
    let harness = SyncHarness::new();
    let ana = harness.create_device("ana");
    ana.space.index_full_text("task", ["title"]).unwrap();
    for (typed, title) in [
        ("love", json!("❤\u{fe0f}love")),
        ("acme case", json!("Acme™ case")),
        ("second", json!(["line\nsecond"])),
        ("wifi", json!("Wi\u{ad}fi")),
        ("葛城", json!("葛\u{e0100}城")),
    ] {
        ana.space.create_as("task", typed, &json!({"title": title})).unwrap();
        assert_eq!(search_ids(&ana.space, typed), [typed]);
    }
}

#[test]
fn a_search_watcher_runs_again_when_its_index_is_dropped_or_rebuilt() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "Milk", "notes": "Tea"}));
    ana.space.index_full_text("task", ["title"]).unwrap();
    let sql = "select _id from task_search where text match search_query('tea')";
    let watch =
        std::sync::Arc::new(std::sync::Mutex::new(ana.space.watch::<String>(sql, ()).unwrap()));
    assert_eq!(watch.lock().unwrap().try_changed().unwrap(), Some(vec![]));
    ana.space.index_full_text("task", [""; 0]).unwrap();
    assert!(watch.lock().unwrap().try_changed().is_err());

    // The watcher also runs after each step of the build, while the index is incomplete.
    let (polled, (sender, results)) = (watch.clone(), std::sync::mpsc::channel());
    let _listener = ana.device.on_change(move |_| {
        sender.send(polled.lock().unwrap().try_changed().ok().flatten()).unwrap();
    });
    ana.space.index_full_text("task", ["notes"]).unwrap();
    assert_eq!(results.try_iter().flatten().last(), Some(vec!["t".into()]));
}
