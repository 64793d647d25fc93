//! The sync status of a device.

use std::time::Duration;

use sync_client::ReplicaState;
use sync_core::{SpaceId, View, ViewName};

use super::watch::Signal;
use super::{Device, Watch};
use crate::Result;
use crate::storage::lost_writes;
use crate::storage::{reading, sweeping};
use crate::sync::{Link, LinkState, Summary};

/// A view, and whether it is complete.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ViewStatus {
    /// Its space.
    pub space: SpaceId,
    /// Its name.
    pub name: ViewName,
    /// Its type and filter.
    pub view: View,
    /// Whether its bootstrap has ended.
    pub ready: bool,
}

/// What an app should show about sync.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The link to the server.
    pub link: Link,
    /// What the running sync has done so far.
    pub progress: Summary,
    /// Writes that have yet to reach the server.
    pub pending: u64,
    /// The number of pending writes that wait for an undelivered create to be requeued or dismissed.
    pub held_back: u64,
    /// The age of the oldest pending write, if the clocks can determine it.
    pub oldest_age: Option<Duration>,
    /// Writes that will not be sent unless they are requeued.
    pub undelivered: u64,
    /// The total number of assertions evicted from a full queue.
    pub displaced: u64,
    /// Writes of this device's that the server acknowledged, and then lost in a restore from a backup.
    /// It stays until [`Device::acknowledge_lost_writes`].
    pub lost_write_count: u64,
    /// The number of fields with an open conflict.
    pub conflicts: u64,
    /// Every view of every space.
    pub views: Vec<ViewStatus>,
    /// The error that is stalling sync, if any.
    pub last_error: Option<String>,
}

impl Device {
    /// Returns a watch that yields the status now, and again whenever any field but `oldest_age` changes.
    pub fn watch_status(&self) -> Watch<Status> {
        let (device, mut last) = (self.clone(), None);
        Watch::new(Signal::new(self, |_| true), move || {
            let status = device.status()?;
            let ageless = Some(Status { oldest_age: None, ..status.clone() });
            Ok((std::mem::replace(&mut last, ageless.clone()) != ageless).then_some(status))
        })
    }

    /// Returns the current sync status.
    pub fn status(&self) -> Result<Status> {
        let LinkState { link, last_error, progress } = self.0.sync.get_link();
        self.0.database.read(|tx| {
            let (outbox, replica) = (tx.outbox(), tx.replica());
            let (counts, oldest) = (outbox.counts()?, outbox.oldest()?);
            let mut views = Vec::new();
            for space in replica.state().spaces()? {
                let is_sweeping = sweeping::is_sweeping(tx, &space)?;
                views.extend(replica.views(&space)?.into_iter().map(|view| ViewStatus {
                    space: space.clone(),
                    name: view.name,
                    view: view.view,
                    ready: view.synced.is_some() && !is_sweeping,
                }));
            }
            let conflicts = reading::count_conflicts(tx)?;
            let oldest_age = oldest
                .as_ref()
                .map_or(Ok(None), |entry| outbox.age(entry, tx.database.time.now()))?;
            Ok(Status {
                link,
                progress,
                pending: counts.pending,
                held_back: counts.held_back,
                oldest_age,
                undelivered: counts.undelivered,
                displaced: counts.displaced,
                lost_write_count: lost_writes::get_lost_write_count(tx)?,
                conflicts,
                views,
                last_error: last_error.or(oldest.and_then(|entry| entry.last_error)),
            })
        })
    }

    /// Subtracts `count` from [`Status::lost_write_count`]. Pass the count that the user was shown, so
    /// that a later restore is still reported.
    pub fn acknowledge_lost_writes(&self, count: u64) -> Result<()> {
        self.0.database.write(|tx| {
            lost_writes::set_lost_write_count(
                tx,
                lost_writes::get_lost_write_count(tx)?.saturating_sub(count),
            )
        })
    }
}
