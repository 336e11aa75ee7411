//! The catalog at one moment. Cloning it is cheap, since its maps share what has not changed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rpds::{HashTrieMapSync, RedBlackTreeMapSync, RedBlackTreeSetSync};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::budgets::LIMITS_KEY;
use super::owners::Owners;
use super::permissions::Grants;
use super::pools::Pool;
use super::queues::{self, QueueRecord};
use super::routers::Router;
use super::schemas::Schemas;
use super::store::Writes;
use super::store::is_dependent;
use super::store::{Items, StoreError};
use super::tenancy::{Cluster, Namespace, Tenant};
use super::topic_config::{DEFAULT_THRESHOLD_BYTES, TopicConfig};
use super::topology::{TOPOLOGY_KEY, Topology};
use super::users::DECOY_KEY;
use super::{Change, MoveRecord, kafka};
use crate::auth::users::Users;
use crate::engine::queue::policy::Settings;
use crate::quota::{Budget, Level, Limits, RateLimiter};
use crate::types::error::quoted;
use crate::types::policy::broker::BrokerPolicies;
use crate::types::policy::{Cleanup, Policies, Retention, Rules};
use crate::types::{NamespaceName, PartitionId, Placement, Refusal, ShardId, TopicName, key_hash};

pub const BROKER_KEY: &str = "broker";
pub const POLICIES_KEY: &str = "policies";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BrokerRecord {
    /// The number of main shards, which belong to no named pool.
    pub shards: u32,
    /// The first partition id. It is random, so that a client or a shard of another catalog is not
    /// mistaken for one of this catalog.
    pub first_partition: u64,
    /// Partition ids are never reused.
    pub next_partition: u64,
    /// Counts partition moves, so that a shard can detect a catalog that predates a move.
    pub moves: u64,
}

impl BrokerRecord {
    /// Whether this catalog has ever had the partition.
    pub fn has_issued(&self, partition: PartitionId) -> bool {
        (self.first_partition..self.next_partition).contains(&partition.0)
    }
}

/// A topic's properties: key-value pairs that its users define.
pub type Labels = BTreeMap<String, String>;

/// Partitions that were made together, and so have consecutive ids.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub first_id: u64,
    /// The shard of each partition.
    pub shards: Vec<u32>,
    /// The subscriptions that the topic had when these partitions were added.
    pub subscriptions: Arc<[(String, Settings)]>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Topic {
    pub partitioned: bool,
    pub extents: Vec<Extent>,
    pub policies: Policies,
    #[serde(default, rename = "kafka", skip_serializing_if = "TopicConfig::is_empty")]
    pub config: TopicConfig,
    pub properties: Labels,
    #[serde(default, skip_serializing_if = "Grants::is_empty")]
    pub grants: Grants,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// The subscriptions whose positions are geo-replicated, whatever the policy says.
    #[serde(default, skip_serializing_if = "std::collections::BTreeSet::is_empty")]
    pub replicated_positions: std::collections::BTreeSet<String>,
    /// Present if the topic was declared as an AMQP queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<Arc<QueueRecord>>,
    /// The topic's budget, present once the topic has had limits.
    #[serde(skip)]
    pub budget: Option<Arc<Budget>>,
}

impl Topic {
    /// Whether Kafka clients see the topic as compacted.
    pub fn compacts(&self) -> bool {
        self.config.compacts(&self.policies)
    }

    pub fn partitions(&self) -> impl Iterator<Item = Placement> {
        let all = self.extents.iter().flat_map(|extent| (extent.first_id..).zip(&extent.shards));
        all.zip(0..).map(|((id, shard), index)| Placement {
            id: PartitionId(id),
            shard: ShardId(*shard),
            index,
        })
    }

