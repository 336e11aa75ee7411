//! What a classic work queue adds to a request. See `subscriptions/work_queue.rs`.

use std::ops::Range;

use crate::format::Layout;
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
}

#[derive(Debug)]
pub enum QueueOp {
    /// Ends the consumer's deliveries. It can still ack and nack what it holds.
    Cancel,
    /// Asks for one message. The answer is a [`QueueStatus`], after the delivery if there is one.
    Get,
    /// Returns messages that the client has not seen, so their deliveries have not failed.
    GiveBack(Range<Offset>),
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
