//! Which node leads each partition. A broker is one node, and forwards requests between its cores.
//!
//! Only a client that is known to cope is shown a node for each shard, all at one address, so that
//! it opens a connection to each core. In a cluster it is shown one for each core of each broker.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, FindCoordinatorRequest,
    FindCoordinatorResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
    MetadataRequest, MetadataResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::topics::check_legal;
use super::{Call, each, host_and_port, operations};
use crate::catalog::members::{KAFKA, Member, ReplicaState, ReplicaView};
use crate::catalog::{Change, Labels, Right, Snapshot, Topic, Use, coordinator_of};
use crate::protocol::kafka::{Code, TopicRef, coordinator, text, topic_id};
use crate::types::{ErrorCode, Refusal, ShardId, TopicName};

/// The kind of endpoint that a client asks DescribeCluster for, as opposed to a controller's.
const BROKER_ENDPOINTS: i8 = 1;
/// The first version of Metadata in whose answer a topic's name may be null.
const FIRST_WITH_NULL_NAMES: i16 = 12;
/// The node of this shard is shown as the controller.
const FIRST_SHARD: ShardId = ShardId(0);
const NOBODY: BrokerId = BrokerId(-1);
/// The node ids reserved for each broker, which is the most cores that a broker can have.
const IDS_PER_MEMBER: u32 = 1024;

fn node_on(call: &Call<'_>, member: Option<&Member>, shard: ShardId) -> BrokerId {
    let own = member.map_or(shard.0, |member| shard.place() % member.cores.max(1));
    let first = member.map_or(0, |member| member.number * IDS_PER_MEMBER);
    BrokerId((first + if call.sees_cores { own } else { 0 }) as i32)
}

fn node(call: &Call<'_>, catalog: &Snapshot, shard: ShardId) -> Option<BrokerId> {
    catalog.owner(shard).ok().map(|owner| node_on(call, owner.as_deref(), shard))
}

fn nodes(call: &Call<'_>, catalog: &Snapshot) -> BTreeMap<BrokerId, (StrBytes, i32)> {
    let Some(owner_table) = catalog.owner_table() else {
        return catalog
            .shards()
            .map(|(_, shard)| (node_on(call, None, shard), call.address()))
            .collect();
    };
    let (scheme, name) =
        (KAFKA[usize::from(call.is_secure)], call.listener().map(|one| &*one.name));
    let reachable = owner_table
        .members
        .values()
        .filter_map(|one| Some((one, host_and_port(one.listener(scheme, name)?)?)));
    reachable
        .flat_map(|(one, address)| {
            (0..one.cores)
                .map(move |core| (node_on(call, Some(one), ShardId(core)), address.clone()))
        })
        .collect()
}

fn rack(catalog: &Snapshot, node: BrokerId) -> Option<StrBytes> {
    catalog
        .topology
        .as_ref()?
        .members
        .get(&(node.0 as u32 / IDS_PER_MEMBER))?
        .rack
        .as_deref()
        .map(text)
}

fn described_topic(call: &Call<'_>, name: &TopicName, topic: &Topic) -> MetadataResponseTopic {
    let catalog = call.admin.catalog.snapshot();
    let table = catalog.owner_table().unwrap_or_default();
    let partitions = topic.partitions().map(|one| {
        let node = node(call, &catalog, one.shard);
        let partition = MetadataResponsePartition::default()
            .with_partition_index(one.index as i32)
            .with_error_code(super::error_code(&node.ok_or(Code::LeaderNotAvailable)))
            .with_leader_id(node.unwrap_or(NOBODY));
        let Some(group) = table.groups.get(&one.shard) else {
            return partition
                .with_replica_nodes(Vec::from_iter(node))
                .with_isr_nodes(Vec::from_iter(node));
        };
        let nodes = |is_wanted: fn(&ReplicaView) -> bool| {
            let node_of = |broker: u32| {
                table
                    .members
                    .get(&broker)
                    .map_or(BrokerId((broker * IDS_PER_MEMBER) as i32), |member| {
                        node_on(call, Some(member), one.shard)
                    })
            };
            Vec::from_iter(
                group
                    .replicas
                    .iter()
                    .filter(|replica| is_wanted(replica))
                    .map(|replica| node_of(replica.broker)),
            )
        };
        partition
            .with_leader_epoch(group.epoch.min(i32::MAX as u64) as i32)
            .with_replica_nodes(nodes(|_| true))
            .with_isr_nodes(nodes(|replica| replica.is_in_sync))
            .with_offline_replicas(nodes(|replica| replica.state == ReplicaState::Down))
    });
    MetadataResponseTopic::default()
        .with_name(Some(text(name.local()).into()))
        .with_topic_id(topic_id(topic))
        .with_partitions(partitions.collect())
}

