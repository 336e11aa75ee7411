//! Kafka-style fetches, called polls here. A poll reads whole batches from several partitions, and
//! is answered as soon as there is enough data.

mod answer;
mod read_ahead;

use std::ops::Range;

use answer::ResponseBudget;
use foldhash::HashMap;

use crate::engine::context::cache::Cache;
use crate::engine::context::scheduler::Task;
use crate::engine::partition::Partition;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::scope::ShardState;
use crate::engine::transactions::Isolation;
use crate::engine::{Call, Event, EventKind, SessionId, unknown_partition};
use crate::format::WholeBatch;
use crate::quota::fair::Share;
use crate::types::{Offset, PartitionId, Refusal, TrackId};

/// The most batches examined to decide whether a poll has enough data. This many batches always
/// count as enough.
const ENOUGH_BATCHES: usize = 256;
/// The shortest and the longest throttle time for a client that exceeds a rate limit.
const THROTTLE_MS: Range<u64> = 10..5000;

#[derive(Clone, Copy, Debug)]
pub struct PollPart {
    pub partition: PartitionId,
    pub offset: Offset,
    pub max_bytes: u32,
}

#[derive(Clone, Debug, Default)]
pub struct PollRequest {
    pub parts: Vec<PollPart>,
    pub min_bytes: u32,
    pub max_bytes: u32,
    pub wait_ms: u32,
    pub isolation: Isolation,
    /// Whether the poll is internal to the broker. Such a poll counts against no rate limit and no
    /// session's memory.
    pub is_own: bool,
}

/// What a poll returns for one partition.
#[derive(Debug, Default)]
pub struct FetchResult {
    /// The readable offsets. If the requested offset is outside them, `batches` is empty.
    pub bounds: Range<Offset>,
    /// The partition's committed end, and its visible end. One of them is the end of `bounds`.
    pub high_watermark: Offset,
    pub stable_end: Offset,
    pub batches: Vec<WholeBatch>,
    /// Below this offset, the index does not have the timestamps that Kafka's clients are shown.
    pub unindexed_below: Offset,
}

#[derive(Debug)]
pub struct Polled {
    /// One result for each part of the request.
    pub parts: Vec<Result<FetchResult, Refusal>>,
    /// If a rate limit held back all the available data, about how long the limit will still apply.
    pub throttle_ms: u32,
}

pub struct Poll {
    call: Call,
    request: PollRequest,
    deadline_ms: u64,
    /// The part for which the poll last waited on a disk read, and the error if that read failed.
    read: Option<(usize, Option<Refusal>)>,
    /// Whether another shard has answered its share of the same fetch. That answer holds memory
    /// until this poll is answered too.
    is_hurried: bool,
}

/// The data available in a poll's partitions, before any batch is taken.
#[derive(Default)]
struct PollEstimate {
    cached_bytes: usize,
    /// How many parts have a next batch, in the cache or on disk.
    parts_with_data: usize,
    /// The parts whose next batch is on disk.
    cold: Vec<(usize, TrackId, Offset)>,
    /// Some part must be answered at once.
    is_urgent: bool,
}

/// A shard's waiting polls, by id.
#[derive(Default)]
pub struct Polls(HashMap<u64, Poll>);

impl Polls {
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The share of the tenant that the poll runs for.
    fn share(&self, state: &ShardState, id: u64) -> Share {
        let first = self.0.get(&id).and_then(|poll| poll.partitions().next());
        first.map_or_else(Share::default, |first| state.share_of(first))
    }

