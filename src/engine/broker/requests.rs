//! Passes each request to the concern that handles it, once everything that it needs is in memory.

use super::admin;
use super::{Broker, deferred};
use crate::engine::context::Context;
use crate::engine::context::handles::{Charge, Handle};
use crate::engine::fetches::{locate, watches};
use crate::engine::producers::internal::{self, InternalPublish};
use crate::engine::scope::ShardState;
use crate::engine::subscriptions::queue::failures;
use crate::engine::subscriptions::{acks, lifecycle, seek, work_queue};
use crate::engine::{
    AdminOp, Call, Event, EventKind, Op, Request, SessionId, members, transactions, unknown_handle,
};
use crate::quota::fair::Share;
use crate::types::{Now, Refusal};

/// What a refusal has to know of a request that could not wait, or whose wait has failed.
#[derive(Clone, Copy)]
pub(super) enum Refused {
    Open,
    Send,
    /// A batch with this sequence number, whose producer can go on without it.
    Batch(u64),
    Other,
}

impl Refused {
    pub(super) fn of(op: &Op) -> Self {
        match op {
            Op::Send(batch) if batch.layout().allows_rejecting_one_batch() => {
                Self::Batch(batch.sequence)
            }
            Op::Send(_) => Self::Send,
            _ if op.opens_handle() => Self::Open,
            _ => Self::Other,
        }
    }
}

impl Broker {
    /// Acts on the request now if possible, and otherwise queues the request until it is ready.
    pub fn handle_request(&mut self, session: SessionId, request: Request, now: Now) {
        let Request { id, handle, mut op } = request;
        let call = Call { session, request: id, handle };
        let wait = match self.deferred.has_queue(call) {
            true => None,
            false => match deferred::prepare(&self.state, call, &mut op, true) {
                Ok(()) => return self.act(call, op, now),
                Err(wait) => Some(wait),
            },
        };
        let refused = Refused::of(&op);
        if let Err(refusal) = self.deferred.push(&mut self.state, call, op, wait) {
            self.refuse_deferred(call, refused, refusal);
        }
    }

    /// A send that will be retried closes its producer, or the batches behind it would be stored ahead of its retry.
    pub(super) fn refuse_deferred(&mut self, call: Call, refused: Refused, refusal: Refusal) {
        if let Refused::Batch(sequence) = refused
            && !refusal.code.is_retryable()
        {
            return self.act(call, Op::Reject { sequence, refusal }, self.state.cx.now());
        }
        let closes = matches!(refused, Refused::Send | Refused::Batch(_))
            && self.state.cx.handles.get(call).is_some();
        let request = if closes { 0 } else { call.request };
        self.refuse(Call { request, ..call }, matches!(refused, Refused::Open), refusal);
    }

    /// The fair share of the tenant that a producer's request, or an internal publish, belongs to.
    pub fn share_of_request(&self, session: SessionId, request: &Request) -> Share {
        match (&request.op, self.state.cx.handles.get(Call::unasked(session, request.handle))) {
            (&Op::InternalPublish(InternalPublish { partition, .. }), _)
            | (_, Some(Handle::Producer(partition, _))) => self.state.share_of(partition),
            _ => Share::default(),
        }
    }

