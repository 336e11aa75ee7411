//! Presents a Kafka group as a subscription of a whole topic, for statistics and admin changes.
//!
//! A group has a position on all partitions of a topic if it has a commit on any of them, or a member
//! that subscribes to the topic. On a partition without a commit, the position is the first offset.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::admin::api::subscriptions;
use crate::admin::kafka::coordinators;
use crate::admin::{Admin, answer};
use crate::catalog::members::between_brokers;
use crate::catalog::{Placement, Resolved};
use crate::cluster::PeerRequest;
use crate::cluster::messages::Readers;
use crate::coordinator::{Group, GroupId, GroupType, Member};
use crate::engine::entries::ClientInfo;
use crate::engine::{AdminOp, ConsumerStats, PartitionStats, SubscriptionStats};
use crate::protocol::kafka::topic_name;
use crate::types::error::quoted;
use crate::types::{ErrorCode, PartitionId, Refusal, ShardId, TopicName};

/// The limit on groups times partitions for one topic. Further groups are shown only on partitions
/// where they have commits.
const MAX_PAIRS: u64 = 500_000;
/// How long statistics wait for a shard to list its groups.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

impl Readers {
    fn new(members: &[Member], topic: &str) -> Self {
        let mut readers = Self::default();
        for member in members {
            let indexes = member.partitions_of(topic);
            readers.is_reading |=
                !indexes.is_empty() || member.profile.topics().any(|one| one == topic);
            let place = readers.members.len() as u32;
            readers.members.extend((!indexes.is_empty()).then(|| as_consumer(member)));
            readers.assigned.extend(indexes.into_iter().map(|index| (index, place)));
        }
        readers.assigned.sort_unstable();
        readers
    }

    fn of(&self, partition: Placement) -> Option<ConsumerStats> {
        let at = self.assigned.binary_search_by_key(&partition.index, |(index, _)| *index).ok()?;
        self.members.get(self.assigned[at].1 as usize).cloned()
    }
}

/// The groups of one topic.
#[derive(Default)]
pub struct TopicGroups {
    readers: BTreeMap<String, Readers>,
    partition_count: u64,
}

impl TopicGroups {
    pub fn count(&self) -> usize {
        self.readers.len()
    }

    /// Adds every group to the partition's statistics, with the member assigned to the partition.
    pub fn complete(&self, partition: Placement, stats: &mut PartitionStats) {
        let present = stats.subscriptions.iter().map(|one| &one.name);
        let missing = uncommitted_groups(self.readers.keys(), self.partition_count, present);
        let at_start = |name| SubscriptionStats { name, ..stats.uncommitted_group.clone() };
        stats.subscriptions.extend(missing.into_iter().map(at_start));
        for one in stats.subscriptions.iter_mut().filter(|one| one.is_group) {
            one.consumers.extend(self.readers.get(&one.name).and_then(|all| all.of(partition)));
        }
    }
}

/// The `groups` of a topic to add to a partition on which only the `present` groups have commits.
pub fn uncommitted_groups<'a>(
    groups: impl Iterator<Item = &'a String>,
    partition_count: u64,
    present: impl Iterator<Item = &'a String>,
) -> Vec<String> {
    let present = foldhash::HashSet::from_iter(present);
    let most = MAX_PAIRS / partition_count.max(1);
    groups.take(most as usize).filter(|name| !present.contains(name)).cloned().collect()
}

fn as_consumer(Member { profile, .. }: &Member) -> ConsumerStats {
    let peer = ClientInfo {
        address: profile.client_host.as_str().into(),
        since_ms: profile.joined_at_ms,
        ..ClientInfo::default()
    };
    ConsumerStats {
        name: profile.instance_id.as_ref().unwrap_or(&profile.client_id).clone(),
        peer: Some(Arc::new(peer)),
        ..ConsumerStats::default()
    }
}

/// The groups that have commits on a shard's partitions whose names start with `prefix`: all, or
/// only one.
pub(super) async fn groups_on_shard(
    admin: &Admin,
    shard: ShardId,
    prefix: &str,
    only: Option<&str>,
) -> Result<Vec<(String, PartitionId)>, Refusal> {
    let prefix = prefix.to_owned();
    let only = only.map(str::to_owned);
    match admin.other_owner(shard)? {
        None => answer(move |reply| admin.cores.groups(shard, prefix, only, reply)).await,
        Some(owner) => admin.ask(&owner, &PeerRequest::Groups(shard, prefix, only)).await,
    }
}

/// The groups of each topic with several partitions whose name starts with `prefix`. A shard that
/// does not answer counts as having none.
pub(in crate::admin) async fn groups_by_topic(
    admin: &Admin,
    shards: impl IntoIterator<Item = ShardId>,
    prefix: &str,
) -> BTreeMap<TopicName, BTreeSet<String>> {
    let asked = shards.into_iter().map(|shard| {
        tokio::time::timeout(LIST_TIMEOUT, groups_on_shard(admin, shard, prefix, None))
    });
    let found = join_all(Vec::from_iter(asked)).await;
    let catalog = admin.catalog.snapshot();
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, id) in found.into_iter().flatten().flatten().flatten() {
        let Some(partition) = catalog.partition(id) else { continue };
        let count = catalog.topic(&partition.topic).map_or(0, |topic| topic.partition_count());
        if count > 1 {
            groups.entry(TopicName::clone(&partition.topic)).or_default().insert(name);
        }
    }
    groups
}

