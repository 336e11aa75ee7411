//! One native connection's state. The protocol mirrors the engine's requests and events, so little
//! is kept here.

use std::cell::RefCell;

use bytes::Bytes;
use foldhash::HashMap;

use super::server::{self, Inbound};
use super::shipment::{Progress, Shipment};
use super::{Address, Encoder, FrameLimits};
use crate::catalog::members::{NATIVE, between_brokers};
use crate::catalog::{Change, Resolved, Right, Snapshot, Use};
use crate::engine::transactions::{Membership, TransactionOp};
use crate::engine::{Event, Request};
use crate::format::Footprint;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{
    ALLOWANCE_BYTES, Action, Call, CallReply, Context, Notice, Protocol, REQUEST_BYTES, Session,
    Settings, Status, Step, Throttling, transaction_in,
};
use crate::types::{Now, Refusal, ShardId, TopicName};

pub const PROTOCOL: Protocol = Protocol {
    name: "native",
    new_session: |_| Box::new(NativeSession::default()),
    has_greeting: true,
    idle_timeout_ms: 60_000,
    throttling: Throttling::BeforeSend,
    is_forwarded: false,
};

/// The size of one partition in a lookup response.
const PARTITION_BYTES: usize = 16;

thread_local! {
    /// A core's connections share an encoder, since its buffer grows to the largest header so far.
    static ENCODER: RefCell<Encoder> = RefCell::default();
}

/// What a call is for. Each `u64` is the client's request id.
enum Pending {
    Lookup(u64, TopicName),
    Replicate { request: u64, wants_progress: bool },
    Transaction(u64),
}

#[derive(Default)]
struct NativeSession {
    is_logged_in: bool,
    /// The shard that the client has named in Hello.
    shard: Option<ShardId>,
    last_handle: u32,
    /// The number of requests that wait for a shard or for the catalog.
    unanswered: usize,
    pending: HashMap<u64, Pending>,
    last_ticket: u64,
}

