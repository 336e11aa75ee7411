//! The changes that the catalog takes, and the rules that each must pass.

use std::sync::Arc;

use serde::Serialize;

use super::blueprint::Blueprint;
use crate::model::auth::Author;

use super::budgets::{LIMITS_KEY, LimitChanges, change_limits};
use super::permissions::{Grant, set_grant};
use super::pools::Pool;
use super::routers::RouterRecord;
use super::schemas::SchemaUse;
use super::snapshot::{BROKER_KEY, BrokerRecord, Extent, Labels, Snapshot, Topic};
use super::store::{Json, Writes};
use super::tenancy::{Cluster, Namespace, Tenant};
use crate::model::limits::Level;
use crate::model::policy::Policies;
use crate::model::queue::Settings;
use crate::model::routing::{Binding, Rule, Unroutable};
use crate::model::schema::Schema;
use crate::model::{ErrorCode, NamespaceName, PartitionId, Refusal, ShardId, TopicName};

/// Of one topic.
pub const MAX_PARTITIONS: u32 = 10_000;
/// Of all topics together.
const MAX_TOTAL_PARTITIONS: usize = 1_000_000;
/// Subscriptions that growing one topic may make.
const MAX_INHERITED: usize = 100_000;

/// Of one topic's properties.
const MAX_LABEL_BYTES: usize = 16 << 10;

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

/// Changes a record as it stands when its turn comes, so that two changes at once both take effect.
type Edit<T> = Arc<dyn Fn(&mut T) + Send + Sync>;

#[derive(Clone)]
pub enum Change {
    /// It only brings the catalog up to date with other brokers.
    Nothing,
    /// Raises the number of shards. The first time, it also makes `public/default`.
    AddShards(u32),
    /// The same, only if there are no shards yet.
    Found(u32),
    /// All of it or none, except that no topic is grown. New bindings are on this authority.
    Apply(Arc<Blueprint>, Author),
    /// Its shards exist already.
    PutPool(String, Pool),
    CreateCluster(String, Cluster),
    PutCluster(String, Cluster),
    DeleteCluster(String),
    CreateTenant(String, Tenant),
    UpdateTenant(String, Edit<Tenant>),
    DeleteTenant(String),
    CreateNamespace(NamespaceName, Box<Namespace>),
    SetClusters(NamespaceName, Vec<String>),
    SetGrant(Scope, String, Grant),
    SetLimits(Level, LimitChanges),
    SetPolicies(Scope, Edit<Policies>),
    DeleteNamespace(NamespaceName),
    /// With `None`, a topic without partitions.
    CreateTopic(TopicName, Option<u32>, Labels),
    /// With so many partitions, and policies from its first moment.
    CreateTopicWith(TopicName, u32, Box<Policies>),
    /// Creates a topic as its namespace says, unless the name stands for something already. One without
    /// partitions goes on the shard, if one is given.
    EnsureTopic(TopicName, Option<ShardId>),
    SetProperties(TopicName, Edit<Labels>),
    GrowTopic {
        name: TopicName,
        partitions: u32,
        subscriptions: Vec<(String, Settings)>,
    },
    /// Or a router, with its bindings.
    DeleteTopic(TopicName),
    CreateRouter(TopicName, RouterRecord),
    SetUnroutable(TopicName, Unroutable),
    Bind(TopicName, Vec<Binding>),
    Unbind(TopicName, Vec<(TopicName, Rule)>),
    /// Commits a move. The shard has all of the partition already.
    MovePartition(PartitionId, ShardId),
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

pub(super) fn put(key: String, value: impl Serialize) -> (String, Option<Json>) {
    (key, Some(serde_json::value::to_raw_value(&value).expect("catalog records serialise")))
}

fn must_be_new<T>(found: Result<T, Refusal>, what: std::fmt::Arguments<'_>) -> Result<(), Refusal> {
    match found {
        Ok(_) => Err(Refusal::new(ErrorCode::AlreadyExists, format!("{what} exists already"))),
        Err(_) => Ok(()),
    }
}

impl Change {
    /// Whether it would be taken now.
    pub fn check(self, now: &Snapshot) -> Result<(), Refusal> {
        self.plan(now).map(drop)
    }

