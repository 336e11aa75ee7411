//! Enforces a subscription's maximum length. The length counts waiting messages, and excludes
//! messages that a consumer holds.

use super::chunked;
use super::policy::Overflow;
use crate::engine::partition::Partition;
use crate::engine::scope::{PartitionScope, SubscriptionScope};
use crate::engine::subscriptions::Subscription;
use crate::engine::subscriptions::dispatch::Consumer;
use crate::format::dead_letter::Reason;
use crate::types::{ErrorCode, Offset, Refusal};

const RUNS_AT_ONCE: usize = 4096;

impl Subscription {
    /// Whether the oldest messages would have to be dropped, if every offset up to the end counted
    /// as one message.
    pub fn may_overflow(&self, partition: &Partition) -> bool {
        self.length(Overflow::DropOldest, partition, partition.visible_end())
            .is_some_and(|(most, length)| length > most)
            || self.excess_bytes(Overflow::DropOldest, 0, partition.visible_end()).is_some()
    }

    /// The maximum length and the current length, if the overflow action is `overflow`. The length
    /// is counted up to `end` or, with a filter, up to where sifting has reached.
    fn length(&self, overflow: Overflow, partition: &Partition, end: Offset) -> Option<(u64, u64)> {
        let policy_state = self.policy_state.as_ref()?;
        let most = policy_state.settings.policy.limits_for(overflow).0?;
        let end = if policy_state.settings.filter.is_some() { policy_state.sifted() } else { end };
        let missing =
            partition.retained.count_missing(end, |below| self.cursor.unacked_below(below));
        let held = self.dispatcher.as_ref().map_or(0, |live| live.unacked());
        let pending = self.cursor.pending().map_or(0, |pending| pending.count());
        Some((most, self.cursor.unacked_below(end).saturating_sub(missing + held + pending)))
    }
}

/// Removes the oldest messages if the queue is too long, and then returns whether all the
/// excess was removed.
pub fn drop_oldest(scope: &mut SubscriptionScope) -> Option<bool> {
    let SubscriptionScope { subscription, partition, .. } = &*scope;
    // Only sifting reveals which offsets are chunks of the same message.
    let policy_state = subscription.policy_state.as_ref()?;
    let (end, chunks) = (policy_state.sifted(), policy_state.sifting.chunks.index());
    let length = subscription.length(Overflow::DropOldest, partition, end);
    let mut excess = length.map_or(0, |(most, offsets)| offsets.saturating_sub(most));
    let mut excess_bytes = subscription.excess_bytes(Overflow::DropOldest, 0, end).unwrap_or(0);
    if (excess, excess_bytes) == (0, 0) {
        return None;
    }
    let has_chunks = !chunks.is_empty();
    if has_chunks {
        let held = subscription.dispatcher.as_ref().map(|live| live.held_in(&(0..end)));
        excess = excess.saturating_sub(chunks.continuations(&held.unwrap_or_default()));
    }
    let held = subscription.in_hand(&(0..Offset::MAX));
    let (mut oldest, mut from) = (Vec::new(), partition.retained.start);
    while (excess, excess_bytes) != (0, 0) && from < end && oldest.len() < RUNS_AT_ONCE {
        let run = subscription.cursor.unacked_from(from);
        // Offsets without a message are not part of the length, so dropping them would not shorten it.
        let kept = partition.retained.next_kept(run.start);
        if kept > run.start {
            from = kept;
            continue;
        }
        let run = run.start..run.end.min(partition.retained.kept_until(run.start));
        for free in held.gaps(&(run.start.min(end)..run.end.min(end))) {
            let by_size = policy_state
                .sizes()
                .map_or(free.start, |sizes| sizes.prefix_end(&free, excess_bytes));
            let count = excess.min(free.end - free.start).max(by_size - free.start);
            let dropped = free.start..free.start + count;
            let dropped_bytes = policy_state.sizes().map_or(0, |sizes| sizes.bytes_in(&dropped));
            oldest.extend((count > 0).then_some(dropped));
            (excess, excess_bytes) =
                (excess.saturating_sub(count), excess_bytes.saturating_sub(dropped_bytes));
        }
        from = run.end;
    }
    scope.cx.scheduler.work_bytes += 256 * held.len();
    // Several of the offsets may be chunks of one message, in which case some excess remains.
    let is_all = oldest.is_empty() || (oldest.len() < RUNS_AT_ONCE && !has_chunks);
    chunked::dead_letter_whole(scope, oldest, Reason::Overflow);
    Some(is_all)
}

/// How many messages a work queue's consumers will take as soon as they are committed, counting one that is being sent.
/// These do not count as waiting.
pub(super) fn soon_taken(subscription: &Subscription, partition: &Partition) -> u64 {
    let takers =
        subscription.consumers().filter(|one| one.queue_options.is_some() && one.is_served());
    takers.map(Consumer::permits).sum::<u64>().min(partition.appended - partition.committed + 1)
}

/// Refuses a new entry if a subscription whose overflow action is to refuse is at its maximum
/// length.
#[cold]
pub fn check(scope: &PartitionScope) -> Result<(), Refusal> {
    let partition = &*scope.partition;
    for subscription in partition.limiters.iter().filter_map(|id| scope.subscriptions.get(id)) {
        let length = subscription.length(Overflow::Refuse, partition, partition.appended);
        if let Some((most, _)) = length.filter(|(most, length)| {
            length >= most && length - most >= soon_taken(subscription, partition)
        }) {
            let message = format!(
                "{} is at its maximum length of {most} (set on the subscription); consume some, or raise it with `geminga subscriptions update --max-length`",
                subscription.describe(partition)
            );
            return Err(Refusal::new(ErrorCode::QuotaExceeded, message));
        }
    }
    Ok(())
}
