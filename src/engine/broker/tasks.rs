//! Runs the tasks that are ready, and passes the log's commits and answers to whatever waits for
//! them.

use std::ops::Range;

use super::Broker;
use super::requests::Refused;
use crate::engine::context::Context;
use crate::engine::context::log_queue::AfterCommit;
use crate::engine::context::reads::{Read, ReadPurpose};
use crate::engine::context::scheduler::Task;
use crate::engine::fetches::locate;
use crate::engine::partition::delays;
use crate::engine::partition::retained::EntryLookup;
use crate::engine::partition::survivors::Survivors;
use crate::engine::producers::internal::{Directory, PublishOrigin, PublishOutcome, Publisher};
use crate::engine::producers::store;
use crate::engine::retention::backlog_quota;
use crate::engine::scope::{PartitionScope, ShardState};
use crate::engine::subscriptions::queue::{letters, sift};
use crate::engine::subscriptions::{Subscription, allowance, delivery, lifecycle, seek};
use crate::engine::transactions::{
    self, CallOrigin, CallPurpose, Isolation, coordinator, participant,
};
use crate::engine::{EventKind, LogCommand, missing_offset, moves, read_failure};
use crate::format::Entry;
use crate::log::{Answer, LogError, ReadRequest};
use crate::quota::fair::Share;
use crate::types::{Now, Offset, PartitionId, RecordNumber, Refusal};

/// Limits that keep one call of [`Broker::dispatch`] short: the number of tasks run, and the amount
/// of work other than delivery.
const TASKS_PER_CALL: usize = 64;
const WORK_PER_CALL: usize = 512 << 10;
/// The fixed cost of running a task, in bytes, on top of what the task delivers.
const TASK_COST: u64 = 1024;
/// The most deferred requests of one handle that are acted on in one turn.
const REQUESTS_PER_RUN: usize = 256;

impl Broker {
    /// Runs ready tasks and delivers messages, doing a bounded amount of work. Returns whether any
    /// query was sent to the log.
    pub fn dispatch(&mut self, directory: &dyn Directory, now: Now) -> bool {
        self.state.set_time(now);
        while let Some(task) = self.state.cx.scheduler.poll_timer(now.steady_ms) {
            self.wake(task);
        }
        delays::release_due(&mut self.state);
        let done = |cx: &Context| {
            cx.events.delivered_bytes
                + (cx.scheduler.work_bytes + cx.cache.converted_lately_bytes()) as u64
        };
        let mut spent = 0;
        self.state.cx.scheduler.work_bytes = 0;
        for _ in 0..self.state.cx.scheduler.runnable_count().min(TASKS_PER_CALL) {
            let Some((share, task)) = self.state.cx.scheduler.poll_runnable() else { break };
            let before = done(&self.state.cx);
            if let Some(read) = self.run_task(task, directory) {
                self.discard_passed(read);
            }
            let cost = done(&self.state.cx) - before;
            let Context { scheduler, cache, .. } = &mut self.state.cx;
            scheduler.charge(share, (TASK_COST + cost) as usize);
            spent += TASK_COST + cost;
            if cost > 0 {
                scheduler.contention.note(share, now.steady_ms);
            }
            let has_had_turn = scheduler.is_contended && spent >= allowance::TURN_BYTES;
            if has_had_turn || scheduler.work_bytes >= WORK_PER_CALL || cache.has_converted_enough()
            {
                break;
            }
        }
        let (ShardState { partitions, cx, .. }, mut has_asked) = (&mut self.state, false);
        while let Some(query) = cx.reads.poll_query(&mut cx.scheduler, &cx.cache, partitions) {
            cx.log.command(LogCommand::Ask(query));
            has_asked = true;
        }
        cx.cache.shrink();
        has_asked
    }

