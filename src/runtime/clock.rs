//! The broker's two clocks.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::model::Now;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn steady_ms() -> u64 {
    START.elapsed().as_millis() as u64
}

pub fn now() -> Now {
    let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let steady = START.elapsed();
    Now {
        unix_ms: unix.as_millis() as u64,
        steady_ms: steady.as_millis() as u64,
        steady_us: steady.as_micros() as u64,
    }
}
