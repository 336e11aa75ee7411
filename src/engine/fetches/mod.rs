//! Reading without a subscription. This file has the fetch of one partition from an offset, which
//! waits for messages if there are none yet.

pub mod locate;
pub mod poll;
pub mod watches;

use foldhash::HashMap;

use crate::engine::context::Context;
use crate::engine::context::cache::Readable;
use crate::engine::context::scheduler::Task;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::allowance::{self, Allowance, Retry};
use crate::engine::subscriptions::dispatch::Bookmark;
use crate::engine::{Call, Delivery, Event, EventKind, FetchRequest};
use crate::format::batch;
use crate::types::{ErrorCode, Offset, PartitionId, Refusal};

const MAX_FETCHES_PER_SESSION: usize = 10_000;

pub const MAX_WAIT_MS: u32 = 60_000;
/// How long past its own deadline a fetch waits for a rate limit before it gets an empty answer.
const RATE_WAIT_MS: u64 = 1000;
const MAX_RUNS: usize = 1024;

pub struct Fetch {
    call: Call,
    request: FetchRequest,
    deadline_ms: u64,
    retry: Retry,
}

/// Limits the fetches and searches that one session may have waiting.
fn check_waiting(cx: &mut Context, call: Call) -> Result<(), Refusal> {
    if cx.events.fetches(call.session).len() < MAX_FETCHES_PER_SESSION {
        return Ok(());
    }
    let message = format!(
        "a connection may have {MAX_FETCHES_PER_SESSION} fetches and searches waiting; try again"
    );
    Err(Refusal::new(ErrorCode::Unavailable, message))
}

/// A shard's waiting fetches, by id.
#[derive(Default)]
pub struct Fetches(HashMap<u64, Fetch>);

impl Fetches {
    pub fn request(&self, id: u64) -> Option<&FetchRequest> {
        self.0.get(&id).map(|fetch| &fetch.request)
    }

    pub fn start(
        &mut self,
        state: &mut ShardState,
        call: Call,
        mut request: FetchRequest,
    ) -> Result<(), Refusal> {
        if request.max_messages == 0 {
            return Err(Refusal::malformed("a fetch must allow at least one message"));
        }
        check_waiting(&mut state.cx, call)?;
        let PartitionScope { partition, cx, .. } = state.stored_partition(request.partition)?;
        partition.check_readable()?;
        let (id, deadline_ms) = (cx.ids.allocate(), deadline_ms(cx, request.wait_ms));
        request.offset = partition.first_position(request.offset).min(request.offset);
        partition.tasks.insert(Task::Fetch(id));
        let (offset, now_ms) = (request.offset, cx.now().steady_ms);
        partition.fetchers.note(call.session, offset, offset, deadline_ms, now_ms);
        cx.events.fetches(call.session).insert(id);
        cx.scheduler.set_timer(deadline_ms, Task::Fetch(id));
        cx.scheduler.wake(partition.share(), Task::Fetch(id));
        self.0.insert(id, Fetch { call, request, deadline_ms, retry: Retry::default() });
        Ok(())
    }

    /// Ends a fetch without answering it, and returns its call.
    pub fn remove(&mut self, state: &mut ShardState, id: u64) -> Option<Call> {
        let (fetch, task) = (self.0.remove(&id)?, Task::Fetch(id));
        state.cx.scheduler.cancel_timer(fetch.deadline_ms, task);
        state.cx.events.forget_task(fetch.call.session, task);
        state.partitions.get_mut(&fetch.request.partition).map(|found| found.tasks.remove(&task));
        Some(fetch.call)
    }

