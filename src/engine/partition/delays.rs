//! Delayed delivery: the messages of a partition that are not due yet.
//!
//! The partition keeps one list for all its subscriptions, and checkpoints store it. So dispatch
//! steps over delayed messages without reading them, however many there are, also after a restart.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Partition;
use crate::engine::context::scheduler::Task;
use crate::engine::retention::expiry;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::cursor::Cursor;
use crate::format::EntryHeader;
use crate::types::{Offset, PartitionId};

/// The number of delayed entries that every partition may have, however many the shard's other
/// partitions have.
pub const ASSURED_DELAYED: usize = 256;
pub const MAX_DELAYED_BATCH: u32 = u16::MAX as u32;
/// The maximum number of entries released in one call, to keep the call short.
const RELEASES_PER_CALL: usize = 1024;
/// The wall clock can be set, so timers on the wall clock are checked this often.
const RECHECK_MS: u64 = 1000;

/// The maximum number of entries that one lookup scans, to keep the call short.
const ENTRIES_PER_LOOK: usize = 128;

/// The number of entries in a block. Each block has one item in the index by due time.
const BLOCK_ENTRIES: usize = 64;

const COUNT_BITS: u32 = 16;
/// The latest supported due time, in the year 10889. Later times are clamped to it.
const LATEST_MS: u64 = u64::MAX >> COUNT_BITS;

/// One delayed entry. The message count shares a word with the due time, because there can be
/// millions of delayed entries.
#[derive(Clone, Copy)]
pub struct Delay {
    due_and_count: u64,
    first_offset: Offset,
}

impl Delay {
    /// Returns `None` unless `offsets` is a valid range for an entry. A due time of zero marks an
    /// entry that is no longer waiting.
    pub fn new(due_ms: u64, offsets: Range<Offset>) -> Option<Self> {
        let count = u16::try_from(offsets.end.checked_sub(offsets.start)?)
            .ok()
            .filter(|count| *count > 0)?;
        Some(Self {
            due_and_count: due_ms.min(LATEST_MS) << COUNT_BITS | u64::from(count),
            first_offset: offsets.start,
        })
    }

    /// Returns `None` if the entry was already due when it was appended.
    pub fn of(header: &EntryHeader) -> Option<Self> {
        Self::new(header.deliver_at_ms?, header.offsets())
    }

    pub fn due_ms(self) -> u64 {
        self.due_and_count >> COUNT_BITS
    }

    fn is_waiting(self) -> bool {
        self.due_ms() > 0
    }

    pub fn offsets(self) -> Range<Offset> {
        self.first_offset..self.first_offset + u64::from(self.due_and_count as u16)
    }
}

/// A partition's delayed entries. They are kept in one flat list, because the nodes of a tree would
/// be scattered among short-lived buffers and prevent those pages from being freed. Only the list's
/// blocks are ordered by time.
#[derive(Default)]
pub struct Delays {
    /// The entries in offset order. Up to half of them may have fallen due already.
    by_offset: Vec<Delay>,
    /// The earliest due time of each block that has a waiting entry, with the block's number.
    by_time: BTreeSet<(u64, usize)>,
    /// The earliest due time of the last block, to which new entries are added.
    last_block_ms: Option<u64>,
    waiting: usize,
    messages: u64,
}

impl Delays {
    pub fn count(&self) -> usize {
        self.waiting
    }

    /// The waiting entries, in offset order.
    pub fn entries(&self) -> impl Iterator<Item = Delay> {
        self.by_offset.iter().copied().filter(|delay| delay.is_waiting())
    }

    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// The number of delayed messages that the cursor has not acked.
    pub fn unacked(&self, cursor: &Cursor) -> u64 {
        let within = |range: Range<Offset>| -> u64 {
            let near = self.by_offset[self.position(range.start)..]
                .iter()
                .take_while(|delay| delay.first_offset < range.end);
            let waiting = near.filter(|delay| delay.is_waiting()).map(|delay| delay.offsets());
            waiting.map(|offsets| offsets.end.min(range.end) - offsets.start.max(range.start)).sum()
        };
        self.messages
            - within(0..cursor.floor())
            - cursor.acked_ranges().cloned().map(within).sum::<u64>()
    }

