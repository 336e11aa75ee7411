use proptest::prelude::*;
use serde_json::json;

use super::table::{Array, MAX_DEPTH, Table, table_of};
use super::*;
use crate::format::dead_letter::Reason;
use crate::types::PartitionId;

fn with_headers(headers: &[u8]) -> Vec<u8> {
    Properties::default().with(Property::Headers, Some(headers)).encode()
}

fn letter_of(mut entry: &[u8], (queue, partition): (&str, u64), reason: Reason) -> Vec<u8> {
    let partition = PartitionId(partition);
    let death =
        Death { partition, queue, reason, time_ms: 5000, exchange: "dlx", routing_key: None };
    let mut letter = Vec::new();
    death.put_letter(&mut letter, &Message::take(&mut entry).unwrap());
    letter
}

#[test]
fn other_protocols_get_headers_and_properties_as_text() {
    let headers = table_of([
        ("text", Value::Text("größe".as_bytes())),
        ("number", Value::Integer(-7)),
        ("binary", Value::Bytes(&[0xff])),
    ]);
    let seconds = 3u64.to_be_bytes();
    let properties = Properties::default()
        .with(Property::Headers, Some(&headers))
        .with(Property::ReplyTo, Some(b"answers"))
        .with(Property::UserId, Some(b"guest"))
        .with(Property::Timestamp, Some(&seconds));
    let encoded = properties.encode();
    assert_eq!(Properties::parse(&encoded), Some(properties));
    let message =
        Message { exchange: b"x", routing_key: b"k", properties: &encoded, body: b"b", path: &[] };
    let (mut entry, mut texts) = (Vec::new(), Vec::new());
    message.encode(&mut entry);
    assert_eq!((Message::take(&mut &entry[..]), check(&entry, 1, 1000)), (Some(message), Ok(())));

    let native = labels(&entry, &mut texts);
    let native = MessageView { properties: &texts, ..native };
    assert_eq!((native.key, native.event_time_ms), (Some(&b"k"[..]), Some(3000)));
    let expected = [
        ("text", "größe"),
        ("number", "-7"),
        ("binary.base64", "/w=="),
        ("amqp.reply-to", "answers"),
        ("amqp.user-id", "guest"),
        ("amqp.exchange", "x"),
    ];
    assert_eq!(Vec::from_iter(native.properties()), expected);

    let mut buffer = Vec::new();
    let back = from_sliceable(Layout::Native, &native, &mut buffer).parsed_properties();
    assert_eq!(
        (back.get(Property::ReplyTo), back.get(Property::UserId)),
        (Some(&b"answers"[..]), None)
    );
    assert_eq!(back.headers().get("number"), Some(Value::Text(b"-7")));
}

#[test]
fn a_retry_loop_counts_its_rounds_and_does_not_grow() {
    let properties = Properties::default().with(Property::Expiration, Some(b"10")).encode();
    let mut entry = Vec::new();
    Message { routing_key: b"k", properties: &properties, ..Message::default() }.encode(&mut entry);
    for _ in 0..500 {
        entry = letter_of(&entry, ("work", 1), Reason::Rejected);
        assert!(!has_passed(&Message::take(&mut &entry[..]).unwrap(), PartitionId(2)));
        entry = letter_of(&entry, ("wait", 2), Reason::Expired);
    }
    let letter = Message::take(&mut &entry[..]).unwrap();
    assert_eq!([1, 2].map(|id| has_passed(&letter, PartitionId(id))), [false, true]);
    let headers = letter.parsed_properties().headers().to_json();
    let deaths = json!([
        { "count": 500, "reason": "expired", "queue": "wait", "time": 5, "exchange": "dlx", "routing-keys": ["k"] },
        {
            "count": 500, "reason": "rejected", "queue": "work", "time": 5, "exchange": "", "routing-keys": ["k"],
            "original-expiration": "10",
        },
    ]);
    assert_eq!((&headers["x-death"], headers.len()), (&deaths, 7));
    assert_eq!([&headers["x-first-death-queue"], &headers["x-last-death-queue"]], ["work", "wait"]);
}

#[test]
fn nesting_has_a_limit() {
    let nested = |depth| {
        (0..depth).fold(table_of([("leaf", Value::Void)]), |inner, _| {
            table_of([("t", Value::Table(Table(&inner)))])
        })
    };
    assert_eq!(
        [MAX_DEPTH - 1, MAX_DEPTH].map(|depth| Table(&nested(depth)).is_valid()),
        [true, false]
    );
}

#[test]
fn the_size_limit_applies_to_the_converted_message() {
    let voids = vec![b'V'; 1000];
    let properties = with_headers(&table_of([("a", Value::Array(Array(&voids)))]));
    let message = Message { properties: &properties, ..Message::default() };
    assert_eq!([4000, 6000].map(|limit| message.check_size(limit).is_ok()), [false, true]);
}

proptest! {
    #[test]
    fn any_valid_table_converts_within_the_bound(
        bytes in prop::collection::vec(prop::sample::select(b"\0\0\0\x01\x02tbSAFVx\xff".to_vec()), 0..16),
    ) {
        if Table(&bytes).is_valid() {
            prop_assert_eq!(Table(&bytes).filtered(|_| true), bytes.clone());
            let (properties, mut texts) = (with_headers(&bytes), Vec::new());
            let message = Message { properties: &properties, ..Message::default() };
            convert::to_native(&message, &mut texts);
            prop_assert!(texts.len() <= convert::most_added_bytes(&message));
        }
    }
}
