//! Routes a connection's input to its shard: directly if the shard is on this core, otherwise
//! through the owning core's inbox. So correctness never depends on which core a client is on.

use std::sync::Arc;
use std::task::Context;

use foldhash::HashMap;

use super::coordinators::Coordinators;
use super::forwarder::{Addresses, Forwarder, Sender};
use super::guests::Guests;
use super::message::{CoreStats, Forwarded, Input, Message, ShardWork};
use super::outgoing::Outgoing;
use super::transaction_calls;
use super::tunnels::Tunnels;
use crate::catalog::View;
use crate::catalog::members::between_brokers;
use crate::engine::internal::InternalPublish;
use crate::engine::{Event, EventKind, Op, Request, SessionId, Usage};
use crate::log::LogError;
use crate::quota::Budgets;
use crate::quota::fair::ContentionDetector;
use crate::runtime::clock;
use crate::server::Shared;
use crate::server::shard::{LocalShard, Started};
use crate::types::{ErrorCode, Now, Refusal, ShardId};

/// Session serials below this value are internal, and no connection has one. Calls from other
/// threads use 0. Posts use the target tenant's number, so that they take turns for the log as that
/// tenant's producers do.
const OWN_SERIALS: u64 = 1 << 32;

type Call = Box<dyn FnOnce(EventKind) + Send>;

pub struct RequestRouter {
    pub core: usize,
    pub shared: Arc<Shared>,
    pub catalog: View,
    pub shards: Vec<LocalShard>,
    /// The index of each shard in `shards`.
    shard_indexes: HashMap<ShardId, usize>,
    pub stats: CoreStats,
    /// Once set, no request is taken.
    pub stopping: bool,
    pub outgoing: Outgoing,
    pub forwarder: Forwarder,
    pub coordinators: Coordinators,
    pub tunnels: Tunnels,
    pub guests: Guests,
    /// The connections that may have topic watchers, by slot.
    pub topic_watchers: HashMap<usize, SessionId>,
    calls: HashMap<u64, (ShardId, Call)>,
    next_call: u64,
    /// Shards that accept no more requests, and are removed once they have answered their pending
    /// requests.
    closing: HashMap<ShardId, Box<dyn FnOnce(()) + Send>>,
    /// The usage of removed shards, kept so that no counter decreases.
    past_usages: HashMap<u32, Usage>,
    replica_count: usize,
}

impl RequestRouter {
    pub fn new(core: usize, shared: Arc<Shared>, mut shards: Vec<LocalShard>) -> Self {
        let stats = CoreStats { core, cpu: shared.config.cores[core].cpu, ..CoreStats::default() };
        let mut catalog = shared.catalog.view();
        shards.iter_mut().for_each(|shard| shard.introduce_all(catalog.latest()));
        shared.places.set_shards(core, shards.len());
        Self {
            core,
            coordinators: Coordinators::new(shared.clone()),
            outgoing: Outgoing::new(shared.inboxes.len()),
            shared,
            catalog,
            shard_indexes: shards.iter().map(|shard| shard.id).zip(0..).collect(),
            shards,
            stats,
            stopping: false,
            forwarder: Forwarder::default(),
            tunnels: Tunnels::default(),
            guests: Guests::default(),
            topic_watchers: HashMap::default(),
            calls: HashMap::default(),
            next_call: 1,
            closing: HashMap::default(),
            past_usages: HashMap::default(),
            replica_count: 0,
        }
    }

    pub fn has_shard(&self, shard: ShardId) -> bool {
        self.shard_indexes.contains_key(&shard)
    }

    pub fn shard(&self, shard: ShardId) -> Option<&LocalShard> {
        Some(&self.shards[*self.shard_indexes.get(&shard)?])
    }

    pub fn shard_mut(&mut self, shard: ShardId) -> Option<&mut LocalShard> {
        Some(&mut self.shards[*self.shard_indexes.get(&shard)?])
    }

    /// Sets how many shards have a replica on this core, whether it leads or follows.
    pub fn set_replica_count(&mut self, count: usize) {
        self.replica_count = count;
        self.divide_resources();
    }

    pub fn add_shard(&mut self, shard: LocalShard) {
        let id = shard.id;
        self.add_unintroduced(shard);
        self.introduce_some(id, usize::MAX);
    }

    /// The shard follows the catalog's changes from now on. Call [`RequestRouter::introduce_some`] before it serves.
    pub fn add_unintroduced(&mut self, mut shard: LocalShard) {
        shard.begin_introductions();
        self.coordinators.start(&shard, self.catalog.latest(), clock::steady_ms());
        self.shards.push(shard);
        self.divide_resources();
    }