    /// Whether the message at `offset` is delayed, and an offset up to which the same answer holds.
    pub fn look(&self, offset: Offset) -> (bool, Offset) {
        let later = &self.by_offset[self.position(offset)..];
        let (near, far) = later.split_at(later.len().min(ENTRIES_PER_LOOK));
        let mut until = offset;
        for delay in near.iter().filter(|delay| delay.is_waiting()) {
            if delay.first_offset > until {
                return if until > offset { (true, until) } else { (false, delay.first_offset) };
            }
            until = delay.offsets().end;
        }
        if until > offset {
            (true, until)
        } else {
            (false, far.first().map_or(Offset::MAX, |delay| delay.first_offset))
        }
    }

    fn position(&self, offset: Offset) -> usize {
        self.by_offset.partition_point(|delay| delay.offsets().end <= offset)
    }

    pub fn next_due_ms(&self) -> Option<u64> {
        self.by_time.first().map(|(due_ms, _)| *due_ms)
    }

    /// Entries are added in the order of their offsets.
    fn add(&mut self, delay: Delay) {
        if self.by_offset.len().is_multiple_of(BLOCK_ENTRIES) {
            self.last_block_ms = None;
        }
        let (block, due_ms) = (self.by_offset.len() / BLOCK_ENTRIES, delay.due_ms());
        if self.last_block_ms.is_none_or(|earliest_ms| due_ms < earliest_ms) {
            self.last_block_ms
                .replace(due_ms)
                .inspect(|before_ms| _ = self.by_time.remove(&(*before_ms, block)));
            self.by_time.insert((due_ms, block));
        }
        self.waiting += 1;
        self.messages += delay.offsets().count() as u64;
        self.by_offset.push(delay);
    }

    /// Adds a block to `by_time`. The block must not be there already.
    fn schedule(&mut self, block: usize) {
        let entries = self.by_offset[block * BLOCK_ENTRIES..].iter().take(BLOCK_ENTRIES);
        let earliest_ms =
            entries.filter(|delay| delay.is_waiting()).map(|delay| delay.due_ms()).min();
        self.by_time.extend(earliest_ms.map(|due_ms| (due_ms, block)));
        if (block + 1) * BLOCK_ENTRIES >= self.by_offset.len() {
            self.last_block_ms = earliest_ms;
        }
    }

    fn take_due(&mut self, now_ms: u64) -> Option<Range<Offset>> {
        self.next_due_ms().filter(|due_ms| *due_ms <= now_ms)?;
        let (due_ms, block) = self.by_time.pop_first()?;
        let delay = self.by_offset[block * BLOCK_ENTRIES..]
            .iter_mut()
            .find(|delay| delay.due_ms() == due_ms)?;
        let offsets = delay.offsets();
        *delay = Delay::new(0, offsets.clone())?;
        self.waiting -= 1;
        self.messages -= offsets.clone().count() as u64;
        self.schedule(block);
        if self.by_offset.len() > 2 * self.waiting {
            self.keep_waiting_from(0);
        }
        Some(offsets)
    }

    /// Rebuilds the list from the waiting entries at or after index `position`.
    fn keep_waiting_from(&mut self, position: usize) {
        let mut kept = std::mem::take(self).by_offset;
        kept.drain(..position);
        kept.retain(|delay| delay.is_waiting());
        kept.shrink_to_fit();
        self.waiting = kept.len();
        self.messages = kept.iter().map(|delay| delay.offsets().count() as u64).sum();
        self.by_offset = kept;
        (0..self.waiting.div_ceil(BLOCK_ENTRIES)).for_each(|block| self.schedule(block));
    }
}

/// The number of a shard's delayed entries, and when each partition's next one is due. Every change
/// to a partition's [`Delays`] goes through here.
#[derive(Default)]
pub struct DelayIndex {
    /// By the wall clock.
    timers: BTreeSet<(u64, PartitionId)>,
    count: usize,
    /// When to check `timers` again, by the steady clock.
    check_at_ms: Option<u64>,
    /// Whether an entry is already due and has yet to be released.
    has_due: bool,
}

impl DelayIndex {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_work(&self) -> bool {
        self.has_due
    }

