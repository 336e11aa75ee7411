//! Pulling from one partition.

use std::sync::Arc;
use std::time::SystemTime;

use super::message::Origin;
use super::pool::Pool;
use super::{Error, ErrorCode, FetchOptions, Message, Position};
use crate::protocol::native::client::{Outbound, Reply};
use crate::types::Placement;

/// Fetches messages from one partition by offset. The caller tracks the position. Fetches are
/// stateless, so each chunk of a chunked Pulsar message is returned separately, with the property
/// `geminga.chunk`.
///
/// ```
/// use std::time::Duration;
/// use geminga::client::{Client, FetchOptions, Outgoing};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/broker.rs"));
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), geminga::client::Error> {
/// # let broker = Broker::start();
/// # let client = Client::connect(&broker.url).await?;
/// # let producer = client.producer("clicks", Default::default()).await?;
/// producer.send(Outgoing::new("/home")).await?;
///
/// let fetcher = client.fetcher("clicks", 0).await?;
/// let fetched = fetcher.fetch(0, FetchOptions::default().wait(Duration::from_secs(5))).await?;
/// assert_eq!((fetched.messages.len(), fetched.next_offset), (1, 1));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Fetcher {
    pool: Arc<Pool>,
    partition: Placement,
}

/// What one fetch returned.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fetched {
    /// The messages, in offset order. There may be fewer than the limits allow, and none if the
    /// wait timed out.
    pub messages: Vec<Message>,
    /// Where the next fetch should start.
    pub next_offset: u64,
    /// The offset that the partition's next message will get.
    pub end_offset: u64,
}

impl Fetcher {
    pub(super) fn new(pool: Arc<Pool>, partition: Placement) -> Self {
        Self { pool, partition }
    }

    pub(super) async fn open(pool: Arc<Pool>, topic: &str, index: u32) -> Result<Self, Error> {
        let topic = pool.lookup(topic, false).await?;
        let partition = topic.partitions.iter().find(|partition| partition.index == index).copied();
        let missing = || {
            Error::new(
                ErrorCode::NotFound,
                format!("topic {} has no partition {index}", topic.name),
            )
        };
        Ok(Self::new(pool, partition.ok_or_else(missing)?))
    }

    /// Returns messages from `offset` on. An offset beyond the end means the end.
    pub async fn fetch(&self, offset: u64, options: FetchOptions) -> Result<Fetched, Error> {
        let FetchOptions { max_messages, max_bytes, wait } = options;
        let started = std::time::Instant::now();
        let fetch = || {
            let wait_ms = wait.saturating_sub(started.elapsed()).as_micros().div_ceil(1000) as u32;
            Outbound::Fetch {
                partition: self.partition.id,
                offset,
                max_messages,
                max_bytes,
                wait_ms,
            }
        };
        let Reply::Fetched { runs, next_offset, end_offset } =
            self.pool.ask(self.partition, wait, fetch).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let origin = Origin {
            id: self.partition.id,
            index: self.partition.index,
            partition_feed: u32::MAX,
            generation: 0,
        };
        let mut messages = Vec::new();
        for mut run in runs {
            while run.count > 0 {
                messages.push(Message::take(&mut run, origin)?);
            }
        }
        Ok(Fetched { messages, next_offset, end_offset })
    }

    /// The offset of the first message stored at or after `time`, or the end if there is none.
    pub async fn offset_at(&self, time: SystemTime) -> Result<u64, Error> {
        self.pool.resolve(self.partition, Position::Time(time)).await
    }
}
