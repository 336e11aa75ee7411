//! Times a log's synced writes, from outside, since the log reads no clock.

use std::collections::VecDeque;

use crate::log::WriteCounters;
use crate::types::Now;
use crate::types::histogram::Histogram;

#[derive(Default)]
pub struct Syncs {
    /// When each write that is in flight was started.
    started_us: VecDeque<u64>,
    ended: u64,
    pub latency: Histogram,
}

impl Syncs {
    /// For a log that may have written before.
    pub fn since(log: WriteCounters) -> Self {
        Self { ended: log.synced_groups, ..Self::default() }
    }

    /// Updates the timings. Call after each poll of the log.
    #[inline]
    pub fn look(&mut self, log: WriteCounters, now: Now) {
        self.started_us.resize((log.groups - self.ended) as usize, now.steady_us);
        for since_us in self.started_us.drain(..(log.synced_groups - self.ended) as usize) {
            self.latency.record(now.steady_us.saturating_sub(since_us));
        }
        self.ended = log.synced_groups;
    }

    /// For how long the oldest write has been in flight. A disk that hangs adds nothing to the
    /// histogram.
    pub fn waiting_us(&self, now: Now) -> u64 {
        self.started_us.front().map_or(0, |since_us| now.steady_us.saturating_sub(*since_us))
    }
}
