//! The inputs of `produce`: JSON, keyed lines, arguments and files.

use std::fs;
use std::time::{Duration, SystemTime};

use geminga::client::Outgoing;
use serde_json::json;

use super::*;
use crate::harness::*;

/// Each message of a topic, with only these fields, in the order of partitions and offsets.
fn stored(broker: &Broker, topic: &str, fields: &[&str]) -> Vec<Value> {
    let mut all = json_lines(&broker.ok(&format!("consume {topic} --until end --json")));
    all.sort_by_key(|one| (one["partition"].as_u64(), one["offset"].as_u64()));
    all.iter().map(|one| fields.iter().map(|field| one[field].clone()).collect()).collect()
}

#[tokio::test]
async fn an_exported_topic_is_imported_whole() {
    let broker = Broker::start_with(2, &["--max-message-size", "64K"]);
    for topic in ["from", "to", "peeked"] {
        broker.ok(&format!("topics create {topic} --partitions 3"));
    }
    let (producer, all_bytes) = (broker.producer("from").await, Vec::from_iter(0..=255u8));
    // Each of these bytes takes six in JSON.
    let largest = vec![1; 64 << 10];
    for message in [
        Outgoing::new("two\nlines").key("k").property("größe", "a\"b").property("empty", ""),
        Outgoing::new(&all_bytes).key(&[0xff, 0]).partition(2),
        Outgoing::null().key("deleted"),
        Outgoing::new("").key("").event_time(SystemTime::UNIX_EPOCH + Duration::from_millis(1234)),
        Outgoing::new(&largest),
    ] {
        producer.send(message).await.unwrap();
    }
    let fields = [
        "partition",
        "key",
        "key_base64",
        "payload",
        "payload_base64",
        "properties",
        "event_time_ms",
    ];
    let original = stored(&broker, "from", &fields);
    assert_eq!(original.len(), 5);
    for (export, topic) in
        [("consume from --until end --json", "to"), ("topics peek from --json", "peeked")]
    {
        broker.pipe(
            &format!("produce {topic} --json-input --keep-partition"),
            &broker.pipe(export, b""),
        );
        assert!(stored(&broker, topic, &fields) == original, "{export}");
    }
    // Without --keep-partition, the messages also fit a topic with fewer partitions.
    broker.pipe("produce one --json-input", &broker.pipe("consume from --until end --json", b""));
    assert_eq!(broker.stat("one", "msgRetained"), 5);
}

#[test]
fn json_input_takes_what_people_write_and_names_a_bad_line() {
    let broker = Broker::start(1);
    let input = "\u{feff}{\"payload\": {\"b\": 1.10, \"a\": 2}, \"key\": 7, \"properties\": {\"n\": 1, \"x\": \"old\"}}\r\n\n{\"payload\": \"p\"}";
    broker.pipe("produce t --json-input --key default --property x=new", input.as_bytes());
    assert_eq!(
        stored(&broker, "t", &["key", "payload", "properties"]),
        [
            json!(["7", "{\"b\": 1.10, \"a\": 2}", {"n": "1", "x": "new"}]),
            json!(["default", "p", {"x": "new"}])
        ]
    );
    let bad = [
        ("plain text", "not a whole JSON object"),
        ("{", "jq -c"),
        (r#"{"id": 1}"#, "leave out --json-input"),
        (r#"{"payload": "x", "kye": "k"}"#, "unknown field \"kye\""),
        (r#"{"payload_base64": "!"}"#, "not base64"),
        (r#"{"payload": "x", "payload_base64": "eA=="}"#, "both"),
        (r#"{"payload": "x", "properties": ["a"]}"#, "must be an object"),
        (r#"{"payload": "x", "event_time_ms": -1}"#, "whole number"),
        (r#"{"payload": "x", "partition": 1}"#, "no partition 1"),
    ];
    for (line, cause) in bad {
        let input = format!("{{\"payload\": \"good\"}}\n\n{line}\n{{\"payload\": \"never\"}}\n");
        let output = broker.run("produce u --json-input --keep-partition", input.as_bytes());
        assert_fails(output.clone(), 1, "line 3: ");
        assert_fails(output, 1, cause);
    }
    assert_eq!(broker.read_all("u"), b"good\n".repeat(bad.len()));
}

#[test]
fn each_line_can_have_its_own_key() {
    let broker = Broker::start_with(1, &["--max-message-size", "1K"]);
    broker.pipe("produce t --key-separator \\t --empty-as-null", b"a\t1\t2\r\n\tno key\nb\t\n");
    broker.ok("produce t -K => c=>3");
    assert_eq!(
        stored(&broker, "t", &["key", "payload"]),
        [json!(["a", "1\t2"]), json!([null, "no key"]), json!(["b", null]), json!(["c", "3"])]
    );
    assert_fails(broker.run("produce u -K :", b"a:1\nb\n"), 1, "line 2: it has no key");
    assert_fails(broker.run("produce u -K :", &[b"a:", &[b'x'; 1024][..]].concat()), 1, "1 KiB");
    assert_eq!(broker.read_all("u"), b"1\n");
}

#[test]
fn arguments_and_whole_files_are_messages() {
    let broker = Broker::start_with(1, &["--max-message-size", "1K"]);
    let path = |name: &str| broker.scratch.path().join(name).display().to_string();
    fs::write(path("small"), b"\xef\xbb\xbfone\r\ntwo\n").unwrap();
    fs::write(path("large"), [0; 1025]).unwrap();
    ok_with(&broker, "produce t", &["two words", "-5", ""]);
    broker.pipe(&format!("produce t --file {} --file -", path("small")), b"a\nb\n");
    assert_eq!(
        stored(&broker, "t", &["payload"]),
        ["two words", "-5", "", "\u{feff}one\r\ntwo\n", "a\nb\n"].map(|payload| json!([payload]))
    );

    let both = format!("produce u --file {} --file {}", path("small"), path("large"));
    assert_fails(broker.run(&both, b""), 1, "limit of 1 KiB; every file before it is stored");
    for name in ["missing", ""] {
        assert_fails(
            broker.run(&format!("produce never --file {}", path(name)), b""),
            2,
            "cannot read",
        );
    }
    assert!(!broker.ok("topics list").contains("never"));
    assert_fails(broker.run(&format!("produce u {}", path("small")), b""), 0, "use --file");
}

#[test]
fn a_partition_is_chosen_whatever_the_key() {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 3");
    broker.pipe("produce t --partition 2 -K :", b"a:1\nb:2\nc:3\nd:4\n");
    assert_eq!(stored(&broker, "t", &["partition"]), vec![json!([2]); 4]);
    assert_fails(broker.run("produce t x --partition 3", b""), 1, "choose 0 to 2");
}
