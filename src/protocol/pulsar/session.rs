//! One Pulsar connection's state: the handshake, its producers and consumers, and its pending
//! requests.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::Respond;
use super::consumers::Consumer;
use super::producers::Producer;
use super::watchers::Watchers;
use super::wire;
use super::wire::command::Body;
use super::{Action, Context, Frame, lookup, need, properties, schemas, transactions};
use super::{
    FRAME_SLACK_BYTES, GREETING_BYTES, MAX_COMMAND_BYTES, NO_REQUEST, SASL, code_of, put_command,
};
use crate::catalog::{Change, TopicChanges};
use crate::engine::entries::ClientInfo;
use crate::engine::{Event, EventKind, Op, Request};
use crate::format::Footprint;
use crate::protocol::outbox::Outbox;
use crate::protocol::session::{
    Call, CallReply, Notice, Protocol, REQUEST_BYTES, SaslReply, Session, Settings, Status, Step,
    TURN_BYTES, Throttling,
};
use crate::schema::Schema;
use crate::types::Now;
use crate::types::{ErrorCode, MAX_HANDLES, Refusal, ShardId, TopicName};
use std::net::SocketAddr;

pub const PROTOCOL: Protocol = Protocol {
    name: "pulsar",
    new_session: |peer| Box::new(PulsarSession::new(peer)),
    has_greeting: true,
    idle_timeout_ms: 60_000,
    throttling: Throttling::BeforeSend,
    is_forwarded: false,
};

const PROTOCOL_VERSION: i32 = 21;
const MAX_VERSION_CHARS: usize = 100;
/// The id of a request that opens a handle. Such a request may be answered twice, so its state is
/// kept with the handle.
pub(super) const OPENING: u64 = u64::MAX;

/// What a pending answer from a shard or the catalog is for. An unnamed `u64` is the client's
/// request id.
pub(super) enum Pending {
    /// A step towards opening a handle.
    Producer(u32),
    Consumer(u32),
    /// A close succeeds whatever the answer, since the handle is released either way.
    Close(u64),
    Done(u64),
    Ack {
        consumer: u64,
        request: u64,
    },
    Redeliver {
        handle: u32,
        epoch: u64,
    },
    Locate {
        handle: u32,
        request: u64,
    },
    LastId {
        ledger: super::ids::Ledger,
        request: u64,
    },
    Stats(u64),
    /// A request, the shard whose owner it waits for, and the listener that it has named.
    Lookup(u64, ShardId, Option<String>),
    CountPartitions(u64, TopicName),
    AddSchema(u64, TopicName, Schema),
    Transaction(transactions::Asked),
}

/// Client libraries that need special handling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Client {
    Java,
    Rust,
    #[default]
    Other,
}

#[derive(Default)]
pub(super) struct PulsarSession {
    address: Arc<str>,
    /// The client's version, present after CONNECT.
    version: Option<Arc<str>>,
    /// What is needed of a CONNECT whose credentials are being checked.
    connecting: Option<wire::Connect>,
    pub(super) client: Client,
    can_refresh: bool,
    /// By handle.
    pub(super) producers: HashMap<u32, Producer>,
    pub(super) consumers: HashMap<u32, Consumer>,
    /// The handle for each of the client's ids. Zero for a producer that the broker has closed.
    pub(super) producer_ids: HashMap<u64, u32>,
    pub(super) consumer_ids: HashMap<u64, u32>,
    watchers: Watchers,
    pending: HashMap<u64, Pending>,
    last_handle: u32,
    last_ticket: u64,
}

