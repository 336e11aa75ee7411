//! Bad frames get a clear error, and end only their own connection.

use std::io::Write;
use std::net::Shutdown;

use crate::harness::wire::schema::{self, Code, Command};
use crate::harness::wire::{self, Wire, batch, prefix, send};
use crate::harness::*;

on_1_and_4_shards!(each_bad_frame_is_named_and_harms_nobody_else);

async fn each_bad_frame_is_named_and_harms_nobody_else(shards: usize) {
    let broker = Broker::start(shards);
    let bystander = broker.producer("bystander").await;
    let good = send(1, 0, 1, &batch(b"payload"));
    let mut flipped = good.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let bad_property = [&[14, 0, 0, 0, 2, 9, 0, 0, 0, 1, 0, 0, 0, 0xff][..], &[0; 4]].concat();
    let reopen = wire::frame(1, 1, Command::OpenProducer, &[], |builder| {
        schema::OpenProducer::create(builder, &Default::default())
    });
    let cases = [
        (prefix(64, u32::MAX), Code::TooLarge, "4294967295 bytes"),
        (prefix(u32::MAX, 0), Code::Malformed, "header"),
        (prefix(0, 0), Code::Malformed, "header"),
        ([prefix(16, 0), vec![0xff; 16]].concat(), Code::Malformed, "identifier"),
        (
            [&prefix(16, 0)[..], b"\xff\xff\xff\x7fGMNG", &[0; 8]].concat(),
            Code::Malformed,
            "not valid",
        ),
        (good[..good.len() - 3].to_vec(), Code::Malformed, "ended inside a frame"),
        (flipped, Code::Malformed, "checksum"),
        (send(1, 0, 2, &batch(b"one")), Code::Malformed, "message 1 of a batch of 2"),
        (send(1, 0, u32::MAX, &batch(b"one")), Code::Malformed, "claims"),
        (send(1, 0, 1, &[0xff; 9]), Code::Malformed, "message 0"),
        (send(1, 0, 1, &bad_property), Code::Malformed, "UTF-8"),
        (send(1, 0, 1, &batch(&vec![0; (5 << 20) + 1])), Code::TooLarge, "limit of 5 MiB"),
        (send(1, 0, 1, &batch(&vec![0; 6 << 20])), Code::TooLarge, "5 MiB"),
        (wire::hello(1, None), Code::Malformed, "first frame"),
        (reopen, Code::Malformed, "handle 1"),
    ];
    for (index, (bytes, code, words)) in (0..).zip(&cases) {
        let mut wire = Wire::greeted(&broker);
        let partition = wire.lookup("t")[0];
        wire.open_producer(1, partition, index);
        wire.write(bytes);
        wire.0.shutdown(Shutdown::Write).unwrap();
        let (got, message) = wire.last_words();
        assert!(got == *code && message.contains(words), "case {index}: {got:?}, {message}");
        send_numbers(&bystander, index..index + 1).await;
    }
    assert_eq!(broker.json("topics describe t")["msgInCounter"], 0);
    assert_eq!(
        (broker.counter("connectionsRejected"), broker.counter("duplicateBatches")),
        (cases.len() as u64, 0)
    );
}

#[test]
fn a_bad_greeting_is_refused() {
    let broker = Broker::start(1);
    for (bytes, code) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), Code::Malformed),
        (wire::ping(), Code::Malformed),
        (wire::hello(2, None), Code::UnsupportedVersion),
        (wire::hello(1, Some(1)), Code::NotFound),
        (prefix(64, 1), Code::TooLarge),
    ] {
        let mut wire = Wire::connect(&broker);
        wire.write(&bytes);
        assert_eq!(wire.last_words().0, code);
    }
}

#[test]
fn a_command_from_a_later_version_is_refused_and_the_connection_goes_on() {
    let broker = Broker::start(1);
    let mut wire = Wire::greeted(&broker);
    let unknown = wire::frame(5, 0, Command(200), &[], |builder| {
        schema::Ping::create(builder, &Default::default())
    });
    assert_eq!(wire.call(&unknown, Command::Error).frame().request(), 5);
    wire.call(&wire::ping(), Command::Done);
}

