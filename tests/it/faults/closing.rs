//! Calls that must end, and clients and topics that go while there is work in flight.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::join_all;
use geminga::client::SubscriptionType::{Exclusive, Shared};
use geminga::client::{
    Client, ClientOptions, ConsumerOptions, Error, ErrorCode, FetchOptions, Outgoing, Position,
    ProducerOptions,
};
use rustix::process::Signal;
use tokio::time::timeout;

use crate::harness::pulsar::{self, Body, Pulsar};
use crate::harness::wire::{self, Wire};
use crate::harness::*;

on_1_and_4_shards!(
    closing_with_requests_in_flight_settles_each_and_leaves_nothing_attached,
    clients_that_vanish_and_topics_that_are_deleted_under_load_disturb_nobody_else,
);

async fn code<T>(call: impl Future<Output = Result<T, Error>>) -> Option<ErrorCode> {
    call.await.err().map(|error| error.code())
}

fn attached(broker: &Broker, topic: &str) -> usize {
    let stats = broker.json(&format!("topics describe {topic}"));
    let subscriptions = stats["subscriptions"].as_object().unwrap().values();
    subscriptions.map(|one| one["consumers"].as_array().unwrap().len()).sum::<usize>()
        + stats["publishers"].as_array().unwrap().len()
        + stats["readerCount"].as_u64().unwrap() as usize
}

/// With `client::every_call_ends_while_the_broker_is_frozen`, this has every call that can wait.
#[tokio::test]
async fn closing_flushing_and_opening_end_while_the_broker_is_frozen() {
    let broker = Broker::start(1);
    let options = ClientOptions::default().timeout(Duration::from_secs(4));
    let client = Client::connect_with(&broker.url(), options).await.unwrap();
    let producer = async || {
        let producer = client.producer("t", ProducerOptions::default().pending_bytes(1)).await;
        send_numbers(producer.as_ref().unwrap(), 0..1).await;
        producer.unwrap()
    };
    let (closed, flushed) = (producer().await, producer().await);
    let options = ConsumerOptions::default().start(Position::Earliest);
    let acking = client.consumer("t", "a", options.clone()).await.unwrap();
    let leaving = client.consumer("t", "b", options.clone()).await.unwrap();
    let reader = client.reader("t", Default::default()).await.unwrap();
    let fetcher = client.fetcher("t", 0).await.unwrap();
    let message = receive(&acking, 1).await.remove(0);

    broker.process().signal(Signal::STOP);
    acking.ack(&message);
    let pending = closed.enqueue(Outgoing::new("1")).await.unwrap();
    flushed.enqueue(Outgoing::new("1")).await.unwrap();
    let in_doubt = join_all([
        code(closed.close()).boxed(),
        code(pending.receipt()).boxed(),
        code(flushed.flush()).boxed(),
        code(acking.confirm_acks()).boxed(),
        code(leaving.unsubscribe()).boxed(),
        code(reader.seek(Position::Earliest)).boxed(),
    ]);
    let refused = join_all([
        code(client.consumer("t", "c", options)).boxed(),
        code(client.reader("t", Default::default())).boxed(),
        code(client.fetcher("t", 0)).boxed(),
        code(fetcher.offset_at(SystemTime::now())).boxed(),
    ]);
    // It waits for room, and gets some if the message before it reaches its deadline first.
    let queued = code(flushed.enqueue(Outgoing::new("2")));
    let (in_doubt, refused, queued) =
        timeout(DEADLINE, async { tokio::join!(in_doubt, refused, queued) }).await.unwrap();
    assert_eq!(in_doubt, [Some(ErrorCode::OutcomeUnknown); 6]);
    assert_eq!(refused, [Some(ErrorCode::Unavailable); 4]);
    assert!(matches!(queued, None | Some(ErrorCode::Unavailable)), "{queued:?}");
}

