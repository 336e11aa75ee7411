//! Producers: opening and closing them, their sends, and their receipts.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::Respond;
use super::deliver::DELIVERY_BYTES;
use super::ids::Ledger;
use super::session::{Client, OPENING, Pending, PulsarSession};
use super::transactions::membership;
use super::wire::command::Body;
use super::wire::{self, Code};
use super::{
    Action, CHECKSUM_MAGIC, Context, FRAME_SLACK_BYTES, NO_REQUEST, code_of, label, lookup, need,
    schemas,
};
use crate::catalog::{Right, SchemaUse, Use};
use crate::engine::entries::{AccessMode, BatchMetadata, NamedProducer, OpenProducerRequest};
use crate::engine::{Batch, EventKind, Op, Request};
use crate::format::batch::too_large;
use crate::format::{Footprint, pulsar};
use crate::schema::Schema;
use crate::types::{ErrorCode, Refusal, TopicName, crc32c};

/// The most that each 64 messages of a batch add to a MESSAGE frame.
const MASK_WORD_BYTES: usize = 11;

pub(super) struct Producer {
    id: u64,
    /// The id of the PRODUCER request, until the client is told that the producer is ready.
    request: Option<u64>,
    topic: TopicName,
    named: Arc<NamedProducer>,
    /// Present until the schema has a version.
    schema: Option<Schema>,
    schema_version: Vec<u8>,
    /// Present once the open request has been sent to a shard.
    ledger: Option<Ledger>,
    last_sequence: Option<u64>,
    epoch: Option<u64>,
}

impl Producer {
    fn put_opened(&self, request: u64, ready: bool, cx: &mut Context<'_>) {
        cx.send(Body::ProducerOpened(wire::ProducerOpened {
            request,
            name: self.named.name.clone(),
            last_sequence: self.last_sequence.map_or(-1, |sequence| sequence as i64),
            schema_version: self.schema_version.clone(),
            topic_epoch: self.epoch,
            ready,
        }));
    }
}

fn refuse_open(request: u64, refusal: Refusal, cx: &mut Context<'_>) {
    let code = Some(code_of(&refusal))
        .filter(|code| *code != Code::ConsumerBusy)
        .unwrap_or(Code::ProducerBusy);
    cx.fail(request, code, refusal.message);
}

impl PulsarSession {
    pub(super) fn open_producer(
        &mut self,
        open: wire::OpenProducer,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(open.request, "PRODUCER", "request_id")?;
        let known = open.producer.and_then(|id| self.producers.get(self.producer_ids.get(&id)?));
        match known {
            Some(known) if known.request.is_none() => known.put_opened(request, true, cx),
            Some(_) => {
                cx.fail(request, Code::NotReady, "that producer is still being opened".into())
            }
            None => match self.new_producer(open, request, cx) {
                Ok(handle) => self.advance_producer(handle, Ok(()), cx),
                Err(refusal) => refuse_open(request, refusal, cx),
            },
        }
        Ok(())
    }

    fn new_producer(
        &mut self,
        open: wire::OpenProducer,
        request: u64,
        cx: &mut Context<'_>,
    ) -> Result<u32, Refusal> {
        let id = need(open.producer, "PRODUCER", "producer_id")?;
        let topic = super::authorized_topic(open.topic.as_deref(), "PRODUCER", Use::Produce, cx)?;
        if open.initial_subscription.as_ref().is_some_and(|name| !name.is_empty()) {
            super::authorize(Right::Topic(&topic, Use::Consume), cx)?;
        }
        let schema = schemas::decode(open.schema, true)?;
        let modes = [
            AccessMode::Shared,
            AccessMode::Exclusive,
            AccessMode::WaitForExclusive,
            AccessMode::ExclusiveWithFencing,
        ];
        let access =
            usize::try_from(open.access.unwrap_or(0)).ok().and_then(|mode| modes.get(mode));
        // Deduplication is keyed by producer name, so a generated name must never repeat.
        let made_up = || format!("{}-{:024x}", cx.settings.cluster, fastrand::u128(..1 << 96));
        let named = Arc::new(NamedProducer {
            name: label("producer", open.name)?.unwrap_or_else(made_up),
            access: *access
                .ok_or_else(|| Refusal::malformed("the producer's access mode is unknown"))?,
            epoch: open.topic_epoch,
            encrypts: open.encrypts.unwrap_or(false),
            has_schema: schema.is_some(),
            initial_subscription: label("subscription", open.initial_subscription)?,
            peer: self.peer(open.metadata, cx)?,
        });
        let handle = self.new_handle()?;
        let producer = Producer {
            id,
            request: Some(request),
            topic,
            named,
            schema,
            schema_version: Vec::new(),
            ledger: None,
            last_sequence: None,
            epoch: None,
        };
        self.producers.insert(handle, producer);
        self.producer_ids.insert(id, handle);
        Ok(handle)
    }

