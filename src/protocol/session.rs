//! The contract between a wire protocol and the driver of its connections. A session does no I/O
//! and reads no clock, so the server, the fuzzers and the simulation all run the same code.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;

use super::native::shipment::Shipment;
use super::outbox::Outbox;
use super::{amqp, kafka};
use crate::auth::{Credentials, Principal, sasl};
use crate::catalog::members::between_brokers;
use crate::catalog::{Change, Snapshot, TopicChanges, Use};
use crate::engine::internal::{Directory, InternalPublish, PublishOutcome};
use crate::engine::transactions::{
    Recipient, RoleId, TransactionCall, TransactionOp, TransactionReply,
};
use crate::engine::{Event, EventKind, Request, RouterCounts};
use crate::format::Footprint;
use crate::types::identity::BrokerIdentity;
use crate::types::listener::NamedListener;
use crate::types::transaction::TransactionId;
use crate::types::units::{KIB, MIB};
use crate::types::{NamespaceName, Now, PartitionId, Refusal, ShardId};

/// The work limit for one turn of one connection, as a number of bytes copied.
pub const TURN_BYTES: usize = MIB;
/// The memory that a connection may use for requests and responses without ever waiting. A request
/// that needs more counts as large.
pub const ALLOWANCE_BYTES: usize = 32 * KIB;
/// The memory that a small request uses while it waits at a shard or at the catalog.
pub const REQUEST_BYTES: usize = 512;

/// What a listener serves, and the rules that hold for all of its connections.
#[derive(Clone, Copy)]
pub struct Protocol {
    /// The name in the audit log.
    pub name: &'static str,
    /// Makes the session for a client at the given address.
    pub new_session: fn(Option<SocketAddr>) -> Box<dyn Session>,
    /// Whether a client starts with a frame that logs it in. Otherwise the driver tries a login
    /// without credentials at once, and calls [`Session::handle_login`] if that succeeds.
    pub has_greeting: bool,
    /// A connection that is silent for this long is closed, which frees its subscriptions.
    pub idle_timeout_ms: u64,
    pub throttling: Throttling,
    /// Whether the broker forwards requests to other brokers, since clients cannot be redirected. When a shard leaves
    /// its broker, the connection then loses only its handles there.
    pub is_forwarded: bool,
}

/// How a send that exceeds a rate limit is slowed down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Throttling {
    /// The send waits at its connection.
    BeforeSend,
    /// The send is accepted, and the connection is then muted. The response tells the client for
    /// how long.
    AfterSend,
}

/// The state machine of one connection. It moves between cores with the socket.
///
/// The driver gives it each whole frame in order, unless it is busy, and each event and reply as
/// they come. A `handle_*` method writes frames to [`Context::out`] and queues [`Action`]s, which
/// the driver carries out before the next input. An error closes the connection.
pub trait Session: Send {
    fn protocol(&self) -> &'static Protocol;

    /// The size of the frame that `bytes` starts with, or `None` if its length has not arrived.
    fn frame_len(&self, bytes: &[u8], settings: &Settings) -> Result<Option<usize>, Refusal>;

    /// Measures the whole frames that `bytes` starts with, up to any invalid length.
    fn whole_frames(&self, bytes: &[u8], settings: &Settings) -> WholeFrames {
        WholeFrames::scan(bytes, |rest| self.frame_len(rest, settings).ok()?)
    }

    /// Processes one frame. `footprint` describes the buffer that the frame is a slice of.
    fn handle_frame(
        &mut self,
        frame: &Bytes,
        footprint: Footprint,
        cx: &mut Context<'_>,
    ) -> Result<Step, Refusal>;

    /// Completes a [`Step::LogIn`]. The context already holds the new principal.
    fn handle_login(
        &mut self,
        outcome: Result<(), Refusal>,
        cx: &mut Context<'_>,
    ) -> Result<(), Refusal>;

    /// Completes a [`Step::Sasl`].
    fn handle_sasl(
        &mut self,
        _outcome: Result<SaslReply, Refusal>,
        _cx: &mut Context<'_>,
    ) -> Result<(), Refusal> {
        unreachable!("the protocol has no login with challenges")
    }

