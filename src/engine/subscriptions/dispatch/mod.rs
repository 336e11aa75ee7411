//! Decides which consumer of a subscription gets which messages, with one file for each dispatch
//! rule. A dispatcher exists only while the subscription has consumers, and none of its state is
//! stored.

mod backlog;
mod chunks;
mod consumer;
mod key_owners;
mod key_shared;
mod prefetch;
mod priorities;
mod shared;
mod single;
mod slots;
mod source;
mod tracker;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use rangemap::RangeSet;

pub use chunks::ChunkIndex;
pub use consumer::{Consumer, Obstacle};
pub use key_shared::StuckKeys;
pub use prefetch::{ClientId, PrefetchQueues, QueueInquiry, QueueReport};
pub use priorities::Priorities;
pub use source::{Bookmark, Source};
pub use tracker::{Attempt, DeliveryTracker};

use super::allowance::Retry;
use super::cursor::Cursor;
use super::queue::policy::QueuePolicy;
use crate::engine::Call;
use crate::quota::{Budgets, Gauge, Limit, PartitionGauges, RateLimiter};
use crate::types::{ErrorCode, Offset, SubscriptionType, TrackId};
use backlog::Backlog;
use key_shared::KeyShared;
use shared::Shared;
use single::Single;

/// The maximum number of deliveries in one run, after which other subscriptions get their turn.
const STEPS_PER_RUN: usize = 256;

/// Consumers by id, which is also the order in which they joined.
type Consumers = BTreeMap<u64, Consumer>;

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    /// There is nothing to do until a message, a permit or an ack arrives, or a socket has room.
    Idle,
    /// Like `Idle`, but also wake at this time on the steady clock.
    Until(u64),
    /// The turn is over, and there may be more to deliver.
    More,
    /// The first of these offsets must be read from disk, and the rest are worth reading with it.
    Needs(TrackId, Range<Offset>),
}

enum Rule {
    Single(Single),
    Shared(Shared),
    Keys(Box<KeyShared>),
}

/// Assigns one subscription's messages to its consumers.
pub struct Dispatcher {
    kind: SubscriptionType,
    takes_acks: bool,
    consumers: Consumers,
    backlog: Backlog,
    rule: Rule,
    /// The offsets last read from disk for new messages. Read-ahead starts once dispatch has
    /// entered this range.
    pub last_read: Option<Range<Offset>>,
    /// The limiters for the subscription's own dispatch rate limits.
    pub rate_limiters: Vec<RateLimiter>,
    pub retry: Retry,
    /// Each consumer's unacked limit: `None` with no policy, `Some(None)` if the policy lifts it.
    consumer_unacked: Option<Option<u64>>,
    unacked: Rc<Cell<u64>>,
    /// The value of `unacked` that was last reported to the partition's tally.
    reported_unacked: u64,
    /// Whether a shared subscription serves only the consumer that has listened for longest.
    has_single_active: bool,
    gets: Vec<Get>,
    /// The time of the timer that has been set for the `gets`.
    get_timer_ms: Option<u64>,
}

/// A consumer's request for some messages.
struct Get {
    consumer: u64,
    call: Call,
    /// How many messages the consumer had been sent before.
    sent_before: u64,
    until_ms: u64,
}

impl Dispatcher {
    /// `index` is the partition's index in its topic.
    pub fn new(
        kind: SubscriptionType,
        takes_acks: bool,
        index: Option<u32>,
        start: Offset,
    ) -> Self {
        let rule = match kind {
            SubscriptionType::Shared => Rule::Shared(Shared::default()),
            SubscriptionType::KeyShared => Rule::Keys(Box::default()),
            _ => Rule::Single(Single::new(kind, index)),
        };
        let backlog = Backlog { next: start, ..Backlog::default() };
        Self {
            kind,
            takes_acks,
            consumers: Consumers::new(),
            backlog,
            rule,
            last_read: None,
            rate_limiters: Vec::new(),
            retry: Retry::default(),
            consumer_unacked: None,
            unacked: Rc::default(),
            reported_unacked: 0,
            has_single_active: false,
            gets: Vec::new(),
            get_timer_ms: None,
        }
    }

