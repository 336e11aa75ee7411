//! One partition of a producer: its batches, and the task that gets them to the broker.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::{Outcome, PendingSend, Shared, State};
use crate::client::connection::{Channel, Connection, Sender};
use crate::client::operations::{Operation, Operations};
use crate::client::pool::{Backoff, ConnectionKey};
use crate::client::{Error, ProducerOptions, lock};
use crate::format::batch::{self, MessageView};
use crate::protocol::native::client::Outbound;
use crate::types::transaction::TransactionId;
use crate::types::{ErrorCode, Placement, TopicName, crc32c};

/// With this many batches in flight, the next batch is sent only when full. This gives batching
/// under load without a linger timer.
const EAGER_BATCHES: usize = 2;

struct Header {
    sequence: u64,
    count: u32,
    largest_bytes: usize,
    deliver_at_ms: Option<u64>,
    /// Present if the batch is part of a transaction.
    operation: Option<Operation>,
    deadline: Instant,
    outcome: Arc<Outcome>,
}

impl Header {
    fn transaction(&self) -> Option<TransactionId> {
        self.operation.as_ref().map(Operation::transaction)
    }
}

/// A batch that takes no more messages, and is kept for resending until it has an outcome.
struct Sealed {
    header: Header,
    body: Bytes,
    checksum: u32,
    /// How many sends of this batch, each on a different handle, a broker may have stored.
    exposed: u32,
}

/// A producer's batches for one partition.
pub struct PartitionSender {
    partition: Placement,
    filling: Option<(Header, Vec<u8>)>,
    /// Oldest first, until each has its outcome.
    sealed: VecDeque<Sealed>,
    /// The present handle.
    sender: Option<Sender>,
    /// How many of the `sealed` batches have been sent on the current handle.
    sent: usize,
    next_sequence: u64,
    /// The size of the last batch, as a guess at the next.
    last_bytes: usize,
    wake: Arc<Notify>,
    /// A receipt has come since the handle was opened.
    has_worked: bool,
    /// The latest retryable error, which explains a timeout.
    trouble: Option<Error>,
    /// The permanent error that has stopped this sender.
    refused: Option<Error>,
}

impl PartitionSender {
    pub fn new(partition: Placement) -> Self {
        Self {
            partition,
            filling: None,
            sealed: VecDeque::new(),
            sender: None,
            has_worked: false,
            sent: 0,
            next_sequence: 0,
            last_bytes: 0,
            wake: Arc::default(),
            trouble: None,
            refused: None,
        }
    }

    pub fn push(
        &mut self,
        message: &MessageView<'_>,
        deliver_at_ms: Option<u64>,
        transaction: Option<&Arc<Operations>>,
        options: &ProducerOptions,
        timeout: Duration,
    ) -> Result<PendingSend, Error> {
        if let Some(error) = &self.refused {
            return Err(error.clone());
        }
        let size_bytes = message.encoded_len();
        if self.filling.as_ref().is_some_and(|(header, body)| {
            header.deliver_at_ms != deliver_at_ms
                || header.transaction() != transaction.map(|one| one.id)
                || body.len() + size_bytes > options.batch_bytes
        }) {
            self.send_full();
        }
        let is_new = self.filling.is_none();
        let (header, body) = self.filling.get_or_insert_with(|| {
            let outcome = Arc::new(Outcome {
                partition: self.partition.index,
                first_offset: Default::default(),
                known: Notify::new(),
            });
            let header = Header {
                sequence: self.next_sequence,
                count: 0,
                largest_bytes: 0,
                deliver_at_ms,
                operation: transaction.map(Operations::start),
                deadline: Instant::now() + timeout,
                outcome,
            };
            (header, Vec::with_capacity(size_bytes.max(self.last_bytes.min(options.batch_bytes))))
        });
        message.encode(body);
        let pending = PendingSend { outcome: header.outcome.clone(), index: header.count };
        header.count += 1;
        header.largest_bytes = header.largest_bytes.max(message.size_bytes());
        self.next_sequence += 1;
        if header.count >= options.batch_messages {
            self.send_full();
        } else if is_new && self.sealed.len() < EAGER_BATCHES {
            // The task sends the batch, with any messages that the caller adds before the task
            // runs.
            self.wake.notify_one();
        }
        Ok(pending)
    }

    fn seal(&mut self) {
        if let Some((header, body)) = self.filling.take() {
            self.last_bytes = body.len();
            self.sealed.push_back(Sealed {
                header,
                checksum: crc32c(&body),
                body: body.into(),
                exposed: 0,
            });
        }
    }

    fn send_full(&mut self) {
        self.seal();
        self.send_sealed();
        if self.sent < self.sealed.len() {
            self.wake.notify_one();
        }
    }

