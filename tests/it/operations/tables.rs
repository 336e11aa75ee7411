//! The tables over many things: sizes of topics, lag, and connections.

use geminga::client::SubscriptionType;
use serde_json::json;

use super::*;
use crate::harness::kafka::{self, Kafka};
use crate::harness::pulsar::Pulsar;
use crate::harness::*;

#[test]
fn a_long_list_has_every_topics_size() {
    let broker = Broker::start(2);
    let file = String::from_iter((0..1001).map(|number| format!("[topics.a{number:04}]\n")));
    broker.pipe("apply -", file.as_bytes());
    broker.ok("routers create r --type fanout");
    broker.ok("topics create t --partitions 2");
    broker.ok("subscriptions create t s");
    broker.pipe("produce t", &lines(0..100, 1024));

    let last = wait_for("the figures", || {
        let all = broker.json("topics list --long");
        assert_eq!(all.as_array().unwrap().len(), 1002);
        Some(all[1001].clone()).filter(|last| last["backlog"] == 100)
    });
    assert!(last["storedBytes"].as_u64().unwrap() >= 100 << 10);
    let table = broker.ok("topics list --long");
    let row = cells(&table).pop().unwrap();
    assert_eq!(
        (row[0], row[1], &row[3..5]),
        ("persistent://public/default/t", "2", &["1", "100"][..])
    );
    assert!(row[2].ends_with(" KiB"), "{row:?}");
    assert_eq!(broker.json("topics list")[1001], "persistent://public/default/t");
}

#[test]
fn lag_ranks_subscriptions_and_groups_across_topics() {
    let broker = Broker::start(2);
    for words in [
        "namespaces create public/other",
        "subscriptions create a slow",
        "subscriptions create public/other/b mid",
    ] {
        broker.ok(words);
    }
    broker.pipe("produce a", &lines(0..9, 1));
    broker.pipe("produce public/other/b", &lines(0..5, 1));
    Kafka::connect(&broker).call(&kafka::commit("group", "a", 7));

    let rows = |flags: &str| {
        let table = broker.ok(format!("subscriptions lag {flags}").trim());
        Vec::from_iter(cells(&table).iter().skip(1).map(|row| row[..3].join(" ")))
    };
    wait_until("the ranking", || rows("") == ["a slow 9", "public/other/b mid 5", "a group 2"]);
    assert_eq!(rows("a --count 1"), ["a slow 9"]);
    assert_eq!(rows("--namespace public/other"), ["public/other/b mid 5"]);
    assert_eq!(rows("--tenant public --search GROUP --sort NAME"), ["a group 2"]);
    assert_eq!(broker.json("subscriptions lag")[1]["topic"], "persistent://public/other/b");
    for flags in ["typo", "--namespace public/typo", "--tenant typo"] {
        assert_fails(broker.run(&format!("subscriptions lag {flags}"), b""), 1, "does not exist");
    }
}

#[tokio::test]
async fn connections_of_every_protocol_are_listed() {
    let broker = Broker::start(1);
    let _native = broker.consumer("in", SubscriptionType::Shared).await;
    let mut pulsar = Pulsar::connect(&broker);
    pulsar.open_producer("out");
    let mut group = Kafka::connect(&broker);
    group.send("out", 0, &kafka::batch(0, 1, None, &kafka::records(1))).unwrap();

    let listed = |flags: &str| broker.json(&format!("connections list {flags}"));
    assert_eq!(
        listed("--protocol PULSAR")[0]["producing"],
        json!(["persistent://public/default/out"])
    );
    assert_eq!(listed("--protocol kafka").as_array().unwrap().len(), 1);
    assert_eq!(listed("--protocol amqp"), json!([]));
    assert_eq!(listed("--count 2").as_array().unwrap().len(), 2);
    let table = broker.ok("connections list --topic in");
    let [_, row] = &cells(&table)[..] else { panic!("{table}") };
    assert_eq!((row[0], row[8]), ("native", "in (s)"));
}
