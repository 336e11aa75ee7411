//! Failed deliveries: which message is to blame, and whether it is redelivered now, later or never.
//!
//! A negative ack names the failed message, but a crash or a missed ack deadline does not. A crash
//! or a missed deadline therefore exhausts a message's delivery limit only if the message was the
//! only one that the consumer held.

use std::ops::Range;

use super::letters;
use crate::engine::persistence::journal::Change;
use crate::engine::scope::SubscriptionScope;
use crate::engine::subscriptions::dispatch::{Attempt, Consumer, Progress};
use crate::engine::subscriptions::{Subscription, delivery};
use crate::format::dead_letter::Reason;
use crate::types::{Now, Offset, extend_runs};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Blame {
    /// The consumer has nacked the message.
    Named,
    /// The consumer failed while it had no other message to work on.
    Alone,
    /// The ack deadline has passed, perhaps while the consumer was stuck on another message.
    Late,
    /// The message is the oldest that the consumer held when it failed.
    Likely,
    /// Like `Likely`, but the consumer has asked for redelivery, so the message backs off.
    Redelivered,
}

/// Merges ranges into a set, because a client may name the same messages any number of times.
fn merged(ranges: &[Range<Offset>]) -> rangemap::RangeSet<Offset> {
    ranges.iter().filter(|range| !range.is_empty()).cloned().collect()
}

fn held_by(subscription: &Subscription, by: u64, range: &Range<Offset>) -> Vec<Range<Offset>> {
    let consumer = subscription.consumer(by).filter(|_| !range.is_empty());
    consumer.into_iter().flat_map(|one| one.held_in(range.clone())).collect()
}

/// The messages in `ranges` that the consumer holds. Every other chunk of the same messages is
/// included, because a client names only one chunk. What an open transaction has acked is left out.
fn held_whole(
    subscription: &Subscription,
    by: u64,
    ranges: &[Range<Offset>],
) -> Vec<Range<Offset>> {
    let mut whole = merged(ranges);
    subscription.consumer(by).inspect(|one| one.chunks().complete(&mut whole));
    let held = whole.iter().flat_map(|range| held_by(subscription, by, range));
    subscription.cursor.without_pending(held.collect())
}

fn oldest_held(consumer: &Consumer) -> Option<Range<Offset>> {
    let first = consumer.held_in(0..Offset::MAX).next()?.start;
    Some(consumer.delivery_of(first).unwrap_or(first..first + 1))
}

/// Handles a negative ack for the messages in `ranges` that the consumer holds.
pub fn nack(scope: &mut SubscriptionScope, by: u64, ranges: &[Range<Offset>]) {
    fail(scope, by, ranges, Blame::Named);
}

/// Handles a final negative ack, after which the messages are never redelivered.
pub fn reject(scope: &mut SubscriptionScope, by: u64, ranges: &[Range<Offset>]) {
    let held = held_whole(scope.subscription, by, ranges);
    letters::dead_letter(scope, &held, Reason::Rejected);
}

/// Handles the abort of a transaction that had acked these messages. Those that have left their consumer have failed,
/// as after a negative ack.
pub fn take_back(scope: &mut SubscriptionScope, ranges: &[Range<Offset>]) {
    let (live, mut failed) = (scope.subscription.dispatcher.as_deref(), Vec::new());
    // A delayed message is released when it falls due.
    let delays = live.filter(|live| live.kind().honours_delays()).map(|_| &scope.partition.delays);
    for range in ranges {
        let held = live.map(|live| live.held_in(range)).unwrap_or_default();
        for Range { mut start, end } in held.gaps(range) {
            while start < end {
                let (is_delayed, until) = delays.map_or((false, end), |delays| delays.look(start));
                failed.extend((!is_delayed).then_some(start..until.min(end)));
                start = until;
            }
        }
    }
    count_failures(scope, 0, failed, Blame::Named);
}

