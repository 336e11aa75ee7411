//! A shard's partitions and subscriptions, and the scopes through which they are changed.
//!
//! Code outside `broker` and `persistence` is given a scope, which borrows one partition or one
//! subscription together with the shard's services. It cannot reach any other partition, or the
//! private state of another concern.

use std::collections::BTreeSet;
use std::ops::Bound;

use foldhash::{HashMap, HashSet};

use crate::engine::context::Context;
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::context::scheduler::Task;
use crate::engine::members::MemberRecords;
use crate::engine::moves::{Movement, being_moved};
use crate::engine::partition::Partition;
use crate::engine::persistence::checkpoint_writer::{CheckpointPiece, CheckpointWriter};
use crate::engine::persistence::journal::Change;
use crate::engine::subscriptions::dispatch::Dispatcher;
use crate::engine::subscriptions::queue::QueuePolicyState;
use crate::engine::subscriptions::{Subscription, SubscriptionId};
use crate::engine::{BrokerOptions, Call, Stamp, no_subscription, unknown_partition};
use crate::log::Record;
use crate::quota::fair::Share;
use crate::types::{Now, Offset, PartitionId, Refusal};

/// Partitions are boxed, because a hash table is half empty and is copied when it grows.
pub type Partitions = HashMap<PartitionId, Box<Partition>>;
pub type Subscriptions = HashMap<SubscriptionId, Subscription>;

/// What visiting a partition adds to a step of a checkpoint, on top of the bytes encoded.
const VISIT_BYTES: usize = 256;

/// What the engine's concerns have in common.
pub struct ShardState {
    /// A change that is recorded in the log must be made through a scope, which lets a checkpoint
    /// in progress encode the partition first.
    pub partitions: Partitions,
    /// The keys of `partitions`, in order.
    ids: BTreeSet<PartitionId>,
    pub subscriptions: Subscriptions,
    /// Partitions that have moved to another shard since startup.
    pub departed: HashSet<PartitionId>,
    pub members: MemberRecords,
    pub cx: Context,
    checkpoint: Option<Box<CheckpointWriter>>,
    checkpoints_begun: u64,
}

/// What an operation on one partition may change. Only that partition's subscriptions are to be
/// used.
pub struct PartitionScope<'a> {
    pub partition: &'a mut Partition,
    pub subscriptions: &'a mut Subscriptions,
    pub cx: &'a mut Context,
}

/// What an operation on one subscription may change.
pub struct SubscriptionScope<'a> {
    pub id: SubscriptionId,
    pub subscription: &'a mut Subscription,
    pub partition: &'a mut Partition,
    pub cx: &'a mut Context,
}

impl ShardState {
    pub fn new(options: BrokerOptions) -> Self {
        let (partitions, ids, subscriptions, departed) = Default::default();
        let cx = Context::new(options);
        Self {
            partitions,
            ids,
            subscriptions,
            departed,
            members: MemberRecords::new(),
            cx,
            checkpoint: None,
            checkpoints_begun: 0,
        }
    }

    /// Updates the shard's time. Every input that carries the time calls this first.
    #[inline]
    pub fn set_time(&mut self, now: Now) {
        // A step of the clock changes every partition.
        if self.checkpoint.is_some() && self.cx.clock.may_have_stepped(now) {
            self.partition_ids().into_iter().for_each(|id| self.add_to_checkpoint(id));
        }
        if let Some(step) = self.cx.clock.set(now, &mut self.partitions) {
            self.cx.log.append(Change::ClockStep(step));
            self.cx.reviews.bring_forward();
        }
    }

    pub fn partition_ids(&self) -> Vec<PartitionId> {
        self.ids.iter().copied().collect()
    }

