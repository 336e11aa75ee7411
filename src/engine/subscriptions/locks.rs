//! Serves the consumers of a shared subscription that lock the messages which they ask for. A lock is an ack deadline of
//! the consumer's own, and nothing but a renewal extends it.

use std::ops::Range;

use super::acks;
use super::queue::policy::{QueuePolicy, Settings};
use super::queue::{failures, settings};
use crate::engine::scope::SubscriptionScope;
use crate::engine::{Acquire, Call, EventKind, Settlement};
use crate::types::{ErrorCode, Offset, Refusal};

/// A subscription without a queue policy gets this limit, or a message whose lock always expires would come for ever.
const DEFAULT_DELIVERY_LIMIT: u32 = 5;
const MAX_WAIT_MS: u32 = 60_000;

pub fn acquire(scope: &mut SubscriptionScope, call: Call, by: u64, acquire: Acquire) {
    let has_policy =
        scope.policy_state().is_some_and(|state| state.settings.policy != QueuePolicy::default());
    if !has_policy {
        let policy =
            QueuePolicy { delivery_limit: Some(DEFAULT_DELIVERY_LIMIT), ..QueuePolicy::default() };
        let old = scope.subscription.settings();
        // A default dead-letter topic could match the patterns of other consumers, which would then get messages twice.
        let drops_dead_letters = old.dead_letters.is_none();
        settings::replace(scope, Settings { policy, drops_dead_letters, ..old });
    }
    let (now_ms, dispatcher) = (scope.cx.now().steady_ms, scope.dispatcher());
    if let Some(consumer) = dispatcher.consumer_mut(by) {
        let held = Vec::from_iter(consumer.held_in(0..Offset::MAX));
        consumer.tracker.get_or_insert_default().set_deadline(
            Some(acquire.lock_ms.into()),
            held,
            now_ms,
        );
    }
    let until_ms = now_ms + u64::from(acquire.wait_ms.min(MAX_WAIT_MS));
    dispatcher.begin_get(by, call, (acquire.max_messages, acquire.max_bytes), until_ms);
}

/// The ranges must not overlap.
pub fn settle(
    scope: &mut SubscriptionScope,
    call: Call,
    by: u64,
    mut settled: Vec<(Range<Offset>, Settlement)>,
) -> Result<(), Refusal> {
    // Messages may have been deleted while they were locked.
    settled.retain_mut(|(run, _)| {
        run.start = run.start.max(scope.partition.retained.earliest());
        run.start < run.end
    });
    let consumer = scope.subscription.consumer(by);
    if !settled.iter().all(|(run, _)| consumer.is_some_and(|one| one.holds_all(run))) {
        let message = format!(
            "this consumer of {} does not have those messages locked; their lock may have expired",
            scope.describe()
        );
        return Err(Refusal::new(ErrorCode::Superseded, message));
    }
    let runs = |wanted| {
        Vec::from_iter(
            settled.iter().filter(|(_, kind)| *kind == wanted).map(|(run, _)| run.clone()),
        )
    };
    let now_ms = scope.cx.now().steady_ms;
    if let Some(tracker) = scope.dispatcher().consumer_mut(by).and_then(|one| one.tracker.as_mut())
    {
        tracker.end_probation();
        runs(Settlement::Renew).into_iter().for_each(|run| tracker.renew(run, now_ms));
    }
    acks::apply(scope, by, scope.subscription.cursor.without_pending(runs(Settlement::Accept)));
    failures::nack(scope, by, &runs(Settlement::Release));
    failures::reject(scope, by, &runs(Settlement::Reject));
    scope.cx.answer_after_commit(call, EventKind::Done);
    Ok(())
}
