//! An AMQP application on the real session. It publishes to a fanout exchange with two queues, and consumes both, and
//! the dead letters of one. Each confirmed message must end up acked in both queues, or among the dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use serde_json::json;
use tokio::sync::oneshot;

use super::clients::{Client, Role};
use super::connection::Link;
use super::script::{FaultRates, NOTHING};
use super::world::{Answer, World};
use crate::catalog::queues::{ExchangeDeclaration, QueueChange, QueueDeclaration, QueueUser};
use crate::catalog::{Change, Snapshot};
use crate::engine::internal::PublishOutcome;
use crate::engine::{EventKind, Op, Request};
use crate::format::amqp::{Properties, Property};
use crate::protocol::amqp::PROTOCOL;
use crate::protocol::session::Action;
use crate::protocol::test_clients::amqp::Argument::{Bits, Tag};
use crate::protocol::test_clients::amqp::{self as client, Reply, id};
use crate::routing::names;
use crate::server::core::message::Input;
use crate::server::memory_core::example_catalog;
use crate::types::policy::Rules;
use crate::types::{NamespaceName, PartitionId, ShardId};

const EXCHANGE: &str = "x";
const PLAIN: &str = "plain";
/// The queue that has limits, and sends its dead letters to `LETTERS`.
const LIMITED: &str = "limited";
const LETTERS: &str = "letters";
const QUEUES: [&str; 3] = [PLAIN, LIMITED, LETTERS];
const PREFETCH: u16 = 5;
/// Above the ids that the world gives to its own partitions.
const FIRST_PARTITION: u64 = 1 << 32;

fn catalog(random: &mut Rng) -> Arc<Snapshot> {
    let mut limits = json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": LETTERS });
    for (name, most) in [
        ("x-message-ttl", 3000),
        ("x-max-length", 20),
        ("x-max-length-bytes", 4000),
        ("x-max-priority", 4),
    ] {
        if random.bool() {
            limits[name] = random.u32(1..most).into();
        }
    }
    let (namespace, user) =
        (NamespaceName::public_default, QueueUser { host: Default::default(), connection: None });
    let queues = QUEUES.map(|name| {
        let arguments = limits.as_object().filter(|_| name == LIMITED).cloned().unwrap_or_default();
        let queue = QueueDeclaration {
            name: name.into(),
            is_durable: true,
            arguments,
            ..Default::default()
        };
        QueueChange::DeclareQueue(namespace(), queue, user, Default::default())
    });
    let exchange = ExchangeDeclaration {
        name: EXCHANGE.into(),
        type_name: "fanout".into(),
        ..Default::default()
    };
    let bindings = [PLAIN, LIMITED].map(|name| QueueChange::Bind {
        namespace: namespace(),
        exchange: EXCHANGE.into(),
        to: names::queue_topic(&namespace(), name),
        key: String::new(),
        arguments: Default::default(),
        by: Some(Default::default()),
    });
    let changes = queues.into_iter().chain([QueueChange::DeclareExchange(
        namespace(),
        exchange,
        Default::default(),
    )]);
    example_catalog(
        FIRST_PARTITION,
        changes.chain(bindings).map(|change| Change::Queues(change.into())),
    )
    .1
}

/// What the application knows, whichever connection it has.
#[derive(Default)]
struct Ledger {
    /// The body of each message, which starts with its number.
    bodies: Vec<Vec<u8>>,
    confirmed: BTreeSet<u32>,
    acked: BTreeSet<(String, u32)>,
}

impl Ledger {
    fn first_missing(&self) -> Option<u32> {
        let has = |queue: &str, number| self.acked.contains(&(queue.into(), number));
        let is_done = |number| has(PLAIN, number) && (has(LIMITED, number) || has(LETTERS, number));
        self.confirmed.iter().copied().find(|number| !is_done(*number))
    }
}

/// A connection, and the driver's part in carrying out its session's actions.
struct Connection {
    serial: u32,
    link: Link,
    shard_by_handle: BTreeMap<u32, usize>,
    publishes: Vec<(PartitionId, Answer)>,
    /// The numbers of the unconfirmed messages, by their tags.
    unconfirmed: BTreeMap<u64, u32>,
    last_tag: u64,
    /// The tag, the queue and the number of each delivery that has not been settled.
    held: Vec<(u64, String, u32)>,
    is_closed: bool,
}

