//! Running the tasks that read partitions, and getting them entries from disk.

use std::ops::Range;

use super::allowance::{self, Allowance};
use super::dispatch::{Progress, Source};
use super::fetch::Locate;
use super::holdings::Look;
use super::post::Directory;
use super::quota;
use super::retention::Search;
use super::{
    Broker, Call, EventKind, LogCommand, SubscriptionId, Task, missing_offset, read_failure, sieve,
};
use crate::log::{Answer, LogError, Query};
use crate::model::fair::Share;
use crate::model::{Entry, Now, Offset, PartitionId, Refusal, TrackId};

/// Tasks run by one call of [`Broker::dispatch`], and what they may do other than deliver, so that a call is short.
const TASKS_PER_CALL: usize = 64;
const WORK_PER_CALL: usize = 512 << 10;
/// What running a task costs beyond what it delivers, as if in bytes.
const TASK_COST: u64 = 1024;
/// Queries at the disk at once.
const MAX_QUERIES: usize = 4;
/// The same while tenants compete, since one's commits wait behind another's reads.
const CONTENDED_QUERIES: usize = 2;

/// A query for the cache.
pub struct Read {
    partition: PartitionId,
    /// They sleep until it has ended.
    waiting: Vec<Task>,
    /// Those that will go on to what follows it, whether or not they wait.
    following: Vec<SubscriptionId>,
    /// It is for a request that has yet to come.
    pub is_ahead: bool,
}

/// What a query is for, when that is not the cache.
pub enum Errand {
    Locate(Locate),
    Search(Search),
    Backlog(quota::Look),
    Compaction,
    Export { call: Call, partition: PartitionId, end: Offset },
}

impl Broker {
    /// Delivers what can be delivered, for a bounded time. Returns whether it has asked the log anything.
    pub fn dispatch(&mut self, directory: &dyn Directory, now: Now) -> bool {
        self.now = now;
        while let Some(&(at_ms, task)) = self.timers.first()
            && at_ms <= now.steady_ms
        {
            self.timers.pop_first();
            self.wake(task);
        }
        self.release_delays(now);
        let mut spent = 0;
        self.work_bytes = 0;
        for _ in 0..self.runnable.len().min(TASKS_PER_CALL) {
            let Some((share, task)) = self.runnable.pop() else { break };
            self.busy.remove(&task);
            let done = |this: &Self| {
                this.outlet.delivered_bytes
                    + (this.work_bytes + this.cache.converted_lately_bytes()) as u64
            };
            let before = done(self);
            let read = match task {
                Task::Subscription(id) => self.run_subscription(id, now),
                Task::Deferred(id) => self.run_deferred(id, now),
                Task::Fetch(id) => self.run_fetch(id, now),
                Task::Poll(id) => self.run_poll(id, now).and(None),
                Task::Letters(id) => self.run_letters(id, directory, now),
                Task::Relay(id) => self.run_relay(id, directory, now).and(None),
            };
            read.into_iter().for_each(|partition| self.discard_passed(partition, now));
            let cost = done(self) - before;
            self.runnable.charge(share, (TASK_COST + cost) as usize);
            spent += TASK_COST + cost;
            if cost > 0 {
                self.rivalry.note(share, now.steady_ms);
            }
            let has_had_turn = self.is_contended && spent >= allowance::TURN_BYTES;
            if has_had_turn || self.work_bytes >= WORK_PER_CALL || self.cache.has_converted_enough()
            {
                break;
            }
        }
        let asked_before = self.queries_asked;
        self.ask_queries();
        self.cache.shrink();
        self.queries_asked > asked_before
    }

    pub(super) fn wake(&mut self, task: Task) {
        if self.busy.insert(task) {
            self.runnable.push_back(self.share_of_task(task), task);
        }
    }

    fn share_of_task(&self, task: Task) -> Share {
        let partition = match task {
            Task::Subscription(id) | Task::Letters(id) => {
                self.subscriptions.get(&id).map(|one| one.partition)
            }
            Task::Relay(id) => self.router_of(id),
            Task::Fetch(id) => self.fetches.get(&id).map(|one| one.request.partition),
            Task::Poll(id) => self.polls.get(&id).and_then(|one| one.partitions().next()),
            Task::Deferred(_) => None,
        };
        partition.map_or_else(Share::default, |id| self.share_of(id))
    }

    pub(super) fn max_queries(&self) -> usize {
        if self.is_contended { CONTENDED_QUERIES } else { MAX_QUERIES }
    }

