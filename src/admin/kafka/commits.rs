//! Storing and deleting groups' commits. Each commit is kept by its partition's shard, and is
//! durable before it is answered.

use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use std::collections::{BTreeMap, HashSet};

use futures_util::future::try_join_all;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use serde_json::json;
use tokio::sync::{OnceCell, OwnedRwLockReadGuard};

use super::groups;
use super::transactions::producer_epoch;
use super::{Call, each, error_code};
use crate::admin::kafka::lag;
use crate::catalog::{Placement, Right, Use};
use crate::coordinator::{
    Group, GroupCoordinator, GroupError, MemberIdentity, Request, RequestKind, Response,
};
use crate::engine::AdminOp;
use crate::engine::transactions::{JoinRule, Membership, TransactionOp};
use crate::protocol::kafka::{Code, TopicRef, code_of, membership};
use crate::types::{ErrorCode, Offset, Refusal, TopicName};

pub(super) const MAX_METADATA_BYTES: usize = 4096;
/// The first version of TxnOffsetCommit that needs no AddOffsetsToTxn before it.
const FIRST_THAT_BEGINS: i16 = 5;

/// A group's partitions, by topic.
pub(super) type CommittedPartitions = BTreeMap<TopicName, Vec<Placement>>;

pub(super) fn code_for_group(refusal: Refusal) -> Code {
    match refusal.code {
        ErrorCode::Unavailable | ErrorCode::OutcomeUnknown => Code::CoordinatorLoadInProgress,
        ErrorCode::TooLarge => Code::InvalidCommitOffsetSize,
        // A subscription already has the group's name.
        ErrorCode::InUse => Code::InvalidGroupId,
        _ => code_of(&refusal),
    }
}

pub(super) fn check_id_known(
    named: TopicRef<'_>,
    found: &Result<TopicName, Refusal>,
) -> Result<(), Code> {
    match found {
        Err(refusal) if named.code_of(refusal) == Code::UnknownTopicId => Err(Code::UnknownTopicId),
        _ => Ok(()),
    }
}

/// Finds the partitions on which the namespace's groups have commits, for all groups or `only`
/// one.
pub(super) async fn find_groups(
    call: &Call<'_>,
    only: Option<&str>,
) -> Result<BTreeMap<String, CommittedPartitions>, Code> {
    let prefix = TopicName::bound(&call.caller.namespace, true, "").to_string();
    let (found, catalog) = loop {
        let before = call.admin.catalog.snapshot();
        let asked = before
            .shards()
            .map(|(_, shard)| lag::groups_on_shard(call.admin, shard, &prefix, only));
        let found = try_join_all(asked).await.map_err(code_for_group)?;
        let after = call.admin.catalog.snapshot();
        // Retry if a partition has moved meanwhile, since both its shards may have missed it.
        if after.broker.moves == before.broker.moves {
            break (before.shards().map(|(_, shard)| shard).zip(found).collect::<Vec<_>>(), after);
        }
    };
    let mut groups = BTreeMap::<_, CommittedPartitions>::new();
    for (shard, found) in found {
        for (group, id) in found {
            if let Some(record) = catalog.partition(id).filter(|record| record.shard == shard) {
                let partitions = groups
                    .entry(group)
                    .or_default()
                    .entry(TopicName::clone(&record.topic))
                    .or_default();
                partitions.push(Placement { id, shard, index: record.index.unwrap_or(0) });
            }
        }
    }
    Ok(groups)
}

pub(super) async fn put_commit(
    call: &Call<'_>,
    group: &str,
    partition: Result<Placement, Refusal>,
    place: Option<(Offset, String)>,
) -> Result<(), Code> {
    let op = AdminOp::Commit { name: group.into(), place };
    call.admin
        .run_on(partition.map_err(code_for_group)?, op)
        .await
        .map(drop)
        .map_err(code_for_group)
}

/// Checks the sender's membership. The guard must be kept until the commit has been stored.
async fn validate_commit(
    call: &Call<'_>,
    group: &str,
    who: MemberIdentity,
    is_transactional: bool,
) -> Result<OwnedRwLockReadGuard<i32>, Code> {
    // A transactional producer need not say which member has read the messages.
    let is_anonymous = who.generation < 0 && who.member_id.is_empty() && who.instance_id.is_none();
    let group = call.group_id(group);
    let guard = call.admin.commit_order.begin_commit(&group, who.generation).await;
    let may_share = || call.may(Right::Namespace(&call.caller.namespace, Use::Consume));
    match call.ask_coordinator(Request { group, kind: RequestKind::ValidateCommit(who) }).await {
        Response::Failed(GroupError::RebalanceInProgress) if is_transactional => Ok(guard),
        Response::Failed(GroupError::UnknownMemberId)
            if is_transactional && is_anonymous && may_share() =>
        {
            Ok(guard)
        }
        Response::Failed(GroupError::StaleMemberEpoch) if is_transactional => {
            Err(Code::IllegalGeneration)
        }
        Response::Failed(error) => Err(error.into()),
        _ => Ok(guard),
    }
}

