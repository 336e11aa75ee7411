//! Where things are. Each shard shows as a broker at the same address, so that a client opens a connection for each.

use std::collections::{BTreeSet, HashSet};

use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest, MetadataResponse,
};

use super::topics::check_legal;
use super::{Call, each};
use crate::catalog::{Change, Right, Topic, Use};
use crate::model::{ErrorCode, Refusal, ShardId};
use crate::protocol::kafka::{Code, code_of, text};

/// It stands for the controller and for every group's coordinator.
const FIRST: BrokerId = BrokerId(0);

impl Call<'_> {
    /// A client that cannot tell them apart is shown one, and its requests are forwarded.
    fn node(&self, shard: ShardId) -> BrokerId {
        if self.tells_brokers_apart { BrokerId(shard.0 as i32) } else { FIRST }
    }

    fn described_topic(&self, local: &str, topic: Result<&Topic, Code>) -> MetadataResponseTopic {
        let partitions = topic.into_iter().flat_map(Topic::partitions).map(|one| {
            MetadataResponsePartition::default()
                .with_partition_index(one.index as i32)
                .with_leader_id(self.node(one.shard))
                .with_replica_nodes(vec![self.node(one.shard)])
                .with_isr_nodes(vec![self.node(one.shard)])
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
        let (host, port) = &self.address;
        let nodes: BTreeSet<_> =
            self.admin.catalog.snapshot().shards().map(|(_, shard)| self.node(shard)).collect();
        let broker = |node| {
            MetadataResponseBroker::default()
                .with_node_id(node)
                .with_host(host.clone())
                .with_port(*port)
        };
        MetadataResponse::default()
            .with_brokers(nodes.into_iter().map(broker).collect())
            .with_cluster_id(Some(text(self.admin.cluster_name())))
            .with_controller_id(FIRST)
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
            if refusal.code == ErrorCode::Unavailable {
                Code::LeaderNotAvailable
            } else {
                code_of(&refusal)
            }
        };
        found.await.unwrap_or_else(|refusal| self.described_topic(local, Err(code(refusal))))
    }

    pub(super) async fn find_coordinator(
        &self,
        _: FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        let (host, port) = self.address.clone();
        FindCoordinatorResponse::default()
            .with_node_id(FIRST)
            .with_host(host)
            .with_port(port)
            .with_error_message(None)
    }
}
