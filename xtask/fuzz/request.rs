//! Sends each input line as a push or pull body. The store must stay consistent and the responses parseable.
#![no_main]

use pollster::block_on;
use sync_core::*;
use sync_store_mem::MemoryStore;

fn caller(device: &DeviceId) -> Caller {
    Caller::unrestricted(StreamId { user: "ana".parse().unwrap(), device: device.clone() })
}

macro_rules! check {
    ($reply:expr) => {
        match block_on($reply) {
            Ok(reply) => assert_eq!(
                Some(&reply),
                serde_json::from_str(&serde_json::to_string(&reply).unwrap()).ok().as_ref()
            ),
            Err(error) => assert!(!matches!(error, EngineError::Store(_)), "{error}"),
        }
    };
}

libfuzzer_sys::fuzz_target!(|bodies: &[u8]| {
    let engine = Engine::new(MemoryStore::through_codec(), Environment::seeded(1));
    for body in bodies.split(|byte| *byte == b'\n') {
        if let Ok(push) = serde_json::from_slice::<Push>(body) {
            check!(engine.push(&caller(&push.device), &push));
        } else if let Ok(pull) = serde_json::from_slice::<Pull>(body) {
            check!(engine.pull(&caller(&pull.device), &pull));
            block_on(engine.build_indexes()).unwrap();
        }
    }
    for space in block_on(store::Store::spaces(engine.store())).unwrap() {
        assert_eq!(block_on(engine.verify(&space)).unwrap(), []);
    }
});
