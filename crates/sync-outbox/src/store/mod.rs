//! The storage interface of the outbox. A store contains no queue logic.

mod memory;
#[cfg(feature = "sqlite")]
mod sqlite;

pub use memory::MemoryStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;

use crate::{Result, WriteId};

/// A range of a list of write ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// The writes after the given id, oldest first, up to the given count.
    After(WriteId, usize),
    /// The newest writes, newest first, up to the given count.
    Newest(usize),
}

impl Span {
    pub(crate) const ALL: Self = Self::After(WriteId(0), usize::MAX);
}

/// The storage of an [`Outbox`](crate::Outbox): entries by id, values by name, and named lists of
/// ids. All are opaque to it.
pub trait OutboxStore {
    /// Runs `work` in a transaction, which commits if `work` succeeds, and rolls back if it fails
    /// or the process dies. The outbox writes only within this call.
    fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T>;

    /// Returns the bytes of the entry `write`, if it exists.
    fn entry(&self, write: WriteId) -> Result<Option<Vec<u8>>>;

    /// Stores an entry, or removes it if `bytes` is `None`.
    fn set_entry(&mut self, write: WriteId, bytes: Option<&[u8]>) -> Result<()>;

    /// Returns the value stored under `name`, if any.
    fn value(&self, name: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Stores a value, or removes it if `bytes` is `None`.
    fn set_value(&mut self, name: &[u8], bytes: Option<&[u8]>) -> Result<()>;

    /// Returns the ids in `span` of the list `name`.
    fn list(&self, name: &[u8], span: Span) -> Result<Vec<WriteId>>;

    /// Adds `write` to the list `name` if `listed` is true, and otherwise removes it. It is
    /// idempotent.
    fn set_listed(&mut self, name: &[u8], write: WriteId, listed: bool) -> Result<()>;

    /// The first name after `name`, in byte order, of a list that is not empty.
    fn next_list(&self, name: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Returns the names of the lists that contain `write`. It may be slow: it is only called for a
    /// corrupt entry.
    fn lists_of(&self, write: WriteId) -> Result<Vec<Vec<u8>>>;
}
