//! The state of one partition. Each concern keeps its own part here, in a type of its own, so that
//! an idle partition needs no entry in any other table.

pub mod chunks;
pub mod delays;
pub mod fetchers;
pub mod groups;
pub mod retained;
pub mod survivors;
pub mod timeline;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use crate::engine::context::scheduler::Task;
use crate::engine::context::usage::Counts;
use crate::engine::moves::Movement;
use crate::engine::producers::access::ProducerAccess;
use crate::engine::producers::deduplication::histories::Producer;
use crate::engine::producers::relay::Routing;
use crate::engine::request::entries::EntryShape;
use crate::engine::retention::backlog_quota::BacklogWatch;
use crate::engine::retention::expiry::Exemptions;
use crate::engine::retention::schedule::Review;
use crate::engine::subscriptions::SubscriptionId;
use crate::engine::subscriptions::queue::policy::Settings;
use crate::engine::transactions::Isolation;
use crate::engine::transactions::coordinator::Coordinator;
use crate::engine::transactions::participant::Participant;
use crate::format::{EntryHeader, dead_letter};
use crate::log::Sizes;
use crate::quota::fair::Share;
use crate::quota::{Chain, Gauge, PartitionGauges, RateLimiter};
use crate::types::Now;
use crate::types::policy::Rules;
use crate::types::{Offset, PartitionId, ProducerId, Refusal};
use chunks::ChunkedMessages;
use delays::Delays;
use fetchers::Fetchers;
use groups::Groups;
use retained::RetainedRanges;
use timeline::Timeline;

/// A partition's definition in the catalog.
#[derive(Clone, Debug)]
pub struct PartitionSpec<'a> {
    pub id: PartitionId,
    pub name: &'a Arc<str>,
    pub persistent: bool,
    /// The partition's index in its topic, if the topic is partitioned.
    pub index: Option<u32>,
    pub rules: Rules,
    pub budgets: Chain<'a>,
    /// The subscriptions that the topic had when this partition was added. They start at the
    /// partition's first message.
    pub inherited: &'a [(String, Settings)],
}

/// The in-memory state of one partition.
#[derive(Default)]
pub struct Partition {
    pub id: PartitionId,
    /// The name to use in error and log messages.
    pub name: Arc<str>,
    pub non_persistent: bool,
    pub index: Option<u32>,
    pub rules: Rules,
    pub gauges: PartitionGauges,
    /// The dispatch rate limiters: first the partition's own, then the limiters of the shared
    /// totals.
    pub dispatch_meters: Box<[RateLimiter]>,
    pub watch: Option<Box<BacklogWatch>>,
    /// The size of the partition's entries from `committed` on.
    pub uncommitted_bytes: u64,
    /// The offset that the next message will get.
    pub appended: Offset,
    /// Messages below this offset are committed, and have been acknowledged to their producers.
    pub committed: Offset,
    /// The value of `appended` when the partition was opened on this shard.
    pub recovered_below: Offset,
    /// The first offset of the oldest open transaction. See [`Partition::visible_end`].
    pub held_from: Option<Offset>,
    pub participant: Option<Box<Participant>>,
    /// Only the partitions of the reserved topic have a transaction coordinator.
    pub coordinator: Option<Box<Coordinator>>,
    pub retained: RetainedRanges,
    pub review: Review,
    pub movement: Option<Movement>,
    /// The last committed entry, unless that entry was committed before startup.
    pub last: Option<EntryShape>,
    pub timeline: Timeline,
    pub publish_mark_ms: u64,
    /// From this offset on, the publish marks equal the timestamps that Kafka clients see.
    pub unindexed_below: Offset,
    pub exemptions: Option<Box<Exemptions>>,
    pub chunked: Option<Box<ChunkedMessages>>,
    /// Chunks below this offset were stored by format 1, and are not tracked in `chunked`.
    pub chunks_unknown_below: Offset,
    pub counts: Counts,
    pub producer_access: ProducerAccess,
    pub producers: BTreeMap<ProducerId, Producer>,
    pub subscriptions: BTreeMap<String, SubscriptionId>,
    /// The subscriptions that see each send, because they may refuse it or must know its size.
    pub limiters: Vec<SubscriptionId>,
    pub groups: Groups,
    /// Whether the subscriptions' policies have been applied since the partition was loaded.
    pub is_applied: bool,
    /// Whether the partition's geo-replication subscriptions match the clusters in its rules.
    pub has_replication_clusters: bool,
    pub routing: Option<Box<Routing>>,
    pub tasks: BTreeSet<Task>,
    pub delays: Delays,
    pub fetchers: Fetchers,
    /// How many more times the partition's tasks run before its cached entries are reviewed.
    pub runs_until_scan: usize,
    /// The number of the latest checkpoint that has encoded the partition, or that began before the
    /// partition existed.
    pub checkpoint_number: u64,
}

