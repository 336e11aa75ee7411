//! A core's only task: a loop that owns its shards and connections, and so needs no lock or cell.
//!
//! Each round drains the inbox, gives ready connections a turn, polls the shards and writes their
//! output to the sockets. Every step is bounded. Rounds continue until there is nothing to do, disk
//! I/O is waiting to be submitted, or the time slice ends.

pub mod coordinators;
pub mod forwarder;
mod group_view;
pub mod guests;
mod inbox;
pub mod message;
mod outgoing;
pub mod ports;
mod publishes;
pub mod router;
mod sweep;
mod transaction_calls;
pub mod tunnels;

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use inbox::Opening;
use slab::Slab;

use super::Shared;

use super::connection::{Connection, CoreServices, Next};
use super::limits::budget::{Budget, MemoryPool, Need};
use super::replicas::host::Replicas;
use super::shard::open::Source;
use super::shard::{LocalShard, Started};
use crate::engine::{Event, SessionId};
use crate::log::LogError;
use crate::protocol::session::TURN_BYTES;
use crate::quota::fair::FairQueue;
use crate::runtime::{CoreContext, ReadyList, Socket, Stream, clock, host};
use crate::types::{ErrorCode, Now, Refusal, ShardId};
use message::{Handoff, Message};
use ports::Port;
use router::RequestRouter;

/// The longest that a core works before it polls its sockets and disk again. A shorter slice does
/// not improve latency, and a longer one does not improve throughput.
const TIME_SLICE: Duration = Duration::from_micros(250);
const CONNECTIONS_PER_ROUND: usize = 32;
/// The limit on the work of all connections together in one round, while tenants compete.
const CONTENDED_ROUND_BYTES: usize = 256 << 10;
/// Listeners count down from here on the ready list, and the connections' slots count up from zero.
const FIRST_LISTENER: usize = usize::MAX;

struct Core {
    context: CoreContext,
    services: CoreServices,
    ports: Vec<Port>,
    connections: Slab<Connection>,
    /// Counts the connections that the core has had, so that no two share a session id.
    opened: u32,
    woken: ReadyList<usize>,
    to_run: FairQueue<usize>,
    to_flush: Vec<usize>,
    /// The throttled connections, as the time at which each may continue and its slot.
    throttled: BTreeSet<(u64, usize)>,
    opening: Vec<Opening>,
    /// Present in a replicated cluster.
    replicas: Option<Box<Replicas>>,
    sweep_at_ms: u64,
    /// Whether the core has asked to be woken at `sweep_at_ms`.
    is_sweeping: bool,
    /// When to look at the frames that gather in the kernel, if there are any.
    gathering_at_ms: Option<u64>,
    stop_by_ms: Option<u64>,
}

/// Opens the core's shards, reports how that went, and serves until told to stop.
pub async fn run(
    index: usize,
    own: Vec<(ShardId, PathBuf)>,
    shared: Arc<Shared>,
    context: CoreContext,
    report: mpsc::Sender<Result<(), String>>,
) {
    let mut shards = Vec::new();
    for (id, directory) in &own {
        match super::shard::open::open(
            &shared,
            *id,
            Source::Directory(directory.clone()),
            own.len(),
        )
        .await
        {
            Ok(shard) => shards.push(shard),
            Err(error) => return drop(report.send(Err(error))),
        }
    }
    _ = report.send(Ok(()));
    drop(report);

    let config = &shared.config.cores[index];
    let budget =
        Budget::new(config.receive_bytes(), config.arriving_bytes(), config.request_bytes());
    let mut core = Core {
        context,
        services: CoreServices {
            router: RequestRouter::new(index, shared.clone(), shards),
            budget,
            actions: Default::default(),
        },
        ports: Vec::new(),
        connections: Slab::new(),
        opened: 0,
        woken: ReadyList::default(),
        to_run: FairQueue::default(),
        to_flush: Vec::new(),
        throttled: BTreeSet::new(),
        opening: Vec::new(),
        replicas: shared
            .replication
            .clone()
            .map(|replication| Replicas::new(index, shared.clone(), replication).into()),
        sweep_at_ms: 0,
        is_sweeping: false,
        gathering_at_ms: None,
        stop_by_ms: None,
    };
    poll_fn(|cx| core.poll(&shared, cx)).await;
    core.reject_all(&Refusal::shutting_down());
}

