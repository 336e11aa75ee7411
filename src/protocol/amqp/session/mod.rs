//! One AMQP connection. It takes its frames in runs, as they were read, so that a run's publishes become one entry for
//! each queue, and its acks one request for each consumer.

mod closing;
mod runs;
mod starting;

use std::collections::BTreeSet;

use bytes::Bytes;

use super::PROTOCOL;
use super::calls::QueueRequest;
use super::channel::{Channel, Channels};
use super::consumers::{Consumers, News};
use super::exception::{Exception, PRECONDITION_FAILED};
use super::frames::{self, HEARTBEAT, PROTOCOL_HEADER, put_frame};
use super::handshake::{Stage, Terms};
use super::methods as id;
use super::operation::{self, Operation, PATIENCE_MS, Parts};
use super::publisher::Publisher;
use crate::engine::Event;
use crate::engine::internal::PublishOutcome;
use crate::format::Footprint;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{
    ALLOWANCE_BYTES, Action, CallReply, ClientLabels, Context, Notice, Protocol, Session, Settings,
    Status, Step, WholeFrames,
};
use crate::types::{Now, PartitionId, Refusal, ShardId};

/// The largest frame before the login, which leaves room for a long token.
const MAX_LOGIN_BYTES: usize = 15 << 10;

#[derive(Default)]
pub struct AmqpSession {
    terms: Terms,
    labels: ClientLabels,
    channels: Channels,
    publisher: Publisher,
    consumers: Consumers,
    operation: Option<Operation>,
    operation_count: u64,
    /// How much of the current run of frames has been processed.
    done_bytes: usize,
    /// Whether the next method waits until all that has been published is committed.
    is_draining: bool,
    /// The sum of [`Channel::held_bytes`].
    held_bytes: usize,
    /// The names of the exclusive queues that the connection has declared. Some may have been deleted.
    exclusive: BTreeSet<String>,
    heartbeat_at_ms: u64,
    has_closed: bool,
}

