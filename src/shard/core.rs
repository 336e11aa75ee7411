//! A core's one task: a loop that owns its shards and connections, and so needs no lock or cell.
//!
//! Each round drains the inbox, gives ready connections a turn, moves the shards along and writes
//! out what they said. Every step is bounded, and rounds go on until there is nothing to do, a
//! write is waiting to be submitted, or its time slice is over.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use slab::Slab;

use super::Shared;
use super::budget::Budget;
use super::connection::{Connection, Next, Wiring};
use super::inlet::Inlet;
use super::local::{LocalShard, Started};
use super::message::{CoreStats, Message};
use super::peer::{Peer, Protocol};
use super::router::Router;
use super::sweep::{self, Pressure, SWEEP_EVERY_MS, Verdict};
use crate::broker::{Event, SessionId};
use crate::log::LogError;
use crate::model::{ErrorCode, Now, Refusal, ShardId};
use crate::protocol::native::Encoder;
use crate::runtime::{CoreContext, Listener, ReadyList, Socket, Token, clock, host};

/// The longest that a core goes on with work in hand before it looks at its sockets and disk again.
/// Shorter gains no latency, and longer gains no throughput.
const TIME_SLICE: Duration = Duration::from_micros(250);
const MESSAGES_PER_ROUND: usize = 1024;
const CONNECTIONS_PER_ROUND: usize = 32;
const ACCEPT_RETRY_MS: u64 = 100;
const WARN_EVERY_MS: u64 = 60_000;
/// How long a shutdown waits for the disk. What it leaves unfinished, recovery settles.
const STOP_MS: u64 = 10_000;
/// Listeners count down from here on the ready list, and the connections' slots count up from zero.
const FIRST_LISTENER: usize = usize::MAX;

struct Port {
    protocol: Protocol,
    listener: Listener,
    token: Token<usize>,
    /// When to accept next, if it is not waiting for a client.
    accept_at_ms: Option<u64>,
}

struct Core {
    context: CoreContext,
    wiring: Wiring,
    ports: Vec<Port>,
    connections: Slab<Connection>,
    opened: u32,
    woken: ReadyList<usize>,
    to_run: VecDeque<usize>,
    to_flush: Vec<usize>,
    for_memory: VecDeque<usize>,
    sweep_at_ms: u64,
    /// When the log may next say that connections are refused.
    warn_at_ms: u64,
    stop_by_ms: Option<u64>,
}

