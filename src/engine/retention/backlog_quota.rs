//! Backlog quotas and storage limits, which decide on every append whether a partition may accept
//! more.
//!
//! A backlog's size and age are looked up in the index, and later appends are added to the result.
//! Acks can only shrink the backlog, so an ack triggers a new lookup only when the backlog is near
//! its quota.

use std::collections::VecDeque;

use super::expiry;
use crate::engine::Unread;
use crate::engine::context::reads::ReadPurpose;
use crate::engine::context::scheduler::{Scheduler, Task};
use crate::engine::partition::Partition;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::queue::length;
use crate::log::{Cut, CutLimits, LogError, Query};
use crate::quota::fair::Share;
use crate::quota::{Budgets, Gauge, Limit, QuotaAction};
use crate::types::error::quoted;
use crate::types::transaction::Outcome;
use crate::types::{ErrorCode, Offset, PartitionId, Refusal, TrackId};

const LOOKS_PER_CALL: usize = 256;

/// What is known of the backlog of a partition that has a quota.
#[derive(Default)]
pub struct BacklogWatch {
    size_quota: Option<(u64, QuotaAction)>,
    age_quota: Option<(u64, QuotaAction)>,
    /// The size of the committed part of the backlog, without aborted messages.
    size_bytes: u64,
    oldest_ms: Option<u64>,
    /// Whether a cursor has moved since the size and age were looked up.
    is_stale: bool,
    /// The quota that the backlog has reached. This stays set until the backlog is found to be
    /// below the quota.
    reached: Option<Limit>,
    has_subscriptions: bool,
    is_listed: bool,
    doubt: Uncertainty,
}

/// The bytes by which what counts towards a quota differs from [`BacklogWatch::size_bytes`].
#[derive(Clone, Copy)]
struct Unsettled {
    /// These count towards a quota that stops producers.
    uncommitted_bytes: u64,
    /// Nothing is evicted for the messages of open transactions, which may yet abort.
    open_bytes: u64,
}

impl Unsettled {
    #[inline]
    fn of(partition: &Partition) -> Self {
        Self { uncommitted_bytes: partition.uncommitted_bytes, open_bytes: partition.open_bytes() }
    }
}

/// Whether the backlog may be larger than last measured, as after startup or a seek. New producers
/// wait until the backlog has been measured.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Uncertainty {
    #[default]
    None,
    Raised,
    BeingSettled,
}

impl BacklogWatch {
    /// Returns the watch for new budgets. The old watch's measurements are kept only if the quotas
    /// are unchanged.
    pub fn after(old: Option<Box<Self>>, budgets: &Budgets) -> Option<Box<Self>> {
        let quota = |limit| {
            budgets.policy(limit).and_then(|(bound, _)| Some((bound.amount?, bound.action())))
        };
        let (size_quota, age_quota) = (quota(Limit::BacklogQuota), quota(Limit::BacklogAge));
        size_quota.or(age_quota)?;
        let same = old.filter(|old| (old.size_quota, old.age_quota) == (size_quota, age_quota));
        Some(same.unwrap_or_else(|| Box::new(Self { size_quota, age_quota, ..Self::default() })))
    }

    fn used_bytes(&self, evicts: bool, unsettled: Unsettled) -> u64 {
        if evicts {
            self.size_bytes.saturating_sub(unsettled.open_bytes)
        } else {
            self.size_bytes + unsettled.uncommitted_bytes
        }
    }

    /// The first quota of which the backlog has used at least `halves` halves (1 is half full, 2 is
    /// full). `evicts` selects either the quotas that evict or those that do not.
    fn passes(
        &self,
        halves: u64,
        evicts: bool,
        unsettled: Unsettled,
        time_ms: u64,
    ) -> Option<Limit> {
        let passes = |used: Option<u64>, quota: Option<(u64, QuotaAction)>| {
            used.zip(quota).is_some_and(|(used, (most, action))| {
                (action == QuotaAction::Evict) == evicts && used > 0 && 2 * used >= halves * most
            })
        };
        let age_ms = self.oldest_ms.map(|oldest_ms| time_ms.saturating_sub(oldest_ms));
        let by_size = passes(Some(self.used_bytes(evicts, unsettled)), self.size_quota);
        let found =
            [(by_size, Limit::BacklogQuota), (passes(age_ms, self.age_quota), Limit::BacklogAge)];
        found
            .into_iter()
            .find(|(passes, _)| *passes && self.has_subscriptions)
            .map(|(_, limit)| limit)
    }

