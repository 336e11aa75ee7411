//! The steps by which a leader takes its group from its present members to the planned ones.

use std::collections::BTreeSet;

use openraft::ChangeMembers;

use super::Membership;
use crate::types::ReplicaId;

/// The replicas that a group should have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Rises whenever the replicas change. Zero means that there is no plan.
    pub version: u64,
    /// The preferred leader comes first.
    pub voters: Vec<ReplicaId>,
    /// These get every entry, and never vote.
    pub learners: Vec<ReplicaId>,
    /// Whether the group has no leader, so that a recovery may have to compare its replicas.
    pub wants_log_end: bool,
}

pub type Step = ChangeMembers<ReplicaId, ()>;

fn has_majority(voters: &BTreeSet<ReplicaId>, in_sync: &BTreeSet<ReplicaId>) -> bool {
    2 * voters.intersection(in_sync).count() > voters.len()
}

/// The next change, if one can be made now. `in_sync` includes the leader `me`. A voter that a step
/// removes stays as a learner until the next step. No step leaves the group without a majority that
/// is in sync, and none removes the leader, which hands over first.
pub fn next_step(
    me: ReplicaId,
    membership: &Membership,
    plan: &Plan,
    in_sync: &BTreeSet<ReplicaId>,
) -> Option<Step> {
    let [voters] = &membership.get_joint_config()[..] else {
        // An earlier leader has left a change half done.
        return membership.get_joint_config().last().cloned().map(Step::ReplaceAllVoters);
    };
    let planned = BTreeSet::from_iter(plan.voters.iter().chain(&plan.learners).copied());
    let unwanted = BTreeSet::from_iter(
        membership
            .nodes()
            .map(|(id, ())| *id)
            .filter(|id| !voters.contains(id))
            .filter(|id| !planned.contains(id)),
    );
    if !unwanted.is_empty() {
        return Some(Step::RemoveNodes(unwanted));
    }

    // A broker holds one replica of a group, so a damaged replica must go before its successor comes.
    let shares_broker = |a: &ReplicaId, b: &ReplicaId| a != b && a.broker() == b.broker();
    let mut kept = voters.clone();
    kept.retain(|id| *id == me || !planned.iter().any(|other| shares_broker(id, other)));
    if kept != *voters && has_majority(&kept, in_sync) {
        return Some(Step::ReplaceAllVoters(kept));
    }
    let is_addable =
        |id: &&ReplicaId| membership.nodes().all(|(other, ())| other.broker() != id.broker());
    let added: std::collections::BTreeMap<_, _> =
        planned.iter().filter(is_addable).map(|id| (*id, ())).collect();
    if !added.is_empty() {
        return Some(Step::AddNodes(added));
    }

    let mut wanted = BTreeSet::from_iter(plan.voters.iter().copied());
    let is_ready = wanted
        .difference(voters)
        .all(|id| in_sync.contains(id) && membership.get_node(id).is_some());
    wanted.insert(me);
    (wanted != *voters && is_ready && has_majority(&wanted, in_sync))
        .then_some(Step::ReplaceAllVoters(wanted))
}