impl Session for NativeSession {
    fn protocol(&self) -> &'static Protocol {
        &PROTOCOL
    }

    fn frame_len(&self, bytes: &[u8], settings: &Settings) -> Result<Option<usize>, Refusal> {
        match self.is_logged_in {
            true => FrameLimits::requests(settings.max_message_bytes).frame_len(bytes),
            false => FrameLimits::GREETING.frame_len(bytes),
        }
    }

    fn handle_frame(
        &mut self,
        frame: &Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        match (self.is_logged_in, server::decode(frame, footprint, cx.settings.max_message_bytes)?)
        {
            (false, Inbound::Hello { shard: Some(shard), .. }) if !cx.driver.is_local(shard) => {
                return Ok(Step::Move(shard));
            }
            (false, Inbound::Hello { shard, credentials }) => {
                self.shard = shard;
                return Ok(Step::LogIn { credentials, may_change_role: false });
            }
            (false, _) | (_, Inbound::Hello { .. }) => {
                return Err(Refusal::malformed(
                    "Hello must be a connection's first frame, and only its first",
                ));
            }
            (_, Inbound::Ping { request }) => put_outcome(request, Ok(()), cx.out),
            (_, Inbound::Unsupported { request, refusal }) => {
                put_outcome(request, Err(&refusal), cx.out)
            }
            (_, Inbound::Lookup { request, topic, create }) => {
                return Ok(self.look_up(request, &topic, create, cx));
            }
            (_, Inbound::Replicate { request, shipment }) => self.replicate(request, shipment, cx),
            (_, Inbound::Request(request)) => self.forward(request, cx)?,
            (_, Inbound::InTransaction(id, request)) => self
                .forward(server::in_transaction(request, Membership::Role(id, cx.role_id())), cx)?,
            (_, Inbound::BeginTransaction { request, timeout_ms }) => {
                let index = cx.catalog.choose_transaction_coordinator(fastrand::u32(..));
                let op = TransactionOp::Begin { role: cx.principal.role.to_string(), timeout_ms };
                self.ask_coordinator(request, index, op, cx)
            }
            (_, Inbound::EndTransaction { request, id, outcome }) => {
                let op = TransactionOp::Finish { id, role: cx.role_id(), outcome };
                self.ask_coordinator(request, id.coordinator(), op, cx)
            }
        }
        Ok(Step::Done)
    }

    fn handle_login(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        outcome?;
        let is_secure = cx.driver.is_secure();
        match self.shard {
            Some(shard) if !cx.catalog.serves(shard) => {
                return Err(self.redirect(shard, cx.catalog, is_secure));
            }
            Some(shard) if !cx.catalog.has_shard(shard) => {
                return Err(Refusal::not_found(format!(
                    "there is no shard {shard}; look the topic up again"
                )));
            }
            _ => {}
        }
        let owner_table = cx.catalog.owner_table().unwrap_or_default();
        let members = owner_table.members.values();
        let brokers = Vec::from_iter(members.filter_map(|one| one.address(NATIVE, is_secure).ok()));
        ENCODER.with_borrow_mut(|encoder| {
            encoder.welcome(
                cx.out.headers(),
                cx.settings.max_message_bytes as u32,
                PROTOCOL.idle_timeout_ms as u32,
                &brokers,
                &cx.settings.identity,
            )
        });
        self.is_logged_in = true;
        Ok(())
    }

    fn handle_event(&mut self, shard: Option<ShardId>, event: Event, cx: &mut Context<'_>) {
        self.unanswered = self.unanswered.saturating_sub((event.request != 0).into());
        let runs = ENCODER.with_borrow_mut(|encoder| encoder.event(cx.out.headers(), &event));
        if let Some((last, others)) = runs.split_last() {
            others.iter().for_each(|run| cx.out.push_body(run.body.clone(), None));
            cx.out.push_body(last.body.clone(), shard.zip(Some(event.cost_bytes)));
        }
    }

    fn handle_reply(&mut self, ticket: u64, reply: CallReply, cx: &mut Context<'_>) {
        match self.pending.remove(&ticket).expect("each call has one reply") {
            Pending::Lookup(request, name) => {
                self.unanswered = self.unanswered.saturating_sub(1);
                put_topic(request, reply.and_then(|_| cx.catalog.resolve(&name)), cx.out);
            }
            Pending::Transaction(request) => {
                self.unanswered = self.unanswered.saturating_sub(1);
                match reply.as_deref().map(transaction_in) {
                    Ok(Some(id)) => ENCODER.with_borrow_mut(|encoder| {
                        encoder.transaction_begun(cx.out.headers(), request, id)
                    }),
                    outcome => put_outcome(request, outcome.map(drop), cx.out),
                }
            }
            Pending::Replicate { request, wants_progress } => match reply {
                Ok(bytes) if wants_progress => ENCODER.with_borrow_mut(|encoder| {
                    encoder.replicated(cx.out.headers(), request, Progress::from_bytes(&bytes))
                }),
                outcome => put_outcome(request, outcome.as_ref().map(drop), cx.out),
            },
        }
    }

    fn put_notice(&self, notice: Notice<'_>, out: &mut Outbox, _: Now) {
        match notice {
            Notice::Throttled => {
                ENCODER.with_borrow_mut(|encoder| encoder.throttled(out.headers()))
            }
            Notice::Closing(refusal) => put_outcome(0, Err(refusal), out),
            Notice::Ping | Notice::Challenge => {}
        }
    }

    fn status(&self) -> Status {
        Status { is_logged_in: self.is_logged_in, ..Status::default() }
    }

    fn unanswered_bytes(&self) -> usize {
        self.unanswered * REQUEST_BYTES
    }

    fn redirect(&self, shard: ShardId, catalog: &Snapshot, is_secure: bool) -> Refusal {
        let Some(owner) = catalog.owner(shard).unwrap_or_else(|_| catalog.stand_in()) else {
            return between_brokers(shard);
        };
        owner.address(NATIVE, is_secure).map_or_else(|refusal| refusal, Refusal::redirect)
    }
}

