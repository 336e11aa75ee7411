//! Subscriptions and topics that expire because nobody uses them.

use geminga::client::SubscriptionType::Shared;
use serde_json::json;

use crate::harness::*;

fn expire_topics(broker: &Broker, mode: &str) {
    let policy = json!({ "deleteWhileInactive": true, "maxInactiveDurationSeconds": 1, "inactiveTopicDeleteMode": mode });
    assert_eq!(
        broker
            .http("POST", "namespaces/public/default/inactiveTopicPolicies", &policy.to_string())
            .0,
        204
    );
}

fn topics(broker: &Broker) -> Vec<String> {
    let names = broker.http("GET", "namespaces/public/default/topics", "").1;
    let local =
        |name: &serde_json::Value| name.as_str().unwrap().rsplit('/').next().unwrap().to_owned();
    names.as_array().unwrap().iter().map(local).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_expires_only_where_its_policy_says_and_only_without_consumers() {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 2");
    for words in ["t idle", "t busy", "exempt idle"] {
        broker.ok(&format!("subscriptions create {words}"));
    }
    let consumer = broker.consumer("t", Shared).await;
    let subscriptions = |topic| {
        broker.http("GET", &format!("persistent/public/default/{topic}/subscriptions"), "").1
    };
    let exempt =
        "persistent/public/default/exempt/subscriptionExpirationTime?subscriptionExpirationTime=0";
    assert_eq!(broker.http("POST", exempt, "").0, 204);
    assert_eq!(
        broker.http("POST", "namespaces/public/default/subscriptionExpirationTime", "0.02").0,
        204
    );
    wait_until("the unused subscriptions to expire", || subscriptions("t") == json!(["s"]));
    consumer.close().await.unwrap();
    wait_until("the last subscription to expire", || subscriptions("t") == json!([]));
    assert_eq!(subscriptions("exempt"), json!(["idle"]));
    assert!(broker.ok("export").contains(r#"subscription-expiry = "1200ms""#));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_expires_only_without_messages_and_clients() {
    let broker = Broker::start(2);
    broker.ok("topics create empty --partitions 3");
    broker.ok("subscriptions create subscribed s");
    broker.pipe("produce full", b"kept\n");
    let producer = broker.producer("open").await;
    expire_topics(&broker, "delete_when_no_subscriptions");
    wait_until("the empty topic to expire", || topics(&broker) == ["full", "open", "subscribed"]);
    expire_topics(&broker, "delete_when_subscriptions_caught_up");
    wait_until("the subscribed topic to expire", || topics(&broker) == ["full", "open"]);
    send_numbers(&producer, 0..1).await;
    assert_eq!(broker.read_all("full"), b"kept\n");

    let (file, exported) = (broker.scratch.path().join("setup.toml"), broker.ok("export"));
    assert!(exported.contains(r#"topic-expiry = "1s despite subscriptions""#), "{exported}");
    std::fs::write(&file, &exported).unwrap();
    assert_eq!(broker.json(&format!("apply {}", file.display()))["changes"], json!([]));
}