/// Opens the core's shards, reports how that went, and serves until told to stop.
pub async fn run(
    index: usize,
    shared: Arc<Shared>,
    context: CoreContext,
    report: mpsc::Sender<Result<(), String>>,
) {
    let own: Vec<_> = (0..shared.shard_count)
        .map(ShardId)
        .filter(|shard| shared.core_of(*shard) == index)
        .collect();
    let mut shards = Vec::new();
    for id in &own {
        match super::open::open(&shared, *id, own.len()).await {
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
        to_run: VecDeque::new(),
        to_flush: Vec::new(),
        for_memory: VecDeque::new(),
        sweep_at_ms: 0,
        warn_at_ms: 0,
        stop_by_ms: None,
    };
    poll_fn(|cx| core.poll(&shared, cx)).await;
    core.reject_all(&Refusal::shutting_down());
}

impl Core {
    fn poll(&mut self, shared: &Shared, cx: &mut Context<'_>) -> Poll<()> {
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
                self.sweep(shared, now);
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
        let accepts = self.ports.iter().filter_map(|port| port.accept_at_ms);
        let own = self.stop_by_ms.into_iter().chain(accepts).chain(sweep_at_ms);
        let deadlines =
            self.wiring.router.shards.iter().filter_map(LocalShard::deadline_ms).chain(own);
        self.context.wake_at(deadlines.min().unwrap_or(u64::MAX));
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

    /// Returns whether it left some messages for the next round.
    fn drain_inbox(&mut self, shared: &Shared, now: Now) -> bool {
        for _ in 0..MESSAGES_PER_ROUND {
            let router = &mut self.wiring.router;
            let Some(message) = shared.inboxes[router.core].pop() else { return false };
            match message {
                Message::ToShard { shard, session, input } => {
                    router.send(shard, session, input, now)
                }
                Message::ToSession { shard, session, event } => {
                    self.deliver(shard, session, event, now)
                }
                Message::Adopt { socket, unread, peer } => {
                    router.stats.handoffs_in += 1;
                    self.add_connection(Socket::adopt(socket), unread, peer, now);
                }
                Message::Changed { session, outcome, resume } => {
                    if let Some(slot) =
                        self.slot_of(session).filter(|slot| !self.connections[*slot].is_closing())
                    {
                        resume(&mut self.connections[slot], outcome, &mut self.wiring, now);
                        self.queue_flush(slot);
                    }
                }
                Message::OnShard(shard, work) => router.work_on(shard, work, now),
                Message::Deleted(partitions) => {
                    for shard in &mut router.shards {
                        partitions
                            .iter()
                            .for_each(|partition| shard.broker.handle_deleted(*partition));
                    }
                    // Lets go of the old snapshot, which an idle core would otherwise keep alive.
                    router.catalog.latest();
                }
                Message::Call { shard, op, reply } => router.call(shard, op, reply, now),
                Message::Stats(reply) => reply(self.stats()),
                Message::Listen(protocol, listener) => {
                    let (listener, token) = (
                        Listener::adopt(listener),
                        self.woken.token(FIRST_LISTENER - self.ports.len()),
                    );
                    self.ports.push(Port { protocol, listener, token, accept_at_ms: Some(0) });
                }
                Message::Stop => {
                    router.stopping = true;
                    router.shards.iter_mut().for_each(|shard| shard.log.close());
                    self.ports.clear();
                    self.stop_by_ms = Some(now.steady_ms + STOP_MS);
                }
            }
        }
        true
    }

    fn stats(&self) -> CoreStats {
        CoreStats {
            connections: self.connections.len(),
            receive_bytes: self.wiring.budget.used_bytes(),
            rescues: self.context.rescues(),
            shards: self.wiring.router.shards.iter().map(LocalShard::stats).collect(),
            ..self.wiring.router.stats.clone()
        }
    }

    fn run_shards(&mut self, cx: &mut Context<'_>, now: Now) -> Result<Started, LogError> {
        let mut started = Started::default();
        for index in 0..self.wiring.router.shards.len() {
            let router = &mut self.wiring.router;
            let Started { write, read } = router.shards[index].poll(cx, now)?;
            started = Started { write: started.write || write, read: started.read || read };
            while let Some((shard, session, event)) = self.wiring.router.poll_event(index) {
                self.deliver(shard, session, event, now);
            }
        }
        Ok(started)
    }

    fn deliver(&mut self, shard: ShardId, session: SessionId, event: Event, now: Now) {
        if let Some(slot) = self.slot_of(session) {
            self.connections[slot].push_event(shard, event, &mut self.wiring, now);
            self.queue_flush(slot);
        }
    }

    /// Returns whether more clients may be waiting.
    fn accept(&mut self, port: usize, shared: &Shared, now: Now) -> bool {
        if self.ports[port].accept_at_ms.take_if(|at| *at <= now.steady_ms).is_none() {
            return false;
        }
        for _ in 0..CONNECTIONS_PER_ROUND {
            let Port { protocol, listener, token, .. } = &mut self.ports[port];
            match listener.poll_accept(&mut token.context()) {
                Poll::Pending => return false,
                Poll::Ready(Ok(socket)) => {
                    let open = shared.connections.fetch_add(1, Ordering::Relaxed);
                    let peer = Peer::new(*protocol, || {
                        socket.peer().map(|address| format!("/{address}")).unwrap_or_default()
                    });
                    let slot = self.add_connection(socket, Vec::new(), peer, now);
                    if open >= shared.config.max_connections {
                        let message = format!(
                            "the broker has its limit of {open} connections; raise `ulimit -n`"
                        );
                        if self.warn_at_ms <= now.steady_ms {
                            self.warn_at_ms = now.steady_ms + WARN_EVERY_MS;
                            tracing::warn!("refusing connections: {message}");
                        }
                        let connection = &mut self.connections[slot];
                        connection.reject(
                            &mut self.wiring,
                            &Refusal::new(ErrorCode::Unavailable, message),
                            now,
                        );
                        connection.flush(&mut self.wiring, now);
                        self.follow(slot, Next::Drop, now);
                    }
                }
                Poll::Ready(Err(error)) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    self.ports[port].accept_at_ms = Some(now.steady_ms + ACCEPT_RETRY_MS);
                    return false;
                }
            }
        }
        self.ports[port].accept_at_ms = Some(0);
        true
    }

    fn add_connection(&mut self, socket: Socket, unread: Vec<u8>, peer: Peer, now: Now) -> usize {
        let slot = self.connections.vacant_key();
        self.opened = self.opened.checked_add(1).unwrap_or(1);
        let session = SessionId {
            core: self.wiring.router.core as u32,
            serial: u64::from(self.opened) << 32 | slot as u64,
        };
        let inlet = Inlet::new(unread, &mut self.wiring.budget);
        self.connections.insert(Connection::new(
            socket,
            self.woken.token(slot),
            session,
            slot,
            inlet,
            peer,
            now,
        ));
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
                port.token.rearm();
                port.accept_at_ms = Some(0);
            } else if let Some(connection) = self.connections.get(slot) {
                connection.token.rearm();
                self.follow(slot, Next::Again, now);
            }
        }
        // Those that wait for memory are served in order, and nobody else gets any meanwhile.
        for _ in 0..self.for_memory.len().min(CONNECTIONS_PER_ROUND) {
            let Some(slot) = self.for_memory.pop_front_if(|slot| self.wiring.budget.admits(*slot))
            else {
                break;
            };
            let connection = &mut self.connections[slot];
            connection.queued.for_memory = false;
            (connection.heard_at_ms, connection.frame_at_ms) = (now.steady_ms, now.steady_ms);
            self.run_connection(slot, true, now);
        }
        for _ in 0..self.to_run.len().min(CONNECTIONS_PER_ROUND) {
            let Some(slot) = self.to_run.pop_front() else { break };
            if let Some(connection) = self.connections.get_mut(slot) {
                connection.queued.to_run = false;
                self.run_connection(slot, self.for_memory.is_empty(), now);
            }
        }
    }

    fn run_connection(&mut self, slot: usize, may_allocate: bool, now: Now) {
        let next = self.connections[slot].run(&mut self.wiring, may_allocate, now);
        self.queue_flush(slot);
        self.follow(slot, next, now);
    }

    fn can_feed_starved(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(&first) = self.for_memory.front() else { return false };
        self.wiring.budget.register(cx.waker());
        self.wiring.budget.admits(first)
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
                self.to_run.push_back(slot)
            }
            Next::Memory if !std::mem::replace(&mut queued.for_memory, true) => {
                self.wiring.router.stats.receive_waits += 1;
                self.for_memory.push_back(slot);
            }
            Next::Wait | Next::Again | Next::Memory => {}
            Next::Move(_) | Next::Drop => self.remove_connection(slot, next, now),
        }
    }

    fn remove_connection(&mut self, slot: usize, next: Next, now: Now) {
        let mut connection = self.connections.remove(slot);
        if connection.queued.for_memory {
            self.for_memory.retain(|waiting| *waiting != slot);
        }
        let moving =
            if let Next::Move(core) = next { Some((core, connection.unread())) } else { None };
        connection.release(&mut self.wiring, now);
        let router = &mut self.wiring.router;
        if let Some((core, unread)) = moving
            && let Ok(socket) = connection.socket.detach()
        {
            router.stats.handoffs_out += 1;
            router.shared.inboxes[core].push(Message::Adopt {
                socket,
                unread,
                peer: connection.peer,
            });
        } else {
            router.shared.connections.fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn sweep(&mut self, shared: &Shared, now: Now) {
        if now.steady_ms < self.sweep_at_ms {
            return;
        }
        self.sweep_at_ms = now.steady_ms + SWEEP_EVERY_MS;
        if self.wiring.router.shards.iter().any(|shard| shard.broker.is_short_of_send_memory()) {
            shared
                .send_shortage_until_ms
                .store(now.steady_ms + 2 * SWEEP_EVERY_MS, Ordering::Relaxed);
        }
        let pressure = Pressure {
            receive_is_clogged: self.wiring.budget.is_clogged() && !self.for_memory.is_empty(),
            send_is_exhausted: now.steady_ms
                < shared.send_shortage_until_ms.load(Ordering::Relaxed),
        };
        let verdicts = self
            .connections
            .iter()
            .map(|(slot, one)| (slot, sweep::judge(one, pressure, now.steady_ms)));
        for (slot, verdict) in
            verdicts.filter(|(_, verdict)| !matches!(verdict, Verdict::Keep)).collect::<Vec<_>>()
        {
            let connection = &mut self.connections[slot];
            match verdict {
                Verdict::Keep => {}
                Verdict::Ping => connection.ping(now),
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
