//! What consumers and readers have in common: a queue of deliveries from all partitions of a topic.

mod acks;
mod chunks;
mod partition_feed;
mod transaction_acks;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::{Notify, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};

pub use partition_feed::{Command, PartitionFeed};

use super::message::Origin;
use super::options::FOREVER;
use super::pool::Pool;
use super::{ConsumerOptions, Error, Message, Position, lock};
use crate::filter::Filter;
use crate::protocol::native::client::Delivery;
use crate::types::name::check_label;
use crate::types::{ErrorCode, Offset, Placement};

/// The deliveries from all partitions of a topic, for one consumer or reader.
pub struct Feed {
    shared: Arc<Shared>,
    watcher: AbortHandle,
}

struct Shared {
    pool: Arc<Pool>,
    topic: String,
    is_persistent: bool,
    /// `None` for a reader.
    subscription: Option<String>,
    options: ConsumerOptions,
    state: Mutex<State>,
    /// Notified when a delivery or a failure arrives.
    changed: Notify,
}

#[derive(Default)]
struct State {
    partition_feeds: Vec<PartitionFeed>,
    deliveries: VecDeque<(Origin, Delivery)>,
    /// The broker has ended a partition's handle for good.
    refused: Option<Error>,
    /// When a caller began to wait for the partitions that are out of reach.
    waiting_since: Option<Instant>,
    dropped: bool,
}

pub type Answer = oneshot::Receiver<Result<(), Error>>;

impl Feed {
    pub async fn open(
        pool: Arc<Pool>,
        topic: &str,
        subscription: Option<&str>,
        mut options: ConsumerOptions,
    ) -> Result<Self, Error> {
        subscription.map_or(Ok(()), |name| check_label("subscription", name))?;
        if !options.name.is_empty() {
            check_label("consumer", &options.name)?;
        } else if subscription.is_some() {
            options.name = format!("{:010x}", fastrand::u64(..1 << 40));
        }
        // The broker would refuse a bad filter too, but a far too long filter would close the
        // connection.
        options.reading.filter.as_deref().map(Filter::parse).transpose()?;
        let topic = pool.lookup(topic, options.reading.creates_topic).await?;
        let starts = try_join_all(
            topic.partitions.iter().map(|one| pool.resolve(*one, options.reading.start)),
        )
        .await?;
        let shared = Arc::new(Shared {
            pool,
            topic: topic.name.clone(),
            is_persistent: topic.is_persistent(),
            subscription: subscription.map(str::to_owned),
            options,
            state: Mutex::default(),
            changed: Notify::new(),
        });
        topic
            .partitions
            .iter()
            .zip(starts)
            .for_each(|(partition, start)| shared.add_partition(*partition, start));
        // Whatever an added partition holds came after we started, so it is read from its
        // beginning.
        let watching = shared.clone();
        let watcher = tokio::spawn(async move {
            watching.pool.watch_partitions(topic, |added| watching.add_partition(added, 0)).await
        });
        let feed = Self { shared, watcher: watcher.abort_handle() };
        feed.command_all(|_| Command::Attach, ErrorCode::Unavailable).await?;
        Ok(feed)
    }

    pub fn topic(&self) -> &str {
        &self.shared.topic
    }

    pub fn options(&self) -> &ConsumerOptions {
        &self.shared.options
    }

    pub fn try_receive(&self) -> Result<Option<Message>, Error> {
        let state = &mut *lock(&self.shared.state);
        while let Some((origin, delivery)) = state.deliveries.front_mut() {
            let (message, is_chunk) = (Message::take(delivery, *origin), delivery.is_chunk);
            if delivery.count == 0 || message.is_err() {
                state.deliveries.pop_front();
            }
            let message = message?;
            let partition_feed = &mut state.partition_feeds[message.origin.partition_feed as usize];
            if partition_feed.pass(&message, &self.shared.options.reading)
                && let Some(message) = partition_feed.assemble(message, is_chunk, &self.shared)
            {
                return Ok(Some(message));
            }
        }
        state.refused.clone().map_or(Ok(None), Err)
    }

    pub async fn receive(&self, wait: Duration) -> Result<Option<Message>, Error> {
        if let Some(message) = self.try_receive()? {
            return Ok(Some(message));
        }
        let (deadline, pool) = (Instant::now() + wait.min(FOREVER), &self.shared.pool);
        loop {
            let changed = self.shared.changed.notified();
            if let Some(message) = self.try_receive()? {
                return Ok(Some(message));
            }
            let give_up_at = lock(&self.shared.state).wait_out_outage(pool)?;
            if deadline <= Instant::now() {
                return Ok(None);
            }
            _ = timeout_at(give_up_at.map_or(deadline, |at| at.min(deadline)), changed).await;
        }
    }

