//! A method that waits for shards or for another thread before it is answered. A connection has one at a time, and
//! takes no frame meanwhile, so its methods take effect in the order in which they were sent.

use bytes::{BufMut, BytesMut};

use super::calls::{QueueCall, QueueRequest, counts_in};
use super::channel::Transaction;
use super::consumers::{Consumer, Consumers, News, OPENING, redelivered};
use super::exception::{ACCESS_REFUSED, CONNECTION_FORCED, Exception, PRECONDITION_FAILED};
use super::frames::put_method;
use super::handshake::Terms;
use super::methods::{self as id, MethodId, Verdict, reply_to};
use super::send_queues::SendQueues;
use crate::catalog::Use;
use crate::catalog::queues::Queue;
use crate::engine::transactions::{Membership, TransactionOp};
use crate::format::amqp::table::put_short_string;
use crate::protocol::session::{Action, Call, CallReply, Context, transaction_in};
use crate::types::transaction::{Outcome, TransactionId};
use crate::types::{ErrorCode, Refusal};

/// How long an operation waits for a shard that cannot be reached.
pub const PATIENCE_MS: u64 = 30_000;
/// A transaction is open only while it is being committed. One that a crash leaves open holds up its queues for this long.
const TRANSACTION_MS: u64 = 10_000;

type MakeConsumer = Box<dyn FnOnce(&Queue) -> Result<Consumer, Exception> + Send>;

/// What an operation does once all that it has asked for has been answered.
pub enum Next {
    /// Answers the method. The text is the queue's name or the consumer's tag, if the reply has one.
    Reply(String),
    /// Makes these calls, which clean up after consumers, and then replies.
    CleanUp(Vec<QueueRequest>, String),
    /// Opens a consumer on the queue of this name, which has just been declared.
    Consume(String, MakeConsumer),
    /// Asks for one message again, unless the last request has been answered.
    Get {
        queue: Box<Queue>,
        is_no_ack: bool,
    },
    /// Sends the transaction's publishes and acks, once its coordinator has begun it.
    Prepare(Box<Transaction>),
    Decide(Box<Transaction>, TransactionId),
    /// Carries out the part of a committed transaction that cannot fail.
    Committed(Box<Transaction>),
}

pub struct Operation {
    /// The id of its requests, and the ticket of its calls.
    pub id: u64,
    pub channel: u16,
    pub method: MethodId,
    pub wants_reply: bool,
    /// The handles whose answers it awaits.
    pub handles: Vec<u32>,
    calls: usize,
    pub next: Next,
    /// The last call's reply.
    reply: bytes::Bytes,
    failure: Option<Refusal>,
    /// Whether a handle was lost before it had answered.
    is_interrupted: bool,
    since_ms: u64,
}

/// The parts of a session that an operation works on.
pub struct Parts<'a> {
    pub terms: &'a Terms,
    pub consumers: &'a mut Consumers,
    pub queues: &'a mut SendQueues,
}

pub fn call(ticket: u64, request: QueueRequest, terms: &Terms, cx: &mut Context<'_>) {
    let call = QueueCall { namespace: terms.namespace.clone(), user: terms.user, request };
    cx.act(Action::Call { ticket, call: Call::Queues(call.into()) });
}

impl Operation {
    pub fn new(
        id: u64,
        (channel, method): (u16, MethodId),
        wants_reply: bool,
        now_ms: u64,
    ) -> Self {
        let (handles, calls, reply, failure, is_interrupted) = Default::default();
        let next = Next::Reply(String::new());
        Self {
            id,
            channel,
            method,
            wants_reply,
            handles,
            calls,
            next,
            reply,
            failure,
            is_interrupted,
            since_ms: now_ms,
        }
    }

    pub fn call(&mut self, request: QueueRequest, terms: &Terms, cx: &mut Context<'_>) {
        self.calls += 1;
        call(self.id, request, terms, cx);
    }

    fn ask_coordinator(&mut self, index: u32, op: TransactionOp, cx: &mut Context<'_>) {
        self.calls += 1;
        cx.act(Action::Call { ticket: self.id, call: Call::to_coordinator(index, op) });
    }

