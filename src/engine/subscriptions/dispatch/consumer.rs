//! The state of one consumer: its permits, and the messages that it holds unacked.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;
use std::sync::Arc;

use rangemap::RangeSet;

use super::prefetch::{ClientId, PrefetchQueues, QueueMember};
use super::{Attempt, ChunkIndex, DeliveryTracker, single, slots};
use crate::engine::Call;
use crate::engine::request::entries::{ClientInfo, ConsumerSettings};
use crate::engine::{ConsumerStats, QueueConsumer, SessionId};
use crate::format::ChunkMark;
use crate::types::{Offset, Refusal, SubscriptionType, TopicName};

/// The default unacked limit for a shared consumer of entries. A consumer at the limit is sent
/// nothing until half of its messages are acked.
const MAX_UNACKED: u64 = 50_000;
/// The number of batches whose offset range a consumer remembers. An ack for an older batch reads
/// the entry instead.
const MAX_BATCHES: usize = 50_000;

/// Why a consumer cannot be sent any message.
pub enum Obstacle {
    /// The consumer has reached this limit on unacked messages.
    Unacked(u64),
    Probation,
    Permits,
}

pub struct Consumer {
    pub session: SessionId,
    pub handle: u32,
    pub name: String,
    /// Present if the consumer receives whole entries.
    peer: Option<Arc<ClientInfo>>,
    pub queue_options: Option<QueueConsumer>,
    is_cancelled: bool,
    /// Consumers with a lower number are served first.
    pub(super) priority: i32,
    /// The consumer's rank among failover consumers of a non-partitioned topic. The lowest wins.
    pub(super) rank: u32,
    /// The key slots that the consumer chose, if any, in order.
    pub(super) slots: Vec<RangeInclusive<u16>>,
    pub(super) allows_disorder: bool,
    /// For a consumer that reads compacted, the compaction horizon when the consumer began.
    pub compacted_since: Option<Offset>,
    /// Delivering a whole entry may take `permits` below zero, and any delivery may take
    /// `permit_bytes` below zero.
    permits: i64,
    permit_bytes: i64,
    pub(super) takes_acks: bool,
    max_unacked: u64,
    is_blocked: bool,
    /// The messages that have been delivered, and neither acked nor returned for redelivery.
    pending: RangeSet<Offset>,
    unacked: u64,
    /// The unacked count over all the subscription's consumers.
    pub(super) all_unacked: Rc<Cell<u64>>,
    /// Maps the first offset to the end offset of each batch that was delivered whole and is still
    /// at least partly unacked. Only batches from `forgotten_below` on are listed.
    batches: BTreeMap<Offset, Offset>,
    forgotten_below: Offset,
    /// Chunks reserved for this consumer, because it received earlier chunks of the same message.
    pub(super) reserved: RangeSet<Offset>,
    /// The chunks that the consumer holds unacked.
    chunks: ChunkIndex,
    /// Present under a queue policy.
    pub tracker: Option<Box<DeliveryTracker>>,
    /// Present on a durable subscription.
    queue: Option<QueueMember>,
    /// Whether the consumer was active at the last election, if its subscription serves one at a time.
    pub(super) is_active: Option<bool>,
    pub(super) knows_of_end: bool,
    pub(super) messages_out: u64,
    bytes_out: u64,
}

impl Consumer {
    pub fn new(
        session: SessionId,
        handle: u32,
        name: String,
        kind: SubscriptionType,
        entry_settings: Option<&ConsumerSettings>,
        topic: &str,
    ) -> Result<Self, Refusal> {
        let is_ranked = entry_settings.is_some() && kind == SubscriptionType::Failover;

        let slots = entry_settings
            .and_then(|entry_settings| entry_settings.slots.as_deref())
            .map(|asked| slots::check(asked, kind));
        Ok(Self {
            session,
            handle,
            rank: if is_ranked { single::rank(&name, topic) } else { 0 },
            name,
            peer: entry_settings.map(|entry_settings| entry_settings.peer.clone()),
            queue_options: None,
            is_cancelled: false,
            priority: entry_settings.map_or(0, |entry_settings| entry_settings.priority),
            slots: slots.transpose()?.unwrap_or_default(),
            allows_disorder: entry_settings
                .is_some_and(|entry_settings| entry_settings.allows_disorder),
            compacted_since: None,
            permits: 0,
            permit_bytes: if entry_settings.is_some() { i64::MAX } else { 0 },
            takes_acks: true,
            max_unacked: u64::MAX,
            is_blocked: false,
            pending: RangeSet::new(),
            unacked: 0,
            all_unacked: Rc::default(),
            batches: BTreeMap::new(),
            forgotten_below: 0,
            reserved: RangeSet::new(),
            chunks: ChunkIndex::default(),
            tracker: None,
            queue: None,
            is_active: None,
            knows_of_end: false,
            messages_out: 0,
            bytes_out: 0,
        })
    }

