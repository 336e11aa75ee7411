//! Drives the session of any protocol: gives it its inputs, and carries out its actions.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::frame_reader::Received;
use super::throttle::Mute;
use super::{Connection, CoreServices, Next, Phase};
use crate::auth::sasl::{Attempt, Exchange};
use crate::auth::{Credentials, Principal};
use crate::catalog::TopicChanges;
use crate::catalog::members::between_brokers;
use crate::engine::internal::{Directory, PublishOutcome};
use crate::engine::{Event, EventKind, SessionId};
use crate::protocol::kafka::ControlCall;
use crate::protocol::kafka::membership::MembershipCall;
use crate::protocol::native::shipment::Progress;
use crate::protocol::session::{
    Action, Call, CallReply, Context, Driver, Notice, Session, Step, coordinator_reply,
};
use crate::runtime::Stream;
use crate::server::core::coordinators::GroupCall;
use crate::server::core::forwarder::Addresses;
use crate::server::core::message::{Changed, ControlRequest, Input, Message};
use crate::server::core::router::RequestRouter;
use crate::server::limits::budget::{Budget, Credit, Need};
use crate::server::{Caller, Shared};
use crate::types::{Now, PartitionId, Refusal, ShardId};

const THROTTLED_PING_MS: u64 = 1000;
/// The empty queue of actions keeps this much capacity.
const KEPT_ACTIONS: usize = 256;

/// A Kafka request for a worker thread, with what is known of its connection.
pub struct KafkaRequest {
    pub call: ControlCall,
    /// The memory of the frame's buffer.
    pub credit: Option<Arc<Credit>>,
    pub principal: Arc<Principal>,
    pub from: Option<SocketAddr>,
    /// The host and the port that the client has dialled.
    pub reached: (String, u16),
    pub is_secure: bool,
    /// Called with the whole response frame. An error closes the connection.
    pub reply: Box<dyn FnOnce(CallReply) + Send>,
}

/// Where another thread sends the reply to a session's call.
struct ReplyAddress {
    shared: Arc<Shared>,
    session: SessionId,
    ticket: u64,
}

impl ReplyAddress {
    fn send(self, reply: CallReply, credit: Option<Arc<Credit>>) {
        let Self { shared, session, ticket } = self;
        shared.inboxes[session.core as usize].push(Message::Replied {
            session,
            ticket,
            reply,
            credit,
        });
    }

    /// The callback for a call that returns no bytes. The frame's memory stays counted until the
    /// reply has been handled.
    fn when_done(self, credit: Option<Arc<Credit>>) -> Box<dyn FnOnce(Changed) + Send> {
        Box::new(move |outcome| self.send(outcome.map(|_| Bytes::new()), credit))
    }
}

/// The parts of a connection and of its core that answer a session's questions.
struct View<'a, S> {
    socket: &'a S,
    shards: &'a BTreeSet<ShardId>,
    mute: &'a Mute,
    slot: usize,
    core: usize,
    addresses: Addresses<'a>,
    catalog_revision: u64,
    budget: &'a Budget,
    now: Now,
}

impl<S: Stream> Driver for View<'_, S> {
    fn is_secure(&self) -> bool {
        self.socket.is_secure()
    }

    fn local_port(&self) -> Option<u16> {
        self.socket.reached().map(|(_, port)| port)
    }

    fn core(&self) -> usize {
        self.core
    }

    fn is_local(&self, shard: ShardId) -> bool {
        self.addresses.shared.core_of(shard) == self.core
    }

    fn can_move(&self) -> bool {
        self.shards.is_empty() && !self.socket.has_unsent()
    }

    fn has_room_for_large_request(&self) -> bool {
        self.budget.allows(self.slot, Need::LargeRequest)
    }

    fn room_for_waiting_bytes(&self) -> usize {
        self.budget.room_for_waiting(self.slot)
    }

    fn throttle_ms(&self) -> u32 {
        self.mute.left_ms(self.now).min(i32::MAX as u64) as u32
    }

    fn directory(&self) -> (&dyn Directory, u64) {
        (&self.addresses, self.catalog_revision)
    }
}

