//! How much a subscription or a fetch may deliver now, given its rate limits, its unacked limits
//! and the length of its turn.
//!
//! Other cores draw on the same totals and cannot wake this core, so a task that must wait checks
//! again soon.

use super::dispatch::Dispatcher;
use crate::engine::Traffic;
use crate::engine::partition::Partition;
use crate::quota::{Gauge, Limit, RateLimiter};
use crate::types::Now;

/// The most that one task, or one call of `Broker::dispatch`, delivers while tenants compete for
/// the core.
pub const TURN_BYTES: u64 = 256 << 10;
const SCATTER_MS: u64 = 20;
const MAX_DOUBLINGS: u32 = 4;
const LONGEST_WAIT_MS: u64 = 1000;
/// One run uses at most a shared unacked limit divided by this number, because other cores see the
/// same remaining room.
const UNACKED_PARTS: u64 = 32;

/// The messages and bytes that a task may deliver now.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub messages: u64,
    pub size_bytes: u64,
    /// If the allowance is spent, the earliest time at which there can be more.
    pub until_ms: u64,
}

impl Allowance {
    pub fn is_spent(self) -> bool {
        self.messages == 0 || self.size_bytes == 0
    }

    /// Deducts a delivery. A whole entry may exceed the allowance, which puts the rate limits in
    /// debt.
    pub fn spend(&mut self, messages: u64, size_bytes: usize) {
        self.messages = self.messages.saturating_sub(messages);
        self.size_bytes = self.size_bytes.saturating_sub(size_bytes as u64);
    }

    /// How many messages the allowance covers, of a batch with `count` messages and `size_bytes`
    /// bytes.
    pub fn most_of(self, count: u32, size_bytes: usize) -> u64 {
        match self.size_bytes {
            enough if enough >= size_bytes as u64 => self.messages,
            some => self.messages.min((some * u64::from(count) / size_bytes as u64).max(1)),
        }
    }

    fn within(mut self, rate_limiter: &RateLimiter, now: Now) -> Self {
        let available = rate_limiter.available(now.steady_ms);
        self.until_ms = self.until_ms.max(available.err().unwrap_or(0));
        let part =
            if rate_limiter.counts_bytes() { &mut self.size_bytes } else { &mut self.messages };
        *part = available.unwrap_or(0).min(*part);
        self
    }

    /// `dispatcher` is absent for a fetch.
    pub fn of(
        partition: &Partition,
        dispatcher: Option<&Dispatcher>,
        is_contended: bool,
        now: Now,
    ) -> Self {
        let size_bytes = if is_contended { TURN_BYTES } else { u64::MAX };
        let whole = Self { messages: u64::MAX, size_bytes, until_ms: 0 };
        let mut allowance = rate_limiters(partition, dispatcher)
            .fold(whole, |so_far, rate_limiter| so_far.within(rate_limiter, now));
        if let Some(dispatcher) = dispatcher.filter(|dispatcher| dispatcher.takes_acks()) {
            let budgets = partition.gauges.budgets();
            let total = budgets.room(Gauge::Unacked).map(|(room, budget)| {
                room.min(budget.most(Limit::Unacked).unwrap_or(0) / UNACKED_PARTS + 1)
            });
            let own = budgets
                .policy(Limit::SubscriptionUnacked)
                .filter(|_| !dispatcher.kind().allows_cumulative_acks())
                .and_then(|(bound, _)| Some(bound.amount?.saturating_sub(dispatcher.unacked())));
            allowance.messages = total.into_iter().chain(own).fold(allowance.messages, u64::min);
        }
        allowance
    }
}

pub fn rate_limiters<'a>(
    partition: &'a Partition,
    dispatcher: Option<&'a Dispatcher>,
) -> impl Iterator<Item = &'a RateLimiter> {
    partition
        .dispatch_meters
        .iter()
        .chain(dispatcher.into_iter().flat_map(|one| &one.rate_limiters))
}

/// Charges the rate limits for the messages and bytes in `sent`, and adds them to the traffic
/// counters.
pub fn pay(
    partition: &Partition,
    dispatcher: Option<&Dispatcher>,
    core: usize,
    sent: (u64, u64),
    now: Now,
) {
    if sent.0 == 0 {
        return;
    }
    partition.counts.add_traffic(
        Traffic { messages_out: sent.0, bytes_out: sent.1, ..Traffic::default() },
        now,
    );
    for rate_limiter in rate_limiters(partition, dispatcher) {
        rate_limiter.pay(core, sent.0, sent.1, now.steady_ms);
    }
}

/// When a task with no allowance tries again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retry {
    at_ms: u64,
    /// How many times the task has found no allowance since it last delivered.
    misses: u32,
}

impl Retry {
    pub fn is_waiting(self) -> bool {
        self.misses > 0
    }

    pub fn succeed(&mut self) {
        self.misses = 0;
    }

    /// Returns the time for a new timer, unless a timer is already set. The time has jitter, so
    /// that tasks which wait for the same limit are served about equally often. The jitter grows
    /// after each miss, so that many waiting tasks cost little.
    pub fn miss(&mut self, allowance: Allowance, seed: u64, now: Now) -> Option<u64> {
        let Now { steady_ms: now_ms, .. } = now;
        if self.at_ms > now_ms {
            return None;
        }
        let scatter_ms =
            fastrand::Rng::with_seed(seed ^ now_ms << 32).u64(..SCATTER_MS << self.misses);
        self.at_ms = allowance.until_ms.clamp(now_ms + 1, now_ms + LONGEST_WAIT_MS) + scatter_ms;
        self.misses = (self.misses + 1).min(MAX_DOUBLINGS);
        Some(self.at_ms)
    }
}
