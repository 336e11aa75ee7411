//! Moves a running group between the classic protocol and the new one.
//!
//! The first member of the new protocol turns a classic group into a modern one. The classic members then still join and
//! sync, but each by itself, and the broker gives them their assignments. Their generation is their member epoch. Once only
//! classic members are left, the group becomes a classic one again.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::{ModernGroup, ModernMember};
use crate::coordinator::classic_group::{IdSource, SESSION_TIMEOUT_MS};
use crate::coordinator::member::CONSUMER;
use crate::coordinator::permissions::MemberGrant;
use crate::coordinator::subscription::{Sender, Subscription};
use crate::coordinator::{
    ClassicGroup, GroupError, GroupType, Joined, Member, MemberIdentity, MemberProfile, Response,
    SyncRequest, consumer_protocol,
};

impl ModernGroup {
    /// The group must not be rebalancing, since it would not be known who has which partition.
    pub(in crate::coordinator) fn from_classic(
        classic: &ClassicGroup,
        sender: Sender<'_>,
    ) -> Result<Self, GroupError> {
        if classic.protocol_type() != CONSUMER {
            return Err(GroupError::GroupIdNotFound);
        }
        classic.stable_protocol().ok_or(GroupError::CoordinatorLoadInProgress)?;
        let (mut members, mut taken) = (BTreeMap::new(), BTreeSet::new());
        for (id, Member { profile, assignment, grant, seen_at_ms, .. }) in classic.members() {
            let (assigned, has_own_data) = consumer_protocol::assigned_partitions(assignment);
            // Kafka Streams is such an assignor, and cannot work with the broker's assignments.
            if has_own_data
                && !["sticky", "cooperative-sticky", "range", "roundrobin"]
                    .contains(&classic.stable_protocol().unwrap_or_default())
            {
                return Err(GroupError::GroupIdNotFound);
            }
            let member = ModernMember {
                profile: profile.clone(),
                subscription: Subscription {
                    names: profile.topics().map(String::from).collect(),
                    pattern: String::new(),
                    limited_role: grant.limited_role(),
                },
                epoch: classic.generation(),
                assigned: sender
                    .by_ids(assigned)
                    .into_iter()
                    .filter(|one| taken.insert(*one))
                    .collect(),
                grant: grant.clone(),
                seen_at_ms: *seen_at_ms,
                ..ModernMember::default()
            };
            members.insert(id.clone(), member);
        }
        // A cooperative member may still be giving up what it had when it joined.
        for member in members.values_mut() {
            let owned =
                sender.by_ids(consumer_protocol::owned_partitions(member.profile.subscription()));
            member.revoking = owned.into_iter().filter(|one| taken.insert(*one)).collect();
        }
        Ok(Self {
            changed: members.keys().cloned().collect(),
            ..Self::new(GroupType::Consumer, members)
        })
    }

    /// The classic group that this one becomes, once all its members are classic and have the same generation.
    pub(in crate::coordinator) fn to_classic(&self, now_ms: u64) -> Option<ClassicGroup> {
        let is_ready = |one: &ModernMember| one.is_classic() && one.epoch == self.epoch;
        let is_ready = !self.members.is_empty() && self.members.values().all(is_ready);
        let members =
            || self.members.iter().map(|(id, one)| (id.clone(), self.as_classic(one))).collect();
        is_ready.then(|| ClassicGroup::rebalancing(members(), self.epoch, now_ms))
    }

    /// The group as it would look under the classic protocol.
    pub fn to_described(&self) -> ClassicGroup {
        let name = self.assignor().name();
        let members = self.members.iter().map(|(id, one)| {
            let mut member = self.as_classic(one);
            member.profile.protocols[0].0 = name.into();
            (id.clone(), member)
        });
        ClassicGroup::stable(members.collect(), self.epoch, name, "")
    }

    /// A member with its subscription and its assignment in the classic protocol's form.
    pub fn as_classic(&self, member: &ModernMember) -> Member {
        let mut profile = member.profile.clone();
        if !member.is_classic() {
            let matched =
                self.topics.by_subscription.get(&member.subscription).into_iter().flatten();
            let names = matched
                .map(|topic| &self.topics.shapes[topic].name)
                .chain(&member.subscription.names);
            let subscription = consumer_protocol::encode(
                BTreeSet::from_iter(names).into_iter().map(|name| (&**name, None)),
            );
            (profile.protocol_type, profile.protocols) =
                (CONSUMER.into(), vec![(self.assignor().name().into(), subscription)]);
        }
        let (assignment, grant) = (self.encode_assignment(member), member.grant.clone());
        Member { profile, assignment, grant, seen_at_ms: member.seen_at_ms, ..Member::default() }
    }

