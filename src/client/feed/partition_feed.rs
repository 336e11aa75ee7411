//! One partition of a consumer or a reader, and the task that keeps it attached.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use super::acks::Acks;
use super::chunks::{Assembler, Leftovers, Receiver};
use super::transaction_acks::TransactionAcks;
use super::{Answer, Shared, State};
use crate::client::connection::{Channel, Connection};
use crate::client::message::Origin;
use crate::client::operations::Operations;
use crate::client::pool::Backoff;
use crate::client::{Error, Message, ReaderOptions, lock};
use crate::protocol::native::MAX_RANGES;
use crate::protocol::native::client::{Outbound, Reply};
use crate::types::{ErrorCode, Offset, Placement, extend_runs};

/// A request to a partition's task. Every command is safe to repeat after a reconnect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    /// Done as soon as the partition is attached.
    Attach,
    ConfirmAcks,
    Seek(Offset),
    Close,
    Unsubscribe,
}

/// A command whose caller is waiting for the result.
struct Waiter {
    command: Command,
    /// The request number, once the command has been sent on the current handle.
    request: Option<u64>,
    answer: oneshot::Sender<Result<(), Error>>,
}

/// The state of the partition's connection to its broker.
enum Link {
    Up { since: Instant },
    Down { since: Instant, why: Option<Error> },
    Ended,
}

/// A consumer's or reader's state for one partition: position, permits and pending acks.
pub struct PartitionFeed {
    pub(super) partition: Placement,
    /// Where a new subscription or a reader starts.
    start: Offset,
    /// Everything handed out so far is below this.
    pub(super) handed_out_below: Offset,
    generation: Option<u64>,
    /// Permits that have been used up, to be granted again.
    spent: (u32, u32),
    assembler: Assembler,
    acks: Acks,
    transaction_acks: TransactionAcks,
    nacks: VecDeque<(Instant, Offset)>,
    rejects: Vec<Range<Offset>>,
    waiters: Vec<Waiter>,
    link: Link,
    wake: Arc<Notify>,
}

impl PartitionFeed {
    pub(super) fn new(partition: Placement, start: Offset) -> Self {
        Self {
            partition,
            start,
            handed_out_below: 0,
            generation: None,
            spent: (0, 0),
            assembler: Assembler::default(),
            acks: Acks::default(),
            transaction_acks: TransactionAcks::default(),
            nacks: VecDeque::new(),
            rejects: Vec::new(),
            waiters: Vec::new(),
            link: Link::Down { since: Instant::now(), why: None },
            wake: Arc::default(),
        }
    }

    pub(super) fn wake(&self) {
        self.wake.notify_one();
    }

    fn is_half_spent(&self, options: &ReaderOptions) -> bool {
        self.spent.0 >= options.prefetch_messages.div_ceil(2)
            || self.spent.1 >= options.prefetch_bytes.div_ceil(2)
    }

    fn spend(&mut self, messages: u32, size_bytes: usize) {
        self.spent =
            (self.spent.0.saturating_add(messages), self.spent.1.saturating_add(size_bytes as u32));
    }

    /// Accounts for a message leaving the queue. Returns whether the application should have it.
    pub(super) fn pass(&mut self, message: &Message, options: &ReaderOptions) -> bool {
        let was_half_spent = self.is_half_spent(options);
        self.spend(1, message.encoded_len());
        if !was_half_spent && self.is_half_spent(options) {
            self.wake();
        }
        self.handed_out_below = self.handed_out_below.max(message.offset() + 1);
        !self.acks.covers(message.offset())
    }

    pub(super) fn delivered(&self, message: &Message) -> bool {
        message.origin.id == self.partition.id && Some(message.origin.generation) == self.generation
    }

    /// Returns the message to hand to the application, or `None` while a chunked message is
    /// incomplete.
    #[inline]
    pub(super) fn assemble(
        &mut self,
        message: Message,
        is_chunk: bool,
        shared: &Shared,
    ) -> Option<Message> {
        if !is_chunk && self.assembler.is_idle() {
            return Some(message);
        }
        let receiver = match shared.subscription {
            None => Receiver::Reader,
            Some(_) if shared.options.kind.allows_cumulative_acks() => Receiver::OrderedConsumer,
            Some(_) => Receiver::SharedConsumer,
        };
        let now = Instant::now().into_std();
        let whole = match is_chunk {
            true => self.assembler.add(message, receiver, now),
            false => Some(self.assembler.pass(message, now)),
        };
        let leftovers = self.assembler.take_leftovers();
        if receiver != Receiver::Reader && leftovers != Leftovers::default() {
            self.ack(&leftovers.repeated);
            self.reject(&leftovers.abandoned);
            self.nack(&leftovers.deferred, shared.options.nack_delay);
        }
        whole
    }