    pub fn start(
        &mut self,
        state: &mut ShardState,
        call: Call,
        request: PollRequest,
    ) -> Result<(), Refusal> {
        super::check_waiting(&mut state.cx, call)?;
        let id = state.cx.ids.allocate();
        let deadline_ms = super::deadline_ms(&state.cx, request.wait_ms);
        let now_ms = state.cx.now().steady_ms;
        for &PollPart { partition, offset, .. } in &request.parts {
            if let Some(partition) = state.partitions.get_mut(&partition) {
                partition.tasks.insert(Task::Poll(id));
                partition.fetchers.note(call.session, offset, offset, deadline_ms, now_ms);
            }
        }
        state.cx.events.fetches(call.session).insert(id);
        state.cx.scheduler.set_timer(deadline_ms, Task::Poll(id));
        self.0.insert(id, Poll { call, request, deadline_ms, read: None, is_hurried: false });
        self.wake(state, id);
        Ok(())
    }

    pub fn wake(&self, state: &mut ShardState, id: u64) {
        let share = self.share(state, id);
        state.cx.scheduler.wake(share, Task::Poll(id));
    }

    /// Makes the session's polls stop waiting for more data.
    pub fn hurry(&mut self, state: &mut ShardState, session: SessionId) {
        for id in state.cx.events.fetches(session).clone() {
            if let Some(poll) = self.0.get_mut(&id) {
                poll.request.min_bytes = 0;
                poll.is_hurried = true;
                self.wake(state, id);
            }
        }
    }

    /// Ends a poll, whether or not it has been answered.
    pub fn remove(&mut self, state: &mut ShardState, id: u64) {
        let (Some(poll), task) = (self.0.remove(&id), Task::Poll(id)) else { return };
        state.cx.scheduler.cancel_timer(poll.deadline_ms, task);
        state.cx.events.forget_task(poll.call.session, task);
        for partition in poll.partitions() {
            state.partitions.get_mut(&partition).map(|found| found.tasks.remove(&task));
        }
    }

    /// Records that the disk read which the poll was waiting for has failed.
    pub fn note_failed_read(&mut self, id: u64, reason: &Refusal) -> Option<()> {
        self.0.get_mut(&id)?.read.as_mut().map(|(_, failure)| *failure = Some(reason.clone()))
    }

    /// Answers the poll if it is ready, and then returns the partitions that were read.
    pub fn run(&mut self, state: &mut ShardState, id: u64) -> Vec<PartitionId> {
        let (share, task, now) = (self.share(state, id), Task::Poll(id), state.cx.now());
        let Some(poll) = self.0.get_mut(&id) else { return Vec::new() };
        let PollEstimate { cached_bytes, parts_with_data, cold, is_urgent } = poll.estimate(state);
        let (session, is_own, cx) = (poll.call.session, poll.request.is_own, &mut state.cx);
        cx.scheduler.work_bytes += 64 * poll.request.parts.len();
        let window_bytes = if is_own { usize::MAX } else { cx.events.poll_window_bytes(share) };
        let has_failed = poll.read.as_ref().is_some_and(|(_, failure)| failure.is_some());
        // A client that lags on one partition is still served that partition, however much data the
        // other partitions have.
        let must_read =
            cached_bytes == 0 || (poll.read.is_none() && cx.reads.is_busy(&cx.scheduler));
        if let Some(&(index, track, offset)) = cold.first().filter(|_| must_read && !has_failed) {
            poll.read_ahead(state, id, window_bytes);
            let partition = &state.partitions[&poll.request.parts[index].partition];
            poll.read = Some((index, None));
            state.cx.read(task, partition, track, offset..Offset::MAX);
            return Vec::new();
        }
        let is_overdue = poll.deadline_ms <= now.steady_ms;
        if !is_urgent
            && !is_overdue
            && cached_bytes < poll.request.min_bytes as usize
            && cold.is_empty()
        {
            return Vec::new();
        }
        let is_starved =
            cached_bytes > 0 && !is_own && !cx.events.has_room_for_poll(session, share, task);
        // Two fetches could each wait for the memory that the other holds on another shard, so a
        // hurried poll stops waiting at its deadline.
        if is_starved && !(poll.is_hurried && is_overdue) {
            return Vec::new();
        }
        let mut room =
            ResponseBudget::new(poll.request.max_bytes, window_bytes, parts_with_data, is_starved);
        let parts = poll.take_all(state, task, &mut room);
        poll.read_ahead(state, id, window_bytes);
        let until_ms = room.throttled_until_ms.filter(|_| room.batches == 0);
        let throttle_ms = until_ms.map_or(0, |at_ms| {
            at_ms.saturating_sub(now.steady_ms).clamp(THROTTLE_MS.start, THROTTLE_MS.end)
        }) as u32;
        let event = poll.call.event(EventKind::Polled(Polled { parts, throttle_ms }));
        state.cx.events.send(session, Event { cost_bytes: room.cost_bytes, ..event });
        self.remove(state, id);
        room.read
    }
}

