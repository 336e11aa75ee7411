//! One shard's partitions, producers, cursors and dispatch, as a state machine. The engine does no
//! I/O, reads no clock and knows no wire protocol: a driver feeds it inputs and carries out the
//! commands and events that it returns.
//!
//! Start with [`Broker`], which joins the concerns in the folders below. Each concern keeps its own
//! state private, and changes a partition or a subscription through a scope (see `scope.rs`).

mod broker;
mod compaction;
mod context;
mod fetches;
mod members;
mod moves;
mod partition;
mod persistence;
mod producers;
mod request;
mod retention;
#[cfg(any(test, feature = "internals"))]
pub mod rig;
mod scope;
mod stats;
mod subscriptions;
#[cfg(test)]
mod tests;
pub mod transactions;

use crate::log::LogError;
use crate::types::error::quoted;
use crate::types::histogram::Histogram;
use crate::types::{ErrorCode, Offset, PartitionId, Refusal};

pub use broker::Broker;
pub use compaction::CompactionStatus;
pub use context::activity::{ActivityStats, Rate};
pub use context::log_queue::LogCommand;
pub use context::usage::{Traffic, Unread, Usage};
pub use fetches::poll;
pub use moves::{MoveStep, Stamp};
pub use partition::PartitionSpec;
pub use partition::groups::Commit;
pub use persistence::restore::Restore;
pub use persistence::salvage::{Loss, Salvage, Salvaged};
pub use persistence::standby::Standby;
pub use producers::relay::RouterCounts;
pub use producers::{internal, routes};
pub use request::admin::AdminOp;
pub use request::entries;
pub use request::queues::{Acquire, Acquired, QueueConsumer, QueueOp, QueueStatus, Settlement};
pub use request::{
    Batch, Call, Delivery, Event, EventKind, FetchRequest, Op, Request, SessionId, Subscribe,
};
pub use stats::readings::{Lag, PartitionSummary};
pub use stats::why::{Cause, Why};
pub use stats::{ConsumerStats, PartitionStats, QueueStats, SubscriptionStats};
#[cfg(feature = "internals")]
pub use subscriptions::cursor::Cursor;
pub use subscriptions::dispatch::{ClientId, PrefetchQueues, QueueInquiry, QueueReport};
pub use subscriptions::queue::QueueCounts;
pub use subscriptions::{queue, replication};

/// The memory budgets and limits of one shard's engine.
#[derive(Clone, Copy, Debug)]
pub struct BrokerOptions {
    /// The core that runs the shard.
    pub core: usize,
    /// The memory budget for entries that are cached for consumers.
    pub cache_bytes: usize,
    /// The memory budget for deliveries that wait to be written to their sockets.
    pub send_bytes: usize,
    /// The limit on open producers, consumers and readers, over all sessions.
    pub max_handles: usize,
    /// The limit on delayed entries, over all partitions.
    pub max_delayed: usize,
    /// The limit on holes between acked messages, over all subscriptions.
    pub max_holes: usize,
    pub max_message_bytes: usize,
    /// The maximum decompressed size of an entry that is converted for consumers that cannot read
    /// it as stored.
    pub max_converted_bytes: usize,
    /// The memory budget for a compaction's keys. A compaction with more keys spills them to disk.
    pub compaction_bytes: usize,
    /// About how much of a checkpoint is encoded in one step.
    pub checkpoint_step_bytes: usize,
    /// How long a partition with no retention keeps a message after all its subscriptions have
    /// acked the message.
    pub grace_ms: u64,
}

/// One shard's counters and gauges, for metrics.
#[derive(Clone, Copy, Debug, Default)]
pub struct BrokerCounters {
    pub messages_in: u64,
    pub duplicate_batches: u64,
    pub messages_out: u64,
    /// Messages acked by a TTL, counted once for each subscription.
    pub expired_messages: u64,
    pub committed_transactions: u64,
    /// Includes those that timed out.
    pub aborted_transactions: u64,
    pub timed_out_transactions: u64,
    /// Messages acked by a backlog quota's eviction, counted once for each subscription.
    pub evicted_messages: u64,
    /// Message bytes delivered without a copy, as slices of their receive or read buffers.
    pub delivered_bytes: u64,
    /// Message bytes read back from disk.
    pub cold_read_bytes: u64,
    /// See [`Usage`].
    pub publish_latency: Histogram,
    pub cache_bytes: u64,
    pub send_queue_bytes: u64,
}

pub fn no_subscription(topic: &str, name: &str) -> Refusal {
    Refusal::not_found(format!("{topic} has no subscription {}", quoted(name)))
}

pub fn subscription_in_use(described: &str) -> Refusal {
    Refusal::new(
        ErrorCode::InUse,
        format!("{described} has consumers; close them, or force the delete"),
    )
}

pub fn unknown_partition(id: PartitionId) -> Refusal {
    Refusal::not_found(format!("partition {id} does not exist; its topic may have been deleted"))
}

pub fn unknown_handle(handle: u32) -> Refusal {
    Refusal::new(ErrorCode::Unavailable, format!("handle {handle} is not open; open another"))
}

pub fn missing_offset(topic: &str, offset: Offset) -> Refusal {
    Refusal::new(
        ErrorCode::Damaged,
        format!("offset {offset} of {topic} is not in the log; run `geminga verify`"),
    )
}

pub fn read_failure(topic: &str, error: &LogError) -> Refusal {
    let code = if error.is_shortage() { ErrorCode::Unavailable } else { ErrorCode::Damaged };
    Refusal::new(code, format!("cannot read {topic}: {error}"))
}
