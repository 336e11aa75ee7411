//! One AMQP connection. It takes its frames in runs, as they were read, so that a run's publishes become one entry for
//! each queue, and its acks one request for each consumer.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;

use super::calls::{BindTarget, QueueRequest};
use super::channel::{Channel, Channels, Mode};
use super::consumers::{Consumer, Consumers, OPENING};
use super::content::{self, PartialMessage};
use super::exception::{
    CHANNEL_ERROR, Exception, FRAME_ERROR, NOT_ALLOWED, NOT_FOUND, NOT_IMPLEMENTED,
    PRECONDITION_FAILED, RESOURCE_ERROR, UNEXPECTED_FRAME,
};
use super::frames::{
    self, BODY, Frame, HEADER, HEARTBEAT, METHOD, PROTOCOL_HEADER, put_frame, put_plain,
};
use super::handshake::{Stage, Terms, put_open_ok};
use super::methods::{self as id, Consume, Method, MethodId, Verdict};
use super::operation::{self, Next, Operation, PATIENCE_MS, Parts};
use super::publisher::Publisher;
use super::{PROTOCOL, REPLY_TO};
use crate::catalog::Use;
use crate::catalog::queues::{Queue, QueueDeclaration, QueueType};
use crate::engine::Event;
use crate::engine::internal::PublishOutcome;
use crate::format::Footprint;
use crate::format::amqp::Message;
use crate::format::amqp::table::{Reader, Table};
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{
    ALLOWANCE_BYTES, Action, CallReply, Context, Notice, Protocol, Session, Settings, Status, Step,
    TURN_BYTES, WholeFrames,
};
use crate::routing::names;
use crate::types::{Now, PartitionId, Refusal, ShardId};

