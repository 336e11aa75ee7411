//! Sending: routing messages to partitions, and waiting for room and for receipts.

mod partition_sender;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Duration, Instant};

use super::operations::Operations;
use super::pool::{ConnectionKey, Pool};
use super::{Error, Outgoing, ProducerOptions, lock};
use crate::types::units::KIB;
use crate::types::{ErrorCode, Placement, ProducerId, Refusal};
use partition_sender::PartitionSender;

/// After queueing this much, a sender lets other tasks run, among them those that do the sending.
const YIELD_EVERY_BYTES: usize = 256 * KIB;
/// The bytes that each message adds to the yield count, beyond its own size.
const MESSAGE_EFFORT_BYTES: usize = 32;

/// Sends messages to a topic. A message's key chooses its partition, and messages without a key are
/// sent round-robin.
///
/// A message is sent at once when its partition is idle, and is batched while earlier messages are
/// in flight. After a broken connection or a broker crash, the producer resends every message that
/// has no receipt, and the broker deduplicates the resends.
///
/// Dropping a producer abandons the messages that have no receipt yet, so call [`Producer::close`].
///
/// ```
/// use geminga::client::{Client, Outgoing, ProducerOptions};
///
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/broker.rs"));
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), geminga::client::Error> {
/// # let broker = Broker::start();
/// # let client = Client::connect(&broker.url).await?;
/// let producer = client.producer("readings", ProducerOptions::default()).await?;
///
/// // For throughput, queue many and wait once.
/// for reading in 0..1000u32 {
///     producer.enqueue(Outgoing::new(&reading.to_le_bytes()).property("unit", "mV")).await?;
/// }
/// producer.flush().await?;
///
/// // Or wait for each.
/// let receipt = producer.send(Outgoing::null()).await?;
/// assert_eq!(receipt.offset, Some(1000));
/// producer.close().await?;
/// # Ok(())
/// # }
/// ```
pub struct Producer {
    shared: Arc<Shared>,
    watcher: AbortHandle,
}

struct Shared {
    pool: Arc<Pool>,
    topic: String,
    is_persistent: bool,
    id: ProducerId,
    options: ProducerOptions,
    state: Mutex<State>,
    /// Notified when a batch succeeds or fails.
    settled: Notify,
}

#[derive(Default)]
struct State {
    partition_senders: Vec<PartitionSender>,
    tasks: Vec<AbortHandle>,
    next_sender: usize,
    pending_bytes: usize,
    bytes_since_yield: usize,
    max_message_bytes: usize,
    /// The first failure that no flush has reported.
    failure: Option<Error>,
    dropped: bool,
}

/// What came of one batch.
#[derive(Debug)]
struct Outcome {
    partition: u32,
    first_offset: OnceLock<Result<Option<u64>, Error>>,
    known: Notify,
}

impl Outcome {
    async fn wait(&self) {
        let known = self.known.notified();
        if self.first_offset.get().is_none() {
            known.await;
        }
    }
}

/// Confirms that a message is durable or, for a non-persistent topic, that the broker received it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The message's partition, which is 0 in a non-partitioned topic.
    pub partition: u32,
    /// The message's offset. `None` if the broker deduplicated a resend, or if the topic is a
    /// router.
    pub offset: Option<u64>,
}

/// The pending result of a queued message. Dropping this value does not cancel the send.
#[derive(Clone, Debug)]
pub struct PendingSend {
    outcome: Arc<Outcome>,
    index: u32,
}

impl PendingSend {
    /// The partition that the message is sent to.
    pub fn partition(&self) -> u32 {
        self.outcome.partition
    }

    /// The result of the send, or `None` while the send is pending.
    pub fn outcome(&self) -> Option<Result<Receipt, Error>> {
        Some(self.outcome.first_offset.get()?.clone().map(|first_offset| Receipt {
            partition: self.outcome.partition,
            offset: first_offset.map(|first| first + u64::from(self.index)),
        }))
    }

    /// Waits until the message is durable, is refused, or times out.
    pub async fn receipt(&self) -> Result<Receipt, Error> {
        self.outcome.wait().await;
        self.outcome().expect("it is set before it is announced")
    }
}

