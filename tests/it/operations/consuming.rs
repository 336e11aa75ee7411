//! What `consume` reads: partitions, several topics and an end. And how it prints by a template.

use std::time::{Duration, SystemTime};

use geminga::client::{ErrorCode, Outgoing, ReaderOptions};

use super::*;
use crate::harness::*;

fn sorted(text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines.join(" ")
}

/// A broker with the topic `t`, whose partition N holds `Na`, `Nb` and `Nc`.
fn start() -> Broker {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 3");
    for index in 0..3 {
        broker.ok(&format!("produce t --partition {index} {index}a {index}b {index}c"));
    }
    broker
}

#[tokio::test]
async fn a_reader_does_not_create_its_topic() {
    let broker = Broker::start(1);
    broker.ok("produce known x");
    for words in ["consume typo", "consume known typo --until end", "consume typo-partition-0"] {
        assert_fails(broker.run(words, b""), 1, "typo does not exist");
    }
    let options = ReaderOptions::default().create_topic(false);
    let refusal = broker.client().await.reader("typo", options).await.unwrap_err();
    assert_eq!(
        (refusal.code(), broker.ok("topics list").lines().count()),
        (ErrorCode::NotFound, 1)
    );
    broker.ok("consume new --subscription s --count 0");
    assert_eq!(broker.ok("subscriptions list new"), "s\n");
}

#[test]
fn only_the_chosen_partitions_are_read() {
    let broker = start();
    assert_eq!(broker.ok("consume t --partition 1 --until end"), "1a\n1b\n1c\n");
    assert_eq!(sorted(&broker.ok("consume t -p 0,2 --from 2 --count 2")), "0c 2c");
    assert_eq!(broker.ok("consume t -p 2 -s s --from earliest --count 2"), "2a\n2b\n");
    assert_eq!(broker.backlog("t-partition-2"), 1);
    assert_fails(broker.run("consume t --partition 3", b""), 1, "partitions 0 to 2");
    broker.ok("produce plain x");
    assert_eq!(broker.ok("consume plain --partition 0 --until end"), "x\n");
    assert_fails(broker.run("consume plain --partition 1", b""), 1, "only partition 0");
}

#[test]
fn reading_stops_before_the_end_position() {
    let broker = start();
    assert_eq!(sorted(&broker.ok("consume t --from 1 --until 2")), "0b 1b 2b");
    assert_eq!(broker.ok("consume t --until 99").lines().count(), 9);
    assert_eq!(broker.ok("consume t --until end --count 4").lines().count(), 4);
    for flags in ["--from latest --until end", "--until earliest", "--until 1h"] {
        assert_eq!(broker.ok(&format!("consume t {flags}")), "", "{flags}");
    }
    std::thread::sleep(Duration::from_millis(5));
    let between = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
    broker.ok("produce t --partition 0 later");
    assert_eq!(broker.ok(&format!("consume t -p 0 --until @{between}")), "0a\n0b\n0c\n");
    for flags in ["--from 2 --until 1", "--from 1m --until 1h"] {
        assert_fails(broker.run(&format!("consume t {flags}"), b""), 2, "swap them");
    }

    // A subscription acks nothing past the end, and ends at once if it has no backlog.
    assert_eq!(sorted(&broker.ok("consume t -s s --until 1")), "0a 1a 2a");
    assert_eq!(broker.backlog("t"), 7);
    assert_eq!(broker.ok("consume t -s s --until end").lines().count(), 7);
    let again = broker.run("consume t -s s --until end", b"");
    assert_eq!((again.stdout, again.stderr), (vec![], vec![]));
}

#[tokio::test]
async fn the_end_is_found_when_the_last_offsets_are_never_delivered() {
    let broker = Broker::start(1);
    broker.ok("produce t kept --property tag=wanted");
    broker.pipe("produce t", &lines(0..60_000, 1));
    let (client, producer) = (broker.client().await, broker.producer("t").await);
    let transaction = client.transaction(DEADLINE).await.unwrap();
    transaction.enqueue(&producer, Outgoing::new("aborted")).await.unwrap();
    producer.flush().await.unwrap();
    transaction.abort().await.unwrap();

    assert_eq!(broker.ok("consume t --from 59999 --until end"), "59998\n59999\n");
    assert_eq!(broker.ok("consume t --tags wanted --until end"), "kept\n");
    let output = broker.run("consume t -s s --tags wanted --until end", b"");
    assert_eq!(output.stdout, b"kept\n");
    assert_fails(output, 0, "the end counts as reached");
}

#[test]
fn a_compacted_read_ends_although_its_last_message_is_deleted() {
    let broker = Broker::start(1);
    broker.ok("produce t -K : --empty-as-null a:1 b:2 a:3 b:");
    broker.ok("topics compact t");
    assert_eq!(broker.ok("consume t --compacted --until end --format {key}={payload}"), "a=3\n");
}

#[test]
fn several_topics_are_read_and_acked_together() {
    let broker = start();
    broker.ok("produce u x y");
    let all =
        json_lines(&broker.ok("consume t u public/default/u t-partition-1 --until end --json"));
    let from = |topic: &str| {
        all.iter()
            .filter(|one| one["topic"] == format!("persistent://public/default/{topic}"))
            .count()
    };
    assert_eq!((from("t"), from("u"), all.len()), (9, 2, 11));
    assert_eq!(broker.ok("consume t u -s s --from earliest --count 10").lines().count(), 10);
    assert_eq!(broker.backlog("t") + broker.backlog("u"), 1);
}

#[tokio::test]
async fn a_template_prints_the_fields_that_it_names() {
    let broker = Broker::start(1);
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(1500);
    let payload = r#"{"user": {"name": "Zoë", "tags": [1.50, 2]}}"#;
    let message = Outgoing::new(payload).key(&[0xab, 1]).property("trace.id", "7").event_time(time);
    broker.producer("t").await.send(message).await.unwrap();
    for (template, line) in [
        (r"{topic} {partition}:{offset}\t{size}\n", "persistent://public/default/t 0:0\t45"),
        ("{key_hex} {key_base64} {payload}", &format!("ab01 qwE= {payload}")),
        ("{property.trace.id}|{property.none}|{properties}", r#"7||{"trace.id":"7"}"#),
        ("{event_time} {event_time_ms}", "1970-01-01T00:00:01.500Z 1500"),
        (
            r#"{"n": {payload.user.tags.0}, "who": "{payload.user.name}{payload.no}"}"#,
            r#"{"n": 1.50, "who": "Zoë"}"#,
        ),
    ] {
        assert_eq!(
            ok_with(&broker, "consume t --until end --format", &[template]),
            format!("{line}\n")
        );
    }
    for (template, cause) in
        [("{kye}", "no field {kye}"), ("%k:%v", "in braces"), ("json", "--json")]
    {
        assert_fails(broker.run(&format!("consume t --format {template}"), b""), 2, cause);
    }
}