#[test]
fn frames_may_arrive_a_byte_at_a_time() {
    let broker = Broker::start(2);
    let mut wire = Wire::greeted(&broker);
    let partition = wire.lookup("t")[0];
    wire.open_producer(1, partition, 1);
    (0..3)
        .flat_map(|sequence| send(1, sequence, 1, &batch(b"slow")))
        .for_each(|byte| wire.write(&[byte]));
    (0..3).for_each(|_| _ = wire.expect(Command::Receipt));
    assert_eq!(broker.ok("consume t --from earliest --count 3"), "slow\n".repeat(3));
}

#[test]
fn randomly_damaged_conversations_never_stop_the_broker() {
    let broker = Broker::start(2);
    let partition = Wire::greeted(&broker).lookup("t")[0];
    let ranges = |builder: &mut flatbuffers::FlatBufferBuilder<'static>| {
        Some(builder.create_vector(&[schema::OffsetRange::new(0, 1)]))
    };
    let conversation = [
        wire::frame(1, 1, Command::OpenProducer, &[], |b| {
            schema::OpenProducer::create(
                b,
                &schema::OpenProducerArgs { partition, id_high: 1, id_low: 1 },
            )
        }),
        send(1, 1, 1, &batch(b"x")),
        wire::frame(1, 2, Command::Subscribe, &[], |b| {
            let (subscription, type_) =
                (Some(b.create_string("s")), schema::SubscriptionType::KeyShared);
            schema::Subscribe::create(
                b,
                &schema::SubscribeArgs {
                    filter: None,
                    partition,
                    subscription,
                    type_,
                    start: 1,
                    consumer: None,
                    compacted: false,
                },
            )
        }),
        wire::frame(0, 2, Command::Flow, &[], |b| {
            schema::Flow::create(b, &schema::FlowArgs { messages: 9, size_bytes: 99 })
        }),
        wire::frame(0, 2, Command::Nack, &[], |b| {
            let ranges = ranges(b);
            schema::Nack::create(b, &schema::NackArgs { generation: 1, ranges, reject: false })
        }),
        wire::frame(1, 2, Command::Ack, &[], |b| {
            let ranges = ranges(b);
            schema::Ack::create(
                b,
                &schema::AckArgs { transaction: 0, generation: 1, below: 0, ranges },
            )
        }),
        wire::frame(1, 2, Command::Seek, &[], |b| {
            schema::Seek::create(b, &schema::SeekArgs { offset: 1 })
        }),
        wire::frame(1, 0, Command::Locate, &[], |b| {
            schema::Locate::create(b, &schema::LocateArgs { partition, time_ms: 1 })
        }),
        wire::frame(1, 0, Command::Fetch, &[], |b| {
            schema::Fetch::create(
                b,
                &schema::FetchArgs {
                    partition,
                    offset: 1,
                    max_messages: 1,
                    max_bytes: 1,
                    wait_ms: 1,
                },
            )
        }),
        wire::frame(1, 2, Command::Unsubscribe, &[], |b| {
            schema::Unsubscribe::create(b, &Default::default())
        }),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1500 {
        let mut bytes: Vec<u8> = (0..12)
            .flat_map(|at| conversation.get(at).or(random.choice(&conversation)).unwrap().clone())
            .collect();
        let at = random.usize(..bytes.len() - 8);
        bytes[at..at + [1, 1, 4, 8][random.usize(..4)]]
            .fill([0, 1, 0xff, random.u8(..)][random.usize(..4)]);
        let mut wire = Wire::greeted(&broker);
        wire.0.write_all(&bytes).unwrap();
        wire.0.shutdown(Shutdown::Write).unwrap();
        while wire.read().is_some() {}
    }
    wait_until("everything to be released", || {
        broker.counter("connections") + broker.counter("receiveBytes") == 0
    });
    broker.pipe("produce t", b"still here\n");
}