    fn needs_look(&self, unsettled: Unsettled, time_ms: u64) -> bool {
        let is_near = |evicts| self.passes(1, evicts, unsettled, time_ms).is_some();
        self.is_stale && (self.reached.is_some() || is_near(false) || is_near(true))
            || self.passes(2, true, unsettled, time_ms).is_some()
    }

    /// What to cut off the front of the backlog. As in Pulsar, eviction frees a tenth of the quota.
    /// The index also counts `aborted_bytes`. If the cut passes some of those, another lookup cuts the rest.
    fn cut(&self, unsettled: Unsettled, aborted_bytes: u64, time_ms: u64) -> CutLimits {
        let evicting = |quota: Option<(u64, QuotaAction)>| {
            quota.filter(|(_, action)| *action == QuotaAction::Evict).map(|(most, _)| most)
        };
        let too_large =
            evicting(self.size_quota).filter(|most| self.used_bytes(true, unsettled) >= *most);
        CutLimits {
            before_ms: evicting(self.age_quota)
                .map_or(0, |most| (time_ms + 1).saturating_sub(most)),
            old_below: Offset::MAX,
            keep_bytes: too_large.map_or(u64::MAX, |most| {
                (most - most.div_ceil(10)).saturating_add(aborted_bytes + unsettled.open_bytes)
            }),
            excess_below: Offset::MAX,
        }
    }
}

/// A backlog lookup that is in flight.
#[derive(Clone, Copy)]
pub struct BacklogLookup {
    partition: PartitionId,
    track: TrackId,
    floor: Offset,
    time_ms: u64,
}

/// Schedules the backlog lookups of a shard's partitions.
#[derive(Default)]
pub struct BacklogChecks {
    due: VecDeque<PartitionId>,
    is_looking: bool,
    /// The deferred requests that wait for a backlog to be measured.
    waiting: Vec<Task>,
}

impl BacklogChecks {
    pub fn has_work(&self) -> bool {
        !self.due.is_empty() && !self.is_looking
    }

    /// Has the task woken when the next lookup starts or ends.
    pub fn wait(&mut self, task: Task) {
        self.waiting.push(task);
    }

    fn wake_waiting(&mut self, scheduler: &mut Scheduler) {
        self.waiting.drain(..).for_each(|task| scheduler.wake(Share::default(), task));
    }

    /// Queues the partition for a backlog lookup if one is needed. `surely` forces the lookup, for
    /// when the backlog may have grown other than by an append.
    fn consider(&mut self, partition: &mut Partition, surely: bool, wall_ms: u64) {
        let unsettled = Unsettled::of(partition);
        if let Some(watch) = &mut partition.watch
            && (surely || watch.needs_look(unsettled, partition.timeline.at(wall_ms)))
            && !std::mem::replace(&mut watch.is_listed, true)
        {
            self.due.push_back(partition.id);
        }
    }

    pub fn cursor_moved(&mut self, partition: &mut Partition, may_be_back: bool, wall_ms: u64) {
        if let Some(watch) = &mut partition.watch {
            watch.is_stale = true;
            watch.doubt = if may_be_back { Uncertainty::Raised } else { watch.doubt };
            self.consider(partition, may_be_back, wall_ms);
        }
    }

