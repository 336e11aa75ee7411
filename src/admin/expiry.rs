//! Deletes the subscriptions and the topics that have been unused for as long as their policies allow. A topic is looked
//! after by the broker that has its first partition.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::Admin;
use super::api::subscriptions::delete_subscription;
use crate::catalog::{Change, Placement, Snapshot, is_coordinator_topic};
use crate::cluster::next_beat;
use crate::engine::AdminOp;
use crate::engine::replication::cluster_of;
use crate::types::error::quoted;
use crate::types::policy::{Policies, TopicExpiry};
use crate::types::{Offset, Refusal, TopicName};

const LOOK_EVERY_MS: u64 = 1000;
/// A topic is looked at four times within its shortest limit, and at least this often.
const LONGEST_PAUSE_MS: u64 = 300_000;

/// The shortest of the limits on disuse, if there is one.
fn shortest_limit_ms(policies: &Policies) -> Option<u64> {
    let limits =
        [policies.subscription_expiry_ms, policies.topic_expiry.map(|expiry| expiry.unused_ms)];
    limits.into_iter().flatten().filter(|limit_ms| *limit_ms > 0).min()
}

/// AMQP's queues have an expiry of their own. What is unused on a geo-replicated topic may be in use on another cluster, and
/// its consumers may fail over.
fn is_subject(catalog: &Snapshot, name: &TopicName) -> bool {
    !catalog.is_router(name)
        && !catalog.is_declared(name)
        && !is_coordinator_topic(name)
        && catalog.replicas(name).next().is_none()
}

/// The topics that have a limit on disuse.
async fn watched(catalog: &Snapshot) -> Vec<TopicName> {
    let mut names = Vec::new();
    for (namespace, own) in catalog.all_namespaces() {
        for (name, topic) in catalog.topics(namespace) {
            if shortest_limit_ms(&topic.policies.over(own.policies)).is_some()
                && is_subject(catalog, name)
            {
                names.push(name.clone());
            }
            tokio::task::coop::consume_budget().await;
        }
    }
    names
}

pub(super) async fn enforce(admin: &Admin) -> Infallible {
    let (mut revision, mut last_looks) = (None, HashMap::<TopicName, Option<Instant>>::new());
    loop {
        next_beat(LOOK_EVERY_MS).await;
        let (latest, began) = (admin.catalog.revision(), Instant::now());
        if revision.replace(latest) != Some(latest) {
            let names = watched(&admin.catalog.snapshot()).await.into_iter();
            last_looks = names
                .map(|name| (name.clone(), last_looks.get(&name).copied().flatten()))
                .collect();
        }
        // With very many topics and a catalog that keeps changing, this keeps the search to a small part of the thread.
        let rest = began.elapsed() * 50;
        for (name, last_look) in &mut last_looks {
            let policies = admin.catalog.snapshot().policies(name);
            let pause = Duration::from_millis(
                (shortest_limit_ms(&policies).unwrap_or(u64::MAX) / 4).min(LONGEST_PAUSE_MS),
            );
            if last_look.is_none_or(|at| at.elapsed() >= pause) {
                *last_look = Some(Instant::now());
                if let Err(refusal) = review(admin, name, policies).await {
                    tracing::debug!("nothing more of {name} expires for now: {refusal}");
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        tokio::time::sleep(rest).await;
    }
}

/// What a topic's partitions have in common.
struct Disuse {
    /// The time since any partition was used, or zero if one has messages.
    topic_ms: u64,
    has_subscriptions: bool,
    /// The time since each durable subscription was used on any partition.
    subscriptions_ms: BTreeMap<String, u64>,
    ends: Vec<(Placement, Offset)>,
}

async fn measure(admin: &Admin, partitions: &[Placement]) -> Result<Disuse, Refusal> {
    let mut disuse = Disuse {
        topic_ms: u64::MAX,
        has_subscriptions: false,
        subscriptions_ms: BTreeMap::new(),
        ends: Vec::new(),
    };
    let mut all = admin.descriptions(partitions);
    while let Some((partition, stats)) = all.next().await? {
        let is_empty = stats.retained_messages() + stats.compacted_messages == 0;
        disuse.topic_ms = disuse.topic_ms.min(if is_empty { stats.activity.unused_ms } else { 0 });
        disuse.ends.push((partition, stats.end_offset));
        disuse.has_subscriptions |= !stats.subscriptions.is_empty();
        for one in stats
            .subscriptions
            .into_iter()
            .filter(|one| one.is_durable && cluster_of(&one.name).is_none())
        {
            let has_dead_letters = one.queue.is_some_and(|queue| queue.letters > 0);
            let least_ms = disuse.subscriptions_ms.entry(one.name).or_insert(u64::MAX);
            *least_ms = (*least_ms).min(if has_dead_letters { 0 } else { one.activity.unused_ms });
        }
    }
    Ok(disuse)
}

async fn review(admin: &Admin, name: &TopicName, policies: Policies) -> Result<(), Refusal> {
    let catalog = admin.catalog.snapshot();
    let partitions = catalog.resolve(name)?.partitions;
    if !catalog.serves(partitions[0].shard) || !is_subject(&catalog, name) {
        return Ok(());
    }
    // A binding needs its topic.
    let may_be_deleted = catalog.check_unbound(name).is_ok();
    drop(catalog);
    let disuse = measure(admin, &partitions).await?;
    let TopicExpiry { unused_ms, despite_subscriptions } =
        policies.topic_expiry.unwrap_or_default();
    if may_be_deleted
        && (1..=disuse.topic_ms).contains(&unused_ms)
        && (despite_subscriptions || !disuse.has_subscriptions)
    {
        return delete_topic(admin, name, &disuse.ends).await;
    }
    let limit_ms = policies.subscription_expiry_ms.unwrap_or(0);
    for (subscription, _) in
        disuse.subscriptions_ms.iter().filter(|(_, own_ms)| (1..=**own_ms).contains(&limit_ms))
    {
        delete_subscription(admin, name, subscription, false).await?;
        tracing::info!(
            "subscription {} of {name} has been unused for too long, and is deleted",
            quoted(subscription)
        );
    }
    Ok(())
}

/// Producers are shut out first, so that no message is acknowledged between the last look and the deletion.
async fn delete_topic(
    admin: &Admin,
    name: &TopicName,
    ends: &[(Placement, Offset)],
) -> Result<(), Refusal> {
    let retire = async |is_on: bool| {
        let calls = ends
            .iter()
            .map(|(one, end)| admin.run_on(*one, AdminOp::Retire { end: is_on.then_some(*end) }));
        join_all(Vec::from_iter(calls)).await.into_iter().try_for_each(|answer| answer.map(drop))
    };
    if let Err(refusal) = retire(true).await {
        return retire(false).await.and(Err(refusal));
    }
    let partitions = ends.iter().map(|(one, _)| one.id).collect();
    admin.change(Change::DeleteTopicOf(name.clone(), partitions)).await?;
    tracing::info!("{name} has been unused for too long, and is deleted");
    Ok(())
}
