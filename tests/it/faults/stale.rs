//! Requests that come too late: on another connection, or from a consumer that has been replaced.

use geminga::client::SubscriptionType::Exclusive;

use crate::harness::pulsar::{self, Body, Pulsar};
use crate::harness::wire::schema::{self, Code, Command};
use crate::harness::wire::{self, Wire, frame};
use crate::harness::*;

const CONSUMER: u32 = 2;

/// Joins the subscription `s`, and returns its generation.
fn subscribe(wire: &mut Wire, handle: u32, partition: u64) -> u64 {
    let open = frame(1, handle, Command::Subscribe, &[], |builder| {
        let subscription = Some(builder.create_string("s"));
        let arguments = schema::SubscribeArgs { partition, subscription, ..Default::default() };
        schema::Subscribe::create(builder, &arguments)
    });
    wire.call(&open, Command::Opened).frame().command_as_opened().unwrap().generation()
}

fn ack_all(request: u64, handle: u32, generation: u64) -> Vec<u8> {
    let arguments = schema::AckArgs { transaction: 0, generation, below: 3, ranges: None };
    frame(request, handle, Command::Ack, &[], |builder| schema::Ack::create(builder, &arguments))
}

fn refusal(wire: &mut Wire, request: &[u8]) -> Code {
    wire.call(request, Command::Error).frame().command_as_error().unwrap().code()
}

/// Each request that would move or end the subscription must be refused. The ack that asks for no
/// answer is known to have been seen once the later ones have theirs.
fn assert_is_powerless(wire: &mut Wire, generation: u64) {
    wire.write(&ack_all(0, CONSUMER, generation));
    let seek = frame(1, CONSUMER, Command::Seek, &[], |builder| {
        schema::Seek::create(builder, &schema::SeekArgs { offset: 2 })
    });
    let unsubscribe = frame(1, CONSUMER, Command::Unsubscribe, &[], |builder| {
        schema::Unsubscribe::create(builder, &schema::UnsubscribeArgs {})
    });
    let close = frame(1, CONSUMER, Command::Close, &[], |builder| {
        schema::Close::create(builder, &schema::CloseArgs {})
    });
    for request in [ack_all(1, CONSUMER, generation), seek, unsubscribe, close] {
        assert_eq!(refusal(wire, &request), Code::Unavailable);
    }
}

#[test]
fn native_frames_replayed_on_a_new_connection_change_nothing() {
    let broker = Broker::start(2);
    broker.pipe("produce t", &lines(0..3, 1));
    let mut first = Wire::greeted(&broker);
    let partition = first.lookup("t")[0];
    first.open_producer(1, partition, 7);
    let generation = subscribe(&mut first, CONSUMER, partition);

    let mut second = Wire::greeted(&broker);
    second.write(&wire::send(1, 0, 1, &wire::batch(b"replayed")));
    assert_is_powerless(&mut second, generation);
    assert_eq!(broker.backlog("t"), 3);

    // The same frames still work where they belong.
    first.call(&ack_all(1, CONSUMER, generation), Command::Done);
    let receipt = first.call(&wire::send(1, 0, 1, &wire::batch(b"replayed")), Command::Receipt);
    assert_eq!(receipt.frame().command_as_receipt().unwrap().first_offset(), Some(3));
    assert_eq!(broker.backlog("t"), 1);
}

#[test]
fn pulsar_commands_replayed_on_a_new_connection_change_nothing() {
    use pulsar::wire::{Ack, Seek, Unsubscribe};
    let broker = Broker::start(2);
    let mut first = Pulsar::connect(&broker);
    first.open_producer("t");
    assert_eq!(first.send(&pulsar::metadata(0), b"kept"), Ok(0));
    first.subscribe(pulsar::subscription("t", 0), 1);
    let id = first.receive().0.id;

    let (mut second, consumer, request) = (Pulsar::connect(&broker), Some(1), Some(1));
    let ack = Ack { consumer, request, kind: Some(0), ids: vec![id.clone()], ..Default::default() };
    let gone = pulsar::Code::ConsumerNotFound;
    let answer = second.call(Body::Ack(ack));
    assert!(matches!(&answer, Body::AckResult(result) if result.code() == gone), "{answer:?}");
    for command in [
        Body::Seek(Seek { consumer, request, id: None, publish_time: Some(i64::MAX) }),
        Body::Unsubscribe(Unsubscribe { consumer, request, force: Some(true) }),
    ] {
        let answer = second.call(command);
        assert!(matches!(answer, Body::Error(_)), "{answer:?}");
    }
    let entry = pulsar::checksummed(&pulsar::entry(&pulsar::metadata(1), b"replayed"));
    let send = pulsar::send_frame(1, &entry);
    second.write(&send);
    assert!(matches!(second.next(), Body::Error(_)) && second.read().is_none());
    assert_eq!(broker.backlog("t"), 1);

    first.ack(id);
    first.write(&send);
    assert_eq!(first.receipt(), Ok(1));
}

#[tokio::test]
async fn a_consumer_that_was_replaced_cannot_touch_what_its_successor_holds() {
    let broker = Broker::start(2);
    broker.pipe("produce t", &lines(0..3, 1));
    let mut old = Wire::greeted(&broker);
    let partition = old.lookup("t")[0];
    let generation = subscribe(&mut old, CONSUMER, partition);
    broker.ok("subscriptions delete t s --force");
    old.expect(Command::Closed);

    let successor = broker.consumer("t", Exclusive).await;
    assert_eq!(numbers(&receive(&successor, 3).await), [0, 1, 2]);
    assert_is_powerless(&mut old, generation);
    successor.close().await.unwrap();

    // Nor do its acks count once it has the subscription again.
    subscribe(&mut old, CONSUMER + 1, partition);
    assert_eq!(refusal(&mut old, &ack_all(1, CONSUMER + 1, generation)), Code::Superseded);
    assert_eq!(broker.backlog("t"), 3);
}