/// Backs off the consumer's oldest message when the consumer asks for redelivery of all that it
/// holds, in order. Some clients express a negative ack this way.
pub fn back_off_oldest(scope: &mut SubscriptionScope, by: u64) -> Option<()> {
    scope.policy_state()?.settings.policy.backoff_ms?;
    let oldest = oldest_held(scope.subscription.consumer(by)?)?;
    fail(scope, by, &[oldest], Blame::Named)
}

/// Marks all of a consumer's unacked messages as suspect, when the consumer is about to return them
/// without naming a failed message. Returns `None` if no message is blamed.
pub fn suspect_all(scope: &mut SubscriptionScope, by: u64, is_leaving: bool) -> Option<()> {
    scope.policy_state()?.settings.policy.delivery_limit?;
    let consumer = scope.subscription.consumer(by)?;
    let (held, oldest) = (Vec::from_iter(consumer.held_in(0..Offset::MAX)), oldest_held(consumer)?);
    let (blamed, blame) = match consumer.tracker.as_ref().and_then(|tracker| tracker.trial()) {
        Some(trial) => (trial, Blame::Alone),
        None => (oldest, if is_leaving { Blame::Likely } else { Blame::Redelivered }),
    };
    scope.policy_state()?.suspects.extend(held);
    fail(scope, by, &[blamed], blame);
    begin_probation(scope);
    Some(())
}

fn fail(
    scope: &mut SubscriptionScope,
    by: u64,
    ranges: &[Range<Offset>],
    blame: Blame,
) -> Option<()> {
    count_failures(scope, by, held_whole(scope.subscription, by, ranges), blame)
}

/// Redelivers, backs off or dead-letters messages that the consumer `by` holds, or with zero that none holds.
fn count_failures(
    scope: &mut SubscriptionScope,
    by: u64,
    failed: Vec<Range<Offset>>,
    blame: Blame,
) -> Option<()> {
    let now_ms = scope.cx.now().steady_ms;
    let Subscription { policy_state, dispatcher, cursor, durable, .. } = scope.subscription;
    let (mut counted, mut spent, mut has_suspects) = (Vec::new(), Vec::new(), false);
    for Range { mut start, end } in failed {
        while start < end {
            let (before, same_until) = cursor.redeliveries_at(start);
            let (run, failures) = (start..end.min(same_until), before.saturating_add(1));
            let policy = policy_state.as_ref().map(|state| &state.settings.policy);
            let left =
                policy.and_then(|policy| Some(policy.delivery_limit?.saturating_sub(failures)));
            let backoff_ms = policy.and_then(|policy| policy.backoff_after(failures));
            start = run.end;
            if left == Some(0) && matches!(blame, Blame::Named | Blame::Alone) {
                dispatcher.as_mut().map(|live| live.ack(by, run.clone()));
                extend_runs(&mut spent, run);
                continue;
            }
            if left != Some(0) {
                cursor.count_redelivery(run.clone());
                extend_runs(&mut counted, run.clone());
            }
            if let Some(state) = policy_state
                && blame != Blame::Named
                && matches!(left, Some(0 | 1))
            {
                state.suspects.insert(run.clone());
                has_suspects = true;
            }
            match policy_state.as_mut().zip(backoff_ms).filter(|_| blame != Blame::Likely) {
                Some((state, span_ms)) => {
                    dispatcher.as_mut().map(|live| live.ack(by, run.clone()));
                    state.backoffs.insert(run, now_ms.saturating_add(span_ms));
                }
                None if by == 0 => drop(dispatcher.as_mut().map(|live| live.release(run, cursor))),
                None => drop(dispatcher.as_mut().map(|live| live.nack(by, &run))),
            }
        }
    }
    if !counted.is_empty() && *durable {
        scope.cx.log.append(Change::Nack { id: scope.id, ranges: counted });
    }
    letters::dead_letter(scope, &spent, Reason::DeliveryLimit);
    scope.wake();
    has_suspects.then(|| begin_probation(scope))
}

fn begin_probation(scope: &mut SubscriptionScope) {
    if scope.policy_state().is_some_and(|state| !state.suspects.is_empty()) {
        let now_ms = scope.cx.now().steady_ms;
        scope.subscription.trackers().for_each(|(.., tracker)| tracker.begin_probation(now_ms));
    }
}

