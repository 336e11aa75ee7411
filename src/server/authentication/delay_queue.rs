//! Holds logins until a time, on a dedicated thread.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::check_queue::{CHECK_BYTES, Check};
use crate::types::lock;
use crate::types::units::MIB;

const MAX_BYTES: usize = 8 * MIB;

#[derive(Default)]
struct Waiting {
    /// Each task with its size, by its time and its number.
    tasks: BTreeMap<(Instant, u64), (Check, usize)>,
    last_number: u64,
    size_bytes: usize,
    is_closed: bool,
}

/// The thread exits after the queue is dropped.
pub struct DelayQueue(Arc<(Mutex<Waiting>, Condvar)>);

impl DelayQueue {
    pub fn start(name: &str) -> io::Result<Self> {
        let queue = Self(Arc::default());
        let shared = queue.0.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            std::iter::from_fn(|| next_due(&shared)).for_each(|task| task(true));
        })?;
        Ok(queue)
    }

    /// Calls `task` with `true` after the delay, or with `false` at once if the queue is full.
    pub fn push(&self, delay_ms: u64, size_bytes: usize, task: Check) {
        let (mut waiting, size_bytes) = (lock(&self.0.0), CHECK_BYTES + size_bytes);
        if waiting.size_bytes + size_bytes > MAX_BYTES {
            drop(waiting);
            return task(false);
        }
        waiting.size_bytes += size_bytes;
        waiting.last_number += 1;
        let key = (Instant::now() + Duration::from_millis(delay_ms), waiting.last_number);
        waiting.tasks.insert(key, (task, size_bytes));
        self.0.1.notify_one();
    }
}

fn next_due((waiting, has_news): &(Mutex<Waiting>, Condvar)) -> Option<Check> {
    let mut waiting = lock(waiting);
    while !waiting.is_closed {
        let first = waiting.tasks.keys().next();
        waiting = match first.map(|(at, _)| at.saturating_duration_since(Instant::now())) {
            None => has_news.wait(waiting).unwrap_or_else(PoisonError::into_inner),
            Some(Duration::ZERO) => {
                let (_, (task, size_bytes)) = waiting.tasks.pop_first()?;
                waiting.size_bytes -= size_bytes;
                return Some(task);
            }
            Some(left) => {
                has_news.wait_timeout(waiting, left).unwrap_or_else(PoisonError::into_inner).0
            }
        };
    }
    None
}

impl Drop for DelayQueue {
    fn drop(&mut self) {
        lock(&self.0.0).is_closed = true;
        self.0.1.notify_all();
    }
}
