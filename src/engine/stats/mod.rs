//! Statistics of a partition, its producers and its subscriptions.

pub mod readings;
pub mod why;

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::engine::compaction::Compactions;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::request::entries::{ClientInfo, NamedProducer, Properties};
use crate::engine::scope::Subscriptions;
use crate::engine::subscriptions::dispatch::{Consumer, Dispatcher};
use crate::engine::subscriptions::queue::policy::Settings;
use crate::engine::subscriptions::replication::cluster_of;
use crate::engine::subscriptions::{Subscription, SubscriptionId};
use crate::engine::{ActivityStats, CompactionStatus, QueueCounts, RouterCounts};
use crate::log::{AppendTime, Sizes};
use crate::quota::Gauge;
use crate::types::transaction::TransactionId;
use crate::types::{Now, Offset, SubscriptionType, TrackId};

#[derive(Clone, Debug)]
pub struct PartitionStats {
    /// Messages below this offset have been deleted, except those that a compaction has kept.
    pub start_offset: Offset,
    pub end_offset: Offset,
    /// How many offsets between those two have no message, because of a repair, a recovery or an abort.
    pub missing_offsets: u64,

    /// The compaction horizon. Below it, compaction has kept `compacted_messages` messages.
    pub horizon: Offset,
    pub compacted_messages: u64,
    pub compaction: CompactionStatus,
    /// The full track, and the compacted track if there is one.
    pub tracks: (TrackId, Option<TrackId>),
    /// The latest publish time of any message.
    pub published_ms: u64,
    /// How far the partition's timeline is ahead of the wall clock.
    pub clock_offset_ms: i64,
    /// The bytes produced since startup.
    pub bytes_in: u64,
    /// Messages that are not due yet.
    pub delayed: u64,
    /// The total stored size, of which `compacted_bytes` is the compacted part. Both are filled in
    /// by [`PartitionStats::measure`].
    pub stored_bytes: u64,
    pub compacted_bytes: u64,
    pub is_terminated: bool,
    pub deduplicates: bool,
    pub epoch: Option<u64>,
    /// The attached producers, with `None` for each native producer.
    pub producers: Vec<Option<Arc<NamedProducer>>>,
    pub waiting_producers: usize,
    /// All zero, unless the partition belongs to a router.
    pub routed: RouterCounts,
    pub readers: usize,
    pub subscriptions: Vec<SubscriptionStats>,
    /// The number of subscriptions, consumers and producers in a full description.
    pub item_count: usize,
    /// The statistics for a Kafka group that has commits only on the topic's other partitions.
    pub uncommitted_group: SubscriptionStats,
    pub activity: ActivityStats,
}

impl PartitionStats {
    pub fn retained_messages(&self) -> u64 {
        self.end_offset - self.start_offset - self.missing_offsets
    }

