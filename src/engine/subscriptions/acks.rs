//! Handles what consumers send back: flow permits, acks and negative acks. In each function, `by`
//! is the consumer that sent the request.

use std::ops::Range;

use super::queue::failures;
use crate::engine::persistence::journal::Change;
use crate::engine::request::entries::EntryAcks;
use crate::engine::scope::SubscriptionScope;
use crate::engine::{Call, EventKind, transactions};
use crate::types::{ErrorCode, Offset, Refusal};

pub fn flow(scope: &mut SubscriptionScope, by: u64, messages: u32, size_bytes: u32) {
    scope.dispatcher().grant(by, messages, size_bytes);
    scope.wake();
}

pub fn ack(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    generation: u64,
    below: Offset,
    ranges: Vec<Range<Offset>>,
) -> Result<(), Refusal> {
    if let Err(refusal) = check_generation(scope, generation) {
        // An ack that raced with a seek is expected and no longer applies. Ignore it unless the
        // client asked for confirmation.
        return if call.request == 0 { Ok(()) } else { Err(refusal) };
    }
    let ranges = check_ranges(scope, below, ranges)?;
    if scope.subscription.takes_acks {
        // This consumer may never have had the messages that a transaction has acked, and that may yet abort.
        let ranges = scope.subscription.cursor.without_pending(ranges);
        failures::note_acks(scope, by, &ranges);
        apply(scope, by, ranges);
    }
    if call.request != 0 {
        scope.cx.answer_after_commit(call, EventKind::Done);
    }
    Ok(())
}

#[inline]
pub fn check_generation(scope: &SubscriptionScope, generation: u64) -> Result<(), Refusal> {
    if scope.subscription.takes_acks && scope.subscription.generation != generation {
        let message = format!("{} was moved after this message was delivered", scope.describe());
        return Err(Refusal::new(ErrorCode::Superseded, message));
    }
    Ok(())
}

/// Checks a consumer's ack, and returns all the offsets that it covers.
#[inline]
pub fn check_ranges(
    scope: &mut SubscriptionScope,
    below: Offset,
    mut ranges: Vec<Range<Offset>>,
) -> Result<Vec<Range<Offset>>, Refusal> {
    if below > 0 {
        let kind = scope.dispatcher().kind();
        if !kind.allows_cumulative_acks() {
            let message = format!("{} is {kind}; ack its messages one by one", scope.describe());
            return Err(Refusal::not_allowed(message));
        }
        ranges.insert(0, 0..below);
    }
    let end = scope.partition.visible_end();
    match ranges.iter().find(|range| range.is_empty() || range.end > end) {
        Some(bad) if scope.subscription.takes_acks => Err(Refusal::malformed(format!(
            "cannot ack offsets {bad:?} of {}: a range must not be empty, or pass {end}",
            scope.describe()
        ))),
        _ => Ok(ranges),
    }
}

/// Applies acks, and logs them for a durable subscription. `by` is the consumer that most likely
/// holds the messages, or zero.
pub fn apply(scope: &mut SubscriptionScope, by: u64, ranges: Vec<Range<Offset>>) {
    if !ranges.is_empty() {
        apply_in_memory(scope, by, &ranges);
        scope.subscription.activity.acked_at_ms = scope.cx.now().unix_ms;
        if scope.subscription.durable {
            scope.cx.log.append(Change::Ack { id: scope.id, ranges });
        }
    }
    announce_end(scope);
}

pub fn apply_in_memory(scope: &mut SubscriptionScope, by: u64, ranges: &[Range<Offset>]) {
    let SubscriptionScope { id, subscription, partition, cx } = scope;
    // Sifting may have been waiting for these messages to be acked.
    let mut frees_messages = subscription.policy_state.is_some();
    for range in ranges {
        if subscription.policy_state.as_mut().is_some_and(|state| state.forget(range)) {
            subscription.trackers().for_each(|(.., tracker)| tracker.end_probation());
        }
        if let Some(dispatcher) = &mut subscription.dispatcher {
            // Offsets below the cursor's floor have already left the dispatcher.
            frees_messages |=
                dispatcher.ack(by, range.start.max(subscription.cursor.floor())..range.end);
        }
        subscription.cursor.ack(range.clone());
    }
    frees_messages |= cx.holes.note(*id, &subscription.cursor);
    if let Some(dispatcher) = &mut subscription.dispatcher {
        dispatcher.report_unacked(&mut partition.gauges);
        frees_messages |= dispatcher.retry.is_waiting();
    }
    if subscription.durable {
        cx.reviews.touch(partition);
        cx.backlog_checks.cursor_moved(partition, false, cx.clock.wall_ms());
    }
    if frees_messages {
        scope.wake();
    }
}

