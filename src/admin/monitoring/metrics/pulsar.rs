//! The series that Pulsar's dashboards and alerts read, under Pulsar's names. As in Pulsar, each partition is a topic.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::page::Value::{Count, Real};
use super::page::{Family, Labels, Page};
use crate::admin::Admin;
use crate::admin::api::brokers;
use crate::admin::api::stats::backlog_age_ms;
use crate::auth::Principal;
use crate::catalog::{Right, Use};
use crate::engine::replication::cluster_of;
use crate::engine::{ActivityStats, PartitionStats, SubscriptionStats};
use crate::quota::Limit;
use crate::types::Refusal;

const PARTITIONS_AT_ONCE: usize = 128;

/// The figures of one partition, or their sum.
#[derive(Default)]
struct TopicRow {
    topics: u64,
    subscriptions: u64,
    producers: u64,
    consumers: u64,
    stored_bytes: u64,
    backlog: u64,
    activity: ActivityStats,
}

/// The figures of a partition that are not added up.
struct PartitionRow {
    messages_in: u64,
    bytes_in: u64,
    backlog_bytes: u64,
    backlog_age_s: u64,
    quota_bytes: Option<u64>,
}

#[derive(Default)]
struct SubscriptionRow {
    backlog: u64,
    backlog_age_s: u64,
    delayed: u64,
    unacked: u64,
    consumers: u64,
    is_blocked: bool,
    is_disconnected: bool,
    activity: ActivityStats,
}

const TOPICS: &[Family<TopicRow>] = &[
    (Gauge, "subscriptions_count", "Subscriptions and groups.", |one| Count(one.subscriptions)),
    (Gauge, "producers_count", "Attached producers.", |one| Count(one.producers)),
    (Gauge, "consumers_count", "Attached consumers.", |one| Count(one.consumers)),
    (Gauge, "rate_in", "Messages taken each second.", |one| {
        Real(one.activity.rate_in.messages_per_s())
    }),
    (Gauge, "rate_out", "Messages delivered each second.", |one| {
        Real(one.activity.rate_out.messages_per_s())
    }),
    (Gauge, "throughput_in", "Bytes taken each second.", |one| {
        Real(one.activity.rate_in.bytes_per_s())
    }),
    (Gauge, "throughput_out", "Bytes delivered each second.", |one| {
        Real(one.activity.rate_out.bytes_per_s())
    }),
    (Gauge, "storage_size", "Bytes stored, in one replica.", |one| Count(one.stored_bytes)),
    (Gauge, "storage_logical_size", "Bytes stored, in one replica.", |one| Count(one.stored_bytes)),
    (Gauge, "msg_backlog", "The sum of the backlogs, in messages and not in batches.", |one| {
        Count(one.backlog)
    }),
];

const COUNTS: &[Family<TopicRow>] =
    &[(Gauge, "topics_count", "Partitions.", |one| Count(one.topics))];

const PARTITIONS: &[Family<PartitionRow>] = &[
    (Counter, "in_messages", "Messages taken.", |one| Count(one.messages_in)),
    (Counter, "in_bytes", "Bytes taken.", |one| Count(one.bytes_in)),
    (Gauge, "storage_backlog_size", "The size of the largest backlog.", |one| {
        Count(one.backlog_bytes)
    }),
    (Gauge, "storage_backlog_age_seconds", "The age of the oldest backlog.", |one| {
        Count(one.backlog_age_s)
    }),
    (Gauge, "storage_backlog_quota_limit", "The backlog quota in bytes, or -1.", |one| {
        one.quota_bytes.map_or(Real(-1.0), Count)
    }),
];

const DELIVERIES: &[Family<SubscriptionRow>] = &[
    (Counter, "out_messages", "Messages delivered.", |one| Count(one.activity.messages_out)),
    (Counter, "out_bytes", "Bytes delivered.", |one| Count(one.activity.bytes_out)),
];

