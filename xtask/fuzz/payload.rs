//! Decodes arbitrary bytes as a stored payload. Whatever decodes must survive another round trip.
#![no_main]

use sync_core::codec::*;
use sync_core::{Author, CommitHeader, Fields, RecordKey, Version};

macro_rules! round_trip {
    ($payload:expr, $decode:expr, $encode:expr) => {
        if let Ok(decoded) = $decode($payload) {
            assert_eq!($decode(&$encode(&decoded).unwrap()).unwrap(), decoded);
        }
    };
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = RecordKey::new("t", "x").unwrap();
    let (user, mutation) = ("ana".parse().unwrap(), "m".parse().unwrap());
    let author = Author { user, device: None, position: Default::default(), mutation };
    let (sequence, time) = Default::default();
    let header = CommitHeader { sequence, time, key: key.clone(), author };
    // Random input would never pass the checksum.
    let checksum = crc32fast::hash(bytes).to_le_bytes();
    let [format_1, format_2] = [1, 3].map(|tag| [&[tag], bytes, &checksum].concat());
    for payload in [bytes, &format_1, &format_2] {
        round_trip!(payload, decode_pruned_ids, encode_pruned_ids);
        round_trip!(payload, decode_head, encode_head);
        round_trip!(payload, decode_mutations, encode_mutations);
        round_trip!(payload, decode_refusal, encode_refusal);
        round_trip!(payload, |it: &[u8]| decode_record(key.clone(), it), encode_record);
        round_trip!(payload, |it: &[u8]| decode_commit(header.clone(), it), encode_commit);
        round_trip!(payload, |it: &[u8]| decode_closed(key.clone(), Version(1), it), encode_closed);
        if let Ok(record) = decode_record(key.clone(), payload) {
            record.state.fields.as_ref().map(Fields::to_map);
        }
    }
});
