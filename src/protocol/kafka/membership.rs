//! Translates the requests of group members into the group coordinator's requests,
//! and the coordinator's responses into frames. A request holds copies, so that it keeps no frame
//! alive while it waits for a rebalance.

use std::net::SocketAddr;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ApiKey, HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse,
    LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{Code, Frame, Head, PART_BYTES, heartbeat, text};
use crate::coordinator::{
    GroupError, GroupId, JoinRequest, Joined, MemberIdentity, MemberProfile, Request, RequestKind,
    Response, SyncRequest,
};
use crate::types::name::MAX_NAME_BYTES;
use crate::types::{NamespaceName, Now, Refusal};

const FIRST_JOIN_WITH_MEMBER_ID_REQUIRED: i16 = 4;
const FIRST_JOIN_WITH_INSTANCE_IDS: i16 = 5;
const FIRST_JOIN_WITH_SKIP_ASSIGNMENT: i16 = 9;
const FIRST_LEAVE_WITH_LISTS: i16 = 3;

/// A request for the coordinator of its group.
pub struct MembershipCall {
    pub request: Request,
    pub response: PendingResponse,
    /// The memory to count for the request while it waits.
    pub size_bytes: usize,
}

/// What the response to a membership request repeats from the request.
pub struct PendingResponse {
    head: Head,
    /// The member id of a JoinGroup.
    member_id: StrBytes,
    /// The members of a LeaveGroup.
    members: Vec<MemberIdentity>,
}

pub fn identity(member_id: &str, instance_id: Option<&str>, generation: i32) -> MemberIdentity {
    MemberIdentity {
        member_id: member_id.into(),
        instance_id: instance_id.map(Into::into),
        generation,
    }
}

pub(super) enum Decoded {
    Call(Box<MembershipCall>),
    InvalidHeartbeat(Code),
    /// The frame is not a membership request.
    Other,
}

pub(super) fn decode(
    frame: &Frame,
    namespace: &NamespaceName,
    from: Option<SocketAddr>,
    now: Now,
) -> Result<Decoded, Refusal> {
    let client = || client_profile(frame, from, now);
    let head = frame.head;
    let mut pending = PendingResponse { head, member_id: StrBytes::default(), members: Vec::new() };
    let (name, kind) = match head.api {
        ApiKey::JoinGroup => {
            let join: JoinGroupRequest = frame.request()?;
            pending.member_id = text(&join.member_id);
            let request = JoinRequest {
                member_id: join.member_id.to_string(),
                supports_member_id_required: head.version >= FIRST_JOIN_WITH_MEMBER_ID_REQUIRED,
                profile: profile(&join, head, client()),
            };
            (join.group_id, RequestKind::Join(request.into()))
        }
        ApiKey::SyncGroup => {
            let sync: SyncGroupRequest = frame.request()?;
            let assignments = sync.assignments.iter();
            let request = SyncRequest {
                member: identity(
                    &sync.member_id,
                    sync.group_instance_id.as_deref(),
                    sync.generation_id,
                ),
                protocol_type: sync.protocol_type.as_deref().map(Into::into),
                protocol_name: sync.protocol_name.as_deref().map(Into::into),
                assignments: assignments
                    .map(|one| (one.member_id.to_string(), Bytes::copy_from_slice(&one.assignment)))
                    .collect(),
            };
            (sync.group_id, RequestKind::Sync(request))
        }
        ApiKey::Heartbeat => {
            let beat: HeartbeatRequest = frame.request()?;
            let who =
                identity(&beat.member_id, beat.group_instance_id.as_deref(), beat.generation_id);
            (beat.group_id, RequestKind::Heartbeat(who))
        }
        ApiKey::LeaveGroup => {
            let leave: LeaveGroupRequest = frame.request()?;
            if head.version < FIRST_LEAVE_WITH_LISTS {
                pending.members.push(identity(&leave.member_id, None, -1));
            }
            for one in &leave.members {
                pending.members.push(identity(
                    &one.member_id,
                    one.group_instance_id.as_deref(),
                    -1,
                ));
            }
            (leave.group_id, RequestKind::Leave(pending.members.clone()))
        }
        ApiKey::ConsumerGroupHeartbeat | ApiKey::ShareGroupHeartbeat => {
            match heartbeat::decode(frame, client())? {
                Ok((name, beat)) => (name, RequestKind::ModernHeartbeat(beat.into())),
                Err(code) => return Ok(Decoded::InvalidHeartbeat(code)),
            }
        }
        _ => return Ok(Decoded::Other),
    };
    let request = Request { group: GroupId::new(namespace, &name), kind };
    let size_bytes = frame.body.len().max(frame.items * PART_BYTES);
    Ok(Decoded::Call(MembershipCall { request, response: pending, size_bytes }.into()))
}

fn client_profile(frame: &Frame, from: Option<SocketAddr>, now: Now) -> MemberProfile {
    MemberProfile {
        client_id: String::from_utf8_lossy(&frame.client[..frame.client.len().min(MAX_NAME_BYTES)])
            .into(),
        client_host: from.map(|from| format!("/{}", from.ip())).unwrap_or_default(),
        joined_at_ms: now.unix_ms,
        ..MemberProfile::default()
    }
}

