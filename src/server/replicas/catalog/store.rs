//! The catalog's [`Store`] on its Raft group. Its methods block the catalog's writer thread.

use std::collections::VecDeque;
use std::sync::{MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::state::Transaction;
use super::{CatalogReplica, Published, Request};
use crate::catalog::{Items, Store, StoreError, Writes};
use crate::types::lock;

/// How long a call waits for a leader with a majority. This allows for a few elections.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(20);
/// How long a record that a leader has taken is awaited, before it is sent again.
const RESEND: Duration = Duration::from_secs(1);
const NO_MAJORITY: &str = "a majority of the catalog's replicas cannot be reached";

impl CatalogReplica {
    /// Returns `None` if `is_met` is still false at `deadline`.
    fn wait_until(
        &self,
        deadline: Instant,
        is_met: impl Fn(&Published) -> bool,
    ) -> Option<MutexGuard<'_, Published>> {
        let patience = deadline.saturating_duration_since(Instant::now());
        let waited = self
            .0
            .changed
            .wait_timeout_while(lock(&self.0.published), patience, |now| !is_met(now));
        Some(waited.unwrap_or_else(PoisonError::into_inner).0).filter(|now| is_met(now))
    }

    /// Waits until this replica has every change that was committed before the call.
    fn catch_up(&self) -> Result<MutexGuard<'_, Published>, StoreError> {
        let deadline = Instant::now() + PATIENCE;
        while let Some(patience) = deadline.checked_duration_since(Instant::now()) {
            let (reply, index) = mpsc::channel();
            self.0.inbox.push(Request::ReadIndex(reply));
            match index.recv_timeout(patience) {
                Ok(Some(index))
                    if let Some(now) =
                        self.wait_until(deadline, |now| now.replayed_below >= index) =>
                {
                    return Ok(now);
                }
                _ => std::thread::sleep(RETRY),
            }
        }
        Err(StoreError::Unavailable(format!("{NO_MAJORITY}; try again")))
    }

    /// Every key, as of a moment after this call began.
    pub fn export(&self) -> Result<Items, StoreError> {
        Ok(self.catch_up()?.state.items.clone())
    }
}

impl Store for CatalogReplica {
    /// Returns what this replica has, so that a broker can start while the others are down.
    fn get(&mut self) -> Result<(u64, Items), StoreError> {
        let state = &mut lock(&self.0.published).state;
        state.unread = Some(VecDeque::new());
        Ok((state.revision, state.items.clone()))
    }

    fn compare_and_swap(&mut self, revision: u64, writes: Writes) -> Result<u64, StoreError> {
        let (writer, deadline) = (fastrand::u64(..), Instant::now() + 2 * PATIENCE);
        let record = serde_json::to_vec(&Transaction { revision, writer, writes });
        let record = Bytes::from(record.expect("strings and JSON values serialise"));
        while let Some(patience) = deadline.checked_duration_since(Instant::now()) {
            let (reply, is_taken) = mpsc::channel();
            self.0.inbox.push(Request::Forward(record.clone(), reply));
            let pause = if is_taken.recv_timeout(patience) == Ok(true) { RESEND } else { RETRY };
            let Some(mut now) =
                self.wait_until(Instant::now() + pause, |now| now.state.revision > revision)
            else {
                continue;
            };
            let unread = now.state.unread.get_or_insert_default();
            match unread.front().and_then(|next| next.writer) {
                Some(winner) if winner == writer => {
                    return Ok(unread.pop_front().map_or(0, |own| own.revision));
                }
                Some(_) => return Err(StoreError::Conflict),
                None => break,
            }
        }
        Err(StoreError::Unconfirmed(format!("{NO_MAJORITY}, so the change may or may not be made")))
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn changes_since(&mut self, _revision: u64) -> Result<(u64, Writes), StoreError> {
        let state = &mut self.catch_up()?.state;
        let unread = state.unread.iter_mut().flat_map(|unread| unread.drain(..));
        let writes = unread.flat_map(|applied| applied.writes).collect();
        Ok((state.revision, writes))
    }
}