impl Core {
    fn poll(&mut self, shared: &Arc<Shared>, cx: &mut Context<'_>) -> Poll<()> {
        let index = self.services.router.core;
        shared.inboxes[index].register(cx.waker());
        self.woken.register(cx.waker());
        let began = Instant::now();
        if !self.to_flush.is_empty() {
            self.flush_connections(clock::now());
        }
        loop {
            let now = clock::now();
            let mut more = self.drain_inbox(shared, now);
            if self.stop_by_ms.is_none() {
                self.add_opened_shards(cx);
                self.sweep(now);
                self.check_gathering_frames(now);
                self.run_connections(now);
                for port in 0..self.ports.len() {
                    more |= self.accept(port, shared, now);
                }
            }
            self.services.router.flush();
            self.services.router.handle_timeouts(now);
            let started = self.run_storage(cx, now).unwrap_or_else(|error| self.fail(&error));
            self.services.router.guests.answer_polls();
            self.services.router.flush();
            if started.read && !self.to_flush.is_empty() {
                // Submit the read first, so that the disk works while the next poll sends the
                // previous read's messages.
                self.context.yield_to_reactor();
                break;
            }
            self.flush_connections(now);
            self.services.router.flush();

            let shards = &self.services.router.shards;
            more |= shards.iter().any(LocalShard::has_work);
            let replicas = self.replicas.as_deref();
            more |= replicas.is_some_and(|all| all.has_work(&self.services.router, now.steady_ms));
            let is_settled = || {
                shards.iter().all(LocalShard::is_settled) && replicas.is_none_or(Replicas::is_empty)
            };
            match self.stop_by_ms {
                Some(at) if at <= now.steady_ms => return Poll::Ready(()),
                Some(_) if !more && is_settled() => return Poll::Ready(()),
                Some(_) => {}
                None => more |= !self.to_run.is_empty() || self.can_admit_waiting(cx),
            }
            if !more {
                break;
            }
            if started.write || started.read || began.elapsed() >= TIME_SLICE {
                self.context.yield_to_reactor();
                break;
            }
        }
        self.is_sweeping = !shared.places.is_empty();
        let sweep_at_ms = self.is_sweeping.then_some(self.sweep_at_ms);
        let throttled = self.throttled.first().map(|(at_ms, _)| *at_ms);
        let checks = [sweep_at_ms, throttled, self.gathering_at_ms].into_iter().flatten();
        let accepts = self.ports.iter().filter_map(|port| port.accept_at_ms);
        let own =
            checks.filter(|_| self.stop_by_ms.is_none()).chain(self.stop_by_ms).chain(accepts);
        let own = own.chain(self.services.router.forwarder.deadline_ms());
        let own = own.chain(self.services.router.guests.deadline_ms());
        let own = own.chain(self.services.router.coordinators.deadline_ms());
        let own = own.chain(self.replicas.as_deref().and_then(Replicas::deadline_ms));
        let deadlines =
            self.services.router.shards.iter().filter_map(LocalShard::deadline_ms).chain(own);
        self.context.wake_at(deadlines.min().unwrap_or(u64::MAX));
        self.services.router.stats.turns.record(began.elapsed().as_micros() as u64);
        Poll::Pending
    }

    /// Exits after a failed write or fsync. Neither is retried, since the kernel may have dropped
    /// the data and would then report success.
    fn fail(&mut self, error: &LogError) -> ! {
        let message = "the broker's disk has failed, and sends in flight may or may not be stored";
        self.reject_all(&Refusal::new(ErrorCode::OutcomeUnknown, message));
        host::exit_fatally(error)
    }

    fn reject_all(&mut self, reason: &Refusal) {
        let now = clock::now();
        for (_, connection) in &mut self.connections {
            connection.reject(&mut self.services, reason, now);
            connection.flush(&mut self.services, now);
        }
    }