pub(super) async fn metadata(call: &Call<'_>, request: MetadataRequest) -> MetadataResponse {
    let mut topics =
        match request.topics.filter(|named| !named.is_empty() || call.frame.head.version > 0) {
            None => all_topics(call),
            Some(named) => {
                let mut seen = HashSet::new();
                let asked = named.iter().map(|one| match &one.name {
                    Some(name) if !name.is_empty() => TopicRef::Name(name),
                    _ => TopicRef::new("", one.topic_id),
                });
                each(asked.filter(|topic| seen.insert(*topic)), async |topic| {
                    one_topic(call, topic, request.allow_auto_topic_creation).await
                })
                .await
            }
        };
    if request.include_topic_authorized_operations {
        for topic in &mut topics {
            let name = topic.name.as_deref().map_or("", |name| name);
            topic.topic_authorized_operations =
                operations::of_topic(call, name, topic.error_code == 0);
        }
    }
    let catalog = call.admin.catalog.snapshot();
    let nodes = nodes(call, &catalog);
    let controller = controller(call, &catalog);
    let broker = |(node, (host, port))| {
        MetadataResponseBroker::default()
            .with_rack(rack(&catalog, node))
            .with_node_id(node)
            .with_host(host)
            .with_port(port)
    };
    MetadataResponse::default()
        .with_brokers(nodes.into_iter().map(broker).collect())
        .with_cluster_id(Some(text(call.admin.cluster_name())))
        .with_controller_id(controller)
        .with_cluster_authorized_operations(operations::of_cluster(
            call,
            request.include_cluster_authorized_operations,
        ))
        .with_topics(topics)
}

/// Any broker can answer what clients send to the controller.
fn controller(call: &Call<'_>, catalog: &Snapshot) -> BrokerId {
    let any = || nodes(call, catalog).into_keys().next();
    node(call, catalog, FIRST_SHARD).or_else(any).unwrap_or(NOBODY)
}

pub(super) async fn describe_cluster(
    call: &Call<'_>,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINTS {
        return response
            .with_error_code(Code::MismatchedEndpointType.code())
            .with_error_message(Some("there are only brokers here, and no controllers".into()));
    }
    let catalog = call.admin.catalog.snapshot();
    let brokers = nodes(call, &catalog).into_iter().map(|(node, (host, port))| {
        DescribeClusterBroker::default()
            .with_rack(rack(&catalog, node))
            .with_broker_id(node)
            .with_host(host)
            .with_port(port)
    });
    response
        .with_cluster_id(text(call.admin.cluster_name()))
        .with_controller_id(controller(call, &catalog))
        .with_cluster_authorized_operations(operations::of_cluster(
            call,
            request.include_cluster_authorized_operations,
        ))
        .with_brokers(brokers.collect())
}

pub(super) fn visible_topics<'a>(
    call: &'a Call<'_>,
    catalog: &'a Snapshot,
) -> impl Iterator<Item = (&'a TopicName, &'a Topic)> {
    let (namespace, who) = (&call.caller.namespace, &call.caller.principal);
    let served =
        catalog.check_served(namespace).into_iter().flat_map(|()| catalog.topics(namespace));
    served.filter(move |(name, _)| {
        name.is_persistent()
            && !catalog.is_router(name)
            && catalog.authorize(who, Right::Topic(name, Use::Describe)).is_ok()
    })
}

fn all_topics(call: &Call<'_>) -> Vec<MetadataResponseTopic> {
    let catalog = call.admin.catalog.snapshot();
    visible_topics(call, &catalog).map(|(name, topic)| described_topic(call, name, topic)).collect()
}