impl NativeSession {
    fn forward(&mut self, request: Request, cx: &mut Context<'_>) -> Result<(), Refusal> {
        // If a handle were reused, a frame for its old holder could be mistaken for a frame for the
        // new holder.
        let handle = request.handle;
        if request.op.opens_handle() && std::mem::replace(&mut self.last_handle, handle) >= handle {
            let message = format!("handle {handle} is not above every earlier one");
            return Err(Refusal::malformed(message));
        }
        self.unanswered += usize::from(request.id != 0);
        cx.act(Action::Request(request));
        Ok(())
    }

    fn look_up(&mut self, request: u64, topic: &str, create: bool, cx: &mut Context<'_>) -> Step {
        let admit = |name| cx.catalog.admit(cx.principal, &name, Use::See).map(|()| name);
        let name = match cx.audited(topic.parse().and_then(admit)) {
            Ok(name) => name,
            Err(refusal) => {
                put_outcome(request, Err(&refusal), cx.out);
                return Step::Done;
            }
        };
        let found = cx.catalog.resolve(&name);
        let size_bytes = found.as_ref().map_or(0, |topic| topic.partitions.len() * PARTITION_BYTES);
        if size_bytes > ALLOWANCE_BYTES && !cx.admit_large_request() {
            return Step::NeedsRoom;
        }
        if found.is_ok() || !create {
            put_topic(request, found, cx.out);
        } else {
            self.unanswered += 1;
            let change = Change::EnsureTopic(name.clone(), None);
            self.call(Call::Change(change.into()), Pending::Lookup(request, name), cx);
        }
        Step::Done
    }

    /// Accepts a geo-replication shipment. A shipment can create a topic and act as any of its
    /// producers, so it requires a tenant administrator.
    fn replicate(&mut self, request: u64, shipment: Box<Shipment>, cx: &mut Context<'_>) {
        let authorize = |name: TopicName| {
            cx.catalog.authorize(cx.principal, Right::Administer(name.namespace().tenant()))
        };
        match cx.audited(shipment.topic.parse().and_then(authorize)) {
            Ok(()) => {
                let pending =
                    Pending::Replicate { request, wants_progress: shipment.wants_progress };
                self.call(Call::Replicate(shipment), pending, cx)
            }
            Err(refusal) => put_outcome(request, Err(&refusal), cx.out),
        }
    }

    fn ask_coordinator(
        &mut self,
        request: u64,
        index: u32,
        op: TransactionOp,
        cx: &mut Context<'_>,
    ) {
        self.unanswered += 1;
        self.call(Call::to_coordinator(index, op), Pending::Transaction(request), cx);
    }

    fn call(&mut self, call: Call, pending: Pending, cx: &mut Context<'_>) {
        self.last_ticket += 1;
        self.pending.insert(self.last_ticket, pending);
        cx.act(Action::Call { ticket: self.last_ticket, call });
    }
}

fn put_outcome(request: u64, outcome: Result<(), &Refusal>, out: &mut Outbox) {
    let to = Address { request, handle: 0 };
    ENCODER.with_borrow_mut(|encoder| match outcome {
        Ok(()) => encoder.done(out.headers(), to),
        Err(refusal) => encoder.error(out.headers(), to, refusal),
    })
}

fn put_topic(request: u64, topic: Result<Resolved, Refusal>, out: &mut Outbox) {
    match topic {
        Ok(topic) => {
            ENCODER.with_borrow_mut(|encoder| encoder.topic(out.headers(), request, &topic))
        }
        Err(refusal) => put_outcome(request, Err(&refusal), out),
    }
}
