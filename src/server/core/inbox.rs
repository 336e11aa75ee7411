//! What a core does with each message from another thread.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::message::{CoreStats, Forwarded, Message};
use super::ports::Port;
use super::{Core, FIRST_LISTENER};
use crate::catalog::TopicChanges;
use crate::engine::SessionId;
use crate::quota::Account;
use crate::runtime::{Socket, host};
use crate::server::Shared;
use crate::server::connection::Next;
use crate::server::connection::summary::ConnectionPage;
use crate::server::limits::budget::MemoryPool;
use crate::server::shard::{LocalShard, open};
use crate::types::{Now, ShardId, TopicName};

const ITEMS_PER_ROUND: usize = 1024;
/// How long a shutdown waits for the disk. Recovery handles any writes left unfinished.
const STOP_MS: u64 = 10_000;

/// A shard that is being opened.
pub struct Opening {
    shard: ShardId,
    work: LocalBoxFuture<'static, Result<LocalShard, String>>,
    reply: Box<dyn FnOnce(Result<(), String>) + Send>,
}

impl Core {
    /// Handles messages from the inbox, and returns whether some may be left for the next round.
    pub(super) fn drain_inbox(&mut self, shared: &Arc<Shared>, now: Now) -> bool {
        // One round can forward far more than `ITEMS_PER_ROUND` requests. Their responses carry
        // no credit, so they must not pile up here.
        let mut least_messages = shared.inboxes[self.services.router.core].count() / 2;
        let mut items = 0;
        while items < ITEMS_PER_ROUND || least_messages > 0 {
            let router = &mut self.services.router;
            let Some(message) = shared.inboxes[router.core].pop() else { return false };
            least_messages = least_messages.saturating_sub(1);
            items += 1;
            match message {
                Message::Forwarded(batch) => {
                    items += batch.len();
                    batch.into_iter().for_each(|one| self.handle_forwarded(one, now));
                }
                Message::Adopt(socket, handoff) => {
                    router.stats.handoffs_in += 1;
                    match Socket::adopt(socket) {
                        Ok(socket) => self.add_connection(socket, *handoff, now),
                        Err(error) => tracing::warn!("cannot take a connection over: {error}"),
                    }
                }
                Message::Checked { session, verdict } => {
                    if let Some(slot) = self.slot_of(session) {
                        self.connections[slot].take_verdict(verdict);
                        self.schedule(slot, Next::Again, now);
                    }
                }
                Message::Replied { session, ticket, reply, credit } => {
                    if let Some(slot) = self.slot_of(session) {
                        self.connections[slot].handle_reply(
                            ticket,
                            reply,
                            credit,
                            &mut self.services,
                            now,
                        );
                        self.queue_flush(slot);
                        self.schedule(slot, Next::Again, now);
                    }
                }
                Message::Published { session, to, outcome } => {
                    if let Some(slot) = self.slot_of(session) {
                        self.connections[slot].handle_published(
                            to,
                            outcome,
                            &mut self.services,
                            now,
                        );
                        self.follow_up(slot, now);
                    }
                }
                Message::Tunnelled { shard, id, events: Some(events) }
                    if router.tunnels.is_open(shard, id) =>
                {
                    let core = router.core as u32;
                    for (serial, event) in events {
                        self.deliver(shard, SessionId { core, serial }, event, now);
                    }
                }
                Message::Tunnelled { shard, id, .. } => {
                    let sessions = router.tunnels.remove(shard, id);
                    self.lose_shard(
                        shard,
                        sessions.into_iter().filter_map(|one| self.slot_of(one)).collect(),
                        now,
                    );
                }
                Message::Recheck(tenant, reply) => {
                    self.recheck(tenant.as_deref(), now);
                    // The shards must hear of closed connections before any later call.
                    self.services.router.flush();
                    reply(());
                }
                Message::Open(id, _, reply) if router.has_shard(id) => reply(Ok(())),
                Message::Open(shard, source, reply) => {
                    let shared = shared.clone();
                    let count = router.shards.len() + self.opening.len() + 1;
                    let work =
                        Box::pin(async move { open::open(&shared, shard, source, count).await });
                    self.opening.push(Opening { shard, work, reply });
                }
                Message::Close(shard, Some(reply)) => router.begin_closing(shard, reply),
                Message::Close(shard, None) => {
                    self.opening.retain(|opening| opening.shard != shard);
                    router.remove_shard(shard);
                }
                Message::Replicas(command) => {
                    if let Some(replicas) = &mut self.replicas {
                        replicas.handle(*command, router, now);
                    }
                }
                Message::Left(shard) => self.handle_left(shard, now),
                Message::OnCore(work) => work(router),
                Message::OnShard(shard, work) => router.work_on(shard, work, now),
                Message::ToCoordinator(call) => router.coordinators.handle_call(
                    call,
                    router.catalog.latest_with_revision(),
                    now.steady_ms,
                ),
                Message::OnCoordinator(shard, work) => {
                    router.coordinators.work_on(shard, work, router.catalog.latest(), now.steady_ms)
                }
                Message::EvictMembers(eviction) => {
                    router.coordinators.handle_eviction(&eviction, now.steady_ms)
                }
                Message::TopicsChanged(changes) => {
                    for shard in &mut router.shards {
                        changes
                            .deleted_ids
                            .iter()
                            .for_each(|partition| shard.broker.handle_deleted(*partition));
                    }
                    // Lets go of the old snapshot, which an idle core would otherwise keep alive.
                    router.catalog.latest();
                    self.announce_topics(&changes, now);
                }
                Message::Call { shard, op, reply } => router.call(shard, op, reply, now),
                Message::Connections(from, topic, reply) => {
                    // A page is as much work as a whole round should do.
                    items += ITEMS_PER_ROUND;
                    reply(self.describe_connections(from, topic.as_deref()))
                }
                Message::Stats(reply) => reply(self.stats(now)),
                Message::Listen(protocol, listener) => {
                    let token = self.woken.token(FIRST_LISTENER - self.ports.len());
                    let port = Port::new(protocol, listener, token);
                    self.ports.push(port.unwrap_or_else(|error| {
                        host::exit_fatally(format_args!("cannot listen: {error}"))
                    }));
                }
                Message::Stop => {
                    router.stopping = true;
                    match &mut self.replicas {
                        Some(replicas) => replicas.close_all(),
                        None => router.shards.iter_mut().for_each(|shard| shard.log.close()),
                    }
                    self.ports.clear();
                    self.stop_by_ms = Some(now.steady_ms + STOP_MS);
                }
            }
        }
        true
    }

