//! The layout of an entry that a Kafka client wrote: a record batch of version 2, from its
//! attributes on.
//!
//! Kafka's checksum covers exactly that part. The prefix before the attributes is rebuilt for each
//! fetch.

mod codec;
mod convert;
#[cfg(any(test, feature = "fuzzing"))]
pub mod examples;
mod records;
mod rewrite;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes};
pub use codec::Codec;
pub(super) use convert::convert;
pub use convert::{encode, put_properties};
pub use records::Record;

use super::{WholeBatch, batch};
use crate::types::{ErrorCode, Offset, Refusal, crc32c};

/// The first offset, the length, the leader's epoch, the version and the checksum.
pub const PREFIX_BYTES: usize = 21;
const HEAD_BYTES: usize = 40;
const VERSION: u8 = 2;
const CODEC_BITS: u16 = 7;
const LOG_APPEND_TIME_BIT: u16 = 8;
const TRANSACTION_BIT: u16 = 0x10;
const CONTROL_BIT: u16 = 0x20;
const MIN_RECORD_BYTES: usize = 7;
/// The most records in a batch. Limited because each record takes memory once converted.
const MAX_RECORDS: u32 = 1 << 18;
/// Sequence numbers wrap around to zero at this value.
const SEQUENCES: u64 = 1 << 31;

/// A producer's epoch in the high 32 bits, and a sequence number in the low 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EpochSequence(pub u64);

impl EpochSequence {
    pub fn new(epoch: u16, number: u32) -> Self {
        Self(u64::from(epoch) << 32 | u64::from(number))
    }

    pub fn epoch(self) -> u64 {
        self.0 >> 32
    }

    pub fn number(self) -> u64 {
        self.0 % SEQUENCES
    }

    pub fn after(self, count: u32) -> Self {
        Self(self.epoch() << 32 | ((self.number() + u64::from(count)) % SEQUENCES))
    }

    /// Whether `self` is later than `other` in the same epoch. Numbers wrap, so half of all numbers
    /// count as later.
    pub fn follows(self, other: Self) -> bool {
        self.epoch() == other.epoch()
            && (1..SEQUENCES / 2).contains(&(self.0.wrapping_sub(other.0) % SEQUENCES))
    }
}

/// The header fields of a record batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Head {
    pub codec: Codec,
    /// How many offsets the batch covers. After compaction, `count` can be lower.
    pub span: u32,
    pub count: u32,
    pub first_time_ms: i64,
    pub latest_time_ms: i64,
    /// Whether `latest_time_ms` is the broker's append time, which then applies to every record.
    pub has_log_append_time: bool,
    /// Present if its producer is idempotent.
    pub producer: Option<(u64, EpochSequence)>,
    pub is_transactional: bool,
}

impl Head {
    /// Parses the header, and also returns the records, still compressed.
    pub fn parse(body: &[u8]) -> Option<(Self, &[u8])> {
        let (mut fields, records) = body.split_at_checked(HEAD_BYTES)?;
        let attributes = fields.get_u16();
        let codec = Codec::from_number(attributes & CODEC_BITS)?;
        let has_log_append_time = attributes & LOG_APPEND_TIME_BIT != 0;
        let span = fields.get_u32().checked_add(1)?;
        let (first_time_ms, latest_time_ms) = (fields.get_i64(), fields.get_i64());
        let producer = match (fields.get_i64().try_into(), fields.get_i16(), fields.get_i32()) {
            (Ok(id), epoch, number) => {
                Some((id, EpochSequence::new(epoch.try_into().ok()?, number.try_into().ok()?)))
            }
            _ => None,
        };
        Some((
            Self {
                codec,
                span,
                count: fields.get_u32(),
                first_time_ms,
                latest_time_ms,
                has_log_append_time,
                producer,
                is_transactional: attributes & TRANSACTION_BIT != 0,
            },
            records,
        ))
    }

    /// Builds a batch body with no producer id. `records` must already be compressed with
    /// `self.codec`.
    pub fn body(self, records: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEAD_BYTES + records.len());
        out.put_u16(
            self.codec as u16 | if self.has_log_append_time { LOG_APPEND_TIME_BIT } else { 0 },
        );
        out.put_u32(self.span - 1);
        out.put_i64(self.first_time_ms);
        out.put_i64(self.latest_time_ms);
        out.put_bytes(0xff, 8 + 2 + 4);
        out.put_u32(self.count);
        out.extend_from_slice(records);
        out
    }

    pub fn time_of(&self, record: &Record<'_>) -> i64 {
        if self.has_log_append_time {
            return self.latest_time_ms;
        }
        self.first_time_ms.wrapping_add(record.time_delta_ms)
    }
}

