//! Takes a run of frames. It handles publishes and acks at once, and makes an operation of any other method.

use super::AmqpSession;
use crate::format::amqp::Message;
use crate::format::amqp::table::Reader;
use crate::protocol::amqp::channel::Mode;
use crate::protocol::amqp::consumers::OPENING;
use crate::protocol::amqp::content::{self, PartialMessage};
use crate::protocol::amqp::exception::{
    CHANNEL_ERROR, Exception, FRAME_ERROR, PRECONDITION_FAILED, RESOURCE_ERROR, UNEXPECTED_FRAME,
};
use crate::protocol::amqp::frames::{BODY, Frame, HEADER, HEARTBEAT, METHOD, put_plain};
use crate::protocol::amqp::handshake::{Stage, put_open_ok};
use crate::protocol::amqp::methods::{self as id, Method, MethodId, Verdict};
use crate::protocol::amqp::operation::{Next, Operation};
use crate::protocol::session::{ALLOWANCE_BYTES, ClientLabels, Context, Step, TURN_BYTES};

/// What a connection's open transactions and unfinished messages may take, beyond one message.
const MAX_HELD_BYTES: usize = 64 << 20;

/// What has become of a frame.
enum Taken {
    Yes,
    /// The frame must be passed in again, and the run ends with this step.
    Later(Step),
}

/// Reads the client's properties in `connection.start-ok`.
fn client_labels(payload: &[u8]) -> Option<ClientLabels> {
    let properties = Reader(payload.get(4..)?).table()?;
    let text = |name| properties.get(name).and_then(|value| value.as_text()).unwrap_or_default();
    Some(ClientLabels {
        name: ClientLabels::text(&[text("connection_name")]),
        software: ClientLabels::text(&[text("product"), text("version")]),
        ..ClientLabels::default()
    })
}

impl AmqpSession {
    pub(super) fn take_run(&mut self, run: &[u8], cx: &mut Context<'_>) -> Step {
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
        if method == id::CONNECTION_START_OK {
            self.labels = client_labels(frame.payload).unwrap_or_default();
        }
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
}