    /// Returns whether the shard's introductions have ended.
    pub fn introduce_some(&mut self, id: ShardId, count: usize) -> bool {
        let shard = &mut self.shards[self.shard_indexes[&id]];
        shard.introduce_some(count, self.catalog.latest());
        shard.is_introduced()
    }

    /// Starts the group coordinators of the shards that the core has opened at its start.
    pub fn start_coordinators(&mut self) {
        for shard in &self.shards {
            self.coordinators.start(shard, self.catalog.latest(), clock::steady_ms());
        }
    }

    /// Takes a shard's groups back to what the shard has stored.
    pub fn restart_coordinator(&mut self, id: ShardId) {
        self.coordinators.stop(id);
        if let Some(index) = self.shard_indexes.get(&id) {
            self.coordinators.start(
                &self.shards[*index],
                self.catalog.latest(),
                clock::steady_ms(),
            );
        }
    }

    /// Starts a graceful close of the shard. `reply` is called once the shard has been removed.
    pub fn begin_closing(&mut self, shard: ShardId, reply: Box<dyn FnOnce(()) + Send>) {
        let Some(index) = self.shard_indexes.get(&shard) else { return reply(()) };
        self.shards[*index].log.close();
        self.closing.insert(shard, reply);
    }

    pub fn remove_settled(&mut self) {
        let is_done = |shard: &&LocalShard| {
            self.closing.contains_key(&shard.id) && shard.is_settled() && !shard.has_work()
        };
        if !self.closing.is_empty() {
            Vec::from_iter(self.shards.iter().filter(is_done).map(|shard| shard.id))
                .into_iter()
                .for_each(|id| drop(self.remove_shard(id)));
        }
    }

    /// Removes a shard at once. Its unanswered requests may or may not be stored.
    pub fn remove_shard(&mut self, id: ShardId) -> Option<LocalShard> {
        let removed = self.shard_indexes.get(&id).map(|index| self.shards.swap_remove(*index));
        if let Some(shard) = &removed {
            shard.broker.usages().iter().for_each(|(account, usage)| {
                *self.past_usages.entry(*account).or_default() += usage
            });
            self.divide_resources();
        }
        self.coordinators.stop(id);
        self.guests.remove_shard(id);
        let unknown = Refusal { code: ErrorCode::OutcomeUnknown, ..between_brokers(id) };
        self.calls
            .extract_if(|_, (shard, _)| *shard == id)
            .for_each(|(_, (_, reply))| reply(EventKind::Refused(unknown.clone())));
        // The shard's last answers must arrive before the news that it has left.
        self.flush();
        self.shared.tell_all(|| Message::Left(id));
        self.closing.remove(&id).into_iter().for_each(|reply| reply(()));
        removed
    }

    /// Usage by namespace account id. An id may appear several times.
    pub fn usages(&self) -> Vec<(u32, Usage)> {
        let past = self.past_usages.iter().map(|(account, usage)| (*account, *usage));
        self.shards.iter().flat_map(|shard| shard.broker.usages()).chain(past).collect()
    }

    /// Divides the core's memory and the file descriptors between the shards that the core now has.
    fn divide_resources(&mut self) {
        self.shard_indexes = self.shards.iter().map(|shard| shard.id).zip(0..).collect();
        let config = &self.shared.config;
        let count = self.shards.len();
        self.shared.places.set_shards(self.core, count.max(self.replica_count));
        for shard in &mut self.shards {
            shard.broker.handle_options(config.broker_options(self.core, count));
            shard.log.resize_index_cache(
                config.cores[self.core].log_options(count, 0).index_cache_bytes,
            );
        }
    }

    /// Tells the shards whether tenants compete for the core, and returns that.
    pub fn note_contention(&mut self, now: Now) -> bool {
        let mut contention = ContentionDetector::default();
        self.shards.iter().for_each(|shard| contention.merge(shard.broker.contention()));
        let is_contended = contention.is_on(now.steady_ms);
        let window_bytes =
            is_contended.then_some(self.shared.config.cores[self.core].fair_commit_bytes);
        self.shards.iter_mut().for_each(|shard| shard.set_contention(window_bytes));
        is_contended
    }

    /// Runs `work` on a shard. The work is dropped if the shard is not on this core.
    pub fn work_on(&mut self, shard: ShardId, work: ShardWork, now: Now) {
        if let Some(index) = self.shard_indexes.get(&shard) {
            work(&mut self.shards[*index], self.catalog.latest(), now);
        }
    }

