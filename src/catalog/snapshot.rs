//! The catalog at one moment. Cloning it is cheap, since its maps share what has not changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::{HashTrieMapSync, RedBlackTreeMapSync};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::schemas::Schemas;
use crate::model::error::quoted;
use crate::model::policy::{Policies, Rules};
use crate::model::{NamespaceName, PartitionId, Refusal, ShardId, TopicName, key_hash};

pub const BROKER_KEY: &str = "broker";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BrokerRecord {
    pub shards: u32,
    /// Ids start at a random place, so that neither a client nor a shard of another catalog is taken
    /// for one of ours.
    pub first_partition: u64,
    /// Partition ids are never reused.
    pub next_partition: u64,
    /// Counts the moves of partitions, so that a shard can tell a catalog from before one.
    pub moves: u64,
}

impl BrokerRecord {
    /// Whether this catalog has ever had the partition.
    pub fn has_issued(&self, partition: PartitionId) -> bool {
        (self.first_partition..self.next_partition).contains(&partition.0)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tenant {
    pub admin_roles: Vec<String>,
    pub allowed_clusters: Vec<String>,
}

/// Where another cluster, or this one, can be reached. These are Pulsar's four kinds of URL.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_url_tls: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_service_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_service_url_tls: Option<String>,
}

/// A topic's properties, which are its users' own notes.
pub type Labels = BTreeMap<String, String>;

/// Partitions that were made together, and so have consecutive ids.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub first_id: u64,
    /// One for each partition.
    pub shards: Vec<u32>,
    /// The subscriptions that the topic had when these were added.
    pub subscriptions: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Topic {
    pub partitioned: bool,
    pub extents: Vec<Extent>,
    pub policies: Policies,
    pub properties: Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub id: PartitionId,
    pub shard: ShardId,
    pub index: u32,
}

impl Topic {
    pub fn partitions(&self) -> impl Iterator<Item = Placement> {
        let all = self.extents.iter().flat_map(|extent| (extent.first_id..).zip(&extent.shards));
        all.zip(0..).map(|((id, shard), index)| Placement {
            id: PartitionId(id),
            shard: ShardId(*shard),
            index,
        })
    }

    fn partition(&self, index: u32) -> Option<Placement> {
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
    /// Its place in the topic, if that has partitions.
    pub index: Option<u32>,
    pub inherited: Arc<[String]>,
}

/// What a name stands for: a topic's partitions, or one of them.
#[derive(Clone, Debug)]
pub struct Resolved {
    pub name: TopicName,
    pub partitioned: bool,
    pub partitions: Vec<Placement>,
}

impl Resolved {
    /// As Pulsar counts them: zero for a topic without partitions.
    pub fn partition_count(&self) -> u32 {
        if self.partitioned { self.partitions.len() as u32 } else { 0 }
    }
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub broker: BrokerRecord,
    /// The policies that the broker was started with. They are not stored.
    pub(super) defaults: Policies,
    tenants: RedBlackTreeMapSync<String, Tenant>,
    clusters: RedBlackTreeMapSync<String, Cluster>,
    namespaces: RedBlackTreeMapSync<NamespaceName, Policies>,
    pub schemas: Schemas,
    topics: RedBlackTreeMapSync<TopicName, Topic>,
    partitions: HashTrieMapSync<PartitionId, PartitionRecord>,
}

impl Snapshot {
    pub fn clusters(&self) -> impl Iterator<Item = &String> {
        self.clusters.keys()
    }

