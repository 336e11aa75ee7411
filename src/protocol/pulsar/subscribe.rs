//! SUBSCRIBE: reading what a consumer or a reader asks for, and the steps that come before a shard
//! is asked.

use std::sync::Arc;

use super::Respond;
use super::consumers::{Consumer, place_of};
use super::session::{OPENING, Pending, PulsarSession};
use super::wire::{self, Code};
use super::{Action, Context, label, lookup, need, properties, schemas};
use crate::catalog::Change;
use crate::catalog::{SchemaUse, Use};
use crate::engine::entries::{ConsumerSettings, MAX_KEY_RANGES, MessageSelection};
use crate::engine::{AdminOp, EventKind, Op, Request, Subscribe};
use crate::filter::Filter;
use crate::schema::Schema;
use crate::types::{Clock, Offset, PartitionId, Refusal, SubscriptionType, TopicName};

/// A subscribe in progress. Each step clears the field that it has dealt with.
pub(super) struct Opening {
    topic: TopicName,
    may_create: bool,
    /// Whether the catalog has yet to be told to geo-replicate the subscription's position.
    is_replicated: bool,
    schema: Option<Schema>,
    start: Option<wire::MessageId>,
    since_ms: Option<u64>,
    subscribe: Subscribe,
    entry_settings: ConsumerSettings,
}

impl PulsarSession {
    pub(super) fn subscribe(
        &mut self,
        subscribe: wire::Subscribe,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(subscribe.request, "SUBSCRIBE", "request_id")?;
        match subscribe.consumer.and_then(|id| self.consumers.get(self.consumer_ids.get(&id)?)) {
            Some(known) if known.request.is_none() => cx.succeed(request),
            Some(_) => {
                cx.fail(request, Code::NotReady, "that consumer is still being opened".into())
            }
            None => match self.new_consumer(subscribe, request, cx) {
                Ok(handle) => self.advance_subscribe(handle, Ok(()), cx),
                Err(refusal) => cx.refuse(request, refusal),
            },
        }
        Ok(())
    }

    fn new_consumer(
        &mut self,
        asked: wire::Subscribe,
        request: u64,
        cx: &mut Context<'_>,
    ) -> Result<u32, Refusal> {
        use SubscriptionType::{Exclusive, Failover, KeyShared, Shared};
        let id = need(asked.consumer, "SUBSCRIBE", "consumer_id")?;
        let topic = super::authorized_topic(asked.topic.as_deref(), "SUBSCRIBE", Use::Consume, cx)?;
        let is_replicated = asked.is_replicated() && asked.durable() && topic.is_persistent();
        let kind = usize::try_from(need(asked.kind, "SUBSCRIBE", "subType")?).ok();
        let kind =
            kind.and_then(|kind| [Exclusive, Shared, Failover, KeyShared].get(kind).copied());
        let kind = kind.ok_or_else(|| Refusal::malformed("the subscription's type is unknown"))?;
        let (is_transient, may_create) = (!asked.durable(), asked.may_create_topic());
        let reads_compacted = asked.read_compacted();
        let start = if asked.from_earliest() { 0 } else { Offset::MAX };
        let rollback_s =
            asked.rollback_seconds.filter(|seconds| *seconds > 0 && topic.is_persistent());
        let keys = asked.keys.filter(|_| matches!(kind, KeyShared | Exclusive)).unwrap_or_default();
        let ranges = || {
            keys.ranges
                .iter()
                .take(MAX_KEY_RANGES + 1)
                .map(|range| range.start.unwrap_or(-1)..=range.end.unwrap_or(-1))
                .collect()
        };
        let entry_settings = ConsumerSettings {
            is_transient,
            start: None,
            priority: asked.priority.unwrap_or(0),
            slots: keys.sticky().then(ranges),
            allows_disorder: keys.allows_disorder(),
            properties: properties(asked.subscription_properties, "a subscription's properties")?,
            role: cx.principal.role.clone(),
            peer: Arc::new(self.peer(asked.metadata, cx)?),
        };
        let subscription =
            Some(need(label("subscription", asked.subscription)?, "SUBSCRIBE", "subscription")?);
        let given = entry_settings.properties.iter().chain(&entry_settings.peer.metadata);
        let filter =
            Filter::in_properties(given.map(|(name, value)| (name, value)))?.map(String::from);
        let opening = Opening {
            topic,
            may_create,
            is_replicated,
            schema: schemas::decode(asked.schema, false)?,
            start: asked
                .start
                .filter(|_| is_transient)
                .map(|id| wire::MessageId { unacked: Vec::new(), ..id }),
            since_ms: rollback_s
                .map(|seconds| cx.now.unix_ms.saturating_sub(seconds.saturating_mul(1000))),
            subscribe: Subscribe {
                partition: PartitionId(0),
                subscription,
                kind,
                start,
                consumer: label("consumer", asked.name)?.unwrap_or_default(),
                reads_compacted,
                filter,
                queue_options: None,
                entry_settings: None,
            },
            entry_settings,
        };
        let handle = self.new_handle()?;
        let consumer = Consumer {
            id,
            request: Some(request),
            opening: Some(Box::new(opening)),
            ledger: None,
            epoch: asked.epoch,
        };
        self.consumers.insert(handle, consumer);
        self.consumer_ids.insert(id, handle);
        Ok(handle)
    }

