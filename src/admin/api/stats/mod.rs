//! Topic statistics, under Pulsar's field names where it has them.

mod totals;

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value, json};

use super::lifetime;
use crate::admin::api::messages;
use crate::admin::http::extract::Target;
use crate::admin::http::streamed::{ObjectWriter, respond};
use crate::admin::kafka::TopicGroups;
use crate::admin::kafka::lag;
use crate::admin::monitoring::topic_stats;
use crate::admin::shards::descriptions::Descriptions;
use crate::admin::{Admin, Api};
use crate::catalog::{Placement, Resolved};
use crate::engine::entries::{ClientInfo, NamedProducer, Properties};
use crate::engine::replication::cluster_of;
use crate::engine::{ActivityStats, ConsumerStats, PartitionStats, SubscriptionStats};
use crate::runtime::clock;
use crate::types::units::format_time;
use crate::types::{Offset, Refusal, SubscriptionType};
use totals::Totals;

/// Iterates over the partitions of one response, and adds the details that their shards lack.
struct PartitionWalk<'a> {
    admin: &'a Admin,
    all: Descriptions<'a>,
    /// The topic's Kafka groups, looked up when the first partition is read.
    groups: Option<TopicGroups>,
    /// How many ages have been looked up on disk.
    lookups: usize,
}

fn streamed_descriptions<'a>(admin: &'a Admin, partitions: &'a [Placement]) -> Descriptions<'a> {
    Descriptions::new(admin, partitions, &admin.work.streamed_answers)
}

impl<'a> PartitionWalk<'a> {
    fn new(admin: &'a Admin, partitions: &'a [Placement]) -> Self {
        Self { admin, all: streamed_descriptions(admin, partitions), groups: None, lookups: 0 }
    }

    async fn next(&mut self) -> Result<Option<(Placement, PartitionStats)>, Refusal> {
        let Some((partition, mut stats)) = self.all.next().await? else { return Ok(None) };
        let groups = match &mut self.groups {
            Some(groups) => groups,
            unknown => {
                let groups = lag::topic_groups(self.admin, partition, &stats).await;
                // Groups with commits only on other partitions are shown too.
                self.all.cover(groups.count(), partition).await;
                unknown.insert(groups)
            }
        };
        groups.complete(partition, &mut stats);
        for one in &mut stats.subscriptions {
            if let Some(time) = &mut one.oldest {
                let offset = one.floor.max(stats.start_offset);
                topic_stats::look_up_exact_append_time(
                    self.admin,
                    partition,
                    offset,
                    time,
                    &mut self.lookups,
                )
                .await;
            }
        }
        Ok(Some((partition, stats)))
    }
}

pub(super) async fn of_topic(State(admin): State<Admin>, target: Target) -> Api<Response> {
    let topic = target.topic()?;
    admin.catalog.snapshot().check_not_router(&topic)?;
    let partitions = [messages::one_partition(&admin, &target, StatusCode::NOT_FOUND)?.0];
    respond(|mut out| async move {
        let mut all = PartitionWalk::new(&admin, &partitions);
        while let Some((partition, stats)) = all.next().await? {
            let totals = put_partition(&mut out, partition, stats, &target).await?;
            out.field("whenMessagesGo", lifetime::explain(&admin, &topic, totals.is_compacted));
        }
        Ok(out)
    })
    .await
}

