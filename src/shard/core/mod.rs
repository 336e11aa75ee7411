//! A core's one task: a loop that owns its shards and connections, and so needs no lock or cell.
//!
//! Each round drains the inbox, gives ready connections a turn, moves the shards along and writes
//! out what they said. Every step is bounded, and rounds go on until there is nothing to do, a
//! write is waiting to be submitted, or its time slice is over.

mod inbox;

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use inbox::Opening;
use slab::Slab;

use super::Shared;
use super::budget::Budget;
use super::connection::{Connection, Next, TURN_BYTES, Wiring};
use super::local::{LocalShard, Started};
use super::login::Login;
use super::message::{Arrival, Message};
use super::open::Source;
use super::peer::Peer;
use super::ports::{Place, Port};
use super::router::Router;
use super::sweep::{self, SWEEP_EVERY_MS, Verdict};
use crate::broker::{Event, SessionId};
use crate::log::LogError;
use crate::model::fair::FairQueue;
use crate::model::{ErrorCode, Now, Refusal, ShardId};
use crate::protocol::native::Encoder;
use crate::runtime::{CoreContext, ReadyList, Socket, clock, host};

/// The longest that a core goes on with work in hand before it looks at its sockets and disk again.
/// Shorter gains no latency, and longer gains no throughput.
const TIME_SLICE: Duration = Duration::from_micros(250);
const CONNECTIONS_PER_ROUND: usize = 32;
/// What all connections together may bring in one round while tenants compete.
const CONTENDED_ROUND_BYTES: usize = 256 << 10;
/// Listeners count down from here on the ready list, and the connections' slots count up from zero.
const FIRST_LISTENER: usize = usize::MAX;

struct Core {
    context: CoreContext,
    wiring: Wiring,
    ports: Vec<Port>,
    connections: Slab<Connection>,
    opened: u32,
    woken: ReadyList<usize>,
    to_run: FairQueue<usize>,
    to_flush: Vec<usize>,
    /// When which connection's send has waited long enough for its rate.
    parked: BTreeSet<(u64, usize)>,
    opening: Vec<Opening>,
    sweep_at_ms: u64,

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
        match super::open::open(&shared, *id, Source::Directory(directory.clone()), own.len()).await
        {
            Ok(shard) => shards.push(shard),
            Err(error) => return drop(report.send(Err(error))),
        }
    }
    _ = report.send(Ok(()));
    drop(report);

    let budget = Budget::new(shared.config.cores[index].receive_bytes());

    let mut core = Core {
        context,
        wiring: Wiring {
            router: Router::new(index, shared.clone(), shards),
            budget,
            encoder: Encoder::default(),
            actions: Vec::new(),
        },
        ports: Vec::new(),
        connections: Slab::new(),
        opened: 0,
        woken: ReadyList::default(),
        to_run: FairQueue::default(),
        to_flush: Vec::new(),
        parked: BTreeSet::new(),
        opening: Vec::new(),
        sweep_at_ms: 0,

        stop_by_ms: None,
    };
    poll_fn(|cx| core.poll(&shared, cx)).await;
    core.reject_all(&Refusal::shutting_down());
}

impl Core {
    fn poll(&mut self, shared: &Arc<Shared>, cx: &mut Context<'_>) -> Poll<()> {
        let index = self.wiring.router.core;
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
                self.run_connections(now);
                for port in 0..self.ports.len() {
                    more |= self.accept(port, shared, now);
                }
            }
            let started = self.run_shards(cx, now).unwrap_or_else(|error| self.fail(&error));
            if started.read && !self.to_flush.is_empty() {
                // The disk reads on while the last read's messages are sent, at the next poll.
                self.context.yield_to_reactor();
                break;
            }
            self.flush_connections(now);

