//! The replica's state for one record, and how pages update it.
//!
//! Pages of different views can arrive in any order. Each record therefore keeps the highest
//! version and the highest deleted version seen, even after its content is dropped, so that an
//! older page cannot restore outdated content or undo a delete. Content is kept only while at least
//! one view contains the record.

use sync_core::{Conflict, Fields, Position, Version};

/// A record as the server sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    /// The record's version, or zero if it is from a history that the server has lost.
    pub version: Version,
    /// Its fields.
    pub fields: Fields,
    /// Its open conflicts.
    pub conflicts: Vec<Conflict>,
}

/// A record's membership in a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ViewMembership {
    /// The view's [number](crate::ViewState::number).
    pub view: u64,
    /// The view's generation when it delivered the record. A hold from an earlier generation is
    /// stale.
    pub generation: u64,
}

/// The replica's state for one record. The default value represents an unknown record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaRecord {
    /// The record's content, while at least one view contains it.
    pub content: Option<Content>,
    /// The highest version that any page has reported.
    pub highest: Version,
    /// The highest version at which a page has reported the record as deleted.
    pub deleted: Version,
    /// The content, or its absence, includes this device's writes up to this position.
    pub includes: Position,
    /// The views that contain the record.
    pub holds: Vec<ViewMembership>,
}

impl ReplicaRecord {
    /// Returns the base version for a new write: the content's version, or else that of the last
    /// known delete.
    pub fn base(&self) -> Version {
        self.content.as_ref().map_or(self.deleted, |content| content.version)
    }

    /// Whether the latest known version of the record is a delete.
    pub fn is_deleted(&self) -> bool {
        self.deleted >= self.highest.max(Version(1))
    }

    pub(crate) fn is_superseded_by(&self, content: &Content) -> bool {
        // Accept an equal version too: a removal from another view may have reported it first,
        // without content.
        content.version >= self.highest && content.version > self.deleted
    }

    pub(crate) fn inside(&mut self, hold: ViewMembership, content: Content, position: Position) {
        self.holds.retain(|held| held.view != hold.view);
        self.holds.push(hold);
        if self.is_superseded_by(&content) {
            self.highest = content.version;
            self.content = Some(content);
            self.includes = self.includes.max(position);
        }
    }

    pub(crate) fn removed(&mut self, view: u64, version: Version, position: Position) {
        self.highest = self.highest.max(version);
        self.release(|hold| hold.view == view);
        if self.content.is_none() {
            self.includes = self.includes.max(position);
        }
    }

    pub(crate) fn deleted(&mut self, view: u64, version: Version, position: Position) {
        self.deleted = self.deleted.max(version);
        // A delete below the highest version may be of an earlier incarnation of the id, and other
        // views may contain the recreated record.
        if version >= self.highest {
            self.holds.clear();
        }
        self.content.take_if(|content| content.version < version);
        self.removed(view, version, position);
    }

    pub(crate) fn release(&mut self, ends: impl Fn(&ViewMembership) -> bool) {
        self.holds.retain(|hold| !ends(hold));
        if self.holds.is_empty() {
            self.content = None;
        }
    }

    /// Clears the versions, position and conflicts, which belong to a lost history. Keeps the
    /// fields and holds.
    pub(crate) fn forget_history(&mut self) {
        let content = self.content.take();
        let content =
            content.map(|it| Content { version: Version::ZERO, conflicts: Vec::new(), ..it });
        *self = Self { content, holds: std::mem::take(&mut self.holds), ..Self::default() };
    }
}
