//! Zeroes a segment's blocks ahead of the writer.
//!
//! A synced write to a block that was never written must also sync the file's extents, which makes
//! a lone ack about 50% slower. Zeroing ahead avoids that but doubles the bytes written, so it is
//! done only while groups are small and come one at a time.

use std::ops::Range;
use std::task::{Context, Poll};

use futures_util::FutureExt;

use super::OpenSegment;
use crate::log::error::{LogError, OnFile};
use crate::log::manifest::{SegmentId, data_name};
use crate::runtime::{Disk, IoFuture};

const AHEAD_BYTES: u64 = 4 << 20;
/// Each zeroing write delays one group. At this size, fewer than one group in a hundred is delayed.
const STEP_BYTES: u64 = 1 << 20;
const LIGHT_GROUP_BYTES: usize = 16 << 10;
const LIGHT_AFTER_MS: u64 = 200;

struct Write {
    segment: SegmentId,
    file: u64,
    range: Range<u64>,
    write: IoFuture<()>,
}

#[derive(Default)]
pub struct Zeroing {
    running: Option<Write>,
    heavy_until_ms: u64,
}

impl Zeroing {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Where the blocks of `segment` that are being zeroed start. No group may reach them.
    pub fn start_in(&self, segment: SegmentId) -> u64 {
        let running = self.running.as_ref().filter(|running| running.segment == segment);
        running.map_or(u64::MAX, |running| running.range.start)
    }

    /// Notes a write of groups that starts while `other_writes` are in progress.
    pub fn note_write(&mut self, size_bytes: usize, other_writes: usize, now_ms: u64) {
        if size_bytes > LIGHT_GROUP_BYTES || other_writes > 1 {
            self.heavy_until_ms = now_ms + LIGHT_AFTER_MS;
        }
    }

    pub fn collect(&mut self, cx: &mut Context<'_>, disk: &dyn Disk) -> Result<(), LogError> {
        if let Some(running) = &mut self.running
            && let Poll::Ready(outcome) = running.write.poll_unpin(cx)
        {
            outcome.on("write", disk, &data_name(running.file))?;
            self.running = None;
        }
        Ok(())
    }

    /// Starts to zero more blocks if that is due, and returns their size.
    pub fn start(&mut self, open: &mut OpenSegment, now_ms: u64) -> Option<u64> {
        // The gap lets a few groups be written without waiting for the zeros.
        let start = open.zeroed.max(open.position + 4 * LIGHT_GROUP_BYTES as u64);
        let end = (start + STEP_BYTES).min(open.segment.allocated_bytes);
        let is_due = now_ms >= self.heavy_until_ms && start < end.min(open.position + AHEAD_BYTES);
        if self.running.is_some() || !is_due {
            return None;
        }
        let write = open.file.write(start, (end - start) as usize, &mut |buffer| buffer.fill(0));
        self.running =
            Some(Write { segment: open.id, file: open.segment.file, range: start..end, write });
        open.zeroed = end;
        Some(end - start)
    }
}
