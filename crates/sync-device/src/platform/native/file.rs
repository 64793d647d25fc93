//! A device in a file, which several connections and processes can have open.

use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, OpenFlags};
use sync_core::UserId;

use super::checkpoints::Checkpoints;
use crate::api::{Device, Options};
use crate::platform::one_connection::SET_PAGE_SIZE;
use crate::storage::schema::{Owner, check_application_id};
use crate::storage::{Database, Platform};
use crate::{Error, Result};

/// How long to wait for another process's write, which may be a large import.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
/// How often to check for another process's commits, while there are listeners.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Device {
    /// Opens `user`'s file, or creates it. A file that belongs to another user is rejected.
    pub fn open(path: impl AsRef<Path>, user: impl AsRef<str>) -> Result<Self> {
        Self::open_with(path, user, Options::default())
    }

    /// As [`open`](Self::open), with options.
    pub fn open_with(
        path: impl AsRef<Path>,
        user: impl AsRef<str>,
        options: Options,
    ) -> Result<Self> {
        open_file(path.as_ref(), Owner::Is(&UserId::new(user)?), options)
    }

    /// Opens an existing file, as the user that owns it.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<Self> {
        open_file(path.as_ref(), Owner::Whoever, Options::default())
    }
}

fn open_file(path: &Path, owner: Owner, options: Options) -> Result<Device> {
    let to_error = |error| Error::Open { path: path.into(), error };
    let may_create = matches!(owner, Owner::Is(_));
    // Closing any descriptor of a file drops the process's locks on it, so only SQLite may open one
    // that exists.
    if !path.try_exists().map_err(to_error)? {
        if !may_create {
            return Err(Error::Missing(path.into()));
        }
        create_private_file(path).map_err(to_error)?;
    }
    let writer = connect(path)?;
    check_application_id(&writer, path, may_create)?;
    writer.execute_batch(SET_PAGE_SIZE)?;
    enable_wal(&writer)?;
    let path = std::path::absolute(path).map_err(to_error)?;
    let platform = FilePlatform { path: path.clone(), checkpoints: Checkpoints::default() };
    Device::new(writer, Box::new(platform), path, owner, options)
}

/// For writing a file that only its owner can read.
pub(super) fn create_private_options() -> std::fs::OpenOptions {
    let mut options = std::fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}

/// Does nothing if another process has just created it.
fn create_private_file(path: &Path) -> std::io::Result<()> {
    match create_private_options().create_new(true).open(path) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

pub(super) fn connect(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

/// SQLite's busy timeout does not cover this, when two processes create the file at once.
fn enable_wal(writer: &Connection) -> Result<()> {
    let start = Instant::now();
    while let Err(error) = writer.execute_batch("PRAGMA journal_mode = WAL") {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy)
            || start.elapsed() > BUSY_TIMEOUT
        {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

struct FilePlatform {
    path: PathBuf,
    checkpoints: Checkpoints,
}

impl Platform for FilePlatform {
    fn open_reader(&self) -> Result<Option<Connection>> {
        connect(&self.path).map(Some)
    }

    fn commit(&self, writer: &Connection, row_count: u64) -> Result<bool> {
        self.checkpoints.commit(writer, row_count, &self.path)
    }

    fn finish_checkpoints(&self) {
        self.checkpoints.finish();
    }

    fn start_polling(&self, database: Weak<Database>) {
        std::thread::spawn(move || {
            while database.upgrade().is_some_and(|database| database.poll_other_processes()) {
                std::thread::sleep(POLL_INTERVAL);
            }
        });
    }
}

#[test]
fn the_file_is_in_wal_mode_and_syncs_every_commit() {
    let directory = tempfile::tempdir().unwrap();
    let device = Device::open(directory.path().join("db"), "ana").unwrap();
    let sql = "SELECT * FROM pragma_journal_mode, pragma_synchronous";
    let settings = device.0.database.read_on(None, |_, writer| {
        Ok(writer.query_row(sql, [], |row| <(String, u8)>::try_from(row))?)
    });
    assert_eq!(settings.unwrap(), ("wal".into(), 2), "2 is FULL");
}
