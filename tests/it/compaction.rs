//! Compaction, through the native client. `tests/pulsar` has the stock clients' view of it.

use std::collections::BTreeMap;

use geminga::client::{ConsumerOptions, Outgoing, Position, ReaderOptions, SubscriptionType};

use crate::harness::*;

async fn put(broker: &Broker, pairs: &[(&str, &str)]) {
    let producer = broker.producer("t").await;
    for (key, value) in pairs {
        let message = Outgoing::new(value);
        producer.enqueue(if key.is_empty() { message } else { message.key(key) }).await.unwrap();
    }
    producer.flush().await.unwrap();
}

fn compacted(broker: &Broker, count: usize) -> Vec<(u64, String)> {
    let printed =
        broker.ok(&format!("consume t --compacted --from earliest --json --count {count}"));
    let messages =
        printed.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    messages
        .map(|one| (one["offset"].as_u64().unwrap(), one["payload"].as_str().unwrap().into()))
        .collect()
}

#[tokio::test]
async fn the_latest_of_each_key_stays_at_its_offset_whatever_the_retention() {
    let mut broker = Broker::start_with(1, &["--retention-grace", "0"]);
    put(&broker, &[("a", "1"), ("b", "2"), ("", "no key"), ("a", "3"), ("c", "4"), ("b", "")])
        .await;
    broker.ok("topics compact t");
    put(&broker, &[("d", "5"), ("d", "6")]).await;
    let pairs = |pairs: &[(u64, &str)]| {
        pairs.iter().map(|(offset, text)| (*offset, text.to_string())).collect::<Vec<_>>()
    };
    assert_eq!(compacted(&broker, 4), pairs(&[(3, "3"), (4, "4"), (6, "5"), (7, "6")]));
    assert_eq!(broker.read_all("t"), b"1\n2\nno key\n3\n4\n\n5\n6\n");

    broker.ok("topics update t --retention-time 0");
    wait_until("retention", || broker.stat("t", "startOffset") == 8);
    broker.crash_and_restart();
    assert_eq!(compacted(&broker, 3), pairs(&[(3, "3"), (4, "4"), (7, "6")]));
    assert_eq!(broker.ok("consume t -s s --compacted --from earliest --count 3"), "3\n4\n6\n");
    assert_eq!(broker.backlog("t"), 0);

    let shared =
        ConsumerOptions::default().subscription_type(SubscriptionType::Shared).compacted(true);
    let refusal = broker.client().await.consumer("t", "other", shared).await.unwrap_err();
    assert!(refusal.to_string().contains("exclusive or failover"), "{refusal}");
}

#[tokio::test]
async fn a_reader_that_is_under_way_still_sees_the_tombstones_that_a_compaction_drops() {
    let broker = Broker::start(1);
    put(&broker, &[("a", "1"), ("b", "2")]).await;
    broker.ok("topics compact t");
    let options =
        ReaderOptions::default().start(Position::Earliest).compacted(true).prefetch_messages(1);
    let reader = broker.client().await.reader("t", options).await.unwrap();
    assert_eq!(reader.receive(DEADLINE).await.unwrap().unwrap().offset(), 0);
    put(&broker, &[("a", ""), ("c", "3")]).await;
    broker.ok("topics compact t");
    for offset in 1..4 {
        assert_eq!(reader.receive(DEADLINE).await.unwrap().unwrap().offset(), offset);
    }
}

#[tokio::test]
async fn a_threshold_compacts_unasked_with_more_keys_than_fit_in_memory() {
    let broker = Broker::start_with(1, &["--memory", "16M", "--compaction-threshold", "1"]);
    let (producer, mut latest, mut random) =
        (broker.producer("t").await, BTreeMap::new(), fastrand::Rng::with_seed(1));
    for offset in 0..60_000u64 {
        let key = random.u32(..40_000).to_string();
        producer.enqueue(Outgoing::new(&offset.to_string()).key(&key)).await.unwrap();
        latest.insert(key, offset);
    }
    producer.flush().await.unwrap();
    wait_until("a compaction", || broker.stat("t", "compactedBelowOffset") == 60_000);
    let mut expected: Vec<_> =
        latest.into_values().map(|offset| (offset, offset.to_string())).collect();
    expected.sort();
    assert_eq!(broker.stat("t", "msgCompacted"), expected.len() as u64);
    assert!(compacted(&broker, expected.len()) == expected);
}
