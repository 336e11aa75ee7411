//! These tests build entries with prost, to check our in-place reader against an independent
//! implementation.

use std::io::Write;

use bytes::Bytes;
use proptest::prelude::*;
use prost::Message;

use super::examples::*;
use super::*;
use crate::format::batch::{self, CHUNK, MessageView, UNREADABLE};
use crate::format::converted::Converted;
use crate::format::{Entry, EntryHeader, Footprint};
use crate::protocol::pulsar::wire::{EntryMetadata, Pair};
use crate::types::PartitionId;

const LIMIT: usize = 1 << 20;

fn check(body: &[u8]) -> Result<Layout, ErrorCode> {
    Body::parse(body).ok_or(ErrorCode::Malformed)?.check(LIMIT).map_err(|refusal| refusal.code)
}

fn convert(body: &[u8]) -> Converted {
    let (layout, count) = (check(body).unwrap(), Body::parse(body).unwrap().count());
    let header = EntryHeader {
        track: Default::default(),
        partition: PartitionId(1),
        first_offset: 10,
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
    let converted = Converted::of(
        &Entry { header, body: Bytes::copy_from_slice(body), footprint: Footprint::default() },
        LIMIT,
    )
    .unwrap();
    let runs = (10..)
        .take(count as usize)
        .map(|offset| &converted.entry.body[converted.locate(offset..offset + 1)]);
    runs.for_each(|one| batch::check(one, 1, usize::MAX).unwrap());
    converted
}

fn views(converted: &Converted) -> Vec<MessageView<'_>> {
    let mut rest = &converted.entry.body[..];
    std::iter::from_fn(|| MessageView::take(&mut rest)).collect()
}

fn notes(converted: &Converted) -> Vec<(&str, &str)> {
    views(converted).iter().flat_map(MessageView::properties).collect()
}

#[test]
fn a_batch_opens_under_every_codec_even_at_its_best_ratio() {
    for codec in (0..5).filter_map(Compression::from_number) {
        let converted = convert(&compressed(codec, Some(3), &messages(b"abc")));
        let seen: Vec<_> = views(&converted)
            .iter()
            .map(|one| (one.key.unwrap()[0], one.payload.unwrap()[0]))
            .collect();
        assert_eq!(seen, [(b'a', b'a'), (b'b', b'b'), (b'c', b'c')], "{codec:?}");
        assert_eq!((converted.key_hash(11), converted.publish_time_ms), (key_hash(b"b"), 5));
        assert_eq!(
            views(&convert(&compressed(codec, None, &[0; LIMIT])))[0].payload,
            Some(&[0; LIMIT][..])
        );
        assert_eq!(views(&convert(&compressed(codec, None, b"")))[0].payload, Some(&b""[..]));
    }
}

#[test]
fn snappy_opens_in_frames_too() {
    let mut frames = snap::write::FrameEncoder::new(Vec::new());
    frames.write_all(b"framed").unwrap();
    let metadata = EntryMetadata { compression: Some(4), uncompressed_size: Some(6), ..metadata() };
    assert_eq!(
        views(&convert(&framed(&metadata, &frames.into_inner().unwrap())))[0].payload,
        Some(&b"framed"[..])
    );
}

#[test]
fn every_field_survives_the_way_there_and_back() {
    let (mut properties, long) = (Vec::new(), "ü".repeat(10_000));
    for (name, value) in [("", ""), ("größe", &long[..126]), ("a", &long[..128]), ("long", &long)]
    {
        batch::put_property(&mut properties, name, value);
    }
    let full = MessageView {
        key: Some(b"\xff\0"),
        properties: &properties,
        event_time_ms: Some(7),
        payload: Some(b"x"),
    };
    for message in
        [full, MessageView::default(), MessageView { key: Some(b"k"), payload: Some(b""), ..full }]
    {
        let mut body = Vec::new();
        put_message(&mut body, &message, 3, 9, &[]);
        assert_eq!(views(&convert(&body)), [message]);
        let decoded = EntryMetadata::decode(take_sized(&mut &body[..]).unwrap()).unwrap();
        assert_eq!(
            (decoded.sequence, decoded.publish_time, decoded.properties.len()),
            (Some(3), Some(9), message.properties().count())
        );
    }
}

#[test]
fn claims_that_the_bytes_cannot_back_are_refused() {
    let batch = |count, payload: &[u8]| {
        framed(&EntryMetadata { batch_size: Some(count), ..metadata() }, payload)
    };
    let bomb =
        EntryMetadata { compression: Some(1), uncompressed_size: Some(1 << 20), ..metadata() };
    let chunk = |index, size| {
        let (chunked_message, chunk_index) = (Some("m".into()), Some(index));
        framed(
            &EntryMetadata {
                chunked_message,
                chunk_count: Some(2),
                chunk_index,
                chunked_size: size,
                ..metadata()
            },
            b"",
        )
    };
    assert_eq!(check(&chunk(0, Some(i32::MAX))), Err(ErrorCode::TooLarge));
    for body in [
        batch(0, b""),
        batch(-1, &messages(b"a")),
        batch(1, &messages(b"ab")),
        batch(3, &messages(b"ab")),
        compressed(Compression::Zstd, Some(100), &messages(b"ab")),
        framed(&bomb, b"tiny"),
        chunk(2, Some(9)),
        chunk(0, None),
        framed(&EntryMetadata { compression: Some(9), ..metadata() }, b""),
        framed(&EntryMetadata { publish_time: None, ..metadata() }, b""),
        vec![0, 0, 0, 9, 1],
    ] {
        assert_eq!(check(&body), Err(ErrorCode::Malformed), "{body:?}");
    }
    assert_eq!(
        check(&compressed(Compression::Zstd, Some(300_000), &[0; 2_000_000])),
        Err(ErrorCode::TooLarge)
    );
}

#[test]
fn what_cannot_be_opened_still_gives_a_message_for_each_offset() {
    let key = vec![Pair { name: "k".into(), value: "v".into() }];
    let encrypted = framed(
        &EntryMetadata { encryption_keys: key, batch_size: Some(2), ..metadata() },
        &[7; 20],
    );
    assert_eq!(notes(&convert(&encrypted)), [(UNREADABLE, "encrypted"); 2]);
    assert_eq!(views(&convert(&encrypted))[0].payload, Some(&[7; 20][..]));
    assert_eq!(
        notes(&convert(&compressed(Compression::Lz4, Some(3), &messages(b"ab")))),
        [(UNREADABLE, "corrupt"); 3]
    );
    assert_eq!(
        notes(&convert(&compressed(Compression::Zstd, None, &[0; LIMIT + 1]))),
        [(UNREADABLE, "too large")]
    );
    let chunk = EntryMetadata {
        chunked_message: Some("m".into()),
        chunk_count: Some(3),
        chunked_size: Some(15),
        chunk_index: Some(1),
        ..metadata()
    };
    assert_eq!(notes(&convert(&framed(&chunk, b"piece"))), [(CHUNK, "2/3 m")]);
}

proptest! {
    #[test]
    fn whatever_passes_the_check_converts(codec in 0u64..5, flips in prop::collection::vec((0usize..90, any::<u8>()), 0..4)) {
        let mut body = compressed(Compression::from_number(codec).unwrap(), Some(4), &messages(b"abcd"));
        for (at, byte) in flips {
            let at = at % body.len();
            body[at] = byte;
        }
        if check(&body).is_ok() {
            prop_assert_eq!(views(&convert(&body)).len() as u32, Body::parse(&body).unwrap().count());
        }
    }
}
