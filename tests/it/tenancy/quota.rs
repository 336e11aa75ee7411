//! Backlog quotas, by size and by age, with each action.

use std::time::Duration;

use geminga::client::{ErrorCode, Outgoing, Producer};

use super::*;
use crate::harness::pulsar::{self, Body, Code, Pulsar};
use crate::harness::{eventually, lines, wait_until};

fn start(flags: &str) -> Broker {
    let broker = Broker::start(1);
    add_tenant(&broker, "", flags);
    broker.ok("subscriptions create a/n/t s");
    broker
}

/// Sends 10 KB messages one at a time until one fails, and returns how many did not.
async fn fill(producer: &Producer) -> (u64, geminga::client::Error) {
    for count in 0..1000 {
        if let Err(error) = producer.send(Outgoing::new(&[b'x'; 10_000])).await {
            return (count, error);
        }
    }
    panic!("none was refused")
}

fn pulsar_refusal(broker: &Broker) -> Code {
    let open = pulsar::wire::OpenProducer {
        topic: Some("a/n/t".into()),
        producer: Some(1),
        request: Some(1),
        ..Default::default()
    };
    let Body::Error(error) = Pulsar::connect(broker).call(Body::OpenProducer(open)) else {
        panic!("it was opened")
    };
    error.code()
}

#[tokio::test]
async fn a_full_backlog_rejects_sends_until_consumers_catch_up() {
    let mut broker = start("--backlog-quota 1M");
    let producer = broker.producer("a/n/t").await;
    let (count, error) = fill(&producer).await;
    assert_eq!((count, error.code()), (104, ErrorCode::QuotaExceeded));
    assert_says(
        &error.to_string(),
        &[
            "a/n/t",
            "quota of 1 MiB (set on the namespace)",
            "subscription \"s\"",
            "--backlog-quota",
        ],
    );
    broker.pipe("produce a/n/unread", &lines(0..3000, 1000));
    broker.crash_and_restart();
    assert_eq!(pulsar_refusal(&broker), Code::QuotaExceeded);
    broker.ok("consume a/n/t --subscription s --count 50");
    assert_eq!(fill(&producer).await.0, 50);
    broker.ok("subscriptions delete a/n/t s");
    broker.pipe("produce a/n/t", &lines(0..3000, 1000));
    broker.ok("subscriptions create a/n/t late --from earliest");
    assert_says(&broker.refused("produce a/n/t"), &["subscription \"late\""]);
}

#[tokio::test]
async fn a_backlog_is_measured_exactly_whatever_its_messages_sizes() {
    let broker = start("");
    broker.pipe("produce a/n/t", &lines(0..50_000, 5));
    broker.ok("consume a/n/t --subscription s --count 50000");
    broker.pipe("produce a/n/t", &lines(0..100, 10_000));
    // This seals the file that has both kinds.
    broker.pipe("produce other", &lines(0..500, 10_000));
    broker.ok("topics update a/n/t --backlog-quota 1M");
    assert_eq!(fill(&broker.producer("a/n/t").await).await.0, 5);
}

#[tokio::test]
async fn a_held_producer_waits_and_loses_nothing() {
    let broker = start("--backlog-quota 100K --backlog-action hold");
    let producer = broker.producer("a/n/t").await;
    for _ in 0..11 {
        producer.send(Outgoing::new(&[b'x'; 10_000])).await.unwrap();
    }
    let pending = producer.enqueue(Outgoing::new(b"held")).await.unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(pending.outcome().is_none());
    assert_eq!(pulsar_refusal(&broker), Code::QuotaHold);
    broker.ok("topics update a/n/t --backlog-quota 1M");
    assert_eq!(pending.receipt().await.unwrap().offset, Some(11));
}

#[tokio::test]
async fn eviction_acks_the_oldest_and_keeps_most_of_the_quota() {
    let broker = start("--backlog-quota 1M --backlog-action evict");
    let producer = broker.producer("a/n/t").await;
    for _ in 0..300 {
        producer.send(Outgoing::new(&[b'x'; 10_000])).await.unwrap();
    }
    eventually("the eviction", || broker.backlog("a/n/t") < 105).await;
    let backlog = broker.backlog("a/n/t");
    assert!(backlog >= 93, "{backlog}");
    assert_eq!(
        (broker.counter("messagesEvicted") + backlog, broker.stat("a/n/t", "msgRetained")),
        (300, 300)
    );
}

#[test]
fn an_old_backlog_rejects_or_is_evicted_with_nothing_else_happening() {
    let broker = start("--backlog-age 1s");
    broker.ok("topics create a/n/evicting --backlog-age 1s --backlog-action evict");
    broker.ok("subscriptions create a/n/evicting s");
    for topic in ["t", "evicting"] {
        broker.pipe(&format!("produce a/n/{topic}"), b"old\n");
    }
    wait_until("the eviction", || broker.backlog("a/n/evicting") == 0);
    assert_says(&broker.refused("produce a/n/t"), &["age quota of 1 second"]);
    assert_eq!(broker.ok("consume a/n/t --subscription s --count 1"), "old\n");
    broker.pipe("produce a/n/t", b"new\n");
}
