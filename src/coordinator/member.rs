//! A member of a classic group. Its metadata is opaque unless it is a consumer.

use bytes::Bytes;

use super::permissions::MemberGrant;
use super::{GroupError, RequestId, consumer_protocol};
use crate::types::name::check_label;

/// The protocol type of consumers.
pub(super) const CONSUMER: &str = "consumer";
/// The memory that a member uses in addition to its protocols and its assignment.
pub(super) const MEMBER_BYTES: usize = 2048;

const MAX_PROTOCOLS: usize = 16;

/// What a member says of itself when it joins.
#[derive(Clone, Debug, Default)]
pub struct MemberProfile {
    /// The `group.instance.id` of a static member, which keeps its assignment across a restart.
    pub instance_id: Option<String>,
    pub client_id: String,
    pub protocol_type: String,
    /// The supported protocols in order of preference, each with its metadata.
    pub protocols: Vec<(String, Bytes)>,
    pub session_timeout_ms: u64,
    pub rebalance_timeout_ms: u64,
    /// Whether the member, as leader, can be told to keep the existing assignments (KIP-814).
    pub can_skip_assignment: bool,
    pub client_host: String,
    /// When the member last joined, by the wall clock.
    pub joined_at_ms: u64,
}

#[derive(Clone, Default)]
pub struct Member {
    pub profile: MemberProfile,
    pub assignment: Bytes,
    pub(super) grant: MemberGrant,
    /// When the member last showed that it is alive.
    pub(super) seen_at_ms: u64,
    pub(super) pending_join: Option<RequestId>,
    pub(super) pending_sync: Option<RequestId>,
}

impl MemberProfile {
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| metadata)
    }

    /// The topics that the member subscribes to, if it is a consumer.
    pub fn topics(&self) -> impl Iterator<Item = &str> {
        consumer_protocol::subscribed_topics(self.subscription())
    }

    /// Empty unless the member is a consumer.
    pub(super) fn subscription(&self) -> &[u8] {
        let first = self.protocols.first().filter(|_| self.protocol_type == CONSUMER);
        first.map_or(&[], |(_, metadata)| metadata)
    }

    /// Checks that the member has a protocol that all `others` have too.
    pub(super) fn check_protocols<'a>(
        &self,
        others: impl Iterator<Item = &'a Self> + Clone,
    ) -> Result<(), GroupError> {
        let is_common = |(name, _): &(String, Bytes)| {
            others.clone().all(|other| {
                other.protocol_type == self.protocol_type && other.metadata(name).is_some()
            })
        };
        if self.protocol_type.is_empty()
            || self.protocols.len() > MAX_PROTOCOLS
            || !self.protocols.iter().any(is_common)
        {
            return Err(GroupError::InconsistentGroupProtocol);
        }
        Ok(())
    }

    pub(super) fn size_bytes(&self) -> usize {
        let sizes = self.protocols.iter().map(|(name, metadata)| 64 + name.len() + metadata.len());
        MEMBER_BYTES + sizes.sum::<usize>()
    }

    pub(super) fn check_names(&self) -> Result<(), GroupError> {
        let protocols = self.protocols.iter().map(|(name, _)| name);
        let mut names = protocols.chain(&self.instance_id).chain([&self.protocol_type]);
        let are_valid = names.all(|name| name.is_empty() || check_label("name", name).is_ok());
        if are_valid { Ok(()) } else { Err(GroupError::InvalidRequest) }
    }
}

impl Member {
    /// The indexes of the topic's partitions that are assigned to this member.
    pub fn partitions_of(&self, topic: &str) -> Vec<u32> {
        let (all, _) = consumer_protocol::assigned_partitions(&self.assignment);
        let found = all
            .into_iter()
            .find(|(name, _)| *name == topic && self.profile.protocol_type == CONSUMER);
        found.map(|(_, indexes)| indexes).unwrap_or_default()
    }
}
