//! Decides which task runs next. Tenants take turns by weight, and a task sleeps until it can make
//! progress.

use std::collections::BTreeSet;
use std::hash::Hash;

use foldhash::HashSet;

use crate::engine::subscriptions::SubscriptionId;
use crate::quota::fair::{ContentionDetector, FairQueue, Share};
use crate::types::PartitionId;

/// A reader of a partition that the engine schedules. A task sleeps until it can make progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Task {
    Subscription(SubscriptionId),
    Fetch(u64),
    Poll(u64),
    Deferred(u64),
    /// A subscription's dead letters.
    DeadLetters(SubscriptionId),
    /// A router's producer.
    Relay(u64),
    /// A partition's work as a transaction coordinator and as a participant.
    Transactions(PartitionId),
}

#[derive(Default)]
pub struct Scheduler {
    runnable: FairQueue<Task>,
    /// The tasks that are runnable or are waiting for a read, and so need no waking.
    busy: HashSet<Task>,
    /// When to wake which task, by the steady clock.
    timers: BTreeSet<(u64, Task)>,
    /// The work other than delivery that tasks have done in this call of `Broker::dispatch`, as an
    /// equivalent number of bytes copied.
    pub work_bytes: usize,
    pub contention: ContentionDetector,
    /// Whether tenants compete for the core, on this shard or another.
    pub is_contended: bool,
}

impl Scheduler {
    #[inline]
    pub fn wake(&mut self, share: Share, task: Task) {
        if self.busy.insert(task) {
            self.runnable.push_back(share, task);
        }
    }

    /// Makes `wake` ignore the task, until `resume` or `unsuspend` is called.
    pub fn suspend(&mut self, task: Task) {
        self.busy.insert(task);
    }

    pub fn unsuspend(&mut self, task: Task) {
        self.busy.remove(&task);
    }

    /// Runs a suspended task ahead of its tenant's other tasks.
    pub fn resume(&mut self, share: Share, task: Task) {
        self.runnable.push_front(share, task);
    }

    pub fn runnable_count(&self) -> usize {
        self.runnable.len()
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    pub fn poll_runnable(&mut self) -> Option<(Share, Task)> {
        self.runnable.pop().inspect(|(_, task)| self.unsuspend(*task))
    }

    pub fn charge(&mut self, share: Share, cost_bytes: usize) {
        self.runnable.charge(share, cost_bytes);
    }

    pub fn set_timer(&mut self, at_ms: u64, task: Task) {
        self.timers.insert((at_ms, task));
    }

    pub fn cancel_timer(&mut self, at_ms: u64, task: Task) {
        self.timers.remove(&(at_ms, task));
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.timers.first().map(|(at_ms, _)| *at_ms)
    }

    /// The next task whose timer has fired.
    pub fn poll_timer(&mut self, now_ms: u64) -> Option<Task> {
        self.deadline_ms().filter(|at_ms| *at_ms <= now_ms)?;
        self.timers.pop_first().map(|(_, task)| task)
    }
}
