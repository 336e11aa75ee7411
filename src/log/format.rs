//! The on-disk format of a segment: groups, each written by one group commit, and the records
//! inside them. All integers are little-endian.

use bytes::{Buf, BufMut};

use crate::format::{Entry, EntryHeader, Layout, ProducerMark};
use crate::types::is_skippable;
use crate::types::transaction::TransactionId;
use crate::types::{PartitionId, ProducerId, RecordNumber, TrackId, crc32c, crc32c_append};

/// The format that is written. Every earlier one is read too.
pub const FORMAT_VERSION: u16 = 2;

/// No real counter reaches this value. A file that claims such a count is refused, so that sums
/// cannot overflow.
pub(super) const MAX_COUNT: u64 = 1 << 62;

/// Groups start on a block and are padded to one, so no block is written twice.
pub const BLOCK_BYTES: usize = 4096;
pub const GROUP_HEADER_BYTES: usize = 76;
const GROUP_MAGIC: &[u8; 4] = b"GMLG";

const RECORD_HEADER_BYTES: usize = 16;
const KIND_ENTRY: u8 = 1;
const KIND_STATE: u8 = 2;

const ENTRY_FIXED_BYTES: usize = 36;
const EXTENSION_PRODUCER: u8 = 1;
/// The size of the producer extension. A nonzero first sequence number adds 8 bytes.
const PRODUCER_BYTES: usize = 24;
const EXTENSION_DELIVER_AT: u8 = 2;
const EXTENSION_PUBLISH_MARK: u8 = 3;
const EXTENSION_TRACK: u8 = 4;
const EXTENSION_LOG_APPEND_TIME: u8 = 5;
const EXTENSION_CLOCK_OFFSET: u8 = 6;
const EXTENSION_TRANSACTION: u8 = 7;

#[derive(Debug)]
pub enum Record {
    Entry(Entry),
    /// A change to the broker's state. It may wait briefly to share a group commit with other
    /// records.
    State(Vec<u8>),
}

impl Record {
    /// The most that an entry takes beyond its body.
    pub const MAX_OVERHEAD_BYTES: usize =
        RECORD_HEADER_BYTES + ENTRY_FIXED_BYTES + (3 + PRODUCER_BYTES + 8) + 6 * (3 + 8);

    #[inline]
    fn meta_bytes(header: &EntryHeader) -> usize {
        let extensions = header.producer.map_or(0, |mark| 3 + producer_bytes(mark))
            + number_extensions(header).count() * (3 + 8);
        ENTRY_FIXED_BYTES + extensions
    }

    /// The encoded length of an entry's record.
    pub fn entry_len(header: &EntryHeader, body: &[u8]) -> usize {
        RECORD_HEADER_BYTES + Self::meta_bytes(header) + body.len()
    }

    fn parts(&self) -> (usize, &[u8]) {
        match self {
            Self::Entry(entry) => (Self::meta_bytes(&entry.header), &entry.body),
            Self::State(body) => (0, body),
        }
    }

    pub fn encoded_len(&self) -> usize {
        let (meta_bytes, body) = self.parts();
        RECORD_HEADER_BYTES + meta_bytes + body.len()
    }

    /// Fills `out`, which has the record's length, and returns the record's checksum.
    fn encode(&self, out: &mut [u8]) -> u32 {
        let body = self.parts().1;
        let (head, body_out) = out.split_at_mut(out.len() - body.len());
        body_out.copy_from_slice(body);
        self.encode_head(head)
    }

    /// Like `encode`, but appends the record to `out`.
    pub(super) fn append_to(&self, out: &mut Vec<u8>) -> u32 {
        let (start, body) = (out.len(), self.parts().1);
        out.resize(start + self.encoded_len() - body.len(), 0);
        let checksum = self.encode_head(&mut out[start..]);
        out.extend_from_slice(body);
        checksum
    }

