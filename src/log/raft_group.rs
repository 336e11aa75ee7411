//! The groups of a replica's log. Each group is one Raft entry: its records, which are the same on
//! every replica, and a trailer with the entry's index. The log does not read what Raft notes there.

use bytes::{Buf, BufMut, Bytes};

use super::format::{BLOCK_BYTES, GROUP_HEADER_BYTES, GroupHeader, Record, RecordView};
use super::index::Row;
use crate::types::{TrackId, crc32c_append};

/// The trailer of a group without an entry has only the commit index.
const COMMIT_BYTES: usize = 8;
const INDEX_BYTES: usize = 8;

/// Records as they are stored and sent, with their checksums verified.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EncodedRecords {
    bytes: Bytes,
    count: u32,
    /// CRC32C of the records' checksums.
    checksum: u32,
}

impl EncodedRecords {
    pub fn of<'a>(records: impl Iterator<Item = &'a Record> + Clone) -> Self {
        let mut bytes = Vec::with_capacity(records.clone().map(Record::encoded_len).sum());
        let (mut count, mut checksum) = (0, 0);
        for record in records {
            checksum = crc32c_append(checksum, &record.append_to(&mut bytes).to_le_bytes());
            count += 1;
        }
        Self { bytes: bytes.into(), count, checksum }
    }

    /// Returns `None` if a record is bad, or needs a newer release.
    pub fn verify(bytes: Bytes) -> Option<Self> {
        let (mut rest, mut count, mut checksum) = (&bytes[..], 0, 0);
        while !rest.is_empty() {
            let taken = RecordView::take(&mut rest);
            let (_, record_checksum) = taken.filter(|(record, _)| !record.needs_newer_release())?;
            checksum = crc32c_append(checksum, &record_checksum.to_le_bytes());
            count += 1;
        }
        Some(Self { bytes, count, checksum })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn count(&self) -> u64 {
        self.count.into()
    }

    pub fn iter(&self) -> impl Iterator<Item = RecordView<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || RecordView::take_verified(&mut rest))
    }

    pub fn has_entries(&self) -> bool {
        self.iter().any(|record| matches!(record, RecordView::Entry { .. }))
    }

    /// The index rows of the entries, for a group that starts at `group_position`.
    pub(super) fn rows(&self, group_position: u64) -> Vec<(TrackId, Row)> {
        let (mut rest, mut rows) = (&self.bytes[..], Vec::with_capacity(self.count as usize));
        let end = group_position as u32 + (GROUP_HEADER_BYTES + rest.len()) as u32;
        let mut position = end - rest.len() as u32;
        while let Some(record) = RecordView::take_verified(&mut rest) {
            let next = end - rest.len() as u32;
            if let RecordView::Entry { header, .. } = record {
                rows.push((header.track, Row::new(&header, position, next - position)));
            }
            position = next;
        }
        rows
    }
}

/// One entry of the Raft log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RaftGroup {
    pub index: u64,
    /// What else Raft stores with the entry, such as its term.
    pub note: Bytes,
    pub records: EncodedRecords,
}

impl RaftGroup {
    /// The room that is left for the trailer when records are gathered into a group.
    pub(super) const USUAL_TRAILER_BYTES: usize = 256;

    pub(super) fn padded_bytes(&self) -> usize {
        let trailer_bytes = COMMIT_BYTES + INDEX_BYTES + self.note.len();
        (GROUP_HEADER_BYTES + self.records.bytes.len() + trailer_bytes)
            .next_multiple_of(BLOCK_BYTES)
    }
}

/// Whether the group holds a Raft entry, which may have no records.
pub(super) fn has_entry(header: &GroupHeader) -> bool {
    usize::from(header.trailer_bytes) > COMMIT_BYTES
}

/// Completes `header` for a group, and writes the group into `out`, which has its padded size.
/// Without `group`, the result only confirms the groups before it.
pub(super) fn encode(
    header: &mut GroupHeader,
    group: Option<&RaftGroup>,
    committed_below: u64,
    out: &mut [u8],
) {
    let none = EncodedRecords::default();
    let records = group.map_or(&none, |group| &group.records);
    let trailer_bytes = COMMIT_BYTES + group.map_or(0, |group| INDEX_BYTES + group.note.len());
    let (head, rest) = out.split_at_mut(GROUP_HEADER_BYTES);
    let (body, rest) = rest.split_at_mut(records.bytes.len());
    let (trailer, padding) = rest.split_at_mut(trailer_bytes);
    body.copy_from_slice(&records.bytes);
    let mut fields = &mut trailer[..];
    fields.put_u64_le(committed_below);
    if let Some(group) = group {
        fields.put_u64_le(group.index);
        fields.put_slice(&group.note);
    }
    padding.fill(0);
    header.size_bytes = (GROUP_HEADER_BYTES + body.len() + trailer_bytes) as u32;
    header.trailer_bytes = trailer_bytes.try_into().expect("a note is a few numbers");
    header.records = records.count;
    header.records_checksum = crc32c_append(records.checksum, trailer);
    header.encode(head);
}

/// What a group's trailer says.
#[derive(Default)]
pub(super) struct Trailer {
    /// The entries below this index were known to be committed when the group was written.
    pub committed_below: u64,
    pub group: Option<RaftGroup>,
}

impl Trailer {
    /// Reads the trailer of a group that has been verified. `bytes` starts with the group's header.
    pub fn of(header: &GroupHeader, bytes: &Bytes) -> Self {
        let Some((records, mut trailer)) = header.split(bytes) else { return Self::default() };
        let committed_below = trailer.try_get_u64_le().unwrap_or(0);
        let group = trailer.try_get_u64_le().ok().map(|index| {
            let (mut rest, mut checksum) = (records, 0);
            while let Some(record_checksum) = rest.first_chunk::<4>()
                && RecordView::take_verified(&mut rest).is_some()
            {
                checksum = crc32c_append(checksum, record_checksum);
            }
            let records =
                EncodedRecords { bytes: bytes.slice_ref(records), count: header.records, checksum };
            RaftGroup { index, note: Bytes::copy_from_slice(trailer), records }
        });
        Self { committed_below, group }
    }
}
