//! Simulated producers and consumers: what they send, and how they check each answer against the
//! model.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::model::{Message, Topic};
use super::sessions::{self, WireClient};
use super::world::{Reply, World};
use crate::engine::entries::SeekTarget;
use crate::engine::{Batch, Event, EventKind, Op, Subscribe};
use crate::format::Footprint;
use crate::format::batch::MessageView;
use crate::server::core::message::Input;
use crate::types::{ErrorCode, Offset, PartitionId, ProducerId, Refusal, SubscriptionType, crc32c};

#[derive(Default)]
pub struct Consumer {
    /// `None` for a reader.
    pub subscription: Option<String>,
    kind: SubscriptionType,
    /// Present once the consumer is open.
    pub generation: Option<u64>,
    is_seeking: bool,
    /// The offsets received, in order of arrival. `held` has the offsets that are not yet acked.
    pub got: Vec<Offset>,
    pub held: BTreeSet<Offset>,
    /// The acked offsets that await confirmation, by request id.
    pub unconfirmed: BTreeMap<u64, Vec<Offset>>,
}

pub enum Role {
    Producer,
    Consumer(Consumer),
    Caller(Reply),
    /// Records its events for a script to inspect.
    Recorder(Vec<EventKind>),
    Wire(Box<WireClient>),
    /// Keeps its events, each with its shard, for a session that a script drives.
    Session(Vec<(usize, Event)>),
}

pub struct Client {
    pub partition: PartitionId,
    pub shard: usize,
    pub role: Role,
    /// Why the broker closed the client. A closed client is kept until its owner has noticed.
    pub closed: Option<Refusal>,
}

impl Client {
    pub fn caller(partition: PartitionId, shard: usize, reply: Reply) -> Self {
        Self { partition, shard, role: Role::Caller(reply), closed: None }
    }
}

/// The request that sends one of the topic's batches.
pub fn send_op(topic: &Topic, batch: usize) -> Op {
    let ((sequence, messages), mut body) = (topic.batch(batch), Vec::new());
    for Message { key, payload, .. } in messages {
        MessageView {
            key: key.as_ref().map(|key| &key[..]),
            payload: Some(payload),
            ..Default::default()
        }
        .encode(&mut body);
    }
    let (checksum, body, count) = (crc32c(&body), Bytes::from(body), messages.len() as u32);
    let footprint = Footprint::of(&body);
    Op::Send(Batch {
        sequence,
        count,
        checksum,
        deliver_at_ms: None,
        envelope: None,
        transaction: None,
        body,
        footprint,
    })
}

impl World {
    pub fn connect(&mut self, partition: PartitionId, role: Role, op: Op) -> u32 {
        let (client, shard) = (self.next_serial(), self.shard_of(partition).expect("it exists"));
        self.clients.insert(client, Client { partition, shard, role, closed: None });
        self.request(shard, client, 1, op);
        client
    }

    pub fn disconnect(&mut self, client: u32) {
        if let Some(gone) = self.clients.remove(&client) {
            self.give(gone.shard, client, Input::Disconnect);
        }
    }

    pub fn tell(&mut self, client: u32, id: u64, op: Op) {
        self.request(self.clients[&client].shard, client, id, op);
    }

    /// Finds the topic's client whose role matches `is_it`. A closed client is disconnected, and
    /// not returned.
    pub fn find(&mut self, id: PartitionId, is_it: impl Fn(&Role) -> bool) -> Option<u32> {
        let (&client, found) =
            self.clients.iter().find(|(_, one)| one.partition == id && is_it(&one.role))?;
        if found.closed.is_none() {
            return Some(client);
        }
        self.disconnect(client);
        None
    }

    /// Returns the topic's producer, opening one if necessary. A new producer resends every batch
    /// without a receipt, and one batch that has a receipt.
    pub fn producer(&mut self, id: PartitionId) -> u32 {
        if let Some(new_client) = self.topics[&id].wire_producer {
            return sessions::produce(self, id, new_client);
        }
        self.find(id, |role| matches!(role, Role::Producer)).unwrap_or_else(|| {
            let client = self.connect(
                id,
                Role::Producer,
                Op::OpenProducer { partition: id, producer: ProducerId(1) },
            );
            let topic = &self.topics[&id];
            (topic.first_resend()..topic.batch_ends.len())
                .for_each(|batch| self.send_batch(client, id, batch));
            client
        })
    }