/// A topic, a group, and how many of the group's members subscribe to the topic.
type Subscriber = (TopicName, String, u64);

/// Calls `visit` with each topic that each member subscribes to. A share group is left out, since it
/// has a real subscription.
fn each_subscribed_topic(group: &Group, mut visit: impl FnMut(&str)) {
    match group {
        Group::Classic(group) => {
            group.members().values().flat_map(|member| member.profile.topics()).for_each(visit)
        }
        Group::Modern(group) if group.kind() == GroupType::Share => {}
        Group::Modern(group) => {
            for member in group.members().values() {
                if member.subscription.pattern.is_empty() {
                    member.subscription.names.iter().for_each(|name| visit(name));
                } else {
                    group.as_classic(member).profile.topics().for_each(&mut visit);
                }
            }
        }
    }
}

/// The groups on one shard of this broker whose members subscribe to any topic, or to `only`.
pub(in crate::admin) async fn local_subscribers(
    admin: &Admin,
    shard: ShardId,
    only: Option<TopicName>,
) -> Result<Vec<Subscriber>, Refusal> {
    let found = coordinators::on_coordinator(admin, shard, move |coordinator, _| {
        let (namespace, mut found) = (only.as_ref().map(TopicName::namespace), Vec::new());
        let groups = coordinator.groups(namespace.map(|name| name.tenant()));
        for (id, group) in groups.filter(|(id, _)| namespace.is_none_or(|one| *one == id.namespace))
        {
            let mut counts = BTreeMap::<String, u64>::new();
            each_subscribed_topic(group, |name| {
                if only.as_ref().is_none_or(|topic| topic.local() == name) {
                    *counts.entry(name.into()).or_default() += 1;
                }
            });
            found.extend(counts.into_iter().filter_map(|(name, members)| {
                Some((topic_name(&id.namespace, &name).ok()?, id.name.clone(), members))
            }));
        }
        found
    });
    found.await.map_err(|_| between_brokers(shard))
}

/// For every topic, or for `only`, the groups whose members subscribe to it, with the number of those
/// members. A shard that does not answer counts as having no groups.
pub(in crate::admin) async fn subscribers(
    admin: &Admin,
    only: Option<&TopicName>,
) -> BTreeMap<TopicName, BTreeMap<String, u64>> {
    let on_shard = async |shard| match admin.other_owner(shard)? {
        Some(owner) => admin.ask(&owner, &PeerRequest::Subscribers(shard, only.cloned())).await,
        None => local_subscribers(admin, shard, only.cloned()).await,
    };
    let catalog = admin.catalog.snapshot();
    let shards = (0..catalog.broker.shards).map(ShardId);
    let asked = shards.map(|shard| tokio::time::timeout(LIST_TIMEOUT, on_shard(shard)));
    let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
    let found = join_all(Vec::from_iter(asked)).await.into_iter().flatten().flatten().flatten();
    for (topic, name, members) in found.filter(|(topic, ..)| !catalog.is_router(topic)) {
        groups.entry(topic).or_default().insert(name, members);
    }
    groups
}

fn group_shard(admin: &Admin, topic: &TopicName, name: &str) -> ShardId {
    admin.catalog.snapshot().group_shard(&GroupId::new(topic.namespace(), name))
}

/// The members that read the topic, for groups that are all on one shard of this broker.
pub(in crate::admin) async fn local_readers(
    admin: &Admin,
    topic: &TopicName,
    names: BTreeSet<String>,
) -> Result<BTreeMap<String, Readers>, Refusal> {
    let Some(first) = names.first() else { return Ok(BTreeMap::new()) };
    let shard = group_shard(admin, topic, first);
    let ids = Vec::from_iter(names.iter().map(|name| GroupId::new(topic.namespace(), name)));
    let found = coordinators::on_coordinator(admin, shard, move |coordinator, _| {
        Vec::from_iter(ids.iter().map(|id| coordinator.group(id).map(Group::copy_members)))
    });
    let members = found.await.map_err(|_| between_brokers(shard))?;
    let readers =
        members.into_iter().map(|all| Readers::new(&all.unwrap_or_default(), topic.local()));
    Ok(names.into_iter().zip(readers).collect())
}

/// Like `local_readers`, for groups that are all on `shard`, wherever that is.
async fn readers(
    admin: &Admin,
    shard: ShardId,
    topic: &TopicName,
    names: BTreeSet<String>,
) -> Result<BTreeMap<String, Readers>, Refusal> {
    match admin.other_owner(shard)? {
        Some(owner) => admin.ask(&owner, &PeerRequest::Readers(topic.clone(), names)).await,
        None => local_readers(admin, topic, names).await,
    }
}

