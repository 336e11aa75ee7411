//! Changes a subscription's settings, through the admin API or through a consumer's filter.

use super::QueuePolicyState;
use super::policy::{Overflow, QueuePolicy, Settings};
use crate::engine::context::scheduler::Task;
use crate::engine::persistence::journal::Change;
use crate::engine::scope::{PartitionScope, SubscriptionScope};
use crate::engine::subscriptions::{Subscription, SubscriptionId, lifecycle};
use crate::filter::Filter;
use crate::types::units::counted;
use crate::types::{ErrorCode, Refusal};

impl Subscription {
    pub fn settings(&self) -> Settings {
        let own = self.policy_state.as_ref().map(|policy_state| policy_state.settings.clone());
        Settings { awaits_filter: self.awaits_filter, ..own.unwrap_or_default() }
    }

    /// Replaces the settings. Call [`apply`] afterwards, except during a restore.
    pub fn set(&mut self, settings: Settings) {
        self.awaits_filter = settings.awaits_filter;
        if !settings.are_plain() || self.policy_state.is_some() {
            // A filter or a policy may ack part of a batch.
            self.splits = true;
            let policy_state = self.policy_state.get_or_insert_default();
            policy_state.settings = settings;
            policy_state.sift_again();
        }
        self.policy_state.take_if(|policy_state| {
            policy_state.settings.are_plain() && policy_state.letters.count() == 0
        });
    }
}

/// Applies the subscription's settings to its partition and its consumers.
pub fn apply(scope: &mut SubscriptionScope) {
    let (id, task) = (scope.id, scope.task());
    let SubscriptionScope { subscription, partition, cx, .. } = scope;
    let policy = subscription.policy_state.as_ref().map(|state| &state.settings.policy);
    let limits = |policy: &&QueuePolicy| {
        policy.max_length_bytes.is_some() || policy.overflow == Some(Overflow::Refuse)
    };
    partition.limiters.retain(|other| *other != id);
    partition.limiters.extend(policy.filter(limits).and(Some(id)));
    if let Some(dispatcher) = &mut subscription.dispatcher {
        dispatcher.apply_policy(policy);
        dispatcher.watch(policy.and_then(|policy| policy.ack_deadline_ms), cx.now().steady_ms);
    } else if policy.is_none() {
        partition.tasks.remove(&task);
    }
    let Some(state) = &mut subscription.policy_state else { return };
    state.used_ms.get_or_insert(cx.now().steady_ms);
    state.policy_token = Some(cx.policy_tokens.clone());
    partition.tasks.insert(task);
    partition.tasks.extend(state.letters.next().and(Some(Task::DeadLetters(id))));
    cx.scheduler.wake(partition.share(), Task::DeadLetters(id));
    cx.wake_after_commit(partition.share(), task);
}

/// Reapplies every subscription's policy after startup, a move, or a change of the TTL.
pub fn apply_all(scope: &mut PartitionScope) {
    for id in Vec::from_iter(scope.partition.subscriptions.values().copied()) {
        let mut one = scope.subscription(id);
        if one.policy_state().map(QueuePolicyState::sift_again).is_some() {
            apply(&mut one);
        }
    }
}

/// Stores and applies settings that have been checked.
pub fn replace(scope: &mut SubscriptionScope, settings: Settings) {
    let Subscription { policy_state, dispatcher, cursor, .. } = scope.subscription;
    // Messages that wait out a back-off are released first, since the policy state may be dropped.
    if let (Some(state), Some(dispatcher), None) =
        (policy_state, dispatcher, settings.policy.backoff_ms)
    {
        while state.backoffs.runs() > 0 {
            for run in state.backoffs.take_due(u64::MAX) {
                dispatcher.release(run, cursor);
            }
        }
    }
    scope.subscription.trackers().for_each(|(.., tracker)| tracker.start_afresh());
    scope.subscription.set(settings.clone());
    scope.record_first(Change::Settings { id: scope.id, settings: settings.into() });
    scope.cx.touch(scope.partition);
    apply(scope);
}

/// Replaces a subscription's settings. The existing filter is kept unless `sets_filter` is
/// true.
pub fn configure(
    scope: &mut PartitionScope,
    id: SubscriptionId,
    mut settings: Settings,
    sets_filter: bool,
) -> Result<(), Refusal> {
    let subscription = &scope.subscriptions[&id];
    let name = subscription.describe(scope.partition);
    let old = subscription.settings();
    let waiting =
        subscription.policy_state.as_ref().map_or(0, |policy_state| policy_state.letters.count());
    if !subscription.durable {
        return Err(Refusal::not_allowed(format!(
            "{name} is not durable, so it takes only the filter that its consumers bring"
        )));
    }
    if !settings.are_plain() {
        scope.cx.growth.check(&scope.cx.log)?;
    }
    let loses_its_topic = settings.dead_letters.is_none() && old.dead_letters.is_some();
    // Letters that are sent again must be packed as before, or they would be stored twice. Those for an exchange follow it,
    // as they follow its bindings, and go to the default dead-letter topic if there is no longer any.
    let had_exchange = old.dead_letter_exchange.is_some() && old.dead_letters.is_none();
    let is_refused = match had_exchange {
        true => settings.dead_letters.is_some(),
        false => {
            loses_its_topic
                || settings.dead_letter_exchange != old.dead_letter_exchange
                || (settings.drops_dead_letters && !old.drops_dead_letters)
        }
    };
    if waiting > 0 && is_refused {
        let message = format!(
            "{name} has {} on the way; wait for them, name another topic, or delete it",
            counted(waiting, "dead letter")
        );
        return Err(Refusal::new(ErrorCode::InUse, message));
    }
    if let Some((new, old)) = settings
        .dead_letters
        .as_mut()
        .zip(old.dead_letters.as_ref())
        .filter(|(new, old)| new.to.topic == old.to.topic)
    {
        new.partitions = old.partitions;
    }
    settings.keep_expiries(&old, subscription.cursor.floor()..scope.partition.appended);
    settings.awaits_filter = old.awaits_filter && !sets_filter;
    if !sets_filter {
        settings.filter = old.filter;
    } else if settings.filter != old.filter {
        // Close the consumers, because their unacked and assigned messages were selected by the
        // old filter.
        let reason = Refusal::new(
            ErrorCode::Unavailable,
            format!("{name} has another filter now; subscribe again"),
        );
        lifecycle::evict_consumers(scope, id, &reason);
    }
    replace(&mut scope.subscription(id), settings);
    Ok(())
}

/// Checks that a consumer's filter matches the subscription's. A consumer without a filter
/// accepts the subscription as it is.
pub fn check_filter(scope: &SubscriptionScope, brought: Option<&Filter>) -> Result<(), Refusal> {
    let subscription = &*scope.subscription;
    let own = subscription
        .policy_state
        .as_ref()
        .and_then(|policy_state| policy_state.settings.filter.as_ref());
    match brought.filter(|_| !subscription.awaits_filter) {
        Some(brought) if brought.clone().effective().as_ref() != own => {
            Err(Refusal::not_allowed(format!(
                "{} has {}, and this consumer brings {brought}; use another subscription, or change it with `geminga subscriptions update --filter`",
                scope.describe(),
                own.map_or("no filter".into(), |own| format!("the filter {own}")),
            )))
        }
        _ => Ok(()),
    }
}
