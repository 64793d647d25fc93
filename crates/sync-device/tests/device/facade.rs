//! The JSON facade, as a binding uses it. Every message is also validated against the schema.

use std::sync::LazyLock;

use serde_json::{Value, json};
use sync_device::Facade;

use crate::harness::{SyncHarness, TestDevice};

static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    let mut schema = Facade::generate_schema().to_value();
    schema.as_object_mut().unwrap().remove("required");
    schema
});

struct Binding(Facade);

impl Binding {
    fn new(device: &TestDevice) -> Self {
        Self(Facade::new(device.device.clone()))
    }

    fn execute(&mut self, command: Value) -> Value {
        let response: Value = serde_json::from_str(&self.0.execute(&command.to_string())).unwrap();
        jsonschema::validate(&SCHEMA, &json!({"command": command, "response": response})).unwrap();
        response
    }

    fn expect_done(&mut self, command: Value) {
        assert_eq!(self.execute(command), json!({"done": {}}));
    }

    fn get_error_code(&mut self, command: Value) -> Value {
        self.execute(command)["error"]["code"].take()
    }

    fn read(&mut self, read: Value) -> Value {
        self.execute(json!({"read": read}))
    }

    fn get_task(&mut self) -> Value {
        self.read(json!({"get_record": {"space": "s", "type": "task", "id": "t"}}))["record"].take()
    }

    fn queue_change(&mut self, change: Value) -> Value {
        let command = json!({"queue_writes": {"space": "s", "writes": [{"change": change}]}});
        self.execute(command)["writes"][0]["write_id"].take()
    }

    fn get_outcome(&mut self, write_id: &Value) -> Value {
        self.read(json!({"get_outcome": {"write_id": write_id}}))["outcome"].take()
    }

    fn take_events(&mut self) -> Vec<Value> {
        let parse_event = |text: String| {
            let event: Value = serde_json::from_str(&text).unwrap();
            jsonschema::validate(&SCHEMA, &json!({"event": event})).unwrap();
            event
        };
        self.0.take_events().into_iter().map(parse_event).collect()
    }

    fn take_watch_ids(&mut self) -> Vec<u64> {
        self.take_events().iter().map(|event| event["watch_id"].as_u64().unwrap()).collect()
    }
}

fn create_update(fields: Value) -> Value {
    json!({"op": "update", "type": "task", "id": "t", "set": fields})
}

#[test]
fn the_committed_schema_is_the_generated_one() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/facade.schema.json");
    let generated = format!("{:#}\n", Facade::generate_schema().to_value());
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(path, &generated).unwrap();
    }
    let committed: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    assert!(
        committed == Facade::generate_schema().to_value(),
        "{path} is out of date; run the tests with INSTA_UPDATE=always"
    );
}

#[test]
fn values_reach_another_device_exactly() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = (harness.create_device("ana"), harness.open("ben", "ben"));
    let (mut writer, mut reader) = (Binding::new(&ana), Binding::new(&ben));
    reader.expect_done(
        json!({"subscribe_view": {"space": "s", "name": "tasks", "view": {"type": "task"}}}),
    );
    let fields = json!({"large": u64::MAX, "__proto__": {"a": [1.5]}, "nothing": null});
    let write_id =
        writer.queue_change(json!({"op": "create", "type": "task", "id": "t", "set": fields}));
    assert_eq!(writer.get_outcome(&write_id), json!({"state": "pending"}));
    assert_eq!(writer.get_task()["pending"], true);
    ana.sync();
    ben.sync();
    assert_eq!(writer.get_outcome(&write_id), json!({"state": "applied"}));
    assert_eq!(reader.get_task()["fields"], fields);
    let status = reader.read(json!({"get_status": {}}));
    assert_eq!(status["status"]["views"][0]["is_ready"], true);

    reader.expect_done(json!({"unsubscribe_view": {"space": "s", "name": "tasks"}}));
    let records = reader.read(json!({"list_records": {"space": "s", "view": {}}}));
    assert_eq!(records, json!({"records": []}));
}

