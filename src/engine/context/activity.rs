//! What has recently happened on a partition or a subscription: rates, last times, and how long it has been unused.
//! None of it is stored.

use std::cell::Cell;
use std::ops::AddAssign;

use crate::types::Now;

/// A rate is measured over the current period and the one before.
const PERIOD_MS: u64 = 15_000;

/// Thousandths of a message, and of a byte, in a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    pub milli_messages: u64,
    pub milli_bytes: u64,
}

impl Rate {
    pub fn messages_per_s(self) -> f64 {
        self.milli_messages as f64 / 1000.0
    }

    pub fn bytes_per_s(self) -> f64 {
        self.milli_bytes as f64 / 1000.0
    }
}

impl AddAssign for Rate {
    fn add_assign(&mut self, other: Self) {
        self.milli_messages += other.milli_messages;
        self.milli_bytes += other.milli_bytes;
    }
}

/// Measures a rate without a timer. It is small, since every partition and subscription has one.
#[derive(Clone, Copy, Default)]
pub struct RateMeter {
    period: u32,
    messages: u32,
    size_bytes: u64,
    /// The messages and the bytes of the period before.
    earlier: [f32; 2],
}

impl RateMeter {
    #[inline]
    fn at(self, now_ms: u64) -> Self {
        let period = (now_ms / PERIOD_MS) as u32;
        match period.wrapping_sub(self.period) {
            0 => self,
            1 => Self {
                period,
                earlier: [self.messages as f32, self.size_bytes as f32],
                ..Self::default()
            },
            _ => Self { period, ..Self::default() },
        }
    }

    #[inline]
    pub fn plus(self, (messages, size_bytes): (u64, u64), now_ms: u64) -> Self {
        let own = self.at(now_ms);
        Self {
            messages: own.messages.saturating_add(messages as u32),
            size_bytes: own.size_bytes + size_bytes,
            ..own
        }
    }

    pub fn rate(self, now_ms: u64) -> Rate {
        let (own, span_s) = (self.at(now_ms), (PERIOD_MS + now_ms % PERIOD_MS) as f64 / 1000.0);
        let per_s = |earlier: f32, since: u64| {
            ((f64::from(earlier) + since as f64) * 1000.0 / span_s) as u64
        };
        Rate {
            milli_messages: per_s(own.earlier[0], own.messages.into()),
            milli_bytes: per_s(own.earlier[1], own.size_bytes),
        }
    }
}

/// When something was last used, by the steady clock. What has not been used since it was loaded counts from the first
/// time that it is looked at, so that a restart or a move never makes it expire early.
#[derive(Default)]
pub struct LastUse(Cell<u64>);

impl LastUse {
    #[inline]
    pub fn note(&self, now: Now) {
        self.0.set(now.steady_ms + 1);
    }

    pub fn unused_ms(&self, is_in_use: bool, now: Now) -> u64 {
        if is_in_use || self.0.get() == 0 {
            self.note(now);
        }
        (now.steady_ms + 1).saturating_sub(self.0.get())
    }
}

/// The activity of a partition or a subscription, since it was loaded. A time of zero means never.
#[derive(Clone, Copy, Debug, Default)]
pub struct ActivityStats {
    pub rate_in: Rate,
    pub rate_out: Rate,
    pub messages_out: u64,
    pub bytes_out: u64,
    pub delivered_at_ms: u64,
    pub acked_at_ms: u64,
    pub unused_ms: u64,
}

impl ActivityStats {
    /// Adds another partition's activity.
    pub fn add(&mut self, other: Self) {
        self.rate_in += other.rate_in;
        self.rate_out += other.rate_out;
        self.messages_out += other.messages_out;
        self.bytes_out += other.bytes_out;
        self.delivered_at_ms = self.delivered_at_ms.max(other.delivered_at_ms);
        self.acked_at_ms = self.acked_at_ms.max(other.acked_at_ms);
    }
}

#[derive(Default)]
pub struct SubscriptionActivity {
    pub last_use: LastUse,
    pub acked_at_ms: u64,
    delivered_at_ms: u64,
    messages_out: u64,
    bytes_out: u64,
    meter: RateMeter,
}

impl SubscriptionActivity {
    #[inline]
    pub fn note_sent(&mut self, sent: (u64, u64), now: Now) {
        if sent.0 > 0 {
            self.messages_out += sent.0;
            self.bytes_out += sent.1;
            (self.delivered_at_ms, self.meter) =
                (now.unix_ms, self.meter.plus(sent, now.steady_ms));
        }
    }

    pub fn stats(&self, has_consumers: bool, now: Now) -> ActivityStats {
        ActivityStats {
            rate_in: Rate::default(),
            rate_out: self.meter.rate(now.steady_ms),
            messages_out: self.messages_out,
            bytes_out: self.bytes_out,
            delivered_at_ms: self.delivered_at_ms,
            acked_at_ms: self.acked_at_ms,
            unused_ms: self.last_use.unused_ms(has_consumers, now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_flow_reads_as_its_rate_at_any_moment_and_as_zero_two_periods_after_it_ends() {
        let mut meter = RateMeter::default();
        for now_ms in (0..100_000).step_by(10) {
            let rate = meter.rate(now_ms);
            if now_ms >= PERIOD_MS {
                assert_eq!(
                    (rate.messages_per_s().round(), rate.bytes_per_s().round()),
                    (200.0, 5000.0)
                );
            }
            meter = meter.plus((2, 50), now_ms);
        }
        assert_eq!(meter.rate(100_000 + 2 * PERIOD_MS), Rate::default());
    }
}
