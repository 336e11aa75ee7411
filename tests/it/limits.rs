//! The limits in docs/limits.md: the last that fits is taken, and the next gets a refusal that names it.

use geminga::client::{Client, ClientOptions, ErrorCode, Outgoing};

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn sizes_names_partitions_and_properties_end_where_the_table_says() {
    let broker = Broker::start_with(1, &["--max-message-size", "1K"]);
    let producer = broker.producer("t").await;
    producer.send(Outgoing::new(&[7; 1013]).key("k").property("a", "b")).await.unwrap();
    let refusal =
        producer.send(Outgoing::new(&[7; 1013]).key("k").property("a", "bc")).await.unwrap_err();
    assert!(
        refusal.code() == ErrorCode::TooLarge && refusal.to_string().contains("1 KiB"),
        "{refusal}"
    );

    let named = |size| format!("persistent/public/default/{}", "n".repeat(size));
    let subscribed = |size| format!("{}/subscription/{}", named(1), "s".repeat(size));
    let labels = |size| json!({ "k": "v".repeat(size) }).to_string();
    let properties = || "persistent/public/default/t/properties".to_owned();
    for (fits, passes, limit) in [
        ((named(255), String::new()), (named(256), String::new()), "255"),
        ((subscribed(255), String::new()), (subscribed(256), String::new()), "255"),
        (
            (named(2) + "/partitions", "10000".into()),
            (named(3) + "/partitions", "10001".into()),
            "10000",
        ),
        ((properties(), labels(16_384 - 65)), (properties(), labels(16_384 - 64)), "16384"),
    ] {
        assert_eq!(broker.http("PUT", &fits.0, &fits.1).0, 204, "{}", fits.0);
        let (status, answer) = broker.http("PUT", &passes.0, &passes.1);
        assert!(
            (400..500).contains(&status) && answer["reason"].as_str().unwrap().contains(limit),
            "{status} {answer}"
        );
    }
}

#[tokio::test]
async fn a_connection_over_the_limit_is_told_so_and_the_others_go_on() {
    let mut broker = Broker::stopped(1, &[]);
    broker.setup = Some("ulimit -n 400".into());
    broker.launch();
    let (producer, mut clients) = (broker.producer("t").await, Vec::new());
    let refusal = loop {
        match Client::connect_with(
            &broker.url(),
            ClientOptions::default().timeout(std::time::Duration::from_secs(2)),
        )
        .await
        {
            Ok(client) => clients.push(client),
            Err(refusal) => break refusal,
        }
    };
    assert!(refusal.to_string().contains("limit of 100 connections"), "{refusal}");
    send_numbers(&producer, 0..10).await;
    clients.clear();
    send_numbers(&broker.producer("t").await, 0..10).await;
}
