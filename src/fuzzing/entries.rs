//! What a producer puts in an entry: a native batch, a Pulsar body, or compressed bytes.
//! The first byte of an input says which. Whatever is accepted must survive the way to the other
//! layout and back.

use std::io::Write;

use bytes::Bytes;
use prost::Message;

use crate::format::batch::{self, MessageView, UNREADABLE};
use crate::format::compression::Compression;
use crate::format::converted::Converted;
use crate::format::pulsar::examples::{compress, compressed, framed, messages, metadata};
use crate::format::pulsar::{Body, put_message};
use crate::format::{Entry, EntryHeader, Footprint, Layout};
use crate::protocol::pulsar::wire::{EntryMetadata, MessageMetadata, Pair};
use crate::types::{Offset, PartitionId};

const NATIVE: u8 = 0;
const PULSAR: u8 = 1;
const COMPRESSED: u8 = 2;

const LIMIT_BYTES: usize = 64 << 10;
const FIRST_OFFSET: Offset = 10;
/// A few bytes can claim 262,144 messages. So many of them are looked at closely.
const MAX_ROUND_TRIPS: usize = 32;

pub fn entries(data: &[u8]) {
    match data {
        [NATIVE, count, batch @ ..] => native(batch, u32::from(*count)),
        [PULSAR, body @ ..] => pulsar(body),
        [COMPRESSED, codec, low, high, input @ ..] => {
            if let Some(codec) = Compression::from_number(u64::from(*codec)) {
                compression(codec, input, u16::from_le_bytes([*low, *high]).into());
            }
        }
        _ => {}
    }
}

fn views(mut batch: &[u8]) -> impl Iterator<Item = MessageView<'_>> {
    std::iter::from_fn(move || MessageView::take(&mut batch))
}

fn native(batch: &[u8], count: u32) {
    if batch::check(batch, count, LIMIT_BYTES).is_err() {
        return;
    }
    assert_eq!(views(batch).count(), count as usize);
    assert_eq!(batch::prefix_len(batch, count.into()), batch.len());
    for (index, message) in views(batch).enumerate().take(MAX_ROUND_TRIPS) {
        let tail = &batch[batch::prefix_len(batch, index as u64)..];
        assert_eq!(batch::check(tail, count - index as u32, LIMIT_BYTES), Ok(()));
        let mut encoded = Vec::new();
        message.encode(&mut encoded);
        assert_eq!(encoded.len(), message.encoded_len());
        assert_eq!(views(&encoded).collect::<Vec<_>>(), [message]);
        through_pulsar(&message, &[]);
    }
}

fn through_pulsar(message: &MessageView<'_>, carried: &[u8]) {
    let mut encoded = Vec::new();
    put_message(&mut encoded, message, 3, 9, carried);
    let body = Body::parse(&encoded).expect("we can read what we write");
    assert_eq!((body.sequence, body.publish_time_ms), (3, 9));
    let converted = convert(&encoded, body.check(usize::MAX).unwrap(), 1);
    // To Pulsar, an event time of zero is none.
    let event_time_ms = message.event_time_ms.filter(|time| *time > 0);
    let expected = MessageView { event_time_ms, ..*message };
    assert_eq!(views(&converted.entry.body).collect::<Vec<_>>(), [expected]);
    assert!(carried.is_empty() || converted.carried == carried);
}

fn convert(body: &[u8], layout: Layout, count: u32) -> Converted {
    let header = EntryHeader {
        track: Default::default(),
        partition: PartitionId(1),
        first_offset: FIRST_OFFSET,
        count,
        append_time_ms: 0,
        publish_mark_ms: 0,
        has_log_append_time: false,
        transaction: None,
        clock_offset_ms: 0,
        layout,
        producer: None,
        deliver_at_ms: None,
        checksum: 0,
    };
    let body = Bytes::copy_from_slice(body);
    let converted =
        Converted::of(&Entry { header, body, footprint: Footprint::default() }, LIMIT_BYTES)
            .unwrap();
    assert_eq!(converted.locate(header.offsets()), 0..converted.entry.body.len());
    converted
}

fn pulsar(bytes: &[u8]) {
    let Some(body) = Body::parse(bytes) else {
        // It would not have been stored, but an older release may have been less strict.
        return assert!(!convert(bytes, Layout::Pulsar(Default::default()), 2).is_faithful);
    };
    compare_with_prost(&body, &bytes[4..bytes.len() - body.payload.len()]);
    let Ok(layout) = body.check(LIMIT_BYTES) else { return };
    let converted = convert(bytes, layout, body.count());
    let is_plain = body.compression == Compression::None && !body.is_encrypted;
    assert!(converted.is_faithful || !is_plain, "the check looked at all of it");
    for offset in converted.entry.header.offsets().take(MAX_ROUND_TRIPS) {
        let one = &converted.entry.body[converted.locate(offset..offset + 1)];
        assert_eq!(batch::check(one, 1, usize::MAX), Ok(()));
        assert!(converted.key_hash(offset) < 1 << 31);
        let message = views(one).next().unwrap();
        assert!(converted.is_faithful || message.properties().any(|(name, _)| name == UNREADABLE));
        through_pulsar(&message, &converted.carried);
    }
}

