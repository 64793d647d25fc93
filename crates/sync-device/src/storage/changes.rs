//! What a commit changed, and the listeners that are notified of it.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sync_core::{Fields, RecordKey, RecordType, SpaceId};
use sync_outbox::Event;

/// What one commit of the device's file changed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// The records whose visible state may have changed.
    pub records: Vec<(SpaceId, RecordKey)>,
    /// What happened to writes.
    pub events: Vec<Event>,
    /// Anything may have changed: another process has written, or a space was erased.
    pub anything: bool,
    /// There may be something new to push or to pull.
    pub(crate) wakes_sync: bool,
    pub(crate) tables: TableChanges,
}

impl Changes {
    pub(crate) fn of_anything() -> Self {
        Self { anything: true, wakes_sync: true, ..Self::default() }
    }
}

/// What has changed in one type's table.
#[derive(Clone, Debug, Default)]
pub(crate) struct TableChange {
    /// A record entered or left, or a declaration changed what the names mean.
    pub has_new_membership: bool,
    pub has_new_pending: bool,
    /// In ASCII lower case.
    pub fields: BTreeSet<String>,
}

/// What a commit changed of each table that the app's SQL can read.
#[derive(Clone, Debug, Default)]
pub(crate) struct TableChanges(pub BTreeMap<(SpaceId, RecordType), TableChange>);

impl TableChanges {
    fn get_change(&mut self, space: &SpaceId, record_type: &RecordType) -> &mut TableChange {
        self.0.entry((space.clone(), record_type.clone())).or_default()
    }

    pub(super) fn add_membership(&mut self, space: &SpaceId, record_type: &RecordType) {
        self.get_change(space, record_type).has_new_membership = true;
    }

    pub(super) fn add_pending(&mut self, space: &SpaceId, record_type: &RecordType) {
        self.get_change(space, record_type).has_new_pending = true;
    }

    pub(super) fn add_row(
        &mut self,
        space: &SpaceId,
        record_type: &RecordType,
        before: Option<&Fields>,
        after: Option<&Fields>,
    ) {
        match (before, after) {
            _ if before == after => {}
            (Some(before), Some(after)) => {
                let [before, after] =
                    [before, after].map(|fields| BTreeSet::from_iter(fields.iter_json()));
                let changed = before
                    .symmetric_difference(&after)
                    .map(|(field, _)| field.to_ascii_lowercase());
                self.get_change(space, record_type).fields.extend(changed);
            }
            _ => self.add_membership(space, record_type),
        }
    }
}

type Callback = dyn Fn(&Changes) + Send + Sync;

/// Keeps a listener of [`Device::on_change`](crate::Device::on_change) alive.
#[must_use = "the listener stops when this is dropped"]
pub struct Listener {
    _callback: Arc<Callback>,
}

#[derive(Default)]
pub(super) struct Listeners(Mutex<ListenerList>);

#[derive(Default)]
struct ListenerList {
    callbacks: Vec<Weak<Callback>>,
    /// Whether the platform is polling for other processes' commits.
    is_polling: bool,
}

impl Listeners {
    /// Also returns whether the caller is to start the polling.
    pub fn add(&self, callback: Arc<Callback>) -> (Listener, bool) {
        let mut list = self.0.lock();
        list.callbacks.retain(|callback| callback.strong_count() > 0);
        list.callbacks.push(Arc::downgrade(&callback));
        (Listener { _callback: callback }, !std::mem::replace(&mut list.is_polling, true))
    }

    pub fn has_any(&self) -> bool {
        self.0.lock().callbacks.iter().any(|callback| callback.strong_count() > 0)
    }

    pub fn notify(&self, changes: &Changes) {
        let callbacks = Vec::from_iter(self.0.lock().callbacks.iter().filter_map(Weak::upgrade));
        for callback in callbacks {
            // A listener that panics must not end the sync, or prevent the others from being called.
            _ = catch_unwind(AssertUnwindSafe(|| callback(changes)));
        }
    }

    /// Removes dropped listeners, and returns whether any remain. If none do, polling stops until one is added.
    pub fn remove_dropped(&self) -> bool {
        let mut list = self.0.lock();
        list.callbacks.retain(|callback| callback.strong_count() > 0);
        list.is_polling = !list.callbacks.is_empty();
        list.is_polling
    }
}