    /// If the handle is a producer on a router, keeps the result of `hold` alive until everything
    /// sent on the handle so far has been answered.
    pub fn hold_for_router<T: Send + 'static>(
        &mut self,
        session: SessionId,
        handle: u32,
        hold: impl FnOnce() -> T,
    ) {
        if !self.producers.relays().is_empty()
            && let Some(Handle::Producer(id, producer)) =
                self.state.cx.handles.get(Call::unasked(session, handle))
        {
            self.producers.hold(&mut self.state.partition_or_new(id), producer, hold);
        }
    }

    pub(super) fn act(&mut self, call: Call, op: Op, now: Now) {
        self.state.set_time(now);
        let opens = op.opens_handle();
        let charge = op
            .partition()
            .filter(|_| opens)
            .map(|id| Charge::of(&op, self.state.share_of(id).tenant));
        let outcome = self.admit(call, &op, charge).and_then(|()| self.route(call, op));
        if let Some(charge) = charge.filter(|_| self.state.cx.handles.get(call).is_some()) {
            self.state.cx.handles.budget.add(call, charge);
        }
        outcome.unwrap_or_else(|refusal| self.refuse(call, opens, refusal));
    }

    fn admit(&self, call: Call, op: &Op, charge: Option<Charge>) -> Result<(), Refusal> {
        if let Some(id) = op.partition()
            && !matches!(op, Op::Admin(_, AdminOp::Move(_)))
        {
            self.state.check_present(id)?;
        }
        let Context { handles, options, .. } = &self.state.cx;
        charge.map_or(Ok(()), |charge| {
            handles.budget.check(call.session, charge, options.max_handles)
        })
    }

    fn route(&mut self, call: Call, op: Op) -> Result<(), Refusal> {
        let Self { state, producers, .. } = self;
        match op {
            Op::Send(batch) => {
                let (id, producer) = state.cx.handles.producer(call)?;
                producers.send(&mut state.partition(id)?, call, producer, batch)
            }
            Op::Reject { sequence, refusal } => {
                let (id, producer) = state.cx.handles.producer(call)?;
                producers.reject(&mut state.partition(id)?, call, producer, sequence, refusal)
            }
            Op::Pass { sequence, highest_sequence } => {
                let (id, producer) = state.cx.handles.producer(call)?;
                let receipt = EventKind::Receipt { sequence, highest_sequence, first_offset: None };
                producers.answer(&mut state.partition(id)?, call, producer, receipt);
                Ok(())
            }
            Op::OpenProducer { partition, producer } => {
                producers.open(&mut state.partition(partition)?, call, producer)
            }
            Op::OpenNamedProducer(open) => {
                producers.open_named(&mut state.partition(open.partition)?, call, open.producer)
            }
            Op::InternalPublish(publish) => internal::receive(
                &mut state.partition(publish.partition)?,
                &mut producers.histories,
                call,
                publish,
            ),
            Op::Subscribe(request) => {
                self.consumers.subscribe(&mut state.partition(request.partition)?, call, request)
            }
            Op::Seek(place) => {
                let (partition, id) =
                    state.consumer(call).map(|(own, _)| (own.partition.id, own.id))?;
                seek::move_cursor(&mut state.partition(partition)?, call, id, place.offset())
            }
            Op::Unsubscribe { force } => {
                let (partition, id) =
                    state.consumer(call).map(|(own, _)| (own.partition.id, own.id))?;
                lifecycle::unsubscribe(&mut state.partition(partition)?, call, id, force)
            }
            Op::Locate { partition, clock, time_ms } => {
                locate::start(state, call, partition, clock, time_ms)
            }
            Op::Fetch(request) => self.fetches.start(state, call, request),
            Op::Poll(request) => self.polls.start(state, call, request),
            Op::Hurry(_) => {
                self.polls.hurry(state, call.session);
                Ok(())
            }
            Op::Watch(parts, isolation) => {
                watches::start(state, call.session, parts, isolation);
                Ok(())
            }
            Op::StoreMembers(records) => {
                members::store(state, call, records);
                Ok(())
            }
            Op::Admin(id, AdminOp::Move(step)) => self.move_step(call, id, step),
            Op::Admin(id, op) => {
                admin::run(&mut state.partition(id)?, producers, &mut self.compactions, call, op)
            }
            Op::Transaction(id, op) => {
                transactions::handle_request(&mut state.partition(id)?, call, *op)
            }
            Op::Close => {
                self.close(call);
                Ok(())
            }
            op => route_to_consumer(state, call, op),
        }
    }

    pub(super) fn refuse(&mut self, call: Call, opens: bool, refusal: Refusal) {
        if call.request != 0 {
            let refused = Event { released: opens, ..call.event(EventKind::Refused(refusal)) };
            return self.state.cx.events.send(call.session, refused);
        }
        // Without a request id, closing the handle is the only way to report the refusal. For a
        // send it is also the only safe way: if later sends were stored, a resend of this batch
        // would look like a duplicate.
        match self.state.cx.handles.get(call) {
            Some(Handle::Producer(id, _) | Handle::Waiting(id)) => {
                self.producers.evict(&mut self.state.partition_or_new(id), call, refusal)
            }
            Some(Handle::Consumer(id, ..)) => {
                lifecycle::evict_consumer(&mut self.state.partition_or_new(id), call, refusal)
            }
            None => {}
        }
    }

    fn close(&mut self, call: Call) {
        let Self { state, producers, .. } = self;
        match state.cx.handles.get(call) {
            Some(Handle::Producer(id, producer)) => {
                producers.close(&mut state.partition_or_new(id), call, Some(producer))
            }
            Some(Handle::Waiting(id)) => {
                producers.close(&mut state.partition_or_new(id), call, None)
            }
            Some(Handle::Consumer(..)) => {
                self.release(call);
                self.state.cx.announce_release(call, EventKind::Done);
            }
            // A successful close confirms everything that was sent on the handle, so closing a
            // handle that has been lost must fail. Its last receipts may still wait for a commit.
            None => {
                state.cx.answer_after_commit(call, EventKind::Refused(unknown_handle(call.handle)))
            }
        }
    }

    /// Frees the handle of a client that is leaving.
    fn release(&mut self, call: Call) {
        match self.state.cx.handles.get(call) {
            Some(Handle::Producer(id, _) | Handle::Waiting(id)) => {
                _ = self.producers.release(&mut self.state.partition_or_new(id), call)
            }
            Some(Handle::Consumer(id, subscription, consumer)) => {
                // A consumer that fails on a message often closes as it shuts down, so a close
                // makes its messages as suspect as a lost connection does.
                let scope = &mut self.state.partition_or_new(id);
                let own = &mut scope.subscription(subscription);
                work_queue::requeue_all(own, consumer)
                    .or_else(|| failures::suspect_all(own, consumer, true));
                lifecycle::release_consumer(scope, call);
            }
            None => {}
        }
    }

    pub fn handle_disconnect(&mut self, session: SessionId, now: Now) {
        self.state.set_time(now);
        // Release the last handle first, so that a producer which waits behind another producer of
        // the same session is not promoted.
        while let Some(handle) = self.state.cx.handles.last_of(session) {
            self.release(Call::unasked(session, handle));
        }
        watches::remove_session(&mut self.state, session);
        self.deferred.remove_session(&mut self.state, session);
        for id in self.state.cx.events.remove_session(session) {
            self.fetches.remove(&mut self.state, id);
            self.polls.remove(&mut self.state, id);
            self.state.cx.reads.take_purpose(id);
        }
        self.wake_unblocked();
    }

    /// The session has answered a probe.
    pub fn handle_alive(&mut self, session: SessionId) {
        self.deferred.end_probe(&mut self.state.cx, session);
    }
}

