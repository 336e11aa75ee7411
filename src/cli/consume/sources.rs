//! Receives from several topics or partitions at once, in blocks, until the end or a quiet time.

use std::time::{Duration, Instant};

use futures_util::future::{select_all, try_join_all};

use super::end::End;
use super::plan::Plan;
use super::{Arguments, Kind};
use crate::cli::Failure;
use crate::cli::output::note;
use crate::client::{
    Client, Consumer, ConsumerOptions, Error, Message, Reader, ReaderOptions, SubscriptionType,
};
use crate::filter::Filter;
use crate::format::batch::UNREADABLE;

/// Messages are printed, and then acked, in blocks of about this size.
const BLOCK_BYTES: usize = 256 << 10;
/// What each message adds to a block's size, beyond its own bytes.
const MESSAGE_BYTES: usize = 32;
/// How often to check whether a lost connection is back.
const RECONNECT_CHECK: Duration = Duration::from_millis(50);
/// With `--until`, how long to wait for a message before looking for a gap at the end.
const GAP_CHECK: Duration = Duration::from_millis(200);
/// A subscription or a compacted read may never deliver some of the messages that are stored. With
/// `--until`, such a source counts as ended once it has been quiet for this long.
const QUIET_END: Duration = Duration::from_secs(3);

enum Feed {
    Subscription(Consumer),
    Reader(Reader),
}

impl Feed {
    async fn open(
        client: &Client,
        arguments: &Arguments,
        topic: &str,
        filter: Option<String>,
    ) -> Result<Self, Error> {
        let kind = match arguments.kind.unwrap_or(Kind::Exclusive) {
            Kind::Exclusive => SubscriptionType::Exclusive,
            Kind::Failover => SubscriptionType::Failover,
            Kind::Shared => SubscriptionType::Shared,
            Kind::KeyShared => SubscriptionType::KeyShared,
        };
        // Messages that one consumer prefetches are withheld from the others, so consumers of a
        // shared subscription prefetch less.
        let most = if kind.allows_cumulative_acks() { 50_000 } else { 1000 };
        let is_counted = arguments.subscription.is_some() || arguments.until.is_none();
        let prefetch =
            arguments.count.filter(|_| is_counted).map_or(most, |count| count.min(most)) as u32;
        let start = arguments.start().position();
        let Some(subscription) = &arguments.subscription else {
            let options = ReaderOptions::default()
                .create_topic(false)
                .compacted(arguments.compacted)
                .start(start)
                .prefetch_messages(prefetch);
            let options = filter.into_iter().fold(options, ReaderOptions::filter);
            return client.reader(topic, options).await.map(Self::Reader);
        };
        let name = arguments.name.clone();
        let options = ConsumerOptions::default()
            .subscription_type(kind)
            .compacted(arguments.compacted)
            .start(start)
            .prefetch_messages(prefetch)
            .name(name.unwrap_or_else(|| format!("geminga-consume-{}", std::process::id())));
        let options = filter.into_iter().fold(options, ConsumerOptions::filter);
        client.consumer(topic, subscription, options).await.map(Self::Subscription)
    }

    async fn receive(&self, wait: Duration) -> Result<Option<Message>, Error> {
        match self {
            Self::Subscription(consumer) => consumer.receive(wait).await,
            Self::Reader(reader) => reader.receive(wait).await,
        }
    }

    /// Returns a message if one is ready. An error is ignored here, since the next `receive`
    /// returns it again after the earlier messages are printed.
    fn receive_if_ready(&self) -> Option<Message> {
        match self {
            Self::Subscription(consumer) => consumer.try_receive().ok()?,
            Self::Reader(reader) => reader.try_receive().ok()?,
        }
    }

    fn connected_for(&self) -> Option<Duration> {
        match self {
            Self::Subscription(consumer) => consumer.connected_for(),
            Self::Reader(reader) => reader.connected_for(),
        }
    }

    fn positions(&self) -> Vec<(u32, u64)> {
        match self {
            Self::Subscription(consumer) => consumer.positions(),
            Self::Reader(reader) => reader.positions(),
        }
    }
}

struct Source {
    feed: Feed,
    end: Option<End>,
}

impl Source {
    fn has_ended(&self) -> bool {
        self.end.as_ref().is_some_and(End::is_reached)
    }
}

pub struct Received {
    /// The place of the message's source among the plans.
    pub source: usize,
    pub message: Message,
}

pub struct Sources {
    all: Vec<Source>,
    /// The source that is asked first. It changes with each block, so that no source starves.
    turn: usize,
    /// A reader with an end applies its filter itself, so that it sees how far it has read.
    own_filter: Option<Filter>,
    idle_timeout: Duration,
    has_end: bool,
    is_compacted: bool,
    /// Whether `idle_timeout` is only [`QUIET_END`], which the user has not asked for.
    guesses_end: bool,
}

