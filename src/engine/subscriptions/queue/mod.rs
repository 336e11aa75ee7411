//! Applies a subscription's filter and queue policy: filtering, expiry, limits and dead-lettering.
//! This work runs whether or not the subscription has consumers. Reading ahead of the dispatcher to
//! evaluate messages is called sifting.
//!
//! A message that a filter or a policy removes is simply acked, so the dispatcher needs no
//! knowledge of either. The dispatcher delivers only the messages that have been evaluated.

pub mod byte_length;
pub mod chunked;
pub mod failures;
pub mod length;
pub mod letters;
pub mod policy;
pub mod routed_letters;
pub mod schedule;
pub mod settings;
pub mod sift;
mod sizes;

use std::ops::Range;

use rangemap::RangeSet;

use super::Subscription;
use super::dispatch::{Bookmark, Priorities, Progress};
use crate::engine::scope::SubscriptionScope;
use crate::format::dead_letter::Reason;
use crate::types::Offset;
use letters::DeadLetterQueue;
use policy::{QueuePolicy, Settings};
use schedule::Schedule;

/// The wall clock can be set, so timers on the wall clock are checked this often.
const RECHECK_MS: u64 = 60_000;

/// A subscription's message counts since startup.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueCounts {
    pub filtered: u64,
    /// Messages passed for delivery unevaluated, because their key and properties cannot be read.
    pub unjudged: u64,
    /// Messages removed by the policy, indexed by [`Reason`].
    pub dead: [u64; 4],
    /// Of the removed messages, `dead_lettered` are durable in the dead-letter topic, and `looped`
    /// were dropped because they were in a dead-letter loop.
    pub dead_lettered: u64,
    pub looped: u64,
}

/// A subscription's filter and queue policy, and the state that they need. A subscription with
/// neither has none.
#[derive(Default)]
pub struct QueuePolicyState {
    pub settings: Settings,
    pub letters: DeadLetterQueue,
    pub counts: QueueCounts,
    sifting: Sifting,
    /// The messages that are in a redelivery back-off, with end times on the steady clock.
    pub backoffs: Schedule,
    /// Messages that a consumer held when it failed. Consumers are on probation until these
    /// messages are settled.
    suspects: RangeSet<Offset>,
    timer_ms: Option<u64>,
    /// When the subscription was last used as a work queue, on the steady clock.
    pub used_ms: Option<u64>,
    /// A clone of the broker's token, whose reference count is the number of subscriptions with a
    /// policy.
    policy_token: Option<std::rc::Rc<()>>,
}

/// The results of evaluating messages so far. None of this state is stored.
#[derive(Default)]
struct Sifting {
    /// Every unacked message below this offset has passed the filter, and its expiry time, if any,
    /// is in `expiries`.
    end: Offset,
    bookmark: Bookmark,
    /// When each message expires, by the wall clock.
    expiries: Schedule,
    /// Expired messages. A message that a consumer holds is removed only when the consumer returns
    /// it.
    expired: RangeSet<Offset>,
    /// Messages with a time to live of zero, which expire once the consumers have had one chance to take them.
    immediate: Vec<Range<Offset>>,
    priorities: Priorities,
    chunks: chunked::SiftedChunks,
    /// Present under a maximum length in bytes.
    sizes: Option<Box<sizes::MessageSizes>>,
    /// Whether the later messages will not be read before a consumer comes.
    is_dormant: bool,
    /// Whether the pending read is a read-ahead that no consumer is waiting for.
    is_ahead: bool,
    /// When to try again after a read-ahead has failed.
    rests_until_ms: u64,
}

impl QueuePolicyState {
    /// Drops the state of acked messages. Returns whether the last suspect was among them.
    pub fn forget(&mut self, range: &Range<Offset>) -> bool {
        self.backoffs.remove(range);
        self.sifting.expiries.remove(range);
        self.sifting.chunks.remove(range);
        self.sifting.sizes.iter_mut().for_each(|sizes| sizes.remove(range));
        if !self.sifting.priorities.is_empty() && !range.is_empty() {
            self.sifting.priorities.remove(range.clone());
        }
        let had_suspects = !self.suspects.is_empty();
        for set in [&mut self.suspects, &mut self.sifting.expired] {
            if !set.is_empty() && !range.is_empty() {
                set.remove(range.clone());
            }
        }
        had_suspects && self.suspects.is_empty()
    }

    /// Resets the state after a seek.
    pub fn restart(&mut self) {
        (self.sifting, self.backoffs, self.suspects) = Default::default();
    }

    /// Discards the results of sifting, because the filter or the expiry has changed.
    pub fn sift_again(&mut self) {
        self.sifting = Sifting::default();
    }

    pub fn priorities(&self) -> &Priorities {
        &self.sifting.priorities
    }

    /// The offset up to which messages have been evaluated. Dispatch stops here.
    pub fn sifted(&self) -> Offset {
        self.sifting.end
    }

    /// The first message that the policy will soon read.
    pub fn lowest_needed(&self) -> Option<Offset> {
        (!self.sifting.is_dormant)
            .then_some(self.sifting.end)
            .into_iter()
            .chain(self.unmeasured())
            .min()
    }
}

/// Gives a turn to a subscription that has a filter or a queue policy.
pub fn run(scope: &mut SubscriptionScope) -> Option<Progress> {
    // The subscription's own acks must not wake it, or the task could be runnable while it waits
    // for a read.
    scope.cx.scheduler.suspend(scope.task());
    let progress = apply_policy(scope);
    scope.cx.scheduler.unsuspend(scope.task());
    let is_idle = scope.subscription.dispatcher.is_none() && sift::is_wanted(scope).is_none();
    let state = scope.policy_state()?;
    let QueuePolicy { expire_after_ms, max_length, max_length_bytes, .. } = state.settings.policy;
    state.sifting.is_dormant =
        is_idle && expire_after_ms.or(max_length).or(max_length_bytes).is_none();
    progress
}