const SUBSCRIPTIONS: &[Family<SubscriptionRow>] = &[
    (Gauge, "back_log", "The backlog, in messages and not in batches.", |one| Count(one.backlog)),
    (Gauge, "back_log_no_delayed", "The backlog without delayed messages.", |one| {
        Count(one.backlog - one.delayed)
    }),
    (Gauge, "delayed", "Messages that are not due yet.", |one| Count(one.delayed)),
    (Gauge, "unacked_messages", "Messages delivered and not acked.", |one| Count(one.unacked)),
    (Gauge, "consumers_count", "Attached consumers.", |one| Count(one.consumers)),
    (
        Gauge,
        "blocked_on_unacked_messages",
        "Whether every consumer is at its unacked limit.",
        |one| Count(one.is_blocked.into()),
    ),
    (Gauge, "msg_rate_out", "Messages delivered each second.", |one| {
        Real(one.activity.rate_out.messages_per_s())
    }),
    (Gauge, "msg_throughput_out", "Bytes delivered each second.", |one| {
        Real(one.activity.rate_out.bytes_per_s())
    }),
    (Gauge, "last_consumed_timestamp", "The time of the last delivery.", |one| {
        Count(one.activity.delivered_at_ms)
    }),
    (Gauge, "last_acked_timestamp", "The time of the last ack.", |one| {
        Count(one.activity.acked_at_ms)
    }),
];

const REPLICATIONS: &[Family<SubscriptionRow>] = &[
    (Gauge, "backlog", "Messages that the remote cluster has yet to get.", |one| {
        Count(one.backlog)
    }),
    (Gauge, "delay_in_seconds", "The age of the oldest of them.", |one| Count(one.backlog_age_s)),
    (Gauge, "connected_count", "1 unless the last attempt failed.", |one| {
        Count((!one.is_disconnected).into())
    }),
    (Gauge, "disconnected_count", "1 if the last attempt failed.", |one| {
        Count(one.is_disconnected.into())
    }),
];

impl TopicRow {
    fn add(&mut self, stats: &PartitionStats) {
        self.topics += 1;
        self.producers += stats.producers.len() as u64;
        self.consumers += stats.readers as u64;
        self.stored_bytes += stats.stored_bytes;
        self.activity.add(stats.activity);
        for one in &stats.subscriptions {
            self.subscriptions += u64::from(cluster_of(&one.name).is_none());
            self.consumers += one.consumers.len() as u64;
            self.backlog += one.backlog;
        }
    }
}

impl SubscriptionRow {
    fn of(one: &SubscriptionStats) -> Self {
        Self {
            backlog: one.backlog,
            backlog_age_s: backlog_age_ms(one) / 1000,
            delayed: one.delayed,
            unacked: one.consumers.iter().map(|consumer| consumer.unacked).sum(),
            consumers: one.consumers.len() as u64,
            is_blocked: !one.consumers.is_empty()
                && one.consumers.iter().all(|consumer| consumer.is_blocked),
            is_disconnected: one.copy_problem.is_some(),
            activity: one.activity,
        }
    }
}

/// All that a page is made from.
#[derive(Default)]
pub struct Scrape {
    cluster: String,
    /// For a super-user, the sum of all topics and the number of connections.
    broker: Option<(TopicRow, u64)>,
    namespaces: BTreeMap<String, TopicRow>,
    topics: Vec<(Labels, (TopicRow, PartitionRow))>,
    subscriptions: Vec<(Labels, SubscriptionRow)>,
    replications: Vec<(Labels, SubscriptionRow)>,
}