    /// Takes the next step of an opening: the topic, then the schema, and then the shard.
    pub(super) fn advance_producer(
        &mut self,
        handle: u32,
        last_step: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) {
        let Some(producer) = self.producers.get_mut(&handle) else { return };
        let ledger = match last_step.and_then(|()| lookup::find(&producer.topic, true, cx)) {
            Ok(Some(ledger)) => ledger,
            Ok(None) => {
                let change = lookup::creation(&producer.topic, cx);
                return self.submit(change, Pending::Producer(handle), cx);
            }
            Err(refusal) => {
                self.producer_event(handle, EventKind::Refused(refusal), cx);
                return self.forget_producer(handle);
            }
        };
        if let Some(schema) = &producer.schema {
            let Ok(version) = schemas::version_of(cx.catalog, &producer.topic, schema) else {
                let change =
                    schemas::change(&producer.topic, schema.clone(), SchemaUse::Producer, cx);
                return self.submit(change, Pending::Producer(handle), cx);
            };
            producer.schema = None;
            producer.schema_version = version;
        }
        producer.ledger = Some(ledger);
        let open_request =
            OpenProducerRequest { partition: ledger.partition, producer: producer.named.clone() };
        cx.act(Action::Request(Request {
            id: OPENING,
            handle,
            op: Op::OpenNamedProducer(open_request),
        }));
    }

    pub(super) fn close_producer(
        &mut self,
        close: wire::OnHandle,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let request = need(close.request, "CLOSE_PRODUCER", "request_id")?;
        let handle = self
            .producer_ids
            .remove(&need(close.id, "CLOSE_PRODUCER", "producer_id")?)
            .unwrap_or(0);
        if self.producers.get(&handle).is_some_and(|producer| producer.ledger.is_some()) {
            self.ask(handle, Op::Close, Some(Pending::Close(request)), cx);
        } else {
            self.producers.remove(&handle);
            cx.succeed(request);
        }
        Ok(())
    }

    pub(super) fn forget_producer(&mut self, handle: u32) {
        if let Some(producer) = self.producers.remove(&handle)
            && let Some(current) =
                self.producer_ids.get_mut(&producer.id).filter(|current| **current == handle)
        {
            *current = 0;
        }
    }

    pub(super) fn send(
        &mut self,
        send: &wire::Send,
        entry: Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let id = need(send.producer, "SEND", "producer_id")?;
        let sequence = need(send.sequence, "SEND", "sequence_id")?;
        let unknown =
            || Refusal::malformed(format!("SEND names producer {id}, which was never opened"));
        let handle = *self.producer_ids.get(&id).ok_or_else(unknown)?;
        // Any other send raced with the broker's CLOSE_PRODUCER, and the client will resend it.
        if self.producers.get(&handle).is_some_and(|producer| producer.request.is_none()) {
            let max_message_bytes = cx.settings.max_message_bytes;
            let checked = check(send, sequence, entry.clone(), footprint, max_message_bytes)
                .and_then(|batch| {
                    let transaction = membership(send.transaction_high, send.transaction_low, cx)?;
                    Ok(Batch { transaction, ..batch })
                });
            let op = match checked {
                Ok(batch) => Op::Send(batch),
                Err(_) if is_subscription_marker(&entry) => {
                    Op::Pass { sequence, highest_sequence: send.highest_sequence() }
                }
                Err(refusal) => Op::Reject { sequence, refusal },
            };
            self.ask(handle, op, None, cx);
        }
        Ok(())
    }

