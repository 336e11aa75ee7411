//! One partition of a producer: its batches, and the task that gets them to the broker.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::{Outcome, PendingSend, Shared, State};
use crate::broker::{Batch, Op};
use crate::catalog::Placement;
use crate::client::connection::{Channel, Connection, Sender};
use crate::client::pool::{Backoff, Line};
use crate::client::{Error, ProducerOptions, lock};
use crate::model::batch::{self, MessageView};
use crate::model::{ErrorCode, Footprint, TopicName, crc32c};

/// With this many batches on their way, the next leaves only when it is full. This is what batches
/// under load with no linger timer.
const EAGER_BATCHES: usize = 2;

struct Header {
    sequence: u64,
    count: u32,
    largest_bytes: usize,
    deliver_at_ms: Option<u64>,
    deadline: Instant,
    outcome: Arc<Outcome>,
}

struct Sealed {
    header: Header,
    body: Bytes,
    checksum: u32,
    /// On how many handles a broker may have stored it.
    exposed: u32,
}

pub struct Lane {
    partition: Placement,
    filling: Option<(Header, Vec<u8>)>,
    /// Oldest first, until each has its outcome.
    sealed: VecDeque<Sealed>,
    /// The present handle.
    sender: Option<Sender>,
    /// How many of them have been sent on the present handle.
    sent: usize,
    next_sequence: u64,
    /// The size of the last batch, as a guess at the next.
    last_bytes: usize,
    wake: Arc<Notify>,
    /// A receipt has come since the handle was opened.
    has_worked: bool,
    /// Why it is not connected.
    trouble: Option<Error>,
    /// Why it never will be again.
    refused: Option<Error>,
}