    /// Fills `head` with all that precedes the body, and returns the record's checksum. An entry's
    /// body is not checksummed again: the record's checksum covers the body's.
    fn encode_head(&self, head: &mut [u8]) -> u32 {
        let (meta_bytes, body) = (head.len() - RECORD_HEADER_BYTES, self.parts().1);
        let (kind, body_checksum) = match self {
            Self::Entry(entry) => (KIND_ENTRY, entry.header.checksum),
            Self::State(body) => (KIND_STATE, crc32c(body)),
        };
        let mut fields = &mut head[4..];
        fields.put_u8(kind);
        fields.put_u8(0);
        fields.put_u16_le(meta_bytes as u16);
        fields.put_u32_le(body.len() as u32);
        fields.put_u32_le(body_checksum);
        if let Self::Entry(entry) = self {
            put_entry_header(fields, &entry.header);
        }
        let checksum = crc32c(&head[4..]);
        head[..4].copy_from_slice(&checksum.to_le_bytes());
        checksum
    }
}

fn producer_bytes(mark: ProducerMark) -> usize {
    PRODUCER_BYTES + if mark.first_sequence == 0 { 0 } else { 8 }
}

fn number_extensions(header: &EntryHeader) -> impl Iterator<Item = (u8, u64)> {
    let mark_ms = Some(header.publish_mark_ms).filter(|mark| *mark != header.append_time_ms);
    let track = Some(header.track.0).filter(|track| *track != header.partition.0);
    let clock_offset = Some(header.clock_offset_ms.cast_unsigned()).filter(|offset| *offset != 0);
    [
        (EXTENSION_DELIVER_AT, header.deliver_at_ms),
        (EXTENSION_PUBLISH_MARK, mark_ms),
        (EXTENSION_TRACK, track),
        (EXTENSION_LOG_APPEND_TIME, header.has_log_append_time.then_some(1)),
        (EXTENSION_CLOCK_OFFSET, clock_offset),
        (EXTENSION_TRANSACTION, header.transaction.map(TransactionId::number)),
    ]
    .into_iter()
    .filter_map(|(kind, number)| Some((kind, number?)))
}

fn put_entry_header(mut out: &mut [u8], header: &EntryHeader) {
    out.put_u64_le(header.partition.0);
    out.put_u64_le(header.first_offset);
    out.put_u64_le(header.append_time_ms);
    out.put_u32_le(header.count); // The span of offsets.
    out.put_u32_le(header.count);
    out.put_slice(&header.layout.to_bytes());
    if let Some(producer) = header.producer {
        out.put_u8(EXTENSION_PRODUCER);
        out.put_u16_le(producer_bytes(producer) as u16);
        out.put_u128_le(producer.id.0);
        out.put_u64_le(producer.last_sequence);
        if producer.first_sequence != 0 {
            out.put_u64_le(producer.first_sequence);
        }
    }
    for (kind, number) in number_extensions(header) {
        out.put_u8(kind);
        out.put_u16_le(8);
        out.put_u64_le(number);
    }
}

