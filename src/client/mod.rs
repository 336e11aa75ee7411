//! The Rust client for Geminga's native protocol. It runs on tokio, with I/O and time enabled, and
//! reaches a broker only over the network.
//!
//! Producers, consumers and readers reconnect by themselves. Every call has a deadline, which
//! [`ClientOptions::timeout`] sets, and ends as a success, a refusal, or an
//! [`ErrorCode::OutcomeUnknown`].
//!
//! ```
//! use std::time::Duration;
//! use geminga::client::{Client, ConsumerOptions, Outgoing, Position, ProducerOptions};
//!
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/broker.rs"));
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), geminga::client::Error> {
//! # let broker = Broker::start();
//! # let url = broker.url.as_str();
//! let client = Client::connect(url).await?; // such as "geminga://127.0.0.1:6640"
//!
//! let producer = client.producer("orders", ProducerOptions::default()).await?;
//! producer.send(Outgoing::new(b"one large pizza").key(b"table-4")).await?;
//!
//! let options = ConsumerOptions::default().start(Position::Earliest);
//! let consumer = client.consumer("orders", "kitchen", options).await?;
//! let order = consumer.receive(Duration::from_secs(10)).await?.expect("an order");
//! assert_eq!(order.payload(), Some(&b"one large pizza"[..]));
//! consumer.ack(&order);
//! consumer.close().await?;
//! # Ok(())
//! # }
//! ```

mod connection;
mod consumer;
mod error;
mod feed;
mod fetcher;
#[cfg(feature = "server")]
mod identify;
mod lookup;
mod message;
mod operations;
mod options;
mod pool;
mod producer;
mod reader;
#[cfg(feature = "server")]
mod replicator;
mod security;
mod transaction;
mod trust;

use std::sync::Arc;
use std::time::Duration;

pub use consumer::Consumer;
pub use error::Error;
pub use fetcher::{Fetched, Fetcher};
pub use message::{Message, Outgoing};
pub use options::{
    ClientOptions, ConsumerOptions, FetchOptions, Position, ProducerOptions, ReaderOptions,
};
pub use producer::{PendingSend, Producer, Receipt};
pub use reader::Reader;
pub use transaction::Transaction;

use crate::types::Placement;
pub use crate::types::{ErrorCode, KeyHash, SubscriptionType, lock};
#[cfg(feature = "server")]
pub(crate) use identify::identify;
use pool::{ConnectionKey, Pool};
#[cfg(feature = "server")]
pub(crate) use replicator::Replicator;
pub(crate) use security::{authorities, tls_config, tls_config_trusting, tls_fault};

/// A client for a broker or a cluster. For each shard in use, the client opens one connection for
/// reading, and one for each tenant that it produces to. Clones share the connections.
///
/// A topic is `persistent://tenant/namespace/topic` or `non-persistent://tenant/namespace/topic`.
/// `tenant/namespace/topic`, and a bare `topic` in `public/default`, mean the persistent one.
/// `topic-partition-3` means that one partition. A topic is created on first use.
#[derive(Clone, Debug)]
pub struct Client {
    pool: Arc<Pool>,
}

impl Client {
    /// Connects to `geminga://HOST:PORT` with the default options.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::connect_with(url, ClientOptions::default()).await
    }

    /// Connects to `geminga://HOST:PORT`, or with TLS to `geminga+tls://HOST:PORT`. If no broker
    /// answers, retries until the timeout.
    pub async fn connect_with(url: &str, options: ClientOptions) -> Result<Self, Error> {
        let pool = Arc::new(Pool::new(url, options)?);
        pool.retry(|| pool.connection(ConnectionKey::default())).await?;
        Ok(Self { pool })
    }

    /// Opens a producer on every partition of a topic.
    pub async fn producer(&self, topic: &str, options: ProducerOptions) -> Result<Producer, Error> {
        self.pool
            .within_deadline(
                ErrorCode::Unavailable,
                Producer::open(self.pool.clone(), topic, options),
            )
            .await
    }

    /// Opens a consumer on every partition of a topic, and creates the subscription if needed.
    pub async fn consumer(
        &self,
        topic: &str,
        subscription: &str,
        options: ConsumerOptions,
    ) -> Result<Consumer, Error> {
        self.pool
            .within_deadline(
                ErrorCode::Unavailable,
                Consumer::open(self.pool.clone(), topic, subscription, options),
            )
            .await
    }

    /// Opens a reader, which reads a topic without a subscription and stores nothing on the broker.
    pub async fn reader(&self, topic: &str, options: ReaderOptions) -> Result<Reader, Error> {
        self.pool
            .within_deadline(
                ErrorCode::Unavailable,
                Reader::open(self.pool.clone(), topic, options),
            )
            .await
    }

    /// Begins a transaction. The broker aborts it unless it ends within `timeout`, which may be up to 24 hours.
    pub async fn transaction(&self, timeout: Duration) -> Result<Transaction, Error> {
        Transaction::begin(self.pool.clone(), timeout).await
    }

    /// Opens a fetcher on one partition, which is 0 in a non-partitioned topic. The topic must
    /// exist.
    pub async fn fetcher(&self, topic: &str, partition: u32) -> Result<Fetcher, Error> {
        Fetcher::open(self.pool.clone(), topic, partition).await
    }

    /// Finds the partitions of a topic, which must exist.
    pub(crate) async fn lookup(&self, topic: &str) -> Result<lookup::Topic, Error> {
        self.pool.lookup(topic, false).await
    }

    /// A fetcher on a partition that [`Client::lookup`] has found.
    pub(crate) fn fetcher_on(&self, partition: Placement) -> Fetcher {
        Fetcher::new(self.pool.clone(), partition)
    }
}
