//! The series of namespaces, of quotas, and on request of topics and subscriptions.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};

use super::Scrape;
use super::page::Value::{self, Count, Real, Spans};
use super::page::{Family, Labels, Page};
use crate::admin::monitoring::topic_stats::{Backlog, Figures, NamespaceRow, Visible};
use crate::catalog::Right;
use crate::engine::replication::cluster_of;
use crate::engine::{Traffic, Unread, Usage};
use crate::quota::{Level, Limit};
use crate::types::NamespaceName;

/// Only the oldest transactions that have held readers back for this long get a series of their own.
const BLOCKING_MS: u64 = 5000;
const MAX_BLOCKING: usize = 100;

const TRAFFIC: &[Family<Traffic>] = &[
    (Counter, "messages_in", "Messages taken.", |one| Count(one.messages_in)),
    (Counter, "bytes_in", "Bytes taken.", |one| Count(one.bytes_in)),
    (Counter, "messages_out", "Messages delivered.", |one| Count(one.messages_out)),
    (Counter, "bytes_out", "Bytes delivered.", |one| Count(one.bytes_out)),
];

const USAGE: &[Family<Usage>] = &[
    (Histogram, "publish_latency_seconds", "From taking a batch until it is durable.", |one| {
        Spans(&one.publish_latency)
    }),
    (Counter, "dead_lettered_messages", "Messages moved to dead-letter topics.", |one| {
        Count(one.dead_lettered)
    }),
    (
        Counter,
        "filtered_messages",
        "Messages that a filter has passed over, once for each subscription or reader.",
        |one| Count(one.filtered),
    ),
    (
        Counter,
        "quota_refusals",
        "Sends and producers refused at a quota or a maximum length.",
        |one| Count(one.quota_refusals),
    ),
    (
        Counter,
        "dispatch_throttles",
        "Times that a subscription waited for a dispatch rate or an unacked limit.",
        |one| Count(one.dispatch_waits),
    ),
];

const FIGURES: &[Family<Figures>] = &[
    (Gauge, "partitions", "Partitions, with one for a topic that has none.", |one| {
        Count(one.partitions)
    }),
    (Gauge, "stored_bytes", "Bytes stored, acked or not.", |one| Count(one.stored_bytes)),
    (Gauge, "producers", "Producers, each counted for every partition that it has open.", |one| {
        Count(one.producers)
    }),
    (Gauge, "consumers", "Consumers of subscriptions, likewise.", |one| Count(one.consumers)),
    (Gauge, "unacked_messages", "Messages delivered and not yet acked.", |one| Count(one.unacked)),
    (Gauge, "backlog_messages", "The backlogs of all subscriptions and Kafka groups.", |one| {
        Count(one.backlog)
    }),
    (Gauge, "backlog_bytes", "The backlog of each partition's slowest subscription.", |one| {
        Count(one.backlog_bytes)
    }),
    (Gauge, "backlog_age_seconds", "The age of the oldest message in any backlog.", |one| {
        Value::seconds(one.backlog_age_ms * 1000)
    }),
    (
        Gauge,
        "backlog_quota_ratio",
        "How much of its backlog quota the fullest partition has used.",
        |one| Real(one.backlog_quota_used),
    ),
    (
        Gauge,
        "open_transactions",
        "Open transactions, each counted for every partition that it uses.",
        |one| Count(one.open_transactions),
    ),
    (
        Gauge,
        "transaction_age_seconds",
        "The age of the oldest transaction that holds readers back.",
        |one| Value::seconds(one.transaction_age_ms * 1000),
    ),
];

const SUBSCRIPTIONS: &[Family<Backlog>] = &[
    (Gauge, "backlog_messages", "Messages that it has not acked.", |one| Count(one.messages)),
    (Gauge, "backlog_age_seconds", "The age of the oldest of them.", |one| {
        Value::seconds(one.age_ms * 1000)
    }),
    (Gauge, "unacked_messages", "Those that have been delivered.", |one| Count(one.unacked)),
    (Gauge, "consumers", "Consumers, each counted for every partition.", |one| {
        Count(one.consumers)
    }),
];

const REPLICATION: &[Family<Backlog>] = &[
    (Gauge, "backlog_messages", "Messages that another cluster has yet to get.", |one| {
        Count(one.messages)
    }),
    (Gauge, "backlog_age_seconds", "The age of the oldest of them.", |one| {
        Value::seconds(one.age_ms * 1000)
    }),
];

fn labels(name: &NamespaceName) -> Labels {
    vec![("tenant", name.tenant().into()), ("namespace", name.to_string())]
}

fn with(mut labels: Labels, name: &'static str, value: impl ToString) -> Labels {
    labels.push((name, value.to_string()));
    labels
}

