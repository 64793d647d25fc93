//! Export and import of a whole store as JSON Lines.
//!
//! An export preserves sequences, tags, positions and receipts, so devices continue to sync with
//! the new store without a reset. It ends with a hash of all preceding lines. An import validates
//! the whole export before it writes anything, commits each space atomically, and never overwrites
//! an existing space. Field index entries are not exported: the import recomputes them.

mod export;
mod import;
mod reader;

use std::io;

use serde::{Deserialize, Serialize};

use crate::codec::CodecError;
use crate::store::StoreError;
use crate::{
    DeviceId, MutationId, Order, Position, RecordId, RecordType, Sequence, SpaceId, Timestamp,
    UserId, Version,
};

const FORMAT: u32 = 2;

/// Why an export or an import failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The export could not be written, or could not be opened for reading.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A line could not be read or decoded, is out of order, or contains a hash that does not
    /// match.
    #[error("line {line} is not part of an export: {cause}")]
    Malformed {
        /// The line number, starting at 1.
        line: u64,
        /// Why the line is invalid.
        cause: String,
    },
    /// The export has this format version, which is newer than this release supports.
    #[error("the export has format {0}, and this release reads only up to {FORMAT}")]
    NewerFormat(u32),
    /// The export is truncated.
    #[error("the export is truncated")]
    Truncated,
    /// The store already contains this space with a different newest commit. An import never
    /// overwrites a space.
    #[error("the space {0:?} exists already, with other data than in the export")]
    SpaceExists(SpaceId),
}

impl From<CodecError> for TransferError {
    fn from(error: CodecError) -> Self {
        Self::Store(error.into())
    }
}

type Result<T> = std::result::Result<T, TransferError>;

/// One line of an export. Its serialized form must stay compatible with existing exports, as must
/// the Base64-encoded payloads in it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Export(u32),
    /// A setting's name and value. Added in format 2.
    Setting(String, String),
    Space(SpaceId, String),
    /// A stream's user, device, position, highest pruned position, highest pruned order and time of
    /// last push.
    Stream(UserId, DeviceId, Position, Position, Order, Timestamp),
    /// The id digests of a stream's pruned writes. Added in format 2.
    PrunedIds(UserId, DeviceId, String),
    Record(RecordType, RecordId, String),
    Commit(
        Sequence,
        Timestamp,
        RecordType,
        RecordId,
        UserId,
        Option<DeviceId>,
        Position,
        MutationId,
        String,
    ),
    Conflict(RecordType, RecordId, Version, String),
    /// The last line, with the BLAKE3 hash of all preceding lines.
    End(String),
}
