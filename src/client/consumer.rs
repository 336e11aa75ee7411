//! Receiving from a subscription, and acknowledging.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::feed::{Command, Feed};
use super::operations::Operations;
use super::pool::Pool;
use super::{ConsumerOptions, Error, ErrorCode, Message, Position};

/// A consumer on a subscription. Delivery is at least once: messages that are unacked when a
/// consumer disconnects are redelivered, to the same consumer or to another.
///
/// Call [`Consumer::close`] when done. Dropping a consumer sends its last acks without waiting.
///
/// ```
/// use std::time::Duration;
/// use geminga::client::{Client, ConsumerOptions, Outgoing, SubscriptionType};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/broker.rs"));
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), geminga::client::Error> {
/// # let broker = Broker::start();
/// # let client = Client::connect(&broker.url).await?;
/// # let producer = client.producer("jobs", Default::default()).await?;
/// let options = ConsumerOptions::default()
///     .subscription_type(SubscriptionType::Shared)
///     .nack_delay(Duration::from_millis(10));
/// let worker = client.consumer("jobs", "workers", options).await?;
/// producer.send(Outgoing::new("resize cat.png")).await?;
///
/// while let Some(job) = worker.receive(Duration::from_secs(10)).await? {
///     if job.redelivery_count() == 0 {
///         worker.nack(&job); // Not now.
///     } else {
///         worker.ack_confirmed(&job).await?; // Done, and it will never come again.
///         break;
///     }
/// }
/// worker.close().await?;
/// # Ok(())
/// # }
/// ```
pub struct Consumer {
    feed: Feed,
}

impl Consumer {
    pub(super) async fn open(
        pool: Arc<Pool>,
        topic: &str,
        subscription: &str,
        options: ConsumerOptions,
    ) -> Result<Self, Error> {
        Ok(Self { feed: Feed::open(pool, topic, Some(subscription), options).await? })
    }

    /// Returns the next message, or `None` if none arrives within `wait`. Cancelling the call loses
    /// no message.
    ///
    /// Fails with [`ErrorCode::Unavailable`] once calls have waited for an unreachable partition
    /// for the client's timeout. The consumer keeps reconnecting, so you can call `receive` again.
    pub async fn receive(&self, wait: Duration) -> Result<Option<Message>, Error> {
        self.feed.receive(wait).await
    }

    /// The next message, if one has arrived.
    pub fn try_receive(&self) -> Result<Option<Message>, Error> {
        self.feed.try_receive()
    }

    /// Acknowledges one message that this consumer received, without waiting. Acks are sent in
    /// batches as soon as the runtime is free. An ack for a message received before a seek is
    /// ignored.
    pub fn ack(&self, message: &Message) {
        self.feed.with_partition(message, |partition_feed| partition_feed.ack(message.offsets()));
    }

    /// Returns `None` if the consumer has not delivered the message since its last seek.
    pub(super) fn ack_in(&self, message: &Message, transaction: &Arc<Operations>) -> Option<()> {
        self.feed.with_partition(message, |partition_feed| {
            partition_feed.ack_in(message.offsets(), transaction)
        })
    }

    /// Acknowledges a message and waits until that is durable.
    pub async fn ack_confirmed(&self, message: &Message) -> Result<(), Error> {
        let answer = self.feed.with_partition(message, |partition_feed| {
            partition_feed.ack(message.offsets());
            partition_feed.command(Command::ConfirmAcks)
        });
        let moved = || {
            Error::new(
                ErrorCode::Superseded,
                "the subscription was moved after this message was delivered",
            )
        };
        self.feed.await_answers(vec![answer.ok_or_else(moved)?], ErrorCode::OutcomeUnknown).await
    }

    /// Acknowledges a message and every earlier one of its partition, without waiting. Only
    /// exclusive and failover subscriptions allow this.
    pub fn ack_cumulative(&self, message: &Message) -> Result<(), Error> {
        let kind = self.feed.options().kind;
        if !kind.allows_cumulative_acks() {
            return Err(Error::new(
                ErrorCode::NotAllowed,
                format!("a {kind} subscription's messages must be acked one by one"),
            ));
        }
        self.feed.with_partition(message, |partition_feed| partition_feed.ack_through(message));
        Ok(())
    }

    /// Waits until every ack made so far is durable.
    pub async fn confirm_acks(&self) -> Result<(), Error> {
        self.feed.command_all(|_| Command::ConfirmAcks, ErrorCode::OutcomeUnknown).await
    }

    /// Negatively acknowledges a message. The message is redelivered after
    /// [`ConsumerOptions::nack_delay`], so later messages can overtake it.
    pub fn nack(&self, message: &Message) {
        self.feed.with_partition(message, |partition_feed| {
            partition_feed.nack(message.offsets(), self.feed.options().nack_delay)
        });
    }

    /// Sends a message to the subscription's dead-letter topic, without waiting. A subscription
    /// with a delivery limit has a default dead-letter topic. Without a dead-letter topic, the
    /// message counts as acked. If the connection breaks first, the message is redelivered.
    pub fn reject(&self, message: &Message) {
        self.feed
            .with_partition(message, |partition_feed| partition_feed.reject(message.offsets()));
    }

    /// Moves the subscription's cursor, durably and for all its consumers. Messages before the
    /// position then count as acked, and all others as unacked. Partitions move independently, so
    /// after a failure some may have moved.
    pub async fn seek(&self, position: Position) -> Result<(), Error> {
        self.feed.seek(position).await
    }

    /// How long all partitions have been continuously connected, or `None` while any is
    /// disconnected. Use this to tell an idle topic from an unreachable broker.
    pub fn connected_for(&self) -> Option<Duration> {
        self.feed.connected_for()
    }

    /// Each partition's index, and the offset that reading has reached.
    pub(crate) fn positions(&self) -> Vec<(u32, u64)> {
        self.feed.positions()
    }

    /// Waits until every ack is durable, and leaves the subscription.
    pub async fn close(self) -> Result<(), Error> {
        let close = async {
            self.confirm_acks().await?;
            self.feed.command_all(|_| Command::Close, ErrorCode::OutcomeUnknown).await
        };
        self.feed.pool().within_deadline(ErrorCode::OutcomeUnknown, close).await
    }

    /// Deletes the subscription. The broker refuses while the subscription has other consumers.
    pub async fn unsubscribe(self) -> Result<(), Error> {
        self.feed.command_all(|_| Command::Unsubscribe, ErrorCode::OutcomeUnknown).await
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("topic", &self.feed.topic()).finish_non_exhaustive()
    }
}
