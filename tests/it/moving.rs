//! What a team meets as it moves in from Pulsar.

use serde_json::json;

use crate::harness::pulsar::{self, Body, Code, Pulsar, wire};
use crate::harness::*;

#[test]
fn a_message_id_from_another_cluster_is_refused_wherever_it_is_given() {
    let broker = Broker::start(1);
    broker.pipe("produce t", b"one\n");
    broker.ok("subscriptions create t admin");
    let id = || Some(wire::MessageId { ledger: Some(17), entry: Some(3), ..Default::default() });
    let is_refusal = |answer: Body| matches!(answer, Body::Error(error) if error.code == Code::NotAllowed as i32 && error.message.contains("another cluster"));
    let mut client = Pulsar::connect(&broker);
    let reader =
        wire::Subscribe { durable: Some(false), start: id(), ..pulsar::subscription("t", 0) };
    assert!(is_refusal(client.call(Body::Subscribe(reader))));
    client.subscribe(pulsar::subscription("t", 0), 0);
    let seek = wire::Seek { consumer: Some(1), request: Some(9), id: id(), ..Default::default() };
    assert!(is_refusal(client.call(Body::Seek(seek))));
    for (method, path) in
        [("PUT", "new"), ("POST", "admin/resetcursor"), ("POST", "admin/expireMessages")]
    {
        let path = format!("persistent/public/default/t/subscription/{path}");
        let (status, answer) = broker.http(method, &path, r#"{"ledgerId": 17, "entryId": 3}"#);
        assert!(
            status == 405 && answer.to_string().contains("another cluster"),
            "{path}: {answer}"
        );
    }
}

#[test]
fn statistics_and_metrics_have_pulsars_rates_and_names() {
    let broker = Broker::start(2);
    broker.ok("topics create t --partitions 2");
    assert_eq!(broker.http("PUT", "persistent/public/default/t/subscription/a%22b", "").0, 204);
    broker.ok("subscriptions create t s");
    broker.pipe("produce t --key k", &lines(0..300, 100));
    broker.ok("consume t -s s --count 300");
    let stats = broker.http("GET", "persistent/public/default/t/partitioned-stats", "").1;
    for rate in
        [&stats["msgRateIn"], &stats["msgRateOut"], &stats["subscriptions"]["s"]["msgRateOut"]]
    {
        assert!((9.9..=20.0).contains(&rate.as_f64().unwrap()), "{stats}");
    }
    assert_eq!(
        (&stats["msgOutCounter"], &stats["oldestBacklogMessageSubscriptionName"]),
        (&json!(300), &json!("a\"b"))
    );

    let page = broker.http_with(&[], "GET", "/metrics?format=pulsar", "").1;
    let sum = |start: &str, label: &str| {
        let own = page
            .as_str()
            .unwrap()
            .lines()
            .filter(|line| line.starts_with(start) && line.contains(label));
        own.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
    };
    let topic = r#"cluster="standalone",namespace="public/default",topic="persistent://public/default/t-partition-"#;
    assert_eq!(sum("pulsar_in_messages_total{", topic), 300.0);
    assert_eq!(sum("pulsar_subscription_back_log{", r#"subscription="a\"b""#), 300.0);
    assert_eq!(sum("pulsar_out_messages_total{", r#"subscription="s""#), 300.0);
    assert_eq!(sum("pulsar_broker_topics_count{", ""), 2.0);
}

#[test]
fn a_tenant_is_deleted_by_force_with_all_that_it_has() {
    let broker = Broker::start(2);
    for words in [
        "tenants create a",
        "namespaces create a/n",
        "topics create a/n/t --partitions 2",
        "routers create a/n/r --type fanout",
        "routers bind a/n/r t",
    ] {
        broker.ok(words);
    }
    assert_eq!(broker.http("DELETE", "tenants/a", "").0, 409);
    assert_eq!(broker.http("DELETE", "tenants/a?force=true", "").0, 204);
    assert_eq!(broker.http("GET", "tenants", "").1, json!(["public"]));
}

#[test]
fn an_export_brings_subscriptions_and_schemas_to_another_broker() {
    let (old, new) = (Broker::start(2), Broker::start(1));
    old.ok("topics create t --partitions 2");
    old.ok("subscriptions create t work --delivery-limit 3 --dead-letter-topic dead --max-length 9 --overflow refuse");
    old.ok("subscriptions create t a.b --filter region='eu'");
    old.ok("subscriptions create t-partition-1 partial");
    let record = |fields: &str| format!(r#"{{"type":"record","name":"R","fields":[{fields}]}}"#);
    for fields in ["", r#"{"name":"n","type":"int","default":0}"#] {
        let schema =
            json!({ "type": "AVRO", "schema": record(fields), "properties": { "a b": "c" } });
        assert_eq!(old.http("POST", "schemas/public/default/t/schema", &schema.to_string()).0, 200);
    }
    let schema = json!({ "type": "STRING", "schema": "" }).to_string();
    assert_eq!(old.http("POST", "schemas/public/default/future/schema", &schema).0, 200);
    let (setup, file) = (old.ok("export"), new.scratch.path().join("setup.toml"));
    let apply = |text: &str| {
        std::fs::write(&file, text).unwrap();
        format!("apply {}", file.display())
    };
    assert!(!setup.contains("partial") && setup.contains("future"), "{setup}");
    new.ok(&apply(&setup));
    assert_eq!(new.ok("export"), setup);
    assert_eq!(new.http("GET", "schemas/public/default/t/schema", "").1["version"], 1);

    new.pipe("produce t --key k", &lines(0..3, 1));
    new.ok("consume t -s work --count 1");
    new.ok(&apply(&setup.replace("delivery-limit = 3", "delivery-limit = 4")));
    assert!(new.ok("export").contains("delivery-limit = 4"));
    assert_eq!(new.ok("consume t -s work --count 2"), "1\n2\n");
    let preview = |line: &str| {
        new.ok(&format!("{} --dry-run", apply(&format!("[subscriptions.t.\"a.b\"]\n{line}"))))
    };
    assert!(preview("max-length = 1").contains("over the maximum length are dropped"));
    assert!(preview("filter = \"n > 1\"").contains("acked unread"));
    assert!(!preview("max-length = 1\noverflow = \"refuse\"").contains("are dropped"));
    let said = new.refused(&apply("[subscriptions.t.s]\ndead-letter-topic = \"t\""));
    assert!(said.contains("line 1") && said.contains("another topic"), "{said}");
}
