//! What an administrator can do to a partition and its subscriptions.

use super::entries::{Positions, SeekTarget};
use crate::engine::subscriptions::queue::policy::Settings;
use crate::engine::transactions::Isolation;
use crate::engine::{MoveStep, RouterCounts};
use crate::types::Offset;

#[derive(Clone, Debug)]
pub enum AdminOp {
    Describe,
    /// Describes no producer, and only the subscription of this name.
    DescribeOnly(Option<String>),
    Explain {
        name: String,
    },
    CreateSubscription {
        name: String,
        start: SeekTarget,
        settings: Box<Settings>,
    },
    /// Replaces a subscription's settings. The filter is replaced only if `sets_filter` is true.
    Configure {
        name: String,
        settings: Box<Settings>,
        sets_filter: bool,
    },
    DeleteSubscription {
        name: String,
        force: bool,
    },
    ResetCursor {
        name: String,
        to: SeekTarget,
    },
    AckBelow {
        name: String,
        end: SeekTarget,
    },
    /// Acks the first `count` messages of the backlog.
    Skip {
        name: String,
        count: u64,
    },
    /// Asks for a subscription's `QueueStatus`. With `is_use`, the request counts as a use of the queue.
    QueueStatus {
        name: String,
        is_use: bool,
    },
    /// Acks every message that no consumer holds, and answers with the `QueueStatus` from before.
    Purge {
        name: String,
    },
    /// Adds to a router's counts, for messages that a connection has routed itself.
    CountRouted(RouterCounts),
    /// Finds the next unacked entry from offset `from` on, after skipping `skip` unacked entries.
    Peek {
        name: String,
        from: Offset,
        skip: u32,
    },
    Read {
        offset: Offset,
    },
    /// Reads some entries, starting with the entry that holds `offset` or the next retained entry.
    Entries {
        offset: Offset,
    },
    Positions {
        name: Option<String>,
        found: Positions,
    },
    /// Sets a Kafka group's committed offset and metadata. `None` deletes the commit.
    Commit {
        name: String,
        place: Option<(Offset, String)>,
    },
    /// With `requires_stable`, this is refused while an open transaction has a commit of the group.
    Committed {
        name: String,
        requires_stable: bool,
    },
    Bounds(Isolation),
    /// Deletes the messages below an offset, acked or not, or all messages with `None`. The answer
    /// carries the new bounds.
    DeleteBelow(Option<Offset>),
    /// Refuses producers for a minute, if the partition has no client and still ends at `end`, so that its topic can be
    /// deleted without losing a message. `None` lets them in again.
    Retire {
        end: Option<Offset>,
    },
    Terminate,
    /// Closes every producer and consumer, so that their clients reconnect.
    Unload,
    /// Starts a compaction up to the present end.
    Compact,
    Move(MoveStep),
}
