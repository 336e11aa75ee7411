//! The changes that can be made to the catalog. Most validation rules are in the file for the kind
//! of object that is changed.

use std::sync::Arc;

use super::blueprint::Blueprint;
use super::budgets::LimitChanges;
use super::permissions::{Grant, check_no_wildcard, set_grant};
use super::pools::Pool;
use super::queues::QueueChange;
use super::routers::RouterRecord;
use super::schemas;
use super::schemas::SchemaUse;
use super::snapshot::{BROKER_KEY, BrokerRecord, Labels, POLICIES_KEY, Snapshot, Topic};
use super::store::{Writes, put};
use super::tenancy::{Cluster, Namespace, Tenant};
use super::topology::{TOPOLOGY_KEY, Topology};
use super::{MoveChange, UserChange, topic_config};
use crate::auth::Author;
use crate::catalog::topics;
use crate::engine::queue::policy::Settings;
use crate::quota::Level;
use crate::routing::{Binding, Rule, Unroutable};
use crate::schema::Schema;
use crate::types::policy::Policies;
use crate::types::policy::broker::GivenPolicies;
use crate::types::{ErrorCode, KeyHash, NamespaceName, PartitionId, Refusal, ShardId, TopicName};

/// What a policy is set on.
#[derive(Clone, Debug)]
pub enum Scope {
    Namespace(NamespaceName),
    Topic(TopicName),
}

impl From<Scope> for Level {
    fn from(scope: Scope) -> Self {
        match scope {
            Scope::Namespace(name) => Self::Namespace(name),
            Scope::Topic(name) => Self::Topic(name.whole()),
        }
    }
}

/// An edit that runs on the record as it is when the change is planned, so that two concurrent
/// changes both take effect.
type Edit<T> = Arc<dyn Fn(&mut T) + Send + Sync>;

type TopologyEdit = Arc<dyn Fn(&mut Topology) -> Result<(), Refusal> + Send + Sync>;

#[derive(Clone)]
pub enum Change {
    /// Changes nothing, but brings the catalog up to date with other brokers' changes.
    Nothing,
    /// Raises the number of shards. The first time, it also makes `public/default`.
    AddShards(u32),
    /// Initializes the catalog like `AddShards`, but only if it has no shards yet.
    Initialize(u32),
    /// Applies a blueprint atomically, except that it does not add partitions to existing topics.
    /// New bindings get the given author, and new schemas the given time.
    Apply(Arc<Blueprint>, Author, u64),
    /// Stores a pool whose shards already exist.
    PutPool(String, Pool),
    CreateCluster(String, Cluster),
    PutCluster(String, Cluster),
    DeleteCluster(String),
    CreateTenant(String, Tenant),
    UpdateTenant(String, Edit<Tenant>),
    DeleteTenant(String),
    CreateNamespace(NamespaceName, Box<Namespace>),
    SetClusters(NamespaceName, Vec<String>),
    User(String, Box<UserChange>),
    SetGrant(Scope, String, Grant),
    SetLimits(Level, LimitChanges),
    SetPolicies(Scope, Edit<Policies>),
    SetBrokerPolicies(GivenPolicies),
    DeleteNamespace(NamespaceName),
    /// Creates a topic with this many partitions, or a non-partitioned topic for `None`.
    CreateTopic(TopicName, Option<u32>, Labels),
    /// Creates a topic with this many partitions and with Kafka topic configs, in one step.
    CreateTopicWith(TopicName, u32, Vec<topic_config::Edit>),
    ConfigureTopic(TopicName, Vec<topic_config::Edit>),
    /// Auto-creates a topic under its namespace's policy, unless the name already exists. A
    /// non-partitioned topic is placed on the given shard, if any.
    EnsureTopic(TopicName, Option<ShardId>),
    /// Creates the topic of the transaction coordinators, unless it exists.
    EnsureCoordinators,
    SetProperties(Scope, Edit<Labels>),
    /// Sets whether geo-replication carries the position of the topic's subscription or group of this name.
    SetPositionReplicated(TopicName, String, bool),
    GrowTopic {
        name: TopicName,
        partitions: u32,
        subscriptions: Vec<(String, Settings)>,
    },
    /// Like `GrowTopic`, but also accepts a non-partitioned topic, which becomes the first
    /// partition.
    PartitionTopic(TopicName, u32, Vec<(String, Settings)>),
    /// Deletes a topic, or a router with its bindings.
    DeleteTopic(TopicName),
    /// Deletes a topic only if it still has exactly these partitions.
    DeleteTopicOf(TopicName, Vec<PartitionId>),
    CreateRouter(TopicName, RouterRecord),
    /// Updates a router. A setting given as `None` is left unchanged.
    UpdateRouter(TopicName, Option<Unroutable>, Option<KeyHash>),
    Bind(TopicName, Vec<Binding>),
    Unbind(TopicName, Vec<(TopicName, Rule)>),
    Queues(Box<QueueChange>),
    Kafka(Box<super::kafka::KafkaChange>),
    /// Commits a partition's move. The target shard must already hold all of the partition.
    MovePartition(PartitionId, ShardId),
    /// A step of a move in a cluster.
    Move(MoveChange),
    EditTopology(TopologyEdit),
    /// Checks a schema, and stores it if that is what its use calls for.
    UseSchema {
        topic: TopicName,
        schema: Schema,
        by: SchemaUse,
        time_ms: u64,
    },
    /// With `force`, version numbers start again.
    DeleteSchemas {
        topic: TopicName,
        force: bool,
        time_ms: u64,
    },
}