    /// Fills in the sizes, which come from the driver's log.
    pub fn measure(&mut self, sizes: &dyn Sizes) {
        let (track, compacted) = self.tracks;
        self.compacted_bytes = compacted.map_or(0, |track| sizes.stored_bytes(track, 0));
        self.stored_bytes = sizes.stored_bytes(track, 0) + self.compacted_bytes;
        let all = self.subscriptions.iter_mut().chain([&mut self.uncommitted_group]);
        for one in all.filter(|one| one.backlog > 0) {
            one.backlog_bytes =
                sizes.stored_bytes(track, one.floor).saturating_sub(one.aborted_bytes);
            let oldest = sizes.append_time(track, one.floor);
            one.oldest =
                oldest.map(|time| AppendTime { clock_offset_ms: self.clock_offset_ms, ..time });
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.producers.len() + self.readers > 0
            || self.subscriptions.iter().any(|one| !one.consumers.is_empty())
    }

    /// A cluster to which some of the partition's messages have yet to be geo-replicated.
    pub fn cluster_with_backlog(&self) -> Option<&str> {
        self.subscriptions
            .iter()
            .filter(|one| one.backlog > 0)
            .find_map(|one| cluster_of(&one.name))
    }
}

#[derive(Clone, Debug, Default)]
pub struct SubscriptionStats {
    pub name: String,
    /// Whether the subscription is stored, and protects its backlog from deletion.
    pub is_durable: bool,
    /// Whether this is a Kafka group, which is stored but does not protect its backlog.
    pub is_group: bool,
    /// `None` while the subscription has no consumers.
    pub kind: Option<SubscriptionType>,
    pub properties: Properties,
    pub floor: Offset,
    /// Nothing from here on has been delivered.
    pub next_offset: Offset,
    pub backlog: u64,
    /// The bytes stored from `floor` on, without `aborted_bytes`.
    pub backlog_bytes: u64,
    pub aborted_bytes: u64,
    /// When the first message of the backlog was stored.
    pub oldest: Option<AppendTime>,
    /// The part of the backlog that is not due yet.
    pub delayed: u64,
    pub acked_ranges: usize,
    /// Messages that were lost before delivery: evicted from memory, deleted by retention, or
    /// dropped in a repair.
    pub dropped: u64,
    pub consumers: Vec<ConsumerStats>,
    /// Present if the subscription has a filter or a queue policy.
    pub queue: Option<Box<QueueStats>>,
    pub awaits_filter: bool,
    /// For a geo-replication subscription, why the last attempt to copy failed.
    pub copy_problem: Option<String>,
    /// The first offset of an open transaction that the subscription has reached, and its id.
    pub blocking_transaction: Option<(Offset, TransactionId)>,
    /// For a group, an open transaction that has committed an offset for it.
    pub pending_commit: Option<TransactionId>,
    pub activity: ActivityStats,
}

#[derive(Clone, Debug)]
pub struct QueueStats {
    pub settings: Settings,
    pub counts: QueueCounts,
    /// The number of pending dead letters. `error` says what is blocking them.
    pub letters: u64,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct ConsumerStats {
    pub name: String,
    pub peer: Option<Arc<ClientInfo>>,
    /// Negative after a batch that was larger than the consumer's permits.
    pub permits: i64,
    pub unacked: u64,
    /// Whether the consumer has too many unacked messages to be sent more.
    pub is_blocked: bool,
    /// Whether this is the active consumer of an exclusive or failover subscription.
    pub is_active: bool,
    pub slots: Vec<RangeInclusive<u16>>,
    pub messages_out: u64,
    pub bytes_out: u64,
}

/// Describes the partition with all its producers, subscriptions and groups.
pub fn describe(
    partition: &Partition,
    subscriptions: &Subscriptions,
    compactions: &Compactions,
    now: Now,
) -> PartitionStats {
    let attached = partition.producers.values().filter(|producer| producer.attached.is_some());
    let named =
        partition.subscriptions.values().map(|id| stats_of(partition, subscriptions, *id, now));
    PartitionStats {
        producers: attached.map(|producer| producer.named.clone()).collect(),
        subscriptions: named.chain(partition.group_stats()).collect(),
        ..describe_only(partition, subscriptions, compactions, None, now)
    }
}

fn stats_of(
    partition: &Partition,
    subscriptions: &Subscriptions,
    id: SubscriptionId,
    now: Now,
) -> SubscriptionStats {
    let subscription = &subscriptions[&id];

    let mut stats = subscription.stats(partition, Dispatcher::consumers);
    stats.activity = subscription.activity.stats(subscription.dispatcher.is_some(), now);
    if stats.kind.is_none_or(SubscriptionType::honours_delays) {
        stats.delayed = partition.delays.unacked(&subscription.cursor).min(stats.backlog);
    }
    stats
}

/// Describes the partition with no producer, and only the subscription or group of this name.
pub fn describe_only(
    partition: &Partition,
    subscriptions: &Subscriptions,
    compactions: &Compactions,
    name: Option<&str>,
    now: Now,
) -> PartitionStats {
    let is_reader =
        |task: &&Task| matches!(task, Task::Subscription(id) if subscriptions[id].name.is_none());
    let named = name.and_then(|name| match partition.subscriptions.get(name) {
        Some(id) => Some(stats_of(partition, subscriptions, *id, now)),
        None => Some(partition.group_at(name, partition.groups.get(name)?.position())),
    });
    let retained = &partition.retained;
    PartitionStats {
        start_offset: retained.start,
        missing_offsets: retained.count_in_gaps(partition.committed, |end| end),
        horizon: retained.horizon(),
        compacted_messages: retained.compacted.as_ref().map_or(0, |kept| kept.messages),
        compaction: compactions.status(partition),
        tracks: (retained.track, retained.compacted_track()),
        compacted_bytes: 0,
        end_offset: partition.committed,
        published_ms: partition.publish_mark_ms.saturating_sub(partition.timeline.mark_offset_ms()),
        clock_offset_ms: partition.timeline.offset_ms(),
        bytes_in: partition.counts.traffic.get().bytes_in,
        delayed: partition.delays.messages(),
        stored_bytes: 0,
        is_terminated: partition.producer_access.is_terminated,
        deduplicates: partition.deduplicates(),
        epoch: partition.producer_access.epoch,
        producers: Vec::new(),
        waiting_producers: partition.producer_access.waiting.len(),
        routed: partition.routing.as_ref().map(|routing| routing.counts).unwrap_or_default(),
        readers: partition.tasks.iter().filter(is_reader).count(),
        subscriptions: named.into_iter().collect(),
        item_count: partition.subscriptions.len()
            + partition.groups.size()
            + partition.gauges.get(Gauge::Consumers) as usize
            + partition.producer_access.attached,
        uncommitted_group: partition.group_at("", 0),
        activity: partition.counts.activity(partition.has_clients(now), now),
    }
}

impl Subscription {
    /// The subscription's floor, and the number of messages in its backlog.
    pub fn standing(&self, partition: &Partition) -> (Offset, u64) {
        let floor = self
            .dispatcher
            .as_deref()
            .filter(|_| !self.takes_acks)
            .map_or(self.cursor.floor(), |live| live.lowest_needed());
        let unacked_below = |end: Offset| {
            if self.takes_acks { self.cursor.unacked_below(end) } else { end.saturating_sub(floor) }
        };
        // Of the deleted messages, at most those that a compaction has kept can still be read.
        let retained = &partition.retained;
        let compacted = retained
            .compacted
            .as_ref()
            .map_or(0, |kept| kept.messages)
            .min(unacked_below(retained.start));
        (
            floor,
            unacked_below(partition.committed) + compacted
                - retained.count_missing(partition.committed, unacked_below),
        )
    }

