//! The memory that a core may spend on frames that it has read and not yet committed, and each tenant's part.
//!
//! Credit is taken at the socket. When there is none the socket is not read, and TCP slows the
//! client down. A connection draws on the tenant whose partition it named last.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use atomic_waker::AtomicWaker;

use crate::model::fair::{Pool, Share};

struct Outstanding {
    size_bytes: AtomicUsize,
    waker: Arc<AtomicWaker>,
}

/// The memory of whole frames. It returns when this is dropped, on whichever core that is.
pub struct Credit {
    outstanding: Arc<Outstanding>,
    size_bytes: usize,
}

impl Drop for Credit {
    fn drop(&mut self) {
        self.outstanding.size_bytes.fetch_sub(self.size_bytes, Ordering::AcqRel);
        self.outstanding.waker.wake();
    }
}

struct Purse {
    share: Share,
    outstanding: Arc<Outstanding>,
    /// Buffers of frames that have not all arrived.
    unfinished_bytes: usize,
    /// They are served in order, and the tenant's other connections get nothing meanwhile.
    waiting: VecDeque<usize>,
}

impl Purse {
    fn outstanding_bytes(&self) -> usize {
        self.outstanding.size_bytes.load(Ordering::Acquire)
    }

    fn used_bytes(&self) -> usize {
        self.outstanding_bytes() + self.unfinished_bytes
    }
}

pub struct Budget {
    max_bytes: usize,
    waker: Arc<AtomicWaker>,
    /// Of the tenants that have had any lately.
    purses: Vec<Purse>,
    /// By connection.
    shares: Vec<Share>,
    /// The one connection that may go over the budget to finish its frame.
    overdrawn: Option<usize>,
}

impl Budget {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            waker: Arc::default(),
            purses: Vec::new(),
            shares: Vec::new(),
            overdrawn: None,
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.purses.iter().map(Purse::used_bytes).sum()
    }

    pub fn share(&self, connection: usize) -> Share {
        self.shares.get(connection).copied().unwrap_or_default()
    }

    fn find(&self, connection: usize) -> Option<usize> {
        self.purses.iter().position(|purse| purse.share.tenant == self.share(connection).tenant)
    }

    fn purse(&mut self, connection: usize) -> &mut Purse {
        let at = self.find(connection).unwrap_or_else(|| {
            let outstanding =
                Arc::new(Outstanding { size_bytes: 0.into(), waker: self.waker.clone() });
            let share = self.share(connection);
            self.purses.push(Purse {
                share,
                outstanding,
                unfinished_bytes: 0,
                waiting: VecDeque::new(),
            });
            self.purses.len() - 1
        });
        &mut self.purses[at]
    }

    /// The connection has `unfinished_bytes`, and works for this tenant from now on.
    pub fn assign(&mut self, connection: usize, share: Share, unfinished_bytes: usize) {
        if self.share(connection) != share {
            let was_waiting = self.stop_waiting(connection);
            self.resize_unfinished(connection, unfinished_bytes, 0);
            self.shares.resize(self.shares.len().max(connection + 1), Share::default());
            self.shares[connection] = share;
            let purse = self.purse(connection);
            (purse.share, purse.unfinished_bytes) =
                (share, purse.unfinished_bytes + unfinished_bytes);
            purse.waiting.extend(was_waiting.then_some(connection));
        }
    }

    pub fn forget_idle_tenants(&mut self) {
        self.purses.retain(|purse| purse.used_bytes() > 0 || !purse.waiting.is_empty());
    }

    fn room_bytes(&self, own: &Purse) -> usize {
        let (mut pool, mut own_bytes) =
            (Pool { max_bytes: self.max_bytes, used_bytes: 0, others_weight: 0 }, 0);
        for purse in &self.purses {
            let used_bytes = purse.used_bytes();
            pool.used_bytes += used_bytes;
            if purse.share.tenant == own.share.tenant {
                own_bytes = used_bytes;
            } else if used_bytes > 0 {
                pool.others_weight += u64::from(purse.share.weight);
            }
        }
        pool.room(own.share, own_bytes)
    }

    /// Whether most of its tenant's memory is waiting on clients rather than on the disk, while some connection waits.
    pub fn is_clogged(&self, connection: usize) -> bool {
        let Some(own) = self.find(connection).map(|at| &self.purses[at]) else { return false };
        own.unfinished_bytes > own.outstanding_bytes()
            && self.room_bytes(own) == 0
            && self.has_waiting()
    }

    /// Whether the connection may make one more allocation, of at most a frame.
    pub fn admits(&mut self, connection: usize) -> bool {
        self.purse(connection);
        let own = &self.purses[self.find(connection).expect("made above")];
        if self.room_bytes(own) > 0 || self.is_overdrawn_by(connection) {
            return true;
        }
        // No commit will free what unfinished frames hold, so if they all waited, they would wait
        // for good.
        let outstanding_bytes = own.outstanding_bytes();
        outstanding_bytes <= own.unfinished_bytes
            && outstanding_bytes < self.max_bytes / 2
            && *self.overdrawn.get_or_insert(connection) == connection
    }

    pub fn wait(&mut self, connection: usize) {
        self.purse(connection).waiting.push_back(connection);
    }

    /// Returns whether it was.
    pub fn stop_waiting(&mut self, connection: usize) -> bool {
        let waiting = &mut self.purse(connection).waiting;
        waiting
            .iter()
            .position(|one| *one == connection)
            .and_then(|at| waiting.remove(at))
            .is_some()
    }

    pub fn has_waiting(&self) -> bool {
        self.purses.iter().any(|purse| !purse.waiting.is_empty())
    }

    /// Whether others of its tenant wait.
    pub fn is_queued_behind(&self, connection: usize) -> bool {
        self.find(connection).is_some_and(|at| !self.purses[at].waiting.is_empty())
    }

    /// A connection that waits and may now go on. The tenant that holds least goes first.
    pub fn next_admitted(&mut self) -> Option<usize> {
        let firsts = self
            .purses
            .iter()
            .filter_map(|purse| Some((*purse.waiting.front()?, purse.used_bytes())));
        let mut firsts: Vec<_> = firsts.collect();
        firsts.sort_unstable_by_key(|(_, used_bytes)| *used_bytes);
        firsts.into_iter().map(|(first, _)| first).find(|first| self.admits(*first))
    }

    /// The connection has no unfinished frame, or has just finished one.
    pub fn end_overdraft(&mut self, connection: usize) {
        self.overdrawn.take_if(|overdrawn| *overdrawn == connection);
    }

    pub fn is_overdrawn_by(&self, connection: usize) -> bool {
        self.overdrawn == Some(connection)
    }

    pub fn resize_unfinished(&mut self, connection: usize, from_bytes: usize, to_bytes: usize) {
        let purse = self.purse(connection);
        purse.unfinished_bytes = purse.unfinished_bytes - from_bytes + to_bytes;
    }

    pub fn take(&mut self, connection: usize, size_bytes: usize) -> Credit {
        let outstanding = self.purse(connection).outstanding.clone();
        outstanding.size_bytes.fetch_add(size_bytes, Ordering::AcqRel);
        Credit { outstanding, size_bytes }
    }

    /// Asks for a wake-up when credit next returns.
    pub fn register(&self, waker: &Waker) {
        self.waker.register(waker);
    }
}