    /// Records that an entry of `size_bytes`, appended at `at_ms`, has been committed.
    #[inline]
    pub fn grew(&mut self, partition: &mut Partition, size_bytes: u64, at_ms: u64, wall_ms: u64) {
        partition.uncommitted_bytes = partition.uncommitted_bytes.saturating_sub(size_bytes);
        if let Some(watch) = partition.watch.as_mut().filter(|watch| watch.has_subscriptions) {
            watch.size_bytes += size_bytes;
            watch.oldest_ms.get_or_insert(at_ms);
            self.consider(partition, false, wall_ms);
        }
    }
}

/// Whether a new producer must wait, because the partition's backlog may be over its quota and has
/// yet to be measured.
pub fn is_in_doubt(partition: &Partition) -> bool {
    let has_messages = !partition.non_persistent && partition.committed > partition.retained.start;
    has_messages && partition.watch.as_ref().is_some_and(|watch| watch.doubt != Uncertainty::None)
}

/// Refuses a new entry or a new producer if the partition is at a quota.
#[inline]
pub fn check(scope: &mut PartitionScope) -> Result<(), Refusal> {
    if scope.partition.non_persistent {
        return Ok(());
    }
    check_stored(scope)
        .inspect_err(|_| scope.partition.counts.note(|usage| usage.quota_refusals += 1))
}

#[inline]
fn check_stored(scope: &mut PartitionScope) -> Result<(), Refusal> {
    let PartitionScope { partition, cx, .. } = scope;
    if let Some((0, budget)) = partition.gauges.budgets().room(Gauge::Storage) {
        let refusal = budget.refusal(Limit::Storage, &budget.level);
        cx.reviews.touch(partition);
        return Err(refusal);
    }
    let unsettled = Unsettled::of(partition);
    if let Some(watch) = &mut partition.watch {
        let wall_ms = cx.clock.wall_ms();
        if !watch.is_stale {
            watch.reached = watch.passes(2, false, unsettled, partition.timeline.at(wall_ms));
        }
        let reached = watch.reached;
        cx.backlog_checks.consider(partition, false, wall_ms);
        reached.map_or(Ok(()), |limit| Err(over_quota(scope, limit)))?;
    }
    if scope.partition.limiters.is_empty() { Ok(()) } else { length::check(scope) }
}

#[cold]
fn over_quota(scope: &PartitionScope, limit: Limit) -> Refusal {
    let partition = &*scope.partition;
    let (bound, budget) = partition.gauges.budgets().policy(limit).expect("it is watched for that");

    let slowest = scope.durable().min_by_key(|(_, one)| one.cursor.floor());
    let message = format!(
        "the backlog of {} is at its {} of {} (set on the {}); subscription {} holds the oldest message, so consume or skip that, or {}",
        partition.name,
        if limit == Limit::BacklogAge { "age quota" } else { "quota" },
        limit.format_amount(bound.amount.unwrap_or(0)),
        budget.level.kind(),
        quoted(slowest.and_then(|(_, one)| one.name.as_deref()).unwrap_or_default()),
        budget.level.how_to_raise(limit),
    );
    let is_held = bound.action() == QuotaAction::Hold;
    Refusal::new(if is_held { ErrorCode::Held } else { ErrorCode::QuotaExceeded }, message)
}

/// Has the backlog measured again after a transaction with `size_bytes` of entries has ended.
pub fn transaction_ended(scope: &mut PartitionScope, size_bytes: u64, outcome: Outcome) {
    if let Some(watch) = scope.partition.watch.as_mut().filter(|_| size_bytes > 0) {
        if outcome == Outcome::Abort {
            watch.size_bytes = watch.size_bytes.saturating_sub(size_bytes);
            watch.reached.take_if(|limit| *limit == Limit::BacklogQuota);
        }
        scope.cx.backlog_checks.consider(scope.partition, true, scope.cx.clock.wall_ms());
    }
}

/// Checks the quotas during a review, because a backlog ages even while the partition is idle.
pub fn review(scope: &mut PartitionScope) {
    scope.cx.backlog_checks.consider(scope.partition, false, scope.cx.clock.wall_ms());
    if let Some(watch) = &scope.partition.watch
        && let (Some((most_ms, QuotaAction::Evict)), Some(oldest_ms)) =
            (watch.age_quota, watch.oldest_ms)
    {
        scope.review_at(oldest_ms.saturating_add(most_ms));
    }
}

