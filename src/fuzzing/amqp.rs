//! The frames of two AMQP connections that run on the real driver and share a shard. Whatever they are sent back must
//! be frames that a client can read.
//!
//! Each piece of an input is a byte of flags and then one frame, whose length and end marker are repaired.

use super::{SEPARATOR, pieces};
use crate::format::amqp::table::{Array, Table as RawTable, Value, table_of};
use crate::format::amqp::{Properties, Property};
use crate::protocol::amqp::{PROTOCOL, REPLY_TO};
use crate::protocol::test_clients::amqp::Argument::{Bits, Short, Table, Tag, Text};
use crate::protocol::test_clients::amqp::{
    self as client, Fields, Reply, consume, id, method, prefetch, publish,
};
use crate::server::memory_core::MemoryCore;

const SECOND_CLIENT: u8 = 1;
/// The frame is from a connection that has sent only the protocol header.
const NEWCOMER: u8 = 2;
const AS_IT_IS: u8 = 4;
/// The next frame comes before the catalog or a disk has answered.
const PIPELINED: u8 = 8;
/// A second passes first.
const LATER: u8 = 16;
const MAX_FRAMES: usize = 64;

pub fn amqp(data: &[u8]) {
    play(data);
}

fn play(data: &[u8]) -> Vec<Reply> {
    let (mut core, greeting) = (MemoryCore::start(), client::greeting());
    let slots = [greeting.len(), greeting.len(), 1].map(|count| {
        let slot = core.connect(PROTOCOL);
        core.stream(slot).input.extend(greeting[..count].concat());
        slot
    });
    core.run(true);
    for (&flags, frame) in pieces(data).filter_map(<[u8]>::split_first).take(MAX_FRAMES) {
        let mut frame = frame.to_vec();
        if let Some(size_bytes) = frame.len().checked_sub(8).filter(|_| flags & AS_IT_IS == 0) {
            frame[3..7].copy_from_slice(&(size_bytes as u32).to_be_bytes());
            frame[7 + size_bytes] = 0xce;
        }
        if flags & LATER != 0 {
            core.pass_time(1000);
        }
        let from = if flags & NEWCOMER != 0 { NEWCOMER } else { flags & SECOND_CLIENT };
        core.stream(slots[usize::from(from)]).input.extend(frame);
        core.run(flags & PIPELINED == 0);
    }
    core.close_all_and_recover();
    slots.into_iter().flat_map(|slot| client::decode(&core.stream(slot).output)).collect()
}

fn queue(name: &str, arguments: Fields<'_>) -> Vec<u8> {
    method(id::QUEUE_DECLARE, &[Short(0), Text(name), Bits(2), Table(arguments)])
}

fn exchange(name: &str, kind: &str, arguments: Fields<'_>) -> Vec<u8> {
    method(id::EXCHANGE_DECLARE, &[Short(0), Text(name), Text(kind), Bits(2), Table(arguments)])
}

fn bind(with: id::MethodId, (from, to): (&str, &str), key: &str, arguments: Fields<'_>) -> Vec<u8> {
    method(with, &[Short(0), Text(to), Text(from), Text(key), Bits(0), Table(arguments)])
}

fn settle(with: id::MethodId, tag: u64, bits: u8) -> Vec<u8> {
    method(with, &[Tag(tag), Bits(bits)])
}

/// Three messages, one of which has every kind of header.
fn messages(exchange: &str, key: &str) -> Vec<u8> {
    let inner = table_of([("void", Value::Void), ("float", Value::Float(0.5))]);
    let headers = table_of([
        ("CC", Value::Array(Array(b"S\0\0\0\x01q"))),
        ("x-delay", Value::Integer(500)),
        ("table", Value::Table(RawTable(&inner))),
        ("bytes", Value::Bytes(&[0xff])),
        ("time", Value::Timestamp(9)),
        ("a", Value::Bool(true)),
    ]);
    let plain = Properties::default();
    let urgent =
        plain.with(Property::Priority, Some(&[5])).with(Property::Expiration, Some(b"1500"));
    let all = [plain, urgent, plain.with(Property::Headers, Some(&headers))];
    all.map(|properties| publish(exchange, key, properties, b"body")).concat()
}

