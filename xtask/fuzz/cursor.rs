//! Pulls with arbitrary text and with a corrupted real cursor. Each must return a page or a reset.
#![no_main]

use std::sync::LazyLock;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use pollster::block_on;
use sync_core::*;
use sync_store_mem::MemoryStore;

static ENGINE: LazyLock<Engine<MemoryStore>> = LazyLock::new(|| {
    let engine = Engine::new(MemoryStore::new(), Environment::seeded(1));
    let space = "s".parse().unwrap();
    for number in 0..12 {
        let key = RecordKey::new(["t", "u"][number % 2], (number % 5).to_string()).unwrap();
        let change = Change::new(Kind::Upsert, key).set("n".parse().unwrap(), number as u64);
        block_on(engine.write(&space, &"host".parse().unwrap(), vec![change])).unwrap();
    }
    block_on(engine.prune(&space, Sequence(4))).unwrap();
    engine.with_page_budget(PageBudget { records: 2, ..PageBudget::default() })
});

fn next(view: &View, cursor: Option<String>) -> Option<String> {
    let stream = StreamId { user: "ana".parse().unwrap(), device: "d".parse().unwrap() };
    let follow = Follow { view: view.clone(), cursor: cursor.map(Cursor) };
    let pull = Pull::new("s".parse().unwrap(), stream.device.clone(), vec![follow]);
    match block_on(ENGINE.pull(&Caller::unrestricted(stream), &pull)).unwrap().views.remove(0) {
        ViewReply::Page(page) => Some(page.cursor.0),
        ViewReply::ResetRequired(_) => None,
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for view in [View::all(), View::of("u")] {
        next(&view, Some(String::from_utf8_lossy(bytes).into()));
        let mut cursor = URL_SAFE_NO_PAD.decode(next(&view, None).unwrap()).unwrap();
        let kept = bytes.first().map_or(0, |it| usize::from(*it).min(cursor.len()));
        cursor.splice(
            kept..cursor.len().min(kept + bytes.len().saturating_sub(1)),
            bytes.iter().skip(1).copied(),
        );
        if let Some(cursor) = next(&view, Some(URL_SAFE_NO_PAD.encode(cursor))) {
            assert!(next(&view, Some(cursor)).is_some(), "the server refuses its own cursor");
        }
    }
});
