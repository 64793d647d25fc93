//! Waiting for a write's outcome.

use sync_core::RecordId;
use sync_outbox::{Entry, WriteId};

use super::Device;
use super::watch::Signal;
use crate::Result;
use crate::storage::Outcome;
use crate::storage::outcomes;

/// A write that is queued.
#[derive(Clone)]
pub struct Write {
    device: Device,
    write: WriteId,
    id: RecordId,
}

impl std::fmt::Debug for Write {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Write").field("write", &self.write).finish_non_exhaustive()
    }
}

impl Write {
    pub(crate) fn of(device: &Device, entry: &Entry) -> Result<Self> {
        let id = entry.keys().next().ok_or(sync_outbox::OutboxError::Empty)?.id.clone();
        Ok(Self { device: device.clone(), write: entry.write, id })
    }

    /// The id of the written record, or of the first record of a group.
    pub fn id(&self) -> &RecordId {
        &self.id
    }

    /// Its own id, by which [`Device::outcome`] finds it, also after a restart.
    pub fn write_id(&self) -> WriteId {
        self.write
    }

    /// Waits for the write's outcome. This requires a sync, in this process or another.
    pub async fn outcome(&self) -> Result<Outcome> {
        let signal = Signal::new(&self.device, |changes| !changes.events.is_empty());
        loop {
            match self.device.outcome(self.write)? {
                Some(outcome) => return Ok(outcome),
                None => signal.next().await,
            }
        }
    }

    /// As [`outcome`](Self::outcome), blocking the thread.
    pub fn wait(&self) -> Result<Outcome> {
        pollster::block_on(self.outcome())
    }
}

impl Device {
    /// Returns the outcome of `write`, or of the write that it was requeued as. `None` while it is pending.
    pub fn outcome(&self, write: WriteId) -> Result<Option<Outcome>> {
        self.0.database.read(|tx| outcomes::get_outcome(tx, write))
    }
}