fn take_entry_header(meta: &[u8], checksum: u32) -> Option<EntryHeader> {
    let (mut fixed, mut extensions) = meta.split_at_checked(ENTRY_FIXED_BYTES)?;
    let partition = PartitionId(fixed.get_u64_le());
    let mut header = EntryHeader {
        partition,
        track: partition.into(),
        first_offset: fixed.get_u64_le(),
        append_time_ms: fixed.get_u64_le(),
        count: fixed.get_u32_le(),
        publish_mark_ms: 0,
        layout: Layout::default(),
        producer: None,
        deliver_at_ms: None,
        has_log_append_time: false,
        transaction: None,
        clock_offset_ms: 0,
        checksum,
    };
    if fixed.get_u32_le() != header.count || header.count == 0 {
        return None;
    }
    header.layout = Layout::from_bytes(fixed)?;
    header.publish_mark_ms = header.append_time_ms;
    header.first_offset.checked_add(header.count.into())?;
    while let Ok(kind) = extensions.try_get_u8() {
        let size = extensions.try_get_u16_le().ok()?;
        let mut value = extensions.split_off(..usize::from(size))?;
        match kind {
            EXTENSION_PRODUCER => {
                let id = ProducerId(value.try_get_u128_le().ok()?);
                let last_sequence = value.try_get_u64_le().ok()?;
                let first_sequence = value.try_get_u64_le().unwrap_or(0);
                header.producer = Some(ProducerMark { id, first_sequence, last_sequence });
            }
            EXTENSION_DELIVER_AT => header.deliver_at_ms = Some(value.try_get_u64_le().ok()?),
            EXTENSION_PUBLISH_MARK => header.publish_mark_ms = value.try_get_u64_le().ok()?,
            EXTENSION_LOG_APPEND_TIME => header.has_log_append_time = true,
            EXTENSION_CLOCK_OFFSET => header.clock_offset_ms = value.try_get_i64_le().ok()?,
            EXTENSION_TRACK => header.track = TrackId(value.try_get_u64_le().ok()?),
            EXTENSION_TRANSACTION => {
                header.transaction = Some(TransactionId::from_number(value.try_get_u64_le().ok()?)?)
            }
            _ if is_skippable(kind) => {}
            _ => return None,
        }
    }
    Some(header)
}

/// A record read back from disk, with its checksums verified.
#[derive(Clone, Copy, Debug)]
pub enum RecordView<'a> {
    Entry {
        header: EntryHeader,
        body: &'a [u8],
    },
    State(&'a [u8]),
    /// An intact record that a newer release has written. If it is not skippable, the log must not
    /// be used, and above all must not be cut there as if the record were torn.
    Unknown {
        is_skippable: bool,
    },
}

impl<'a> RecordView<'a> {
    pub(super) fn needs_newer_release(&self) -> bool {
        matches!(self, Self::Unknown { is_skippable: false })
    }

    /// Takes the record at the front of `bytes`, with its checksum. `None` means that it is bad.
    pub(super) fn take(bytes: &mut &'a [u8]) -> Option<(Self, u32)> {
        Self::take_any(bytes)
            .filter(|taken| taken.is_whole)
            .map(|taken| (taken.record, taken.checksum))
    }

    /// Like `take`, but also returns a record whose body is damaged. The record's header has its
    /// own checksum, so the record's kind and length are still known.
    pub(super) fn take_any(bytes: &mut &'a [u8]) -> Option<Taken<'a>> {
        Self::take_with(bytes, |bytes, checksum| crc32c(bytes) == checksum)
    }

    /// Like `take`, for bytes in memory whose checksums have already been verified.
    pub(super) fn take_verified(bytes: &mut &'a [u8]) -> Option<Self> {
        Self::take_with(bytes, |_, _| true).map(|taken| taken.record)
    }

    fn take_with(bytes: &mut &'a [u8], matches: impl Fn(&[u8], u32) -> bool) -> Option<Taken<'a>> {
        let mut fields = bytes.get(..RECORD_HEADER_BYTES)?;
        let checksum = fields.get_u32_le();
        let (kind, _reserved) = (fields.get_u8(), fields.get_u8());
        let head = bytes.split_off(..RECORD_HEADER_BYTES + usize::from(fields.get_u16_le()))?;
        if !matches(&head[4..], checksum) {
            return None;
        }
        let body = bytes.split_off(..fields.get_u32_le() as usize)?;
        let body_checksum = fields.get_u32_le();
        let record = match kind {
            KIND_ENTRY
                if let Some(header) =
                    take_entry_header(&head[RECORD_HEADER_BYTES..], body_checksum) =>
            {
                Self::Entry { header, body }
            }
            KIND_STATE => Self::State(body),
            _ => Self::Unknown { is_skippable: is_skippable(kind) },
        };
        Some(Taken { record, checksum, is_whole: matches(body, body_checksum) })
    }
}

/// A decoded record. `is_whole` is false if its body fails the checksum.
pub(super) struct Taken<'a> {
    pub record: RecordView<'a>,
    pub checksum: u32,
    pub is_whole: bool,
}

/// The header of a group: the records that one group commit writes together. The manual calls a
/// group a "write batch".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupHeader {
    /// The segment's random number. It distinguishes a real group from the old contents of a
    /// recycled file, and from a message that imitates a group.
    pub salt: u64,
    /// Rises at every open of the shard.
    pub epoch: u64,
    pub position: u64,
    /// The group's number, from zero over the shard's life.
    pub sequence: u64,
    /// Every group below this number was durable when this one was written.
    pub durable: u64,
    pub first_record: RecordNumber,
    /// The group's size, including this header and excluding padding.
    pub size_bytes: u32,
    /// How many of those bytes follow the records. Only a replica's groups have such a trailer.
    pub trailer_bytes: u16,
    pub records: u32,
    pub previous_checksum: u32,
    /// CRC32C of the records' checksums, in order, and then of the trailer. A record's checksum
    /// covers only that record, so a torn group could otherwise pass with a stale record in place
    /// of a new one.
    pub records_checksum: u32,
    pub checksum: u32,
}

