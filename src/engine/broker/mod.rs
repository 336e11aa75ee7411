//! [`Broker`], which joins the engine's concerns. It passes each input to the concern that it is
//! for, and orders the steps of a change that spans concerns, such as a move.

mod admin;
mod deferred;
mod partitions;
mod requests;
mod tasks;

use std::sync::Arc;

use crate::engine::compaction::Compactions;
use crate::engine::context::Context;
use crate::engine::context::log_queue::LogQueue;
use crate::engine::context::usage::Usages;
use crate::engine::fetches::Fetches;
use crate::engine::fetches::poll::Polls;
use crate::engine::moves::Moves;
use crate::engine::persistence::checkpoint;
use crate::engine::persistence::checkpoint_writer::CheckpointPiece;
use crate::engine::persistence::journal::Change;
use crate::engine::producers::Producers;
use crate::engine::producers::internal::{InternalPublish, PublishOrigin};
use crate::engine::retention::{Retention, backlog_quota};
use crate::engine::scope::ShardState;
use crate::engine::subscriptions::join::ConsumerAdmission;
use crate::engine::subscriptions::seek;
use crate::engine::transactions::{CallOrigin, TransactionCall};
use crate::engine::{
    BrokerCounters, BrokerOptions, Call, Event, EventKind, LogCommand, PrefetchQueues, SessionId,
    Stamp, Usage,
};
use crate::log::{Sizes, StateChange};
use crate::quota::fair::ContentionDetector;
use crate::types::{Now, Refusal};
use deferred::Deferred;

/// The state machine of one shard. Give it inputs with `handle_*`, in any order. Then call
/// [`Broker::maintain`] and [`Broker::dispatch`], and drain [`Broker::poll_command`],
/// [`Broker::poll_publish`], [`Broker::poll_transaction_call`] and [`Broker::poll_event`].
/// Repeat while [`Broker::has_work`].
pub struct Broker {
    pub(super) state: ShardState,
    pub(super) producers: Producers,
    consumers: ConsumerAdmission,
    fetches: Fetches,
    pub(super) polls: Polls,
    deferred: Deferred,
    retention: Retention,
    pub(super) compactions: Compactions,
    moves: Moves,
    usages: Usages,
    stamp: Option<Stamp>,
}

impl Broker {
    pub(super) fn new(state: ShardState, stamp: Option<Stamp>) -> Self {
        Self {
            producers: Producers::new(&state.cx.options),
            state,
            consumers: ConsumerAdmission::default(),
            fetches: Fetches::default(),
            polls: Polls::default(),
            deferred: Deferred::default(),
            retention: Retention::default(),
            compactions: Compactions::default(),
            moves: Moves::default(),
            usages: Usages::default(),
            stamp,
        }
    }

    /// Drops the broker, but for its partitions and subscriptions. Each step of the result drops one of those.
    pub fn into_remains(self) -> impl Iterator<Item = ()> {
        let ShardState { partitions, subscriptions, .. } = self.state;
        subscriptions.into_values().map(drop).chain(partitions.into_values().map(drop))
    }

    /// Reports that deliveries with this total [`Event::cost_bytes`] have been written to the
    /// session's socket.
    pub fn handle_written(&mut self, session: SessionId, cost_bytes: usize) {
        self.state.cx.events.refund(session, cost_bytes);
        self.wake_unblocked();
    }

    /// Refuses sends with `reason` until this method is called with `None`.
    pub fn handle_pause(&mut self, reason: Option<Refusal>) {
        self.state.cx.log.set_paused(reason);
        self.state.cx.growth.note_disk_full();
    }

    /// Reports that the broker was stalled for `pause_ms`, and has not yet read what its consumers
    /// sent during the stall.
    pub fn handle_resumed(&mut self, pause_ms: u64, now: Now) {
        const MAX_CATCH_UP_MS: u64 = 2000;
        let ShardState { subscriptions, cx, .. } = &mut self.state;
        cx.clock.catching_up_until_ms = now.steady_ms + pause_ms.min(MAX_CATCH_UP_MS);
        seek::extend_lingering(subscriptions, &mut cx.scheduler, pause_ms);
    }

    /// Sets the prefetch queues. A client's consumers may be on any shards, so every shard must be
    /// given the same queues before any consumer joins.
    pub fn share_prefetch_queues(&mut self, queues: Arc<PrefetchQueues>) {
        self.consumers.prefetch_queues = queues;
    }

    /// Applies new budgets, for when the core has to divide its memory with another shard.
    pub fn handle_options(&mut self, options: BrokerOptions) {
        self.state.cx.cache.max_bytes = options.cache_bytes;
        self.state.cx.events.max_bytes = options.send_bytes;
        self.state.cx.options = options;
    }

    /// Sets whether tenants compete for the core. While they do, turns are short and few disk reads
    /// are in flight.
    pub fn handle_contention(&mut self, is_contended: bool) {
        self.state.cx.scheduler.is_contended = is_contended;
    }

    /// Returns the record of which tenants have had messages accepted or delivered.
    pub fn contention(&self) -> ContentionDetector {
        self.state.cx.scheduler.contention
    }