/// The groups of the partition's topic, with their members.
pub(in crate::admin) async fn topic_groups(
    admin: &Admin,
    partition: Placement,
    stats: &PartitionStats,
) -> TopicGroups {
    let catalog = admin.catalog.snapshot();
    let found = catalog.partition(partition.id);
    let Some((name, Ok(topic))) = found.map(|one| (&*one.topic, catalog.topic(&one.topic))) else {
        return TopicGroups::default();
    };
    let groups = stats.subscriptions.iter().filter(|one| one.is_group);
    let mut names = BTreeSet::from_iter(groups.map(|one| one.name.clone()));
    if topic.partition_count() > 1 {
        let shards = BTreeSet::from_iter(topic.partitions().map(|one| one.shard));
        let mut found = groups_by_topic(admin, shards, &name.to_string()).await;
        names.extend(found.remove(name).unwrap_or_default());
    }
    names.extend(subscribers(admin, Some(name)).await.remove(name).unwrap_or_default().into_keys());
    with_readers(admin, name, topic.partition_count().into(), names).await
}

async fn with_readers(
    admin: &Admin,
    topic: &TopicName,
    partition_count: u64,
    names: BTreeSet<String>,
) -> TopicGroups {
    let mut by_shard = BTreeMap::<_, BTreeSet<_>>::new();
    for name in names {
        by_shard.entry(group_shard(admin, topic, &name)).or_default().insert(name);
    }
    let asked = by_shard.into_iter().map(async |(shard, names)| {
        let found = readers(admin, shard, topic, names.clone()).await;
        // While a shard has no coordinator, its groups have no members.
        found.unwrap_or_else(|_| names.into_iter().map(|name| (name, Readers::default())).collect())
    });
    let readers = join_all(Vec::from_iter(asked)).await.into_iter().flatten().collect();
    TopicGroups { readers, partition_count }
}

/// Whether `name` is a Kafka group. `stats` describe the partitions of `topic`, which may be a
/// single partition of a larger topic.
async fn is_group(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
    stats: &[PartitionStats],
) -> Result<bool, Refusal> {
    let kind = |all: &[PartitionStats]| {
        all.iter().flat_map(|one| &one.subscriptions).map(|one| one.is_group).max()
    };
    let whole = admin.catalog.snapshot().resolve(&topic.name.whole())?;
    let stored = match kind(stats) {
        None if whole.partitions.len() > topic.partitions.len() => {
            kind(&admin.describe_only(&whole.partitions, Some(name)).await?)
        }
        known => known,
    };
    Ok(match stored {
        Some(is_group) => is_group,
        None => {
            subscribers(admin, Some(&whole.name)).await.values().any(|all| all.contains_key(name))
        }
    })
}

/// One subscription or group, on each of the partitions that has it.
pub(in crate::admin) async fn describe_subscription(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
) -> Result<Vec<(Placement, SubscriptionStats)>, Refusal> {
    let all = admin.describe_only(&topic.partitions, Some(name)).await?;
    let names = is_group(admin, topic, name, &all).await?.then(|| name.into());
    let groups = with_readers(admin, &topic.name.whole(), 1, names.into_iter().collect()).await;
    let found = topic.partitions.iter().zip(all).filter_map(|(partition, mut stats)| {
        groups.complete(*partition, &mut stats);
        Some((*partition, stats.subscriptions.pop()?))
    });
    Ok(found.collect())
}

/// Refuses a change to a group whose members read the topic, since their next commit would undo it.
/// Returns the partitions of `topic` where the group has no commit, and none if the name is not a
/// group's.
pub(in crate::admin) async fn check_group_is_idle(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
) -> Result<Vec<Placement>, Refusal> {
    let all = admin.describe_only(&topic.partitions, Some(name)).await?;
    let whole = topic.name.whole();
    if !is_group(admin, topic, name, &all).await? {
        return Ok(Vec::new());
    }
    let readers = readers(admin, group_shard(admin, &whole, name), &whole, [name.into()].into());
    if readers.await?.values().any(|one| one.is_reading) {
        let message =
            format!("the Kafka group {} is reading {whole}; stop its members first", quoted(name));
        return Err(Refusal::new(ErrorCode::InUse, message));
    }
    let uncommitted =
        topic.partitions.iter().zip(all).filter(|(_, stats)| stats.subscriptions.is_empty());
    Ok(uncommitted.map(|(partition, _)| *partition).collect())
}

/// If `name` is a group, gives it a commit on every partition of `topic`. Call this before a
/// seek, so that each partition has a commit to move.
pub(in crate::admin) async fn prepare_group_move(
    admin: &Admin,
    topic: &Resolved,
    name: &str,
) -> Result<(), Refusal> {
    let partitions = check_group_is_idle(admin, topic, name).await?;
    let commit = |_| AdminOp::Commit { name: name.into(), place: Some((0, String::new())) };
    let uncommitted = Resolved { partitions, ..topic.clone() };
    subscriptions::on_partitions(admin, &uncommitted, ErrorCode::NotFound, commit).await.map(drop)
}
