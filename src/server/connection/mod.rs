//! One client connection of any protocol. This file reads its frames, writes its output and closes
//! it, and `driver` runs its session. Nothing here may depend on which protocol that is.

pub mod driver;
pub mod frame_reader;
pub mod login;
#[cfg(any(test, feature = "fuzzing"))]
pub mod memory_core;
pub mod requests;
pub mod routes;
pub mod summary;
pub mod sweep;
#[cfg(test)]
mod tests;
mod throttle;

use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;

use foldhash::HashMap;

use super::core::message::{Handoff, Input};
use super::core::router::RequestRouter;
use super::limits::budget::{Budget, Charge, Need};
use super::limits::places::ConnectionSlot;
use crate::engine::SessionId;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{Action, Notice, Protocol, Session, Status};
use crate::runtime::{Detached, Socket, Stream, Token};
use crate::types::{Now, Refusal, ShardId};
use frame_reader::{FrameReader, Read, Received};
use login::Login;
use routes::Route;
use summary::UsesWithoutHandles;
use throttle::{DelayedSend, Mute};

/// A frame counts as at least this many bytes of work.
const MIN_FRAME_COST: usize = 1 << 10;
/// An unfinished frame counts as making progress each time this many more bytes arrive.
const PROGRESS_BYTES: usize = 2 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Greeting,
    Open,
    /// The final frame is queued. Further input is read and discarded for a moment, since closing
    /// with unread bytes would reset the connection and could lose that frame.
    Closing {
        told_peer: bool,
    },
}

/// What a connection needs after its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Wait,
    Again,
    Memory(Need),
    /// The connection is throttled by a rate limit until this time on the steady clock.
    Until(u64),
    Move(usize),
    Drop,
}

/// What all of a core's connections share.
pub struct CoreServices {
    pub router: RequestRouter,
    pub budget: Budget,
    /// The pending actions of the session that is being driven. Empty between inputs.
    pub actions: VecDeque<Action>,
}

pub struct Connection<S = Socket> {
    pub socket: S,
    pub token: Token<usize>,
    pub session: SessionId,
    pub slot: usize,
    protocol: &'static Protocol,
    protocol_session: Box<dyn Session>,
    pub login: Box<Login>,
    place: ConnectionSlot,
    phase: Phase,
    /// Whether the session has been told that the connection ends.
    has_ended: bool,
    pub frame_reader: FrameReader,
    received: Option<Received>,
    pub outbox: Outbox,
    /// When the socket stopped accepting writes, if it is blocked.
    blocked_since_ms: Option<u64>,
    /// The charge for requests and responses beyond the connection's allowance.
    requests: Option<Charge>,
    handles: HashMap<u32, Route>,
    without_handles: UsesWithoutHandles,
    delayed: Option<DelayedSend>,
    mute: Mute,
    /// Whether a send has waited for a rate limit since the client was last told of throttling.
    is_throttled: bool,
    /// When a shard last reported that others are waiting for the memory of this connection's
    /// deliveries.
    hoarding_at_ms: Option<u64>,

    /// The shards that may hold something for this session.
    pub shards: BTreeSet<ShardId>,
    /// When bytes last came, or the phase began.
    heard_at_ms: u64,
    /// When the frame that is now unfinished began, or last made progress.
    frame_at_ms: u64,
    /// When the client was last pinged.
    pinged_at_ms: u64,
    /// The shards that are waiting to hear whether the client is alive after that ping.
    probers: BTreeSet<ShardId>,
    pub queued: Queued,
}

/// Which of the core's queues a connection is in.
#[derive(Default)]
pub struct Queued {
    pub to_run: bool,
    pub to_flush: bool,
    /// The connection processes no frame until an earlier request is answered.
    pub for_answer: bool,
    pub until_ms: Option<u64>,
}

impl Connection {
    /// Detaches the socket for a move to another core. Call `release` first.
    pub fn detach(self, unread: Vec<u8>) -> std::io::Result<(Detached, Handoff)> {
        Ok((
            self.socket.detach()?,
            Handoff {
                protocol_session: self.protocol_session,
                login: self.login,
                place: self.place,
                unread,
            },
        ))
    }
}

