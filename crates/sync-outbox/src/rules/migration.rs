//! Migrating the contents of an outbox from an earlier storage format, on any store.
//!
//! The steps run in order within the first write transaction, so the migration is atomic.

use super::queue::forget_base;
use super::{Outbox, Session};
use crate::lists::{HELD_BACK, List, UNDELIVERED};
use crate::{Cause, Effects, EntryState, OutboxStore, Result, Span};

impl<S: OutboxStore> Outbox<S> {
    /// Migrates the contents now. Any method that writes does so too.
    pub fn migrate(&mut self) -> Result<Effects> {
        Ok(self.change(|_| Ok(()))?.1)
    }
}

impl<S: OutboxStore> Session<'_, S> {
    pub fn migrate(&mut self, format: u8) -> Result<()> {
        // The step at index N takes the contents from format N + 1 to N + 2.
        let steps = [Self::migrate_to_format_2];
        steps.iter().skip(usize::from(format) - 1).try_for_each(|step| step(self))
    }

    fn migrate_to_format_2(&mut self) -> Result<()> {
        let mut lists = vec![List::all(HELD_BACK), List::all(UNDELIVERED)];
        if self.indexes_ids {
            lists.extend(self.list_spaces()?.iter().map(List::queue));
        }
        for list in lists {
            for write in self.list(&list, Span::ALL)? {
                let Some(entry) = self.load(write)? else { continue };
                // The lists by mutation id and of a record's undelivered writes are new.
                for list in entry.lists(self.indexes_ids) {
                    self.store.set_listed(&list.0, write, true)?;
                }
                match &entry.standing {
                    // Format 1 overlaid held-back writes on their records; format 2 does not.
                    EntryState::HeldBack => self.effects.touch(&entry),
                    // Format 1 based this write on the restored record, so it would overwrite newer
                    // edits.
                    EntryState::Undelivered(why) if why.cause == Cause::ServerRestored => {
                        self.update(&entry, |entry| {
                            entry.mutations.iter_mut().for_each(forget_base)
                        })?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