    pub(super) fn producer_event(&mut self, handle: u32, kind: EventKind, cx: &mut Context<'_>) {
        let Some(producer) = self.producers.get_mut(&handle) else { return };
        let is_wanted = || self.producer_ids.get(&producer.id) == Some(&handle);
        match (kind, producer.request, producer.ledger) {
            (EventKind::Receipt { sequence, highest_sequence, first_offset }, _, Some(ledger)) => {
                let id =
                    first_offset.map_or_else(|| ledger.no_id(), |_| ledger.id_of(first_offset));
                cx.send(Body::Receipt(wire::Receipt {
                    producer: producer.id,
                    sequence,
                    id,
                    highest_sequence,
                }));
            }
            (EventKind::Rejected { sequence, refusal }, ..) => {
                let code = if refusal.code == ErrorCode::Damaged {
                    Code::Checksum
                } else {
                    Code::NotAllowed
                };
                cx.send(Body::SendError(wire::SendError {
                    producer: producer.id,
                    sequence,
                    code: code.into(),
                    message: refusal.message,
                }));
            }
            _ if !is_wanted() => {}
            (EventKind::Admitted { is_ready, last_sequence, epoch }, Some(request), _) => {
                producer.last_sequence = last_sequence;
                producer.epoch = epoch;
                producer.request.take_if(|_| is_ready);
                producer.put_opened(request, is_ready, cx);
            }
            (EventKind::Refused(refusal) | EventKind::Closed(refusal), Some(request), _) => {
                refuse_open(request, refusal, cx)
            }
            // The Rust client ignores CLOSE_PRODUCER, but reconnects when the connection closes.
            (EventKind::Closed(_), ..) if self.client == Client::Rust => cx.act(Action::Close),
            (EventKind::Closed(_), ..) => cx.send(Body::CloseProducer(wire::OnHandle {
                id: Some(producer.id),
                request: Some(NO_REQUEST),
            })),
            _ => {}
        }
    }
}

/// Takes the checksum off the front of what follows a SEND, if it has one.
fn take_checksum(entry: &mut Bytes) -> Option<u32> {
    let has_checksum = entry.len() >= 6 && entry.starts_with(&CHECKSUM_MAGIC);
    has_checksum.then(|| (entry.get_u16(), entry.get_u32()).1)
}

/// Whether the entry is a replicated-subscription marker. Pulsar's replicator sends markers among
/// the messages, and stalls if one is refused.
fn is_subscription_marker(entry: &Bytes) -> bool {
    let mut entry = entry.clone();
    take_checksum(&mut entry);
    pulsar::Body::parse(&entry).is_some_and(|body| body.is_subscription_marker)
}

/// Checks an entry, once: its checksum, its size and what its metadata claims.
pub fn check(
    send: &wire::Send,
    sequence: u64,
    mut entry: Bytes,
    footprint: Footprint,
    max_message_bytes: usize,
) -> Result<Batch, Refusal> {
    let claimed = take_checksum(&mut entry);
    let checksum = crc32c(&entry);
    if claimed.is_some_and(|claimed| !crate::types::verify_client_checksum(checksum, claimed)) {
        return Err(Refusal::new(ErrorCode::Damaged, "a message does not match its checksum"));
    }
    let body = pulsar::Body::parse(&entry).ok_or_else(|| {
        Refusal::malformed("a message's metadata is not valid, or lacks a required field")
    })?;
    if body.is_marker {
        return Err(Refusal::not_allowed(
            "only Pulsar's own brokers write markers; send a plain message",
        ));
    }
    if body.names_transaction && send.transaction_low.or(send.transaction_high).is_none() {
        return Err(Refusal::not_allowed(
            "a message's metadata names a transaction, and its SEND names none",
        ));
    }
    let layout = body.check(max_message_bytes)?;
    // Consumers disconnect on a frame over this limit, and would reconnect and receive it again for
    // ever.
    let framing_bytes = DELIVERY_BYTES + MASK_WORD_BYTES * body.count().div_ceil(64) as usize;
    if entry.len() + framing_bytes > max_message_bytes + FRAME_SLACK_BYTES {
        return Err(too_large(entry.len(), max_message_bytes));
    }
    let envelope = BatchMetadata {
        layout,
        publish_time_ms: body.publish_time_ms,
        highest_sequence: send.highest_sequence(),
    };
    let (count, deliver_at_ms) = (body.count(), body.deliver_at_ms);
    Ok(Batch {
        sequence,
        count,
        checksum,
        deliver_at_ms,
        envelope: Some(envelope),
        transaction: None,
        body: entry,
        footprint,
    })
}
