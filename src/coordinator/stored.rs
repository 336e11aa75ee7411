//! The record that a shard stores for each member, so that its group survives a restart or a failover. A record is a
//! Protocol Buffers message, whose field numbers are part of the storage format.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use super::permissions::MemberGrant;
use super::subscription::Subscription;
use super::{
    Assignment, Assignor, ClassicGroup, Group, GroupId, GroupType, Member, MemberProfile,
    ModernGroup, ModernMember,
};
use crate::types::PartitionId;

/// A member whose record would be larger is not stored, and joins again after a restart.
const MAX_RECORD_BYTES: usize = 1 << 20;

#[derive(Clone, Message)]
struct Protocol {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(bytes = "vec", tag = 2)]
    metadata: Vec<u8>,
}

#[derive(Clone, Message)]
struct Partitions {
    #[prost(uint64, tag = 1)]
    topic: u64,
    #[prost(uint32, repeated, tag = 2)]
    indexes: Vec<u32>,
}

#[derive(Clone, Message)]
pub struct StoredMember {
    /// The number of a [`GroupType`].
    #[prost(uint32, tag = 1)]
    kind: u32,
    /// The group's generation, or in a modern group the member's epoch.
    #[prost(int32, tag = 2)]
    epoch: i32,
    #[prost(string, tag = 3)]
    role: String,
    #[prost(string, optional, tag = 4)]
    granted_topic: Option<String>,
    #[prost(string, optional, tag = 5)]
    instance_id: Option<String>,
    #[prost(string, tag = 6)]
    client_id: String,
    #[prost(string, tag = 7)]
    client_host: String,
    #[prost(uint64, tag = 8)]
    joined_at_ms: u64,
    #[prost(uint64, tag = 9)]
    session_timeout_ms: u64,
    #[prost(uint64, tag = 10)]
    rebalance_timeout_ms: u64,
    #[prost(string, tag = 11)]
    protocol_type: String,
    #[prost(message, repeated, tag = 12)]
    protocols: Vec<Protocol>,
    #[prost(bool, tag = 13)]
    can_skip_assignment: bool,
    #[prost(bytes = "vec", tag = 14)]
    classic_assignment: Vec<u8>,
    /// A classic group's protocol, or the assignor that a modern member asks for.
    #[prost(string, tag = 15)]
    assignor: String,
    #[prost(bool, tag = 16)]
    is_leader: bool,
    /// How many members the classic group had. If fewer records are left, it must rebalance.
    #[prost(uint32, tag = 17)]
    member_count: u32,
    #[prost(int32, tag = 18)]
    previous_epoch: i32,
    #[prost(string, repeated, tag = 19)]
    topics: Vec<String>,
    #[prost(string, tag = 20)]
    pattern: String,
    #[prost(string, optional, tag = 21)]
    rack: Option<String>,
    #[prost(message, repeated, tag = 22)]
    assigned: Vec<Partitions>,
    #[prost(message, repeated, tag = 23)]
    revoking: Vec<Partitions>,
    #[prost(bool, tag = 24)]
    is_paused: bool,
}

fn pack(assignment: &Assignment) -> Vec<Partitions> {
    super::by_topic(assignment)
        .map(|(topic, indexes)| Partitions { topic: topic.0, indexes })
        .collect()
}

fn unpack(all: &[Partitions]) -> Assignment {
    all.iter()
        .flat_map(|one| one.indexes.iter().map(|index| (PartitionId(one.topic), *index)))
        .collect()
}

impl StoredMember {
    fn new(kind: GroupType, epoch: i32, profile: &MemberProfile, grant: &MemberGrant) -> Self {
        let profile = profile.clone();
        Self {
            kind: kind as u32,
            epoch,
            role: grant.role.clone(),
            granted_topic: grant.topic.as_ref().map(ToString::to_string),
            instance_id: profile.instance_id,
            client_id: profile.client_id,
            client_host: profile.client_host,
            joined_at_ms: profile.joined_at_ms,
            session_timeout_ms: profile.session_timeout_ms,
            rebalance_timeout_ms: profile.rebalance_timeout_ms,
            protocol_type: profile.protocol_type,
            protocols: profile
                .protocols
                .into_iter()
                .map(|(name, metadata)| Protocol { name, metadata: metadata.into() })
                .collect(),
            can_skip_assignment: profile.can_skip_assignment,
            ..Self::default()
        }
    }

    pub(super) fn of_classic(group: &ClassicGroup, member: &Member, is_leader: bool) -> Self {
        Self {
            classic_assignment: member.assignment.to_vec(),
            assignor: group.stable_protocol().unwrap_or_default().into(),
            is_leader,
            member_count: group.members().len() as u32,
            ..Self::new(GroupType::Classic, group.generation(), &member.profile, &member.grant)
        }
    }

    pub(super) fn of_modern(kind: GroupType, member: &ModernMember) -> Self {
        Self {
            assignor: member.assignor.map_or("", Assignor::name).into(),
            previous_epoch: member.previous_epoch,
            topics: member.subscription.names.iter().cloned().collect(),
            pattern: member.subscription.pattern.clone(),
            rack: member.rack.clone(),
            assigned: pack(&member.assigned),
            revoking: pack(&member.revoking),
            is_paused: member.is_paused,
            ..Self::new(kind, member.epoch, &member.profile, &member.grant)
        }
    }

