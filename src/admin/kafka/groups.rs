//! Listing, describing and deleting groups. A group exists while it has members or commits, and a share group until it is
//! deleted.

use std::collections::{BTreeMap, HashSet};

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;
use serde_json::Value;

use super::commits;
use super::commits::CommittedPartitions;
use super::{Call, each, error_code, share_offsets};
use crate::admin::kafka::coordinators;
use crate::catalog::Use;
use crate::catalog::kafka::acls::{Operation, Resource};
use crate::catalog::kafka::{GroupRecord, KafkaChange};
use crate::coordinator::{ClassicGroup, Group, GroupSummary, GroupType};
use crate::protocol::kafka::{Code, text, topic_name};
use crate::types::ShardId;
use crate::types::error::quoted;

fn describe(group: &ClassicGroup, version: i16) -> DescribedGroup {
    let protocol = group.stable_protocol();
    let members = group.members().iter().map(|(id, member)| {
        let profile = &member.profile;
        let described = DescribedGroupMember::default()
            .with_member_id(text(id))
            .with_group_instance_id(
                profile.instance_id.as_deref().filter(|_| version >= 4).map(text),
            )
            .with_client_id(text(&profile.client_id))
            .with_client_host(text(&profile.client_host));
        match protocol.and_then(|name| profile.metadata(name)) {
            Some(metadata) => described
                .with_member_metadata(metadata.clone())
                .with_member_assignment(member.assignment.clone()),
            None => described,
        }
    });
    DescribedGroup::default()
        .with_group_state(group.state().into())
        .with_protocol_type(text(group.protocol_type()))
        .with_protocol_data(text(protocol.unwrap_or_default()))
        .with_members(members.collect())
}

/// Whether a role that may not consume the whole namespace may see the group. Either the
/// members belong to the role or its ACL names the group, or there are no members and the role may consume a topic that
/// the group has read.
fn sees(
    call: &Call<'_>,
    name: &str,
    summary: Option<&GroupSummary>,
    committed: Option<&CommittedPartitions>,
) -> bool {
    let mut topics = committed.into_iter().flat_map(BTreeMap::keys);
    call.with_permissions(|caller| match summary.and_then(|one| one.grant.as_ref()) {
        Some(grant) => grant.is_held_by(caller) || caller.has_group_acl(name),
        None => topics.any(|topic| caller.may_consume(Some(topic))),
    })
}

/// Why a request needs a group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Describe,
    Change,
    /// To delete the group or its commits.
    Delete,
}

/// Whether an ACL lets the caller describe the group and read its offsets, whoever its members are.
pub(super) fn has_describe_acl(call: &Call<'_>, name: &str) -> bool {
    call.has_acl((Resource::Group, Operation::Describe), Some(name))
}

fn has_delete_acl(call: &Call<'_>, name: &str) -> bool {
    call.has_acl((Resource::Group, Operation::Delete), Some(name))
}

/// The right that the caller needs on a topic, in order to read the group's offsets there.
pub(super) fn use_for_offsets(call: &Call<'_>, name: &str) -> Use {
    if has_describe_acl(call, name) { Use::Describe } else { Use::Consume }
}

pub(super) fn check_visible(
    call: &Call<'_>,
    (name, purpose): (&str, Purpose),
    summary: Option<&GroupSummary>,
    committed: Option<&CommittedPartitions>,
) -> Result<(), Code> {
    match purpose {
        Purpose::Describe if has_describe_acl(call, name) => return Ok(()),
        Purpose::Delete if has_delete_acl(call, name) => return Ok(()),
        Purpose::Delete => {
            let (catalog, caller) = (call.admin.catalog.snapshot(), &call.caller);
            let allowed =
                catalog.authorize_group_deletion(&caller.principal, &caller.namespace, name);
            call.audited(allowed).map_err(|_| Code::GroupAuthorizationFailed)?;
        }
        Purpose::Describe | Purpose::Change => {}
    }
    call.with_permissions(|caller| caller.authorize_group(name))?;
    if !sees(call, name, summary, committed) {
        call.with_permissions(|caller| caller.authorize(None))?;
    }
    Ok(())
}

