//! Enforces a subscription's maximum length in bytes. Messages are measured as they are appended, or else read from disk.

use std::ops::Range;

use super::policy::Overflow;
use super::sizes::MessageSizes;
use super::{QueuePolicyState, length};
use crate::engine::Batch;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::scope::{PartitionScope, SubscriptionScope};
use crate::engine::subscriptions::Subscription;
use crate::engine::subscriptions::cursor::Cursor;
use crate::engine::subscriptions::dispatch::Progress;
use crate::format::Entry;
use crate::types::units::exact_size;
use crate::types::{ErrorCode, Offset, Refusal};

const MESSAGES_PER_RUN: u64 = 4096;
const MESSAGE_COST: usize = 64;

impl QueuePolicyState {
    fn sizes_mut(&mut self) -> Option<&mut MessageSizes> {
        self.settings
            .policy
            .max_length_bytes
            .map(|_| &mut **self.sifting.sizes.get_or_insert_default())
    }

    /// The first offset that may have yet to be measured, if the length in bytes is limited.
    pub fn unmeasured(&self) -> Option<Offset> {
        self.settings.policy.max_length_bytes.map(|_| self.sizes().map_or(0, MessageSizes::end))
    }

    pub(super) fn sizes(&self) -> Option<&MessageSizes> {
        self.sifting.sizes.as_deref()
    }
}

impl Subscription {
    /// By how many bytes the waiting messages and `more_bytes` exceed the limit, if the overflow action is `overflow`.
    /// The messages from `end` on do not count.
    pub(super) fn excess_bytes(
        &self,
        overflow: Overflow,
        more_bytes: u64,
        end: Offset,
    ) -> Option<u64> {
        let state = self.policy_state.as_ref()?;
        let (_, Some(most_bytes)) = state.settings.policy.limits_for(overflow) else { return None };
        let sizes = state.sizes()?;
        let counted_bytes =
            (sizes.total_bytes() + more_bytes).saturating_sub(sizes.bytes_in(&(end..Offset::MAX)));
        let excess = counted_bytes.checked_sub(most_bytes).filter(|excess| *excess > 0)?;
        let held_bytes = self.in_hand(&(0..end)).iter().map(|run| sizes.bytes_in(run)).sum();
        excess.checked_sub(held_bytes).filter(|excess| *excess > 0)
    }
}

fn add_entry(sizes: &mut MessageSizes, entry: &Entry, cursor: &Cursor) {
    let (header, from) = (&entry.header, sizes.end().max(entry.header.first_offset));
    sizes.skip_to(from);
    let all = header.layout.payload_sizes(&entry.body, header.count);
    all.skip((from - header.first_offset) as usize).for_each(|size_bytes| sizes.push(size_bytes));
    let Range { mut start, end } = from..sizes.end();
    while start < end {
        let unacked = cursor.unacked_from(start);
        sizes.remove(&(start..unacked.start.min(end)));
        start = unacked.end;
    }
}

/// Measures an entry that is being appended, for the subscriptions that have measured all earlier ones.
#[cold]
pub fn note_append(scope: &mut PartitionScope, entry: &Entry) {
    for id in &scope.partition.limiters {
        if let Some(Subscription { policy_state: Some(state), cursor, .. }) =
            scope.subscriptions.get_mut(id)
            && let Some(sizes) = state.sizes_mut()
            && cursor.unacked_from(sizes.end()).start >= entry.header.first_offset
        {
            add_entry(sizes, entry, cursor);
        }
    }
}

/// Measures some of the messages that were stored before the limit was set or the partition was opened.
pub fn measure_backlog(scope: &mut SubscriptionScope) -> Option<Progress> {
    let SubscriptionScope { subscription, partition, cx, .. } = scope;
    let (state, cursor) = (subscription.policy_state.as_deref_mut()?, &subscription.cursor);
    let is_resting = state.sifting.rests_until_ms > cx.now().steady_ms;
    let (sizes, mut measured) = (state.sizes_mut()?, 0);
    sizes.remove(&(0..partition.retained.earliest()));
    while measured < MESSAGES_PER_RUN {
        let next = cursor.unacked_from(sizes.end()).start;
        sizes.skip_to(next);
        if next >= partition.visible_end() || is_resting {
            return None;
        }
        match partition.retained.look(&cx.cache, next, Some(0)) {
            EntryLookup::Entry(entry, _) => {
                add_entry(sizes, entry, cursor);
                measured += u64::from(entry.header.count);
                cx.scheduler.work_bytes += MESSAGE_COST * entry.header.count as usize;
            }
            EntryLookup::Gone(end) => {
                sizes.skip_to(end.min(partition.visible_end()));
                measured += 1;
            }
            EntryLookup::OnDisk(_) if partition.non_persistent => {
                sizes.skip_to(partition.visible_end())
            }
            EntryLookup::OnDisk(track) => return Some(Progress::Needs(track, next..Offset::MAX)),
        }
    }
    Some(Progress::More)
}

/// Refuses a batch whose first message would take a subscription past its limit, if its overflow action is to refuse. A
/// batch cannot be divided, and one that had to fit whole might never do so. Dead letters are sent again until they are
/// taken, so for them any room is enough.
#[inline]
pub fn check(scope: &PartitionScope, batch: &Batch, is_dead_letter: bool) -> Result<(), Refusal> {
    let partition = &*scope.partition;
    for subscription in partition.limiters.iter().filter_map(|id| scope.subscriptions.get(id)) {
        let Some(state) = subscription.policy_state.as_ref().filter(|_| !partition.non_persistent)
        else {
            continue;
        };
        let (_, Some(most_bytes)) = state.settings.policy.limits_for(Overflow::Refuse) else {
            continue;
        };
        let name = || subscription.describe(partition);
        if subscription.cursor.unacked_from(state.unmeasured().unwrap_or(0)).start
            < partition.visible_end()
        {
            return Err(Refusal::new(
                ErrorCode::Unavailable,
                format!("{} is measuring its backlog; try again", name()),
            ));
        }
        let first_bytes =
            batch.layout().payload_sizes(&batch.body, batch.count).next().unwrap_or(0);
        let new_bytes = if is_dead_letter { 1 } else { first_bytes };
        let soon_taken =
            partition.committed..partition.committed + length::soon_taken(subscription, partition);
        let taken_bytes = state.sizes().map_or(0, |sizes| sizes.bytes_in(&soon_taken));
        let excess = subscription.excess_bytes(Overflow::Refuse, new_bytes, Offset::MAX);
        if new_bytes > most_bytes || excess.is_some_and(|excess| excess > taken_bytes) {
            let message = format!(
                "{} has no room for {new_bytes} more bytes under its maximum length of {} (set on the subscription); consume some, or raise it with `geminga subscriptions update --max-length-bytes`",
                name(),
                exact_size(most_bytes)
            );
            return Err(Refusal::new(ErrorCode::QuotaExceeded, message));
        }
    }
    Ok(())
}