    fn to_classic(&self, now_ms: u64) -> Option<Member> {
        let stored = self.clone();
        let profile = MemberProfile {
            instance_id: stored.instance_id,
            client_id: stored.client_id,
            protocol_type: stored.protocol_type,
            protocols: stored
                .protocols
                .into_iter()
                .map(|one| (one.name, one.metadata.into()))
                .collect(),
            session_timeout_ms: stored.session_timeout_ms.min(u32::MAX.into()),
            rebalance_timeout_ms: stored.rebalance_timeout_ms.min(u32::MAX.into()),
            can_skip_assignment: stored.can_skip_assignment,
            client_host: stored.client_host,
            joined_at_ms: stored.joined_at_ms,
        };
        let grant = MemberGrant {
            role: stored.role,
            topic: stored.granted_topic.map(|name| name.parse()).transpose().ok()?,
        };
        Some(Member {
            profile,
            grant,
            assignment: stored.classic_assignment.into(),
            seen_at_ms: now_ms,
            ..Member::default()
        })
    }

    fn to_modern(&self, now_ms: u64) -> Option<ModernMember> {
        let Member { profile, grant, .. } = self.to_classic(now_ms)?;
        Some(ModernMember {
            deadline_ms: (!self.revoking.is_empty())
                .then_some(now_ms + profile.rebalance_timeout_ms),
            profile,
            rack: self.rack.clone(),
            subscription: Subscription {
                names: self.topics.iter().cloned().collect(),
                pattern: self.pattern.clone(),
                limited_role: grant.limited_role(),
            },
            epoch: self.epoch,
            assigned: unpack(&self.assigned),
            target: Assignment::new(),
            is_paused: self.is_paused,
            assignor: Assignor::named(&self.assignor),
            previous_epoch: self.previous_epoch,
            revoking: unpack(&self.revoking),
            grant,
            seen_at_ms: now_ms,
        })
    }
}

/// The key and the value of a member's record. No value deletes the record.
pub(super) fn encode(
    group: &GroupId,
    member_id: &str,
    member: Option<StoredMember>,
) -> (String, Option<Bytes>) {
    let value =
        member.map(|member| member.encode_to_vec()).filter(|value| value.len() <= MAX_RECORD_BYTES);
    (format!("{}\0{}\0{member_id}", group.namespace, group.name), value.map(Bytes::from))
}

/// Rebuilds the groups. Also returns the keys of the records that are of no use.
pub(super) fn decode<'a>(
    records: impl Iterator<Item = (&'a String, &'a Bytes)>,
    now_ms: u64,
) -> (Vec<(GroupId, Group)>, Vec<String>) {
    let (mut by_group, mut useless) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (key, value) in records {
        let read = || {
            let mut parts = key.splitn(3, '\0');
            let group = GroupId::new(&parts.next()?.parse().ok()?, parts.next()?);
            Some((group, parts.next()?, StoredMember::decode(&value[..]).ok()?))
        };
        match read() {
            Some((group, id, member)) => by_group.entry(group).or_default().push((key, id, member)),
            None => useless.push(key.clone()),
        }
    }
    let groups = by_group.into_iter().filter_map(|(id, members)| {
        let group = group_of(members.iter().map(|(_, id, member)| (*id, member)), now_ms);
        useless
            .extend(members.iter().filter(|_| group.is_none()).map(|(key, ..)| String::clone(key)));
        Some((id, group?))
    });
    (groups.collect(), useless)
}

/// Returns `None` if the records are of several types, as after a crash while the group was changing its protocol.
fn group_of<'a>(
    members: impl Iterator<Item = (&'a str, &'a StoredMember)> + Clone,
    now_ms: u64,
) -> Option<Group> {
    let (_, newest) = members.clone().max_by_key(|(_, one)| one.epoch)?;
    let kinds = [GroupType::Classic, GroupType::Consumer, GroupType::Share];
    let kind =
        kinds.into_iter().find(|kind| members.clone().all(|(_, one)| one.kind == *kind as u32))?;
    if kind != GroupType::Classic {
        let all = members.map(|(id, one)| Some((id.to_owned(), one.to_modern(now_ms)?)));
        return Some(Group::Modern(ModernGroup::new(kind, all.collect::<Option<_>>()?)));
    }
    let all: BTreeMap<_, _> = members
        .clone()
        .map(|(id, one)| Some((id.to_owned(), one.to_classic(now_ms)?)))
        .collect::<Option<_>>()?;
    let is_whole = members
        .clone()
        .all(|(_, one)| one.epoch == newest.epoch && one.member_count as usize == all.len());
    Some(Group::Classic(match members.clone().find(|(_, one)| one.is_leader && is_whole) {
        Some((leader, _)) => ClassicGroup::stable(all, newest.epoch, &newest.assignor, leader),
        None => ClassicGroup::rebalancing(all, newest.epoch, now_ms),
    }))
}
