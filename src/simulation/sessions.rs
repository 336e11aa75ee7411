//! Producers and consumers that speak a wire protocol to its real session, and check each reply
//! against the model. Each topic's producer keeps to one protocol, and every protocol reads it.

use std::collections::BTreeMap;

use super::clients::{Client, Role};
use super::connection::Connection;
use super::world::World;
use crate::engine::{Event, EventKind};
use crate::protocol::test_clients::{CLIENTS, Message, NewClient, Reply};
use crate::server::core::message::Input;
use crate::server::memory_core::example_catalog;
use crate::types::{ErrorCode, Offset, PartitionId, Refusal};

/// The most batches that await a receipt. With the one confirmed batch that a new producer also
/// resends, these are the five that Kafka's deduplication remembers.
const MAX_IN_FLIGHT: usize = 4;

pub struct WireClient {
    connection: Connection,
    is_open: bool,
    job: Job,
}

enum Job {
    Produce { next_batch: usize },
    Consume(Consumer),
}

#[derive(Default)]
struct Consumer {
    /// `None` if the protocol has no subscriptions. The consumer then chooses its own offset.
    subscription: Option<&'static str>,
    /// The offset after the last message that was received.
    position: Offset,
    /// The offsets of each delivery that is not yet acked.
    held: Vec<Vec<Offset>>,
    /// The acked offsets that await confirmation, by request id.
    unconfirmed: BTreeMap<u64, Vec<Offset>>,
}

/// How many replies of each kind the clients of each protocol have checked.
pub type ReplyCounts = BTreeMap<(&'static str, &'static str), usize>;

fn connect(world: &mut World, id: PartitionId, new_client: NewClient) -> Connection {
    let catalog = world.catalogs.entry(id).or_insert_with(|| example_catalog(id.0, []).1);
    Connection::open(new_client("t", id), catalog.clone(), world.now)
}

fn add(world: &mut World, partition: PartitionId, client: WireClient) -> u32 {
    let (serial, shard) = (world.next_serial(), world.topics[&partition].shard);
    world
        .clients
        .insert(serial, Client { partition, shard, role: Role::Wire(client.into()), closed: None });
    serial
}

/// Has the topic's producer send what it may, and opens a producer if necessary. A new producer
/// resends every batch without a receipt, and one batch that has a receipt.
pub fn produce(world: &mut World, id: PartitionId, new_client: NewClient) -> u32 {
    let is_producer =
        |role: &Role| matches!(role, Role::Wire(one) if matches!(one.job, Job::Produce { .. }));
    let serial = world.find(id, is_producer).unwrap_or_else(|| {
        let mut connection = connect(world, id, new_client);
        let is_open = connection.write(|client| client.open_producer()).is_empty();
        let job = Job::Produce { next_batch: world.topics[&id].first_resend() };
        add(world, id, WireClient { connection, is_open, job })
    });
    run(world, serial, |_, _| {});
    serial
}

/// Has the consumer of a random protocol ack some of what it holds, and ask for more.
pub fn consume(world: &mut World, id: PartitionId) {
    let new_client = CLIENTS[world.random.usize(..CLIENTS.len())];
    let name = new_client("t", id).protocol().name;
    let is_it = |role: &Role| matches!(role, Role::Wire(one) if matches!(one.job, Job::Consume(_)) && one.connection.client.protocol().name == name);
    let serial = world.find(id, is_it).unwrap_or_else(|| {
        let mut connection = connect(world, id, new_client);
        let is_open = connection.write(|client| client.subscribe(name)).is_empty();
        let topic = world.topics.get_mut(&id).expect("it exists");
        let mut consumer = Consumer::default();
        if is_open {
            consumer.position = world.random.u64(..=topic.durable);
        } else {
            consumer.subscription = Some(name);
            topic.subscriptions.entry(name.into()).or_default();
        }
        add(world, id, WireClient { connection, is_open, job: Job::Consume(consumer) })
    });
    run(world, serial, |world, WireClient { connection, is_open, job }| {
        let Job::Consume(consumer) = job else { unreachable!("it was found as a consumer") };
        if let Some(name) = consumer.subscription {
            let chosen = consumer.held.extract_if(.., |_| world.random.u8(..5) > 0);
            let offsets = Vec::from_iter(chosen.flatten());
            if !offsets.is_empty() {
                let request = world.next_serial().into();
                let topic = world.topics.get_mut(&id).expect("it exists");
                topic
                    .subscriptions
                    .get_mut(name)
                    .expect("it has subscribed")
                    .acked
                    .extend(&offsets);
                connection.write(|client| client.ack(request, &offsets));
                consumer.unconfirmed.insert(request, offsets);
            }
        }
        if *is_open && !connection.is_busy() {
            connection.write(|client| client.pull(consumer.position, 10));
        }
    });
}