    /// Called when users have changed. An error closes the connection.
    fn recheck_login(&self, _principal: &Principal, _catalog: &Snapshot) -> Result<(), Refusal> {
        Ok(())
    }

    /// Handles a shard's event, or without a shard the driver's refusal to route a request. The
    /// session must have the event's cost refunded, through the outbox or an [`Action::Refund`].
    fn handle_event(&mut self, shard: Option<ShardId>, event: Event, cx: &mut Context<'_>);

    /// Completes an [`Action::Call`]. The context's catalog already shows what the call changed.
    fn handle_reply(&mut self, ticket: u64, reply: CallReply, cx: &mut Context<'_>);

    /// Completes an [`Action::Publish`].
    fn handle_published(
        &mut self,
        _to: PartitionId,
        _outcome: PublishOutcome,
        _cx: &mut Context<'_>,
    ) {
    }

    /// When to call [`Session::handle_timeout`], on the steady clock. The call may be a quarter of a second late.
    fn deadline_ms(&self) -> Option<u64> {
        None
    }

    fn handle_timeout(&mut self, _cx: &mut Context<'_>) {}

    /// The connection's own [`Protocol::idle_timeout_ms`].
    fn idle_timeout_ms(&self) -> u64 {
        self.protocol().idle_timeout_ms
    }

    /// Called once if the connection ends after its login. No reply or event follows, and nothing is written.
    fn handle_close(&mut self, _cx: &mut Context<'_>) {}

    /// Completes an [`Action::WatchTopics`].
    fn handle_topic_changes(&mut self, _changes: &TopicChanges, _cx: &mut Context<'_>) {}

    /// Called when the client has closed a socket that the driver is not reading. Returns whether
    /// the frames that are left, starting with `next_frames`, must still be processed.
    fn handle_hang_up(&mut self, _next_frames: &[u8], _cx: &mut Context<'_>) -> bool {
        false
    }

    /// Extends the session's own timeouts after the broker was paused for `pause_ms`.
    fn handle_broker_pause(&mut self, _pause_ms: u64) {}

    /// Writes the frame for `notice`, if the protocol has such a frame.
    fn put_notice(&self, notice: Notice<'_>, out: &mut Outbox, now: Now);

    fn status(&self) -> Status;

    /// The memory that unanswered requests use, in addition to their frames.
    fn unanswered_bytes(&self) -> usize;

    /// The refusal for a shard that this broker does not serve. By default, the client is told to
    /// repeat its lookup.
    fn redirect(&self, shard: ShardId, _catalog: &Snapshot, _is_secure: bool) -> Refusal {
        between_brokers(shard)
    }
}

/// The whole frames at the start of a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WholeFrames {
    pub count: usize,
    pub total_bytes: usize,
    pub largest_bytes: usize,
}

impl WholeFrames {
    /// `next_len` is called once at the start of each frame, and returns the frame's size.
    pub fn scan(mut bytes: &[u8], mut next_len: impl FnMut(&[u8]) -> Option<usize>) -> Self {
        let mut whole = Self::default();
        while let Some(frame) = next_len(bytes).and_then(|size| bytes.split_off(..size)) {
            whole.count += 1;
            whole.total_bytes += frame.len();
            whole.largest_bytes = whole.largest_bytes.max(frame.len());
        }
        whole
    }
}

/// What the driver needs to know to schedule a connection and to time it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub is_logged_in: bool,
    /// The session takes no frame until an earlier request has been answered.
    pub is_busy: bool,
    /// The next frames would only wait in the session, for an answer that comes soon. They may as well gather in the
    /// socket, and be read at once.
    pub can_let_frames_gather: bool,
    /// The last frame has been only partly processed.
    pub is_inside_frame: bool,
    /// The client has sent only a part of a request that comes as several frames.
    pub is_inside_request: bool,
    /// The client answers a [`Notice::Ping`].
    pub answers_pings: bool,
    /// The client answers a [`Notice::Challenge`]. Other clients must reconnect.
    pub answers_challenges: bool,
}

/// What the driver must do with the frame that it has just passed in.
pub enum Step {
    Done,
    /// Pass the frame in again, once the session is not busy.
    Again,
    /// Pass the frame in again once there is room for a large request.
    NeedsRoom,
    /// Move the connection to this shard's core, and pass the frame in again there.
    Move(ShardId),
    /// Check the credentials, and call [`Session::handle_login`]. After a slow check, the frame is
    /// first passed in again.
    LogIn {
        credentials: Credentials,
        may_change_role: bool,
    },
    /// Check the next message of a login with challenges, and call [`Session::handle_sasl`]. The
    /// driver keeps the state of the exchange, and first passes the frame in again.
    Sasl {
        mechanism: sasl::Mechanism,
        message: Vec<u8>,
        may_change_role: bool,
    },
}

/// The broker's next message in a SASL login.
pub enum SaslReply {
    Challenge(Vec<u8>),
    /// The context holds the new principal. The message may be empty.
    Accepted(Vec<u8>),
}

/// Something for the driver to do.
pub enum Action {
    /// Route a request to its shard, and pass its events to [`Session::handle_event`].
    Request(Request),
    /// Store entries in a partition on any broker, within its rate limits, and pass the outcome to
    /// [`Session::handle_published`]. The session has authorized this.
    Publish(InternalPublish),
    /// Count messages of this total size that the session has routed through a router, and charge them to its rate
    /// limits.
    CountRouted { router: PartitionId, counts: RouterCounts, size_bytes: u64 },
    /// Count the connection towards a namespace's limits. The connection is closed if there is no room for it.
    Enter(NamespaceName),
    /// The session has authorized this use itself. The connection is closed if it loses the permission.
    NoteUse(PartitionId, Use),
    /// Have another thread do something, and pass the reply to [`Session::handle_reply`].
    Call { ticket: u64, call: Call },
    /// Refund an event's cost to its shard at once, since its messages will not be sent.
    Refund { shard: ShardId, cost_bytes: usize },
    /// Pass the next change of the catalog's topics to [`Session::handle_topic_changes`].
    WatchTopics,
    /// Count a large request, so that the core serves no other in this round.
    CountLargeRequest,
    /// Do not read the connection for this long.
    Mute { span_ms: u32 },
    /// Record in the audit log that the client's role was denied something.
    Audit(Refusal),
    /// The client has answered a ping.
    Alive,
    /// Close the connection, once what is queued has been written.
    Close,
    /// Like `Close`, but with a [`Notice::Closing`] first.
    Reject(Refusal),
}

/// Work for the catalog's thread, a worker thread or a group's coordinator.
pub enum Call {
    Change(Box<Change>),
    /// Wait a while for a shard that is moving between brokers.
    AwaitOwner(ShardId),
    /// Store a geo-replication shipment. The session has authorized its sender.
    Replicate(Box<Shipment>),
    /// Answer a request that the driver does not look into.
    Kafka(Box<kafka::ControlCall>),
    /// Answer a request about a group's membership, on the core that hosts the group.
    Group(Box<kafka::membership::MembershipCall>),
    /// Declare, count or delete a queue, an exchange or a binding.
    Queues(Box<amqp::QueueCall>),
    /// Ask a transaction coordinator, on whichever broker it is.
    Transaction(Box<TransactionCall>),
}

impl Call {
    pub fn to_coordinator(index: u32, op: TransactionOp) -> Self {
        Self::Transaction(Box::new(TransactionCall { to: Recipient::Coordinator(index), op }))
    }
}

/// The whole response frame for a call that answers a request. For a call to a transaction coordinator, the id that
/// it has answered with, if any. For a call about a queue, its counts. No bytes for any other call.
pub type CallReply = Result<Bytes, Refusal>;

pub fn coordinator_reply(answer: EventKind) -> CallReply {
    match answer {
        EventKind::Transaction(TransactionReply::Open(id)) => {
            Ok(Bytes::copy_from_slice(&id.number().to_le_bytes()))
        }
        EventKind::Refused(refusal) => Err(refusal),
        _ => Ok(Bytes::new()),
    }
}

/// The id in a [`coordinator_reply`].
pub fn transaction_in(reply: &[u8]) -> Option<TransactionId> {
    TransactionId::from_number(u64::from_le_bytes(reply.try_into().ok()?))
}

/// Something that the driver tells the client of its own accord.
#[derive(Clone, Copy)]
pub enum Notice<'a> {
    Ping,
    /// The client's credentials have expired, and it must send new ones.
    Challenge,
    /// A send is waiting for a rate limit.
    Throttled,
    /// Why the connection ends. This is its last frame.
    Closing(&'a Refusal),
}

/// The broker's settings, which are the same for all sessions.
#[derive(Default)]
pub struct Settings {
    pub identity: BrokerIdentity,
    pub cluster: Arc<str>,
    pub listeners: Vec<NamedListener>,
    pub max_message_bytes: usize,
    pub max_decompressed_bytes: usize,
    /// The broker's start time. Offsets of non-persistent topics restart with the broker.
    pub started_ms: u64,
    /// Each topic watcher holds a clone, so the reference count counts the watchers.
    pub watchers: Arc<()>,
    /// The memory limit for all topic watchers together.
    pub watcher_bytes: usize,
    /// The memory that is left for fetch sessions.
    pub fetch_session_bytes: Arc<std::sync::atomic::AtomicUsize>,
    /// The logins with challenges that the broker accepts.
    pub sasl_mechanisms: Vec<sasl::Mechanism>,
}

/// What a session may ask about its connection. The answers are computed only on demand, since most
/// frames need none of them.
pub trait Driver {
    fn is_secure(&self) -> bool;
    /// The broker's port to which the client has connected.
    fn local_port(&self) -> Option<u16>;
    /// The number of the connection's core.
    fn core(&self) -> usize;
    /// Whether the shard runs on the connection's core.
    fn is_local(&self, shard: ShardId) -> bool;
    /// Whether no shard has state for the connection, and its socket has nothing left to send.
    fn can_move(&self) -> bool;
    fn has_room_for_large_request(&self) -> bool;
    /// The memory beyond the allowance that a request may hold while it waits for messages.
    fn room_for_waiting_bytes(&self) -> usize;
    /// How much longer the connection is muted.
    fn throttle_ms(&self) -> u32;
    /// Where routers lead, and the catalog's revision, for which that holds.
    fn directory(&self) -> (&dyn Directory, u64);
}

/// What a session is given with each input, and where its outputs go.
pub struct Context<'a> {
    pub driver: &'a dyn Driver,
    pub catalog: &'a Snapshot,
    pub principal: &'a Principal,
    pub settings: &'a Settings,
    pub now: Now,
    /// Frames for the client.
    pub out: &'a mut Outbox,
    pub actions: &'a mut VecDeque<Action>,
    /// The work done beyond reading the frame, as an equivalent number of bytes copied.
    pub work_bytes: usize,
}

impl Context<'_> {
    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn role_id(&self) -> RoleId {
        RoleId::of(&self.principal.role)
    }

    /// Passes an outcome on, and records it in the audit log if it is a denial.
    pub fn audited<T>(&mut self, outcome: Result<T, Refusal>) -> Result<T, Refusal> {
        outcome.inspect_err(|refusal| self.act(Action::Audit(refusal.clone())))
    }

    /// Whether the shard is on another core, and the connection can move there now.
    pub fn can_move_to(&self, shard: ShardId) -> bool {
        self.can_move() && !self.driver.is_local(shard)
    }

    pub fn can_move(&self) -> bool {
        self.out.is_empty() && self.driver.can_move()
    }

    /// Counts a large request if there is room for it. On `false`, return [`Step::NeedsRoom`].
    pub fn admit_large_request(&mut self) -> bool {
        let has_room = self.driver.has_room_for_large_request();
        self.actions.extend(has_room.then_some(Action::CountLargeRequest));
        has_room
    }
}