pub(super) async fn commit(
    call: &Call<'_>,
    mut request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    for (topic, id) in request.topics.iter_mut().zip(&call.frame.topic_ids) {
        topic.topic_id = *id;
    }
    // The sender is validated once, when the first partition that it may consume is reached.
    let validated = OnceCell::new();
    let validate = || {
        let who = membership::identity(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id_or_member_epoch,
        );
        validate_commit(call, &request.group_id, who, false)
    };
    let topics = each(&request.topics, async |asked| {
        let named = TopicRef::new(&asked.name, asked.topic_id);
        let topic = call.find_topic(named, Use::Consume);
        let partitions = each(&asked.partitions, async |part| {
            let stored = async {
                check_id_known(named, &topic)?;
                let partition = call.partition(&topic, part.partition_index);
                let note = part.committed_metadata.as_deref().unwrap_or_default();
                partition.clone().map_err(code_for_group)?;
                let validation = validated.get_or_init(validate).await;
                validation.as_ref().map_err(|code| *code)?;
                if note.len() > MAX_METADATA_BYTES {
                    return Err(Code::OffsetMetadataTooLarge);
                }
                let place = Some((part.committed_offset.cast_unsigned(), note.to_owned()));
                put_commit(call, &request.group_id, partition, place).await
            };
            OffsetCommitResponsePartition::default()
                .with_partition_index(part.partition_index)
                .with_error_code(error_code(&stored.await))
        });
        OffsetCommitResponseTopic::default()
            .with_name(asked.name.clone())
            .with_topic_id(asked.topic_id)
            .with_partitions(partitions.await)
    });
    let topics = topics.await;
    if topics.iter().flat_map(|topic| &topic.partitions).any(|part| part.error_code == 0) {
        let noted = call.on_coordinator_of(&request.group_id, GroupCoordinator::handle_committed);
        // The commit stands even if the coordinator has moved meanwhile.
        _ = noted.await;
    }
    OffsetCommitResponse::default().with_topics(topics)
}

/// Stores commits that take effect when the producer's transaction commits. Until it ends, a partition's next owner
/// is told to wait for a stable offset.
pub(super) async fn commit_in_transaction(
    call: &Call<'_>,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let rule = if call.frame.head.version >= FIRST_THAT_BEGINS {
        JoinRule::Always
    } else {
        JoinRule::IfOpen
    };
    let membership =
        Membership::Producer(producer_epoch(request.producer_id, request.producer_epoch), rule);
    let validated = OnceCell::new();
    let validate = || {
        let who = membership::identity(
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        );
        validate_commit(call, &request.group_id, who, true)
    };
    let topics = each(&request.topics, async |asked| {
        let topic = call.topic(&asked.name, Use::Consume);
        let partitions = each(&asked.partitions, async |part| {
            let stored = async {
                let partition =
                    call.partition(&topic, part.partition_index).map_err(code_for_group)?;
                validated.get_or_init(validate).await.as_ref().map_err(|code| *code)?;
                let note = part.committed_metadata.as_deref().unwrap_or_default().to_owned();
                if note.len() > MAX_METADATA_BYTES {
                    return Err(Code::OffsetMetadataTooLarge);
                }
                let (group, offset) =
                    (request.group_id.to_string(), part.committed_offset.cast_unsigned());
                let op = TransactionOp::CommitOffset { membership, group, offset, note };
                call.admin.run_transaction_op(partition, op).await.map_err(|refusal| match refusal
                    .code
                {
                    ErrorCode::Fenced => Code::InvalidProducerEpoch,
                    ErrorCode::Held => Code::CoordinatorLoadInProgress,
                    _ => code_for_group(refusal),
                })
            };
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(part.partition_index)
                .with_error_code(error_code(&stored.await))
        });
        TxnOffsetCommitResponseTopic::default()
            .with_name(asked.name.clone())
            .with_partitions(partitions.await)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.await)
}

pub(super) async fn delete_commits(
    call: &Call<'_>,
    request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let name = &**request.group_id;
    let members = async {
        groups::visible_group(call, name, groups::Purpose::Delete)
            .await?
            .ok_or(Code::GroupIdNotFound)?;
        let paused = call.admin.commit_order.pause_commits(&call.group_id(name)).await;
        Ok::<_, Code>((call.read_group(name, Group::copy_members).await?, paused))
    };
    let (members, _paused) = match members.await {
        Ok(found) => found,
        Err(code) => return OffsetDeleteResponse::default().with_error_code(code.code()),
    };
    let named = HashSet::<&str>::from_iter(request.topics.iter().map(|asked| &**asked.name));
    let subscribed = members.iter().flat_map(|member| member.profile.topics());
    let subscribed = HashSet::<&str>::from_iter(subscribed.filter(|topic| named.contains(topic)));
    let topics = each(&request.topics, async |asked| {
        let topic = call.topic(&asked.name, Use::Consume);
        let is_read = subscribed.contains(&**asked.name);
        let partitions = each(&asked.partitions, async |part| {
            let deleted = match call.partition(&topic, part.partition_index) {
                Ok(_) if is_read => Err(Code::GroupSubscribedToTopic),
                partition => put_commit(call, name, partition, None).await,
            };
            OffsetDeleteResponsePartition::default()
                .with_partition_index(part.partition_index)
                .with_error_code(error_code(&deleted))
        })
        .await;
        if partitions.iter().any(|one| one.error_code == 0) {
            call.record(&asked.name, json!({ "group": name })).await;
        }
        OffsetDeleteResponseTopic::default()
            .with_name(asked.name.clone())
            .with_partitions(partitions)
    });
    OffsetDeleteResponse::default().with_topics(topics.await)
}