/// Only prost refuses text that is not UTF-8. Where both read the metadata, they must agree.
fn compare_with_prost(body: &Body<'_>, metadata: &[u8]) {
    let Ok(theirs) = EntryMetadata::decode(metadata) else { return };
    assert_eq!(theirs.producer().as_bytes(), body.producer);
    assert_eq!((theirs.sequence(), theirs.publish_time()), (body.sequence, body.publish_time_ms));
    assert_eq!(theirs.batch_size.map(|size| size as u32), body.batch_size);
    assert_eq!(theirs.compression(), body.compression as i32);
    assert_eq!(theirs.uncompressed_size() as usize, body.uncompressed_bytes);
    assert_eq!(theirs.schema_version.as_deref(), body.schema_version);
    let mut properties = Vec::new();
    body.labels.each_property(|name, value| properties.push(pair(name, value)));
    assert_eq!(theirs.properties, properties);
}

fn compression(codec: Compression, input: &[u8], size_bytes: usize) {
    if let Some(output) = codec.decompress(input, size_bytes) {
        assert_eq!(output.len(), size_bytes);
        assert!(size_bytes <= codec.most_from(input.len()), "a true claim would be refused");
    }
    assert_eq!(codec.decompress(&compress(codec, input), input.len()).as_deref(), Some(input));
}

pub fn pair(name: &str, value: &str) -> Pair {
    Pair { name: name.into(), value: value.into() }
}

/// Three messages, which between them have every field and lack every field.
pub fn native_batch() -> Vec<u8> {
    let (mut properties, mut batch) = (Vec::new(), Vec::new());
    batch::put_property(&mut properties, "größe", "3");
    let full = MessageView {
        key: Some(b"\xff\0"),
        properties: &properties,
        event_time_ms: Some(7),
        payload: Some(b"payload"),
    };
    for message in [full, MessageView::default(), MessageView { key: Some(b"k"), ..full }] {
        message.encode(&mut batch);
    }
    batch
}

/// A body of each shape that Pulsar's clients send.
pub fn pulsar_bodies() -> Vec<Vec<u8>> {
    let labelled = EntryMetadata {
        properties: vec![pair("a", "b"), pair("", "ü")],
        key: Some("/wA=".into()),
        key_is_base64: Some(true),
        ordering_key: Some(b"order".into()),
        event_time: Some(7),
        schema_version: Some(vec![0; 8]),
        deliver_at: Some(1500),
        ..metadata()
    };
    let null = EntryMetadata { payload_is_null: Some(true), key_is_null: Some(true), ..metadata() };
    let batch = |count| EntryMetadata { batch_size: Some(count), ..metadata() };
    let inner = MessageMetadata {
        sequence: Some(3),
        properties: vec![pair("a", "b")],
        key: Some("aw==".into()),
        payload_size: Some(2),
        event_time: Some(7),
        key_is_base64: Some(true),
        ordering_key: Some(b"order".into()),
        payload_is_null: Some(false),
        key_is_null: Some(false),
    };
    let chunk = |index, compression| EntryMetadata {
        chunked_message: Some("m".into()),
        chunk_count: Some(2),
        chunked_size: Some(10),
        chunk_index: Some(index),
        compression,
        ..metadata()
    };
    let mut bodies = vec![
        framed(&labelled, b"payload"),
        framed(&null, b""),
        framed(&batch(3), &[framed(&inner, b"in"), messages(b"ab")].concat()),
        framed(&EntryMetadata { encryption_keys: vec![pair("k", "v")], ..batch(2) }, &[7; 20]),
        framed(&chunk(0, None), b"first"),
        framed(&chunk(1, None), b"final"),
        framed(&chunk(0, Some(1)), b"piece"),
    ];
    for codec in (1..5).filter_map(Compression::from_number) {
        bodies.push(compressed(codec, Some(4), &messages(b"abab")));
        bodies.push(compressed(codec, None, &[b'x'; 100]));
    }
    bodies
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![[&[NATIVE, 3], &native_batch()[..]].concat()];
    seeds.extend(pulsar_bodies().iter().map(|body| [&[PULSAR], &body[..]].concat()));

    let plain = b"to be or not to be, ".repeat(10);
    let mut snappy_frames = snap::write::FrameEncoder::new(Vec::new());
    snappy_frames.write_all(&plain).unwrap();
    let codecs = (0..5).filter_map(Compression::from_number);
    let inputs = codecs.map(|codec| (codec, compress(codec, &plain)));
    for (codec, input) in inputs.chain([(Compression::Snappy, snappy_frames.into_inner().unwrap())])
    {
        seeds.push([&[COMPRESSED, codec as u8, plain.len() as u8, 0], &input[..]].concat());
    }
    seeds
}