    /// The writes that carry the change out.
    pub(super) fn plan(self, now: &Snapshot) -> Result<Writes, Refusal> {
        Ok(match self {
            Self::Nothing => Writes::new(),
            Self::Found(_) if now.broker.shards > 0 => Writes::new(),
            Self::AddShards(shards) if shards <= now.broker.shards => Writes::new(),
            Self::AddShards(shards) if now.broker.shards > 0 => {
                vec![put(BROKER_KEY.into(), BrokerRecord { shards, ..now.broker })]
            }
            Self::AddShards(shards) | Self::Found(shards) => {
                let first_partition = fastrand::u64(..1 << 32) * u64::from(shards);
                let namespace = NamespaceName::public_default();

                vec![
                    put(
                        BROKER_KEY.into(),
                        BrokerRecord {
                            shards,
                            first_partition,
                            next_partition: first_partition,
                            moves: 0,
                        },
                    ),
                    put(format!("tenants/{}", namespace.tenant()), Tenant::default()),
                    put(format!("namespaces/{namespace}"), Namespace::default()),
                ]
            }
            Self::Apply(blueprint, author) => blueprint.plan(now, &author)?,
            Self::PutPool(name, pool)
                if now.pools().any(|(other, known)| {
                    (other == Some(&name)) != (known.number == pool.number)
                }) =>
            {
                return Err(Refusal::new(
                    ErrorCode::Unavailable,
                    "another broker has just made a pool; try again",
                ));
            }
            Self::PutPool(name, pool) => vec![put(format!("pools/{name}"), pool)],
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
            Self::DeleteTenant(name) => {
                now.tenant(&name)?;
                if let Some(namespace) = now.namespaces(&name).next() {
                    let message = format!(
                        "tenant {name} still has namespaces, such as {namespace}; delete them first"
                    );
                    return Err(Refusal::new(ErrorCode::InUse, message));
                }
                vec![(format!("tenants/{name}"), None)]
            }
            Self::CreateNamespace(name, namespace) => {
                must_be_new(now.namespace(&name), format_args!("namespace {name}"))?;
                now.check_namespace(&name, &namespace)?;
                vec![put(format!("namespaces/{name}"), namespace)]
            }
            Self::SetClusters(name, clusters) => edit_namespace(now, &name, |namespace| {
                namespace.clusters = clusters;
                now.check_namespace(&name, namespace)
            })?,
            Self::SetGrant(Scope::Namespace(name), role, grant) => {
                edit_namespace(now, &name, |namespace| {
                    set_grant(&mut namespace.grants, role, grant)
                })?
            }
            Self::SetGrant(Scope::Topic(name), role, grant) => {
                try_edit_topic(now, &name, |topic| set_grant(&mut topic.grants, role, grant))?
            }
            Self::SetLimits(level, changes) => set_limits(now, &level, changes)?,
            Self::SetPolicies(Scope::Namespace(name), edit) => {
                edit_namespace(now, &name, |namespace| {
                    edit(&mut namespace.policies);
                    Ok(())
                })?
            }
            Self::SetPolicies(Scope::Topic(name), edit) => {
                edit_topic(now, &name, |topic| edit(&mut topic.policies))?
            }
            Self::SetProperties(name, edit) => {
                edit_topic(now, &name, |topic| edit(&mut topic.properties))?
            }
            Self::DeleteNamespace(name) => {
                now.namespace(&name)?;
                if let Some((topic, _)) = now.topics(&name).next() {
                    let kind = if now.is_router(topic) { "routers" } else { "topics" };
                    let message = format!(
                        "namespace {name} still has {kind}, such as {topic}; delete them first"
                    );
                    return Err(Refusal::new(ErrorCode::InUse, message));
                }
                [
                    vec![(format!("namespaces/{name}"), None)],
                    now.schemas.plan_delete_namespace(&name),
                ]
                .concat()
            }
            Self::CreateTopic(name, partitions, properties) => create_topic(
                now,
                &name,
                partitions,
                Topic { properties, ..Topic::default() },
                None,
            )?,
            Self::CreateTopicWith(name, partitions, policies) => create_topic(
                now,
                &name,
                Some(partitions),
                Topic { policies: *policies, ..Topic::default() },
                None,
            )?,
            Self::EnsureTopic(name, _) if now.resolve(&name).is_ok() => Writes::new(),
            Self::EnsureTopic(name, shard) => {
                let partitions = now.creation(&name)?;
                create_topic(
                    now,
                    &name,
                    partitions,
                    Topic::default(),
                    shard.filter(|_| partitions.is_none()),
                )?
            }
            Self::GrowTopic { name, partitions, subscriptions } => {
                let topic = now.topic(&name)?;
                if !topic.partitioned {
                    return Err(Refusal::new(
                        ErrorCode::AlreadyExists,
                        format!("topic {name} was made without partitions, and cannot get any"),
                    ));
                }
                add_partitions(now, &name, topic.clone(), partitions, subscriptions, None)?
            }
            Self::DeleteTopic(name) => {
                now.topic(&name)?;
                let twin = TopicName::bound(name.namespace(), !name.is_persistent(), name.local());
                let schemas = now
                    .topic(&twin)
                    .map_or_else(|_| now.schemas.plan_delete(&name, None), |_| Writes::new());
                [vec![(format!("topics/{name}"), None)], schemas, now.plan_delete_router(&name)]
                    .concat()
            }
            Self::CreateRouter(name, record) => [
                create_topic(now, &name, None, Topic::default(), None)?,
                vec![put(format!("routers/{name}"), record)],
            ]
            .concat(),
            Self::SetUnroutable(name, unroutable) => vec![put(
                format!("routers/{name}"),
                RouterRecord { unroutable, kind: now.router(&name)?.record.kind },
            )],
            Self::Bind(name, bindings) => now.plan_bind(&name, bindings)?,
            Self::Unbind(name, bindings) => now.plan_unbind(&name, &bindings)?,
            Self::MovePartition(id, to) => {
                let moved =
                    now.partition(id).ok_or_else(|| crate::broker::unknown_partition(id))?;
                let mut writes = edit_topic(now, &moved.topic, |topic| {
                    let mut all = topic.extents.iter_mut().flat_map(|extent| &mut extent.shards);
                    all.nth(moved.index.unwrap_or(0) as usize)
                        .into_iter()
                        .for_each(|shard| *shard = to.0);
                })?;
                let moves = now.broker.moves + 1;
                writes.push(put(BROKER_KEY.into(), BrokerRecord { moves, ..now.broker }));
                writes
            }
            Self::UseSchema { topic, schema, by, time_ms } => {
                now.plan_schema(&topic, schema, by, time_ms)?
            }
            Self::DeleteSchemas { topic, force, time_ms } => {
                now.schemas.plan_delete(&topic, (!force).then_some(time_ms))
            }
        })
    }
}

fn edit_namespace(
    now: &Snapshot,
    name: &NamespaceName,
    edit: impl FnOnce(&mut Namespace) -> Result<(), Refusal>,
) -> Result<Writes, Refusal> {
    let mut namespace = now.namespace(name)?.clone();
    edit(&mut namespace)?;
    Ok(vec![put(format!("namespaces/{name}"), namespace)])
}

fn set_limits(now: &Snapshot, level: &Level, changes: LimitChanges) -> Result<Writes, Refusal> {
    let change = |limits: &mut _| change_limits(limits, level, changes);
    match level {
        Level::Broker => {
            let mut limits = now.budget.limits.clone();
            change(&mut limits).map(|()| vec![put(LIMITS_KEY.into(), limits)])
        }
        Level::Tenant(name) => {
            let mut tenant = now.tenant(name)?.clone();
            change(&mut tenant.limits).and_then(|()| now.plan_tenant(name, &tenant))
        }
        Level::Namespace(name) => {
            edit_namespace(now, name, |namespace| change(&mut namespace.limits))
        }
        Level::Topic(name) => try_edit_topic(now, name, |topic| change(&mut topic.limits)),
    }
}

pub(super) fn check_properties(name: &TopicName, properties: &Labels) -> Result<(), Refusal> {
    let size_bytes: usize =
        properties.iter().map(|(name, value)| 64 + name.len() + value.len()).sum();
    if size_bytes > MAX_LABEL_BYTES {
        let message = format!(
            "the properties of {name} may take {MAX_LABEL_BYTES} bytes, with 64 counted for each; remove some"
        );
        return Err(Refusal::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

fn edit_topic(
    now: &Snapshot,
    name: &TopicName,
    edit: impl FnOnce(&mut Topic),
) -> Result<Writes, Refusal> {
    try_edit_topic(now, name, |topic| {
        edit(topic);
        Ok(())
    })
}

/// A partition's name stands for its whole topic.
fn try_edit_topic(
    now: &Snapshot,
    name: &TopicName,
    edit: impl FnOnce(&mut Topic) -> Result<(), Refusal>,
) -> Result<Writes, Refusal> {
    now.resolve(name)?;
    let name = name.whole();
    let mut topic = now.topic(&name)?.clone();
    edit(&mut topic)?;
    check_properties(&name, &topic.properties)?;
    Ok(vec![put(format!("topics/{name}"), topic)])
}

fn create_topic(
    now: &Snapshot,
    name: &TopicName,
    partitions: Option<u32>,
    topic: Topic,
    shard: Option<ShardId>,
) -> Result<Writes, Refusal> {
    now.namespace(name.namespace())?;
    now.check_served(name.namespace())?;
    must_be_new(now.router(name), format_args!("router {name}"))?;
    must_be_new(now.resolve(name), format_args!("topic {name}"))?;
    if name.as_partition().is_some() {
        let message = format!("{name} has the form of a partition's name; choose another");
        return Err(Refusal::new(ErrorCode::InvalidName, message));
    }
    check_properties(name, &topic.properties)?;
    let topic = Topic { partitioned: partitions.is_some(), ..topic };
    add_partitions(now, name, topic, partitions.unwrap_or(1), Vec::new(), shard)
}

fn add_partitions(
    now: &Snapshot,
    name: &TopicName,
    mut topic: Topic,
    total: u32,
    subscriptions: Vec<(String, Settings)>,
    shard: Option<ShardId>,
) -> Result<Writes, Refusal> {
    let limit = |message| Err(Refusal::new(ErrorCode::LimitExceeded, message));
    if total > MAX_PARTITIONS || (total == 0 && topic.extents.is_empty()) {
        return limit(format!(
            "topic {name} cannot have {total} partitions; choose 1 to {MAX_PARTITIONS}"
        ));
    }
    let has = topic.partition_count();
    let added = match total.checked_sub(has) {
        None => {
            return Err(Refusal::not_allowed(format!(
                "topic {name} has {has} partitions, and can only get more"
            )));
        }
        Some(0) => return Ok(Writes::new()),
        Some(added) => added,
    };
    if now.partition_count() + added as usize > MAX_TOTAL_PARTITIONS {
        return limit(format!(
            "the broker has its limit of {MAX_TOTAL_PARTITIONS} partitions; delete some topics"
        ));
    }
    now.check_room_for_partitions(name, added)?;
    // Dealing by id spreads each topic's partitions, and successive topics, over the shards.
    let ids = now.broker.next_partition..now.broker.next_partition + u64::from(added);
    let pool = now.pool_of(name.namespace());
    let dealt = |id| pool.shard((id % u64::from(pool.shards)) as u32);
    let shards = ids
        .clone()
        .map(|id| shard.filter(|shard| pool.has(*shard)).unwrap_or(dealt(id)).0)
        .collect();
    topic.extents.push(Extent { first_id: ids.start, shards, subscriptions });
    if topic
        .extents
        .iter()
        .map(|extent| extent.shards.len() * extent.subscriptions.len())
        .sum::<usize>()
        > MAX_INHERITED
    {
        return limit(format!(
            "the added partitions of {name} would have over {MAX_INHERITED} subscriptions in all; delete some"
        ));
    }
    let broker = BrokerRecord { next_partition: ids.end, ..now.broker };
    Ok(vec![put(BROKER_KEY.into(), broker), put(format!("topics/{name}"), topic)])
}