/// The statistics of every partition on this broker, by namespace, bundle and domain.
pub(super) async fn of_broker(State(admin): State<Admin>, target: Target) -> Api<Response> {
    respond(|mut out| async move {
        let catalog = admin.catalog.snapshot();
        for (namespace, _) in catalog.all_namespaces() {
            out.begin_object(&namespace.to_string());
            out.begin_object(super::broker_stats::BUNDLE);
            for (domain, is_persistent) in [("persistent", true), ("non-persistent", false)] {
                out.begin_object(domain);
                let topics = catalog
                    .topics(namespace)
                    .filter(|(name, _)| name.is_persistent() == is_persistent);
                for (name, topic) in topics.filter(|(name, _)| !catalog.is_router(name)) {
                    let own =
                        Vec::from_iter(topic.partitions().filter(|one| catalog.serves(one.shard)));
                    let mut all = PartitionWalk::new(&admin, &own);
                    // A topic may be deleted, or move, while the others are read.
                    while let Ok(Some((partition, stats))) = all.next().await {
                        let name = if topic.partitioned {
                            name.partition(partition.index)
                        } else {
                            name.clone()
                        };
                        out.begin_object(&name.to_string());
                        put_partition(&mut out, partition, stats, &target).await?;
                        out.end_object().await?;
                    }
                }
                out.end_object().await?;
            }
            out.end_object().await?;
            out.end_object().await?;
        }
        Ok(out)
    })
    .await
}

fn partitioned(admin: &Admin, target: &Target) -> Api<Resolved> {
    let topic = admin.catalog.snapshot().resolve(&target.topic()?)?;
    if !topic.partitioned {
        return Err(Refusal::not_found(format!(
            "topic {} has no partitions; ask for its stats",
            topic.name
        ))
        .into());
    }
    Ok(topic)
}

pub(super) async fn of_partitioned_topic(
    State(admin): State<Admin>,
    target: Target,
) -> Api<Response> {
    let topic = partitioned(&admin, &target)?;
    respond(|mut out| async move {
        let mut all = PartitionWalk::new(&admin, &topic.partitions);
        let mut totals = Totals::default();
        out.begin_object("partitions");
        while let Some((partition, stats)) = all.next().await? {
            if target.query("perPartition") == Some("false") {
                totals.add(Totals::of(stats));
            } else {
                out.begin_object(&topic.name.partition(partition.index).to_string());
                totals.add(put_partition(&mut out, partition, stats, &target).await?);
                out.end_object().await?;
            }
            tokio::task::yield_now().await;
        }
        out.end_object().await?;
        out.field("metadata", json!({ "partitions": topic.partitions.len() }));
        out.field("whenMessagesGo", lifetime::explain(&admin, &topic.name, totals.is_compacted));
        put_totals(&mut out, &totals, false, &target).await?;
        Ok(out)
    })
    .await
}

async fn put_partition(
    out: &mut ObjectWriter,
    placement: Placement,
    stats: PartitionStats,
    target: &Target,
) -> Api<Totals> {
    stats.epoch.inspect(|epoch| out.field("topicEpoch", epoch));
    out.field("shard", placement.shard.0);
    out.field("startOffset", stats.start_offset);
    out.field("compactedBelowOffset", stats.horizon);
    out.field("endOffset", stats.end_offset);
    let totals = Totals::of(stats);
    put_totals(out, &totals, true, target).await?;
    Ok(totals)
}