    pub fn cluster(&self, name: &str) -> Result<&Cluster, Refusal> {
        self.clusters
            .get(name)
            .ok_or_else(|| Refusal::not_found(format!("cluster {} does not exist", quoted(name))))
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

    /// The policies that are set on it.
    pub fn namespace(&self, name: &NamespaceName) -> Result<&Policies, Refusal> {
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

    /// The policies in force for a topic or a partition, which need not exist. None of them is unset.
    pub fn policies(&self, name: &TopicName) -> Policies {
        let whole = name.as_partition().map(|(whole, _)| whole);
        let own = self.topics.get(whole.as_ref().unwrap_or(name)).map(|topic| topic.policies);
        let namespace = self.namespaces.get(name.namespace()).copied();
        own.unwrap_or_default().over(namespace.unwrap_or_default()).over(self.defaults())
    }

    /// What holds where no namespace or topic says otherwise. None of them is unset.
    pub fn defaults(&self) -> Policies {
        self.defaults.over(Policies::defaults())
    }

    /// Every topic of every namespace.
    pub fn all_topics(&self) -> impl Iterator<Item = (&TopicName, &Topic)> {
        self.topics.iter()
    }

    pub fn rules(&self, topic: &TopicName) -> Rules {
        let policies = self.policies(topic);
        Rules {
            deduplicates: policies.deduplication == Some(true),
            requires_encryption: policies.encryption_required == Some(true),
            requires_schema: policies.schema_required == Some(true)
                && self.schemas.latest(topic).is_some(),
            requires_subscription: policies.subscription_creation == Some(false),
            retention: policies.retention.unwrap_or_default(),
            message_ttl_ms: policies.message_ttl_ms.filter(|ttl_ms| *ttl_ms > 0),
            compaction_threshold_bytes: policies
                .compaction_threshold_bytes
                .filter(|bytes| *bytes > 0),
        }
    }

    /// What first using a name that stands for nothing would create: with `None`, a topic without partitions.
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

    /// Where a client that must connect before it can create a topic is told that the topic will be.
    pub fn promised_shard(&self, name: &TopicName) -> ShardId {
        ShardId(key_hash(name.to_string().as_bytes()) % self.broker.shards)
    }

    /// Each partition of the namespace's topics whose names start with `prefix`, in one domain or both.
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
        topics.flat_map(|(_, topic)| topic.partitions()).filter_map(|one| self.partition(one.id))
    }

    pub fn partition(&self, id: PartitionId) -> Option<&PartitionRecord> {
        self.partitions.get(&id)
    }

    /// Whether the shard must keep what it has of a partition. An id that the catalog has never given out
    /// is not a deleted partition.
    pub fn keeps_on(&self, shard: ShardId, id: PartitionId) -> bool {
        self.partition(id).is_some_and(|found| found.shard == shard) || !self.broker.has_issued(id)
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.size()
    }

    /// Sets or removes one key of the store, and adds to `deleted` the partitions that go with it.
    pub(super) fn apply(
        &mut self,
        key: &str,
        value: Option<&RawValue>,
        deleted: &mut Vec<PartitionId>,
    ) -> Result<(), String> {
        let bad = |error: &dyn std::fmt::Display| {
            format!("the catalog's item {} cannot be read: {error}", quoted(key))
        };
        match (key.split_once('/').unwrap_or((key, "")), value) {
            ((BROKER_KEY, ""), Some(value)) => {
                self.broker = serde_json::from_str(value.get()).map_err(|e| bad(&e))?
            }
            (("tenants", name), Some(value)) => {
                self.tenants.insert_mut(
                    name.into(),
                    serde_json::from_str(value.get()).map_err(|e| bad(&e))?,
                );
            }
            (("tenants", name), None) => _ = self.tenants.remove_mut(name),
            (("clusters", name), Some(value)) => {
                self.clusters.insert_mut(
                    name.into(),
                    serde_json::from_str(value.get()).map_err(|e| bad(&e))?,
                );
            }
            (("clusters", name), None) => _ = self.clusters.remove_mut(name),
            (("schemas", name), value) => self.schemas.apply(name, value).map_err(|e| bad(&e))?,
            (("namespaces", name), Some(value)) => self.namespaces.insert_mut(
                name.parse().map_err(|e| bad(&e))?,
                serde_json::from_str(value.get()).map_err(|e| bad(&e))?,
            ),
            (("namespaces", name), None) => {
                self.namespaces.remove_mut(&name.parse::<NamespaceName>().map_err(|e| bad(&e))?);
            }
            (("topics", name), Some(value)) => {
                self.put_topic(
                    name.parse().map_err(|e| bad(&e))?,
                    serde_json::from_str(value.get()).map_err(|e| bad(&e))?,
                );
            }
            (("topics", name), None) => {
                self.remove_topic(&name.parse().map_err(|e| bad(&e))?, deleted)
            }
            _ => return Err(bad(&"its kind is unknown")),
        }
        Ok(())
    }

    fn put_topic(&mut self, name: TopicName, topic: Topic) {
        let (mut placements, shared_name) = (topic.partitions(), Arc::new(name.clone()));
        for extent in &topic.extents {
            let inherited: Arc<[String]> = extent.subscriptions.as_slice().into();
            for Placement { id, shard, index } in placements.by_ref().take(extent.shards.len()) {
                if self.partitions.get(&id).is_some_and(|known| known.shard == shard) {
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
                };
                self.partitions.insert_mut(id, record);
            }
        }
        drop(placements);
        self.topics.insert_mut(name, topic);
    }

    fn remove_topic(&mut self, name: &TopicName, deleted: &mut Vec<PartitionId>) {
        for partition in self.topics.get(name).into_iter().flat_map(Topic::partitions) {
            self.partitions.remove_mut(&partition.id);
            deleted.push(partition.id);
        }
        self.topics.remove_mut(name);
    }
}