    pub(super) fn wake_unblocked(&mut self) {
        self.outlet.take_unblocked().into_iter().for_each(|task| self.wake(task));
    }

    /// Returns the partition that it read.
    pub(super) fn run_subscription(&mut self, id: SubscriptionId, now: Now) -> Option<PartitionId> {
        self.end_lingering(id, now);
        let subscription =
            self.subscriptions.get(&id).filter(|found| found.ready_at <= self.committed)?;
        let (task, partition) = (Task::Subscription(id), subscription.partition);
        match if subscription.steward.is_some() {
            self.run_queue(id, now)?
        } else {
            self.deliver(id, now)?
        } {
            Progress::Idle => {}
            Progress::More => self.wake(task),
            Progress::Until(at_ms) => _ = self.timers.insert((at_ms, task)),
            Progress::Needs(track, offsets) => {
                let is_following = offsets.end == Offset::MAX;
                self.read(task, partition, track, offsets)
                    .following
                    .extend(is_following.then_some(id));
            }
        }
        self.read_ahead(id);
        Some(partition)
    }

    /// Runs the subscription's dispatcher, if it has one.
    pub(super) fn deliver(&mut self, id: SubscriptionId, now: Now) -> Option<Progress> {
        let subscription = self.subscriptions.get_mut(&id)?;
        let steward = subscription.steward.as_deref();
        let partition = self.partitions.get_mut(&subscription.partition)?;
        let dispatcher = subscription.dispatcher.as_mut()?;
        // Messages may have been given back since the last run.
        dispatcher.report_unacked(&mut partition.tally);
        let (task, given) = (
            Task::Subscription(id),
            Allowance::of(partition, Some(dispatcher), self.is_contended, now),
        );
        let before = (self.outlet.messages_out, self.outlet.delivered_bytes);
        let mut source = Source {
            task,
            share: partition.share(),
            allowance: given,
            holdings: &partition.holdings,
            compacted_since: None,
            end: steward.map_or(partition.committed, |steward| steward.sifted()),
            stored: !partition.non_persistent,
            splits: subscription.splits,
            now_ms: now.steady_ms,
            cursor: &subscription.cursor,
            delays: dispatcher.kind().honours_delays().then_some(&partition.delays),
            is_paused: dispatcher.kind().allows_cumulative_acks()
                && steward.is_some_and(|steward| steward.resting.runs() > 0),
            resting: steward.map(|steward| &steward.resting),
            cache: &self.cache,
            outlet: &mut self.outlet,
        };
        let dropped = dispatcher.dropped();
        let (progress, skipped) = (dispatcher.run(&mut source), dispatcher.take_skipped());
        if dispatcher.dropped() > dropped {
            partition.counts.add_unread(super::Unread::Gone, dispatcher.dropped() - dropped);
        }
        let is_held_back =
            source.allowance.is_spent() && dispatcher.lowest_needed() < partition.committed;
        let sent = (self.outlet.messages_out - before.0, self.outlet.delivered_bytes - before.1);
        allowance::pay(partition, Some(dispatcher), self.options.core, sent, now);
        dispatcher.report_unacked(&mut partition.tally);
        if is_held_back && given.is_spent() {
            let at_ms = dispatcher.retry.miss(given, id.0 ^ (self.options.core as u64) << 24, now);
            self.timers.extend(at_ms.map(|at_ms| (at_ms, task)));
            partition.counts.note(|usage| usage.dispatch_waits += u64::from(at_ms.is_some()));
        } else {
            dispatcher.retry.succeed();
        }
        if subscription.takes_acks {
            self.apply_acks(id, 0, skipped);
        } else if steward.is_some() {
            // What a filter has passed over would otherwise pile up between the messages that were sent.
            subscription.cursor.ack(0..dispatcher.lowest_needed());
        }
        Some(if progress == Progress::Idle && is_held_back && !given.is_spent() {
            Progress::More
        } else {
            progress
        })
    }

    /// Puts the task to sleep until the first of `offsets` is in the cache. More of them may come too.
    pub(super) fn read(
        &mut self,
        task: Task,
        partition: PartitionId,
        track: TrackId,
        offsets: Range<Offset>,
    ) -> &mut Read {
        self.busy.insert(task);
        let read = self.begin_read(partition, track, offsets);
        read.waiting.push(task);
        read
    }

