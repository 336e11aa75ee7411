//! Creates and deletes subscriptions, and closes their consumers.

use super::cursor::Cursor;
use super::dispatch::Consumer;
use super::queue::policy::Settings;
use super::queue::settings;
use super::replication::cluster_of;
use super::{Subscription, SubscriptionId};
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::context::handles::Handle;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::persistence::journal::Change;
use crate::engine::scope::{PartitionScope, SubscriptionScope};
use crate::engine::{Call, EventKind};
use crate::log::Record;
use crate::quota::{Gauge, Limit};
use crate::types::error::quoted;
use crate::types::name::check_label;
use crate::types::{ErrorCode, Offset, Refusal};

const MAX_SUBSCRIPTIONS: usize = 10_000;
const MAX_SHARD_SUBSCRIPTIONS: usize = 1_000_000;

/// Refuses to create a subscription for a client, if the namespace wants them created in advance.
pub fn check_creation_on_first_use(partition: &Partition, name: &str) -> Result<(), Refusal> {
    if !partition.rules.requires_subscription {
        return Ok(());
    }
    let message = format!(
        "{} has no subscription {}, and its namespace creates none on first use; create it first",
        partition.name,
        quoted(name)
    );
    Err(Refusal::new(ErrorCode::NoSubscription, message))
}

