//! Consumers and readers: subscribing, leaving, seeking, and asking where they stand.

use std::sync::Arc;

use bytes::Bytes;

use super::ids::{Ledger, part_of};
use super::session::{Client, OPENING, Pending, Session};
use super::wire::command::Body;
use super::wire::{self, Code};
use super::{Action, Context, NO_REQUEST, deliver, label, lookup, need, properties, schemas};
use crate::broker::terms::{MAX_KEY_RANGES, Part, Place, Positions, Terms};
use crate::broker::{AdminOp, EventKind, Op, Request, Subscribe};
use crate::catalog::{SchemaUse, Use};
use crate::model::filter::Filter;
use crate::model::schema::Schema;
use crate::model::units::format_time;
use crate::model::{Clock, Offset, PartitionId, Refusal, SubscriptionType, TopicName};

pub(super) struct Consumer {
    pub id: u64,
    /// The SUBSCRIBE that has not been answered.
    request: Option<u64>,
    /// Present until a shard is asked, and then `ledger` is.
    opening: Option<Box<Opening>>,
    pub ledger: Option<Ledger>,
    /// Java numbers its requests to redeliver everything, and drops deliveries from before the last.
    pub epoch: Option<u64>,
}

/// Each step takes away what it has settled.
struct Opening {
    topic: TopicName,
    may_create: bool,
    schema: Option<Schema>,
    start: Option<wire::MessageId>,
    since_ms: Option<u64>,
    subscribe: Subscribe,
    terms: Terms,
}

const NO_CONSUMER: &str = "that consumer is not subscribed on this connection";

fn place_of(ledger: Ledger, id: wire::MessageId, part: Part) -> Result<Place, Refusal> {
    Ok(ledger.place(
        need(id.ledger, "a message id", "ledgerId")?,
        need(id.entry, "a message id", "entryId")?,
        part,
    ))
}

impl Session {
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
        let topic = cx.topic(asked.topic.as_deref(), "SUBSCRIBE", Use::Consume)?;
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
        let terms = Terms {
            is_transient,
            start: None,
            priority: asked.priority.unwrap_or(0),
            slots: keys.sticky().then(ranges),
            allows_disorder: keys.allows_disorder(),
            properties: properties(asked.subscription_properties, "a subscription's properties")?,
            peer: Arc::new(self.peer(asked.metadata, cx)?),
        };
        let subscription =
            Some(need(label("subscription", asked.subscription)?, "SUBSCRIBE", "subscription")?);
        let given = terms.properties.iter().chain(&terms.peer.metadata);
        let filter = Filter::among(given.map(|(name, value)| (name, value)))?.map(String::from);
        let opening = Opening {
            topic,
            may_create,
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
                terms: None,
            },
            terms,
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