/// The partitions on which a share group may have its subscription.
fn shared_partitions(call: &Call<'_>, record: &GroupRecord) -> CommittedPartitions {
    let catalog = call.admin.catalog.snapshot();
    let names =
        record.topics.iter().filter_map(|local| topic_name(&call.caller.namespace, local).ok());
    names
        .filter_map(|name| Some((name.clone(), catalog.topic(&name).ok()?.partitions().collect())))
        .collect()
}

/// Checks that the caller may see the group. Returns its type, and the partitions on which it has commits or its
/// subscription, or `None` if the group does not exist.
pub(super) async fn visible_group(
    call: &Call<'_>,
    name: &str,
    purpose: Purpose,
) -> Result<Option<(GroupType, CommittedPartitions)>, Code> {
    if !is_coordinator_of(call, name) {
        return Err(Code::NotCoordinator);
    }
    let (id, catalog) = (call.group_id(name), call.admin.catalog.snapshot());
    id.check_name()?;
    let record = catalog.kafka.group(&id);
    let committed = match record.is_share {
        true => Some(shared_partitions(call, record)),
        false => commits::find_groups(call, Some(name)).await?.into_values().next(),
    };
    let summary =
        call.on_coordinator_of(name, |found, id, now_ms| found.summary(id, now_ms)).await?;
    check_visible(call, (name, purpose), summary.as_ref(), committed.as_ref())?;
    let kind =
        if record.is_share { Some(GroupType::Share) } else { summary.map(|summary| summary.kind) };
    Ok((kind.is_some() || committed.is_some())
        .then(|| (kind.unwrap_or_default(), committed.unwrap_or_default())))
}

fn is_coordinator_of(call: &Call<'_>, name: &str) -> bool {
    let catalog = call.admin.catalog.snapshot();
    catalog.serves(catalog.group_shard(&call.group_id(name)))
}

/// The namespace's groups that this broker's coordinators know.
async fn summaries(call: &Call<'_>) -> BTreeMap<String, GroupSummary> {
    let shards = (0..call.admin.catalog.snapshot().broker.shards).map(ShardId);
    let lists = each(shards, async |shard| {
        let namespace = call.caller.namespace.clone();
        coordinators::on_coordinator(call.admin, shard, move |found, now_ms| {
            found.list(&namespace, now_ms)
        })
        .await
    });
    lists.await.into_iter().flatten().flatten().collect()
}

/// Clients ask every broker, so each broker lists only the groups that it coordinates.
pub(super) async fn list_groups(call: &Call<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
    let found = commits::find_groups(call, None).await;
    let response = ListGroupsResponse::default().with_error_code(error_code(&found));
    let (mut committed, catalog) = (found.unwrap_or_default(), call.admin.catalog.snapshot());
    let mut all = summaries(call).await;
    for name in committed.keys().filter(|name| is_coordinator_of(call, name)) {
        all.entry(name.clone()).or_insert_with(|| Group::empty(GroupType::Classic).summary());
    }
    for (name, record) in catalog
        .kafka
        .groups(&call.caller.namespace)
        .filter(|(name, record)| record.is_share && is_coordinator_of(call, name))
    {
        all.entry(name.clone()).or_insert_with(|| Group::empty(GroupType::Share).summary());
        committed.insert(name.clone(), shared_partitions(call, record));
    }
    let lower =
        |filter: &[StrBytes]| filter.iter().map(|one| one.to_lowercase()).collect::<HashSet<_>>();
    let states = lower(&request.states_filter);
    let types = lower(&request.types_filter);
    let passes = |filter: &HashSet<String>, value: &str| {
        filter.is_empty() || filter.contains(&value.to_lowercase())
    };
    let lists_all = call.has_acl((Resource::Cluster, Operation::Describe), None);
    let sees_all = call.with_permissions(|caller| caller.may_consume(None));
    let listed = all
        .into_iter()
        .filter(|(name, summary)| {
            lists_all
                || has_describe_acl(call, name)
                || ((sees_all || sees(call, name, Some(summary), committed.get(name)))
                    && catalog
                        .authorize_group(&call.caller.principal, &call.caller.namespace, name)
                        .is_ok())
        })
        .filter(|(_, summary)| {
            passes(&states, summary.state) && passes(&types, summary.kind.name())
        })
        .map(|(name, summary)| {
            ListedGroup::default()
                .with_group_id(StrBytes::from(name).into())
                .with_group_type(summary.kind.name().into())
                .with_protocol_type(summary.protocol_type.into())
                .with_group_state(summary.state.into())
        });
    response.with_groups(listed.collect())
}