impl<S: Stream> Connection<S> {
    /// Gives the session one input, and carries out the actions that follow. `credit` belongs to
    /// the frame that the input stems from.
    fn drive<T>(
        &mut self,
        credit: Option<&Arc<Credit>>,
        services: &mut CoreServices,
        now: Now,
        input: impl FnOnce(&mut dyn Session, &mut Context<'_>) -> T,
    ) -> T {
        let outcome = self.feed(services, now, input);
        while let Some(action) = services.actions.pop_front() {
            if !self.is_closing() {
                self.carry_out(action, credit, services, now);
            }
        }
        if services.actions.capacity() > KEPT_ACTIONS {
            services.actions.shrink_to(KEPT_ACTIONS);
        }
        outcome
    }

    /// Gives the session one input. Its actions are left in `services.actions`.
    fn feed<T>(
        &mut self,
        services: &mut CoreServices,
        now: Now,
        input: impl FnOnce(&mut dyn Session, &mut Context<'_>) -> T,
    ) -> T {
        let CoreServices { router, budget, actions } = services;
        let (catalog, catalog_revision) = router.catalog.latest_with_revision();
        let view = View {
            socket: &self.socket,
            shards: &self.shards,
            mute: &self.mute,
            slot: self.slot,
            core: router.core,
            addresses: Addresses { catalog, shared: &router.shared },
            catalog_revision,
            budget,
            now,
        };
        let mut cx = Context {
            driver: &view,
            catalog,
            principal: &self.login.principal,
            settings: &router.shared.settings,
            now,
            out: &mut self.outbox,
            actions,
            work_bytes: 0,
        };
        input(&mut *self.protocol_session, &mut cx)
    }

    fn carry_out(
        &mut self,
        action: Action,
        credit: Option<&Arc<Credit>>,
        services: &mut CoreServices,
        now: Now,
    ) {
        match action {
            Action::Request(request) => {
                if let Some(event) = self.route_or_refuse(request, credit, services, now) {
                    self.feed(services, now, |session, cx| session.handle_event(None, event, cx));
                }
            }
            Action::Call { ticket, call } => self.call(ticket, call, credit.cloned(), services),
            Action::Publish(publish) => services.router.publish(self.session, publish, now),
            Action::CountRouted { router, counts, size_bytes } => {
                self.mute.extend_to(services.router.count_routed(router, counts, size_bytes, now))
            }
            Action::Enter(namespace) => self
                .enter_namespace(namespace, services)
                .unwrap_or_else(|refusal| self.reject(services, &refusal, now)),
            Action::NoteUse(partition, wanted) => {
                let catalog = services.router.catalog.latest();
                catalog
                    .partition(partition)
                    .inspect(|found| self.login.note_use(&found.topic, wanted, catalog));
            }
            Action::Refund { shard, cost_bytes } => {
                services.router.send(shard, self.session, Input::Written { cost_bytes }, now)
            }
            Action::WatchTopics => {
                _ = services.router.topic_watchers.insert(self.slot, self.session)
            }
            Action::CountLargeRequest => services.budget.note_large_request(),
            Action::Mute { span_ms } => self.mute.extend_to(now.steady_ms + u64::from(span_ms)),
            Action::Audit(refusal) => self.audit(&refusal, services),
            Action::Alive => self.report_alive(services, now),
            Action::Close => self.begin_closing(services, now),
            Action::Reject(refusal) => self.reject(services, &refusal, now),
        }
    }

    /// Passes a call to the thread that serves it. The reply comes back through the core's inbox.
    fn call(
        &self,
        ticket: u64,
        call: Call,
        credit: Option<Arc<Credit>>,
        services: &mut CoreServices,
    ) {
        let shared = &services.router.shared;
        let worker = &shared.workers[services.router.core];
        let to = ReplyAddress { shared: shared.clone(), session: self.session, ticket };
        let refer = |request| _ = worker.control_requests.send(request);
        match call {
            // The client may go straight to another broker, which must know of the change by then.
            Call::Change(change) if shared.catalog.snapshot().is_clustered() => {
                refer(ControlRequest::Change(change, to.when_done(credit)))
            }
            Call::Change(change) => shared.catalog.submit(*change, to.when_done(credit)),
            Call::AwaitOwner(shard) => {
                refer(ControlRequest::AwaitOwner(shard, to.when_done(credit)))
            }
            Call::Replicate(shipment) => {
                let reply =
                    move |outcome: Result<_, _>| to.send(outcome.map(Progress::to_bytes), credit);
                refer(ControlRequest::Replicate(shipment, Box::new(reply)))
            }
            Call::Transaction(call) => {
                let reply = move |answer| to.send(coordinator_reply(answer), credit);
                refer(ControlRequest::Transaction(*call, Box::new(reply)))
            }
            Call::Queues(call) => {
                let (principal, reply) =
                    (self.login.principal.clone(), move |reply| to.send(reply, None));
                refer(ControlRequest::Queues(
                    call,
                    (principal, self.socket.peer()),
                    Box::new(reply),
                ))
            }
            Call::Group(call) => self.call_coordinator(*call, to, services),
            Call::Kafka(call) => {
                _ = worker.kafka_requests.send(KafkaRequest {
                    call: *call,
                    credit,
                    principal: self.login.principal.clone(),
                    from: self.socket.peer(),
                    reached: self.socket.reached().unwrap_or_default(),
                    is_secure: self.socket.is_secure(),
                    reply: Box::new(move |response| to.send(response, None)),
                })
            }
        }
    }

    /// Sends a request to its group's core, where the response is also encoded. The request may
    /// wait for minutes, so it holds memory of its role instead of the core's credit.
    fn call_coordinator(
        &self,
        call: MembershipCall,
        to: ReplyAddress,
        services: &mut CoreServices,
    ) {
        let MembershipCall { request, response: pending, size_bytes } = call;
        let RequestRouter { shared, catalog, .. } = &mut services.router;
        let catalog = catalog.latest();
        let principal = self.login.principal.clone();
        let admitted = catalog.check_not_outside();
        let permits = match admitted
            .and_then(|()| shared.kafka_memory.reserve(&principal.role, size_bytes))
        {
            Ok(permits) => permits,
            Err(refusal) => return to.send(Err(refusal), None),
        };
        let caller = Caller {
            namespace: request.group.namespace.clone(),
            principal: principal.clone(),
            address: self.socket.peer(),
            api: pending.api(),
        };
        let reply = move |response| {
            drop(permits);
            let mut frame = BytesMut::new();
            let encoded = pending.put(&mut frame, response);
            let reply = encoded
                .and_then(|()| to.shared.kafka_memory.reserve_response(&principal.role, frame));
            to.send(reply, None);
        };
        GroupCall::new(request, caller.into(), catalog, reply).send(shared);
    }

    /// Logs in a client that sends no greeting, if the broker needs no credentials from it.
    pub(super) fn log_in_without_greeting(&mut self, services: &mut CoreServices, now: Now) {
        if let Ok(Some(_)) = self.log_in(Attempt::Credentials(Credentials::None), services, now)
            && self
                .drive(None, services, now, |session, cx| session.handle_login(Ok(()), cx))
                .is_ok()
        {
            self.phase = Phase::Open;
        }
    }

    /// Gives the session a frame. Returns what the frame must wait for, unless it is done with.
    pub(super) fn handle_frame(
        &mut self,
        frame: &Bytes,
        from: &Received,
        spent: &mut usize,
        services: &mut CoreServices,
        now: Now,
    ) -> Result<Option<Next>, Refusal> {
        // A client that was logged in before it sent anything counts as a stranger until now.
        if !self.protocol.has_greeting && self.phase == Phase::Open {
            self.claim_place(now.steady_ms)?;
        }
        let step = self.drive(Some(&from.credit), services, now, |session, cx| {
            let step = session.handle_frame(frame, from.footprint, cx);
            *spent += cx.work_bytes;
            step
        });
        Ok(match step? {
            _ if self.is_closing() => None,
            Step::Done => None,
            Step::Again => Some(Next::Again),
            Step::NeedsRoom => Some(Next::Memory(Need::LargeRequest)),
            Step::Move(shard) => Some(Next::Move(services.router.shared.core_of(shard))),
            Step::LogIn { credentials, may_change_role } => {
                if may_change_role {
                    self.login.forget();
                }
                let outcome =
                    self.log_in(Attempt::Credentials(credentials), services, now).transpose();
                let Some(outcome) = outcome else { return Ok(Some(Next::Wait)) };
                self.drive(None, services, now, |session, cx| {
                    session.handle_login(outcome.map(drop), cx)
                })?;
                None
            }
            Step::Sasl { mechanism, message, may_change_role } => {
                if may_change_role {
                    self.login.forget();
                }
                let attempt = Attempt::Sasl(Exchange::Start(mechanism), message);
                let outcome = self.log_in(attempt, services, now).transpose();
                let Some(outcome) = outcome else { return Ok(Some(Next::Wait)) };
                self.drive(None, services, now, |session, cx| session.handle_sasl(outcome, cx))?;
                None
            }
        })
    }

    pub fn handle_event(
        &mut self,
        shard: ShardId,
        event: Event,
        services: &mut CoreServices,
        now: Now,
    ) {
        if self.phase != Phase::Open {
            return;
        }
        if event.released {
            self.handles.remove(&event.handle);
        }
        match event.kind {
            EventKind::Probe => self.probe(shard, services, now),
            EventKind::Hoarding => self.hoarding_at_ms = Some(now.steady_ms),
            _ => self.drive(None, services, now, |session, cx| {
                session.handle_event(Some(shard), event, cx)
            }),
        }
    }

    pub fn handle_reply(
        &mut self,
        ticket: u64,
        reply: CallReply,
        credit: Option<Arc<Credit>>,
        services: &mut CoreServices,
        now: Now,
    ) {
        if !self.is_closing() {
            self.drive(credit.as_ref(), services, now, |session, cx| {
                session.handle_reply(ticket, reply, cx)
            });
        }
    }

    pub fn handle_published(
        &mut self,
        to: PartitionId,
        outcome: PublishOutcome,
        services: &mut CoreServices,
        now: Now,
    ) {
        if !self.is_closing() {
            self.drive(None, services, now, |session, cx| {
                session.handle_published(to, outcome, cx)
            });
        }
    }

    /// Returns whether the session's deadline had passed.
    pub fn handle_timeout(&mut self, services: &mut CoreServices, now: Now) -> bool {
        let is_due = !self.is_closing()
            && self.protocol_session.deadline_ms().is_some_and(|at_ms| at_ms <= now.steady_ms);
        if is_due {
            self.drive(None, services, now, |session, cx| session.handle_timeout(cx));
        }
        is_due
    }

    /// Call when the connection ends, and not when it moves to another core.
    pub fn end_session(&mut self, services: &mut CoreServices, now: Now) {
        if self.phase == Phase::Open && !std::mem::replace(&mut self.has_ended, true) {
            self.drive(None, services, now, |session, cx| session.handle_close(cx));
        }
    }

    /// Call when a shard that the connection has used can no longer be reached as before. A client that can look its
    /// topics up again is disconnected.
    pub fn lose_shard(&mut self, shard: ShardId, services: &mut CoreServices, now: Now) {
        if !self.protocol.is_forwarded {
            return self.reject(services, &between_brokers(shard), now);
        }
        self.shards.remove(&shard);
        self.outbox.forget_refunds(shard);
        let lost = self.handles.iter().filter(|(_, route)| route.shard == shard);
        for handle in Vec::from_iter(lost.map(|(handle, _)| *handle)) {
            let kind = EventKind::Closed(between_brokers(shard));
            self.handle_event(
                shard,
                Event { request: 0, handle, released: true, cost_bytes: 0, kind },
                services,
                now,
            );
        }
    }

    pub fn handle_topic_changes(
        &mut self,
        changes: &TopicChanges,
        services: &mut CoreServices,
        now: Now,
    ) {
        if !self.is_closing() {
            self.drive(None, services, now, |session, cx| {
                session.handle_topic_changes(changes, cx)
            });
        }
    }

    /// Call when the client has closed the socket while the connection was not reading it.
    pub fn handle_hang_up(&mut self, services: &mut CoreServices, now: Now) -> Next {
        let frames = self.received.as_ref().map(|received| received.frames.clone());
        let frames = frames.unwrap_or_default();
        let goes_on =
            self.drive(None, services, now, |session, cx| session.handle_hang_up(&frames, cx));
        if goes_on { Next::Wait } else { Next::Drop }
    }

    pub(super) fn notify(&mut self, notice: Notice<'_>, now: Now) {
        self.protocol_session.put_notice(notice, &mut self.outbox, now);
        match notice {
            Notice::Ping => self.pinged_at_ms = now.steady_ms,
            Notice::Challenge => self.login.challenged_at_ms = Some(now.steady_ms),
            Notice::Throttled | Notice::Closing(_) => {}
        }
    }

    /// Tells the client that it is throttled. It would otherwise consider the broker dead, or time
    /// out its sends.
    pub(super) fn notify_throttled(&mut self, now: Now) {
        self.is_throttled = self.delayed.is_some();
        self.notify(Notice::Throttled, now);
        if self.protocol_session.status().answers_pings
            && self.probers.is_empty()
            && self.pinged_at_ms + THROTTLED_PING_MS < now.steady_ms
        {
            self.notify(Notice::Ping, now);
        }
    }

    /// A client that cannot be pinged counts as alive until its silence times out.
    fn probe(&mut self, shard: ShardId, services: &mut CoreServices, now: Now) {
        let is_first = self.probers.is_empty();
        self.probers.insert(shard);
        if !self.protocol_session.status().answers_pings {
            self.report_alive(services, now);
        } else if is_first {
            self.notify(Notice::Ping, now);
        }
    }

    pub(super) fn report_alive(&mut self, services: &mut CoreServices, now: Now) {
        for shard in std::mem::take(&mut self.probers) {
            services.router.send(shard, self.session, Input::Alive, now);
        }
    }
}