    pub(super) fn begin_read(
        &mut self,
        partition: PartitionId,
        track: TrackId,
        offsets: Range<Offset>,
    ) -> &mut Read {
        let Range { start: offset, end: until } = offsets;
        let share = self.share_of(partition);
        self.reads.entry((track, offset)).or_insert_with(|| {
            self.queries.push_back(share, Query::Entries { track, offset, until, ticket: None });
            Read { partition, waiting: Vec::new(), following: Vec::new(), is_ahead: false }
        })
    }

    /// Keeps the disk busy while a subscription works through a backlog, unless others need it or the cache.
    fn read_ahead(&mut self, id: SubscriptionId) -> Option<()> {
        let subscription = self.subscriptions.get_mut(&id)?;
        let (partition, dispatcher) = (subscription.partition, subscription.dispatcher.as_mut()?);
        let next = dispatcher.next_offset();
        let offset = dispatcher
            .last_read
            .take_if(|last| last.start < next)
            .filter(|last| next <= last.end)?
            .end;
        let found = self.partitions.get(&partition).filter(|found| offset < found.committed)?;
        if self.reads.len() < self.max_queries()
            && self.cache.is_half_empty(found.share())
            && let Look::OnDisk(track) = found.holdings.look(&self.cache, offset, None)
        {
            self.begin_read(partition, track, offset..Offset::MAX).following.push(id);
        }
        Some(())
    }

    /// Queues the query that `query` makes of a new ticket, and returns that.
    pub(super) fn run_errand(&mut self, errand: Errand, query: impl FnOnce(u64) -> Query) -> u64 {
        let ticket = self.new_id();
        // There is one of each at a time. Behind every consumer's read, they could not keep up.
        match &errand {
            Errand::Search(_) | Errand::Backlog(_) | Errand::Compaction => {
                self.queries.push_front(Share::default(), query(ticket))
            }
            Errand::Locate(locate) => {
                self.queries.push_back(self.share_of(locate.partition), query(ticket))
            }
            Errand::Export { partition, .. } => {
                self.queries.push_back(self.share_of(*partition), query(ticket))
            }
        }
        self.errands.insert(ticket, errand);
        ticket
    }

    /// Gives the disk its next queries, leaving out those that nobody needs any more.
    pub(super) fn ask_queries(&mut self) {
        while self.queries_asked < self.max_queries()
            && let Some((share, query)) = self.queries.pop()
        {
            match query {
                Query::Time { ticket, .. } if !self.errands.contains_key(&ticket) => {}
                Query::Entries { track, offset, ticket: None, .. }
                    if !self.is_wanted(track, offset) =>
                {
                    self.resume_readers(track, offset);
                }
                _ => {
                    self.queries_asked += 1;
                    // A search costs far less than a read, and quotas must keep up.
                    self.queries
                        .charge(share, if matches!(query, Query::Cut { .. }) { 1 } else { 64 });
                    self.commands.push_back(LogCommand::Ask(query));
                }
            }
        }
    }

    fn is_wanted(&self, track: TrackId, offset: Offset) -> bool {
        let Read { partition, waiting, following, is_ahead } = &self.reads[&(track, offset)];
        let is_live =
            |task| self.partitions.get(partition).is_some_and(|found| found.tasks.contains(&task));
        let mut tasks =
            waiting.iter().copied().chain(following.iter().copied().map(Task::Subscription));
        self.cache.get(track, offset).is_none() && (*is_ahead || tasks.any(is_live))
    }

    /// They go ahead of the others, so that the entries are used before the cache next shrinks.
    fn resume_readers(&mut self, track: TrackId, offset: Offset) -> Read {
        let read = self.reads.remove(&(track, offset)).expect("it lasts until its query has ended");
        let share = self.share_of(read.partition);
        read.waiting.iter().rev().for_each(|task| self.runnable.push_front(share, *task));
        read
    }

    pub fn handle_answer(&mut self, answer: Answer) {
        self.queries_asked -= 1;
        self.counters.damaged_reads += u64::from(answer.has_met_damage());
        let ticket = match answer {
            Answer::Entries { track, offset, ticket: None, entries } => {
                return self.finish_read(track, offset, entries);
            }
            Answer::Entries { ticket: Some(ticket), .. }
            | Answer::Time { ticket, .. }
            | Answer::Cut { ticket, .. } => ticket,
        };
        match (self.errands.remove(&ticket), answer) {
            (None, _) => {}
            (Some(Errand::Locate(locate)), Answer::Time { offset, .. }) => {
                self.finish_locate(ticket, locate, offset)
            }
            (Some(Errand::Search(search)), Answer::Cut { cut, .. }) => {
                self.reviews.finish_search(search, cut)
            }
            (Some(Errand::Backlog(look)), Answer::Cut { cut, .. }) => self.finish_look(look, cut),
            (Some(Errand::Compaction), Answer::Entries { entries, .. }) => {
                self.finish_compaction_read(ticket, entries)
            }
            (
                Some(Errand::Export { call, partition, end }),
                Answer::Entries { offset, entries, .. },
            ) => self.finish_export(call, partition, offset..end, entries),
            (_, answer) => unreachable!("{answer:?} is not what its ticket asked for"),
        }
    }

