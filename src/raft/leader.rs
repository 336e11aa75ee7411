//! What a replica does while it leads: proposing the log's records, and carrying out the plan.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use openraft::raft::responder::Responder;
use openraft::{LogIdOptionExt, RaftMetrics};

use super::entry::{Batch, Marks, batch_of};
use super::followers::{FollowerReport, Followers};
use super::reconfiguration::{self, Plan};
use super::storage::Storage;
use super::{Entry, LEASE_MS, Raft, StoredMembership, Types, Vote, executor};
use crate::log::Log;
use crate::types::ReplicaId;

/// The part of the lease that a leader relies on. The rest allows for clocks that run at different
/// speeds.
const TRUSTED_LEASE_MS: u64 = LEASE_MS * 4 / 5;
/// How many segments the Raft log keeps for a follower that is down or full, and for one that is
/// catching up. A follower that is further behind gets a snapshot.
const SEGMENTS_FOR_ABSENT: usize = 8;
pub const SEGMENTS_FOR_LAGGING: usize = 64;
const STALLED_MS: u64 = 2000;

/// What the owner of a leading replica may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leadership {
    pub term: u64,
    /// Whether every entry is committed, so that a state machine may take over from a replay.
    pub is_settled: bool,
    /// No other replica can become the leader before this time. From then on, an answer that needs
    /// no write may be stale.
    pub lease_until_ms: u64,
    /// Whether there is no majority without a replica whose disk is full.
    pub lacks_space: bool,
}

/// A group, as its leader sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaderReport {
    /// The members are exactly the leader and `followers`, and no later leader will go back to a
    /// plan below this version. Zero while a change is under way.
    pub settled_version: u64,
    /// Whether the leader's own disk has finished no write for a long time, which holds every receipt up.
    pub is_stalled: bool,
    pub followers: Vec<FollowerReport>,
}

/// Tells the leader that openraft is done with a proposal. If that comes before the proposal has
/// been appended, it was refused.
pub struct ProposalEnd {
    number: u64,
    last_ended: Rc<Cell<u64>>,
}

impl<T> Responder<Types, T> for ProposalEnd {
    fn on_complete(self, _: T) {
        self.last_ended.set(self.last_ended.get().max(self.number));
    }
}

pub struct Leader {
    pub vote: Vote,
    membership: Arc<StoredMembership>,
    lease_until_ms: u64,
    lacks_space: bool,
    /// Once set, the leader never serves again, since its successor need not wait for the lease.
    pub has_handed_over: bool,
    proposals: u64,
    last_ended: Rc<Cell<u64>>,
    /// Whether the last proposal has yet to be appended. There is only one such at a time, so a
    /// refused proposal cannot be overtaken and leave a gap in the records.
    is_proposing: bool,
    /// Whether an entry is wanted for its marks, even if there are no records.
    wants_entry: bool,
    retained_from: u64,
    is_changing: Rc<Cell<bool>>,
    /// While entries wait for the leader's disk, the first of them and since when it has been the first.
    unwritten: Option<(u64, u64)>,
}

impl Leader {
    pub fn new(vote: Vote) -> Self {
        Self {
            vote,
            membership: Arc::default(),
            lease_until_ms: 0,
            lacks_space: false,
            has_handed_over: false,
            proposals: 0,
            last_ended: Rc::default(),
            is_proposing: false,
            wants_entry: false,
            retained_from: 0,
            is_changing: Rc::default(),
            unwritten: None,
        }
    }

    fn me(&self) -> ReplicaId {
        self.vote.leader_id.node_id
    }

    pub fn observe(
        &mut self,
        metrics: &RaftMetrics<Types>,
        followers: &mut Followers,
        now_ms: u64,
    ) {
        if !Arc::ptr_eq(&self.membership, &metrics.membership_config) {
            self.membership = metrics.membership_config.clone();
        }
        let voters = self.membership.membership().get_joint_config();
        let is_alone = voters.iter().flatten().all(|id| *id == self.me());
        let acked_ms = metrics.last_quorum_acked.map(|at| at.into_inner().steady_ms());
        self.lease_until_ms = match acked_ms {
            _ if is_alone => now_ms + TRUSTED_LEASE_MS,
            Some(acked_ms) => acked_ms + TRUSTED_LEASE_MS,
            None => 0,
        };
        self.lacks_space = followers.choose_needed(self.membership.membership(), now_ms);
    }

    /// Whether an entry of this leader is committed, and with it all those of earlier leaders.
    fn is_established(&self, storage: &Storage) -> bool {
        storage.committed.last_log_id.is_some_and(|id| id.leader_id == self.vote.leader_id)
    }

    pub fn leadership(&self, storage: &Storage, log: &Log) -> Option<Leadership> {
        let is_committed = log.raft_positions().committed == storage.history.last.next_index();
        (!self.has_handed_over && self.is_established(storage)).then_some(Leadership {
            term: self.vote.leader_id.term,
            is_settled: is_committed && !self.is_proposing,
            lease_until_ms: self.lease_until_ms,
            lacks_space: self.lacks_space,
        })
    }