    fn encode_assignment(&self, member: &ModernMember) -> Bytes {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (topic, index) in &member.assigned {
            self.topics
                .shapes
                .get(topic)
                .inspect(|shape| by_name.entry(&*shape.name).or_default().push(*index));
        }
        consumer_protocol::encode(by_name.into_iter().map(|(name, indexes)| (name, Some(indexes))))
    }

    pub(in crate::coordinator) fn join_classic(
        &mut self,
        id: &str,
        source: IdSource,
        profile: MemberProfile,
        grant: MemberGrant,
        sender: Sender<'_>,
    ) -> Result<Response, GroupError> {
        if self.kind == GroupType::Share || profile.protocol_type != CONSUMER {
            return Err(GroupError::InconsistentGroupProtocol);
        }
        if !SESSION_TIMEOUT_MS.contains(&profile.session_timeout_ms) {
            return Err(GroupError::InvalidSessionTimeout);
        }
        let instance_id = profile.instance_id.as_deref();
        let old_id = match (source, self.static_member(instance_id)) {
            (IdSource::Pending, _) if instance_id.is_none() => {
                return Ok(Response::MemberIdRequired(id.into()));
            }
            (IdSource::Known | IdSource::Returning, Some((holder, _))) if holder != id => {
                return Err(GroupError::FencedInstanceId);
            }
            (_, Some((_, holder))) if !holder.is_classic() && !holder.is_paused => {
                return Err(GroupError::FencedInstanceId);
            }
            (_, Some((holder, _))) => Some(holder.clone()),
            (_, None) => self.members.contains_key(id).then(|| id.to_owned()),
        };
        let others = self
            .members
            .iter()
            .filter(|(other, one)| one.is_classic() && old_id.as_ref() != Some(other));
        profile.check_protocols(others.map(|(_, one)| &one.profile))?;
        let names = profile.topics().map(String::from).collect();
        let subscription =
            self.changed_subscription(old_id.as_deref(), Some(&names), Some(""), sender)?;
        let owned = sender.by_ids(consumer_protocol::owned_partitions(profile.subscription()));
        let protocol_name = profile.protocols[0].0.clone();
        self.admit(id, old_id.as_deref(), profile, grant)?;
        self.subscribe(id, subscription);
        self.assign(sender);
        self.reconcile(id, Some(&owned), sender.now_ms);
        let member = self.member_mut(id);
        member.seen_at_ms = sender.now_ms;
        Ok(Response::Joined(Joined {
            member_id: id.into(),
            generation: member.epoch,
            protocol_type: CONSUMER.into(),
            protocol_name,
            leader: String::new(),
            members: Vec::new(),
            skips_assignment: false,
        }))
    }

    /// Checks that the client is a classic member with this generation, and restarts its session timeout.
    fn renew_classic(
        &mut self,
        who: &MemberIdentity,
        sender: Sender<'_>,
    ) -> Result<(), GroupError> {
        match self.find(&who.member_id, who.instance_id.as_deref())? {
            member if !member.is_classic() => return Err(GroupError::UnknownMemberId),
            member if member.epoch != who.generation => return Err(GroupError::IllegalGeneration),
            _ => self.member_mut(&who.member_id).seen_at_ms = sender.now_ms,
        }
        self.assign(sender);
        Ok(())
    }

    pub(in crate::coordinator) fn sync_classic(
        &mut self,
        sync: &SyncRequest,
        sender: Sender<'_>,
    ) -> Result<Response, GroupError> {
        self.renew_classic(&sync.member, sender)?;
        let member = &self.members[&sync.member.member_id];
        let protocol_name = member.profile.protocols[0].0.clone();
        Ok(Response::Synced {
            protocol_type: CONSUMER.into(),
            protocol_name,
            assignment: self.encode_assignment(member),
        })
    }

    /// Tells the member to join again if that would take it nearer to its target.
    pub(in crate::coordinator) fn heartbeat_classic(
        &mut self,
        who: &MemberIdentity,
        sender: Sender<'_>,
    ) -> Result<(), GroupError> {
        self.renew_classic(who, sender)?;
        let member = &self.members[&who.member_id];
        let can_gain =
            || member.target.difference(&member.assigned).all(|one| !self.owned.contains(one));
        if self.is_settled(member)
            || (member.epoch == self.epoch && member.revoking.is_empty() && !can_gain())
        {
            return Ok(());
        }
        let member = self.member_mut(&who.member_id);
        member.deadline_ms.get_or_insert(sender.now_ms + member.profile.rebalance_timeout_ms);
        Err(GroupError::RebalanceInProgress)
    }
}