    /// Makes this the consumer of a work queue.
    pub fn for_queue(self, options: QueueConsumer) -> Self {
        // A request for one message must not wait for the other consumers to be full.
        let priority =
            if options.is_polling { i32::MIN } else { options.priority.saturating_neg() };
        Self { queue_options: Some(options), priority, permit_bytes: i64::MAX, ..self }
    }

    /// Whether the consumer waits for messages to be sent to it.
    pub fn is_listening(&self) -> bool {
        !self.is_cancelled && !self.queue_options.is_some_and(|options| options.is_polling)
    }

    pub fn takes_locks(&self) -> bool {
        self.queue_options.is_some_and(|options| options.takes_locks)
    }

    /// Takes away the permits for messages and for bytes.
    pub(super) fn reset_permits(&mut self) {
        (self.permits, self.permit_bytes) = (0, 0);
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.queue_options.is_some_and(|options| options.is_exclusive)
    }

    pub(super) fn cancel(&mut self) {
        self.is_cancelled = true;
        self.revoke_permits();
    }

    pub(super) fn revoke_permits(&mut self) {
        self.permits = 0;
    }

    /// The address of the consumer's notifications.
    pub fn call(&self) -> Call {
        Call::unasked(self.session, self.handle)
    }

    pub fn takes_entries(&self) -> bool {
        self.peer.is_some()
    }

    /// Groups the consumer with the others that may share its client's prefetch queue. Mistaking
    /// two clients for one only delays a dead letter, while mistaking one client for two could
    /// dead-letter a message that the application never saw.
    pub fn join_queue(
        &mut self,
        queues: &PrefetchQueues,
        (partition, subscription): (&str, &str),
        role: &str,
    ) {
        let name = self.name.as_str();
        let client = match &self.peer {
            // A Pulsar consumer can span topics and connections. Some clients leave it without a
            // name.
            Some(peer) => {
                let host = peer.address.rsplit_once(':').filter(|_| name.is_empty());
                ClientId::of(&["entries", role, subscription, name, host.unwrap_or_default().0])
            }
            // A native consumer reads one topic.
            None => {
                let topic = partition.parse().map(|name: TopicName| name.whole().to_string());
                let session = name.is_empty().then(|| format!("{:?}", self.session));
                let (topic, session) = (topic.unwrap_or_default(), session.unwrap_or_default());
                ClientId::of(&["native", &topic, subscription, name, &session])
            }
        };
        self.queue = Some(queues.join(client));
    }