    /// Call for each entry that is about to be appended to the log.
    pub fn note_append(&mut self, entry: &Entry, log: &mut Log) {
        if let Some(batch) =
            batch_of(entry).filter(|_| entry.log_id.leader_id == self.vote.leader_id)
        {
            (self.is_proposing, self.wants_entry) = (false, false);
            if batch.records.count() > 0 {
                log.end_proposal();
            }
        }
    }

    /// Lets a proposal be made again after openraft has refused it, as it does while a majority
    /// has not answered lately.
    pub fn retry_if_refused(&mut self) {
        self.is_proposing &= self.last_ended.get() < self.proposals;
    }

    pub fn may_propose(&self) -> bool {
        !self.is_proposing && !self.has_handed_over
    }

    /// Proposes the next records, if any are due. Returns whether it has.
    pub fn propose(&mut self, raft: &Raft, log: &mut Log, marks: Marks, now_ms: u64) -> bool {
        if !self.may_propose() {
            return false;
        }
        let Some(records) =
            log.proposal(now_ms).or_else(|| self.wants_entry.then(Default::default))
        else {
            return false;
        };
        self.proposals += 1;
        let batch = Batch {
            first_record: log.next_entry_record(),
            marks,
            retained_from: self.retained_from,
            records,
        };
        let end = ProposalEnd { number: self.proposals, last_ended: self.last_ended.clone() };
        let write = raft.write(batch).with_leader(self.vote.leader_id).responder(end);
        self.is_proposing = matches!(write.into_future().now_or_never(), Some(Ok(())));
        self.is_proposing
    }

    /// Does the periodic work, and returns the index from which the log should be kept.
    pub fn tick(
        &mut self,
        raft: &Raft,
        storage: &Storage,
        followers: &mut Followers,
        log: &Log,
        plan: &Plan,
    ) -> u64 {
        let (membership, now_ms) = (self.membership.membership(), executor::now_ms());
        let (positions, starts) = (log.raft_positions(), log.segment_starts());
        followers.note_heartbeat(self.vote, membership, positions.appended);
        _ = raft.trigger().tick().now_or_never();
        let known = self.unwritten.filter(|(index, _)| *index == positions.durable);
        self.unwritten = (positions.durable < positions.appended)
            .then(|| known.unwrap_or((positions.durable, now_ms)));

        let floor =
            |segments| starts.len().checked_sub(segments).map_or(0, |first| starts[first].index);
        let needs = followers.needs(now_ms).map(|(index, is_taking)| {
            index.max(floor(if is_taking { SEGMENTS_FOR_LAGGING } else { SEGMENTS_FOR_ABSENT }))
        });
        self.retained_from = needs.min().unwrap_or(u64::MAX).min(positions.committed);
        if !self.is_established(storage) || self.has_handed_over {
            return self.retained_from;
        }
        // Without a new entry, the followers of an idle group would keep their old segments for good.
        let segment_of = |index| starts.partition_point(|start| start.index <= index);
        self.wants_entry |= segment_of(storage.retained_from) < segment_of(self.retained_from);

        if plan.version > storage.committed_marks.plan_version {
            self.wants_entry |= positions.committed == positions.appended;
        } else if self.may_follow(storage, plan) && !self.is_changing.get() {
            let mut in_sync = followers.in_sync(now_ms);
            in_sync.insert(self.me());
            if let Some(step) = reconfiguration::next_step(self.me(), membership, plan, &in_sync) {
                let (raft, is_changing) = (raft.clone(), self.is_changing.clone());
                is_changing.set(true);
                executor::spawn(async move {
                    // After a failure, a later tick or a later leader works out the step again.
                    _ = raft.change_membership(step, true).await;
                    is_changing.set(false);
                });
            }
        }
        self.retained_from
    }

    /// Whether the plan is the latest that any leader has acted on, and later leaders know of it.
    fn may_follow(&self, storage: &Storage, plan: &Plan) -> bool {
        let (committed, appended) = (storage.committed_marks, storage.history.marks);
        plan.version > 0
            && plan.version == committed.plan_version
            && plan.version >= appended.plan_version
    }

    pub fn report(
        &self,
        storage: &Storage,
        followers: &Followers,
        plan: &Plan,
        now_ms: u64,
    ) -> LeaderReport {
        let followers = followers.reports(self.membership.membership(), now_ms);
        let others = self.membership.nodes().map(|(id, ())| *id).filter(|id| *id != self.me());
        let is_settled = self.is_established(storage)
            && self.may_follow(storage, plan)
            && !self.is_changing.get()
            && *self.membership == storage.committed.last_membership
            && others.eq(followers.iter().map(|one| one.id));
        LeaderReport {
            settled_version: if is_settled { plan.version } else { 0 },
            is_stalled: self.unwritten.is_some_and(|(_, since_ms)| since_ms + STALLED_MS < now_ms),
            followers,
        }
    }
}
