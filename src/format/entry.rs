//! An entry: one producer batch, as a small header and the producer's bytes unchanged.

use std::ops::Range;

use bytes::Bytes;

use super::Layout;
use crate::types::transaction::TransactionId;
use crate::types::{Offset, PartitionId, ProducerId, TrackId};

/// Who sent an entry, and the sequence numbers that are stored with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerMark {
    pub id: ProducerId,
    /// Every sequence number from this one to `last_sequence` is stored, in this entry or an
    /// earlier entry. Zero for Kafka producers.
    pub first_sequence: u64,
    /// The sequence number of the entry's last message.
    pub last_sequence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryHeader {
    pub partition: PartitionId,
    pub track: TrackId,
    pub first_offset: Offset,
    pub count: u32,
    /// The broker's clock at append.
    pub append_time_ms: u64,
    /// The correction for steps of the broker's clock before the append. See
    /// [`EntryHeader::timeline_ms`].
    pub clock_offset_ms: i64,
    /// The highest publish time in the partition up to this entry. Producers' clocks are unordered,
    /// but this value never decreases, and first reaches a given time at the first entry published
    /// at or after that time.
    pub publish_mark_ms: u64,
    pub layout: Layout,
    pub producer: Option<ProducerMark>,
    /// The entry's delivery time, if that was still in the future at append.
    pub deliver_at_ms: Option<u64>,
    /// Kafka's clients are shown the append time, in place of the times in the body.
    pub has_log_append_time: bool,
    /// The transaction in which the entry was sent, whatever has become of it.
    pub transaction: Option<TransactionId>,
    /// CRC32C of the body.
    pub checksum: u32,
}

impl EntryHeader {
    /// The append time on the partition's timeline, which never runs backwards and is used to
    /// measure ages.
    pub fn timeline_ms(&self) -> u64 {
        self.append_time_ms.saturating_add_signed(self.clock_offset_ms)
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.first_offset..self.first_offset + u64::from(self.count)
    }
}

/// The allocation that a slice keeps alive. Memory budgets count footprints, since a small slice of
/// a large buffer costs the whole buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The buffer's address, which is unique for as long as any slice of the buffer lives.
    pub buffer: usize,
    pub size_bytes: usize,
}

impl Footprint {
    /// The footprint of every slice of `whole`, which must span its allocation.
    pub fn of(whole: &Bytes) -> Self {
        Self { buffer: whole.as_ptr() as usize, size_bytes: whole.len() }
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub header: EntryHeader,
    /// Messages in the header's layout, checked before the entry was appended.
    pub body: Bytes,
    pub footprint: Footprint,
}