    /// Applies TTL and retention, and advances compaction, doing a bounded amount of work.
    pub fn maintain(&mut self, now: Now, sizes: &dyn Sizes) {
        let state = &mut self.state;
        state.set_time(now);
        self.retention.run(state, &mut self.compactions, sizes);
        self.producers.histories.enforce_limit(&mut state.partitions, state.cx.options.max_handles);
        self.consumers.reconnecting.expire(now.steady_ms);
        self.compactions.run(state);
        backlog_quota::start_lookups(state);
    }

    pub fn has_work(&self) -> bool {
        let cx = &self.state.cx;
        cx.scheduler.runnable_count() > 0
            || cx.log.has_commands()
            || cx.events.has_events()
            || !cx.publishes.is_empty()
            || !cx.transaction_calls.is_empty()
            || cx.reads.has_work(&cx.scheduler)
            || cx.backlog_checks.has_work()
            || cx.delays.has_work()
            || self.retention.has_work(&cx.reviews)
            || self.compactions.has_work(cx.log.committed())
    }

    /// When [`Broker::dispatch`] next has something to do, if nothing else happens.
    pub fn deadline_ms(&self) -> Option<u64> {
        let Context { scheduler, delays, reviews, .. } = &self.state.cx;
        [scheduler.deadline_ms(), delays.deadline_ms(), reviews.deadline_ms()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn poll_command(&mut self) -> Option<LogCommand> {
        self.state.cx.log.poll_command()
    }

    pub fn poll_event(&mut self) -> Option<(SessionId, Event)> {
        self.state.cx.events.poll_event()
    }

    /// Returns the next internal publish to carry. Each must be answered with
    /// [`Broker::handle_published`].
    pub fn poll_publish(&mut self) -> Option<(PublishOrigin, InternalPublish)> {
        self.state.cx.publishes.pop()
    }

    /// Returns the next call to carry between a transaction's coordinator and a participant. Each must be answered
    /// with [`Broker::handle_transaction_answer`].
    pub fn poll_transaction_call(&mut self) -> Option<(CallOrigin, TransactionCall)> {
        self.state.cx.transaction_calls.pop_front()
    }

    /// How far the engine has appended, and how far it has been told of commits.
    pub fn log(&self) -> &LogQueue {
        &self.state.cx.log
    }

    /// The size of the entries that a compaction has made, and that wait for room in the log.
    pub fn wanted_room(&self) -> Option<usize> {
        self.compactions.wanted_room()
    }

    /// Reports whether the log has the room that [`Broker::wanted_room`] asked for.
    pub fn handle_room(&mut self, has_room: bool) {
        if has_room {
            self.compactions.handle_room(&mut self.state.cx.log);
        } else {
            self.compactions.handle_no_room();
        }
    }

    /// Encodes, in one call, the state that results from all the records appended so far.
    pub fn encode_state(&self) -> Vec<u8> {
        checkpoint::encode(&self.state, self.stamp)
    }

    /// Begins a checkpoint of the state that results from all the records appended so far. The
    /// previous checkpoint must have returned its last piece.
    pub fn begin_checkpoint(&mut self) {
        self.state.begin_checkpoint(self.stamp);
        self.state.cx.growth.note_checkpoint();
        self.producers.histories.begin_recount();
    }

    pub fn is_checkpointing(&self) -> bool {
        self.state.is_checkpointing()
    }

    /// Encodes the next piece of the checkpoint in progress, if there is one.
    pub fn poll_checkpoint(&mut self, now: Now) -> Option<CheckpointPiece> {
        let histories = &mut self.producers.histories;
        let piece =
            self.state.continue_checkpoint(|scope| histories.expire(scope.partition, now))?;
        if piece.is_last {
            histories.end_recount();
        }
        Some(piece)
    }

    /// Returns how the state has changed since the last checkpoint.
    pub fn take_state_change(&mut self) -> StateChange {
        self.state.cx.growth.take_change()
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }

    pub fn handle_stamp(&mut self, stamp: Stamp) {
        if self.stamp.replace(stamp) != Some(stamp) {
            self.state.cx.log.append(Change::Stamp(stamp));
        }
    }

    /// The last reading of the wall clock that the shard stored. In format 1 this is the time of
    /// the shard's latest message.
    pub fn last_ran_ms(&self) -> u64 {
        self.state.cx.clock.wall_ms()
    }

    /// Warns each session whose queued deliveries hold memory that other sessions are waiting for.
    pub fn warn_hoarders(&mut self) {
        for session in self.state.cx.events.hoarders() {
            self.state.cx.answer(Call::unasked(session, 0), EventKind::Hoarding);
        }
    }

    /// Returns each namespace's usage, with the id of the namespace's account.
    pub fn usages(&self) -> Vec<(u32, Usage)> {
        self.usages.all()
    }

    /// The records of the members of the shard's groups, as of the last [`Op::StoreMembers`](crate::engine::Op).
    pub fn member_records(&self) -> impl Iterator<Item = (&String, &bytes::Bytes)> {
        self.state.members.iter()
    }

    pub fn counters(&self) -> BrokerCounters {
        let Context { events, cache, counters, .. } = &self.state.cx;
        BrokerCounters {
            messages_out: events.messages_out,
            delivered_bytes: events.delivered_bytes,
            cache_bytes: cache.size_bytes() as u64,
            send_queue_bytes: events.queued_bytes() as u64,
            ..*counters
        }
    }
}
