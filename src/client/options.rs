//! The settings of clients, producers, consumers, readers and fetches.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::security::Security;
use crate::auth::Credentials;
use crate::format::batch::MAX_BATCH_MESSAGES;
use crate::protocol::native::MIN_BODY_LIMIT_BYTES;
use crate::types::units::{KIB, MIB};
use crate::types::{KeyHash, SubscriptionType};

/// Longer waits are cut to this, so that adding one to the clock cannot overflow.
pub(super) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A place in a topic. In a partitioned topic it applies to each partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest message that is stored.
    Earliest,
    /// The next message to be sent.
    #[default]
    Latest,
    /// The message at this offset, or the next to be sent if the partition has not reached it.
    Offset(u64),
    /// The first message that the broker stored at or after this time, by its own clock.
    Time(SystemTime),
}

/// Settings for [`Client::connect_with`](super::Client::connect_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    pub(super) timeout: Duration,
    pub(super) partition_refresh: Duration,
    pub(super) security: Security,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            partition_refresh: Duration::from_secs(5),
            security: Security::default(),
        }
    }
}

impl ClientOptions {
    /// The timeout of every call, including reconnects and resends. The default is 30 seconds. A
    /// send's timeout restarts whenever the broker reports that a rate limit is throttling the
    /// send.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(FOREVER), ..self }
    }

    /// Logs in with a JSON web token.
    pub fn token(self, token: impl Into<String>) -> Self {
        let token = token.into();
        self.token_from(move || Ok(token.clone()))
    }

    /// Logs in with a JSON web token that `supply` returns for each new connection. The broker
    /// closes a connection when its token expires, and the client then reconnects with a new token.
    /// `supply` must not block for long.
    pub fn token_from(
        mut self,
        supply: impl Fn() -> std::io::Result<String> + Send + Sync + 'static,
    ) -> Self {
        self.security.credentials = Some(Arc::new(move || supply().map(Credentials::Token)));
        self
    }

    /// Logs in as a user of the broker's password file.
    pub fn password(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        let credentials = Credentials::Password { user: user.into(), password: password.into() };
        self.security.credentials = Some(Arc::new(move || Ok(credentials.clone())));
        self
    }

    /// For a `geminga+tls://` URL: trusts these certificate authorities, given as PEM, in place of
    /// the system's. A broker's self-signed certificate may be given as its own authority.
    pub fn tls_ca(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.security.ca = Some(pem.into());
        self
    }

    /// For a `geminga+tls://` URL: logs in with a certificate chain and its private key, both as
    /// PEM.
    pub fn tls_identity(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.security.identity = Some((chain.into(), key.into()));
        self
    }

    /// How often to look for partitions that have been added. The default is 5 seconds.
    pub fn partition_refresh(self, interval: Duration) -> Self {
        Self { partition_refresh: interval.clamp(Duration::from_millis(10), FOREVER), ..self }
    }
}

/// Settings for a [`Producer`](super::Producer).
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerOptions {
    pub(super) batch_bytes: usize,
    pub(super) batch_messages: u32,
    pub(super) pending_bytes: usize,
    pub(super) key_hash: KeyHash,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            batch_bytes: 128 * KIB,
            batch_messages: MAX_BATCH_MESSAGES,
            pending_bytes: 16 * MIB,
            key_hash: KeyHash::default(),
        }
    }
}

impl ProducerOptions {
    /// The size at which a batch is full: 128 KiB by default, and at most 1 MiB. A larger message
    /// gets a batch to itself.
    pub fn batch_bytes(self, size_bytes: usize) -> Self {
        Self { batch_bytes: size_bytes.min(MIN_BODY_LIMIT_BYTES), ..self }
    }

    /// The count at which a batch is full, from 1 to the default of 16,384.
    pub fn batch_messages(self, count: u32) -> Self {
        Self { batch_messages: count.clamp(1, MAX_BATCH_MESSAGES), ..self }
    }

    /// How many bytes may await receipts before further sends wait. The default is 16 MiB.
    pub fn pending_bytes(self, size_bytes: usize) -> Self {
        Self { pending_bytes: size_bytes, ..self }
    }

    /// The hash that maps a key to a partition. To partition keys as another client library does,
    /// choose that library's hash.
    pub fn key_hash(self, key_hash: KeyHash) -> Self {
        Self { key_hash, ..self }
    }
}

/// Settings for a [`Reader`](super::Reader).
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderOptions {
    pub(super) start: Position,
    pub(super) prefetch_messages: u32,
    pub(super) prefetch_bytes: u32,
    pub(super) compacted: bool,
    pub(super) filter: Option<String>,
    pub(super) creates_topic: bool,
}

impl Default for ReaderOptions {
    fn default() -> Self {
        Self {
            start: Position::Latest,
            prefetch_messages: 1000,
            prefetch_bytes: 4 * MIB as u32,
            compacted: false,
            filter: None,
            creates_topic: true,
        }
    }
}