/// The largest frame before the login, which leaves room for a long token.
const MAX_LOGIN_BYTES: usize = 15 << 10;
/// What a connection's open transactions and unfinished messages may take, beyond one message.
const MAX_HELD_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct AmqpSession {
    terms: Terms,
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

/// What has become of a frame.
enum Taken {
    Yes,
    /// The frame must be passed in again, and the run ends with this step.
    Later(Step),
}

fn random_name(prefix: &str) -> String {
    format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(fastrand::u128(..).to_le_bytes()))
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
                    Some(operation) => {
                        operation.handle_news(handle, super::consumers::News::Failed(refusal))
                    }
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
            (self.terms.heartbeat_ms > 0).then_some(self.heartbeat_at_ms)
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
        if let Some(Operation { next: Next::CleanUp(pending, _), .. }) = self.operation.take() {
            requests.extend(pending);
        }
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
            is_inside_frame: self.done_bytes > 0,
            is_inside_request: self.held_bytes > ALLOWANCE_BYTES,
            ..Status::default()
        }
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

    fn close(&mut self, cx: &mut Context<'_>) {
        self.has_closed = true;
        cx.act(Action::Close);
    }

    /// Closes the channel or the connection for an error in the method.
    #[cold]
    fn raise(
        &mut self,
        (channel, method): (u16, MethodId),
        exception: &Exception,
        cx: &mut Context<'_>,
    ) {
        if self.has_closed || self.channels.get(&channel).is_some_and(|found| found.is_closing) {
            return;
        }
        tracing::debug!(
            "closing an AMQP channel or connection with {}: {}",
            exception.code.0,
            exception.detail
        );
        if channel == 0 || exception.closes_connection() {
            exception.put_close(cx.out.headers(), 0, method);
            return self.close(cx);
        }
        // The client has closed the channel since it published the message that has failed.
        if !self.channels.contains_key(&channel) {
            return;
        }
        // A cancel or a get cannot be answered now, since the channel's handles are closed.
        self.operation
            .take_if(|operation| operation.channel == channel && operation.method != id::TX_COMMIT);
        exception.put_close(cx.out.headers(), channel, method);
        let (_, queues) = self.close_channel(0, channel, cx);
        if !queues.is_empty() {
            operation::call(
                0,
                QueueRequest::AutoDelete { queues, is_early: true },
                &self.terms,
                cx,
            );
        }
        self.channels.insert(channel, Channel { is_closing: true, ..Channel::default() });
    }

    /// Returns what [`Consumers::close_channel`] does.
    fn close_channel(
        &mut self,
        request: u64,
        number: u16,
        cx: &mut Context<'_>,
    ) -> (Vec<u32>, Vec<PartitionId>) {
        if let Some(channel) = self.channels.remove(&number) {
            self.held_bytes -= channel.held_bytes();
            self.publisher.forget(&channel);
        }
        self.consumers.close_channel(request, number, cx)
    }

    /// Closes every channel. Returns the handles that will answer, and the calls that clean up afterwards.
    fn close_all(&mut self, request: u64, cx: &mut Context<'_>) -> (Vec<u32>, Vec<QueueRequest>) {
        let (mut handles, mut queues) = (Vec::new(), Vec::new());
        for number in Vec::from_iter(self.channels.keys().copied()) {
            let closed = self.close_channel(request, number, cx);
            handles.extend(closed.0);
            queues.extend(closed.1);
        }
        let names = Vec::from_iter(std::mem::take(&mut self.exclusive));
        let exclusive = (!names.is_empty()).then_some(QueueRequest::DeleteExclusive(names));
        (handles, exclusive.into_iter().chain(auto_delete(queues)).collect())
    }

    fn take_run(&mut self, run: &[u8], cx: &mut Context<'_>) -> Step {
        let mut rest = &run[std::mem::take(&mut self.done_bytes)..];
        self.is_draining = false;
        while !rest.is_empty() && !self.has_closed {
            let done_bytes = run.len() - rest.len();
            let Some(frame) = Frame::take(&mut rest) else {
                self.raise((0, 0), &FRAME_ERROR.because("a frame lacks its end marker"), cx);
                break;
            };
            let mut method =
                if frame.kind == METHOD { Reader(frame.payload).u32().unwrap_or(0) } else { 0 };
            let outcome = match frame.kind {
                _ if self.operation.is_some()
                    || self.publisher.is_full()
                    || cx.work_bytes > TURN_BYTES =>
                {
                    Ok(Taken::Later(Step::Again))
                }
                HEARTBEAT if frame.channel == 0 => Ok(Taken::Yes),
                METHOD if frame.channel == 0 => self.take_connection_method(method, frame, cx),
                METHOD | HEADER | BODY if frame.channel != 0 => {
                    self.take_frame(&mut method, frame, &mut rest, cx)
                }
                _ => Err(FRAME_ERROR
                    .because("a frame has an unknown type, or the wrong channel for its type")),
            };
            match outcome {
                Ok(Taken::Yes) => {}
                Ok(Taken::Later(step)) => {
                    self.done_bytes = done_bytes;
                    return step;
                }
                Err(exception) => self.raise((frame.channel, method), &exception, cx),
            }
        }
        Step::Done
    }

    fn take_connection_method(
        &mut self,
        method: MethodId,
        frame: Frame<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Taken, Exception> {
        if method != id::CONNECTION_CLOSE {
            return Ok(
                match self.terms.handle(
                    method,
                    Reader(frame.payload.get(4..).unwrap_or_default()),
                    cx,
                )? {
                    Step::Done if method == id::CONNECTION_OPEN => {
                        self.heartbeat_at_ms = cx.now.steady_ms + self.terms.heartbeat_ms / 2;
                        put_open_ok(cx.out.headers());
                        Taken::Yes
                    }
                    Step::Done => Taken::Yes,
                    // Such a method is a run of its own, which the login ends.
                    login => Taken::Later(login),
                },
            );
        }
        let Some(mut operation) = self.begin((0, method), true, cx) else {
            return Ok(Taken::Later(Step::Again));
        };
        let (handles, requests) = self.close_all(operation.id, cx);
        (operation.handles, operation.next) = (handles, Next::CleanUp(requests, String::new()));
        self.operation = Some(operation);
        Ok(Taken::Yes)
    }

    /// Makes an operation, unless messages that were published before it are not yet committed.
    fn begin(
        &mut self,
        method: (u16, MethodId),
        wants_reply: bool,
        cx: &mut Context<'_>,
    ) -> Option<Operation> {
        self.consumers.flush(cx);
        self.is_draining = !self.publisher.queues.is_empty();
        self.operation_count += 1;
        (!self.is_draining).then(|| {
            Operation::new(OPENING + self.operation_count, method, wants_reply, cx.now.steady_ms)
        })
    }

    /// Handles a frame of a channel. A publish may take further frames off `rest`.
    #[inline]
    fn take_frame<'a>(
        &mut self,
        id: &mut MethodId,
        frame: Frame<'a>,
        rest: &mut &'a [u8],
        cx: &mut Context<'_>,
    ) -> Result<Taken, Exception> {
        let number = frame.channel;
        match self.channels.get(&number) {
            _ if self.terms.stage < Stage::Open => {
                return Err(CHANNEL_ERROR.because("the connection is not open"));
            }
            None if *id == id::CHANNEL_CLOSE_OK => return Ok(Taken::Yes),
            None if *id != id::CHANNEL_OPEN => {
                return Err(CHANNEL_ERROR.because("expected 'channel.open'"));
            }
            Some(channel) if channel.is_closing => {
                match *id {
                    id::CHANNEL_CLOSE_OK => _ = self.channels.remove(&number),
                    id::CHANNEL_CLOSE => put_plain(cx.out, number, id::CHANNEL_CLOSE_OK),
                    _ => {}
                }
                return Ok(Taken::Yes);
            }
            Some(channel) if channel.partial.is_some() => {
                *id = id::BASIC_PUBLISH;
                return self.add_content(frame, cx);
            }
            _ if frame.kind != METHOD => return Err(UNEXPECTED_FRAME.because("expected a method")),
            _ => {}
        }
        let (method, no_wait) =
            id::decode(*id, Reader(frame.payload.get(4..).unwrap_or_default()))?;
        match method {
            Method::Publish(publish) => match content::take_whole(publish, number, rest) {
                Some(message) => self.publish(number, message, publish.is_mandatory, cx)?,
                None => self.channel(number).partial = Some(PartialMessage::new(publish).into()),
            },
            Method::Settle { tag, is_multiple, verdict } => {
                self.settle(number, tag, is_multiple, verdict)?
            }
            Method::Ignored | Method::CloseOk => {}
            method => {
                let Some(mut operation) = self.begin((number, *id), !no_wait, cx) else {
                    return Ok(Taken::Later(Step::Again));
                };
                self.start(&mut operation, method, cx)?;
                self.operation = Some(operation);
                self.flush(cx);
            }
        }
        Ok(Taken::Yes)
    }

    fn channel(&mut self, number: u16) -> &mut Channel {
        self.channels.entry(number).or_default()
    }

    fn add_content(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> Result<Taken, Exception> {
        let size_bytes = content::read_header(frame.payload)
            .filter(|_| frame.kind == HEADER)
            .map_or(0, |(size, _)| size);
        // A connection that holds memory must go on, or it could wait for itself.
        if size_bytes > ALLOWANCE_BYTES as u64
            && self.held_bytes <= ALLOWANCE_BYTES
            && !cx.admit_large_request()
        {
            return Ok(Taken::Later(Step::NeedsRoom));
        }
        let mut partial =
            self.channel(frame.channel).partial.take().expect("the caller has found it");
        self.held_bytes -= partial.size_bytes();
        partial.add(frame, cx.settings.max_message_bytes)?;
        match partial.message() {
            Some(message) => self.publish(frame.channel, message, partial.is_mandatory, cx)?,
            None => {
                self.held_bytes += partial.size_bytes();
                self.channel(frame.channel).partial = Some(partial);
            }
        }
        if self.held_bytes > MAX_HELD_BYTES + cx.settings.max_message_bytes {
            return Err(RESOURCE_ERROR
                .because("too many large messages are unfinished; send them one after another"));
        }
        Ok(Taken::Yes)
    }

    #[inline]
    fn publish(
        &mut self,
        number: u16,
        message: Message<'_>,
        is_mandatory: bool,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let channel = self.channels.entry(number).or_default();
        let before_bytes = channel.held_bytes();
        self.publisher.publish((number, channel), message, is_mandatory, &self.terms, cx)?;
        self.held_bytes += channel.held_bytes() - before_bytes;
        if before_bytes > 0 && self.held_bytes > MAX_HELD_BYTES {
            let detail = format!(
                "a connection's open transactions may take {} MiB; commit sooner",
                MAX_HELD_BYTES >> 20
            );
            return Err(PRECONDITION_FAILED.because(detail));
        }
        Ok(())
    }

    #[inline]
    fn settle(
        &mut self,
        number: u16,
        tag: u64,
        is_multiple: bool,
        verdict: Verdict,
    ) -> Result<(), Exception> {
        match &mut self.channels.entry(number).or_default().mode {
            Mode::Transactions(open) => self
                .consumers
                .take(number, tag, is_multiple, |run| open.settled.push((run, verdict))),
            _ => self.consumers.settle_tags(number, tag, is_multiple, verdict),
        }
    }

    /// Starts the operation for a method that has a reply.
    fn start(
        &mut self,
        operation: &mut Operation,
        method: Method<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let number = operation.channel;
        match method {
            Method::Open if number > self.terms.max_channel => {
                return Err(NOT_ALLOWED.because(format!(
                    "a channel's number may be at most {}",
                    self.terms.max_channel
                )));
            }
            Method::Open if self.channels.contains_key(&number) => {
                return Err(CHANNEL_ERROR.because("second 'channel.open' seen"));
            }
            Method::Open => _ = self.channel(number),
            Method::Close => {
                let (handles, queues) = self.close_channel(operation.id, number, cx);
                (operation.handles, operation.next) =
                    (handles, Next::CleanUp(auto_delete(queues), String::new()));
            }
            Method::Call(request) => self.call(operation, *request, cx)?,
            Method::Qos { count, is_global } => {
                self.consumers.set_prefetch(number, count, is_global)
            }
            Method::Consume(asked) => self.consume(operation, asked, cx)?,
            Method::Cancel(tag) => {
                self.channel(number).reply_to.take_if(|(own, _)| *own == tag);
                let (handle, queue) = self.consumers.cancel(operation.id, number, &tag, cx);
                operation.handles.extend(handle);
                operation.next = Next::CleanUp(auto_delete(queue.into_iter().collect()), tag);
            }
            Method::Get { queue, is_no_ack } => {
                let queue = self.readable_queue(number, queue, cx)?;
                if queue.record.kind == QueueType::Stream {
                    return Err(NOT_IMPLEMENTED.because("basic.get is not supported by streams"));
                }
                operation.handles.push(self.consumers.get(
                    operation.id,
                    number,
                    &queue,
                    is_no_ack,
                    cx,
                ));
                operation.next = Next::Get { queue: queue.into(), is_no_ack };
            }
            Method::Recover => self.consumers.settle_tags(number, 0, true, Verdict::Requeue)?,
            Method::SelectConfirms | Method::SelectTransactions => {
                let mode = &mut self.channel(number).mode;
                match (&*mode, method) {
                    (Mode::Plain, Method::SelectConfirms) => {
                        *mode = Mode::Confirms(Default::default())
                    }
                    (Mode::Plain, _) => *mode = Mode::Transactions(Default::default()),
                    (Mode::Confirms(_), Method::SelectConfirms)
                    | (Mode::Transactions(_), Method::SelectTransactions) => {}
                    _ => {
                        return Err(PRECONDITION_FAILED
                            .because("cannot switch between confirm and tx mode"));
                    }
                }
            }
            Method::Commit | Method::Rollback => {
                let Mode::Transactions(open) = &mut self.channel(number).mode else {
                    return Err(PRECONDITION_FAILED.because("channel is not transactional"));
                };
                let open = std::mem::take(open);
                self.held_bytes -= open.size_bytes;
                match method {
                    Method::Commit => operation.commit(open, &mut self.publisher.queues, cx),
                    _ => open
                        .settled
                        .into_iter()
                        .for_each(|(run, _)| self.consumers.put_back(number, run)),
                }
            }
            Method::Flow
            | Method::CloseOk
            | Method::Ignored
            | Method::Publish(_)
            | Method::Settle { .. } => {}
        }
        Ok(())
    }

    /// Replaces an empty name by that of the channel's last declared queue.
    fn complete_name(&mut self, channel: u16, name: &mut String) -> Result<(), Exception> {
        if name.is_empty() {
            *name = self
                .channel(channel)
                .last_queue
                .clone()
                .ok_or_else(|| NOT_FOUND.because("no previously declared queue"))?;
        }
        Ok(())
    }

    fn readable_queue(
        &mut self,
        channel: u16,
        mut name: String,
        cx: &mut Context<'_>,
    ) -> Result<Queue, Exception> {
        self.complete_name(channel, &mut name)?;
        let Terms { namespace, user, .. } = &self.terms;
        cx.audited(cx.catalog.admit(
            cx.principal,
            &names::queue_topic(namespace, &name),
            Use::Consume,
        ))?;
        Ok(cx.catalog.queue_for(namespace, &name, *user)?)
    }

    fn call(
        &mut self,
        operation: &mut Operation,
        mut request: QueueRequest,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let number = operation.channel;
        let declared = match &mut request {
            QueueRequest::DeclareQueue { declaration, is_named_by_broker } => {
                if declaration.name.is_empty() {
                    (declaration.name, *is_named_by_broker) = (random_name("amq.gen-"), true);
                }
                if declaration.is_exclusive {
                    self.remember_exclusive(&declaration.name, cx);
                }
                Some(declaration.name.clone())
            }
            QueueRequest::FindQueue(name) => {
                self.complete_name(number, name).map(|()| Some(name.clone()))?
            }
            QueueRequest::PurgeQueue(name) | QueueRequest::DeleteQueue { name, .. } => {
                self.complete_name(number, name).map(|()| None)?
            }
            QueueRequest::Bind { to: BindTarget::Queue(name), key, .. } if name.is_empty() => self
                .complete_name(number, name)
                .and_then(|()| self.complete_name(number, key))
                .map(|()| None)?,
            _ => None,
        };
        if let Some(name) = declared {
            self.channel(number).last_queue = Some(name.clone());
            operation.next = Next::Reply(name);
        }
        operation.call(request, &self.terms, cx);
        Ok(())
    }

    fn remember_exclusive(&mut self, name: &str, cx: &Context<'_>) {
        let Terms { namespace, user, .. } = &self.terms;
        // Each time that the set has doubled, it loses the queues that have been deleted.
        if self.exclusive.len().is_power_of_two() && !self.exclusive.contains(name) {
            self.exclusive.retain(|name| cx.catalog.queue_for(namespace, name, *user).is_ok());
        }
        self.exclusive.insert(name.into());
    }

    fn consume(
        &mut self,
        operation: &mut Operation,
        mut asked: Consume<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let (number, now_ms) = (operation.channel, cx.now.unix_ms);
        if asked.tag.is_empty() {
            asked.tag = random_name("amq.ctag-");
        }
        if self.consumers.has_tag(number, &asked.tag) {
            return Err(NOT_ALLOWED
                .because(format!("attempt to reuse consumer tag '{}'", asked.tag.escape_debug())));
        }
        if asked.queue != REPLY_TO {
            let queue = self.readable_queue(number, asked.queue.clone(), cx)?;
            let consumer = Consumer::listening(
                number,
                &queue,
                &asked,
                self.consumers.prefetch(number),
                now_ms,
            )?;
            operation.handles.push(self.consumers.open(consumer, cx));
            operation.next = Next::Reply(asked.tag);
            return Ok(());
        }
        let name = random_name(&format!("{REPLY_TO}."));
        match &mut self.channel(number).reply_to {
            _ if !asked.is_no_ack => {
                return Err(PRECONDITION_FAILED.because("reply consumer cannot acknowledge"));
            }
            Some(_) => return Err(PRECONDITION_FAILED.because("reply consumer already set")),
            reply_to => *reply_to = Some((asked.tag.clone(), name.clone())),
        }
        self.remember_exclusive(&name, cx);
        let declaration = QueueDeclaration {
            name: name.clone(),
            is_exclusive: true,
            is_auto_delete: true,
            ..Default::default()
        };
        operation.call(
            QueueRequest::DeclareQueue { declaration, is_named_by_broker: true },
            &self.terms,
            cx,
        );
        let asked = Consume {
            queue: asked.queue,
            tag: asked.tag,
            is_no_ack: true,
            is_exclusive: false,
            arguments: Table(&[]),
        };
        operation.next = Next::Consume(
            name,
            Box::new(move |queue| Consumer::listening(number, queue, &asked, (0, 0), now_ms)),
        );
        Ok(())
    }
}

fn auto_delete(queues: Vec<PartitionId>) -> Vec<QueueRequest> {
    Vec::from_iter(
        (!queues.is_empty()).then_some(QueueRequest::AutoDelete { queues, is_early: false }),
    )
}
