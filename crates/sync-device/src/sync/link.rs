//! What a device shares with its syncs, and the state of the link that they publish.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use sync_core::{StreamId, UserId};

use super::{Merge, Summary};
use crate::storage::{Changes, Database};

/// The state of this process's link to the server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Link {
    /// No sync is running, or the server does not respond or returns errors. The status has the last error.
    #[default]
    Offline,
    /// The server needs another token, for the account or for a space. No write is rejected.
    SignInNeeded,
    /// The server needs a newer app. No write is rejected.
    UpgradeRequired,
    /// There is something to push or to pull.
    Syncing,
    /// All is sent and received, and changes arrive as they happen.
    Live,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LinkState {
    pub link: Link,
    pub last_error: Option<String>,
    pub progress: Summary,
}

pub(crate) struct SyncShared {
    pub(super) database: Arc<Database>,
    pub stream: StreamId,
    pub(super) merge: Option<Arc<Merge>>,
    link: Mutex<LinkState>,
}

impl SyncShared {
    pub fn new(database: Arc<Database>, stream: StreamId, merge: Option<Arc<Merge>>) -> Self {
        Self { database, stream, merge, link: Mutex::default() }
    }

    pub fn with_user(&self, user: UserId) -> Self {
        Self::new(
            self.database.clone(),
            StreamId { user, ..self.stream.clone() },
            self.merge.clone(),
        )
    }

    pub fn get_link(&self) -> LinkState {
        self.link.lock().clone()
    }

    /// Notifies the listeners if `update` changes anything.
    pub fn update_link(&self, update: impl FnOnce(&mut LinkState)) {
        let mut link = self.link.lock();
        let before = link.clone();
        update(&mut link);
        let has_changed = *link != before;
        drop(link);
        if has_changed {
            self.database.publish(&Changes::default());
        }
    }
}
