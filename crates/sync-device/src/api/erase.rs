//! Erasing a space, or all of an account's data.

use sync_core::SpaceId;

use super::Device;
use crate::Result;
use crate::storage::erasing;
use crate::storage::{Changes, Tx, Unsent};

impl Device {
    /// Erases a space's records, views and writes from the file.
    pub fn forget(&self, space: impl AsRef<str>, unsent: Unsent) -> Result<()> {
        let space = SpaceId::new(space)?;
        self.erase(|tx| erasing::erase_space(tx, &space, unsent))
    }

    /// Erases every space, and the app's settings. The file still belongs to its account.
    pub fn wipe(&self, unsent: Unsent) -> Result<()> {
        self.erase(|tx| erasing::erase_all(tx, unsent))
    }

    fn erase(&self, work: impl FnOnce(&mut Tx) -> Result<()>) -> Result<()> {
        self.0.database.write(|tx| {
            tx.changes = Changes::of_anything();
            work(tx)
        })?;
        self.0.database.vacuum()
    }
}
