//! The membership of one consumer group under Kafka's classic protocol: all members join, the
//! leader assigns the partitions, and each member receives its assignment. The clients choose eager
//! or cooperative rebalancing.
//!
//! The members are stored as each generation becomes stable. A group can still start empty while its members run: after
//! an upgrade from a release that stored none, after a full disk, or when more shards place it elsewhere. Until such a
//! group has its first generation, a *returning* member may commit and is told to rejoin, as in any rebalance.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;

use super::member::{CONSUMER, MEMBER_BYTES};
use super::permissions::MemberGrant;
use super::stored::StoredMember;
use super::{
    GroupError, Joined, Member, MemberIdentity, MemberProfile, RequestId, Response, SyncRequest,
};

pub(super) const SESSION_TIMEOUT_MS: RangeInclusive<u64> = 6000..=1_800_000;
/// How long the first returning member waits for the others. By default each sends a heartbeat
/// every 3 s.
const INITIAL_REBALANCE_DELAY_MS: u64 = 4000;
pub(super) const MAX_MEMBERS: usize = 2000;

/// Where the member id of a request comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IdSource {
    /// The client claims that this coordinator issued the id earlier.
    Known,
    /// An earlier coordinator issued the id.
    Returning,
    /// The id was created for this join.
    New,
    /// Like `New`, but the client must learn the id and join again, so that a lost response leaves
    /// no member behind.
    Pending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Stable,
    /// The group waits for its members to join, until this deadline.
    PreparingRebalance(u64),
    /// The group waits for the leader's assignments, until this deadline.
    CompletingRebalance(u64),
}

#[derive(Default)]
pub struct ClassicGroup {
    members: BTreeMap<String, Member>,
    /// The latest member id of each instance id. An entry may outlive its member until `expire`.
    static_members: BTreeMap<String, String>,
    /// The ids that no client has joined with yet, each with the period in which it is valid.
    pending_ids: BTreeMap<String, Range<u64>>,
    state: State,
    /// Zero until the first generation begins.
    generation: i32,
    /// Once a returning member has joined, the first generation waits until this time.
    delayed_until_ms: Option<u64>,
    protocol_name: String,
    leader: String,
    responses: Vec<(RequestId, Response)>,
    /// The members whose stored record may be out of date.
    changed: BTreeSet<String>,
}

impl ClassicGroup {
    pub(super) fn stable(
        members: BTreeMap<String, Member>,
        generation: i32,
        protocol_name: &str,
        leader: &str,
    ) -> Self {
        let static_members = members
            .iter()
            .filter_map(|(id, one)| Some((one.profile.instance_id.clone()?, id.clone())))
            .collect();
        Self {
            members,
            static_members,
            generation,
            protocol_name: protocol_name.into(),
            leader: leader.into(),
            ..Self::default()
        }
    }

    /// A group whose members are of `generation`, and are told to join again.
    pub(super) fn rebalancing(
        members: BTreeMap<String, Member>,
        generation: i32,
        now_ms: u64,
    ) -> Self {
        let mut group = Self::stable(members, generation, "", "");
        group.rebalance(now_ms);
        group
    }

    pub(super) fn generation(&self) -> i32 {
        self.generation
    }

