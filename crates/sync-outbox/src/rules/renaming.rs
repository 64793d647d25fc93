//! Moving writes that have never reached a server to another space.

use sync_core::SpaceId;

use super::{Outbox, Session, session};
use crate::lists::{HELD_BACK, List, UNDELIVERED};
use crate::{Effects, OutboxError, OutboxStore, Result, Span};

impl<S: OutboxStore> Outbox<S> {
    /// Whether a server has, or may have, received any write to `space`.
    pub fn may_have_sent(&self, space: &SpaceId) -> Result<bool> {
        let stream = session::stream(&self.store, space)?;
        let mut entries = self.waiting(space, Default::default(), usize::MAX)?;
        entries.extend(self.undelivered(Default::default(), usize::MAX)?);
        let may_have_landed = |entry: &crate::Entry| {
            entry.unanswered > 0 || entry.undelivered().is_some_and(|why| why.may_have_landed)
        };
        Ok(stream.used.0 > 0
            || entries.iter().any(|entry| entry.space == *space && may_have_landed(entry)))
    }

    /// Moves all writes of `from` to `to`, preserving their ids and order. Fails if
    /// [`may_have_sent`](Self::may_have_sent) is true for either space.
    pub fn rename_space(&mut self, from: &SpaceId, to: &SpaceId) -> Result<Effects> {
        for space in [from, to] {
            if self.may_have_sent(space)? {
                return Err(OutboxError::AlreadySent(space.clone()));
            }
        }
        let work = |session: &mut Session<S>| {
            session.return_to_queue(from, 0)?;
            session.return_to_queue(to, 0)?;
            for list in [List::queue(from), List::all(HELD_BACK), List::all(UNDELIVERED)] {
                for write in session.list(&list, Span::ALL)? {
                    let Some(entry) = session.load(write)?.filter(|entry| entry.space == *from)
                    else {
                        continue;
                    };
                    session.update(&entry, |entry| entry.space = to.clone())?;
                }
            }
            session.move_handles(from, to)
        };
        Ok(self.change(work)?.1)
    }
}
