//! Connects the applications to the shards, and carries the calls between coordinators and participants. Requests
//! and calls are delayed, and calls and their answers are lost.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use fastrand::Rng;

use super::COORDINATOR;
use crate::engine::transactions::{CallOrigin, Recipient, TransactionCall};
use crate::engine::{Event, EventKind, Op, Request, SessionId};
use crate::server::core::message::Input;
use crate::server::shard::LocalShard;
use crate::types::{ErrorCode, Now, PartitionId, Refusal};

/// The core in the ids of this network's sessions, which tells them from a simulation's other clients.
const CORE: u32 = 1;

/// The shards of a simulation. Each is named by its incarnation, which a crash or a failover changes.
pub trait Shards {
    /// A shard that takes itself for the partition's owner.
    fn find(&mut self, partition: PartitionId) -> Option<u64>;
    fn serving(&mut self) -> Vec<(&mut LocalShard, Now)>;
    fn mailbox(&mut self) -> &mut Mailbox;
}

/// What the shards have put out for this network, each with its shard's incarnation.
#[derive(Default)]
pub struct Mailbox {
    events: Vec<(u64, SessionId, Event)>,
    calls: Vec<(u64, CallOrigin, TransactionCall)>,
}

impl Mailbox {
    pub fn take_calls(&mut self, shard: &mut LocalShard) {
        while let Some((origin, call)) = shard.broker.poll_transaction_call() {
            self.calls.push((shard.incarnation, origin, call));
        }
    }

    /// Returns the event if it is for one of the simulation's other clients.
    pub fn take_event(
        &mut self,
        shard: &LocalShard,
        session: SessionId,
        event: Event,
    ) -> Option<Event> {
        if session.core != CORE {
            return Some(event);
        }
        self.events.push((shard.incarnation, session, event));
        None
    }
}

fn with_shard(
    shards: &mut dyn Shards,
    incarnation: u64,
    act: impl FnOnce(&mut LocalShard, Now),
) -> Option<()> {
    let mut all = shards.serving().into_iter();
    all.find(|(shard, _)| shard.incarnation == incarnation).map(|(shard, now)| act(shard, now))
}

fn lost() -> EventKind {
    EventKind::Refused(Refusal::new(ErrorCode::OutcomeUnknown, "the connection is lost"))
}

struct Link {
    partition: PartitionId,
    shard: Option<u64>,
    /// Nothing is carried before this tick.
    due: u64,
    requests: VecDeque<Op>,
    events: VecDeque<EventKind>,
    is_broken: bool,
    /// The application has let go, and the link ends once its requests have arrived.
    is_closed: bool,
}

#[derive(Default)]
struct State {
    tick: u64,
    links: BTreeMap<u64, Link>,
    last_serial: u64,
    /// See `World::delivered`.
    delivered: Vec<Bytes>,
}

#[derive(Clone, Default)]
pub struct Network(Rc<RefCell<State>>);

/// A connection to the shard of one partition, with at most one handle.
pub struct Connection {
    network: Network,
    pub serial: u64,
}

impl Network {
    /// Nothing that is sent arrives within `delay` ticks.
    pub fn connect_late(&self, partition: PartitionId, delay: u64) -> Connection {
        let state = &mut *self.0.borrow_mut();
        state.last_serial += 1;
        let (requests, events, due) = (VecDeque::new(), VecDeque::new(), state.tick + delay);
        let link = Link {
            partition,
            shard: None,
            due,
            requests,
            events,
            is_broken: false,
            is_closed: false,
        };
        state.links.insert(state.last_serial, link);
        Connection { network: self.clone(), serial: state.last_serial }
    }

    pub fn connect(&self, partition: PartitionId) -> Connection {
        self.connect_late(partition, 0)
    }

    pub fn tick(&self) -> u64 {
        self.0.borrow().tick
    }

    pub async fn sleep(&self, ticks: u64) {
        let until = self.tick() + ticks;
        poll_fn(|_| if self.tick() >= until { Poll::Ready(()) } else { Poll::Pending }).await
    }

