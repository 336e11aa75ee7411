//! What Pulsar's model adds to a request: named producers, and consumers that receive and ack whole
//! entries rather than offsets.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use bytes::Bytes;

use crate::engine::transactions::Membership;
use crate::format::{EntryHeader, Layout};
use crate::types::{Offset, PartitionId};

pub type Properties = Vec<(String, String)>;

/// Describes the client of a producer or a consumer, for statistics.
#[derive(Debug, Default)]
pub struct ClientInfo {
    pub address: Arc<str>,
    pub version: Arc<str>,
    pub since_ms: u64,
    pub metadata: Properties,
}

/// A producer's access mode, as in Pulsar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AccessMode {
    #[default]
    Shared,
    Exclusive,
    WaitForExclusive,
    ExclusiveWithFencing,
}

/// A producer that is identified by its name across connections and restarts.
#[derive(Debug, Default)]
pub struct NamedProducer {
    pub name: String,
    pub access: AccessMode,
    /// The partition's epoch when this producer last had exclusive access.
    pub epoch: Option<u64>,
    pub encrypts: bool,
    pub has_schema: bool,
    /// A subscription to create at the earliest message, if it does not exist.
    pub initial_subscription: Option<String>,
    pub peer: ClientInfo,
}

/// The metadata that a named producer sends with a batch.
#[derive(Clone, Copy, Debug)]
pub struct BatchMetadata {
    pub layout: Layout,
    pub publish_time_ms: u64,
    /// Repeated in the receipt.
    pub highest_sequence: u64,
}

/// A key's slot is its hash modulo this number.
pub const KEY_SLOTS: u32 = 1 << 16;
/// The maximum number of key ranges that one consumer may choose.
pub const MAX_KEY_RANGES: usize = 1024;

/// The options of a consumer that receives whole entries.
#[derive(Debug, Default)]
pub struct ConsumerSettings {
    /// Whether the subscription is non-durable: not stored, and deleted with its last consumer.
    pub is_transient: bool,
    /// Where a new subscription starts, unless this is past the end.
    pub start: Option<SeekTarget>,
    /// Consumers with a lower number are served first.
    pub priority: i32,
    /// The key slots that the consumer asks for, if it chooses its own.
    pub slots: Option<Vec<RangeInclusive<i32>>>,
    /// Whether a key that changes owner may be delivered without waiting for the previous owner.
    pub allows_disorder: bool,
    /// Properties for the subscription, used only if the subscription has none.
    pub properties: Properties,
    /// Empty without authentication.
    pub role: String,
    pub peer: Arc<ClientInfo>,
}

/// Refers to a delivery, or to some of its messages, by the offset under which it was delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryRef {
    pub id: Offset,
    pub part: MessageSelection,
}

/// Which messages of a delivery an ack or a seek refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MessageSelection {
    All,
    /// All the messages except those whose bit is set. Missing words count as zero.
    Except(Vec<u64>),
    /// Only the message at this index.
    Only(u32),
}

impl MessageSelection {
    /// Calls `add` with each run of offsets that this part selects from the delivery `unit`.
    pub fn runs(&self, unit: Range<Offset>, mut add: impl FnMut(Range<Offset>)) {
        let Range { mut start, mut end } = unit;
        match self {
            Self::All => {}
            Self::Except(words) => {
                let mapped = unit.start..unit.end.min(unit.start + 64 * words.len() as u64);
                for (index, offset) in mapped.enumerate() {
                    if words[index / 64] >> (index % 64) & 1 == 1 {
                        if start < offset {
                            add(start..offset);
                        }
                        start = offset + 1;
                    }
                }
            }
            Self::Only(index) => {
                start += u64::from(*index);
                end = end.min(start + 1);
            }
        }
        if start < end {
            add(start..end);
        }
    }

