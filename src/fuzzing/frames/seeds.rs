//! Conversations that between them use every command of every protocol.

use bytes::BytesMut;

use super::*;
use crate::catalog::{Placement, Resolved};
use crate::engine::{Delivery, Event, EventKind};
use crate::fuzzing::SEPARATOR;
use crate::fuzzing::entries::{native_batch, pair, pulsar_bodies};
use crate::protocol::kafka::shape::{APIS, examples};
use crate::protocol::native::client::Outbound;
use crate::protocol::native::{Address, Encoder};
use crate::protocol::pulsar::wire::command::Body;
use crate::protocol::pulsar::{put_command, wire};
use crate::protocol::test_clients::{self, Message};
use crate::server::memory_core::FIRST_PARTITION;
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{PartitionId, ProducerId, Refusal, ShardId, SubscriptionType};

type Piece = Vec<u8>;

const PARTITION: PartitionId = PartitionId(FIRST_PARTITION);

fn outbound(request: u64, handle: u32, outbound: Outbound) -> Piece {
    let mut out = BytesMut::new();
    let body = Encoder::default().outbound(&mut out, Address { request, handle }, outbound);
    [&[NATIVE_CLIENT], &out[..], &body.unwrap_or_default()].concat()
}

fn native_sends() -> Vec<Piece> {
    let send = |sequence, deliver_at_ms| {
        let body = native_batch().into();
        let checksum = u32::from_le_bytes(CHECKSUM_HERE);
        outbound(
            0,
            1,
            Outbound::Send { transaction: None, sequence, count: 3, checksum, deliver_at_ms, body },
        )
    };
    let open = Outbound::OpenProducer { partition: PARTITION, producer: ProducerId(5) };
    vec![outbound(1, 1, open), send(0, None), send(3, Some(1500))]
}

fn native_reads(kind: SubscriptionType) -> Vec<Piece> {
    let transaction = TransactionId::new(1, 1).expect("there is such a coordinator");
    let (partition, subscription, consumer) = (PARTITION, Some("s".into()), "c".into());
    let subscribe = Outbound::Subscribe {
        partition,
        subscription,
        kind,
        start: 0,
        consumer,
        reads_compacted: false,
        filter: None,
    };
    let fetch =
        Outbound::Fetch { partition, offset: 1, max_messages: 9, max_bytes: 999, wait_ms: 5 };
    vec![
        outbound(2, 2, subscribe),
        outbound(0, 2, Outbound::Flow { messages: 9, size_bytes: 999 }),
        outbound(0, 2, Outbound::Nack { generation: 1, ranges: vec![0..1, 4..5], is_final: false }),
        outbound(3, 2, Outbound::Ack { generation: 1, below: 0, ranges: vec![1..2, 3..4] }),
        outbound(9, 0, Outbound::BeginTransaction { timeout_ms: 1000 }),
        outbound(
            10,
            2,
            Outbound::AckInTransaction { transaction, generation: 1, ranges: vec![0..1, 2..3] },
        ),
        outbound(11, 0, Outbound::EndTransaction(transaction, Outcome::Commit)),
        outbound(4, 2, Outbound::Seek(1)),
        outbound(5, 0, Outbound::Locate { partition, time_ms: 7 }),
        outbound(6, 0, fetch),
        outbound(7, 2, Outbound::Unsubscribe),
        outbound(8, 1, Outbound::Close),
    ]
}

fn replies() -> Vec<Piece> {
    let run = Delivery {
        first_offset: 1,
        count: 3,
        append_time_ms: 2,
        publish_time_ms: 3,
        redelivery_count: 4,
        body: native_batch().into(),
        source: None,
        is_chunk: false,
        layout: crate::format::Layout::Native,
        is_recovered: false,
    };
    let kinds = [
        EventKind::Opened { generation: 1, offset: 2 },
        EventKind::Receipt { sequence: 1, highest_sequence: 1, first_offset: Some(2) },
        EventKind::Deliver(run.clone()),
        EventKind::Fetched { runs: vec![run.clone(), run], next_offset: 7, end_offset: 8 },
        EventKind::Rewound { generation: 1, offset: 2 },
        EventKind::Located { offset: 1 },
        EventKind::Done,
        EventKind::Refused(Refusal::shutting_down()),
        EventKind::Closed(Refusal::not_found("gone")),
    ];
    let mut encoder = Encoder::default();
    let mut frames = vec![BytesMut::new(); 2];
    encoder.welcome(&mut frames[0], 1000, 2000, &["broker:6640"], &Default::default());
    let partitions = vec![Placement { id: PARTITION, shard: ShardId(1), index: 2 }];
    let topic = Resolved { name: "t".parse().unwrap(), partitioned: true, partitions };
    encoder.topic(&mut frames[1], 1, &topic);
    for kind in kinds {
        let event = Event { request: 1, handle: 2, released: false, cost_bytes: 0, kind };
        let mut out = BytesMut::new();
        encoder.event(&mut out, &event).iter().for_each(|run| out.extend_from_slice(&run.body));
        frames.push(out);
    }
    frames.iter().map(|frame| [&[NATIVE_BROKER], &frame[..]].concat()).collect()
}