impl GroupHeader {
    /// The salt of the file that starts with `bytes`.
    pub(super) fn salt_of(bytes: &[u8]) -> Option<u64> {
        let salt = bytes.get(8..)?.try_get_u64_le().ok()?;
        Self::decode(bytes, salt, 0).map(|_| salt)
    }

    /// The header of an empty group that follows `previous`, or of the first group if `previous` is
    /// `None`.
    pub(super) fn after(previous: Option<&Self>) -> Self {
        let empty = Self { size_bytes: GROUP_HEADER_BYTES as u32, ..Self::default() };
        previous.map_or(empty, |previous| Self {
            sequence: previous.sequence + 1,
            first_record: previous.next_record(),
            previous_checksum: previous.checksum,
            ..empty
        })
    }

    /// Reads the header at the front of `bytes`, if it belongs at this place in this segment.
    pub fn decode(bytes: &[u8], salt: u64, position: u64) -> Option<Self> {
        let bytes = bytes.get(..GROUP_HEADER_BYTES)?;
        let mut fields = bytes.strip_prefix(GROUP_MAGIC)?;
        let (version, trailer_bytes) = (fields.get_u16_le(), fields.get_u16_le());
        let header = Self {
            trailer_bytes,
            salt: fields.get_u64_le(),
            epoch: fields.get_u64_le(),
            position: fields.get_u64_le(),
            sequence: fields.get_u64_le(),
            durable: fields.get_u64_le(),
            first_record: fields.get_u64_le(),
            size_bytes: fields.get_u32_le(),
            records: fields.get_u32_le(),
            previous_checksum: fields.get_u32_le(),
            records_checksum: fields.get_u32_le(),
            checksum: fields.get_u32_le(),
        };
        let fits = (1..=FORMAT_VERSION).contains(&version)
            && (header.salt, header.position) == (salt, position)
            && header.size_bytes as usize >= GROUP_HEADER_BYTES + usize::from(trailer_bytes)
            // Sums of these must not overflow, whatever a file holds.
            && position + u64::from(header.size_bytes) <= u32::MAX.into()
            && [header.epoch, header.sequence, header.first_record, header.durable].iter().all(|count| *count < MAX_COUNT);
        (fits && crc32c(&bytes[..GROUP_HEADER_BYTES - 4]) == header.checksum).then_some(header)
    }