impl WholeBatch {
    pub fn new(first_offset: Offset, body: Vec<u8>) -> Self {
        Self { first_offset, checksum: crc32c(&body), body: body.into_boxed_slice().into() }
    }

    /// A batch that only moves a reader past `offset`. It is the marker that ends an aborted transaction in Kafka,
    /// which every client skips. An empty batch would make librdkafka fetch more and more.
    pub fn placeholder(offset: Offset) -> Self {
        // The key is a version and the marker's type, and the value is a version and the coordinator's epoch.
        const RECORD: [u8; 17] = [32, 0, 0, 0, 8, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, 0];
        let head =
            Head { span: 1, count: 1, first_time_ms: -1, latest_time_ms: -1, ..Head::default() };
        let mut body = head.body(&RECORD);
        body[..2].copy_from_slice(&(TRANSACTION_BIT | CONTROL_BIT).to_be_bytes());
        // A marker needs a producer's id and epoch.
        body[22..32].fill(0);
        Self::new(offset, body)
    }

    pub fn size_bytes(&self) -> usize {
        PREFIX_BYTES + self.body.len()
    }

    pub fn put_prefix(&self, out: &mut impl BufMut) {
        out.put_u64(self.first_offset);
        out.put_u32((self.size_bytes() - 12) as u32);
        out.put_i32(-1);
        out.put_u8(VERSION);
        out.put_u32(self.checksum);
    }
}

/// Whether a stored batch is compressed in a way that Java's consumer cannot read.
pub fn stops_java(body: &[u8]) -> bool {
    Head::parse(body).is_some_and(|(head, rest)| head.codec.check_readable_by_java(rest).is_err())
}

/// A stored batch whose records can be read.
pub struct OpenBatch<'a> {
    pub head: Head,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> OpenBatch<'a> {
    /// Decompresses a batch. `None` if the batch is malformed or would decompress to over
    /// `max_bytes`.
    pub fn new(body: &'a [u8], max_bytes: usize) -> Option<Self> {
        let (head, records) = Head::parse(body)?;
        Some(Self { head, bytes: head.codec.decompress(records, max_bytes).ok()? })
    }

    /// Yields the record and its bytes for each offset of the batch. The record is `None` if
    /// compaction removed it.
    pub fn places(&self) -> impl Iterator<Item = (Option<Record<'_>>, &[u8])> {
        let mut rest = &self.bytes[..];
        (0..self.head.span.min(MAX_RECORDS)).map(move |index| {
            let mut after = rest;
            match Record::take(&mut after).filter(|record| record.index == index) {
                Some(record) => {
                    (Some(record), rest.split_off(..rest.len() - after.len()).unwrap_or_default())
                }
                None => (None, &[][..]),
            }
        })
    }

    /// The body with only the records whose indexes `keeps` picks, at their offsets.
    pub fn thinned(&self, keeps: impl Fn(usize) -> bool) -> Vec<u8> {
        let kept = self
            .places()
            .enumerate()
            .filter(|(index, (record, _))| record.is_some() && keeps(*index));
        let kept: Vec<_> = kept.map(|(_, (_, bytes))| bytes).collect();
        let (codec, records) = self.head.codec.compress(kept.concat());
        Head { codec, count: kept.len() as u32, ..self.head }.body(&records)
    }
}

/// Builds an uncompressed batch from some records of the batch `like`, renumbered from zero.
pub fn repack(like: &[u8], mut records: &[u8]) -> Vec<u8> {
    let unknown = Head { first_time_ms: -1, ..Head::default() };
    let Head { first_time_ms, latest_time_ms, has_log_append_time, .. } =
        Head::parse(like).map_or(unknown, |(head, _)| head);
    let latest_time_ms = if has_log_append_time { latest_time_ms } else { -1 };
    let mut head = Head { first_time_ms, latest_time_ms, has_log_append_time, ..Head::default() };
    let mut out = Vec::new();
    while let Some(record) = Record::take(&mut records) {
        Record { index: head.count, ..record }.put(&mut out);
        head.count += 1;
        head.latest_time_ms = head.latest_time_ms.max(head.time_of(&record));
    }
    Head { span: head.count.max(1), ..head }.body(&out)
}