/// A Pulsar frame: `command!(Variant(Message) { optional: value; repeated = values })`.
macro_rules! command {
    ($variant:ident($message:ident) {
        $($field:ident: $value:expr),* $(; $($list:ident = $values:expr),*)?
    }) => {{
        #[allow(clippy::needless_update, reason = "some commands give every field")]
        let body = Body::$variant(wire::$message {
            $($field: Some($value),)* $($($list: $values,)*)? ..Default::default()
        });
        let mut piece = vec![PULSAR_CLIENT];
        put_command(&mut piece, body, 0);
        piece
    }};
}

fn connect(version: &str) -> Piece {
    let target = "pulsar://shard-0.geminga.invalid:6650".into();
    command!(Connect(Connect) {
        client_version: version.into(), protocol_version: 21, target: target
    })
}

fn schema(of: &str) -> wire::Schema {
    let data = format!(r#"{{"type":"array","items":"{of}"}}"#).into();
    wire::Schema { name: "s".into(), data, kind: Some(4), properties: vec![pair("a", "b")] }
}

fn id(entry: i64, unacked: Vec<u64>) -> wire::MessageId {
    let (ledger, batch_index) = (Some(FIRST_PARTITION as i64), unacked.first().map(|_| 1));
    wire::MessageId { ledger, entry: Some(entry), partition: Some(-1), batch_index, unacked }
}

fn pulsar_sends(topic: &str, access: i32, bodies: &[Vec<u8>]) -> Vec<Piece> {
    let open = command!(OpenProducer(OpenProducer) {
        topic: topic.into(), producer: 1, request: 1, name: "p".into(), access: access,
        encrypts: false, topic_epoch: 1, initial_subscription: "i".into();
        metadata = vec![pair("a", "b")]
    });
    let sends = bodies.iter().zip(0..).map(|(body, sequence)| {
        let send = command!(Send(Send) { producer: 1, sequence: sequence, highest_sequence: 0 });
        [&send, &PULSAR_MAGIC[..], &[0; 4], body].concat()
    });
    [open].into_iter().chain(sends).collect()
}

fn pulsar_reads(topic: &str, kind: i32, durable: bool) -> Vec<Piece> {
    let ranges = vec![wire::KeyRange { start: Some(0), end: Some(65_535) }];
    let keys = wire::KeyPolicy { sticky: Some(!durable), ranges, allows_disorder: Some(false) };
    vec![
        command!(Subscribe(Subscribe) {
            topic: topic.into(), subscription: "s".into(), kind: kind, consumer: 2, request: 2,
            name: "c".into(), priority: 1, durable: durable, from_earliest: true, keys: keys,
            start: id(0, vec![]), rollback_seconds: kind as u64 % 2, epoch: 0;
            subscription_properties = vec![pair("a", "b")]
        }),
        command!(Flow(Flow) { consumer: 2, permits: 20 }),
        command!(Ack(Ack) {
            consumer: 2, kind: 0, request: 3; ids = vec![id(0, vec![5]), id(3, vec![])]
        }),
        command!(Redeliver(Redeliver) { consumer: 2, epoch: 1; ids = vec![id(1, vec![])] }),
        command!(Ack(Ack) { consumer: 2, kind: 1; ids = vec![id(1, vec![6])] }),
        command!(Redeliver(Redeliver) { consumer: 2, epoch: 2 }),
        command!(GetLastId(OnHandle) { id: 2, request: 4 }),
        command!(GetStats(GetStats) { consumer: 2, request: 5 }),
        match kind {
            0 => command!(Seek(Seek) { consumer: 2, request: 6, id: id(0, vec![6]) }),
            1 => command!(Seek(Seek) { consumer: 2, request: 6, publish_time: 5 }),
            2 => command!(Unsubscribe(Unsubscribe) { consumer: 2, request: 6, force: true }),
            _ => command!(CloseConsumer(OnHandle) { id: 2, request: 6 }),
        },
        command!(CloseProducer(OnHandle) { id: 1, request: 7 }),
    ]
}

fn pulsar_questions() -> Vec<Piece> {
    vec![
        command!(Ping(Empty) {}),
        command!(Pong(Empty) {}),
        command!(Lookup(Lookup) {
            topic: "persistent://public/default/p-partition-1".into(), request: 1,
            listener: " ".into()
        }),
        command!(CountPartitions(CountPartitions) {
            topic: "public/strict/new".into(), request: 2, may_create: true
        }),
        command!(ListTopics(ListTopics) {
            request: 3, namespace: "public/default".into(), mode: 2, known_hash: "0".into(),
            pattern: "persistent://public/default/p-part.*".into()
        }),
        command!(AddSchema(AddSchema) { request: 4, topic: "t".into(), schema: schema("int") }),
        command!(GetSchema(GetSchema) { request: 5, topic: "t".into(), version: vec![0; 8] }),
        command!(OpenProducer(OpenProducer) {
            topic: "u".into(), producer: 1, request: 6, schema: schema("int")
        }),
        command!(Subscribe(Subscribe) {
            topic: "u".into(), subscription: "s".into(), kind: 0, consumer: 1, request: 7,
            schema: schema("long")
        }),
        command!(Ack(Ack) { consumer: 1, kind: 0, request: 8, transaction_low: 1 }),
        command!(NewTransaction(NewTransaction) { request: 8, timeout_ms: 1000 }),
        command!(AddPartition(OnTransaction) { request: 8, transaction_low: 1 }),
        command!(AddSubscription(OnTransaction) { request: 8, transaction_low: 1 }),
        command!(EndTransaction(EndTransaction) { request: 8, transaction_low: 1, action: 0 }),
        command!(ConnectCoordinator(ConnectCoordinator) { request: 8 }),
        command!(WatchTopics(WatchTopics) { request: 9, watcher: 1, namespace: "public/default".into(), pattern: "public/default/t.*".into() }),
        command!(UnwatchTopics(UnwatchTopics) { request: 9, watcher: 1 }),
    ]
}

fn kafka_talk() -> Vec<Piece> {
    let mut client = test_clients::kafka("t", PARTITION);
    let records = [Message { key: Some(b"k".into()), payload: output::KAFKA_VALUE.into() }];
    let frames =
        [client.send(0, &records), client.send(1, &records), client.pull(0, 9), client.pull(2, 9)];
    frames.map(|frame| [&[KAFKA_CLIENT], &frame[..]].concat()).into()
}

fn kafka_questions() -> Vec<Piece> {
    let frames = APIS.iter().map(|api| examples::frame(api, *api.versions.end()));
    frames.map(|frame| [&[KAFKA_CLIENT], &frame[..]].concat()).collect()
}

/// Toggles `flags` in each piece.
fn with(flags: u8, mut pieces: Vec<Piece>) -> Vec<Piece> {
    pieces.iter_mut().for_each(|piece| piece[0] ^= flags);
    pieces
}

pub fn seeds() -> Vec<Vec<u8>> {
    use SubscriptionType::*;
    let (java, bodies) = (vec![connect("Pulsar-Java-v4")], pulsar_bodies());
    let other = |pieces| {
        with(PULSAR_CLIENT ^ OTHER_PULSAR_CLIENT, [vec![connect("pulsar-rs")], pieces].concat())
    };
    let mut talks: Vec<Vec<Vec<Piece>>> = vec![
        vec![
            with(
                AS_IT_IS,
                vec![outbound(
                    0,
                    0,
                    Outbound::Hello { shard: Some(ShardId(0)), credentials: Default::default() },
                )],
            ),
            vec![
                outbound(1, 0, Outbound::Lookup { topic: "public/default/t".into(), create: true }),
                outbound(2, 0, Outbound::Lookup { topic: "new".into(), create: true }),
                outbound(3, 0, Outbound::Ping),
            ],
        ],
        vec![kafka_talk(), native_reads(Exclusive)],
        vec![native_sends(), with(PIPELINED, kafka_talk())],
        vec![kafka_questions()],
        vec![java.clone(), pulsar_questions()],
        vec![java.clone(), with(PIPELINED, pulsar_questions())],
    ];
    // The second producer fences the first.
    talks.push(vec![
        other(pulsar_sends("t", 1, &[])),
        java.clone(),
        pulsar_sends("t", 3, &bodies[..1]),
    ]);
    talks.extend(replies().into_iter().map(|reply| vec![vec![reply]]));
    for topic in
        ["non-persistent://public/default/n", "p-partition-1", "public/strict/p-partition-0"]
    {
        let mut reads = pulsar_reads(topic, 1, true);
        let rest = reads.split_off(2);
        talks.push(vec![java.clone(), reads, pulsar_sends(topic, 0, &bodies[1..3]), rest]);
    }
    for (number, kind) in (0..).zip([Exclusive, Shared, Failover, KeyShared]) {
        let some = &bodies[2 + 3 * number as usize..][..3];
        let (sends, reads) = (pulsar_sends("t", number, some), pulsar_reads("t", number, true));
        let rival = other([&sends[..1], &reads[..2]].concat());
        talks.extend([
            vec![native_sends(), with(LATER, native_reads(kind))],
            vec![java.clone(), sends.clone(), native_reads(kind)],
            vec![native_sends(), other(with(LATER, pulsar_reads("t", number, false)))],
            vec![java.clone(), sends.clone(), reads[..2].to_vec(), rival, reads[2..].to_vec()],
            vec![java.clone(), sends, with(PIPELINED, reads)],
        ]);
    }
    talks.iter().map(|talk| talk.concat().join(SEPARATOR)).collect()
}