fn profile(join: &JoinGroupRequest, head: Head, client: MemberProfile) -> MemberProfile {
    let session_timeout_ms = join.session_timeout_ms.max(0) as u64;
    let protocols = join.protocols.iter();
    MemberProfile {
        instance_id: join.group_instance_id.as_deref().map(Into::into),
        protocol_type: join.protocol_type.to_string(),
        protocols: protocols
            .map(|one| (one.name.to_string(), Bytes::copy_from_slice(&one.metadata)))
            .collect(),
        session_timeout_ms,
        rebalance_timeout_ms: join.rebalance_timeout_ms.try_into().unwrap_or(session_timeout_ms),
        can_skip_assignment: head.version >= FIRST_JOIN_WITH_SKIP_ASSIGNMENT,
        ..client
    }
}

impl PendingResponse {
    pub fn api(&self) -> ApiKey {
        self.head.api
    }

    /// Appends the whole response frame.
    pub fn put(self, out: &mut BytesMut, response: Response) -> Result<(), Refusal> {
        let head = self.head;
        match response {
            Response::Joined(joined) => head.put(out, &join_response(joined, head.version)),
            Response::MemberIdRequired(id) => {
                head.put(out, &failed_join(id.into(), Code::MemberIdRequired.code()))
            }
            Response::Synced { protocol_type, protocol_name, assignment } => {
                let synced = SyncGroupResponse::default()
                    .with_protocol_type(Some(protocol_type.into()))
                    .with_protocol_name(Some(protocol_name.into()));
                head.put(out, &synced.with_assignment(assignment))
            }
            Response::Left(outcomes) if head.version < FIRST_LEAVE_WITH_LISTS => {
                self.put_outcome(out, outcomes.into_iter().collect())
            }
            Response::Left(outcomes) => {
                let members = self.members.into_iter().zip(outcomes).map(|(who, outcome)| {
                    MemberResponse::default()
                        .with_member_id(who.member_id.into())
                        .with_group_instance_id(who.instance_id.map(Into::into))
                        .with_error_code(error_code(outcome))
                });
                head.put(out, &LeaveGroupResponse::default().with_members(members.collect()))
            }
            Response::Assigned { member_id, epoch, interval_ms, assignment } => {
                heartbeat::put_assigned(
                    head,
                    out,
                    (member_id, epoch),
                    interval_ms,
                    assignment.as_ref(),
                )
            }
            Response::Failed(error) if heartbeat::is_modern(head.api) => {
                heartbeat::put_error(head, out, error.into())
            }
            Response::Accepted => self.put_outcome(out, Ok(())),
            Response::Failed(error) => self.put_outcome(out, Err(error)),
        }
    }

    /// Appends a response that holds only an error code.
    fn put_outcome(
        self,
        out: &mut BytesMut,
        outcome: Result<(), GroupError>,
    ) -> Result<(), Refusal> {
        let head = self.head;
        let code = error_code(outcome);
        match head.api {
            ApiKey::JoinGroup => head.put(out, &failed_join(self.member_id, code)),
            ApiKey::SyncGroup => head.put(out, &SyncGroupResponse::default().with_error_code(code)),
            ApiKey::LeaveGroup => {
                head.put(out, &LeaveGroupResponse::default().with_error_code(code))
            }
            _ => head.put(out, &HeartbeatResponse::default().with_error_code(code)),
        }
    }
}

fn failed_join(member_id: StrBytes, code: i16) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(code)
        .with_member_id(member_id)
        .with_generation_id(-1)
        .with_protocol_name(Some(StrBytes::default()))
}

fn join_response(joined: Joined, version: i16) -> JoinGroupResponse {
    let members = joined.members.into_iter().map(|(id, instance_id, metadata)| {
        let instance_id = instance_id.filter(|_| version >= FIRST_JOIN_WITH_INSTANCE_IDS);
        JoinGroupResponseMember::default()
            .with_member_id(id.into())
            .with_group_instance_id(instance_id.map(Into::into))
            .with_metadata(metadata)
    });
    JoinGroupResponse::default()
        .with_member_id(joined.member_id.into())
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol_name.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skips_assignment)
        .with_members(members.collect())
}

fn error_code(outcome: Result<(), GroupError>) -> i16 {
    outcome.map_or_else(|error| Code::from(error).code(), |()| 0)
}

impl From<GroupError> for Code {
    fn from(error: GroupError) -> Self {
        match error {
            GroupError::CoordinatorLoadInProgress => Self::CoordinatorLoadInProgress,
            GroupError::FencedInstanceId => Self::FencedInstanceId,
            GroupError::FencedMemberEpoch => Self::FencedMemberEpoch,
            GroupError::GroupAuthorizationFailed => Self::GroupAuthorizationFailed,
            GroupError::GroupIdNotFound => Self::GroupIdNotFound,
            GroupError::GroupMaxSizeReached => Self::GroupMaxSizeReached,
            GroupError::IllegalGeneration => Self::IllegalGeneration,
            GroupError::InconsistentGroupProtocol => Self::InconsistentGroupProtocol,
            GroupError::InvalidGroupId => Self::InvalidGroupId,
            GroupError::InvalidRegularExpression => Self::InvalidRegularExpression,
            GroupError::InvalidRequest => Self::InvalidRequest,
            GroupError::InvalidSessionTimeout => Self::InvalidSessionTimeout,
            GroupError::NotCoordinator => Self::NotCoordinator,
            GroupError::PolicyViolation => Self::PolicyViolation,
            GroupError::RebalanceInProgress => Self::RebalanceInProgress,
            GroupError::StaleMemberEpoch => Self::StaleMemberEpoch,
            GroupError::TopicAuthorizationFailed => Self::TopicAuthorizationFailed,
            GroupError::UnknownMemberId => Self::UnknownMemberId,
            GroupError::UnreleasedInstanceId => Self::UnreleasedInstanceId,
        }
    }
}