/// The limits that a producer's batch is checked against.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub max_message_bytes: usize,
    /// The limit on the decompressed size of the batch's records.
    pub max_bytes: usize,
    pub needs_keys: bool,
}

/// A producer's batch that has passed `check`.
#[derive(Debug)]
pub struct Checked {
    /// The header, with `latest_time_ms` recomputed from the records.
    pub head: Head,
    pub checksum: u32,
    pub body: Bytes,
}

impl Checked {
    /// The records, compressed as the head says.
    pub fn records(&self) -> &[u8] {
        &self.body[HEAD_BYTES..]
    }
}

/// The size limit of a batch, which leaves room for the largest message and its framing.
pub fn max_batch_bytes(max_message_bytes: usize) -> usize {
    max_message_bytes + 1024
}

/// Validates a producer's batch, once. Adds the number of bytes decompressed to `work_bytes`.
pub fn check(mut batch: Bytes, bounds: Bounds, work_bytes: &mut usize) -> Result<Checked, Refusal> {
    if batch.len() > max_batch_bytes(bounds.max_message_bytes) {
        return Err(batch::too_large(batch.len(), bounds.max_message_bytes));
    }
    if batch.len() < PREFIX_BYTES + HEAD_BYTES || batch[16] != VERSION {
        return Err(Refusal::malformed(
            "a batch must be of version 2, which Kafka has had since 0.11",
        ));
    }
    let (size_bytes, checksum) = ((&batch[8..]).get_u32() as usize, (&batch[17..]).get_u32());
    if size_bytes + 12 != batch.len() {
        return Err(Refusal::malformed(
            "a request must have exactly one whole batch for a partition",
        ));
    }
    batch.advance(PREFIX_BYTES);
    if !crate::types::verify_client_checksum(crc32c(&batch), checksum) {
        return Err(Refusal::new(ErrorCode::Damaged, "a batch does not match its checksum"));
    }
    let attributes = (&batch[..]).get_u16();
    let (mut head, records) = Head::parse(&batch)
        .filter(|(head, _)| {
            attributes & !(CODEC_BITS | TRANSACTION_BIT) == 0
                && (head.producer.is_some() || !head.is_transactional)
        })
        .ok_or_else(|| {
            Refusal::malformed("a batch has attributes, or a producer's numbers, that cannot be")
        })?;
    if head.count != head.span || head.count as usize > bounds.max_bytes / MIN_RECORD_BYTES {
        return Err(false_count(head.count));
    }
    if head.count > MAX_RECORDS {
        let message = format!(
            "a batch claims {} records; have the producer batch up to {MAX_RECORDS}",
            head.count
        );
        return Err(Refusal::new(ErrorCode::TooLarge, message));
    }
    let records = head.codec.decompress(records, bounds.max_bytes);
    *work_bytes += records.as_ref().map_or(bounds.max_bytes, |records| {
        if head.codec == Codec::None { 0 } else { records.len() }
    });
    head.latest_time_ms = check_records(&head, &records?, bounds)?;
    Ok(Checked { head, checksum, body: batch })
}

pub fn needs_key() -> Refusal {
    Refusal::malformed("a compacted topic keeps no record without a key; give each one")
}

fn false_count(count: u32) -> Refusal {
    Refusal::malformed(format!(
        "a batch does not hold the {count} records that it claims, numbered from 0"
    ))
}

/// Validates the records, and returns their latest timestamp.
fn check_records(head: &Head, mut records: &[u8], bounds: Bounds) -> Result<i64, Refusal> {
    let mut latest_ms = -1;
    if head.count as usize > records.len() / MIN_RECORD_BYTES {
        return Err(false_count(head.count));
    }
    for index in 0..head.count {
        let record = Record::take(&mut records).filter(|record| record.index == index);
        let (record, size_bytes) = record
            .and_then(|record| Some((record, convert::size_of(&record)?)))
            .ok_or_else(|| false_count(head.count))?;
        if size_bytes > bounds.max_message_bytes {
            return Err(batch::too_large(size_bytes, bounds.max_message_bytes));
        }
        if bounds.needs_keys && record.key.is_none() {
            return Err(needs_key());
        }
        latest_ms = latest_ms.max(head.time_of(&record));
    }
    if records.is_empty() { Ok(latest_ms) } else { Err(false_count(head.count)) }
}
