//! Tracks how much the shard's state has grown since its last checkpoint. The log reserves space to
//! match, so that the next checkpoint fits even if the disk fills in the meantime.

use super::log_queue::LogQueue;
use crate::log::StateChange;
use crate::types::{ErrorCode, Refusal};

/// The size of a subscription or a commit in a checkpoint, not counting its strings.
pub const ITEM_BYTES: usize = 32;
/// The total size of the subscriptions and groups that may still be created on a full disk, so that
/// consumers can free space.
const FULL_DISK_BYTES: usize = 256 << 10;
/// How much one commit may grow on a full disk.
const FULL_DISK_COMMIT_BYTES: usize = 512;

#[derive(Default)]
pub struct StateGrowth {
    grown_bytes: usize,
    shrunk_bytes: usize,
    /// The growth since the disk last had room.
    while_full_bytes: usize,
}

impl StateGrowth {
    pub fn add(&mut self, size_bytes: usize) {
        self.grown_bytes += size_bytes;
        self.while_full_bytes += size_bytes;
    }

    pub fn note_shrunk(&mut self, size_bytes: usize) {
        self.shrunk_bytes += size_bytes;
    }

    pub fn note_disk_full(&mut self) {
        self.while_full_bytes = 0;
    }

    /// A checkpoint has begun.
    pub fn note_checkpoint(&mut self) {
        self.grown_bytes = 0;
    }

    /// Returns how the state has changed since the last checkpoint. Shrinkage is reported only
    /// once.
    pub fn take_change(&mut self) -> StateChange {
        StateChange {
            grown_bytes: self.grown_bytes as u64,
            shrunk_bytes: std::mem::take(&mut self.shrunk_bytes) as u64,
        }
    }

    /// Refuses a change that would grow the state, once the allowance for a full disk is used up.
    pub fn check(&self, log: &LogQueue) -> Result<(), Refusal> {
        if self.while_full_bytes < FULL_DISK_BYTES { Ok(()) } else { log.check_writable() }
    }

    /// Like `check`, for a commit that is `size_bytes` larger than the commit it replaces.
    pub fn check_commit(&self, log: &LogQueue, size_bytes: usize) -> Result<(), Refusal> {
        match log.check_writable() {
            Err(reason) if size_bytes > FULL_DISK_COMMIT_BYTES => {
                let message =
                    format!("there is no room for a commit's metadata, since {}", reason.message);
                Err(Refusal::new(ErrorCode::TooLarge, message))
            }
            _ => self.check(log),
        }
    }
}