impl Producer {
    pub(super) async fn open(
        pool: Arc<Pool>,
        topic: &str,
        options: ProducerOptions,
    ) -> Result<Self, Error> {
        let topic = pool.lookup(topic, true).await?;
        let max_message_bytes =
            pool.retry(|| pool.connection(ConnectionKey::default())).await?.max_message_bytes;
        let random =
            || u128::from(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()));
        // Starting anywhere spreads producers that send only a message or two.
        let next_sender = fastrand::usize(..topic.partitions.len());
        let shared = Arc::new(Shared {
            pool,
            topic: topic.name.clone(),
            is_persistent: topic.is_persistent(),
            id: ProducerId(random() << 64 | random()),
            options,
            state: Mutex::new(State { max_message_bytes, next_sender, ..State::default() }),
            settled: Notify::new(),
        });
        topic.partitions.iter().for_each(|partition| shared.add_sender(*partition));
        let watching = shared.clone();
        let watcher = tokio::spawn(async move {
            watching.pool.watch_partitions(topic, |added| watching.add_sender(added)).await
        });
        Ok(Self { shared, watcher: watcher.abort_handle() })
    }

    /// The broker's limit on a message, which counts its payload, its key, and its properties with
    /// 8 bytes more for each.
    pub fn max_message_bytes(&self) -> usize {
        lock(&self.shared.state).max_message_bytes
    }

    /// Sends a message and waits for its receipt.
    pub async fn send(&self, message: Outgoing<'_>) -> Result<Receipt, Error> {
        let sending = async { self.enqueue(message).await?.receipt().await };
        // The extra 20 ms let an inner step time out first, because its error gives the cause.
        let began = Instant::now() + Duration::from_millis(20);
        tokio::select! {
            biased;
            outcome = sending => outcome,
            () = self.shared.time_out(began) => Err(self.shared.pool.gave_up(ErrorCode::OutcomeUnknown, None)),
        }
    }

    /// Queues a message, and waits only while the producer is at its `pending_bytes` limit. If this
    /// call is cancelled, the message was not queued. Messages of one partition are stored in the
    /// order of these calls.
    pub async fn enqueue(&self, message: Outgoing<'_>) -> Result<PendingSend, Error> {
        self.enqueue_in(message, None).await
    }

    pub(super) async fn enqueue_in(
        &self,
        message: Outgoing<'_>,
        transaction: Option<&Arc<Operations>>,
    ) -> Result<PendingSend, Error> {
        let mut began = None;
        loop {
            if let Some(outcome) = self.shared.try_enqueue(&message, transaction) {
                return outcome;
            }
            let settled = self.shared.settled.notified();
            if self.shared.has_room(&lock(&self.shared.state)) {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                biased;
                () = settled => {}
                () = self.shared.time_out(*began.get_or_insert_with(Instant::now)) => return Err(self.shared.pool.gave_up(ErrorCode::Unavailable, None)),
            }
        }
    }

    /// Waits for the results of all messages queued so far. Fails if any message has failed since
    /// the last flush, unless that message is part of a transaction.
    pub async fn flush(&self) -> Result<(), Error> {
        let last: Vec<_> = lock(&self.shared.state)
            .partition_senders
            .iter()
            .filter_map(PartitionSender::last_outcome)
            .collect();
        for outcome in last {
            outcome.wait().await;
        }
        lock(&self.shared.state).failure.take().map_or(Ok(()), Err)
    }

    /// Flushes, and then closes the producer.
    pub async fn close(self) -> Result<(), Error> {
        self.flush().await
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.watcher.abort();
        let state = &mut *lock(&self.shared.state);
        state.dropped = true;
        state.tasks.iter().for_each(AbortHandle::abort);
        let dropped = Error::unavailable("the producer was dropped before the receipt came");
        (0..state.partition_senders.len()).for_each(|index| state.fail_sender(index, &dropped));
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("topic", &self.shared.topic).finish_non_exhaustive()
    }
}

impl Shared {
    fn add_sender(self: &Arc<Self>, partition: Placement) {
        let mut state = lock(&self.state);
        if !state.dropped {
            let index = state.partition_senders.len();
            let partition_sender = PartitionSender::new(partition);
            state.partition_senders.push(partition_sender);
            state
                .tasks
                .push(tokio::spawn(partition_sender::run(self.clone(), index)).abort_handle());
        }
    }

    /// Sleeps until a call's deadline. The timeout restarts whenever the broker reports throttling.
    async fn time_out(&self, mut since: Instant) {
        loop {
            tokio::time::sleep_until(since + self.pool.options.timeout).await;
            match lock(&self.state)
                .partition_senders
                .iter()
                .filter_map(PartitionSender::throttled_at)
                .max()
            {
                Some(at) if at > since => since = at,
                _ => return,
            }
        }
    }

    fn has_room(&self, state: &State) -> bool {
        state.pending_bytes == 0 || state.pending_bytes < self.options.pending_bytes
    }

    /// `None` means that the caller must wait for room, or let other tasks run.
    fn try_enqueue(
        &self,
        message: &Outgoing<'_>,
        transaction: Option<&Arc<Operations>>,
    ) -> Option<Result<PendingSend, Error>> {
        let (deliver_at_ms, partition) = (message.deliver_at_ms, message.partition);
        if deliver_at_ms.is_some() && !self.is_persistent {
            return Some(Err(Refusal::cannot_delay(&self.topic).into()));
        }
        let (message, state) = (message.view(), &mut *lock(&self.state));
        if let Err(refusal) = message.check_size(state.max_message_bytes) {
            return Some(Err(refusal.into()));
        }
        if !self.has_room(state) || state.bytes_since_yield >= YIELD_EVERY_BYTES {
            state.bytes_since_yield = 0;
            return None;
        }
        let index = match (partition, message.key) {
            (Some(index), _) if index as usize >= state.partition_senders.len() => {
                let message = format!(
                    "{} has no partition {index}; choose 0 to {}",
                    self.topic,
                    state.partition_senders.len() - 1
                );
                return Some(Err(Error::new(ErrorCode::NotFound, message)));
            }
            (Some(index), _) => index as usize,
            (None, Some(key)) => {
                self.options.key_hash.of(key) as usize % state.partition_senders.len()
            }
            (None, None) => {
                state.next_sender = if state.next_sender + 1 < state.partition_senders.len() {
                    state.next_sender + 1
                } else {
                    0
                };
                state.next_sender
            }
        };
        let pending = state.partition_senders[index].push(
            &message,
            deliver_at_ms,
            transaction,
            &self.options,
            self.pool.options.timeout,
        );
        if pending.is_ok() {
            state.pending_bytes += message.encoded_len();
            state.bytes_since_yield += message.encoded_len() + MESSAGE_EFFORT_BYTES;
        }
        Some(pending)
    }
}
