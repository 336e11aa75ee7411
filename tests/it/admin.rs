//! The admin commands, and the HTTP API under them.

use serde_json::json;

use crate::harness::*;

#[test]
fn the_hierarchy_is_created_listed_described_kept_and_deleted() {
    let mut broker = Broker::start(4);
    assert!(broker.refused("namespaces create shop/eu").contains("geminga tenants create"));
    assert!(broker.refused("produce shop/eu/orders").contains("does not exist"));
    let creates = [
        "tenants create shop",
        "namespaces create shop/eu",
        "topics create shop/eu/orders --partitions 3",
        "subscriptions create shop/eu/orders s",
    ];
    for words in creates {
        broker.ok(words);
        assert!(broker.refused(words).contains("exists already"), "{words}");
    }
    broker.pipe("produce shop/eu/orders", &lines(0..9, 1));
    broker.pipe("produce non-persistent://shop/eu/ticks", b"x\n");
    broker.crash_and_restart();

    assert_eq!(broker.ok("tenants list"), "public\nshop\n");
    assert_eq!(broker.json("namespaces list"), json!(["public/default", "shop/eu"]));
    assert_eq!(
        broker.ok("topics list shop/eu"),
        "non-persistent://shop/eu/ticks\npersistent://shop/eu/orders\n"
    );
    assert_eq!(broker.json("tenants describe shop")["namespaces"], json!(["shop/eu"]));
    assert!(broker.ok("namespaces describe shop/eu").contains("orders"));
    assert!(broker.ok("topics describe shop/eu/orders").contains("9 messages"));
    assert!(broker.ok("subscriptions describe shop/eu/orders s").contains("backlog of 9 messages"));

    assert!(broker.refused("tenants delete shop").contains("still has namespaces"));
    assert!(broker.refused("namespaces delete shop/eu").contains("still has topics"));
    for words in [
        "subscriptions delete shop/eu/orders s",
        "topics delete shop/eu/orders",
        "topics delete non-persistent://shop/eu/ticks",
        "namespaces delete shop/eu",
        "tenants delete shop",
    ] {
        broker.ok(words);
        broker.refused(words);
    }
    broker.crash_and_restart();
    assert_eq!(broker.ok("tenants list"), "public\n");
}

#[test]
fn odd_names_stay_names() {
    let broker = Broker::start(1);
    for name in ["partitioned", "a%2Fb?c#d", "größe", "<b>&\"", "..."] {
        broker.ok(&format!("topics create {name}"));
        broker.ok(&format!("subscriptions create {name} {name}/x"));
        broker.pipe(&format!("produce {name}"), b"x\n");
        assert_eq!(
            broker.json(&format!("topics describe {name}"))["subscriptions"][format!("{name}/x")]["msgBacklog"],
            1
        );
        broker.ok(&format!("topics delete {name}"));
    }
}

#[tokio::test]
async fn a_subscription_in_use_is_deleted_only_by_force() {
    let broker = Broker::start(1);
    let consumer = broker.consumer("t", geminga::client::SubscriptionType::Shared).await;
    assert!(broker.refused("subscriptions delete t s").contains("has consumers"));
    broker.ok("subscriptions delete t s --force");
    assert!(consumer.receive(DEADLINE).await.unwrap_err().to_string().contains("has been deleted"));
    assert_eq!(broker.ok("subscriptions list t"), "");
}

#[test]
fn http_answers_with_pulsars_paths_and_statuses() {
    let broker = Broker::start_with(2, &["--cluster-name", "west"]);
    assert_eq!(broker.http("GET", "brokers/health", ""), (200, json!("ok")));
    assert_eq!(broker.http("GET", "clusters", ""), (200, json!(["west"])));
    let huge = " ".repeat(100_000);
    for (method, path, body, status) in [
        ("PUT", "tenants/a", r#"{"allowedClusters":["east"]}"#, 412),
        ("PUT", "tenants/a", r#"{"adminRoles":["r"],"allowedClusters":["west"]}"#, 204),
        ("PUT", "tenants/a", "", 409),
        ("PUT", "tenants/a%20b", "", 412),
        ("PUT", "tenants/b", "{", 400),
        ("PUT", "tenants/b", &huge, 413),
        ("PUT", "tenants/%ff", "", 400),
        ("PUT", "namespaces/a/n", r#"{"subscription_auth_mode":"Prefix"}"#, 412),
        ("PUT", "namespaces/a/n", r#"{"replication_clusters":["west"]}"#, 204),
        ("DELETE", "tenants/a", "", 409),
        ("PUT", "persistent/a/missing/t", "", 404),
        ("PUT", "persistent/a/n/t%0A", "", 412),
        ("PUT", "persistent/a/n/t/partitions", "0", 406),
        ("PUT", "persistent/a/n/t/partitions", "99999999999", 406),
        ("PUT", "persistent/a/n/t/partitions", r#""2""#, 204),
        ("POST", "persistent/a/n/t/partitions", "1", 422),
        ("POST", "persistent/a/n/t/partitions", r#"{"partitions":3}"#, 204),
        ("PUT", "persistent/a/n/t-partition-1", "", 409),
        ("PUT", "persistent/a/n/t/subscription/s", r#"{"ledgerId":-1,"entryId":-1}"#, 204),
        ("POST", "persistent/a/n/t/subscription/s/resetcursor/0", "", 204),
        ("POST", "persistent/a/n/t/subscription/other/resetcursor/0", "", 404),
        ("DELETE", "persistent/a/n/t", "", 409),
        ("PATCH", "tenants", "", 405),
        ("GET", "nothing/here", "", 404),
    ] {
        let (got, answer) = broker.http(method, path, body);
        assert!(
            got == status && answer["reason"].is_string() == (status >= 400),
            "{method} {path}: {got} {answer}"
        );
    }
    assert_eq!(broker.http("GET", "persistent/a/n/t/partitions", "").1, json!({ "partitions": 3 }));
    assert_eq!(
        broker.http("GET", "persistent/a/n/partitioned", "").1,
        json!(["persistent://a/n/t"])
    );
    assert_eq!(broker.http("GET", "persistent/a/n", "").1[2], "persistent://a/n/t-partition-2");
    assert_eq!(
        broker.http("GET", "persistent/a/n/t-partition-2/subscriptions", "").1,
        json!(["s"])
    );
}
