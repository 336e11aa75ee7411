//! What goes into a core's inbox, and the counts that a core reports.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::Serialize;

use super::budget::Credit;
use super::connection::{Connection, Wiring};
use super::local::LocalShard;
use super::peer::{Peer, Protocol};
use crate::broker::{Event, EventKind, Op, Request, SessionId};
use crate::catalog::Snapshot;
use crate::model::{Now, PartitionId, Refusal, ShardId};

pub type Changed = Result<Arc<Snapshot>, Refusal>;
/// What a connection does once the catalog has taken or refused its change.
pub type Resume = Box<dyn FnOnce(&mut Connection, Changed, &mut Wiring, Now) + Send>;

pub type ShardWork = Box<dyn FnOnce(&mut LocalShard, &Snapshot, Now) + Send>;

pub enum Message {
    Listen(Protocol, TcpListener),
    /// A connection that asked for one of this core's shards, with the bytes read from it so far.
    Adopt {
        socket: OwnedFd,
        unread: Vec<u8>,
        peer: Peer,
    },
    /// From a connection on another core.
    ToShard {
        shard: ShardId,
        session: SessionId,
        input: Input,
    },
    /// For a connection on this core.
    ToSession {
        shard: ShardId,
        session: SessionId,
        event: Event,
    },
    Changed {
        session: SessionId,
        outcome: Changed,
        resume: Resume,
    },
    OnShard(ShardId, ShardWork),
    Deleted(Arc<[PartitionId]>),
    Call {
        shard: ShardId,
        op: Op,
        reply: Box<dyn FnOnce(EventKind) + Send>,
    },
    Stats(Box<dyn FnOnce(CoreStats) + Send>),
    Stop,
}

/// What a connection has to tell a shard.
pub enum Input {
    /// The credit is held until what the request appends is committed.
    Request(Request, Option<Arc<Credit>>),
    Written {
        cost_bytes: usize,
    },
    /// It has answered a probe.
    Alive,
    Disconnect,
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
    pub receive_bytes: usize,
    pub receive_waits: u64,
    pub copied_between_reads_bytes: u64,
    pub rescues: u64,
    pub shards: Vec<ShardStats>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardStats {
    pub shard: u32,
    pub is_disk_full: bool,
    pub messages_in: u64,
    pub messages_out: u64,
    pub messages_expired: u64,
    pub duplicate_batches: u64,
    pub groups: u64,
    pub written_bytes: u64,
    pub zeroed_bytes: u64,
    pub delivered_bytes: u64,
    pub copied_to_log_bytes: u64,
    pub copied_from_disk_bytes: u64,
    pub cache_bytes: u64,
    pub send_queue_bytes: u64,
}
