//! Records as the server stores them: fields, open conflicts, and the author of each change.

pub(crate) mod candidate;
pub(crate) mod index;
pub(crate) mod lineage;

use std::collections::BTreeMap;

use crate::{
    CandidateId, DeviceId, FieldName, Fields, MutationId, Position, RecordId, RecordKey, Sequence,
    StoredCandidate, StreamId, UserId, Version,
};

/// The origin of a mutation: its user, device, position and id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Author {
    /// The user, as authenticated by the host.
    pub user: UserId,
    /// The device, or `None` for the host's own writes.
    pub device: Option<DeviceId>,
    /// The mutation's position in the device's stream. Zero if there is no device.
    pub position: Position,
    /// The mutation's id.
    pub mutation: MutationId,
}

impl Author {
    /// Returns the mutation's stream, or `None` for the host's own writes.
    pub fn stream(&self) -> Option<StreamId> {
        self.device.clone().map(|device| StreamId { user: self.user.clone(), device })
    }

    pub(crate) fn weight(&self) -> usize {
        let device = self.device.as_ref().map_or(0, |device| device.as_str().len());
        self.user.as_str().len() + device + self.mutation.as_str().len() + OVERHEAD
    }
}

/// An upper bound on the bytes of lengths, tags and counters that encode one stored item.
const OVERHEAD: usize = 64;

/// The version and author of a field's last change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldVersion {
    /// The record's version after the change.
    pub version: Version,
    /// The sequence of the change's commit. Zero if the stored format did not record it.
    pub(crate) sequence: Sequence,
    /// The author of the change.
    pub author: Author,
    /// Whether the change was an increment. If so, a concurrent set to an equal value is a
    /// coincidence, not an agreement.
    pub(crate) is_increment: bool,
    /// The version of the last change by another writer that the value may depend on. The author's
    /// later writes must have seen that version too. Otherwise the author's own increment would
    /// hide the other writer's change from conflict detection.
    pub foreign: Version,
}

/// An author, together with the record version that the author had seen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Writer {
    pub author: Author,
    pub base: Version,
    /// The stream's writes from this position on are the device's own. Earlier ones may be a
    /// clone's.
    pub own_from: Position,
}

impl Writer {
    /// Returns whether `other` is an earlier write by this same device, and not by a clone of it.
    pub fn made(&self, other: &Author) -> bool {
        let me = &self.author;
        (self.own_from..me.position).contains(&other.position)
            && other.device == me.device
            && other.user == me.user
    }

    pub fn has_seen(&self, stamp: &FieldVersion) -> bool {
        stamp.version <= self.base || (self.made(&stamp.author) && stamp.foreign <= self.base)
    }
}

/// A record at one version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordState {
    /// The version. Zero if the record has never existed.
    pub version: Version,
    /// The fields, or `None` if the record is deleted or has never existed.
    pub fields: Option<Fields>,
    /// The candidates of all its open conflicts, oldest first.
    pub candidates: Vec<StoredCandidate>,
}

impl RecordState {
    /// Returns an upper bound on the state's size in bytes, stored or sent.
    pub fn weight(&self) -> usize {
        let fields = self.fields.as_ref().map_or(0, |fields| fields.as_json().len());
        fields + self.candidates.iter().map(StoredCandidate::weight).sum::<usize>() + OVERHEAD
    }
}

/// The authorship of a record's fields. Merging needs it, and it is not sent to devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Provenance {
    /// The create that began this incarnation of the record, or the delete that ended it.
    pub origin: FieldVersion,
    /// The fields that were set or unset since the origin.
    pub changed: BTreeMap<FieldName, FieldVersion>,
    /// One stamp that replaces those of absent fields, which were dropped to bound the record's
    /// size.
    pub forgotten: Option<FieldVersion>,
    pub last_candidate: CandidateId,
    /// A digest of the fields that this incarnation was created with. It is set at the first edit.
    pub created_digest: Option<[u8; 8]>,
    /// The handle under which the record was created, if the server assigned its id.
    pub handle: Option<RecordId>,
    /// The latest creates that were no-ops, oldest first.
    pub agreements: Vec<Agreement>,
}