pub fn receive(world: &mut World, serial: u32, event: Event) {
    let id = world.clients[&serial].partition;
    run(world, serial, |world, WireClient { connection, job, .. }| {
        // Not every protocol tells the client where its subscription starts.
        if let Job::Consume(Consumer { subscription: Some(name), .. }) = job
            && let EventKind::Opened { offset, .. } = event.kind
        {
            let topic = world.topics.get_mut(&id).expect("clients go with their topic");
            topic.check_subscribed(name, offset, world.now.unix_ms);
        }
        // The driver would answer these itself.
        if !matches!(event.kind, EventKind::Probe | EventKind::Hoarding) {
            connection.handle_event(event, world.now);
        }
    });
}

/// Runs `first`, and then the client and its session until both are waiting.
fn run(world: &mut World, serial: u32, first: impl FnOnce(&mut World, &mut WireClient)) {
    let mut found = world.clients.remove(&serial).expect("it is connected");
    let Client { partition: id, shard, role: Role::Wire(wire), closed } = &mut found else {
        unreachable!("only wire clients are run")
    };
    first(world, wire);
    loop {
        if wire.is_open && closed.is_none() {
            send_batches(world, *id, wire);
        }
        let (inputs, replies) = wire.connection.run(world.now);
        for input in inputs {
            if matches!(&input, Input::Request(request, _) if request.op.partitions().next().is_some())
                && world.shard_of(*id) == Some(*shard)
            {
                world.introduce(*id);
            }
            world.give(*shard, serial, input);
        }
        if replies.is_empty() {
            break;
        }
        for reply in replies {
            check_reply(world, *id, wire, closed, reply);
        }
    }
    world.clients.insert(serial, found);
}

fn send_batches(world: &mut World, id: PartitionId, wire: &mut WireClient) {
    let Job::Produce { next_batch } = &mut wire.job else { return };
    let topic = &world.topics[&id];
    let confirmed = topic.batch_ends.partition_point(|end| *end <= topic.durable);
    while *next_batch < topic.batch_ends.len().min(confirmed + MAX_IN_FLIGHT) {
        let (sequence, messages) = topic.batch(*next_batch);
        let messages = Vec::from_iter(
            messages
                .iter()
                .map(|one| Message { key: one.key.map(Vec::from), payload: one.payload.clone() }),
        );
        world.delivered.push(wire.connection.write(|client| client.send(sequence, &messages)));
        *next_batch += 1;
    }
}

fn check_reply(
    world: &mut World,
    id: PartitionId,
    wire: &mut WireClient,
    closed: &mut Option<Refusal>,
    reply: Reply,
) {
    let topic = world.topics.get_mut(&id).expect("clients go with their topic");
    let now_ms = world.now.unix_ms;
    let protocol = wire.connection.client.protocol().name;
    let mut count = |kind| *world.reply_counts.entry((protocol, kind)).or_default() += 1;
    match (reply, &mut wire.job) {
        (Reply::Opened, _) => wire.is_open = true,
        (Reply::Refused { is_retryable, why }, _) => {
            assert!(is_retryable || world.has_fault || closed.is_some(), "{protocol}: {why}");
            *closed = Some(Refusal::new(ErrorCode::Unavailable, why));
        }
        (Reply::Receipt { sequence, first_offset }, Job::Produce { .. }) => {
            count(if sequence < topic.durable { "receipt for a resend" } else { "receipt" });
            topic.check_receipt(sequence, first_offset);
        }
        (Reply::OutOfRange, Job::Consume(consumer)) => {
            topic.check_gone(consumer.position, now_ms);
            consumer.position = topic.durable;
        }
        (Reply::Delivery(messages), Job::Consume(consumer)) => {
            for (offset, Message { key, payload }) in &messages {
                count("message");
                topic.check_message(*offset, key.as_deref(), Some(payload));
                assert!(*offset >= consumer.position, "{offset} came out of order in {protocol}");
                match consumer.subscription {
                    Some(name) => topic.check_unconfirmed(name, *offset),
                    None if *offset > consumer.position => topic.check_gone(offset - 1, now_ms),
                    None => {}
                }
                consumer.position = offset + 1;
            }
            consumer.held.push(messages.into_iter().map(|(offset, _)| offset).collect());
        }
        (
            Reply::Acked(request),
            Job::Consume(Consumer { subscription: Some(name), unconfirmed, .. }),
        ) => {
            count("ack");
            let subscription = topic.subscriptions.get_mut(*name).expect("it has subscribed");
            subscription.confirmed.extend(unconfirmed.remove(&request).expect("it has acked"));
        }
        (reply, _) => panic!("a {protocol} client got {reply:?}"),
    }
}