impl Session for PulsarSession {
    fn protocol(&self) -> &'static Protocol {
        &PROTOCOL
    }

    fn frame_len(&self, bytes: &[u8], settings: &Settings) -> Result<Option<usize>, Refusal> {
        let max_bytes = settings.max_message_bytes.max(MAX_COMMAND_BYTES) + FRAME_SLACK_BYTES;
        super::frame_len(bytes, if self.is_connected() { max_bytes } else { GREETING_BYTES })
    }

    fn handle_frame(
        &mut self,
        frame: &Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal> {
        let frame = Frame::decode(frame)?;
        if frame.may_have_large_answer() && !cx.admit_large_request() {
            return Ok(Step::NeedsRoom);
        }
        cx.work_bytes += if frame.is_costly() { TURN_BYTES } else { 0 };
        // A client that looks up over HTTP names no shard in CONNECT, so its first topic decides.
        if self.is_unattached()
            && let Some(shard) = frame.steers_to(cx.catalog)
            && cx.can_move_to(shard)
        {
            return Ok(Step::Move(shard));
        }
        let Some(login) = frame.login(self.is_connected(), self.connecting.is_some(), cx.settings)
        else {
            return self.handle_command(frame, footprint, cx).map(|()| Step::Done);
        };
        if let Some(Body::Connect(connect)) = frame.body {
            let shorten = |version: String| version.chars().take(MAX_VERSION_CHARS).collect();
            self.connecting = Some(wire::Connect {
                client_version: connect.client_version.map(shorten),
                protocol_version: connect.protocol_version,
                features: connect.features,
                ..wire::Connect::default()
            });
        }
        Ok(login)
    }

    fn handle_login(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        outcome?;
        // The protocol has no reply to refreshed credentials.
        self.connecting.take().map_or(Ok(()), |connect| self.connect(connect, cx))
    }

    fn handle_sasl(
        &mut self,
        outcome: Result<SaslReply, Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let SaslReply::Challenge(message) = outcome? else { return self.handle_login(Ok(()), cx) };
        let challenge = wire::AuthData { method: Some(SASL.into()), data: Some(message) };
        cx.send(Body::Challenge(wire::Challenge { challenge }));
        Ok(())
    }

    fn handle_event(&mut self, shard: Option<ShardId>, event: Event, cx: &mut Context<'_>) {
        let Event { request, handle, released, cost_bytes, kind } = event;
        let mut body = None;
        if let Some(pending) = self.pending.remove(&request) {
            self.answer(pending, kind, cx);
        } else if self.producers.contains_key(&handle) {
            self.producer_event(handle, kind, cx);
        } else {
            body = self.consumer_event(handle, kind, cx);
        }
        match (body, shard) {
            (Some(body), _) => cx.out.push_body(body, shard.zip(Some(cost_bytes))),
            (None, Some(shard)) if cost_bytes > 0 => cx.act(Action::Refund { shard, cost_bytes }),
            (None, _) => {}
        }
        if released {
            self.forget_producer(handle);
            self.forget_consumer(handle);
        }
    }

    fn handle_reply(&mut self, ticket: u64, reply: CallReply, cx: &mut Context<'_>) {
        let outcome = reply.clone().map(drop);
        match self.pending.remove(&ticket) {
            Some(Pending::Transaction(asked)) => transactions::put_result(asked, reply, cx),
            Some(Pending::Producer(handle)) => self.advance_producer(handle, outcome, cx),
            Some(Pending::Consumer(handle)) => self.advance_subscribe(handle, outcome, cx),
            Some(Pending::Lookup(request, shard, listener)) => {
                lookup::put_location(request, outcome.map(|()| shard), (None, listener), cx)
            }
            Some(Pending::CountPartitions(request, topic)) => {
                lookup::put_count(
                    request,
                    outcome
                        .and_then(|()| cx.catalog.resolve(&topic))
                        .map(|found| found.partition_count()),
                    cx,
                );
            }
            Some(Pending::AddSchema(request, topic, schema)) => {
                schemas::put_added(
                    request,
                    outcome.and_then(|()| schemas::version_of(cx.catalog, &topic, &schema)),
                    cx,
                );
            }
            _ => unreachable!("only these submit changes"),
        }
    }

    fn handle_topic_changes(&mut self, changes: &TopicChanges, cx: &mut Context<'_>) {
        self.watchers.announce(changes, cx);
        if !self.watchers.is_empty() {
            cx.act(Action::WatchTopics);
        }
    }

    fn put_notice(&self, notice: Notice<'_>, out: &mut Outbox, _: Now) {
        let body = match notice {
            Notice::Ping => Body::Ping(wire::Empty {}),
            // Java's client reloads its token only on this exact challenge text.
            Notice::Challenge => Body::Challenge(wire::Challenge {
                challenge: wire::AuthData {
                    method: Some("token".into()),
                    data: Some(b"PulsarAuthRefresh".into()),
                },
            }),
            Notice::Closing(refusal) => Body::Error(wire::Error {
                request: NO_REQUEST,
                code: code_of(refusal).into(),
                message: refusal.message.clone(),
            }),
            Notice::Throttled => return,
        };
        put_command(out.headers(), body, 0);
    }

    fn status(&self) -> Status {
        Status {
            is_logged_in: self.is_connected(),
            answers_pings: self.is_connected(),
            answers_challenges: self.can_refresh,
            ..Status::default()
        }
    }

    fn unanswered_bytes(&self) -> usize {
        self.pending.len() * REQUEST_BYTES
    }
}

