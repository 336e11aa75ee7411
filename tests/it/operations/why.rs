use geminga::client::{Consumer, ConsumerOptions, Outgoing, Position, SubscriptionType};

use crate::harness::*;

async fn expect(broker: &Broker, topic: &str, cause: &str, words: &str) {
    let (mut last, began) = (serde_json::Value::Null, std::time::Instant::now());
    while last["cause"] != cause || !last["sentence"].as_str().unwrap().contains(words) {
        assert!(began.elapsed() < DEADLINE, "not {cause} with {words}: {last}");
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        last = broker.json(&format!("subscriptions why {topic} s"));
    }
}

async fn join(
    broker: &Broker,
    topic: &str,
    name: &str,
    kind: SubscriptionType,
    prefetch: u32,
) -> Consumer {
    let options = ConsumerOptions::default()
        .subscription_type(kind)
        .start(Position::Earliest)
        .name(name)
        .prefetch_messages(prefetch);
    broker.client().await.consumer(topic, "s", options).await.unwrap()
}

fn fill(broker: &Broker, topic: &str, topic_flags: &str, count: u64) {
    broker.ok(format!("topics create {topic} {topic_flags}").trim());
    broker.ok(&format!("subscriptions create {topic} s"));
    broker.pipe(&format!("produce {topic}"), &lines(0..count, 1));
}

#[tokio::test]
async fn each_cause_is_named() {
    let broker = Broker::start(2);
    fill(&broker, "idle", "--partitions 2", 0);
    expect(&broker, "idle", "caught-up", "no backlog").await;
    broker.pipe("produce idle --key k", &lines(0..3, 1));
    expect(
        &broker,
        "idle",
        "no-consumer",
        "a backlog of 3 messages, and it has no consumer; start one (on partition",
    )
    .await;
    assert!(broker.refused("subscriptions why idle other").contains("other"));

    fill(&broker, "full", "", 50);
    let _full = join(&broker, "full", "sleepy", SubscriptionType::Shared, 2).await;
    expect(&broker, "full", "no-permits", "\"sleepy\"").await;

    fill(&broker, "held", "--consumer-unacked 4", 50);
    let _held = join(&broker, "held", "hoarder", SubscriptionType::Shared, 100).await;
    expect(&broker, "held", "unacked-limit", "consumer-unacked limit of 4").await;

    fill(&broker, "slow", "--dispatch-rate 1", 5000);
    let _slow = join(&broker, "slow", "eager", SubscriptionType::Shared, 10_000).await;
    broker.pipe("produce slow", &lines(0..5000, 1));
    expect(
        &broker,
        "slow",
        "rate-limit",
        "dispatch-rate limit of 1 message a second (set on the topic)",
    )
    .await;

    fill(&broker, "later", "", 0);
    broker.pipe("produce later --delay 1h", b"x\n");
    let _later = join(&broker, "later", "early", SubscriptionType::Shared, 100).await;
    expect(&broker, "later", "delay", "1 delayed message").await;

    broker.ok("subscriptions create picky s --filter a=1");
    broker.pipe("produce picky", &lines(0..9, 1));
    let _picky = join(&broker, "picky", "picky", SubscriptionType::Shared, 100).await;
    expect(&broker, "picky", "filter", "passed over 9 messages").await;
}

#[tokio::test]
async fn a_key_is_held_by_a_named_consumer() {
    let broker = Broker::start(1);
    let (producer, first) = (
        broker.producer("t").await,
        join(&broker, "t", "first", SubscriptionType::KeyShared, 1000).await,
    );
    let send_each_key = async || {
        for key in 0..64 {
            producer.send(Outgoing::new("x").key(&key.to_string())).await.unwrap();
        }
    };
    send_each_key().await;
    receive(&first, 64).await;
    expect(&broker, "t", "unacked", "\"first\" holds 64").await;
    let _second = join(&broker, "t", "second", SubscriptionType::KeyShared, 1000).await;
    send_each_key().await;
    expect(&broker, "t", "key-held", "a key is held by consumer \"first\"").await;
}