    /// Applies the subscription's rate limits and its consumers' unacked limit.
    pub fn apply_limits(&mut self, budgets: &Budgets) {
        let rates = [Limit::SubscriptionDispatchRate, Limit::SubscriptionDispatchByteRate];
        self.retry = Retry::default();
        self.rate_limiters = budgets.own_meters(rates, &self.rate_limiters);
        self.consumer_unacked =
            budgets.policy(Limit::ConsumerUnacked).map(|(bound, _)| bound.amount);
        self.consumers
            .values_mut()
            .for_each(|one| one.limit_unacked(self.kind, self.consumer_unacked));
    }

    /// Applies the parts of a queue policy that decide the order of delivery. Only shared subscriptions have them.
    pub fn apply_policy(&mut self, policy: Option<&QueuePolicy>) {
        let Rule::Shared(_) = self.rule else { return };
        self.backlog.prioritize(policy.is_some_and(|policy| policy.max_priority.is_some()));
        let has_single_active = policy.is_some_and(|policy| policy.single_active_consumer);
        if std::mem::replace(&mut self.has_single_active, has_single_active) {
            self.consumers.values_mut().for_each(|one| one.is_active = None);
        }
        self.elect();
    }

    fn elect(&mut self) {
        if self.has_single_active {
            let listening = self.consumers.values_mut().filter(|one| one.is_listening());
            listening.enumerate().for_each(|(place, one)| one.is_active = Some(place == 0));
        }
    }

    pub fn cancel(&mut self, id: u64) {
        self.consumers.get_mut(&id).map(Consumer::cancel);
        self.elect();
    }

    pub fn listener_count(&self) -> usize {
        self.consumers().filter(|one| one.is_listening()).count()
    }