    fn handle_forwarded(&mut self, forwarded: Forwarded, now: Now) {
        match forwarded {
            Forwarded::ToShard { shard, session, input } => {
                self.services.router.send(shard, session, input, now)
            }
            Forwarded::ToSession { shard, session, event } => {
                self.deliver(shard, session, event, now)
            }
        }
    }

    pub(super) fn add_opened_shards(&mut self, cx: &mut Context<'_>) {
        for mut opening in std::mem::take(&mut self.opening) {
            match opening.work.poll_unpin(cx) {
                Poll::Ready(opened) => {
                    (opening.reply)(opened.map(|shard| self.services.router.add_shard(shard)))
                }
                Poll::Pending => self.opening.push(opening),
            }
        }
    }

    fn announce_topics(&mut self, changes: &TopicChanges, now: Now) {
        for (slot, session) in std::mem::take(&mut self.services.router.topic_watchers) {
            if self.slot_of(session).is_some() {
                self.connections[slot].handle_topic_changes(changes, &mut self.services, now);
                self.queue_flush(slot);
            }
        }
    }

    /// Tells the connections that have used `shard` on this broker that it has left.
    fn handle_left(&mut self, shard: ShardId, now: Now) {
        let tunnels = &self.services.router.tunnels;
        let users = self
            .connections
            .iter()
            .filter(|(_, one)| one.shards.contains(&shard) && !tunnels.carries(shard, one.session));
        self.lose_shard(shard, users.map(|(slot, _)| slot).collect(), now);
    }

    fn lose_shard(&mut self, shard: ShardId, slots: Vec<usize>, now: Now) {
        for slot in slots {
            self.connections[slot].lose_shard(shard, &mut self.services, now);
            self.follow_up(slot, now);
        }
    }

    fn recheck(&mut self, tenant: Option<&Account>, now: Now) {
        let chosen = self
            .connections
            .iter()
            .filter(|(_, one)| tenant.is_none_or(|account| one.login.accounts.has(account)));
        for slot in chosen.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.connections[slot].recheck(&mut self.services, now);
            self.schedule(slot, Next::Again, now);
        }
    }

    fn describe_connections(&mut self, from: usize, topic: Option<&TopicName>) -> ConnectionPage {
        let (catalog, mut found, mut items) =
            (self.services.router.catalog.latest(), Vec::new(), 0);
        for slot in from..self.connections.capacity() {
            if items >= ITEMS_PER_ROUND {
                return (found, Some(slot));
            }
            if let Some(connection) = self.connections.get(slot) {
                items += connection.summary_cost();
                found.extend(connection.summary(topic, catalog));
            }
        }
        (found, None)
    }

    fn stats(&self, now: Now) -> CoreStats {
        let router = &self.services.router;
        let cpu_us = host::thread_time().as_micros() as u64;
        let spins = !router.shared.config.cores[router.core].spin.is_zero();
        let budget = &self.services.budget;
        let buffered = self.connections.iter().map(|(_, connection)| connection.buffered_bytes());
        CoreStats {
            cpu_us,
            busy_us: if spins { router.stats.turns.sum_us } else { cpu_us },
            connections: self.connections.len(),
            receive_bytes: budget.credit_bytes() + buffered.sum::<usize>(),
            receive_waits: budget.waits(),
            request_bytes: budget.charged_bytes(MemoryPool::Requests),
            forwarded_batches: router.outgoing.batches_sent,
            rescues: self.context.rescues(),
            shards: router.shards.iter().map(|shard| shard.stats(now)).collect(),
            ..router.stats.clone()
        }
    }
}