    /// Runs the shards, and in a replicated cluster their replicas: first to learn what has been
    /// committed, and afterwards to propose what the shards have appended.
    fn run_storage(&mut self, cx: &mut Context<'_>, now: Now) -> Result<Started, LogError> {
        let Some(mut replicas) = self.replicas.take() else { return self.run_shards(cx, now) };
        replicas.receive(cx, &mut self.services.router);
        let before = replicas.poll(cx, &mut self.services.router)?;
        let Started { write, read } = self.run_shards(cx, now)?;
        let after = replicas.poll(cx, &mut self.services.router)?;
        self.replicas = Some(replicas);
        Ok(Started { write: before || write || after, read })
    }

    fn run_shards(&mut self, cx: &mut Context<'_>, now: Now) -> Result<Started, LogError> {
        let mut started = Started::default();
        let mut failed = Vec::new();
        for index in 0..self.services.router.shards.len() {
            let polled = self.services.router.poll_shard(index, cx, now);
            let shard = &self.services.router.shards[index];
            // In a stateless cluster the next owner starts from what is committed, so the other
            // shards can go on.
            if let (Err(error), Some(store)) = (&polled, &shard.store) {
                store.give_up(error);
                failed.push(shard.id);
                continue;
            }
            let Started { write, read } = polled?;
            started = Started { write: started.write || write, read: started.read || read };
            if !self.services.router.shards[index].may_answer(clock::steady_ms) {
                continue;
            }
            while let Some((shard, session, event)) = self.services.router.poll_event(index) {
                self.deliver(shard, session, event, now);
            }
        }
        failed.into_iter().for_each(|shard| drop(self.services.router.remove_shard(shard)));
        self.services.router.remove_settled();
        Ok(started)
    }

    fn deliver(&mut self, shard: ShardId, session: SessionId, event: Event, now: Now) {
        if let Some(slot) = self.slot_of(session) {
            self.connections[slot].handle_event(shard, event, &mut self.services, now);
            self.follow_up(slot, now);
        }
    }

    /// Call after giving a connection an input that may have made output, or may have ended its wait.
    #[inline]
    fn follow_up(&mut self, slot: usize, now: Now) {
        self.queue_flush(slot);
        let connection = &mut self.connections[slot];
        if connection.has_caught_up(&mut self.services.budget) || connection.is_answered() {
            self.schedule(slot, Next::Again, now);
        }
    }

    /// Returns whether more clients may be waiting.
    fn accept(&mut self, port: usize, shared: &Arc<Shared>, now: Now) -> bool {
        for _ in 0..CONNECTIONS_PER_ROUND {
            let Some((socket, place)) = self.ports[port].accept(&shared.places, now.steady_ms)
            else {
                return false;
            };
            let handoff = Handoff::new(self.ports[port].protocol, socket.peer(), None, place);
            self.add_connection(socket, handoff, now);
        }
        true
    }

    fn add_connection(&mut self, socket: Socket, handoff: Handoff, now: Now) {
        let slot = self.connections.vacant_key();
        self.opened = self.opened.checked_add(1).unwrap_or(1);
        let session = SessionId {
            core: self.services.router.core as u32,
            serial: u64::from(self.opened) << 32 | slot as u64,
        };

        self.connections.insert(Connection::new(
            socket,
            self.woken.token(slot),
            session,
            slot,
            handoff,
            &mut self.services,
            now,
        ));
        self.schedule(slot, Next::Again, now);
    }

    fn slot_of(&self, session: SessionId) -> Option<usize> {
        let slot = session.serial as u32 as usize;
        self.connections.get(slot).filter(|connection| connection.session == session).map(|_| slot)
    }

