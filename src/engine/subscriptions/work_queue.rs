//! Serves a shared subscription as a classic work queue, whose consumers can stop without giving up what they hold, or
//! ask for one message at a time.

use super::dispatch::Consumer;
use super::{acks, locks};
use crate::engine::request::queues::{QueueOp, QueueStatus};
use crate::engine::scope::SubscriptionScope;
use crate::engine::{Call, EventKind};
use crate::types::{Offset, Refusal};

pub fn handle(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    op: QueueOp,
) -> Result<(), Refusal> {
    note_use(scope);
    match op {
        QueueOp::Cancel => {
            scope.dispatcher().cancel(by);
            // The answer separates the consumer's last deliveries from the client's next request.
            if call.request != 0 {
                scope.cx.answer(call, EventKind::Done);
            }
        }
        QueueOp::Get => scope.dispatcher().begin_get(by, call, (1, u32::MAX), 0),
        QueueOp::GiveBack(offsets) => drop(scope.dispatcher().nack(by, &offsets)),
        QueueOp::Acquire(acquire) => locks::acquire(scope, call, by, acquire),
        QueueOp::StopWaiting => scope.dispatcher().stop_waiting(by),
        QueueOp::Settle(settled) => locks::settle(scope, call, by, settled)?,
    }
    scope.wake();
    Ok(())
}

/// Answers the requests for messages that have got some. With `is_idle`, also answers those whose wait is over.
#[inline]
pub fn finish_gets(scope: &mut SubscriptionScope, is_idle: bool) {
    let (task, now_ms, events) = (scope.task(), scope.cx.now().steady_ms, &scope.cx.events);
    let Some(dispatcher) = &mut scope.subscription.dispatcher else { return };
    let ended =
        dispatcher.end_gets(now_ms, |call| is_idle && !events.is_blocked(call.session, task));
    if let Some(at_ms) = dispatcher.take_get_deadline(now_ms) {
        scope.cx.scheduler.set_timer(at_ms, task);
    }
    if !ended.is_empty() {
        let status = status(scope);
        ended.into_iter().for_each(|call| scope.cx.answer(call, EventKind::QueueStatus(status)));
    }
}

/// Restarts the time for which the queue has been unused.
pub fn note_use(scope: &mut SubscriptionScope) {
    let now_ms = scope.cx.now().steady_ms;
    scope.policy_state().into_iter().for_each(|state| state.used_ms = Some(now_ms));
}

pub fn status(scope: &SubscriptionScope) -> QueueStatus {
    let SubscriptionScope { subscription, partition, cx, .. } = scope;
    let (cursor, state) = (&subscription.cursor, subscription.policy_state.as_deref());
    let unacked = subscription.dispatcher.as_ref().map_or(0, |live| live.unacked())
        + cursor.pending().map_or(0, |pending| pending.count());
    // Neither are the messages behind an open transaction ready, nor those that are delayed.
    let later = partition.committed - partition.visible_end() + partition.delays.unacked(cursor);
    let consumers = subscription.dispatcher.as_ref().map_or(0, |live| live.listener_count());
    let used_ms = state.and_then(|state| state.used_ms).filter(|_| consumers == 0);
    QueueStatus {
        ready: subscription.standing(partition).1.saturating_sub(unacked + later),
        unacked,
        published: partition.committed,
        consumers: consumers as u64,
        unused_ms: used_ms.map_or(0, |at_ms| cx.now().steady_ms.saturating_sub(at_ms)),
    }
}

/// Acks every message that no consumer holds. Returns the status from before.
pub fn purge(scope: &mut SubscriptionScope) -> QueueStatus {
    let (status, all) = (status(scope), 0..scope.partition.visible_end());
    if !all.is_empty() {
        let ready = scope.subscription.in_hand(&all).gaps(&all).collect();
        scope.begin_splitting();
        acks::apply(scope, 0, ready);
    }
    status
}

/// Returns what a queue consumer holds as it leaves. Its client may have seen any of it, so each delivery has failed.
/// Returns `None` for any other consumer.
pub fn requeue_all(scope: &mut SubscriptionScope, by: u64) -> Option<()> {
    let consumer = scope.subscription.consumer(by).filter(|one| one.queue_options.is_some())?;
    if Consumer::is_listening(consumer) {
        note_use(scope);
    }
    super::queue::failures::nack(scope, by, std::slice::from_ref(&(0..Offset::MAX)));
    Some(())
}