    /// Sends the sealed batches, if connected. Stops at a batch with a message over the broker's
    /// limit.
    fn send_sealed(&mut self) {
        let Some(sender) = &self.sender else { return };
        for Sealed { header, body, checksum, exposed } in self.sealed.range_mut(self.sent..) {
            if header.largest_bytes > sender.connection.max_message_bytes {
                return;
            }
            let send = Outbound::Send {
                sequence: header.sequence,
                count: header.count,
                checksum: *checksum,
                deliver_at_ms: header.deliver_at_ms,
                transaction: header.transaction(),
                body: body.clone(),
            };
            sender.send(send, false);
            *exposed += 1;
            self.sent += 1;
        }
    }

    fn headers(&self) -> impl DoubleEndedIterator<Item = &Header> {
        self.sealed
            .iter()
            .map(|sealed| &sealed.header)
            .chain(self.filling.iter().map(|(header, _)| header))
    }

    pub fn throttled_at(&self) -> Option<Instant> {
        self.sender.as_ref()?.connection.throttled_at()
    }

    pub fn last_outcome(&self) -> Option<Arc<Outcome>> {
        self.headers().next_back().map(|header| header.outcome.clone())
    }
}

impl State {
    /// Gives a partition's oldest batch its outcome.
    fn settle(&mut self, index: usize, outcome: Result<Option<u64>, Error>) {
        let partition_sender = &mut self.partition_senders[index];
        let Some(batch) = partition_sender.sealed.pop_front() else { return };
        partition_sender.sent = partition_sender.sent.saturating_sub(1);
        self.pending_bytes -= batch.body.len();
        match (batch.header.operation, &outcome) {
            (Some(operation), _) => operation.settle(outcome.clone().map(drop)),
            (None, Err(error)) => _ = self.failure.get_or_insert_with(|| error.clone()),
            (None, Ok(_)) => {}
        }
        batch.header.outcome.first_offset.get_or_init(|| outcome);
        batch.header.outcome.known.notify_waiters();
    }

    /// Fails the oldest batches if they are part of a transaction, which the broker may have refused while the producer
    /// can go on. Returns whether that may be so.
    fn fail_oldest_transaction(&mut self, index: usize, error: &Error) -> bool {
        let oldest =
            |state: &Self| state.partition_senders[index].sealed.front()?.header.transaction();
        let refused = oldest(self);
        while refused.is_some() && oldest(self) == refused {
            self.settle(index, Err(error.clone()));
        }
        refused.is_some() || error.code() == ErrorCode::TransactionClosed
    }

    /// Fails every batch of a partition. Newer batches fail together with the oldest, so that a
    /// caller who resends the messages can keep their order.
    pub(super) fn fail_sender(&mut self, index: usize, error: &Error) {
        self.partition_senders[index].seal();
        let unknown = Error::new(
            ErrorCode::OutcomeUnknown,
            format!("{error}; the message may or may not be stored"),
        );
        while let Some(batch) = self.partition_senders[index].sealed.front() {
            // Nothing is stored in a topic that no longer exists.
            let may_be_stored = batch.exposed > 0 && error.code() != ErrorCode::NotFound;
            self.settle(index, Err(if may_be_stored { unknown.clone() } else { error.clone() }));
        }
    }
}

pub(super) async fn run(shared: Arc<Shared>, index: usize) {
    let refused = tokio::select! {
        refused = stay_connected(&shared, index) => refused,
        never = enforce_deadlines(&shared, index) => match never {},
    };
    let mut state = lock(&shared.state);
    state.fail_sender(index, &refused);
    state.partition_senders[index].refused = Some(refused);
    shared.settled.notify_waiters();
}

async fn enforce_deadlines(shared: &Shared, index: usize) -> Infallible {
    loop {
        let next = {
            let (mut state, now) = (lock(&shared.state), Instant::now());
            let partition_sender = &state.partition_senders[index];
            let put_off =
                partition_sender.throttled_at().map(|at| at + shared.pool.options.timeout);
            let oldest = partition_sender
                .headers()
                .next()
                .map(|oldest| put_off.into_iter().fold(oldest.deadline, Instant::max));
            match oldest {
                Some(deadline) if deadline > now => deadline,
                Some(_) => {
                    let error = shared
                        .pool
                        .gave_up(ErrorCode::Unavailable, partition_sender.trouble.as_ref());
                    state.fail_sender(index, &error);
                    shared.settled.notify_waiters();
                    continue;
                }
                // Whatever comes next has a later deadline than this.
                None => now + shared.pool.options.timeout.max(Duration::from_millis(10)),
            }
        };
        sleep_until(next).await;
    }
}