    pub fn deadline_ms(&self) -> Option<u64> {
        self.check_at_ms
    }

    fn change<T>(&mut self, partition: &mut Partition, change: impl FnOnce(&mut Delays) -> T) -> T {
        let Partition { id, delays, .. } = partition;
        let due_before = delays.next_due_ms();
        self.count -= delays.count();
        let outcome = change(delays);
        self.count += delays.count();
        if delays.next_due_ms() != due_before {
            due_before.inspect(|due_ms| _ = self.timers.remove(&(*due_ms, *id)));
            self.timers.extend(delays.next_due_ms().map(|due_ms| (due_ms, *id)));
        }
        outcome
    }

    pub fn add(&mut self, partition: &mut Partition, delay: Delay) {
        self.change(partition, |delays| delays.add(delay));
    }

    pub fn clear(&mut self, partition: &mut Partition) {
        self.change(partition, std::mem::take);
    }

    /// Drops the delays of the deleted messages below `start`. A long list is rebuilt only if
    /// enough of it would be dropped.
    pub fn drop_below(&mut self, partition: &mut Partition, start: Offset) {
        self.change(partition, |delays| {
            let gone = delays.position(start);
            if gone > 0 && delays.by_offset.len() < (8 * gone).max(RELEASES_PER_CALL) {
                delays.keep_waiting_from(gone);
            }
        });
    }
}

/// For a follower, which has no consumers: drops the delays that had ended by the time of the last
/// record.
pub fn drop_due(scope: &mut PartitionScope) {
    let PartitionScope { partition, cx, .. } = scope;
    while let Some(due_ms) = partition.delays.next_due_ms()
        && let wall_ms = cx.clock.wall_ms()
        && let Some(offsets) = cx.delays.change(partition, |delays| delays.take_due(wall_ms))
    {
        expiry::note_due(partition, &mut cx.reviews, offsets, due_ms);
    }
}

/// Releases the entries that have fallen due to the subscriptions that skipped them.
pub fn release_due(state: &mut ShardState) {
    let (now, mut work) = (state.cx.now(), 0);
    while work < RELEASES_PER_CALL
        && let Some(&(due_ms, id)) =
            state.cx.delays.timers.first().filter(|(at_ms, _)| *at_ms <= now.unix_ms)
        && let Ok(PartitionScope { partition, subscriptions, cx }) = state.partition(id)
        && let Some(offsets) = cx.delays.change(partition, |delays| delays.take_due(now.unix_ms))
    {
        expiry::note_due(partition, &mut cx.reviews, offsets.clone(), due_ms);
        work += 1 + partition.tasks.len();
        for task in &partition.tasks {
            if let Task::Subscription(id) = task
                && let Some(subscription) = subscriptions.get_mut(id)
                && let Some(dispatcher) = &mut subscription.dispatcher
                && dispatcher.kind().honours_delays()
                && dispatcher.release(offsets.clone(), &subscription.cursor)
            {
                cx.scheduler.wake(partition.share(), *task);
            }
        }
    }
    let cx = &mut state.cx;
    let wait_ms = cx.delays.timers.first().map(|(due_ms, _)| due_ms.saturating_sub(now.unix_ms));
    cx.delays.has_due = wait_ms == Some(0);
    cx.delays.check_at_ms = wait_ms.map(|wait_ms| now.steady_ms + wait_ms.min(RECHECK_MS));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_fall_due_by_time_and_then_by_offset() {
        let (mut delays, mut plain, mut random) =
            (Delays::default(), BTreeSet::new(), fastrand::Rng::with_seed(1));
        for now_ms in 1..5000 {
            for offset in (3 * now_ms..).take(if now_ms % 1000 < 400 { 3 } else { 0 }) {
                let due_ms = now_ms + random.u64(1..500);
                delays.add(Delay::new(due_ms, offset..offset + 1).unwrap());
                plain.insert((due_ms, offset));
            }
            let due =
                plain.extract_if(..(now_ms + 1, 0), |_| true).map(|(_, offset)| offset..offset + 1);
            assert!(due.eq(std::iter::from_fn(|| delays.take_due(now_ms))));
            assert_eq!(delays.count(), plain.len());
        }
    }
}
