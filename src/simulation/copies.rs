//! Tests what the broker itself writes to other topics: dead letters and router copies. Each must
//! arrive exactly once.

use std::collections::BTreeSet;

use super::clients::Role;
use super::script::{FaultRates, NOTHING};
use super::world::World;
use crate::engine::entries::SeekTarget;
use crate::engine::queue::policy::{DeadLetterTopic, QueuePolicy, Settings};
use crate::engine::{AdminOp, EventKind, FetchRequest, Op, Subscribe, rig};
use crate::filter::Filter;
use crate::format::batch::MessageView;
use crate::routing::{Binding, Destination, Kind, Rule, Table, Unroutable};
use crate::types::policy::Rules;
use crate::types::{Offset, PartitionId, ProducerId, SubscriptionType};

fn destination(id: PartitionId) -> Destination {
    Destination { topic: id.to_string().parse().unwrap(), author: Default::default() }
}

impl World {
    /// Creates a router, or a partition that only the broker writes to. The model tracks neither.
    fn create_plain(&mut self, shard: usize, routes: bool) -> PartitionId {
        let id = PartitionId(self.next_serial().into());
        self.plain.insert(id, (shard, Rules { routes, ..Rules::default() }));
        id
    }

    /// Returns the partition's recorder client, and its events since the last call. `open` supplies
    /// the request that opens a new recorder.
    fn recorder(&mut self, id: PartitionId, open: impl FnOnce() -> Op) -> (u32, Vec<EventKind>) {
        let known = self.find(id, |role| matches!(role, Role::Recorder(_)));
        let client = known.unwrap_or_else(|| self.connect(id, Role::Recorder(Vec::new()), open()));
        let Role::Recorder(events) = &mut self.clients.get_mut(&client).unwrap().role else {
            unreachable!()
        };
        (client, std::mem::take(events))
    }

    /// Reads a whole partition, and returns the result of `note` for each message.
    fn read_plain<T>(&mut self, id: PartitionId, note: impl Fn(&MessageView<'_>) -> T) -> Vec<T> {
        let (mut notes, mut offset) = (Vec::new(), 0);
        while offset < self.describe(id).end_offset {
            let fetch = || {
                Op::Fetch(FetchRequest {
                    partition: id,
                    offset,
                    max_messages: u32::MAX,
                    max_bytes: u32::MAX,
                    wait_ms: 0,
                })
            };
            let mut answer = None;
            self.run_until("a fetch", |world| {
                let (client, mut events) = world.recorder(id, fetch);
                answer = events.pop().inspect(|_| world.disconnect(client));
                world.poll();
                answer.is_some()
            });
            let Some(EventKind::Fetched { runs, next_offset, .. }) = answer else {
                panic!("{answer:?}")
            };
            for mut rest in runs.iter().map(|run| &run.body[..]) {
                notes.extend(
                    std::iter::from_fn(|| MessageView::take(&mut rest))
                        .map(|message| note(&message)),
                );
            }
            offset = next_offset;
        }
        notes
    }
}

/// A subscription that filters for messages with a key, on a topic with zero retention.
struct Queue {
    topic: PartitionId,
    letters: PartitionId,
    generation: u64,
    /// The acks that have been sent, whether or not they have arrived.
    acked: BTreeSet<Offset>,
}

impl Queue {
    fn new(world: &mut World, letters_shard: usize, policy: QueuePolicy) -> Self {
        let topic = world.create_topic(0, Rules { retention: NOTHING, ..Rules::default() });
        let letters = world.create_plain(letters_shard, false);
        let dead_letters = Some(DeadLetterTopic { to: destination(letters), partitions: 1 });
        let settings = Settings {
            filter: Filter::parse("key IS NOT NULL").ok(),
            awaits_filter: false,
            dead_letters,
            drops_dead_letters: false,
            dead_letter_exchange: None,
            earlier_expiries: Vec::new(),
            policy,
        };
        while world.describe(topic).subscriptions.is_empty() {
            world
                .call(
                    topic,
                    AdminOp::CreateSubscription {
                        name: "q".into(),
                        start: SeekTarget::Offset(0),
                        settings: settings.clone().into(),
                    },
                )
                .close();
            world.flush();
        }
        Self { topic, letters, generation: 0, acked: BTreeSet::new() }
    }

