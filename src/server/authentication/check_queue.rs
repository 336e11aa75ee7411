//! A queue of slow credential checks, served by a dedicated thread.
//!
//! Each pair of user and address is a source with its own queue, and the sources take turns. So a
//! login waits for at most one check from each other source, however often those clients retry.
//! When the queues are full, the longest queue drops its newest check.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::runtime::host;
use crate::types::lock;
use crate::types::units::{KIB, MIB};

/// A queue has a thread for this many CPUs, which bounds what a flood of logins can take.
const CPUS_PER_THREAD: usize = 4;
const MAX_BYTES: usize = 4 * MIB;
/// The memory that a queued check uses in addition to its credentials.
pub const CHECK_BYTES: usize = KIB / 2;
/// No user has a longer name.
const MAX_NAME_BYTES: usize = 255;

/// Called once: with `true` when the check is to run, or with `false` if it was dropped from the
/// queue.
pub type Check = Box<dyn FnOnce(bool) + Send>;

/// The address and the user that a login comes from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CheckSource(Option<IpAddr>, Arc<str>);

impl CheckSource {
    pub fn of(from: Option<SocketAddr>, user: &str) -> Self {
        Self(from.map(|from| from.ip()), user[..user.floor_char_boundary(MAX_NAME_BYTES)].into())
    }
}

#[derive(Default)]
struct CheckSources {
    /// Each check with its size. No queue is empty.
    waiting: HashMap<CheckSource, VecDeque<(Check, usize)>>,
    turns: VecDeque<CheckSource>,
    size_bytes: usize,
    is_closed: bool,
}

impl CheckSources {
    /// Queues a check, and returns the checks that were dropped to stay within `MAX_BYTES`.
    fn push(&mut self, source: CheckSource, size_bytes: usize, check: Check) -> Vec<Check> {
        let own = self.waiting.entry(source.clone()).or_default();
        own.push_back((check, size_bytes));
        if own.len() == 1 {
            self.turns.push_back(source);
        }
        self.size_bytes += size_bytes;
        std::iter::from_fn(|| self.shed()).collect()
    }

    fn shed(&mut self) -> Option<Check> {
        let lengths = self.turns.iter().map(|source| self.waiting[source].len());
        let over = lengths.take_while(|_| self.size_bytes > MAX_BYTES);
        let (at, _) = over.enumerate().max_by_key(|(_, length)| *length)?;
        let checks = self.waiting.get_mut(&self.turns[at])?;
        let (check, size_bytes) = checks.pop_back()?;
        if checks.is_empty() {
            self.waiting.remove(&self.turns.remove(at)?);
        }
        self.size_bytes -= size_bytes;
        Some(check)
    }

    fn pop(&mut self) -> Option<Check> {
        let source = self.turns.pop_front()?;
        let checks = self.waiting.get_mut(&source)?;
        let (check, size_bytes) = checks.pop_front()?;
        if checks.is_empty() {
            self.waiting.remove(&source);
        } else {
            self.turns.push_back(source);
        }
        self.size_bytes -= size_bytes;
        Some(check)
    }
}

/// Runs credential checks on its own thread, which exits after the queue is dropped.
pub struct CheckQueue(Arc<(Mutex<CheckSources>, Condvar)>);

impl CheckQueue {
    pub fn start(name: &str) -> io::Result<Self> {
        let queue = Self(Arc::default());
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cpus.div_ceil(CPUS_PER_THREAD) {
            let shared = queue.0.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || {
                host::lower_own_priority();
                let (sources, has_news) = &*shared;
                let next = || {
                    let is_idle =
                        |sources: &mut CheckSources| sources.turns.is_empty() && !sources.is_closed;
                    let woken = has_news.wait_while(lock(sources), is_idle);
                    woken.unwrap_or_else(PoisonError::into_inner).pop()
                };
                std::iter::from_fn(next).for_each(|check| check(true));
            })?;
        }
        Ok(queue)
    }

    /// Queues a check. `size_bytes` is the size of the credentials.
    pub fn push(&self, source: CheckSource, size_bytes: usize, check: Check) {
        let (sources, has_news) = &*self.0;
        let shed = lock(sources).push(source, CHECK_BYTES + size_bytes, check);
        has_news.notify_one();
        shed.into_iter().for_each(|check| check(false));
    }
}

impl Drop for CheckQueue {
    fn drop(&mut self) {
        lock(&self.0.0).is_closed = true;
        self.0.1.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_who_fills_the_queue_delays_another_by_one_check_and_loses_its_own() {
        let mut sources = CheckSources::default();
        let (report, reports) = std::sync::mpsc::channel();
        for user in ["noisy", "noisy", "noisy", "noisy", "quiet"] {
            let report = report.clone();
            let check = Box::new(move |has_turn| report.send((user, has_turn)).unwrap());
            let shed = sources.push(CheckSource::of(None, user), MAX_BYTES / 4, check);
            shed.into_iter().for_each(|check| check(false));
        }
        std::iter::from_fn(|| sources.pop()).for_each(|check| check(true));
        let (noisy, quiet) = (("noisy", true), ("quiet", true));
        let expected = [("noisy", false), noisy, quiet, noisy, noisy];
        assert_eq!(Vec::from_iter(reports.try_iter()), expected);
    }
}