    /// Writes a whole group into `out`, which has its padded size, and sets both checksums.
    pub fn encode_group<'a>(&mut self, records: impl Iterator<Item = &'a Record>, out: &mut [u8]) {
        let (head, mut rest) = out.split_at_mut(GROUP_HEADER_BYTES);
        self.records_checksum = 0;
        for record in records {
            let (slot, after) = rest.split_at_mut(record.encoded_len());
            self.records_checksum =
                crc32c_append(self.records_checksum, &record.encode(slot).to_le_bytes());
            rest = after;
        }
        rest.fill(0);
        self.encode(head);
    }

    /// Sets the header's own checksum, and writes the header into `head`, which has its size.
    pub(super) fn encode(&mut self, head: &mut [u8]) {
        let mut fields = &mut head[..];
        fields.put_slice(GROUP_MAGIC);
        fields.put_u16_le(FORMAT_VERSION);
        fields.put_u16_le(self.trailer_bytes);
        for field in
            [self.salt, self.epoch, self.position, self.sequence, self.durable, self.first_record]
        {
            fields.put_u64_le(field);
        }
        for field in [self.size_bytes, self.records, self.previous_checksum, self.records_checksum]
        {
            fields.put_u32_le(field);
        }
        self.checksum = crc32c(&head[..GROUP_HEADER_BYTES - 4]);
        head[GROUP_HEADER_BYTES - 4..].copy_from_slice(&self.checksum.to_le_bytes());
    }

    /// The group's records with their places in the segment, or `None` if any of them is bad.
    pub(super) fn decode_records<'a>(&self, group: &'a [u8]) -> Option<Vec<Placed<'a>>> {
        let (mut rest, trailer) = self.split(group)?;
        let end = self.position as u32 + (GROUP_HEADER_BYTES + rest.len()) as u32;
        let (mut records, mut checksum) = (Vec::new(), 0);
        while !rest.is_empty() {
            let before = rest.len() as u32;
            let (record, record_checksum) = RecordView::take(&mut rest)?;
            checksum = crc32c_append(checksum, &record_checksum.to_le_bytes());
            let position = end - before;
            records.push(Placed { record, position, size_bytes: before - rest.len() as u32 });
        }
        (crc32c_append(checksum, trailer) == self.records_checksum
            && records.len() == self.records as usize)
            .then_some(records)
    }

    /// The bytes of the group's records, and its trailer. `None` if `group` is cut short.
    pub(super) fn split<'a>(&self, group: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let contents = group.get(GROUP_HEADER_BYTES..self.size_bytes as usize)?;
        Some(contents.split_at(contents.len() - usize::from(self.trailer_bytes)))
    }

    pub fn padded_bytes(&self) -> usize {
        (self.size_bytes as usize).next_multiple_of(BLOCK_BYTES)
    }

    /// Where the next group starts.
    pub fn end(&self) -> u64 {
        self.position + self.padded_bytes() as u64
    }

    pub fn next_record(&self) -> RecordNumber {
        self.first_record + u64::from(self.records)
    }

    pub(super) fn follows(&self, previous: &Self) -> bool {
        self.previous_checksum == previous.checksum
            && self.sequence == previous.sequence + 1
            && self.first_record == previous.next_record()
            && self.epoch >= previous.epoch
    }
}

/// A decoded record with its position and size in the segment.
pub(super) struct Placed<'a> {
    pub record: RecordView<'a>,
    pub position: u32,
    pub size_bytes: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An intact record, as a newer release might write it.
    fn read(kind: u8, metadata: &[u8]) -> RecordView<'static> {
        let mut head = vec![kind, 0, metadata.len() as u8, 0, 0, 0, 0, 0];
        head.extend(crc32c(&[]).to_le_bytes().iter().chain(metadata));
        let record = [&crc32c(&head).to_le_bytes()[..], &head].concat();
        RecordView::take(&mut &*record.leak()).expect("it is not torn").0
    }

    fn entry_with(format: u8, extension: u8) -> RecordView<'static> {
        let counts_and_layout = [1, 0, 0, 0, 1, 0, 0, 0, format, 0, 0, 0];
        read(KIND_ENTRY, &[&[0; 24][..], &counts_and_layout, &[extension, 1, 0, 9]].concat())
    }

    #[test]
    fn what_a_newer_release_adds_is_skipped_or_refused_by_its_tag() {
        assert!(matches!(read(128, &[]), RecordView::Unknown { is_skippable: true }));
        assert!(matches!(entry_with(1, 128), RecordView::Entry { .. }));
        for record in [read(127, &[]), entry_with(1, 127), entry_with(99, 128)] {
            assert!(record.needs_newer_release(), "{record:?}");
        }
    }
}