    /// Gives a task its turn, and returns the partition that it has read, if any.
    fn run_task(&mut self, task: Task, directory: &dyn Directory) -> Option<PartitionId> {
        let state = &mut self.state;
        match task {
            Task::Subscription(id) => {
                let mut scope = state.subscription(id)?;
                let partition = scope.partition.id;
                if seek::is_abandoned(scope.subscription, scope.cx.now()) {
                    return lifecycle::remove(&mut state.partition_or_new(partition), id).and(None);
                }
                let is_ready = scope.subscription.ready_at <= scope.cx.log.committed();
                is_ready.then(|| delivery::run(&mut scope)).and(Some(partition))
            }
            Task::DeadLetters(id) => {
                let mut scope = state.subscription(id)?;
                letters::run(&mut scope, directory).and(Some(scope.partition.id))
            }
            Task::Fetch(id) => self.fetches.run(state, id),
            Task::Transactions(id) => {
                transactions::run(&mut state.partition(id).ok()?);
                None
            }
            Task::Poll(id) => {
                let read = self.polls.run(state, id);
                read.into_iter().for_each(|partition| self.discard_passed(partition));
                None
            }
            Task::Relay(id) => {
                let router = self.producers.relays().router_of(id)?;
                self.producers.run_relay(&mut state.partition(router).ok()?, id, directory);
                None
            }
            Task::Deferred(id) => {
                let (read, now) = (self.deferred.end_wait(state, id), state.cx.now());
                for _ in 0..REQUESTS_PER_RUN {
                    let Some((call, op)) = self.deferred.poll_ready(&mut self.state, id) else {
                        return read;
                    };
                    self.act(call, op, now);
                }
                self.wake(task);
                read
            }
        }
    }

    fn wake(&mut self, task: Task) {
        let partition = match task {
            Task::Subscription(id) | Task::DeadLetters(id) => {
                self.state.subscriptions.get(&id).map(|one| one.partition)
            }
            Task::Relay(id) => self.producers.relays().router_of(id),
            Task::Fetch(id) => self.fetches.request(id).map(|request| request.partition),
            Task::Poll(id) => return self.polls.wake(&mut self.state, id),
            Task::Transactions(id) => Some(id),
            Task::Deferred(_) => None,
        };
        let share = partition.map_or_else(Share::default, |id| self.state.share_of(id));
        self.state.cx.scheduler.wake(share, task);
    }

    pub(super) fn wake_unblocked(&mut self) {
        self.state.cx.events.take_unblocked().into_iter().for_each(|task| self.wake(task));
    }

    /// Ends a task, and tells its clients the reason.
    pub(super) fn fail_task(&mut self, task: Task, reason: &Refusal) {
        match task {
            Task::Subscription(id) => {
                let Some(partition) = self.state.subscriptions.get(&id).map(|one| one.partition)
                else {
                    return;
                };
                lifecycle::evict_consumers(&mut self.state.partition_or_new(partition), id, reason);
            }
            Task::Deferred(id) => {
                self.deferred.end_wait(&mut self.state, id);
                if let Some((call, op)) = self.deferred.pop(id) {
                    self.refuse_deferred(call, Refused::of(&op), reason.clone());
                    self.wake(task);
                }
            }
            Task::DeadLetters(_) | Task::Relay(_) | Task::Transactions(_) => {}
            // When the poll runs, it finds out for itself which of its partitions has failed.
            Task::Poll(_) => self.wake(task),
            Task::Fetch(id) => {
                if let Some(call) = self.fetches.remove(&mut self.state, id) {
                    self.state.cx.answer(call, EventKind::Refused(reason.clone()));
                }
            }
        }
    }

    /// Frees the cached entries that every consumer has passed, so that their buffers are reused
    /// while still in the CPU's caches.
    fn discard_passed(&mut self, id: PartitionId) {
        let Ok(PartitionScope { partition, subscriptions, cx }) = self.state.partition(id) else {
            return;
        };
        // Spread the cost of a scan over as many runs as there are tasks and consumers to scan.
        if let Some(left) = partition.runs_until_scan.checked_sub(1) {
            partition.runs_until_scan = left;
            return;
        }
        let mut consumers = 0;
        let needed = partition.tasks.iter().filter_map(|task| match task {
            Task::Subscription(id) => {
                let Subscription { dispatcher, policy_state, .. } = subscriptions.get(id)?;
                consumers += dispatcher.as_ref().map_or(0, |live| live.consumer_count());
                let sifted = policy_state.as_ref().and_then(|state| state.lowest_needed());
                dispatcher.iter().map(|live| live.lowest_needed()).chain(sifted).min()
            }
            Task::DeadLetters(id) => subscriptions.get(id)?.policy_state.as_ref()?.letters.next(),
            Task::Poll(_) | Task::Fetch(_) | Task::Relay(_) | Task::Transactions(_) => None,
            Task::Deferred(id) => self.deferred.needed(*id),
        });
        let fetched = partition.fetchers.lowest_needed(cx.now().steady_ms);
        let needed = needed.chain(fetched).min().unwrap_or(Offset::MAX);
        partition.runs_until_scan = partition.tasks.len().saturating_sub(1) + consumers / 16;
        partition.retained.tracks().for_each(|track| cx.cache.discard_below(track, needed));
    }