    pub fn ack(&mut self, offsets: &[Offset]) {
        for &offset in offsets {
            if self.acks.ack(offset..offset + 1) {
                self.wake();
            }
        }
    }

    pub fn ack_in(&mut self, offsets: &[Offset], transaction: &Arc<Operations>) {
        offsets.iter().for_each(|offset| self.transaction_acks.add(*offset, transaction));
        if matches!(self.link, Link::Ended) {
            self.transaction_acks = TransactionAcks::default();
        }
        self.wake();
    }

    /// An abort gives back only what the transaction has acked, so the messages of a refused ack are given back here.
    fn settle_transaction_ack(&mut self, request: u64, outcome: Result<(), Error>) {
        let refused = self.transaction_acks.settle(request, outcome);
        let now = Instant::now();
        refused.into_iter().flatten().rev().for_each(|offset| self.nacks.push_front((now, offset)));
    }

    /// Acks cumulatively up to the message, except for chunks of messages that were still
    /// incomplete.
    pub fn ack_through(&mut self, message: &Message) {
        let end = message.offset() + 1;
        let unfinished = message.chunks.iter().flat_map(|chunks| &chunks.unfinished).copied();
        let mut stops = unfinished.take_while(|offset| *offset < end).chain([end]);
        let mut stop = stops.next().unwrap_or(end);
        self.acks.ack_below(stop);
        for next in stops {
            if stop + 1 < next {
                self.acks.ack(stop + 1..next);
            }
            stop = next;
        }
        self.wake();
    }

    pub fn nack(&mut self, offsets: &[Offset], delay: Duration) {
        let at = Instant::now() + delay;
        self.nacks.extend(offsets.iter().map(|offset| (at, *offset)));
        self.wake();
    }

    pub fn reject(&mut self, offsets: &[Offset]) {
        offsets.iter().for_each(|&offset| extend_runs(&mut self.rejects, offset..offset + 1));
        self.wake();
    }

    pub fn command(&mut self, command: Command) -> Answer {
        let (answer, receiver) = oneshot::channel();
        let is_done = match command {
            Command::ConfirmAcks => self.acks.are_all_confirmed(),
            // Losing the handle has closed it, and being dropped ends the task.
            Command::Close => self.connected_for().is_none(),
            _ => false,
        };
        if is_done {
            _ = answer.send(Ok(()));
        } else if !matches!(self.link, Link::Ended) {
            self.waiters.push(Waiter { command, request: None, answer });
            self.wake();
        }
        receiver
    }

    pub(super) fn connected_for(&self) -> Option<Duration> {
        if let Link::Up { since } = self.link { Some(since.elapsed()) } else { None }
    }

    pub(super) fn outage(&self) -> Option<(Instant, Option<Error>)> {
        if let Link::Down { since, why } = &self.link { Some((*since, why.clone())) } else { None }
    }

    /// Answers the waiters that `chosen` picks.
    fn answer(&mut self, outcome: &Result<(), Error>, chosen: impl Fn(&Waiter) -> bool) {
        self.waiters
            .extract_if(.., |waiter| chosen(waiter))
            .for_each(|waiter| _ = waiter.answer.send(outcome.clone()));
    }

    /// Discards pending acks, nacks and rejects, because the subscription was moved or recreated.
    fn begin_generation(&mut self, generation: u64, offset: Offset) {
        self.generation = Some(generation);
        self.acks = Acks::default();
        self.transaction_acks = TransactionAcks::default();
        self.handed_out_below = offset;
        self.nacks.clear();
        self.rejects.clear();
        let moved = Err(Error::new(
            ErrorCode::Superseded,
            "the subscription was moved before the acks were confirmed",
        ));
        self.answer(&moved, |waiter| {
            waiter.command == Command::ConfirmAcks && waiter.request.is_none()
        });
    }

