//! The layouts of an entry's body, and the questions that the rest of the broker asks of them.
//!
//! Only `format` matches on a layout, and no match has a catch-all arm. The compiler therefore
//! lists every question that a new layout must answer.

use super::batch::MessageView;
use super::compression::Compression;
use super::{ChunkMark, amqp, kafka, pulsar};

const BODY_NATIVE: u8 = 1;
const BODY_PULSAR: u8 = 2;
const BODY_KAFKA: u8 = 3;
const BODY_AMQP: u8 = 4;
const IS_BATCH: u8 = 1;
const IS_SEALED: u8 = 2;
const IS_CHUNK: u8 = 4;

/// The encoding of the messages in an entry's body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// As in [`super::batch`].
    #[default]
    Native,
    /// As in [`super::pulsar`].
    Pulsar(PulsarLayout),
    /// As in [`super::kafka`].
    Kafka,
    /// As in [`super::amqp`].
    Amqp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PulsarLayout {
    pub compression: Compression,
    pub is_batch: bool,
    /// Whether Pulsar clients must get the entry whole, because the entry is encrypted or its
    /// decompressed messages might not fit a frame.
    pub is_sealed: bool,
    pub is_chunk: bool,
}

/// How the producers of a layout number their messages for deduplication.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sequencing {
    /// The request gives the first number, and each message has the next one.
    PerMessage,
    /// The numbers are in the body, and may have gaps. They count only on a topic that
    /// deduplicates. See [`super::Numbering`].
    Embedded,
    /// An idempotent producer numbers its batches without gaps. See [`super::EpochSequence`].
    GapFree,
}

impl Layout {
    /// Whether any run of messages is a slice of the body, with no conversion.
    pub fn is_native(self) -> bool {
        self == Self::Native
    }

    /// Whether the messages are framed as in the native layout, so that any run of them is a slice of the body.
    pub fn is_sliceable(self) -> bool {
        match self {
            Self::Native | Self::Amqp => true,
            Self::Pulsar(_) | Self::Kafka => false,
        }
    }

    /// Whether each message can have its own [`Layout::ttl_and_priority`]. Such a layout is sliceable.
    pub fn has_queue_properties(self) -> bool {
        self == Self::Amqp
    }

    /// The time to live in milliseconds and the priority of a message that is still in this layout.
    #[inline]
    pub fn ttl_and_priority(self, message: &MessageView<'_>) -> (Option<u64>, u8) {
        match self {
            Self::Amqp => {
                let properties = amqp::Message::of(message).unwrap_or_default().parsed_properties();
                (properties.ttl_ms(), properties.priority())
            }
            Self::Native | Self::Pulsar(_) | Self::Kafka => (None, 0),
        }
    }

    /// The size of each message's payload. If the body would have to be decoded, each gets an equal part of it.
    pub fn payload_sizes(self, mut body: &[u8], count: u32) -> impl Iterator<Item = u64> {
        let (total_bytes, count) = (body.len() as u64, u64::from(count));
        (0..count).map(move |index| match self.is_sliceable() {
            true => MessageView::take(&mut body)
                .and_then(|message| message.payload)
                .map_or(0, |payload| payload.len() as u64),
            false => (total_bytes + index) / count,
        })
    }

    /// Whether the body is a record batch, which has a timestamp for each record and is served to
    /// whole-batch readers as stored.
    pub fn is_record_batch(self) -> bool {
        self == Self::Kafka
    }

    /// Whether clients name a message by the id of its entry and its index there.
    pub fn has_entry_ids(self) -> bool {
        self.pulsar().is_some()
    }

    /// Whether a producer can be told that one batch failed, and carry on with the next.
    pub fn allows_rejecting_one_batch(self) -> bool {
        self.pulsar().is_some()
    }

    /// Whether a message's id includes its index in the entry.
    pub fn has_batch_indexes(self) -> bool {
        self.pulsar().is_some_and(|layout| layout.is_batch)
    }

    /// Whether a consumer of entries must get the entry whole, even from a subscription that splits
    /// batches.
    pub fn is_sealed(self) -> bool {
        self.pulsar().is_some_and(|layout| layout.is_sealed)
    }

    /// Whether the messages' keys and properties are inside a batch that the broker may be unable
    /// to decode.
    pub fn may_hide_labels(self) -> bool {
        self.is_record_batch() || self.has_batch_indexes()
    }

    pub fn sequencing(self) -> Sequencing {
        match self {
            Self::Native | Self::Amqp => Sequencing::PerMessage,
            Self::Pulsar(_) => Sequencing::Embedded,
            Self::Kafka => Sequencing::GapFree,
        }
    }

