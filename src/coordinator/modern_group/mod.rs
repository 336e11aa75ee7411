//! A group whose partitions the broker assigns: a consumer group of the new protocol (KIP-848), or a share group (KIP-932).
//!
//! The group has a target assignment, and each member moves towards its target by itself, one heartbeat at a time. In a
//! consumer group, a partition is given out only after its last owner has reported it gone.

mod migration;

use std::collections::{BTreeMap, BTreeSet};

use super::classic_group::MAX_MEMBERS;
use super::member::MEMBER_BYTES;
use super::permissions::MemberGrant;
use super::stored::StoredMember;
use super::subscription::{Sender, SubscribedTopics, Subscription};
use super::{
    Assignment, Assignor, GroupError, GroupType, Heartbeat, MemberIdentity, MemberProfile, Response,
};

const JOIN: i32 = 0;
const LEAVE: i32 = -1;
/// A static member that leaves with this epoch keeps its partitions until its session ends.
const PAUSE: i32 = -2;
/// A member that waits for partitions asks again this soon.
const WAITING_INTERVAL_MS: u64 = 250;
/// After each assignment the group rests a millisecond for this many names and partitions, so that the joins of a large
/// group share assignments, and take a small part of their core.
const WORK_PER_REST_MS: usize = 200;
const PARTITION_BYTES: usize = 96;

#[derive(Clone, Default)]
pub struct ModernMember {
    /// It lists protocols only if the member speaks the classic protocol.
    pub profile: MemberProfile,
    pub rack: Option<String>,
    pub subscription: Subscription,
    pub epoch: i32,
    pub assigned: Assignment,
    pub target: Assignment,
    pub is_paused: bool,
    pub(super) assignor: Option<Assignor>,
    pub(super) previous_epoch: i32,
    /// The partitions that the member has been told to give up, and still owns.
    pub(super) revoking: Assignment,
    pub(super) grant: MemberGrant,
    pub(super) seen_at_ms: u64,
    /// When the member is removed, unless it has done what it was told.
    pub(super) deadline_ms: Option<u64>,
}

impl ModernMember {
    pub fn is_classic(&self) -> bool {
        !self.profile.protocols.is_empty()
    }
}

pub struct ModernGroup {
    kind: GroupType,
    members: BTreeMap<String, ModernMember>,
    /// Rises whenever the target assignment changes.
    epoch: i32,
    /// In a consumer group, the partitions that some member has or is giving up.
    owned: Assignment,
    topics: SubscribedTopics,
    /// The catalog's revision when the targets were computed, or `None` if members or subscriptions have changed since.
    revision: Option<u64>,
    rests_until_ms: u64,
    /// The members whose stored record is out of date.
    changed: BTreeSet<String>,
}

impl ModernGroup {
    /// Each member's target starts as what it has, so that the first assignment moves nothing without need.
    pub(super) fn new(kind: GroupType, mut members: BTreeMap<String, ModernMember>) -> Self {
        members.values_mut().for_each(|one| one.target = one.assigned.clone());
        let exclusive = members.values().filter(|_| kind == GroupType::Consumer);
        Self {
            kind,
            epoch: members.values().map(|one| one.epoch).max().unwrap_or(0),
            owned: exclusive.flat_map(|one| one.assigned.union(&one.revoking)).copied().collect(),
            members,
            topics: SubscribedTopics::default(),
            revision: None,
            rests_until_ms: 0,
            changed: BTreeSet::new(),
        }
    }

    pub fn kind(&self) -> GroupType {
        self.kind
    }

    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    pub fn members(&self) -> &BTreeMap<String, ModernMember> {
        &self.members
    }

