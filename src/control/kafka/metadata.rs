//! Where things are. Each shard shows as a broker at the same address, so that a client opens a connection for each.
//! In a cluster each core of each broker does.

use std::collections::{BTreeMap, HashSet};

use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest, MetadataResponse,
};

use super::topics::check_legal;
use kafka_protocol::protocol::StrBytes;

use super::{COORDINATOR, Call, each, host_and_port};
use crate::catalog::{Change, Right, Snapshot, Topic, Use};
use crate::model::roster::{KAFKA, Member};
use crate::model::{Refusal, ShardId};
use crate::protocol::kafka::{Code, code_of, text};

const NOBODY: BrokerId = BrokerId(-1);
/// As many as a broker can have cores.
const IDS_PER_MEMBER: u32 = 1024;

impl Call<'_> {
    /// A client that cannot tell them apart is shown one for each broker, and its requests are forwarded.
    fn node_on(&self, member: Option<&Member>, shard: ShardId) -> BrokerId {
        let own = member.map_or(shard.0, |member| shard.place() % member.cores.max(1));
        let first = member.map_or(0, |member| member.number * IDS_PER_MEMBER);
        BrokerId((first + if self.tells_brokers_apart { own } else { 0 }) as i32)
    }

    fn node(&self, catalog: &Snapshot, shard: ShardId) -> Option<BrokerId> {
        catalog.owner(shard).ok().map(|owner| self.node_on(owner.as_deref(), shard))
    }

    fn nodes(&self, catalog: &Snapshot) -> BTreeMap<BrokerId, (StrBytes, i32)> {
        let Some(roster) = catalog.roster() else {
            return catalog
                .shards()
                .map(|(_, shard)| (self.node_on(None, shard), self.address.clone()))
                .collect();
        };
        let reachable = roster.members.values().filter_map(|one| {
            Some((one, host_and_port(one.address(KAFKA, self.is_secure).ok()?)?))
        });
        reachable
            .flat_map(|(one, address)| {
                (0..one.cores)
                    .map(move |core| (self.node_on(Some(one), ShardId(core)), address.clone()))
            })
            .collect()
    }

    fn described_topic(&self, local: &str, topic: Result<&Topic, Code>) -> MetadataResponseTopic {
        let catalog = self.admin.catalog.snapshot();
        let partitions = topic.into_iter().flat_map(Topic::partitions).map(|one| {
            let node = self.node(&catalog, one.shard);
            MetadataResponsePartition::default()
                .with_partition_index(one.index as i32)
                .with_error_code(super::number(&node.ok_or(Code::LeaderNotAvailable)))
                .with_leader_id(node.unwrap_or(NOBODY))
                .with_replica_nodes(Vec::from_iter(node))
                .with_isr_nodes(Vec::from_iter(node))
        });
        MetadataResponseTopic::default()
            .with_name(Some(text(local).into()))
            .with_error_code(super::number(&topic))
            .with_partitions(partitions.collect())
    }

    pub(super) async fn metadata(&self, request: MetadataRequest) -> MetadataResponse {
        let topics =
            match request.topics.filter(|named| !named.is_empty() || self.frame.head.version > 0) {
                None => self.all_topics(),
                Some(named) => {
                    let mut seen = HashSet::new();
                    let names = named
                        .iter()
                        .filter_map(|one| one.name.as_deref())
                        .filter(|name| seen.insert(*name));
                    each(names, async |name| {
                        self.one_topic(name, request.allow_auto_topic_creation).await
                    })
                    .await
                }
            };
        let catalog = self.admin.catalog.snapshot();
        let nodes = self.nodes(&catalog);
        // Any broker will do for that.
        let controller =
            self.node(&catalog, COORDINATOR).or(nodes.keys().next().copied()).unwrap_or(NOBODY);
        let broker = |(node, (host, port))| {
            MetadataResponseBroker::default().with_node_id(node).with_host(host).with_port(port)
        };
        MetadataResponse::default()
            .with_brokers(nodes.into_iter().map(broker).collect())
            .with_cluster_id(Some(text(self.admin.cluster_name())))
            .with_controller_id(controller)
            .with_topics(topics)
    }

    fn all_topics(&self) -> Vec<MetadataResponseTopic> {
        let catalog = self.admin.catalog.snapshot();
        let is_served = catalog.check_served(&self.namespace).is_ok();
        let stored = catalog
            .topics(&self.namespace)
            .filter(|(name, _)| is_served && name.is_persistent() && !catalog.is_router(name));
        let seen = stored.filter(|(name, _)| {
            catalog.authorize(&self.principal, Right::Topic(name, Use::See)).is_ok()
        });
        seen.map(|(name, topic)| self.described_topic(name.local(), Ok(topic))).collect()
    }

    async fn one_topic(&self, local: &str, may_create: bool) -> MetadataResponseTopic {
        let found = async {
            let (name, mut catalog) = (self.topic(local, Use::See)?, self.admin.catalog.snapshot());
            if may_create && catalog.topic(&name).is_err() {
                check_legal(local).and_then(|()| catalog.creation(&name))?;
                catalog = self.admin.change(Change::EnsureTopic(name.clone(), None)).await?;
            }
            Ok::<_, Refusal>(self.described_topic(local, Ok(catalog.topic(&name)?)))
        };
        let code = |refusal: Refusal| {
            if refusal.code.is_retryable() { Code::LeaderNotAvailable } else { code_of(&refusal) }
        };
        found.await.unwrap_or_else(|refusal| self.described_topic(local, Err(code(refusal))))
    }

    pub(super) async fn find_coordinator(
        &self,
        _: FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        let (catalog, response) = (
            self.admin.catalog.snapshot(),
            FindCoordinatorResponse::default().with_error_message(None),
        );
        match self
            .node(&catalog, COORDINATOR)
            .and_then(|node| self.nodes(&catalog).remove_entry(&node))
        {
            Some((node, (host, port))) => {
                response.with_node_id(node).with_host(host).with_port(port)
            }
            None => response
                .with_error_code(Code::CoordinatorNotAvailable.code())
                .with_node_id(NOBODY)
                .with_port(-1),
        }
    }
}