/// Writes the totals. `has_offsets` is set only for the totals of a single partition.
async fn put_totals(
    out: &mut ObjectWriter,
    totals: &Totals,
    has_offsets: bool,
    target: &Target,
) -> Api<()> {
    let ActivityStats { rate_in, rate_out, messages_out, bytes_out, .. } = totals.activity;
    let kept = totals.subscriptions.iter().filter(|(_, one)| one.is_durable);
    let oldest =
        kept.map(|(name, one)| (backlog_age_ms(one), name)).max().filter(|(age_ms, _)| *age_ms > 0);
    let replication = totals
        .subscriptions
        .iter()
        .filter_map(|(name, one)| Some((cluster_of(name)?, of_replication(one))));
    out.field("replication", BTreeMap::from_iter(replication));
    out.fields(&json!({
        "msgInCounter": totals.messages_in,
        "bytesInCounter": totals.bytes_in,
        "msgOutCounter": messages_out,
        "bytesOutCounter": bytes_out,
        "msgRateIn": rate_in.messages_per_s(),
        "msgThroughputIn": rate_in.bytes_per_s(),
        "msgRateOut": rate_out.messages_per_s(),
        "msgThroughputOut": rate_out.bytes_per_s(),
        "averageMsgSize": rate_in.milli_bytes.checked_div(rate_in.milli_messages).unwrap_or(0),
        "oldestBacklogMessageAgeSeconds": oldest.map_or(-1, |(age_ms, _)| age_ms as i64 / 1000),
        "oldestBacklogMessageSubscriptionName": oldest.map(|(_, name)| name),
        "msgDelayed": totals.delayed,
        "msgRetained": totals.retained,
        "msgCompacted": totals.compacted_messages,
        "compactedSize": totals.compacted_bytes,
        "storageSize": totals.stored_bytes,
        "backlogSize": totals.backlog_bytes,
        "producerCount": totals.producers.len(),
        "waitingPublishers": totals.waiting_producers,
        "readerCount": totals.readers,
        "deduplicationStatus": if totals.deduplicates { "Enabled" } else { "Disabled" },
        "lastPublishTimeStamp": totals.published_ms,
    }));
    let publishers = if target.flag("excludePublishers") { &[] } else { &totals.producers[..] };
    out.list("publishers", publishers, |one| of_producer(one.as_deref())).await?;
    let lists_consumers = !target.flag("excludeConsumers");
    out.begin_object("subscriptions");
    for (name, one) in &totals.subscriptions {
        out.begin_object(name);
        out.fields(&of_subscription(one));
        if has_offsets {
            out.field("firstUnackedOffset", one.floor);
        }
        out.list("consumers", if lists_consumers { &one.consumers[..] } else { &[] }, of_consumer)
            .await?;
        out.end_object().await?;
    }
    out.end_object().await
}

pub(in crate::admin) fn backlog_age_ms(one: &SubscriptionStats) -> u64 {
    one.oldest.map_or(0, |time| clock::now().unix_ms.saturating_sub(time.unix_ms()))
}

fn of_replication(one: &SubscriptionStats) -> Value {
    json!({
        "replicationBacklog": one.backlog,
        "replicationDelayInSeconds": backlog_age_ms(one) / 1000,
        "connected": one.copy_problem.is_none(),
        "problem": one.copy_problem,
    })
}

fn of_properties(properties: &Properties) -> Value {
    properties.iter().cloned().collect()
}

/// Adds a client's details, if there are any. Native clients send none.
fn with_peer(mut value: Value, peer: Option<&ClientInfo>) -> Value {
    if let Some(peer) = peer {
        value["connectedSince"] = format_time(peer.since_ms).into();
        value["address"] = (*peer.address).into();
        value["clientVersion"] = (*peer.version).into();
        value["metadata"] = of_properties(&peer.metadata);
    }
    value
}

fn of_producer(named: Option<&NamedProducer>) -> Value {
    let access = format!("{:?}", named.map(|one| one.access).unwrap_or_default());
    with_peer(
        json!({ "producerName": named.map_or("", |one| &one.name), "accessMode": access }),
        named.map(|one| &one.peer),
    )
}

fn of_consumer(consumer: &ConsumerStats) -> Value {
    let mut value = json!({
        "consumerName": consumer.name,
        "availablePermits": consumer.permits,
        "unackedMessages": consumer.unacked,
        "blockedConsumerOnUnackedMsgs": consumer.is_blocked,
        "msgOutCounter": consumer.messages_out,
        "bytesOutCounter": consumer.bytes_out,
    });
    if !consumer.slots.is_empty() {
        value["keyHashRangeArrays"] =
            consumer.slots.iter().map(|range| json!([range.start(), range.end()])).collect();
    }
    with_peer(value, consumer.peer.as_deref())
}