impl<S: Stream> Connection<S> {
    pub fn new(
        socket: S,
        token: Token<usize>,
        session: SessionId,
        slot: usize,
        handoff: Handoff,
        services: &mut CoreServices,
        now: Now,
    ) -> Self {
        let Handoff { protocol_session, mut login, place, unread } = handoff;
        login.connected_ms.get_or_insert(now.unix_ms);
        services.budget.add_connection(slot);
        // The result can be ignored: the connection's first turn comes at once, and checks for
        // displacement.
        _ = place.poll_displaced(&token.context());
        let is_logged_in = protocol_session.status().is_logged_in;
        let mut connection = Self {
            socket,
            token,
            session,
            slot,
            phase: if is_logged_in { Phase::Open } else { Phase::Greeting },
            has_ended: false,
            protocol: protocol_session.protocol(),
            protocol_session,
            login,
            place,
            frame_reader: FrameReader::new(unread, &mut services.budget, slot),
            delayed: None,
            mute: Mute::default(),
            is_throttled: false,
            hoarding_at_ms: None,
            received: None,
            outbox: Outbox::default(),
            blocked_since_ms: None,
            requests: None,
            handles: HashMap::default(),
            without_handles: UsesWithoutHandles::default(),

            shards: BTreeSet::new(),
            heard_at_ms: now.steady_ms,
            frame_at_ms: now.steady_ms,
            pinged_at_ms: now.steady_ms,
            probers: BTreeSet::new(),
            queued: Queued::default(),
        };
        if !connection.protocol.has_greeting && !is_logged_in {
            connection.log_in_without_greeting(services, now);
        }
        connection
    }