    /// Carries what is due, in both directions.
    pub fn carry(&self, shards: &mut dyn Shards) {
        let state = &mut *self.0.borrow_mut();
        state.tick += 1;
        for (shard, session, Event { kind, cost_bytes, .. }) in
            std::mem::take(&mut shards.mailbox().events)
        {
            if cost_bytes > 0 {
                with_shard(shards, shard, |shard, now| {
                    shard.handle(session, Input::Written { cost_bytes }, now)
                });
            }
            if let EventKind::Deliver(delivery) = &kind {
                state.delivered.push(delivery.body.clone());
            }
            state
                .links
                .get_mut(&session.serial)
                .into_iter()
                .zip([kind])
                .for_each(|(link, kind)| link.events.push_back(kind));
        }
        state.links.retain(|&serial, link| {
            if link.due > state.tick {
                return true;
            }
            let session = SessionId { core: CORE, serial };
            // A request arrives a tick before the end of its connection does.
            let ends = link.is_closed && link.requests.is_empty();
            link.shard = link.shard.or_else(|| shards.find(link.partition));
            let reached = link.shard.filter(|_| !link.is_broken).and_then(|shard| {
                with_shard(shards, shard, |shard, now| {
                    for op in link.requests.drain(..) {
                        let handle = u32::from(!matches!(op, Op::Transaction(..) | Op::Admin(..)));
                        let id = u64::from(!matches!(op, Op::Send(_) | Op::Flow { .. }));
                        shard.handle(
                            session,
                            Input::Request(Request { id, handle, op }, None),
                            now,
                        );
                    }
                    if ends {
                        shard.handle(session, Input::Disconnect, now);
                    }
                })
            });
            link.is_broken = reached.is_none();
            !(ends || link.is_closed && link.is_broken)
        });
    }
}

impl Connection {
    fn with_link<T>(&self, act: impl FnOnce(&mut Link) -> T) -> T {
        act(self
            .network
            .0
            .borrow_mut()
            .links
            .get_mut(&self.serial)
            .expect("it lasts until it is dropped"))
    }

    /// Holds back what is sent for some ticks.
    pub fn delay(&self, ticks: u64) {
        let due = self.network.tick() + ticks;
        self.with_link(|link| link.due = due);
    }

    pub fn send(&self, op: Op) {
        self.with_link(|link| link.requests.push_back(op));
    }

    pub fn try_next(&self) -> Option<Result<EventKind, ErrorCode>> {
        let event =
            self.with_link(|link| link.events.pop_front().or_else(|| link.is_broken.then(lost)))?;
        Some(match event {
            EventKind::Refused(refusal) | EventKind::Closed(refusal) => Err(refusal.code),
            other => Ok(other),
        })
    }

    pub async fn next(&self) -> Result<EventKind, ErrorCode> {
        poll_fn(|_| self.try_next().map_or(Poll::Pending, Poll::Ready)).await
    }

    pub async fn call(&self, op: Op) -> Result<EventKind, ErrorCode> {
        self.send(op);
        self.next().await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.with_link(|link| link.is_closed = true);
    }
}

/// A call between a coordinator and a participant.
struct InFlight {
    from: u64,
    origin: CallOrigin,
    connection: Connection,
    /// The answer is not taken before this tick.
    due: u64,
    /// Whether the caller is told that the call has failed, whatever becomes of it.
    is_lost: bool,
}

#[derive(Default)]
pub struct Calls(Vec<InFlight>);

impl Calls {
    pub fn carry(&mut self, network: &Network, shards: &mut dyn Shards, random: &mut Rng) {
        let mut delay = || if random.u8(..10) == 0 { random.u64(..30) } else { 0 };
        for (from, origin, TransactionCall { to, op }) in
            std::mem::take(&mut shards.mailbox().calls)
        {
            let to = if let Recipient::Participant(id) = to { id } else { COORDINATOR };
            let connection = network.connect_late(to, delay());
            connection.send(Op::Transaction(to, op.into()));
            let (due, is_lost) = (network.tick() + delay(), delay() > 15);
            self.0.push(InFlight { from, origin, connection, due, is_lost });
        }
        self.0.retain_mut(|call| {
            let InFlight { from, origin, connection, due, is_lost } = call;
            let answered = (*due <= network.tick()).then(|| connection.try_next()).flatten();
            let Some(answer) = answered else { return true };
            let answer = match answer {
                _ if *is_lost => lost(),
                Ok(answer) => answer,
                Err(code) => EventKind::Refused(Refusal::new(code, "the call was refused")),
            };
            with_shard(shards, *from, |shard, now| {
                shard.broker.handle_transaction_answer(*origin, answer, now)
            });
            false
        });
    }
}