    /// Whether the client's prefetch queue is being kept empty for another consumer's trial.
    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.queue.as_ref().is_some_and(QueueMember::is_paused)
            && !self.tracker.as_ref().is_some_and(|tracker| tracker.is_trial_granted())
    }

    /// Records that the application has acked or nacked a message, even one that the consumer no
    /// longer holds.
    #[inline]
    pub fn note_progress(&self, now_ms: u64) {
        self.queue.iter().for_each(|queue| queue.note_progress(now_ms));
    }

    pub(super) fn prepare_trial(&mut self, next: Option<Attempt>, now_ms: u64) {
        let next = next.filter(|_| self.is_served());
        if let Some((tracker, queue)) = self.tracker.as_mut().zip(self.queue.as_ref()) {
            tracker.prepare_trial(queue, self.unacked, next, now_ms);
        }
    }

    /// Sets the unacked limit. `policy` is `None` if no policy is set, and `Some(None)` if the
    /// policy sets no limit.
    pub(super) fn limit_unacked(&mut self, kind: SubscriptionType, policy: Option<Option<u64>>) {
        let default =
            (self.takes_entries() && kind == SubscriptionType::Shared).then_some(MAX_UNACKED);
        let most = policy
            .unwrap_or(default)
            .filter(|_| !kind.allows_cumulative_acks())
            .unwrap_or(u64::MAX);
        if std::mem::replace(&mut self.max_unacked, most) != most {
            self.is_blocked = self.unacked >= most;
        }
    }

    /// How many messages the consumer may be sent now.
    pub fn permits(&self) -> u64 {
        let asked =
            if self.permit_bytes > 0 && !self.is_blocked { self.permits.max(0) as u64 } else { 0 };
        let window = self.tracker.as_ref().map_or(u64::MAX, |tracker| {
            // The consumer cannot ack any part of a chunked message until it has all the chunks.
            tracker.window().max(if self.chunks.awaits_more() { self.unacked + 1 } else { 0 })
        });
        asked.min(self.max_unacked.min(window).saturating_sub(self.unacked))
    }

    /// Whether the consumer has permits left. If not, only a grant can make it ready.
    pub(super) fn has_permits(&self) -> bool {
        self.permits > 0 && self.permit_bytes > 0
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let takes_none = self.permits() == 0 || self.is_paused();
        takes_none.then_some(if self.is_blocked || self.unacked >= self.max_unacked {
            Obstacle::Unacked(self.max_unacked)
        } else if !self.has_permits() {
            Obstacle::Permits
        } else {
            Obstacle::Probation
        })
    }

    /// False only while another consumer is the active one.
    pub fn is_served(&self) -> bool {
        self.is_active != Some(false)
    }

    pub fn stats(&self) -> ConsumerStats {
        ConsumerStats {
            name: self.name.clone(),
            peer: self.peer.clone(),
            permits: if self.permit_bytes > 0 { self.permits } else { 0 },
            unacked: self.unacked,
            is_blocked: self.is_blocked,
            is_active: self.is_active == Some(true),
            slots: self.slots.clone(),
            messages_out: self.messages_out,
            bytes_out: self.bytes_out,
        }
    }

    pub(super) fn grant(&mut self, messages: u32, size_bytes: u32) {
        self.permits = self.permits.saturating_add(messages.into());
        self.permit_bytes = self.permit_bytes.saturating_add(size_bytes.into());
    }

    pub fn unacked(&self) -> u64 {
        self.unacked
    }

    pub(super) fn holds_any(&self) -> bool {
        self.unacked > 0
    }

    pub fn holds_all(&self, range: &Range<Offset>) -> bool {
        self.pending.get(&range.start).is_some_and(|held| range.end <= held.end)
    }

    pub fn held_in(&self, range: Range<Offset>) -> impl Iterator<Item = Range<Offset>> {
        let Range { start, end } = range;
        self.pending.overlapping(range).map(move |held| held.start.max(start)..held.end.min(end))
    }

    /// The offsets of the delivery that contained `offset`, if the consumer still holds part of
    /// that delivery and remembers its extent.
    pub fn delivery_of(&self, offset: Offset) -> Option<Range<Offset>> {
        match self.batches.range(..=offset).next_back() {
            Some((first, end)) if offset < *end => Some(*first..*end),
            _ => (offset >= self.forgotten_below && self.pending.contains(&offset))
                .then(|| offset..offset + 1),
        }
    }

    pub(super) fn take(&mut self, run: Range<Offset>, size_bytes: usize, now_ms: u64) {
        let count = run.end - run.start;
        self.permits -= count as i64;
        self.permit_bytes -= size_bytes as i64;
        self.messages_out += count;
        self.bytes_out += size_bytes as u64;
        if self.takes_acks {
            if let Some(tracker) = &mut self.tracker {
                tracker.take(run.clone(), self.unacked, now_ms);
            }
            self.pending.insert(run);
            self.unacked += count;
            self.all_unacked.update(|all| all + count);
            self.queue.iter().for_each(|queue| queue.report(self.unacked, 0));
            self.is_blocked |= self.unacked >= self.max_unacked;
        }
    }

    pub(super) fn remember_chunk(&mut self, offset: Offset, mark: Option<ChunkMark>) {
        if let Some(mark) = mark.filter(|_| self.takes_acks) {
            self.chunks.insert(offset, mark);
        }
    }

    pub fn chunks(&self) -> &ChunkIndex {
        &self.chunks
    }

    pub(super) fn remember_batch(&mut self, offsets: Range<Offset>) {
        if self.takes_acks && offsets.end - offsets.start > 1 {
            self.batches.insert(offsets.start, offsets.end);
            if self.batches.len() > MAX_BATCHES
                && let Some((_, end)) = self.batches.pop_first()
            {
                self.forgotten_below = self.forgotten_below.max(end);
            }
        }
    }

    /// Removes messages from the consumer's unacked set. Returns whether this unblocks the
    /// consumer.
    pub(super) fn release(&mut self, range: Range<Offset>) -> bool {
        let count: u64 = self.held_in(range.clone()).map(|held| held.end - held.start).sum();
        self.unacked -= count;
        self.all_unacked.update(|all| all - count);
        self.queue.iter().for_each(|queue| queue.report(self.unacked, count));
        self.pending.remove(range.clone());
        self.chunks.remove(&range);
        if let Some(tracker) = &mut self.tracker {
            tracker.release(&range);
        }
        if !self.batches.is_empty() {
            let from = self
                .batches
                .range(..=range.start)
                .next_back()
                .map_or(range.start, |(first, _)| *first);
            let pending = &self.pending;
            self.batches
                .extract_if(from..range.end, |first, end| !pending.overlaps(&(*first..*end)))
                .for_each(drop);
        }
        let is_freed = self.is_blocked && self.unacked <= self.max_unacked / 2;
        self.is_blocked &= !is_freed;
        is_freed
    }

    /// Releases the messages in `range` that the consumer holds, and returns them.
    pub(super) fn give_back(&mut self, range: Range<Offset>) -> Vec<Range<Offset>> {
        let held = self.held_in(range.clone()).collect();
        self.release(range);
        held
    }
}