impl ReaderOptions {
    /// Where to start. The default is [`Position::Latest`].
    pub fn start(self, start: Position) -> Self {
        Self { start, ..self }
    }

    /// Whether to create the topic if it is new, which is the default. Otherwise opening the reader
    /// fails with [`ErrorCode::NotFound`](super::ErrorCode::NotFound).
    pub fn create_topic(self, creates_topic: bool) -> Self {
        Self { creates_topic, ..self }
    }

    /// Whether to read only the latest message of each key, up to the compaction horizon. Compacted
    /// messages outlast the topic's retention. The default is to read every retained message.
    pub fn compacted(self, compacted: bool) -> Self {
        Self { compacted, ..self }
    }

    /// Has the broker deliver only matching messages. A filter is a set of tags such as `created ||
    /// paid`, matched against the property `tag`, or an SQL condition such as `region = 'eu' AND
    /// total > 100`. An invalid filter is refused when the reader is opened.
    pub fn filter(self, filter: impl Into<String>) -> Self {
        Self { filter: Some(filter.into()), ..self }
    }

    /// How many messages of each partition the broker may send ahead: 1,000 by default, and at
    /// least 1. More are asked for when half have been received.
    pub fn prefetch_messages(self, count: u32) -> Self {
        Self { prefetch_messages: count.max(1), ..self }
    }

    /// How many bytes of each partition the broker may send ahead. One batch may overshoot the
    /// limit. The default is 4 MiB.
    pub fn prefetch_bytes(self, size_bytes: u32) -> Self {
        Self { prefetch_bytes: size_bytes.max(1), ..self }
    }
}

/// Settings for a [`Consumer`](super::Consumer).
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerOptions {
    pub(super) reading: ReaderOptions,
    pub(super) kind: SubscriptionType,
    pub(super) name: String,
    pub(super) nack_delay: Duration,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        let reading = ReaderOptions::default();
        Self {
            reading,
            kind: SubscriptionType::Exclusive,
            name: String::new(),
            nack_delay: Duration::from_secs(1),
        }
    }
}

impl ConsumerOptions {
    /// How the subscription's consumers share its messages. The default is exclusive.
    pub fn subscription_type(self, kind: SubscriptionType) -> Self {
        Self { kind, ..self }
    }

    /// Where a new subscription starts. An existing subscription resumes from its cursor. The
    /// default is [`Position::Latest`].
    pub fn start(self, start: Position) -> Self {
        Self { reading: self.reading.start(start), ..self }
    }

    /// See [`ReaderOptions::compacted`]. Skipped messages count as acked. Only exclusive and
    /// failover subscriptions allow this.
    pub fn compacted(self, compacted: bool) -> Self {
        Self { reading: self.reading.compacted(compacted), ..self }
    }

    /// See [`ReaderOptions::filter`]. The filter belongs to the subscription, and messages that do
    /// not match count as acked. A consumer without a filter uses the subscription's filter, and a
    /// consumer with a different filter is refused.
    pub fn filter(self, filter: impl Into<String>) -> Self {
        Self { reading: self.reading.filter(filter), ..self }
    }

    /// The consumer's name in the subscription's statistics. The default is random. A queue policy
    /// assumes that consumers with the same name on a topic's partitions share one prefetch queue.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// See [`ReaderOptions::prefetch_messages`]. Slow work spreads more evenly over a shared
    /// subscription with a small number.
    pub fn prefetch_messages(self, count: u32) -> Self {
        Self { reading: self.reading.prefetch_messages(count), ..self }
    }

    /// See [`ReaderOptions::prefetch_bytes`].
    pub fn prefetch_bytes(self, size_bytes: u32) -> Self {
        Self { reading: self.reading.prefetch_bytes(size_bytes), ..self }
    }

    /// How long a nacked message waits before it is redelivered. The default is 1 second.
    pub fn nack_delay(self, delay: Duration) -> Self {
        Self { nack_delay: delay.min(FOREVER), ..self }
    }
}

/// Limits for one [`Fetcher::fetch`](super::Fetcher::fetch).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct FetchOptions {
    pub(super) max_messages: u32,
    pub(super) max_bytes: u32,
    pub(super) wait: Duration,
}

impl Default for FetchOptions {
    fn default() -> Self {
        Self { max_messages: u32::MAX, max_bytes: MIB as u32, wait: Duration::ZERO }
    }
}

impl FetchOptions {
    /// The most messages to return, and at least 1. By default only the size limits a fetch.
    pub fn max_messages(self, count: u32) -> Self {
        Self { max_messages: count.max(1), ..self }
    }

    /// The most bytes to return, though the first message comes whatever its size.
    /// The default is 1 MiB.
    pub fn max_bytes(self, size_bytes: u32) -> Self {
        Self { max_bytes: size_bytes, ..self }
    }

    /// How long the broker waits for a message when there is none: by default not at all, and at
    /// most 60 seconds.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait: wait.min(Duration::from_secs(60)), ..self }
    }
}
