//! Slows down failed logins without locking anybody out.
//!
//! Every failure is answered late. A source that keeps guessing also has its checks paced, in the
//! order in which they came, so the right password from that source waits and is then accepted.
//! Other users at the same address, and the same user at other addresses, are not affected.

use std::collections::HashMap;

use super::check_queue::CheckSource;

/// Kafka's default for `connection.failed.authentication.delay.ms`.
pub const FAILURE_DELAY_MS: u64 = 100;
const PACED_FAILURE_DELAY_MS: u64 = 1000;
/// A source is paced from this many failures on.
const FREE_FAILURES: u32 = 10;
const PACE_MS: u64 = 50;
/// A login that would wait for longer is told to try again.
const MAX_WAIT_MS: u64 = 7000;
/// A source's failures are forgotten when it has had none for this long.
const MEMORY_MS: u64 = 60_000;
/// The capacity of each of the two maps of sources.
const MAX_SOURCES: usize = 16_384;

#[derive(Clone, Copy, Default)]
struct Failures {
    count: u32,
    last_ms: u64,
    next_check_ms: u64,
}

#[derive(Default)]
pub struct Throttle {
    newer: HashMap<CheckSource, Failures>,
    older: HashMap<CheckSource, Failures>,
}

impl Throttle {
    fn recent(&mut self, source: &CheckSource, now_ms: u64) -> Option<&mut Failures> {
        let found = self.newer.get_mut(source).or_else(|| self.older.get_mut(source));
        found.filter(|failures| now_ms < failures.last_ms + MEMORY_MS)
    }

    pub fn has_failed(&mut self, source: &CheckSource, now_ms: u64) -> bool {
        self.recent(source, now_ms).is_some()
    }

    /// Reserves the source's next check, and returns how long that must wait. `None` if too many
    /// are waiting.
    pub fn reserve(&mut self, source: &CheckSource, now_ms: u64) -> Option<u64> {
        let paced = self.recent(source, now_ms).filter(|failures| failures.count >= FREE_FAILURES);
        let Some(failures) = paced else { return Some(0) };
        let wait_ms = failures.next_check_ms.saturating_sub(now_ms);
        (wait_ms <= MAX_WAIT_MS).then(|| {
            failures.next_check_ms = now_ms + wait_ms + PACE_MS;
            wait_ms
        })
    }

    /// Counts a wrong guess, and returns how long to delay its answer.
    pub fn count_failure(&mut self, source: &CheckSource, now_ms: u64) -> u64 {
        let before = self.recent(source, now_ms).copied().unwrap_or_default();
        if self.newer.len() >= MAX_SOURCES {
            self.older = std::mem::take(&mut self.newer);
        }
        let count = before.count.saturating_add(1);
        self.newer.insert(source.clone(), Failures { count, last_ms: now_ms, ..before });
        if count > FREE_FAILURES { PACED_FAILURE_DELAY_MS } else { FAILURE_DELAY_MS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_source_that_guesses_is_paced_and_only_for_a_while() {
        let at = |address: &str, user| CheckSource::of(address.parse().ok(), user);
        let (guesser, mut throttle) = (at("10.0.0.1:1", "a"), Throttle::default());
        for _ in 0..FREE_FAILURES {
            assert_eq!(throttle.reserve(&guesser, 0), Some(0));
            assert_eq!(throttle.count_failure(&guesser, 0), FAILURE_DELAY_MS);
        }
        assert_eq!(throttle.count_failure(&guesser, 0), PACED_FAILURE_DELAY_MS);
        let waits = Vec::from_iter(std::iter::from_fn(|| throttle.reserve(&guesser, 0)));
        assert_eq!(waits, Vec::from_iter((0..=MAX_WAIT_MS).step_by(PACE_MS as usize)));
        for other in [at("10.0.0.1:1", "b"), at("10.0.0.2:1", "a")] {
            assert_eq!([(); 2].map(|()| throttle.reserve(&other, 0)), [Some(0); 2]);
        }
        assert!(!throttle.has_failed(&guesser, MEMORY_MS));
    }
}