#[test]
fn a_form_conflicts_with_an_edit_that_arrived_after_its_snapshot() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "old", "notes": "old"}));
    let mut binding = Binding::new(&ana);
    let record = binding.get_task();
    ben.set("title", "ben's");
    ben.set("notes", "ben's");
    ben.sync();
    ana.sync();
    let mut save_title = |previous_title: &str, title: &str, previous_write_id: &Value| {
        let command = json!({"save_record": {
            "snapshot": record["snapshot"],
            "previous_fields": {"title": previous_title, "notes": "old"},
            "fields": {"title": title, "notes": "old"},
            "previous_write_id": previous_write_id,
        }});
        binding.execute(command)["writes"].take()
    };
    assert_eq!(save_title("old", "old", &Value::Null), json!([]));
    let write_id = save_title("old", "an", &Value::Null)[0]["write_id"].take();
    assert_eq!(save_title("an", "ana's", &write_id)[0]["write_id"], write_id);
    ana.sync();
    assert_eq!(binding.get_outcome(&write_id)["state"], "contested");
    assert_eq!(harness.task("t").unwrap(), json!({"title": "ben's", "notes": "ben's"}));

    let conflict = binding.read(json!({"list_conflicts": {"space": "s"}}))["conflicts"][0].take();
    assert_eq!(binding.get_task()["conflicts"], json!([conflict]));
    let choice = json!({"candidate": conflict["candidates"][1]["id"]});
    binding
        .execute(json!({"resolve_conflict": {"snapshot": conflict["snapshot"], "choice": choice}}));
    ana.sync();
    assert_eq!(harness.task("t").unwrap(), json!({"title": "ana's", "notes": "ben's"}));
    assert_eq!(binding.get_task()["conflicts"], json!([]));
}

#[test]
fn a_transaction_queues_nothing_if_a_record_that_it_read_has_changed() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"a": 1, "balance": 10}));
    let mut binding = Binding::new(&ana);
    let create_transaction = |expected_balance: i64| {
        json!({"queue_transaction": {
            "space": "s",
            "expected_records": [
                {"type": "task", "id": "t", "fields": {"balance": expected_balance, "a": 1}},
                {"type": "task", "id": "receipt", "fields": null},
            ],
            "writes": [
                {"change": create_update(json!({"balance": expected_balance - 1}))},
                {"change": {"op": "create", "type": "task", "id": "receipt"}},
            ],
        }})
    };
    assert_eq!(binding.get_error_code(create_transaction(11)), "stale_read");
    assert_eq!(ana.pending(), 0);
    assert_eq!(binding.execute(create_transaction(10))["writes"][0]["id"], "t");
    assert_eq!(binding.get_error_code(create_transaction(9)), "stale_read");
    assert_eq!(ana.pending(), 1);
    ana.sync();
    assert_eq!(harness.task("t").unwrap()["balance"], 9);
    assert_eq!(harness.task("receipt").unwrap(), json!({}));
}

#[test]
fn a_watch_has_one_event_for_each_change_of_its_result() {
    let harness = SyncHarness::new();
    let (mut ana, _) = harness.create_pair(json!({"title": "old", "notes": "old"}));
    let mut binding = Binding::new(&ana);
    let reads = [
        json!({"execute_query": {"sql": "select title from task where _id = ?", "parameters": ["t"]}}),
        json!({"get_record": {"space": "s", "type": "task", "id": "t"}}),
        json!({"get_status": {}}),
        json!({"list_conflicts": {"space": "s"}}),
    ];
    for (watch_id, read) in reads.iter().enumerate() {
        binding.expect_done(json!({"watch": {"watch_id": watch_id, "read": read}}));
    }
    assert_eq!(binding.take_watch_ids(), [0, 1, 2, 3]);
    assert_eq!(binding.take_watch_ids(), [0; 0]);
    ana.set("notes", "new");
    assert_eq!(binding.take_watch_ids(), [1, 2]);
    ana.set("title", "first");
    ana.set("title", "second");
    let table = json!({"table": {"columns": ["title"], "rows": [["second"]]}});
    assert_eq!(binding.take_events()[0], json!({"watch_id": 0, "response": table}));
    binding.expect_done(json!({"unwatch": {"watch_id": 2}}));
    ana.sync();
    let events = binding.take_events();
    assert_eq!((events.len(), &events[0]["response"]["record"]["pending"]), (1, &json!(false)));
}