/// Tells each consumer of entries, once, that the topic is terminated and fully acked.
pub fn announce_end(scope: &mut SubscriptionScope) {
    if scope.partition.producer_access.is_terminated
        && scope.subscription.cursor.floor() >= scope.partition.appended
        && let Some(dispatcher) = &mut scope.subscription.dispatcher
    {
        for call in dispatcher.take_unaware_of_end() {
            scope.cx.answer_after_commit(call, EventKind::Ended);
        }
    }
}

/// Applies acks that have been resolved to offsets. Any entries still in `acks` lie past the end of
/// the partition.
pub fn ack_entries(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    acks: EntryAcks,
) -> Result<(), Refusal> {
    let is_awaited = call.request != 0 || acks.transaction.is_some();
    if let Some(entry) = acks.entries.first().filter(|_| is_awaited) {
        let message =
            format!("cannot ack entry {} of {}: it is past the end", entry.id, scope.describe());
        return Err(Refusal::not_allowed(message));
    }
    if let Some(membership) = acks.transaction {
        return transactions::acks::ack_entries(scope, call, by, membership, acks);
    }
    if acks.is_discard
        && let Some(consumer) = scope.subscription.consumer(by)
    {
        let held = acks.ranges.iter().flat_map(|range| consumer.held_in(range.clone()));
        let owed = held.map(|run| run.end - run.start).sum::<u64>().saturating_sub(1);
        flow(scope, by, owed.try_into().unwrap_or(u32::MAX), 0);
        failures::reject(scope, by, &acks.ranges);
    }
    let generation = scope.subscription.generation;
    if !acks.has_missed || call.request == 0 {
        return ack(scope, call, by, generation, acks.below, acks.ranges);
    }
    ack(scope, Call { request: 0, ..call }, by, generation, acks.below, acks.ranges)?;
    let message = format!(
        "{} divides its batches, so only the consumer that holds one can ack it; it will come again",
        scope.describe()
    );
    Err(Refusal::new(ErrorCode::Superseded, message))
}

pub fn redeliver(scope: &mut SubscriptionScope, call: Call, by: u64, ids: &[Offset]) {
    let everything = 0..Offset::MAX;
    // Under a delivery limit, a message that was only prefetched must not count as an attempt.
    let is_ordered = scope.dispatcher().kind().allows_cumulative_acks();
    if (is_ordered || ids.is_empty()) && failures::suspect_all(scope, by, false).is_some() {
        scope.dispatcher().nack(by, &everything);
    } else if is_ordered {
        failures::back_off_oldest(scope, by);
    }
    if is_ordered {
        // The client has emptied its whole receive queue, whichever messages the request names.
        scope.dispatcher().nack(by, &everything);
        scope.wake();
    } else {
        let named = ids.iter().filter_map(|id| scope.subscription.consumer(by)?.delivery_of(*id));
        let mut ranges = Vec::from_iter(named.chain(ids.is_empty().then_some(everything)));
        ranges.sort_unstable_by_key(|range| range.start);
        nack(scope, by, scope.subscription.generation, &ranges, false);
    }
    // The answer separates the deliveries sent before the request from those sent after it.
    if call.request != 0 {
        scope.cx.answer(call, EventKind::Done);
    }
}

pub fn nack(
    scope: &mut SubscriptionScope,
    by: u64,
    generation: u64,
    ranges: &[Range<Offset>],
    is_final: bool,
) {
    scope.subscription.consumer(by).inspect(|one| one.note_progress(scope.cx.now().steady_ms));
    match is_final {
        _ if scope.subscription.generation != generation => {}
        true => failures::reject(scope, by, ranges),
        false => failures::nack(scope, by, ranges),
    }
}