impl Session for AmqpSession {
    fn protocol(&self) -> &'static Protocol {
        &PROTOCOL
    }

    /// The driver is given all the whole frames as one, but a method of the connection alone.
    fn frame_len(&self, bytes: &[u8], _: &Settings) -> Result<Option<usize>, Refusal> {
        let Some(mut end) = self.next_len(bytes)? else { return Ok(None) };
        while self.terms.stage == Stage::Open
            && !frames::is_connection_method(bytes)
            && let Some(rest) = bytes.get(end..).filter(|rest| !frames::is_connection_method(rest))
            && let Ok(Some(size_bytes)) = self.next_len(rest)
            && size_bytes <= rest.len()
        {
            end += size_bytes;
        }
        Ok(Some(end))
    }

    fn whole_frames(&self, bytes: &[u8], _: &Settings) -> WholeFrames {
        // Until the connection is open, each frame can change how the next one is measured.
        let mut left = if self.terms.stage == Stage::Open { usize::MAX } else { 1 };
        let whole = WholeFrames::scan(bytes, |rest| {
            left = left.checked_sub(1)?;
            self.next_len(rest).ok()?
        });
        // No frame is kept once its run has been processed.
        WholeFrames { count: whole.count.min(1), ..whole }
    }

    fn handle_frame(
        &mut self,
        run: &Bytes,
        _: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        if self.terms.stage == Stage::Header {
            if run == PROTOCOL_HEADER {
                self.terms.start(cx);
            } else {
                cx.out.headers().extend_from_slice(PROTOCOL_HEADER);
                cx.act(Action::Close);
            }
            return Ok(Step::Done);
        }
        let step = self.take_run(run, cx);
        self.flush(cx);
        Ok(step)
    }

    fn handle_login(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        outcome.map(|()| self.terms.handle_login(cx))
    }

    fn handle_event(&mut self, shard: Option<ShardId>, event: Event, cx: &mut Context<'_>) {
        let handle = event.handle;
        match (self.consumers.handle_event(shard, event, &self.terms, cx), &mut self.operation) {
            (Ok(news), Some(operation)) => operation.handle_news(handle, news),
            (Ok(_), None) => {}
            (Err((channel, refusal)), operation) => {
                match operation.as_mut().filter(|one| one.handles.contains(&handle)) {
                    Some(operation) => operation.handle_news(handle, News::Failed(refusal)),
                    None => self.raise((channel, id::BASIC_CONSUME), &refusal.into(), cx),
                }
            }
        }
        self.flush(cx);
    }

    fn handle_reply(&mut self, ticket: u64, reply: CallReply, cx: &mut Context<'_>) {
        // A clean-up after a channel's error has no operation.
        if let Some(operation) = self.operation.as_mut().filter(|operation| operation.id == ticket)
        {
            operation.handle_reply(reply);
            self.flush(cx);
        }
    }

    fn handle_published(&mut self, to: PartitionId, outcome: PublishOutcome, cx: &mut Context<'_>) {
        if let Some((channels, refusal)) =
            self.publisher.handle_outcome(to, outcome, &mut self.channels, cx)
        {
            for channel in channels.into_iter().filter(|channel| *channel != 0) {
                match self
                    .operation
                    .as_mut()
                    .filter(|one| (one.channel, one.method) == (channel, id::TX_COMMIT))
                {
                    Some(commit) => commit.fail(refusal.clone()),
                    None => self.raise(
                        (channel, id::BASIC_PUBLISH),
                        &PRECONDITION_FAILED.because(&refusal.message),
                        cx,
                    ),
                }
            }
        }
        self.flush(cx);
    }

    fn deadline_ms(&self) -> Option<u64> {
        let has_work = self.operation.is_some()
            || self.publisher.has_timed_work()
            || self.consumers.has_timed_work();
        if has_work {
            Some(0)
        } else {
            let heartbeat_at_ms = (self.terms.heartbeat_ms > 0).then_some(self.heartbeat_at_ms);
            heartbeat_at_ms.into_iter().chain(self.consumers.check_at_ms).min()
        }
    }

    fn handle_timeout(&mut self, cx: &mut Context<'_>) {
        let now_ms = cx.now.steady_ms;
        if self.terms.heartbeat_ms > 0
            && self.heartbeat_at_ms <= now_ms
            && self.terms.stage == Stage::Open
        {
            self.heartbeat_at_ms = now_ms + self.terms.heartbeat_ms / 2;
            put_frame(cx.out.headers(), HEARTBEAT, 0, |_| {});
        }
        for (channel, exception) in self.consumers.find_overdue(now_ms) {
            self.raise((channel, 0), &exception, cx);
        }
        self.publisher.handle_timeout(&self.terms, cx);
        let Self { terms, consumers, publisher, operation, .. } = self;
        // An operation may be waiting on a handle that would be replaced.
        match operation {
            Some(operation) if !operation.handles.is_empty() => {}
            _ => consumers.handle_timeout(now_ms.saturating_sub(PATIENCE_MS / 3), cx),
        }
        let parts = &mut Parts { terms, consumers, queues: &mut publisher.queues };
        if let Some(Err(exception)) =
            operation.as_mut().map(|operation| operation.handle_timeout(parts, cx))
        {
            self.raise((0, 0), &exception, cx);
        }
        self.flush(cx);
    }

    /// A client is dead once it has missed two heartbeats.
    fn idle_timeout_ms(&self) -> u64 {
        match self.terms.heartbeat_ms {
            _ if self.terms.stage < Stage::Open => PROTOCOL.idle_timeout_ms,
            0 => u64::MAX,
            heartbeat_ms => 2 * heartbeat_ms + heartbeat_ms / 2,
        }
    }

    /// What a client has published before it hung up is stored, unless that could take any time.
    fn handle_hang_up(&mut self, _: &[u8], _: &mut Context<'_>) -> bool {
        self.terms.stage == Stage::Open && !self.publisher.is_blocked()
    }

    fn handle_close(&mut self, cx: &mut Context<'_>) {
        self.publisher.finish(cx);
        let (_, mut requests) = self.close_all(0, cx);
        requests
            .extend(self.operation.take().into_iter().flat_map(|operation| operation.abandon(cx)));
        for mut request in requests {
            if let QueueRequest::AutoDelete { is_early, .. } = &mut request {
                *is_early = true;
            }
            operation::call(0, request, &self.terms, cx);
        }
    }

    fn put_notice(&self, notice: Notice<'_>, out: &mut Outbox, _: Now) {
        if let Notice::Closing(refusal) = notice
            && self.terms.stage > Stage::Header
        {
            Exception::of_connection(refusal).put_close(out.headers(), 0, 0);
        }
    }

    fn status(&self) -> Status {
        let is_waiting = self.is_draining && !self.publisher.queues.is_empty();
        Status {
            is_logged_in: self.terms.stage > Stage::Login,
            is_busy: self.operation.is_some() || is_waiting || self.publisher.is_full(),
            // A consumer's acks must not wait behind the publisher.
            can_let_frames_gather: self.consumers.is_empty()
                && self.publisher.queues.is_streaming(),
            is_inside_frame: self.done_bytes > 0,
            is_inside_request: self.held_bytes > ALLOWANCE_BYTES,
            ..Status::default()
        }
    }

    fn client_labels(&self) -> ClientLabels {
        self.labels.clone()
    }

    fn unanswered_bytes(&self) -> usize {
        self.held_bytes + self.publisher.size_bytes()
    }
}

impl AmqpSession {
    fn next_len(&self, bytes: &[u8]) -> Result<Option<usize>, Refusal> {
        match self.terms.stage {
            Stage::Header => Ok(Some(PROTOCOL_HEADER.len())),
            Stage::Login => frames::frame_len(bytes, MAX_LOGIN_BYTES),
            _ => frames::frame_len(bytes, self.terms.max_frame_bytes),
        }
    }

    fn channel(&mut self, number: u16) -> &mut Channel {
        self.channels.entry(number).or_default()
    }

    /// Sends what the last input has made due, and moves the operation along.
    fn flush(&mut self, cx: &mut Context<'_>) {
        let Self { terms, consumers, publisher, operation, .. } = self;
        let parts = &mut Parts { terms, consumers, queues: &mut publisher.queues };
        if let Some(outcome) = operation.as_mut().and_then(|operation| operation.advance(parts, cx))
            && let Some(Operation { channel, method, .. }) = operation.take()
        {
            match outcome {
                Err(exception) => self.raise((channel, method), &exception, cx),
                Ok(()) if method == id::CONNECTION_CLOSE => self.close(cx),
                Ok(()) => {}
            }
        }
        self.consumers.flush(cx);
        self.publisher.queues.send_due(cx);
    }
}