impl Lane {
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
        options: &ProducerOptions,
        timeout: Duration,
    ) -> Result<PendingSend, Error> {
        if let Some(error) = &self.refused {
            return Err(error.clone());
        }
        let size_bytes = message.encoded_len();
        if self.filling.as_ref().is_some_and(|(header, body)| {
            header.deliver_at_ms != deliver_at_ms || body.len() + size_bytes > options.batch_bytes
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
            // The task sends it, with whatever the caller adds before that gets to run.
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

    /// Sends the sealed batches if it is connected. It stops at one that the broker would refuse.
    fn send_sealed(&mut self) {
        let Some(sender) = &self.sender else { return };
        for Sealed { header, body, checksum, exposed } in self.sealed.range_mut(self.sent..) {
            if header.largest_bytes > sender.connection.max_message_bytes {
                return;
            }
            let batch = Batch {
                envelope: None,
                sequence: header.sequence,
                count: header.count,
                checksum: *checksum,
                deliver_at_ms: header.deliver_at_ms,
                body: body.clone(),
                footprint: Footprint::default(),
            };
            sender.send(Op::Send(batch), false);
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
    /// Gives a lane's oldest batch its outcome.
    fn settle(&mut self, index: usize, outcome: Result<Option<u64>, Error>) {
        let lane = &mut self.lanes[index];
        let Some(batch) = lane.sealed.pop_front() else { return };
        lane.sent = lane.sent.saturating_sub(1);
        self.pending_bytes -= batch.body.len();
        if let Err(error) = &outcome {
            self.failure.get_or_insert_with(|| error.clone());
        }
        batch.header.outcome.first_offset.get_or_init(|| outcome);
        batch.header.outcome.known.notify_waiters();
    }

    /// Fails every batch of a lane. The younger go with the oldest, so that a caller who sends them
    /// again can keep their order.
    pub(super) fn fail_lane(&mut self, index: usize, error: &Error) {
        self.lanes[index].seal();
        let unknown = Error::new(
            ErrorCode::OutcomeUnknown,
            format!("{error}; the message may or may not be stored"),
        );
        while let Some(batch) = self.lanes[index].sealed.front() {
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
    state.fail_lane(index, &refused);
    state.lanes[index].refused = Some(refused);
    shared.settled.notify_waiters();
}

async fn enforce_deadlines(shared: &Shared, index: usize) -> Infallible {
    loop {
        let next = {
            let (mut state, now) = (lock(&shared.state), Instant::now());
            let lane = &state.lanes[index];
            let put_off = lane.throttled_at().map(|at| at + shared.pool.options.timeout);
            let oldest = lane
                .headers()
                .next()
                .map(|oldest| put_off.into_iter().fold(oldest.deadline, Instant::max));
            match oldest {
                Some(deadline) if deadline > now => deadline,
                Some(_) => {
                    let error = shared.pool.gave_up(ErrorCode::Unavailable, lane.trouble.as_ref());
                    state.fail_lane(index, &error);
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
    let partition = lock(&shared.state).lanes[index].partition;
    let open = |connection: Arc<Connection>| async move {
        connection
            .open_handle(Op::OpenProducer { partition: partition.id, producer: shared.id })
            .await
    };
    let tenant =
        shared.topic.parse::<TopicName>().ok().map(|name| name.namespace().tenant().to_owned());
    let (mut backoff, mut shard, mut is_first) = (Backoff::default(), partition.shard, true);
    loop {
        let line = Line { shard: Some(shard), produces_for: tenant.clone() };
        let mut opened = shared.pool.on_shard(line, open).await;
        if !std::mem::take(&mut is_first) && opened.is_ok() {
            opened = shared
                .pool
                .check_shard(&shared.topic, Placement { shard, ..partition })
                .await
                .and(opened);
        }
        let Err(error) = match opened {
            Ok((mut channel, ..)) => {
                let lost = exchange(shared, index, &mut channel).await;
                // Nothing behind the last receipt of a handle that the broker closed was stored.
                let lane = &mut lock(&shared.state).lanes[index];
                let unstored = if channel.was_closed { lane.sent } else { 0 };
                lane.sealed.iter_mut().take(unstored).for_each(|batch| batch.exposed -= 1);
                lane.sender = None;
                if lane.has_worked {
                    backoff = Backoff::default();
                }
                lost
            }
            Err(error) => Err(error),
        };
        if matches!(error.code(), ErrorCode::QuotaExceeded | ErrorCode::Unroutable) {
            // What is queued fails now, and later sends go through once there is room, or a way.
            lock(&shared.state).fail_lane(index, &error);
            shared.settled.notify_waiters();
        } else if !error.is_retryable() {
            return error;
        }
        lock(&shared.state).lanes[index].trouble = Some(error);
        backoff.wait().await;
        shard = shared.pool.shard_of(&shared.topic, partition).await;
    }
}

/// Sends the batches that are not full, until the handle is lost. Full ones are sent by whoever fills them.
async fn exchange(
    shared: &Arc<Shared>,
    index: usize,
    channel: &mut Channel,
) -> Result<Infallible, Error> {
    // Weak, since the connection would otherwise keep alive the producer that keeps it alive.
    let producer = Arc::downgrade(shared);
    channel.on_receipt(Arc::new(move |sequence, first_offset| {
        producer.upgrade().inspect(|shared| take_receipt(shared, index, sequence, first_offset));
    }));
    let wake = {
        let mut state = lock(&shared.state);
        state.max_message_bytes = channel.sender.connection.max_message_bytes;
        let lane = &mut state.lanes[index];
        (lane.sender, lane.sent, lane.has_worked) = (Some(channel.sender.clone()), 0, false);
        lane.wake.clone()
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
    let lane = &mut state.lanes[index];
    (lane.trouble, lane.has_worked) = (None, true);
    // Any other receipt is for a batch that has reached its deadline.
    if lane.sealed.front().is_some_and(|oldest| oldest.header.sequence == sequence) {
        state.settle(index, Ok(first_offset));
        shared.settled.notify_waiters();
    }
    let lane = &state.lanes[index];
    if lane.sent < lane.sealed.len() || (lane.filling.is_some() && lane.sent < EAGER_BATCHES) {
        lane.wake.notify_one();
    }
}

fn send_due(shared: &Shared, index: usize, limit_bytes: usize) {
    let mut state = lock(&shared.state);
    let lane = &mut state.lanes[index];
    if lane.sealed.len() < EAGER_BATCHES {
        lane.seal();
    }
    lane.send_sealed();
    // The broker has restarted with a lower limit. Outcomes come in order, so this waits for its turn.
    if let Some(oldest) = lane.sealed.front().filter(|_| lane.sent == 0) {
        let error = batch::too_large(oldest.header.largest_bytes, limit_bytes).into();
        state.fail_lane(index, &error);
        shared.settled.notify_waiters();
    }
}