    pub fn partition(&self, index: u32) -> Option<Placement> {
        let mut within = index as usize;
        for extent in &self.extents {
            if let Some(shard) = extent.shards.get(within) {
                return Some(Placement {
                    id: PartitionId(extent.first_id + within as u64),
                    shard: ShardId(*shard),
                    index,
                });
            }
            within -= extent.shards.len();
        }
        None
    }

    pub fn partition_count(&self) -> u32 {
        self.extents.iter().map(|extent| extent.shards.len() as u32).sum()
    }
}

#[derive(Debug)]
pub struct PartitionRecord {
    pub name: Arc<str>,
    pub shard: ShardId,
    pub topic: Arc<TopicName>,
    /// The partition's index, if the topic is partitioned.
    pub index: Option<u32>,
    pub inherited: Arc<[(String, Settings)]>,
    /// The limiters for the per-partition rate limits. Producers on any core clone them when they
    /// open.
    pub(super) publish_meters: Mutex<Box<[RateLimiter]>>,
}

/// What a name stands for: a topic's partitions, or one of them.
#[derive(Clone, Debug)]
pub struct Resolved {
    pub name: TopicName,
    pub partitioned: bool,
    pub partitions: Vec<Placement>,
}

impl Resolved {
    /// The partition count as Pulsar reports it: zero for a non-partitioned topic.
    pub fn partition_count(&self) -> u32 {
        if self.partitioned { self.partitions.len() as u32 } else { 0 }
    }
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub broker: BrokerRecord,
    /// `None` until the first start of a release that stores them.
    pub broker_policies: Option<BrokerPolicies>,
    /// The name of the cluster that the broker was started as, which is not stored.
    pub(super) here: String,
    pub(super) owner_table: Option<Arc<Owners>>,
    /// Present in a replicated cluster.
    pub topology: Option<Arc<Topology>>,
    pub(super) moves: RedBlackTreeMapSync<PartitionId, MoveRecord>,
    pub(super) budget: Arc<Budget>,
    pub(super) tenants: RedBlackTreeMapSync<String, Tenant>,
    pub(super) clusters: RedBlackTreeMapSync<String, Cluster>,
    pub(super) pools: RedBlackTreeMapSync<String, Pool>,
    pub(super) namespaces: RedBlackTreeMapSync<NamespaceName, Namespace>,
    pub schemas: Schemas,
    pub kafka: kafka::KafkaRecords,
    pub users: Users,
    pub(super) routers: RedBlackTreeMapSync<TopicName, Router>,
    /// The routers whose tables must be rebuilt.
    pub(super) changed_routers: Vec<TopicName>,
    pub(super) topics: RedBlackTreeMapSync<TopicName, Topic>,
    pub(super) queue_policies: RedBlackTreeMapSync<NamespaceName, queues::Policies>,
    pub(super) temporary_queues: RedBlackTreeSetSync<TopicName>,
    /// Partition counts, keyed by the account id of a namespace, a tenant or the broker.
    pub(super) partition_counts: HashTrieMapSync<u32, u64>,
    partitions: HashTrieMapSync<PartitionId, PartitionRecord>,
    /// Queues that are declared alike share one copy of their subscription's settings.
    last_inherited: Arc<[(String, Settings)]>,
}

