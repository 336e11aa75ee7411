//! The clients of the shard's one partition. Every broker that leads gets a producer and a consumer, which
//! stay with it until it steps down, so a deposed leader always has clients to mislead.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use fastrand::Rng;

use crate::engine::{
    AdminOp, Event, EventKind, Op, PartitionSpec, Request, SessionId, Stamp, Subscribe,
};
use crate::server::core::message::Input;
use crate::server::shard::LocalShard;
use crate::simulation::clients::send_op;
use crate::simulation::model::{Message, Topic};
use crate::simulation::transfers;
use crate::simulation::transfers::network::Mailbox;
use crate::types::{ErrorCode, Now, Offset, PartitionId, ProducerId, SubscriptionType};

const PARTITION: PartitionId = PartitionId(1);
const SUBSCRIPTION: &str = "s";

enum Role {
    /// Has the index of the next batch to send.
    Producer(usize),
    Consumer {
        generation: Option<u64>,
        held: BTreeSet<Offset>,
        unconfirmed: BTreeMap<u64, Vec<Offset>>,
    },
    /// Reads from the start, and has the next offset once the reader is open.
    Reader(Option<Offset>),
    /// Has asked for the partition's end, when this many messages had been acknowledged.
    Asker(Offset),
    /// The broker has closed the client.
    Closed,
}

#[derive(Default)]
pub struct Clients {
    pub topic: Topic,
    /// By session, each with the number of its broker.
    all: BTreeMap<u64, (u32, Role)>,
    serial: u64,
    /// The brokers on which a reader has got every message, since this was last cleared.
    pub fully_read: BTreeSet<u32>,
    pub trace: u64,
    /// See `World::delivered`.
    delivered: Vec<Bytes>,
    /// Present if the shard also has the partitions of `transfers`.
    pub mailbox: Option<Mailbox>,
}

fn request(shard: &mut LocalShard, serial: u64, id: u64, op: Op, now: Now) {
    let handle = if matches!(op, Op::Admin(..)) { 0 } else { 1 };
    shard.handle(
        SessionId { core: 0, serial },
        Input::Request(Request { id, handle, op }, None),
        now,
    );
}

fn subscribe(subscription: Option<String>) -> Op {
    let (kind, consumer) = (SubscriptionType::Exclusive, String::new());
    Op::Subscribe(Subscribe {
        partition: PARTITION,
        subscription,
        kind,
        start: 0,
        consumer,
        reads_compacted: false,
        filter: None,
        queue_options: None,
        entry_settings: None,
    })
}

impl Clients {
    fn connect(&mut self, broker: u32, shard: &mut LocalShard, role: Role, op: Op, now: Now) {
        self.serial += 1;
        self.all.insert(self.serial, (broker, role));
        request(shard, self.serial, 1, op, now);
    }

    fn has(&self, broker: u32, is_it: impl Fn(&Role) -> bool) -> bool {
        self.all.values().any(|(at, role)| *at == broker && is_it(role))
    }

    pub fn handle_promotion(&mut self, broker: u32, shard: &mut LocalShard, now: Now) {
        shard.broker.handle_stamp(Stamp { shard: shard.id, moves: 0 });
        let (name, rules) = (&"t".into(), self.topic.rules);
        let spec = PartitionSpec {
            budgets: Default::default(),
            id: PARTITION,
            name,
            persistent: true,
            index: None,
            rules,
            inherited: &[],
        };
        shard.broker.handle_partition(&spec);
        for id in transfers::PARTITIONS.into_iter().filter(|_| self.mailbox.is_some()) {
            shard.broker.handle_partition(&PartitionSpec {
                id,
                rules: Default::default(),
                ..spec.clone()
            });
        }
        self.ask_for_end(broker, shard, now);
    }

    pub fn handle_departure(&mut self, broker: u32) {
        self.all.retain(|_, (at, _)| *at != broker);
    }

    pub fn add_batch(&mut self, random: &mut Rng) {
        for _ in 0..random.usize(1..4) {
            let mut payload = vec![0; random.usize(8..3000)];
            random.fill(&mut payload);
            self.topic.messages.push(Message { key: None, payload, sent_ms: 0 });
        }
        self.topic.batch_ends.push(self.topic.end());
    }

    fn ask_for_end(&mut self, broker: u32, shard: &mut LocalShard, now: Now) {
        self.connect(
            broker,
            shard,
            Role::Asker(self.topic.durable),
            Op::Admin(PARTITION, AdminOp::Bounds(Default::default())),
            now,
        );
    }

    pub fn read_all(&mut self, broker: u32, shard: &mut LocalShard, now: Now) {
        if !self.has(broker, |role| matches!(role, Role::Reader(_))) {
            self.connect(broker, shard, Role::Reader(None), subscribe(None), now);
        }
    }

