//! `subscriptions skip` and `topics truncate`.

use std::time::Duration;

use super::*;
use crate::harness::*;

fn start() -> Broker {
    let broker = Broker::start(2);
    broker.ok("topics create wide --partitions 2");
    for topic in ["t", "wide"] {
        broker.ok(&format!("subscriptions create {topic} s"));
        broker.pipe(&format!("produce {topic}"), &lines(0..10, 1));
    }
    broker
}

#[test]
fn skip_acks_what_it_says() {
    let broker = start();
    assert!(broker.ok("subscriptions skip t s --count 3 --dry-run").contains("acks 3 messages"));
    assert_eq!(broker.json("subscriptions skip t s --count 3")["skipped"], 3);
    assert_eq!(broker.ok("consume t -s s --count 1"), "3\n");
    assert_eq!(broker.json("subscriptions skip t s --older-than 1h")["skipped"], 0);
    std::thread::sleep(Duration::from_millis(5));
    assert_eq!(broker.json("subscriptions skip t s --older-than 1ms")["skipped"], 6);
    broker.ok("produce t last");
    assert_eq!(
        (broker.json("subscriptions skip t s -n 1k")["skipped"].as_u64(), broker.backlog("t")),
        (Some(1), 0)
    );

    assert_fails(broker.run("subscriptions skip wide s --count 1", b""), 2, "--partition");
    assert_fails(
        broker.run("subscriptions skip wide s --all --partition 2", b""),
        1,
        "no partition 2",
    );
    assert_fails(broker.run("subscriptions skip wide typo --all", b""), 1, "typo");
    assert_fails(broker.run("subscriptions skip wide s", b""), 2, "--older-than");
    broker.ok("subscriptions skip wide s --count 2 --partition 1");
    assert_eq!((broker.backlog("wide-partition-0"), broker.backlog("wide-partition-1")), (5, 3));
    assert_eq!(
        (
            broker.json("subscriptions skip wide s --all")["skipped"].as_u64(),
            broker.backlog("wide")
        ),
        (Some(8), 0)
    );
    assert_eq!(broker.stat("wide", "msgRetained"), 10);
}

#[test]
fn truncate_deletes_the_messages_and_keeps_the_topic() {
    let broker = start();
    for topic in ["t", "wide"] {
        let said = broker.ok(&format!("topics truncate {topic} --dry-run"));
        assert!(said.contains("deletes 10 messages") && said.contains("backlog of 10"), "{said}");
        assert_eq!(broker.backlog(topic), 10);
        broker.ok(&format!("topics truncate {topic}"));
        assert_eq!(broker.backlog(topic), 0);
        broker.ok(&format!("produce {topic} next"));
        assert_eq!(broker.ok(&format!("consume {topic} --until end")), "next\n");
    }
    assert_fails(broker.run("topics truncate typo", b""), 1, "does not exist");
}