    pub fn stats<'a, I: IntoIterator<Item = &'a Consumer>>(
        &'a self,
        partition: &Partition,
        consumers: impl Fn(&'a Dispatcher) -> I,
    ) -> SubscriptionStats {
        let (dispatcher, (floor, backlog)) = (self.dispatcher.as_deref(), self.standing(partition));
        SubscriptionStats {
            name: self.name.clone().unwrap_or_default(),
            is_durable: self.durable,
            is_group: false,
            kind: dispatcher.map(|live| live.kind()),
            properties: self.properties.clone(),
            next_offset: dispatcher.map_or(floor, |live| live.next_offset().max(floor)),
            floor,
            backlog,
            backlog_bytes: 0,
            aborted_bytes: partition.retained.aborted_bytes_from(floor),
            oldest: None,
            delayed: 0,
            acked_ranges: self.cursor.acked_range_count(),
            dropped: dispatcher.map_or(0, |live| live.dropped()),
            consumers: dispatcher.into_iter().flat_map(consumers).map(Consumer::stats).collect(),
            copy_problem: None,
            pending_commit: None,
            activity: ActivityStats::default(),
            blocking_transaction: partition
                .transaction_reached_at(dispatcher.map_or(floor, Dispatcher::lowest_needed)),
            awaits_filter: self.awaits_filter,
            queue: self.policy_state.as_ref().map(|policy_state| {
                Box::new(QueueStats {
                    settings: self.settings(),
                    counts: policy_state.counts,
                    letters: policy_state.letters.count(),
                    error: policy_state.letters.error.clone(),
                })
            }),
        }
    }
}
