use super::*;
use crate::{Kind, Value};

fn note(text: &str) -> Vec<Mutation> {
    let change = Change::new(Kind::Upsert, RecordKey::new("note", "n1").unwrap());
    vec![Mutation::new("m1".parse().unwrap(), change.set("text".parse().unwrap(), text))]
}

#[test]
fn small_payloads_are_plain_and_large_ones_deflated() {
    for (text, tag) in [("short".into(), PLAIN), ("long ".repeat(1000), DEFLATED)] {
        let payload = encode_mutations(&note(&text)).unwrap();
        assert_eq!(payload[0], tag);
        assert_eq!(decode_mutations(&payload).unwrap(), note(&text));
    }
}

#[test]
fn a_payload_that_is_cut_off_anywhere_is_refused() {
    for text in ["short".into(), "long ".repeat(1000)] {
        let payload = encode_mutations(&note(&text)).unwrap();
        for length in 0..payload.len() {
            let result = decode_mutations(&payload[..length]);
            assert!(matches!(result, Err(CodecError::Truncated)), "{length}: {result:?}");
        }
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let error = decode_mutations(&[5, 0]).unwrap_err().to_string();
    assert_eq!(error, "a stored payload has format 5, and this release reads only up to 4");
}

#[test]
fn a_payload_that_inflates_past_the_limit_is_refused() {
    let bomb = miniz_oxide::deflate::compress_to_vec(&vec![0; MAX_PAYLOAD_BYTES + 1], 1);
    let result = decode_mutations(&[&[DEFLATED], &bomb[..]].concat());
    assert!(matches!(result, Err(CodecError::TooLarge)));
}

#[test]
fn what_could_not_be_read_back_is_refused_when_written() {
    let result = encode_mutations(&note(&"x".repeat(MAX_PAYLOAD_BYTES)));
    assert!(matches!(result, Err(CodecError::TooLarge)));
}

#[test]
fn an_over_nested_value_is_refused() {
    let flat = "x".repeat(198);
    let mut payload = encode_mutations(&note(&flat)).unwrap();
    let json = Value::from(flat).as_json().as_bytes().to_vec();
    let at = payload.windows(200).position(|window| window == json).unwrap();
    payload[at..at + 100].fill(b'[');
    payload[at + 100..at + 200].fill(b']');
    let end = payload.len() - 4;
    let sum = checksum(&payload[1..end]);
    payload[end..].copy_from_slice(&sum);
    assert!(matches!(decode_mutations(&payload), Err(CodecError::Value(ValueError::TooDeep))));
}

#[test]
fn a_huge_stated_length_reserves_no_memory() {
    let payload = [&[PLAIN][..], &[0xff; 8], &[0x7f]].concat();
    assert!(matches!(decode_mutations(&payload), Err(CodecError::Truncated)));
}

#[test]
fn no_flipped_bit_goes_unnoticed() {
    let payload = encode_mutations(&note("some text")).unwrap();
    for bit in 0..payload.len() * 8 {
        let mut damaged = payload.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(decode_mutations(&damaged).is_err(), "bit {bit}");
    }
}