/// Counts one more subscription or group, unless that would exceed a limit.
pub fn admit(scope: &mut PartitionScope, name: &str) -> Result<(), Refusal> {
    check_label("subscription", name)?;
    scope.partition.check_readable()?;
    if scope.subscriptions.len() + scope.cx.group_count >= MAX_SHARD_SUBSCRIPTIONS {
        let message = format!(
            "a shard has its limit of {MAX_SHARD_SUBSCRIPTIONS} subscriptions; delete some"
        );
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    let count = scope.partition.subscription_count();
    let Partition { name: topic, gauges, .. } = scope.partition;
    if count >= MAX_SUBSCRIPTIONS {
        let message =
            format!("{topic} has its limit of {MAX_SUBSCRIPTIONS} subscriptions; delete some");
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    gauges.budgets().check_count(Limit::PartitionSubscriptions, count, || topic.to_string())?;
    gauges.try_add(Gauge::Subscriptions)
}

/// Creates a subscription. The partition must not already have a subscription of that name.
pub fn create(
    scope: &mut PartitionScope,
    name: &str,
    start: Offset,
    durable: bool,
    settings: Settings,
) -> Result<SubscriptionId, Refusal> {
    if scope.partition.groups.contains_key(name)
        || scope.partition.pending_commit_of(name).is_some()
    {
        return Err(scope.partition.name_is_taken(name, "a Kafka group"));
    }
    if durable {
        scope.cx.growth.check(&scope.cx.log)?;
    }
    admit(scope, name)?;
    if !durable {
        return Ok(add(scope, Some(name), start, false, settings));
    }
    Ok(create_durable(scope, &[(name.to_owned(), settings)], start)[0])
}

/// Creates durable subscriptions in one record, so that a crash leaves all of them or none.
pub fn create_durable(
    scope: &mut PartitionScope,
    named: &[(String, Settings)],
    start: Offset,
) -> Vec<SubscriptionId> {
    let subscriptions = Vec::from_iter(named.iter().cloned().map(|(name, settings)| {
        (add(scope, Some(&name), start, true, settings.clone()), name, settings)
    }));
    let ids = Vec::from_iter(subscriptions.iter().map(|(id, ..)| *id));
    let (partition, floor) = (scope.partition.id, scope.partition.first_position(start));
    scope.touch();
    let record = Record::from(Change::Subscribe { partition, floor, subscriptions });
    scope.cx.growth.add(record.encoded_len() + ids.len() * ITEM_BYTES);
    scope.cx.log.append(record);
    for id in &ids {
        let mut added = scope.subscription(*id);
        added.subscription.ready_at = added.cx.log.appended();
        if added.subscription.policy_state.is_some() {
            settings::apply(&mut added);
        }
    }
    ids
}

/// Adds a subscription or a reader in memory, without checking any limit.
pub fn add(
    scope: &mut PartitionScope,
    name: Option<&str>,
    start: Offset,
    durable: bool,
    settings: Settings,
) -> SubscriptionId {
    let (id, partition) = (SubscriptionId(scope.cx.ids.allocate()), &mut *scope.partition);
    let floor = partition.first_position(start);
    partition.subscriptions.extend(name.map(|name| (name.to_owned(), id)));
    partition.count_subscriptions();
    let mut subscription = Subscription {
        durable,
        takes_acks: name.is_some() && !partition.non_persistent,
        ..Subscription::stored(partition.id, name.map(str::to_owned), id.0, Cursor::new(floor))
    };
    subscription.set(settings);
    scope.subscriptions.insert(id, subscription);
    id
}

/// Creates a subscription on a default dead-letter topic that has none, because retention would
/// otherwise delete unread dead letters.
pub fn keep_dead_letters(scope: &mut PartitionScope, name: &str) -> Result<(), Refusal> {
    if scope.durable().any(|(_, one)| one.name.as_deref().and_then(cluster_of).is_none()) {
        return Ok(());
    }
    // A group or a subscription that is not durable may have the name.
    let Partition { groups, subscriptions, .. } = &*scope.partition;
    let is_taken = groups.contains_key(name) || subscriptions.contains_key(name);
    let name = if is_taken { format!("dead-letters-{}", scope.cx.ids.peek()) } else { name.into() };
    create(scope, &name, 0, true, Settings { awaits_filter: true, ..Settings::default() }).map(drop)
}

/// Frees a consumer's handle without telling its client. Returns whether the handle was open.
pub fn release_consumer(scope: &mut PartitionScope, call: Call) -> bool {
    let Some(Handle::Consumer(_, id, consumer)) = scope.cx.handles.remove(call) else {
        return false;
    };
    let mut own = scope.subscription(id);
    let left = own.dispatcher().leave(consumer);
    let (task, SubscriptionScope { subscription, partition, cx, .. }) = (own.task(), &mut own);
    partition.gauges.add(Gauge::Consumers, -1);
    partition.counts.last_use.note(cx.now());
    subscription.activity.last_use.note(cx.now());
    subscription.dispatcher.iter_mut().for_each(|live| live.report_unacked(&mut partition.gauges));
    if subscription.dispatcher.take_if(|live| live.consumer_count() == 0).is_some() {
        left.inspect(|left| cx.events.forget_task(left.session, task));
    }
    if subscription.dispatcher.is_some()
        || (subscription.durable && subscription.policy_state.is_some())
    {
        own.wake();
        return true;
    }
    partition.tasks.remove(&task);
    if partition.tasks.is_empty() {
        partition.tasks = Default::default();
        partition.retained.tracks().for_each(|track| cx.cache.discard_below(track, Offset::MAX));
    }
    if !subscription.durable && subscription.lingers_until_ms == 0 {
        remove(scope, id);
    }
    true
}

/// Closes a consumer from the broker's side.
pub fn evict_consumer(scope: &mut PartitionScope, call: Call, reason: Refusal) {
    if release_consumer(scope, call) {
        scope.cx.announce_release(Call { request: 0, ..call }, EventKind::Closed(reason));
    }
}

pub fn evict_consumers(scope: &mut PartitionScope, id: SubscriptionId, reason: &Refusal) {
    let consumers = scope.subscriptions.get(&id).into_iter().flat_map(Subscription::consumers);
    for call in Vec::from_iter(consumers.map(Consumer::call)) {
        evict_consumer(scope, call, reason.clone());
    }
}

/// Removes a subscription from memory.
pub fn remove(scope: &mut PartitionScope, id: SubscriptionId) -> Option<Subscription> {
    let (subscription, partition) = (scope.subscriptions.remove(&id)?, &mut *scope.partition);
    scope.cx.holes.remove(id);
    if let Some(name) = &subscription.name {
        partition.subscriptions.remove(name);
        partition.limiters.retain(|other| *other != id);
        partition.tasks.remove(&Task::Subscription(id));
        partition.tasks.remove(&Task::DeadLetters(id));
        partition.count_subscriptions();
    }
    Some(subscription)
}

/// Deletes the subscription of the consumer that asks.
pub fn unsubscribe(
    scope: &mut PartitionScope,
    call: Call,
    id: SubscriptionId,
    force: bool,
) -> Result<(), Refusal> {
    let own = scope.subscription(id);
    if !force && own.subscription.consumers().count() > 1 {
        let message = format!("{} has other consumers; close them first", own.describe());
        return Err(Refusal::new(ErrorCode::InUse, message));
    }
    release_consumer(scope, call);
    delete(scope, id);
    scope.cx.announce_release(call, EventKind::Done);
    Ok(())
}

/// Deletes a subscription, and closes its consumers.
pub fn delete(scope: &mut PartitionScope, id: SubscriptionId) {
    let Some(subscription) = scope.subscriptions.get(&id) else { return };
    let message = format!("{} has been deleted", subscription.describe(scope.partition));
    evict_consumers(scope, id, &Refusal::not_found(message));
    if let Some(removed) = remove(scope, id).filter(|removed| removed.durable) {
        scope.touch();
        scope.cx.growth.note_shrunk(removed.stored_bytes());
        scope.cx.log.append(Change::Unsubscribe { id });
    }
}
