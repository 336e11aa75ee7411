//! Reading groups' commits back, for OffsetFetch. From version 8 on, one request asks about several
//! groups.

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{GroupId, OffsetFetchRequest, OffsetFetchResponse};

use super::commits::{MAX_METADATA_BYTES, check_id_known, code_for_group};
use super::{Call, each, error_code};
use super::{commits, groups};
use crate::catalog::Right;
use crate::engine::{AdminOp, Commit, EventKind};
use crate::protocol::kafka::{Code, TopicRef, text, topic_id};
use crate::types::{ErrorCode, Refusal, TopicName};

const FIRST_WITH_GROUPS: i16 = 8;
const FIRST_WITH_IDS: i16 = 10;
/// The offset of a partition where the group has no commit.
const NO_COMMIT: i64 = -1;

/// Topics, each with the indexes of some of its partitions.
type RequestedOffsets<'a> = Vec<(TopicRef<'a>, &'a [i32])>;

async fn commit_of(
    call: &Call<'_>,
    group: &str,
    topic: &Result<TopicName, Refusal>,
    index: i32,
    requires_stable: bool,
) -> Result<Option<Commit>, Code> {
    let found = async {
        call.admin
            .run_on(
                call.partition(topic, index)?,
                AdminOp::Committed { name: group.into(), requires_stable },
            )
            .await
    };
    match found.await {
        Ok(EventKind::Committed(commit)) => Ok(commit),
        Ok(other) => unreachable!("a shard answered with {other:?}, and not a commit"),
        Err(refusal) if matches!(refusal.code, ErrorCode::NotFound | ErrorCode::InvalidName) => {
            Ok(None)
        }
        Err(refusal) if refusal.code == ErrorCode::Held => Err(Code::UnstableOffsetCommit),
        Err(refusal) => Err(code_for_group(refusal)),
    }
}

async fn commits_on(
    call: &Call<'_>,
    group: &str,
    named: TopicRef<'_>,
    indexes: Vec<i32>,
    requires_stable: bool,
) -> OffsetFetchResponseTopics {
    let topic = call.find_topic(named, groups::use_for_offsets(call, group));
    let partitions = each(indexes, async |index| {
        let found = async {
            check_id_known(named, &topic)?;
            commit_of(call, group, &topic, index, requires_stable).await
        };
        let found = found.await;
        let answer = OffsetFetchResponsePartitions::default()
            .with_partition_index(index)
            .with_error_code(error_code(&found));
        let commit = found.ok().flatten();
        answer
            .with_committed_offset(commit.as_ref().map_or(NO_COMMIT, Commit::as_written))
            .with_metadata(Some(commit.map(|commit| commit.note).unwrap_or_default().into()))
    });
    let (name, id) = named.fields();
    OffsetFetchResponseTopics::default()
        .with_name(text(name).into())
        .with_topic_id(id)
        .with_partitions(partitions.await)
}

/// Reads one group's commits. If `asked` is `None`, returns all its commits on topics that the
/// role may read. `partition_count` is a running total over the request's groups.
async fn commits_of(
    call: &Call<'_>,
    group: &GroupId,
    asked: Option<RequestedOffsets<'_>>,
    requires_stable: bool,
    partition_count: &mut usize,
) -> OffsetFetchResponseGroup {
    let response = OffsetFetchResponseGroup::default().with_group_id(group.clone());
    let wanted_use = groups::use_for_offsets(call, group);
    if !groups::has_describe_acl(call, group)
        && let Err(error) = call.with_permissions(|caller| caller.authorize_group(group))
    {
        return response.with_error_code(Code::from(error).code());
    }
    // A partition's new owner must see the last commit of its previous owner.
    drop(call.admin.commit_order.pause_commits(&call.group_id(group)).await);
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    let found = match asked {
        Some(_) => BTreeMap::new(),
        None => match commits::find_groups(call, Some(group)).await {
            Ok(found) => found,
            Err(code) => return response.with_error_code(code.code()),
        },
    };
    let committed = found.values().flatten();
    for (name, partitions) in committed.filter(|(name, _)| call.may(Right::Topic(name, wanted_use)))
    {
        let named = match call.admin.catalog.snapshot().topic(name) {
            Ok(topic) if call.frame.head.version >= FIRST_WITH_IDS => TopicRef::Id(topic_id(topic)),
            Ok(_) => TopicRef::Name(name.local()),
            Err(_) => continue,
        };
        wanted.insert(named, partitions.iter().map(|one| one.index as i32).collect());
    }
    for (named, indexes) in asked.into_iter().flatten() {
        wanted.entry(named).or_default().extend(indexes);
    }
    *partition_count += wanted.values().map(Vec::len).sum::<usize>();
    call.await_turn(*partition_count * MAX_METADATA_BYTES).await;
    let topics = each(wanted, async |(named, mut indexes)| {
        indexes.sort_unstable();
        indexes.dedup();
        commits_on(call, group, named, indexes, requires_stable).await
    })
    .await;
    // Clients retry after this code only if it is set on the whole group.
    let later = Code::CoordinatorLoadInProgress.code();
    let is_later =
        topics.iter().flat_map(|topic| &topic.partitions).any(|one| one.error_code == later);
    response.with_error_code(if is_later { later } else { 0 }).with_topics(topics)
}

pub(super) async fn committed(
    call: &Call<'_>,
    mut request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    if call.frame.head.version < FIRST_WITH_GROUPS {
        let asked = request.topics.as_ref().map(|topics| {
            topics.iter().map(|one| (TopicRef::Name(&one.name), &*one.partition_indexes)).collect()
        });
        return in_old_layout(
            commits_of(call, &request.group_id, asked, request.require_stable, &mut 0).await,
        );
    }
    let topics = request.groups.iter_mut().flat_map(|group| group.topics.iter_mut().flatten());
    for (topic, id) in topics.zip(&call.frame.topic_ids) {
        topic.topic_id = *id;
    }
    // Each group is answered once, or a short request could ask for an answer of any size.
    let mut groups = BTreeMap::new();
    for group in &request.groups {
        let asked = group.topics.as_ref().map(|topics| {
            let all = topics.iter();
            all.map(|one| (TopicRef::new(&one.name, one.topic_id), &*one.partition_indexes))
        });
        let known = groups.entry(&group.group_id).or_insert(Some(RequestedOffsets::new()));
        match (known.as_mut(), asked) {
            (Some(known), Some(asked)) => known.extend(asked),
            _ => *known = None,
        }
    }
    let mut response = OffsetFetchResponse::default();
    let mut partition_count = 0;
    // One group at a time, since each may make every shard scan its partitions.
    for (group, asked) in groups {
        response.groups.push(
            commits_of(call, group, asked, request.require_stable, &mut partition_count).await,
        );
    }
    response
}

fn in_old_layout(group: OffsetFetchResponseGroup) -> OffsetFetchResponse {
    let topics = group.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|one| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(one.error_code)
                .with_committed_offset(one.committed_offset)
                .with_metadata(one.metadata)
        });
        OffsetFetchResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_error_code(group.error_code).with_topics(topics.collect())
}