    pub(super) fn advance_subscribe(
        &mut self,
        handle: u32,
        last_step: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) {
        if let Err(refusal) = last_step.and_then(|()| self.next_step(handle, cx)) {
            self.consumer_event(handle, EventKind::Refused(refusal), cx);
            self.forget_consumer(handle);
        }
    }

    /// Takes the next step of a subscribe: the topic, then the schema, then the start time, and
    /// then the shard.
    fn next_step(&mut self, handle: u32, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let Some(consumer) = self.consumers.get_mut(&handle) else { return Ok(()) };
        let (Some(opening), pending) = (&mut consumer.opening, Pending::Consumer(handle)) else {
            return Ok(());
        };
        let Some(ledger) = lookup::find(&opening.topic, opening.may_create, cx)? else {
            let change = lookup::creation(&opening.topic, cx);
            self.submit(change, pending, cx);
            return Ok(());
        };
        if std::mem::take(&mut opening.is_replicated)
            && let (whole, Some(name)) =
                (opening.topic.whole(), opening.subscribe.subscription.clone())
            && !cx.catalog.topic(&whole)?.replicated_positions.contains(&name)
        {
            let allowed =
                cx.catalog.authorize_subscription(cx.principal, whole.namespace(), Some(&name));
            cx.audited(allowed)?;
            self.submit(Change::SetPositionReplicated(whole, name, true), pending, cx);
            return Ok(());
        }
        let (partition, latest) = (ledger.partition, cx.catalog.schemas.latest(&opening.topic));
        opening.schema.take_if(|schema| latest.is_some_and(|(.., latest)| latest.same_as(schema)));
        if let Some(schema) = opening.schema.take_if(|_| latest.is_some()) {
            let change = schemas::change(
                &opening.topic,
                schema,
                SchemaUse::Consumer { is_topic_unused: false },
                cx,
            );
            self.submit(change, pending, cx);
        } else if opening.schema.is_some() {
            self.ask(0, Op::Admin(partition, AdminOp::Describe), Some(pending), cx);
        } else if let Some(time_ms) = opening.since_ms.take() {
            self.ask(
                0,
                Op::Locate { partition, clock: Clock::Publish, time_ms },
                Some(pending),
                cx,
            );
        } else if let Some(opening) = consumer.opening.take() {
            let Opening { start, subscribe, mut entry_settings, .. } = *opening;
            // The whole start entry is always sent, and the client drops the messages that it does
            // not want.
            entry_settings.start =
                start.map(|id| place_of(ledger, id, MessageSelection::All, cx)).transpose()?;
            consumer.ledger = Some(ledger);
            let op = Op::Subscribe(Subscribe {
                partition,
                entry_settings: Some(Box::new(entry_settings)),
                ..subscribe
            });
            cx.act(Action::Request(Request { id: OPENING, handle, op }));
        }
        Ok(())
    }

    /// Continues a subscribe after a shard has answered one of its steps.
    pub(super) fn resume_subscribe(
        &mut self,
        handle: u32,
        answer: EventKind,
        cx: &mut Context<'_>,
    ) {
        let Some(opening) =
            self.consumers.get_mut(&handle).and_then(|consumer| consumer.opening.as_mut())
        else {
            return;
        };
        match (answer, opening.schema.take()) {
            (EventKind::Described(stats), Some(schema)) => {
                let by = SchemaUse::Consumer {
                    is_topic_unused: stats.stored_bytes == 0 && !stats.is_in_use(),
                };
                let change = schemas::change(&opening.topic, schema, by, cx);
                self.submit(change, Pending::Consumer(handle), cx);
            }
            (EventKind::Located { offset }, _) => {
                opening.start = None;
                opening.subscribe.start = offset;
                self.advance_subscribe(handle, Ok(()), cx);
            }
            (EventKind::Refused(refusal), _) => self.advance_subscribe(handle, Err(refusal), cx),
            (other, _) => unreachable!("no step is answered with {other:?}"),
        }
    }
}
