use std::collections::BTreeSet;

use geminga::client::SubscriptionType;

use crate::harness::*;

fn scrape(broker: &Broker, query: &str) -> String {
    broker.http("GET", &format!("/metrics{query}"), "").1.as_str().unwrap().into()
}

/// Of the series that have the name, and `label` among their labels.
fn sum(page: &str, name: &str, label: &str) -> f64 {
    let own = page
        .lines()
        .filter(|line| line.starts_with(&format!("geminga_{name}{{")) && line.contains(label));
    own.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .reduce(|a, b| a + b)
        .unwrap_or_else(|| panic!("no {name} with {label} in:\n{page}"))
}

#[tokio::test]
async fn the_figures_are_those_of_what_has_happened() {
    let broker = Broker::start(2);
    for command in [
        "tenants create a --max-storage 1G",
        "namespaces create a/n --backlog-quota 100K",
        "topics create a/n/t --partitions 3",
        "subscriptions create a/n/t s",
        "routers create a/n/r --type fanout",
        "topics create a/n/brief --message-ttl 1ms",
        "subscriptions create a/n/brief s",
    ] {
        broker.ok(command);
    }
    broker.pipe("produce a/n/t", &lines(0..100, 100));
    broker.pipe("produce a/n/r", &lines(0..7, 1));
    broker.pipe("produce a/n/brief", &lines(0..5, 1));
    let consumer = broker.consumer("a/n/t", SubscriptionType::Shared).await;
    receive(&consumer, 100).await;
    wait_until("the TTL", || {
        sum(&scrape(&broker, ""), "namespace_dropped_messages_total", "\"ttl\"") == 5.0
    });
    assert!(!scrape(&broker, "").contains("topic="));
    wait_until("a fresh count", || {
        sum(&scrape(&broker, ""), "namespace_backlog_messages", "a/n") == 100.0
    });
    let page = scrape(&broker, "?detail=topics");
    for (name, label, expected) in [
        ("messages_in_total", "", 105),
        ("namespace_messages_in_total", "a/n", 105),
        ("namespace_messages_out_total", "a/n", 100),
        ("namespace_messages_in_total", "public/default", 0),
        ("namespace_dropped_messages_total", "unroutable", 7),
        ("topic_messages_in_total", "a/n/t\"", 100),
        ("subscription_unacked_messages", "a/n/t\"", 100),
        ("namespace_consumers", "a/n", 3),
        ("quota_limit", "max-storage", 1 << 30),
        ("checksum_failures_total", "", 0),
    ] {
        assert_eq!(sum(&page, name, label), f64::from(expected), "{name} {label}");
    }
    for (name, label) in [
        ("sync_latency_seconds_count", ""),
        ("namespace_publish_latency_seconds_sum", "a/n"),
        ("namespace_backlog_age_seconds", "a/n"),
        ("namespace_backlog_quota_ratio", "a/n"),
        ("core_busy_seconds_total", ""),
    ] {
        assert!(sum(&page, name, label) > 0.0, "{name}");
    }
    broker.ok("topics delete a/n/t --force");
    assert_eq!(sum(&scrape(&broker, ""), "namespace_messages_in_total", "a/n"), 105.0);
}

#[test]
fn a_name_stays_inside_its_label() {
    let broker = Broker::start(1);
    broker.ok(r#"subscriptions create a"}\ s",x="y"#);
    wait_until("a fresh count", || {
        scrape(&broker, "?detail=topics")
            .contains(r#"topic="persistent://public/default/a\"}\\",subscription="s\",x=\"y"} 0"#)
    });
}

#[test]
fn every_metric_that_the_rules_the_dashboard_and_the_manual_name_exists() {
    let page =
        scrape(&Broker::start(1), "?detail=topics") + &scrape(&Broker::start_replicated(1), "");
    let families = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let served: BTreeSet<_> = families
        .flat_map(|(name, kind)| {
            let endings: &[_] = match kind {
                "counter" => &["_total"],
                "histogram" => &["_bucket", "_sum", "_count"],
                _ => &[""],
            };
            endings.iter().map(move |ending| format!("{name}{ending}"))
        })
        .collect();
    for text in [
        include_str!("../../../deploy/alerts.yml"),
        include_str!("../../../deploy/dashboard.json"),
        include_str!("../../../docs/operations.md"),
    ] {
        let named: BTreeSet<_> = text
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("geminga_"))
            .map(String::from)
            .collect();
        assert!(named.len() > 3 && named.is_subset(&served), "{:?}", named.difference(&served));
    }
}
