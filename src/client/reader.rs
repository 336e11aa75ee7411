//! Receiving without a subscription.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::feed::Feed;
use super::pool::Pool;
use super::{ConsumerOptions, Error, Message, Position, ReaderOptions};

/// Reads every partition of a topic, each in order. The reader tracks its own position, also across
/// reconnects, and the broker stores nothing for it.
///
/// ```
/// use std::time::Duration;
/// use geminga::client::{Client, Outgoing, Position, ReaderOptions};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/broker.rs"));
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), geminga::client::Error> {
/// # let broker = Broker::start();
/// # let client = Client::connect(&broker.url).await?;
/// # let producer = client.producer("audit", Default::default()).await?;
/// for event in ["created", "paid", "shipped"] {
///     producer.send(Outgoing::new(event)).await?;
/// }
/// let reader = client.reader("audit", ReaderOptions::default().start(Position::Offset(1))).await?;
/// let event = reader.receive(Duration::from_secs(10)).await?.expect("an event");
/// assert_eq!(event.payload(), Some(&b"paid"[..]));
/// # Ok(())
/// # }
/// ```
pub struct Reader {
    feed: Feed,
}

impl Reader {
    pub(super) async fn open(
        pool: Arc<Pool>,
        topic: &str,
        reading: ReaderOptions,
    ) -> Result<Self, Error> {
        Ok(Self {
            feed: Feed::open(
                pool,
                topic,
                None,
                ConsumerOptions { reading, ..ConsumerOptions::default() },
            )
            .await?,
        })
    }

    /// The next message, or `None` if none comes within `wait`.
    /// It fails as [`Consumer::receive`](super::Consumer::receive) does.
    pub async fn receive(&self, wait: Duration) -> Result<Option<Message>, Error> {
        self.feed.receive(wait).await
    }

    /// The next message, if one has arrived.
    pub fn try_receive(&self) -> Result<Option<Message>, Error> {
        self.feed.try_receive()
    }

    /// Continues reading from another position.
    pub async fn seek(&self, position: Position) -> Result<(), Error> {
        self.feed.seek(position).await
    }

    /// How long all partitions have been continuously connected, or `None` while any is
    /// disconnected.
    pub fn connected_for(&self) -> Option<Duration> {
        self.feed.connected_for()
    }

    /// Each partition's index, and the offset that reading has reached.
    pub(crate) fn positions(&self) -> Vec<(u32, u64)> {
        self.feed.positions()
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("topic", &self.feed.topic()).finish_non_exhaustive()
    }
}
