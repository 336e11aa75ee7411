//! What a leader has heard from the other replicas: who keeps up, who has space, and how much of
//! the log they still need.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{HEARTBEAT_MS, Membership, Vote};
use crate::types::ReplicaId;

/// A follower is in sync if it has answered this recently, and has what the leader had this long ago.
const IN_SYNC_MS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowerState {
    InSync,
    Lagging,
    /// It is being sent a snapshot.
    Rebuilding,
    Full,
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerReport {
    pub id: ReplicaId,
    pub is_voter: bool,
    pub state: FollowerState,
    /// Zero for a follower that is in sync.
    pub lag_entries: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// The follower has acknowledged the entries below this index.
    pub matched_below: u64,
    pub heard_ms: Option<u64>,
    pub is_full: bool,
    pub is_rebuilding: bool,
    /// During the last round of a snapshot, the index from which the follower will need the log.
    pub resumes_from: Option<u64>,
    /// See `is_needed` in [`Body::Append`](super::messages::Body::Append).
    pub is_needed: bool,
}

impl Progress {
    fn is_up(&self, now_ms: u64) -> bool {
        self.heard_ms.is_some_and(|heard_ms| now_ms <= heard_ms + IN_SYNC_MS)
    }
}

/// The progress of the followers under one leader's vote.
#[derive(Default)]
pub struct Followers {
    vote: Option<Vote>,
    all: BTreeMap<ReplicaId, Progress>,
    /// The end of the leader's log at its latest heartbeats, oldest first.
    ends: VecDeque<u64>,
}

impl Followers {
    fn follow(&mut self, vote: Vote) -> bool {
        if self.vote.is_none_or(|known| known < vote) {
            *self = Self { vote: Some(vote), ..Self::default() };
        }
        self.vote == Some(vote)
    }

    /// Reads or changes what is known under `vote`. Nothing is kept for an earlier vote.
    pub fn with<T>(
        &mut self,
        vote: Vote,
        id: ReplicaId,
        work: impl FnOnce(&mut Progress) -> T,
    ) -> T {
        match self.follow(vote) {
            true => work(self.all.entry(id).or_default()),
            false => work(&mut Progress::default()),
        }
    }

    pub fn note_heartbeat(&mut self, vote: Vote, membership: &Membership, appended_below: u64) {
        self.follow(vote);
        self.all.retain(|id, _| membership.get_node(id).is_some());
        for (id, ()) in membership.nodes().filter(|(id, ())| **id != vote.leader_id.node_id) {
            self.all.entry(*id).or_default();
        }
        self.ends.push_back(appended_below);
        if self.ends.len() as u64 > IN_SYNC_MS / HEARTBEAT_MS {
            self.ends.pop_front();
        }
    }

    fn state(&self, progress: &Progress, now_ms: u64) -> FollowerState {
        match progress {
            _ if !progress.is_up(now_ms) => FollowerState::Down,
            Progress { is_rebuilding: true, .. } => FollowerState::Rebuilding,
            Progress { is_full: true, .. } => FollowerState::Full,
            _ if self.ends.front().is_some_and(|end| progress.matched_below >= *end) => {
                FollowerState::InSync
            }
            _ => FollowerState::Lagging,
        }
    }

    pub fn in_sync(&self, now_ms: u64) -> BTreeSet<ReplicaId> {
        let all =
            self.all.iter().filter(|(_, one)| self.state(one, now_ms) == FollowerState::InSync);
        all.map(|(id, _)| *id).collect()
    }

    pub fn reports(&self, membership: &Membership, now_ms: u64) -> Vec<FollowerReport> {
        let end = self.ends.back().copied().unwrap_or(0);
        let report = |(id, progress): (&ReplicaId, &Progress)| {
            let state = self.state(progress, now_ms);
            let is_behind = state != FollowerState::InSync;
            let lag_entries =
                if is_behind { end.saturating_sub(progress.matched_below) } else { 0 };
            let is_voter = membership.voter_ids().any(|voter| voter == *id);
            FollowerReport { id: *id, is_voter, state, lag_entries }
        };
        self.all.iter().map(report).collect()
    }

    /// The first entry that a follower which is up has yet to acknowledge.
    pub fn first_unsent(&self, now_ms: u64) -> u64 {
        let up =
            self.all.values().filter(|one| one.is_up(now_ms) && !one.is_rebuilding && !one.is_full);
        up.map(|one| one.matched_below).min().unwrap_or(u64::MAX)
    }

    /// For each follower that the log can bring up to date, the first entry that it needs and
    /// whether it is taking entries.
    pub fn needs(&self, now_ms: u64) -> impl Iterator<Item = (u64, bool)> {
        self.all.values().filter_map(move |one| {
            let own = (!one.is_rebuilding).then_some(one.matched_below);
            Some((one.resumes_from.or(own)?, one.is_up(now_ms) && !one.is_full))
        })
    }

    /// Decides which full followers are needed for a majority, and returns whether any is.
    pub fn choose_needed(&mut self, membership: &Membership, now_ms: u64) -> bool {
        self.all.values_mut().for_each(|one| one.is_needed = false);
        if !self.all.values().any(|one| one.is_full) {
            return false;
        }
        for voters in membership.get_joint_config() {
            let up =
                self.all.iter_mut().filter(|(id, one)| voters.contains(id) && one.is_up(now_ms));
            let mut up = Vec::from_iter(up.map(|(_, one)| one));
            up.sort_by_key(|one| (one.is_full, std::cmp::Reverse(one.matched_below)));
            // The leader is the rest of the majority.
            up.into_iter().take(voters.len() / 2).for_each(|one| one.is_needed |= one.is_full);
        }
        self.all.values().any(|one| one.is_needed)
    }
}