    /// The topic, then the schema, then the time to start from, and then the shard.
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
            let Opening { start, subscribe, mut terms, .. } = *opening;
            // The entry itself is always sent, and the client drops what it does not want of it.
            terms.start = start.map(|id| place_of(ledger, id, Part::All)).transpose()?;
            consumer.ledger = Some(ledger);
            let op =
                Op::Subscribe(Subscribe { partition, terms: Some(Box::new(terms)), ..subscribe });
            cx.actions.push(Action::Request(Request { id: OPENING, handle, op }));
        }
        Ok(())
    }

    /// A shard has answered a step.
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
                (opening.start, opening.subscribe.start) = (None, offset);
                self.advance_subscribe(handle, Ok(()), cx);
            }
            (EventKind::Refused(refusal), _) => self.advance_subscribe(handle, Err(refusal), cx),
            (other, _) => unreachable!("no step is answered with {other:?}"),
        }
    }

    /// The handle and the partition of a consumer that a shard has heard of.
    pub(super) fn attached(&self, id: u64) -> Option<(u32, Ledger)> {
        let handle = *self.consumer_ids.get(&id)?;
        Some((handle, self.consumers.get(&handle)?.ledger?))
    }

    /// The same, for a request that is refused if there is none.
    fn addressed(
        &self,
        command: &str,
        id: Option<u64>,
        request: Option<u64>,
        cx: &mut Context<'_>,
    ) -> Result<Option<(u32, Ledger, u64)>, Refusal> {
        let (id, request) =
            (need(id, command, "consumer_id")?, need(request, command, "request_id")?);
        let found = self.attached(id).map(|(handle, ledger)| (handle, ledger, request));
        if found.is_none() {
            cx.fail(request, Code::ConsumerNotFound, NO_CONSUMER.into());
        }
        Ok(found)
    }

    pub(super) fn close_consumer(
        &mut self,
        close: wire::OnHandle,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(close.request, "CLOSE_CONSUMER", "request_id")?;
        let handle = self
            .consumer_ids
            .remove(&need(close.id, "CLOSE_CONSUMER", "consumer_id")?)
            .unwrap_or(0);
        if self.consumers.get(&handle).is_some_and(|consumer| consumer.ledger.is_some()) {
            self.ask(handle, Op::Close, Some(Pending::Close(request)), cx);
        } else {
            self.consumers.remove(&handle);
            cx.succeed(request);
        }
        Ok(())
    }

    pub(super) fn forget_consumer(&mut self, handle: u32) {
        if let Some(consumer) = self.consumers.remove(&handle)
            && self.consumer_ids.get(&consumer.id) == Some(&handle)
        {
            self.consumer_ids.remove(&consumer.id);
        }
    }

    pub(super) fn unsubscribe(
        &mut self,
        asked: wire::Unsubscribe,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        if let Some((handle, _, request)) =
            self.addressed("UNSUBSCRIBE", asked.consumer, asked.request, cx)?
        {
            self.ask(
                handle,
                Op::Unsubscribe { force: asked.force() },
                Some(Pending::Done(request)),
                cx,
            );
        }
        Ok(())
    }

    pub(super) fn seek(&mut self, seek: wire::Seek, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let Some((handle, ledger, request)) =
            self.addressed("SEEK", seek.consumer, seek.request, cx)?
        else {
            return Ok(());
        };
        match (seek.id, seek.publish_time) {
            (Some(mut id), _) => {
                let part = part_of(std::mem::take(&mut id.unacked));
                self.seek_to(handle, request, place_of(ledger, id, part)?, cx);
            }
            (None, Some(time_ms)) => {
                let locate = Op::Locate {
                    partition: ledger.partition,
                    clock: Clock::Publish,
                    time_ms: time_ms.max(0) as u64,
                };
                self.ask(0, locate, Some(Pending::Locate { handle, request }), cx);
            }
            (None, None) => {
                cx.refuse(request, Refusal::malformed("SEEK needs a message id or a time"))
            }
        }
        Ok(())
    }

    pub(super) fn seek_to(
        &mut self,
        handle: u32,
        request: u64,
        place: Place,
        cx: &mut Context<'_>,
    ) {
        self.ask(handle, Op::Seek(place), Some(Pending::Done(request)), cx);
    }

    pub(super) fn get_last_id(
        &mut self,
        get: wire::OnHandle,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        if let Some((handle, ledger, request)) =
            self.addressed("GET_LAST_MESSAGE_ID", get.id, get.request, cx)?
        {
            self.ask(
                handle,
                Op::Positions(Positions::default()),
                Some(Pending::LastId { ledger, request }),
                cx,
            );
        }
        Ok(())
    }

    pub(super) fn get_stats(
        &mut self,
        get: wire::GetStats,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(get.request, "CONSUMER_STATS", "request_id")?;
        match self.attached(need(get.consumer, "CONSUMER_STATS", "consumer_id")?) {
            Some((handle, _)) => {
                self.ask(handle, Op::DescribeConsumer, Some(Pending::Stats(request)), cx)
            }
            None => put_stats(request, EventKind::Done, cx),
        }
        Ok(())
    }

    /// Returns bytes that must follow what it wrote.
    pub(super) fn consumer_event(
        &mut self,
        handle: u32,
        kind: EventKind,
        cx: &mut Context<'_>,
    ) -> Option<Bytes> {
        let consumer = self.consumers.get_mut(&handle)?;
        let id = consumer.id;
        match kind {
            EventKind::DeliverWhole(entry) => return deliver::whole(consumer, entry, cx.out),
            EventKind::Deliver(messages) => {
                return deliver::one_by_one(consumer, &messages, cx.settings.max_message_bytes);
            }
            _ if self.consumer_ids.get(&id) != Some(&handle) => {}
            EventKind::Opened { .. } => cx.succeed(consumer.request.take()?),
            EventKind::Refused(refusal) => cx.refuse(consumer.request.take()?, refusal),
            EventKind::Closed(_) => cx.send(Body::CloseConsumer(wire::OnHandle {
                id: Some(id),
                request: Some(NO_REQUEST),
            })),
            EventKind::Active(is_active) => {
                cx.send(Body::ActiveChange(wire::ActiveChange { consumer: id, is_active }))
            }
            // The others close their connection at a command that they have no handler for.
            EventKind::Ended if self.client != Client::Other => {
                cx.send(Body::EndOfTopic(wire::EndOfTopic { consumer: id }))
            }
            _ => {}
        }
        None
    }
}

pub(super) fn put_last_id(ledger: Ledger, request: u64, found: Positions, cx: &mut Context<'_>) {
    let last = found.last.map_or_else(|| ledger.no_id(), |(offset, _)| ledger.id_of(Some(offset)));
    let batch_index =
        Some(found.last.and_then(|(_, index)| index).map_or(-1, |index| index as i32));
    cx.send(Body::LastId(wire::LastId {
        last: wire::MessageId { batch_index, ..last },
        request,
        passed: ledger.id_of(found.passed),
    }));
}

pub(super) fn put_stats(request: u64, answer: EventKind, cx: &mut Context<'_>) {
    let mut stats = wire::Stats { request, ..Default::default() };
    if let EventKind::ConsumerDescribed(mut subscription) = answer
        && let Some(consumer) = subscription.consumers.pop()
        && let Some(peer) = consumer.peer
    {
        (stats.name, stats.address) = (Some(consumer.name), Some(peer.address.to_string()));
        (stats.permits, stats.unacked, stats.blocked) = (
            Some(consumer.permits.max(0) as u64),
            Some(consumer.unacked),
            Some(consumer.is_blocked),
        );
        stats.connected_since = Some(format_time(peer.since_ms));
        (stats.kind, stats.backlog) =
            (subscription.kind.map(|kind| kind.pulsar_name().into()), Some(subscription.backlog));
    } else {
        (stats.code, stats.message) =
            (Some(Code::ConsumerNotFound.into()), Some(NO_CONSUMER.into()));
    }
    cx.send(Body::Stats(stats));
}