impl Scrape {
    /// Reads the partitions on this broker that the role may see.
    pub(in crate::admin) async fn take(admin: &Admin, who: &Principal) -> Result<Self, Refusal> {
        let (catalog, mut scrape) = (admin.catalog.snapshot(), Self::default());
        scrape.cluster = admin.cluster_name().into();
        if who.is_super {
            let connections = brokers::core_stats(admin)
                .await?
                .iter()
                .map(|core| core.connections as u64)
                .sum::<u64>();
            scrape.broker = Some((TopicRow::default(), connections));
        }
        for (namespace, _) in
            catalog.all_namespaces().filter(|(name, _)| catalog.has_any_right_in(who, name))
        {
            let visible = catalog.topics(namespace).filter(|(name, _)| {
                !catalog.is_router(name)
                    && catalog.authorize(who, Right::Topic(name, Use::See)).is_ok()
            });
            let own = visible
                .flat_map(|(_, topic)| topic.partitions())
                .filter(|one| catalog.serves(one.shard));
            for some in Vec::from_iter(own).chunks(PARTITIONS_AT_ONCE) {
                let mut all = admin.descriptions(some);
                // A topic may be deleted, or move, while the others are read.
                while let Ok(Some((partition, stats))) = all.next().await {
                    let Some(found) = catalog.partition(partition.id) else { continue };
                    let name = found.index.map_or_else(
                        || (*found.topic).clone(),
                        |index| found.topic.partition(index),
                    );
                    let mut budgets = catalog.chain(&found.topic).into_iter().flatten();
                    let quota_bytes = budgets
                        .find_map(|one| one.limits.get(&Limit::BacklogQuota))
                        .and_then(|bound| bound.amount);
                    scrape.add(namespace.to_string(), name.to_string(), &stats, quota_bytes);
                }
            }
        }
        Ok(scrape)
    }

    fn add(
        &mut self,
        namespace: String,
        topic: String,
        stats: &PartitionStats,
        quota_bytes: Option<u64>,
    ) {
        let (mut row, kept) =
            (TopicRow::default(), || stats.subscriptions.iter().filter(|one| one.is_durable));
        let sums = self
            .broker
            .iter_mut()
            .map(|(sum, _)| sum)
            .chain([self.namespaces.entry(namespace.clone()).or_default()]);
        sums.chain([&mut row]).for_each(|sum| sum.add(stats));
        let labels =
            vec![("cluster", self.cluster.clone()), ("namespace", namespace), ("topic", topic)];
        for one in &stats.subscriptions {
            let (rows, label) = match cluster_of(&one.name) {
                Some(cluster) => (&mut self.replications, ("remote_cluster", cluster.into())),
                None => (&mut self.subscriptions, ("subscription", one.name.clone())),
            };
            rows.push((labels.iter().cloned().chain([label]).collect(), SubscriptionRow::of(one)));
        }
        let partition = PartitionRow {
            messages_in: stats.end_offset,
            bytes_in: stats.bytes_in,
            backlog_bytes: kept().map(|one| one.backlog_bytes).max().unwrap_or(0),
            backlog_age_s: kept().map(backlog_age_ms).max().unwrap_or(0) / 1000,
            quota_bytes,
        };
        self.topics.push((labels, (row, partition)));
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scrape").finish_non_exhaustive()
    }
}

fn series<'a, R, T>(
    rows: &'a [(Labels, R)],
    part: impl Fn(&'a R) -> &'a T,
) -> Vec<(Labels, &'a T)> {
    rows.iter().map(|(labels, row)| (labels.clone(), part(row))).collect()
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (mut page, cluster) = (Page(encoder), ("cluster", self.cluster.clone()));
        if let Some((sum, connections)) = &self.broker {
            let broker = [(vec![cluster.clone()], sum)];
            page.add_all("broker_", TOPICS, &broker)?;
            page.add_all("broker_", COUNTS, &broker)?;
            page.add(
                (Gauge, "active_connections", "Open connections."),
                [(&broker[0].0[..], Count(*connections))],
            )?;
        }
        let namespaces = self
            .namespaces
            .iter()
            .map(|(name, sum)| (vec![cluster.clone(), ("namespace", name.clone())], sum));
        page.add_all("", COUNTS, &Vec::from_iter(namespaces))?;
        page.add_all("", TOPICS, &series(&self.topics, |(row, _)| row))?;
        page.add_all("", PARTITIONS, &series(&self.topics, |(_, row)| row))?;
        let subscriptions = series(&self.subscriptions, |row| row);
        page.add_all("", DELIVERIES, &subscriptions)?;
        page.add_all("subscription_", SUBSCRIPTIONS, &subscriptions)?;
        page.add_all("replication_", REPLICATIONS, &series(&self.replications, |row| row))
    }
}