    /// The group's state, by Kafka's name for it.
    pub fn state(&self) -> &'static str {
        match self.kind {
            _ if self.members.is_empty() => "Empty",
            GroupType::Share => "Stable",
            // A group that has just been restored has resolved no subscription, and is as it was.
            _ if self.revision.is_none() && !self.topics.by_subscription.is_empty() => "Assigning",
            _ if self.members.values().all(|one| self.is_settled(one)) => "Stable",
            _ => "Reconciling",
        }
    }

    /// The assignor that most members ask for.
    pub fn assignor(&self) -> Assignor {
        let votes =
            |assignor| self.members.values().filter(|one| one.assignor == Some(assignor)).count();
        match self.kind {
            GroupType::Share => Assignor::Simple,
            _ if votes(Assignor::Range) > votes(Assignor::Uniform) => Assignor::Range,
            _ => Assignor::Uniform,
        }
    }

    fn is_settled(&self, member: &ModernMember) -> bool {
        member.epoch == self.epoch
            && member.revoking.is_empty()
            && member.assigned.len() == member.target.len()
    }

    pub(super) fn size_bytes(&self) -> usize {
        let size = |one: &ModernMember| {
            let partitions = one.assigned.len().max(one.target.len()) + one.revoking.len();
            one.profile.size_bytes() + one.subscription.size_bytes() + partitions * PARTITION_BYTES
        };
        self.members.values().map(size).sum()
    }

    /// The memory that a heartbeat may add.
    pub(super) fn added_bytes(&self, beat: &Heartbeat) -> usize {
        let names_bytes = beat.names.as_ref().map_or(0, super::subscription::names_bytes);
        match self.members.get(&beat.member_id) {
            Some(known) if beat.names.is_some() => {
                names_bytes.saturating_sub(known.subscription.size_bytes())
            }
            None if beat.epoch == JOIN => MEMBER_BYTES + names_bytes,
            _ => 0,
        }
    }

    pub(super) fn take_changes(&mut self) -> Vec<(String, Option<StoredMember>)> {
        let record = |id: String| {
            let stored =
                self.members.get(&id).map(|member| StoredMember::of_modern(self.kind, member));
            (id, stored)
        };
        std::mem::take(&mut self.changed).into_iter().map(record).collect()
    }

    fn static_member(&self, instance_id: Option<&str>) -> Option<(&String, &ModernMember)> {
        instance_id?;
        self.members.iter().find(|(_, one)| one.profile.instance_id.as_deref() == instance_id)
    }

    fn find(&self, id: &str, instance_id: Option<&str>) -> Result<&ModernMember, GroupError> {
        match self.members.get(id) {
            Some(found)
                if instance_id.is_none() || found.profile.instance_id.as_deref() == instance_id =>
            {
                Ok(found)
            }
            _ if self.static_member(instance_id).is_some() => Err(GroupError::FencedInstanceId),
            _ => Err(GroupError::UnknownMemberId),
        }
    }

    fn remove(&mut self, id: &str) {
        if let Some(member) = self.members.remove(id) {
            member
                .assigned
                .union(&member.revoking)
                .for_each(|partition| _ = self.owned.remove(partition));
            self.changed.insert(id.into());
            self.revision = None;
        }
    }

    /// Makes `id` a member. It takes the place and the partitions of the member `old_id`, if there is one.
    fn admit(
        &mut self,
        id: &str,
        old_id: Option<&str>,
        profile: MemberProfile,
        grant: MemberGrant,
    ) -> Result<(), GroupError> {
        if old_id.is_none() && self.members.len() >= MAX_MEMBERS {
            return Err(GroupError::GroupMaxSizeReached);
        }
        if old_id != Some(id) {
            self.remove(id);
        }
        let old = old_id.and_then(|old_id| self.members.remove(old_id));
        let limited_role = grant.limited_role();
        let is_same = old.as_ref().is_some_and(|old| old.subscription.limited_role == limited_role);
        self.revision = self.revision.filter(|_| is_same);
        self.changed.extend(old_id.into_iter().chain([id]).map(String::from));
        let mut member = ModernMember {
            profile,
            grant,
            is_paused: false,
            deadline_ms: None,
            ..old.unwrap_or_default()
        };
        member.subscription.limited_role = limited_role;
        self.members.insert(id.into(), member);
        Ok(())
    }

    fn member_mut(&mut self, id: &str) -> &mut ModernMember {
        self.members.get_mut(id).expect("the request's member has been found or added")
    }

    /// The subscription that a member is to have, if that differs from the one of the member `old_id`.
    fn changed_subscription(
        &self,
        old_id: Option<&str>,
        names: Option<&BTreeSet<String>>,
        pattern: Option<&str>,
        sender: Sender<'_>,
    ) -> Result<Option<Subscription>, GroupError> {
        let none = Subscription::default();
        let old = old_id.map_or(&none, |id| &self.members[id].subscription);
        let (names, pattern) = (names.unwrap_or(&old.names), pattern.unwrap_or(&old.pattern));
        if std::ptr::eq(names, &old.names) && pattern == old.pattern {
            return Ok(None);
        }
        let new = Subscription {
            names: names.clone(),
            pattern: pattern.into(),
            limited_role: old.limited_role.clone(),
        };
        new.check(self.members.values().map(|one| &one.subscription), sender)?;
        Ok(Some(new).filter(|new| new != old))
    }

    fn subscribe(&mut self, id: &str, subscription: Option<Subscription>) {
        if let Some(Subscription { names, pattern, .. }) = subscription {
            let own = &mut self.member_mut(id).subscription;
            (own.names, own.pattern) = (names, pattern);
            self.changed.insert(id.into());
            self.revision = None;
        }
    }

    /// Computes the targets again, if the members, their subscriptions or their topics have changed.
    fn assign(&mut self, sender: Sender<'_>) {
        let revision = Some(sender.catalog.revision());
        if self.revision == revision || sender.now_ms < self.rests_until_ms {
            return;
        }
        let topics = SubscribedTopics::resolve(
            self.members.values().map(|one| &one.subscription),
            sender.catalog,
        );
        let is_same = self.revision.is_some()
            && topics.shapes == self.topics.shapes
            && topics.by_subscription == self.topics.by_subscription;
        let mut work = topics.work;
        (self.topics, self.revision) = (topics, revision);
        if !is_same {
            let assignor = self.assignor();
            let mut members = Vec::from_iter(self.members.iter_mut());
            // A static member keeps its place in the order when it comes back with another member id.
            members.sort_by_cached_key(|(id, one)| {
                one.profile.instance_id.as_ref().unwrap_or(id).clone()
            });
            let old =
                Vec::from_iter(members.iter().map(|(_, one)| (&one.subscription, &one.target)));
            let (targets, mut has_changed) = (assignor.assign(&old, &self.topics), self.epoch == 0);
            for ((_, member), target) in members.into_iter().zip(targets) {
                work += target.len();
                has_changed |= member.target != target;
                member.target = target;
            }
            self.epoch = self.epoch.checked_add(has_changed.into()).unwrap_or(1);
        }
        self.rests_until_ms = sender.now_ms + (work / WORK_PER_REST_MS) as u64;
    }

    /// Moves a member as far towards its target as it can go now. `owned` is what the member has just said that it has.
    /// Returns whether its assignment has changed.
    fn reconcile(&mut self, id: &str, owned: Option<&Assignment>, now_ms: u64) -> bool {
        if self.is_settled(&self.members[id]) {
            return false;
        }
        let member = self.members.get_mut(id).expect("it was just read");
        let before = (member.epoch, member.assigned.len(), member.revoking.len());
        let mut has_changed = false;
        if self.kind == GroupType::Share {
            has_changed =
                std::mem::replace(&mut member.assigned, member.target.clone()) != member.target;
        }
        loop {
            if member.revoking.is_empty() {
                member.revoking =
                    member.assigned.extract_if(.., |one| !member.target.contains(one)).collect();
                member.deadline_ms = (!member.revoking.is_empty())
                    .then_some(now_ms + member.profile.rebalance_timeout_ms);
                has_changed |= !member.revoking.is_empty();
                // A member of the new protocol may have been given partitions that it has yet to report, and be about
                // to read them. A joining classic member reads nothing that it has not reported.
                if !member.is_classic() {
                    break;
                }
            }
            if member.revoking.is_empty()
                || !owned.is_some_and(|owned| owned.is_disjoint(&member.revoking))
            {
                break;
            }
            std::mem::take(&mut member.revoking)
                .iter()
                .for_each(|partition| _ = self.owned.remove(partition));
        }
        if member.revoking.is_empty() {
            let missing = Vec::from_iter(member.target.difference(&member.assigned).copied());
            for partition in missing.into_iter().filter(|partition| self.owned.insert(*partition)) {
                has_changed |= member.assigned.insert(partition);
            }
            if member.epoch != self.epoch {
                (member.previous_epoch, member.epoch) = (member.epoch, self.epoch);
            }
        }
        if has_changed || before != (member.epoch, member.assigned.len(), member.revoking.len()) {
            self.changed.insert(id.into());
        }
        has_changed
    }

    /// Makes a member that owns nothing now, because it is joining or pausing, give up what it has to.
    fn release_revoked(&mut self, id: &str) {
        let member =
            self.members.get_mut(id).expect("the request's member has been found or added");
        let unwanted = member.assigned.extract_if(.., |one| !member.target.contains(one));
        unwanted
            .chain(std::mem::take(&mut member.revoking))
            .for_each(|partition| _ = self.owned.remove(&partition));
        member.deadline_ms = None;
        self.changed.insert(id.into());
    }

    /// Checks a heartbeat's member and epoch. Returns the id of the member that the client is, or replaces.
    fn identify(&self, beat: &Heartbeat) -> Result<Option<String>, GroupError> {
        let (id, instance_id) = (&beat.member_id, beat.profile.instance_id.as_deref());
        if beat.epoch == JOIN {
            return match self.static_member(instance_id) {
                Some((holder, one)) if holder != id && !one.is_paused && !one.is_classic() => {
                    Err(GroupError::UnreleasedInstanceId)
                }
                Some((holder, _)) => Ok(Some(holder.clone())),
                None => Ok(self.members.contains_key(id).then(|| id.clone())),
            };
        }
        let member = self.find(id, instance_id)?;
        // The response that raised the member's epoch may have been lost.
        let has_missed_response = beat.epoch == member.previous_epoch
            && (self.kind == GroupType::Share
                || beat.owned.as_ref().is_some_and(|owned| {
                    owned
                        .iter()
                        .all(|one| member.assigned.contains(one) || member.revoking.contains(one))
                }));
        let is_current = !member.is_paused
            && !member.is_classic()
            && (beat.epoch == member.epoch || has_missed_response);
        if beat.epoch < JOIN || is_current {
            Ok(Some(id.clone()))
        } else {
            Err(GroupError::FencedMemberEpoch)
        }
    }

    /// `grant` is present if the client is joining.
    pub(super) fn heartbeat(
        &mut self,
        beat: &Heartbeat,
        grant: Option<MemberGrant>,
        sender: Sender<'_>,
    ) -> Result<Response, GroupError> {
        let (id, old_id, times) =
            (&beat.member_id, self.identify(beat)?, sender.catalog.times(self.kind));
        let respond = |epoch, interval_ms, assignment| {
            Ok(Response::Assigned { member_id: id.clone(), epoch, interval_ms, assignment })
        };
        if beat.epoch < JOIN {
            if beat.epoch == PAUSE && self.members[id].profile.instance_id.is_some() {
                self.release_revoked(id);
                let member = self.member_mut(id);
                (member.is_paused, member.seen_at_ms) = (true, sender.now_ms);
                return respond(PAUSE, 0, None);
            }
            self.remove(id);
            return respond(LEAVE, 0, None);
        }
        let no_names = BTreeSet::new();
        let names = beat.names.as_ref().or((beat.epoch == JOIN).then_some(&no_names));
        let pattern = beat.pattern.as_deref().or((beat.epoch == JOIN).then_some(""));
        let subscription = self.changed_subscription(old_id.as_deref(), names, pattern, sender)?;
        if let Some(grant) = grant {
            self.admit(id, old_id.as_deref(), beat.profile.clone(), grant)?;
            self.member_mut(id).rack = beat.rack.clone();
        }
        self.subscribe(id, subscription);
        let member = self.member_mut(id);
        (member.seen_at_ms, member.profile.session_timeout_ms) =
            (sender.now_ms, times.session_timeout_ms);
        if beat.assignor.is_some()
            && std::mem::replace(&mut member.assignor, beat.assignor) != beat.assignor
        {
            self.changed.insert(id.clone());
            self.revision = None;
        }
        self.assign(sender);
        if beat.epoch == JOIN {
            self.release_revoked(id);
        }
        let has_changed = self.reconcile(id, beat.owned.as_ref(), sender.now_ms);
        let member = &self.members[id];
        let is_waiting =
            self.revision.is_none() || (member.revoking.is_empty() && !self.is_settled(member));
        let interval_ms =
            if is_waiting { WAITING_INTERVAL_MS } else { times.heartbeat_interval_ms };
        // A client sends all of its fields after a request whose outcome it does not know.
        let is_full = (beat.names.is_some() || beat.pattern.is_some())
            && (beat.owned.is_some() || self.kind == GroupType::Share);
        respond(
            member.epoch,
            interval_ms,
            (has_changed || is_full || beat.epoch != member.epoch).then(|| member.assigned.clone()),
        )
    }

    pub(super) fn validate_commit(&self, who: &MemberIdentity) -> Result<(), GroupError> {
        if self.kind == GroupType::Share {
            return Err(GroupError::GroupIdNotFound);
        }
        if who.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        match self.find(&who.member_id, who.instance_id.as_deref())? {
            member if member.epoch == who.generation && !member.is_paused => Ok(()),
            member if member.is_classic() => Err(GroupError::IllegalGeneration),
            _ => Err(GroupError::StaleMemberEpoch),
        }
    }

    /// Handles LeaveGroup, from a classic member or from an admin.
    pub(super) fn leave(&mut self, who: &MemberIdentity) -> Result<(), GroupError> {
        let instance_id = who.instance_id.as_deref();
        let holder = self.static_member(instance_id).filter(|_| who.member_id.is_empty());
        let id = holder.map_or(&who.member_id, |(id, _)| id).clone();
        self.find(&id, instance_id)?;
        self.remove(&id);
        Ok(())
    }

    pub(super) fn postpone_deadlines(&mut self, span_ms: u64) {
        for ModernMember { seen_at_ms, deadline_ms, .. } in self.members.values_mut() {
            deadline_ms.iter_mut().chain([seen_at_ms]).for_each(|at_ms| *at_ms += span_ms);
        }
    }

    /// Removes the members whose session or deadline has passed. Every session timeout is capped at `max_session_ms`.
    pub(super) fn expire(&mut self, max_session_ms: u64, now_ms: u64) {
        let is_over = |one: &ModernMember| {
            let ends_at_ms = one.seen_at_ms + one.profile.session_timeout_ms.min(max_session_ms);
            one.deadline_ms.map_or(ends_at_ms, |at_ms| at_ms.min(ends_at_ms)) <= now_ms
        };
        for id in Vec::from_iter(
            self.members.iter().filter(|(_, one)| is_over(one)).map(|(id, _)| id.clone()),
        ) {
            self.remove(&id);
        }
    }
}