async fn closing_with_requests_in_flight_settles_each_and_leaves_nothing_attached(shards: usize) {
    let broker = Broker::start(shards);
    broker.ok("topics create t --partitions 4");
    let client = broker.client().await;
    let options = ProducerOptions::default().batch_messages(7);
    let (closed, dropped) = (
        client.producer("t", options.clone()).await.unwrap(),
        client.producer("t", options).await.unwrap(),
    );
    send_numbers(&closed, 0..100).await;
    send_numbers(&dropped, 100..200).await;
    let options = ConsumerOptions::default().start(Position::Earliest);
    let consumer = client.consumer("t", "s", options).await.unwrap();
    let held = receive(&consumer, 50).await;
    let fetcher = client.fetcher("t", 0).await.unwrap();

    // Nothing is answered from here on, so all of this is in flight when its owner goes.
    broker.process().signal(Signal::STOP);
    let mut sends = Vec::new();
    for number in 200..400u64 {
        let producer = if number < 300 { &closed } else { &dropped };
        sends.push((number, producer.enqueue(Outgoing::new(&number.to_string())).await.unwrap()));
    }
    held.iter().for_each(|message| consumer.ack(message));
    let poll = fetcher.fetch(u64::MAX, FetchOptions::default().wait(DEADLINE));
    let abandoned = async { tokio::join!(poll, consumer.confirm_acks()) };
    timeout(Duration::from_millis(20), abandoned).await.unwrap_err();
    drop((dropped, fetcher, client));
    let thaw = async { broker.process().signal(Signal::CONT) };
    let (flushed, left, ()) = tokio::join!(biased; closed.close(), consumer.close(), thaw);
    flushed.and(left).unwrap();

    eventually("every client to go", || attached(&broker, "t") == 0).await;
    // A receipt from each partition means that whatever came before it has been committed.
    send_numbers(&broker.producer("t").await, 400..404).await;
    let backlog = broker.backlog("t") as usize;
    let mut stored = numbers(&receive(&broker.consumer("t", Shared).await, backlog).await);
    stored.extend(numbers(&held));
    let copies = |number| stored.iter().filter(|one| **one == number).count();
    assert!((0..300).all(|number| copies(number) == 1));
    for (number, send) in sends {
        match send.outcome().expect("a send outlived its producer").map_err(|error| error.code()) {
            Ok(_) => assert!(number < 300),
            Err(ErrorCode::OutcomeUnknown) => assert!(number >= 300 && copies(number) <= 1),
            Err(code) => assert_eq!((code, copies(number)), (ErrorCode::Unavailable, 0)),
        }
    }
}

/// Opens producers and consumers of both protocols, and starts more traffic than it will ever read.
fn start_traffic(broker: &Broker, topic: &str, round: u64) -> (Wire, Pulsar) {
    let mut native = Wire::greeted(broker);
    let partition = native.lookup(topic)[0];
    native.open_producer(1, partition, round);
    native.open_reader(2, partition);
    let mut client = Pulsar::connect(broker);
    let open = pulsar::wire::OpenProducer {
        topic: Some(topic.into()),
        producer: Some(1),
        request: Some(1),
        ..Default::default()
    };
    assert!(matches!(client.call(Body::OpenProducer(open)), Body::ProducerOpened(_)));
    client.subscribe(pulsar::subscription(topic, 1), 1000);
    for sequence in 0..20 {
        native.write(&wire::send(1, sequence, 1, &wire::batch(&[0; 2000])));
        let entry = pulsar::entry(&pulsar::metadata(sequence), &[0; 2000]);
        client.write(&pulsar::send_frame(sequence, &pulsar::checksummed(&entry)));
    }
    (native, client)
}

async fn clients_that_vanish_and_topics_that_are_deleted_under_load_disturb_nobody_else(
    shards: usize,
) {
    let broker = Broker::start(shards);
    let (producer, consumer) =
        (broker.producer("kept").await, broker.consumer("kept", Exclusive).await);
    let broker = Arc::new(broker);
    let churned = broker.clone();
    let churn = std::thread::spawn(move || {
        for round in 0..25 {
            // Closing a socket that has unread replies resets it. Some close only after the deletion.
            let _kept = Some(start_traffic(&churned, "t", round)).filter(|_| round % 3 == 2);
            if round % 3 != 0 {
                let (status, _) =
                    churned.http("DELETE", "persistent/public/default/t?force=true", "");
                assert_eq!(status, 204);
            }
        }
    });
    let mut sent = 0;
    while !churn.is_finished() {
        send_numbers(&producer, sent..sent + 10).await;
        assert!(numbers(&receive(&consumer, 10).await).into_iter().eq(sent..sent + 10));
        sent += 10;
    }
    churn.join().unwrap();
    eventually("the clients that vanished to be let go", || attached(&broker, "t") == 0).await;
    assert_eq!(broker.json("topics describe kept")["msgInCounter"], sent);
}
