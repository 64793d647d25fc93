//! Load limits.
//!
//! Request bodies and long polls occupy memory, so the server limits body bytes in total and per
//! user, and long polls per user. A request over a limit fails immediately with `Busy`, and the
//! device retries. Each request owns a reservation, `Reservation`, which is released when it is dropped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::StreamExt;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use sync_core::{Failure, FailureCode, UserId};
use tokio::time::{Instant, timeout_at};

/// The total time allowed for reading a body, as a multiple of `client_timeout`.
const TIMEOUTS_PER_BODY: u32 = 20;

/// The limits on a server's concurrent load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The maximum number of waiting pulls (long polls) per user. Default: 100.
    pub waiting_pulls: usize,
    /// The maximum total size of the bodies of all open requests, after decompression. Default: 256
    /// MiB. One user may use a quarter of it, or the maximum size of one request if that is larger.
    pub open_bytes: usize,
    /// The idle timeout while reading a request body. Default: 30 s.
    pub client_timeout: Duration,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { waiting_pulls: 100, open_bytes: 256 << 20, client_timeout: Duration::from_secs(30) }
    }
}

pub(crate) struct Load {
    capacity: Capacity,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    bytes: usize,
    users: HashMap<UserId, Share>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Share {
    bytes: usize,
    waiting_pulls: usize,
}

/// The capacity reserved by one request. Dropping it releases the reservation.
pub(crate) struct Reservation {
    load: Arc<Load>,
    user: UserId,
    share: Share,
    gauge: Option<Gauge>,
}

fn busy(message: String) -> Failure {
    Failure::new(FailureCode::Busy, message)
}

impl Load {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, taken: Mutex::default() }
    }

    /// Reads `body` and reserves its bytes. Fails at the first chunk that exceeds `limit`, which
    /// bounds the memory that a highly compressed body can use.
    pub async fn read(
        self: &Arc<Self>,
        user: &UserId,
        body: Body,
        limit: usize,
    ) -> Result<(Vec<u8>, Reservation), Failure> {
        let timeout = self.capacity.client_timeout;
        let end = Instant::now() + timeout * TIMEOUTS_PER_BODY;
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        let mut held = Reservation {
            load: self.clone(),
            user: user.clone(),
            share: Share::default(),
            gauge: None,
        };
        let slow = |_| busy("the request's body came too slowly".into());
        while let Some(chunk) =
            timeout_at(end.min(Instant::now() + timeout), chunks.next()).await.map_err(slow)?
        {
            let chunk = chunk.map_err(|error| Failure::new(FailureCode::BadRequest, error))?;
            if bytes.len() + chunk.len() > limit {
                let message = format!("the request has more than {limit} bytes");
                return Err(Failure::new(FailureCode::TooLarge, message));
            }
            held.add(chunk.len(), limit)?;
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, held))
    }
}

impl Reservation {
    fn add(&mut self, bytes: usize, one_request: usize) -> Result<(), Failure> {
        let (taken, all) = (&mut *self.load.taken.lock(), self.load.capacity.open_bytes);
        let (user, each) =
            (taken.users.entry(self.user.clone()).or_default(), (all / 4).max(one_request));
        if user.bytes + bytes > each {
            return Err(busy(format!("this user has the limit of {each} bytes of open requests")));
        } else if taken.bytes + bytes > all {
            return Err(busy(format!("the server has its limit of {all} bytes of open requests")));
        }
        for count in [&mut taken.bytes, &mut user.bytes, &mut self.share.bytes] {
            *count += bytes;
        }
        Ok(())
    }

    /// Reserves one of the user's waiting pulls, or fails with `Busy` if the user is at the limit.
    pub fn wait(&mut self, gauge: &Gauge) -> Result<(), Failure> {
        let (mut taken, limit) = (self.load.taken.lock(), self.load.capacity.waiting_pulls);
        let user = taken.users.entry(self.user.clone()).or_default();
        if user.waiting_pulls >= limit {
            return Err(busy(format!("this user has the limit of {limit} waiting pulls")));
        }
        user.waiting_pulls += 1;
        self.share.waiting_pulls = 1;
        self.gauge.insert(gauge.clone()).inc();
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.gauge.as_ref().map(Gauge::dec);
        let taken = &mut *self.load.taken.lock();
        taken.bytes -= self.share.bytes;
        let user = taken.users.entry(self.user.clone()).or_default();
        user.bytes -= self.share.bytes;
        user.waiting_pulls -= self.share.waiting_pulls;
        if *user == Share::default() {
            taken.users.remove(&self.user);
        }
    }
}
