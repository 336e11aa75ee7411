//! Subscriptions: their cursors, their consumers, and the delivery of messages to them.

pub mod acks;
pub mod allowance;
pub mod cursor;
pub mod delivery;
pub mod dispatch;
pub mod entry_ids;
pub mod holes;
pub mod join;
pub mod lifecycle;
mod locks;
pub mod pending_acks;
pub mod queue;
pub mod replication;
pub mod seek;
pub mod work_queue;

use std::hash::Hash;

use crate::engine::SessionId;
use crate::engine::context::activity::SubscriptionActivity;
use crate::engine::context::growth::ITEM_BYTES;
use crate::engine::partition::Partition;
use crate::engine::request::entries::Properties;
use crate::types::error::quoted;
use crate::types::{Offset, PartitionId, RecordNumber, SubscriptionType};
use cursor::Cursor;
use dispatch::{Consumer, DeliveryTracker, Dispatcher};
use queue::QueuePolicyState;

/// A named subscription, or a reader. A reader is a subscription with no name and one consumer.
pub struct Subscription {
    pub partition: PartitionId,
    pub name: Option<String>,
    /// Whether the subscription is stored in the log.
    pub durable: bool,
    /// Whether consumers ack. Otherwise a message counts as consumed once it is sent.
    pub takes_acks: bool,
    /// Whether batches are split. Set permanently once an operation by offset may have consumed
    /// part of a batch. Consumers of entries then get each message under its own offset, so that no
    /// id is ambiguous and no client is left with the rest of a batch that it can only ack whole.
    pub splits: bool,
    pub properties: Properties,
    /// Until when a non-durable subscription waits for the consumers that a seek closed to
    /// reconnect.
    pub lingers_until_ms: u64,
    /// Changes at each seek, so that acks for earlier deliveries can be told apart.
    pub generation: u64,
    pub cursor: Cursor,
    /// Nothing is delivered until the log is committed up to this record number, which covers the
    /// subscription's creation and its last seek.
    pub ready_at: RecordNumber,
    /// Present while the subscription has consumers.
    pub dispatcher: Option<Box<Dispatcher>>,
    /// Present if the subscription has a filter or a queue policy.
    pub policy_state: Option<Box<QueuePolicyState>>,
    /// See [`queue::policy::Settings::awaits_filter`].
    pub awaits_filter: bool,
    pub activity: SubscriptionActivity,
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
            policy_state: None,
            awaits_filter: false,
            activity: SubscriptionActivity::default(),
        }
    }

    /// About how much it takes in a checkpoint.
    pub fn stored_bytes(&self) -> usize {
        let filter = self.policy_state.as_ref().and_then(|state| state.settings.filter.as_ref());
        let properties = self.properties.iter().map(|(name, value)| name.len() + value.len());
        ITEM_BYTES
            + self.name.as_ref().map_or(0, String::len)
            + filter.map_or(0, |filter| filter.text().len())
            + properties.sum::<usize>()
    }

    /// The subscription's name and topic, for messages.
    pub fn describe(&self, partition: &Partition) -> String {
        match &self.name {
            Some(name) => format!("subscription {} of {}", quoted(name), partition.name),
            None => format!("a reader of {}", partition.name),
        }
    }

    pub fn consumer(&self, id: u64) -> Option<&Consumer> {
        self.dispatcher.as_ref()?.consumer(id)
    }

    pub fn consumers(&self) -> impl Iterator<Item = &Consumer> {
        self.dispatcher.iter().flat_map(|live| live.consumers())
    }

    /// See [`Dispatcher::trackers`].
    pub fn trackers(&mut self) -> impl Iterator<Item = (u64, u64, &mut DeliveryTracker)> {
        self.dispatcher.iter_mut().flat_map(|live| live.trackers())
    }

    /// The session of an existing consumer that prevents a consumer of type `kind` from joining.
    pub fn obstacle(&self, kind: SubscriptionType) -> Option<SessionId> {
        let is_taken =
            self.dispatcher.as_ref()?.kind() != kind || kind == SubscriptionType::Exclusive;
        Some(self.consumers().next().filter(|_| is_taken)?.session)
    }

    /// The range of offsets that contains the subscription's pending dead letters.
    pub fn letters_span(&self) -> Option<std::ops::Range<Offset>> {
        self.policy_state.as_ref()?.letters.span()
    }

    /// An exclusive upper bound on every offset that the subscription's state refers to.
    pub fn known_end(&self) -> Offset {
        let pending = self.cursor.pending().and_then(|pending| pending.all().last().cloned());
        let ends = pending.into_iter().chain(self.letters_span()).map(|span| span.end);
        ends.fold(self.cursor.acked_end(), Offset::max)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubscriptionId(pub u64);
