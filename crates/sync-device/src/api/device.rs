//! The `Device` type, and the operations that apply to all its spaces.

use std::path::PathBuf;
use std::sync::Arc;

use rusqlite::Connection;
use sync_core::{Environment, Fields, RecordId, RecordKey, SpaceId, UserId};
use sync_outbox::{Clock, Entry, Settings, Timekeeper, Twice, WriteId};

use super::Space;
use crate::Result;
use crate::query::Sessions;
use crate::storage::schema::{Owner, prepare_tables};
use crate::storage::{Changes, Configuration, Database, Listener, Platform, linking};
use crate::storage::{effects, requeueing};
use crate::sync::{Directions, Merge, SyncShared, Syncer};

/// Options for opening a device.
#[derive(Clone)]
pub struct Options {
    /// The app's schema version, which is sent with each write. Default: 1.
    pub schema: u32,
    /// Merges the edits that request it with [`OnConflict::Pull`](crate::OnConflict::Pull). It runs on the sync thread.
    pub merge: Option<Arc<Merge>>,
    /// The outbox's limits and the app's declared references.
    pub outbox: Settings,
    /// The clocks.
    pub clock: Arc<dyn Clock>,
    /// The source of fresh ids.
    pub environment: Environment,
    /// The number of records that a long job (dropping a view's records, or building a full-text index) processes in
    /// one step. Other writes can run between steps. Default: 500.
    pub step_records: usize,
}

/// One account's data on this machine: a SQLite file with a replica and an outbox.
///
/// It needs no network and no async runtime. Clones are cheap, and can go to other threads.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub database: Arc<Database>,
    pub sync: Arc<SyncShared>,
    pub sessions: Arc<Sessions>,
}

impl Syncer {
    /// Creates a syncer for `device`. With `live`, it long-polls the server once it has caught up.
    pub fn new(device: Device, directions: Directions, live: bool) -> Self {
        Self::start(device.0.sync.clone(), directions, live)
    }
}

impl Device {
    pub(crate) fn new(
        writer: Connection,
        platform: Box<dyn Platform>,
        path: PathBuf,
        owner: Owner,
        options: Options,
    ) -> Result<Self> {
        let Options { schema, merge, outbox, clock, environment, step_records } = options;
        let time = Timekeeper::new(clock);
        let configuration = Configuration {
            path,
            settings: outbox,
            environment,
            time,
            app_schema: schema,
            step_records,
        };
        let database = Arc::new(Database::new(writer, platform, configuration)?);
        let stream = prepare_tables(&database, owner)?;
        database.refresh_displaced_count();
        let sync = Arc::new(SyncShared::new(database.clone(), stream, merge));
        Ok(Self(Arc::new(Inner { database, sync, sessions: Arc::default() })))
    }

    /// The account that the file belongs to.
    pub fn user(&self) -> &UserId {
        &self.0.sync.stream.user
    }

    /// Transfers a guest's database to `user`, with all its writes, and renames its spaces according to `renames`.
    ///
    /// The database must never have synced. Use the returned device from then on: other clones and [`Space`]s of this
    /// device keep the old names, and the server rejects their syncs. Ids within fields are not changed.
    pub fn link_account<'a>(
        &self,
        user: impl AsRef<str>,
        renames: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self> {
        let (user, database) = (UserId::new(user)?, self.0.database.clone());
        let renames =
            renames.into_iter().map(|(from, to)| Ok((SpaceId::new(from)?, SpaceId::new(to)?)));
        let renames = renames.collect::<Result<Vec<_>>>()?;
        database.write(|tx| linking::link_account(tx, &user, &renames))?;
        let sync = Arc::new(self.0.sync.with_user(user));
        Ok(Self(Arc::new(Inner { database, sync, sessions: self.0.sessions.clone() })))
    }

    /// One of the account's spaces. It need not have been used before.
    pub fn space(&self, id: impl AsRef<str>) -> Result<Space> {
        Ok(Space { device: self.clone(), id: SpaceId::new(id)? })
    }

    /// Returns the app's setting `name` from the file. Settings are not synced.
    pub fn setting(&self, name: &str) -> Result<Option<String>> {
        self.0.database.read(|tx| tx.get_setting(&format!("app.{name}")))
    }

    /// Stores settings, such as the server's address, in the file atomically.
    pub fn set_settings<'a>(
        &self,
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<()> {
        self.0.database.write(|tx| {
            settings
                .into_iter()
                .try_for_each(|(name, it)| tx.set_setting(&format!("app.{name}"), it))
        })
    }

    /// Up to `limit` of the writes after `after` that will not be sent, oldest first. Each is kept
    /// until it is [requeued](Self::requeue) or [dismissed](Self::dismiss).
    pub fn undelivered(&self, after: WriteId, limit: usize) -> Result<Vec<Entry>> {
        self.0.database.read(|tx| Ok(tx.outbox().undelivered(after, limit)?))
    }

    /// Queues an undelivered write again, and returns its new id.
    ///
    /// It keeps its base, and conflicts with whatever has changed since, this device's own later edits included. If it
    /// was rejected as a conflict, it is based on what the device shows now. If its record was deleted, it creates the
    /// [saved record](Self::list_saved_records).
    pub fn requeue(&self, write: WriteId, twice: Twice) -> Result<WriteId> {
        self.0.database.write(|tx| requeueing::requeue_write(tx, write, twice, false))
    }

    /// As [`requeue`](Self::requeue), but it replaces or deletes whatever is there.
    pub fn requeue_overwriting(&self, write: WriteId, twice: Twice) -> Result<WriteId> {
        self.0.database.write(|tx| requeueing::requeue_write(tx, write, twice, true))
    }

    /// For a write that was rejected as `record_deleted`: returns each deleted record as this device last had it, with
    /// the write applied. Requeueing the write creates these.
    pub fn list_saved_records(&self, entry: &Entry) -> Result<Vec<(RecordKey, Fields)>> {
        let records = self.0.database.read(|tx| requeueing::list_recreated_records(tx, entry))?;
        Ok(records.into_iter().map(|(key, fields)| (key, Fields::from(&fields))).collect())
    }

    /// Permanently discards an undelivered write.
    pub fn dismiss(&self, write: WriteId) -> Result<()> {
        self.0.database.write(|tx| effects::apply_effects(tx, tx.outbox().dismiss(write)?))
    }

    /// Records that the create under `handle`, whose outcome was unknown, was applied with the id `name`.
    pub fn found(&self, handle: impl AsRef<str>, name: impl AsRef<str>) -> Result<()> {
        let (handle, name) = (RecordId::new(handle)?, RecordId::new(name)?);
        self.0.database.write(|tx| {
            tx.changes.wakes_sync = true;
            effects::apply_effects(tx, tx.outbox().found(&handle, &name)?)
        })
    }

    /// The name that the server gave the record created under `handle`, once it is known.
    pub fn name_of(&self, handle: impl AsRef<str>) -> Result<Option<RecordId>> {
        self.0.database.read(|tx| Ok(tx.outbox().name_of(&RecordId::new(handle)?)?))
    }

    /// Returns the total number of assertions evicted from a full queue. It takes no lock and does no I/O.
    pub fn displaced(&self) -> u64 {
        self.0.database.get_displaced_count()
    }

    /// Calls `listener` after each commit, on the thread that made it, and when the link to the server changes.
    /// `listener` should return quickly.
    pub fn on_change(&self, listener: impl Fn(&Changes) + Send + Sync + 'static) -> Listener {
        self.0.database.add_listener(listener)
    }
}