    /// Handles the deliveries so far. For each message, `choose` returns 0 to ack, 1 to reject, 2
    /// to nack, or more to do nothing.
    fn work(&mut self, world: &mut World, mut choose: impl FnMut(Offset) -> u8) -> u32 {
        let (kind, consumer) = (SubscriptionType::Shared, String::new());
        let subscribe = Subscribe {
            partition: self.topic,
            subscription: Some("q".into()),
            kind,
            start: 0,
            consumer,
            reads_compacted: false,
            filter: None,
            queue_options: None,
            entry_settings: None,
        };
        let (client, events) = world.recorder(self.topic, || Op::Subscribe(subscribe));
        for event in events {
            match event {
                EventKind::Opened { generation, .. } => self.generation = generation,
                EventKind::Deliver(delivery) => {
                    for offset in
                        world.topics.get_mut(&self.topic).unwrap().check_delivery(&delivery)
                    {
                        assert!(
                            world.topics[&self.topic].messages[offset as usize].key.is_some(),
                            "{offset} does not match"
                        );
                        let generation = self.generation;
                        let ranges = Vec::from_iter(std::iter::once(offset..offset + 1));
                        match choose(offset) {
                            0 => {
                                self.acked.insert(offset);
                                world.tell(client, 0, Op::Ack { generation, below: 0, ranges });
                            }
                            choice @ (1 | 2) => world.tell(
                                client,
                                0,
                                Op::Nack { generation, ranges, is_final: choice == 1 },
                            ),
                            _ => {}
                        }
                    }
                }
                other => panic!("a consumer got {other:?}"),
            }
        }
        world.tell(client, 0, Op::Flow { messages: 3, size_bytes: u32::MAX });
        world.poll();
        client
    }

    /// Rejects all remaining messages. Then checks that every message with a key was acked or
    /// dead-lettered, and that none was dead-lettered twice.
    fn check(&mut self, world: &mut World) {
        world.calm_down();
        world.run_until("an empty queue", |world| {
            if world.disks.iter().any(|disk| disk.is_busy()) {
                return false;
            }
            self.work(world, |_| 1);
            let stats = world.describe(self.topic).subscriptions.remove(0);
            stats.backlog == 0 && stats.queue.unwrap().letters == 0
        });
        let origin = |letter: &MessageView<'_>| {
            letter.property("geminga.dead.offset").unwrap().parse::<usize>().unwrap()
        };
        let letters = world
            .read_plain(self.letters, |letter| (origin(letter), letter.payload.unwrap().to_vec()));
        for (offset, message) in world.topics[&self.topic].messages.iter().enumerate() {
            let own: Vec<_> = letters.iter().filter(|(origin, _)| *origin == offset).collect();
            assert!(
                own.iter().all(|(_, payload)| *payload == message.payload),
                "the letter of {offset} is another message"
            );
            let least =
                usize::from(message.key.is_some() && !self.acked.contains(&(offset as u64)));
            assert!(
                (least..=message.key.iter().len()).contains(&own.len()),
                "{offset} has {} letters",
                own.len()
            );
        }
    }
}

/// A direct router with two topics, and one producer that resends what has no receipt.
struct Routed {
    router: PartitionId,
    topics: [PartitionId; 2],
    /// The keys of each batch's messages. Each payload is filled with its batch's number.
    batches: Vec<Vec<u8>>,
    /// How many batches have a receipt. `sent` is the current client, and how many batches it has
    /// sent.
    durable: usize,
    sent: (u32, usize),
}

const BOUND_KEYS: [&str; 2] = ["ab", "bc"];

impl Routed {
    fn new(world: &mut World) -> Self {
        let topics = [0, 1].map(|shard| world.create_plain(shard, false));
        let bindings: Vec<_> = (0..2)
            .flat_map(|at| {
                BOUND_KEYS[at].chars().map(move |key| Binding {
                    rule: Rule { key: Some(key.into()), ..Rule::default() },
                    to: destination(topics[at]),
                })
            })
            .collect();
        world.directory.table = Some(
            Table::new(Kind::Direct, &Unroutable::Drop, Default::default(), bindings.clone())
                .into(),
        );
        Self {
            router: world.create_plain(0, true),
            topics,
            batches: Vec::new(),
            durable: 0,
            sent: (0, 0),
        }
    }