impl Connection {
    fn open(world: &mut World) -> Self {
        let (serial, catalog) =
            (world.next_serial(), world.catalog.clone().expect("the history has set it"));
        let client = Client {
            partition: PartitionId(0),
            shard: 0,
            role: Role::Session(Vec::new()),
            closed: None,
        };
        world.clients.insert(serial, client);
        let mut link = Link::open(PROTOCOL, catalog, world.now);
        let modes =
            [client::method(id::CONFIRM_SELECT, &[Bits(0)]), client::prefetch(PREFETCH, false)];
        for frames in client::greeting()
            .into_iter()
            .chain(modes)
            .chain(QUEUES.map(|name| client::consume(name, &[])))
        {
            link.write(frames);
        }
        let (shard_by_handle, publishes, unconfirmed, held) = Default::default();
        Self {
            serial,
            link,
            shard_by_handle,
            publishes,
            unconfirmed,
            last_tag: 0,
            held,
            is_closed: false,
        }
    }

    fn close(&mut self, world: &mut World) {
        self.is_closed = true;
        world.give(1, self.serial, Input::Disconnect);
        world.disconnect(self.serial);
    }

    fn publish(&mut self, ledger: &mut Ledger, random: &mut Rng) {
        let (number, priority) = (ledger.bodies.len() as u32, [random.u8(..4)]);
        let mut body = number.to_be_bytes().to_vec();
        body.resize(random.usize(4..2500), random.u8(..));
        let properties = Properties::default().with(Property::Priority, Some(&priority));
        self.link.write(client::publish(EXCHANGE, "", properties, &body));
        ledger.bodies.push(body);
        self.last_tag += 1;
        self.unconfirmed.insert(self.last_tag, number);
    }

    /// For each delivery, `choose` returns 0 to ack, 1 to reject, 2 to requeue, or more to keep it.
    fn settle(&mut self, ledger: &mut Ledger, mut choose: impl FnMut() -> u8) {
        for (tag, queue, number) in std::mem::take(&mut self.held) {
            match choose() {
                0 => {
                    self.link.write(client::method(id::BASIC_ACK, &[Tag(tag), Bits(0)]));
                    ledger.acked.insert((queue, number));
                }
                choice @ (1 | 2) => {
                    let requeues = choice == 2 || queue != LIMITED;
                    self.link.write(client::method(
                        id::BASIC_REJECT,
                        &[Tag(tag), Bits(requeues.into())],
                    ));
                }
                _ => self.held.push((tag, queue, number)),
            }
        }
    }

    /// Gives the session what has come for it, and passes on what it has in return. Returns whether there was any.
    fn run(&mut self, world: &mut World, ledger: &mut Ledger) -> bool {
        let Some(Client { role: Role::Session(events), .. }) = world.clients.get_mut(&self.serial)
        else {
            self.is_closed = true;
            return false;
        };
        for (shard, event) in std::mem::take(events) {
            if !matches!(event.kind, EventKind::Probe | EventKind::Hoarding) {
                self.link.feed(world.now, |session, cx| {
                    session.handle_event(Some(ShardId(shard as u32)), event, cx)
                });
            }
        }
        self.publishes.retain_mut(|(to, answer)| {
            let Ok(answer) = answer.try_recv() else { return true };
            let outcome = answer.map_or_else(PublishOutcome::from, PublishOutcome::from);
            self.link.feed(world.now, |session, cx| session.handle_published(*to, outcome, cx));
            false
        });
        let (actions, output) = self.link.run(world.now);
        let is_busy = !actions.is_empty() || !output.is_empty();
        client::decode(&output).into_iter().for_each(|reply| self.read(reply, world, ledger));
        actions.into_iter().for_each(|action| self.carry_out(action, world));
        is_busy
    }