/// Lists the partitions whose shards are gaining or losing a replica, which happens only in a replicated cluster.
pub(super) async fn list_reassignments(
    call: &Call<'_>,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let catalog = call.admin.catalog.snapshot();
    let table = catalog.owner_table().unwrap_or_default();
    let asked = request
        .topics
        .as_ref()
        .map(|all| all.iter().map(|one| (&**one.name, &one.partition_indexes[..])));
    let topics =
        super::log_dirs::wanted(call, &catalog, asked).into_iter().map(|(name, partitions)| {
            let moving = partitions.into_iter().filter_map(|one| {
                let replicas = &table.groups.get(&one.shard)?.replicas;
                let nodes = |state: Option<ReplicaState>| {
                    let chosen = replicas
                        .iter()
                        .filter(|replica| state.is_none_or(|state| replica.state == state));
                    Vec::from_iter(
                        chosen.map(|replica| BrokerId((replica.broker * IDS_PER_MEMBER) as i32)),
                    )
                };
                let described = OngoingPartitionReassignment::default()
                    .with_partition_index(one.index as i32)
                    .with_replicas(nodes(None))
                    .with_adding_replicas(nodes(Some(ReplicaState::Rebuilding)))
                    .with_removing_replicas(nodes(Some(ReplicaState::Leaving)));
                (described.adding_replicas.len() + described.removing_replicas.len() > 0)
                    .then_some(described)
            });
            OngoingTopicReassignment::default()
                .with_name(text(name.local()).into())
                .with_partitions(moving.collect())
        });
    ListPartitionReassignmentsResponse::default()
        .with_error_message(None)
        .with_topics(topics.filter(|topic| !topic.partitions.is_empty()).collect())
}

/// Auto-creates a topic. The topic is partitioned even if its namespace's default is not, so
/// that partitions can be added as in Kafka.
async fn create_at_first_use(call: &Call<'_>, name: &TopicName) -> Result<Arc<Snapshot>, Refusal> {
    check_legal(name.local())?;
    let partitions = call.admin.catalog.snapshot().creation(name)?.unwrap_or(1);
    let create = Change::CreateTopic(name.clone(), Some(partitions), Labels::default());
    match call.admin.change(create).await {
        // Another client created the topic first.
        Err(refusal) if refusal.code == ErrorCode::AlreadyExists => {
            call.admin.change(Change::Nothing).await
        }
        outcome => outcome,
    }
}

pub(super) async fn one_topic(
    call: &Call<'_>,
    asked: TopicRef<'_>,
    may_create: bool,
) -> MetadataResponseTopic {
    let is_named = matches!(asked, TopicRef::Name(_));
    let found = async {
        let name = call.find_topic(asked, Use::Describe)?;
        let mut catalog = call.admin.catalog.snapshot();
        if may_create
            && is_named
            && catalog.topic(&name).is_err()
            && call.may(Right::Topic(&name, Use::See))
        {
            catalog = create_at_first_use(call, &name).await?;
        }
        Ok::<_, Refusal>(described_topic(call, &name, catalog.topic(&name)?))
    };
    found.await.unwrap_or_else(|refusal| {
        let code = match refusal.code.is_retryable() {
            true => Code::LeaderNotAvailable,
            false => asked.code_of(&refusal),
        };
        let (name, id) = asked.fields();
        let has_name = is_named || call.frame.head.version < FIRST_WITH_NULL_NAMES;
        MetadataResponseTopic::default()
            .with_name(has_name.then(|| text(name).into()))
            .with_topic_id(id)
            .with_error_code(code.code())
    })
}

/// Names the first node of the broker that owns the coordinator's shard. A connection to any node of
/// that broker reaches the coordinator.
pub(super) async fn find_coordinator(
    call: &Call<'_>,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let moving = (Code::CoordinatorNotAvailable, "the coordinator is moving between brokers");
    let is_transactional = request.key_type == coordinator::TRANSACTION;
    let prepared = async {
        if is_transactional {
            call.authorize_transactions(Use::See, None)?;
            call.admin.transaction_coordinator(0).await?;
        }
        Ok(())
    };
    let prepared = prepared.await.map_err(|refusal: Refusal| match refusal.code {
        code if code.is_retryable() => moving,
        ErrorCode::LimitExceeded => {
            (Code::PolicyViolation, "the broker's limit on topics has no room for the coordinators")
        }
        _ => (
            Code::TransactionalIdAuthorizationFailed,
            "the role has no right in the namespace, or this cluster does not have it",
        ),
    });
    let catalog = call.admin.catalog.snapshot();
    let nodes = nodes(call, &catalog);
    let find = |key: &str| {
        let shard = match is_transactional {
            true => {
                catalog.transaction_coordinator(coordinator_of(&call.caller.namespace, key))?.shard
            }
            false => catalog.group_shard(&call.group_id(key)),
        };
        let node = node_on(call, catalog.owner(shard).ok()?.as_deref(), FIRST_SHARD);
        Some((node, nodes.get(&node)?.clone()))
    };
    coordinator::answer(call.frame.head, request, |key| {
        prepared.and_then(|()| find(key).ok_or(moving))
    })
}