    /// Every record below `committed` is committed, so what waited for those records takes effect.
    pub fn handle_committed(&mut self, committed: RecordNumber, now: Now) {
        self.state.cx.log.set_committed(committed);
        while let Some(action) = self.state.cx.log.poll_committed() {
            let ShardState { partitions, cx, .. } = &mut self.state;
            match action {
                AfterCommit::Publish(entry, size_bytes, since_us) => {
                    let Some(partition) = partitions.get_mut(&entry.header.partition) else {
                        continue;
                    };
                    let span_us = now.steady_us.saturating_sub(since_us);
                    cx.counters.publish_latency.record(span_us);
                    partition.counts.note(|usage| usage.publish_latency.record(span_us));
                    store::publish(partition, cx, entry, size_bytes, now);
                }
                AfterCommit::Review(id) => {
                    partitions.get_mut(&id).into_iter().for_each(|found| cx.touch(found))
                }
                AfterCommit::Send(session, event) => cx.events.send(session, event),
                AfterCommit::Command(command) => cx.log.command(command),
                AfterCommit::Wake(task) => self.wake(task),
                AfterCommit::DeadLetters(id, below) => {
                    self.state
                        .subscription(id)
                        .into_iter()
                        .for_each(|mut scope| letters::handle_committed(&mut scope, below));
                }
            }
        }
    }

    /// Reports the outcome of an internal publish from [`Broker::poll_publish`].
    pub fn handle_published(&mut self, sender: PublishOrigin, published: PublishOutcome, now: Now) {
        self.state.set_time(now);
        match sender.kind {
            Publisher::DeadLetters(id) if let Some(mut scope) = self.state.subscription(id) => {
                letters::handle_published(&mut scope, published);
            }
            Publisher::Relay(id, to)
                if let Ok(mut scope) = self.state.partition(sender.partition) =>
            {
                self.producers.handle_copies_published(&mut scope, id, to, published);
            }
            _ => {}
        }
    }

    /// Reports the answer to a call from [`Broker::poll_transaction_call`].
    pub fn handle_transaction_answer(&mut self, origin: CallOrigin, answer: EventKind, now: Now) {
        self.state.set_time(now);
        let Some(mut scope) = self
            .state
            .partition(origin.partition)
            .ok()
            .filter(|scope| !scope.partition.is_unavailable())
        else {
            return;
        };
        match origin.purpose {
            CallPurpose::End { id, participant, ticket } => {
                coordinator::handle_ended(&mut scope, (id, participant, ticket), &answer)
            }
            CallPurpose::Inquire(id) => participant::finish_inquiry(&mut scope, id, answer),
            CallPurpose::Join { membership, ticket } => {
                let Some(outcome) =
                    participant::finish_joining(&mut scope, membership, ticket, answer)
                else {
                    return;
                };
                let is_waiting = |task: &Task| match task {
                    Task::Deferred(id) => self.deferred.awaits_join(*id, membership),
                    _ => false,
                };
                for task in Vec::from_iter(scope.partition.tasks.iter().copied().filter(is_waiting))
                {
                    match &outcome {
                        Ok(()) => self.wake(task),
                        Err(refusal) => self.fail_task(task, refusal),
                    }
                }
            }
        }
    }