    fn send_batch(&mut self, client: u32, id: PartitionId, batch: usize) {
        self.tell(client, 0, send_op(&self.topics[&id], batch));
    }

    /// Sends a batch of `count` messages, each with a payload of less than `most_bytes`.
    pub fn send(&mut self, id: PartitionId, count: usize, most_bytes: usize) {
        let client = self.producer(id);
        let topic = self.topics.get_mut(&id).expect("it exists");
        for _ in 0..count {
            let mut payload =
                vec![
                    0;
                    if self.random.u8(..8) == 0 { 0 } else { self.random.usize(8..most_bytes) }
                ];
            self.random.fill(&mut payload);
            let key = (self.random.u8(..10) > 0).then(|| [self.random.u8(..8)]);
            topic.messages.push(Message { key, payload, sent_ms: self.now.unix_ms });
        }
        topic.batch_ends.push(topic.end());
        match (topic.wire_producer, topic.batch_ends.len() - 1) {
            (Some(new_client), _) => _ = sessions::produce(self, id, new_client),
            (None, batch) => self.send_batch(client, id, batch),
        }
    }

    /// Opens a consumer at the earliest message. With no subscription name, it is a reader.
    pub fn subscribe(
        &mut self,
        id: PartitionId,
        name: Option<&str>,
        kind: SubscriptionType,
        reads_compacted: bool,
    ) -> u32 {
        let subscription = name.map(str::to_owned);
        let topic = self.topics.get_mut(&id).expect("it exists");
        subscription
            .iter()
            .for_each(|name| _ = topic.subscriptions.entry(name.clone()).or_default());
        let role = Role::Consumer(Consumer {
            subscription: subscription.clone(),
            kind,
            ..Consumer::default()
        });
        let consumer = String::new();
        self.connect(
            id,
            role,
            Op::Subscribe(Subscribe {
                partition: id,
                subscription,
                kind,
                start: 0,
                consumer,
                reads_compacted,
                filter: None,
                queue_options: None,
                entry_settings: None,
            }),
        )
    }

    pub fn find_consumer(&mut self, id: PartitionId, name: &str) -> Option<u32> {
        self.find(
            id,
            |role| matches!(role, Role::Consumer(one) if one.subscription.as_deref() == Some(name)),
        )
    }

    pub fn consumer(&mut self, client: u32) -> Option<&mut Consumer> {
        match self.clients.get_mut(&client)? {
            Client { role: Role::Consumer(consumer), closed: None, .. } => Some(consumer),
            _ => None,
        }
    }

    pub fn grant(&mut self, client: u32, messages: u32) {
        self.tell(client, 0, Op::Flow { messages, size_bytes: u32::MAX });
    }

    /// Acks each message that the consumer holds, with a probability of `percent` percent.
    pub fn ack(&mut self, client: u32, percent: u8, confirms: bool) {
        let request = if confirms { self.next_serial().into() } else { 0 };
        let mut random = self.random.fork();
        let Some(consumer) = self.consumer(client).filter(|one| !one.is_seeking) else { return };
        let offsets: Vec<_> =
            consumer.held.extract_if(.., |_| random.u8(..100) < percent).collect();
        let (Some(generation), Some(name), false) =
            (consumer.generation, consumer.subscription.clone(), offsets.is_empty())
        else {
            return;
        };
        consumer.unconfirmed.extend(confirms.then(|| (request, offsets.clone())));
        let topic = self
            .topics
            .get_mut(&self.clients[&client].partition)
            .expect("clients go with their topic");
        topic
            .subscriptions
            .get_mut(&name)
            .expect("and with their subscription")
            .acked
            .extend(&offsets);
        let ranges = offsets.into_iter().map(|offset| offset..offset + 1).collect();
        self.tell(client, request, Op::Ack { generation, below: 0, ranges });
    }

    /// Seeks to `offset`. Until the broker answers, the subscription may be at either the old or
    /// the new position.
    pub fn seek(&mut self, client: u32, offset: Offset) {
        let Some(consumer) =
            self.consumer(client).filter(|one| one.generation.is_some() && !one.is_seeking)
        else {
            return;
        };
        consumer.is_seeking = true;
        consumer.unconfirmed.clear();
        let name = consumer.subscription.clone().expect("readers do not seek");
        let topic = self
            .topics
            .get_mut(&self.clients[&client].partition)
            .expect("clients go with their topic");
        let subscription = topic.subscriptions.get_mut(&name).expect("and with their subscription");
        subscription.from = None;
        subscription.confirmed.clear();
        self.tell(client, 0, Op::Seek(SeekTarget::Offset(offset)));
    }

