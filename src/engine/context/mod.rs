//! The services that every part of the engine uses: the log, the scheduler, the cache, outgoing
//! events, and the shard-wide indexes and budgets. Each service keeps its own state private.

pub mod activity;
pub mod cache;
pub mod clock;
pub mod event_queue;
pub mod growth;
pub mod handles;
pub mod log_queue;
mod read_sizes;
pub mod reads;
pub mod scheduler;
pub mod usage;

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashSet;

use crate::engine::partition::Partition;
use crate::engine::partition::delays::DelayIndex;
use crate::engine::producers::internal::PublishQueue;
use crate::engine::retention::backlog_quota::BacklogChecks;
use crate::engine::retention::schedule::ReviewSchedule;
use crate::engine::subscriptions::holes::HoleBudget;
use crate::engine::transactions::{CallOrigin, TransactionCall};
use crate::engine::{BrokerCounters, BrokerOptions, Call, Event, EventKind, SessionId};
use crate::quota::fair::Share;
use crate::types::{Now, Offset, PartitionId, TrackId};
use cache::Cache;
use clock::ShardClock;
use event_queue::EventQueue;
use growth::StateGrowth;
use handles::Handles;
use log_queue::{AfterCommit, LogQueue};
use reads::{Read, Reads};
use scheduler::{Scheduler, Task};

/// One shard's services. It gives no access to any partition or subscription.
pub struct Context {
    pub options: BrokerOptions,
    pub clock: ShardClock,
    pub ids: IdAllocator,
    pub log: LogQueue,
    pub growth: StateGrowth,
    pub scheduler: Scheduler,
    pub watches: crate::engine::fetches::watches::Watches,
    pub reads: Reads,
    pub cache: Cache,
    pub events: EventQueue,
    pub handles: Handles,
    pub publishes: PublishQueue,
    /// The calls between coordinators and participants that wait for the driver.
    pub transaction_calls: VecDeque<(CallOrigin, TransactionCall)>,
    pub reviews: ReviewSchedule,
    pub backlog_checks: BacklogChecks,
    pub delays: DelayIndex,
    pub holes: HoleBudget,
    pub counters: BrokerCounters,
    /// Each subscription with a queue policy holds a clone, so the reference count is their number.
    pub policy_tokens: Rc<()>,
    /// The number of group commits, over all partitions.
    pub group_count: usize,
    /// Partitions that may have entries to geo-replicate to another cluster.
    pub unreplicated: HashSet<PartitionId>,
}

/// Assigns the ids of subscriptions, their generations, consumers, fetches, queries and tracks.
#[derive(Default)]
pub struct IdAllocator {
    last: u64,
}

impl IdAllocator {
    pub fn allocate(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    /// The id that will be assigned next.
    pub fn peek(&self) -> u64 {
        self.last + 1
    }

    /// Records that a stored id is in use. Returns `None` if no shard can have assigned it.
    pub fn reserve(&mut self, id: u64) -> Option<()> {
        (id < 1 << 61).then(|| self.last = self.last.max(id))
    }

    pub fn reserve_track(&mut self, track: TrackId) -> Option<()> {
        self.reserve(track.number().unwrap_or(0))
    }
}

impl Context {
    pub fn new(options: BrokerOptions) -> Self {
        Self {
            options,
            clock: ShardClock::default(),
            ids: IdAllocator::default(),
            log: LogQueue::default(),
            growth: StateGrowth::default(),
            scheduler: Scheduler::default(),
            watches: Default::default(),
            reads: Reads::default(),
            cache: Cache::new(options.cache_bytes, options.max_converted_bytes),
            events: EventQueue::new(options.send_bytes),
            handles: Handles::default(),
            publishes: PublishQueue::default(),
            transaction_calls: VecDeque::new(),
            reviews: ReviewSchedule::default(),
            backlog_checks: BacklogChecks::default(),
            delays: DelayIndex::default(),
            holes: HoleBudget::default(),
            counters: BrokerCounters::default(),
            policy_tokens: Rc::default(),
            group_count: 0,
            unreplicated: HashSet::default(),
        }
    }

    /// The time given with the latest input.
    pub fn now(&self) -> Now {
        self.clock.now()
    }

    /// The present time on the partition's timeline.
    pub fn time_of(&self, partition: &Partition) -> u64 {
        partition.timeline.at(self.clock.wall_ms())
    }

    pub fn answer(&mut self, call: Call, kind: EventKind) {
        self.events.send(call.session, call.event(kind));
    }

    /// Answers once everything appended so far is committed.
    pub fn answer_after_commit(&mut self, call: Call, kind: EventKind) {
        self.send_after_commit(call.session, call.event(kind));
    }

    /// Tells the client that its handle is no longer open, after all its pending receipts.
    pub fn announce_release(&mut self, call: Call, kind: EventKind) {
        self.send_after_commit(call.session, Event { released: true, ..call.event(kind) });
    }

    fn send_after_commit(&mut self, session: SessionId, event: Event) {
        if self.log.is_all_committed() {
            self.events.send(session, event);
        } else {
            self.log.after_commit(AfterCommit::Send(session, event));
        }
    }

    pub fn wake_after_commit(&mut self, share: Share, task: Task) {
        if self.log.is_all_committed() {
            self.scheduler.wake(share, task);
        } else {
            self.log.after_commit(AfterCommit::Wake(task));
        }
    }

    /// Puts the task to sleep until the first of `offsets` is in the cache. Later offsets may be
    /// read at the same time.
    pub fn read(
        &mut self,
        task: Task,
        partition: &Partition,
        track: TrackId,
        offsets: Range<Offset>,
    ) -> &mut Read {
        self.scheduler.suspend(task);
        let read = self.reads.begin(partition, track, offsets);
        read.waiting.push(task);
        read
    }

    /// Schedules a review and a backlog check, after any change that may move the start of the
    /// partition's backlog in either direction.
    pub fn touch(&mut self, partition: &mut Partition) {
        self.reviews.touch(partition);
        self.backlog_checks.cursor_moved(partition, true, self.clock.wall_ms());
    }
}