            let shards = &self.wiring.router.shards;
            more |= shards.iter().any(LocalShard::has_work);
            match self.stop_by_ms {
                Some(at) if at <= now.steady_ms => return Poll::Ready(()),
                Some(_) if !more && shards.iter().all(LocalShard::is_settled) => {
                    return Poll::Ready(());
                }
                Some(_) => {}
                None => more |= !self.to_run.is_empty() || self.can_feed_starved(cx),
            }
            if !more {
                break;
            }
            if started.write || started.read || began.elapsed() >= TIME_SLICE {
                self.context.yield_to_reactor();
                break;
            }
        }
        let in_use = shared.connections.load(Ordering::Relaxed) > 0;
        let sweep_at_ms = (in_use && self.stop_by_ms.is_none()).then_some(self.sweep_at_ms);
        let parked =
            self.parked.first().map(|(at_ms, _)| *at_ms).filter(|_| self.stop_by_ms.is_none());
        let accepts = self.ports.iter().filter_map(|port| port.accept_at_ms);
        let own = self.stop_by_ms.into_iter().chain(accepts).chain(sweep_at_ms).chain(parked);
        let own = own.chain(self.wiring.router.courier.deadline_ms());
        let deadlines =
            self.wiring.router.shards.iter().filter_map(LocalShard::deadline_ms).chain(own);
        self.context.wake_at(deadlines.min().unwrap_or(u64::MAX));
        self.wiring.router.stats.turns.record(began.elapsed().as_micros() as u64);
        Poll::Pending
    }

    /// A write or a sync has failed. It is not tried again, since the kernel may have dropped the
    /// data and would then report success.
    fn fail(&mut self, error: &LogError) -> ! {
        let message = "the broker's disk has failed, and sends in flight may or may not be stored";
        self.reject_all(&Refusal::new(ErrorCode::OutcomeUnknown, message));
        host::exit_fatally(error)
    }

    fn reject_all(&mut self, reason: &Refusal) {
        let now = clock::now();
        for (_, connection) in &mut self.connections {
            connection.reject(&mut self.wiring, reason, now);
            connection.flush(&mut self.wiring, now);
        }
    }

    fn run_shards(&mut self, cx: &mut Context<'_>, now: Now) -> Result<Started, LogError> {
        let (mut started, mut failed) = (Started::default(), Vec::new());
        for index in 0..self.wiring.router.shards.len() {
            let polled = self.wiring.router.poll_shard(index, cx, now);
            let shard = &self.wiring.router.shards[index];
            // In a cluster the next owner starts from what is committed, so the other shards can go on.
            if let (Err(error), Some(store)) = (&polled, &shard.store) {
                store.give_up(error);
                failed.push(shard.id);
                continue;
            }
            let Started { write, read } = polled?;
            started = Started { write: started.write || write, read: started.read || read };
            while let Some((shard, session, event)) = self.wiring.router.poll_event(index) {
                self.deliver(shard, session, event, now);
            }
        }
        failed.into_iter().for_each(|shard| self.wiring.router.remove_shard(shard));
        self.wiring.router.remove_settled();
        Ok(started)
    }

    fn deliver(&mut self, shard: ShardId, session: SessionId, event: Event, now: Now) {
        if let Some(slot) = self.slot_of(session) {
            self.connections[slot].push_event(shard, event, &mut self.wiring, now);
            self.queue_flush(slot);
            if self.connections[slot].is_answered() {
                self.follow(slot, Next::Again, now);
            }
        }
    }

    /// Returns whether more clients may be waiting.
    fn accept(&mut self, port: usize, shared: &Arc<Shared>, now: Now) -> bool {
        for _ in 0..CONNECTIONS_PER_ROUND {
            let Some(socket) = self.ports[port].accept(now.steady_ms) else { return false };
            let (peer, (place, has_room)) =
                (Peer::new(self.ports[port].protocol, || socket.peer()), Place::take(shared));
            let slot = self.add_connection(
                socket,
                Arrival { peer, login: Login::new(None), place, unread: Vec::new() },
                now,
            );
            if let Err(refusal) = has_room {
                let connection = &mut self.connections[slot];
                connection.reject(&mut self.wiring, &refusal, now);
                connection.flush(&mut self.wiring, now);
                self.follow(slot, Next::Drop, now);
            }
        }
        true
    }

    fn add_connection(&mut self, socket: Socket, arrival: Arrival, now: Now) -> usize {
        let slot = self.connections.vacant_key();
        self.opened = self.opened.checked_add(1).unwrap_or(1);
        let session = SessionId {
            core: self.wiring.router.core as u32,
            serial: u64::from(self.opened) << 32 | slot as u64,
        };

        self.connections.insert(Connection::new(
            socket,
            self.woken.token(slot),
            session,
            slot,
            arrival,
            &mut self.wiring.budget,
            now,
        ));
        self.connections[slot].greet_kafka(&self.wiring);
        self.follow(slot, Next::Again, now);
        slot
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
                self.follow(slot, Next::Again, now);
            }
        }
        while let Some(&(_, slot)) =
            self.parked.first().filter(|(at_ms, _)| *at_ms <= now.steady_ms)
        {
            self.parked.pop_first();
            self.connections[slot].queued.until_ms = None;
            self.follow(slot, Next::Again, now);
        }
        // Those that have waited for memory take their turn with the others, and may allocate in it.
        for _ in 0..CONNECTIONS_PER_ROUND {
            let Some(slot) = self.wiring.budget.next_admitted() else { break };
            self.wiring.budget.stop_waiting(slot);
            let connection = &mut self.connections[slot];
            (connection.queued.for_memory, connection.queued.was_admitted) = (false, true);
            (connection.heard_at_ms, connection.frame_at_ms) = (now.steady_ms, now.steady_ms);
            self.follow(slot, Next::Again, now);
        }
        let is_contended = self.wiring.router.note_contention(now);
        let mut left = if is_contended { CONTENDED_ROUND_BYTES } else { usize::MAX };
        for _ in 0..self.to_run.len().min(CONNECTIONS_PER_ROUND) {
            let Some((share, slot)) = self.to_run.pop_if(|_, _| left > 0) else { break };
            let Some(connection) = self.connections.get_mut(slot) else { continue };
            connection.queued.to_run = false;
            let may_allocate = std::mem::take(&mut connection.queued.was_admitted)
                || !self.wiring.budget.is_queued_behind(slot);
            let mut spent = 0;
            let next = connection.run(
                &mut self.wiring,
                may_allocate,
                (&mut spent, left.min(TURN_BYTES)),
                now,
            );
            self.to_run.charge(share, spent);
            left = left.saturating_sub(spent);
            self.queue_flush(slot);
            self.follow(slot, next, now);
        }
    }

    fn can_feed_starved(&mut self, cx: &mut Context<'_>) -> bool {
        self.wiring.budget.has_waiting() && {
            self.wiring.budget.register(cx.waker());
            self.wiring.budget.next_admitted().is_some()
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
                let next = connection.flush(&mut self.wiring, now);
                self.follow(slot, next, now);
            }
        }
    }

    fn follow(&mut self, slot: usize, next: Next, now: Now) {
        let queued = &mut self.connections[slot].queued;
        match next {
            Next::Again if !std::mem::replace(&mut queued.to_run, true) => {
                self.to_run.push_back(self.wiring.budget.share(slot), slot)
            }
            Next::Memory if !std::mem::replace(&mut queued.for_memory, true) => {
                self.wiring.router.stats.receive_waits += 1;
                self.wiring.budget.wait(slot);
            }
            Next::Until(at_ms) => {
                queued
                    .until_ms
                    .replace(at_ms)
                    .inspect(|before_ms| _ = self.parked.remove(&(*before_ms, slot)));
                self.parked.insert((at_ms, slot));
            }
            Next::Wait | Next::Again | Next::Memory => {}
            Next::Move(_) | Next::Drop => self.remove_connection(slot, next, now),
        }
    }

    fn remove_connection(&mut self, slot: usize, next: Next, now: Now) {
        let mut connection = self.connections.remove(slot);
        if connection.queued.for_memory {
            self.wiring.budget.stop_waiting(slot);
        }
        connection.queued.until_ms.inspect(|at_ms| _ = self.parked.remove(&(*at_ms, slot)));
        let moving =
            if let Next::Move(core) = next { Some((core, connection.unread())) } else { None };
        connection.release(&mut self.wiring, now);
        let router = &mut self.wiring.router;
        if let Some((core, unread)) = moving
            && let Ok((socket, arrival)) = connection.detach(unread)
        {
            router.stats.handoffs_out += 1;
            router.shared.inboxes[core].push(Message::Adopt(socket, Box::new(arrival)));
        }
    }

    fn sweep(&mut self, now: Now) {
        if now.steady_ms < self.sweep_at_ms {
            return;
        }
        self.sweep_at_ms = now.steady_ms + SWEEP_EVERY_MS;
        self.wiring.router.shards.iter_mut().for_each(|shard| shard.broker.warn_hoarders());
        self.wiring.budget.forget_idle_tenants();
        let budget = &self.wiring.budget;
        let verdicts = self
            .connections
            .iter()
            .map(|(slot, one)| (slot, sweep::judge(one, || budget.is_clogged(slot), now)));
        for (slot, verdict) in
            verdicts.filter(|(_, verdict)| !matches!(verdict, Verdict::Keep)).collect::<Vec<_>>()
        {
            let connection = &mut self.connections[slot];
            match verdict {
                Verdict::Keep => {}
                Verdict::Ping => connection.ping(now),
                Verdict::PutBack => connection.put_back_frames(&mut self.wiring.budget),
                Verdict::Challenge => connection.challenge(now),
                Verdict::Throttled => connection.say_throttled(&mut self.wiring, now),
                Verdict::Alive => connection.report_alive(&mut self.wiring, now),
                Verdict::Reject(refusal) => connection.reject(&mut self.wiring, &refusal, now),
                Verdict::Drop => {
                    self.follow(slot, Next::Drop, now);
                    continue;
                }
            }
            self.queue_flush(slot);
        }
    }
}
