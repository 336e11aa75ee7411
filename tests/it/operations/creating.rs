//! `--if-not-exists`.

use super::*;
use crate::harness::*;

#[test]
fn a_second_create_changes_nothing_and_succeeds_only_with_the_flag() {
    let broker = Broker::start(1);
    let commands = [
        ("clusters create east", "--service-url http://127.0.0.1:25001"),
        ("tenants create shop", "--admin-roles ops"),
        ("namespaces create shop/eu", "--retention-time 1h --deduplication"),
        ("topics create shop/eu/t", "--message-ttl 1h"),
        ("topics create shop/eu/wide --partitions 2", "--message-ttl 1h"),
        ("routers create shop/eu/r --type fanout", "--unroutable refuse"),
        ("subscriptions create shop/eu/t s", "--from 1h --delivery-limit 3"),
        ("users create web --no-password", "--namespace shop/eu"),
    ];
    for (words, _) in commands {
        assert!(broker.json(&format!("{words} --if-not-exists"))["created"].is_string(), "{words}");
    }
    let state = || {
        (
            broker.ok("export"),
            broker.json("subscriptions describe shop/eu/t s")["policy"].take(),
            broker.ok("users list"),
        )
    };
    let before = state();
    for (words, more) in commands {
        assert!(broker.refused(words).contains("exists"), "{words}");
        assert!(
            broker.json(&format!("{words} {more} --if-not-exists"))["exists"].is_string(),
            "{words}"
        );
    }
    assert_eq!(state(), before);

    let more = "topics create shop/eu/wide --partitions 4 --if-not-exists";
    assert_fails(broker.run(more, b""), 0, "has 2 partitions, and not 4");
    // A name that something else has taken, or a missing parent, is still an error.
    for words in [
        "topics create shop/eu/r",
        "routers create shop/eu/t --type fanout",
        "namespaces create no/eu",
    ] {
        broker.refused(&format!("{words} --if-not-exists"));
    }
}
