//! Messages: one to send, and one that was received.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::Error;
use crate::format::batch::{MessageView, put_property};
use crate::protocol::native::client::Delivery;
use crate::types::{ErrorCode, Offset, PartitionId};

pub(super) fn to_unix_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

fn from_unix_ms(time_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(time_ms)
}

/// A message to send. The key and payload are borrowed, and are copied once, into a batch.
#[derive(Clone, Debug)]
#[must_use]
pub struct Outgoing<'a> {
    key: Option<&'a [u8]>,
    properties: Vec<u8>,
    event_time_ms: Option<u64>,
    pub(super) deliver_at_ms: Option<u64>,
    pub(super) partition: Option<u32>,
    payload: Option<&'a [u8]>,
}

impl<'a> Outgoing<'a> {
    /// A message with this payload, which may be empty.
    pub fn new(payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { payload: Some(payload.as_ref()), ..Self::null() }
    }

    /// A message with no payload, which consumers can tell from an empty one.
    pub fn null() -> Self {
        Self {
            key: None,
            properties: Vec::new(),
            event_time_ms: None,
            deliver_at_ms: None,
            partition: None,
            payload: None,
        }
    }

    /// Sets the key. Messages with the same key are sent to the same partition, and stay in order.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Sends the message to this partition, whatever its key. A non-partitioned topic has only
    /// partition 0.
    pub fn partition(self, partition: u32) -> Self {
        Self { partition: Some(partition), ..self }
    }

    /// Adds a property. Properties keep their order.
    pub fn property(mut self, name: &str, value: &str) -> Self {
        put_property(&mut self.properties, name, value);
        self
    }

    /// Sets the event time, to the millisecond. A time before 1970 is stored as 1970.
    pub fn event_time(self, time: SystemTime) -> Self {
        Self { event_time_ms: Some(to_unix_ms(time)), ..self }
    }

    /// Delays delivery to shared and key-shared subscriptions until this time, by the broker's
    /// clock. Other consumers, readers and fetches get the message at once, in offset order. Only
    /// messages that are due in the same millisecond share a batch.
    pub fn deliver_at(self, time: SystemTime) -> Self {
        let rounded_up = time.checked_add(Duration::from_nanos(999_999)).unwrap_or(time);
        Self { deliver_at_ms: Some(to_unix_ms(rounded_up)), ..self }
    }

    /// Like [`Outgoing::deliver_at`], with a delay from now.
    pub fn deliver_after(self, delay: Duration) -> Self {
        match SystemTime::now().checked_add(delay) {
            Some(time) => self.deliver_at(time),
            None => Self { deliver_at_ms: Some(u64::MAX), ..self },
        }
    }

    pub(super) fn view(&self) -> MessageView<'_> {
        MessageView {
            key: self.key,
            properties: &self.properties,
            event_time_ms: self.event_time_ms,
            payload: self.payload,
        }
    }
}

/// Where deliveries came from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub id: PartitionId,
    pub index: u32,
    /// The partition's index in the feed's `partition_feeds`.
    pub partition_feed: u32,
    pub generation: u64,
}

/// The chunk offsets that an ack of a message must account for. Both lists are sorted.
#[derive(Debug)]
pub(super) struct ChunkOffsets {
    /// The offsets of the message's own chunks, if it was reassembled.
    pub own: Vec<Offset>,
    /// The offsets of chunks of other messages that were incomplete when this message was handed
    /// out.
    pub unfinished: Vec<Offset>,
}

/// A received message. A message keeps its whole receive buffer alive, so copy any data that you
/// keep for long.
///
/// Consumers and readers reassemble a chunked Pulsar message into one message. Acking that message
/// acks all its chunks.
#[derive(Clone, Debug)]
pub struct Message {
    encoded: Bytes,
    offset: u64,
    append_time_ms: u64,
    publish_time_ms: u64,
    redelivery_count: u32,
    pub(super) origin: Origin,
    pub(super) chunks: Option<Arc<ChunkOffsets>>,
}

impl Message {
    /// Takes the first message off a delivery that has one.
    pub(super) fn take(delivery: &mut Delivery, origin: Origin) -> Result<Self, Error> {
        let mut rest = &delivery.body[..];
        MessageView::take(&mut rest)
            .ok_or_else(|| Error::new(ErrorCode::Malformed, "the broker sent a malformed batch"))?;
        let message = Self {
            encoded: delivery.body.split_to(delivery.body.len() - rest.len()),
            offset: delivery.first_offset,
            append_time_ms: delivery.append_time_ms,
            publish_time_ms: delivery.publish_time_ms,
            redelivery_count: delivery.redelivery_count,
            origin,
            chunks: None,
        };
        delivery.first_offset += 1;
        delivery.count -= 1;
        Ok(message)
    }

    pub(super) fn encoded_len(&self) -> usize {
        self.encoded.len()
    }

    /// Copies the message's position and times, with `contents` in a new buffer.
    pub(super) fn with_contents(&self, contents: &MessageView<'_>) -> Self {
        let mut encoded = Vec::with_capacity(contents.encoded_len());
        contents.encode(&mut encoded);
        Self { encoded: encoded.into(), chunks: None, ..*self }
    }

    /// Every offset that it takes up, in order.
    #[inline]
    pub(super) fn offsets(&self) -> &[Offset] {
        let own = self.chunks.as_ref().map(|chunks| &chunks.own[..]).filter(|own| !own.is_empty());
        own.unwrap_or(std::slice::from_ref(&self.offset))
    }

    /// The id of the message's partition, which is the ledger id in Pulsar's message ids.
    pub(crate) fn partition_id(&self) -> PartitionId {
        self.origin.id
    }

    pub(crate) fn view(&self) -> MessageView<'_> {
        MessageView::take(&mut &self.encoded[..]).expect("it was read when it was taken")
    }

    /// The payload, or `None` for a null one.
    pub fn payload(&self) -> Option<&[u8]> {
        self.view().payload
    }

    /// The key, if it has one.
    pub fn key(&self) -> Option<&[u8]> {
        self.view().key
    }

    /// The names and values of its properties, in the order that they were added.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.view().properties()
    }

    /// The event time that the producer set, if any.
    pub fn event_time(&self) -> Option<SystemTime> {
        self.view().event_time_ms.map(from_unix_ms)
    }

    /// When the broker stored the message, by the broker's clock.
    pub fn append_time(&self) -> SystemTime {
        from_unix_ms(self.append_time_ms)
    }

    /// When a Pulsar producer sent the message, by the producer's clock. For other producers, this
    /// is the append time.
    pub fn publish_time(&self) -> SystemTime {
        from_unix_ms(self.publish_time_ms)
    }

    /// The message's partition, which is 0 in a non-partitioned topic.
    pub fn partition(&self) -> u32 {
        self.origin.index
    }

    /// The message's offset in its partition. A chunked message has the offset of its last chunk.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The offset to seek to in order to read this message again. It differs from
    /// [`Message::offset`] only for a chunked message.
    pub fn first_offset(&self) -> u64 {
        self.offsets()[0]
    }

    /// How many times the message has been nacked or has missed its ack deadline. Most messages
    /// that a consumer holds are only prefetched, so a disconnect counts only under a delivery
    /// limit, and then for one message.
    pub fn redelivery_count(&self) -> u32 {
        self.redelivery_count
    }
}