    /// An upper bound on the decompressed size of a body of `size_bytes`.
    pub fn max_decompressed_bytes(self, size_bytes: usize) -> usize {
        match self {
            Self::Native | Self::Amqp => size_bytes,
            Self::Pulsar(layout) => layout.compression.most_from(size_bytes),
            Self::Kafka => usize::MAX,
        }
    }

    /// The time that the producer gave the entry, if the layout stores one.
    pub fn publish_time_ms(self, body: &[u8]) -> Option<u64> {
        match self {
            Self::Native | Self::Amqp => None,
            Self::Pulsar(_) => Some(pulsar::Body::parse(body)?.publish_time_ms),
            Self::Kafka => Some(
                kafka::Head::parse(body).map_or(0, |(head, _)| head.latest_time_ms.max(0) as u64),
            ),
        }
    }

    /// Whether the body was stamped with the broker's time on arrival.
    pub fn has_log_append_time(self, body: &[u8]) -> bool {
        self.is_record_batch()
            && kafka::Head::parse(body).is_some_and(|(head, _)| head.has_log_append_time)
    }

    /// The entry's schema version, in the encoding that the entry carries.
    pub fn schema_version(self, body: &[u8]) -> Option<&[u8]> {
        self.metadata(body)?.schema_version
    }

    pub fn is_encrypted(self, body: &[u8]) -> bool {
        self.metadata(body).is_some_and(|metadata| metadata.is_encrypted)
    }

    /// The key hash of the entry as a whole, if the layout has one.
    pub fn key_hash(self, body: &[u8]) -> Option<u32> {
        Some(self.metadata(body)?.key_hash())
    }

    /// Returns `None` unless the entry is a chunk of a larger message.
    #[inline]
    pub fn chunk(self, body: &[u8]) -> Option<ChunkMark> {
        self.pulsar().filter(|layout| layout.is_chunk)?;
        Some(self.metadata(body)?.chunk?.mark())
    }

    /// Tells a resent entry from every other, for a layout whose producers are not always deduplicated.
    pub fn fingerprint(self, body: &[u8], checksum: u32) -> Option<u64> {
        Some(self.metadata(body)?.metadata_hash() ^ u64::from(checksum))
    }

    /// The metadata that applies to the whole entry. Only Pulsar's layout has any.
    pub(super) fn metadata(self, body: &[u8]) -> Option<pulsar::Body<'_>> {
        self.pulsar().and_then(|_| pulsar::Body::parse(body))
    }

    #[inline]
    fn pulsar(self) -> Option<PulsarLayout> {
        match self {
            Self::Pulsar(layout) => Some(layout),
            Self::Native | Self::Kafka | Self::Amqp => None,
        }
    }

    /// The encoding in an entry's header: the body's format, its compression and two bytes of
    /// flags.
    pub fn to_bytes(self) -> [u8; 4] {
        match self {
            Self::Native => [BODY_NATIVE, 0, 0, 0],
            Self::Kafka => [BODY_KAFKA, 0, 0, 0],
            Self::Amqp => [BODY_AMQP, 0, 0, 0],
            Self::Pulsar(PulsarLayout { compression, is_batch, is_sealed, is_chunk }) => {
                let flag = |set: bool, flag: u8| if set { flag } else { 0 };
                let flags = flag(is_batch, IS_BATCH)
                    | flag(is_sealed, IS_SEALED)
                    | flag(is_chunk, IS_CHUNK);
                [BODY_PULSAR, compression as u8, flags, 0]
            }
        }
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let layout = match *bytes {
            [BODY_NATIVE, ..] => Self::Native,
            [BODY_KAFKA, ..] => Self::Kafka,
            [BODY_AMQP, ..] => Self::Amqp,
            [BODY_PULSAR, compression, flags, _] => Self::Pulsar(PulsarLayout {
                compression: Compression::from_number(compression.into())?,
                is_batch: flags & IS_BATCH != 0,
                is_sealed: flags & IS_SEALED != 0,
                is_chunk: flags & IS_CHUNK != 0,
            }),
            _ => return None,
        };
        (layout.to_bytes() == bytes).then_some(layout)
    }

    /// Encodes only what message ids depend on. Layouts without entry ids all give zero.
    pub fn to_id_bits(self) -> u64 {
        u64::from(self.has_entry_ids())
            | u64::from(self.has_batch_indexes()) << 1
            | u64::from(self.is_sealed()) << 2
    }

    pub fn from_id_bits(bits: u64) -> Self {
        let layout = PulsarLayout {
            is_batch: bits & 2 != 0,
            is_sealed: bits & 4 != 0,
            ..Default::default()
        };
        if bits == 0 { Self::Native } else { Self::Pulsar(layout) }
    }
}