    /// Has a leader's clients reconnect where they must, send what is new, and ack `percent` of what they hold.
    pub fn act(
        &mut self,
        broker: u32,
        shard: &mut LocalShard,
        percent: u8,
        now: Now,
        random: &mut Rng,
    ) {
        for (serial, _) in
            self.all.extract_if(.., |_, (at, role)| *at == broker && matches!(role, Role::Closed))
        {
            shard.handle(SessionId { core: 0, serial }, Input::Disconnect, now);
        }
        self.ask_for_end(broker, shard, now);
        if !self.has(broker, |role| matches!(role, Role::Consumer { .. })) {
            self.topic.subscriptions.entry(SUBSCRIPTION.into()).or_default();
            let role = Role::Consumer {
                generation: None,
                held: BTreeSet::new(),
                unconfirmed: BTreeMap::new(),
            };
            self.connect(broker, shard, role, subscribe(Some(SUBSCRIPTION.into())), now);
        }
        if !self.has(broker, |role| matches!(role, Role::Producer(_))) {
            let open = Op::OpenProducer { partition: PARTITION, producer: ProducerId(1) };
            self.connect(broker, shard, Role::Producer(self.topic.first_resend()), open, now);
        }
        for (serial, (_, role)) in self.all.iter_mut().filter(|(_, (at, _))| *at == broker) {
            match role {
                Role::Producer(next) => {
                    let batches = std::mem::replace(next, self.topic.batch_ends.len())..*next;
                    batches.for_each(|batch| {
                        request(shard, *serial, 0, send_op(&self.topic, batch), now)
                    });
                }
                Role::Consumer { generation: Some(generation), held, unconfirmed }
                    if !held.is_empty() =>
                {
                    let offsets =
                        Vec::from_iter(held.extract_if(.., |_| random.u8(..100) < percent));
                    self.topic
                        .subscriptions
                        .values_mut()
                        .for_each(|one| one.acked.extend(&offsets));
                    let ranges = offsets.iter().map(|offset| *offset..offset + 1).collect();
                    self.serial += 1;
                    unconfirmed.insert(self.serial, offsets);
                    request(
                        shard,
                        *serial,
                        self.serial,
                        Op::Ack { generation: *generation, below: 0, ranges },
                        now,
                    );
                }
                _ => {}
            }
        }
    }

    /// Whether every message has a receipt, and the subscription has acked all that it is owed.
    pub fn is_done(&self) -> bool {
        let topic = &self.topic;
        topic.durable == topic.end()
            && topic
                .subscriptions
                .get(SUBSCRIPTION)
                .is_some_and(|one| one.from.is_some() && topic.first_owed(one) == topic.end())
    }

    pub fn receive(&mut self, shard: &mut LocalShard, session: SessionId, event: Event, now: Now) {
        let own = match &mut self.mailbox {
            Some(mailbox) => mailbox.take_event(shard, session, event),
            None => Some(event),
        };
        let Some(event) = own else { return };
        self.trace = Rng::with_seed(
            self.trace ^ now.steady_ms << 32 ^ session.serial << 16 ^ event.cost_bytes as u64,
        )
        .u64(..);
        if event.cost_bytes > 0 {
            shard.handle(session, Input::Written { cost_bytes: event.cost_bytes }, now);
        }
        let (Some((broker, role)), topic) = (self.all.get_mut(&session.serial), &mut self.topic)
        else {
            return;
        };
        let grant = Op::Flow { messages: u32::MAX, size_bytes: u32::MAX };
        match (&mut *role, event.kind) {
            (Role::Closed, _) => {}
            (_, EventKind::Refused(refusal) | EventKind::Closed(refusal)) => {
                assert!(
                    [ErrorCode::Unavailable, ErrorCode::Damaged].contains(&refusal.code),
                    "{refusal}"
                );
                *role = Role::Closed;
            }
            (Role::Asker(durable), EventKind::Bounds(bounds)) => {
                assert!(
                    bounds.end >= *durable,
                    "broker {broker} ends at {}, and {durable} had been acknowledged",
                    bounds.end
                );
                topic.check_start(bounds.start, 0);
                *role = Role::Closed;
                // Retention can delete the last messages before an open reader gets them.
                let (broker, is_empty) = (*broker, bounds.start == topic.end());
                if is_empty && self.has(broker, |role| matches!(role, Role::Reader(Some(_)))) {
                    self.fully_read.insert(broker);
                }
                return;
            }
            (Role::Producer(_), EventKind::Receipt { sequence, first_offset, .. }) => {
                topic.check_receipt(sequence, first_offset)
            }
            (Role::Producer(_), _) => {}
            (Role::Consumer { generation: own, .. }, EventKind::Opened { generation, offset }) => {
                *own = Some(generation);
                topic.check_subscribed(SUBSCRIPTION, offset, 0);
                request(shard, session.serial, 0, grant, now);
            }
            (Role::Consumer { held, .. }, EventKind::Deliver(delivery)) => {
                for offset in topic.check_delivery(&delivery) {
                    topic.check_unconfirmed(SUBSCRIPTION, offset);
                    assert!(
                        held.last() < Some(&offset) && held.insert(offset),
                        "{offset} came after {:?}",
                        held.last()
                    );
                }
                self.delivered.push(delivery.body);
            }
            (Role::Consumer { unconfirmed, .. }, EventKind::Done) => {
                let offsets = unconfirmed.remove(&event.request).unwrap_or_default();
                topic.subscriptions.values_mut().for_each(|one| one.confirmed.extend(&offsets));
            }
            (Role::Reader(next), EventKind::Opened { offset, .. }) => {
                topic.check_start(*next.insert(offset), 0);
                request(shard, session.serial, 0, grant, now);
            }
            (Role::Reader(Some(next)), EventKind::Deliver(delivery)) => {
                let offsets = topic.check_delivery(&delivery);
                assert!(offsets.start >= *next, "a reader got {offsets:?} when it was at {next}");
                (*next..offsets.start).for_each(|offset| topic.check_gone(offset, 0));
                *next = offsets.end;
                self.delivered.push(delivery.body);
            }
            (_, other) => panic!("a client got {other:?}"),
        }
        if matches!(role, Role::Reader(Some(next)) if *next == topic.end()) {
            self.fully_read.insert(*broker);
            *role = Role::Closed;
        }
    }
}