    pub fn is_checkpointing(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Begins a checkpoint of the present state. No other may be in progress.
    pub fn begin_checkpoint(&mut self, stamp: Option<Stamp>) {
        self.checkpoints_begun += 1;
        self.checkpoint = Some(
            CheckpointWriter::new(self.checkpoints_begun, &self.cx, self.members.clone(), stamp)
                .into(),
        );
    }

    /// Does one step of the checkpoint in progress. `visit` is called once for each partition.
    pub fn continue_checkpoint(
        &mut self,
        mut visit: impl FnMut(&mut PartitionScope),
    ) -> Option<CheckpointPiece> {
        let writer = self.checkpoint.as_mut()?;
        let mut max_bytes = self.cx.options.checkpoint_step_bytes;
        let mut unvisited = self.ids.range((writer.from, Bound::Unbounded)).peekable();
        while let Some(id) = unvisited.next_if(|_| writer.size_bytes() < max_bytes) {
            let partition = self.partitions.get_mut(id).expect("both have the same ids");
            visit(&mut PartitionScope {
                partition,
                subscriptions: &mut self.subscriptions,
                cx: &mut self.cx,
            });
            writer.add(partition, &self.subscriptions);
            writer.from = Bound::Excluded(*id);
            max_bytes = max_bytes.saturating_sub(VISIT_BYTES);
        }
        let is_last = unvisited.peek().is_none() && writer.add_commits(max_bytes);
        let piece = writer.take_piece(is_last);
        self.checkpoint.take_if(|_| is_last);
        Some(piece)
    }

    /// Lets the checkpoint in progress, if any, encode a partition that is about to change.
    #[inline]
    fn add_to_checkpoint(&mut self, id: PartitionId) {
        if let Some(writer) = &mut self.checkpoint
            && let Some(partition) = self.partitions.get_mut(&id)
        {
            writer.add(partition, &self.subscriptions);
        }
    }

    #[inline]
    pub fn partition(&mut self, id: PartitionId) -> Result<PartitionScope<'_>, Refusal> {
        self.add_to_checkpoint(id);
        let partition = self.partitions.get_mut(&id).ok_or_else(|| unknown_partition(id))?;
        Ok(PartitionScope { partition, subscriptions: &mut self.subscriptions, cx: &mut self.cx })
    }

    /// Like `partition`, but also refuses a non-persistent partition.
    pub fn stored_partition(&mut self, id: PartitionId) -> Result<PartitionScope<'_>, Refusal> {
        let scope = self.partition(id)?;
        scope.partition.check_stored().map(|()| scope)
    }

    pub fn partition_or_new(&mut self, id: PartitionId) -> PartitionScope<'_> {
        self.add_to_checkpoint(id);
        let partition = self.partitions.entry(id).or_insert_with(|| {
            self.ids.insert(id);
            Partition { checkpoint_number: self.checkpoints_begun, ..Partition::new(id) }.into()
        });
        PartitionScope { partition, subscriptions: &mut self.subscriptions, cx: &mut self.cx }
    }

    #[inline]
    pub fn subscription(&mut self, id: SubscriptionId) -> Option<SubscriptionScope<'_>> {
        if self.checkpoint.is_some() {
            self.add_to_checkpoint(self.subscriptions.get(&id)?.partition);
        }
        let subscription = self.subscriptions.get_mut(&id)?;
        let partition = self.partitions.get_mut(&subscription.partition)?;
        Some(SubscriptionScope { id, subscription, partition, cx: &mut self.cx })
    }

    /// The subscription and the consumer behind a handle.
    #[inline]
    pub fn consumer(&mut self, call: Call) -> Result<(SubscriptionScope<'_>, u64), Refusal> {
        let (id, consumer) = self.cx.handles.consumer(call)?;
        Ok((self.subscription(id).expect("a handle is released with its subscription"), consumer))
    }

    pub fn share_of(&self, id: PartitionId) -> Share {
        self.partitions.get(&id).map_or_else(Share::default, |found| found.share())
    }

    /// Refuses a request for a partition that is moving away, or that has moved since the request
    /// was routed here.
    pub fn check_present(&self, id: PartitionId) -> Result<(), Refusal> {
        match self.partitions.get(&id) {
            Some(found) if found.movement == Some(Movement::Frozen) => {
                Err(being_moved(&found.name))
            }
            None if self.departed.contains(&id) => Err(being_moved("the topic")),
            _ => Ok(()),
        }
    }

    /// Drops a partition that has no clients, with its subscriptions.
    pub fn remove_partition(&mut self, id: PartitionId) -> Option<Box<Partition>> {
        self.add_to_checkpoint(id);
        let mut partition = self.partitions.remove(&id)?;
        self.ids.remove(&id);
        let mut size_bytes = (1 + partition.groups.size()) * ITEM_BYTES;
        for id in partition.subscriptions.values() {
            size_bytes += self.subscriptions.remove(id).map_or(0, |removed| removed.stored_bytes());
            self.cx.holes.remove(*id);
        }
        self.cx.delays.clear(&mut partition);
        self.cx.reviews.cancel(&mut partition);
        self.cx.group_count -= partition.groups.size();
        self.cx.growth.note_shrunk(size_bytes);
        Some(partition)
    }
}