pub fn add(page: &mut Page<'_>, scrape: &Scrape) -> fmt::Result {
    let visible = scrape.topic_stats.visible_to(&scrape.who, &scrape.catalog);
    let unused = Usage::default();
    let whole = || visible.iter().filter(|one| one.only.is_none()).map(|one| one.namespace);
    let usages: Vec<_> = whole()
        .map(|one| (labels(&one.name), scrape.usages.get(&one.account).unwrap_or(&unused)))
        .collect();
    page.add_all(
        "namespace_",
        TRAFFIC,
        &Vec::from_iter(usages.iter().map(|(labels, usage)| (labels.clone(), &usage.traffic))),
    )?;
    page.add_all("namespace_", USAGE, &usages)?;
    let unread = usages.iter().flat_map(|(labels, usage)| {
        Unread::NAMES
            .iter()
            .zip(usage.unread)
            .map(|(reason, count)| (with(labels.clone(), "reason", reason), Count(count)))
    });
    page.add(
        (
            Counter,
            "namespace_dropped_messages",
            "Messages dropped unread, once for each subscription that had yet to take them.",
        ),
        unread,
    )?;
    let throttled = whole().map(|one| {
        (
            labels(&one.name),
            Count(scrape.cores.iter().filter_map(|core| core.throttled.get(&one.account)).sum()),
        )
    });
    page.add(
        (Counter, "namespace_throttled_batches", "Batches that a publish rate has held back."),
        throttled,
    )?;
    page.add_all(
        "namespace_",
        FIGURES,
        &Vec::from_iter(whole().map(|one| (labels(&one.name), &one.figures))),
    )?;
    add_blocking_transactions(page, &visible)?;
    add_replication(page, whole())?;
    add_quotas(page, scrape, whole().map(|one| Level::Namespace(one.name.clone())))?;
    if scrape.has_topics { add_topics(page, &visible) } else { Ok(()) }
}

fn add_blocking_transactions(page: &mut Page<'_>, visible: &[Visible<'_>]) -> fmt::Result {
    let topics = visible.iter().flat_map(Visible::topics);
    let blocked = topics.filter(|topic| topic.figures.transaction_age_ms >= BLOCKING_MS);
    let mut blocked =
        Vec::from_iter(blocked.filter_map(|topic| Some((topic.blocking_transaction?, topic))));
    blocked.sort_by_key(|(id, _)| *id);
    let series = blocked.into_iter().take(MAX_BLOCKING).map(|(id, topic)| {
        let labels = with(labels(topic.name.namespace()), "topic", &topic.name);
        (with(labels, "transaction", id), Value::seconds(topic.figures.transaction_age_ms * 1000))
    });
    let help =
        "The age of a transaction that has held a topic's readers back for 5 seconds or more.";
    page.add((Gauge, "blocking_transaction_age_seconds", help), series)
}

fn add_replication<'a>(
    page: &mut Page<'_>,
    namespaces: impl Iterator<Item = &'a NamespaceRow>,
) -> fmt::Result {
    let mut sums = BTreeMap::<_, Backlog>::new();
    for namespace in namespaces {
        for one in namespace.topics.iter().flat_map(|topic| &topic.subscriptions) {
            if let Some(cluster) = cluster_of(&one.name) {
                let sum = sums.entry((&namespace.name, cluster)).or_default();
                sum.messages += one.messages;
                sum.age_ms = sum.age_ms.max(one.age_ms);
            }
        }
    }
    let rows = sums
        .iter()
        .map(|((namespace, cluster), sum)| (with(labels(namespace), "cluster", cluster), sum));
    page.add_all("replication_", REPLICATION, &Vec::from_iter(rows))
}

fn add_quotas(
    page: &mut Page<'_>,
    scrape: &Scrape,
    namespaces: impl Iterator<Item = Level>,
) -> fmt::Result {
    let Scrape { catalog, who, .. } = scrape;
    let tenants =
        catalog.tenants().filter(|name| catalog.authorize(who, Right::Administer(name)).is_ok());
    let levels = who
        .is_super
        .then_some(Level::Broker)
        .into_iter()
        .chain(tenants.cloned().map(Level::Tenant));
    let mut quotas = Vec::new();
    for level in levels.chain(namespaces) {
        let Some(budget) = catalog.budget_at(&level) else {
            continue;
        };
        let name = level
            .namespace()
            .map(ToString::to_string)
            .or(level.tenant().map(String::from))
            .unwrap_or_default();
        for (limit, bound) in
            budget.limits.iter().filter(|(limit, _)| limit.is_total() && **limit != Limit::Weight)
        {
            let labels = vec![
                ("level", level.kind().to_owned()),
                ("name", name.clone()),
                ("limit", limit.name().into()),
            ];
            let most = bound.amount.unwrap_or(0) as f64 / f64::from(bound.period_s.unwrap_or(1));
            quotas.push((labels, most, catalog.used(budget, *limit)));
        }
    }
    page.add(
        (Gauge, "quota_limit", "A limit on a total. A rate is for one second."),
        quotas.iter().map(|(labels, most, _)| (&labels[..], Real(*most))),
    )?;
    page.add(
        (Gauge, "quota_used", "How much of it is in use, unless it is a rate."),
        quotas.iter().filter_map(|(labels, _, used)| Some((&labels[..], Count((*used)?)))),
    )
}

fn add_topics(page: &mut Page<'_>, visible: &[Visible<'_>]) -> fmt::Result {
    let topics = visible.iter().flat_map(Visible::topics);
    let topics: Vec<_> =
        topics.map(|one| (with(labels(one.name.namespace()), "topic", &one.name), one)).collect();
    for &(kind, name, help, read) in TRAFFIC {
        page.add(
            (kind, &format!("topic_{name}"), help),
            topics.iter().map(|(labels, one)| (&labels[..], read(&one.figures.traffic))),
        )?;
    }
    for &(kind, name, help, read) in FIGURES {
        page.add(
            (kind, &format!("topic_{name}"), help),
            topics.iter().map(|(labels, one)| (&labels[..], read(&one.figures))),
        )?;
    }
    let subscriptions = topics.iter().flat_map(|(labels, topic)| {
        topic.subscriptions.iter().map(|one| (with(labels.clone(), "subscription", &one.name), one))
    });
    page.add_all("subscription_", SUBSCRIPTIONS, &subscriptions.collect::<Vec<_>>())
}
