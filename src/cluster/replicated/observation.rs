//! What the brokers' statuses add up to: who leads each group, and how its replicas are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::messages::BrokerStatus;
use crate::catalog::members::{GroupState, Member, ReplicaState, ReplicaView};
use crate::catalog::topology::{Assignment, Topology};
use crate::raft::{FollowerReport, FollowerState, LeaderReport};
use crate::server::replicas::ReplicaStatus;
use crate::types::{ReplicaId, ShardId};

/// The statuses of this broker and of those that it hears, by number.
#[derive(Clone, Default)]
pub struct Observation(pub BTreeMap<u32, Arc<BrokerStatus>>);

impl Observation {
    pub fn replicas(&self, group: ShardId) -> impl Iterator<Item = &ReplicaStatus> {
        self.0.values().filter_map(move |status| status.replicas.get(&group))
    }

    pub fn replica(&self, group: ShardId, id: ReplicaId) -> Option<&ReplicaStatus> {
        self.0.get(&id.broker())?.replicas.get(&group).filter(|one| one.report.id == id)
    }

    /// The latest term that is known to have had a leader, and that leader.
    fn latest_leader(&self, group: ShardId) -> Option<(u64, ReplicaId)> {
        self.replicas(group).filter_map(|one| Some((one.report.term, one.report.leader?))).max()
    }

    /// The replica that serves the group, and its report. It has not been deposed as far as anyone knows.
    pub fn leader(&self, group: ShardId) -> Option<(ReplicaId, &LeaderReport)> {
        let (term, id) = self.latest_leader(group)?;
        let status =
            self.replica(group, id).filter(|one| one.is_serving && one.report.term == term)?;
        Some((id, status.report.leading.as_ref()?))
    }

    /// Whether a leader has made the replica a member. Any earlier one on its broker has then been removed.
    pub fn is_expected(&self, group: ShardId, id: ReplicaId) -> bool {
        let mut reports = self.replicas(group).filter_map(|one| one.report.leading.as_ref());
        reports.any(|report| report.followers.iter().any(|one| one.id == id))
    }

    /// The replica on a broker that the group's leader has as a member.
    pub fn expected_on(&self, group: ShardId, broker: u32) -> Option<ReplicaId> {
        self.leader(group)?.1.followers.iter().map(|one| one.id).find(|id| id.broker() == broker)
    }

    pub fn declared_lost(&self) -> BTreeSet<u32> {
        self.0.values().flat_map(|status| &status.declared_lost).copied().collect()
    }

    pub fn is_lost(&self, id: ReplicaId) -> bool {
        self.0.get(&id.broker()).is_some_and(|status| status.lost.contains(&id))
    }

    /// Whether the replica runs, but has met damage.
    pub fn is_damaged(&self, group: ShardId, id: ReplicaId) -> bool {
        self.replica(group, id).is_some_and(|one| one.report.damage.is_some())
    }

    /// What the group's leader says of a member, which may be itself.
    pub fn progress(&self, group: ShardId, id: ReplicaId) -> Option<FollowerReport> {
        let (leader, report) = self.leader(group)?;
        if leader != id {
            return report.followers.iter().find(|one| one.id == id).copied();
        }
        let state = match report.is_stalled {
            _ if self.replica(group, id)?.report.is_full => FollowerState::Full,
            true => FollowerState::Lagging,
            false => FollowerState::InSync,
        };
        Some(FollowerReport { id, is_voter: true, state, lag_entries: 0 })
    }

    pub fn is_voter_in_sync(&self, group: ShardId, id: ReplicaId) -> bool {
        self.0.contains_key(&id.broker())
            && self
                .progress(group, id)
                .is_some_and(|one| one.is_voter && one.state == FollowerState::InSync)
    }

    /// The brokers that are up, including those that only another broker hears.
    pub fn members(&self, topology: &Topology) -> BTreeMap<u32, Arc<Member>> {
        let relayed = self.0.values().flat_map(|status| &status.heard);
        let all = relayed.chain(self.0.values().map(|status| &status.member));
        all.filter(|one| !topology.has_removed(one.number))
            .map(|one| (one.number, one.clone()))
            .collect()
    }

    fn view(&self, group: ShardId, assignment: &Assignment, id: ReplicaId) -> ReplicaView {
        let progress = self.progress(group, id);
        let is_joining =
            assignment.voters.contains(&id) && !progress.is_some_and(|one| one.is_voter);
        let state = match progress.map(|one| one.state) {
            _ if !self.0.contains_key(&id.broker()) => ReplicaState::Down,
            _ if assignment.leaving.contains(&id) => ReplicaState::Leaving,
            _ if self.is_lost(id) || self.is_damaged(group, id) => ReplicaState::Damaged,
            _ if self.leader(group).is_none() => ReplicaState::Lagging,
            Some(FollowerState::Full) => ReplicaState::Full,
            _ if is_joining => ReplicaState::Rebuilding,
            None | Some(FollowerState::Rebuilding) => ReplicaState::Rebuilding,
            Some(FollowerState::InSync) => ReplicaState::InSync,
            Some(FollowerState::Lagging) => ReplicaState::Lagging,
            Some(FollowerState::Down) => ReplicaState::Down,
        };
        let lag_entries = progress.map_or(0, |one| one.lag_entries);
        ReplicaView {
            broker: id.broker(),
            state,
            is_in_sync: self.is_voter_in_sync(group, id),
            lag_entries,
        }
    }

    fn group(
        &self,
        group: ShardId,
        assignment: &Assignment,
        wanted: usize,
        members: &BTreeMap<u32, Arc<Member>>,
    ) -> GroupState {
        let (latest, leader) = (self.latest_leader(group), self.leader(group));
        let out_of_reach = latest
            .map(|(_, id)| id.broker())
            .filter(|number| !self.0.contains_key(number) && members.contains_key(number));
        let leaving = assignment
            .leaving
            .iter()
            .copied()
            .filter(|id| assignment.planned_on(id.broker()).is_none());
        let replicas = Vec::from_iter(
            assignment.planned().chain(leaving).map(|id| self.view(group, assignment, id)),
        );
        let is_led_as_planned = leader.is_some_and(|(id, report)| {
            report.settled_version == assignment.version
                && (group == ShardId::CATALOG || assignment.voters.first() == Some(&id))
        });
        let term = latest.map_or(0, |(term, _)| term);
        GroupState {
            leader: leader.map(|(id, _)| id.broker()).or(out_of_reach),
            term,
            epoch: term + assignment.epoch_offset,
            is_under_replicated: replicas.iter().filter(|one| one.is_in_sync).count() < wanted,
            is_settled: is_led_as_planned
                && assignment.leaving.is_empty()
                && replicas.iter().all(|one| one.state == ReplicaState::InSync),
            replicas,
        }
    }

    pub fn groups(&self, topology: &Topology) -> BTreeMap<ShardId, GroupState> {
        let members = self.members(topology);
        let state = |(group, assignment): (&ShardId, &Assignment)| {
            let wanted = if *group == ShardId::CATALOG {
                assignment.voters.len()
            } else {
                topology.replicas as usize
            };
            (*group, self.group(*group, assignment, wanted, &members))
        };
        topology.groups.iter().map(state).collect()
    }
}