/// Handles a request that concerns only the subscription of the consumer that sent it.
fn route_to_consumer(state: &mut ShardState, call: Call, op: Op) -> Result<(), Refusal> {
    let (mut scope, by) = state.consumer(call)?;
    let scope = &mut scope;
    match op {
        Op::Flow { messages, size_bytes } => acks::flow(scope, by, messages, size_bytes),
        Op::Ack { generation, below, ranges } => {
            acks::ack(scope, call, by, generation, below, ranges)?
        }
        Op::Nack { generation, ranges, is_final } => {
            acks::nack(scope, by, generation, &ranges, is_final)
        }
        Op::AckInTransaction(ack) => transactions::acks::ack(scope, call, by, ack)?,
        Op::AckEntries(entries) => acks::ack_entries(scope, call, by, entries)?,
        Op::Queue(op) => work_queue::handle(scope, call, by, op)?,
        Op::Redeliver(ids) => acks::redeliver(scope, call, by, &ids),
        Op::Positions(found) => {
            scope.partition.check_stored()?;
            scope.cx.answer(call, EventKind::Positions(found));
        }
        Op::DescribeConsumer => {
            let stats = scope.subscription.stats(scope.partition, |live| live.consumer(by));
            scope.cx.answer(call, EventKind::ConsumerDescribed(stats.into()));
        }
        other => unreachable!("{other:?} is not a consumer's request"),
    }
    Ok(())
}