pub(super) fn must_be_new<T>(
    found: Result<T, Refusal>,
    what: std::fmt::Arguments<'_>,
) -> Result<(), Refusal> {
    match found {
        Ok(_) => Err(Refusal::new(ErrorCode::AlreadyExists, format!("{what} exists already"))),
        Err(_) => Ok(()),
    }
}

impl Change {
    /// Checks whether the change would be accepted now, without making it.
    pub fn check(self, now: &Snapshot) -> Result<(), Refusal> {
        self.plan(now).map(drop)
    }

    /// The writes that carry the change out.
    pub(super) fn plan(self, now: &Snapshot) -> Result<Writes, Refusal> {
        Ok(match self {
            Self::Nothing => Writes::new(),
            Self::Initialize(_) if now.broker.shards > 0 => Writes::new(),
            Self::AddShards(shards) if shards <= now.broker.shards => Writes::new(),
            Self::AddShards(shards) if now.broker.shards > 0 => {
                vec![put(BROKER_KEY.into(), BrokerRecord { shards, ..now.broker })]
            }
            Self::AddShards(shards) | Self::Initialize(shards) => initialize(shards),
            Self::Apply(blueprint, author, time_ms) => blueprint.plan(now, &author, time_ms)?,
            Self::PutPool(name, pool) => now.plan_pool(&name, pool)?,
            Self::CreateCluster(name, cluster) => {
                must_be_new(now.cluster(&name), format_args!("cluster {name}"))?;
                now.plan_cluster(&name, &cluster)?
            }
            Self::PutCluster(name, cluster) => now.plan_cluster(&name, &cluster)?,
            Self::DeleteCluster(name) => now.plan_delete_cluster(&name)?,
            Self::CreateTenant(name, tenant) => {
                must_be_new(now.tenant(&name), format_args!("tenant {name}"))?;
                now.plan_tenant(&name, &tenant)?
            }
            Self::UpdateTenant(name, edit) => {
                let mut tenant = now.tenant(&name)?.clone();
                edit(&mut tenant);
                now.plan_tenant(&name, &tenant)?
            }
            Self::DeleteTenant(name) => now.plan_delete_tenant(&name)?,
            Self::CreateNamespace(name, namespace) => {
                must_be_new(now.namespace(&name), format_args!("namespace {name}"))?;
                now.check_namespace(&name, &namespace)?;
                vec![put(format!("namespaces/{name}"), namespace)]
            }
            Self::SetClusters(name, clusters) => now.edit_namespace(&name, |namespace| {
                namespace.clusters = clusters;
                now.check_namespace(&name, namespace)
            })?,
            Self::SetGrant(_, role, grant)
                if grant != Grant::default()
                    && let Err(refusal) = check_no_wildcard(&role) =>
            {
                return Err(refusal);
            }
            Self::SetGrant(Scope::Namespace(name), role, grant) => {
                let writes = now.edit_namespace(&name, |namespace| {
                    set_grant(&mut namespace.grants, role.clone(), grant)
                })?;
                now.plan_acls_after_grant(&name, None, &role, writes)?
            }
            Self::SetGrant(Scope::Topic(name), role, grant) => {
                let writes = topics::try_edit_topic(now, &name, |topic| {
                    set_grant(&mut topic.grants, role.clone(), grant)
                })?;
                now.plan_acls_after_grant(name.namespace(), Some(&name), &role, writes)?
            }
            Self::Kafka(change) => change.plan(now)?,
            Self::User(name, change) => now.plan_user(&name, *change)?,
            Self::SetLimits(level, changes) => now.plan_limits(&level, changes)?,
            Self::SetPolicies(Scope::Namespace(name), edit) => {
                now.edit_namespace(&name, |namespace| {
                    edit(&mut namespace.policies);
                    Ok(())
                })?
            }
            Self::SetPolicies(Scope::Topic(name), edit) => {
                topics::edit_topic(now, &name, |topic| edit(&mut topic.policies))?
            }
            Self::SetBrokerPolicies(given) => match given.resolve(now.broker_policies) {
                same if Some(same) == now.broker_policies => Writes::new(),
                policies => vec![put(POLICIES_KEY.into(), policies)],
            },
            Self::SetPositionReplicated(topic, name, is_on) => {
                topics::try_edit_topic(now, &topic, |topic| {
                    topics::set_position_replicated(topic, name, is_on)
                })?
            }
            Self::SetProperties(Scope::Namespace(name), edit) => {
                now.edit_namespace(&name, |namespace| {
                    edit(&mut namespace.properties);
                    topics::check_properties(&name, &namespace.properties)
                })?
            }
            Self::SetProperties(Scope::Topic(name), edit) => {
                topics::edit_topic(now, &name, |topic| edit(&mut topic.properties))?
            }
            Self::DeleteTopicOf(name, ids) => {
                match now.topic(&name)?.partitions().map(|one| one.id).eq(ids) {
                    true => Self::DeleteTopic(name).plan(now)?,
                    false => {
                        return Err(Refusal::new(ErrorCode::InUse, format!("{name} has changed")));
                    }
                }
            }
            Self::DeleteNamespace(name) => now.plan_delete_namespace(&name)?,
            Self::CreateTopic(name, partitions, properties) => {
                let topic = Topic { properties, ..Topic::default() };
                topics::plan_create_topic(now, &name, partitions, topic, None)?
            }
            Self::CreateTopicWith(name, partitions, edits) => {
                let mut topic = Topic::default();
                topic.config.edit(&mut topic.policies, &edits)?;
                topic.config.check_quorum(now.topology.as_deref())?;
                topics::plan_create_topic(now, &name, Some(partitions), topic, None)?
            }
            Self::ConfigureTopic(name, edits) => topics::try_edit_topic(now, &name, |topic| {
                topic.config.edit(&mut topic.policies, &edits)?;
                topic.config.check_quorum(now.topology.as_deref())
            })?,
            Self::EnsureTopic(name, _) if now.resolve(&name).is_ok() => Writes::new(),
            Self::EnsureTopic(name, shard) => {
                let partitions = now.creation(&name)?;
                let shard = shard.filter(|_| partitions.is_none());
                topics::plan_create_topic(now, &name, partitions, Topic::default(), shard)?
            }
            Self::EnsureCoordinators => now.plan_coordinators()?,
            Self::GrowTopic { name, partitions, subscriptions } => {
                topics::plan_grow_topic(now, &name, partitions, subscriptions)?
            }
            Self::PartitionTopic(name, partitions, subscriptions) => {
                topics::plan_partition_topic(now, &name, partitions, subscriptions)?
            }
            // A queue or an exchange takes the bindings to it along.
            Self::DeleteTopic(name) if now.is_declared(&name) => {
                QueueChange::Delete(now.topic(&name)?.partitions().map(|one| one.id).collect())
                    .plan(now)?
            }
            Self::Queues(change) => change.plan(now)?,
            Self::DeleteTopic(name) => topics::plan_delete_topic(now, &name)?,
            Self::CreateRouter(name, record) => [
                topics::plan_create_topic(now, &name, None, Topic::default(), None)?,
                vec![put(format!("routers/{name}"), record)],
            ]
            .concat(),
            Self::UpdateRouter(name, unroutable, key_hash) => {
                let had = now.router(&name)?.record.clone();
                let unroutable = unroutable.unwrap_or(had.unroutable.clone());
                let key_hash = key_hash.unwrap_or(had.key_hash);
                vec![put(format!("routers/{name}"), RouterRecord { unroutable, key_hash, ..had })]
            }
            Self::Bind(name, bindings) => now.plan_bind(&name, bindings)?,
            Self::Unbind(name, bindings) => now.plan_unbind(&name, &bindings)?,
            Self::MovePartition(id, to) => topics::plan_move(now, id, to)?,
            Self::Move(change) => now.plan_move_change(change)?,
            Self::EditTopology(edit) => {
                let before = now.topology.as_deref().ok_or_else(|| {
                    Refusal::not_allowed("this is only for a cluster that was started with --peers")
                })?;
                let mut topology = before.clone();
                edit(&mut topology)?;
                Vec::from_iter((topology != *before).then(|| put(TOPOLOGY_KEY.into(), topology)))
            }
            Self::UseSchema { topic, schema, by, time_ms } => {
                schemas::plan_schema(now, &topic, schema, by, time_ms)?
            }
            Self::DeleteSchemas { topic, force, time_ms } => {
                now.schemas.plan_delete(&topic, (!force).then_some(time_ms))
            }
        })
    }
}

/// A new catalog's first records.
fn initialize(shards: u32) -> Writes {
    let first_partition = fastrand::u64(..1 << 32) * u64::from(shards);
    let broker =
        BrokerRecord { shards, first_partition, next_partition: first_partition, moves: 0 };
    let namespace = NamespaceName::public_default();
    vec![
        put(BROKER_KEY.into(), broker),
        put(format!("tenants/{}", namespace.tenant()), Tenant::default()),
        put(format!("namespaces/{namespace}"), Namespace::default()),
    ]
}
