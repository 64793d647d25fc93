//! The encoding of stored payloads: a format byte, then a postcard body that ends in a checksum. A
//! large body is compressed with DEFLATE. The bytes are the same on every database.
//!
//! Decoding treats a payload as untrusted. It produces only this crate's types, in bounded memory.
//!
//! Postcard has no field names, so the structs of a released layout are frozen. Layout 2 appends
//! fields to those of layout 1: each struct takes the layout as its parameter `V2`, and wraps what was
//! appended in `Added`. Values are JSON text, so no struct is recursive and decoding cannot overflow
//! the stack.

mod commit;
mod head;
mod mutation;
mod record;

use miniz_oxide::inflate::TINFLStatus;
use serde::{Deserialize, Deserializer, Serialize};

use crate::store::{Head, PrunedIds};
use crate::{
    Change, ClosedConflict, CommitHeader, IdError, Mutation, RecordKey, Refusal, StoredCommit,
    StoredRecord, Value, ValueError, Version, digest,
};

/// The maximum size of a payload in bytes, after decompression.
pub const MAX_PAYLOAD_BYTES: usize = 16 << 20;

const PLAIN_V1: u8 = 1;
const DEFLATED_V1: u8 = 2;
const PLAIN: u8 = 3;
const DEFLATED: u8 = 4;
/// Smaller bodies are not compressed, because setting up the compressor costs more than it saves.
const DEFLATE_FROM_BYTES: usize = 2048;
const DEFLATE_LEVEL: u8 = 1;

/// Why a payload cannot be encoded or decoded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    /// A newer release wrote the payload.
    #[error("a stored payload has format {found}, and this release reads only up to {supported}")]
    NewerFormat {
        /// The payload's format byte.
        found: u8,
        /// The highest format that this release supports.
        supported: u8,
    },
    /// The payload is truncated.
    #[error("a stored payload is truncated")]
    Truncated,
    /// The payload exceeds [`MAX_PAYLOAD_BYTES`].
    #[error("a payload is larger than {MAX_PAYLOAD_BYTES} bytes")]
    TooLarge,
    /// The payload does not match its checksum.
    #[error("a stored payload does not match its checksum")]
    Checksum,
    /// The payload does not have the structure that its format requires.
    #[error("a stored payload is malformed")]
    Malformed,
    /// The payload contains an invalid value.
    #[error("a stored payload holds a bad value: {0}")]
    Value(#[from] ValueError),
    /// The payload contains an invalid identifier.
    #[error("a stored payload holds a bad identifier: {0}")]
    Id(#[from] IdError),
}

type Result<T> = std::result::Result<T, CodecError>;

/// Fields that layout 2 appended to a struct. In layout 1 they occupy no bytes, and decode as
/// `None`.
struct Added<T, const V2: bool>(Option<T>);

impl<T> Added<T, true> {
    fn new(fields: T) -> Self {
        Self(Some(fields))
    }
}

impl<T: Serialize, const V2: bool> Serialize for Added<T, V2> {
    fn serialize<S: serde::Serializer>(
        &self,
        serializer: S,
    ) -> std::result::Result<S::Ok, S::Error> {
        match &self.0 {
            Some(fields) => fields.serialize(serializer),
            None => serializer.serialize_unit(),
        }
    }
}

impl<'de, T: Deserialize<'de>, const V2: bool> Deserialize<'de> for Added<T, V2> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        V2.then(|| T::deserialize(deserializer)).transpose().map(Self)
    }
}

fn decode_value(json: Option<&str>) -> Result<Option<Value>> {
    Ok(json.map(Value::from_stored).transpose()?)
}

fn decode_all<T, U: TryFrom<T, Error = CodecError>>(stored: Vec<T>) -> Result<Vec<U>> {
    stored.into_iter().map(U::try_from).collect()
}

/// Evaluates `$decode` with `$body` bound to the payload's postcard body, and the constant `V2` set
/// to whether the payload uses layout 2.
macro_rules! decode_either_layout {
    ($payload:expr, |$body:ident| $decode:expr) => {{
        let $body = unseal($payload)?;
        if matches!($payload[0], PLAIN_V1 | DEFLATED_V1) {
            const V2: bool = false;
            $decode
        } else {
            const V2: bool = true;
            $decode
        }
    }};
}

/// Encodes `stored`, whose layout must be frozen, as a payload.
fn seal(stored: &impl Serialize) -> Result<Vec<u8>> {
    let mut buffer = Vec::with_capacity(256);
    buffer.push(PLAIN);
    let mut plain = postcard::to_extend(stored, buffer).map_err(|_| CodecError::Malformed)?;
    plain.extend(checksum(&plain[1..]));
    let body = &plain[1..];
    if body.len() > MAX_PAYLOAD_BYTES {
        return Err(CodecError::TooLarge);
    }
    if body.len() >= DEFLATE_FROM_BYTES {
        let deflated = miniz_oxide::deflate::compress_to_vec(body, DEFLATE_LEVEL);
        if deflated.len() < body.len() {
            return Ok([&[DEFLATED], &deflated[..]].concat());
        }
    }
    Ok(plain)
}

/// A payload's decompressed postcard body, including its checksum.
struct Unsealed<'a>(std::borrow::Cow<'a, [u8]>);

