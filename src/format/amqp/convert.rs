//! Converts between AMQP's messages and the native layout. `docs/amqp.md` has the mapping.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

use super::table::{MAX_SHORT_BYTES, Value, put_field};
use super::{Message, Properties, Property};
use crate::format::batch::{MessageView, put_property};
use crate::format::converted::{Builder, Converted};
use crate::format::{Entry, Layout};
use crate::types::key_hash;

const EXCHANGE: &str = "amqp.exchange";
/// The header that counts the properties which did not fit in a content header.
const LEFT_OUT: &str = "geminga.left-out";
/// The suffix of a property's name when its value is not UTF-8, and so is base64-encoded.
const ENCODED: &str = ".base64";
/// The start of the text by which a header that is not a string is matched.
const TYPED: &str = "(json) ";
/// A content header must fit in one frame, together with the headers that the broker adds.
const MAX_HEADERS_BYTES: usize = 96 << 10;

const NAMES: [(Property, &str); 12] = [
    (Property::ContentType, "amqp.content-type"),
    (Property::ContentEncoding, "amqp.content-encoding"),
    (Property::DeliveryMode, "amqp.delivery-mode"),
    (Property::Priority, "amqp.priority"),
    (Property::CorrelationId, "amqp.correlation-id"),
    (Property::ReplyTo, "amqp.reply-to"),
    (Property::Expiration, "amqp.expiration"),
    (Property::MessageId, "amqp.message-id"),
    (Property::Type, "amqp.type"),
    (Property::UserId, "amqp.user-id"),
    (Property::AppId, "amqp.app-id"),
    (Property::ClusterId, "amqp.cluster-id"),
];

fn put_bytes(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    match str::from_utf8(value) {
        Ok(text) => put_property(out, name, text),
        Err(_) => put_property(out, &format!("{name}{ENCODED}"), &BASE64_STANDARD.encode(value)),
    }
}

/// An upper bound on how much larger the message is in the native layout.
pub(super) fn most_added_bytes(message: &Message<'_>) -> usize {
    1024 + 12 * message.properties.len()
}

/// The message in the native layout. Its properties are appended to `out`.
pub(super) fn to_native<'a>(message: &Message<'a>, out: &mut Vec<u8>) -> MessageView<'a> {
    let properties = message.parsed_properties();
    for field in properties.headers().fields() {
        let name = String::from_utf8_lossy(field.name);
        match field.value {
            Value::Text(bytes) | Value::Bytes(bytes) => put_bytes(out, &name, bytes),
            other => put_property(out, &name, &other.to_json().to_string()),
        }
    }
    for (property, name) in NAMES {
        match (property, properties.get(property)) {
            (_, None) => {}
            (Property::DeliveryMode | Property::Priority, Some(byte)) => {
                put_property(out, name, &byte[0].to_string())
            }
            (_, Some(bytes)) => put_bytes(out, name, bytes),
        }
    }
    if !message.exchange.is_empty() {
        put_bytes(out, EXCHANGE, message.exchange);
    }
    let seconds = properties.get(Property::Timestamp).and_then(<[u8]>::first_chunk);
    MessageView {
        key: Some(message.routing_key).filter(|key| !key.is_empty()),
        properties: &[],
        event_time_ms: seconds.and_then(|bytes| u64::from_be_bytes(*bytes).checked_mul(1000)),
        payload: Some(message.body),
    }
}

pub fn convert(entry: &Entry) -> Converted {
    let (mut rest, mut built) = (&entry.body[..], Builder::default());
    built.reserve(entry.body.len());
    for offset in entry.header.offsets() {
        let message =
            to_native(&Message::take(&mut rest).unwrap_or_default(), &mut built.properties);
        built.put(message, key_hash(message.key.unwrap_or(&offset.to_le_bytes())));
    }
    built.finish(entry.header, true, entry.header.append_time_ms, Default::default())
}

/// A message of a sliceable layout, as AMQP's clients get it. `buffer` is for its properties.
#[inline]
pub fn from_sliceable<'a>(
    layout: Layout,
    message: &MessageView<'a>,
    buffer: &'a mut Vec<u8>,
) -> Message<'a> {
    match layout {
        Layout::Amqp => Message::of(message).unwrap_or_default(),
        Layout::Native | Layout::Pulsar(_) | Layout::Kafka => from_native(message, buffer),
    }
}

fn from_native<'a>(message: &MessageView<'a>, buffer: &'a mut Vec<u8>) -> Message<'a> {
    let (mut headers, mut left_out) = (Vec::new(), 0);
    let mut properties = Properties::default().with(Property::DeliveryMode, Some(&[2]));
    for (name, text) in message.properties() {
        // The broker vouches for a user id, and acts on the others only if an AMQP client has set them.
        let is_plain = |(property, _): &&(Property, &str)| {
            use Property::{DeliveryMode, Expiration, Priority, UserId};
            !matches!(property, DeliveryMode | Priority | Expiration | UserId)
                && text.len() <= MAX_SHORT_BYTES
        };
        let fits = name.len() <= MAX_SHORT_BYTES && headers.len() + text.len() < MAX_HEADERS_BYTES;
        match NAMES.iter().find(|(_, known)| *known == name).filter(is_plain) {
            Some((property, _)) => properties = properties.with(*property, Some(text.as_bytes())),
            None if fits => put_field(&mut headers, name, Value::Text(text.as_bytes())),
            None => left_out += 1,
        }
    }
    if left_out > 0 {
        put_field(&mut headers, LEFT_OUT, Value::Integer(left_out));
    }
    let seconds = message.event_time_ms.map(|time_ms| (time_ms / 1000).to_be_bytes());
    *buffer = properties
        .with(Property::Headers, Some(&headers[..]).filter(|headers| !headers.is_empty()))
        .with(Property::Timestamp, seconds.as_ref().map(|bytes| &bytes[..]))
        .encode();
    // Most clients decode a routing key as text.
    let key = message.key.filter(|key| key.len() <= MAX_SHORT_BYTES && str::from_utf8(key).is_ok());
    Message {
        routing_key: key.unwrap_or_default(),
        properties: buffer,
        body: message.payload.unwrap_or_default(),
        ..Message::default()
    }
}

/// The text by which a headers router matches a value, so that 1 differs from "1". A string stands for itself, and so
/// also matches the properties of other protocols.
pub fn text_to_match(value: &Json) -> String {
    match value {
        Json::String(text) if !text.starts_with(TYPED) => text.clone(),
        other => format!("{TYPED}{other}"),
    }
}

/// Writes the properties that a router matches: the headers, and the two properties that can be hashed.
pub fn put_match_properties(out: &mut Vec<u8>, properties: &Properties<'_>) {
    let is_hashed = |(property, _): &(Property, &str)| {
        matches!(property, Property::CorrelationId | Property::MessageId)
    };
    for (property, name) in NAMES.into_iter().filter(is_hashed) {
        properties.get(property).inspect(|bytes| put_bytes(out, name, bytes));
    }
    for field in properties.headers().fields() {
        put_property(
            out,
            &String::from_utf8_lossy(field.name),
            &text_to_match(&field.value.to_json()),
        );
    }
}
