//! Describing consumer groups of the new protocol, and share groups.

use std::collections::HashSet;

use kafka_protocol::messages::consumer_group_describe_response::{
    self as consumer, DescribedGroup,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, GroupId,
    ShareGroupDescribeRequest, ShareGroupDescribeResponse, share_group_describe_response as share,
};

use super::groups::{self, Purpose};
use super::{Call, Failure, code_and_message};
use crate::catalog::Snapshot;
use crate::coordinator::{Assignment, Group, GroupType, ModernMember, by_topic};
use crate::protocol::kafka::{Code, text, topic_id_of};
use crate::types::error::quoted;

/// The epoch that is shown for a static member that has left for now.
const PAUSED: i32 = -2;

fn assignment(assignment: &Assignment, catalog: &Snapshot) -> consumer::Assignment {
    let topics = by_topic(assignment).filter_map(|(topic, indexes)| {
        let described = consumer::TopicPartitions::default()
            .with_topic_id(topic_id_of(topic))
            .with_topic_name(text(catalog.partition(topic)?.topic.local()).into());
        Some(described.with_partitions(indexes.into_iter().map(u32::cast_signed).collect()))
    });
    consumer::Assignment::default().with_topic_partitions(topics.collect())
}

fn member(id: &str, member: &ModernMember, catalog: &Snapshot) -> consumer::Member {
    let ModernMember { profile, subscription, .. } = member;
    consumer::Member::default()
        .with_member_id(text(id))
        .with_instance_id(profile.instance_id.as_deref().map(text))
        .with_rack_id(member.rack.as_deref().map(text))
        .with_member_epoch(if member.is_paused { PAUSED } else { member.epoch })
        .with_client_id(text(&profile.client_id))
        .with_client_host(text(&profile.client_host))
        .with_subscribed_topic_names(
            subscription.names.iter().map(|name| text(name).into()).collect(),
        )
        .with_subscribed_topic_regex(
            (!subscription.pattern.is_empty()).then(|| text(&subscription.pattern)),
        )
        .with_assignment(assignment(&member.assigned, catalog))
        .with_target_assignment(assignment(&member.target, catalog))
        .with_member_type((!member.is_classic()).into())
}

async fn describe(call: &Call<'_>, name: &str, kind: GroupType) -> Result<DescribedGroup, Failure> {
    let missing = || {
        Failure(
            Code::GroupIdNotFound,
            format!("there is no {} group {}", kind.name(), quoted(name)),
        )
    };
    let (_, committed) = groups::visible_group(call, name, Purpose::Describe)
        .await?
        .filter(|(found, _)| *found == kind)
        .ok_or_else(missing)?;
    let read = move |group: &Group| {
        let empty = Group::empty(kind);
        let Group::Modern(modern) = (if group.has_members() { group } else { &empty }) else {
            return None;
        };
        Some((
            group.summary(),
            modern.state(),
            modern.epoch(),
            modern.assignor(),
            modern.members().clone(),
        ))
    };
    let (summary, state, epoch, assignor, members) =
        call.read_group(name, read).await?.ok_or_else(missing)?;
    // Another role's members may have joined since the first check.
    if summary.grant.is_some() {
        groups::check_visible(call, (name, Purpose::Describe), Some(&summary), Some(&committed))?;
    }
    let catalog = call.admin.catalog.snapshot();
    Ok(DescribedGroup::default()
        .with_group_state(state.into())
        .with_group_epoch(epoch)
        .with_assignment_epoch(epoch)
        .with_assignor_name(assignor.name().into())
        .with_members(members.iter().map(|(id, one)| member(id, one, &catalog)).collect()))
}

async fn describe_all(
    call: &Call<'_>,
    names: &[GroupId],
    kind: GroupType,
    lists_operations: bool,
) -> Vec<DescribedGroup> {
    let (mut seen, mut groups) = (HashSet::new(), Vec::new());
    // One group at a time, since each makes every shard scan its partitions.
    for name in names.iter().filter(|name| seen.insert(*name)) {
        let described = describe(call, name, kind).await;
        let (code, message) = code_and_message(&described);
        let allowed =
            super::operations::of_group(call, name, lists_operations && described.is_ok());
        groups.push(
            described
                .unwrap_or_default()
                .with_group_id(name.clone())
                .with_authorized_operations(allowed)
                .with_error_code(code)
                .with_error_message(message),
        );
    }
    groups
}

pub(super) async fn describe_consumer_groups(
    call: &Call<'_>,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let lists_operations = request.include_authorized_operations;
    let groups =
        describe_all(call, &request.group_ids, GroupType::Consumer, lists_operations).await;
    ConsumerGroupDescribeResponse::default().with_groups(groups)
}

fn share_member(one: consumer::Member) -> share::Member {
    let topics = one.assignment.topic_partitions.into_iter().map(|topic| {
        share::TopicPartitions::default()
            .with_topic_id(topic.topic_id)
            .with_topic_name(topic.topic_name)
            .with_partitions(topic.partitions)
    });
    share::Member::default()
        .with_member_id(one.member_id)
        .with_rack_id(one.rack_id)
        .with_member_epoch(one.member_epoch)
        .with_client_id(one.client_id)
        .with_client_host(one.client_host)
        .with_subscribed_topic_names(one.subscribed_topic_names)
        .with_assignment(share::Assignment::default().with_topic_partitions(topics.collect()))
}

pub(super) async fn describe_share_groups(
    call: &Call<'_>,
    request: ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let lists_operations = request.include_authorized_operations;
    let described =
        describe_all(call, &request.group_ids, GroupType::Share, lists_operations).await;
    let groups = described.into_iter().map(|group| {
        share::DescribedGroup::default()
            .with_authorized_operations(group.authorized_operations)
            .with_error_code(group.error_code)
            .with_error_message(group.error_message)
            .with_group_id(group.group_id)
            .with_group_state(group.group_state)
            .with_group_epoch(group.group_epoch)
            .with_assignment_epoch(group.assignment_epoch)
            .with_assignor_name(group.assignor_name)
            .with_members(group.members.into_iter().map(share_member).collect())
    });
    ShareGroupDescribeResponse::default().with_groups(groups.collect())
}