impl Poll {
    fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.request.parts.iter().map(|part| part.partition)
    }

    fn partition<'a>(&self, state: &'a ShardState, index: usize) -> Result<&'a Partition, Refusal> {
        let id = self.request.parts[index].partition;
        state.check_present(id)?;
        let partition = state.partitions.get(&id).ok_or_else(|| unknown_partition(id))?;
        match &self.read {
            Some((failed, Some(refusal))) if *failed == index => Err(refusal.clone()),
            _ => partition.check_readable().map(|()| &**partition),
        }
    }

    fn estimate(&self, state: &ShardState) -> PollEstimate {
        let (mut estimate, mut batches, isolation) =
            (PollEstimate::default(), 0, self.request.isolation);
        for (index, part) in self.request.parts.iter().enumerate() {
            let partition = self.partition(state, index).ok();
            let is_within = |found: &&Partition| {
                (found.poll_bounds(isolation).start..=found.committed).contains(&part.offset)
            };
            let Some(partition) = partition.filter(is_within) else {
                estimate.is_urgent = true;
                continue;
            };
            let mut next = first_batch(partition, &state.cx.cache, part.offset, isolation);
            // Only aborted messages are left, and the reader gets a placeholder for them.
            estimate.is_urgent |= next.is_none() && part.offset < partition.readable_end(isolation);
            estimate.parts_with_data += usize::from(next.is_some());
            if let Some((offset, EntryLookup::OnDisk(track))) = next {
                estimate.cold.push((index, track, offset));
            }
            while let Some((_, EntryLookup::Entry(entry, _))) = next
                && estimate.cached_bytes < self.request.min_bytes.max(1) as usize
                && batches < ENOUGH_BATCHES
            {
                estimate.cached_bytes += entry.body.len();
                batches += 1;
                next =
                    next_batch(partition, &state.cx.cache, entry.header.offsets().end, isolation);
            }
            estimate.is_urgent |= batches >= ENOUGH_BATCHES
                || estimate.cached_bytes > 0 && matches!(next, Some((_, EntryLookup::OnDisk(_))));
        }
        estimate
    }
}

/// The first offset at or after `offset` that has a record, and where the record is. Returns
/// `None` if there are no more records.
fn next_batch<'a>(
    partition: &Partition,
    cache: &'a Cache,
    mut offset: Offset,
    isolation: Isolation,
) -> Option<(Offset, EntryLookup<'a>)> {
    while offset < partition.readable_end(isolation) {
        match partition.retained.look_for_poll(cache, offset, isolation) {
            EntryLookup::Gone(end) => offset = end,
            found => return Some((offset, found)),
        }
    }
    None
}

/// Like `next_batch`, but for the start of an answer. A repair, or a compaction of format 1,
/// can leave offsets without records at the end. A reader at such an offset gets the last batch
/// again, skips its records, and advances to the end by the batch's offset span. An empty batch
/// would make some clients start over.
fn first_batch<'a>(
    partition: &Partition,
    cache: &'a Cache,
    offset: Offset,
    isolation: Isolation,
) -> Option<(Offset, EntryLookup<'a>)> {
    next_batch(partition, cache, offset, isolation).or_else(|| {
        let end = partition.readable_end(isolation);
        let last = partition.retained.last_record(end).filter(|_| offset < end)?;
        next_batch(partition, cache, last, isolation)
    })
}
