//! Reads, moves and deletes a share group's start offsets, which are the cursors of its subscriptions.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{BufMut, BytesMut};
use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition, AlterShareGroupOffsetsResponseTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, DeleteShareGroupOffsetsRequest,
    DeleteShareGroupOffsetsResponse, DescribeShareGroupOffsetsRequest,
};
use serde_json::json;
use uuid::Uuid;

use super::commits::code_for_group;
use super::{Call, Failure, code_and_message, each, groups};
use crate::catalog::kafka::KafkaChange;
use crate::catalog::{Placement, Right, Use};
use crate::coordinator::{Group, GroupType};
use crate::engine::entries::SeekTarget;
use crate::engine::{AdminOp, EventKind};
use crate::protocol::kafka::writer::ResponseWriter;
use crate::protocol::kafka::{Code, topic_id};
use crate::types::{ErrorCode, Refusal, TopicName};

const FIRST_WITH_LAG: i16 = 1;

fn failure(refusal: Refusal) -> Failure {
    Failure(code_for_group(refusal.clone()), refusal.message)
}

fn id_of(call: &Call<'_>, topic: &Result<TopicName, Refusal>) -> Uuid {
    topic
        .as_ref()
        .ok()
        .and_then(|name| call.admin.catalog.snapshot().topic(name).map(topic_id).ok())
        .unwrap_or_default()
}

/// The first unacked offset and the backlog, or -1 for both if the group has not read the partition.
async fn position(
    call: &Call<'_>,
    group: &str,
    partition: Result<Placement, Refusal>,
) -> Result<[i64; 2], Refusal> {
    let found =
        async { call.admin.run_on(partition?, AdminOp::DescribeOnly(Some(group.into()))).await };
    let found = match found.await {
        Ok(EventKind::Described(stats)) => {
            stats.subscriptions.into_iter().find(|one| !one.is_group)
        }
        Err(refusal) if refusal.code != ErrorCode::NotFound => return Err(refusal),
        _ => None,
    };
    Ok(found.map_or([-1; 2], |one| [one.floor, one.backlog].map(u64::cast_signed)))
}

async fn describe_group(
    call: &Call<'_>,
    asked: &DescribeShareGroupOffsetsRequestGroup,
    out: &mut ResponseWriter,
) {
    let group = &**asked.group_id;
    let wanted_use = groups::use_for_offsets(call, group);
    let found = groups::visible_group(call, group, groups::Purpose::Describe)
        .await
        .map(|found| found.filter(|(kind, _)| *kind == GroupType::Share));
    let mut wanted = BTreeMap::<&str, BTreeSet<i32>>::new();
    match (&found, &asked.topics) {
        (Ok(_), Some(topics)) => topics
            .iter()
            .for_each(|one| wanted.entry(&one.topic_name).or_default().extend(&one.partitions)),
        (Ok(Some((_, all))), None) => {
            let visible = all.iter().filter(|(name, _)| call.may(Right::Topic(name, wanted_use)));
            wanted.extend(
                visible.map(|(name, partitions)| {
                    (name.local(), (0..partitions.len() as i32).collect())
                }),
            );
        }
        _ => {}
    }
    out.text(group);
    out.length(wanted.len(), 4);
    for (local, indexes) in wanted {
        let topic = call.topic(local, wanted_use);
        out.text(local);
        out.fields.put_slice(id_of(call, &topic).as_bytes());
        out.length(indexes.len(), 4);
        for (index, outcome) in each(indexes, async |index| {
            (index, position(call, group, call.partition(&topic, index)).await)
        })
        .await
        {
            let [start, lag] = *outcome.as_ref().unwrap_or(&[-1; 2]);
            out.fields.put_i32(index);
            out.fields.put_i64(start);
            out.fields.put_i32(-1);
            if call.frame.head.version >= FIRST_WITH_LAG {
                out.fields.put_i64(lag);
            }
            out.outcome(
                outcome.err().map(failure).map(|Failure(code, message)| (code, message)).as_ref(),
            );
            out.end_structure();
        }
        out.end_structure();
    }
    out.outcome(found.err().map(|code| (code, code.to_string())).as_ref());
    out.end_structure();
}

/// Returns the whole frame, since `kafka-protocol` lacks the version that has the lag.
pub(super) async fn describe(
    call: &Call<'_>,
    request: DescribeShareGroupOffsetsRequest,
) -> BytesMut {
    let mut out = ResponseWriter::new(call.frame.head, 0);
    let distinct = BTreeMap::from_iter(request.groups.iter().map(|asked| (&asked.group_id, asked)));
    out.length(distinct.len(), 4);
    for asked in distinct.into_values() {
        describe_group(call, asked, &mut out).await;
    }
    out.into_frame()
}

