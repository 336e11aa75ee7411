//! DescribeTopicPartitions, which gives the topics of a Metadata response a page of partitions at a time.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};

use super::{Call, metadata};
use crate::protocol::kafka::{TopicRef, text};

/// As in Kafka.
const MAX_PAGE: i32 = 2000;

fn partition(one: MetadataResponsePartition) -> DescribeTopicPartitionsResponsePartition {
    DescribeTopicPartitionsResponsePartition::default()
        .with_error_code(one.error_code)
        .with_partition_index(one.partition_index)
        .with_leader_id(one.leader_id)
        .with_leader_epoch(one.leader_epoch)
        .with_replica_nodes(one.replica_nodes)
        .with_isr_nodes(one.isr_nodes)
        .with_eligible_leader_replicas(Some(Vec::new()))
        .with_last_known_elr(Some(Vec::new()))
        .with_offline_replicas(one.offline_replicas)
}

pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let catalog = call.admin.catalog.snapshot();
    let mut names = BTreeSet::from_iter(request.topics.iter().map(|asked| &**asked.name));
    if names.is_empty() {
        names.extend(metadata::visible_topics(call, &catalog).map(|(name, _)| name.local()));
    }
    let start = request
        .cursor
        .as_ref()
        .map_or(("", 0), |cursor| (&**cursor.topic_name, cursor.partition_index));
    let (mut response, mut room) = (
        DescribeTopicPartitionsResponse::default(),
        request.response_partition_limit.clamp(1, MAX_PAGE) as usize,
    );
    for name in names.range(start.0..) {
        let topic = metadata::one_topic(call, TopicRef::Name(name), false).await;
        let mut rest =
            topic.partitions.into_iter().filter(|one| (*name, one.partition_index) >= start);
        let partitions = Vec::from_iter(rest.by_ref().take(room).map(partition));
        room -= partitions.len();
        response.next_cursor = rest.next().map(|next| {
            Cursor::default()
                .with_topic_name(text(name).into())
                .with_partition_index(next.partition_index)
        });
        if !partitions.is_empty() || response.next_cursor.is_none() {
            let described = DescribeTopicPartitionsResponseTopic::default()
                .with_error_code(topic.error_code)
                .with_topic_authorized_operations(super::operations::of_topic(
                    call,
                    name,
                    topic.error_code == 0,
                ))
                .with_name(topic.name);
            response
                .topics
                .push(described.with_topic_id(topic.topic_id).with_partitions(partitions));
        }
        if response.next_cursor.is_some() {
            break;
        }
    }
    response
}
