//! The device's SQLite database: its connections, and running transactions on them.
//!
//! One connection writes. Where the platform can open more, reads use those and never wait. Otherwise
//! they share the writer's, and a read within a write joins that transaction.

use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use sync_core::Environment;
use sync_outbox::{Event, EventKind, Settings, Timekeeper};

use super::changes::{Listener, Listeners};
use super::{Changes, Tx};
use crate::{Error, Result};

/// What a database needs from its platform. The defaults suit one connection on one thread.
pub(crate) trait Platform: Send + Sync {
    /// Another connection to the database, if there can be one.
    fn open_reader(&self) -> Result<Option<Connection>> {
        Ok(None)
    }

    /// Commits a transaction that changed `row_count` rows. Returns whether the caller is to
    /// [finish the checkpoints](Self::finish_checkpoints) once it has released the connection.
    fn commit(&self, writer: &Connection, _row_count: u64) -> Result<bool> {
        writer.prepare_cached("COMMIT")?.execute([])?;
        Ok(false)
    }

    /// Waits for any checkpoint that runs in the background.
    fn finish_checkpoints(&self) {}

    /// Calls [`Database::poll_other_processes`] at intervals, until that returns false.
    fn start_polling(&self, _database: Weak<Database>) {}
}

/// The app's settings for a database.
pub(crate) struct Configuration {
    /// For error messages.
    pub path: PathBuf,
    pub settings: Settings,
    pub environment: Environment,
    pub time: Timekeeper,
    pub app_schema: u32,
    pub step_records: usize,
}

pub(crate) struct Database {
    pub path: PathBuf,
    platform: Box<dyn Platform>,
    writer: ReentrantMutex<Connection>,
    idle_readers: Mutex<Vec<Connection>>,
    listeners: Listeners,
    pub settings: Arc<Settings>,
    pub environment: Environment,
    pub time: Timekeeper,
    /// The app's schema version, which is sent with each write.
    pub app_schema: u32,
    /// The number of records that one step of a long job processes.
    pub(super) step_records: usize,
    /// Each watched query holds a clone, so the reference count shows whether there are any.
    query_watchers: Arc<()>,
    /// The writer's last `data_version`, which another connection's commit changes.
    data_version: AtomicI64,
    displaced_count: AtomicU64,
}

pub(crate) fn configure_connection(connection: &Connection) -> Result<()> {
    super::functions::register_functions(connection)?;
    // Otherwise a misspelt column in double quotes would be taken for a string.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    connection.set_prepared_statement_cache_capacity(256);
    // Otherwise SQLite replans many statements each time their parameters are bound.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    Ok(connection.execute_batch("PRAGMA temp_store = MEMORY")?)
}

impl Database {
    /// `writer` must already have its journal mode. The tables may still be missing.
    pub fn new(
        writer: Connection,
        platform: Box<dyn Platform>,
        configuration: Configuration,
    ) -> Result<Self> {
        configure_connection(&writer)?;
        writer.execute_batch(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA cache_size = -16384",
        )?;
        let Configuration { path, settings, environment, time, app_schema, step_records } =
            configuration;
        let database = Self {
            path,
            platform,
            writer: ReentrantMutex::new(writer),
            idle_readers: Mutex::default(),
            listeners: Listeners::default(),
            settings: settings.into(),
            environment,
            time,
            app_schema,
            step_records: step_records.clamp(1, 1 << 30),
            query_watchers: Arc::default(),
            data_version: 0.into(),
            displaced_count: 0.into(),
        };
        database.was_written_by_another();
        Ok(database)
    }

    /// A connection for a caller that only reads, if the platform has any besides the writer's.
    pub fn open_reader(&self) -> Result<Option<Connection>> {
        let reader = self.platform.open_reader()?;
        reader.iter().try_for_each(configure_connection)?;
        Ok(reader)
    }

    /// Runs `work` on a consistent snapshot of the database.
    pub fn read<T>(&self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        let idle = self.idle_readers.lock().pop();
        let reader = idle.map_or_else(|| self.open_reader(), |idle| Ok(Some(idle)))?;
        let result = self.read_on(reader.as_ref(), |tx, _| work(tx));
        self.idle_readers.lock().extend(reader);
        result
    }

    /// As [`read`](Self::read), on the caller's own connection or else on the writer's.
    pub fn read_on<T>(
        &self,
        reader: Option<&Connection>,
        work: impl FnOnce(&Tx, &Connection) -> Result<T>,
    ) -> Result<T> {
        let writer;
        let connection = match reader {
            Some(reader) => reader,
            None => {
                writer = self.writer.lock();
                &writer
            }
        };
        let tx = Tx::begin(self, connection, "BEGIN")?;
        let result = work(&tx, connection);
        let finished = tx.finish_read();
        result.and_then(|value| finished.map(|()| value))
    }