/// Checks that the caller may change the group, and that the group has no members.
async fn check_idle(call: &Call<'_>, group: &str, may_be_new: bool) -> Result<(), Failure> {
    match groups::visible_group(call, group, groups::Purpose::Change).await? {
        Some((GroupType::Share, _)) if call.read_group(group, Group::has_members).await? => {
            Err(Code::NonEmptyGroup.into())
        }
        Some((GroupType::Share, _)) => Ok(()),
        None if may_be_new => Ok(()),
        _ => Err(Code::GroupIdNotFound.into()),
    }
}

async fn seek(
    call: &Call<'_>,
    group: &str,
    partition: Placement,
    offset: i64,
) -> Result<(), Refusal> {
    let to = || {
        offset
            .try_into()
            .map(SeekTarget::Offset)
            .map_err(|_| Refusal::malformed("a start offset cannot be negative"))
    };
    let create =
        AdminOp::CreateSubscription { name: group.into(), start: to()?, settings: Box::default() };
    match call.admin.run_on(partition, create).await {
        Err(refusal) if refusal.code == ErrorCode::AlreadyExists => {
            call.admin
                .run_on(partition, AdminOp::ResetCursor { name: group.into(), to: to()? })
                .await
        }
        outcome => outcome,
    }
    .map(drop)
}

pub(super) async fn alter(
    call: &Call<'_>,
    request: AlterShareGroupOffsetsRequest,
) -> AlterShareGroupOffsetsResponse {
    let group = &**request.group_id;
    let idle = check_idle(call, group, true).await;
    let topics = each(request.topics.iter().filter(|_| idle.is_ok()), async |asked| {
        let mut topic = call.topic(&asked.topic_name, Use::Consume);
        if let Ok(name) = &topic
            && call.admin.catalog.snapshot().topic(name).is_ok()
        {
            topic = call
                .change(KafkaChange::AddShareTopics(
                    call.group_id(group),
                    vec![name.local().into()],
                ))
                .await
                .and(topic);
            call.record(&asked.topic_name, json!({ "group": group })).await;
        }
        let partitions = each(&asked.partitions, async |part| {
            let moved = async {
                seek(call, group, call.partition(&topic, part.partition_index)?, part.start_offset)
                    .await
            };
            let (code, message) = code_and_message(&moved.await.map_err(failure));
            AlterShareGroupOffsetsResponsePartition::default()
                .with_partition_index(part.partition_index)
                .with_error_code(code)
                .with_error_message(message)
        });
        AlterShareGroupOffsetsResponseTopic::default()
            .with_topic_name(asked.topic_name.clone())
            .with_topic_id(id_of(call, &topic))
            .with_partitions(partitions.await)
    });
    let (code, message) = code_and_message(&idle);
    AlterShareGroupOffsetsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(topics.await)
}

/// A subscription that has consumers of another protocol is kept.
pub(super) async fn delete_subscription(
    call: &Call<'_>,
    group: &str,
    partition: Placement,
) -> Result<(), Failure> {
    match call
        .admin
        .run_on(partition, AdminOp::DeleteSubscription { name: group.into(), force: false })
        .await
    {
        Err(refusal) if refusal.code == ErrorCode::InUse => {
            Err(Failure(Code::NonEmptyGroup, refusal.message))
        }
        Err(refusal) if refusal.code != ErrorCode::NotFound => Err(failure(refusal)),
        _ => Ok(()),
    }
}

async fn delete_topic(
    call: &Call<'_>,
    group: &str,
    topic: Result<TopicName, Refusal>,
) -> Result<(), Failure> {
    let (topic, id, catalog) = (topic?, call.group_id(group), call.admin.catalog.snapshot());
    if !catalog.kafka.group(&id).topics.contains(topic.local()) {
        return Err(Failure(
            Code::UnknownTopicOrPartition,
            "the group has no offsets for this topic".into(),
        ));
    }
    let deleted = each(catalog.topic(&topic)?.partitions(), async |partition| {
        delete_subscription(call, group, partition).await
    });
    deleted.await.into_iter().collect::<Result<(), _>>()?;
    call.change(KafkaChange::RemoveShareTopics(id, vec![topic.local().into()]))
        .await
        .map_err(failure)?;
    call.record(topic.local(), json!({ "group": group })).await;
    Ok(())
}

pub(super) async fn delete(
    call: &Call<'_>,
    request: DeleteShareGroupOffsetsRequest,
) -> DeleteShareGroupOffsetsResponse {
    let idle = check_idle(call, &request.group_id, false).await;
    let topics = each(request.topics.iter().filter(|_| idle.is_ok()), async |asked| {
        let topic = call.topic(&asked.topic_name, Use::Consume);
        let result = DeleteShareGroupOffsetsResponseTopic::default()
            .with_topic_name(asked.topic_name.clone())
            .with_topic_id(id_of(call, &topic));
        let (code, message) = code_and_message(&delete_topic(call, &request.group_id, topic).await);
        result.with_error_code(code).with_error_message(message)
    });
    let (code, message) = code_and_message(&idle);
    DeleteShareGroupOffsetsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(topics.await)
}