    fn send(&mut self, world: &mut World) {
        let (client, events) = world.recorder(self.router, || Op::OpenProducer {
            partition: self.router,
            producer: ProducerId(1),
        });
        let sequence_of = |batches: &[Vec<u8>]| batches.iter().map(Vec::len).sum::<usize>() as u64;
        for event in events {
            if let EventKind::Receipt { sequence, .. } = event {
                assert_eq!(
                    sequence,
                    sequence_of(&self.batches[..self.durable]),
                    "receipts came out of order"
                );
                self.durable += 1;
            }
        }
        let from = if self.sent.0 == client { self.sent.1 } else { self.durable };
        for (number, keys) in self.batches.iter().enumerate().skip(from) {
            let batch = rig::batch(
                sequence_of(&self.batches[..number]),
                keys.chunks(1),
                &[number as u8; 300],
            );
            world.tell(client, 0, Op::Send(batch));
        }
        self.sent = (client, self.batches.len());
        world.poll();
    }

    fn check(&mut self, world: &mut World) {
        world.run_until("every receipt", |world| {
            self.send(world);
            self.durable == self.batches.len()
        });
        for (topic, bound) in self.topics.into_iter().zip(BOUND_KEYS) {
            let all = self
                .batches
                .iter()
                .zip(0..)
                .flat_map(|(keys, number)| keys.iter().map(move |key| (*key, number)));
            let expected: Vec<(u8, u8)> =
                all.filter(|(key, _)| bound.as_bytes().contains(key)).collect();
            assert_eq!(
                world.read_plain(topic, |copy| (copy.key.unwrap()[0], copy.payload.unwrap()[0])),
                expected
            );
        }
    }
}

/// Runs a random history of a queue and a router under faults, and checks their output.
pub fn history(seed: u64) {
    let world = &mut World::new(seed);
    let mut random = world.random.fork();
    let mut maybe = |most: u64| random.bool().then(|| random.u64(1..most));
    let policy = QueuePolicy {
        delivery_limit: maybe(4).map(|limit| limit as u32),
        backoff_ms: maybe(50),
        ack_deadline_ms: maybe(2000),
        max_length: maybe(20),
        max_length_bytes: maybe(20_000),
        expire_after_ms: maybe(3000),
        ..QueuePolicy::default()
    };
    let mut queue = Queue::new(world, random.usize(..2), policy);
    let mut routed = Routed::new(world);
    let fault_rates = FaultRates::pick(&mut random);
    for _ in 0..150 {
        match random.u8(..100) {
            0..25 => world.send(queue.topic, random.usize(1..6), 1500),
            25..60 => _ = queue.work(world, |_| random.u8(..4)),
            60..65 => {
                let client = queue.work(world, |_| 3);
                world.disconnect(client);
            }
            65..80 => {
                routed
                    .batches
                    .push((0..random.usize(1..6)).map(|_| random.u8(b'a'..=b'd')).collect());
                routed.send(world);
            }
            80..83 => world.begin_move(queue.topic),
            _ => world.pass_time(random.u64(..600)),
        }
        world.poll();
        (0..[0, 2, 6, 30][random.usize(..4)]).for_each(|_| _ = world.step(None));
        world.suffer(fault_rates);
    }
    queue.check(world);
    routed.check(world);
}

/// Sends rejected and overflowing messages as dead letters to another shard, while retention frees
/// the originals.
pub fn reject_and_push_out(world: &mut World) {
    let mut queue =
        Queue::new(world, 1, QueuePolicy { max_length: Some(4), ..QueuePolicy::default() });
    for _ in 0..5 {
        world.send(queue.topic, 9, 3000);
        world.flush();
        queue.work(world, |offset| (offset % 2) as u8);
        world.run_for(700);
    }
    // The power is not cut during the check, so its steps do not count.
    let steps = world.steps;
    queue.check(world);
    world.steps = steps;
}