/// Checks the format byte of `payload`, and decompresses the body if necessary.
fn unseal(payload: &[u8]) -> Result<Unsealed<'_>> {
    match payload.split_first().ok_or(CodecError::Truncated)? {
        (_, body) if body.len() > MAX_PAYLOAD_BYTES => Err(CodecError::TooLarge),
        (&(PLAIN_V1 | PLAIN), body) => Ok(Unsealed(body.into())),
        (&(DEFLATED_V1 | DEFLATED), body) => {
            match miniz_oxide::inflate::decompress_to_vec_with_limit(body, MAX_PAYLOAD_BYTES) {
                Ok(inflated) => Ok(Unsealed(inflated.into())),
                Err(error) => Err(match error.status {
                    TINFLStatus::HasMoreOutput => CodecError::TooLarge,
                    TINFLStatus::FailedCannotMakeProgress => CodecError::Truncated,
                    _ => CodecError::Malformed,
                }),
            }
        }
        (0, _) => Err(CodecError::Malformed),
        (&found, _) => Err(CodecError::NewerFormat { found, supported: DEFLATED }),
    }
}

impl Unsealed<'_> {
    /// Decodes the struct that [`seal`] encoded, and verifies the checksum. `T` must not be a
    /// recursive type.
    fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        match postcard::take_from_bytes(&self.0) {
            Ok((stored, sum)) if sum == checksum(&self.0[..self.0.len() - sum.len()]) => Ok(stored),
            Ok((_, [_, _, _, _])) => Err(CodecError::Checksum),
            Ok((_, [_, _, _, _, ..])) => Err(CodecError::Malformed),
            Ok(_) | Err(postcard::Error::DeserializeUnexpectedEnd) => Err(CodecError::Truncated),
            Err(_) => Err(CodecError::Malformed),
        }
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_le_bytes()
}

/// Encodes a space's head.
pub fn encode_head(head: &Head) -> Result<Vec<u8>> {
    seal(&head::Head::from(head))
}

/// Decodes a payload from [`encode_head`].
pub fn decode_head(payload: &[u8]) -> Result<Head> {
    decode_either_layout!(payload, |body| Ok(body.read::<head::Head<V2>>()?.into()))
}

/// Encodes a record, without its key.
pub fn encode_record(record: &StoredRecord) -> Result<Vec<u8>> {
    seal(&record::Record::from(record))
}

/// Decodes a payload from [`encode_record`].
pub fn decode_record(key: RecordKey, payload: &[u8]) -> Result<StoredRecord> {
    decode_either_layout!(payload, |body| body.read::<record::Record<V2>>()?.restore(key))
}

/// Encodes a log entry, without its header.
pub fn encode_commit(entry: &StoredCommit) -> Result<Vec<u8>> {
    seal(&commit::Entry::from(entry))
}

/// Decodes a payload from [`encode_commit`].
pub fn decode_commit(header: CommitHeader, payload: &[u8]) -> Result<StoredCommit> {
    decode_either_layout!(payload, |body| body.read::<commit::Entry<V2>>()?.restore(header))
}

/// Encodes a closed conflict, without its key and version.
pub fn encode_closed(closed: &ClosedConflict) -> Result<Vec<u8>> {
    seal(&record::Closed::from(closed))
}

/// Decodes a payload from [`encode_closed`].
pub fn decode_closed(key: RecordKey, version: Version, payload: &[u8]) -> Result<ClosedConflict> {
    decode_either_layout!(payload, |body| body.read::<record::Closed<V2>>()?.restore(key, version))
}

/// Encodes a stream's pruned ids.
pub fn encode_pruned_ids(ids: &PrunedIds) -> Result<Vec<u8>> {
    seal(&ids.0)
}

/// Decodes a payload from [`encode_pruned_ids`].
pub fn decode_pruned_ids(payload: &[u8]) -> Result<PrunedIds> {
    unseal(payload)?.read().map(PrunedIds)
}

/// Encodes the mutations of a write, for storage on a device.
pub fn encode_mutations(mutations: &[Mutation]) -> Result<Vec<u8>> {
    seal(&mutations.iter().map(mutation::Mutation::from).collect::<Vec<_>>())
}

/// Decodes a payload from [`encode_mutations`].
pub fn decode_mutations(payload: &[u8]) -> Result<Vec<Mutation>> {
    decode_either_layout!(payload, |body| decode_all(body.read::<Vec<mutation::Mutation<V2>>>()?))
}

/// Encodes a rejection, for storage on a device.
pub fn encode_refusal(refusal: &Refusal) -> Result<Vec<u8>> {
    seal(&commit::Refusal::from(refusal))
}

/// Decodes a payload from [`encode_refusal`].
pub fn decode_refusal(payload: &[u8]) -> Result<Refusal> {
    unseal(payload)?.read::<commit::Refusal>()?.try_into()
}

/// Returns the digest by which a resend of `change` is recognised. Log entries store it, so it is
/// computed from the frozen layout.
pub(crate) fn content_digest(change: &Change) -> [u8; 16] {
    digest(&postcard::to_stdvec(&mutation::Change::from(change)).expect("plain data serialises"))
}

#[cfg(test)]
mod tests;