    /// Restarts the timeouts for silence, after a wait that was not the client's fault.
    pub fn restart_timeouts(&mut self, now: Now) {
        self.heard_at_ms = now.steady_ms;
        self.frame_at_ms = now.steady_ms;
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing { .. })
    }

    /// Reads and processes frames. `turn` holds the bytes of work spent so far and their
    /// approximate limit.
    pub fn run(
        &mut self,
        services: &mut CoreServices,
        turn: (&mut usize, usize),
        now: Now,
    ) -> Next {
        if self.place.is_displaced() {
            self.reject(services, &ConnectionSlot::displacement(), now);
            self.flush(services, now);
            return Next::Drop;
        }
        let next = self.take_frames(services, turn, now);
        self.charge_requests(&mut services.budget);
        if let Some(received) = self.received.as_mut().filter(|_| next != Next::Again) {
            received.set_aside(&mut services.budget, self.slot);
        }
        next
    }

    fn take_frames(
        &mut self,
        services: &mut CoreServices,
        (spent, most): (&mut usize, usize),
        now: Now,
    ) -> Next {
        self.forward_delayed(services, now);
        while *spent < most {
            if self.is_closing() {
                return self.drain();
            }
            if let Some(next) = self.must_wait(services, now) {
                return next;
            }
            if self.has_too_many_requests(&mut services.budget) {
                return Next::Memory(Need::MoreRequests);
            }
            let outcome = match self.received.take() {
                Some(received) => self.take_frame(received, services, spent, now),
                None => self.read(services, now),
            };
            *spent += MIN_FRAME_COST;
            match outcome {
                Ok(Next::Again) => {}
                Ok(next) => return next,
                Err(refusal) => self.reject(services, &refusal, now),
            }
        }
        Next::Again
    }

    /// Returns what the connection must wait for, if it may not process a frame now.
    #[inline]
    fn must_wait(&mut self, services: &mut CoreServices, now: Now) -> Option<Next> {
        let status = self.protocol_session.status();
        self.mute.forward_due(self.session, &mut services.router, now);
        // A mute inside a large request could outlast the client's timeout. Held sends must be
        // forwarded first, though, since they hold memory that the rest of the request needs.
        let may_mute =
            !status.is_inside_frame && (!status.is_inside_request || self.mute.holds_sends());
        if may_mute && let Some(at_ms) = self.mute.deadline_ms(now) {
            return Some(Next::Until(at_ms));
        }
        let was_muted = may_mute && self.mute.end();
        let is_busy = self.awaits_answer(&status);
        let was_busy = std::mem::replace(&mut self.queued.for_answer, is_busy);
        if was_muted || (was_busy && !is_busy) {
            self.restart_timeouts(now);
        }
        if let Some(delayed) = &self.delayed {
            return Some(Next::Until(delayed.due_ms()));
        }
        (is_busy || self.outbox.is_backed_up() || self.login.is_checking).then_some(Next::Wait)
    }

    /// Whether the connection was waiting for a response that has now arrived.
    pub fn is_answered(&self) -> bool {
        self.queued.for_answer && !self.awaits_answer(&self.protocol_session.status())
    }

    #[inline]
    fn awaits_answer(&self, status: &Status) -> bool {
        status.is_busy
            || (status.can_let_frames_gather
                && self.received.is_none()
                && self.frame_reader.has_read_all)
    }

    fn read(&mut self, services: &mut CoreServices, now: Now) -> Result<Next, Refusal> {
        let had_bytes = self.frame_reader.unfinished().len();
        let cx = &mut self.token.context();
        let read = self.frame_reader.read(
            &mut self.socket,
            cx,
            (&*self.protocol_session, &services.router.shared.settings),
            &mut services.budget,
            self.slot,
            now.steady_ms,
        );
        services.router.stats.copied_between_reads_bytes +=
            std::mem::take(&mut self.frame_reader.copied_bytes);
        let has_progressed = had_bytes.div_ceil(PROGRESS_BYTES)
            < self.frame_reader.unfinished().len().div_ceil(PROGRESS_BYTES);
        match read {
            Read::Frames(received) => {
                self.received = Some(received);
                self.frame_at_ms = now.steady_ms;
            }
            Read::Partial if has_progressed => self.frame_at_ms = now.steady_ms,
            Read::Partial => {}
            Read::Pending => return Ok(Next::Wait),
            Read::NoMemory(need) => return Ok(Next::Memory(need)),
            Read::Invalid(refusal) => return Err(refusal),
            Read::End => {
                self.begin_closing(services, now);
                return Ok(Next::Again);
            }
            Read::Failed(error) => {
                tracing::debug!("a connection failed: {error}");
                return Ok(Next::Drop);
            }
        }
        if self.phase == Phase::Open {
            self.heard_at_ms = now.steady_ms;
        }
        Ok(Next::Again)
    }

    fn take_frame(
        &mut self,
        mut received: Received,
        services: &mut CoreServices,
        spent: &mut usize,
        now: Now,
    ) -> Result<Next, Refusal> {
        received.take_up(&mut services.budget, self.slot);
        let size = self
            .protocol_session
            .frame_len(&received.frames, &services.router.shared.settings)?
            .expect("the reader gives whole frames");
        let frame = received.frames.slice(..size);
        *spent += size;
        if let Some(next) = self.handle_frame(&frame, &received, spent, services, now)? {
            self.received = Some(received);
            return Ok(next);
        }
        if self.phase == Phase::Greeting && self.protocol_session.status().is_logged_in {
            self.enter(Phase::Open, now);
        }
        bytes::Buf::advance(&mut received.frames, size);
        self.received =
            Some(received).filter(|received| !received.frames.is_empty() && !self.is_closing());
        Ok(Next::Again)
    }

    /// Everything that has been read and not acted on.
    pub fn unread(&self) -> Vec<u8> {
        [
            self.received.as_ref().map_or(&[][..], |received| &received.frames),
            self.frame_reader.unfinished(),
        ]
        .concat()
    }

    /// The memory of what has been read and carries no credit.
    pub fn buffered_bytes(&self) -> usize {
        self.frame_reader.held_bytes() + self.received.as_ref().map_or(0, Received::set_aside_bytes)
    }

    /// Whether the broker itself has stopped reading, so that silence says nothing about the
    /// client.
    pub fn is_held_back(&self, budget: &Budget) -> bool {
        self.delayed.is_some()
            || match budget.waits_for(self.slot) {
                Some(Need::MoreRequests) => self.blocked_since_ms.is_none(),
                // A greeting that is whole in the kernel waits for another pool.
                Some(Need::Buffer(_)) if self.phase == Phase::Greeting => {
                    !self.frame_reader.is_gathering()
                }
                need => need.is_some(),
            }
    }

    pub fn flush(&mut self, services: &mut CoreServices, now: Now) -> Next {
        let was_backed_up = self.outbox.is_backed_up();
        let Ok(refunds) = self.write(now) else { return Next::Drop };
        let has_caught_up = self.has_caught_up(&mut services.budget);
        self.charge_requests(&mut services.budget);
        if self.is_overrun(&services.budget) {
            return Next::Drop;
        }
        for (shard, cost_bytes) in refunds.into_iter().filter(|_| self.phase == Phase::Open) {
            services.router.send(shard, self.session, Input::Written { cost_bytes }, now);
        }
        if self.phase == (Phase::Closing { told_peer: false })
            && self.outbox.is_empty()
            && !self.socket.has_unsent()
        {
            self.phase = Phase::Closing { told_peer: true };
            let told = matches!(
                self.socket.finish_writing(&mut self.token.context()),
                Poll::Ready(Ok(()))
            );
            return if told { Next::Again } else { Next::Drop };
        }
        let can_go_on = has_caught_up || (was_backed_up && !self.outbox.is_backed_up());
        if can_go_on { Next::Again } else { Next::Wait }
    }

    /// Writes as much as the socket takes, and returns the refunds that are now due to each shard.
    fn write(&mut self, now: Now) -> std::io::Result<Vec<(ShardId, usize)>> {
        let cx = &mut self.token.context();
        let mut refunds = Vec::new();
        let write = |slices: &[std::io::IoSlice<'_>]| self.socket.poll_write(cx, slices);
        if self.outbox.flush(Socket::MAX_SLICES, write, &mut refunds)? {
            self.blocked_since_ms = None;
        }
        let is_blocked = !self.outbox.is_empty() || self.socket.poll_flush(cx)?.is_pending();
        self.blocked_since_ms = is_blocked.then(|| self.blocked_since_ms.unwrap_or(now.steady_ms));
        Ok(refunds)
    }

    /// Ends the connection with a last frame that says why.
    pub fn reject(&mut self, services: &mut CoreServices, refusal: &Refusal, now: Now) {
        if self.is_closing() {
            return;
        }
        if !refusal.code.is_retryable() {
            services.router.stats.connections_rejected += 1;
        }
        self.audit(refusal, services);

        tracing::debug!("closing the connection from {:?}: {refusal}", self.socket.peer());
        self.notify(Notice::Closing(refusal), now);
        self.begin_closing(services, now);
    }

    pub(super) fn begin_closing(&mut self, services: &mut CoreServices, now: Now) {
        self.end_session(services, now);
        self.release(services, now);
        self.enter(Phase::Closing { told_peer: false }, now);
    }

    fn enter(&mut self, phase: Phase, now: Now) {
        self.phase = phase;
        self.heard_at_ms = now.steady_ms;
    }

    /// Releases the connection's memory, producers and consumers.
    pub fn release(&mut self, services: &mut CoreServices, now: Now) {
        self.received = None;
        self.delayed = None;
        self.mute = Mute::default();
        self.login.accounts = Default::default();
        self.frame_reader.clear(&self.socket);
        services.budget.stop_waiting(self.slot);
        for shard in std::mem::take(&mut self.shards) {
            services.router.send(shard, self.session, Input::Disconnect, now);
        }
    }

    /// Reads and discards the input of a closing connection.
    fn drain(&mut self) -> Next {
        let mut ignored = Vec::with_capacity(64 << 10);
        match self.socket.poll_read(&mut self.token.context(), &mut ignored) {
            Poll::Ready(Ok(0)) if self.phase == (Phase::Closing { told_peer: false }) => Next::Wait,
            Poll::Ready(Ok(0) | Err(_)) => Next::Drop,
            Poll::Ready(Ok(_)) => Next::Again,
            Poll::Pending => Next::Wait,
        }
    }

    pub fn has_output(&self) -> bool {
        !self.outbox.is_empty()
            || self.socket.has_unsent()
            || self.phase == (Phase::Closing { told_peer: false })
    }
}