    /// Sends rejections, acks, due nacks, commands and permits, in that order. Returns when a nack
    /// is next due.
    fn send_due(&mut self, channel: &Channel, options: &ReaderOptions) -> Option<Instant> {
        let generation = self.generation.unwrap_or_default();
        self.answer(&Ok(()), |waiter| waiter.command == Command::Attach);
        self.waiters.retain(|waiter| !waiter.answer.is_closed());
        let confirm = self
            .waiters
            .iter()
            .any(|waiter| waiter.request.is_none() && waiter.command == Command::ConfirmAcks);
        // First, since a cumulative ack may cover them.
        for ranges in std::mem::take(&mut self.rejects).chunks(MAX_RANGES) {
            channel.send(
                Outbound::Nack { generation, ranges: ranges.to_vec(), is_final: true },
                false,
            );
        }
        self.transaction_acks.send(channel, generation);
        let confirmation = self.acks.send(channel, generation, confirm);

        if !self.nacks.is_empty() {
            let now = Instant::now();
            let due = std::iter::from_fn(|| self.nacks.pop_front_if(|(at, _)| *at <= now));
            for ranges in
                due.map(|(_, offset)| offset..offset + 1).collect::<Vec<_>>().chunks(MAX_RANGES)
            {
                channel.send(
                    Outbound::Nack { generation, ranges: ranges.to_vec(), is_final: false },
                    false,
                );
            }
        }
        for waiter in self.waiters.iter_mut().filter(|waiter| waiter.request.is_none()) {
            waiter.request = match waiter.command {
                Command::Attach | Command::ConfirmAcks => confirmation,
                Command::Seek(offset) => Some(channel.send(Outbound::Seek(offset), true)),
                Command::Close => Some(channel.send(Outbound::Close, true)),
                Command::Unsubscribe => Some(channel.send(Outbound::Unsubscribe, true)),
            };
        }
        if self.is_half_spent(options) {
            let (messages, size_bytes) = std::mem::take(&mut self.spent);
            channel.send(Outbound::Flow { messages, size_bytes }, false);
        }
        self.nacks.front().map(|(at, _)| *at)
    }
}

impl State {
    /// Drops a partition's deliveries, which the broker will send again or no longer wants read.
    fn drop_deliveries(&mut self, index: usize) {
        let partition_feed = &mut self.partition_feeds[index];
        self.deliveries.retain(|(origin, delivery)| {
            let other = origin.partition_feed as usize != index;
            if !other {
                partition_feed.spend(delivery.count, delivery.body.len());
            }
            other
        });
    }
}

/// The partition's task. Reattaches after each lost connection, until closed or refused for good.
pub(super) async fn run(shared: Arc<Shared>, index: usize) {
    let wake = lock(&shared.state).partition_feeds[index].wake.clone();
    let mut backoff = Backoff::default();
    let refused = loop {
        let error = match attach(&shared, index).await {
            Ok(channel) => match exchange(&shared, index, channel, &wake, &mut backoff).await {
                Ok(()) => break None,
                Err(error) => error,
            },
            Err(error) => error,
        };
        {
            let mut state = lock(&shared.state);
            let partition_feed = &mut state.partition_feeds[index];
            // After a reconnect, the conflicting consumer may be this client's own old connection.
            let is_ghost = error.code() == ErrorCode::InUse && partition_feed.generation.is_some();
            if !error.is_retryable() && !is_ghost {
                break Some(error);
            }
            let since = partition_feed.outage().map_or_else(Instant::now, |(since, _)| since);
            partition_feed.link = Link::Down { since, why: Some(error) };
            // Losing the handle has closed it.
            if state.dropped
                || state.partition_feeds[index]
                    .waiters
                    .iter()
                    .any(|waiter| waiter.command == Command::Close)
            {
                state.partition_feeds[index]
                    .answer(&Ok(()), |waiter| waiter.command == Command::Close);
                break None;
            }
            state.drop_deliveries(index);
        }
        shared.changed.notify_waiters();
        backoff.wait().await;
        let partition = lock(&shared.state).partition_feeds[index].partition;
        let shard = shared.pool.shard_of(&shared.topic, partition).await;
        lock(&shared.state).partition_feeds[index].partition.shard = shard;
    };
    let mut state = lock(&shared.state);
    state.refused = state.refused.take().or(refused);
    state.partition_feeds[index].link = Link::Ended;
    state.partition_feeds[index].waiters.clear();
    state.partition_feeds[index].transaction_acks = TransactionAcks::default();
    shared.changed.notify_waiters();
}

