//! Attaches a new consumer or reader to its subscription, which is created if necessary.

use std::sync::Arc;

use super::dispatch::{Consumer, Dispatcher, PrefetchQueues};
use super::queue::policy::Settings;
use super::queue::{failures, settings};
use super::{Subscription, SubscriptionId, acks, lifecycle, replication};
use crate::engine::context::handles::Handle;
use crate::engine::context::scheduler::Task;
use crate::engine::moves::ReconnectingReaders;
use crate::engine::partition::Partition;
use crate::engine::persistence::journal::Change;
use crate::engine::request::entries::{ConsumerSettings, Properties, SeekTarget};
use crate::engine::scope::{PartitionScope, SubscriptionScope};
use crate::engine::{Call, EventKind, Subscribe};
use crate::filter::Filter;
use crate::quota::{Gauge, Limit};
use crate::types::name::check_label;
use crate::types::{Offset, Refusal, SubscriptionType};

/// What a shard needs in order to attach consumers.
#[derive(Default)]
pub struct ConsumerAdmission {
    pub prefetch_queues: Arc<PrefetchQueues>,
    pub reconnecting: ReconnectingReaders,
}

impl ConsumerAdmission {
    pub fn subscribe(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        request: Subscribe,
    ) -> Result<(), Refusal> {
        // Count the consumer first, so that a refusal for a limit leaves no new subscription
        // behind.
        let Partition { name, gauges, .. } = scope.partition;
        let count = gauges.get(Gauge::Consumers) as usize;
        gauges.budgets().check_count(Limit::PartitionConsumers, count, || name.to_string())?;
        gauges.try_add(Gauge::Consumers)?;
        self.join(scope, call, request)
            .inspect_err(|_| scope.partition.gauges.add(Gauge::Consumers, -1))
    }

    fn join(
        &mut self,
        scope: &mut PartitionScope,
        call: Call,
        request: Subscribe,
    ) -> Result<(), Refusal> {
        let Subscribe {
            subscription: name,
            kind,
            start,
            consumer,
            reads_compacted,
            entry_settings,
            queue_options,
            ..
        } = request;
        name.as_deref().map_or(Ok(()), replication::check_not_replication)?;
        let filter = request.filter.as_deref().map(Filter::parse).transpose()?;
        let own =
            Settings { filter: filter.clone().and_then(Filter::effective), ..Settings::default() };
        scope.partition.check_readable()?;
        if reads_compacted && (scope.partition.non_persistent || !kind.allows_cumulative_acks()) {
            return Err(Refusal::not_allowed(
                "only an exclusive or failover consumer of a persistent topic can read it compacted",
            ));
        }
        if !consumer.is_empty() {
            check_label("consumer", &consumer)?;
        }
        let (topic, horizon) = (scope.partition.name.clone(), scope.partition.retained.horizon());
        let mut consumer = Consumer::new(
            call.session,
            call.handle,
            consumer,
            kind,
            entry_settings.as_deref(),
            &topic,
        )?;
        if let Some(options) = queue_options {
            consumer = consumer.for_queue(options);
        }
        consumer.compacted_since = reads_compacted.then_some(horizon);
        let id = match &name {
            Some(name) => {
                self.find_or_create(scope, name, start, entry_settings.as_deref(), own)?
            }
            None if kind == SubscriptionType::Exclusive => {
                lifecycle::add(scope, None, start, false, own)
            }
            None => {
                return Err(Refusal::not_allowed(format!(
                    "a reader cannot be {kind}; name a subscription"
                )));
            }
        };

        let scope = &mut scope.subscription(id);
        settings::check_filter(scope, filter.as_ref())?;
        check_newcomer(scope, kind, &consumer)?;
        let (role, properties) = entry_settings
            .map(|entry_settings| (entry_settings.role, entry_settings.properties))
            .unzip();
        adopt_settings(scope, filter, properties.unwrap_or_default())?;
        let Subscription { durable, cursor, .. } = &*scope.subscription;
        if let Some(name) = name.as_deref().filter(|_| *durable && queue_options.is_none()) {
            consumer.join_queue(&self.prefetch_queues, (&topic, name), &role.unwrap_or_default());
        }
        // Some clients count a batch as acked only when every index is acked, including the indexes
        // of compacted-away messages that they never see. So batches must be split for them too.
        if !consumer.takes_entries() || (reads_compacted && *durable && cursor.floor() < horizon) {
            scope.begin_splitting();
        }
        attach(scope, call, kind, consumer);
        Ok(())
    }

