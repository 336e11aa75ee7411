//! Counts and rates. A rate is checked only from above, which no busy machine can make fail.

use std::time::{Duration, Instant};

use geminga::client::{ConsumerOptions, ErrorCode, Outgoing, Position, SubscriptionType};
use serde_json::json;

use super::*;
use crate::harness::pulsar::{self, Body, Code, Pulsar};
use crate::harness::{eventually, lines, receive, send_numbers, wait_until};

const LEVELS: [(&str, &str); 3] = [
    ("broker update", "broker"),
    ("tenants update a", "tenant"),
    ("namespaces update a/n", "namespace"),
];

fn used(broker: &Broker, what: &str) -> u64 {
    broker.json("tenants describe a")["used"][what].as_u64().unwrap()
}

#[test]
fn a_count_is_a_total_over_topics_and_cores_and_its_refusal_says_whose_it_is() {
    let broker = Broker::start(4);
    add_tenant(&broker, "", "");
    let open = |noun: &str, topic: usize| {
        let (mut client, topic) = (Pulsar::connect(&broker), format!("a/n/t{topic}"));
        let producer = pulsar::wire::OpenProducer {
            topic: Some(topic.clone()),
            producer: Some(1),
            request: Some(1),
            ..Default::default()
        };
        let reader =
            pulsar::wire::Subscribe { durable: Some(false), ..pulsar::subscription(&topic, 0) };
        match client.call(if noun == "producers" {
            Body::OpenProducer(producer)
        } else {
            Body::Subscribe(reader)
        }) {
            Body::Error(error) => Err(error.message),
            _ => Ok(client),
        }
    };
    for (command, level) in LEVELS {
        for noun in ["producers", "consumers", "subscriptions", "connections"] {
            broker.ok(&format!("{command} --max-{noun} 3"));
            let mut clients: Vec<_> = (0..3).map(|topic| open(noun, topic).unwrap()).collect();
            assert_says(
                &open(noun, 3).err().unwrap(),
                &[&format!("limit of 3 {noun} (set on the {level})"), &format!("--max-{noun}")],
            );
            clients.pop();
            wait_until("the place to be free", || used(&broker, noun) == 2);
            clients.push(open(noun, 3).unwrap());
            broker.ok(&format!("{command} --max-{noun} unlimited"));
            clients.push(open(noun, 2).unwrap());
            drop(clients);
            wait_until("all to have gone", || {
                ["producers", "consumers", "subscriptions", "connections"]
                    .map(|noun| used(&broker, noun))
                    == [0; 4]
            });
        }
    }
}

#[test]
fn topics_and_subscriptions_are_counted_again_after_a_restart() {
    let mut broker = Broker::start(2);
    add_tenant(&broker, "--max-topics 4 --max-subscriptions 4", "");
    broker.ok("namespaces create a/m");
    broker.ok("topics create a/n/t --partitions 3");
    broker.ok("subscriptions create a/n/t s");
    assert_says(
        &broker.refused("topics update a/n/t --partitions 5"),
        &["limit of 4 topics (set on the tenant)"],
    );
    broker.ok("subscriptions create a/m/t s");
    broker.crash_and_restart();
    assert_says(&broker.refused("produce a/m/u"), &["limit of 4 topics"]);
    assert_says(
        &broker.refused("consume a/m/t --subscription other"),
        &["limit of 4 subscriptions"],
    );
    broker.pipe("produce elsewhere", b"x\n");
    broker.ok("topics delete a/n/t");
    wait_until("their going", || used(&broker, "subscriptions") == 1);
    broker.ok("subscriptions create a/m/u other");
}

#[tokio::test]
async fn a_topics_count_and_pulsars_policies_hold_for_each_partition() {
    let broker = Broker::start(2);
    add_tenant(&broker, "", "");
    broker.ok("topics create a/n/t --partitions 3");
    broker.ok("topics create a/n/u --partitions 3 --max-producers 2");
    assert_eq!(broker.http("POST", "namespaces/a/n/maxProducersPerTopic", "1").0, 204);
    assert_eq!(broker.http("GET", "persistent/a/n/t/maxProducers?applied=true", "").1, 1);
    assert_eq!(broker.http("GET", "persistent/a/n/u/maxProducers", "").1, 2);
    let _open = [
        broker.producer("a/n/t").await,
        broker.producer("a/n/u").await,
        broker.producer("a/n/u").await,
    ];
    eventually("every partition", || used(&broker, "producers") == 9).await;
    assert_says(&broker.refused("produce a/n/t"), &["limit of 1 producer (set on the namespace)"]);
    assert_says(&broker.refused("produce a/n/u"), &["limit of 2 producers (set on the topic)"]);
    let open = pulsar::wire::OpenProducer {
        topic: Some("a/n/t-partition-0".into()),
        producer: Some(1),
        request: Some(1),
        ..Default::default()
    };
    assert!(
        matches!(Pulsar::connect(&broker).call(Body::OpenProducer(open)), Body::Error(error) if error.code() == Code::ProducerBusy)
    );
    assert_eq!(broker.http("POST", "persistent/a/n/t/maxProducers", "0").0, 204);
    broker.pipe("produce a/n/t", b"x\n");
}