async fn attach(shared: &Shared, index: usize) -> Result<Channel, Error> {
    let (partition, start, is_again) = {
        let partition_feed = &lock(&shared.state).partition_feeds[index];
        let resumes = shared.subscription.is_none() && partition_feed.generation.is_some();
        (
            partition_feed.partition,
            if resumes { partition_feed.handed_out_below } else { partition_feed.start },
            partition_feed.generation.is_some(),
        )
    };
    let open = |connection: Arc<Connection>| async move {
        let (subscription, consumer) = (shared.subscription.clone(), shared.options.name.clone());
        let subscribe = Outbound::Subscribe {
            partition: partition.id,
            subscription,
            kind: shared.options.kind,
            start,
            consumer,
            reads_compacted: shared.options.reading.compacted,
            filter: shared.options.reading.filter.clone(),
        };
        connection.open_handle(subscribe).await
    };
    let (channel, generation, offset) = shared.pool.on_shard(partition.shard.into(), open).await?;
    if is_again {
        shared.pool.check_shard(&shared.topic, partition).await?;
    }

    let partition_feed = &mut lock(&shared.state).partition_feeds[index];
    partition_feed.waiters.iter_mut().for_each(|waiter| waiter.request = None);
    // A reader keeps its chunks and resumes after them, while a consumer's chunks are redelivered.
    if shared.subscription.is_some() || !shared.is_persistent {
        partition_feed.assembler = Assembler::default();
    }
    // Only a stored subscription's generations and offsets mean the same after a restart.
    if partition_feed.generation == Some(generation)
        && shared.subscription.is_some()
        && shared.is_persistent
    {
        partition_feed.acks.reconnect(partition_feed.handed_out_below);
        partition_feed.transaction_acks.reconnect();
        partition_feed.nacks.clear();
        partition_feed.rejects.clear();
    } else {
        partition_feed.begin_generation(generation, offset);
    }
    partition_feed.spent =
        (shared.options.reading.prefetch_messages, shared.options.reading.prefetch_bytes);
    partition_feed.link = Link::Up { since: Instant::now() };
    Ok(channel)
}

/// Runs until the handle is closed, or is lost.
async fn exchange(
    shared: &Shared,
    index: usize,
    mut channel: Channel,
    wake: &Notify,
    backoff: &mut Backoff,
) -> Result<(), Error> {
    loop {
        let nack_at = {
            let mut state = lock(&shared.state);
            let nack_at = state.partition_feeds[index].send_due(&channel, &shared.options.reading);
            if state.dropped {
                return Ok(());
            }
            nack_at
        };
        let (request, reply) = tokio::select! {
            biased;
            event = channel.next() => event?,
            () = wake.notified() => continue,
            Some(()) = OptionFuture::from(nack_at.map(sleep_until)) => continue,
        };
        *backoff = Backoff::default();
        let state = &mut *lock(&shared.state);
        let partition_feed = &mut state.partition_feeds[index];
        match &reply {
            Reply::Done => partition_feed.settle_transaction_ack(request, Ok(())),
            Reply::Error(error) => {
                partition_feed.settle_transaction_ack(request, Err(Error::from_wire(error.clone())))
            }
            _ => {}
        }
        match reply {
            Reply::Deliver(delivery) if delivery.count > 0 => {
                let Placement { id, index: partition, .. } = partition_feed.partition;
                let origin = Origin {
                    id,
                    index: partition,
                    partition_feed: index as u32,
                    generation: partition_feed.generation.unwrap_or_default(),
                };
                state.deliveries.push_back((origin, delivery));
                shared.changed.notify_waiters();
            }
            Reply::Rewound { generation, offset } => {
                partition_feed.begin_generation(generation, offset);
                partition_feed.assembler = Assembler::default();
                state.drop_deliveries(index);
            }
            Reply::Done => {
                let is_answered = |waiter: &Waiter| waiter.request == Some(request);
                let ends = partition_feed.waiters.iter().any(|waiter| {
                    is_answered(waiter)
                        && matches!(waiter.command, Command::Close | Command::Unsubscribe)
                });
                partition_feed.acks.confirmed(request);
                partition_feed.answer(&Ok(()), is_answered);
                if ends {
                    return Ok(());
                }
            }
            Reply::Error(error) if error.retryable => {
                partition_feed
                    .waiters
                    .iter_mut()
                    .filter(|waiter| waiter.request == Some(request))
                    .for_each(|waiter| waiter.request = None);
            }
            Reply::Error(error) => partition_feed
                .answer(&Err(Error::from_wire(error)), |waiter| waiter.request == Some(request)),
            _ => {}
        }
    }
}