/// Returns only when the broker refuses for good.
async fn stay_connected(shared: &Arc<Shared>, index: usize) -> Error {
    let partition = lock(&shared.state).partition_senders[index].partition;
    let open = |connection: Arc<Connection>| async move {
        connection
            .open_handle(Outbound::OpenProducer { partition: partition.id, producer: shared.id })
            .await
    };
    let tenant =
        shared.topic.parse::<TopicName>().ok().map(|name| name.namespace().tenant().to_owned());
    let (mut backoff, mut shard, mut is_first) = (Backoff::default(), partition.shard, true);
    loop {
        let line = ConnectionKey { shard: Some(shard), produces_for: tenant.clone() };
        let mut opened = shared.pool.on_shard(line, open).await;
        if !std::mem::take(&mut is_first) && opened.is_ok() {
            opened = shared
                .pool
                .check_shard(&shared.topic, Placement { shard, ..partition })
                .await
                .and(opened);
        }
        let was_open = opened.is_ok();
        let Err(error) = match opened {
            Ok((mut channel, ..)) => {
                let lost = exchange(shared, index, &mut channel).await;
                // When the broker closes a handle, no batch after the last receipt was stored.
                let partition_sender = &mut lock(&shared.state).partition_senders[index];
                let unstored = if channel.was_closed { partition_sender.sent } else { 0 };
                partition_sender
                    .sealed
                    .iter_mut()
                    .take(unstored)
                    .for_each(|batch| batch.exposed -= 1);
                partition_sender.sender = None;
                if partition_sender.has_worked {
                    backoff = Backoff::default();
                }
                lost
            }
            Err(error) => Err(error),
        };
        if matches!(error.code(), ErrorCode::QuotaExceeded | ErrorCode::Unroutable) {
            // Queued messages fail now. Later sends succeed once there is quota or a route again.
            lock(&shared.state).fail_sender(index, &error);
            shared.settled.notify_waiters();
        } else if !error.is_retryable() {
            if !was_open || !lock(&shared.state).fail_oldest_transaction(index, &error) {
                return error;
            }
            shared.settled.notify_waiters();
        }
        lock(&shared.state).partition_senders[index].trouble = Some(error);
        backoff.wait().await;
        shard = shared.pool.shard_of(&shared.topic, partition).await;
    }
}

/// Sends partial batches until the handle is lost. A full batch is sent by the caller that fills
/// it.
async fn exchange(
    shared: &Arc<Shared>,
    index: usize,
    channel: &mut Channel,
) -> Result<Infallible, Error> {
    // A weak reference avoids a cycle between the connection and the producer.
    let producer = Arc::downgrade(shared);
    channel.on_receipt(Arc::new(move |sequence, first_offset| {
        producer.upgrade().inspect(|shared| take_receipt(shared, index, sequence, first_offset));
    }));
    let wake = {
        let mut state = lock(&shared.state);
        state.max_message_bytes = channel.sender.connection.max_message_bytes;
        let partition_sender = &mut state.partition_senders[index];
        partition_sender.sender = Some(channel.sender.clone());
        partition_sender.sent = 0;
        partition_sender.has_worked = false;
        partition_sender.wake.clone()
    };
    loop {
        send_due(shared, index, channel.sender.connection.max_message_bytes);
        tokio::select! {
            biased;
            event = channel.next() => drop(event?),
            () = wake.notified() => {}
        }
    }
}

fn take_receipt(shared: &Shared, index: usize, sequence: u64, first_offset: Option<u64>) {
    let mut state = lock(&shared.state);
    let partition_sender = &mut state.partition_senders[index];
    partition_sender.trouble = None;
    partition_sender.has_worked = true;
    // Any other receipt is for a batch that has reached its deadline.
    if partition_sender.sealed.front().is_some_and(|oldest| oldest.header.sequence == sequence) {
        state.settle(index, Ok(first_offset));
        shared.settled.notify_waiters();
    }
    let partition_sender = &state.partition_senders[index];
    if partition_sender.sent < partition_sender.sealed.len()
        || (partition_sender.filling.is_some() && partition_sender.sent < EAGER_BATCHES)
    {
        partition_sender.wake.notify_one();
    }
}

fn send_due(shared: &Shared, index: usize, limit_bytes: usize) {
    let mut state = lock(&shared.state);
    let partition_sender = &mut state.partition_senders[index];
    if partition_sender.sealed.len() < EAGER_BATCHES {
        partition_sender.seal();
    }
    partition_sender.send_sealed();
    // The broker has restarted with a lower limit. Outcomes come in order, so this waits for its
    // turn.
    if let Some(oldest) = partition_sender.sealed.front().filter(|_| partition_sender.sent == 0) {
        let error = batch::too_large(oldest.header.largest_bytes, limit_bytes).into();
        state.fail_sender(index, &error);
        shared.settled.notify_waiters();
    }
}