impl Partition {
    pub fn new(id: PartitionId) -> Self {
        let retained = RetainedRanges { track: id.into(), ..RetainedRanges::default() };
        Self { id, retained, ..Self::default() }
    }

    /// The end of what consumers, fetches, compaction, expiry and geo-replication may read.
    #[inline]
    pub fn visible_end(&self) -> Offset {
        self.held_from.map_or(self.committed, |offset| offset.min(self.committed))
    }

    pub fn readable_end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::ReadCommitted => self.visible_end(),
            Isolation::ReadUncommitted => self.committed,
        }
    }

    /// Refuses an operation that needs stored messages, if the partition is non-persistent.
    pub fn check_stored(&self) -> Result<(), Refusal> {
        if self.non_persistent {
            let message =
                format!("{} stores no messages to go back to; use a persistent topic", self.name);
            return Err(Refusal::not_allowed(message));
        }
        Ok(())
    }

    /// Measures the partition's stored bytes again, because appends only ever increase the running
    /// count.
    pub fn measure_storage(&mut self, sizes: &dyn Sizes) {
        let stored = self.retained.tracks().map(|track| sizes.stored_bytes(track, 0));
        self.gauges.set(Gauge::Storage, stored.sum::<u64>() + self.uncommitted_bytes);
    }

    /// The start and end offsets that are reported to polls. A partition with no records starts at
    /// its end, because no batch could advance a reader to the end.
    pub fn poll_bounds(&self, isolation: Isolation) -> Range<Offset> {
        let end = self.readable_end(isolation);
        let has_records = self.retained.last_record(end).is_some();
        (if has_records { self.retained.earliest() } else { end })..end
    }

    /// Whether a named producer's resends are deduplicated.
    pub fn deduplicates(&self) -> bool {
        self.rules.deduplicates && !self.non_persistent
    }

    /// Whether the partition is in the middle of a handover: frozen for another shard, or adopted
    /// but not yet assigned to this shard.
    pub fn is_unavailable(&self) -> bool {
        matches!(self.movement, Some(Movement::Frozen | Movement::Adopted))
    }

    /// Whether a producer or a consumer is attached, or a client is fetching.
    pub fn has_clients(&self, now: Now) -> bool {
        self.producer_access.attached > 0
            || self.gauges.get(Gauge::Consumers) > 0
            || !self.fetchers.watchers.is_empty()
            || self.fetchers.lowest_needed(now.steady_ms).is_some()
    }

    /// Refuses a read if the partition belongs to a router, which stores no messages.
    pub fn check_readable(&self) -> Result<(), Refusal> {
        if self.rules.routes {
            return Err(Refusal::not_allowed(format!(
                "{} is a router, and keeps no messages; consume a topic that is bound to it",
                self.name
            )));
        }
        Ok(())
    }

    pub fn share(&self) -> Share {
        self.gauges.budgets().share
    }

    /// Updates the partition's state for an entry that has been appended.
    #[inline]
    pub fn extend(&mut self, header: &EntryHeader, body: &[u8]) {
        if self.appended == self.retained.start {
            self.retained.oldest_ms = header.timeline_ms();
        }
        self.appended = header.offsets().end;
        self.publish_mark_ms = header.publish_mark_ms;
        let producer = header.producer.map(|mark| mark.id);
        // Only a batch that has come straight from a Kafka producer has had its timestamps read.
        if !header.layout.is_record_batch()
            || header.has_log_append_time
            || producer.is_some_and(|id| !id.is_gap_free())
        {
            self.unindexed_below = self.appended;
        }
        if self.non_persistent {
            return;
        }
        if let Some(id) = header.transaction {
            self.add_to_transaction(id, header, body);
        }
        if let Some(mark) = header.layout.chunk(body) {
            self.chunked.get_or_insert_default().add(header, mark);
        }
        let is_letter = |id: ProducerId| {
            id.is_of_dead_letters() || id.is_replica() && dead_letter::may_be_in(body)
        };
        if producer.is_some_and(is_letter) {
            self.exemptions.get_or_insert_default().add_letters(header.offsets());
        }
    }

    /// The number of committed messages from a Kafka group's position on.
    pub fn messages_from(&self, position: Offset) -> u64 {
        let from = self.clamp(position);
        self.committed
            - from
            - self.retained.count_in_gaps(self.committed, |end| end.saturating_sub(from))
    }

    /// The valid cursor position that is nearest to `offset`. It may lie beyond the visible end.
    pub fn clamp(&self, offset: Offset) -> Offset {
        // Only a compacted track can have the messages of a gap.
        let kept = if self.retained.compacted.is_none() {
            self.retained.next_stored(offset)
        } else {
            offset
        };
        kept.max(self.retained.earliest()).min(self.committed)
    }

    /// Like `clamp`, for a new cursor. One that starts at the end gets every message that has yet to become visible.
    pub fn first_position(&self, start: Offset) -> Offset {
        if start == Offset::MAX || self.non_persistent {
            self.visible_end()
        } else {
            self.clamp(start)
        }
    }
}
