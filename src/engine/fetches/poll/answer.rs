//! Fills a poll's answer with batches from the cache, within the client's limits, its rate limits
//! and its session's memory.

use bytes::Bytes;
use foldhash::HashSet;

use super::{FetchResult, Poll, PollPart, PollRequest, first_batch};
use crate::engine::context::scheduler::Task;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::allowance::{self, Allowance};
use crate::format::{Footprint, WholeBatch};
use crate::types::{PartitionId, Refusal};

const MAX_BATCHES: usize = 4096;

/// What is left of one answer's limits.
pub struct ResponseBudget {
    size_bytes: usize,
    pub batches: usize,
    /// The memory that the answer may hold, and the memory that it has been charged for.
    window_bytes: usize,
    pub cost_bytes: usize,
    /// A part gets no further batch that would take it past this size.
    part_bytes: usize,
    /// Whether `part_bytes` has kept a batch out of the answer.
    is_cut_short: bool,
    /// The buffers that the answer has been charged for.
    buffers: HashSet<usize>,
    /// The partitions that have given batches.
    pub read: Vec<PartitionId>,
    pub throttled_until_ms: Option<u64>,
    /// The shard has no memory for any batch.
    is_starved: bool,
}

impl ResponseBudget {
    pub fn new(max_bytes: u32, window_bytes: usize, parts: usize, is_starved: bool) -> Self {
        Self {
            size_bytes: max_bytes as usize,
            batches: 0,
            window_bytes,
            cost_bytes: 0,
            part_bytes: window_bytes / parts.max(1),
            is_cut_short: false,
            buffers: HashSet::default(),
            read: Vec::new(),
            throttled_until_ms: None,
            is_starved,
        }
    }

    /// Returns the memory that `batch` adds to what the answer keeps alive. A small batch is copied
    /// out of a buffer that would use up most of the remaining window.
    fn hold(&mut self, batch: &mut WholeBatch, footprint: Footprint) -> usize {
        if self.buffers.contains(&footprint.buffer) {
            return 0;
        }
        let left_bytes = self.window_bytes.saturating_sub(self.cost_bytes);
        if footprint.size_bytes > left_bytes / 2 && batch.body.len() < footprint.size_bytes / 2 {
            batch.body = Bytes::copy_from_slice(&batch.body);
            return batch.body.len();
        }
        self.buffers.insert(footprint.buffer);
        footprint.size_bytes
    }
}

impl Poll {
    /// Takes the batches of every part. The parts first get equal shares of the window, so that
    /// they advance together and keep sharing disk reads. If that leaves most of the window unused,
    /// the parts that have more get the rest.
    pub(super) fn take_all(
        &mut self,
        state: &mut ShardState,
        task: Task,
        room: &mut ResponseBudget,
    ) -> Vec<Result<FetchResult, Refusal>> {
        let indexes = 0..self.request.parts.len();
        let mut parts = Vec::from_iter(indexes.map(|index| self.take(state, task, index, 0, room)));
        if room.is_cut_short && room.cost_bytes < room.window_bytes / 2 {
            room.part_bytes = usize::MAX;
            for (index, part) in parts.iter_mut().enumerate() {
                let Ok(FetchResult { batches, .. }) = part else { continue };
                let taken_bytes = batches.iter().map(WholeBatch::size_bytes).sum();
                if let Ok(more) = self.take(state, task, index, taken_bytes, room) {
                    batches.extend(more.batches);
                }
            }
        }
        parts
    }

    /// Takes the batches of a part that has been given `taken_bytes` so far, and advances the
    /// part's offset past them. The first batch of an answer is taken whatever its size.
    fn take(
        &mut self,
        state: &mut ShardState,
        task: Task,
        index: usize,
        taken_bytes: usize,
        room: &mut ResponseBudget,
    ) -> Result<FetchResult, Refusal> {
        self.partition(state, index)?;
        let PollPart { partition, offset, max_bytes } = &mut self.request.parts[index];
        let PollRequest { is_own, isolation, .. } = self.request;
        let PartitionScope { partition, cx, .. } = state.partition(*partition)?;
        let (bounds, unindexed_below) =
            (partition.poll_bounds(isolation), partition.unindexed_below);
        let mut result = FetchResult {
            bounds,
            high_watermark: partition.committed,
            stable_end: partition.visible_end(),
            batches: Vec::new(),
            unindexed_below,
        };
        if room.is_starved || !result.bounds.contains(offset) {
            return Ok(result);
        }
        let mut given = Allowance::of(partition, None, cx.scheduler.is_contended, cx.now());
        if given.is_spent() && !is_own {
            room.throttled_until_ms =
                Some(given.until_ms.min(room.throttled_until_ms.unwrap_or(u64::MAX)));
            return Ok(result);
        }
        let (session, readable_end) = (self.call.session, result.bounds.end);
        let (asked, mut messages, mut size_bytes) = (*offset, 0, 0);
        while room.batches < MAX_BATCHES
            && (room.batches == 0
                || !given.is_spent()
                    && !cx.cache.has_converted_enough()
                    && (is_own || cx.events.has_room_for_poll(session, partition.share(), task)))
            && let Some((kept, EntryLookup::Entry(entry, _))) =
                first_batch(partition, &cx.cache, *offset, isolation)
        {
            // A client skips records below its own offset, but does not know which later records
            // have been deleted.
            let (mut batch, mut footprint) =
                cx.cache.whole_batch(entry, if kept > *offset { kept } else { 0 });
            let mut end = entry.header.offsets().end;
            // A reader beyond the last record gets the last batch, which has nothing new for it.
            let count = end.saturating_sub(batch.first_offset.max(*offset));
            if end < readable_end && partition.retained.last_record(readable_end) < Some(end) {
                end = readable_end;
                batch = batch.reaching(end);
                footprint = Footprint::of(&batch.body);
            }
            let batch_bytes = batch.size_bytes();
            let part_bytes = taken_bytes + size_bytes + batch_bytes;
            if room.batches > 0
                && (batch_bytes > room.size_bytes || part_bytes > *max_bytes as usize)
            {
                break;
            }
            if size_bytes > 0 && part_bytes > room.part_bytes {
                room.is_cut_short = true;
                break;
            }
            if !is_own {
                let unpaid_bytes = room.hold(&mut batch, footprint);
                room.cost_bytes +=
                    cx.events.charge_unpaid(session, count, batch.body.len(), unpaid_bytes);
            }
            room.batches += 1;
            room.size_bytes = room.size_bytes.saturating_sub(batch_bytes);
            messages += count;
            size_bytes += batch_bytes;
            *offset = end;
            given.spend(count, batch_bytes);
            result.batches.push(batch);
        }
        // Applications wait for their position to reach the end, so it must pass aborted messages there.
        if *offset < readable_end && first_batch(partition, &cx.cache, *offset, isolation).is_none()
        {
            result.batches.push(WholeBatch::placeholder(readable_end - 1));
            *offset = readable_end;
        }
        if *offset > asked {
            let now_ms = cx.now().steady_ms;
            partition.fetchers.note(session, asked, *offset, now_ms, now_ms);
            room.read.push(partition.id);
        }
        if !is_own {
            allowance::pay(
                partition,
                None,
                cx.options.core,
                (messages, size_bytes as u64),
                cx.now(),
            );
        }
        Ok(result)
    }
}
