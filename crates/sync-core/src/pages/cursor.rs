//! The contents and encoding of a cursor.
//!
//! The server keeps no state between pages, so any process can serve any page. The cursor carries
//! that state instead. A MAC binds its commit to the view, the caller and the caller's permissions,
//! so that a device cannot forge a cursor to read history from before it had access.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::record::lineage::RunEnd;
use crate::store::Head;
use crate::{
    Cursor, Epoch, Mark, Position, RecordId, RecordKey, RecordType, ResetReason, Scope, Sequence,
    SpaceId, StreamId, Tag, Value, View, digest,
};

const FORMAT: u8 = 2;
/// An upper bound on the encoded size of a cursor, with the longest possible key.
const MAX_CURSOR_BYTES: usize = 2560;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CursorState {
    /// A digest of the space's id.
    pub space: [u8; 8],
    /// The MAC in the received cursor. See [`Binding`].
    pub seal: [u8; 16],
    pub epoch: Epoch,
    /// The last commit read or, during a bootstrap, the commit at which it started.
    pub mark: Mark,
    /// The caller's stream position at `mark`.
    pub position: Position,
    /// During a bootstrap, the last key read.
    pub after: Option<RecordKey>,
}

#[derive(Serialize, Deserialize)]
struct Encoded {
    format: u8,
    space: [u8; 8],
    seal: [u8; 16],
    epoch: u64,
    sequence: u64,
    tag: [u8; 8],
    position: u64,
    after: Option<(RecordType, RecordId)>,
    /// The space's recent runs when the cursor was issued. After a restore they show how much of the
    /// device's history survived, so their MAC does not depend on the view or the rules.
    runs: Vec<RunEnd>,
    runs_mac: [u8; 8],
}

impl Encoded {
    fn decode(Cursor(text): &Cursor) -> Option<Self> {
        if text.len() > MAX_CURSOR_BYTES {
            return None;
        }
        let encoded: Self = postcard::from_bytes(&URL_SAFE_NO_PAD.decode(text).ok()?).ok()?;
        (encoded.format == FORMAT).then_some(encoded)
    }
}

fn compute_runs_mac(runs: &[RunEnd], stream: &StreamId, head: &Head) -> [u8; 8] {
    let message = (head.secret, &stream.user, &stream.device, runs);
    digest(&postcard::to_stdvec(&message).expect("plain data serialises"))
}

/// Returns the runs in `cursor`, or an empty list unless the server issued it to `stream`.
pub(super) fn read_runs(cursor: &Cursor, stream: &StreamId, head: &Head) -> Vec<RunEnd> {
    let is_authentic =
        |encoded: &Encoded| encoded.runs_mac == compute_runs_mac(&encoded.runs, stream, head);
    Encoded::decode(cursor).filter(is_authentic).map(|encoded| encoded.runs).unwrap_or_default()
}

/// The key of a cursor's MAC: a digest of the view, the read scope, the stream and the schema
/// version, which determine what the view's pages contain.
pub(super) struct Binding([u8; 32]);

impl Binding {
    /// The digest includes the space's secret. Otherwise a user who has just been granted access
    /// could forge an earlier cursor, and read old values and deleted records.
    pub fn new(view: &View, read: &Scope, stream: &StreamId, schema: u32, head: &Head) -> Self {
        let secret = head.secret.to_le_bytes();
        let bound = Value::plain(&(view, read, &stream.user, &stream.device, schema, secret));
        Self(digest(bound.as_json().as_bytes()))
    }

    fn seal(&self, mark: Mark) -> [u8; 16] {
        digest(&[&self.0[..], &mark.sequence.0.to_le_bytes(), &mark.tag.0.to_le_bytes()].concat())
    }
}

impl CursorState {
    /// Returns the initial state of a bootstrap that starts at `head`.
    pub fn start(space: &SpaceId, position: Position, head: &Head) -> Self {
        let space = digest(space.as_str().as_bytes());
        Self { space, seal: [0; 16], epoch: head.epoch, mark: head.mark, position, after: None }
    }

    pub fn outdated_by(&self, start: &Self, binding: &Binding, head: &Head) -> Option<ResetReason> {
        if (self.space, self.seal) != (start.space, binding.seal(self.mark)) {
            Some(ResetReason::ViewChanged)
        } else if self.epoch != start.epoch {
            Some(ResetReason::EpochChanged)
        } else if self.mark.sequence < head.horizon.sequence {
            Some(ResetReason::HistoryPruned)
        } else {
            None
        }
    }

    pub fn to_cursor(&self, binding: &Binding, stream: &StreamId, head: &Head) -> Cursor {
        let runs = &head.lineage.recent_runs;
        let encoded = Encoded {
            format: FORMAT,
            space: self.space,
            seal: binding.seal(self.mark),
            epoch: self.epoch.0,
            sequence: self.mark.sequence.0,
            tag: self.mark.tag.0.to_le_bytes(),
            position: self.position.0,
            after: self.after.clone().map(|key| (key.record_type, key.id)),
            runs: runs.clone(),
            runs_mac: compute_runs_mac(runs, stream, head),
        };
        Cursor(
            URL_SAFE_NO_PAD.encode(postcard::to_stdvec(&encoded).expect("plain data serialises")),
        )
    }

    /// Returns `None` if `cursor` is corrupt or has another format. The view then bootstraps again;
    /// an error would make the device retry the same cursor forever.
    pub fn from_cursor(cursor: &Cursor) -> Option<Self> {
        let Encoded { space, seal, epoch, sequence, tag, position, after, .. } =
            Encoded::decode(cursor)?;
        Some(Self {
            space,
            seal,
            epoch: Epoch(epoch),
            mark: Mark { sequence: Sequence(sequence), tag: Tag(u64::from_le_bytes(tag)) },
            position: Position(position),
            after: after.map(|(record_type, id)| RecordKey { record_type, id }),
        })
    }
}
