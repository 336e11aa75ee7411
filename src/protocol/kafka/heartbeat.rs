//! ConsumerGroupHeartbeat and ShareGroupHeartbeat, the one request of the members of a modern group. Their responses have
//! the same layout.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::BytesMut;
use kafka_protocol::messages::consumer_group_heartbeat_response::{
    self as response, TopicPartitions,
};
use kafka_protocol::messages::{
    ApiKey, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, GroupId,
    ShareGroupHeartbeatRequest, TopicName,
};

use super::topics::{first_partition, topic_id_of};
use super::{Code, Frame, Head};
use crate::coordinator::{Assignment, Assignor, GroupType, Heartbeat, MemberProfile, by_topic};
use crate::types::Refusal;
use crate::types::name::MAX_NAME_BYTES;

pub fn is_modern(api: ApiKey) -> bool {
    matches!(api, ApiKey::ConsumerGroupHeartbeat | ApiKey::ShareGroupHeartbeat)
}

/// Finds what makes a heartbeat invalid, whatever its group's state.
fn problem(request: &ConsumerGroupHeartbeatRequest) -> Option<Code> {
    let is_joining = request.member_epoch == 0;
    let has_subscription =
        request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let owns_any =
        request.topic_partitions.iter().flatten().any(|topic| !topic.partitions.is_empty());
    let is_invalid = request.member_epoch < if request.instance_id.is_some() { -2 } else { -1 }
        || request.instance_id.as_deref() == Some("")
        || request.rack_id.as_ref().is_some_and(|rack| rack.len() > MAX_NAME_BYTES)
        || (is_joining && (!has_subscription || owns_any || request.rebalance_timeout_ms < 0));
    match &request.server_assignor {
        _ if is_invalid => Some(Code::InvalidRequest),
        Some(name) if Assignor::named(name).is_none() => Some(Code::UnsupportedAssignor),
        _ => None,
    }
}

/// A share group's heartbeat has some of the fields of a consumer group's.
fn request(frame: &Frame) -> Result<ConsumerGroupHeartbeatRequest, Refusal> {
    if frame.head.api == ApiKey::ConsumerGroupHeartbeat {
        return frame.request();
    }
    let share: ShareGroupHeartbeatRequest = frame.request()?;
    Ok(ConsumerGroupHeartbeatRequest::default()
        .with_group_id(share.group_id)
        .with_member_id(share.member_id)
        .with_member_epoch(share.member_epoch)
        .with_rack_id(share.rack_id)
        .with_rebalance_timeout_ms(0)
        .with_subscribed_topic_names(share.subscribed_topic_names))
}

/// The inner error is for a heartbeat that is well formed and invalid.
pub fn decode(
    frame: &Frame,
    client: MemberProfile,
) -> Result<Result<(GroupId, Heartbeat), Code>, Refusal> {
    let request = request(frame)?;
    if let Some(code) = problem(&request) {
        return Ok(Err(code));
    }
    let mut member_id = request.member_id.to_string();
    // Only in version 0 does the broker choose the member's id.
    if member_id.is_empty() && (frame.head.version, request.member_epoch) == (0, 0) {
        member_id = BASE64_URL_SAFE_NO_PAD.encode(fastrand::u128(..).to_le_bytes());
    }
    let owned = request.topic_partitions.map(|topics| {
        let known = topics
            .into_iter()
            .filter_map(|topic| Some((first_partition(topic.topic_id)?, topic.partitions)));
        known
            .flat_map(|(id, indexes)| {
                indexes.into_iter().map(move |index| (id, index.cast_unsigned()))
            })
            .collect()
    });
    let names = |names: Vec<TopicName>| names.iter().map(|name| name.to_string()).collect();
    let beat = Heartbeat {
        kind: if frame.head.api == ApiKey::ShareGroupHeartbeat {
            GroupType::Share
        } else {
            GroupType::Consumer
        },
        member_id,
        epoch: request.member_epoch,
        profile: MemberProfile {
            instance_id: request.instance_id.as_deref().map(Into::into),
            client_id: client.client_id.replace(char::is_control, "?"),
            rebalance_timeout_ms: request.rebalance_timeout_ms.max(0) as u64,
            ..client
        },
        rack: request.rack_id.as_deref().map(Into::into),
        names: request.subscribed_topic_names.map(names),
        pattern: request.subscribed_topic_regex.as_deref().map(Into::into),
        assignor: request.server_assignor.as_deref().and_then(Assignor::named),
        owned,
    };
    Ok(Ok((request.group_id, beat)))
}

pub fn put_assigned(
    head: Head,
    out: &mut BytesMut,
    (member_id, epoch): (String, i32),
    interval_ms: u64,
    assignment: Option<&Assignment>,
) -> Result<(), Refusal> {
    let assignment = assignment.map(|assignment| {
        let topics = by_topic(assignment).map(|(topic, indexes)| {
            let indexes = indexes.into_iter().map(u32::cast_signed).collect();
            TopicPartitions::default().with_topic_id(topic_id_of(topic)).with_partitions(indexes)
        });
        response::Assignment::default().with_topic_partitions(topics.collect())
    });
    let response = ConsumerGroupHeartbeatResponse::default()
        .with_member_id(Some(member_id.into()))
        .with_member_epoch(epoch)
        .with_heartbeat_interval_ms(interval_ms as i32);
    head.put(out, &response.with_assignment(assignment))
}

pub fn put_error(head: Head, out: &mut BytesMut, code: Code) -> Result<(), Refusal> {
    let message = match code {
        Code::UnsupportedAssignor => "the broker's assignors are uniform and range",
        Code::GroupIdNotFound => {
            "the name belongs to a group of another type, or to one with an assignor of its own"
        }
        Code::InvalidRegularExpression => {
            "the pattern is malformed or too large, needs look-around or back-references, or is one too many for the group"
        }
        Code::UnreleasedInstanceId => {
            "another member that has this group.instance.id is still running"
        }
        Code::TopicAuthorizationFailed => "the role may not consume one of the topics",
        _ => "",
    };
    let response = ConsumerGroupHeartbeatResponse::default().with_error_code(code.code());
    head.put(out, &response.with_error_message((!message.is_empty()).then(|| message.into())))
}