fn of_subscription(one: &SubscriptionStats) -> Value {
    let sum = |field: fn(&ConsumerStats) -> u64| one.consumers.iter().map(field).sum::<u64>();
    let mut value = json!({
        "type": if one.is_group { "Kafka" } else { one.kind.map_or("None", SubscriptionType::pulsar_name) },
        "consumersAfterMarkDeletePosition": {},
        "isDurable": one.is_durable || one.is_group,
        "durable": one.is_durable || one.is_group,
        "subscriptionProperties": of_properties(&one.properties),
        "msgBacklog": one.backlog,
        "msgBacklogNoDelayed": one.backlog - one.delayed,
        "msgDelayed": one.delayed,
        "backlogSize": one.backlog_bytes,
        "backlogAgeMs": backlog_age_ms(one),
        "earliestMsgPublishTimeInBacklog": one.oldest.map_or(0, |time| time.unix_ms()),
        "msgOutCounter": one.activity.messages_out,
        "bytesOutCounter": one.activity.bytes_out,
        "msgRateOut": one.activity.rate_out.messages_per_s(),
        "msgThroughputOut": one.activity.rate_out.bytes_per_s(),
        "lastConsumedTimestamp": one.activity.delivered_at_ms,
        "lastAckedTimestamp": one.activity.acked_at_ms,
        "blockedSubscriptionOnUnackedMsgs": !one.consumers.is_empty() && one.consumers.iter().all(|consumer| consumer.is_blocked),
        "unackedMessages": sum(|consumer| consumer.unacked),
        "nonContiguousDeletedMessagesRanges": one.acked_ranges,
        "msgDropped": one.dropped,
    });
    one.queue.iter().for_each(|queue| super::queues::add_stats(&mut value, queue));
    if let Some(active) = one.consumers.iter().find(|consumer| consumer.is_active) {
        value["activeConsumerName"] = active.name.as_str().into();
    }
    value
}

/// A partition shown as Pulsar shows a managed ledger. It is one ledger, with an entry id for each
/// message.
async fn put_ledger(
    out: &mut ObjectWriter,
    admin: &Admin,
    partition: Placement,
    stats: PartitionStats,
) -> Api<()> {
    let position = |offset: Option<Offset>| {
        format!("{}:{}", partition.id, offset.map_or(-1, |offset| offset as i64))
    };
    let last = messages::positions(admin, partition, None).await?.last;
    out.fields(&json!({
        "state": if stats.is_terminated { "Terminated" } else { "LedgerOpened" },
        "entriesAddedCounter": stats.end_offset,
        "numberOfEntries": stats.retained_messages(),
        "totalSize": stats.stored_bytes,
        "lastConfirmedEntry": position(last.map(|(offset, _)| offset)),
        "ledgers": [{ "ledgerId": partition.id.0, "entries": stats.retained_messages(), "size": stats.stored_bytes }],
    }));
    out.begin_object("cursors");
    for one in &stats.subscriptions {
        let passed = messages::positions(admin, partition, Some(one.name.clone())).await?.passed;
        out.begin_object(&one.name);
        out.field("markDeletePosition", position(passed));
        out.field("readPosition", position(Some(one.next_offset)));
        out.field("totalNonContiguousDeletedMessagesRange", one.acked_ranges);
        out.field("active", !one.consumers.is_empty());
        out.end_object().await?;
    }
    out.end_object().await
}

pub(super) async fn internal(State(admin): State<Admin>, target: Target) -> Api<Response> {
    let partitions = [messages::one_partition(&admin, &target, StatusCode::NOT_FOUND)?.0];
    respond(|mut out| async move {
        let mut all = streamed_descriptions(&admin, &partitions);
        while let Some((partition, stats)) = all.next().await? {
            put_ledger(&mut out, &admin, partition, stats).await?;
        }
        Ok(out)
    })
    .await
}

pub(super) async fn partitioned_internal(
    State(admin): State<Admin>,
    target: Target,
) -> Api<Response> {
    let topic = partitioned(&admin, &target)?;
    respond(|mut out| async move {
        let mut all = streamed_descriptions(&admin, &topic.partitions);
        out.field("metadata", json!({ "partitions": topic.partitions.len() }));
        out.begin_object("partitions");
        while let Some((partition, stats)) = all.next().await? {
            out.begin_object(&topic.name.partition(partition.index).to_string());
            put_ledger(&mut out, &admin, partition, stats).await?;
            out.end_object().await?;
        }
        out.end_object().await?;
        Ok(out)
    })
    .await
}