    /// Merges `other` into this part. Returns `false` if one part cannot express the union.
    fn absorb(&mut self, other: &Self) -> bool {
        match (&mut *self, other) {
            (Self::All, _) | (_, Self::All) => *self = Self::All,
            (Self::Except(ours), Self::Except(theirs)) => {
                ours.truncate(theirs.len());
                ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours &= theirs);
            }
            _ => return false,
        }
        true
    }

    /// The index of the first message that the part singles out: the first set bit for `Except`,
    /// the index for `Only`, and zero for `All`.
    pub fn first_index(&self) -> u64 {
        match self {
            Self::All => 0,
            Self::Except(words) => words
                .iter()
                .position(|word| *word != 0)
                .map_or(u64::MAX, |at| 64 * at as u64 + u64::from(words[at].trailing_zeros())),
            Self::Only(index) => (*index).into(),
        }
    }

    pub fn size_words(&self) -> usize {
        if let Self::Except(words) = self { words.len() } else { 0 }
    }
}

/// The size of the properties in bytes, counting 64 bytes of overhead for each pair.
pub fn size_of_properties(properties: &Properties) -> usize {
    properties.iter().map(|(name, value)| 64 + name.len() + value.len()).sum()
}

/// A target position for a cursor. A position past the end means the end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SeekTarget {
    Offset(Offset),
    /// At this delivery, or at the next delivery if none starts at the id.
    At(EntryRef),
    /// Just after the delivery that holds this offset.
    After(Offset),
}

/// Acks that name entries, together with the offsets that they have been resolved to so far.
#[derive(Debug, Default)]
pub struct EntryAcks {
    pub entries: Vec<EntryRef>,
    pub is_cumulative: bool,
    /// Whether the client discarded the entries as unreadable, in which case it will not return a
    /// permit for each message.
    pub is_discard: bool,
    /// Whether one of the named entries could not be acked.
    pub has_missed: bool,
    pub transaction: Option<Membership>,
    pub below: Offset,
    pub ranges: Vec<Range<Offset>>,
}

impl EntryAcks {
    pub fn new(mut entries: Vec<EntryRef>, is_cumulative: bool) -> Self {
        // Sort in descending order, because entries are popped from the back and the disk is read
        // forwards.
        entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.id));
        // Duplicates are merged, so that the work is bounded by the number of messages that exist.
        entries.dedup_by(|repeat, kept| repeat.id == kept.id && kept.part.absorb(&repeat.part));
        Self { entries, is_cumulative, ..Self::default() }
    }
}

/// The offsets and layout of a stored entry, which are all that is needed to derive message ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryShape {
    pub first_offset: Offset,
    pub count: u32,
    pub layout: Layout,
}

impl EntryShape {
    pub fn of(header: &EntryHeader) -> Self {
        Self { first_offset: header.first_offset, count: header.count, layout: header.layout }
    }

    pub fn offsets(self) -> Range<Offset> {
        self.first_offset..self.first_offset + u64::from(self.count)
    }

    /// Whether a consumer of entries receives this entry as stored. Otherwise each message is
    /// delivered under its own offset. `splits` says whether the subscription splits batches.
    pub fn goes_whole(self, splits: bool) -> bool {
        self.layout.has_entry_ids() && (!splits || self.layout.is_sealed() || self.count == 1)
    }

    /// The messages of the delivery that holds `offset`.
    pub fn unit(self, offset: Offset, splits: bool) -> Range<Offset> {
        if self.goes_whole(splits) { self.offsets() } else { offset..offset + 1 }
    }
}

/// A stored Pulsar entry, unchanged.
#[derive(Debug)]
pub struct WholeEntry {
    pub first_offset: Offset,
    pub checksum: u32,
    pub redelivery_count: u32,
    /// A bit for each message that the consumer should process, or empty to mean all of them.
    pub mask: Vec<u64>,
    pub body: Bytes,
}

/// The ids by which a client tells whether there is more to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Positions {
    /// The last possible delivery and, if that delivery is a batch, the index of its last message.
    pub last: Option<(Offset, Option<u32>)>,
    /// The last delivery that the cursor has wholly passed.
    pub passed: Option<Offset>,
}

/// A request to open a named producer.
#[derive(Debug)]
pub struct OpenProducerRequest {
    pub partition: PartitionId,
    pub producer: Arc<NamedProducer>,
}

impl SeekTarget {
    /// The resolved offset. A request is acted on only after its place has been resolved to an
    /// offset.
    pub fn offset(&self) -> Offset {
        if let Self::Offset(offset) = self {
            *offset
        } else {
            unreachable!("{self:?} was not settled")
        }
    }
}