/// Starts tracking the deliveries of a consumer that has just joined.
pub fn track_deliveries(subscription: &mut Subscription, by: u64, now: Now) -> Option<()> {
    let state = subscription
        .policy_state
        .as_ref()
        .filter(|state| state.settings.policy != Default::default())?;
    let tracker =
        subscription.dispatcher.as_mut()?.consumer_mut(by)?.tracker.get_or_insert_default();
    tracker.set_deadline(state.settings.policy.ack_deadline_ms, Vec::new(), 0);
    (!state.suspects.is_empty()).then(|| tracker.begin_probation(now.steady_ms))
}

/// Records the consumer's progress, just before its acks of `ranges` are applied.
pub fn note_acks(scope: &mut SubscriptionScope, by: u64, ranges: &[Range<Offset>]) -> Option<()> {
    let consumer = scope.subscription.dispatcher.as_mut()?.consumer_mut(by)?;
    consumer.note_progress(scope.cx.now().steady_ms);
    consumer.tracker.as_ref()?;
    let ranges = merged(ranges);
    let held = || ranges.iter().flat_map(|range| consumer.held_in(range.clone()));
    let first = held().map(|run| run.start).min()?;
    let acked = held().map(|run| run.end - run.start).sum();
    let tracker = consumer.tracker.as_mut()?;
    tracker.note_acks(first, acked, scope.cx.now().steady_ms);
    (tracker.window() < u64::MAX).then(|| scope.wake())
}

/// Delivers as much as the clients' prefetch queues allow.
pub fn deliver_in_turn(scope: &mut SubscriptionScope) -> Option<Progress> {
    let Subscription { policy_state, dispatcher, cursor, .. } = scope.subscription;
    let (state, dispatcher) = (policy_state.as_ref()?, dispatcher.as_mut()?);
    let next = cursor.deliverable_from(dispatcher.lowest_needed()).start;
    let attempt = (next < state.sifted()).then(|| match state.settings.policy.delivery_limit {
        Some(limit) if cursor.redeliveries_at(next).0 >= limit - 1 => Attempt::Last,
        _ => Attempt::Early,
    });
    dispatcher.prepare_trials(attempt, scope.cx.now().steady_ms);
    let progress = delivery::deliver(scope);
    scope.subscription.trackers().for_each(|(.., tracker)| tracker.end_finished_trial());
    progress
}

/// Fails the deliveries whose ack deadline has passed.
pub fn fail_overdue(scope: &mut SubscriptionScope) -> Option<()> {
    let now_ms = Some(scope.cx.now().steady_ms)
        .filter(|now_ms| *now_ms >= scope.cx.clock.catching_up_until_ms)?;
    let overdue = scope
        .subscription
        .trackers()
        .map(|(by, unacked, tracker)| (by, tracker.take_overdue(unacked, now_ms)));
    for (by, runs) in Vec::from_iter(overdue.filter(|(_, runs)| !runs.is_empty())) {
        let consumer = scope.subscription.consumer(by)?;
        // A consumer that locks messages has asked for each of them, so none was merely prefetched.
        if consumer.takes_locks() {
            fail(scope, by, &runs, Blame::Named);
            continue;
        }
        let tracker = consumer.tracker.as_ref()?;
        if let Some(trial) = tracker.trial().or_else(|| tracker.passed_over(now_ms))
            && runs.iter().any(|run| run.contains(&trial.start))
        {
            fail(scope, by, &[trial], Blame::Alone);
        }
        fail(scope, by, &runs, Blame::Late);
    }
    Some(())
}

pub fn end_backoffs(scope: &mut SubscriptionScope) -> Option<()> {
    let Subscription { policy_state, dispatcher, cursor, .. } = scope.subscription;
    let state = policy_state.as_mut()?;
    let due = state.backoffs.take_due(scope.cx.now().steady_ms);
    let dispatcher = dispatcher.as_mut()?;
    due.iter().for_each(|run| _ = dispatcher.release(run.clone(), cursor));
    due.iter().any(|run| state.suspects.overlaps(run)).then(|| begin_probation(scope))
}
