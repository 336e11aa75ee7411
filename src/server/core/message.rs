//! The messages in a core's inbox, and the statistics that a core reports.

use std::net::{SocketAddr, TcpListener};

use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;

use super::coordinators::{CoordinatorWork, Eviction, GroupCall};
use super::router::RequestRouter;
use super::tunnels::TunnelOrder;
use crate::auth::Certificate;
use crate::auth::Principal;
use crate::catalog::{Change, SchemaUse, Snapshot, TopicChanges};
use crate::engine::AdminOp;
use crate::engine::internal::InternalPublish;
use crate::engine::internal::PublishOutcome;
use crate::engine::transactions::TransactionCall;
use crate::engine::{Event, EventKind, Op, Request, SessionId};
use crate::protocol::amqp::QueueCall;
use crate::protocol::native::shipment::{Progress, Shipment};
use crate::protocol::session::{CallReply, Protocol, Session};
use crate::quota::Account;
use crate::runtime::Detached;
use crate::server::authentication::gatekeeper::Verdict;
use crate::server::connection::login::Login;
use crate::server::limits::budget::Credit;
use crate::server::limits::places::ConnectionSlot;
use crate::server::replicas;
use crate::server::shard::LocalShard;
use crate::server::shard::open::Source;
use crate::types::Placement;
use crate::types::histogram::Histogram;
use crate::types::{Now, PartitionId, Refusal, ShardId};

pub type Changed = Result<Arc<Snapshot>, Refusal>;

pub type ShardWork = Box<dyn FnOnce(&mut LocalShard, &Snapshot, Now) + Send>;

/// What a connection keeps when it moves to a core.
pub struct Handoff {
    pub protocol_session: Box<dyn Session>,
    pub login: Box<Login>,
    pub place: ConnectionSlot,
    /// Bytes that have been read from the socket but not processed.
    pub unread: Vec<u8>,
}

impl Handoff {
    /// The state of a connection that has just been accepted.
    pub fn new(
        protocol: Protocol,
        peer: Option<SocketAddr>,
        certificate: Option<Certificate>,
        place: ConnectionSlot,
    ) -> Self {
        let protocol_session = (protocol.new_session)(peer);
        Self { protocol_session, login: Login::new(certificate), place, unread: Vec::new() }
    }
}

pub enum Message {
    /// The outcome of a session's publish.
    Published {
        session: SessionId,
        to: PartitionId,
        outcome: PublishOutcome,
    },
    /// Events from a tunnel, each with its session's serial, or `None` once the tunnel has ended.
    Tunnelled {
        shard: ShardId,
        id: u64,
        events: Option<Vec<(u64, Event)>>,
    },
    Listen(Protocol, TcpListener),
    /// A connection that asked for one of this core's shards, or has just made its TLS handshake.
    Adopt(Detached, Box<Handoff>),
    Checked {
        session: SessionId,
        verdict: Verdict,
    },
    /// The reply to a session's call, with the credit of the frame that caused the call.
    Replied {
        session: SessionId,
        ticket: u64,
        reply: CallReply,
        credit: Option<Arc<Credit>>,
    },
    /// Rechecks the rights and limits of the connections in a tenant's account, or of all
    /// connections.
    Recheck(Option<Arc<Account>>, Box<dyn FnOnce(()) + Send>),
    /// Closes a shard. With a reply, the shard first commits and answers the requests it has
    /// accepted.
    Close(ShardId, Option<Box<dyn FnOnce(()) + Send>>),
    /// The shard has left this broker, so the clients that used it must look it up again.
    Left(ShardId),
    OnCore(Box<dyn FnOnce(&mut RequestRouter) + Send>),
    /// Opens a shard of a new pool, or a shard that the broker has taken over.
    Open(ShardId, Source, Box<dyn FnOnce(Result<(), String>) + Send>),
    /// For the core's replicas, in a replicated cluster.
    Replicas(Box<replicas::Command>),
    Forwarded(Vec<Forwarded>),
    OnShard(ShardId, ShardWork),
    /// For the coordinator of a Kafka group that this core hosts.
    ToCoordinator(Box<GroupCall>),
    OnCoordinator(ShardId, CoordinatorWork),
    /// A tenant is short of memory for group members.
    EvictMembers(Arc<Eviction>),
    TopicsChanged(Arc<TopicChanges>),
    Call {
        shard: ShardId,
        op: Op,
        reply: Box<dyn FnOnce(EventKind) + Send>,
    },
    Stats(Box<dyn FnOnce(CoreStats) + Send>),
    Stop,
}