    fn finish_read(
        &mut self,
        track: TrackId,
        offset: Offset,
        entries: Result<Vec<Entry>, LogError>,
    ) {
        let Read { partition: id, waiting, following, .. } = self.resume_readers(track, offset);
        let Some(partition) = self.partitions.get(&id) else { return };
        // What has gone since it was asked for is stepped over when the tasks run.
        let holdings = &partition.holdings;
        if holdings.compacted_track() != Some(track)
            && (holdings.track != track || offset < holdings.start)
        {
            return;
        }
        let cached =
            entries.map_err(|error| read_failure(&partition.name, &error)).map(|entries| {
                entries.into_iter().try_fold(offset, |from, entry| {
                    let Range { start, end } = entry.header.offsets();
                    self.counters.cold_read_bytes += entry.body.len() as u64;
                    if track.is_compacted() {
                        let (entry, remains) = sieve::unwrap(entry)?;
                        self.cache.insert_compacted(
                            partition.share(),
                            from.min(start),
                            entry,
                            remains.kept.into(),
                        );
                    } else {
                        self.cache.insert(partition.share(), entry);
                    }
                    Some(end)
                })
            });
        if let (Ok(Some(end)), false) = (&cached, track.is_compacted()) {
            for id in following {
                self.subscriptions
                    .get_mut(&id)
                    .and_then(|one| one.dispatcher.as_mut())
                    .into_iter()
                    .for_each(|one| one.last_read = Some(offset..*end));
            }
        }
        if self.cache.get(track, offset).is_none() && !waiting.is_empty() {
            let refusal = cached.err().unwrap_or_else(|| missing_offset(&partition.name, offset));
            tracing::error!("{refusal}");
            for task in waiting {
                if !self.rest_after_failed_read(task, &refusal) {
                    self.fail_task(task, &refusal);
                }
            }
        }
    }

    /// Ends a task, and tells whoever it served why.
    pub(super) fn fail_task(&mut self, task: Task, reason: &Refusal) {
        match task {
            Task::Subscription(id) => {
                for (session, handle) in self.consumers_of(id) {
                    self.evict(session, handle, reason.clone());
                }
            }
            Task::Deferred(id) => self.fail_deferred(id, reason),
            Task::Letters(_) | Task::Relay(_) => {}
            // It finds out which of its partitions that is.
            Task::Poll(_) => self.wake(task),
            Task::Fetch(id) => {
                if let Some(fetch) = self.remove_fetch(id) {
                    self.outlet.send(
                        fetch.call.session,
                        fetch.call.event(EventKind::Refused(reason.clone())),
                    );
                }
            }
        }
    }

    /// Frees the entries that every consumer has passed. Their buffers are then reused while they
    /// are still in the CPU's caches.
    pub(super) fn discard_passed(&mut self, id: PartitionId, now: Now) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        // Looking at every task is paid for by as many runs.
        partition.runs += 1;
        if partition.runs < partition.tasks.len() || now.steady_ms < partition.fetched_until_ms {
            return;
        }
        partition.runs = 0;
        let needed = partition.tasks.iter().filter_map(|task| match task {
            Task::Subscription(id) => {
                let subscription = self.subscriptions.get(id)?;
                let sifted = subscription.steward.as_ref().map(|steward| steward.sifted());
                subscription
                    .dispatcher
                    .as_ref()
                    .map(|live| live.lowest_needed())
                    .into_iter()
                    .chain(sifted)
                    .min()
            }
            Task::Letters(id) => self.subscriptions.get(id)?.steward.as_ref()?.letters.next(),
            Task::Poll(_) => Some(0),
            Task::Relay(_) => None,
            Task::Fetch(id) => Some(self.fetches.get(id)?.request.offset),
            Task::Deferred(id) => self.deferred.needed(*id),
        });
        let needed = needed.min().unwrap_or(Offset::MAX);
        partition.holdings.tracks().for_each(|track| self.cache.discard_below(track, needed));
    }
}