    pub fn begin_get(
        &mut self,
        id: u64,
        call: Call,
        (messages, size_bytes): (u32, u32),
        until_ms: u64,
    ) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        consumer.reset_permits();
        self.gets.push(Get { consumer: id, call, sent_before: consumer.messages_out, until_ms });
        self.grant(id, messages, size_bytes);
    }

    pub fn stop_waiting(&mut self, id: u64) {
        self.gets.iter_mut().filter(|get| get.consumer == id).for_each(|get| get.until_ms = 0);
    }

    /// Ends the requests that have got a message, and those whose wait is over if `gives_up` agrees. Returns them.
    #[inline]
    pub fn end_gets(&mut self, now_ms: u64, gives_up: impl Fn(Call) -> bool) -> Vec<Call> {
        let ended = self.gets.extract_if(.., |get| {
            let consumer =
                self.consumers.get_mut(&get.consumer).expect("a consumer's request leaves with it");
            let is_over = consumer.messages_out > get.sent_before
                || (get.until_ms <= now_ms && gives_up(get.call));
            is_over.then(|| consumer.revoke_permits()).is_some()
        });
        ended.map(|get| get.call).collect()
    }

    /// When the first wait ends, unless a timer has been set for that time or an earlier one.
    #[inline]
    pub fn take_get_deadline(&mut self, now_ms: u64) -> Option<u64> {
        let at_ms =
            self.gets.iter().map(|get| get.until_ms).filter(|at_ms| *at_ms > now_ms).min()?;
        let is_covered =
            self.get_timer_ms.is_some_and(|set_ms| (now_ms + 1..=at_ms).contains(&set_ms));
        (!is_covered).then(|| *self.get_timer_ms.insert(at_ms))
    }

    pub fn takes_acks(&self) -> bool {
        self.takes_acks
    }

    pub fn unacked(&self) -> u64 {
        self.unacked.get()
    }

    pub fn report_unacked(&mut self, gauges: &mut PartitionGauges) {
        let before = std::mem::replace(&mut self.reported_unacked, self.unacked.get());
        gauges.add(Gauge::Unacked, self.reported_unacked as i64 - before as i64);
    }

    pub fn consumer_count(&self) -> usize {
        self.consumers.len()
    }

    pub fn kind(&self) -> SubscriptionType {
        self.kind
    }

    pub fn consumers(&self) -> impl Iterator<Item = &Consumer> {
        self.consumers.values()
    }

    pub fn consumer(&self, id: u64) -> Option<&Consumer> {
        self.consumers.get(&id)
    }

    pub fn consumer_mut(&mut self, id: u64) -> Option<&mut Consumer> {
        self.consumers.get_mut(&id)
    }

    /// For each consumer that has a tracker: the consumer's id, its unacked count and the tracker.
    pub fn trackers(&mut self) -> impl Iterator<Item = (u64, u64, &mut DeliveryTracker)> {
        self.consumers
            .iter_mut()
            .filter_map(|(id, one)| Some((*id, one.unacked(), one.tracker.as_deref_mut()?)))
    }

    /// Starts tracking the deliveries of every consumer. The messages that they hold get a new ack
    /// deadline.
    pub fn watch(&mut self, deadline_ms: Option<u64>, now_ms: u64) {
        for one in self.consumers.values_mut().filter(|one| !one.takes_locks()) {
            let held = Vec::from_iter(one.held_in(0..Offset::MAX));
            one.tracker.get_or_insert_default().set_deadline(deadline_ms, held, now_ms);
        }
    }

    /// Prepares the consumers for a run under a queue policy. `next` is `None` if there is nothing
    /// to deliver.
    pub fn prepare_trials(&mut self, next: Option<Attempt>, now_ms: u64) {
        self.consumers.values_mut().for_each(|one| one.prepare_trial(next, now_ms));
    }

    /// The offsets in `range` that any consumer holds unacked.
    pub fn held_in(&self, range: &Range<Offset>) -> RangeSet<Offset> {
        self.consumers().flat_map(|one| one.held_in(range.clone())).collect()
    }

    /// Why some keys are blocked, on a key-shared subscription. `takes_none` says whether a
    /// consumer is unable to receive messages.
    pub fn stuck_keys(&self, takes_none: impl Fn(u64) -> bool) -> Option<StuckKeys> {
        if let Rule::Keys(keys) = &self.rule { keys.stuck(takes_none) } else { None }
    }

    pub fn next_offset(&self) -> Offset {
        self.backlog.next
    }

    /// No message below this offset waits for its first delivery.
    pub fn first_undelivered(&self) -> Offset {
        if self.backlog.is_prioritized() { self.lowest_needed() } else { self.backlog.next }
    }

    pub fn dropped(&self) -> u64 {
        self.backlog.dropped
    }

    /// No entry below this offset is needed, unless a message is returned for redelivery.
    pub fn lowest_needed(&self) -> Offset {
        let replay = self.backlog.replay.first().map(|run| run.start);
        let assigned = match &self.rule {
            Rule::Keys(keys) => keys.lowest_waiting(),
            Rule::Shared(shared) => shared.lowest_reserved(&self.consumers),
            Rule::Single(_) => None,
        };
        replay.into_iter().chain(assigned).fold(self.backlog.next, Offset::min)
    }

    /// Why the consumer may not join, worded to follow the subscription's name.
    pub fn objection(
        &self,
        kind: SubscriptionType,
        consumer: &Consumer,
    ) -> Option<(ErrorCode, String)> {
        let why = match &self.rule {
            _ if self.kind != kind => format!("has {} consumers, and this one is {kind}; use the same type", self.kind),
            Rule::Keys(keys) => return keys.objection(consumer),
            _ if kind == SubscriptionType::Exclusive => {
                "is exclusive and has a consumer; wait for it to go, or use another subscription or a shared type".into()
            }
            _ => match self.consumers().find(|one| one.is_listening()) {
                Some(first) if first.is_exclusive() || consumer.is_exclusive() => {
                    "is in exclusive use, or cannot be while it has consumers".into()
                }
                _ => return None,
            },
        };
        Some((ErrorCode::InUse, why))
    }

    pub fn join(&mut self, id: u64, mut consumer: Consumer) {
        consumer.takes_acks = self.takes_acks;
        consumer.all_unacked = self.unacked.clone();
        consumer.limit_unacked(self.kind, self.consumer_unacked);
        match &mut self.rule {
            Rule::Single(single) => single.unsettle(),
            Rule::Shared(_) => {}
            Rule::Keys(keys) => keys.join(id, &consumer, &mut self.backlog),
        }
        self.consumers.insert(id, consumer);
        self.elect();
    }

    /// Removes a consumer. Its unacked messages are redelivered to the other consumers.
    pub fn leave(&mut self, id: u64) -> Option<Consumer> {
        self.nack(id, &(0..Offset::MAX));
        let consumer = self.consumers.remove(&id)?;
        consumer.reserved.iter().for_each(|run| self.backlog.put_back(run.clone()));
        self.gets.retain(|get| get.consumer != id);
        self.elect();
        match &mut self.rule {
            Rule::Single(single) => single.unsettle(),
            Rule::Shared(shared) => shared.leave(id, &consumer),
            Rule::Keys(keys) => keys.leave(id, &consumer),
        }
        Some(consumer)
    }

    /// The offsets that have been skipped since the last call, because the partition no longer has
    /// them.
    pub fn take_skipped(&mut self) -> Vec<Range<Offset>> {
        std::mem::take(&mut self.backlog.skipped)
    }

    /// Forgets every delivery, and continues from `start`. `horizon` is the partition's compaction
    /// horizon.
    pub fn restart(&mut self, start: Offset, horizon: Offset) {
        let old =
            std::mem::replace(&mut self.backlog, Backlog { next: start, ..Backlog::default() });
        self.backlog.prioritize(old.is_prioritized());
        for consumer in self.consumers.values_mut() {
            consumer.release(0..Offset::MAX);
            consumer.reserved.clear();
            consumer.compacted_since = consumer.compacted_since.and(Some(horizon));
        }
        if let Rule::Keys(keys) = &mut self.rule {
            keys.restart();
        }
    }

    pub fn grant(&mut self, id: u64, messages: u32, size_bytes: u32) {
        if let Some(consumer) = self.consumers.get_mut(&id) {
            consumer.grant(messages, size_bytes);
            match &mut self.rule {
                Rule::Single(_) => {}
                Rule::Shared(shared) => shared.grant(id, consumer),
                Rule::Keys(keys) => keys.grant(id),
            }
        }
    }

    /// Applies an ack, which any consumer may send for any message. Returns whether other messages
    /// may have become deliverable.
    pub fn ack(&mut self, by: u64, range: Range<Offset>) -> bool {
        if range.is_empty() {
            return false;
        }
        let own = self.consumers.get_mut(&by).filter(|consumer| consumer.holds_all(&range));
        let unblocks = if let Some(consumer) = own {
            consumer.release(range.clone())
        } else {
            self.backlog.replay.remove(range.clone());
            self.consumers.values_mut().fold(false, |unblocks, consumer| {
                consumer.reserved.remove(range.clone());
                consumer.release(range.clone()) | unblocks
            })
        };
        match &mut self.rule {
            Rule::Single(single) => single.is_handing_over(),
            Rule::Shared(_) => unblocks,
            Rule::Keys(keys) => keys.ack(range) || unblocks,
        }
    }

    /// Queues the messages in `range` that the consumer holds for redelivery, and returns them.
    pub fn nack(&mut self, by: u64, range: &Range<Offset>) -> Vec<Range<Offset>> {
        let consumer = self.consumers.get_mut(&by).filter(|_| !range.is_empty());
        let held = consumer.map(|consumer| consumer.give_back(range.clone())).unwrap_or_default();
        match &mut self.rule {
            Rule::Keys(keys) => held.iter().for_each(|range| keys.give_back(range)),
            _ => held.iter().for_each(|run| self.backlog.put_back(run.clone())),
        }
        held
    }

    /// Returns the consumers that receive whole entries and that have not been told that the topic
    /// has ended, and marks them as told.
    pub fn take_unaware_of_end(&mut self) -> Vec<Call> {
        let entries = self.consumers.values_mut().filter(|one| one.takes_entries());
        entries
            .filter_map(|one| (!std::mem::replace(&mut one.knows_of_end, true)).then(|| one.call()))
            .collect()
    }

    /// Makes messages deliverable once their delay or back-off has ended. Returns whether the
    /// dispatcher had skipped any of them.
    pub fn release(&mut self, offsets: Range<Offset>, cursor: &Cursor) -> bool {
        let passed = offsets.start..offsets.end.min(self.backlog.next);
        if passed.is_empty() {
            return false;
        }
        let mut run = cursor.deliverable_from(passed.start);
        while run.start < passed.end {
            self.backlog.put_back(run.start..run.end.min(passed.end));
            run = cursor.deliverable_from(run.end);
        }
        true
    }

    pub fn run(&mut self, source: &mut Source<'_>) -> Progress {
        let Self { consumers, backlog, rule, .. } = self;
        let outcome = match rule {
            Rule::Single(single) => single.run(consumers, backlog, source),
            Rule::Shared(shared) => shared.run(consumers, backlog, source),
            Rule::Keys(keys) => keys.run(consumers, backlog, source),
        };
        match outcome.err().unwrap_or(Progress::More) {
            Progress::Idle if source.has_paused_client && self.lowest_needed() < source.end => {
                Progress::Until((source.now_ms + 1).next_multiple_of(prefetch::RETRY_MS))
            }
            progress => progress,
        }
    }
}
