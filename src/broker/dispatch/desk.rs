//! A client has one queue for all the partitions of a topic, which may be on any cores. Its consumers share a desk,
//! so that each can tell whether a message is alone in that queue, and whether the queue is moving.
//!
//! No core can wake another's consumer, so one that must wait looks again soon.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use crate::model::Offset;
use crate::model::lock;

const RETRY_MS: u64 = 10;
/// A client that leaves once it has done its work has gone by then, so a trial does not begin sooner after an ack.
const QUIET_MS: u64 = 100;

/// A topic's, by subscription and by the name that a client's consumers have in common.
#[derive(Debug, Default)]
pub struct Desks(Mutex<HashMap<(String, String), Weak<Desk>>>);

#[derive(Debug, Default)]
struct Desk {
    held: AtomicU64,
    /// The most that it has held since it last held nothing.
    peak: AtomicU64,
    acks: AtomicU64,
    acked_ms: AtomicU64,
    /// Seats that have a trial or wait for one. The others deliver nothing meanwhile.
    claims: AtomicU32,
    has_trial: AtomicBool,
}

impl Desks {
    pub fn seat(&self, subscription: &str, consumer: String) -> Seat {
        let mut desks = lock(&self.0);
        if desks.len() == desks.capacity() {
            desks.retain(|_, desk| desk.strong_count() > 0);
        }
        let known = desks.entry((subscription.into(), consumer)).or_default();
        let desk = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&desk);
        Seat {
            desk,
            held: 0,
            claim: Claim::None,
            acks_at_trial: None,
            turn: (0, None),
            is_clear: true,
            retry_ms: None,
        }
    }
}

/// What a partition has for its consumer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wish {
    Nothing,
    Deliver,
    /// A message's last chance, which it must have alone.
    BeginTrial,
    KeepTrial,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    None,
    Since(u64),
    Granted,
}

/// One partition's place at a desk.
pub struct Seat {
    desk: Arc<Desk>,
    held: u64,
    claim: Claim,
    acks_at_trial: Option<u64>,
    /// The desk's count of acks when this partition last had its turn, and the offset that was acked then.
    turn: (u64, Option<Offset>),
    /// Whether it may deliver.
    pub is_clear: bool,
    pub retry_ms: Option<u64>,
}

impl Seat {
    pub fn report(&mut self, held: u64) {
        let (desk, before) = (&self.desk, std::mem::replace(&mut self.held, held));
        if before != held {
            let change = held.wrapping_sub(before);
            match desk.held.fetch_add(change, SeqCst).wrapping_add(change) {
                0 => desk.peak.store(0, SeqCst),
                all => _ = desk.peak.fetch_max(all, SeqCst),
            }
        }
        if before == 0 {
            self.turn = (desk.acks.load(SeqCst), None);
        }
    }

    /// Decides whether it may deliver now. Returns since when a trial has waited for a queue that does not move.
    pub fn confer(&mut self, wish: Wish, now_ms: u64) -> Option<u64> {
        if wish != Wish::BeginTrial {
            self.withdraw(wish == Wish::KeepTrial);
            self.is_clear = self.desk.claims.load(SeqCst) == 0;
            self.retry_ms = (wish == Wish::Deliver && !self.is_clear).then_some(now_ms + RETRY_MS);
            return None;
        }
        self.withdraw(self.claim != Claim::Granted);
        let (desk, acked_ms) = (&self.desk, self.desk.acked_ms.load(SeqCst));
        let since_ms = if let Claim::Since(since_ms) = self.claim {
            since_ms
        } else {
            desk.claims.fetch_add(1, SeqCst);
            now_ms
        };
        let acks = desk.acks.load(SeqCst);
        self.is_clear = desk.held.load(SeqCst) == 0
            && (acks == 0 || acked_ms + QUIET_MS <= now_ms)
            && !desk.has_trial.swap(true, SeqCst);
        self.claim = if self.is_clear { Claim::Granted } else { Claim::Since(since_ms) };
        (self.acks_at_trial, self.retry_ms) =
            (self.is_clear.then_some(acks), (!self.is_clear).then_some(now_ms + RETRY_MS));
        (!self.is_clear).then_some(since_ms.max(acked_ms))
    }

    /// Gives up its claim, unless it `keeps` that.
    fn withdraw(&mut self, keeps: bool) {
        if !keeps && self.claim != Claim::None {
            self.desk.has_trial.fetch_and(self.claim != Claim::Granted, SeqCst);
            self.desk.claims.fetch_sub(1, SeqCst);
            self.claim = Claim::None;
        }
    }

    /// It has no message on trial, so it has no use for the desk to itself.
    pub fn end_trial(&mut self) {
        self.acks_at_trial = None;
        self.withdraw(self.claim != Claim::Granted);
    }

    /// Whether its trial began with the queue empty, and nothing has been acked since.
    pub fn is_alone(&self) -> bool {
        self.acks_at_trial == Some(self.desk.acks.load(SeqCst))
    }

    pub fn note_acks(&mut self, first: Offset, count: u64, now_ms: u64) {
        self.turn = (self.desk.acks.fetch_add(count, SeqCst) + count, Some(first));
        self.desk.acked_ms.fetch_max(now_ms, SeqCst);
    }

    /// When the queue last moved, if the message may still be waiting in it: no later one of its partition has been
    /// acked, and its partition's turn would not have had to come by now.
    pub fn waits_behind(&self, offset: Offset) -> Option<u64> {
        let (desk, (acks, acked)) = (&self.desk, self.turn);
        let since = desk.acks.load(SeqCst) - acks;
        (acked < Some(offset) && (1..=2 * desk.peak.load(SeqCst)).contains(&since))
            .then(|| desk.acked_ms.load(SeqCst))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.report(0);
        self.withdraw(false);
    }
}