    /// Starts to commit. The copies of one message in one queue, or of none, are atomic without a coordinator.
    pub fn commit(
        &mut self,
        mut open: Box<Transaction>,
        queues: &mut SendQueues,
        cx: &mut Context<'_>,
    ) {
        let has_acks = open.settled.iter().any(|(_, verdict)| *verdict == Verdict::Ack);
        if !has_acks && open.copies.values().map(|copies| copies.count()).sum::<usize>() <= 1 {
            open.copies.drain().for_each(|(to, copies)| queues.append(to, copies));
            self.next = Next::Committed(open);
            return;
        }
        let begin =
            TransactionOp::Begin { role: cx.principal.role.clone(), timeout_ms: TRANSACTION_MS };
        self.ask_coordinator(
            cx.catalog.choose_transaction_coordinator(fastrand::u32(..)),
            begin,
            cx,
        );
        self.next = Next::Prepare(open);
    }

    /// Ends the operation of a connection that has gone. Returns the calls that it had yet to make to clean up.
    pub fn abandon(mut self, cx: &mut Context<'_>) -> Vec<QueueRequest> {
        match self.next {
            Next::CleanUp(requests, _) => return requests,
            Next::Decide(_, id) => self.finish_transaction(id, Outcome::Abort, cx),
            _ => {}
        }
        Vec::new()
    }

    fn finish_transaction(&mut self, id: TransactionId, outcome: Outcome, cx: &mut Context<'_>) {
        self.ask_coordinator(
            id.coordinator(),
            TransactionOp::Finish { id, role: cx.role_id(), outcome },
            cx,
        );
    }

    pub fn fail(&mut self, refusal: Refusal) {
        self.failure.get_or_insert(refusal);
    }

    pub fn handle_reply(&mut self, reply: CallReply) {
        self.calls -= 1;
        match reply {
            Ok(bytes) => self.reply = bytes,
            Err(refusal) => self.fail(refusal),
        }
    }

    pub fn handle_news(&mut self, handle: u32, news: News) {
        let Some(place) = self.handles.iter().position(|own| *own == handle) else { return };
        match news {
            News::Answered(id)
                if id == self.id || (id == OPENING && self.method == id::BASIC_CONSUME) => {}
            News::None | News::Answered(_) => return,
            News::Failed(refusal) if !refusal.code.is_retryable() => self.fail(refusal),
            News::Failed(_) | News::Interrupted => self.is_interrupted = true,
        }
        self.handles.swap_remove(place);
    }

    /// Returns an error if a shard has not answered for too long.
    pub fn handle_timeout(
        &mut self,
        parts: &mut Parts<'_>,
        cx: &mut Context<'_>,
    ) -> Result<(), Exception> {
        let retries = self.is_interrupted && self.method == id::BASIC_GET;
        if (retries || !self.handles.is_empty()) && self.since_ms + PATIENCE_MS < cx.now.steady_ms {
            return Err(
                CONNECTION_FORCED.because("a queue has been out of reach for too long; reconnect")
            );
        }
        if retries && let Next::Get { queue, is_no_ack } = &self.next {
            self.is_interrupted = false;
            self.handles = vec![parts.consumers.get(self.id, self.channel, queue, *is_no_ack, cx)];
        }
        Ok(())
    }

    /// Takes every step that is possible now. Returns the outcome once the operation has ended.
    pub fn advance(
        &mut self,
        parts: &mut Parts<'_>,
        cx: &mut Context<'_>,
    ) -> Option<Result<(), Exception>> {
        while self.handles.is_empty() && self.calls == 0 && parts.queues.is_empty() {
            if self.is_interrupted && self.method == id::BASIC_GET {
                break;
            }
            let next = std::mem::replace(&mut self.next, Next::Reply(String::new()));
            match self.step(next, parts, cx) {
                Ok(false) => {}
                outcome => return Some(outcome.map(drop)),
            }
        }
        None
    }