/// Checks ack deadlines and back-offs, and then sifts, expires and delivers messages.
fn apply_policy(scope: &mut SubscriptionScope) -> Option<Progress> {
    // Do nothing in two cases. A partition that is moving must keep the state that was handed over.
    // And while the dead-letter queue is full, any delivery could fail and add to that queue.
    if scope.partition.is_unavailable() || scope.policy_state()?.letters.is_full() {
        scope.subscription.trackers().for_each(|(.., tracker)| tracker.withdraw_claim());
        return None;
    }
    // The subscription exists only to wait for the consumers that a seek has closed.
    if !scope.subscription.durable && scope.subscription.dispatcher.is_none() {
        return None;
    }
    failures::fail_overdue(scope);
    failures::end_backoffs(scope);
    let measured = byte_length::measure_backlog(scope);
    let sifted = sift::run(scope)?;
    if !expire_due(scope)? {
        return Some(Progress::More);
    }
    // A message that has yet to be read may have the highest priority.
    if scope.policy_state()?.settings.policy.max_priority.is_some()
        && sift::is_wanted(scope).is_some()
    {
        set_timer(scope);
        return Some(if sifted == Progress::Idle { Progress::More } else { sifted });
    }
    let delivered = failures::deliver_in_turn(scope).unwrap_or(Progress::Idle);
    if matches!(delivered, Progress::Idle | Progress::Until(_)) {
        expire_undelivered(scope);
    }
    // Apply the maximum length only once delivery is idle, because a message that a consumer is
    // about to receive does not count as waiting.
    if matches!(delivered, Progress::Idle | Progress::Until(_))
        && length::drop_oldest(scope) == Some(false)
    {
        return Some(Progress::More);
    }
    set_timer(scope);
    Some(match (delivered, sifted) {
        (needs @ Progress::Needs(..), _) => {
            scope.policy_state()?.sifting.is_ahead = false;
            needs
        }
        (Progress::More, _) => Progress::More,
        (_, Progress::Idle) if let Some(measured) = measured => {
            scope.policy_state()?.sifting.is_ahead = true;
            measured
        }
        (until @ Progress::Until(_), _) => until,
        (_, needs @ Progress::Needs(..)) => needs,
        _ if sift::is_wanted(scope).is_some() => Progress::More,
        _ => Progress::Idle,
    })
}

/// Removes expired messages that no consumer holds. Returns `false` if more are already due.
pub fn expire_due(scope: &mut SubscriptionScope) -> Option<bool> {
    let time_ms = scope.cx.time_of(scope.partition);
    let subscription = &mut *scope.subscription;
    let Sifting { expiries, expired, .. } = &mut subscription.policy_state.as_mut()?.sifting;
    expired.extend(expiries.take_due(time_ms));
    let is_all = expiries.next_ms().is_none_or(|at_ms| at_ms > time_ms);
    let expired = &subscription.policy_state.as_ref()?.sifting.expired;
    if let Some((first, last)) = expired.first().zip(expired.last()) {
        let held = subscription.in_hand(&(first.start..last.end));
        scope.cx.scheduler.work_bytes += 256 * (held.len() + expired.len());
        let free: Vec<_> = expired.iter().flat_map(|run| held.gaps(run)).collect();
        chunked::dead_letter_whole(scope, free, Reason::Expired);
    }
    Some(is_all)
}

fn expire_undelivered(scope: &mut SubscriptionScope) -> Option<bool> {
    let Subscription { policy_state, cursor, .. } = scope.subscription;
    let Sifting { immediate, expired, .. } = &mut policy_state.as_mut()?.sifting;
    immediate.first()?;
    for Range { mut start, end } in std::mem::take(immediate) {
        while let Some(run) = Some(cursor.unacked_from(start)).filter(|run| run.start < end) {
            expired.insert(run.start..run.end.min(end));
            start = run.end.min(end);
        }
    }
    expire_due(scope)
}

pub fn set_timer(scope: &mut SubscriptionScope) -> Option<()> {
    let (now, time_ms) = (scope.cx.now(), scope.cx.time_of(scope.partition));
    let (task, subscription) = (scope.task(), &mut *scope.subscription);
    let policy_state = subscription.policy_state.as_mut()?;
    let expiry_ms = policy_state
        .sifting
        .expiries
        .next_ms()
        .map(|at_ms| now.steady_ms + at_ms.saturating_sub(time_ms).min(RECHECK_MS));
    let retry_ms = Some(policy_state.sifting.rests_until_ms).filter(|at_ms| *at_ms > now.steady_ms);
    let trackers = subscription.dispatcher.iter_mut().flat_map(|live| live.trackers());
    let own = [expiry_ms, retry_ms, policy_state.backoffs.next_ms()].into_iter().flatten();
    let at_ms = trackers
        .filter_map(|(_, unacked, tracker)| tracker.next_ms(unacked, now.steady_ms))
        .map(|at_ms| at_ms.max(scope.cx.clock.catching_up_until_ms))
        .chain(own)
        .min()?;
    // Keep an existing timer unless it fires too late. Timers are never removed here, because
    // the dispatcher may have asked for the same time.
    if policy_state.timer_ms.is_none_or(|set_ms| set_ms <= now.steady_ms || at_ms < set_ms) {
        policy_state.timer_ms = Some(at_ms);
        scope.cx.scheduler.set_timer(at_ms, task);
    }
    Some(())
}