impl PartitionScope<'_> {
    /// One of the partition's subscriptions.
    pub fn subscription(&mut self, id: SubscriptionId) -> SubscriptionScope<'_> {
        let subscription = self.subscriptions.get_mut(&id).expect("the partition lists it");
        SubscriptionScope { id, subscription, partition: self.partition, cx: self.cx }
    }

    pub fn named(&self, name: &str) -> Result<SubscriptionId, Refusal> {
        let found = self.partition.subscriptions.get(name).copied();
        found.ok_or_else(|| no_subscription(&self.partition.name, name))
    }

    /// The partition's durable subscriptions.
    pub fn durable(&self) -> impl Iterator<Item = (SubscriptionId, &Subscription)> {
        let all = self.partition.subscriptions.values().map(|id| (*id, &self.subscriptions[id]));
        all.filter(|(_, one)| one.durable)
    }

    /// The subscriptions and readers that have a task.
    pub fn active(&self) -> Vec<SubscriptionId> {
        let id_of = |task: &Task| if let Task::Subscription(id) = task { Some(*id) } else { None };
        self.partition.tasks.iter().filter_map(id_of).collect()
    }

    /// The first offset that some durable subscription has not acked, or the end.
    pub fn backlog_start(&self) -> Offset {
        self.durable()
            .map(|(_, one)| one.cursor.floor())
            .fold(self.partition.visible_end(), Offset::min)
    }

    /// The present time on the partition's timeline.
    pub fn time_ms(&self) -> u64 {
        self.cx.time_of(self.partition)
    }

    /// See [`Context::touch`].
    pub fn touch(&mut self) {
        self.cx.touch(self.partition);
    }

    /// Plans a review for a time on the partition's timeline.
    pub fn review_at(&mut self, at_ms: u64) {
        self.cx.reviews.plan(self.partition, at_ms);
    }
}

impl SubscriptionScope<'_> {
    pub fn task(&self) -> Task {
        Task::Subscription(self.id)
    }

    pub fn wake(&mut self) {
        self.cx.scheduler.wake(self.partition.share(), self.task());
    }

    /// The subscription's name and topic, for messages.
    pub fn describe(&self) -> String {
        self.subscription.describe(self.partition)
    }

    /// The dispatcher of a subscription that has a consumer.
    pub fn dispatcher(&mut self) -> &mut Dispatcher {
        self.subscription.dispatcher.as_mut().expect("a consumer's handle has a dispatcher")
    }

    pub fn policy_state(&mut self) -> Option<&mut QueuePolicyState> {
        self.subscription.policy_state.as_deref_mut()
    }

    /// Holds back deliveries until every record appended so far is committed, and every answer that
    /// waits for those records has been sent.
    pub fn hold_until_committed(&mut self) {
        self.subscription.ready_at = self.cx.log.appended();
        self.cx.wake_after_commit(self.partition.share(), self.task());
    }

    /// Stores a change that must be committed before anything more is delivered.
    pub fn record_first(&mut self, change: Change) {
        if self.subscription.durable {
            let adds_state = matches!(change, Change::Settings { .. } | Change::Properties { .. });
            let record = Record::from(change);
            self.cx.growth.add(if adds_state { record.encoded_len() } else { 0 });
            self.cx.log.append(record);
            self.hold_until_committed();
        }
    }

    /// See [`Subscription::splits`].
    pub fn begin_splitting(&mut self) {
        if !std::mem::replace(&mut self.subscription.splits, true) {
            self.record_first(Change::Split { id: self.id });
        }
    }
}
