//! DescribeLogDirs, from which tools learn the sizes of partitions. A broker shows one directory, which has the partitions
//! that the broker leads.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::{Call, each, metadata};
use crate::catalog::{Placement, Snapshot};
use crate::engine::{AdminOp, EventKind};
use crate::protocol::kafka::text;
use crate::types::TopicName;

/// The real path is not a tenant's business.
const DIRECTORY: &str = "/shards";

/// The partitions that the caller may see, of those that `asked` lists, or of all topics.
pub(super) fn wanted<'a, 'c>(
    call: &'c Call<'_>,
    catalog: &'c Snapshot,
    asked: Option<impl Iterator<Item = (&'a str, &'a [i32])>>,
) -> Vec<(&'c TopicName, Vec<Placement>)> {
    let asked = asked.map(|all| {
        let mut by_name = BTreeMap::<_, BTreeSet<i32>>::new();
        all.for_each(|(name, indexes)| by_name.entry(name).or_default().extend(indexes));
        by_name
    });
    let topics = metadata::visible_topics(call, catalog)
        .filter(|(name, _)| asked.as_ref().is_none_or(|asked| asked.contains_key(name.local())));
    let is_asked = |name: &TopicName, one: &Placement| {
        asked.as_ref().is_none_or(|asked| asked[name.local()].contains(&one.index.cast_signed()))
    };
    topics
        .map(|(name, topic)| (name, topic.partitions().filter(|one| is_asked(name, one)).collect()))
        .collect()
}

pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let catalog = call.admin.catalog.snapshot();
    let asked = request
        .topics
        .as_ref()
        .map(|all| all.iter().map(|one| (&**one.topic, &one.partitions[..])));
    let topics = each(wanted(call, &catalog, asked), async |(name, partitions)| {
        let sizes = each(
            partitions.into_iter().filter(|one| catalog.serves(one.shard)),
            async |partition| {
                let Ok(EventKind::Described(stats)) =
                    call.admin.run_on(partition, AdminOp::DescribeOnly(None)).await
                else {
                    return None;
                };
                Some(
                    DescribeLogDirsPartition::default()
                        .with_partition_index(partition.index.cast_signed())
                        .with_partition_size(stats.stored_bytes.cast_signed()),
                )
            },
        );
        DescribeLogDirsTopic::default()
            .with_name(text(name.local()).into())
            .with_partitions(sizes.await.into_iter().flatten().collect())
    });
    let topics = topics.await.into_iter().filter(|topic| !topic.partitions.is_empty());
    DescribeLogDirsResponse::default().with_results(vec![
        DescribeLogDirsResult::default()
            .with_log_dir(DIRECTORY.into())
            .with_topics(topics.collect()),
    ])
}