    /// Answers the fetch if it is ready, and then returns the partition that was read.
    pub fn run(&mut self, state: &mut ShardState, id: u64) -> Option<PartitionId> {
        let Fetch { call, request, deadline_ms, retry } = self.0.get_mut(&id)?;
        let (call, mut left, task) = (*call, *request, Task::Fetch(id));
        let PartitionScope { partition, cx, .. } = state.partition(left.partition).ok()?;
        let (retained, share, now) = (&partition.retained, partition.share(), cx.now());
        let (track, end_offset) = (retained.track, partition.visible_end());
        let given = Allowance::of(partition, None, cx.scheduler.is_contended, now);
        left.offset = retained.next_kept(left.offset).min(end_offset.max(left.offset));
        let until = retained.kept_until(left.offset).min(end_offset);
        if left.offset >= end_offset {
            if now.steady_ms < *deadline_ms {
                return None;
            }
        } else if given.is_spent() {
            if now.steady_ms < *deadline_ms + RATE_WAIT_MS {
                cx.scheduler.set_timer(retry.miss(given, id, now)?, task);
                return None;
            }
        } else if !cx.events.has_room(call.session, share, task) {
            return None;
        } else if cx.cache.get(track, left.offset).is_none() {
            cx.read(task, partition, track, left.offset..Offset::MAX);
            return None;
        }

        let (mut runs, mut cost_bytes) = (Vec::new(), 0);
        left.max_messages = given.messages.min(left.max_messages.into()) as u32;
        left.max_bytes = given.size_bytes.min(left.max_bytes.into()) as u32;
        let before = (cx.events.messages_out, cx.events.delivered_bytes);
        while runs.len() < MAX_RUNS
            && !given.is_spent()
            && left.offset < until
            && (runs.is_empty()
                || cx.events.has_room(call.session, share, task)
                    && !cx.cache.has_converted_enough())
            && let Some(entry) =
                cx.cache.get(track, left.offset).map(|found| cx.cache.readable(found))
            && let Some(run) = take_run(entry, &mut left, runs.is_empty())
        {
            cost_bytes += cx.events.charge(
                call.session,
                run.count.into(),
                run.body.len(),
                entry.entry.footprint,
            );
            runs.push(run);
        }
        let sent = (cx.events.messages_out - before.0, cx.events.delivered_bytes - before.1);
        allowance::pay(partition, None, cx.options.core, sent, now);
        let now_ms = now.steady_ms;
        partition.fetchers.note(call.session, request.offset, left.offset, now_ms, now_ms);
        let fetched = EventKind::Fetched { runs, next_offset: left.offset, end_offset };
        cx.events.send(call.session, Event { cost_bytes, ..call.event(fetched) });
        self.remove(state, id);
        Some(left.partition)
    }
}

fn deadline_ms(cx: &Context, wait_ms: u32) -> u64 {
    cx.now().steady_ms + u64::from(wait_ms.min(MAX_WAIT_MS))
}

/// Takes as much of the entry as `left` allows, and subtracts that amount from `left`. The first
/// message of an answer is taken whatever its size, or a small limit would block a reader forever.
fn take_run(entry: Readable<'_>, left: &mut FetchRequest, is_first: bool) -> Option<Delivery> {
    let most = left.max_messages.min(batch::MAX_BATCH_MESSAGES);
    let end = entry.entry.header.offsets().end.min(left.offset + u64::from(most));
    let mut body = Bookmark::default().slice(entry, left.offset..end);
    let mut count = (end - left.offset) as u32;
    if body.len() > left.max_bytes as usize {
        let mut size_bytes = 0;
        count = 0;
        loop {
            let longer = size_bytes + batch::prefix_len(&body[size_bytes..], 1);
            if longer == size_bytes
                || (longer > left.max_bytes as usize && !(is_first && count == 0))
            {
                break;
            }
            size_bytes = longer;
            count += 1;
        }
        body.truncate(size_bytes);
    }
    let first_offset = left.offset;
    left.offset += u64::from(count);
    left.max_messages -= count;
    left.max_bytes = left.max_bytes.saturating_sub(body.len() as u32);
    (count > 0).then(|| entry.delivery(first_offset..left.offset, body, 0))
}