    pub fn connected_for(&self) -> Option<Duration> {
        let state = lock(&self.shared.state);
        state.partition_feeds.iter().map(PartitionFeed::connected_for).min().flatten()
    }

    /// Each partition's index, and the offset up to which the feed has skipped or handed out its
    /// messages.
    pub fn positions(&self) -> Vec<(u32, Offset)> {
        let state = lock(&self.shared.state);
        state
            .partition_feeds
            .iter()
            .map(|one| (one.partition.index, one.handed_out_below))
            .collect()
    }

    /// Runs `act` on the message's partition, if this feed delivered the message in its current
    /// generation.
    pub fn with_partition<T>(
        &self,
        message: &Message,
        act: impl FnOnce(&mut PartitionFeed) -> T,
    ) -> Option<T> {
        let mut state = lock(&self.shared.state);
        state
            .partition_feeds
            .get_mut(message.origin.partition_feed as usize)
            .filter(|partition_feed| partition_feed.delivered(message))
            .map(act)
    }

    pub fn pool(&self) -> &Pool {
        &self.shared.pool
    }

    pub async fn seek(&self, position: Position) -> Result<(), Error> {
        self.pool().within_deadline(ErrorCode::OutcomeUnknown, self.seek_partitions(position)).await
    }

    async fn seek_partitions(&self, position: Position) -> Result<(), Error> {
        let partitions: Vec<_> = lock(&self.shared.state)
            .partition_feeds
            .iter()
            .map(|partition_feed| partition_feed.partition)
            .collect();
        let offsets =
            try_join_all(partitions.iter().map(|one| self.shared.pool.resolve(*one, position)))
                .await?;
        // A partition that has been added meanwhile is all later than any position.
        let seek = |index: usize| Command::Seek(offsets.get(index).copied().unwrap_or(0));
        self.command_all(seek, ErrorCode::OutcomeUnknown).await
    }

    /// Gives every partition a command and waits for them all. `late` is the code if time runs out.
    pub async fn command_all(
        &self,
        command: impl Fn(usize) -> Command,
        late: ErrorCode,
    ) -> Result<(), Error> {
        let answers: Vec<_> = {
            let mut state = lock(&self.shared.state);
            state
                .partition_feeds
                .iter_mut()
                .enumerate()
                .map(|(index, partition_feed)| partition_feed.command(command(index)))
                .collect()
        };
        self.await_answers(answers, late).await
    }

    pub async fn await_answers(&self, answers: Vec<Answer>, late: ErrorCode) -> Result<(), Error> {
        let (pool, state) = (&self.shared.pool, &self.shared.state);
        let answers = try_join_all(answers.into_iter().map(|answer| async {
            let ended = || {
                lock(state)
                    .refused
                    .clone()
                    .unwrap_or_else(|| Error::unavailable("the consumer is closed"))
            };
            answer.await.unwrap_or_else(|_| Err(ended()))
        }));
        match timeout(pool.options.timeout, answers).await {
            Ok(outcome) => outcome.map(drop),
            Err(_) => {
                Err(pool.gave_up(late, lock(state).outage().and_then(|(_, why)| why).as_ref()))
            }
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.watcher.abort();
        let mut state = lock(&self.shared.state);
        state.dropped = true;
        state.partition_feeds.iter().for_each(PartitionFeed::wake);
    }
}

impl Shared {
    fn add_partition(self: &Arc<Self>, partition: Placement, start: Offset) {
        let mut state = lock(&self.state);
        if !state.dropped {
            tokio::spawn(partition_feed::run(self.clone(), state.partition_feeds.len()));
            state.partition_feeds.push(PartitionFeed::new(partition, start));
        }
    }
}

impl State {
    /// Returns when to stop waiting for the current outage, if any. Fails once that time is
    /// reached, and the next caller then waits for a full timeout again.
    fn wait_out_outage(&mut self, pool: &Pool) -> Result<Option<Instant>, Error> {
        let Some((began, why)) = self.outage() else { return Ok(None) };
        let now = Instant::now();
        let since = self.waiting_since.take().filter(|since| *since >= began).unwrap_or(now);
        if since + pool.options.timeout <= now {
            return Err(pool.gave_up(ErrorCode::Unavailable, why.as_ref()));
        }
        self.waiting_since = Some(since);
        Ok(Some(since + pool.options.timeout))
    }

    /// Since when some partition has been out of reach, and why.
    fn outage(&self) -> Option<(Instant, Option<Error>)> {
        self.partition_feeds
            .iter()
            .filter_map(PartitionFeed::outage)
            .min_by_key(|(since, _)| *since)
    }
}