#[test]
fn an_undelivered_write_is_listed_with_its_cause_and_can_be_requeued_or_dismissed() {
    let harness = SyncHarness::new();
    let (mut ana, mut ben) = harness.create_pair(json!({"title": "old", "notes": "kept"}));
    let mut binding = Binding::new(&ana);
    let write_ids = ["first", "second"]
        .map(|title| binding.queue_change(create_update(json!({"title": title}))));
    ben.space.delete("task", "t").unwrap();
    ben.sync();
    ana.sync();
    let is_deleted = binding.read(json!({"is_deleted": {"space": "s", "type": "task", "id": "t"}}));
    assert_eq!(is_deleted, json!({"is_deleted": true}));
    let read = json!({"list_undelivered_writes": {"after": write_ids[0], "limit": 10}});
    let write = binding.read(read)["undelivered_writes"][0].take();
    assert_eq!(write["cause"]["code"], "record_deleted");
    assert_eq!(write["changes"], json!([create_update(json!({"title": "second"}))]));
    assert_eq!(write["saved_records"][0]["fields"], json!({"title": "second", "notes": "kept"}));

    binding.expect_done(json!({"dismiss_write": {"write_id": write_ids[0]}}));
    assert!(
        binding.execute(json!({"requeue_write": {"write_id": write_ids[1]}}))["write_id"].is_u64()
    );
    ana.sync();
    assert_eq!(binding.get_outcome(&write_ids[0])["state"], "dismissed");
    assert_eq!(harness.task("t").unwrap(), json!({"title": "second", "notes": "kept"}));
}

#[test]
fn a_guest_can_search_assert_sign_up_and_erase() {
    let harness = SyncHarness::new();
    let guest = harness.open("guest", "guest");
    let mut binding = Binding::new(&guest);
    let search = json!({"search_records": {"space": "s", "type": "task", "text": "cafe"}});
    assert_eq!(binding.get_error_code(json!({"read": search})), "no_search_index");
    for name in ["declare_fields", "create_index", "create_full_text_index"] {
        binding.expect_done(json!({name: {"space": "s", "type": "task", "fields": ["title"]}}));
    }
    let id = binding.execute(json!({"generate_id": {"space": "s"}}))["id"].take();
    binding.execute(json!({"queue_assertion": {
        "space": "s", "type": "task", "id": id, "kind": "title", "fields": {"title": "Café"},
    }}));
    assert_eq!(binding.read(search)["records"][0]["id"], id);
    binding.expect_done(json!({"set_settings": {"theme": "dark"}}));
    assert_eq!(binding.read(json!({"get_setting": {"name": "theme"}})), json!({"setting": "dark"}));

    binding.expect_done(json!({"link_account": {"user": "ana", "renamed_spaces": {"s": "home"}}}));
    assert_eq!(binding.0.get_device().user().as_str(), "ana");
    let list = json!({"list_records": {"space": "home", "view": {}}});
    assert_eq!(binding.get_error_code(json!({"erase_all": {}})), "unsent_writes");
    assert_eq!(binding.read(list.clone())["records"][0]["id"], id);
    binding.expect_done(json!({"erase_space": {"space": "home", "discard_unsent_writes": true}}));
    assert_eq!(binding.read(list), json!({"records": []}));
}

#[test]
fn an_invalid_command_names_its_cause_and_queues_nothing() {
    let harness = SyncHarness::new();
    let (ana, _) = harness.create_pair(json!({"title": "old"}));
    let mut binding = Binding::new(&ana);
    let create_query = |sql: &str| json!({"read": {"execute_query": {"space": "s", "sql": sql}}});
    let update = json!({"change": create_update(json!({"title": "new"}))});
    let duplicate = json!({"change": {"op": "create", "type": "task", "id": "t"}});
    let cases = [
        (json!("queue"), "invalid_command", "unknown variant `queue`"),
        (json!({"erase_all": {"discard": true}}), "invalid_command", "unknown field `discard`"),
        (create_query("delete from task"), "invalid_query", "SELECT"),
        (create_query("select 1e999 as huge"), "invalid_query", "\"huge\" is inf"),
        (json!({"dismiss_write": {"write_id": 99}}), "invalid_argument", "99"),
        (json!({"dismiss_write": {"write_id": u64::MAX}}), "invalid_argument", "no undelivered"),
        (
            json!({"resolve_conflict": {"snapshot": "x", "choice": "unset"}}),
            "invalid_argument",
            "snapshot",
        ),
        (
            json!({"queue_writes": {"space": "s", "writes": [update, duplicate]}}),
            "already_exists",
            "exists already",
        ),
    ];
    for (command, expected_code, expected_text) in cases {
        let response: Value =
            serde_json::from_str(&binding.0.execute(&command.to_string())).unwrap();
        assert_eq!(response["error"]["code"], expected_code, "{response}");
        assert!(
            response["error"]["message"].as_str().unwrap().contains(expected_text),
            "{response}"
        );
    }
    assert_eq!(ana.pending(), 0);
}
