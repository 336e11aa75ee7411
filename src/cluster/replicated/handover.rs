//! Decides when a leader should step aside, and for whom.

use super::observation::Observation;
use crate::catalog::topology::{MemberState, Topology};
use crate::types::{ReplicaId, ShardId};

/// The replica that broker `me` should hand the group to, if it leads the group and should not.
/// `is_steady` says whether a broker has been up for long enough to be given work without need.
pub fn successor(
    me: u32,
    group: ShardId,
    topology: &Topology,
    seen: &Observation,
    is_steady: impl Fn(u32) -> bool,
) -> Option<ReplicaId> {
    let own = seen.leader(group).map(|(id, _)| id).filter(|id| id.broker() == me)?;
    let (voters, is_stopping) =
        (&topology.groups.get(&group)?.voters, seen.0.get(&me)?.is_stopping);
    let is_active = |id: ReplicaId| {
        topology.members.get(&id.broker()).is_some_and(|one| one.state == MemberState::Active)
    };
    let can_lead = |id: &ReplicaId| {
        *id != own
            && seen.is_voter_in_sync(group, *id)
            && seen
                .replica(group, *id)
                .is_some_and(|one| one.is_warm && one.report.damage.is_none())
            && !seen.0[&id.broker()].is_stopping
    };
    let is_unfit =
        !voters.contains(&own) || seen.is_damaged(group, own) || !seen.is_voter_in_sync(group, own);
    if is_stopping || is_unfit || !is_active(own) {
        // A draining voter is better than an unfit leader, which cannot be replaced while it leads.
        let will_do = |id: &ReplicaId| is_stopping || is_unfit && voters.contains(id);
        let any = || topology.groups[&group].all().filter(can_lead).find(will_do);
        return voters.iter().copied().filter(can_lead).find(|id| is_active(*id)).or_else(any);
    }
    let preferred = voters.first().copied().filter(|_| group != ShardId::CATALOG);
    preferred.filter(|id| {
        can_lead(id)
            && is_active(*id)
            && seen.0[&id.broker()].member.is_ready
            && is_steady(id.broker())
    })
}
