//! The series of a replicated cluster. Each broker reports what it sees of the whole cluster, so that
//! an alert still fires when the broker at fault cannot be scraped.

use std::fmt;

use prometheus_client::metrics::MetricType::Gauge;

use super::Scrape;
use super::page::Value::Count;
use super::page::{Labels, Page};
use crate::catalog::members::ReplicaState;
use crate::types::ShardId;

pub fn add(page: &mut Page<'_>, scrape: &Scrape) -> fmt::Result {
    let Some((topology, table)) =
        scrape.catalog.topology.as_ref().zip(scrape.catalog.owner_table())
    else {
        return Ok(());
    };
    let (groups, label) = (
        || table.groups.values(),
        |name, value: &dyn ToString| Labels::from([(name, value.to_string())]),
    );
    let is_up = |number: &&u32| {
        table.members.contains_key(number)
            || table.outside.as_ref().is_some_and(|own| own.number == **number)
    };
    let counts = [
        ("cluster_brokers", "The brokers of the replicated cluster.", topology.members.len()),
        (
            "cluster_brokers_down",
            "The brokers that this one does not hear.",
            topology.members.len() - topology.members.keys().filter(is_up).count(),
        ),
        (
            "cluster_groups_leaderless",
            "Shards, and the catalog, that no broker serves.",
            groups().filter(|one| one.leader.is_none()).count(),
        ),
        (
            "cluster_groups_under_replicated",
            "Shards, and the catalog, with too few replicas in sync.",
            groups().filter(|one| one.is_under_replicated).count(),
        ),
        ("shards_led", "The shards that this broker leads.", table.served.len()),
    ];
    for (name, help, count) in counts {
        page.add((Gauge, name, help), [(Labels::new(), Count(count as u64))])?;
    }
    let in_state = |state| {
        groups().flat_map(|group| &group.replicas).filter(|one| one.state == state).count() as u64
    };
    page.add(
        (Gauge, "cluster_replicas", "The replicas of all shards and of the catalog, by state."),
        ReplicaState::ALL.map(|state| (label("state", &state.name()), Count(in_state(state)))),
    )?;

    let name = |group: &ShardId| {
        label("shard", if *group == ShardId::CATALOG { &"catalog" } else { group })
    };
    let led = || table.groups.iter().filter(|(_, group)| group.leader == Some(table.me));
    page.add(
        (Gauge, "shard_term", "The Raft term of a shard that this broker leads."),
        led().map(|(shard, group)| (name(shard), Count(group.term))),
    )?;
    let lags = led().flat_map(|(shard, group)| {
        let followers = group.replicas.iter().filter(|one| one.broker != table.me);
        followers.map(|one| {
            ([name(shard), label("broker", &one.broker)].concat(), Count(one.lag_entries))
        })
    });
    page.add(
        (
            Gauge,
            "replica_lag_entries",
            "How far a follower of this broker is behind, or 0 while it is in sync.",
        ),
        lags,
    )
}