#[test]
fn no_level_lets_more_through_than_its_rate() {
    let broker = Broker::start(4);
    add_tenant(&broker, "", "");
    broker.ok("topics create a/n/t --partitions 8");
    let levels = LEVELS.map(|(command, _)| command).into_iter().chain(["topics update a/n/t"]);
    for (command, flags) in
        levels.zip([["rate 4000", "rate"], ["byte-rate 400K", "byte-rate"]].into_iter().cycle())
    {
        broker.ok(&format!("{command} --publish-{0} --dispatch-{0}", flags[0]));
        for work in ["produce a/n/t", "consume a/n/t --from earliest --count 4000"] {
            let began = Instant::now();
            broker.pipe(work, &lines(0..4000, 100));
            assert!(
                began.elapsed() > Duration::from_millis(800),
                "{command}: {work}: {:?}",
                began.elapsed()
            );
        }
        broker.ok(&format!("{command} --publish-{0} unlimited --dispatch-{0} unlimited", flags[1]));
    }
    assert!(broker.counter("throttledBatches") > 0);
}

#[tokio::test]
async fn a_throttled_send_outlasts_its_timeout_holds_up_no_consumer_and_goes_when_the_limit_does() {
    let broker = Broker::start(1);
    add_tenant(&broker, "--publish-byte-rate 1", "");
    let timeout = Duration::from_secs(3);
    let client = Client::connect_with(&broker.url(), ClientOptions::default().timeout(timeout))
        .await
        .unwrap();
    let (slow, other) = (
        client.producer("a/n/t", Default::default()).await.unwrap(),
        client.producer("t", Default::default()).await.unwrap(),
    );
    let consumer = client.consumer("t", "s", ConsumerOptions::default()).await.unwrap();
    let pending = slow.enqueue(Outgoing::new(&[0; 100_000])).await.unwrap();
    send_numbers(&other, 0..10).await;
    receive(&consumer, 10).await;
    tokio::time::sleep(timeout + Duration::from_millis(500)).await;
    assert!(pending.outcome().is_none());
    broker.ok("tenants update a --publish-byte-rate unlimited");
    assert_eq!(pending.receipt().await.unwrap().offset, Some(0));
}

#[tokio::test]
async fn unacked_messages_stop_at_their_limit_and_go_on_with_acks_on_any_core() {
    let broker = Broker::start(4);
    add_tenant(&broker, "", "");
    broker.ok("topics create a/n/t --partitions 4");
    send_numbers(&broker.producer("a/n/t").await, 0..4000).await;
    for (name, most) in
        [("max-unacked", 200), ("subscription-unacked", 50), ("consumer-unacked", 50)]
    {
        broker.ok(&format!("namespaces update a/n --{name} {most}"));
        let options = ConsumerOptions::default()
            .subscription_type(SubscriptionType::Shared)
            .start(Position::Earliest);
        let consumer = broker.client().await.consumer("a/n/t", name, options).await.unwrap();
        let mut held = receive(&consumer, 200).await;
        while let Some(extra) = consumer.receive(Duration::from_millis(200)).await.unwrap() {
            held.push(extra);
        }
        assert!(held.len() <= 220, "{name}: {}", held.len());
        held.iter().for_each(|message| consumer.ack(message));
        for _ in held.len()..4000 {
            consumer.ack(&receive(&consumer, 1).await[0]);
        }
        consumer.close().await.unwrap();
        assert_eq!(used(&broker, "unacked"), 0);
        broker.ok(&format!("namespaces update a/n --{name} inherit"));
    }
}

#[tokio::test]
async fn stored_bytes_stop_at_their_limit_until_some_go() {
    let mut broker = Broker::start_with(2, &["--retention-grace", "0s"]);
    add_tenant(&broker, "--max-storage 4M", "");
    broker.ok("topics create a/n/t --partitions 4");
    assert_says(
        &String::from_utf8(broker.run("produce a/n/t", &lines(0..10_000, 1000)).stderr).unwrap(),
        &["limit of 4 MiB stored (set on the tenant)"],
    );
    broker.crash_and_restart();
    let stored = used(&broker, "storage");
    assert!((4 << 20..(4 << 20) * 11 / 10).contains(&stored), "{stored}");
    let refusal = broker.producer("a/n/u").await.send(Outgoing::new(b"x")).await.unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::QuotaExceeded);
    broker.pipe("produce elsewhere", b"x\n");
    broker.ok("topics update a/n/t --retention-time 0");
    wait_until("the space", || broker.run("produce a/n/u", b"x\n").status.success());
}

#[test]
fn describe_shows_every_total_and_the_narrowest_policy() {
    let broker = Broker::start(1);
    add_tenant(
        &broker,
        "--publish-rate 20k --backlog-quota 2G --weight 3",
        "--publish-rate 500/s --backlog-age 1h --backlog-action evict",
    );
    broker.ok("topics create a/n/t --backlog-quota unlimited");
    let limits = broker.json("topics describe a/n/t")["limits"].take();
    let rows: Vec<_> = limits
        .as_array()
        .unwrap()
        .iter()
        .map(|row| json!([row["name"], row["text"], row["level"]]))
        .collect();
    let expected = json!([
        ["publish-rate", "500 messages a second", "namespace"],
        ["publish-rate", "20000 messages a second", "tenant"],
        ["weight", "3", "tenant"],
        ["backlog-quota", "unlimited", "topic"],
        ["backlog-age", "1 hour, then evict", "namespace"],
    ]);
    assert_eq!(json!(rows), expected);
    for bad in [
        "topics update a/n/t --weight 2",
        "tenants update a --publish-rate 0",
        "tenants update a --backlog-action hold",
        "broker update",
    ] {
        assert_eq!(broker.run(bad, b"").status.code(), Some(2), "{bad}");
    }
    for bad in [
        r#"{"speed": 1}"#,
        r#"{"max-topics": -1}"#,
        r#"{"max-topics": {"amount": 1, "action": "hold"}}"#,
    ] {
        assert!(matches!(broker.http("POST", "tenants/a/limits", bad).0, 400 | 412), "{bad}");
    }
}