impl Sources {
    pub async fn open(
        client: &Client,
        arguments: &Arguments,
        plans: Vec<Plan>,
        mut filter: Option<String>,
    ) -> Result<Self, Failure> {
        let (has_end, is_reader) = (arguments.until.is_some(), arguments.subscription.is_none());
        let own_filter = filter.take_if(|_| has_end && is_reader);
        let own_filter = own_filter.as_deref().map(Filter::parse).transpose()?;
        let mut all = Vec::new();
        for Plan { name, end } in plans {
            let feed = Feed::open(client, arguments, &name.to_string(), filter.clone()).await?;
            all.push(Source { feed, end });
        }
        let guesses_end =
            has_end && (arguments.compacted || !is_reader) && arguments.idle_timeout.is_none();
        let default_timeout = if guesses_end { QUIET_END } else { Duration::MAX };
        Ok(Self {
            all,
            turn: 0,
            own_filter,
            idle_timeout: arguments.idle_timeout.unwrap_or(default_timeout),
            has_end,
            is_compacted: arguments.compacted,
            guesses_end,
        })
    }

    /// Returns up to `most` messages, or none once the sources have ended or have been quiet for the
    /// idle timeout. Time spent disconnected from the broker does not count as quiet.
    pub async fn next_block(&mut self, most: u64) -> Result<Vec<Received>, Error> {
        let (mut quiet_since, mut checked_at) = (Instant::now(), Instant::now());
        let mut wait = self.idle_timeout;
        while !self.have_ended() {
            let first = self.receive(if self.has_end { wait.min(GAP_CHECK) } else { wait }).await?;
            let (block, has_advanced) = self.fill_block(first, most);
            if !block.is_empty() {
                return Ok(block);
            }
            if has_advanced {
                (quiet_since, checked_at) = (Instant::now(), Instant::now());
            }
            let quiet = self.connected_for().map(|connected| connected.min(quiet_since.elapsed()));
            wait = quiet.map_or(RECONNECT_CHECK, |quiet| self.idle_timeout.saturating_sub(quiet));
            if wait.is_zero() {
                if self.guesses_end && !self.have_ended() {
                    note(format_args!(
                        "note: no more messages came for {} seconds, so the end counts as reached; --idle-timeout sets that time",
                        QUIET_END.as_secs()
                    ));
                }
                break;
            }
            // A fetch does not see what only compaction has kept.
            if !self.is_compacted && checked_at.elapsed() >= GAP_CHECK {
                self.skip_gaps().await?;
                checked_at = Instant::now();
            }
        }
        Ok(Vec::new())
    }

    fn have_ended(&mut self) -> bool {
        for Source { feed, end } in &mut self.all {
            end.iter_mut().for_each(|end| end.advance(&feed.positions()));
        }
        self.all.iter().all(Source::has_ended)
    }

    async fn skip_gaps(&mut self) -> Result<(), Error> {
        for Source { feed, end } in &mut self.all {
            if let Some(end) = end {
                end.skip_gaps(&feed.positions()).await?;
            }
        }
        Ok(())
    }

    /// The sources that have yet to end, each with its place, from the one whose turn it is.
    fn open_sources(&self) -> impl Iterator<Item = (usize, &Source)> {
        let in_turn = self.all.iter().enumerate().cycle().skip(self.turn).take(self.all.len());
        in_turn.filter(|(_, source)| !source.has_ended())
    }

    /// Waits for a message from any source. At least one source must still be open.
    async fn receive(&mut self, wait: Duration) -> Result<Option<Received>, Error> {
        self.turn = (self.turn + 1) % self.all.len();
        let waits = self.open_sources().map(|(source, Source { feed, .. })| {
            Box::pin(async move {
                Ok(feed.receive(wait).await?.map(|message| Received { source, message }))
            })
        });
        select_all(waits).await.0
    }

    /// Gathers `first` and the messages that are ready. Also returns whether any message came from
    /// before the end, even one that the filter has dropped.
    fn fill_block(&self, first: Option<Received>, most: u64) -> (Vec<Received>, bool) {
        let ready = self.open_sources().flat_map(|(source, Source { feed, .. })| {
            std::iter::from_fn(|| feed.receive_if_ready())
                .map(move |message| Received { source, message })
        });
        let (mut block, mut size_bytes, mut has_advanced) = (Vec::new(), 0, false);
        for received in first.into_iter().chain(ready) {
            let end = self.all[received.source].end.as_ref();
            if end.is_some_and(|end| !end.is_after(&received.message)) {
                continue;
            }
            has_advanced = true;
            let view = received.message.view();
            // As on the broker, a message whose properties may be hidden passes every filter.
            let passes =
                |filter: &Filter| filter.matches(&view) || view.property(UNREADABLE).is_some();
            if self.own_filter.as_ref().is_none_or(passes) {
                size_bytes += MESSAGE_BYTES + view.size_bytes();
                block.push(received);
            }
            if block.len() as u64 == most || size_bytes >= BLOCK_BYTES {
                break;
            }
        }
        (block, has_advanced)
    }

    /// How long all sources have been continuously connected, or `None` while any is disconnected.
    pub fn connected_for(&self) -> Option<Duration> {
        self.all.iter().map(|source| source.feed.connected_for()).min().flatten()
    }

    pub fn ack(&self, printed: &[Received]) {
        for Received { source, message } in printed {
            if let Feed::Subscription(consumer) = &self.all[*source].feed {
                consumer.ack(message);
            }
        }
    }

    /// Waits until every ack is durable, and leaves the subscriptions.
    pub async fn close(self) -> Result<(), Failure> {
        let consumers = self.all.into_iter().filter_map(|source| match source.feed {
            Feed::Subscription(consumer) => Some(consumer.close()),
            Feed::Reader(_) => None,
        });
        try_join_all(consumers).await?;
        Ok(())
    }
}
