//! When a replica may ask for votes, beyond openraft's own timer. That timer is short, for the sake of a
//! quick failover. On slow disks an election takes longer, and each would be cut short by the next.

use super::{LeaderId, Vote};

/// When a whole group starts, the preferred leader gets this long to win the first election, which saves a
/// handover.
const HEAD_START_MS: u64 = 700;
/// The pause after a second election in a row. It doubles with each further one.
const FIRST_PAUSE_MS: u64 = 200;
const MAX_PAUSE_MS: u64 = 3200;
/// How long a leader gives its successor to win.
const HANDOVER_MS: u64 = 1000;

pub struct Campaigns {
    is_stopped: bool,
    has_seen_leader: bool,
    /// The last candidate that this replica has voted for or heard of, and whether it is known to have won.
    candidate: Option<(LeaderId, bool)>,
    next_pause_ms: u64,
    paused_until_ms: u64,
    now_ms: u64,
    random: fastrand::Rng,
}

impl Campaigns {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self {
            is_stopped: false,
            has_seen_leader: false,
            candidate: None,
            next_pause_ms: 0,
            paused_until_ms: 0,
            now_ms: 0,
            random,
        }
    }

    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    pub fn note_handover(&mut self) {
        self.paused_until_ms = self.now_ms + HANDOVER_MS;
    }

    pub fn observe(&mut self, vote: Option<Vote>, has_leader: bool, now_ms: u64) {
        (self.has_seen_leader, self.now_ms) = (self.has_seen_leader || has_leader, now_ms);
        let Some(new) = vote.map(|vote| (vote.leader_id, vote.committed && has_leader)) else {
            return;
        };
        match self.candidate.replace(new) {
            Some(known) if known == new => {}
            _ if new.1 => (self.paused_until_ms, self.next_pause_ms) = (0, 0),
            Some((known, _)) if known != new.0 => {
                let pause_ms = self.random.u64(self.next_pause_ms..=2 * self.next_pause_ms);
                self.paused_until_ms = self.paused_until_ms.max(now_ms + pause_ms);
                self.next_pause_ms = (2 * self.next_pause_ms).clamp(FIRST_PAUSE_MS, MAX_PAUSE_MS);
            }
            _ => {}
        }
    }

    /// `from_ms` is when the replica may first vote.
    pub fn is_allowed(&self, from_ms: u64, is_preferred: bool, now_ms: u64) -> bool {
        let delay_ms = if is_preferred || self.has_seen_leader { 0 } else { HEAD_START_MS };
        !self.is_stopped && self.paused_until_ms.max(from_ms + delay_ms) <= now_ms
    }
}