impl PulsarSession {
    fn new(peer: Option<SocketAddr>) -> Self {
        let address = peer.map(|peer| format!("/{peer}")).unwrap_or_default();
        Self { address: address.into(), ..Self::default() }
    }

    /// Whether the session has no state in a shard or in its core, so that it can move to another
    /// core.
    fn is_unattached(&self) -> bool {
        self.last_handle == 0 && self.pending.is_empty() && self.watchers.is_empty()
    }

    fn is_connected(&self) -> bool {
        self.version.is_some()
    }

    fn handle_command(
        &mut self,
        frame: Frame,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        let unknown = || {
            let message = format!("command type {} is unknown here, or lacks its body", frame.kind);
            Refusal::new(ErrorCode::UnsupportedVersion, message)
        };
        match frame.body.ok_or_else(unknown)? {
            body if matches!(body, Body::Connect(_)) || !self.is_connected() => {
                return Err(Refusal::malformed(
                    "CONNECT must be a connection's first command, and only its first",
                ));
            }
            Body::Send(send) => self.send(&send, frame.rest, footprint, cx)?,
            Body::Ack(ack) => self.ack(ack, cx)?,
            Body::Flow(flow) => self.flow(&flow, cx)?,
            Body::Redeliver(redeliver) => self.redeliver(&redeliver, cx)?,

            Body::Ping(_) => cx.send(Body::Pong(wire::Empty {})),
            Body::Pong(_) => cx.act(Action::Alive),
            Body::Lookup(lookup) => lookup::look_up(self, lookup, cx)?,
            Body::CountPartitions(count) => lookup::count_partitions(self, count, cx)?,
            Body::ListTopics(list) => lookup::list_topics(list, cx)?,
            Body::WatchTopics(watch) => self.watchers.open(watch, cx)?,
            Body::UnwatchTopics(close) => self.watchers.close(close, cx)?,
            Body::GetSchema(get) => schemas::get(get, cx)?,
            Body::AddSchema(add) => schemas::add_schema(self, add, cx)?,
            Body::OpenProducer(open) => self.open_producer(open, cx)?,
            Body::CloseProducer(close) => self.close_producer(close, cx)?,
            Body::Subscribe(subscribe) => self.subscribe(subscribe, cx)?,
            Body::CloseConsumer(close) => self.close_consumer(close, cx)?,
            Body::Unsubscribe(unsubscribe) => self.unsubscribe(unsubscribe, cx)?,
            Body::Seek(seek) => self.seek(seek, cx)?,
            Body::GetLastId(get) => self.get_last_id(get, cx)?,
            Body::GetStats(get) => self.get_stats(get, cx)?,
            Body::ConnectCoordinator(connect) => transactions::connect(&connect, cx)?,
            Body::NewTransaction(new) => self.begin_transaction(&new, cx)?,
            Body::AddPartition(add) => self.add_to_transaction(&add, Body::PartitionAdded, cx)?,
            Body::AddSubscription(add) => {
                self.add_to_transaction(&add, Body::SubscriptionAdded, cx)?
            }
            Body::EndTransaction(end) => self.end_transaction(&end, cx)?,
            _ => return Err(unknown()),
        }
        Ok(())
    }

