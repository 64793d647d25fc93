//! Validating an export, and then writing each of its spaces in one transaction.

use std::io;

use super::reader::Reader;
use super::{Result, TransferError};
use crate::Engine;
use crate::record::index;
use crate::store::{Access, ChangeSet, Head, Store, Transaction};

impl<S: Store> Engine<S> {
    /// Imports an export, and returns the number of spaces created. Its settings replace the
    /// store's settings of the same name.
    ///
    /// `open` returns the lines of the export, and is called twice: the first pass validates all of
    /// it, and the second writes each space in one transaction.
    ///
    /// An existing space is skipped if its newest commit is the same as in the export, so an
    /// interrupted import can be run again. Any other existing space with the same id causes
    /// [`TransferError::SpaceExists`].
    pub async fn import<L>(&self, mut open: impl FnMut() -> io::Result<L>) -> Result<u64>
    where
        L: Iterator<Item = io::Result<String>>,
    {
        let mut reader = Reader::new(open()?);
        while let Some((space, changes)) = reader.read_change_set(self.budget().bytes)? {
            if let Some(space) = space {
                is_new(&self.store.begin(&space, Access::Read).await?, &changes.head)?;
            }
        }
        // Write the settings before the spaces, because a setting may restrict access to the data.
        for (name, value) in &reader.settings {
            self.store.write_setting(name, value).await?;
        }

        let (mut reader, mut imported) = (Reader::new(open()?), 0);
        let mut writing: Option<(S::Transaction, Head)> = None;
        loop {
            let piece = reader.read_change_set(self.budget().bytes)?;
            if let Some((tx, head)) = writing.take_if(|_| !matches!(piece, Some((None, _)))) {
                tx.commit(ChangeSet { head, ..ChangeSet::default() }).await?;
                imported += 1;
            }
            let Some((space, mut changes)) = piece else { return Ok(imported) };
            if let Some(space) = space {
                let tx = self.store.begin(&space, Access::Write).await?;
                writing = is_new(&tx, &changes.head)?.then(|| (tx, changes.head.clone()));
            }
            if let Some((tx, _)) = &mut writing {
                index::update_entries(&mut changes, &Default::default());
                tx.stage(changes).await?;
            }
        }
    }
}

fn is_new(tx: &impl Transaction, exported: &Head) -> Result<bool> {
    match tx.head() {
        head if *head == Head::default() => Ok(true),
        head if head.mark == exported.mark => Ok(false),
        _ => Err(TransferError::SpaceExists(tx.space().clone())),
    }
}