    /// Returns whether the operation has ended.
    fn step(
        &mut self,
        next: Next,
        parts: &mut Parts<'_>,
        cx: &mut Context<'_>,
    ) -> Result<bool, Exception> {
        // A consumer that is being closed may have lost its queue already.
        if matches!(self.method, id::BASIC_CANCEL | id::CHANNEL_CLOSE | id::CONNECTION_CLOSE) {
            self.failure = None;
        }
        match next {
            Next::Decide(open, id) => {
                parts.queues.transaction = None;
                if self.is_interrupted {
                    self.fail(redelivered());
                }
                let outcome = if self.failure.is_some() { Outcome::Abort } else { Outcome::Commit };
                self.finish_transaction(id, outcome, cx);
                self.next = Next::Committed(open);
            }
            _ if let Some(refusal) = self.failure.take() => return Err(self.exception_for(refusal)),
            Next::Reply(text) => {
                let Terms { namespace, user, .. } = parts.terms;
                if self.method == id::QUEUE_DECLARE
                    && let Ok(queue) = cx.catalog.queue_for(namespace, &text, *user)
                {
                    cx.act(Action::NoteUse(queue.partition.id, Use::See));
                }
                if self.wants_reply {
                    self.put_reply(&text, cx.out.headers());
                }
                return Ok(true);
            }
            Next::Get { .. } => return Ok(true),
            Next::CleanUp(requests, text) => {
                requests.into_iter().for_each(|request| self.call(request, parts.terms, cx));
                self.next = Next::Reply(text);
            }
            Next::Consume(name, make) => {
                let consumer = make(&cx.catalog.queue_for(
                    &parts.terms.namespace,
                    &name,
                    parts.terms.user,
                )?)?;
                self.next = Next::Reply(consumer.tag.clone());
                self.handles.push(parts.consumers.open(consumer, cx));
            }
            Next::Prepare(mut open) => {
                let id = transaction_in(&self.reply).expect("a coordinator answers with an id");
                let membership = Membership::Role(id, cx.role_id());
                let acks = open
                    .settled
                    .iter()
                    .filter(|(_, verdict)| *verdict == Verdict::Ack)
                    .map(|(run, _)| run);
                self.since_ms = cx.now.steady_ms;
                match parts.consumers.ack_in_transaction(self.id, membership, acks, cx) {
                    Ok(handles) => {
                        self.handles = handles;
                        parts.queues.transaction = Some(membership);
                        open.copies
                            .drain()
                            .for_each(|(to, copies)| parts.queues.append(to, copies));
                    }
                    Err(refusal) => self.fail(refusal),
                }
                self.next = Next::Decide(open, id);
            }
            Next::Committed(open) => {
                for (run, verdict) in open.settled {
                    parts.consumers.settle(run, (verdict != Verdict::Ack).then_some(verdict));
                }
                cx.out.headers().extend_from_slice(&open.returns);
            }
        }
        Ok(false)
    }

    fn exception_for(&self, refusal: Refusal) -> Exception {
        match (self.method, refusal.code) {
            (id::BASIC_CONSUME | id::BASIC_GET, ErrorCode::InUse) => {
                ACCESS_REFUSED.because(refusal.message)
            }
            (id::TX_COMMIT, code) if !code.is_retryable() => PRECONDITION_FAILED
                .because(format!("the transaction has been rolled back: {refusal}")),
            _ => refusal.into(),
        }
    }

    fn put_reply(&self, text: &str, out: &mut BytesMut) {
        let [ready, consumers] = counts_in(&self.reply);
        put_method(out, self.channel, reply_to(self.method), |out| match self.method {
            id::QUEUE_DECLARE => {
                put_short_string(out, text.as_bytes());
                out.put_u32(ready);
                out.put_u32(consumers);
            }
            id::QUEUE_PURGE | id::QUEUE_DELETE => out.put_u32(ready),
            id::BASIC_CONSUME | id::BASIC_CANCEL => put_short_string(out, text.as_bytes()),
            id::CHANNEL_OPEN => out.put_u32(0),
            id::CHANNEL_FLOW => out.put_u8(1),
            _ => {}
        });
    }
}
