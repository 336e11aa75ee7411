//! The group coordinator's requests and responses. They are the same for every version of Kafka's
//! protocol.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{Assignment, Assignor, GroupType, MemberProfile};
use crate::types::name::check_label;
use crate::types::{NamespaceName, ShardId, key_hash};

/// Chosen by the host, to match a response with its request.
pub type RequestId = usize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId {
    pub namespace: NamespaceName,
    pub name: String,
}

impl GroupId {
    pub fn new(namespace: &NamespaceName, name: &str) -> Self {
        Self { namespace: namespace.clone(), name: name.into() }
    }

    /// The shard that hosts the group, among `shard_count` main shards. All brokers of a cluster
    /// must compute the same shard, so the hash cannot change between releases.
    pub fn shard(&self, shard_count: u32) -> ShardId {
        let key = [self.namespace.tenant(), &self.name].join("/");
        ShardId(key_hash(key.as_bytes()) % shard_count.max(1))
    }

    pub fn check_name(&self) -> Result<(), GroupError> {
        check_label("group", &self.name).map_err(|_| GroupError::InvalidGroupId)
    }
}

pub struct Request {
    pub group: GroupId,
    pub kind: RequestKind,
}

pub enum RequestKind {
    Join(Box<JoinRequest>),
    Sync(SyncRequest),
    Heartbeat(MemberIdentity),
    Leave(Vec<MemberIdentity>),
    /// The one request of the members of a modern group.
    ModernHeartbeat(Box<Heartbeat>),
    /// Asks whether the client may commit offsets for the group.
    ValidateCommit(MemberIdentity),
}

/// The member that a client claims to be.
#[derive(Clone)]
pub struct MemberIdentity {
    pub member_id: String,
    pub instance_id: Option<String>,
    /// Negative if the request has no generation.
    pub generation: i32,
}

pub struct JoinRequest {
    /// Empty for a new member.
    pub member_id: String,
    /// Whether the client can be told its new id and then join again (KIP-394).
    pub supports_member_id_required: bool,
    pub profile: MemberProfile,
}

/// A field that is `None` has not changed since the member's last heartbeat.
#[derive(Clone, Default)]
pub struct Heartbeat {
    pub kind: GroupType,
    pub member_id: String,
    /// Zero to join, and negative to leave.
    pub epoch: i32,
    pub profile: MemberProfile,
    pub rack: Option<String>,
    pub names: Option<BTreeSet<String>>,
    pub pattern: Option<String>,
    pub assignor: Option<Assignor>,
    pub owned: Option<Assignment>,
}

pub struct SyncRequest {
    pub member: MemberIdentity,
    pub protocol_type: Option<String>,
    pub protocol_name: Option<String>,
    /// Each member's id and assignment. Only the leader's list is used.
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Response {
    Joined(Joined),
    /// The client must join again with this member id.
    MemberIdRequired(String),
    Synced {
        protocol_type: String,
        protocol_name: String,
        assignment: Bytes,
    },
    /// Answers a [`Heartbeat`]. The assignment is left out if the member knows it.
    Assigned {
        member_id: String,
        epoch: i32,
        interval_ms: u64,
        assignment: Option<Assignment>,
    },
    /// The outcome for each member of the request.
    Left(Vec<Result<(), GroupError>>),
    /// The heartbeat or the commit is accepted.
    Accepted,
    Failed(GroupError),
}

/// The generation that a member has joined.
#[derive(Debug, PartialEq, Eq)]
pub struct Joined {
    pub member_id: String,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol_name: String,
    pub leader: String,
    /// Only for the leader: each member's id, instance id and metadata.
    pub members: Vec<(String, Option<String>, Bytes)>,
    /// Whether the leader only learns the members' subscriptions, and must not compute a new
    /// assignment.
    pub skips_assignment: bool,
}

/// Each variant has the name and the meaning of one of Kafka's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupError {
    CoordinatorLoadInProgress,
    FencedInstanceId,
    FencedMemberEpoch,
    GroupAuthorizationFailed,
    GroupIdNotFound,
    GroupMaxSizeReached,
    IllegalGeneration,
    InconsistentGroupProtocol,
    InvalidGroupId,
    InvalidRegularExpression,
    InvalidRequest,
    InvalidSessionTimeout,
    NotCoordinator,
    PolicyViolation,
    RebalanceInProgress,
    StaleMemberEpoch,
    TopicAuthorizationFailed,
    UnknownMemberId,
    UnreleasedInstanceId,
}