    fn connect(&mut self, connect: wire::Connect, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let version = need(connect.client_version, "CONNECT", "client_version")?;
        self.can_refresh =
            connect.features.is_some_and(|features| features.refreshes_credentials());
        self.client = match &version {
            version if version.starts_with("Pulsar-Java-") => Client::Java,
            version if version.starts_with("pulsar-rs") => Client::Rust,
            _ => Client::Other,
        };
        self.version = Some(version.into());
        cx.send(Body::Connected(wire::Connected {
            server_version: concat!("Geminga-", env!("CARGO_PKG_VERSION")).into(),
            protocol_version: connect.protocol_version.unwrap_or(0).min(PROTOCOL_VERSION),
            max_message_size: cx.settings.max_message_bytes as i32,
            features: wire::Features {
                watches_topics: true,
                counts_partitions_without_creating: true,
            },
        }));
        Ok(())
    }

    fn answer(&mut self, pending: Pending, kind: EventKind, cx: &mut Context<'_>) {
        match (pending, kind) {
            (Pending::Close(request), _) => cx.succeed(request),
            (Pending::Consumer(handle), kind) => self.resume_subscribe(handle, kind, cx),
            (Pending::Ack { consumer, request }, kind) => {
                let refusal =
                    if let EventKind::Refused(refusal) = kind { Some(refusal) } else { None };
                super::acks::put_result(consumer, request, refusal, cx);
            }
            (Pending::Redeliver { handle, epoch }, _) => self.raise_epoch(handle, epoch),
            (Pending::Stats(request), kind) => super::consumers::put_stats(request, kind, cx),
            (Pending::Locate { handle, request }, EventKind::Located { offset }) => self.seek_to(
                handle,
                request,
                crate::engine::entries::SeekTarget::Offset(offset),
                cx,
            ),
            (Pending::LastId { ledger, request }, EventKind::Positions(found)) => {
                super::consumers::put_last_id(ledger, request, found, cx)
            }
            (
                Pending::Done(request)
                | Pending::Locate { request, .. }
                | Pending::LastId { request, .. },
                EventKind::Refused(refusal),
            ) => cx.refuse(request, refusal),
            (Pending::Done(request), _) => cx.succeed(request),
            (_, other) => unreachable!("a shard gave an answer that was not asked for: {other:?}"),
        }
    }

    pub(super) fn ticket(&mut self, pending: Pending) -> u64 {
        self.last_ticket += 1;
        self.pending.insert(self.last_ticket, pending);
        self.last_ticket
    }

    pub(super) fn ask(
        &mut self,
        handle: u32,
        op: Op,
        pending: Option<Pending>,
        cx: &mut Context<'_>,
    ) {
        let id = pending.map_or(0, |pending| self.ticket(pending));
        cx.act(Action::Request(Request { id, handle, op }));
    }

    pub(super) fn submit(&mut self, change: Change, pending: Pending, cx: &mut Context<'_>) {
        cx.act(Action::Call { ticket: self.ticket(pending), call: Call::Change(change.into()) });
    }

    pub(super) fn new_handle(&mut self) -> Result<u32, Refusal> {
        if self.producer_ids.len() >= 2 * MAX_HANDLES {
            self.producer_ids.retain(|_, handle| *handle != 0);
        }
        let next = self
            .last_handle
            .checked_add(1)
            .filter(|_| self.producers.len() + self.consumers.len() < MAX_HANDLES);
        self.last_handle = next.ok_or_else(Refusal::too_many_handles)?;
        Ok(self.last_handle)
    }

    pub(super) fn peer(
        &self,
        metadata: Vec<wire::Pair>,
        cx: &Context<'_>,
    ) -> Result<ClientInfo, Refusal> {
        Ok(ClientInfo {
            address: self.address.clone(),
            version: self.version.clone().unwrap_or_default(),
            since_ms: cx.now.unix_ms,
            metadata: properties(metadata, "the properties of a producer or a consumer")?,
        })
    }
}