    pub fn receive(&mut self, shard: usize, client: u32, event: Event) {
        match &event.kind {
            EventKind::Deliver(delivery) => self.delivered.push(delivery.body.clone()),
            EventKind::DeliverWhole(entry) => self.delivered.push(entry.body.clone()),
            EventKind::Polled(polled) => {
                let batches = polled.parts.iter().flatten().flat_map(|part| &part.batches);
                self.delivered.extend(batches.map(|batch| batch.body.clone()));
            }
            _ => {}
        }
        self.note(self.steps << 32 | u64::from(client) << 16 | event.cost_bytes as u64);
        if matches!(self.clients.get(&client), Some(Client { role: Role::Wire(_), .. })) {
            return sessions::receive(self, client, event);
        }
        if let Some(Client { role: Role::Session(events), .. }) = self.clients.get_mut(&client) {
            return events.push((shard, event));
        }
        if event.cost_bytes > 0 {
            self.give(shard, client, Input::Written { cost_bytes: event.cost_bytes });
        }
        let Some(mut found) = self.clients.remove(&client) else { return };
        match (found.role, event.kind) {
            (Role::Caller(reply), EventKind::Refused(refusal)) => {
                return drop(reply.send(Err(refusal)));
            }
            (Role::Caller(reply), answer) => return drop(reply.send(Ok(answer))),
            (role, EventKind::Refused(refusal) | EventKind::Closed(refusal)) => {
                let is_expected = refusal.code == ErrorCode::Unavailable
                    || (refusal.code == ErrorCode::Damaged && self.has_fault);
                assert!(is_expected, "{refusal}");
                found.role = role;
                found.closed = Some(refusal);
            }
            (Role::Recorder(mut events), kind) => {
                events.push(kind);
                found.role = Role::Recorder(events);
            }
            (Role::Consumer(mut consumer), kind) => {
                self.consumer_receives(found.partition, &mut consumer, event.request, kind);
                found.role = Role::Consumer(consumer);
            }
            (role, kind) => {
                if let EventKind::Receipt { sequence, first_offset, .. } = kind {
                    let topic =
                        self.topics.get_mut(&found.partition).expect("clients go with their topic");
                    topic.check_receipt(sequence, first_offset);
                }
                found.role = role;
            }
        }
        self.clients.insert(client, found);
    }

    fn consumer_receives(
        &mut self,
        id: PartitionId,
        consumer: &mut Consumer,
        request: u64,
        kind: EventKind,
    ) {
        let topic = self.topics.get_mut(&id).expect("clients go with their topic");

        let name = consumer.subscription.as_deref().unwrap_or_default();
        match kind {
            EventKind::Opened { generation, offset } => {
                consumer.generation = Some(generation);
                topic.check_subscribed(name, offset, self.now.unix_ms);
            }
            EventKind::Rewound { generation, offset } => {
                topic.note_what_may_go(self.now.unix_ms);
                *consumer = Consumer {
                    generation: Some(generation),
                    subscription: consumer.subscription.clone(),
                    kind: consumer.kind,
                    ..Consumer::default()
                };
                let from = topic.owed_from(offset);
                let subscription = topic
                    .subscriptions
                    .get_mut(consumer.subscription.as_ref().expect("readers do not seek"));
                if let Some(subscription) = subscription {
                    subscription.from = Some(from);
                    subscription.acked.clear();
                }
            }
            EventKind::Deliver(delivery) => {
                for offset in topic.check_delivery(&delivery) {
                    topic.check_unconfirmed(name, offset);
                    let is_in_order = consumer.kind == SubscriptionType::KeyShared
                        || consumer.got.last() < Some(&offset);
                    assert!(
                        is_in_order && consumer.held.insert(offset),
                        "{offset} came after {:?}",
                        consumer.got.last()
                    );
                    consumer.got.push(offset);
                }
            }
            EventKind::Done => {
                let confirmed = consumer.unconfirmed.remove(&request).unwrap_or_default();
                topic
                    .subscriptions
                    .get_mut(name)
                    .into_iter()
                    .for_each(|one| one.confirmed.extend(&confirmed));
            }
            other => panic!("a consumer got {other:?}"),
        }
    }
}
