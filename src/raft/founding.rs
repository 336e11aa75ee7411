//! The first state of a replica's files, which is written while no replica runs on them.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::entry::Marks;
use super::history::Summary;
use super::storage::SavedVote;
use super::{LeaderId, LogId, Membership, Options, StoredMembership, Vote};
use crate::log::{Log, LogError, VoteFile};
use crate::runtime::Disk;
use crate::types::ReplicaId;
use crate::types::wire::{Wire, to_bytes};

/// The term in which a new group starts.
pub const FIRST_TERM: u64 = 1;

/// How a group of one starts.
#[derive(Clone, Copy)]
pub struct Origin {
    pub id: ReplicaId,
    pub term: u64,
    /// Keeps the replica from acting on a catalog or a plan that is older than the group.
    pub marks: Marks,
}

/// The history with which a group starts: one entry, which names the first voters. The entry is
/// purged, so that any later replica starts from a snapshot, and gets what the log held before.
fn first_history(term: u64, voters: &[ReplicaId], marks: Marks) -> (Vec<u8>, Vote) {
    let leader_id = LeaderId { term, node_id: ReplicaId::default() };
    let first = Some(LogId::new(leader_id, 0));
    let membership =
        Membership::new_with_defaults(vec![BTreeSet::from_iter(voters.iter().copied())], []);
    let membership = StoredMembership::new(first, membership);
    let summary = Summary { purged: first, last: first, membership, marks, ..Summary::default() };
    (to_bytes(&summary), Vote { leader_id, committed: false })
}

/// Makes a new replica in an empty directory. If `founders` includes it, the group is new too, and
/// every founder makes the same first state. Any other replica waits for a snapshot.
pub async fn create(
    disk: Rc<dyn Disk>,
    options: &Options,
    founders: &[ReplicaId],
) -> Result<(), LogError> {
    let (summary, vote) = founders
        .contains(&options.id)
        .then(|| first_history(FIRST_TERM, founders, Marks::default()))
        .unzip();
    Log::create_replica(&*disk, options.log, summary.is_some().into(), summary.unwrap_or_default())
        .await?;
    VoteFile::create(disk, &to_bytes(&SavedVote { replica: options.id, vote })).await
}

/// Makes a log that [`Log::open`] has just opened the only replica of a new group. `state` must
/// reflect every record.
pub async fn found(log: Log, state: Vec<u8>, origin: Origin) -> Result<(), LogError> {
    let Origin { id, term, marks } = origin;
    let ((summary, vote), disk) = (first_history(term, &[id], marks), log.disk().clone());
    log.become_replica(state, 1, summary).await?;
    VoteFile::create(disk, &to_bytes(&SavedVote { replica: id, vote: Some(vote) })).await
}

/// The last term in which the replica in a directory has voted, or zero if that is not known.
pub async fn last_term(disk: Rc<dyn Disk>) -> u64 {
    let saved =
        VoteFile::open(disk).await.ok().and_then(|(_, contents)| SavedVote::take(&contents));
    saved.and_then(|saved| saved.vote).map_or(0, |vote| vote.leader_id.term)
}
