//! These tests build batches with `kafka-protocol`, to check our in-place reader against an
//! independent implementation.

use kafka_protocol::records;
use proptest::prelude::*;

use super::examples::*;
use super::*;
use crate::format::batch::MessageView;
use crate::format::converted::Converted;
use crate::format::forwarded::{Packer, SplitEntry};
use crate::format::{Footprint, Layout};

type Bytestring = Option<Vec<u8>>;

fn refusal(batch: Bytes) -> ErrorCode {
    check(batch, BOUNDS, &mut 0).unwrap_err().code
}

fn contents(all: &[records::Record]) -> Vec<impl PartialEq + std::fmt::Debug> {
    all.iter()
        .map(|one| (&one.key, &one.value, one.timestamp, Vec::from_iter(&one.headers)))
        .collect()
}

fn any_record() -> impl Strategy<Value = records::Record> {
    (
        any::<(Bytestring, Bytestring)>(),
        0..1i64 << 30,
        prop::collection::vec((".{0,5}", ".{0,5}"), 0..3),
    )
        .prop_map(|((key, value), timestamp, headers)| {
            let headers =
                headers.into_iter().map(|(name, text)| (name.into(), Some(text.into()))).collect();
            records::Record { timestamp, headers, ..record(key.as_deref(), value.as_deref()) }
        })
}

proptest! {
    #[test]
    fn records_come_through_the_native_layout_and_back(all in prop::collection::vec(any_record(), 1..9), codec in 0..5usize) {
        let checked = check(batch(all.clone(), Codec::ALL[codec]), BOUNDS, &mut 0).unwrap();
        prop_assert_eq!(Some(checked.head.latest_time_ms), all.iter().map(|one| one.timestamp).max());
        let converted = Converted::of(&entry(&checked), BOUNDS.max_bytes).unwrap();
        let back = read(&encode(&converted.entry, 0, |_| true));
        prop_assert_eq!(contents(&back), contents(&all));
        prop_assert!(back.iter().map(|one| one.offset).eq(10..10 + all.len() as i64));
    }

    #[test]
    fn a_thinned_batch_keeps_its_offsets_and_a_packed_one_starts_again(all in prop::collection::vec(any_record(), 2..9), codec in 0..5usize) {
        let Checked { body, .. } = check(batch(all.clone(), Codec::ALL[codec]), BOUNDS, &mut 0).unwrap();
        let thinned = read(&WholeBatch::new(0, OpenBatch::new(&body, BOUNDS.max_bytes).unwrap().thinned(|index| index > 0)));
        prop_assert_eq!((contents(&thinned), thinned[0].offset), (contents(&all[1..]), 1));
        let opened = SplitEntry::new(Layout::Kafka, all.len() as u32, (&body, Footprint::default()), BOUNDS.max_bytes);
        let forwarded = opened.pack(std::slice::from_ref(&(1..all.len())));
        let packed = read(&WholeBatch::new(0, check(framed(forwarded.body.to_vec()), BOUNDS, &mut 0).unwrap().body.to_vec()));
        prop_assert_eq!(contents(&packed), contents(&all[1..]));
    }
}

#[test]
fn a_header_that_is_not_text_is_encoded_for_others_and_kept_in_a_copy() {
    let mut one = record(None, Some(b"v"));
    one.headers
        .extend([("binary".into(), Some(Bytes::from_static(&[0xff]))), ("null".into(), None)]);
    let checked = check(batch(vec![one.clone()], Codec::None), BOUNDS, &mut 0).unwrap();
    let converted = Converted::of(&entry(&checked), BOUNDS.max_bytes).unwrap();
    let message = MessageView::take(&mut &converted.entry.body[..]).unwrap();
    assert_eq!(Vec::from_iter(message.properties()), [("binary.base64", "/w=="), ("null", "")]);

    let opened =
        SplitEntry::new(Layout::Kafka, 1, (&checked.body, Footprint::default()), BOUNDS.max_bytes);
    let mut packer = Packer::new(&opened, None);
    packer.push(0, 0..1, ("dead.", &[("dead.why", "late".into())]));
    one.headers.insert("dead.why".into(), Some("late".into()));
    assert_eq!(read(&WholeBatch::new(0, packer.finish()[0].body.to_vec()))[0].headers, one.headers);
}

#[test]
fn a_batch_that_is_not_what_it_claims_is_refused_under_every_codec() {
    for codec in Codec::ALL {
        let good = batch(vec![record(None, Some(b"value")); 3], codec);
        let (head, records) = Head::parse(&good[PREFIX_BYTES..]).unwrap();
        for (span, count) in [(2, 2), (4, 4), (3, 2), (4, 3), (1000, 1000)] {
            assert_eq!(
                refusal(framed(Head { span, count, ..head }.body(records))),
                ErrorCode::Malformed,
                "{codec:?} {span} {count}"
            );
        }
        assert_eq!(
            refusal(framed(head.body(&records[..records.len() / 2]))),
            ErrorCode::Malformed,
            "{codec:?}"
        );
        assert_eq!(refusal(good.repeat(2).into()), ErrorCode::Malformed);
        let mut flipped = good.to_vec();
        flipped[30] ^= 1;
        assert_eq!(refusal(flipped.into()), ErrorCode::Damaged);
    }
    assert_eq!(
        refusal(batch(
            vec![records::Record { transactional: true, ..record(None, None) }],
            Codec::None
        )),
        ErrorCode::Malformed,
        "a transaction needs a producer"
    );
}

#[test]
fn what_a_batch_decompresses_to_is_bounded_and_so_is_each_record() {
    for codec in &Codec::ALL[1..] {
        let of = |count, size_bytes| {
            batch(vec![record(None, Some(&vec![0; size_bytes])); count], *codec)
        };
        assert!(check(of(4, 60_000), BOUNDS, &mut 0).is_ok());
        assert_eq!(
            [of(5, 60_000), of(1, 70_000)].map(refusal),
            [ErrorCode::TooLarge; 2],
            "{codec:?}"
        );
    }
}

#[test]
fn snappy_comes_in_blocks_from_java() {
    let block = |bytes: &[u8]| {
        let packed = Codec::Snappy.compress(bytes.into()).1;
        [&(packed.len() as u32).to_be_bytes()[..], &packed].concat()
    };
    let stream =
        [&b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"[..], &block(b"one "), &block(b"two")].concat();
    assert_eq!(&*Codec::Snappy.decompress(&stream, 7).unwrap(), b"one two");
    assert_eq!(Codec::Snappy.decompress(&stream, 6).unwrap_err().code, ErrorCode::TooLarge);
}

#[test]
fn a_placeholder_is_an_abort_marker() {
    let mut bytes = framed(WholeBatch::placeholder(0).body.into());
    let marker = records::RecordBatchDecoder::decode(&mut bytes).unwrap().records.remove(0);
    assert!(marker.control && marker.transactional && marker.producer_id == 0 && bytes.is_empty());
    assert_eq!(marker.key.as_deref(), Some(&[0; 4][..]));
}