/// Starts the backlog lookups that are due. Only one lookup runs at a time, to leave the disk free
/// for consumers.
pub fn start_lookups(state: &mut ShardState) {
    for _ in 0..LOOKS_PER_CALL {
        let checks = &mut state.cx.backlog_checks;
        let Some(id) = checks.due.pop_front_if(|_| !checks.is_looking) else { return };
        checks.wake_waiting(&mut state.cx.scheduler);
        if let Ok(mut scope) = state.partition(id) {
            start_lookup(&mut scope);
        }
    }
}

fn start_lookup(scope: &mut PartitionScope) {
    let floor = scope.partition.retained.next_kept(scope.backlog_start());
    let time_ms = scope.time_ms();
    let has_subscriptions = scope.durable().next().is_some();
    let PartitionScope { partition, cx, .. } = scope;
    let unsettled = Unsettled::of(partition);
    let Some(watch) = &mut partition.watch else { return };
    watch.is_listed = false;
    watch.has_subscriptions = has_subscriptions;
    watch.is_stale = floor < partition.committed;
    if !watch.is_stale {
        watch.size_bytes = 0;
        watch.oldest_ms = None;
        watch.reached = None;
        watch.doubt = Uncertainty::None;
        return;
    }
    if watch.doubt == Uncertainty::Raised {
        watch.doubt = Uncertainty::BeingSettled;
    }
    cx.backlog_checks.is_looking = true;
    let (track, ticket) = (partition.retained.track, cx.ids.allocate());
    let lookup = BacklogLookup { partition: partition.id, track, floor, time_ms };
    let limits = watch.cut(unsettled, partition.retained.aborted_bytes_from(floor), time_ms);
    let query = Query::Cut { track, from: floor, limits, ticket };
    cx.reads.ask_first(ticket, ReadPurpose::Backlog(lookup), query);
}

/// Records the backlog's size and age, and evicts what the quota does not allow.
pub fn finish_lookup(state: &mut ShardState, lookup: BacklogLookup, cut: Result<Cut, LogError>) {
    let BacklogLookup { partition: id, track, floor, time_ms } = lookup;
    state.cx.backlog_checks.is_looking = false;
    state.cx.backlog_checks.wake_waiting(&mut state.cx.scheduler);
    let Ok(scope) = &mut state.partition(id) else { return };
    let has_moved = scope.partition.retained.next_kept(scope.backlog_start()) != floor;
    // The quota may have been lifted meanwhile.
    let Some(watch) = &mut scope.partition.watch else { return };
    if watch.doubt == Uncertainty::BeingSettled {
        watch.doubt = Uncertainty::None;
    }
    let cut = match cut {
        _ if scope.partition.retained.track != track => return,
        Ok(cut) => cut,
        Err(error) => {
            // The track may have been trimmed during the lookup. The next review tries again.
            tracing::debug!("cannot measure the backlog of {}: {error}", scope.partition.name);
            watch.is_stale = true;
            return scope.cx.reviews.touch(scope.partition);
        }
    };
    let mut quotas = watch.size_quota.into_iter().chain(watch.age_quota);
    if cut.end > floor
        && quotas.any(|(_, action)| action == QuotaAction::Evict)
        && scope.partition.movement.is_none()
    {
        let count = expiry::ack_for_all(scope, cut.end);
        scope.cx.counters.evicted_messages += count;
        scope.partition.counts.add_unread(Unread::BacklogQuota, count);
    }
    let unsettled = Unsettled::of(scope.partition);
    let aborted_bytes = scope.partition.retained.aborted_bytes_from(cut.end);
    let Some(watch) = &mut scope.partition.watch else { return };
    watch.size_bytes = cut.kept_bytes.saturating_sub(aborted_bytes);
    watch.oldest_ms = cut.next_ms;
    watch.is_stale = has_moved;
    watch.reached = watch.passes(2, false, unsettled, time_ms);
    review(scope);
}
