//! Waiting for something on the device to change, with or without an async runtime.

use std::sync::Arc;

use tokio::sync::Notify;

use super::Device;
use crate::Result;
use crate::storage::{Changes, Listener};

/// Wakes the waiting task after a relevant commit.
pub(crate) struct Signal {
    notify: Arc<Notify>,
    _listener: Listener,
}

impl Signal {
    pub fn new(
        device: &Device,
        matters: impl Fn(&Changes) -> bool + Send + Sync + 'static,
    ) -> Self {
        let notify = Arc::new(Notify::new());
        let waker = notify.clone();
        let _listener = device.on_change(move |changes| {
            if changes.anything || matters(changes) {
                waker.notify_one();
            }
        });
        Self { notify, _listener }
    }

    /// Waits for a relevant commit. Returns immediately if there was one since the last call.
    pub async fn next(&self) {
        self.notify.notified().await;
    }
}

/// Yields a result immediately, and then again each time that it has changed, and only then.
///
/// Await [`changed`](Self::changed) on any runtime, or iterate over it to block a thread. A result that is replaced
/// before it is read is skipped.
pub struct Watch<T> {
    signal: Signal,
    /// Returns `None` if the result equals the previous one.
    read: Box<dyn FnMut() -> Result<Option<T>> + Send>,
    /// Whether there may be a result that has not been returned yet.
    due: bool,
}

impl<T> Watch<T> {
    pub(crate) fn new(
        signal: Signal,
        read: impl FnMut() -> Result<Option<T>> + Send + 'static,
    ) -> Self {
        Self { signal, read: Box::new(read), due: true }
    }

    pub(crate) fn map_results<U: 'static>(self, convert: fn(T) -> U) -> Watch<U>
    where
        T: 'static,
    {
        let Self { signal, mut read, due } = self;
        Watch { signal, read: Box::new(move || Ok(read()?.map(convert))), due }
    }

    /// The next result. After an error it waits for a change before it tries again.
    pub async fn changed(&mut self) -> Result<T> {
        loop {
            if !std::mem::take(&mut self.due) {
                self.signal.next().await;
            }
            if let Some(result) = (self.read)()? {
                return Ok(result);
            }
        }
    }

    /// The next result if there is one now, for an app that polls in its own loop.
    pub fn try_changed(&mut self) -> Result<Option<T>> {
        match std::pin::pin!(self.changed())
            .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
        {
            std::task::Poll::Ready(result) => result.map(Some),
            std::task::Poll::Pending => Ok(None),
        }
    }
}

impl<T> Iterator for Watch<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        Some(pollster::block_on(self.changed()))
    }
}
