//! The requests that a session leaves to a worker thread, and their replies.

use bytes::{Buf, Bytes};

use crate::catalog::queues::{Arguments, ExchangeDeclaration, QueueDeclaration, QueueUser};
use crate::engine::QueueStatus;
use crate::types::{NamespaceName, PartitionId};

pub struct QueueCall {
    pub namespace: NamespaceName,
    pub user: QueueUser,
    pub request: QueueRequest,
}

#[derive(Clone, Debug)]
pub enum BindTarget {
    Queue(String),
    Exchange(String),
}

#[derive(Clone, Debug)]
pub enum QueueRequest {
    DeclareQueue {
        declaration: QueueDeclaration,
        is_named_by_broker: bool,
    },
    FindQueue(String),
    PurgeQueue(String),
    DeleteQueue {
        name: String,
        if_unused: bool,
        if_empty: bool,
    },
    DeclareExchange(ExchangeDeclaration),
    FindExchange(String),
    DeleteExchange {
        name: String,
        if_unused: bool,
    },
    Bind {
        exchange: String,
        to: BindTarget,
        key: String,
        arguments: Arguments,
        is_removal: bool,
    },
    /// Deletes those of the auto-delete queues that have no consumer. With `is_early`, their shards may not have heard
    /// yet that this connection's consumers have left.
    AutoDelete {
        queues: Vec<PartitionId>,
        is_early: bool,
    },
    /// Deletes those of the queues that the connection has exclusively.
    DeleteExclusive(Vec<String>),
}

/// The reply to a call, as the numbers of ready messages and of consumers that AMQP's methods carry.
pub fn counts_reply(status: QueueStatus) -> Bytes {
    [status.ready, status.consumers]
        .into_iter()
        .flat_map(|count| count_of(count).to_be_bytes())
        .collect()
}

pub(super) fn counts_in(mut reply: &[u8]) -> [u32; 2] {
    [(); 2].map(|()| reply.try_get_u32().unwrap_or(0))
}

/// Java's client reads a count as a signed number.
pub(super) fn count_of(count: u64) -> u32 {
    count.min(i32::MAX as u64) as u32
}
