//! Geo-replication of positions, and of several shipments at a time. tests/cluster has the faults of links.

use crate::harness::kafka::{self, Kafka};
use crate::harness::pulsar::{Pulsar, subscription, wire};
use crate::harness::*;

/// Starts brokers that replicate `public/default` to each other.
fn start<const N: usize>(names: [&str; N]) -> [Broker; N] {
    let brokers = names.map(|name| Broker::start_with(1, &["--cluster-name", name]));
    for (broker, own) in brokers.iter().zip(names) {
        for (other, name) in brokers.iter().zip(names).filter(|(_, name)| *name != own) {
            broker.ok(&format!("clusters create {name} --url {}", other.url()));
        }
        broker.ok(&format!("tenants update public --allowed-clusters {}", names.join(",")));
        broker.ok(&format!(
            "namespaces update public/default --replication-clusters {}",
            names.join(",")
        ));
        broker.ok("topics create t");
    }
    brokers
}

fn backlog(broker: &Broker, name: &str) -> Option<u64> {
    broker.http("GET", "persistent/public/default/t/stats", "").1["subscriptions"][name]["msgBacklog"].as_u64()
}

/// Waits until a snapshot covers all `count` messages, which shows in a subscription that has read them all.
fn await_snapshot(from: &Broker, to: &Broker, count: u64) {
    wait_until("the messages", || [from, to].iter().all(|one| one.stat("t", "endOffset") == count));
    from.ok(&format!("subscriptions create t probe{count} --from latest"));
    wait_until("a snapshot", || backlog(to, &format!("probe{count}")) == Some(0));
}

#[test]
fn consumers_fail_over_and_miss_nothing_though_the_clusters_offsets_differ() {
    let [mut west, east, south] = start(["west", "east", "south"]);
    let replicate = "persistent/public/default/t/replicatePositions";
    assert_eq!(west.http("POST", replicate, "true").0, 204);
    west.ok("subscriptions create t s");
    // After this, the clusters number the same messages differently.
    east.ok("namespaces update public/default --replication-clusters east");
    east.pipe("produce t", b"local\n");
    assert_eq!(east.http("DELETE", "persistent/public/default/t/truncate", "").0, 204);
    east.ok("namespaces update public/default --replication-clusters west,east,south");
    wait_until("the subscription", || backlog(&east, "s").is_some());
    west.pipe("produce t", &lines(0..10, 1));
    south.pipe("produce t", &lines(10..20, 1));
    wait_until("the messages", || east.stat("t", "endOffset") == 21);
    await_snapshot(&west, &south, 20);
    west.ok("consume t -s s --count 20");
    Kafka::connect(&west).call(&kafka::commit("g", "t", 20));
    west.pipe("produce t", &lines(20..25, 1));
    wait_until("the position", || {
        backlog(&east, "s") == Some(5) && east.stat("t", "endOffset") == 26
    });
    wait_until("the group", || Kafka::connect(&east).stands("g", "t") == 21);
    west.kill();
    assert_eq!(east.pipe("consume t -s s --count 5", b""), lines(20..25, 1));
}

#[test]
fn only_the_subscriptions_that_ask_are_replicated_and_none_moves_back() {
    let [west, east] = start(["west", "east"]);
    west.ok("subscriptions create t local");
    let asking = wire::Subscribe { is_replicated: Some(true), ..subscription("t", 0) };
    let name = asking.subscription.clone().unwrap();
    let mut client = Pulsar::connect(&west);
    client.subscribe(asking, 0);
    west.pipe("produce t", &lines(0..10, 1));
    wait_until("the subscription", || backlog(&east, &name) == Some(10));
    drop(client);
    west.ok(&format!("consume t -s {name} --count 10"));
    wait_until("the position", || backlog(&east, &name) == Some(0));
    assert_eq!(backlog(&east, "local"), None);

    west.ok(&format!("subscriptions seek t {name} --to earliest --yes"));
    let other = "persistent/public/default/t/subscription/local/replicatedSubscriptionStatus";
    assert_eq!(west.http("POST", other, "true").0, 204);
    wait_until("a later round", || backlog(&east, "local").is_some());
    assert_eq!(backlog(&east, &name), Some(0));
}

#[test]
fn a_backlog_of_many_shipments_arrives_once_and_in_order_through_crashes() {
    let [mut west, mut east] = start(["west", "east"]);
    east.kill();
    west.pipe("produce t", &lines(0..6000, 10_000));
    east.launch();
    for (broker, count) in [(true, 500), (false, 3000)] {
        wait_until("some messages", || east.stat("t", "endOffset") >= count);
        if broker { &mut east } else { &mut west }.crash_and_restart();
    }
    wait_until("the rest", || {
        backlog(&west, "geminga.replication.east").is_none_or(|count| count == 0)
            && east.stat("t", "endOffset") >= 6000
    });
    assert!(east.read_all("t") == lines(0..6000, 10_000));
}

#[test]
fn a_subscription_that_waits_for_a_failover_does_not_expire() {
    let [_west, east] = start(["west", "east"]);
    east.ok("namespaces create public/local");
    for topic in ["t", "public/local/t"] {
        east.ok(&format!("subscriptions create {topic} s"));
    }
    east.ok("topics update t --subscription-expiry 1s");
    east.ok("topics update public/local/t --subscription-expiry 4s");
    wait_until("the local one to expire", || {
        east.http("GET", "persistent/public/local/t/subscriptions", "").1 == serde_json::json!([])
    });
    assert_eq!(backlog(&east, "s"), Some(0));
}