    fn read(&mut self, reply: Reply, world: &World, ledger: &mut Ledger) {
        match reply {
            Reply::Confirm { tag, is_multiple } => {
                assert!(self.unconfirmed.contains_key(&tag), "{tag} has been confirmed twice");
                let tags = if is_multiple { 0 } else { tag }..=tag;
                ledger.confirmed.extend(
                    self.unconfirmed.extract_if(tags, |_, _| true).map(|(_, number)| number),
                );
            }
            Reply::Delivery { consumer, tag, body } => {
                let number = u32::from_be_bytes(*body.first_chunk().unwrap());
                assert!(body == ledger.bodies[number as usize], "the body of {number} has changed");
                self.held.push((tag, consumer, number));
            }
            Reply::Other(id::CHANNEL_CLOSE) => {
                assert!(world.has_fault, "the channel has been closed for no reason");
                self.is_closed = true;
            }
            Reply::Other(method) => {
                assert!(
                    ![id::BASIC_NACK, id::BASIC_RETURN, id::BASIC_CANCEL].contains(&method),
                    "the client got the method {method:x}"
                )
            }
        }
    }

    fn carry_out(&mut self, action: Action, world: &mut World) {
        match action {
            Action::Request(request @ Request { handle, .. }) => {
                if let Some(id) = request.op.partition() {
                    world.introduce(id);
                    self.shard_by_handle.insert(handle, world.plain[&id].0);
                }
                world.give(
                    self.shard_by_handle[&handle],
                    self.serial,
                    Input::Request(request, None),
                );
            }
            Action::Refund { shard, cost_bytes } => {
                world.give(shard.0 as usize, self.serial, Input::Written { cost_bytes })
            }
            Action::Publish(publish) => {
                let ((reply, answer), serial, to) =
                    (oneshot::channel(), world.next_serial(), publish.partition);
                world.delivered.extend(publish.copies.iter().map(|entry| entry.body.clone()));
                world.clients.insert(serial, Client::caller(to, world.plain[&to].0, reply));
                world.request(world.plain[&to].0, serial, 1, Op::InternalPublish(publish));
                self.publishes.push((to, answer));
            }
            Action::Close => self.is_closed = true,
            Action::Enter(_) | Action::NoteUse(..) | Action::CountRouted { .. } => {}
            _ => panic!("publishing and consuming need no other action"),
        }
    }

    /// Runs until the session waits, and connects again if the connection has ended.
    fn keep_going(&mut self, world: &mut World, ledger: &mut Ledger) {
        self.link.feed(world.now, |session, cx| session.handle_timeout(cx));
        while self.run(world, ledger) && !self.is_closed {
            world.poll();
        }
        if self.is_closed {
            self.close(world);
            *self = Self::open(world);
        }
    }
}

pub fn history(mut world: World) {
    let (mut random, world, ledger) = (world.random.fork(), &mut world, &mut Ledger::default());
    let catalog = catalog(&mut random);
    let ids = QUEUES.map(|name| {
        let queue =
            catalog.queue(&NamespaceName::public_default(), name, Default::default()).unwrap();
        let rules = Rules { retention: NOTHING, ..catalog.rules(&queue.topic) };
        world.plain.insert(queue.partition.id, (random.usize(..2), rules));
        queue.partition.id
    });
    world.catalog = Some(catalog);
    let (mut connection, fault_rates) = (Connection::open(world), FaultRates::pick(&mut random));
    for _ in 0..200 {
        match random.u8(..100) {
            0..35 => (0..random.u8(1..4)).for_each(|_| connection.publish(ledger, &mut random)),
            35..75 => connection.settle(ledger, || random.u8(..4)),
            75..78 => connection.close(world),
            78..81 => world.begin_move(ids[random.usize(..ids.len())]),
            _ => world.pass_time(random.u64(..600)),
        }
        connection.keep_going(world, ledger);
        for _ in 0..[0, 2, 6, 30][random.usize(..4)] {
            world.step(None);
            connection.keep_going(world, ledger);
        }
        world.suffer(fault_rates);
    }
    world.calm_down();
    connection.keep_going(world, ledger);
    connection.publish(ledger, &mut random);
    world.run_until("an ack for each confirmed message", |world| {
        connection.settle(ledger, || 0);
        connection.keep_going(world, ledger);
        connection.unconfirmed.is_empty() && ledger.first_missing().is_none()
    });
    assert!(!ledger.confirmed.is_empty());
}