/// Conversations that between them use every method.
pub fn seeds() -> Vec<Vec<u8>> {
    let (text, number) = (|text: &'static str| Value::Text(text.as_bytes()), Value::Integer);
    let confirms = method(id::CONFIRM_SELECT, &[Bits(0)]);
    let work = [
        prefetch(2, false),
        consume("q", &[("x-priority", number(1))]),
        settle(id::BASIC_REJECT, 1, 0),
        settle(id::BASIC_NACK, 2, 3),
        method(id::BASIC_GET, &[Short(0), Text("q"), Bits(0)]),
        settle(id::BASIC_ACK, 3, 1),
        method(id::BASIC_RECOVER, &[Bits(1)]),
        method(id::BASIC_CANCEL, &[Text("q"), Bits(0)]),
        method(id::CHANNEL_CLOSE, &[Short(200), Text(""), Short(0), Short(0)]),
        method(id::CONNECTION_CLOSE, &[Short(200), Text(""), Short(0), Short(0)]),
    ]
    .concat();
    let mut talks = Vec::new();
    let letters = [("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("q"))];
    let arguments: [Fields<'_>; 4] = [
        &[("x-max-priority", number(9)), ("x-single-active-consumer", Value::Bool(true))],
        &[("x-message-ttl", number(900)), ("x-max-length-bytes", number(20))],
        &[("x-overflow", text("reject-publish-dlx")), ("x-max-length", number(2))],
        &[("x-queue-type", text("quorum")), ("x-delivery-limit", number(1))],
    ];
    for own in arguments {
        talks.push(vec![
            queue("q", &[own, &letters].concat()),
            confirms.clone(),
            messages("", "q"),
            work.clone(),
        ]);
    }
    let options = [("x-delayed-type", text("topic")), ("alternate-exchange", text("amq.fanout"))];
    for kind in ["direct", "topic", "headers", "x-consistent-hash", "x-delayed-message"] {
        talks.push(vec![
            queue("q", &[]),
            exchange("x", kind, &options),
            bind(id::QUEUE_BIND, ("x", "q"), "1", &[("x-match", text("any")), ("a", Value::Void)]),
            bind(id::EXCHANGE_BIND, ("x", "x"), "2", &[]),
            messages("x", "1"),
            work.clone(),
        ]);
    }
    let [select, commit, roll_back] =
        [id::TX_SELECT, id::TX_COMMIT, id::TX_ROLLBACK].map(|one| method(one, &[]));
    talks.push(vec![
        messages("", "t"),
        select,
        consume("t", &[]),
        settle(id::BASIC_ACK, 1, 0),
        roll_back,
        messages("", "t"),
        commit,
    ]);
    let stream = queue("s", &[("x-queue-type", text("stream")), ("x-max-age", text("1h"))]);
    for start in [text("last"), number(1), Value::Timestamp(0)] {
        talks.push(vec![
            stream.clone(),
            messages("", "s"),
            prefetch(9, false),
            consume("s", &[("x-stream-offset", start)]),
        ]);
    }
    talks.push(vec![
        method(id::BASIC_CONSUME, &[Short(0), Text(REPLY_TO), Text(""), Bits(2), Table(&[])]),
        publish(
            "",
            "t",
            Properties::default().with(Property::ReplyTo, Some(REPLY_TO.as_bytes())),
            b"",
        ),
        prefetch(1, true),
        consume("t", &[]),
        method(id::CHANNEL_FLOW, &[Bits(1)]),
        method(id::QUEUE_UNBIND, &[Short(0), Text("t"), Text("amq.direct"), Text("k"), Table(&[])]),
        method(id::QUEUE_PURGE, &[Short(0), Text("t"), Bits(0)]),
        method(id::QUEUE_DELETE, &[Short(0), Text("t"), Bits(3)]),
        method(id::EXCHANGE_DELETE, &[Short(0), Text("x"), Bits(1)]),
    ]);
    let input = |flags: u8, frames: &[u8]| {
        Vec::from_iter(client::split(frames).map(|frame| [&[flags], frame].concat()))
            .join(SEPARATOR)
    };
    let each = talks.iter().flat_map(|talk| {
        [0, PIPELINED | SECOND_CLIENT, LATER].map(|flags| input(flags, &talk.concat()))
    });
    each.chain([input(NEWCOMER, &client::greeting()[1..].concat())]).collect()
}

#[test]
fn the_seeds_get_as_far_as_confirms_and_deliveries_from_queues_and_streams() {
    let replies = Vec::from_iter(seeds().iter().flat_map(|seed| play(seed)));
    assert!(replies.iter().any(|reply| matches!(reply, Reply::Confirm { .. })));
    for queue in ["q", "s", "t"] {
        let is_from_it =
            |reply: &Reply| matches!(reply, Reply::Delivery { consumer, .. } if consumer == queue);
        assert!(replies.iter().any(is_from_it), "{queue}");
    }
}
