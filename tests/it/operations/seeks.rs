//! A position past the end is refused, and a seek says what it has done.

use crate::harness::*;

#[test]
fn a_position_past_the_end_is_refused_and_acks_nothing() {
    let broker = Broker::start(2);
    broker.ok("topics create wide --partitions 2");
    for topic in ["t", "wide"] {
        broker.ok(&format!("subscriptions create {topic} s"));
        broker.pipe(&format!("produce {topic} --key k"), &lines(0..5, 1));
    }
    for words in [
        "subscriptions seek t s --to 1798600000000",
        "subscriptions seek t s --to 6",
        "subscriptions seek t s --to 18446744073709551615",
        "subscriptions seek t s --to 2999-01-01",
        "subscriptions seek wide s --to 3",
        "subscriptions create t new --from 6",
        "consume t --subscription new --from 6",
        "consume wide --from 6",
        "topics peek t --from 6",
    ] {
        assert!(broker.refused(words).contains("past the end"), "{words}");
    }
    broker.ok("topics create later");
    let [ledger, later] = ["t", "later"].map(|topic| {
        broker.http("GET", &format!("persistent/public/default/{topic}/lastMessageId"), "").1["ledgerId"].take()
    });
    for (call, body) in [
        ("resetcursor", r#"{"entryId": 6}"#.into()),
        ("resetcursor", format!(r#"{{"ledgerId": {ledger}, "entryId": 1798600000000}}"#)),
        ("resetcursor", format!(r#"{{"ledgerId": {later}, "entryId": 0}}"#)),
        ("resetcursor/99999999999999?byAppendTime=true", String::new()),
        ("resetcursor/1798600000000000", String::new()),
        ("expireMessages", r#"{"entryId": 5}"#.into()),
    ] {
        let path = format!("persistent/public/default/t/subscription/s/{call}");
        assert_eq!(broker.http("POST", &path, &body).0, 412, "{call} {body}");
    }
    let path = "persistent/public/default/t/subscription/s/resetcursor";
    assert_eq!(broker.http("POST", path, "").0, 400);
    assert_eq!(broker.run("consume t -s new --from 2999-01-01", b"").status.code(), Some(2));
    assert_eq!((broker.backlog("t"), broker.backlog("wide")), (5, 5));
    assert_eq!(broker.ok("subscriptions list t"), "s\n");

    for (to, said) in [("5", "0 to offset 5"), ("2", "5 to offset 2"), ("1h", "2 to offset 0")] {
        let text = broker.ok(&format!("subscriptions seek t s --to {to}"));
        assert!(text.contains(&format!("from offset {said}")), "{text}");
    }
    let moves = broker.json("subscriptions seek wide s --to latest");
    let ends =
        moves["partitions"].as_array().unwrap().iter().map(|one| one["to"].as_u64().unwrap());
    assert_eq!((ends.sum::<u64>(), broker.backlog("wide")), (5, 0));
}
