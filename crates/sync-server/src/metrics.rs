//! Prometheus metrics. No label contains user-supplied text.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// The server's metrics. Clones share the same counters.
#[derive(Clone)]
pub(crate) struct Metrics {
    pub requests: Family<[(&'static str, String); 2], Counter>,
    pub pushes: Counter,
    pub transactions: Counter,
    pub transaction_seconds: Histogram,
    pub polls: Counter,
    pub waiting: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let (requests, pushes, transactions, polls, waiting) = Default::default();
        let transaction_seconds = Histogram::new(exponential_buckets(0.0005, 4.0, 8));
        Self { requests, pushes, transactions, transaction_seconds, polls, waiting }
    }
}

impl Metrics {
    pub fn render(self, reads: u64) -> String {
        let (mut all, mut text) = (Registry::with_prefix("sync"), String::new());
        all.register("requests", "Requests, by call and result", self.requests);
        all.register("pushes", "Pushes that reached a transaction", self.pushes);
        all.register("transactions", "Transactions that pushes shared", self.transactions);
        all.register("transaction_seconds", "How long those took", self.transaction_seconds);
        all.register("reads", "Transactions for pulls", ConstCounter::new(reads));
        all.register("polls", "Polls for the commits of other processes", self.polls);
        all.register("waiting_pulls", "Pulls that are waiting", self.waiting);
        encode(&mut text, &all).expect("writing to a string does not fail");
        text
    }
}