/// A create whose fields equalled the record's at `version`. Its device has therefore seen that
/// version, although the writes that it queued behind the create have no base.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Agreement {
    pub author: Author,
    pub version: Version,
}

impl Provenance {
    /// Iterates over the stamps of the changed fields, the origin and the forgotten fields.
    pub fn iter_stamps(&self) -> impl Iterator<Item = &FieldVersion> {
        self.changed.values().chain([&self.origin]).chain(&self.forgotten)
    }

    /// The highest version that an earlier create by `writer` agreed with, or zero.
    pub fn get_agreed_version(&self, writer: &Writer) -> Version {
        let own = self.agreements.iter().filter(|agreement| writer.made(&agreement.author));
        own.map(|agreement| agreement.version).max().unwrap_or_default()
    }

    pub fn stamp(&self, field: &str, present: bool) -> Option<&FieldVersion> {
        let unchanged = if present { Some(&self.origin) } else { self.forgotten.as_ref() };
        self.changed.get(field).or(unchanged)
    }
}

/// A live record or a tombstone, as a store keeps it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRecord {
    /// The record's key.
    pub key: RecordKey,
    /// The record's version, fields and open candidates.
    pub state: RecordState,
    pub(crate) provenance: Provenance,
}

impl StoredRecord {
    /// Returns the last change of `field`, or `None` if it was never set or the record is deleted.
    pub fn stamp(&self, field: &str) -> Option<&FieldVersion> {
        self.provenance.stamp(field, self.state.fields.as_ref()?.members().get(field).is_some())
    }

    /// Returns a lower bound on the record's version at the commit `sequence`, without reading the
    /// log.
    ///
    /// A change with no recorded sequence was committed no later than `unsequenced_through`.
    pub(crate) fn estimate_version_at(
        &self,
        sequence: Sequence,
        unsequenced_through: Sequence,
    ) -> Version {
        let stamps = self.provenance.iter_stamps().map(|stamp| (stamp.version, stamp.sequence));
        let candidates = self.state.candidates.iter().map(|candidate| candidate.opened_at);
        let is_included = |committed: Sequence| match committed {
            Sequence::ZERO => unsequenced_through <= sequence,
            _ => committed <= sequence,
        };
        let included = stamps.chain(candidates).filter(|(_, committed)| is_included(*committed));
        included.map(|(version, _)| version).max().unwrap_or_default()
    }

    /// Returns the handle and the stream of the record's create, if the server assigned its id.
    pub(crate) fn get_handle_origin(&self) -> Option<HandleOrigin> {
        let Provenance { handle, origin, .. } = &self.provenance;
        Some(HandleOrigin { handle: handle.clone()?, stream: origin.author.stream()? })
    }

    /// An upper bound on its stored size in bytes.
    pub fn weight(&self) -> usize {
        let Provenance { changed, handle, agreements, .. } = &self.provenance;
        let names: usize = changed.keys().map(|field| field.as_str().len()).sum();
        let stamp_authors = self.provenance.iter_stamps().map(|stamp| &stamp.author);
        let authors = stamp_authors.chain(agreements.iter().map(|agreement| &agreement.author));
        let handle_bytes = handle.as_ref().map_or(0, |handle| handle.as_str().len());
        self.state.weight() + names + handle_bytes + authors.map(Author::weight).sum::<usize>()
    }
}

/// The stream that created a record with a server-assigned id, and the handle that it used.
#[derive(Clone, Debug)]
pub(crate) struct HandleOrigin {
    pub handle: RecordId,
    pub stream: StreamId,
}

/// Candidates that a resolve or a delete closed. They are stored until the commit that deletes
/// their record is pruned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClosedConflict {
    /// The record.
    pub key: RecordKey,
    /// The record's version after the candidates were closed.
    pub version: Version,
    /// The author of the mutation that closed them.
    pub closed_by: Author,
    /// The candidate that was chosen, if one was.
    pub chosen: Option<CandidateId>,
    /// The candidates, including their held-back operations.
    pub candidates: Vec<StoredCandidate>,
}

impl ClosedConflict {
    /// An upper bound on its stored size in bytes.
    pub fn weight(&self) -> usize {
        self.closed_by.weight() + self.candidates.iter().map(StoredCandidate::weight).sum::<usize>()
    }
}
