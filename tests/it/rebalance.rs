//! Moving partitions between shards, under load.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;

use geminga::client::{Outgoing, SubscriptionType};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::pulsar::wire::Subscribe;
use crate::harness::pulsar::{Pulsar, subscription};
use crate::harness::*;

fn shards_of(broker: &Broker, topic: &str) -> Vec<u64> {
    let stats = broker.json(&format!("topics describe {topic}"));
    let mut shards: Vec<_> = stats["partitions"]
        .as_object()
        .unwrap()
        .values()
        .map(|one| one["shard"].as_u64().unwrap())
        .collect();
    shards.sort_unstable();
    shards
}

#[tokio::test]
async fn new_shards_get_their_share_with_messages_cursors_and_compactions() {
    let mut broker = Broker::start(1);
    broker.ok("topics create t --partitions 6");
    broker.ok("subscriptions create t s");
    for key in 0..12 {
        broker.pipe(&format!("produce t --key {key}"), &lines(key * 100..key * 100 + 100, 3000));
    }
    let before = broker.pipe("consume t -s s --count 500", b"");
    broker.ok("topics compact t");
    broker.stop(Signal::TERM);
    broker.cores = 3;
    broker.launch();

    assert_eq!(broker.ok("rebalance --dry-run").lines().count(), 1 + 4);
    assert_eq!(shards_of(&broker, "t"), [0; 6]);
    assert_eq!(broker.json("rebalance")["moved"], 4);
    assert_eq!(broker.ok("rebalance"), "nothing needs to move\n");
    broker.crash_and_restart();
    assert_eq!((shards_of(&broker, "t"), broker.backlog("t")), (vec![0, 0, 1, 1, 2, 2], 700));
    let all = [before, broker.pipe("consume t -s s --count 700", b"")].concat();
    let mut all: Vec<_> = all.split_inclusive(|byte| *byte == b'\n').collect();
    all.sort_unstable();
    assert!(all.concat() == lines(0..1200, 3000));
    let kept = broker.ok("consume t --compacted --from earliest --count 12");
    assert!(
        kept.lines().all(|line| line.ends_with("99")),
        "a key has another message than its last"
    );

    assert!(broker.refused("rebalance t --to 3").contains("choose 0 to 2"));
    assert!(broker.refused("rebalance missing").contains("does not exist"));
    broker.stop(Signal::TERM);
    assert_eq!(broker.offline("verify", b"").0, Some(0));
}

#[tokio::test(flavor = "current_thread")]
async fn clients_lose_and_reorder_nothing_and_follow_their_partitions() {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 3");
    let (consumer, producer) =
        (broker.consumer("t", SubscriptionType::Exclusive).await, broker.producer("t").await);
    let (mut sent, mut next) = (0u64, BTreeMap::new());
    let mut exchange = async |count: u64| {
        for number in sent..sent + count {
            producer
                .enqueue(Outgoing::new(&format!("{number:1000}")).key(&(number % 10).to_string()))
                .await
                .unwrap();
        }
        sent += count;
        // An ack that was on its way when the partition moved may be lost, but its client remembers it.
        for _ in 0..count {
            let message = receive(&consumer, 1).await.remove(0);
            let expected = next.entry(number(&message) % 10).or_insert(number(&message) % 10);
            assert_eq!(number(&message), std::mem::replace(expected, *expected + 10));
            consumer.ack(&message);
        }
    };
    for round in 0..6 {
        let mut mover = Process(
            broker
                .command(&format!("rebalance t --to {}", round % 2))
                .stdout(Stdio::null())
                .spawn()
                .unwrap(),
        );
        while mover.0.try_wait().unwrap().is_none() {
            exchange(100).await;
            assert_eq!(
                broker.http("GET", "persistent/public/default/t/partitioned-stats", "").0,
                200
            );
        }
        assert!(mover.wait().success());
    }
    exchange(100).await;
    let forwarded = broker.counter("forwardedRequests");
    exchange(1000).await;
    assert_eq!(broker.counter("forwardedRequests"), forwarded);
    assert_eq!((shards_of(&broker, "t"), broker.stat("t", "msgInCounter")), (vec![1; 3], sent));
}

#[test]
fn a_kill_during_a_move_leaves_the_partition_whole_on_one_shard() {
    let mut broker = Broker::start(2);
    broker.ok("subscriptions create t s");
    broker.pipe("produce t", &lines(0..800, 10_000));
    broker.pipe("consume t -s s --count 300", b"");
    for round in 0..6 {
        let body = format!(r#"{{"topic":"t","shard":{}}}"#, 1 - broker.stat("t", "shard"));
        assert_eq!(broker.http("POST", "rebalance", &body).0, 200);
        wait_until("the copy", || {
            let (_, status): (_, Value) = broker.http("GET", "rebalance", "");
            status["isRunning"] == false || status["copiedBytes"].as_u64() > Some(round * 1_600_000)
        });
        broker.crash_and_restart();
        assert!(broker.backlog("t") == 500 && broker.read_all("t") == lines(0..800, 10_000));
    }
}

#[test]
fn a_reader_that_began_at_the_latest_gets_what_was_sent_while_a_move_kept_it_away() {
    let broker = Broker::start(2);
    broker.pipe("produce t", b"before\n");
    let latest = || Subscribe { durable: Some(false), from_earliest: None, ..subscription("t", 0) };
    let mut first = Pulsar::connect(&broker);
    first.subscribe(latest(), 10);
    broker.ok(&format!("rebalance t --to {}", 1 - broker.stat("t", "shard")));
    broker.pipe("produce t", b"meanwhile\n");
    let mut again = Pulsar::connect(&broker);
    again.subscribe(latest(), 10);
    assert_eq!(again.receive().2, b"meanwhile");
}

#[test]
fn a_catalog_from_before_a_move_and_swapped_shards_are_refused_and_cost_nothing() {
    let mut broker = Broker::start(2);
    broker.pipe("produce t", &lines(0..500, 10_000));
    let (catalog, shards) = (broker.data_dir().join("catalog"), broker.data_dir().join("shards"));
    let old = fs::read(&catalog).unwrap();
    broker.ok(&format!("rebalance t --to {}", 1 - broker.stat("t", "shard")));
    broker.kill();
    let new = fs::read(&catalog).unwrap();
    let is_refused = |why: &str| {
        let (code, said) = broker.offline("verify", b"");
        assert!(code == Some(1) && said.contains(why), "{said}");
        assert!(broker.refusal().contains(why));
    };
    fs::write(&catalog, old).unwrap();
    is_refused("the catalog from before it");
    fs::write(&catalog, new).unwrap();

    let swap = || {
        for (from, to) in [("0", "aside"), ("1", "0"), ("aside", "1")] {
            fs::rename(shards.join(from), shards.join(to)).unwrap();
        }
    };
    swap();
    is_refused("give each directory its own number back");
    swap();
    broker.launch();
    assert!(broker.read_all("t") == lines(0..500, 10_000));
}

#[test]
fn a_catalog_from_before_a_shard_was_added_is_refused() {
    let mut broker = Broker::start(1);
    broker.ok("topics create first");
    broker.kill();
    let catalog = broker.data_dir().join("catalog");
    let old = fs::read(&catalog).unwrap();
    broker.cores = 2;
    broker.launch();
    broker.ok("topics create second --partitions 2");
    broker.ok("subscriptions create second s");
    broker.kill();
    fs::write(&catalog, old).unwrap();
    broker.cores = 1;
    assert!(broker.offline("verify", b"").1.contains("never heard of"));
    assert!(broker.refusal().contains("never heard of"));
}