impl Snapshot {
    pub fn of(items: Items) -> Result<Self, StoreError> {
        let mut snapshot = Self::default();
        let (topics, others): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|(key, _)| is_dependent(key));
        for (key, value) in others.into_iter().chain(topics) {
            snapshot.apply(&key, Some(&value), &mut Vec::new()).map_err(StoreError::Unreadable)?;
        }
        snapshot.arrange_routers();
        Ok(snapshot)
    }

    /// The catalog as the cluster of this name would see it.
    pub fn named(self, cluster_name: &str) -> Self {
        Self { here: cluster_name.into(), ..self }
    }

    /// What the catalog would be after a change. Nothing is stored.
    pub fn after(&self, change: Change) -> Result<Self, Refusal> {
        let mut next = self.clone();
        next.apply_plan(&change.plan(self)?, &mut Vec::new());
        Ok(next)
    }

    /// Makes a change to the items of a catalog that is not open.
    pub fn change_items(items: &mut Items, change: Change) -> Result<(), String> {
        let snapshot = Self::of(items.clone()).map_err(|error| error.to_string())?;
        super::apply_writes(items, change.plan(&snapshot).map_err(|refusal| refusal.message)?);
        Ok(())
    }

    pub fn tenants(&self) -> impl Iterator<Item = &String> {
        self.tenants.keys()
    }

    pub fn tenant(&self, name: &str) -> Result<&Tenant, Refusal> {
        self.tenants.get(name).ok_or_else(|| {
            Refusal::not_found(format!(
                "tenant {} does not exist; create it with `geminga tenants create`",
                quoted(name)
            ))
        })
    }

    pub fn namespaces<'a>(&'a self, tenant: &'a str) -> impl Iterator<Item = &'a NamespaceName> {
        self.namespaces.keys().filter(move |namespace| namespace.tenant() == tenant)
    }

    pub fn namespace(&self, name: &NamespaceName) -> Result<&Namespace, Refusal> {
        self.tenant(name.tenant())?;
        self.namespaces.get(name).ok_or_else(|| {
            Refusal::not_found(format!(
                "namespace {name} does not exist; create it with `geminga namespaces create`"
            ))
        })
    }

    pub fn topics<'a>(
        &'a self,
        namespace: &'a NamespaceName,
    ) -> impl Iterator<Item = (&'a TopicName, &'a Topic)> {
        self.topics
            .range(TopicName::bound(namespace, false, "")..)
            .take_while(move |(name, _)| name.namespace() == namespace)
    }

    pub fn topic(&self, name: &TopicName) -> Result<&Topic, Refusal> {
        self.topics.get(name).ok_or_else(|| {
            let missing = self.namespace(name.namespace()).err();
            missing.unwrap_or_else(|| Refusal::not_found(format!("topic {name} does not exist")))
        })
    }

    pub fn resolve(&self, name: &TopicName) -> Result<Resolved, Refusal> {
        let Some((whole, index)) = name.as_partition() else {
            let topic = self.topic(name)?;
            return Ok(Resolved {
                name: name.clone(),
                partitioned: topic.partitioned,
                partitions: topic.partitions().collect(),
            });
        };
        let topic = self.topic(&whole)?;
        let partition = topic.partition(index).filter(|_| topic.partitioned);
        let partition = partition
            .ok_or_else(|| Refusal::not_found(format!("topic {whole} has no partition {index}")))?;
        Ok(Resolved { name: name.clone(), partitioned: false, partitions: vec![partition] })
    }

    /// The policies in force for a topic or a partition, which need not exist. None of them is
    /// unset.
    pub fn policies(&self, name: &TopicName) -> Policies {
        self.topic_and_policies(name).1
    }

    fn topic_and_policies(&self, name: &TopicName) -> (Option<&Topic>, Policies) {
        let whole = name.as_partition().map(|(whole, _)| whole);
        let topic = self.topics.get(whole.as_ref().unwrap_or(name));
        let own = topic.map(|topic| topic.policies).unwrap_or_default();
        let namespace = self.namespaces.get(name.namespace()).map(|found| found.policies);
        let mut applied = own.over(namespace.unwrap_or_default()).over(self.defaults());
        if topic.is_some_and(Topic::compacts) && !applied.has_compaction_threshold() {
            applied.compaction_threshold_bytes = Some(DEFAULT_THRESHOLD_BYTES);
        }
        (topic, applied)
    }

    /// The broker's default policies, which apply unless a namespace or topic overrides them. None
    /// of them is unset.
    pub fn defaults(&self) -> Policies {
        self.broker_policies.unwrap_or_default().to_policies()
    }

    pub fn all_namespaces(&self) -> impl Iterator<Item = (&NamespaceName, &Namespace)> {
        self.namespaces.iter()
    }

    /// Every topic of every namespace.
    pub fn all_topics(&self) -> impl Iterator<Item = (&TopicName, &Topic)> {
        self.topics.iter()
    }

    /// The ids in a range that may belong to partitions, in order. A recovery skips millions of ids.
    pub(super) fn partitions_among(&self, ids: std::ops::Range<u64>) -> Vec<PartitionId> {
        if ids.end.saturating_sub(ids.start) <= self.partitions.size() as u64 {
            return ids.map(PartitionId).collect();
        }
        let mut found =
            Vec::from_iter(self.partitions.keys().copied().filter(|id| ids.contains(&id.0)));
        found.sort_unstable();
        found
    }

    pub fn partition_names_by_shard(&self) -> BTreeMap<ShardId, Vec<&str>> {
        let mut names = BTreeMap::<_, Vec<_>>::new();
        let partitions = self.all_topics().flat_map(|(_, topic)| topic.partitions());
        for found in partitions.filter_map(|one| self.partition(one.id)) {
            names.entry(found.shard).or_default().push(&*found.name);
        }
        names
    }

    pub fn rules(&self, topic: &TopicName) -> Rules {
        let (found, policies) = self.topic_and_policies(topic);
        Rules {
            deduplicates: policies.deduplication == Some(true),
            requires_encryption: policies.encryption_required == Some(true),
            requires_schema: policies.schema_required == Some(true)
                && self.schemas.latest(topic).is_some(),
            routes: self.is_router(topic),
            replicas: self
                .replicas(topic)
                .fold(0, |sum, name| (sum ^ key_hash(name.as_bytes())).rotate_left(1) | 1),
            requires_subscription: policies.subscription_creation == Some(false),
            retention: match found {
                Some(found) if found.config.keeps_everything() => Retention::default(),
                _ => policies.retention.limits().normal(),
            },
            has_own_ttl: found.is_some_and(|found| found.policies.message_ttl_ms.is_some()),
            cleanup: found.map_or_else(Cleanup::default, |found| {
                found.config.cleanup(&found.policies, &policies)
            }),
            uses_log_append_time: found
                .is_some_and(|found| found.config.batch_settings().uses_log_append_time),
            message_ttl_ms: policies.message_ttl_ms.filter(|ttl_ms| *ttl_ms > 0),
            compaction_threshold_bytes: policies
                .compaction_threshold_bytes
                .filter(|bytes| *bytes > 0),
        }
    }

    /// The partition count that auto-creation would give a topic of this name, or `None` for a
    /// non-partitioned topic.
    pub fn creation(&self, name: &TopicName) -> Result<Option<u32>, Refusal> {
        self.namespace(name.namespace())?;
        match self.policies(name).topic_creation {
            _ if name.as_partition().is_some() => Err(self
                .resolve(name)
                .err()
                .unwrap_or_else(|| Refusal::not_found(format!("{name} is a partition")))),
            Some(creation) if creation.allowed => Ok(creation.partitions),
            _ => Err(Refusal::not_found(format!(
                "topic {name} does not exist, and its namespace creates none on first use; create it first"
            ))),
        }
    }

    /// The shard on which a topic that does not exist yet will be placed, for clients that must
    /// connect before they can create it.
    pub fn promised_shard(&self, name: &TopicName) -> ShardId {
        let pool = self.pool_of(name.namespace());
        pool.shard(key_hash(name.to_string().as_bytes()) % pool.shards)
    }

    /// Each partition of the namespace's topics whose names start with `prefix`, in one domain or
    /// both. Routers are left out.
    pub fn partitions_in<'a>(
        &'a self,
        namespace: &'a NamespaceName,
        persistent: Option<bool>,
        prefix: &'a str,
    ) -> impl Iterator<Item = &'a PartitionRecord> {
        let domains = [false, true]
            .into_iter()
            .filter(move |one| persistent.is_none_or(|wanted| wanted == *one));
        let topics = domains.flat_map(move |persistent| {
            self.topics.range(TopicName::bound(namespace, persistent, prefix)..).take_while(
                move |(name, _)| {
                    name.namespace() == namespace
                        && name.is_persistent() == persistent
                        && name.local().starts_with(prefix)
                },
            )
        });
        topics
            .filter(|(name, _)| !self.is_router(name))
            .flat_map(|(_, topic)| topic.partitions())
            .filter_map(|one| self.partition(one.id))
    }

    pub fn partition(&self, id: PartitionId) -> Option<&PartitionRecord> {
        self.partitions.get(&id)
    }

    /// Whether the shard must keep its data for a partition. An id that the catalog never issued
    /// does not count as a deleted partition.
    pub fn keeps_on(&self, shard: ShardId, id: PartitionId) -> bool {
        self.partition(id).is_some_and(|found| found.shard == shard) || !self.broker.has_issued(id)
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.size()
    }

    /// Sets or removes one key of the store, and adds to `deleted` the partitions that this
    /// deletes.
    pub(super) fn apply(
        &mut self,
        key: &str,
        value: Option<&RawValue>,
        deleted: &mut Vec<PartitionId>,
    ) -> Result<(), String> {
        self.apply_item(key, value, deleted)
            .map_err(|error| format!("the catalog's item {} cannot be read: {error}", quoted(key)))
    }

    /// Like `apply`, for all the writes of a change that was planned on this snapshot.
    pub(super) fn apply_plan(&mut self, writes: &Writes, deleted: &mut Vec<PartitionId>) {
        for (key, value) in writes {
            self.apply(key, value.as_deref(), deleted).expect("a plan writes what can be read");
        }
    }

    fn apply_item(
        &mut self,
        key: &str,
        value: Option<&RawValue>,
        deleted: &mut Vec<PartitionId>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        match (key.split_once('/').unwrap_or((key, "")), value) {
            ((BROKER_KEY, ""), Some(value)) => self.broker = serde_json::from_str(value.get())?,
            ((POLICIES_KEY, ""), Some(value)) => {
                self.broker_policies = Some(serde_json::from_str(value.get())?)
            }
            ((LIMITS_KEY, ""), Some(value)) => {
                let limits = serde_json::from_str(value.get())?;
                self.budget = Budget::after(Some(&self.budget), Level::Broker, &limits);
            }
            ((TOPOLOGY_KEY, ""), Some(value)) => {
                self.topology = Some(serde_json::from_str(value.get())?)
            }
            (("moves", id), Some(value)) => {
                self.moves.insert_mut(PartitionId(id.parse()?), serde_json::from_str(value.get())?)
            }
            (("moves", id), None) => _ = self.moves.remove_mut(&PartitionId(id.parse()?)),
            (("pools", name), Some(value)) => {
                self.pools.insert_mut(name.into(), serde_json::from_str(value.get())?)
            }
            (("tenants", name), Some(value)) => {
                let mut tenant: Tenant = serde_json::from_str(value.get())?;
                let old = self.tenants.get(name).and_then(|old| old.budget.as_ref());
                tenant.budget =
                    Some(Budget::after(old, Level::Tenant(name.into()), &tenant.limits));
                self.tenants.insert_mut(name.into(), tenant);
            }
            (("tenants", name), None) => _ = self.tenants.remove_mut(name),
            (("clusters", name), Some(value)) => {
                self.clusters.insert_mut(name.into(), serde_json::from_str(value.get())?);
            }
            (("clusters", name), None) => _ = self.clusters.remove_mut(name),
            (("queue-policies", name), Some(value)) => self.queue_policies.insert_mut(
                name.parse()?,
                serde_json::from_str::<queues::Policies>(value.get())?.compiled()?,
            ),
            (("queue-policies", name), None) => {
                _ = self.queue_policies.remove_mut(&name.parse::<NamespaceName>()?)
            }
            ((kind @ (kafka::GROUPS | kafka::ROLES), key), value) => {
                self.kafka.apply(kind, key, value)?
            }
            (("users", name), value) => self.apply_user(name, value)?,
            ((DECOY_KEY, ""), Some(value)) => self.apply_decoy_key(value)?,
            (("routers", name), value) => self.apply_router(name, value)?,
            (("bindings", key), value) => self.apply_binding(key, value)?,
            (("schemas", name), value) => self.schemas.apply(name, value)?,
            (("namespaces", name), Some(value)) => {
                let name: NamespaceName = name.parse()?;
                let mut namespace: Namespace = serde_json::from_str(value.get())?;
                let old = self.namespaces.get(&name).and_then(|old| old.budget.as_ref());
                namespace.budget =
                    Some(Budget::after(old, Level::Namespace(name.clone()), &namespace.limits));
                self.namespaces.insert_mut(name, namespace);
            }
            (("namespaces", name), None) => {
                self.namespaces.remove_mut(&name.parse::<NamespaceName>()?);
            }
            (("topics", name), Some(value)) => {
                self.put_topic(name.parse()?, serde_json::from_str(value.get())?);
            }
            (("topics", name), None) => self.remove_topic(&name.parse()?, deleted),
            _ => return Err("its kind is unknown".into()),
        }
        Ok(())
    }

    fn put_topic(&mut self, name: TopicName, mut topic: Topic) {
        let old = self.topics.get(&name);
        let had = old.map_or(0, Topic::partition_count);
        let budget = old.and_then(|old| old.budget.as_ref());
        if budget.is_some() || !topic.limits.is_empty() {
            topic.budget = Some(Budget::after(budget, Level::Topic(name.clone()), &topic.limits));
        }
        self.count_partitions(
            name.namespace(),
            i64::from(topic.partition_count()) - i64::from(had),
        );
        for extent in &mut topic.extents {
            if extent.subscriptions != self.last_inherited {
                self.last_inherited = extent.subscriptions.clone();
            }
            extent.subscriptions = self.last_inherited.clone();
        }
        let (mut placements, shared_name) = (topic.partitions(), Arc::new(name.clone()));
        for extent in &topic.extents {
            let inherited = &extent.subscriptions;
            for Placement { id, shard, index } in placements.by_ref().take(extent.shards.len()) {
                let is_current = |known: &PartitionRecord| {
                    known.shard == shard
                        && known.index.is_some() == topic.partitioned
                        && known.inherited == *inherited
                };
                if self.partitions.get(&id).is_some_and(is_current) {
                    continue;
                }
                let own_name = if topic.partitioned {
                    name.partition(index).to_string()
                } else {
                    name.to_string()
                };
                let record = PartitionRecord {
                    name: own_name.into(),
                    shard,
                    topic: shared_name.clone(),
                    index: topic.partitioned.then_some(index),
                    inherited: inherited.clone(),
                    publish_meters: Mutex::default(),
                };
                self.partitions.insert_mut(id, record);
            }
        }
        drop(placements);
        if topic.queue.as_deref().is_some_and(QueueRecord::is_temporary) {
            self.temporary_queues.insert_mut(name.clone());
        } else if had > 0 {
            self.temporary_queues.remove_mut(&name);
        }
        self.topics.insert_mut(name, topic);
    }

    fn remove_topic(&mut self, name: &TopicName, deleted: &mut Vec<PartitionId>) {
        for partition in self.topics.get(name).into_iter().flat_map(Topic::partitions) {
            self.partitions.remove_mut(&partition.id);
            deleted.push(partition.id);
        }
        let had = self.topics.get(name).map_or(0, Topic::partition_count);
        self.count_partitions(name.namespace(), -i64::from(had));
        self.temporary_queues.remove_mut(name);
        self.topics.remove_mut(name);
    }
}