    /// Whether `tx` has the writer's connection, so that no write can begin until it ends.
    pub fn blocks_writes(&self, tx: &Tx) -> bool {
        self.writer.try_lock().is_some_and(|writer| std::ptr::eq(&*writer, tx.connection))
    }

    /// Runs `work` in a write transaction, commits it if `work` succeeds, and then notifies the listeners.
    pub fn write<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Tx) -> Result<T, E>,
    ) -> Result<T, E> {
        let writer = self.writer.lock();
        if !writer.is_autocommit() {
            return Err(Error::Nested.into());
        }
        let mut tx = Tx::begin(self, &writer, "BEGIN IMMEDIATE")?;
        tx.lists_records = self.listeners.has_any();
        tx.table_changes = self.has_query_watchers().then(Default::default);
        let earlier_row_count = writer.total_changes();
        let value = work(&mut tx)?;
        let must_wait =
            self.platform.commit(&writer, writer.total_changes() - earlier_row_count)?;
        let mut changes = std::mem::take(&mut tx.changes);
        // A listener added during the transaction has no list of changed records, so report that anything may have
        // changed.
        changes.anything |= !tx.lists_records;
        match tx.table_changes.take() {
            Some(tables) => changes.tables = tables.into_inner(),
            None => changes.anything |= self.has_query_watchers(),
        }
        drop(tx);
        // Unlock fairly, so that a waiting local write runs before a sync reacquires the connection.
        ReentrantMutexGuard::unlock_fair(writer);
        if must_wait {
            self.platform.finish_checkpoints();
        }
        self.publish(&changes);
        Ok(value)
    }

    /// Notifies the listeners.
    pub fn publish(&self, changes: &Changes) {
        for Event { write, target, kind } in &changes.events {
            if *kind != EventKind::Delivered {
                tracing::info!(%write, record = ?target, ?kind, "a write needs attention, or has had it");
            }
        }
        if changes.events.iter().any(|event| event.kind == EventKind::Displaced) {
            self.refresh_displaced_count();
        }
        self.listeners.notify(changes);
    }

    pub fn add_listener(
        self: &Arc<Self>,
        callback: impl Fn(&Changes) + Send + Sync + 'static,
    ) -> Listener {
        let (listener, is_first) = self.listeners.add(Arc::new(callback));
        if is_first {
            self.platform.start_polling(Arc::downgrade(self));
        }
        listener
    }

    /// Commits list their [changes to tables](Changes::tables) for as long as the returned guard is alive.
    pub fn track_table_changes(&self) -> Arc<()> {
        self.query_watchers.clone()
    }

    fn has_query_watchers(&self) -> bool {
        Arc::strong_count(&self.query_watchers) > 1
    }

    /// Notifies the listeners if another process has committed. Returns whether any listener is left.
    pub fn poll_other_processes(&self) -> bool {
        let has_listeners = self.listeners.remove_dropped();
        if has_listeners && self.was_written_by_another() {
            self.refresh_displaced_count();
            self.listeners.notify(&Changes::of_anything());
        }
        has_listeners
    }

    /// Whether another process has committed since the last call. It never waits.
    fn was_written_by_another(&self) -> bool {
        let Some(writer) = self.writer.try_lock() else { return false };
        let version = writer.pragma_query_value(None, "data_version", |row| row.get(0));
        version.is_ok_and(|version| self.data_version.swap(version, Ordering::SeqCst) != version)
    }

    pub fn get_displaced_count(&self) -> u64 {
        self.displaced_count.load(Ordering::Relaxed)
    }

    pub fn refresh_displaced_count(&self) {
        match self.read(|tx| Ok(tx.outbox().counts()?)) {
            Ok(counts) => _ = self.displaced_count.fetch_max(counts.displaced, Ordering::Relaxed),
            Err(error) => {
                tracing::warn!(%error, "the count of displaced assertions could not be read")
            }
        }
    }

    /// Rewrites the file, so that nothing that was deleted stays in its free pages or its log.
    pub fn vacuum(&self) -> Result<()> {
        let writer = self.writer.lock();
        self.platform.finish_checkpoints();
        // The temporary copy that `VACUUM` makes may not fit in memory.
        writer.execute_batch("PRAGMA temp_store = FILE; VACUUM; PRAGMA temp_store = MEMORY")?;
        let is_busy: bool =
            writer.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
        let message = "it is erased, but a reader keeps a copy in the file's log; erase it again";
        if is_busy { Err(Error::Storage(message.into())) } else { Ok(()) }
    }
}