/// The traffic of a connection that uses a shard on another core.
pub enum Forwarded {
    ToShard { shard: ShardId, session: SessionId, input: Input },
    ToSession { shard: ShardId, session: SessionId, event: Event },
}

/// What a core leaves to its worker thread, since it may lead to another broker.
pub enum ControlRequest {
    /// An internal publish from the given partition. The target may be on another broker, or may
    /// first need a schema registered for this use.
    InternalPublish((PartitionId, SchemaUse), InternalPublish, Box<dyn FnOnce(EventKind) + Send>),
    /// A call whose recipient is on another broker, or is not in this broker's catalog.
    Transaction(TransactionCall, Box<dyn FnOnce(EventKind) + Send>),
    /// A session's publish to a partition on another broker.
    Publish(InternalPublish, Box<dyn FnOnce(EventKind) + Send>),
    /// An operation whose outcome nobody awaits.
    Admin(Placement, AdminOp),
    Tunnel(TunnelOrder),
    /// A call, and the role and address that it is from.
    Queues(Box<QueueCall>, (Arc<Principal>, Option<SocketAddr>), Box<dyn FnOnce(CallReply) + Send>),
    Change(Box<Change>, Box<dyn FnOnce(Changed) + Send>),
    AwaitOwner(ShardId, Box<dyn FnOnce(Changed) + Send>),
    /// A geo-replication shipment, whose sender has been authorized to administer the tenant.
    Replicate(Box<Shipment>, Box<dyn FnOnce(Result<Progress, Refusal>) + Send>),
}

/// What a connection has to tell a shard.
pub enum Input {
    /// The credit is held until what the request appends is committed.
    Request(Request, Option<Arc<Credit>>),
    Written {
        cost_bytes: usize,
    },
    /// The client has answered a liveness probe.
    Alive,
    Disconnect,
}

impl Input {
    /// The most bytes of entries that this input can append.
    pub fn stored_bytes(&self) -> Option<usize> {
        if let Self::Request(request, _) = self { request.op.stored_bytes() } else { None }
    }
}

/// Counts since the start, and gauges. `docs/admin.md` explains each.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CoreStats {
    pub core: usize,
    pub cpu: usize,
    pub connections: usize,
    pub connections_rejected: u64,
    pub handoffs_out: u64,
    pub handoffs_in: u64,
    pub forwarded_requests: u64,
    pub forwarded_replies: u64,
    pub forwarded_batches: u64,
    pub receive_bytes: usize,
    pub receive_waits: u64,
    pub request_bytes: usize,
    pub throttled_batches: u64,
    pub copied_between_reads_bytes: u64,
    pub rescues: u64,
    /// The CPU time of the core's thread. `busy_us` is the part not spent polling for work.
    pub cpu_us: u64,
    pub busy_us: u64,
    /// How long the core has worked at a stretch without polling its sockets.
    pub turns: Histogram,
    /// `throttled_batches`, by the id of each namespace's account.
    #[serde(skip)]
    pub throttled: HashMap<u32, u64>,
    pub shards: Vec<ShardStats>,
}

impl CoreStats {
    pub fn note_throttled(&mut self, namespace: u32) {
        self.throttled_batches += 1;
        *self.throttled.entry(namespace).or_default() += 1;
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardStats {
    pub shard: u32,
    pub is_disk_full: bool,
    pub messages_in: u64,
    pub messages_out: u64,
    pub messages_expired: u64,
    pub messages_evicted: u64,
    pub transactions_committed: u64,
    pub transactions_aborted: u64,
    pub transactions_timed_out: u64,
    pub duplicate_batches: u64,
    pub groups: u64,
    pub written_bytes: u64,
    pub zeroed_bytes: u64,
    pub delivered_bytes: u64,
    pub copied_to_log_bytes: u64,
    pub copied_from_disk_bytes: u64,
    pub cache_bytes: u64,
    pub send_queue_bytes: u64,
    pub damaged_reads: u64,
    pub sync_latency: Histogram,
    pub sync_waiting_us: u64,
    pub publish_latency: Histogram,
}
