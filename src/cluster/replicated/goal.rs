//! Decides what is to become of a broker's directory for one group. A replica's files are removed only
//! once its group is known to have let it go.

use super::observation::Observation;
use super::recovery::heir::CatalogInheritance;
use crate::catalog::topology::{Assignment, Topology};
use crate::types::{ReplicaId, ShardId};

pub enum Goal {
    /// Run the replica that has been started, if any.
    Keep,
    Create(ReplicaId),
    /// Make this broker's replica of the catalog the only member of a new group.
    Inherit(CatalogInheritance),
    Remove,
}

impl Goal {
    /// `started` is the last replica that the directory has run.
    pub fn of(
        group: ShardId,
        planned: Option<ReplicaId>,
        started: Option<ReplicaId>,
        topology: &Topology,
        seen: &Observation,
    ) -> Self {
        let unknown = Assignment::default();
        let assignment @ Assignment { voters, founders, .. } =
            topology.groups.get(&group).unwrap_or(&unknown);
        match (planned.filter(|id| Some(*id) > started), started) {
            (Some(new), _) if founders.contains(&new) || seen.is_expected(group, new) => {
                Self::Create(new)
            }
            (Some(_), _) => Self::Keep,
            // This broker's catalog may be older than the replica.
            (None, Some(id))
                if id.serial() > topology.last_replica || assignment.all().any(|one| one == id) =>
            {
                Self::Keep
            }
            (None, Some(_)) => Self::Remove,
            // These would be the files of a broker whose member file was lost.
            (None, None)
                if !voters.is_empty()
                    && voters.iter().all(|id| seen.is_voter_in_sync(group, *id)) =>
            {
                Self::Remove
            }
            (None, None) => Self::Keep,
        }
    }
}