async fn describe_group(call: &Call<'_>, name: &str) -> Result<DescribedGroup, Code> {
    let version = call.frame.head.version;
    Ok(match visible_group(call, name, Purpose::Describe).await? {
        Some((kind, committed))
            if kind == GroupType::Classic || (kind == GroupType::Consumer && version < 6) =>
        {
            let read = move |group: &Group| {
                let described = match group {
                    Group::Classic(classic) => describe(classic, version),
                    // Tools that predate the new protocol then still see its groups.
                    Group::Modern(modern) => describe(&modern.to_described(), version),
                };
                (group.summary(), described)
            };
            let (summary, described) = call.read_group(name, read).await?;
            // Another role's members may have joined since the first check.
            if summary.grant.is_some() {
                check_visible(call, (name, Purpose::Describe), Some(&summary), Some(&committed))?;
            }
            described
        }
        _ if version >= 6 => DescribedGroup::default()
            .with_error_code(Code::GroupIdNotFound.code())
            .with_error_message(Some(format!("there is no classic group {}", quoted(name)).into())),
        _ => DescribedGroup::default().with_group_state("Dead".into()),
    })
}

pub(super) async fn describe_groups(
    call: &Call<'_>,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let mut seen = HashSet::new();
    let mut groups = Vec::new();
    // One group at a time, since each makes every shard scan its partitions.
    for name in request.groups.iter().filter(|name| seen.insert(*name)) {
        let failed = |code: Code| DescribedGroup::default().with_error_code(code.code());
        let described = describe_group(call, name).await.unwrap_or_else(failed);
        let is_wanted = request.include_authorized_operations && described.error_code == 0;
        let allowed = super::operations::of_group(call, name, is_wanted);
        groups.push(described.with_group_id(name.clone()).with_authorized_operations(allowed));
    }
    DescribeGroupsResponse::default().with_groups(groups)
}

async fn delete_group(call: &Call<'_>, name: &str) -> Result<(), Code> {
    let (kind, committed) =
        visible_group(call, name, Purpose::Delete).await?.ok_or(Code::GroupIdNotFound)?;
    if !has_delete_acl(call, name) {
        call.with_permissions(|caller| {
            committed.keys().try_for_each(|topic| caller.authorize(Some(topic)))
        })?;
    }
    let _paused = call.admin.commit_order.pause_commits(&call.group_id(name)).await;
    if call.read_group(name, Group::has_members).await? {
        return Err(Code::NonEmptyGroup);
    }
    let deleted = each(committed.into_values().flatten(), async |partition| match kind {
        GroupType::Share => share_offsets::delete_subscription(call, name, partition)
            .await
            .map_err(|failure| failure.0),
        _ => commits::put_commit(call, name, Ok(partition), None).await,
    })
    .await;
    deleted
        .into_iter()
        .filter(|outcome| *outcome != Err(Code::UnknownTopicOrPartition))
        .collect::<Result<(), _>>()?;
    if *call.admin.catalog.snapshot().kafka.group(&call.group_id(name)) != GroupRecord::default() {
        call.change(KafkaChange::DeleteGroup(call.group_id(name)))
            .await
            .map_err(commits::code_for_group)?;
    }
    call.on_coordinator_of(name, |coordinator, id, _| coordinator.handle_deleted(id)).await?;
    call.record(name, Value::Null).await;
    Ok(())
}

pub(super) async fn delete_groups(
    call: &Call<'_>,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let mut results = Vec::new();
    for name in request.groups_names {
        results.push(
            DeletableGroupResult::default()
                .with_error_code(error_code(&delete_group(call, &name).await))
                .with_group_id(name),
        );
    }
    DeleteGroupsResponse::default().with_results(results)
}