    pub fn send(&mut self, shard: ShardId, session: SessionId, input: Input, now: Now) {
        if self.tunnels.carries(shard, session) {
            return self.tunnels.send(shard, session, input);
        }
        let owner = self.shared.core_of(shard);
        if owner != self.core {
            self.stats.forwarded_requests += 1;
            let request = Forwarded::ToShard { shard, session, input };
            return self.outgoing.push(owner, request, &self.shared.inboxes);
        }
        // If the shard has left, the connection is about to be told.
        let Some(index) = self.shard_indexes.get(&shard) else { return };
        let local = &mut self.shards[*index];
        if let Input::Request(request, _) = &input {
            if self.stopping || self.closing.contains_key(&shard) || local.is_handing_over() {
                return;
            }
            // Check the catalog again: this core may have learned of a deletion or a move since the
            // sender checked. A partition that is no longer here is not introduced to the broker,
            // which then refuses the request.
            request.op.partitions().for_each(|id| local.introduce(id, self.catalog.latest()));
        }
        local.handle(session, input, now);
    }

    #[inline]
    pub fn handle_timeouts(&mut self, now: Now) {
        self.coordinators.handle_timeout(now.steady_ms);
        if self.forwarder.deadline_ms().is_some_and(|at_ms| at_ms <= now.steady_ms) {
            self.forwarder.send_due(&self.shared, self.catalog.latest(), now);
        }
        if self.guests.deadline_ms().is_some_and(|at_ms| at_ms <= now.steady_ms) {
            for (shard, session) in self.guests.handle_timeout(now.steady_ms) {
                self.send(shard, session, Input::Disconnect, now);
            }
        }
    }

    /// Sends other cores what has been forwarded to them since the last call.
    #[inline]
    pub fn flush(&mut self) {
        self.outgoing.flush(&self.shared.inboxes);
    }

    /// Starts an operation for another thread or a forwarder, on a shard of this core.
    pub fn call(&mut self, shard: ShardId, op: Op, reply: Call, now: Now) {
        if self.stopping {
            return reply(EventKind::Refused(Refusal::shutting_down()));
        }

        if self.shard(shard).is_none_or(LocalShard::is_handing_over)
            || self.closing.contains_key(&shard)
        {
            return reply(EventKind::Refused(between_brokers(shard)));
        }
        let catalog = self.catalog.latest();
        if let Some(refusal) = transaction_calls::hold_commit(&self.shared, &op) {
            return reply(refusal);
        }
        let posted_to = match &op {
            Op::InternalPublish(InternalPublish { partition, .. })
            | Op::Transaction(partition, _) => catalog.partition(*partition),
            _ => None,
        };
        let serial = posted_to
            .map_or(0, |found| Budgets::share_of(catalog.chain(&found.topic)).tenant.into());
        // The broker would treat a moved partition as deleted.
        if let Some(found) = posted_to.filter(|found| found.shard != shard) {
            return reply(EventKind::Refused(Refusal::new(
                ErrorCode::Unavailable,
                format!("{} has just moved", found.name),
            )));
        }
        let id = self.next_call;
        self.next_call += 1;
        self.calls.insert(id, (shard, reply));
        let session = SessionId { core: self.core as u32, serial };
        self.send(shard, session, Input::Request(Request { id, handle: 0, op }, None), now);
    }

    /// Polls the shard at `index`, and forwards its publishes.
    pub fn poll_shard(
        &mut self,
        index: usize,
        cx: &mut Context<'_>,
        now: Now,
    ) -> Result<Started, LogError> {
        let local = &mut self.shards[index];
        let catalog = self.catalog.latest();
        let started = local.poll(cx, &Addresses { catalog, shared: &self.shared }, now)?;
        while let Some((origin, publish)) = local.broker.poll_publish() {
            self.forwarder.take(
                Sender::Shard((local.id, local.incarnation), origin),
                publish,
                catalog,
                now,
            );
        }
        while let Some(call) = local.broker.poll_transaction_call() {
            transaction_calls::carry((local.id, local.incarnation), call, &self.shared, catalog);
        }
        self.forwarder.send_due(&self.shared, catalog, now);
        Ok(started)
    }

    /// Returns the next event of the shard at `index` for a connection on this core. Other events
    /// are forwarded to their core or their caller.
    pub fn poll_event(&mut self, index: usize) -> Option<(ShardId, SessionId, Event)> {
        let local = &mut self.shards[index];
        loop {
            let (session, event) = local.poll_event()?;
            if session.core as usize != self.core {
                self.stats.forwarded_replies += 1;
                let reply = Forwarded::ToSession { shard: local.id, session, event };
                self.outgoing.push(session.core as usize, reply, &self.shared.inboxes);
            } else if Guests::is_guest(session) {
                self.guests.push(session, event);
            } else if session.serial >= OWN_SERIALS {
                return Some((local.id, session, event));
            } else if let Some((_, reply)) = self.calls.remove(&event.request) {
                reply(event.kind);
            }
        }
    }
}