    fn run_connections(&mut self, now: Now) {
        while let Some(slot) = self.woken.pop() {
            if let Some(port) = self.ports.get_mut(FIRST_LISTENER - slot) {
                port.handle_woken();
            } else if let Some(connection) = self.connections.get(slot) {
                connection.token.rearm();
                self.schedule(slot, Next::Again, now);
            }
        }
        while let Some(&(_, slot)) =
            self.throttled.first().filter(|(at_ms, _)| *at_ms <= now.steady_ms)
        {
            self.throttled.pop_first();
            self.connections[slot].queued.until_ms = None;
            self.schedule(slot, Next::Again, now);
        }
        self.services.budget.begin_round();
        self.admit_waiting(now);
        let is_contended = self.services.router.note_contention(now);
        let mut left = if is_contended { CONTENDED_ROUND_BYTES } else { usize::MAX };
        for _ in 0..self.to_run.len().min(CONNECTIONS_PER_ROUND) {
            let Some((share, slot)) = self.to_run.pop_if(|_, _| left > 0) else { break };
            let Some(connection) = self.connections.get_mut(slot) else { continue };
            connection.queued.to_run = false;
            let mut spent = 0;
            let next = connection.run(&mut self.services, (&mut spent, left.min(TURN_BYTES)), now);
            let need = if let Next::Memory(need) = next { Some(need) } else { None };
            self.services.budget.end_turn(slot, need);
            self.to_run.charge(share, spent);
            left = left.saturating_sub(spent);
            self.queue_flush(slot);
            self.schedule(slot, next, now);
        }
    }

    /// Schedules connections that were waiting for memory. Each takes a normal turn, in which it
    /// may allocate.
    fn admit_waiting(&mut self, now: Now) {
        for _ in 0..CONNECTIONS_PER_ROUND {
            let Some((slot, need)) = self.services.budget.next_to_admit() else { break };
            self.services.budget.admit(slot);
            self.connections[slot].restart_timeouts(now);
            self.schedule(slot, Next::Again, now);
            // This connection may take all the free memory, so admit no other.
            if need != Need::Credit {
                break;
            }
        }
    }

    /// Whether a connection that is waiting for memory can now continue.
    fn can_admit_waiting(&mut self, cx: &mut Context<'_>) -> bool {
        self.services.budget.has_waiting() && {
            self.services.budget.register(cx.waker());
            self.services.budget.next_to_admit().is_some()
        }
    }

    fn queue_flush(&mut self, slot: usize) {
        let connection = &mut self.connections[slot];
        if connection.has_output() && !std::mem::replace(&mut connection.queued.to_flush, true) {
            self.to_flush.push(slot);
        }
    }

    fn flush_connections(&mut self, now: Now) {
        while let Some(slot) = self.to_flush.pop() {
            if let Some(connection) = self.connections.get_mut(slot) {
                connection.queued.to_flush = false;
                let next = connection.flush(&mut self.services, now);
                self.schedule(slot, next, now);
            }
        }
    }

    /// Schedules, throttles or removes a connection, as `next` asks.
    fn schedule(&mut self, slot: usize, next: Next, now: Now) {
        let queued = &mut self.connections[slot].queued;
        match next {
            Next::Again if !std::mem::replace(&mut queued.to_run, true) => {
                self.to_run.push_back(self.services.budget.share(slot), slot)
            }
            Next::Memory(Need::Buffer(MemoryPool::SlowFrames)) => {
                self.gathering_at_ms.get_or_insert(now.steady_ms + 1);
            }
            Next::Until(at_ms) => {
                queued
                    .until_ms
                    .replace(at_ms)
                    .inspect(|before_ms| _ = self.throttled.remove(&(*before_ms, slot)));
                self.throttled.insert((at_ms, slot));
            }
            Next::Wait | Next::Again | Next::Memory(_) => {}
            Next::Move(_) | Next::Drop => self.remove_connection(slot, next, now),
        }
    }

    fn remove_connection(&mut self, slot: usize, next: Next, now: Now) {
        let mut connection = self.connections.remove(slot);
        connection.queued.until_ms.inspect(|at_ms| _ = self.throttled.remove(&(*at_ms, slot)));
        let moving =
            if let Next::Move(core) = next { Some((core, connection.unread())) } else { None };
        if moving.is_none() {
            connection.end_session(&mut self.services, now);
        }
        connection.release(&mut self.services, now);
        let router = &mut self.services.router;
        if let Some((core, unread)) = moving
            && let Ok((socket, handoff)) = connection.detach(unread)
        {
            router.stats.handoffs_out += 1;
            router.shared.inboxes[core].push(Message::Adopt(socket, Box::new(handoff)));
        }
    }
}