    /// During a rebalance, the members that stay keep their records of the last generation.
    pub(super) fn take_changes(&mut self) -> Vec<(String, Option<StoredMember>)> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let record = |id: String| match self.members.get(&id) {
            Some(_) if self.state != State::Stable => None,
            member => Some((
                id.clone(),
                member.map(|one| StoredMember::of_classic(self, one, id == self.leader)),
            )),
        };
        changed.filter_map(record).collect()
    }

    pub fn members(&self) -> &BTreeMap<String, Member> {
        &self.members
    }

    /// The group's state, by Kafka's name for it.
    pub fn state(&self) -> &'static str {
        match self.state {
            _ if self.members.is_empty() => "Empty",
            State::Stable => "Stable",
            State::PreparingRebalance(_) => "PreparingRebalance",
            State::CompletingRebalance(_) => "CompletingRebalance",
        }
    }

    pub fn protocol_type(&self) -> &str {
        self.members.values().next().map_or(CONSUMER, |member| &member.profile.protocol_type)
    }

    /// The protocol of the current generation, unless the group is empty or rebalancing.
    pub fn stable_protocol(&self) -> Option<&str> {
        (self.state == State::Stable && !self.members.is_empty()).then_some(&self.protocol_name)
    }

    pub(super) fn is_dead(&self) -> bool {
        self.members.is_empty() && self.pending_ids.is_empty()
    }

    pub(super) fn size_bytes(&self) -> usize {
        let sizes =
            self.members.values().map(|one| one.profile.size_bytes() + one.assignment.len());
        self.pending_ids.len() * MEMBER_BYTES + sizes.sum::<usize>()
    }

    /// Takes the responses to joins and syncs. Call this after every change to the group.
    pub(super) fn take_responses(&mut self) -> Vec<(RequestId, Response)> {
        std::mem::take(&mut self.responses)
    }

    fn static_member(&self, instance_id: Option<&str>) -> Option<&String> {
        let (id, member) = self.members.get_key_value(self.static_members.get(instance_id?)?)?;
        (member.profile.instance_id.as_deref() == instance_id).then_some(id)
    }

    fn find(&mut self, id: &str, instance_id: Option<&str>) -> Result<&mut Member, GroupError> {
        match self.static_member(instance_id) {
            Some(holder) if holder != id => Err(GroupError::FencedInstanceId),
            None if instance_id.is_some() => Err(GroupError::UnknownMemberId),
            _ => self.members.get_mut(id).ok_or(GroupError::UnknownMemberId),
        }
    }

    /// Whether the id is a returning member's that can still join the first generation, and no
    /// other member holds its instance id.
    fn may_return(&self, id: &str, instance_id: Option<&str>, source: IdSource) -> bool {
        source == IdSource::Returning
            && self.generation == 0
            && self.static_member(instance_id).is_none_or(|holder| holder == id)
    }

    /// Checks that the client is a member of this generation, and restarts its session timeout.
    fn renew_session(&mut self, who: &MemberIdentity, now_ms: u64) -> Result<(), GroupError> {
        let generation = self.generation;
        let member = self.find(&who.member_id, who.instance_id.as_deref())?;
        if who.generation != generation {
            return Err(GroupError::IllegalGeneration);
        }
        member.seen_at_ms = now_ms;
        Ok(())
    }

    /// Removes a member, and fails its pending JoinGroup and SyncGroup with `error`.
    fn remove(&mut self, id: &str, error: GroupError) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        self.changed.insert(id.into());
        let pending = member.pending_join.take().into_iter().chain(member.pending_sync.take());
        self.responses.extend(pending.map(|request| (request, Response::Failed(error))));
        Some(member)
    }

    /// Validates a join. Returns the id of the existing member that the client is, or replaces.
    fn validate_join(
        &mut self,
        id: &str,
        source: IdSource,
        profile: &MemberProfile,
    ) -> Result<Option<String>, GroupError> {
        if !SESSION_TIMEOUT_MS.contains(&profile.session_timeout_ms) {
            return Err(GroupError::InvalidSessionTimeout);
        }
        let instance_id = profile.instance_id.as_deref();
        let old_id = match source {
            IdSource::Known if self.pending_ids.remove(id).is_some() => {
                self.static_member(instance_id).cloned()
            }
            _ if self.may_return(id, instance_id, source) => {
                self.members.contains_key(id).then(|| id.to_owned())
            }
            IdSource::Known | IdSource::Returning => {
                self.find(id, instance_id).map(|_| Some(id.to_owned()))?
            }
            IdSource::New | IdSource::Pending => self.static_member(instance_id).cloned(),
        };
        let others = self.members.iter().filter(|(id, _)| old_id.as_ref() != Some(id));
        profile.check_protocols(others.map(|(_, other)| &other.profile))?;
        if old_id.is_none() && self.members.len() + self.pending_ids.len() >= MAX_MEMBERS {
            return Err(GroupError::GroupMaxSizeReached);
        }
        Ok(old_id)
    }

    /// Whether the member `old_id` can join as `id` without a rebalance.
    fn keeps_assignment(&self, old_id: &str, id: &str, profile: &MemberProfile) -> bool {
        let old = &self.members[old_id].profile;
        match self.state {
            State::PreparingRebalance(_) => false,
            State::CompletingRebalance(_) => old_id == id && old.protocols == profile.protocols,
            // A leader joins again when it has seen the topics change.
            State::Stable if old_id == id => {
                id != self.leader && old.protocols == profile.protocols
            }
            State::Stable => {
                profile.metadata(&self.protocol_name).is_some()
                    && BTreeSet::from_iter(profile.topics()) == BTreeSet::from_iter(old.topics())
            }
        }
    }

    /// Handles JoinGroup. If the join starts a rebalance, the response comes when the new
    /// generation begins.
    pub(super) fn join(
        &mut self,
        request: RequestId,
        id: &str,
        source: IdSource,
        mut profile: MemberProfile,
        grant: MemberGrant,
        now_ms: u64,
    ) -> Result<(), GroupError> {
        let old_id = self.validate_join(id, source, &profile)?;
        if source == IdSource::Pending && profile.instance_id.is_none() {
            self.pending_ids.insert(id.into(), now_ms..now_ms + profile.session_timeout_ms);
            self.responses.push((request, Response::MemberIdRequired(id.into())));
            return Ok(());
        }
        if source == IdSource::Returning && self.generation == 0 {
            self.delayed_until_ms.get_or_insert(now_ms + INITIAL_REBALANCE_DELAY_MS);
        }
        let old_id = old_id.as_deref();
        let keeps_assignment = old_id.is_some_and(|old| self.keeps_assignment(old, id, &profile));
        let is_same = old_id == Some(id);
        let was_leader = old_id == Some(&self.leader);
        let skips_assignment = was_leader && !is_same && profile.can_skip_assignment;

        let error =
            if is_same { GroupError::RebalanceInProgress } else { GroupError::FencedInstanceId };
        let old = old_id.and_then(|old| self.remove(old, error)).unwrap_or_default();
        profile.instance_id = profile.instance_id.or(old.profile.instance_id);
        self.static_members.extend(profile.instance_id.clone().map(|key| (key, id.into())));
        let pending_join = (!keeps_assignment).then_some(request);
        let member = Member { profile, grant, seen_at_ms: now_ms, pending_join, ..old };
        self.members.insert(id.into(), member);
        self.changed.insert(id.into());
        if !keeps_assignment {
            self.rebalance(now_ms);
            return Ok(());
        }
        // A client that replaces the leader must know that it leads, since only the leader watches
        // the topics for new partitions. An older client is given the old leader's id all the same,
        // or it would compute a new assignment.
        if skips_assignment {
            self.leader = id.into();
        }
        let joined = Joined { skips_assignment, ..self.joined(id) };
        self.responses.push((request, Response::Joined(joined)));
        if was_leader {
            self.leader = id.into();
        }
        Ok(())
    }

    fn joined(&self, id: &str) -> Joined {
        let listed = self.members.iter().take_while(|_| id == self.leader);
        let listed = listed.map(|(id, Member { profile, .. })| {
            let metadata = profile.metadata(&self.protocol_name).cloned().unwrap_or_default();
            (id.clone(), profile.instance_id.clone(), metadata)
        });
        Joined {
            member_id: id.into(),
            generation: self.generation,
            protocol_type: self.protocol_type().into(),
            protocol_name: self.protocol_name.clone(),
            leader: self.leader.clone(),
            members: listed.collect(),
            skips_assignment: false,
        }
    }

    fn rebalance_deadline_ms(&self, now_ms: u64) -> u64 {
        let timeouts = self.members.values().map(|one| one.profile.rebalance_timeout_ms);
        now_ms + timeouts.max().unwrap_or(0)
    }

    /// Starts a rebalance unless one is under way, and completes it if all members have joined.
    fn rebalance(&mut self, now_ms: u64) {
        if !matches!(self.state, State::PreparingRebalance(_)) {
            self.state = State::PreparingRebalance(self.rebalance_deadline_ms(now_ms));
            self.respond_to_syncs(now_ms, |_| Response::Failed(GroupError::RebalanceInProgress));
        }
        let is_delayed = self.delayed_until_ms.is_some_and(|until_ms| now_ms < until_ms);
        if !is_delayed && self.members.values().all(|one| one.pending_join.is_some()) {
            self.begin_generation(now_ms);
        }
    }

    fn respond_to_syncs(&mut self, now_ms: u64, response: impl Fn(&Member) -> Response) {
        for member in self.members.values_mut() {
            if let Some(request) = member.pending_sync.take() {
                member.seen_at_ms = now_ms;
                self.responses.push((request, response(member)));
            }
        }
    }

    /// A static member that has not joined keeps its place until its session ends.
    fn begin_generation(&mut self, now_ms: u64) {
        self.delayed_until_ms = None;
        let absent = self.members.extract_if(.., |_, one| {
            one.pending_join.is_none() && one.profile.instance_id.is_none()
        });
        self.changed.extend(absent.map(|(id, _)| id));
        let deadline_ms = self.rebalance_deadline_ms(now_ms);
        let mut joins = Vec::new();
        for (id, member) in &mut self.members {
            if let Some(request) = member.pending_join.take() {
                member.seen_at_ms = now_ms;
                joins.push((id.clone(), request));
            }
        }
        let Some((leader, _)) = joins.iter().max_by_key(|(id, _)| *id == self.leader) else {
            let is_empty = self.members.is_empty();
            self.state =
                if is_empty { State::Stable } else { State::PreparingRebalance(deadline_ms) };
            return;
        };
        self.leader = leader.clone();
        self.protocol_name = self.select_protocol();
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.state = State::CompletingRebalance(deadline_ms);
        self.members.values_mut().for_each(|member| member.assignment = Bytes::new());
        for (id, request) in joins {
            self.responses.push((request, Response::Joined(self.joined(&id))));
        }
    }

    /// Each member votes for its favourite among the protocols that all members support. The
    /// leader's order breaks a tie.
    fn select_protocol(&self) -> String {
        let profiles = || self.members.values().map(|one| &one.profile);
        let names = self.members[&self.leader].profile.protocols.iter().map(|(name, _)| name);
        let common: Vec<_> =
            names.filter(|name| profiles().all(|one| one.metadata(name).is_some())).collect();
        let votes: Vec<_> = profiles()
            .filter_map(|one| {
                one.protocols.iter().map(|(name, _)| name).find(|name| common.contains(name))
            })
            .collect();
        let best =
            common.iter().rev().max_by_key(|name| votes.iter().filter(|vote| vote == name).count());
        best.map(|name| name.to_string()).unwrap_or_default()
    }

    /// Checks that a SyncGroup comes from a member of this generation, with the group's protocol.
    pub(super) fn validate_sync(
        &mut self,
        sync: &SyncRequest,
        source: IdSource,
        now_ms: u64,
    ) -> Result<(), GroupError> {
        self.heartbeat(&sync.member, source, now_ms)?;
        let agrees = sync.protocol_type.as_ref().is_none_or(|name| name == self.protocol_type())
            && sync.protocol_name.as_ref().is_none_or(|name| *name == self.protocol_name);
        if agrees { Ok(()) } else { Err(GroupError::InconsistentGroupProtocol) }
    }

    /// Handles a SyncGroup that has just passed `validate_sync`. The response comes once the leader
    /// has sent the assignments.
    pub(super) fn sync(
        &mut self,
        request: RequestId,
        sync: &SyncRequest,
        now_ms: u64,
    ) -> Result<(), GroupError> {
        let id = &sync.member.member_id;
        if let Some(older) = self.find(id, None)?.pending_sync.replace(request) {
            self.responses.push((older, Response::Failed(GroupError::RebalanceInProgress)));
        }
        if self.state != State::Stable && *id == self.leader {
            for (id, assignment) in &sync.assignments {
                if let Some(member) = self.members.get_mut(id) {
                    member.assignment = assignment.clone();
                }
            }
            self.state = State::Stable;
            self.changed.extend(self.members.keys().cloned());
        }
        if self.state == State::Stable {
            let protocol_type = self.protocol_type().to_owned();
            let protocol_name = self.protocol_name.clone();
            self.respond_to_syncs(now_ms, |member| Response::Synced {
                protocol_type: protocol_type.clone(),
                protocol_name: protocol_name.clone(),
                assignment: member.assignment.clone(),
            });
        }
        Ok(())
    }

    pub(super) fn heartbeat(
        &mut self,
        who: &MemberIdentity,
        source: IdSource,
        now_ms: u64,
    ) -> Result<(), GroupError> {
        if self.may_return(&who.member_id, who.instance_id.as_deref(), source) {
            return Err(GroupError::RebalanceInProgress);
        }
        self.renew_session(who, now_ms)?;
        match self.state {
            State::PreparingRebalance(_) => Err(GroupError::RebalanceInProgress),
            State::Stable | State::CompletingRebalance(_) => Ok(()),
        }
    }

    /// Checks that the client may commit offsets. A non-member may commit only for an empty group.
    pub(super) fn validate_commit(
        &mut self,
        who: &MemberIdentity,
        source: IdSource,
        now_ms: u64,
    ) -> Result<(), GroupError> {
        if (who.generation < 0 && self.members.is_empty())
            || self.may_return(&who.member_id, who.instance_id.as_deref(), source)
        {
            return Ok(());
        }
        self.renew_session(who, now_ms)?;
        match self.state {
            State::CompletingRebalance(_) => Err(GroupError::RebalanceInProgress),
            State::Stable | State::PreparingRebalance(_) => Ok(()),
        }
    }

    pub(super) fn leave(&mut self, who: &MemberIdentity, now_ms: u64) -> Result<(), GroupError> {
        let instance_id = who.instance_id.as_deref();
        // An admin names a static member by its instance id alone.
        let holder = self.static_member(instance_id).filter(|_| who.member_id.is_empty());
        let id = holder.unwrap_or(&who.member_id).clone();
        if self.pending_ids.remove(&id).is_none() {
            self.find(&id, instance_id)?;
            self.remove(&id, GroupError::UnknownMemberId);
            self.rebalance(now_ms);
        }
        Ok(())
    }

    pub(super) fn postpone_deadlines(&mut self, span_ms: u64) {
        let state_ends = match &mut self.state {
            State::Stable => None,
            State::PreparingRebalance(at_ms) | State::CompletingRebalance(at_ms) => Some(at_ms),
        };
        let seen = self.members.values_mut().map(|member| &mut member.seen_at_ms);
        let ids =
            self.pending_ids.values_mut().flat_map(|valid| [&mut valid.start, &mut valid.end]);
        let all = seen.chain(ids).chain(&mut self.delayed_until_ms);
        all.chain(state_ends).for_each(|at_ms| *at_ms += span_ms);
    }

    /// Removes the members whose session has timed out, or that have missed a rebalance deadline.
    /// Every session timeout is capped at `max_session_ms`.
    pub(super) fn expire(&mut self, max_session_ms: u64, now_ms: u64) {
        self.pending_ids.retain(|_, valid| now_ms < valid.end.min(valid.start + max_session_ms));
        let count = self.members.len();
        let is_sync_late =
            matches!(self.state, State::CompletingRebalance(at_ms) if at_ms <= now_ms);
        let expired = self.members.extract_if(.., |_, one| {
            let ends_at_ms = one.seen_at_ms + one.profile.session_timeout_ms.min(max_session_ms);
            let is_waiting = one.pending_join.is_some() || one.pending_sync.is_some();
            !is_waiting && (ends_at_ms <= now_ms || is_sync_late)
        });
        self.changed.extend(expired.map(|(id, _)| id));
        if self.members.len() < count || self.delayed_until_ms.is_some() {
            self.rebalance(now_ms);
        }
        if matches!(self.state, State::PreparingRebalance(at_ms) if at_ms <= now_ms) {
            self.begin_generation(now_ms);
        }
        self.static_members.retain(|instance_id, id| {
            self.members.get(id).and_then(|one| one.profile.instance_id.as_ref())
                == Some(instance_id)
        });
    }
}
