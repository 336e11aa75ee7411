//! Subscribed consumers and readers: their events, and the commands to close, unsubscribe, seek,
//! and get positions and stats.

use bytes::Bytes;

use super::Respond;
use super::ids::{Ledger, part_of};
use super::session::{Client, Pending, PulsarSession};
use super::subscribe::Opening;
use super::wire::command::Body;
use super::wire::{self, Code};
use super::{Context, NO_REQUEST, deliver, need};
use crate::engine::entries::{MessageSelection, Positions, SeekTarget};
use crate::engine::{EventKind, Op};
use crate::types::ErrorCode;
use crate::types::units::format_time;
use crate::types::{Clock, Refusal};

pub(super) struct Consumer {
    pub id: u64,
    /// The SUBSCRIBE that has not been answered.
    pub request: Option<u64>,
    /// Present until the subscribe request is sent to a shard. From then on, `ledger` is present.
    pub opening: Option<Box<Opening>>,
    pub ledger: Option<Ledger>,
    /// The consumer epoch. Java's client raises it with each request to redeliver everything, and
    /// drops deliveries from earlier epochs.
    pub epoch: Option<u64>,
}

const NO_CONSUMER: &str = "that consumer is not subscribed on this connection";

pub(super) fn place_of(
    ledger: Ledger,
    id: wire::MessageId,
    part: MessageSelection,
    cx: &Context<'_>,
) -> Result<SeekTarget, Refusal> {
    let named = need(id.ledger, "a message id", "ledgerId")?;
    // The ledger id of a non-persistent topic changes at each start.
    if ledger.id == ledger.partition.0 as i64 {
        ledger.check_known(named, cx.catalog)?;
    }
    Ok(ledger.place(named, need(id.entry, "a message id", "entryId")?, part))
}

impl PulsarSession {
    /// The handle and the partition of a consumer whose subscribe request has been sent to a shard.
    pub(super) fn attached(&self, id: u64) -> Option<(u32, Ledger)> {
        let handle = *self.consumer_ids.get(&id)?;
        Some((handle, self.consumers.get(&handle)?.ledger?))
    }

    /// Like `attached`, but answers the request with an error if there is no such consumer.
    fn addressed(
        &self,
        command: &str,
        id: Option<u64>,
        request: Option<u64>,
        cx: &mut Context<'_>,
    ) -> Result<Option<(u32, Ledger, u64)>, Refusal> {
        let id = need(id, command, "consumer_id")?;
        let request = need(request, command, "request_id")?;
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
                match place_of(ledger, id, part, cx) {
                    Ok(place) => self.seek_to(handle, request, place, cx),
                    Err(refusal) if refusal.code == ErrorCode::NotAllowed => {
                        cx.refuse(request, refusal)
                    }
                    Err(malformed) => return Err(malformed),
                }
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
        place: SeekTarget,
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

    /// Handles a shard's event for a consumer. Returns bytes that must be sent after what it wrote
    /// to `cx.out`.
    pub(super) fn consumer_event(
        &mut self,
        handle: u32,
        kind: EventKind,
        cx: &mut Context<'_>,
    ) -> Option<Bytes> {
        let consumer = self.consumers.get_mut(&handle)?;
        let id = consumer.id;
        match kind {
            EventKind::DeliverWhole(entry) => {
                return deliver::whole(consumer, entry, cx.out.headers());
            }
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
            // Other clients close their connection on a command that they have no handler for.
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
        stats.name = Some(consumer.name);
        stats.address = Some(peer.address.to_string());
        stats.permits = Some(consumer.permits.max(0) as u64);
        stats.unacked = Some(consumer.unacked);
        stats.blocked = Some(consumer.is_blocked);
        stats.connected_since = Some(format_time(peer.since_ms));
        stats.kind = subscription.kind.map(|kind| kind.pulsar_name().into());
        stats.backlog = Some(subscription.backlog);
    } else {
        stats.code = Some(Code::ConsumerNotFound.into());
        stats.message = Some(NO_CONSUMER.into());
    }
    cx.send(Body::Stats(stats));
}
