//! Routers, on the built binary.

use geminga::client::{ErrorCode, Outgoing};

use crate::harness::*;

on_1_and_4_shards!(copies_are_stored_once_and_in_order_across_kills);

async fn copies_are_stored_once_and_in_order_across_kills(shards: usize) {
    let mut broker = Broker::start(shards);
    broker.ok("routers create r --type topic");
    for binding in ["all --key #", "all --key *.even", "even --key n.even.#"] {
        broker.ok(&format!("routers bind r {binding}"));
    }
    let producer = broker.producer("r").await;
    for number in 0..9000 {
        producer
            .enqueue(Outgoing::new(&format!("{number:500}")).key(["n.even", "n.odd"][number % 2]))
            .await
            .unwrap();
        if number % 2000 == 1999 {
            tokio::time::sleep(std::time::Duration::from_millis(number as u64 / 500)).await;
            broker.crash_and_restart();
        }
    }
    producer.flush().await.unwrap();
    broker.crash_and_restart();
    assert!(broker.read_all("all") == lines(0..9000, 500));
    assert!(
        broker.read_all("even")
            == (0..4500).flat_map(|half| lines(2 * half..2 * half + 1, 500)).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn bindings_and_the_fate_of_the_unroutable_change_under_an_open_producer() {
    let broker = Broker::start(2);
    broker.ok("routers create r --type direct");
    let producer = broker.producer("r").await;
    let send = async |text| producer.send(Outgoing::new(text).key("k")).await;
    send("dropped").await.unwrap();
    broker.ok("routers update r --unroutable refuse");
    let error = send("refused").await.unwrap_err();
    assert!(
        error.code() == ErrorCode::Unroutable && error.to_string().contains("key \"k\""),
        "{error}"
    );
    broker.ok("routers bind r t --key k");
    assert_eq!(broker.ok("routers test r --key k"), "persistent://public/default/t\n");
    send("bound").await.unwrap();
    broker.ok("routers unbind r t --key k");
    assert_eq!(broker.ok("routers test r --key k"), "unroutable: it would be refused\n");
    broker.ok("routers update r --alternate-topic rest");
    send("other").await.unwrap();
    assert_eq!(["t", "rest"].map(|topic| broker.read_all(topic)), [b"bound\n", b"other\n"]);
    let described = broker.json("routers describe r");
    assert_eq!(
        ["msgRouted", "msgUnroutable", "msgCopies"].map(|name| described[name].as_u64().unwrap()),
        [1, 3, 2]
    );
    assert!(broker.refused("routers delete r").contains("producers"));
}

#[tokio::test]
async fn a_copy_keeps_its_labels_its_delay_and_its_keys_partition() {
    let broker = Broker::start(2);
    broker.ok("topics create split --partitions 5");
    broker.ok("routers create r --type headers");
    broker.ok("routers bind r split --header a=1 --header b=2");
    broker.ok("routers bind r either --header a=1 --header b=2 --match any");
    for topic in ["r", "split"] {
        broker.pipe(
            &format!("produce {topic} --key k --property a=1 --property b=2 --delay 1h"),
            b"x\n",
        );
    }
    broker.pipe("produce r --property b=2", b"y\n");
    let copies: Vec<serde_json::Value> = broker
        .ok("topics peek split --json")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        ["partition", "key", "properties"].iter().all(|field| copies[0][field] == copies[1][field])
    );
    assert_eq!(
        (broker.stat("split", "msgDelayed"), broker.read_all("either")),
        (2, b"x\ny\n".into())
    );
}

#[tokio::test]
async fn a_message_passes_once_through_a_loop_of_routers_and_a_hash_picks_one_topic_for_its_key() {
    let broker = Broker::start(2);
    broker.ok("routers create front --type fanout");
    broker.ok("routers create back --type fanout");
    broker.ok("routers create hash --type consistent-hash");
    for binding in
        ["front back", "back front", "back all", "back hash", "hash a --key 1", "hash b --key 1"]
    {
        broker.ok(&format!("routers bind {binding}"));
    }
    let producer = broker.producer("front").await;
    for key in (0..80).map(|number| (number % 40).to_string()) {
        producer.enqueue(Outgoing::new(&key).key(&key)).await.unwrap();
    }
    producer.flush().await.unwrap();
    let texts = ["all", "a", "b"].map(|topic| String::from_utf8(broker.read_all(topic)).unwrap());
    let [all, a, b] = texts.each_ref().map(|text| Vec::from_iter(text.lines()));
    assert_eq!((all.len(), a.len() + b.len()), (80, 80));
    assert!(!a.is_empty() && !b.is_empty() && a.iter().all(|key| !b.contains(key)));
}

#[test]
fn a_router_is_no_topic_to_read() {
    let mut broker = Broker::start(1);
    broker.ok("routers create r --type fanout");
    broker.ok("routers create q --type topic");
    broker.ok("routers bind r t");
    for (words, says) in [
        ("consume r", "is a router"),
        ("subscriptions create r s", "is a router"),
        ("topics peek r", "is a router"),
        ("subscriptions create t s --dead-letter-topic r", "is a router"),
        ("routers create t --type fanout", "exists already"),
        ("routers bind r u --key k", "takes no key"),
        ("routers bind q u --key a.b*", "whole words"),
        ("routers unbind r u", "no such binding"),
        ("routers describe t", "does not exist"),
    ] {
        assert!(broker.refused(words).contains(says), "{words}");
    }
    assert_eq!(broker.ok("topics list"), "persistent://public/default/t\n");
    broker.ok("routers delete r");
    broker.crash_and_restart();
    broker.ok("routers create r --type fanout");
    assert!(broker.ok("routers describe r").contains("no bindings"));
}

#[test]
fn a_topic_that_a_router_copies_to_is_deleted_only_by_force() {
    let broker = Broker::start(1);
    assert!(broker.ok("routers create r --type fanout").contains("dropped and counted"));
    broker.ok("routers create other --type direct --alternate-topic rest");
    broker.ok("topics create split --partitions 2");
    broker.ok("routers bind r split-partition-1");
    for (topic, router) in [("rest", "default/other"), ("split", "default/r")] {
        assert!(broker.refused(&format!("topics delete {topic}")).contains(router));
        broker.ok(&format!("topics delete {topic} --force"));
    }
    broker.pipe("produce r", b"lost\n");
    assert_eq!(broker.json("routers describe r")["msgUnroutable"], 1);
}
