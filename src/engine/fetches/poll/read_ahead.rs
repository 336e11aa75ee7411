//! Starts the disk reads for a client's next poll.

use super::{Poll, PollEstimate, PollPart, first_batch, next_batch};
use crate::engine::context::cache::Cache;
use crate::engine::context::reads::MAX_READS_PER_QUERY;
use crate::engine::partition::Partition;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::scope::ShardState;
use crate::engine::transactions::Isolation;
use crate::types::{Offset, TrackId};

/// The most that is read ahead for a client's next poll.
const MAX_AHEAD_BYTES: usize = 16 << 20;
/// A partition with this many batches in the cache needs no read-ahead yet.
const ENOUGH_AHEAD: usize = 64;

impl Poll {
    /// Reads ahead the entries that the next poll will ask for, while the client processes this
    /// poll's answer. Entries that the next answer has no room for could be evicted unread, so the
    /// parts share `window_bytes` between them.
    pub(super) fn read_ahead(&self, state: &mut ShardState, id: u64, window_bytes: usize) {
        let PollEstimate { cold, parts_with_data, .. } = self.estimate(state);
        if cold.is_empty() {
            return;
        }
        let total_bytes = MAX_AHEAD_BYTES.min(window_bytes).min(self.request.max_bytes as usize);
        let share_bytes = (total_bytes / parts_with_data) as u32;
        let parts = &self.request.parts;
        // With more partitions than one query serves, each poll starts at another.
        let first =
            if parts.len() > MAX_READS_PER_QUERY { id as usize * MAX_READS_PER_QUERY } else { 0 };
        let in_turn = (first..first + parts.len()).map(|turn| turn % parts.len());
        let cold = in_turn.filter_map(|index| {
            let partition = self.partition(state, index).ok()?;
            let max_bytes = parts[index].max_bytes.min(share_bytes);
            let part = PollPart { max_bytes, ..parts[index] };
            Some((part, first_uncached(partition, &state.cx.cache, part, self.request.isolation)?))
        });
        for (part, (track, offset)) in Vec::from_iter(cold.take(MAX_READS_PER_QUERY)) {
            if state.cx.reads.is_busy(&state.cx.scheduler) {
                return;
            }
            // Partitions get uneven amounts, and most must stay within what one poll may take.
            let size_bytes = part.max_bytes / 4 * 3;
            let partition = &state.partitions[&part.partition];
            state.cx.reads.begin_ahead(partition, track, offset, size_bytes.max(1));
        }
    }
}

/// Where the cached batches of a part end, unless they are enough for its next poll or reach the
/// partition's end.
fn first_uncached(
    partition: &Partition,
    cache: &Cache,
    part: PollPart,
    isolation: Isolation,
) -> Option<(TrackId, Offset)> {
    let mut next = first_batch(partition, cache, part.offset, isolation)
        .filter(|_| partition.poll_bounds(isolation).contains(&part.offset));
    let mut cached_bytes = 0;
    for _ in 0..ENOUGH_AHEAD {
        match next.filter(|_| cached_bytes <= part.max_bytes as usize)? {
            (offset, EntryLookup::OnDisk(track)) => return Some((track, offset)),
            (_, EntryLookup::Entry(entry, _)) => {
                cached_bytes += entry.body.len();
                next = next_batch(partition, cache, entry.header.offsets().end, isolation);
            }
            (_, EntryLookup::Gone(_)) => return None,
        }
    }
    None
}
