//! Holds back the answers in which a replicated shard's leader has met damage. The leader is about to hand over,
//! and its clients then read a sound replica instead of getting an error.

use crate::log::Answer;

/// If no other replica has taken over by then, the clients are told.
const HANDOVER_PATIENCE_MS: u64 = 5000;

#[derive(Default)]
pub struct DamagedAnswers {
    /// Set by the first damage.
    held_until_ms: Option<u64>,
    held: Vec<Answer>,
}

impl DamagedAnswers {
    pub fn hold(&mut self, answer: Answer, now_ms: u64) {
        self.held_until_ms.get_or_insert(now_ms + HANDOVER_PATIENCE_MS);
        self.held.push(answer);
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.held_until_ms.filter(|_| !self.held.is_empty())
    }

    pub fn pop_due(&mut self, now_ms: u64) -> Option<Answer> {
        self.held.pop_if(|_| self.held_until_ms <= Some(now_ms))
    }
}
