//! Messages, routing, partitions, non-persistent topics, and giving space back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use geminga::client::SubscriptionType::Exclusive;
use geminga::client::{Client, ClientOptions, ConsumerOptions, ErrorCode, Outgoing, Position};

use crate::harness::*;

on_1_and_4_shards!(
    every_field_comes_back_from_memory_and_from_disk,
    keys_stay_on_one_partition_and_the_rest_take_turns,
    added_partitions_are_found_and_inherit_subscriptions,
    a_non_persistent_topic_delivers_and_stores_nothing,
    deleting_a_topic_under_load_refuses_its_clients_and_frees_its_name,
);

async fn every_field_comes_back_from_memory_and_from_disk(shards: usize) {
    let mut broker = Broker::start(shards);
    let mut consumer = broker.consumer("t", Exclusive).await;
    let (producer, time) =
        (broker.producer("t").await, SystemTime::UNIX_EPOCH + Duration::from_millis(1234));
    let largest = vec![9; 5 << 20];
    let full =
        Outgoing::new(b"\xff\0").key("").property("b", "ü\n").property("a", "").event_time(time);
    for message in [full, Outgoing::new(""), Outgoing::null(), Outgoing::new(&largest)] {
        producer.send(message).await.unwrap();
    }
    assert_eq!(
        producer.send(Outgoing::new(&largest).key("k")).await.unwrap_err().code(),
        ErrorCode::TooLarge
    );

    for _ in 0..2 {
        let got = receive(&consumer, 4).await;
        assert!(got.iter().map(|one| one.payload()).eq([
            Some(&b"\xff\0"[..]),
            Some(b""),
            None,
            Some(&largest)
        ]));
        assert_eq!(
            (got[0].key(), got[0].event_time(), got[1].key(), got[1].event_time()),
            (Some(&b""[..]), Some(time), None, None)
        );
        assert!(got[0].properties().eq([("b", "ü\n"), ("a", "")]));
        assert!(
            got.iter().map(|one| one.offset()).eq(0..4)
                && got[3].append_time().elapsed().unwrap() < 2 * DEADLINE
        );
        consumer.close().await.unwrap();
        broker.crash_and_restart();
        consumer = broker.consumer("t", Exclusive).await;
    }
}

async fn keys_stay_on_one_partition_and_the_rest_take_turns(shards: usize) {
    let broker = Broker::start(shards);
    broker.ok("topics create t --partitions 5");
    let (mut homes, mut counts) = (BTreeMap::new(), [0; 5]);
    for producer in
        [broker.producer("t").await, broker.producer("persistent://public/default/t").await]
    {
        for number in 0..50 {
            let partition =
                producer.send(Outgoing::null().key(&number.to_string())).await.unwrap().partition;
            assert_eq!(*homes.entry(number).or_insert(partition), partition);
            counts[producer.enqueue(Outgoing::null()).await.unwrap().partition() as usize] += 1;
        }
    }
    assert_eq!((homes.values().collect::<BTreeSet<_>>().len(), counts), (5, [20; 5]));
    assert_eq!(
        broker.producer("t-partition-3").await.send(Outgoing::null()).await.unwrap().partition,
        3
    );
    assert!(broker.refused("produce t-partition-5").contains("no partition 5"));
}

async fn added_partitions_are_found_and_inherit_subscriptions(shards: usize) {
    let mut broker = Broker::start(shards);
    broker.ok("topics create t --partitions 2");
    broker.ok("subscriptions create t s");
    let options = ClientOptions::default().partition_refresh(Duration::from_millis(10));
    let client = Client::connect_with(&broker.url(), options).await.unwrap();
    let live = client.consumer("t", "live", ConsumerOptions::default()).await.unwrap();
    let producer = client.producer("t", Default::default()).await.unwrap();
    broker.ok("topics update t --partitions 6");
    assert!(broker.refused("topics update t --partitions 3").contains("can only get more"));
    broker.crash_and_restart();

    let (mut used, mut sent) = (BTreeSet::new(), 0);
    while used.len() < 6 {
        used.insert(producer.send(Outgoing::new(&sent.to_string())).await.unwrap().partition);
        sent += 1;
    }
    let late = client
        .consumer("t", "s", ConsumerOptions::default().start(Position::Latest))
        .await
        .unwrap();
    for consumer in [live, late] {
        assert!(
            numbers(&receive(&consumer, sent).await)
                .into_iter()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .eq(0..sent as u64)
        );
        consumer.close().await.unwrap();
    }
    broker.ok("subscriptions delete t s");
    broker.crash_and_restart();
    assert_eq!(broker.ok("subscriptions list t"), "live\n");
}

async fn a_non_persistent_topic_delivers_and_stores_nothing(shards: usize) {
    let (broker, topic) = (Broker::start(shards), "non-persistent://public/default/t");
    broker.ok(&format!("topics create {topic} --partitions 2"));
    let producer = broker.producer(topic).await;
    send_numbers(&producer, 0..10).await;
    let consumer = broker.consumer(topic, Exclusive).await;
    send_numbers(&producer, 10..5000).await;
    assert!(
        numbers(&receive(&consumer, 4990).await)
            .into_iter()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .eq(10..5000)
    );
    assert_eq!(consumer.seek(Position::Earliest).await.unwrap_err().code(), ErrorCode::NotAllowed);
    assert_eq!(broker.counter("copiedToLogBytes"), 0);
    assert!(
        broker.refused("topics describe t").contains("does not exist"),
        "the persistent topic is another"
    );
}

async fn deleting_a_topic_under_load_refuses_its_clients_and_frees_its_name(shards: usize) {
    let mut broker = Broker::start(shards);
    broker.ok("topics create t --partitions 4");
    let (producer, consumer) = (broker.producer("t").await, broker.consumer("t", Exclusive).await);
    assert!(broker.refused("topics delete t").contains("has producers or consumers"));
    let mut delete = Process(
        broker
            .command("topics delete t --force")
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    let refused = loop {
        if let Err(error) = producer.enqueue(Outgoing::new(&[0; 1000])).await {
            break error;
        }
    };
    assert!(refused.code() == ErrorCode::NotFound && delete.wait().success());
    while let Ok(message) = consumer.receive(DEADLINE).await {
        assert!(message.is_some(), "the consumer was never told");
    }

    broker.pipe("produce t", b"new\n");
    broker.crash_and_restart();
    assert_eq!(broker.ok("consume t --subscription s --from earliest --count 1"), "new\n");
    assert_eq!(broker.backlog("t"), 0);
}

#[test]
fn a_deleted_topic_gives_its_segments_back_and_its_neighbour_keeps_its_own() {
    let mut broker = Broker::start(1);
    broker.pipe("produce kept", &lines(0..300, 10_000));
    broker.pipe("produce gone", &lines(0..4000, 10_000));
    assert!(broker.files(".seg").len() >= 20);
    broker.ok("topics delete gone");
    wait_until("segments to be freed", || broker.files(".seg").len() <= 7);

    broker.pipe("produce kept", &lines(300..1000, 10_000));
    broker.crash_and_restart();
    assert!(
        broker.pipe("consume kept --from earliest --count 1000", b"") == lines(0..1000, 10_000)
    );
}
