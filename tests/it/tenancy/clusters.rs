//! Clusters, and the namespaces that they serve.

use super::*;
use crate::harness::pulsar::{self, Body, Pulsar};

#[test]
fn a_platform_teams_commands_work_and_every_flag_holds() {
    let mut broker = Broker::start_with(2, &["--cluster-name", "us-west1"]);
    broker.ok("tenants create marketing --admin-roles admin_marketing --allowed-domains marketing.example.com");
    broker.ok("namespaces create marketing/campaigns --replication-clusters us-west1 --backlog-quota 10G --message-ttl 7d");
    assert_says(
        &broker.refused("namespaces create marketing/east --replication-clusters us-east1"),
        &["geminga clusters create us-east1"],
    );
    broker.ok("clusters create us-east1");
    broker.ok("tenants create engineering --admin-roles admin_engineering --allowed-domains engineering.example.com");
    broker.ok("namespaces create engineering/services --replication-clusters us-east1 --backlog-quota 5G --message-ttl 24h");
    assert_says(
        &broker
            .refused("namespaces create marketing/both --replication-clusters us-east1,us-west1"),
        &["clusters update us-east1 --url"],
    );
    broker.crash_and_restart();

    assert_eq!(
        broker.ok("namespaces list"),
        "engineering/services\nmarketing/campaigns\npublic/default\n"
    );
    assert_says(
        &broker.ok("tenants describe marketing"),
        &["admin_marketing", "marketing.example.com"],
    );
    let described = broker
        .ok("namespaces describe engineering/services")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert_says(
        &described,
        &[
            "clusters us-east1",
            "retention 1 day (set on the namespace)",
            "backlog-quota 5 GiB, then reject the namespace",
        ],
    );
    broker.pipe("produce marketing/campaigns/clicks", b"x\n");
    for command in ["produce", "consume", "topics create"] {
        assert_says(
            &broker.refused(&format!("{command} engineering/services/t")),
            &["served by cluster us-east1"],
        );
    }
    let refusal = Pulsar::connect(&broker)
        .call(Body::Subscribe(pulsar::subscription("engineering/services/t", 0)));
    assert!(matches!(refusal, Body::Error(error) if error.message.contains("us-east1")));
    assert_says(
        &broker.http("GET", "/lookup/v2/topic/persistent/engineering/services/t", "").1.to_string(),
        &["us-east1"],
    );
    assert_says(&broker.refused("clusters delete us-east1"), &["engineering/services"]);
}

#[test]
fn a_namespace_that_is_given_to_another_cluster_loses_its_clients_and_keeps_its_data() {
    let broker = Broker::start(1);
    add_tenant(&broker, "", "");
    broker.pipe("produce a/n/t", b"x\n");
    let mut stock = Pulsar::connect(&broker);
    stock.open_producer("a/n/t");
    broker.ok("clusters create far");
    broker.ok("namespaces update a/n --replication-clusters far");
    assert!(
        matches!(stock.next(), Body::Error(error) if error.message.contains("served by cluster far"))
    );
    assert_says(
        &broker.refused("tenants update a --allowed-clusters standalone"),
        &["a/n is on cluster far"],
    );
    broker.ok("namespaces update a/n --replication-clusters standalone");
    assert_eq!(broker.read_all("a/n/t"), b"x\n");
}
