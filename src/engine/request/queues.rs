//! What a classic work queue adds to a request. See `subscriptions/work_queue.rs`.

use std::ops::Range;

use crate::format::{Layout, WholeBatch};
use crate::types::Offset;

/// The options of a work queue's consumer.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueConsumer {
    /// The consumer gets the entries of this layout unconverted, and all others in the native layout.
    pub layout: Layout,
    /// Consumers with a higher number are served first.
    pub priority: i32,
    /// Whether the subscription may have no other listening consumer.
    pub is_exclusive: bool,
    /// Whether the consumer only asks for messages with [`QueueOp::Get`].
    pub is_polling: bool,
    /// Whether the consumer asks for messages with [`QueueOp::Acquire`], and gets them in record batches.
    pub takes_locks: bool,
}

#[derive(Debug)]
pub enum QueueOp {
    /// Ends the consumer's deliveries. It can still ack and nack what it holds.
    Cancel,
    /// Asks for one message. The answer is a [`QueueStatus`], after the delivery if there is one.
    Get,
    /// Returns messages that the client has not seen, so their deliveries have not failed.
    GiveBack(Range<Offset>),
    /// Asks for some messages, which are sent as [`Acquired`] events. The answer follows those, once there is any
    /// message or the wait is over.
    Acquire(Acquire),
    /// Ends the wait of the consumer's `Acquire`.
    StopWaiting,
    /// Says what has become of messages, and is answered once that is committed. It is refused whole unless the consumer
    /// holds them all.
    Settle(Vec<(Range<Offset>, Settlement)>),
}

#[derive(Clone, Copy, Debug)]
pub struct Acquire {
    pub max_messages: u32,
    pub max_bytes: u32,
    pub wait_ms: u32,
    /// A delivery fails if the consumer holds its message for this long.
    pub lock_ms: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Accept,
    /// The delivery has failed.
    Release,
    /// The message must not be delivered again.
    Reject,
    /// The lock starts again.
    Renew,
}

/// Messages that a consumer has locked, and a batch that has them among others.
#[derive(Debug)]
pub struct Acquired {
    pub offsets: Range<Offset>,
    pub redelivery_count: u32,
    /// If so, it is one message, which the client must get alone.
    pub is_last_attempt: bool,
    pub batch: WholeBatch,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueStatus {
    /// The messages that wait to be delivered.
    pub ready: u64,
    pub unacked: u64,
    /// The messages that the partition has ever stored.
    pub published: u64,
    /// The consumers that are neither polling nor cancelled.
    pub consumers: u64,
    /// How long the subscription has had no such consumer and no request. Zero if it has no queue policy.
    pub unused_ms: u64,
}
