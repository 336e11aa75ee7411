//! Gives a subscription its turn: runs its dispatcher within its limits, and reads what it needs
//! from disk.

use super::allowance::{self, Allowance};
use super::dispatch::{Progress, Source};
use super::{acks, holes, queue, work_queue};
use crate::engine::Unread;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::scope::SubscriptionScope;
use crate::types::Offset;

pub fn run(scope: &mut SubscriptionScope) {
    let has_policy = scope.subscription.policy_state.is_some();
    let progress = if has_policy { queue::run(scope) } else { deliver(scope) };
    work_queue::finish_gets(scope, !matches!(progress, Some(Progress::More | Progress::Needs(..))));
    let Some(progress) = progress else { return };
    match progress {
        Progress::Idle => {}
        Progress::More => scope.wake(),
        Progress::Until(at_ms) => scope.cx.scheduler.set_timer(at_ms, scope.task()),
        Progress::Needs(track, offsets) => {
            let follower = (offsets.end == Offset::MAX).then_some(scope.id);
            scope.cx.read(scope.task(), scope.partition, track, offsets).following.extend(follower);
        }
    }
    read_ahead(scope);
}

/// Runs the subscription's dispatcher, if it has one.
pub fn deliver(scope: &mut SubscriptionScope) -> Option<Progress> {
    let has_too_many_holes =
        holes::reached_limit(scope.subscription, scope.partition, scope.cx).is_some();
    let (task, now) = (scope.task(), scope.cx.now());
    let SubscriptionScope { id, subscription, partition, cx } = scope;
    let policy_state = subscription.policy_state.as_deref();
    let dispatcher = subscription.dispatcher.as_mut()?;
    // Consumers may have returned messages for redelivery since the last run.
    dispatcher.report_unacked(&mut partition.gauges);
    let given = Allowance::of(partition, Some(dispatcher), cx.scheduler.is_contended, now);
    let before = (cx.events.messages_out, cx.events.delivered_bytes);
    let mut end = policy_state.map_or(partition.visible_end(), |state| state.sifted());
    if has_too_many_holes {
        end = end.min(subscription.cursor.acked_end().max(dispatcher.next_offset()));
    }
    let mut source = Source {
        task,
        share: partition.share(),
        allowance: given,
        retained: &partition.retained,
        compacted_since: None,
        reads_as_poll: false,
        last_attempt: policy_state
            .and_then(|state| Some(state.settings.policy.delivery_limit? - 1)),
        end,
        stored: !partition.non_persistent,
        splits: subscription.splits,
        now_ms: now.steady_ms,
        cursor: &subscription.cursor,
        delays: dispatcher.kind().honours_delays().then_some(&partition.delays),
        is_paused: dispatcher.kind().allows_cumulative_acks()
            && policy_state.is_some_and(|state| state.backoffs.runs() > 0),
        backoffs: policy_state.map(|state| &state.backoffs),
        priorities: policy_state.map(|state| state.priorities()),
        recovered_below: partition.recovered_below,
        has_paused_client: false,
        cache: &cx.cache,
        event_queue: &mut cx.events,
    };
    let dropped = dispatcher.dropped();
    let (progress, skipped) = (dispatcher.run(&mut source), dispatcher.take_skipped());
    if dispatcher.dropped() > dropped {
        partition.counts.add_unread(Unread::Gone, dispatcher.dropped() - dropped);
    }
    let is_held_back =
        source.allowance.is_spent() && dispatcher.lowest_needed() < partition.visible_end();
    let sent = (cx.events.messages_out - before.0, cx.events.delivered_bytes - before.1);
    subscription.activity.note_sent(sent, now);
    allowance::pay(partition, Some(dispatcher), cx.options.core, sent, now);
    dispatcher.report_unacked(&mut partition.gauges);
    if !is_held_back || !given.is_spent() {
        dispatcher.retry.succeed();
    } else if let Some(at_ms) =
        dispatcher.retry.miss(given, id.0 ^ (cx.options.core as u64) << 24, now)
    {
        cx.scheduler.set_timer(at_ms, task);
        partition.counts.note(|usage| usage.dispatch_waits += 1);
    }
    if subscription.takes_acks {
        acks::apply(scope, 0, skipped);
    } else if policy_state.is_some() {
        // Advance the cursor, or the ranges that a filter has acked would pile up between the
        // messages that were sent.
        subscription.cursor.ack(0..dispatcher.lowest_needed());
    }
    let has_more = progress == Progress::Idle && is_held_back && !given.is_spent();
    Some(if has_more { Progress::More } else { progress })
}

/// Reads ahead while a subscription works through a backlog, unless the disk or the cache is needed
/// for other readers.
fn read_ahead(scope: &mut SubscriptionScope) -> Option<()> {
    let SubscriptionScope { id, subscription, partition, cx } = scope;
    let dispatcher = subscription.dispatcher.as_mut()?;
    let next = dispatcher.next_offset();
    let last = dispatcher.last_read.take_if(|last| last.start < next)?;
    if (next..partition.visible_end()).contains(&last.end)
        && !cx.reads.is_busy(&cx.scheduler)
        && cx.cache.is_half_empty(partition.share())
        && let EntryLookup::OnDisk(track) = partition.retained.look(&cx.cache, last.end, None)
    {
        cx.reads.begin(partition, track, last.end..Offset::MAX).following.push(*id);
    }
    Some(())
}
