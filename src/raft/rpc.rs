//! Matches responses to requests, and holds the messages that the replica's owner has yet to send.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::executor::{self, Sleep};
use super::messages::{Body, Head, Lane, Message};
use crate::types::{ReplicaId, ShardId};

/// Why a request has no answer. The receiver may or may not have acted on it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoAnswer(pub String);

impl NoAnswer {
    pub fn unexpected(body: &Body) -> Self {
        Self(format!("the replica has answered with {body:?}"))
    }
}

struct State {
    group: ShardId,
    me: ReplicaId,
    last_number: u64,
    waiting: BTreeMap<u64, (ReplicaId, oneshot::Sender<Body>)>,
    outbox: VecDeque<Message>,
}

#[derive(Clone)]
pub struct Rpc(Rc<RefCell<State>>);

/// A request that has been sent.
pub struct Call {
    rpc: Rpc,
    number: u64,
    response: oneshot::Receiver<Body>,
    timeout: Sleep,
}

impl Rpc {
    /// `seed` must be random, so that a late response to an earlier process matches no request.
    pub fn new(group: ShardId, me: ReplicaId, seed: u64) -> Self {
        let (waiting, outbox) = Default::default();
        Self(Rc::new(State { group, me, last_number: seed >> 1, waiting, outbox }.into()))
    }

    pub fn call(&self, to: ReplicaId, lane: Lane, body: Body, attachments: Vec<Bytes>) -> Call {
        let state = &mut *self.0.borrow_mut();
        state.last_number += 1;
        let (number, (reply, response)) = (state.last_number, oneshot::channel());
        state.waiting.insert(number, (to, reply));
        let head = Head {
            group: state.group,
            from: state.me,
            to,
            number,
            body,
            attachment_sizes: Vec::new(),
        };
        state.outbox.push_back(Message { head, attachments, lane, connection: 0 });
        // A lost connection fails its requests at once, so only a silent replica takes this long.
        let timeout_ms = match lane {
            Lane::Control => 1000,
            Lane::Entries => 3000,
            Lane::Snapshots => 5000,
        };
        Call { rpc: self.clone(), number, response, timeout: executor::sleep(timeout_ms) }
    }

    pub fn respond(&self, request: &Message, body: Body) {
        self.0.borrow_mut().outbox.push_back(request.response(body));
    }

    pub fn handle_response(&self, response: Message) {
        if let Some((_, reply)) = self.0.borrow_mut().waiting.remove(&response.head.number) {
            _ = reply.send(response.head.body);
        }
    }

    pub fn handle_disconnect(&self, broker: u32) {
        self.0.borrow_mut().waiting.retain(|_, (to, _)| to.broker() != broker);
    }

    pub fn poll_message(&self) -> Option<Message> {
        self.0.borrow_mut().outbox.pop_front()
    }
}

impl Future for Call {
    type Output = Result<Body, NoAnswer>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.response.poll_unpin(cx) {
            Poll::Ready(Ok(Body::Refused(why))) => Poll::Ready(Err(NoAnswer(why))),
            Poll::Ready(Ok(body)) => Poll::Ready(Ok(body)),
            Poll::Ready(Err(_)) => Poll::Ready(Err(NoAnswer("the connection has closed".into()))),
            Poll::Pending => {
                self.timeout.poll_unpin(cx).map(|()| Err(NoAnswer("the replica is silent".into())))
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.rpc.0.borrow_mut().waiting.remove(&self.number);
    }
}
