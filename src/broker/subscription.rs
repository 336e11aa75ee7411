//! The state of one subscription.

use super::Cursor;
use super::dispatch::Dispatcher;
use super::queue::Steward;
use super::terms::Properties;
use crate::model::{Offset, PartitionId, RecordNumber};

/// A named subscription, or a reader, which is one with no name and one consumer.
pub(super) struct Subscription {
    pub partition: PartitionId,
    pub name: Option<String>,
    /// Whether it is stored.
    pub durable: bool,
    /// The others count a message as done once it is sent.
    pub takes_acks: bool,
    /// Set for good once something that goes by offsets may have taken a part of a batch. Consumers of
    /// entries then get each message under its own offset: no id is ambiguous, and no client is left
    /// with the rest of a batch that it could ack only whole.
    pub splits: bool,
    pub properties: Properties,
    /// Until when one that is not stored waits for the consumers that its seek closed.
    pub lingers_until_ms: u64,
    /// Changes at each seek, so that acks for earlier deliveries can be told apart.
    pub generation: u64,
    pub cursor: Cursor,
    /// Nothing is delivered until its creation or its last seek is committed.
    pub ready_at: RecordNumber,
    /// Present while it has consumers.
    pub dispatcher: Option<Box<Dispatcher>>,
    /// Present if it has a filter or a queue policy.
    pub steward: Option<Box<Steward>>,
    /// See [`crate::model::queue::Settings`].
    pub awaits_filter: bool,
}

impl Subscription {
    pub fn stored(
        partition: PartitionId,
        name: Option<String>,
        generation: u64,
        cursor: Cursor,
    ) -> Self {
        Self {
            partition,
            name,
            durable: true,
            takes_acks: true,
            splits: false,
            properties: Properties::new(),
            lingers_until_ms: 0,
            generation,
            cursor,
            ready_at: 0,
            dispatcher: None,
            steward: None,
            awaits_filter: false,
        }
    }

    /// The offsets that its dead letters on their way lie among.
    pub fn letters_span(&self) -> Option<std::ops::Range<Offset>> {
        self.steward.as_ref()?.letters.span()
    }

    /// Every offset that it knows of is below this.
    pub fn known_end(&self) -> Offset {
        self.cursor.acked_end().max(self.letters_span().map_or(0, |span| span.end))
    }
}
