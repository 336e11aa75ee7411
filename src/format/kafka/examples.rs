//! Builds and reads Kafka batches with `kafka-protocol`, for tests and for the fuzzers' seeds.

use bytes::BytesMut;
use kafka_protocol::records::{self, RecordBatchEncoder, RecordEncodeOptions, TimestampType};

use super::*;
use crate::format::{Entry, EntryHeader, Footprint, Layout};
use crate::types::PartitionId;

pub const BOUNDS: Bounds =
    Bounds { max_message_bytes: 1 << 16, max_bytes: 1 << 18, needs_keys: false };

pub fn record(key: Option<&[u8]>, value: Option<&[u8]>) -> records::Record {
    records::Record {
        transactional: false,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id: -1,
        producer_epoch: -1,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: -1,
        timestamp: 1000,
        key: key.map(Bytes::copy_from_slice),
        value: value.map(Bytes::copy_from_slice),
        headers: Default::default(),
    }
}

/// Adds the batch prefix, with the length and checksum, to a body.
pub fn framed(body: Vec<u8>) -> Bytes {
    let (served, mut out) = (WholeBatch::new(0, body), Vec::new());
    served.put_prefix(&mut out);
    [&out[..], &served.body].concat().into()
}

/// Builds a batch as a producer sends it.
pub fn batch(mut all: Vec<records::Record>, codec: Codec) -> Bytes {
    (0..)
        .zip(&mut all)
        .for_each(|(index, one)| (one.offset, one.sequence) = (index, one.sequence + index as i32));
    let mut out = BytesMut::new();
    RecordBatchEncoder::encode(
        &mut out,
        &all,
        &RecordEncodeOptions { version: 2, compression: records::Compression::None },
    )
    .unwrap();
    let (head, plain) = out[PREFIX_BYTES..].split_at(HEAD_BYTES);
    let mut body = [head, &codec.compress(plain.to_vec()).1].concat();
    body[1] |= codec as u8;
    framed(body)
}

/// Decodes a batch as a consumer would.
#[cfg(test)]
pub fn read(served: &WholeBatch) -> Vec<records::Record> {
    let opened = OpenBatch::new(&served.body, usize::MAX >> 1).unwrap();
    let plain = &mut framed(Head { codec: Codec::None, ..opened.head }.body(&opened.bytes));
    let all = records::RecordBatchDecoder::decode(plain).unwrap().records.into_iter();
    all.map(|one| records::Record { offset: one.offset + served.first_offset as i64, ..one })
        .collect()
}

pub fn entry(checked: &Checked) -> Entry {
    let header = EntryHeader {
        partition: PartitionId(1),
        track: PartitionId(1).into(),
        first_offset: 10,
        count: checked.head.count,
        append_time_ms: 1,
        publish_mark_ms: 1,
        has_log_append_time: false,
        clock_offset_ms: 0,
        transaction: None,
        layout: Layout::Kafka,
        producer: None,
        deliver_at_ms: None,
        checksum: checked.checksum,
    };
    Entry { header, body: checked.body.clone(), footprint: Footprint::default() }
}