    fn find_or_create(
        &mut self,
        scope: &mut PartitionScope,
        name: &str,
        start: Offset,
        entry_settings: Option<&ConsumerSettings>,
        settings: Settings,
    ) -> Result<SubscriptionId, Refusal> {
        let durable = !scope.partition.non_persistent
            && !entry_settings.is_some_and(|entry_settings| entry_settings.is_transient);
        if let Some(&id) = scope.partition.subscriptions.get(name) {
            let found = scope.subscription(id);
            if found.subscription.durable == durable {
                return Ok(id);
            }
            let (is, this) = if durable { ("is not", "is") } else { ("is", "is not") };
            return Err(Refusal::not_allowed(format!(
                "{} {is} durable, and this consumer {this}; use another name",
                found.describe()
            )));
        }
        let mut start =
            match entry_settings.and_then(|entry_settings| entry_settings.start.as_ref()) {
                Some(SeekTarget::Offset(offset)) if *offset <= scope.partition.committed => *offset,
                _ => start,
            };
        if durable {
            lifecycle::check_creation_on_first_use(scope.partition, name)?;
        } else if let Some(floor) = self.reconnecting.take(scope.partition.id, name)
            && start == Offset::MAX
        {
            start = floor;
        }
        lifecycle::create(scope, name, start, durable, settings)
    }
}

/// Checks that the subscription's existing consumers and limits allow this consumer to join.
fn check_newcomer(
    scope: &SubscriptionScope,
    kind: SubscriptionType,
    consumer: &Consumer,
) -> Result<(), Refusal> {
    let Some(dispatcher) = &scope.subscription.dispatcher else { return Ok(()) };
    if let Some((code, why)) = dispatcher.objection(kind, consumer) {
        return Err(Refusal::new(code, format!("{} {why}", scope.describe())));
    }
    let (budgets, count) = (scope.partition.gauges.budgets(), dispatcher.consumer_count());
    budgets.check_count(Limit::SubscriptionConsumers, count, || scope.describe())
}

/// Gives the subscription its first consumer's filter and properties, if it has none of its own.
fn adopt_settings(
    scope: &mut SubscriptionScope,
    filter: Option<Filter>,
    properties: Properties,
) -> Result<(), Refusal> {
    let Subscription { durable, awaits_filter, .. } = *scope.subscription;
    let adopts_properties = scope.subscription.properties.is_empty() && !properties.is_empty();
    if durable && (adopts_properties || (awaits_filter && filter.is_some())) {
        scope.cx.growth.check(&scope.cx.log)?;
    }
    if awaits_filter {
        let filter = filter.and_then(Filter::effective);
        let adopted = Settings { filter, awaits_filter: false, ..scope.subscription.settings() };
        settings::replace(scope, adopted);
    }
    if adopts_properties {
        scope.subscription.properties = properties.clone();
        scope.record_first(Change::Properties { id: scope.id, properties });
    }
    Ok(())
}

fn attach(scope: &mut SubscriptionScope, call: Call, kind: SubscriptionType, consumer: Consumer) {
    let SubscriptionScope { id, subscription, partition, cx } = scope;
    let (consumer_id, floor) = (cx.ids.allocate(), subscription.cursor.floor());
    partition.tasks.insert(Task::Subscription(*id));
    cx.handles.insert(call, Handle::Consumer(partition.id, *id, consumer_id));
    subscription.lingers_until_ms = 0;
    let dispatcher = subscription.dispatcher.get_or_insert_with(|| {
        let mut dispatcher = Dispatcher::new(kind, subscription.takes_acks, partition.index, floor);
        dispatcher.apply_limits(partition.gauges.budgets());
        dispatcher
            .apply_policy(subscription.policy_state.as_ref().map(|state| &state.settings.policy));
        Box::new(dispatcher)
    });
    dispatcher.join(consumer_id, consumer);
    failures::track_deliveries(subscription, consumer_id, cx.now());
    let opened = EventKind::Opened { generation: subscription.generation, offset: floor };
    if subscription.ready_at <= cx.log.committed() {
        cx.answer(call, opened);
        scope.wake();
    } else {
        cx.answer_after_commit(call, opened);
        scope.hold_until_committed();
    }
    acks::announce_end(scope);
}
