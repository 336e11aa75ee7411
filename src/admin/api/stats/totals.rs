//! The statistics of a topic, added up over its partitions one at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use foldhash::HashSet;

use crate::engine::entries::NamedProducer;
use crate::engine::{ActivityStats, PartitionStats, QueueStats, SubscriptionStats};

#[derive(Default)]
pub struct Totals {
    pub messages_in: u64,
    pub bytes_in: u64,
    pub delayed: u64,
    pub retained: u64,
    pub compacted_messages: u64,
    pub compacted_bytes: u64,
    pub stored_bytes: u64,
    /// The sum, over partitions, of the slowest subscription's backlog.
    pub backlog_bytes: u64,
    pub waiting_producers: usize,
    pub readers: usize,
    pub deduplicates: bool,
    pub is_compacted: bool,
    pub published_ms: u64,
    pub activity: ActivityStats,
    pub producers: Vec<Option<Arc<NamedProducer>>>,
    pub subscriptions: BTreeMap<String, SubscriptionStats>,
    /// The memory addresses of the Kafka members already listed, so that a member is listed once
    /// however many partitions it has.
    members: HashSet<usize>,
}

impl Totals {
    pub fn of(stats: PartitionStats) -> Self {
        let durable = stats.subscriptions.iter().filter(|one| one.is_durable);
        Self {
            messages_in: stats.end_offset,
            bytes_in: stats.bytes_in,
            delayed: stats.delayed,
            retained: stats.retained_messages(),
            compacted_messages: stats.compacted_messages,
            compacted_bytes: stats.compacted_bytes,
            stored_bytes: stats.stored_bytes,
            backlog_bytes: durable.map(|one| one.backlog_bytes).max().unwrap_or(0),
            waiting_producers: stats.waiting_producers,
            readers: stats.readers,
            deduplicates: stats.deduplicates,
            is_compacted: stats.tracks.1.is_some(),
            published_ms: stats.published_ms,
            activity: stats.activity,
            producers: stats.producers,
            subscriptions: stats
                .subscriptions
                .into_iter()
                .map(|one| (one.name.clone(), one))
                .collect(),
            members: HashSet::default(),
        }
    }

    pub fn add(&mut self, other: Self) {
        macro_rules! add { ($($field:ident)*) => { $(self.$field += other.$field;)* }; }
        add!(messages_in bytes_in delayed retained compacted_messages compacted_bytes stored_bytes backlog_bytes);
        add!(waiting_producers readers);
        self.deduplicates |= other.deduplicates;
        self.is_compacted |= other.is_compacted;
        self.published_ms = self.published_ms.max(other.published_ms);
        self.activity.add(other.activity);
        self.producers.extend(other.producers);
        for (name, mut part) in other.subscriptions {
            if part.is_group {
                part.consumers.retain(|member| {
                    member
                        .peer
                        .as_ref()
                        .is_none_or(|peer| self.members.insert(Arc::as_ptr(peer).addr()))
                });
            }
            match self.subscriptions.entry(name) {
                Entry::Vacant(place) => _ = place.insert(part),
                Entry::Occupied(sum) => add_subscription(sum.into_mut(), part),
            }
        }
    }
}

/// Adds one partition's statistics. If settings differ, the first partition's are kept.
fn add_subscription(sum: &mut SubscriptionStats, part: SubscriptionStats) {
    macro_rules! add { ($($field:ident)*) => { $(sum.$field += part.$field;)* }; }
    add!(backlog backlog_bytes delayed acked_ranges dropped);
    sum.activity.add(part.activity);
    sum.kind = sum.kind.or(part.kind);
    sum.oldest = sum.oldest.into_iter().chain(part.oldest).min_by_key(|time| time.unix_ms());
    sum.copy_problem = sum.copy_problem.take().or(part.copy_problem);
    sum.consumers.extend(part.consumers);
    match (&mut sum.queue, part.queue) {
        (Some(sum), Some(part)) => add_queue(sum, *part),
        (sum @ None, part) => *sum = part,
        (Some(_), None) => {}
    }
}

fn add_queue(sum: &mut QueueStats, part: QueueStats) {
    macro_rules! add { ($($field:ident)*) => { $(sum.counts.$field += part.counts.$field;)* }; }
    add!(filtered unjudged dead_lettered looped);
    sum.counts.dead.iter_mut().zip(part.counts.dead).for_each(|(sum, part)| *sum += part);
    sum.letters += part.letters;
    sum.error = sum.error.take().or(part.error);
}