    /// Reports the log's answer to a query.
    pub fn handle_answer(&mut self, answer: Answer) {
        let state = &mut self.state;
        state.cx.reads.note_answer();
        let ticket = match answer {
            Answer::Reads(outcomes) => {
                for (request, outcome) in outcomes {
                    match outcome {
                        Some(entries) => self.finish_read(request, entries),
                        None => self.state.cx.reads.retry(request),
                    }
                }
                return;
            }
            Answer::Entries { ticket, .. }
            | Answer::Time { ticket, .. }
            | Answer::Cut { ticket, .. } => ticket,
        };
        let Some(purpose) = state.cx.reads.take_purpose(ticket) else { return };
        match (purpose, answer) {
            (ReadPurpose::Locate(search), Answer::Time { offset, .. }) => {
                locate::finish(state, ticket, search, offset)
            }
            (ReadPurpose::Search(search), Answer::Cut { cut, .. }) => {
                self.retention.finish_search(search, cut)
            }
            (ReadPurpose::Orphans(pending), Answer::Entries { entries, .. }) => {
                // An unreadable entry must not block retention.
                self.retention.search_for_orphans(
                    &mut state.cx,
                    pending,
                    &entries.unwrap_or_default(),
                )
            }
            (ReadPurpose::Backlog(lookup), Answer::Cut { cut, .. }) => {
                backlog_quota::finish_lookup(state, lookup, cut)
            }
            (ReadPurpose::Compaction, Answer::Entries { entries, .. }) => {
                self.compactions.finish_read(&state.partitions, ticket, entries)
            }
            (
                ReadPurpose::Export { call, partition, export, end },
                Answer::Entries { offset, entries, .. },
            ) => moves::finish_export(state, call, partition, export, offset..end, entries),
            (_, answer) => unreachable!("{answer:?} is not what its ticket asked for"),
        }
    }

    fn finish_read(&mut self, request: ReadRequest, entries: Result<Vec<Entry>, LogError>) {
        let Context { reads, scheduler, .. } = &mut self.state.cx;
        let read = reads.finish(scheduler, request.track, request.offset);
        let Ok(mut scope) = self.state.partition(read.partition) else { return };
        let Some(refusal) = cache_entries(&mut scope, &read, request, entries) else {
            return;
        };
        tracing::error!("{refusal}");
        for task in read.waiting {
            let is_handled = match task {
                Task::Subscription(id) => self
                    .state
                    .subscription(id)
                    .is_some_and(|mut one| sift::pause_after_failed_read(&mut one)),
                Task::DeadLetters(id) => self
                    .state
                    .subscription(id)
                    .and_then(|mut one| letters::retry(&mut one, &refusal))
                    .is_some(),
                Task::Poll(id) => self.polls.note_failed_read(id, &refusal).is_some(),
                Task::Fetch(_) | Task::Deferred(_) | Task::Relay(_) | Task::Transactions(_) => {
                    false
                }
            };
            if !is_handled {
                self.fail_task(task, &refusal);
            }
        }
    }
}

/// Puts the entries of a read in the cache, and continues a poll's read-ahead. Returns the reason if
/// tasks are waiting for the read's first offset, and it could not be read.
fn cache_entries(
    scope: &mut PartitionScope,
    read: &Read,
    request: ReadRequest,
    entries: Result<Vec<Entry>, LogError>,
) -> Option<Refusal> {
    let ReadRequest { track, offset, max_bytes, .. } = request;
    let PartitionScope { partition, subscriptions, cx } = scope;
    let (retained, share) = (&partition.retained, partition.share());
    // If the entries were deleted during the read, the tasks skip them when they run.
    if retained.compacted_track() != Some(track)
        && (retained.track != track || offset < retained.start)
    {
        return None;
    }
    let cached = entries.map_err(|error| read_failure(&partition.name, &error)).map(|entries| {
        entries.into_iter().try_fold(offset, |from, entry| {
            let Range { start, end } = entry.header.offsets();
            cx.counters.cold_read_bytes += entry.body.len() as u64;
            if track.is_compacted() {
                let (entry, survivors) = Survivors::unwrap(entry)?;
                cx.cache.insert_compacted(share, from.min(start), entry, survivors);
            } else {
                cx.cache.insert(share, entry);
            }
            Some(end)
        })
    });
    if let (Ok(Some(end)), false) = (&cached, track.is_compacted()) {
        for id in &read.following {
            if let Some(live) = subscriptions.get_mut(id).and_then(|one| one.dispatcher.as_mut()) {
                live.last_read = Some(offset..*end);
            }
        }
    }
    if let Ok(Some(end)) = cached
        && (offset + 1..partition.visible_end()).contains(&end)
    {
        cx.reads.note_progress(request, end, cx.now().steady_ms);
        if read.ahead_bytes > max_bytes
            && cx.cache.is_half_empty(share)
            && let EntryLookup::OnDisk(next) =
                retained.look_for_poll(&cx.cache, end, Isolation::ReadUncommitted)
        {
            cx.reads.begin_ahead(partition, next, end, read.ahead_bytes - max_bytes);
        }
    }
    let has_failed = cx.cache.get(track, offset).is_none() && !read.waiting.is_empty();
    has_failed.then(|| cached.err().unwrap_or_else(|| missing_offset(&partition.name, offset)))
}
